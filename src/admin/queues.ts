/** Every queue of the fleet, with its counts over all nodes. */

import { setTimeout as sleep } from "node:timers/promises";
import type { Fleet } from "../fleet/fleet.ts";
import type { Depths } from "../fleet/rabbit/depths.ts";
import { itemKey } from "../fleet/definitions/definitions.ts";
import { type Listing, matcher, MAX_ROWS } from "./listing.ts";

const CONSUMERS = "/consumers?columns=queue.vhost,queue.name";
const CONSUMERS_FRESH_MS = 2000;
/** Listing consumers may take up only one part in this many of a broker's time. */
const CONSUMERS_COST_SHARE = 25;
const CONSUMERS_WAIT_MS = 1000;
const CONSUMERS_TIMEOUT_MS = 5000;
const CONSUMERS_OLDEST_MS = 20_000;
const BY_NAME = new Intl.Collator("en", { numeric: true });

export const QUEUE_SORTS = ["messages", "name", "consumers", "ready", "unacked"] as const;
export type QueueSort = (typeof QUEUE_SORTS)[number];

export interface QueueQuery {
  readonly filter: string;
  readonly sort: QueueSort;
  /** From 1. One past the end gives the last. */
  readonly page: number;
}

export interface QueueRow {
  readonly vhost: string;
  readonly name: string;
  readonly type: string;
  readonly exclusive: boolean;
  /** The sum of the next three. */
  readonly messages: number;
  /** These two leave out the nodes that are down. */
  readonly ready: number;
  readonly unacked: number;
  /** On nodes that are down, as last counted. Null if one that may hold some has never been counted. */
  readonly unavailable: number | null;
  /** Null if no node lists its consumers. */
  readonly consumers: number | null;
  /** In the order of the listing's `nodes`. Null where the queue is absent, or did not answer. */
  readonly depths: ({ readonly ready: number; readonly unacked: number } | null)[];
}

export interface QueueListing extends Listing<QueueRow> {
  readonly page: number;
  /** When each was last counted. A node that is down keeps its last count. */
  readonly nodes: readonly { readonly name: string; readonly countedAt: string | undefined }[];
}

type Counts = readonly {
  readonly depths: Depths | undefined;
  readonly isDown: boolean;
  readonly isUnknown: boolean;
}[];
type ListedConsumer = { readonly queue?: { readonly vhost: string; readonly name: string } };
type Consumers = ReadonlyMap<string, number> | undefined;
type QueueSource = Pick<Fleet, "countQueues" | "depths" | "nodes" | "apis">;

/** Merges the nodes' counts only when one is new, since that holds up traffic in a fleet of many queues. */
export class Queues {
  readonly #fleet: QueueSource;
  #merged: { from: readonly unknown[]; rows: readonly QueueRow[] } = { from: [], rows: [] };
  #consumers: Consumers;
  #listing = { nextAtMs: 0, done: Promise.resolve() };

  constructor(fleet: QueueSource) {
    this.#fleet = fleet;
  }

  /** Fullest first. A node that is slow to count keeps its last count. */
  async all(): Promise<readonly QueueRow[]> {
    const fleet = this.#fleet;
    if (performance.now() > this.#listing.nextAtMs)
      this.#listing = { nextAtMs: Infinity, done: this.#listConsumers() };
    await Promise.all([fleet.countQueues(), Promise.race([this.#listing.done, sleep(CONSUMERS_WAIT_MS)])]);
    const down = new Map(fleet.nodes().flatMap((node) => (node.state === "down" ? [[node.name, node]] : [])));
    const counts = fleet.depths().map(({ node, depths }) => ({
      depths,
      isDown: down.has(node),
      isUnknown: !depths && down.get(node)?.mayHoldMessages === true,
    }));
    const from = [this.#consumers, ...counts.flatMap((count) => Object.values(count))];
    const known = this.#merged.from;
    if (from.length !== known.length || from.some((part, index) => part !== known[index]))
      this.#merged = { from, rows: merge(counts, this.#consumers) };
    return this.#merged.rows;
  }

  async list({ filter, sort, page: asked }: QueueQuery): Promise<QueueListing> {
    const matches = matcher(filter);
    const all = await this.all();
    // The queue of that very name comes first, however many others contain it.
    const rows = all
      .filter(({ vhost, name }) => matches([vhost, name]))
      .sort(
        (a, b) =>
          Number(b.name === filter) - Number(a.name === filter) ||
          (sort === "name" ? BY_NAME.compare(a.name, b.name) : (b[sort] ?? 0) - (a[sort] ?? 0)),
      );
    const page = Math.max(1, Math.min(asked, Math.ceil(rows.length / MAX_ROWS)));
    return {
      total: rows.length,
      page,
      rows: rows.slice((page - 1) * MAX_ROWS, page * MAX_ROWS),
      nodes: this.#fleet.depths().map(({ node, depths }) => ({ name: node, countedAt: depths?.time })),
    };
  }

  async #listConsumers(): Promise<void> {
    const beganMs = performance.now();
    this.#consumers = await readConsumers(this.#fleet);
    const nowMs = performance.now();
    const restMs = Math.max(CONSUMERS_FRESH_MS, CONSUMERS_COST_SHARE * (nowMs - beganMs));
    this.#listing.nextAtMs = nowMs + Math.min(restMs, CONSUMERS_OLDEST_MS);
  }
}

/** One consumer runs on several nodes, so the node with most of a queue's has its number. */
async function readConsumers(fleet: QueueSource): Promise<Consumers> {
  const lists = await Promise.all(
    fleet
      .apis()
      .map(async ({ management }) =>
        management
          ?.list<ListedConsumer>(CONSUMERS, { timeoutMs: CONSUMERS_TIMEOUT_MS })
          .catch(() => undefined),
      ),
  );
  const most = new Map<string, number>();
  for (const list of lists) {
    const counts = new Map<string, number>();
    for (const { queue } of list ?? []) {
      const key = itemKey(queue?.vhost ?? "", queue?.name ?? "");
      counts.set(key, (counts.get(key) ?? 0) + 1);
      most.set(key, Math.max(most.get(key) ?? 0, counts.get(key)!));
    }
  }
  return lists.some(Boolean) ? most : undefined;
}

function merge(counts: Counts, consumers: Consumers): QueueRow[] {
  const rows = new Map<string, { -readonly [Key in keyof QueueRow]: QueueRow[Key] }>();
  const isKnown = !counts.some(({ isUnknown }) => isUnknown);
  counts.forEach(({ depths, isDown }, index) => {
    for (const { vhost, name, type, exclusive, ready, unacked, counted } of depths?.queues ?? []) {
      const key = itemKey(vhost, name);
      const row = rows.get(key) ?? {
        vhost,
        name,
        type,
        exclusive,
        messages: 0,
        ready: 0,
        unacked: 0,
        unavailable: isKnown ? 0 : null,
        consumers: consumers ? (consumers.get(key) ?? 0) : null,
        depths: counts.map(() => null),
      };
      rows.set(key, row);
      row.messages += ready + unacked;
      if (!isDown) {
        row.ready += ready;
        row.unacked += unacked;
      } else if (row.unavailable !== null) row.unavailable += ready + unacked;
      if (counted) row.depths[index] = { ready, unacked };
    }
  });
  return [...rows.values()].sort((a, b) => b.messages - a.messages || (a.name < b.name ? -1 : 1));
}
