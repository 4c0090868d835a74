import type { Config } from "../config/config.ts";
import type { Hub } from "../core/hub.ts";
import type { Fleet } from "../fleet/fleet.ts";
import type { Address } from "../support/address.ts";
import { listen } from "../support/listen.ts";
import type { Log } from "../support/log.ts";
import { Driver, settingsOf } from "./driver.ts";
import { Gate, admit } from "./listener.ts";

export interface RunningProxy {
  readonly address: Address;
  readonly fleet: Fleet;
  readonly hub: Hub;
  readonly gate: Gate;
  /** The config in force. */
  config(): Config;
  /** Whether a new client would be served. */
  ready(): boolean;
  /** Applies the whole config, or throws and applies none of it. */
  reload(config: Config): Promise<void>;
  /** Resolves once every client is closed, within the config's `shutdownTimeout`. */
  shutdown(): Promise<void>;
}

/** Resolves once it listens, whether or not a node is up. */
export async function startProxy(initial: Config, log: Log): Promise<RunningProxy> {
  let config = initial;
  const driver = new Driver(config, log);
  const { hub, fleet } = driver;
  const gate = new Gate(config, log);
  const server = gate.createServer((socket, origin) => admit(hub, socket, origin));
  const address = await listen(server, config.listen);
  server.on("error", (error) => log.error({ err: error }, "cannot accept a connection"));
  await driver.start();

  return {
    address,
    fleet,
    hub,
    gate,
    config: () => config,
    ready: () => !hub.stopping && fleet.ready(),
    async reload(next) {
      await fleet.reconfigure(next.nodes, next.health);
      hub.configure(settingsOf(next));
      gate.configure(next);
      config = next;
    },
    async shutdown() {
      server.close();
      await driver.stop(config.shutdownTimeoutMs);
    },
  };
}
