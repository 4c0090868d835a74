/** The SDK's public types. `docs/sdk.md` is the manual. */

import type { RenewOptions, TlsOptions } from "../../certs/options.ts";
import type { WarrenError } from "./errors.ts";

export type { RenewOptions, TlsOptions };

/** Milliseconds, or text with a unit: "250ms", "30s", "5m", "1h", "7d". */
export type Duration = number | string;

export interface ConnectOptions {
  /** `amqp://` or `amqps://`. A list is tried in turn, and names one vhost. */
  readonly url: string | readonly string[];
  /** Shown in RabbitMQ's list of connections. */
  readonly name?: string | undefined;
  /** For `amqps://`: paths of PEM files, reloaded when they change. A URL with no login then uses EXTERNAL. */
  readonly tls?: TlsOptions | undefined;
  /** In memory by default. `false` turns duplicate suppression off. */
  readonly dedup?: DedupOptions | false | undefined;
  /** For the queues that the SDK creates, other than delay queues. The broker's default if absent. */
  readonly queueType?: "classic" | "quorum" | undefined;
  /** For one attempt on one URL, and for the first connection to Redis. 10 s. */
  readonly connectTimeout?: Duration | undefined;
  /** How long `connect` keeps trying while no URL answers. By default it tries each once. */
  readonly waitForBroker?: Duration | undefined;
  /** From `sendMessage` to its confirm. 30 s. */
  readonly sendTimeout?: Duration | undefined;
  /** The unconfirmed messages held at once. 256 MiB. */
  readonly sendBufferBytes?: number | undefined;
}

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
  /** Starts every Redis key. Fleets that share one Redis need one each. "warren". */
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
}

export type Headers = Readonly<Record<string, unknown>>;

export interface SendOptions {
  /** Duplicates are recognised by it. A random UUID by default. */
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

export interface Sent {
  readonly messageId: string;
}

export interface RetryOptions {
  /** In all, the first included. 5. */
  readonly attempts?: number | undefined;
  /** Before the second attempt. 1 s. */
  readonly delay?: Duration | undefined;
  /** Each delay is the one before times this. 2. */
  readonly factor?: number | undefined;
  /** 10 min, or `delay` if that is longer. */
  readonly maxDelay?: Duration | undefined;
}

export type Decoding = "auto" | "json" | "text" | "bytes";

export interface ConsumeOptions<Body = unknown> {
  /** Handlers running at once. 1. */
  readonly concurrency?: number | undefined;
  /** Messages taken from the broker and not yet settled. Twice `concurrency`. */
  readonly prefetch?: number | undefined;
  /** For one run of the handler. 30 s. */
  readonly timeout?: Duration | undefined;
  readonly retry?: RetryOptions | undefined;
  /** "auto", the default, goes by the content type. "bytes" never fails. */
  readonly decode?: Decoding | undefined;
  /** Any Standard Schema, such as Zod's. A body that it refuses is dead-lettered at once. */
  readonly schema?: StandardSchema<Body> | undefined;
  /** Topics whose messages this queue also gets. `*` stands for one word and `#` for any number. */
  readonly topics?: readonly string[] | undefined;
  /** `false` turns duplicate suppression off for this consumer, as it is for a `.dead` queue. */
  readonly dedup?: boolean | undefined;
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

/** AMQP's properties, as they arrived. */
export interface Properties {
  readonly contentType?: string | undefined;
  readonly contentEncoding?: string | undefined;
  readonly headers?: Headers | undefined;
  readonly deliveryMode?: number | undefined;
  readonly priority?: number | undefined;
  readonly correlationId?: string | undefined;
  readonly replyTo?: string | undefined;
  readonly expiration?: string | undefined;
  readonly messageId?: string | undefined;
  /** Seconds since 1970. */
  readonly timestamp?: number | undefined;
  readonly type?: string | undefined;
  readonly userId?: string | undefined;
  readonly appId?: string | undefined;
}

export interface Message<Body = unknown> {
  readonly body: Body;
  /** The body's bytes. A retry or a dead letter is made from them, so do not change them. */
  readonly raw: Buffer;
  /** Absent only if another kind of client sent it without one. */
  readonly messageId: string | undefined;
  readonly queue: string;
  readonly topic: string | undefined;
  readonly key: string | undefined;
  readonly headers: Headers;
  readonly properties: Properties;
  /** From 1. */
  readonly attempt: number;
  /** The broker has delivered this attempt before. */
  readonly redelivered: boolean;
  /** Aborts with a `HandlerAbortedError`. After that, the run does not count as a success. */
  readonly signal: AbortSignal;
}

/** Returning acks the message. Throwing retries it. */
export type Handler<Body = unknown> = (message: Message<Body>) => unknown;

export interface CloseOptions {
  /** For running handlers and unconfirmed sends to finish. 30 s. */
  readonly timeout?: Duration | undefined;
}

export interface Consumer {
  readonly queue: string;
  /** Whether the broker is delivering to it now. */
  readonly active: boolean;
  /** Handlers running now. */
  readonly running: number;
  /** Takes no more messages and finishes the running handlers. The rest go back to the queue. */
  close(options?: CloseOptions): Promise<void>;
}

/** Sending and consuming each have a connection, so that a broker that blocks senders still takes acks. */
export type Role = "send" | "consume";

/** `address` never holds a login. */
export type Status =
  | { readonly type: "connected"; readonly role: Role; readonly address: string }
  | {
      readonly type: "disconnected" | "connect-failed";
      readonly role: Role;
      readonly address: string;
      readonly error: WarrenError;
    }
  | { readonly type: "blocked"; readonly role: Role; readonly reason: string }
  | { readonly type: "unblocked"; readonly role: Role }
  | { readonly type: "consuming"; readonly queue: string }
  | { readonly type: "consumer-interrupted"; readonly queue: string; readonly error: WarrenError }
  /** A retry or a dead letter could not be stored. The original is held, and the copy tried again. */
  | { readonly type: "copy-failed"; readonly queue: string; readonly error: WarrenError }
  | {
      readonly type: "certificate-reloaded" | "certificate-renewed";
      readonly file: string;
      readonly expiresAt: string | undefined;
    }
  /** New files are broken, a renewal failed, or the certificate has expired. The last good files stay in use. */
  | { readonly type: "certificate-failed"; readonly file: string; readonly error: WarrenError }
  | { readonly type: "redis-connected" }
  | { readonly type: "redis-unavailable"; readonly error: WarrenError }
  /** The message was handled, but another consumer may handle it too, or already has. */
  | { readonly type: "repeat-possible"; readonly queue: string; readonly messageId: string }
  | { readonly type: "closed" };

/** What became of one delivery. */
export interface Outcome {
  readonly type: "handled" | "duplicate" | "retried" | "dead-lettered" | "requeued" | "expired";
  readonly queue: string;
  readonly messageId: string | undefined;
  readonly attempt: number;
  /** Time in the handler; 0 if it did not run. */
  readonly durationMs: number;
  /** What the handler threw, or why it did not run or finish. */
  readonly error?: unknown;
}

export interface ClientEvents {
  status: [status: Status];
  outcome: [outcome: Outcome];
}

export interface ReplayOptions {
  /** By default, all that are there at the start. */
  readonly limit?: number | undefined;
  /** Stops early. What has been moved by then stays moved. */
  readonly signal?: AbortSignal | undefined;
}

export interface Replayed {
  readonly replayed: number;
  /** Left in place, because a later version of Warren wrote them. */
  readonly skipped: number;
}

export interface Client {
  /** Every connection in use is open, Redis included. */
  readonly connected: boolean;
  /** Resolves once the broker has confirmed. A string goes as text, bytes as they are, the rest as JSON. */
  sendMessage(queue: string, body: unknown, options?: SendOptions): Promise<Sent>;
  /** Resolves once the broker is delivering. */
  consumeMessage<Body = unknown>(
    queue: string,
    handler: Handler<Body>,
    options?: ConsumeOptions<Body>,
  ): Promise<Consumer>;
  /** Moves the dead letters of `queue` back to it, with their attempts reset. */
  replay(queue: string, options?: ReplayOptions): Promise<Replayed>;
  /** Finishes running handlers, then unconfirmed sends. Nothing is left that keeps Node alive. */
  close(options?: CloseOptions): Promise<void>;
  on<Name extends keyof ClientEvents>(name: Name, listener: (...event: ClientEvents[Name]) => void): this;
  off<Name extends keyof ClientEvents>(name: Name, listener: (...event: ClientEvents[Name]) => void): this;
}
