import type { Server } from "node:http";
import type { Hono } from "hono";
import { serveAdmin } from "../admin/admin.ts";
import type { Family } from "../admin/metrics/families.ts";
import { processMetrics } from "../admin/metrics/process.ts";
import type { Config } from "../config/config.ts";
import type { ProxyProcess } from "../proxy/processes/process.ts";
import { type RunningProxy, startProxy } from "../proxy/proxy.ts";
import { type Address, formatAddress } from "../support/address.ts";
import type { Log } from "../support/log.ts";
import { isLoopback } from "../support/loopback.ts";

/** The proxy with its admin server: what both `warren proxy` and `warren dev` run. */
export interface Service {
  readonly proxy: RunningProxy;
  readonly adminAddress: Address;
  metrics(): Family[];
  report(question: unknown): unknown;
  shutdown(): Promise<void>;
}

export async function startService(
  config: Config,
  log: Log,
  { demo, process }: { readonly demo?: Hono | undefined; readonly process?: ProxyProcess } = {},
): Promise<Service> {
  const proxy = await startProxy(config, log, process);
  let management: Server | undefined;
  if (config.managementListen) {
    management = (await import("../admin/management/listener.ts")).createManagementListener(proxy);
    await proxy.process.listen("managementListen", management, config.managementListen);
    management.on("error", (error) =>
      log.error({ err: error }, "managementListen cannot accept a connection"),
    );
  }
  // Last, so that /readyz answers only once every address does.
  const admin = await serveAdmin(proxy, log, demo);
  if (config.adminToken === undefined && !isLoopback(config.admin.host)) {
    const token = config.isSidecar ? "WARREN_ADMIN_TOKEN" : "adminToken";
    log.warn(`the admin address is not loopback, so the dashboard and the API are off until ${token} is set`);
  }
  log.info({ listen: formatAddress(proxy.address), admin: formatAddress(admin.address) }, "started");
  return {
    proxy,
    adminAddress: admin.address,
    metrics: () => processMetrics(proxy, log),
    report: (question) => admin.report(question),
    // The admin server goes last, so that a balancer sees /readyz fail while work finishes.
    shutdown: () =>
      proxy.shutdown().finally(() => {
        management?.close().closeAllConnections();
        admin.close();
      }),
  };
}
