/** A queue whose `shift` stays cheap at any length, which an array's does not. */
export class Fifo<Item> {
  length = 0;
  private items: (Item | undefined)[] = [];
  private head = 0;

  push(item: Item): void {
    this.items.push(item);
    this.length++;
  }

  peek(): Item | undefined {
    return this.length > 0 ? this.items[this.head] : undefined;
  }

  shift(): Item | undefined {
    if (this.length === 0) return undefined;
    this.length--;
    const item = this.items[this.head];
    this.items[this.head++] = undefined;
    if (this.head >= 32 && this.head * 2 >= this.items.length) {
      this.items = this.items.slice(this.head);
      this.head = 0;
    }
    return item;
  }

  toArray(): Item[] {
    return this.items.slice(this.head) as Item[];
  }

  /** Removes and returns the items that match, or all of them. */
  extract(matches: (item: Item) => boolean = () => true): Item[] {
    const all = this.toArray();
    const taken: Item[] = [];
    this.items = [];
    this.head = 0;
    for (const item of all) (matches(item) ? taken : this.items).push(item);
    this.length = this.items.length;
    return taken;
  }
}
