/** The `Message` that a handler gets. */

import type { Message } from "../base/types.ts";
import type { Delivery } from "./delivery.ts";

/** A signal and a fingerprint each cost more than the rest of a message, so they are made at their first use. */
class Lazy {
  readonly #delivery: Delivery;
  readonly #controller: AbortController;

  /** Own properties, so that `{ ...message }` has them. */
  static readonly #signal: PropertyDescriptor = {
    enumerable: true,
    get(this: Lazy) {
      return this.#controller.signal;
    },
  };
  static readonly #fingerprint: PropertyDescriptor = {
    enumerable: true,
    get(this: Lazy) {
      return this.#delivery.fingerprint;
    },
  };

  constructor(delivery: Delivery, controller: AbortController) {
    this.#delivery = delivery;
    this.#controller = controller;
    Object.defineProperty(this, "signal", Lazy.#signal);
    Object.defineProperty(this, "fingerprint", Lazy.#fingerprint);
  }
}

export function messageFor<Body>(
  delivery: Delivery,
  queue: string,
  body: Body,
  controller: AbortController,
): Message<Body> {
  const message = new Lazy(delivery, controller) as unknown as {
    -readonly [Field in keyof Message<Body>]: Message<Body>[Field];
  };
  message.body = body;
  message.raw = delivery.raw;
  message.messageId = delivery.messageId;
  message.identity = delivery.identity;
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
