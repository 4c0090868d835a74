import type { Journal } from "../journal.ts";
import type { Probe } from "./probe.ts";

/** Tells the journal what happens within clusters, which leaves their nodes' states as they are. */
export class BrokerNews {
  readonly #told = new WeakMap<Probe, { balanced: boolean; readonly left: Set<string> }>();

  report(journal: Journal, node: string, probe: Probe): void {
    const { cluster } = probe;
    if (!cluster) return;
    const told = this.#told.get(probe) ?? { balanced: false, left: new Set<string>() };
    this.#told.set(probe, told);
    const balanced = cluster.silenceMs !== undefined;
    if (balanced && !told.balanced)
      journal.note("info", node, `node ${node} is a cluster behind one address`);
    told.balanced = balanced;
    for (const { address, alive, reason } of balanced ? [] : probe.brokers()) {
      if (alive && told.left.delete(address))
        journal.note("info", node, `node ${node} uses ${address} again`);
      if (reason === undefined || told.left.has(address)) continue;
      told.left.add(address);
      journal.note("warn", node, `node ${node} has left a broker: ${reason}`);
    }
  }
}
