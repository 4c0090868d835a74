import type { Config } from "../config/config.ts";
import type { Hub } from "../core/hub.ts";
import type { Fleet } from "../fleet/fleet.ts";
import type { Address } from "../support/address.ts";
import type { Log } from "../support/log.ts";
import type { Duplicates } from "./duplicates.ts";
import { Driver, settingsOf } from "./driver.ts";
import { Gate, admit } from "./listener.ts";
import { realMachine } from "./machine.ts";
import { ONLY_PROCESS, type ProxyProcess } from "./processes/process.ts";
import { type CertificateStatus, ProxyTls } from "./tls.ts";

/** The end of `shutdownTimeout`, kept for leaving the nodes and writing the last log lines. */
const EXIT_MS = 1000;

export interface RunningProxy {
  /** The plain listener's, or the TLS listener's if that is the only one. */
  readonly address: Address;
  readonly tlsAddress: Address | undefined;
  readonly fleet: Fleet;
  readonly duplicates: Duplicates;
  readonly hub: Hub;
  readonly gate: Gate;
  readonly process: ProxyProcess;
  /** The config in force. */
  config(): Config;
  /** One entry for `tls` and one for `nodeTls`, if the config has them. */
  certificates(): CertificateStatus[];
  readonly httpsFor: ProxyTls["httpsFor"];
  /** Whether a new client would be served. */
  ready(): boolean;
  /** Applies the whole config, or throws and applies none of it. */
  reload(config: Config): Promise<void>;
  /** Resolves once every client is closed, within the config's `shutdownTimeout`. */
  shutdown(): Promise<void>;
}

/** Resolves once it listens, whether or not a node is up. */
export async function startProxy(
  initial: Config,
  log: Log,
  process: ProxyProcess = ONLY_PROCESS,
): Promise<RunningProxy> {
  let config = initial;
  const tls = await ProxyTls.open(config, log);
  const driver = new Driver({ ...config, nodes: tls.nodesOf(config) }, log, realMachine(tls.dialer));
  const { hub, fleet } = driver;
  const gate = new Gate(config, log, process);
  const server = gate.createServer((socket, origin) => admit(hub, socket, origin));
  const plainAddress = config.listen && (await process.listen("listen", server, config.listen));
  server.on("error", (error) => log.error({ err: error }, "cannot accept a connection"));
  await tls.listen(hub, gate, process);
  await driver.start();

  return {
    address: plainAddress ?? tls.address!,
    tlsAddress: tls.address,
    certificates: () => tls.status(),
    httpsFor: (key) => tls.httpsFor(key),
    fleet,
    duplicates: driver.duplicates,
    hub,
    gate,
    process,
    config: () => config,
    ready: () => !hub.stopping && fleet.ready() && (plainAddress !== undefined || !tls.expired),
    async reload(next) {
      await tls.reload(next, () => fleet.reconfigure(tls.nodesOf(next), next.health));
      fleet.setBalance(next.balance);
      hub.configure(settingsOf(next));
      gate.configure(next);
      config = next;
    },
    async shutdown() {
      server.close();
      tls.close();
      const { shutdownTimeoutMs } = config;
      await driver.stop(shutdownTimeoutMs - Math.min(EXIT_MS, shutdownTimeoutMs / 3));
    },
  };
}
