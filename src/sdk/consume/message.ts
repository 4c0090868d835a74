/** The `Message` that a handler gets. */

import type { Message } from "../base/types.ts";
import type { Delivery } from "./delivery.ts";

/** Node makes a controller's signal at its first use, and that costs more than the rest of a message. */
class LazySignal {
  declare readonly signal: AbortSignal;
  readonly #controller: AbortController;

  /** An own property, so that `{ ...message }` has it. */
  static readonly #property: PropertyDescriptor = {
    enumerable: true,
    get(this: LazySignal) {
      return this.#controller.signal;
    },
  };

  constructor(controller: AbortController) {
    this.#controller = controller;
    Object.defineProperty(this, "signal", LazySignal.#property);
  }
}

export function messageFor<Body>(
  delivery: Delivery,
  queue: string,
  body: Body,
  controller: AbortController,
): Message<Body> {
  const message = new LazySignal(controller) as unknown as {
    -readonly [Field in keyof Message<Body>]: Message<Body>[Field];
  };
  message.body = body;
  message.raw = delivery.raw;
  message.messageId = delivery.messageId;
  message.fingerprint = delivery.fingerprint;
  message.queue = queue;
  message.exchange = delivery.exchange;
  message.routingKey = delivery.routingKey;
  message.topic = delivery.topic;
  message.key = delivery.key;
  message.headers = delivery.headers;
  message.properties = delivery.properties;
  message.attempt = delivery.attempt;
  message.redelivered = delivery.delivered.fields.redelivered;
  return message;
}
