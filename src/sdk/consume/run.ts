/** One run of a handler. */

import { type Encoded, encodeBody, readBody } from "../base/body.ts";
import { HandlerAbortedError, HandlerError, RequeueError } from "../base/errors.ts";
import { ABORT_GRACE_MS, LOOP_TURN_MS } from "../base/limits.ts";
import { endSpan, inTrace, startSpan, type Trace } from "../base/tracing.ts";
import type { Handler } from "../base/types.ts";
import { describe } from "../send/failure.ts";
import type { Delivery } from "./delivery.ts";
import { messageFor } from "./message.ts";
import { isLoopOverdue } from "./pace.ts";
import type { ConsumerSettings } from "./settings.ts";

export type Result =
  { readonly ok: true; readonly reply?: Encoded } | { readonly ok: false; readonly error: unknown };

const SUCCESS: Result = { ok: true };

export class Run<Body> {
  /** Never rejects, and settles even if the handler does not. */
  readonly result: Promise<Result>;
  /** Settles when the handler does. */
  readonly call: Promise<void>;
  isInHandler = true;
  readonly #controller = new AbortController();
  readonly #trace: Trace | undefined;
  #aborted: HandlerAbortedError | undefined;
  #timer: NodeJS.Timeout | undefined;
  #resolve: ((result: Result) => void) | undefined;

  constructor(settings: ConsumerSettings<Body>, handler: Handler<Body>, delivery: Delivery) {
    const { trace, messageId, attempt } = delivery;
    this.result = new Promise((resolve) => (this.#resolve = resolve));
    this.#trace = trace && startSpan(trace, settings.queue, messageId, attempt);
    this.#startClock(settings.timeoutMs);
    this.call = inTrace(this.#trace, () => this.#call(settings, handler, delivery));
  }

  abort(code: HandlerAbortedError["code"], why: string): void {
    if (this.#aborted || !this.#resolve) return;
    const error = (this.#aborted = new HandlerAbortedError(code, why));
    clearTimeout(this.#timer);
    this.#timer = setTimeout(() => this.#end({ ok: false, error }), ABORT_GRACE_MS);
    this.#controller.abort(error);
  }

  #startClock(timeoutMs: number): void {
    const why = `the handler timed out after ${timeoutMs} ms`;
    this.#timer = setTimeout(() => this.abort("TIMEOUT", why), timeoutMs);
  }

  async #call(settings: ConsumerSettings<Body>, handler: Handler<Body>, delivery: Delivery): Promise<void> {
    try {
      const reading = readBody(delivery.raw, delivery.properties, settings);
      const body = reading instanceof Promise ? await reading : reading;
      while (!this.#aborted && isLoopOverdue()) {
        // Other handlers' time is not this one's.
        clearTimeout(this.#timer);
        await new Promise((resolve) => setTimeout(resolve, LOOP_TURN_MS));
        if (!this.#aborted) this.#startClock(settings.timeoutMs);
      }
      const value = this.#aborted ?? (await handler(messageFor(delivery, body, this.#controller)));
      // A handler that returns after an abort may have stopped half-way.
      if (this.#aborted) throw this.#aborted;
      const isAsked = settings.replies && delivery.properties.replyTo;
      this.#end(isAsked ? { ok: true, reply: encodeBody(value ?? null) } : SUCCESS);
    } catch (error) {
      const knowsBetter = error instanceof HandlerError || error instanceof RequeueError;
      const isOwn = !this.#aborted || (this.#aborted.code === "TIMEOUT" && knowsBetter);
      this.#end({ ok: false, error: isOwn ? error : this.#aborted });
    }
    this.isInHandler = false;
  }

  #end(result: Result): void {
    if (!this.#resolve) return;
    clearTimeout(this.#timer);
    if (this.#trace) endSpan(this.#trace, result.ok ? undefined : describe(result.error));
    this.#resolve(result);
    this.#resolve = undefined;
  }
}
