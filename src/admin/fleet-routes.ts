import { Hono, type Context } from "hono";
import type { Fleet } from "../fleet/fleet.ts";
import { UserError } from "../support/errors.ts";
import { countedNodes } from "./node-facts.ts";

/** The calls behind `warren status`, `drain`, `undrain`, `promote` and `adopt`. They check no access. */
export function fleetRoutes(fleet: Fleet): Hono {
  const app = new Hono();
  app.get("/api/fleet", async (context) => {
    await fleet.countQueues();
    return context.json({
      ready: fleet.ready(),
      reason: fleet.reason(),
      nodes: countedNodes(fleet),
      groups: fleet.groups(),
      drift: fleet.drift(),
      failures: fleet.failures(),
    });
  });
  app.get("/api/events", (context) => context.json(fleet.events()));

  const command = (verb: string, run: (name: string, context: Context) => Promise<object | void>): void => {
    app.post(`/api/nodes/:name/${verb}`, async (context) => {
      const name = context.req.param("name") ?? "";
      const status = (): object | undefined => fleet.nodes().find((node) => node.name === name);
      try {
        return context.json((await run(name, context)) ?? status());
      } catch (error) {
        if (!(error instanceof UserError)) throw error;
        return context.json({ error: error.message }, status() ? 409 : 404);
      }
    });
  };
  const brokerIn = ({ req }: Context): string | undefined => {
    const { broker, ...others } = req.query();
    if (broker !== undefined && Object.keys(others).length > 0)
      throw new UserError("a broker is drained whole, within its node: --broker takes no other option");
    return broker;
  };
  command("drain", (name, context) => {
    const [broker, { req }] = [brokerIn(context), context];
    if (broker !== undefined) return fleet.drainBroker(name, broker);
    const [move, carriesDelays, leavesOutsiders] = ["move", "carryDelays", "leaveOutsiders"].map(
      (key) => req.query(key) === "true",
    );
    const [vhost, to] = [req.query("vhost"), req.query("to")];
    return fleet.drain(name, { move, carriesDelays, leavesOutsiders, vhost, to });
  });
  command("undrain", (name, context) => {
    const broker = brokerIn(context);
    return broker === undefined
      ? fleet.undrain(name, context.req.query("vhost"))
      : fleet.undrainBroker(name, broker);
  });
  command("promote", (name) => fleet.promote(name));
  command("discard-streams", (name, { req }) => fleet.discardStreams(name, req.query("yes") === "true"));
  command("adopt", (name, { req }) => fleet.adopt(name, req.query("yes") === "true"));
  return app;
}
