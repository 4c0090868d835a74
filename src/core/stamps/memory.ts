import { type Copy, bucketOf } from "./copy.ts";

/** What is known of a copy, as bits. The first five are stored. */
export const ACKED = 1;
export const REJECTED = 2;
/** A replay of it has been seen, so the first one may yet turn up, unmarked. */
export const HAS_TWIN = 4;
/** A failure may have undone its settlement, and has yet to excuse a drop. */
export const UNDONE = 8;
/** It is settled or held, and no failure has touched that. */
export const INTACT = 16;
/** A client has had this sending of its publish; or has settled another, which only a replay can make. */
export const SAME_SENDING = 32;
export const OTHER_SENDING = 64;
/** A client holds it, and a failure has made this twin. */
export const HELD = 128;

export const SETTLED: number = ACKED | REJECTED;
/** A note holds the stored facts, above them the sending, and in the rest part of the node's seed. */
const FACTS = 31;
const SENDING_SHIFT = 5;
const NODE_SHIFT = 10;

/** After the six words of a copy. `PREVIOUS` is the slot of the entry before it in its bucket. */
const NOTE = 6;
const LANE = 7;
const TAKEN_AT = 8;
const PREVIOUS = 9;
const ENTRY_WORDS = 10;
export const ENTRY_BYTES: number = (ENTRY_WORDS + 1) * 4;
/** Entries that are looked through at once. Traffic would have to add three times as many in a tick to overtake that. */
const SLICE_ENTRIES = 8192;

/** The failures of one tick, and the numbers of the entries that have yet to be looked through for them. */
interface Failures {
  from: number;
  end: number;
  /** For each node, the number of the first entry after its failure. */
  readonly nodes: Map<number, number>;
  readonly lanes: Set<number>;
}

/** The latest entries, in a fixed space that the garbage collector never looks into. An entry is named by its offset. */
class Ring {
  readonly capacity: number;
  readonly words: Int32Array;
  /** Entries ever added. */
  added = 0;
  private slot = 0;
  private readonly newest: Int32Array;

  constructor(sizeBytes: number) {
    this.capacity = Math.max(1, Math.floor(sizeBytes / ENTRY_BYTES));
    // Written now, so that the process has its full size from the start, and does not seem to leak for hours.
    this.words = new Int32Array(this.capacity * ENTRY_WORDS).fill(0);
    this.newest = new Int32Array(this.capacity).fill(0);
  }

  add(copy: Copy, facts: number, nodeSeed = 0, lane = 0): void {
    const { words } = this;
    const at = this.append(copy.key);
    words[at] = copy.origin1;
    words[at + 1] = copy.origin2;
    words[at + 2] = copy.serial1;
    words[at + 3] = copy.serial2;
    words[at + 4] = copy.way1;
    words[at + 5] = copy.way2;
    words[at + NOTE] = facts | (copy.sending << SENDING_SHIFT) | (nodeSeed << NODE_SHIFT);
    words[at + LANE] = lane;
    words[at + TAKEN_AT] = copy.takenAt;
  }

  /** Adds an entry of another ring, and returns its offset here. */
  addFrom({ words }: Ring, from: number): number {
    const at = this.append(bucketOf(words[from + 1]!, words[from + 3]!, words[from + 4]!));
    for (let word = 0; word < PREVIOUS; word++) this.words[at + word] = words[from + word]!;
    return at;
  }

  private append(key: number): number {
    const { slot, capacity } = this;
    const at = slot * ENTRY_WORDS;
    this.words[at + PREVIOUS] = this.newest[key % capacity]!;
    this.newest[key % capacity] = slot;
    this.slot = slot + 1 === capacity ? 0 : slot + 1;
    this.added++;
    return at;
  }

  /** How many entries have been added since this one. */
  ageOf(at: number): number {
    return (this.slot - 1 - at / ENTRY_WORDS + this.capacity) % this.capacity;
  }

  /** The copy's newest entry, or the next older than `after`; -1 if there is none. */
  find(copy: Copy, after = -1): number {
    const { words } = this;
    let slot = after < 0 ? this.newest[copy.key % this.capacity]! : words[after + PREVIOUS]!;
    for (let lastAge = after < 0 ? -1 : this.ageOf(after); ;) {
      const at = slot * ENTRY_WORDS;
      const age = this.ageOf(at);
      // A link to a slot that has been written over leads to a younger entry.
      if (age <= lastAge) return -1;
      if (
        words[at + 3] === copy.serial2 &&
        words[at + 4] === copy.way1 &&
        words[at + 5] === copy.way2 &&
        words[at + 2] === copy.serial1 &&
        words[at + 1] === copy.origin2 &&
        words[at] === copy.origin1
      )
        return at;
      lastAge = age;
      slot = words[at + PREVIOUS]!;
    }
  }

  /** The copy's entries, but for those of deliveries that were taken before `since`. */
  *entriesOf(copy: Copy, since: number): Iterable<number> {
    for (let at = this.find(copy); at >= 0; at = this.find(copy, at))
      if (this.words[at + TAKEN_AT]! >= since) yield at;
  }

  /** What an entry says of this sending of its copy. */
  factsAt(at: number, { sending }: Copy): number {
    const note = this.words[at + NOTE]!;
    if (!(note & SETTLED)) return 0;
    const isSame = ((note >> SENDING_SHIFT) & FACTS) === sending;
    return isSame ? (note & FACTS) | SAME_SENDING : (note & SETTLED) | OTHER_SENDING;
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
  private unsaved: Failures[] = [];
  private thisTick: Failures | undefined;

  constructor(sizeBytes: number) {
    this.sizeBytes = sizeBytes;
    this.latest = new Ring(sizeBytes / 2);
    this.inDoubt = new Ring(sizeBytes / 2);
  }

  /** A settlement that has gone to a node. */
  add(copy: Copy, fact: number, nodeSeed: number, lane: number): void {
    this.latest.add(copy, fact | INTACT, nodeSeed, lane);
  }

  addInDoubt(copy: Copy, facts: number): void {
    this.inDoubt.add(copy, facts);
  }

  /** The node may have lost its latest acks. */
  doubtNode(nodeSeed: number): void {
    this.failures().nodes.set((nodeSeed << NODE_SHIFT) >> NODE_SHIFT, this.latest.added);
  }

  doubtLane(lane: number): void {
    this.failures().lanes.add(lane);
  }

  /** One failure takes at most a quarter of the room. */
  private failures(): Failures {
    const { added, capacity } = this.latest;
    if (!this.thisTick) {
      const from = Math.max(0, added - Math.ceil(capacity / 4));
      this.unsaved.push((this.thisTick = { from, end: added, nodes: new Map(), lanes: new Set() }));
    }
    this.thisTick.end = added;
    return this.thisTick;
  }

  /** Saves what is in doubt a slice at a time, so that it does not hold up the failover. */
  tick(): void {
    const { added, capacity } = this.latest;
    this.thisTick = undefined;
    for (const failures of this.unsaved) {
      failures.from = Math.max(failures.from, added - capacity);
      const end = Math.min(failures.end, failures.from + SLICE_ENTRIES);
      for (; failures.from < end; failures.from++) this.saveIfUndone(failures.from, failures);
    }
    this.unsaved = this.unsaved.filter(({ from, end }) => from < end);
  }

  private saveIfUndone(number: number, { nodes, lanes }: Failures): void {
    const { latest, inDoubt } = this;
    const at = (number % latest.capacity) * ENTRY_WORDS;
    const note = latest.words[at + NOTE]!;
    if (!(note & INTACT)) return;
    if (number >= (nodes.get(note >> NODE_SHIFT) ?? 0) && !lanes.has(latest.words[at + LANE]!)) return;
    latest.words[at + NOTE]! &= ~INTACT;
    inDoubt.words[inDoubt.addFrom(latest, at) + NOTE]! |= UNDONE;
  }

  hasTwin(copy: Copy): boolean {
    const { inDoubt } = this;
    if (inDoubt.added === 0) return false;
    for (let at = inDoubt.find(copy); at >= 0; at = inDoubt.find(copy, at))
      if (inDoubt.words[at + NOTE]! & HAS_TWIN) return true;
    return false;
  }

  /** `since`: when its queue was last deleted. */
  factsOf(copy: Copy, since: number): number {
    const { latest, inDoubt } = this;
    let facts = 0;
    for (const at of latest.entriesOf(copy, since)) {
      for (const failures of this.unsaved) this.saveIfUndone(latest.added - 1 - latest.ageOf(at), failures);
      facts |= latest.factsAt(at, copy);
    }
    for (const at of inDoubt.entriesOf(copy, since)) facts |= inDoubt.factsAt(at, copy);
    return facts;
  }

  /** Uses up one failure's excuse, after `factsOf` has said that there is one. */
  spend(copy: Copy, since: number): void {
    const { inDoubt } = this;
    const at = [...inDoubt.entriesOf(copy, since)].find((each) => inDoubt.factsAt(each, copy) & UNDONE);
    if (at !== undefined) inDoubt.words[at + NOTE]! &= ~UNDONE;
  }
}
