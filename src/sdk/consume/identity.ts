/** What makes two deliveries one message. An identity is part of a Redis key, and so a stored format. */

import { hash } from "node:crypto";
import { HEADER, sealOf } from "../base/headers.ts";
import type { Received } from "./received.ts";

/** "sealed" goes by id, but only for what this SDK sent: another producer's id may name an entity. */
export type Rule = "sealed" | "id" | "content";

/** `replies`: the consumer sends the replies itself, and so can send one again. */
export function identityOf(message: Received, rule: Rule, replies: boolean): string | undefined {
  const { messageId, headers, properties, exchange, routingKey } = message;
  if (messageId === undefined) return undefined;
  if (rule === "content") return `${messageId}:${message.fingerprint}`;
  if (rule === "sealed" && headers[HEADER.seal] !== sealOf(messageId, message.raw)) return undefined;
  const way = [exchange, routingKey];
  // Only the handler can answer a requester who asks again, so that is no duplicate.
  if (properties.replyTo && !replies && !headers[HEADER.lastingReplyTo])
    way.push(properties.replyTo, properties.correlationId ?? "");
  return `${messageId}:${way.map(encodeURIComponent).join("/")}`;
}

/** From the answer of a consumer's own function. */
export function chosenIdentity(name: unknown): string | undefined {
  if (name === undefined || name === null || name === "") return undefined;
  if (typeof name === "string" || typeof name === "number")
    return `:${hash("sha256", String(name), "base64url")}`;
  throw new TypeError("the dedup function must return a string, a number or undefined");
}
