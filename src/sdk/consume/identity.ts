/** What makes two deliveries one message. An identity is part of a Redis key, and so a stored format. */

import { hash } from "node:crypto";
import { readBody, sealOf } from "../base/body.ts";
import { HEADER } from "../base/headers.ts";
import type { Message } from "../base/types.ts";
import type { Delivery } from "./delivery.ts";
import { messageFor } from "./message.ts";
import type { ConsumerSettings } from "./settings.ts";

/** "sealed" goes by id, but only for what this SDK sent: another producer's id may name an entity. */
export type Rule = "sealed" | "id" | "content";

/** `replies`: the consumer sends the replies itself, and so can send one again. */
export function identityOf(message: Delivery, rule: Rule, replies: boolean): string | undefined {
  const { messageId, headers, properties, exchange, routingKey } = message;
  if (messageId === undefined) return undefined;
  // Ids that are bytes may differ where their text does not.
  if (rule === "content" || (rule === "id" && messageId.includes("\uFFFD")))
    return `${messageId}:${message.fingerprint}`;
  if (rule === "sealed" && headers[HEADER.seal] !== sealOf(messageId, message.raw)) return undefined;
  const way = [exchange, routingKey];
  // Only the handler can answer a requester who asks again, so that is no duplicate.
  if (properties.replyTo && !replies && !headers[HEADER.lastingReplyTo])
    way.push(properties.replyTo, properties.correlationId ?? "");
  return `${messageId}:${way.map(encodeURIComponent).join("/")}`;
}

/** By a consumer's own function. It fails as a handler would. */
export async function chosenIdentity(
  delivery: Delivery,
  rule: (message: Message<never>) => unknown,
  settings: ConsumerSettings<unknown>,
): Promise<string | undefined> {
  const body = (await readBody(delivery.raw, delivery.properties, settings)) as never;
  const name = rule(messageFor(delivery, body, new AbortController()));
  if (name === undefined || name === null || name === "") return undefined;
  if (typeof name === "string" || typeof name === "number")
    return `:${hash("sha256", String(name), "base64url")}`;
  throw new TypeError("the dedup function must return a string, a number or undefined");
}
