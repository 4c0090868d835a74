import type { NodeConfig } from "../../config/config.ts";
import type { FleetHost } from "../host.ts";
import { Management } from "./management.ts";
import type { Probe } from "./probe.ts";

const NODES_TIMEOUT_MS = 5000;

/** A node's management API, at the broker that its probe has chosen. */
export class FollowedApi {
  management: Management;
  readonly #host: FleetHost;
  readonly #probe: Probe;
  #madeFor: { generation: number; config: NodeConfig; brokers?: readonly string[] };

  constructor(host: FleetHost, probe: Probe) {
    this.#host = host;
    this.#probe = probe;
    this.management = new Management(host, probe.config, probe.index);
    this.#madeFor = { generation: probe.generation, config: probe.config };
  }

  /** True if it has moved to another broker or login. */
  follow(): boolean {
    const { generation, config, index } = this.#probe;
    if (this.#madeFor.generation === generation && this.#madeFor.config === config) return false;
    this.#madeFor = { generation, config };
    this.management.close();
    this.management = new Management(this.#host, config, index);
    return true;
  }

  /** The Erlang names of its brokers. */
  async brokers(): Promise<readonly string[]> {
    const list = (): Promise<{ name: string }[]> =>
      this.management.list("/nodes?columns=name", { timeoutMs: NODES_TIMEOUT_MS });
    return (this.#madeFor.brokers ??= (await list()).map(({ name }) => name).sort());
  }
}
