import { type Method, idOf } from "../amqp/methods.ts";
import type { CloseReason } from "../amqp/refusal.ts";
import type { Lane } from "./lane.ts";

/**
 * Work that takes several round trips. It yields whenever it has to wait, and is resumed after each
 * event that could matter, so it checks its condition in a loop.
 */
export type Task<Result = void> = Generator<void, Result, void>;

/** One synchronous method on a lane, and what became of it. */
export class Call {
  readonly lane: Lane;
  readonly id: number;
  /** The lane's first publish sent after this call. A node that refuses the call never reads those. */
  readonly nextSequence: number;
  done = false;
  reply: Method | undefined;
  /** The frames of a `basic.get-ok`. */
  message: Buffer | undefined;
  refusal: CloseReason | undefined;
  /** A refusal will be the client's answer, and so the end of its channel. */
  decisive = false;
  onDone: ((call: Call) => void) | undefined;

  constructor(lane: Lane, method: Method, nextSequence: number) {
    this.lane = lane;
    this.id = idOf(method.name);
    this.nextSequence = nextSequence;
  }

  /** Its lane went before an answer came. */
  get lost(): boolean {
    return this.done && !this.reply && !this.refusal;
  }

  finish(): void {
    this.done = true;
    this.onDone?.(this);
  }
}
