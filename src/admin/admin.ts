import type { IncomingMessage, RequestListener } from "node:http";
import type { Hono } from "hono";
import type { RunningProxy } from "../proxy/proxy.ts";
import type { Address } from "../support/address.ts";
import type { Log } from "../support/log.ts";
import { createHttpServer } from "./http-server.ts";
import { Proxies } from "./proxies/proxies.ts";
import type { Report } from "./proxies/report.ts";
import { Reporter } from "./proxies/reporter.ts";

const MAX_CONNECTIONS = 1024;
const REQUEST_TIMEOUT_MS = 10_000;

export interface RunningAdmin {
  readonly address: Address;
  /** Answers another process that asks about this one. */
  report(question: unknown): Report;
  close(): void;
}

/** `demo` holds the routes under `/api/demo`, which only `warren dev --demo` has. */
export async function serveAdmin(proxy: RunningProxy, log: Log, demo?: Hono): Promise<RunningAdmin> {
  const closed = new AbortController();
  const reporter = new Reporter(proxy, closed.signal);
  const proxies = new Proxies(proxy, reporter);
  let routes: Promise<RequestListener> | undefined;
  const loadRoutes = (): Promise<RequestListener> =>
    (routes ??= import("./routes.ts").then(({ adminRoutes }) => adminRoutes(proxy, log, proxies, demo)));
  // A sidecar may never be asked. Any other proxy must load them before an upgrade replaces the files.
  if (!proxy.config().isSidecar) await loadRoutes();

  const serve: RequestListener = (request, response) => {
    const [status, text] = healthCheck(proxy, request) ?? [];
    if (status) {
      response.statusCode = status;
      response.setHeader("content-type", "text/plain; charset=UTF-8").end(`${text}\n`);
      return;
    }
    loadRoutes().then(
      (listener) => listener(request, response),
      (error: unknown) => {
        log.error({ err: error }, "an admin request failed");
        response.writeHead(500).end();
      },
    );
  };
  const server = createHttpServer(serve, proxy.httpsFor("admin"), {
    requestTimeout: REQUEST_TIMEOUT_MS,
    connectionsCheckingInterval: 1000,
  });
  server.maxConnections = MAX_CONNECTIONS;
  const address = await proxy.process.listen("admin", server, proxy.config().admin);
  // Such as running out of descriptors, which must not end the process that carries the traffic.
  server.on("error", (error) => log.error({ err: error }, "the admin server cannot accept a connection"));
  return {
    address,
    report: (question) => reporter.report(question),
    close() {
      closed.abort();
      server.close().closeAllConnections();
    },
  };
}

function healthCheck(
  proxy: RunningProxy,
  { method = "", url = "" }: IncomingMessage,
): [status: number, text: string] | undefined {
  // HAProxy checks with OPTIONS unless told otherwise.
  const path = ["GET", "HEAD", "OPTIONS"].includes(method) && URL.parse(url, "http://localhost")?.pathname;
  if (path === "/readyz") return proxy.ready() ? [200, "ready"] : [503, "not ready"];
  if (path !== "/healthz") return undefined;
  // A failing loop restarts by itself and stops no traffic, so it must not get the process restarted.
  const failing = proxy.fleet.failures().filter((failure) => failure.failing);
  return [200, failing.map((failure) => `degraded: ${failure.message}`).join("\n") || "ok"];
}
