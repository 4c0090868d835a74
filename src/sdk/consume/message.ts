/** The `Message` that a handler gets. */

import type { Message } from "../base/types.ts";
import type { Delivery } from "./delivery.ts";

/** A signal and a fingerprint each cost more than the rest of a message, so they are made at their first use. */
class Lazy {
  readonly #delivery: Delivery;
  readonly #controller: AbortController;

  constructor(delivery: Delivery, controller: AbortController) {
    this.#delivery = delivery;
    this.#controller = controller;
    Object.defineProperty(this, "signal", Lazy.#signal);
    Object.defineProperty(this, "fingerprint", Lazy.#fingerprint);
  }

  static readonly #signal = ownGetter((message) => message.#controller.signal);
  static readonly #fingerprint = ownGetter((message) => message.#delivery.fingerprint);
}

/** Enumerable and not inherited, so that `{ ...message }` has it. */
function ownGetter(read: (message: Lazy) => unknown): PropertyDescriptor {
  return {
    enumerable: true,
    get(this: Lazy) {
      return read(this);
    },
  };
}

export function messageFor<Body>(delivery: Delivery, body: Body, controller: AbortController): Message<Body> {
  const { raw, messageId, identity, queue, exchange, routingKey, topic, key, headers, properties } = delivery;
  const { attempt, delivered } = delivery;
  const envelope = { raw, messageId, identity, queue, exchange, routingKey, topic, key, headers, properties };
  const run = { body, attempt, redelivered: delivered.fields.redelivered };
  return Object.assign(new Lazy(delivery, controller), run, envelope) as unknown as Message<Body>;
}
