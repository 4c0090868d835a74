import type { Copy } from "./copy.ts";

const BUCKETS = 0x1_0000;

/** The copies that are claimed or held. Every delivery passes through here, and a `Map` would double what a stamp costs. */
export class Taken {
  size = 0;
  /** Each is the first of a list that goes on by `Copy.next`. */
  private readonly buckets = Array<Copy | undefined>(BUCKETS).fill(undefined);

  add(copy: Copy): void {
    const bucket = copy.key & (BUCKETS - 1);
    copy.next = this.buckets[bucket];
    this.buckets[bucket] = copy;
    this.size++;
  }

  delete(copy: Copy): void {
    const bucket = copy.key & (BUCKETS - 1);
    let before = this.buckets[bucket]!;
    if (before === copy) this.buckets[bucket] = copy.next;
    else {
      while (before.next !== copy) before = before.next!;
      before.next = copy.next;
    }
    copy.next = undefined;
    this.size--;
  }

  /** The other deliveries of the same copy. */
  *twinsOf(copy: Copy): Iterable<Copy> {
    for (let other = this.buckets[copy.key & (BUCKETS - 1)]; other; other = other.next)
      if (other !== copy && other.isSame(copy)) yield other;
  }
}
