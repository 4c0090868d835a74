/** Builds a new message from a caller's body and options. */

import { randomUUID } from "node:crypto";
import { gzipSync } from "node:zlib";
import type { Options } from "amqplib";
import { encodeBody } from "../base/body.ts";
import {
  brokerName,
  checkKeys,
  durationMs,
  flag,
  integer,
  invalid,
  optionalSignal,
  optionalText,
  queueName,
  routingKey,
} from "../base/checks.ts";
import { FORMAT_VERSION, HEADER, optionalArguments, ownHeaders, tableBytes } from "../base/headers.ts";
import * as limits from "../base/limits.ts";
import {
  exchangeRoute,
  queueRoute,
  REPLY_PREFIX,
  replyRoute,
  type Route,
  rungOf,
  topicRoute,
  undeclared,
} from "../base/routes.ts";
import { startSend, type Trace } from "../base/tracing.ts";
import type { SendOptions } from "../base/types.ts";

export interface Outgoing {
  readonly route: Route;
  readonly content: Buffer;
  readonly messageId: string;
  readonly properties: Options.Publish;
  /** The properties byte for byte. `properties` then only steer the publish, and tell its return. */
  readonly written?: string;
  readonly headerBytes: number;
  /** From its publish to the end of its time to live, for a delayed message that has one. */
  readonly lifeMs?: number | undefined;
  readonly trace: Trace | undefined;
}

/** What a send takes from its client. */
export interface Sender {
  readonly declares: boolean;
  /** Whether a running handler's message asks for a reply there. */
  isRequester(name: string): boolean;
}

/** What `request` takes too. */
export const MESSAGE_KEYS = {
  messageId: true,
  key: true,
  headers: true,
  ttl: true,
  topic: true,
  exchange: true,
  compress: true,
  timeout: true,
  signal: true,
  contentType: true,
  contentEncoding: true,
  type: true,
  priority: true,
} as const;

const SEND_KEYS = {
  ...MESSAGE_KEYS,
  delay: true,
  correlationId: true,
  replyTo: true,
  declare: true,
  queueArguments: true,
} as const;

/** Only the broker gives out such names, and they last no longer than whoever asked for them. */
function isTemporary(name: string): boolean {
  return name.startsWith("amq.");
}

/** Once this has returned, the caller owes `trace` its end. */
export function newMessage(name: string, body: unknown, options: SendOptions, sender: Sender): Outgoing {
  checkKeys("sendMessage", options, SEND_KEYS);
  const { key, delay = 0, ttl, topic, priority } = options;
  optionalSignal(options.signal);
  const delayMs = durationMs("delay", delay, 0, limits.MAX_DELAY_MS);
  const ttlMs = ttl === undefined ? undefined : durationMs("ttl", ttl, 1, limits.MAX_TTL_MS);
  const declared = routeOf(name, options, delayMs, sender);
  const route = flag("declare", options.declare, sender.declares) ? declared : undeclared(declared);
  const replyTo = optionalText("replyTo", options.replyTo);

  const headers = options.headers === undefined ? {} : ownHeaders(options.headers);
  if (key !== undefined) headers[HEADER.key] = optionalText("key", key, limits.KEY_BYTES);
  if (replyTo !== undefined && !isTemporary(replyTo)) headers[HEADER.lastingReplyTo] = true;
  if (topic) headers[HEADER.topic] = name;
  if (topic || delayMs > 0) Object.assign(headers, route.headers, { [HEADER.format]: FORMAT_VERSION });
  // The broker's own expiry would cut the delay short, and is erased when the delay ends.
  const lifeMs = ttlMs !== undefined && delayMs > 0 ? rungOf(delayMs) + ttlMs : undefined;
  // This keeps the header's room. Its value is set at each publish.
  if (lifeMs !== undefined) headers[HEADER.expiresAt] = 0;

  const compresses = flag("compress", options.compress, false);
  if (compresses && options.contentEncoding !== undefined)
    throw invalid("compress sets contentEncoding itself");
  const encoded = encodeBody(body);
  const messageId = optionalText("messageId", options.messageId) ?? randomUUID();
  const properties = {
    mandatory: isMandatory(route),
    persistent: true,
    messageId,
    timestamp: Math.floor(Date.now() / 1000),
    headers,
    contentType: optionalText("contentType", options.contentType) ?? encoded.contentType,
    contentEncoding: compresses ? "gzip" : optionalText("contentEncoding", options.contentEncoding),
    correlationId: optionalText("correlationId", options.correlationId),
    replyTo,
    type: optionalText("type", options.type),
    priority: priority === undefined ? undefined : integer("priority", priority, 0, 255),
    expiration: delayMs > 0 ? undefined : ttlMs,
  };
  // Packing on another thread would let later sends overtake this one.
  const content = compresses ? gzipSync(encoded.content) : encoded.content;
  const trace = startSend(route.isReply ? "(reply)" : options.exchange || name, messageId, headers);
  return { route, content, messageId, properties, headerBytes: tableBytes(headers), lifeMs, trace };
}

export function isMandatory({ isReply, routingKey: name }: Route): boolean {
  return !(isReply && name.startsWith(REPLY_PREFIX));
}

function routeOf(name: string, options: SendOptions, delayMs: number, sender: Sender): Route {
  const { exchange = "", queueArguments } = options;
  const isTopic = flag("topic", options.topic, false);
  if (Number(isTopic) + Number(exchange !== "") + Number(queueArguments !== undefined) > 1) {
    throw invalid("give only one of topic, exchange and queueArguments");
  }
  if (isTopic) return topicRoute(brokerName("the topic", name), delayMs);
  if (exchange !== "") {
    const maxBytes = delayMs > 0 ? limits.DELAYED_EXCHANGE_BYTES : undefined;
    return exchangeRoute(brokerName("the exchange", exchange, maxBytes), routingKey(name), delayMs);
  }
  if (isTemporary(brokerName("the queue's name", name))) {
    if (delayMs > 0) throw invalid("a reply to a temporary queue cannot be delayed");
    return replyRoute(name);
  }
  if (delayMs === 0 && sender.isRequester(name)) return replyRoute(name);
  return queueRoute(queueName(name), delayMs, optionalArguments("queueArguments", queueArguments));
}
