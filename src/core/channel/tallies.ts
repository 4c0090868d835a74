import { queueKey } from "../../support/queue-key.ts";
import {
  CACHE_ENTRIES,
  COUNT_FRESH_MS,
  EMPTY_FRESH_MS,
  EMPTY_POLLS,
  SLOW_COUNT_FRESH_MS,
} from "../limits.ts";
import type { Node } from "../upstream/node.ts";

interface Count {
  readonly messages: number;
  readonly atMs: number;
  /** The node's `changes` from before it was asked. */
  readonly changes: number;
}

/** What `basic.get` and declares have lately learned of one queue's copies. */
export class Tally {
  /** The node to try first, so that a busy home cannot starve the others. */
  turn: Node | undefined;
  private counts = new Map<Node, Count>();
  private readonly slowCounts = new Map<Node, Count>();
  /** The polls in a row that found nothing, and the counts that the last of them went by. */
  private empty: { readonly polls: number; readonly counts: ReadonlyMap<Node, Count> } | undefined;

  note(node: Node, count: Count): void {
    this.counts.set(node, count);
    if (node.isSlow) this.slowCounts.set(node, count);
  }

  /** What the node has lately said that it holds, if it is slow. */
  ofSlow(node: Node, nowMs: number): number | undefined {
    const count = node.isSlow ? this.slowCounts.get(node) : undefined;
    return count && count.atMs > nowMs - SLOW_COUNT_FRESH_MS ? count.messages : undefined;
  }

  foundNothing(): void {
    this.empty = { polls: (this.empty?.polls ?? 0) + 1, counts: this.counts };
    this.counts = new Map();
    this.turn = undefined;
  }

  foundMessage(): void {
    this.empty = this.turn = undefined;
  }

  messagesOn(node: Node): number {
    return node.mode === "down"
      ? 0
      : ((node.isSlow ? this.slowCounts : this.counts).get(node)?.messages ?? 0);
  }

  isCurrent(node: Node, nowMs: number): boolean {
    if (this.ofSlow(node, nowMs) !== undefined) return true;
    return node.mode === "down" || stands(this.counts.get(node), node, nowMs - COUNT_FRESH_MS);
  }

  /** Only for a queue that is polled without a pause, so that what bypasses Warren is found a moment later. */
  isStillEmpty(node: Node, nowMs: number): boolean {
    if (!this.empty || this.empty.polls < EMPTY_POLLS) return false;
    const count = this.empty.counts.get(node);
    return node.mode === "down" || (count?.messages === 0 && stands(count, node, nowMs - EMPTY_FRESH_MS));
  }
}

/** It was taken after that time, and this proxy has done nothing on the node since that could change it. */
function stands(count: Count | undefined, node: Node, afterMs: number): boolean {
  return count !== undefined && count.changes === node.changes && count.atMs > afterMs;
}

export class Tallies {
  private readonly byQueue = new Map<string, Tally>();

  of(vhost: string, queue: string): Tally {
    const key = queueKey({ vhost, name: queue });
    let tally = this.byQueue.get(key);
    if (tally) return tally;
    if (this.byQueue.size >= CACHE_ENTRIES) this.byQueue.clear();
    this.byQueue.set(key, (tally = new Tally()));
    return tally;
  }
}
