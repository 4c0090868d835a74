/** Builds what is made from a delivery: its retry, dead letter or replay, and its reply. */

import { randomUUID } from "node:crypto";
import type { Message as Delivered } from "amqplib";
import type { Encoded } from "../base/body.ts";
import { type Changes, head, HEADER, OF_THE_BROKER } from "../base/headers.ts";
import { DEATH_BYTES, SHORT_STRING_BYTES } from "../base/limits.ts";
import { replyRoute, type Route } from "../base/routes.ts";
import { type Trace, traceHeaders } from "../base/tracing.ts";
import type { Properties } from "../base/types.ts";
import {
  joinHeaders,
  joinProperties,
  shortString,
  splitHeaders,
  splitProperties,
  writeHeader,
  type Written,
  type WrittenHeader,
} from "../base/written.ts";
import { HEADER_FRAME_BYTES, writtenOf } from "../connection/amqplib.ts";
import { isMandatory, type Outgoing } from "./outgoing.ts";

export interface Original {
  readonly delivered: Delivered;
  readonly messageId: string | undefined;
  readonly trace: Trace | undefined;
}

/** Every byte stays, but for `changes` and what would make the broker treat the copy differently. */
export function copyOf(original: Original, route: Route, changes: Changes, frameMaxBytes: number): Outgoing {
  const { delivered, trace } = original;
  const { messageId: wireId, userId, headers: given }: Properties = delivered.properties;
  const messageId = original.messageId ?? randomUUID();
  const set: Changes = {
    ...changes,
    ...route.headers,
    // These would route the copy to other queues again.
    CC: undefined,
    BCC: undefined,
    ...(original.messageId === undefined && { [HEADER.id]: messageId }),
    // The broker refuses another login's.
    ...(userId && given?.[HEADER.userId] === undefined && { [HEADER.userId]: userId }),
  };
  const from = splitProperties(writtenOf(delivered));
  const headers = splitHeaders(from.headers).filter(
    ({ name }) => !OF_THE_BROKER.has(name) && !Object.hasOwn(set, name),
  );
  for (const [name, value] of Object.entries(set))
    if (value !== undefined) headers.push(writeHeader(name, value));

  const rest: Written = { ...from, expiration: undefined, userId: undefined, headers: joinHeaders([]) };
  const spareBytes = route.headers ? Math.min(DEATH_BYTES, frameMaxBytes / 4) : 0;
  const roomBytes = frameMaxBytes - HEADER_FRAME_BYTES - joinProperties(rest).length - spareBytes;
  const written = joinProperties({ ...rest, headers: joinHeaders(fit(headers, roomBytes)) });
  return {
    route,
    content: delivered.content,
    messageId,
    properties: { mandatory: true, messageId: wireId },
    written,
    headerBytes: HEADER_FRAME_BYTES + written.length,
    trace,
  };
}

/** All headers share one frame. The account of the failure gives way first, then the largest, and they are named. */
function fit(headers: readonly WrittenHeader[], roomBytes: number): readonly WrittenHeader[] {
  let totalBytes = headers.reduce((sum, { bytes }) => sum + bytes.length, 0);
  if (totalBytes <= roomBytes) return headers;
  const rank = ({ name, bytes }: WrittenHeader): number => {
    if (name === HEADER.dropped || /^x-warren-(later-)?(stderr|error|retry-refused)$/.test(name)) return 0;
    // Without these the copy would lose its way or its count of attempts. They are small, unless forged.
    return /^(x-)?warren-/.test(name) && bytes.length < 300 ? 2 : 1;
  };
  const dropped = new Set(headers.filter(({ name }) => name === HEADER.dropped));
  const note = (): WrittenHeader =>
    writeHeader(
      HEADER.dropped,
      head(
        [...dropped]
          .slice(0, 64)
          .map(({ name }) => name)
          .join(", "),
        SHORT_STRING_BYTES,
      ),
    );
  for (const header of headers.toSorted((a, b) => rank(a) - rank(b) || b.bytes.length - a.bytes.length)) {
    dropped.add(header);
    totalBytes -= header.bytes.length;
    if (totalBytes + note().bytes.length <= roomBytes) break;
  }
  return [...headers.filter((header) => !dropped.has(header)), note()];
}

/** `reason` is given if the body is the handler's error. The correlation id goes back byte for byte. */
export function replyOf(request: Original, replyTo: string, body: Encoded, reason?: string): Outgoing {
  const route = replyRoute(head(replyTo, SHORT_STRING_BYTES));
  const messageId = randomUUID();
  const headers = {
    ...traceHeaders(request.trace),
    ...(reason !== undefined && { [HEADER.replyFailed]: reason }),
  };
  const written = joinProperties({
    contentType: shortString(body.contentType),
    headers: joinHeaders(Object.entries(headers).map(([name, value]) => writeHeader(name, value))),
    deliveryMode: "\x02",
    correlationId: splitProperties(writtenOf(request.delivered)).correlationId,
    messageId: shortString(messageId),
  });
  return {
    route,
    content: body.content,
    messageId,
    properties: { mandatory: isMandatory(route), messageId },
    written,
    headerBytes: HEADER_FRAME_BYTES + written.length,
    trace: request.trace,
  };
}
