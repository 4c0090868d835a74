/** All that the admin address serves but the health checks. */

import { readFileSync } from "node:fs";
import type { RequestListener } from "node:http";
import { getRequestListener } from "@hono/node-server";
import { Hono } from "hono";
import { secureHeaders } from "hono/secure-headers";
import type { RunningProxy } from "../proxy/proxy.ts";
import type { Log } from "../support/log.ts";
import { denialOf } from "./access.ts";
import { fleetRoutes } from "./fleet-routes.ts";
import { guard } from "./guard.ts";
import { type Family, METRICS_TYPE, renderMetrics } from "./metrics/families.ts";
import { processMetrics } from "./metrics/process.ts";
import { queueMetrics, viewMetrics } from "./metrics/view.ts";
import { overviewOf } from "./overview.ts";
import type { Proxies } from "./proxies/proxies.ts";
import { CLIENT_SORTS } from "./proxies/report.ts";
import { QUEUE_SORTS, Queues } from "./queues.ts";

const BUNDLE = new URL("../../dist/admin/dashboard/", import.meta.url);
const ASSETS = { "main.js": "text/javascript", "main.css": "text/css", "icon.svg": "image/svg+xml" };
const CHALLENGE = { "www-authenticate": "Bearer" };

export function adminRoutes(proxy: RunningProxy, log: Log, proxies: Proxies, demo?: Hono): RequestListener {
  const app = new Hono();
  app.use(
    secureHeaders({
      contentSecurityPolicy: { defaultSrc: ["'self'"], baseUri: ["'none'"], frameAncestors: ["'none'"] },
      strictTransportSecurity: false,
      // Browsers ignore these over plain HTTP, and say so on the console.
      crossOriginOpenerPolicy: false,
      originAgentCluster: false,
    }),
  );
  const queues = new Queues(proxy.fleet);
  addMetrics(app, proxy, log, queues);
  addDashboard(app, proxy);
  addApi(app, proxy, log, queues, proxies, demo);
  app.onError((error, context) => {
    log.error({ err: error, path: context.req.path }, "an admin request failed");
    return context.json({ error: "the request failed; the proxy's log says why" }, 500);
  });

  // The host name is for a request with no Host header, as HAProxy's health checks are.
  const serve = getRequestListener(app.fetch, { hostname: "localhost", overrideGlobalObjects: false });
  return (...exchange) => void serve(...exchange);
}

function addMetrics(app: Hono, proxy: RunningProxy, log: Log, queues: Queues): void {
  app.get("/metrics", async (context) => {
    // Queues' names are for those who may use the API.
    const rows = (await denialOf(context, proxy.config())) ? undefined : await queues.all();
    const processes = ((await proxy.process.allMetrics?.()) as Family[][] | undefined) ?? [
      processMetrics(proxy, log),
    ];
    const lists = [viewMetrics(proxy), rows ? queueMetrics(rows) : [], ...processes];
    return context.body(await renderMetrics(lists), 200, { "content-type": METRICS_TYPE });
  });
}

function addDashboard(app: Hono, proxy: RunningProxy): void {
  // Read once, so that an upgrade on disk cannot pair a new page with this process's API.
  const read = (name: string): string => readFileSync(new URL(name, BUNDLE), "utf8");
  const page = read("index.html");
  // The page holds no data, and is also what asks for the token.
  app.get("/", async (context) => {
    const denial = await denialOf(context, proxy.config());
    return context.html(page, denial?.status ?? 200, denial && CHALLENGE);
  });
  for (const [name, type] of Object.entries(ASSETS)) {
    const text = read(name);
    app.get(`/${name}`, (context) => context.body(text, 200, { "content-type": `${type}; charset=utf-8` }));
  }
}

function addApi(
  app: Hono,
  proxy: RunningProxy,
  log: Log,
  queues: Queues,
  proxies: Proxies,
  demo?: Hono,
): void {
  const { fleet } = proxy;
  app.use("/api/*", guard, async (context, next) => {
    context.header("cache-control", "no-store");
    const denial = await denialOf(context, proxy.config());
    return denial ? context.json({ error: denial.error }, denial.status, CHALLENGE) : next();
  });
  app.get("/api/nodes", (context) => context.json(fleet.nodes()));
  app.get("/api/overview", async (context) =>
    context.json(await overviewOf(proxy, proxies, demo !== undefined)),
  );
  app.get("/api/proxies", async (context) => context.json(await proxies.list()));
  app.get("/api/clients", async (context) => {
    const { filter = "", sort = "ageMs" } = context.req.query();
    const by = CLIENT_SORTS.find((key) => key === sort);
    if (!by) return context.json({ error: `sort takes one of ${CLIENT_SORTS.join(", ")}` }, 400);
    return context.json(await proxies.clients({ filter, sort: by }));
  });
  app.get("/api/dependents", async (context) => context.json(await proxies.dependents()));
  app.get("/api/queues", async (context) => {
    const { filter = "", sort = "messages", page = "1" } = context.req.query();
    const by = QUEUE_SORTS.find((key) => key === sort);
    if (!by) return context.json({ error: `sort takes one of ${QUEUE_SORTS.join(", ")}` }, 400);
    if (!/^[1-9]\d*$/.test(page)) return context.json({ error: "page takes a whole number from 1" }, 400);
    return context.json(await queues.list({ filter, sort: by, page: Number(page) }));
  });
  app.get("/api/certificates", (context) => context.json(proxy.certificates()));
  app.get("/api/process", (context) =>
    context.json({ rssBytes: process.memoryUsage.rss(), droppedLogLines: log.droppedLines() }),
  );
  app.route("/", fleetRoutes(fleet));
  if (demo) app.route("/api/demo", demo);
}
