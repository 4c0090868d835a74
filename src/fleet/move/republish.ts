/** Turns a delivery from the old node into a publish for the new one. */

import { FLAGS_OFFSET, reframe, replyToOffset, withMethod, withReplyTo } from "../../amqp/content.ts";
import { frameEnd, readShort } from "../../amqp/frames.ts";
import { shortStringAt } from "../../amqp/text.ts";
import { tagReplyAddress } from "../../core/publish/reply-address.ts";
import type { Command } from "../rabbit/byte-channel.ts";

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
  const message = renamed.length > frameMax ? reframe(renamed, frameMax) : renamed;
  const replyTo = replyToOffset(message, 0);
  if (replyTo < 0) return message;
  // A direct reply-to address works only on the node that the request was first published to.
  return withReplyTo(message, tagReplyAddress(shortStringAt(message, replyTo), tag));
}

export function hasUserId(message: Buffer): boolean {
  return (readShort(message, frameEnd(message, 0) + FLAGS_OFFSET) & USER_ID_FLAG) !== 0;
}
