import type { Journal } from "../journal.ts";
import type { Probe } from "./probe.ts";

/** Tells the journal what befalls single brokers and the proxy's own login, which leaves their nodes' states as they are. */
export class BrokerNews {
  readonly #told = new WeakMap<
    Probe,
    { balanced: boolean; refusal?: string | undefined; readonly left: Set<string> }
  >();

  report(journal: Journal, node: string, probe: Probe): void {
    const { cluster } = probe;
    const told = this.#told.get(probe) ?? { balanced: false, left: new Set<string>() };
    this.#told.set(probe, told);
    const refusal = probe.alive ? probe.refusal : told.refusal;
    if (refusal !== told.refusal && refusal) journal.note("warn", node, `node ${node} ${refusal}`);
    else if (refusal !== told.refusal) journal.note("info", node, `node ${node} lets Warren in again`);
    told.refusal = refusal;
    if (!cluster) return;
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
