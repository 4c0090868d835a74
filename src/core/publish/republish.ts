/** Turns a delivery from the old queue into a publish for the new one. */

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
import { decodeMethod, type Method } from "../../amqp/methods.ts";
import { shortStringAt } from "../../amqp/text.ts";
import { findStamp, removeStamp, roomForStamp, type Stamper } from "../stamps/stamp.ts";
import { tagReplyAddress } from "./reply-address.ts";

const EXPIRATION_FLAG = 0x0100;
const USER_ID_FLAG = 0x0010;

export interface Republishing {
  /** The id of the node that the messages came from, if that is another. */
  readonly from?: string;
  readonly frameMax: number;
  readonly stamper: Stamper;
  readonly vhostHash: number;
}

export function republished(
  delivery: Buffer,
  route: { readonly exchange: string; readonly mandatory: boolean },
  { from, frameMax, stamper, vhostHash }: Republishing,
): Buffer {
  const { routingKey } = decodeMethod(delivery, 0) as Method<"basic.deliver">;
  const renamed = withMethod(delivery, {
    name: "basic.publish",
    ticket: 0,
    ...route,
    routingKey,
    immediate: false,
  });
  // Copies of one publish are told apart by the way that they came, which a carry hides. So each gets a stamp of its own.
  const stamp = findStamp(renamed, 0);
  const plain = stamp < 0 ? renamed : renamed.subarray(removeStamp(renamed, 0, stamp));
  const message = plain.length > frameMax ? reframe(plain, frameMax) : plain;
  const tagged = from === undefined ? message : withTaggedReplyTo(message, from);
  const roomBytes = stamp < 0 ? 0 : roomForStamp(tagged, 0, frameMax);
  if (roomBytes === 0) return tagged;
  const stamped = Buffer.concat([Buffer.alloc(roomBytes), tagged]);
  stamper.write(stamped, roomBytes, roomBytes, vhostHash, { serial: 0, sendings: 0 });
  return stamped;
}

/** A direct reply-to address works only on the node that the request was first published to. */
function withTaggedReplyTo(message: Buffer, tag: string): Buffer {
  const replyTo = replyToOffset(message, 0);
  return replyTo < 0 ? message : withReplyTo(message, tagReplyAddress(shortStringAt(message, replyTo), tag));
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
