/** Builds what is published: a new message, or the copy of a delivered one. */

import { randomUUID } from "node:crypto";
import { inspect } from "node:util";
import type { Message as Delivered, Options } from "amqplib";
import { messageOf } from "../../support/errors.ts";
import { encodeBody } from "../base/body.ts";
import {
  brokerName,
  checkKeys,
  durationMs,
  integer,
  invalid,
  oneOf,
  optionalText,
  queueName,
} from "../base/checks.ts";
import { HandlerAbortedError, HandlerError } from "../base/errors.ts";
import {
  type Failure,
  FORMAT_VERSION,
  head,
  HEADER,
  headerBytes,
  isFromLaterVersion,
  lastingHeaders,
  tableBytes,
  tail,
} from "../base/headers.ts";
import * as limits from "../base/limits.ts";
import { queueRoute, REPLY_PREFIX, type Route, rungOf, topicRoute } from "../base/routes.ts";
import type { Headers, Properties, SendOptions } from "../base/types.ts";

export interface Outgoing {
  readonly route: Route;
  readonly content: Buffer;
  readonly properties: Options.Publish & { readonly messageId: string };
  readonly headerBytes: number;
  /** From its publish to the end of its time to live, for a delayed message that has one. */
  readonly lifeMs?: number | undefined;
}

const SEND_KEYS = {
  messageId: true,
  key: true,
  headers: true,
  delay: true,
  ttl: true,
  topic: true,
  timeout: true,
  signal: true,
  contentType: true,
  contentEncoding: true,
  correlationId: true,
  replyTo: true,
  type: true,
  priority: true,
} as const;

export function newMessage(name: string, body: unknown, options: SendOptions): Outgoing {
  checkKeys("sendMessage", options, SEND_KEYS);
  const { key, delay = 0, ttl, topic = false, priority, signal } = options;
  if (signal !== undefined && !(signal instanceof AbortSignal))
    throw invalid("signal must be an AbortSignal");
  const delayMs = durationMs("delay", delay, 0, limits.MAX_DELAY_MS);
  const ttlMs = ttl === undefined ? undefined : durationMs("ttl", ttl, 1, limits.MAX_TTL_MS);
  const route = oneOf("topic", topic, [true, false])
    ? topicRoute(brokerName("the topic", name), delayMs)
    : queueRoute(queueName(name), delayMs);
  const isReply = !topic && name.startsWith(REPLY_PREFIX);
  if (isReply && delayMs > 0) throw invalid("a direct reply cannot be delayed");

  const headers = options.headers === undefined ? {} : ownHeaders(options.headers);
  if (key !== undefined) headers[HEADER.key] = optionalText("key", key, limits.KEY_BYTES);
  if (topic) headers[HEADER.topic] = name;
  if (topic || delayMs > 0) Object.assign(headers, route.headers, { [HEADER.format]: FORMAT_VERSION });
  // The broker's own expiry would cut the delay short, and is erased when the delay ends.
  const lifeMs = ttlMs !== undefined && delayMs > 0 ? rungOf(delayMs) + ttlMs : undefined;
  // This keeps the header's room. Its value is set at each publish.
  if (lifeMs !== undefined) headers[HEADER.expiresAt] = 0;

  const { content, contentType } = encodeBody(body);
  const properties = {
    mandatory: !isReply,
    persistent: true,
    messageId: optionalText("messageId", options.messageId) ?? randomUUID(),
    timestamp: Math.floor(Date.now() / 1000),
    headers,
    contentType: optionalText("contentType", options.contentType) ?? contentType,
    contentEncoding: optionalText("contentEncoding", options.contentEncoding),
    correlationId: optionalText("correlationId", options.correlationId),
    replyTo: optionalText("replyTo", options.replyTo),
    type: optionalText("type", options.type),
    priority: priority === undefined ? undefined : integer("priority", priority, 0, 255),
    expiration: delayMs > 0 ? undefined : ttlMs,
  };
  return { route, content, properties, headerBytes: tableBytes(headers), lifeMs };
}

function ownHeaders(given: Headers): Record<string, unknown> {
  if (Object.prototype.toString.call(given) !== "[object Object]") throw invalid("headers must be an object");
  const headers = lastingHeaders(given);
  delete headers[HEADER.topic];
  const sizeBytes = tableBytes(headers);
  if (sizeBytes <= limits.HEADER_BYTES) return headers;
  throw invalid(`the headers take ${sizeBytes} bytes, and the limit is ${limits.HEADER_BYTES}`);
}

/** An id that is not UTF-8 reaches us with its bytes replaced, so two different ones could look the same. */
export function usableId({ messageId }: Properties): string | undefined {
  return messageId && !messageId.includes("\uFFFD") ? messageId : undefined;
}

/** `refusal` is why a retry that was due could not be stored. */
export function failureOf(queue: string, attempts: number, error: unknown, refusal?: unknown): Failure {
  const own = error instanceof HandlerError ? error : undefined;
  const reason = own?.reason ?? (error instanceof HandlerAbortedError ? "timeout" : "error");
  return {
    queue,
    attempts,
    reason: head(String(reason), limits.SHORT_STRING_BYTES),
    error: head(describe(error), limits.ERROR_BYTES),
    stderr: own?.stderr ? tail(String(own.stderr), limits.STDERR_BYTES) : undefined,
    "failed-at": new Date().toISOString(),
    "retry-refused": refusal ? head(messageOf(refusal), limits.ERROR_BYTES) : undefined,
  };
}

/** A handler can throw anything, even an object that throws when it is read. */
function describe(error: unknown): string {
  try {
    const parts: string[] = [];
    for (let link = error; parts.length < 4; link = (link as Error).cause) {
      const part = link instanceof Error || typeof link === "string" ? messageOf(link) : inspect(link);
      if (!parts.at(-1)?.includes(part)) parts.push(part);
      else parts.push("");
      if (!(link instanceof Error) || link.cause === undefined) break;
    }
    return parts.filter(Boolean).join(": ");
  } catch {
    return "an error that cannot be described";
  }
}

/** A retry, a dead letter or a replayed one. Whatever the original holds, the copy can be published. */
export function copyOf(original: Delivered, route: Route, added: Headers, frameMaxBytes: number): Outgoing {
  const from: Properties = original.properties;
  const given = from.headers ?? {};
  const headers: Record<string, unknown> = isFromLaterVersion(given)
    ? { ...given }
    : { ...lastingHeaders(given), ...added, ...route.headers };
  // `CC` would route the copy to other queues again, and another login's `user_id` is refused.
  delete headers["CC"];
  delete headers["BCC"];
  if (from.userId) headers[HEADER.userId] ??= from.userId;
  const short = (value: string | undefined): string | undefined =>
    value && head(value, limits.SHORT_STRING_BYTES);
  const properties = {
    mandatory: true,
    persistent: true,
    messageId: usableId(from) ?? randomUUID(),
    timestamp: Number.isSafeInteger(from.timestamp) ? from.timestamp : undefined,
    headers,
    contentType: short(from.contentType),
    contentEncoding: short(from.contentEncoding),
    correlationId: short(from.correlationId),
    replyTo: short(from.replyTo),
    type: short(from.type),
    appId: short(from.appId),
    priority: from.priority,
  };
  const maxBytes = Math.min(limits.COPY_HEADER_BYTES, frameMaxBytes - limits.PROPERTY_BYTES);
  return { route, content: original.content, properties, headerBytes: fit(headers, maxBytes) };
}

/** Drops the largest headers until the rest fit, and names them. */
function fit(headers: Record<string, unknown>, maxBytes: number): number {
  const sizes = Object.entries(headers).map(([name, value]) => {
    try {
      return { name, sizeBytes: headerBytes(name, value) };
    } catch {
      return { name, sizeBytes: maxBytes + 1 };
    }
  });
  let totalBytes = sizes.reduce((sum, { sizeBytes }) => sum + sizeBytes, 0);
  if (totalBytes <= maxBytes) return totalBytes;
  // Without these the copy would lose its way or its count of attempts. They are small, unless forged.
  const isVital = ({ name, sizeBytes }: (typeof sizes)[number]): number =>
    Number(/^(x-)?warren-/.test(name) && sizeBytes < (/-(queue|topic)$/.test(name) ? 300 : 100));
  sizes.sort((a, b) => isVital(a) - isVital(b) || b.sizeBytes - a.sizeBytes);
  const dropped: string[] = [];
  for (const { name, sizeBytes } of sizes) {
    if (totalBytes <= maxBytes - 2 * limits.SHORT_STRING_BYTES) break;
    delete headers[name];
    dropped.push(name);
    totalBytes -= sizeBytes;
  }
  headers[HEADER.dropped] = head(dropped.join(", "), limits.SHORT_STRING_BYTES);
  return tableBytes(headers);
}
