/** Items under rising numbers, such as delivery tags, that leave in any order. */
export class SequenceMap<Item> {
  private items = new Map<number, Item>();
  /** No item has a lower number. */
  private floor = 0;

  get size(): number {
    return this.items.size;
  }

  /** `sequence` must be above every number in the map. */
  add(sequence: number, item: Item): void {
    if (this.items.size === 0) this.floor = sequence;
    this.items.set(sequence, item);
  }

  get(sequence: number): Item | undefined {
    return this.items.get(sequence);
  }

  take(sequence: number): Item | undefined {
    const item = this.items.get(sequence);
    this.items.delete(sequence);
    return item;
  }

  /** The lowest number in use, or Infinity. */
  lowest(): number {
    if (this.items.size === 0) return Infinity;
    // Stepping is cheapest over a short gap. An iterator first walks past every deleted entry.
    for (let steps = 0; steps < 256; steps++, this.floor++) {
      if (this.items.has(this.floor)) return this.floor;
    }
    return (this.floor = this.items.keys().next().value!);
  }

  /** Empties the map, and returns its entries in order. */
  takeAll(): [number, Item][] {
    const entries = [...this.items];
    this.items.clear();
    return entries;
  }

  /** Puts back entries that were taken. */
  restore(entries: [number, Item][]): void {
    for (const [sequence, item] of [...this.takeAll(), ...entries].sort((a, b) => a[0] - b[0])) {
      this.add(sequence, item);
    }
  }
}
