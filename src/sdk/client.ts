import { EventEmitter } from "node:events";
import { messageOf } from "../support/errors.ts";
import { durationMs, invalid } from "./base/checks.ts";
import { WarrenError } from "./base/errors.ts";
import { HANDLER_TIMEOUT_MS } from "./base/limits.ts";
import { endSpan } from "./base/tracing.ts";
import type * as api from "./base/types.ts";
import { onAbort, settlesWithin, Tally } from "./base/waits.ts";
import { Connector } from "./connection/connector.ts";
import type { Session } from "./connection/session.ts";
import { listDeadLetters, type Reader, replayDeadLetters } from "./consume/dead-letters.ts";
import type { Host } from "./consume/delivery.ts";
import { closeTimeoutMs, consumerSettings, heartbeatFor } from "./consume/settings.ts";
import { Subscription } from "./consume/subscription.ts";
import { Dedup, type Store } from "./dedup/dedup.ts";
import { Outbox } from "./send/outbox.ts";
import { newMessage, type Outgoing, type Sender } from "./send/outgoing.ts";
import { Requests } from "./send/requests.ts";
import { type ClientSettings, clientSettings } from "./settings.ts";

/** Resolves once the broker, and Redis if it is configured, have accepted the login. */
export async function connect(options: api.ConnectOptions): Promise<api.Client> {
  const client = new WarrenClient(clientSettings(options));
  try {
    await client.open();
  } catch (error) {
    await client.close({ timeout: 0 });
    throw error;
  }
  return client;
}

class WarrenClient implements api.Client {
  readonly #settings: ClientSettings;
  readonly #events = new EventEmitter();
  readonly #sending: Connector;
  /** By heartbeat. Each is opened by its first consumer. */
  readonly #consuming = new Map<number, Connector>();
  readonly #outbox: Outbox;
  readonly #requests: Requests;
  readonly #sender: Sender;
  /** For each `replyTo`, the running handlers whose messages name it. */
  readonly #requesters = new Map<string, number>();
  readonly #consumers = new Set<api.Consumer>();
  readonly #readings = new Tally();
  readonly #closing = new AbortController();
  readonly #report = (status: api.Status): void => this.#emit("status", status);
  /** A failing renewal harms nothing until the day it is too late, so it must not go unheard. */
  readonly #reportTls = (status: api.Status): void => {
    const isUnheard = this.#events.listenerCount("status") === 0;
    if (status.type === "certificate-failed" && isUnheard) process.emitWarning(status.error);
    this.#report(status);
  };
  #dedup: Dedup | undefined;
  #released: Promise<void> | undefined;

  constructor(settings: ClientSettings) {
    this.#settings = settings;
    this.#sending = new Connector("send", settings.endpoints, settings, this.#report);
    this.#outbox = new Outbox(this.#sending, settings.sendBufferBytes);
    this.#requests = new Requests(this.#sending, settings.sendBufferBytes, settings.sendTimeoutMs);
    this.#sender = { declares: settings.declares, isRequester: (name) => this.#requesters.has(name) };
    if (settings.password) settings.password.report = this.#report;
  }

  get connected(): boolean {
    const isOpen = ({ started, session }: Connector): boolean => !started || session !== undefined;
    return this.#connectors.every(isOpen) && (this.#dedup?.connected ?? true);
  }

  async open(): Promise<void> {
    const { dedup, endpoints, tls, waitForBrokerMs, connectTimeoutMs } = this.#settings;
    for (const files of [tls, dedup?.tls])
      await files?.open(waitForBrokerMs, this.#reportTls, this.#closing.signal);
    await this.#sending.open(waitForBrokerMs);
    if (!dedup) return;
    let store: Store | undefined;
    if (dedup.redis) {
      const { RedisStore } = await import("./dedup/redis-store.ts");
      const redis = new RedisStore(dedup.redis, dedup, dedup.tls ?? tls, this.#report);
      await redis.open(connectTimeoutMs);
      store = redis;
    }
    this.#dedup = new Dedup(dedup, { origin: () => this.#sending.origin, vhost: endpoints[0]!.vhost }, store);
  }

  sendMessage(queue: string, body: unknown, options: api.SendOptions = {}): Promise<api.Sent> {
    try {
      const timeoutMs = durationMs("timeout", options?.timeout ?? this.#settings.sendTimeoutMs);
      const message = newMessage(queue, body, options, this.#sender);
      const { route, trace, messageId } = message;
      const sending = this.#outbox.send(message, timeoutMs, options.signal);
      if (trace)
        sending.then(
          () => endSpan(trace),
          (error: unknown) => endSpan(trace, messageOf(error)),
        );
      if (!route.isReply) return sending;
      return sending.catch((error: WarrenError) => {
        // Failing the handler would repeat its work for a requester who is no longer there.
        if (error.code !== "UNROUTABLE") throw error;
        this.#report({ type: "reply-dropped", replyTo: queue, error });
        return { messageId };
      });
    } catch (error) {
      return Promise.reject(error as Error);
    }
  }

  request<Body>(
    queue: string,
    body: unknown,
    options: api.RequestOptions<Body> = {},
  ): Promise<api.Reply<Body>> {
    return this.#requests.request(queue, body, options);
  }

  async consumeMessage<Body>(
    queue: string,
    handler: api.Handler<Body>,
    options: api.ConsumeOptions<Body> = {},
  ): Promise<api.Consumer> {
    const settings = consumerSettings(queue, options, this.#settings.declares);
    if (typeof handler !== "function") throw invalid("the handler must be a function");
    if (this.#closing.signal.aborted) throw closed();
    const host: Host = {
      dedup: this.#dedup,
      sendCopy: (copy, signal) => this.#sendCopy(copy, signal),
      expectReply: (replyTo) => this.#expectReply(replyTo),
      report: this.#report,
      record: (outcome) => this.#emit("outcome", outcome),
    };
    const forget = (): void => void this.#consumers.delete(consumer);
    const consumer = new Subscription(
      settings,
      handler,
      this.#connectorFor(settings.timeoutMs),
      host,
      forget,
    );
    this.#consumers.add(consumer);
    await consumer.start(this.#startTimeoutMs);
    return consumer;
  }

  deadLetters(queue: string, options: api.DeadLetterOptions = {}): Promise<api.DeadLetter[]> {
    return this.#read((reader) => listDeadLetters(reader, queue, options));
  }

  replay(queue: string, options: api.DeadLetterOptions = {}): Promise<api.Replayed> {
    return this.#read((reader) => replayDeadLetters(reader, queue, options));
  }

  /** Sends are taken until the handlers have finished, since they may make some. */
  async close(options: api.CloseOptions = {}): Promise<void> {
    const timeoutMs = closeTimeoutMs(options);
    const deadlineMs = performance.now() + timeoutMs;
    this.#closing.abort();
    await Promise.all([...this.#consumers].map((consumer) => consumer.close({ timeout: timeoutMs })));
    const flushed = Promise.all([this.#readings.empty(), this.#requests.answered()]).then(() =>
      this.#outbox.flushed(),
    );
    await settlesWithin(flushed, deadlineMs - performance.now());
    for (const files of [this.#settings.tls, this.#settings.dedup?.tls])
      await files?.close(deadlineMs - performance.now());
    await (this.#released ??= this.#release());
  }

  on(name: keyof api.ClientEvents, listener: (...event: never) => void): this {
    this.#events.on(name, listener as () => void);
    return this;
  }

  off(name: keyof api.ClientEvents, listener: (...event: never) => void): this {
    this.#events.off(name, listener as () => void);
    return this;
  }

  /** Time to try every URL, and never less than a send gets. */
  get #startTimeoutMs(): number {
    const { sendTimeoutMs, connectTimeoutMs, endpoints } = this.#settings;
    return Math.min(Math.max(sendTimeoutMs, connectTimeoutMs * endpoints.length), 2 ** 31 - 1);
  }

  get #connectors(): Connector[] {
    return [this.#sending, ...this.#consuming.values()];
  }

  #connectorFor(timeoutMs: number): Connector {
    const { endpoints, heartbeatS } = this.#settings;
    const isChosen = heartbeatS !== undefined || endpoints.every(({ amqp }) => amqp.heartbeat !== undefined);
    const patientHeartbeatS = isChosen ? 0 : heartbeatFor(timeoutMs);
    const connector =
      this.#consuming.get(patientHeartbeatS) ??
      new Connector("consume", endpoints, { ...this.#settings, patientHeartbeatS }, this.#report);
    this.#consuming.set(patientHeartbeatS, connector);
    return connector;
  }

  #sendCopy(copy: Outgoing, signal?: AbortSignal): Promise<unknown> {
    return this.#outbox.send(copy, this.#settings.sendTimeoutMs, signal, true);
  }

  #expectReply(replyTo: string): () => void {
    const requesters = this.#requesters;
    requesters.set(replyTo, (requesters.get(replyTo) ?? 0) + 1);
    return () => {
      const left = requesters.get(replyTo)! - 1;
      if (left === 0) requesters.delete(replyTo);
      else requesters.set(replyTo, left);
    };
  }

  #read<Result>(work: (reader: Reader) => Promise<Result>): Promise<Result> {
    this.#readings.add();
    return work({
      declares: this.#settings.declares,
      closing: this.#closing.signal,
      session: () => this.#readingSession(),
      sendCopy: (copy) => this.#sendCopy(copy),
    }).finally(() => this.#readings.remove());
  }

  async #readingSession(): Promise<Session> {
    const closing = this.#closing.signal;
    if (closing.aborted) throw closed();
    const connector = this.#connectorFor(HANDLER_TIMEOUT_MS);
    const waiting = new AbortController();
    const timer = setTimeout(() => waiting.abort(), this.#startTimeoutMs);
    const forget = onAbort(closing, () => waiting.abort());
    const session = await connector.whenOpen(waiting.signal);
    clearTimeout(timer);
    forget();
    if (closing.aborted) throw closed();
    if (!session) throw connector.problem ?? new WarrenError("TIMEOUT", "the broker did not answer");
    return session;
  }

  async #release(): Promise<void> {
    this.#requests.close();
    this.#outbox.close();
    this.#dedup?.close();
    await Promise.all(this.#connectors.map((connector) => connector.close()));
    this.#report({ type: "closed" });
  }

  /** A listener's error is uncaught, as with any emitter, but does not unwind the SDK's own work. */
  #emit<Name extends keyof api.ClientEvents>(name: Name, event: api.ClientEvents[Name][0]): void {
    try {
      this.#events.emit(name, event);
    } catch (error) {
      process.nextTick(() => {
        throw error;
      });
    }
  }
}

function closed(): WarrenError {
  return new WarrenError("CLOSED", "the client is closed");
}
