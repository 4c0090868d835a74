import { Copy } from "./copy.ts";

/** What is known of a copy, as bits. */
export const ACKED = 1;
export const REJECTED = 2;
/** A replay of it has been seen, so the first one may yet turn up, unmarked. */
export const HAS_TWIN = 4;
const FACT_BITS = 3;
const FACTS = (1 << FACT_BITS) - 1;

/** The six words of a copy, its facts and node, and the slot of the previous entry in its bucket. */
const ENTRY_WORDS = 8;
const ENTRY_BYTES = (ENTRY_WORDS + 1) * 4;
/** Entries that are looked through at once. Traffic would have to add three times as many in a tick to overtake that. */
const SLICE_ENTRIES = 8192;

/** One node's entries, among those with these numbers. */
interface Range {
  readonly node: number;
  readonly from: number;
  readonly end: number;
}

/** The latest entries, in a fixed space that the garbage collector never looks into. */
class Ring {
  readonly capacity: number;
  /** Entries ever added. */
  added = 0;
  private slot = 0;
  private readonly words: Int32Array;
  private readonly newest: Int32Array;

  constructor(sizeBytes: number) {
    this.capacity = Math.max(1, Math.floor(sizeBytes / ENTRY_BYTES));
    // Written now, so that the process has its full size from the start, and does not seem to leak for hours.
    this.words = new Int32Array(this.capacity * ENTRY_WORDS).fill(0);
    this.newest = new Int32Array(this.capacity).fill(0);
  }

  add(copy: Copy, note: number): void {
    const { words, slot, capacity } = this;
    const at = slot * ENTRY_WORDS;
    const bucket = copy.key % capacity;
    words[at] = copy.origin1;
    words[at + 1] = copy.origin2;
    words[at + 2] = copy.serial1;
    words[at + 3] = copy.serial2;
    words[at + 4] = copy.way1;
    words[at + 5] = copy.way2;
    words[at + 6] = note;
    words[at + 7] = this.newest[bucket]!;
    this.newest[bucket] = slot;
    this.slot = slot + 1 === capacity ? 0 : slot + 1;
    this.added++;
  }

  /** A link to a slot that has been written over leads to a younger entry, which ends the search. */
  factsOf(copy: Copy): number {
    const { words, capacity } = this;
    let facts = 0;
    for (let slot = this.newest[copy.key % capacity]!, lastAge = -1; ;) {
      const age = (this.slot - 1 - slot + capacity) % capacity;
      if (age <= lastAge) return facts & FACTS;
      const at = slot * ENTRY_WORDS;
      if (
        words[at + 3] === copy.serial2 &&
        words[at + 4] === copy.way1 &&
        words[at + 5] === copy.way2 &&
        words[at + 2] === copy.serial1 &&
        words[at + 1] === copy.origin2 &&
        words[at] === copy.origin1
      )
        facts |= words[at + 6]!;
      lastAge = age;
      slot = words[at + 7]!;
    }
  }

  copyTo(other: Ring, { node, from, end }: Range): void {
    const { words } = this;
    for (let number = from; number < end; number++) {
      const at = (number % this.capacity) * ENTRY_WORDS;
      if ((words[at + 6]! & ~FACTS) !== node) continue;
      other.add(
        new Copy(
          words[at]!,
          words[at + 1]!,
          words[at + 2]!,
          words[at + 3]!,
          words[at + 4]!,
          words[at + 5]!,
          false,
        ),
        words[at + 6]!,
      );
    }
  }
}

/**
 * What this proxy's clients have settled. Half of it holds the latest. The other half holds what a failure
 * has put in doubt, which healthy traffic must not push out while the node is away.
 */
export class Memory {
  readonly sizeBytes: number;
  private readonly latest: Ring;
  private readonly inDoubt: Ring;
  private readonly savedUpTo = new Map<number, number>();
  private readonly unsaved: Range[] = [];

  constructor(sizeBytes: number) {
    this.sizeBytes = sizeBytes;
    this.latest = new Ring(sizeBytes / 2);
    this.inDoubt = new Ring(sizeBytes / 2);
  }

  add(copy: Copy, fact: number, nodeSeed: number): void {
    this.latest.add(copy, fact | (nodeSeed << FACT_BITS));
  }

  addInDoubt(copy: Copy, fact: number): void {
    this.inDoubt.add(copy, fact);
  }

  /** The node may have lost its latest acks. One failure takes at most a quarter of the room. */
  doubt(nodeSeed: number): void {
    const { latest } = this;
    const from = Math.max(this.savedUpTo.get(nodeSeed) ?? 0, latest.added - Math.ceil(latest.capacity / 4));
    this.saveSlice({ node: nodeSeed << FACT_BITS, from, end: latest.added });
    this.savedUpTo.set(nodeSeed, latest.added);
  }

  /** Saves what is in doubt a slice at a time, so that it does not hold up the failover. */
  tick(): void {
    for (const range of this.unsaved.splice(0)) this.saveSlice(range);
  }

  private saveSlice(range: Range): void {
    const end = Math.min(range.end, range.from + SLICE_ENTRIES);
    this.latest.copyTo(this.inDoubt, { ...range, end });
    if (end < range.end) this.unsaved.push({ ...range, from: end });
  }

  hasTwin(copy: Copy): boolean {
    return this.inDoubt.added > 0 && (this.inDoubt.factsOf(copy) & HAS_TWIN) !== 0;
  }

  factsOf(copy: Copy): number {
    return this.latest.factsOf(copy) | this.inDoubt.factsOf(copy);
  }
}
