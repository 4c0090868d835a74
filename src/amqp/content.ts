/** Looks into, and rewrites, a whole message: a method frame, a header frame and body frames in a row. */

import {
  BODY_FRAME,
  FRAME_END,
  FRAME_OVERHEAD,
  HEADER_FRAME,
  PAYLOAD_OFFSET,
  frame,
  frameEnd,
  readLong,
  readLongLong,
  readShort,
  writeLong,
  writeShort,
} from "./frames.ts";
import { type Method, encodeMethod } from "./methods.ts";
import { type Field, findField } from "./tables.ts";
import { shortStringAt } from "./text.ts";

export const BODY_SIZE_OFFSET: number = PAYLOAD_OFFSET + 4;
export const FLAGS_OFFSET: number = PAYLOAD_OFFSET + 12;
const CONTENT_TYPE = 0x8000;
const CONTENT_ENCODING = 0x4000;
const HEADERS = 0x2000;
const DELIVERY_MODE = 0x1000;
const PRIORITY = 0x0800;
const CORRELATION_ID = 0x0400;
const REPLY_TO = 0x0200;
const TIMESTAMP = 0x0040;
export const USER_ID = 0x0010;
export const CLUSTER_ID = 0x0004;

/** Where the headers property is, or would be, in the header frame at `header`. */
function headersOffset(bytes: Buffer, header: number, flags: number): number {
  let offset = header + FLAGS_OFFSET + 2;
  if (flags & CONTENT_TYPE) offset += 1 + (bytes[offset] ?? 0);
  if (flags & CONTENT_ENCODING) offset += 1 + (bytes[offset] ?? 0);
  return offset;
}

export function findHeader(bytes: Buffer, start: number, name: string): Field | undefined {
  const header = frameEnd(bytes, start);
  const flags = readShort(bytes, header + FLAGS_OFFSET);
  if (!(flags & HEADERS)) return undefined;
  const table = headersOffset(bytes, header, flags) + 4;
  const limit = frameEnd(bytes, header) - 1;
  if (table > limit) return undefined;
  return findField(bytes, name, table, Math.min(limit, table + readLong(bytes, table - 4)));
}

/** 0 if it has none. */
export function priorityOf(bytes: Buffer, start: number): number {
  const header = frameEnd(bytes, start);
  const flags = readShort(bytes, header + FLAGS_OFFSET);
  if (!(flags & PRIORITY)) return 0;
  let offset = headersOffset(bytes, header, flags);
  if (flags & HEADERS) offset += 4 + readLong(bytes, offset);
  if (flags & DELIVERY_MODE) offset += 1;
  return offset < frameEnd(bytes, header) - 1 ? bytes[offset]! : 0;
}

/** The offset of the `reply_to` short string, or -1. */
export function replyToOffset(bytes: Buffer, start: number): number {
  const header = frameEnd(bytes, start);
  const flags = readShort(bytes, header + FLAGS_OFFSET);
  if (!(flags & REPLY_TO)) return -1;
  let offset = headersOffset(bytes, header, flags);
  if (flags & HEADERS) offset += 4 + readLong(bytes, offset);
  if (flags & DELIVERY_MODE) offset += 1;
  if (flags & PRIORITY) offset += 1;
  if (flags & CORRELATION_ID) offset += 1 + (bytes[offset] ?? 0);
  return offset + (bytes[offset] ?? 0) < frameEnd(bytes, header) - 1 ? offset : -1;
}

/** The offset of `cluster_id`, the last property, in the header frame at `header`. It is -1 if the frame is malformed. */
export function clusterIdOffset(bytes: Buffer, header: number): number {
  const flags = readShort(bytes, header + FLAGS_OFFSET);
  const end = frameEnd(bytes, header) - 1;
  const offset = lateOffset(bytes, header, flags, CLUSTER_ID, end);
  return offset <= end && offset + (flags & CLUSTER_ID ? 1 + bytes[offset]! : 0) === end ? offset : -1;
}

/** In wire form, of a message that a broker sent. */
export function userIdOf(bytes: Buffer, start: number): string | undefined {
  const header = frameEnd(bytes, start);
  const flags = readShort(bytes, header + FLAGS_OFFSET);
  if (!(flags & USER_ID)) return undefined;
  return shortStringAt(bytes, lateOffset(bytes, header, flags, USER_ID, frameEnd(bytes, header) - 1));
}

/** In wire form. It is empty if there is none. */
export function correlationIdOf(bytes: Buffer, start: number): string {
  const header = frameEnd(bytes, start);
  const flags = readShort(bytes, header + FLAGS_OFFSET);
  const end = frameEnd(bytes, header) - 1;
  const offset = flags & CORRELATION_ID ? lateOffset(bytes, header, flags, CORRELATION_ID, end) : end;
  return offset < end ? shortStringAt(bytes, offset) : "";
}

/** Where a property that follows the priority is, or would be. */
function lateOffset(bytes: Buffer, header: number, flags: number, property: number, end: number): number {
  let offset = headersOffset(bytes, header, flags);
  if (flags & HEADERS) offset += 4 + readLong(bytes, offset);
  if (flags & DELIVERY_MODE) offset += 1;
  if (flags & PRIORITY) offset += 1;
  for (let flag = CORRELATION_ID; flag > property && offset <= end; flag >>= 1) {
    if (flags & flag) offset += flag === TIMESTAMP ? 8 : 1 + bytes[offset]!;
  }
  return offset;
}

/** A copy of a message that has a `reply_to`, with another value there. */
export function withReplyTo(message: Buffer, replyTo: string): Buffer {
  return withString(message, replyToOffset(message, 0), String.fromCharCode(replyTo.length) + replyTo);
}

/** A copy of a message that a broker sent. */
export function withoutUserId(message: Buffer): Buffer {
  const header = frameEnd(message, 0);
  const flags = readShort(message, header + FLAGS_OFFSET);
  if (!(flags & USER_ID)) return message;
  const copy = withString(message, lateOffset(message, header, flags, USER_ID, message.length), "");
  writeShort(copy, header + FLAGS_OFFSET, flags & ~USER_ID);
  return copy;
}

/** A copy with other bytes in place of the short string at this offset of its header. */
function withString(message: Buffer, offset: number, bytes: string): Buffer {
  const header = frameEnd(message, 0);
  const body = frameEnd(message, header);
  const payload = Buffer.concat([
    message.subarray(header + PAYLOAD_OFFSET, offset),
    Buffer.from(bytes, "latin1"),
    message.subarray(offset + 1 + message[offset]!, body - 1),
  ]);
  const rewritten = frame(HEADER_FRAME, readShort(message, 1), payload);
  return Buffer.concat([message.subarray(0, header), rewritten, message.subarray(body)]);
}

/** A copy of a message under another method. */
export function withMethod(message: Buffer, method: Method): Buffer {
  return Buffer.concat([encodeMethod(readShort(message, 1), method), message.subarray(frameEnd(message, 0))]);
}

/** A copy whose body frames are all full but the last: some clients count on that. */
export function reframe(message: Buffer, frameMax: number): Buffer {
  const first = frameEnd(message, frameEnd(message, 0));
  const bodyBytes = readLongLong(message, frameEnd(message, 0) + PAYLOAD_OFFSET + 4);
  const step = frameMax - FRAME_OVERHEAD;
  const copy = Buffer.allocUnsafe(first + bodyBytes + Math.ceil(bodyBytes / step) * FRAME_OVERHEAD);
  let to = message.copy(copy, 0, 0, first);
  let from = first + PAYLOAD_OFFSET;
  let fromEnd = frameEnd(message, first) - 1;
  for (let left = bodyBytes; left > 0; left -= step) {
    const size = Math.min(left, step);
    copy[to] = BODY_FRAME;
    writeShort(copy, to + 1, readShort(message, 1));
    writeLong(copy, to + 3, size);
    to += PAYLOAD_OFFSET;
    for (const toEnd = to + size; to < toEnd;) {
      if (from === fromEnd) [from, fromEnd] = [from + FRAME_OVERHEAD, frameEnd(message, from + 1) - 1];
      const copied = message.copy(copy, to, from, Math.min(fromEnd, from + toEnd - to));
      from += copied;
      to += copied;
    }
    copy[to++] = FRAME_END;
  }
  return copy;
}
