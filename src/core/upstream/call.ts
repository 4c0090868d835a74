import { type Method, idOf } from "../../amqp/methods.ts";
import type { CloseReason } from "../../amqp/refusal.ts";
import type { Lane } from "./lane.ts";

/**
 * Work that takes several round trips. It yields whenever it has to wait, and is resumed after each
 * event that could matter, so it checks its condition in a loop.
 */
export type Task<Result = void> = Generator<void, Result, void>;

const HARMLESS = new Set<Method["name"]>([
  "channel.open",
  "channel.flow",
  "basic.qos",
  "basic.consume",
  "basic.cancel",
]);

/** One synchronous method on a lane, and what became of it. */
export class Call {
  readonly lane: Lane;
  readonly method: Method;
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
    this.method = method;
    this.nextSequence = nextSequence;
  }

  /** Its lane went before an answer came. */
  get lost(): boolean {
    return this.done && !this.reply && !this.refusal;
  }

  /** It does no harm if a broker gets round to it after its lane was given up. */
  get isHarmless(): boolean {
    const { method } = this;
    if (method.name === "basic.get") return !method.noAck;
    if (method.name === "queue.declare" || method.name === "exchange.declare") return method.passive;
    return HARMLESS.has(method.name);
  }

  isAnsweredBy(reply: Method): boolean {
    const { method } = this;
    if (method.name === "basic.get") return reply.name === "basic.get-ok" || reply.name === "basic.get-empty";
    if (reply.name !== `${method.name}-ok`) return false;
    return !("consumerTag" in reply && "consumerTag" in method) || reply.consumerTag === method.consumerTag;
  }

  /** Which of a lane's unanswered calls a close is about, if any. */
  static blame(calls: readonly Call[], { classId, methodId, replyText }: CloseReason): Call | undefined {
    const suspects = calls.filter(({ method }) => idOf(method.name) === ((classId << 16) | methodId));
    return (
      suspects.find(({ method }) => "queue" in method && replyText.includes(`'${method.queue}'`)) ??
      suspects[0]
    );
  }

  finish(): void {
    this.done = true;
    this.onDone?.(this);
  }
}
