/** What callers pass to the SDK. */

import type { RenewOptions, TlsOptions } from "../../certs/options.ts";
import type { Message } from "./types.ts";

export type { RenewOptions, TlsOptions };

/** Milliseconds, or text with a unit: "250ms", "30s", "5m", "1h", "7d". */
export type Duration = number | string;

export interface ConnectOptions {
  /** `amqp://` or `amqps://`. A list is tried in turn, and names one vhost. */
  readonly url: string | readonly string[];
  /** In place of the URL's. A function is asked for each connection, and again before its answer expires. */
  readonly password?: string | PasswordSource | undefined;
  /** Shown in RabbitMQ's list of connections. */
  readonly name?: string | undefined;
  /** For `amqps://`: paths of PEM files, reloaded when they change. A URL with no login then uses EXTERNAL. */
  readonly tls?: TlsOptions | undefined;
  /** In memory by default. `false` turns duplicate suppression off. */
  readonly dedup?: DedupOptions | false | undefined;
  /** For the queues that the SDK creates, other than delay queues. The broker's default if absent. */
  readonly queueType?: "classic" | "quorum" | undefined;
  /** `false` creates no queue, exchange or binding. */
  readonly declare?: boolean | undefined;
  /** For every connection. By default 5 s, and for a consumer long enough to outlast its `timeout`. */
  readonly heartbeat?: Duration | undefined;
  /** For one attempt on one URL, and for the first connection to Redis. 10 s. */
  readonly connectTimeout?: Duration | undefined;
  /** How long `connect` keeps trying while no URL answers. By default it tries each once. */
  readonly waitForBroker?: Duration | undefined;
  /** From `sendMessage` to its confirm. 30 s. */
  readonly sendTimeout?: Duration | undefined;
  /** The unconfirmed messages held at once. 256 MiB. */
  readonly sendBufferBytes?: number | undefined;
}

/** The expiry of a JWT is read from it. With no known expiry the function is asked each minute. */
export type PasswordSource = () => Secret | Promise<Secret>;

/** `expiresAt` is a date, or milliseconds since 1970. */
export type Secret = string | { readonly password: string; readonly expiresAt?: Date | number | undefined };

export interface DedupOptions {
  /** A `redis://` or `rediss://` URL, or the Sentinels that know the master. */
  readonly redis?: string | SentinelOptions | undefined;
  /** For Redis over TLS, if not the same files as for the broker. `{}` trusts the public CAs. */
  readonly tls?: TlsOptions | undefined;
  /** How long a handled id is remembered. 1 h. */
  readonly retention?: Duration | undefined;
  /** The handled ids kept in this process, oldest forgotten first. 200,000. */
  readonly maxIds?: number | undefined;
  /** How long a dead consumer's message waits for another. A live one renews it. 30 s. */
  readonly lease?: Duration | undefined;
  /** Silence from Redis after which its connection is dropped. 2 s. */
  readonly redisTimeout?: Duration | undefined;
  /** Starts every Redis key. By default "warren", and keys then also name the fleet or cluster. */
  readonly prefix?: string | undefined;
  /** While Redis is away: "wait" (the default), or "handle" and risk repeats. */
  readonly whenUnavailable?: "wait" | "handle" | undefined;
}

export interface SentinelOptions {
  /** Each is "host:port" or `{ host, port }`. The port is 26379 if absent. */
  readonly sentinels: readonly (string | { readonly host: string; readonly port?: number | undefined })[];
  /** The master's name in the Sentinels' config. */
  readonly name: string;
  readonly username?: string | undefined;
  readonly password?: string | undefined;
  readonly sentinelUsername?: string | undefined;
  readonly sentinelPassword?: string | undefined;
  readonly db?: number | undefined;
  /** TLS to the Sentinels and to the master. */
  readonly tls?: boolean | undefined;
  /** Names that the certificate of a server announced by its IP may bear. The Sentinels' own by default. */
  readonly tlsNames?: readonly string[] | undefined;
}

export type Headers = Readonly<Record<string, unknown>>;

export interface SendOptions {
  /** Messages with the same id and route are duplicates, whatever they hold. A random UUID by default. */
  readonly messageId?: string | undefined;
  /** Messages of one key stay on one node, and a consumer handles them one at a time. */
  readonly key?: string | undefined;
  readonly headers?: Headers | undefined;
  /** The broker holds the message this long first, rounded up by less than a tenth or 10 ms. At most 30 days. */
  readonly delay?: Duration | undefined;
  /** The message is dropped if no consumer has taken it this long after it was due. */
  readonly ttl?: Duration | undefined;
  /** The name is a topic: every queue that is consumed with a matching `topics` gets a copy. */
  readonly topic?: boolean | undefined;
  /** The name is a routing key of this exchange, which must exist. */
  readonly exchange?: string | undefined;
  /** As for `consumeMessage`, in case this send is what creates the queue. */
  readonly queueArguments?: Headers | undefined;
  /** Replaces that of `connect`. With `true`, a reply creates its queue too. */
  readonly declare?: boolean | undefined;
  /** Packs the body with gzip. */
  readonly compress?: boolean | undefined;
  /** Replaces `sendTimeout`. */
  readonly timeout?: Duration | undefined;
  readonly signal?: AbortSignal | undefined;
  /** By default the body's own: JSON, text or bytes. */
  readonly contentType?: string | undefined;
  readonly contentEncoding?: string | undefined;
  readonly correlationId?: string | undefined;
  readonly replyTo?: string | undefined;
  readonly type?: string | undefined;
  readonly priority?: number | undefined;
}

/** `timeout` runs until the reply, and is also the default `ttl`. */
export interface RequestOptions<Body = unknown>
  extends
    Omit<SendOptions, "delay" | "replyTo" | "correlationId" | "declare" | "queueArguments">,
    BodyOptions<Body> {}

export interface RetryOptions {
  /** In all, the first included. 5, or 1 with `reply`. */
  readonly attempts?: number | undefined;
  /** Before the second attempt. 1 s. */
  readonly delay?: Duration | undefined;
  /** Each delay is the one before times this. 2. */
  readonly factor?: number | undefined;
  /** 10 min, or `delay` if that is longer. */
  readonly maxDelay?: Duration | undefined;
  /** A failed message with a key waits in the consumer, and later ones of its key wait behind it. */
  readonly ordered?: boolean | undefined;
}

export type Decoding = "auto" | "json" | "text" | "bytes";

export interface BodyOptions<Body = unknown> {
  /** "auto", the default, goes by the content type. "bytes" unpacks nothing, and never fails. */
  readonly decode?: Decoding | undefined;
  /** Any Standard Schema, such as Zod's. A body that it refuses is dead-lettered at once. */
  readonly schema?: StandardSchema<Body> | undefined;
  /** The most that a compressed body may grow to. 64 MiB. */
  readonly maxUnpackedBytes?: number | undefined;
}

export interface Binding {
  readonly exchange: string;
  /** Empty by default. */
  readonly routingKey?: string | undefined;
  readonly arguments?: Headers | undefined;
  /** If given, a missing exchange is created with this type, such as "topic". */
  readonly type?: string | undefined;
}

export interface ConsumeOptions<Body = unknown> extends BodyOptions<Body> {
  /** Handlers running at once. 1. */
  readonly concurrency?: number | undefined;
  /** Messages taken from the broker and not yet settled. Twice `concurrency`; 100 more if retries are ordered. */
  readonly prefetch?: number | undefined;
  /** For one run of the handler. 30 s. */
  readonly timeout?: Duration | undefined;
  readonly retry?: RetryOptions | undefined;
  /** At most `max` runs of the handler start in any `per` (1 s). */
  readonly rateLimit?: { readonly max: number; readonly per?: Duration | undefined } | undefined;
  /** What the handler returns, or its last error, is sent to the message's `replyTo`. */
  readonly reply?: boolean | undefined;
  readonly bindings?: readonly Binding[] | undefined;
  /** Such as `{ "x-max-priority": 5 }`. A queue that exists with other arguments is an error. */
  readonly queueArguments?: Headers | undefined;
  /** Replaces that of `connect`. */
  readonly declare?: boolean | undefined;
  /** Topics whose messages this queue also gets. `*` stands for one word and `#` for any number. */
  readonly topics?: readonly string[] | undefined;
  /**
   * What counts as a duplicate. By default a repeated id, if this SDK sent it. "id" trusts any producer's ids,
   * "content" wants the same id and content, and a function names the message. `false` on a `.dead` queue.
   */
  readonly dedup?:
    boolean | "id" | "content" | ((message: Message<Body>) => string | number | undefined) | undefined;
}

/** The part of https://standardschema.dev that the SDK uses. */
export interface StandardSchema<Output> {
  readonly "~standard": {
    readonly validate: (value: unknown) => SchemaResult<Output> | Promise<SchemaResult<Output>>;
  };
}

export type SchemaResult<Output> =
  { readonly value: Output; readonly issues?: undefined } | { readonly issues: readonly SchemaIssue[] };

export interface SchemaIssue {
  readonly message: string;
  readonly path?: readonly (PropertyKey | { readonly key: PropertyKey })[] | undefined;
}

export interface CloseOptions {
  /** For running handlers and unconfirmed sends to finish. 30 s. */
  readonly timeout?: Duration | undefined;
}

export interface DeadLetterOptions {
  /** Only those with one of these ids. */
  readonly ids?: readonly string[] | undefined;
  /** Only those that died for this reason, such as "timeout". */
  readonly reason?: string | undefined;
  /** A list has at most 1,000 by default. A replay takes all that are there at its start. */
  readonly limit?: number | undefined;
  /** Stops early. What has been moved by then stays moved. */
  readonly signal?: AbortSignal | undefined;
}

export type ReplayOptions = DeadLetterOptions;
