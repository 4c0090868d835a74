import { afterEach, describe, expect, onTestFinished, test } from "vitest";
import { until } from "../../support/index.ts";
import { failOver } from "../failover.ts";
import {
  allUp,
  declare,
  drain,
  fill,
  fillNodes,
  fresh,
  home,
  nodes,
  open,
  range,
  receives,
  reconfigure,
  restoreNodes,
  warren,
} from "../fleet.ts";

describe("a node's death", () => {
  afterEach(restoreNodes);

  test("under load, by default and under by: message, loses nothing and repeats only what it must", async () => {
    const loads = ["plain", "spread"].map((kind) => ({ client: "amqplib" as const, queue: fresh(kind) }));
    for (const run of await failOver({ warren, nodes, loads, count: 6000 })) {
      expect(run).toMatchObject({ lost: 0, unexplained: 0 });
      expect(run.messages).toBeGreaterThanOrEqual(6000);
      expect(run.unconfirmedAtKill).toBeGreaterThan(0);
    }
  });

  test("amqproxy#213: a graceful stop under load closes nothing, and every publish is settled and delivered", async () => {
    const victim = await home();
    const channel = await open();
    const queues = [await declare(channel, "plain"), await declare(channel, "spread")];
    for (const queue of queues) await drain(channel, queue);
    const bodies: string[] = [];
    const publishing = setInterval(() => {
      for (const queue of [...queues, ...queues]) {
        bodies.push(String(bodies.length));
        channel.publish(queue, bodies.at(-1)!, { persistent: true });
      }
    }, 5);
    onTestFinished(() => clearInterval(publishing));
    await channel.delivered(200);
    await victim.stop();
    await restoreNodes();
    const sentByReturn = bodies.length;
    await until(() => bodies.length > sentByReturn + 200);
    clearInterval(publishing);
    await channel.confirmed();
    await receives(channel, bodies);
    expect([...channel.inbox, ...channel.client.control.inbox]).toEqual([]);
  });

  test("Q6: what a node held flows to a connected consumer after each of its restarts", async () => {
    const victim = await home();
    const channel = await open();
    const queue = await declare(channel, "plain");
    await channel.call("basic.qos", { prefetchCount: 2 });
    await channel.call("basic.consume", { queue });
    for (const _ of range(2)) {
      channel.onDelivery = undefined;
      channel.deliveries.length = 0;
      const bodies = await fillNodes(queue, 20, [victim]);
      const [, held] = await channel.delivered(2);
      await victim.kill();
      await victim.start();
      channel.deliveries.length = 0;
      channel.onDelivery = (message) => channel.ack(message);
      channel.ack(held, true);
      await receives(channel, bodies);
      await channel.call("queue.purge", { queue });
      await allUp();
    }
    expect(channel.inbox).toEqual([]);
  });

  test("rabbitmq-java-client#65: while the home accepts TCP and never speaks, clients open and are confirmed", async () => {
    const early = await open();
    const queue = await declare(early, "plain");
    await reconfigure({ health: { downAfter: "2s" } });
    onTestFinished(() => reconfigure());
    const victim = await home();
    victim.freeze();
    // The proxy refuses a handshake that takes 10 s.
    const late = open().then((channel) => fill(channel, queue, 10));
    await Promise.all([fill(early, queue, 10), late]);
    expect(await home()).not.toBe(victim);
  });
});
