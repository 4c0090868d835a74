/** Keeps sync from removing what outsiders have made on a node other than the home. */

import { type Item, itemKey, type Snapshot } from "../definitions/definitions.ts";
import { isLasting, isTopology, type Step } from "../definitions/plan.ts";
import type { Endpoint } from "../host.ts";
import type { Table } from "../peers/shared.ts";
import { countOverAmqp } from "../rabbit/depths.ts";
import { ManagementError } from "../rabbit/management.ts";
import type { OutsiderList } from "../rabbit/outsiders.ts";
import { digestOf } from "../state/missed.ts";

const MAX_RECORDED = 1000;
/** Another proxy's read of the node may be this much older than the record of what has appeared there. */
const READ_LAG_MS = 60_000;

export interface SparedNode {
  readonly endpoint: Endpoint;
  readonly outsiders: OutsiderList;
}

export interface Sparing {
  /** Whether a drain concerns the vhost. */
  readonly isMoving: (vhost: string) => boolean;
  /** What outsiders have made on the node, by a digest of its kind and key. */
  readonly made: Table<true>;
}

const idOf = ({ kind, key }: Pick<Item, "kind" | "key">): string => `${kind} ${key}`;
const recordedAs = (item: Item): string => digestOf({ ...item, content: idOf(item) });

export class Spares {
  readonly #node: SparedNode;
  /** The home and the node at the last comparison. */
  #before: readonly Snapshot[] = [];

  constructor(node: SparedNode) {
    this.#node = node;
  }

  /** The same steps, with "keep" for each removal of an outsider's topology. */
  async apply(steps: readonly Step[], home: Snapshot, node: Snapshot, sparing: Sparing): Promise<Step[]> {
    const spare = steps.flatMap((step) =>
      step.action === "remove" && !step.home && isTopology(step.kind) ? [step.node!] : [],
    );
    this.#record(spare, node, sparing);
    this.#before = [home, node];
    const kept = new Set([
      ...spare.filter((item) => sparing.made.get(recordedAs(item))).map(idOf),
      ...leadingTo(await this.#consumed(spare, node), node),
    ]);
    return steps.map((step) =>
      step.action === "remove" && !step.home && kept.has(idOf(step)) ? { ...step, action: "keep" } : step,
    );
  }

  /** In a move, outsiders are expected on both nodes. What appears on one, and was not on the home, is theirs. */
  #record(spare: readonly Item[], node: Snapshot, { isMoving, made }: Sparing): void {
    const { endpoint, outsiders } = this.#node;
    const hasAppeared = (item: Item): boolean =>
      this.#before.length > 0
        ? !this.#before.some((snapshot) => snapshot[item.kind].has(item.key))
        : outsiders.last.rows.some(({ vhost }) => vhost === item.row.vhost);
    const present = new Set(made.live.size > 0 ? spare.map(recordedAs) : []);
    const readSinceMs = endpoint.host.clock.wallMs() - READ_LAG_MS;
    for (const [key, { stamp }] of made.live) if (!present.has(key) && stamp < readSinceMs) made.remove(key);
    for (const item of spare) {
      const isTheirs = isMoving(item.row.vhost) && isLasting(item, node) && hasAppeared(item);
      if (isTheirs && made.live.size < MAX_RECORDED) made.set(recordedAs(item), true);
    }
  }

  /** A consumer of a queue that the home lacks is an outsider's too: a proxy's consumers end with the home's queue. */
  async #consumed(spare: readonly Item[], node: Snapshot): Promise<string[]> {
    if (spare.length === 0) return [];
    const { endpoint, outsiders } = this.#node;
    const consumed = outsiders.last.rows.flatMap(({ vhost, queues }) =>
      queues.map((name) => itemKey(vhost, name)),
    );
    const spareQueues = new Set(spare.flatMap(({ kind, key }) => (kind === "queues" ? [key] : [])));
    const bound = [...node.bindings.values()].flatMap(({ row }) =>
      row.destination_type === "queue" && spareQueues.has(itemKey(row.vhost, row.destination)) ? [row] : [],
    );
    for (const vhost of new Set(bound.map((row) => row.vhost))) {
      const names = [...new Set(bound.flatMap((row) => (row.vhost === vhost ? [row.destination] : [])))];
      const counts = await countOverAmqp(endpoint, vhost, names).catch((error: unknown) => {
        if (!(error instanceof ManagementError)) throw error;
      });
      for (const name of names) if (counts?.get(name)?.consumers) consumed.push(itemKey(vhost, name));
    }
    return consumed;
  }
}

/** The bindings and exchanges by which a message can reach these queues. */
function leadingTo(queues: readonly string[], { bindings }: Snapshot): Set<string> {
  const leading = new Set<string>();
  const ends = new Set(queues.map((key) => idOf({ kind: "queues", key })));
  for (let count = 0; count < ends.size;) {
    count = ends.size;
    for (const binding of bindings.values()) {
      const { vhost, source, destination, destination_type: type } = binding.row;
      const kind = type === "queue" ? "queues" : "exchanges";
      if (!ends.has(idOf({ kind, key: itemKey(vhost, destination) }))) continue;
      const exchange = idOf({ kind: "exchanges", key: itemKey(vhost, source) });
      leading.add(idOf(binding)).add(exchange);
      ends.add(exchange);
    }
  }
  return leading;
}
