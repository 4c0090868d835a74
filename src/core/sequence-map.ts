/** A window this long and this sparse moves its items aside, so a straggler cannot keep it growing. */
const LONGEST_SPARSE_WINDOW = 1024;
const SPARSENESS = 8;

/** Items under rising numbers, such as delivery tags, that leave in any order but mostly oldest first. */
export class SequenceMap<Item> {
  size = 0;
  /** Numbers from `first` up to `end`, each at its number modulo the length, which is a power of two. */
  private window: (Item | undefined)[] = [];
  /** In use, unless the window is empty. */
  private first = 0;
  private end = 0;
  /** Items below the window, in order. */
  private stragglers: Map<number, Item> | undefined;

  /** `sequence` must be above every number in the map. */
  add(sequence: number, item: Item): void {
    if (this.first === this.end) this.first = this.end = sequence;
    if (sequence - this.first >= this.window.length) this.makeRoom(sequence);
    this.window[sequence & (this.window.length - 1)] = item;
    this.end = sequence + 1;
    this.size++;
  }

  private makeRoom(sequence: number): void {
    const entries = this.windowEntries();
    const span = sequence - this.first;
    if (span >= LONGEST_SPARSE_WINDOW && entries.length * SPARSENESS < span) {
      this.stragglers ??= new Map();
      for (const [number, item] of entries.splice(0)) this.stragglers.set(number, item);
      this.first = sequence;
    }
    const length = 2 ** Math.ceil(Math.log2(sequence - this.first + 4));
    this.window = Array.from({ length });
    for (const [number, item] of entries) this.window[number & (length - 1)] = item;
  }

  private windowEntries(): [number, Item][] {
    const entries: [number, Item][] = [];
    for (let sequence = this.first; sequence < this.end; sequence++) {
      const item = this.get(sequence);
      if (item !== undefined) entries.push([sequence, item]);
    }
    return entries;
  }

  get(sequence: number): Item | undefined {
    if (sequence < this.first) return this.stragglers?.get(sequence);
    return sequence < this.end ? this.window[sequence & (this.window.length - 1)] : undefined;
  }

  take(sequence: number): Item | undefined {
    const item = this.get(sequence);
    if (item === undefined) return undefined;
    this.size--;
    if (sequence < this.first) {
      this.stragglers!.delete(sequence);
      if (this.stragglers!.size === 0) this.stragglers = undefined;
      return item;
    }
    const mask = this.window.length - 1;
    this.window[sequence & mask] = undefined;
    while (this.first < this.end && this.window[this.first & mask] === undefined) this.first++;
    return item;
  }

  /** The lowest number in use, or Infinity. */
  lowest(): number {
    if (this.stragglers) return this.stragglers.keys().next().value!;
    return this.first < this.end ? this.first : Infinity;
  }

  /** In order. */
  entries(): [number, Item][] {
    return [...(this.stragglers ?? []), ...this.windowEntries()];
  }

  /** Empties the map, and returns its entries in order. */
  takeAll(): [number, Item][] {
    const entries = this.entries();
    this.window = [];
    this.stragglers = undefined;
    this.size = this.first = this.end = 0;
    return entries;
  }

  /** Puts back entries that were taken. */
  restore(entries: [number, Item][]): void {
    for (const [sequence, item] of [...this.takeAll(), ...entries].sort((a, b) => a[0] - b[0])) {
      this.add(sequence, item);
    }
  }
}
