/** Accounts for every message of the demo by its number. It keeps only those that have not arrived. */

/** A message is lost once the consumer has got this far past it with every node serving. */
export const LOST_AFTER_MS = 15_000;

export interface Counts {
  readonly sent: number;
  readonly received: number;
  /** Not yet confirmed, or in a queue, perhaps on a node that is down. */
  readonly waiting: number;
  readonly lost: number;
  /** Runs of the handler beyond one for each message. */
  readonly duplicated: number;
}

export class Ledger {
  private sent = 0;
  private duplicated = 0;
  /** When each was confirmed, or Infinity. */
  private readonly missing = new Map<number, number>();
  private interruptedAtMs = 0;
  /** How far the consumer has got, so that a backlog is not taken for a loss. */
  private reachedMs = 0;

  /** Returns the new message's number. */
  send(): number {
    this.missing.set(this.sent, Infinity);
    return this.sent++;
  }

  confirm(number: number, nowMs: number): void {
    if (this.missing.has(number)) this.missing.set(number, nowMs);
  }

  receive(number: number, sentAtMs: number): void {
    if (!this.missing.delete(number)) this.duplicated++;
    this.reachedMs = Math.max(this.reachedMs, sentAtMs);
  }

  /** A node is away, and what is missing may be waiting on it. What was lost by then stays lost. */
  interrupt(nowMs: number): void {
    for (const [number, confirmedAtMs] of this.missing) {
      if (this.isLost(confirmedAtMs)) this.missing.set(number, -Infinity);
    }
    this.interruptedAtMs = nowMs;
  }

  /** Every message with a lower number has arrived. */
  get firstWaiting(): number {
    return this.missing.keys().next().value ?? this.sent;
  }

  counts(): Counts {
    const { sent, duplicated, missing } = this;
    const lost = [...missing.values()].filter((confirmedAtMs) => this.isLost(confirmedAtMs)).length;
    return { sent, received: sent - missing.size, waiting: missing.size - lost, lost, duplicated };
  }

  private isLost(confirmedAtMs: number): boolean {
    const dueMs = Math.max(confirmedAtMs, this.interruptedAtMs) + LOST_AFTER_MS;
    return confirmedAtMs === -Infinity || this.reachedMs > dueMs;
  }
}
