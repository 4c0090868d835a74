/** What the shared values say of one node: who has fenced it, what it owes, and which version it should have. No I/O. */

import type { Entry, Row, Shared, Table } from "../peers/shared.ts";
import { type Change, deletesOf, destroys, keyOf, type Missed } from "./missed.ts";

/** Of purges and deletes, and again of all other changes. */
export const MAX_MISSED = 5000;
const MAX_FRAME_LENGTH = 4096;
const MAX_REPLACED = 8;

export interface Fence {
  /** Its proxy does not send the node changes, or is writing to it. Until that ends, nobody may lift it. */
  readonly held: boolean;
  readonly why: string;
}

export interface Owed {
  readonly table: Table<Missed>;
  readonly key: string;
  readonly entry: Entry<Missed>;
}

/** Whether the horizon voids a table's values: an ancient purge must not come back from an old disk. */
export function expires(table: string): boolean {
  return /^(missed|destroyed)\//.test(table);
}

export class Fences {
  /** By proxy. */
  readonly fences: Table<Fence>;
  /** By the change's key. Those that destroy messages are apart from the rest. */
  readonly missed: Table<Missed>;
  readonly destroyed: Table<Missed>;
  /** Says which of those two was full. */
  readonly overflow: Table<true>;
  /** By proxy. Each is written to the node before any other sees it, so a node that lacks one has an old disk. */
  readonly versions: Table<string>;

  constructor(shared: Shared, node: string) {
    this.fences = shared.table(`fences/${node}`);
    this.missed = shared.table(`missed/${node}`);
    this.destroyed = shared.table(`destroyed/${node}`);
    this.overflow = shared.table(`overflow/${node}`);
    this.versions = shared.table(`versions/${node}`);
  }

  /** It takes no publishes, and cannot become the home. */
  get isFenced(): boolean {
    return this.fences.live.size > 0 || this.owedCount > 0 || this.lostPurges;
  }

  get owedCount(): number {
    return this.missed.live.size + this.destroyed.live.size;
  }

  /** It may hold messages that were purged, and nothing says which. */
  get lostPurges(): boolean {
    return this.overflow.live.has("destroyed");
  }

  /** Rises with each fence and missed change. A comparison that began at another proves nothing. */
  get revision(): number {
    return this.fences.writes + this.missed.writes + this.destroyed.writes;
  }

  owed(): Owed[] {
    return [this.destroyed, this.missed].flatMap((table) =>
      [...table.live].map(([key, entry]) => ({ table, key, entry })),
    );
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
  add(missed: Missed, stamp: number): Row | undefined {
    const key = keyOf(missed.change);
    const table = destroys(key) ? this.destroyed : this.missed;
    const earlier = table.live.get(key);
    const isRepeat =
      earlier &&
      deletesOf(key).length > 0 &&
      JSON.stringify(earlier.value!.change) === JSON.stringify(missed.change);
    if (isRepeat && !this.isVoid({ table, key, entry: earlier })) return undefined;
    const { change } = missed;
    // There are no more removed definitions than the node had definitions.
    const fits = earlier || table.live.size < MAX_MISSED || (change.kind === "definition" && !change.digest);
    if (fits && (change.kind !== "method" || change.frame.length <= MAX_FRAME_LENGTH))
      return table.set(key, { ...missed, change: following(earlier?.value!.change, change) }, stamp);
    const name = table === this.destroyed ? "destroyed" : "missed";
    return this.overflow.live.has(name) ? undefined : this.overflow.set(name, true);
  }

  /** Lifts every fence as it is now. One that another proxy sets meanwhile stays. */
  lift(): void {
    for (const proxy of this.fences.live.keys()) this.fences.remove(proxy);
    this.overflow.remove("missed");
  }

  #lastDelete(key: string): number | undefined {
    const stamps = deletesOf(key).flatMap(
      (other) => (this.destroyed.live.get(other) ?? this.missed.live.get(other))?.stamp ?? [],
    );
    return stamps.length > 0 ? Math.max(...stamps) : undefined;
  }
}

/** The node may still have whatever the earlier change was to replace. */
function following(earlier: Change | undefined, change: Change): Change {
  if (change.kind !== "definition" || earlier?.kind !== "definition") return change;
  const over = [...new Set([...earlier.over, ...change.over])];
  return { ...change, over: over.slice(0, MAX_REPLACED) };
}
