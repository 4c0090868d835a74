import { CACHE_ENTRIES, COUNT_FRESH_MS } from "../limits.ts";
import type { Node } from "../upstream/node.ts";

interface Count {
  readonly messages: number;
  readonly atMs: number;
  /** The node's `changes` from before it was asked. */
  readonly changes: number;
}

/** What `basic.get` has lately learned of one queue's copies. */
export class Tally {
  /** The node to try first, so that a busy home cannot starve the others. */
  turn: Node | undefined;
  /** The last poll found nothing, so the next is likely to. */
  wasEmpty = false;
  private readonly counts = new Map<Node, Count>();

  note(node: Node, count: Count): void {
    this.counts.set(node, count);
  }

  clear(): void {
    this.counts.clear();
    this.turn = undefined;
    this.wasEmpty = true;
  }

  messagesOn(node: Node): number {
    return node.mode === "down" ? 0 : (this.counts.get(node)?.messages ?? 0);
  }

  /** It was counted a moment ago, and this proxy has done nothing there since that could change the count. */
  isCurrent(node: Node, nowMs: number): boolean {
    if (node.mode === "down") return true;
    const count = this.counts.get(node);
    return count !== undefined && count.changes === node.changes && nowMs - count.atMs < COUNT_FRESH_MS;
  }
}

export class Tallies {
  private readonly byQueue = new Map<string, Tally>();

  of(vhost: string, queue: string): Tally {
    const key = `${vhost.length} ${vhost}${queue}`;
    let tally = this.byQueue.get(key);
    if (tally) return tally;
    if (this.byQueue.size >= CACHE_ENTRIES) this.byQueue.clear();
    this.byQueue.set(key, (tally = new Tally()));
    return tally;
  }
}
