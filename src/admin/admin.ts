import type { Server } from "node:http";
import { createAdaptorServer } from "@hono/node-server";
import { Hono } from "hono";
import type { RunningProxy } from "../proxy/proxy.ts";
import type { Address } from "../support/address.ts";
import { listen } from "../support/listen.ts";
import type { Log } from "../support/log.ts";
import { fleetRoutes } from "./fleet-routes.ts";

const MAX_CONNECTIONS = 1024;
const REQUEST_TIMEOUT_MS = 10_000;

export interface RunningAdmin {
  readonly address: Address;
  close(): void;
}

export function createAdminApp(proxy: RunningProxy, log: Log): Hono {
  const app = new Hono();
  // A failing loop restarts by itself and stops no traffic, so it must not get the process restarted.
  app.get("/healthz", (context) => {
    const failing = proxy.fleet.failures().filter((failure) => failure.failing);
    return context.text(`${failing.map((failure) => `degraded: ${failure.message}`).join("\n") || "ok"}\n`);
  });
  app.get("/readyz", (context) =>
    proxy.ready() ? context.text("ready\n") : context.text("not ready\n", 503),
  );
  app.get("/api/nodes", (context) => context.json(proxy.fleet.nodes()));
  app.get("/api/certificates", (context) => context.json(proxy.certificates()));
  app.get("/api/process", (context) =>
    context.json({ rssBytes: process.memoryUsage.rss(), droppedLogLines: log.droppedLines() }),
  );
  app.route(
    "/",
    fleetRoutes(proxy.fleet, () => proxy.config()),
  );
  app.onError((error, context) => {
    log.error({ err: error, path: context.req.path }, "an admin request failed");
    return context.json({ error: "the request failed; the proxy's log says why" }, 500);
  });
  return app;
}

export async function serveAdmin(app: Hono, address: Address, log: Log): Promise<RunningAdmin> {
  const server = createAdaptorServer({
    fetch: app.fetch,
    overrideGlobalObjects: false,
    serverOptions: { requestTimeout: REQUEST_TIMEOUT_MS, connectionsCheckingInterval: 1000 },
  }) as Server;
  server.maxConnections = MAX_CONNECTIONS;
  const bound = await listen(server, address);
  // Such as running out of descriptors, which must not end the process that carries the traffic.
  server.on("error", (error) => log.error({ err: error }, "the admin server cannot accept a connection"));
  return {
    address: bound,
    close: () => server.close().closeAllConnections(),
  };
}
