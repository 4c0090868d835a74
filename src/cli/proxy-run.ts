/** The processes of `warren proxy`, put together. */

import { once } from "node:events";
import { type Family, totalsOf } from "../admin/metrics/families.ts";
import { readConfigFile } from "../config/config.ts";
import { connectCalls } from "../proxy/processes/calls.ts";
import { launchChild, launchInside } from "../proxy/processes/launch.ts";
import { MainProcess } from "../proxy/processes/main.ts";
import type { MainCalls } from "../proxy/processes/protocol.ts";
import { configOf, mainSettingsOf, ProxyWorker, type StartService } from "../proxy/processes/worker.ts";
import { UserError } from "../support/errors.ts";
import { createLog, type Log } from "../support/log.ts";
import { type SidecarFlags, sidecarSource } from "./sidecar.ts";

/** A main process that only deals out connections never loads the proxy. */
const startService: StartService = async (config, log, process) =>
  (await import("./service.ts")).startService(config, log, { process });

export async function startMain(
  urls: readonly string[],
  { config: file, ...flags }: SidecarFlags & { readonly config?: string },
): Promise<{ main: MainProcess; log: Log }> {
  const source = file === undefined ? sidecarSource(urls, flags) : { file, text: await readConfigFile(file) };
  const settings = mainSettingsOf(configOf(source));
  const log = createLog({ level: settings.logLevel });
  const main = new MainProcess({
    log,
    launchChild(calls) {
      // Loads what keeps the totals, whose files may be gone when this release's last worker ends.
      totalsOf([]).catch(() => {});
      return launchChild(["proxy", "--config", source.file, "--child"], calls, log);
    },
    launchInside: (calls) => launchInside(startService, calls, log),
    keepTotals: (lists) => totalsOf(lists as Family[][]),
  });
  await main.start(source, settings);
  return { main, log };
}

/** Resolves once the worker has stopped. It does so too when the main process has gone. */
export async function serveAsChild(stopping: Promise<unknown>): Promise<void> {
  if (!process.connected) throw new UserError("--child is for the processes that a proxy starts itself");
  let log: Log | undefined;
  const worker: ProxyWorker = new ProxyWorker(
    connectCalls<MainCalls>(process, () => worker),
    startService,
    ({ generation, worker: number, pid }) =>
      (log = createLog({ fields: { generation, worker: number, pid } })),
  );
  void Promise.race([stopping, once(process, "disconnect")]).then(() => worker.stop());
  await worker.ended;
  await log?.drain();
}
