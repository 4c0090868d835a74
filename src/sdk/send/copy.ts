/** Builds what is made from a delivery: its retry, dead letter or replay, and its reply. */

import { randomUUID } from "node:crypto";
import type { Message as Delivered } from "amqplib";
import { type Encoded, sealOf } from "../base/body.ts";
import { isOfTheBroker } from "../base/delays.ts";
import { type Changes, head, HEADER } from "../base/headers.ts";
import { DEATH_BYTES, SHORT_STRING_BYTES } from "../base/limits.ts";
import type { Route } from "../base/routes.ts";
import { type Trace, traceHeaders } from "../base/tracing.ts";
import type { Properties } from "../base/types.ts";
import * as wire from "../base/written.ts";
import { HEADER_FRAME_BYTES, writtenOf } from "../connection/amqplib.ts";
import type { Outgoing } from "./outgoing.ts";

export interface Original {
  readonly delivered: Delivered;
  readonly trace: Trace | undefined;
}

/** Every byte stays, but for `changes` and what would make the broker treat the copy differently. */
export function copyOf(original: Original, route: Route, changes: Changes, frameMaxBytes: number): Outgoing {
  const { delivered, trace } = original;
  const { messageId, userId, headers: given }: Properties = delivered.properties;
  const set: Changes = {
    ...changes,
    ...route.headers,
    // These would route the copy to other queues again.
    CC: undefined,
    BCC: undefined,
    // The broker refuses another login's.
    ...(userId && given?.[HEADER.userId] === undefined && { [HEADER.userId]: userId }),
  };
  const from = wire.splitProperties(writtenOf(delivered));
  const headers = wire
    .splitHeaders(from.headers)
    .filter(({ name }) => !isOfTheBroker(name) && !Object.hasOwn(set, name));
  for (const [name, value] of Object.entries(set))
    if (value !== undefined) headers.push(wire.writeHeader(name, value));

  const rest = { ...from, expiration: undefined, userId: undefined, headers: wire.joinHeaders([]) };
  const spareBytes = route.headers ? Math.min(DEATH_BYTES, frameMaxBytes / 4) : 0;
  const roomBytes = frameMaxBytes - HEADER_FRAME_BYTES - wire.joinProperties(rest).length - spareBytes;
  const written = wire.joinProperties({ ...rest, headers: wire.joinHeaders(fit(headers, roomBytes)) });
  return asWritten(route, delivered.content, written, messageId, trace);
}

function asWritten(route: Route, content: Buffer, written: string, id?: string, trace?: Trace): Outgoing {
  const properties = { mandatory: !route.isDirect, messageId: id };
  const headerBytes = HEADER_FRAME_BYTES + written.length;
  return { route, content, messageId: id ?? "", properties, own: written, headerBytes, trace };
}

/** All headers share one frame. The account of the failure gives way first, then the largest, and they are named. */
function fit(headers: readonly wire.WrittenHeader[], roomBytes: number): readonly wire.WrittenHeader[] {
  let totalBytes = headers.reduce((sum, { bytes }) => sum + bytes.length, 0);
  if (totalBytes <= roomBytes) return headers;
  const rank = ({ name, bytes }: wire.WrittenHeader): number => {
    if (name === HEADER.dropped || /^x-warren-(later-)?(stderr|error|retry-refused)$/.test(name)) return 0;
    // Without these the copy would lose its way or its count of attempts. They are small, unless forged.
    return /^(x-)?warren-/.test(name) && bytes.length < 300 ? 2 : 1;
  };
  const dropped = new Set(headers.filter(({ name }) => name === HEADER.dropped));
  const names = (): string[] => [...dropped].slice(0, 64).map(({ name }) => name);
  const note = (): wire.WrittenHeader =>
    wire.writeHeader(HEADER.dropped, head(names().join(", "), SHORT_STRING_BYTES));
  for (const header of headers.toSorted((a, b) => rank(a) - rank(b) || b.bytes.length - a.bytes.length)) {
    dropped.add(header);
    totalBytes -= header.bytes.length;
    if (totalBytes + note().bytes.length <= roomBytes) break;
  }
  return [...headers.filter((header) => !dropped.has(header)), note()];
}

/** `reason` is given if the body is the handler's error. The correlation id goes back byte for byte. */
export function replyOf(request: Original, route: Route, body: Encoded, reason?: string): Outgoing {
  const messageId = randomUUID();
  const headers = {
    ...traceHeaders(request.trace),
    [HEADER.seal]: sealOf(messageId, body.content),
    ...(reason !== undefined && { [HEADER.replyFailed]: reason }),
  };
  const written = wire.joinProperties({
    contentType: wire.shortString(body.contentType),
    headers: wire.joinHeaders(Object.entries(headers).map(([name, value]) => wire.writeHeader(name, value))),
    deliveryMode: "\x02",
    correlationId: wire.splitProperties(writtenOf(request.delivered)).correlationId,
    messageId: wire.shortString(messageId),
  });
  return asWritten(route, body.content, written, messageId, request.trace);
}
