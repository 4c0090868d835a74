import type { Hub } from "./hub.ts";
import { BULK_COMMANDS, BULK_READ_BYTES, BULK_WINDOW_MS, URGENT_MS } from "./limits.ts";

/**
 * Decides when a link may lie unread for a millisecond. Waking up costs far more than a message does, and a
 * node writes every message or two, so reading a busy link less often halves the proxy's CPU. That is done only
 * while the nodes are saturated, so that messages wait far longer there, and never where a client waits in step.
 */
export class Pacer {
  private urgentUntilMs = 0;
  private windowStartMs = 0;
  private commands = 0;

  /** The client cannot go on without what this link brings: an answer, or the next of a few messages. */
  hurry(hub: Hub): void {
    this.urgentUntilMs = hub.nowMs + URGENT_MS;
  }

  /** Asked after each read. */
  mayRest(hub: Hub, commands: number, sizeBytes: number): boolean {
    if (hub.nowMs < this.urgentUntilMs || sizeBytes >= BULK_READ_BYTES || !hub.isSaturated) return false;
    const nowMs = hub.host.clockMs();
    if (nowMs - this.windowStartMs > BULK_WINDOW_MS) {
      this.windowStartMs = nowMs;
      this.commands = 0;
    }
    this.commands += commands;
    return this.commands >= BULK_COMMANDS;
  }
}
