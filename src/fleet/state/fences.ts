/** What the shared values say of one node: who has fenced it, what it owes, and which version it should have. No I/O. */

import type { Entry, Row, Shared, Table } from "../peers/shared.ts";
import { type Change, deletesOf, keyOfChange, type Missed } from "./missed.ts";

const MAX_MISSED = 5000;
const MAX_FRAME_LENGTH = 4096;
const MAX_REPLACED = 8;

export interface Fence {
  /** Its proxy does not send the node changes, or is writing to it. Until that ends, nobody may lift it. */
  readonly held: boolean;
  readonly why: string;
}

/** Everything, all of a vhost, or what one route reaches. Names are in wire form. */
export type Holding = readonly [vhost?: string, route?: string];

export function keyOfHolding([vhost, route = ""]: Holding): string {
  return vhost === undefined ? "" : `${vhost.length} ${vhost}${route}`;
}

export interface Owed {
  readonly key: string;
  readonly entry: Entry<Missed>;
}

/** Whether the horizon voids a table's values: an ancient change must not come back from an old disk. */
export function expires(table: string): boolean {
  return table.startsWith("missed/");
}

export class Fences {
  /** By proxy. */
  readonly fences: Table<Fence>;
  /** By the change's key. */
  readonly missed: Table<Missed>;
  /** Purges and deletes that 0.2.0 meant to replay. */
  readonly destroyed: Table<unknown>;
  /** Has a value if `missed` was full. */
  readonly overflow: Table<true>;
  /** By proxy: what the node may hold. See `Holdings`. */
  readonly holds: Table<readonly Holding[]>;
  /** By proxy. Each is written to the node before any other sees it, so a node that lacks one has an old disk. */
  readonly versions: Table<string>;

  constructor(shared: Shared, node: string) {
    this.fences = shared.table(`fences/${node}`);
    this.missed = shared.table(`missed/${node}`);
    this.destroyed = shared.table(`destroyed/${node}`);
    this.overflow = shared.table(`overflow/${node}`);
    this.holds = shared.table(`holds/${node}`);
    this.versions = shared.table(`versions/${node}`);
  }

  /** It takes no publishes, and cannot become the home. */
  get isFenced(): boolean {
    return this.fences.live.size > 0 || this.owedCount > 0;
  }

  get owedCount(): number {
    return this.missed.live.size;
  }

  /** Rises with each fence and missed change. A comparison that began at another proves nothing. */
  get revision(): number {
    return this.fences.writes + this.missed.writes;
  }

  owed(): Owed[] {
    return [...this.missed.live].map(([key, entry]) => ({ key, entry }));
  }

  /** Whether a delete that it owes would undo the change with this key, if it took that now. */
  wouldUndo(key: string): boolean {
    return this.owedCount > 0 && this.#lastDelete(key) !== undefined;
  }

  /** Whether what it makes has been deleted since. */
  isVoid({ key, entry }: Owed): boolean {
    return (this.#lastDelete(key) ?? 0) > entry.stamp;
  }

  /** Writes down a change that it missed. Returns the row, unless that merged with one it has or found no room. */
  add(change: Change, stamp: number): Row | undefined {
    const key = keyOfChange(change);
    const table = this.missed;
    const earlier = table.live.get(key);
    const isRepeat =
      earlier &&
      deletesOf(key).length > 0 &&
      JSON.stringify(earlier.value!.change) === JSON.stringify(change);
    if (isRepeat && !this.isVoid({ key, entry: earlier })) return undefined;
    // There are no more removed definitions than the node had definitions.
    const fits = earlier || table.live.size < MAX_MISSED || (change.kind === "definition" && !change.digest);
    if (fits && (change.kind !== "method" || change.frame.length <= MAX_FRAME_LENGTH))
      return table.set(key, { change: following(earlier?.value!.change, change) }, stamp);
    return this.overflow.live.has("missed") ? undefined : this.overflow.set("missed", true);
  }

  /** Returns the keys of what 0.2.0 meant to destroy. A delete is still owed, in the form that keeps messages. */
  dropMissedPurges(): string[] {
    const dropped = [...this.destroyed.live];
    this.overflow.remove("destroyed");
    for (const [key, { stamp }] of dropped) {
      const [what, vhost, queue] = JSON.parse(key) as [string, string, string?];
      if (what !== "queue.purge") this.add({ kind: "deletion", vhost, queue }, stamp);
      this.destroyed.remove(key);
    }
    return dropped.map(([key]) => key);
  }

  /** Whether the queue, or its vhost, was lately deleted without the node. Names are in wire form. */
  missedDeleteOf(vhost: string, queue: string): boolean {
    return [queue, undefined].some((name) =>
      this.missed.all.has(keyOfChange({ kind: "deletion", vhost, queue: name })),
    );
  }

  /** Lifts every fence as it is now. One that another proxy sets meanwhile stays. */
  lift(): void {
    for (const proxy of this.fences.live.keys()) this.fences.remove(proxy);
    this.overflow.remove("missed");
  }

  #lastDelete(key: string): number | undefined {
    const stamps = deletesOf(key).flatMap((other) => this.missed.live.get(other)?.stamp ?? []);
    return stamps.length > 0 ? Math.max(...stamps) : undefined;
  }
}

/** The node may still have whatever the earlier change was to replace. */
function following(earlier: Change | undefined, change: Change): Change {
  if (change.kind !== "definition" || earlier?.kind !== "definition") return change;
  const over = [...new Set([...earlier.over, ...change.over])];
  return { ...change, over: over.slice(0, MAX_REPLACED) };
}
