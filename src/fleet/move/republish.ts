/** Turns a delivery from the old node into a publish for the new one. */

import {
  BODY_SIZE_OFFSET,
  findHeader,
  FLAGS_OFFSET,
  reframe,
  replyToOffset,
  withMethod,
  withReplyTo,
} from "../../amqp/content.ts";
import { frameEnd, readLongLong, readShort } from "../../amqp/frames.ts";
import { shortStringAt } from "../../amqp/text.ts";
import { tagReplyAddress } from "../../core/publish/reply-address.ts";
import { findStamp, removeStamp } from "../../core/stamps/stamp.ts";
import type { Command } from "../rabbit/byte-channel.ts";

const EXPIRATION_FLAG = 0x0100;
const USER_ID_FLAG = 0x0010;

export function republished(
  { method, bytes }: Command<"basic.deliver">,
  exchange: string,
  tag: string,
  frameMax: number,
): Buffer {
  const { routingKey } = method;
  const publish = {
    name: "basic.publish",
    ticket: 0,
    exchange,
    routingKey,
    mandatory: true,
    immediate: false,
  } as const;
  const renamed = withMethod(bytes, publish);
  // Copies of one publish are told apart by the way that they came, which a carry hides.
  const stamp = findStamp(renamed, 0);
  const plain = stamp < 0 ? renamed : renamed.subarray(removeStamp(renamed, 0, stamp));
  const message = plain.length > frameMax ? reframe(plain, frameMax) : plain;
  const replyTo = replyToOffset(message, 0);
  if (replyTo < 0) return message;
  // A direct reply-to address works only on the node that the request was first published to.
  return withReplyTo(message, tagReplyAddress(shortStringAt(message, replyTo), tag));
}

const flagsOf = (message: Buffer): number => readShort(message, frameEnd(message, 0) + FLAGS_OFFSET);

export function hasUserId(message: Buffer): boolean {
  return (flagsOf(message) & USER_ID_FLAG) !== 0;
}

export function hasExpiration(message: Buffer): boolean {
  return (flagsOf(message) & EXPIRATION_FLAG) !== 0;
}

export function bodyBytes(message: Buffer): number {
  return readLongLong(message, frameEnd(message, 0) + BODY_SIZE_OFFSET);
}

/** How often a quorum queue has had it back. */
export function deliveryCount(message: Buffer): number {
  const count = findHeader(message, 0, "x-delivery-count");
  return count?.type === "l" ? readLongLong(count.value, 0) : 0;
}
