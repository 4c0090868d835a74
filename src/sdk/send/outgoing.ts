/** Builds a new message from a caller's body and options. */

import { randomUUID } from "node:crypto";
import { gzipSync } from "node:zlib";
import type { Options } from "amqplib";
import { encodeBody, sealOf } from "../base/body.ts";
import * as check from "../base/checks.ts";
import { delayed, rungOf } from "../base/delays.ts";
import { FORMAT_VERSION, HEADER, optionalArguments, ownHeaders, tableBytes } from "../base/headers.ts";
import * as limits from "../base/limits.ts";
import { allowed, exchangeRoute, queueRoute, replyRoute, type Route, topicRoute } from "../base/routes.ts";
import { startSend, type Trace } from "../base/tracing.ts";
import type { SendOptions } from "../base/types.ts";

export interface Outgoing {
  readonly route: Route;
  readonly content: Buffer;
  readonly messageId: string;
  readonly properties: Options.Publish;
  /** The headers, or all properties byte for byte. `properties` then only steer the publish, and tell its return. */
  readonly own: object | string;
  readonly headerBytes: number;
  /** From its publish to the end of its time to live, for a delayed message that has one. */
  readonly lifeMs?: number | undefined;
  readonly trace: Trace | undefined;
}

/** What a send takes from its client. */
export interface Sender {
  readonly declares: boolean;
  /** For each `replyTo`, the running handlers whose messages name it. A send there is a reply. */
  readonly requesters: Map<string, number>;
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
  check.checkKeys("sendMessage", options, SEND_KEYS);
  const { key, delay = 0, ttl, topic, priority } = options;
  check.optionalSignal(options.signal);
  const delayMs = check.durationMs("delay", delay, 0, limits.MAX_DELAY_MS);
  const ttlMs = ttl === undefined ? undefined : check.durationMs("ttl", ttl, 1, limits.MAX_TTL_MS);
  const declares = check.flag("declare", options.declare, sender.declares);
  const route = allowed(declares, delayed(routeOf(name, options, delayMs, sender), delayMs, declares));
  const replyTo = check.optionalText("replyTo", options.replyTo);

  const headers = options.headers === undefined ? {} : ownHeaders(options.headers);
  if (delayMs > 0 && (headers["CC"] ?? headers["BCC"]))
    throw check.invalid("CC and BCC do not outlast a delay");
  if (key !== undefined) headers[HEADER.key] = check.optionalText("key", key, limits.KEY_BYTES);
  if (replyTo !== undefined && !isTemporary(replyTo)) headers[HEADER.lastingReplyTo] = true;
  if (topic) headers[HEADER.topic] = name;
  if (topic || delayMs > 0) Object.assign(headers, route.headers, { [HEADER.format]: FORMAT_VERSION });
  // The broker's own expiry would cut the delay short, and is erased when the delay ends.
  const lifeMs = ttlMs !== undefined && delayMs > 0 ? rungOf(delayMs) + ttlMs : undefined;
  // This keeps the header's room. Its value is set at each publish.
  if (lifeMs !== undefined) headers[HEADER.expiresAt] = 0;

  const compresses = check.flag("compress", options.compress, false);
  if (compresses && options.contentEncoding !== undefined)
    throw check.invalid("compress sets contentEncoding itself");
  const encoded = encodeBody(body);
  const messageId = check.optionalText("messageId", options.messageId) ?? randomUUID();
  const properties = {
    mandatory: !route.isDirect,
    persistent: true,
    messageId,
    timestamp: Math.floor(Date.now() / 1000),
    contentType: check.optionalText("contentType", options.contentType) ?? encoded.contentType,
    contentEncoding: compresses ? "gzip" : check.optionalText("contentEncoding", options.contentEncoding),
    correlationId: check.optionalText("correlationId", options.correlationId),
    replyTo,
    type: check.optionalText("type", options.type),
    priority: priority === undefined ? undefined : check.integer("priority", priority, 0, 255),
    expiration: delayMs > 0 ? undefined : ttlMs,
  };
  // Packing on another thread would let later sends overtake this one.
  const content = compresses ? gzipSync(encoded.content) : encoded.content;
  headers[HEADER.seal] = sealOf(messageId, content);
  const trace = startSend(route.isReply ? "(reply)" : options.exchange || name, messageId, headers);
  return {
    route,
    content,
    messageId,
    properties,
    own: headers,
    headerBytes: tableBytes(headers),
    lifeMs,
    trace,
  };
}

function routeOf(name: string, options: SendOptions, delayMs: number, sender: Sender): Route {
  const { exchange = "", queueArguments } = options;
  const isTopic = check.flag("topic", options.topic, false);
  if (Number(isTopic) + Number(exchange !== "") + Number(queueArguments !== undefined) > 1) {
    throw check.invalid("give only one of topic, exchange and queueArguments");
  }
  if (isTopic) return topicRoute(check.brokerName("the topic", name));
  if (exchange !== "") {
    const maxBytes = delayMs > 0 ? limits.DELAYED_EXCHANGE_BYTES : undefined;
    return exchangeRoute(check.brokerName("the exchange", exchange, maxBytes), check.routingKey(name));
  }
  if (isTemporary(check.brokerName("the queue's name", name))) {
    if (delayMs > 0) throw check.invalid("a reply to a temporary queue cannot be delayed");
    return replyRoute(name);
  }
  if (delayMs === 0 && !options.declare && sender.requesters.has(name)) return replyRoute(name);
  return queueRoute(check.queueName(name), optionalArguments("queueArguments", queueArguments));
}
