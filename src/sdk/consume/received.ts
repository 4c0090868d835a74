/** What the SDK reads from a delivery: its id, its route and its fingerprint. */

import { createHash, randomUUID } from "node:crypto";
import type { Message as Delivered } from "amqplib";
import { type Changes, firstQueueOf, HEADER, isFromLaterVersion, textOf } from "../base/headers.ts";
import { beforeDelay, isOfTheBroker } from "../base/delays.ts";
import { type Route, suspectQueueOf, TOPICS } from "../base/routes.ts";
import { type Trace, traceOf } from "../base/tracing.ts";
import type { Envelope, Headers, Properties } from "../base/types.ts";
import { splitHeaders, splitProperties } from "../base/written.ts";
import { writtenOf } from "../connection/amqplib.ts";
import { copyOf } from "../send/copy.ts";
import type { Outgoing } from "../send/outgoing.ts";

/** Headers in which two sends of one message differ, or which it gains on its way. */
const INCIDENTAL = new RegExp(
  `^(?:${[
    "x-warren-(?!key$).*",
    "B?CC|timestamp_in_ms|x-routed-by|x-received-from|x-shovelled.*|x-stream-offset",
    "traceparent|tracestate|baggage|b3|x-b3-.*|x-datadog-.*|x-amzn-trace-id|uber-trace-id|sentry-trace|newrelic",
  ].join("|")})$`,
  "i",
);

const TELLING = ["contentType", "contentEncoding", "correlationId", "replyTo", "type", "appId"] as const;

export class Received implements Envelope {
  readonly delivered: Delivered;
  readonly raw: Buffer;
  readonly properties: Properties;
  readonly headers: Headers;
  readonly messageId: string | undefined;
  readonly key: string | undefined;
  readonly topic: string | undefined;
  readonly exchange: string;
  readonly routingKey: string;
  readonly trace: Trace | undefined;
  /** How often a quorum queue has had it back. Other queues do not count. */
  readonly returns: number;
  readonly queue: string;
  readonly #frameMaxBytes: number;
  #digest: string | undefined;

  /** `queue` is the one whose consumer it is for, also if it lies among that queue's suspects or dead letters. */
  constructor(delivered: Delivered, queue: string, frameMaxBytes: number) {
    const { exchange, routingKey, redelivered } = delivered.fields;
    const properties: Properties = delivered.properties;
    const { headers = {} } = properties;
    const returns = redelivered ? headers["x-delivery-count"] : 0;
    this.delivered = delivered;
    this.raw = delivered.content;
    this.properties = properties;
    this.headers = headers;
    this.messageId = properties.messageId || textOf(headers[HEADER.id]);
    this.key = textOf(headers[HEADER.key]);
    this.topic = textOf(headers[HEADER.topic]);
    this.trace = traceOf(headers);
    this.returns = typeof returns === "number" ? returns : 0;
    this.queue = queue;
    this.#frameMaxBytes = frameMaxBytes;
    if (exchange !== "") {
      this.exchange = beforeDelay(exchange);
      this.routingKey = routingKey;
    } else if (this.topic !== undefined && headers[HEADER.exchange] === undefined) {
      this.exchange = TOPICS;
      this.routingKey = this.topic;
    } else {
      // Every copy comes by the default exchange.
      this.exchange = textOf(headers[HEADER.exchange]) ?? "";
      this.routingKey =
        textOf(headers[HEADER.routingKey]) ??
        firstQueueOf(headers) ??
        (routingKey !== queue && routingKey === suspectQueueOf(queue) ? queue : routingKey);
    }
  }

  /** With no id, two messages that are alike may still be two. */
  get fingerprint(): string | undefined {
    return this.messageId === undefined ? undefined : this.digest;
  }

  /** Of the id, the route and the content. It is part of a Redis key, and so a stored format. */
  get digest(): string {
    return (this.#digest ??= this.#hash());
  }

  copy(route: Route, changes: Changes): Outgoing {
    // What a later version wrote goes on as it is, under the id it has or none.
    if (isFromLaterVersion(this.headers)) return copyOf(this, route, {}, this.#frameMaxBytes);
    const { exchange, routingKey, topic } = this;
    const isImplied =
      topic === undefined
        ? exchange === "" && routingKey === this.queue
        : exchange === TOPICS && routingKey === topic;
    const way = isImplied ? {} : { [HEADER.exchange]: exchange, [HEADER.routingKey]: routingKey };
    const id = this.messageId === undefined && { [HEADER.id]: randomUUID() };
    return copyOf(this, route, { ...changes, ...way, ...id }, this.#frameMaxBytes);
  }

  #hash(): string {
    const written = splitProperties(writtenOf(this.delivered));
    const headers = splitHeaders(written.headers)
      .filter(({ name }) => !isOfTheBroker(name) && !INCIDENTAL.test(name))
      .map(({ bytes }) => bytes)
      // The broker sorts the headers of a message that it has delayed.
      .sort();
    const user = this.properties.userId ?? textOf(this.headers[HEADER.userId]) ?? "";
    const id = this.properties.messageId ? written.messageId : this.messageId;
    // No part can run into the next: each has its length, or is quoted.
    const outline =
      JSON.stringify([id, this.exchange, this.routingKey, user, headers]) +
      TELLING.map((name) => written[name] ?? "\0").join("");
    return createHash("sha256").update(outline).update(this.raw).digest("base64url");
  }
}
