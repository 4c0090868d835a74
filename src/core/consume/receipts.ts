import { Fifo } from "../../support/fifo.ts";
import type { Copies } from "../stamps/copies.ts";
import type { Copy } from "../stamps/copy.ts";

/** A channel's publishes, by their place among them. */
export interface Progress {
  readonly accepted: number;
  /** All below this one have been confirmed or nacked. One that was given up holds it back for good. */
  readonly settledBelow: number;
}

interface Receipt {
  readonly copy: Copy;
  readonly isAck: boolean;
  readonly afterPublishes: number;
}

/**
 * Records a channel's acks and rejects once they are final. One that follows a refused publish is void, and its
 * message must come again. So it counts only when the publishes before it are confirmed, and until then its
 * copy stays held.
 */
export class Receipts {
  private readonly copies: Copies;
  private readonly progress: Progress;
  private readonly pending = new Fifo<Receipt>();

  constructor(copies: Copies, progress: Progress) {
    this.copies = copies;
    this.progress = progress;
  }

  add(copy: Copy, isAck: boolean): void {
    const { accepted, settledBelow } = this.progress;
    if (settledBelow === accepted) this.copies.settled(copy, isAck);
    else this.pending.push({ copy, isAck, afterPublishes: accepted });
  }

  advance(): void {
    for (let next = this.pending.peek(); next; next = this.pending.peek()) {
      if (next.afterPublishes > this.progress.settledBelow) return;
      this.pending.shift();
      this.copies.settled(next.copy, next.isAck);
    }
  }

  /** The channel has ended, so what is not final by now never will be. */
  end(): void {
    this.advance();
    for (const { copy } of this.pending.extract()) this.copies.release(copy);
  }
}
