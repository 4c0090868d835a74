/** What may hold back the start of a handler. */

import { Fifo } from "../../support/fifo.ts";
import { LOOP_HOLD_MS } from "../base/limits.ts";
import { pause, Slots } from "../base/waits.ts";

let heldSinceMs: number | undefined;

function onLoopTurn(): void {
  heldSinceMs = undefined;
}

/** Handlers that never yield would otherwise follow each other with no ack or heartbeat in between. */
export function isLoopOverdue(): boolean {
  if (heldSinceMs !== undefined) return performance.now() - heldSinceMs > LOOP_HOLD_MS;
  heldSinceMs = performance.now();
  setImmediate(onLoopTurn);
  return false;
}

/** At most `max` pass in any `perMs`, in the order they asked. */
export class RateLimit {
  readonly #max: number;
  readonly #perMs: number;
  readonly #passedMs = new Fifo<number>();
  readonly #turn = new Slots(1);

  constructor({ max, perMs }: { readonly max: number; readonly perMs: number }) {
    this.#max = max;
    this.#perMs = perMs;
  }

  /** Ends early, and counts nothing, when the signal aborts. */
  async pass(signal: AbortSignal): Promise<void> {
    await this.#turn.take();
    while (this.#passedMs.length >= this.#max && !signal.aborted) {
      const leftMs = this.#passedMs.peek()! + this.#perMs - performance.now();
      if (leftMs > 0) await pause(Math.ceil(leftMs), signal);
      else this.#passedMs.shift();
    }
    if (!signal.aborted) this.#passedMs.push(performance.now());
    this.#turn.give();
  }
}
