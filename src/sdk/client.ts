import { EventEmitter } from "node:events";
import { checkKeys, durationMs, integer, invalid, queueName } from "./base/checks.ts";
import { Connector } from "./connection/connector.ts";
import { Dedup, type Store } from "./dedup/dedup.ts";
import type { Host } from "./consume/dispatcher.ts";
import { WarrenError } from "./base/errors.ts";
import { newMessage } from "./send/outgoing.ts";
import { Outbox } from "./send/outbox.ts";
import { replayDeadLetters } from "./consume/replay.ts";
import { type ClientSettings, clientSettings, closeTimeoutMs, consumerSettings } from "./settings.ts";
import { Subscription } from "./consume/subscription.ts";
import type * as api from "./base/types.ts";
import { onAbort, settlesWithin, Tally } from "./base/waits.ts";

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
  /** Opened by the first consumer. */
  readonly #consuming: Connector;
  readonly #outbox: Outbox;
  readonly #consumers = new Set<api.Consumer>();
  readonly #replays = new Tally();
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
    this.#consuming = new Connector("consume", settings.endpoints, settings, this.#report);
    this.#outbox = new Outbox(this.#sending, settings.sendBufferBytes);
  }

  get connected(): boolean {
    const isOpen = ({ started, session }: Connector): boolean => !started || session !== undefined;
    return isOpen(this.#sending) && isOpen(this.#consuming) && (this.#dedup?.connected ?? true);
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
      const redis = new RedisStore(dedup.redis, dedup.tls ?? tls, this.#report);
      await redis.open(connectTimeoutMs);
      store = redis;
    }
    this.#dedup = new Dedup(dedup, endpoints[0]!.vhost, store);
  }

  sendMessage(queue: string, body: unknown, options: api.SendOptions = {}): Promise<api.Sent> {
    try {
      const message = newMessage(queue, body, options);
      const timeoutMs = durationMs("timeout", options.timeout ?? this.#settings.sendTimeoutMs);
      return this.#outbox.send(message, timeoutMs, options.signal);
    } catch (error) {
      return Promise.reject(error as Error);
    }
  }

  async consumeMessage<Body>(
    queue: string,
    handler: api.Handler<Body>,
    options: api.ConsumeOptions<Body> = {},
  ): Promise<api.Consumer> {
    const settings = consumerSettings(queue, options);
    if (typeof handler !== "function") throw invalid("the handler must be a function");
    if (this.#closing.signal.aborted) throw closed();
    const host: Host = {
      dedup: this.#dedup,
      sendCopy: (copy, signal) => this.#outbox.send(copy, this.#settings.sendTimeoutMs, signal, true),
      report: this.#report,
      record: (outcome) => this.#emit("outcome", outcome),
    };
    const forget = (): void => void this.#consumers.delete(consumer);
    const consumer = new Subscription(settings, handler, this.#consuming, host, forget);
    this.#consumers.add(consumer);
    await consumer.start(this.#startTimeoutMs);
    return consumer;
  }

  async replay(queue: string, options: api.ReplayOptions = {}): Promise<api.Replayed> {
    checkKeys("replay", options, { limit: true, signal: true });
    queueName(queue);
    const limit = integer("limit", options.limit ?? Number.MAX_SAFE_INTEGER, 1, Number.MAX_SAFE_INTEGER);
    const closing = this.#closing.signal;
    if (closing.aborted) throw closed();
    const waiting = new AbortController();
    const timer = setTimeout(() => waiting.abort(), this.#startTimeoutMs);
    const forget = onAbort(closing, () => waiting.abort());
    const session = await this.#consuming.whenOpen(waiting.signal);
    clearTimeout(timer);
    forget();
    if (closing.aborted) throw closed();
    if (!session) throw this.#consuming.problem ?? new WarrenError("TIMEOUT", "the broker did not answer");
    this.#replays.add();
    return replayDeadLetters(
      session,
      queue,
      limit,
      () => closing.aborted || options.signal?.aborted === true,
      (copy) => this.#outbox.send(copy, this.#settings.sendTimeoutMs, undefined, true),
    ).finally(() => this.#replays.remove());
  }

  /** Sends are taken until the handlers have finished, since they may make some. */
  async close(options: api.CloseOptions = {}): Promise<void> {
    const timeoutMs = closeTimeoutMs(options);
    const deadlineMs = performance.now() + timeoutMs;
    this.#closing.abort();
    await Promise.all([...this.#consumers].map((consumer) => consumer.close({ timeout: timeoutMs })));
    const flushed = this.#replays.empty().then(() => this.#outbox.flushed());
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

  async #release(): Promise<void> {
    this.#outbox.close();
    this.#dedup?.close();
    await Promise.all([this.#sending.close(), this.#consuming.close()]);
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
