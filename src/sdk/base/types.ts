/** The SDK's public types. `docs/sdk.md` is the manual. */

import type { WarrenError } from "./errors.ts";
import type {
  CloseOptions,
  ConsumeOptions,
  DeadLetterOptions,
  Headers,
  RequestOptions,
  SendOptions,
} from "./options.ts";

export type * from "./options.ts";

export interface Sent {
  readonly messageId: string;
  /** It was a reply, and the queue that it was for does not exist. */
  readonly dropped?: true;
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

export interface Envelope {
  /** The body's bytes, as they came. A retry or a dead letter is made from them, so do not change them. */
  readonly raw: Buffer;
  /** Absent only if another kind of client sent it without one. */
  readonly messageId: string | undefined;
  /** Where it was first published, also on a retry. The default exchange is "". */
  readonly exchange: string;
  readonly routingKey: string;
  readonly topic: string | undefined;
  readonly key: string | undefined;
  readonly headers: Headers;
  readonly properties: Properties;
}

export interface Message<Body = unknown> extends Envelope {
  readonly body: Body;
  readonly queue: string;
  /** A digest of its id, route and content, which its retries share. Absent if it has no id. */
  readonly fingerprint: string | undefined;
  /** What it shares with its duplicates, by the consumer's `dedup`. Absent if it is never skipped. */
  readonly identity: string | undefined;
  /** From 1. */
  readonly attempt: number;
  /** The broker has delivered this attempt before. */
  readonly redelivered: boolean;
  /** Aborts with a `HandlerAbortedError`. After that, the run does not count as a success. */
  readonly signal: AbortSignal;
}

export interface Reply<Body = unknown> extends Pick<Envelope, "raw" | "headers" | "properties"> {
  readonly body: Body;
}

/** The fields of the failure are absent if another program put the message there. */
export interface DeadLetter extends Envelope {
  readonly reason: string | undefined;
  readonly error: string | undefined;
  readonly stderr: string | undefined;
  readonly attempts: number | undefined;
  /** ISO 8601. */
  readonly failedAt: string | undefined;
}

/** Returning acks the message. Throwing retries it. */
export type Handler<Body = unknown> = (message: Message<Body>) => unknown;

export interface Consumer {
  readonly queue: string;
  /** Whether the broker is delivering to it now. */
  readonly active: boolean;
  /** Handlers running now. */
  readonly running: number;
  readonly paused: boolean;
  /** Starts no more handlers. After 2 s the messages in hand go back to the queue, unless one has a key. */
  pause(): void;
  resume(): void;
  /** The broker may send this many more, on top of those in hand. */
  setPrefetch(prefetch: number): Promise<void>;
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
  /** The requester has gone, or the broker refused the reply. The request still counts as handled. */
  | { readonly type: "reply-dropped"; readonly replyTo: string; readonly error: WarrenError }
  /** A delayed send to an exchange was due, and no queue took it. It is now in `queue`. */
  | {
      readonly type: "delayed-unroutable";
      readonly queue: string;
      readonly messageId: string | undefined;
      readonly error: WarrenError;
    }
  | { readonly type: "password-renewed"; readonly role: Role }
  /** The `password` function failed, and will be asked again. */
  | { readonly type: "password-failed"; readonly error: WarrenError }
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
  /** Sends to a consumer that has `reply: true`, or to any that answers `replyTo`, and waits for its answer. */
  request<Body = unknown>(queue: string, body: unknown, options?: RequestOptions<Body>): Promise<Reply<Body>>;
  /** Lists the dead letters of `queue`, and leaves them there. */
  deadLetters(queue: string, options?: DeadLetterOptions): Promise<DeadLetter[]>;
  /** Moves the dead letters of `queue` back to it, with their attempts reset. */
  replay(queue: string, options?: DeadLetterOptions): Promise<Replayed>;
  /** Deletes the dead letters of `queue` that have the given `ids` or `reason`. */
  discard(queue: string, options: DeadLetterOptions): Promise<{ readonly discarded: number }>;
  /** The messages that wait in a queue. Those that consumers hold, or that are delayed, do not count. */
  depth(queue: string): Promise<number>;
  /** Finishes running handlers, then unconfirmed sends. Nothing is left that keeps Node alive. */
  close(options?: CloseOptions): Promise<void>;
  on<Name extends keyof ClientEvents>(name: Name, listener: (...event: ClientEvents[Name]) => void): this;
  off<Name extends keyof ClientEvents>(name: Name, listener: (...event: ClientEvents[Name]) => void): this;
}
