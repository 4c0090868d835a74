/** One run of a handler. */

import type { Message as Delivered } from "amqplib";
import { decodeBody, validateBody } from "../base/body.ts";
import { HandlerAbortedError, HandlerError, RequeueError } from "../base/errors.ts";
import { attemptOf, HEADER, textOf } from "../base/headers.ts";
import { ABORT_GRACE_MS } from "../base/limits.ts";
import type { ConsumerSettings } from "../settings.ts";
import type { Handler, Headers, Message, Properties } from "../base/types.ts";

export type Result = { readonly ok: true } | { readonly ok: false; readonly error: unknown };

const SUCCESS: Result = { ok: true };

class RunMessage<Body> implements Message<Body> {
  body!: Body;
  readonly messageId: string | undefined;
  readonly queue: string;
  readonly topic: string | undefined;
  readonly key: string | undefined;
  readonly attempt: number;
  readonly redelivered: boolean;
  readonly headers: Headers;
  readonly properties: Properties;
  readonly raw: Buffer;
  readonly #controller: AbortController;

  constructor(queue: string, { fields, properties, content }: Delivered, controller: AbortController) {
    this.properties = properties;
    this.headers = this.properties.headers ?? {};
    this.messageId = this.properties.messageId;
    this.queue = queue;
    this.topic = textOf(this.headers[HEADER.topic]);
    this.key = textOf(this.headers[HEADER.key]);
    this.attempt = attemptOf(this.headers, queue);
    this.redelivered = fields.redelivered;
    this.raw = content;
    this.#controller = controller;
  }

  /** A getter, because Node makes the signal at its first use and that costs more than the rest of a message. */
  get signal(): AbortSignal {
    return this.#controller.signal;
  }
}

export class Run<Body> {
  /** Never rejects, and settles even if the handler does not. */
  readonly result: Promise<Result>;
  readonly #controller = new AbortController();
  #aborted: HandlerAbortedError | undefined;
  #timer: NodeJS.Timeout;
  #resolve: ((result: Result) => void) | undefined;

  constructor(settings: ConsumerSettings<Body>, handler: Handler<Body>, delivered: Delivered) {
    const { timeoutMs } = settings;
    this.result = new Promise((resolve) => (this.#resolve = resolve));
    this.#timer = setTimeout(
      () => this.abort("TIMEOUT", `the handler timed out after ${timeoutMs} ms`),
      timeoutMs,
    );
    void this.#call(settings, handler, new RunMessage(settings.queue, delivered, this.#controller));
  }

  abort(code: HandlerAbortedError["code"], why: string): void {
    if (this.#aborted || !this.#resolve) return;
    const error = (this.#aborted = new HandlerAbortedError(code, why));
    clearTimeout(this.#timer);
    this.#timer = setTimeout(() => this.#end({ ok: false, error }), ABORT_GRACE_MS);
    this.#controller.abort(error);
  }

  async #call(
    settings: ConsumerSettings<Body>,
    handler: Handler<Body>,
    message: RunMessage<Body>,
  ): Promise<void> {
    const { decoding, schema } = settings;
    try {
      const body = decodeBody(message.raw, message.properties, decoding, schema !== undefined);
      message.body = schema ? await validateBody(schema, body) : (body as Body);
      if (!this.#aborted) await handler(message);
      // A handler that returns after an abort may have stopped half-way.
      this.#end(this.#aborted ? { ok: false, error: this.#aborted } : SUCCESS);
    } catch (error) {
      const knowsBetter = error instanceof HandlerError || error instanceof RequeueError;
      const isOwn = !this.#aborted || (this.#aborted.code === "TIMEOUT" && knowsBetter);
      this.#end({ ok: false, error: isOwn ? error : this.#aborted });
    }
  }

  #end(result: Result): void {
    clearTimeout(this.#timer);
    this.#resolve?.(result);
    this.#resolve = undefined;
  }
}
