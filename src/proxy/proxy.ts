import { setTimeout as sleep } from "node:timers/promises";
import type { Config } from "../config/config.ts";
import { withPasswords } from "../config/passwords.ts";
import type { Hub } from "../core/hub.ts";
import type { Fleet } from "../fleet/fleet.ts";
import type { Address } from "../support/address.ts";
import { messageOf } from "../support/errors.ts";
import type { Log } from "../support/log.ts";
import { Turns } from "../support/turns.ts";
import type { Duplicates } from "./duplicates.ts";
import { Driver, settingsOf } from "./driver.ts";
import { Gate, admit } from "./listener.ts";
import { realMachine } from "./machine.ts";
import { ONLY_PROCESS, type ProxyProcess } from "./processes/process.ts";
import { type CertificateStatus, ProxyTls } from "./tls.ts";

/** The end of `shutdownTimeout`, kept for leaving the nodes and writing the last log lines. */
const EXIT_MS = 1000;
const PASSWORDS_EVERY_MS = 1000;
const PASSWORDS_AT_REST_MS = 5000;
/** A new password may reach its file before it reaches the broker, whose log each refusal adds to. */
const PASSWORDS_RETRY_MS = 3000;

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
  let config = await withPasswords(initial);
  const tls = await ProxyTls.open(config, log);
  const driver = new Driver({ ...config, nodes: tls.nodesOf(config) }, log, realMachine(tls.dialer));
  const { hub, fleet } = driver;
  const gate = new Gate(config, log, process);
  const server = gate.createServer((socket, origin) => admit(hub, socket, origin));
  const plainAddress = config.listen && (await process.listen("listen", server, config.listen));
  server.on("error", (error) => log.error({ err: error }, "cannot accept a connection"));
  await tls.listen(hub, gate, process);
  await driver.start();

  const changes = new Turns();
  /** Changes take turns. Without `given`, it keeps the config in force and takes only new passwords. */
  const change = (given?: Config): Promise<void> =>
    changes.take(async () => {
      const next = await withPasswords(given ?? config);
      if (next === config && !given) return;
      await tls.reload(next, () => fleet.reconfigure(tls.nodesOf(next), next.health));
      fleet.setBalance(next.balance);
      hub.configure(settingsOf(next));
      gate.configure(next);
      config = next;
      if (!given) log.info("a new password is in use");
    });
  void followPasswords(driver, log, change);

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
    reload: change,
    async shutdown() {
      server.close();
      tls.close();
      const { shutdownTimeoutMs } = config;
      await driver.stop(shutdownTimeoutMs - Math.min(EXIT_MS, shutdownTimeoutMs / 3));
    },
  };
}

/** By content, since a mounted Secret changes by a swap of links. */
async function followPasswords({ hub, rest }: Driver, log: Log, take: () => Promise<void>): Promise<void> {
  for (let problem = ""; ;) {
    const everyMs = rest.isResting ? PASSWORDS_AT_REST_MS : PASSWORDS_EVERY_MS;
    await sleep(problem ? PASSWORDS_RETRY_MS : everyMs, undefined, { ref: false });
    if (hub.stopping) return;
    const reason = await take().then(() => "", messageOf);
    if (reason && reason !== problem) log.warn({ reason }, "a password file is not in use; trying again");
    problem = reason;
  }
}
