import type { Context } from "../context.ts";
import {
  BATCH_COMMANDS,
  BULK_MESSAGES,
  BULK_READ_BYTES,
  LONGEST_REST_MS,
  REST_SHARE,
  URGENT_MS,
} from "../limits.ts";

export interface PacerHub extends Context {
  readonly isSaturated: boolean;
}

/**
 * Decides when a link may lie unread for a moment. Waking up costs far more than a message does, and a node
 * writes every message or two, so reading a busy link less often halves the proxy's CPU. That is done only
 * while the nodes are saturated, so that messages wait far longer there, and never where a client waits in step.
 */
export class Pacer {
  private urgentUntilMs = 0;
  private windowStartMs = 0;
  private messages = 0;
  private restMs = 1;

  /** The client cannot go on without what this link brings: an answer, or the next of a few messages. */
  hurry(hub: PacerHub): void {
    this.urgentUntilMs = hub.nowMs + URGENT_MS;
  }

  /** For how many milliseconds the link may rest after a read, or 0. */
  restAfter(hub: PacerHub, commands: number, confirmed: number, sizeBytes: number): number {
    if (hub.nowMs < this.urgentUntilMs || sizeBytes >= BULK_READ_BYTES || !hub.isSaturated) return 0;
    const shareMs = Math.floor(hub.stats.lastLatencyMs / REST_SHARE);
    const longestMs = Math.max(1, Math.min(shareMs, LONGEST_REST_MS));
    const nowMs = hub.host.clockMs();
    if (nowMs - this.windowStartMs > longestMs) {
      this.windowStartMs = nowMs;
      this.messages = 0;
    }
    // One command can confirm many publishes.
    this.messages += Math.max(commands, confirmed);
    if (this.messages < BULK_MESSAGES) return 0;
    const wantedMs = this.restMs + (commands < BATCH_COMMANDS ? 1 : -1);
    return (this.restMs = Math.max(1, Math.min(wantedMs, longestMs)));
  }
}
