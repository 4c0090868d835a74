/** Keeps sync from removing what outsiders have made on a node other than the home. */

import { type Item, queueKey, type Snapshot } from "../definitions/definitions.ts";
import { isTopology, type Step } from "../definitions/plan.ts";
import { NOTHING } from "../definitions/reader.ts";
import type { Endpoint } from "../host.ts";
import { countOverAmqp } from "../rabbit/depths.ts";
import { ManagementError } from "../rabbit/management.ts";
import type { OutsiderList } from "../rabbit/outsiders.ts";

/** RabbitMQ lists a new connection late, and the list is read only now and then. */
const LISTED_WITHIN_MS = 15_000;

export interface SparedNode {
  readonly endpoint: Endpoint;
  readonly outsiders: OutsiderList;
  readonly stage: string;
}

const idOf = ({ kind, key }: Pick<Item, "kind" | "key">): string => `${kind} ${key}`;

export class Spares {
  readonly #node: SparedNode;
  #before = NOTHING;
  /** What has appeared on the node alone in a move, and until when it stays. */
  #keptUntilMs = new Map<string, number>();

  constructor(node: SparedNode) {
    this.#node = node;
  }

  /** The same steps, with "keep" for each removal of an outsider's topology. */
  async apply(steps: readonly Step[], node: Snapshot, isMoving: (vhost: string) => boolean): Promise<Step[]> {
    const spare = steps.flatMap((step) =>
      step.action === "remove" && !step.home && isTopology(step.kind) ? [step.node!] : [],
    );
    const kept = new Set([
      ...this.#madeInMove(spare.filter(({ row }) => isMoving(row.vhost))),
      ...leadingTo(await this.#consumed(spare, node), node),
    ]);
    this.#before = node;
    return steps.map((step) =>
      step.action === "remove" && !step.home && kept.has(idOf(step)) ? { ...step, action: "keep" } : step,
    );
  }

  /** In a move, outsiders are expected on both nodes. What appears beside one is its own, also once it has left. */
  #madeInMove(spare: readonly Item[]): string[] {
    const { endpoint, outsiders, stage } = this.#node;
    const nowMs = endpoint.host.clock.nowMs();
    const visited = new Set(outsiders.last.rows.map(({ vhost }) => vhost));
    const earlier = this.#keptUntilMs;
    this.#keptUntilMs = new Map();
    for (const item of spare) {
      const isNew = !this.#before[item.kind].has(item.key);
      const untilMs = isNew ? nowMs + (stage === "admitted" ? LISTED_WITHIN_MS : 0) : earlier.get(idOf(item));
      if (untilMs !== undefined)
        this.#keptUntilMs.set(idOf(item), visited.has(item.row.vhost) ? Infinity : untilMs);
    }
    return [...this.#keptUntilMs].flatMap(([id, untilMs]) => (nowMs < untilMs ? [id] : []));
  }

  /** A consumer of a queue that the home lacks is an outsider's too: a proxy's consumers end with the home's queue. */
  async #consumed(spare: readonly Item[], node: Snapshot): Promise<string[]> {
    if (spare.length === 0) return [];
    const { endpoint, outsiders } = this.#node;
    const consumed = outsiders.last.rows.flatMap(({ vhost, queues }) =>
      queues.map((name) => queueKey(vhost, name)),
    );
    const spareQueues = new Set(spare.flatMap(({ kind, key }) => (kind === "queues" ? [key] : [])));
    const bound = [...node.bindings.values()].flatMap(({ row }) =>
      row.destination_type === "queue" && spareQueues.has(queueKey(row.vhost, row.destination)) ? [row] : [],
    );
    for (const vhost of new Set(bound.map((row) => row.vhost))) {
      const names = [...new Set(bound.flatMap((row) => (row.vhost === vhost ? [row.destination] : [])))];
      const counts = await countOverAmqp(endpoint, vhost, names).catch((error: unknown) => {
        if (!(error instanceof ManagementError)) throw error;
      });
      for (const name of names) if (counts?.get(name)?.consumers) consumed.push(queueKey(vhost, name));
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
      if (!ends.has(idOf({ kind, key: queueKey(vhost, destination) }))) continue;
      const exchange = idOf({ kind: "exchanges", key: queueKey(vhost, source) });
      leading.add(idOf(binding)).add(exchange);
      ends.add(exchange);
    }
  }
  return leading;
}
