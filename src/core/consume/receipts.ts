import { Fifo } from "../../support/fifo.ts";
import type { Copies } from "../stamps/copies.ts";
import type { Copy } from "../stamps/copy.ts";
import type { Lane } from "../upstream/lane.ts";

/** A channel's publishes, by their place among them. */
export interface Progress {
  readonly accepted: number;
  /** All below this one have been confirmed or nacked. One that was given up holds it back for good. */
  readonly settledBelow: number;
}

interface Receipt {
  readonly copy: Copy;
  readonly lane: Lane;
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

  add(copy: Copy, lane: Lane, isAck: boolean): void {
    const { accepted, settledBelow } = this.progress;
    if (settledBelow === accepted) this.record(copy, lane, isAck);
    else this.pending.push({ copy, lane, isAck, afterPublishes: accepted });
  }

  advance(): void {
    for (let next = this.pending.peek(); next; next = this.pending.peek()) {
      if (next.afterPublishes > this.progress.settledBelow) return;
      this.pending.shift();
      this.record(next.copy, next.lane, next.isAck);
    }
  }

  /** The channel has ended, so what is not final by now never will be. */
  end(): void {
    this.advance();
    for (const { copy } of this.pending.extract()) this.copies.release(copy);
  }

  private record(copy: Copy, lane: Lane, isAck: boolean): void {
    this.copies.settled(copy, isAck, lane.state === "open" ? lane.node.seed : undefined);
  }
}
