import { EventEmitter } from "node:events";
import { messageOf } from "../support/errors.ts";
import { brokerName, durationMs, invalid, readOptions } from "./base/checks.ts";
import { WarrenError } from "./base/errors.ts";
import { HANDLER_TIMEOUT_MS } from "./base/limits.ts";
import { endSpan } from "./base/tracing.ts";
import type * as api from "./base/types.ts";
import { settlesWithin, Slots, Tally } from "./base/waits.ts";
import { Connector } from "./connection/connector.ts";
import type { Session } from "./connection/session.ts";
import { refusal } from "./connection/topology.ts";
import { Walk } from "./consume/dead-letters.ts";
import type { Host } from "./consume/delivery.ts";
import { relay } from "./consume/relay.ts";
import { closeTimeoutMs, consumerSettings, heartbeatFor } from "./consume/settings.ts";
import { Subscription } from "./consume/subscription.ts";
import { Dedup } from "./dedup/dedup.ts";
import { Outbox } from "./send/outbox.ts";
import { newMessage } from "./send/outgoing.ts";
import { Requests } from "./send/requests.ts";
import { type ClientSettings, clientSettings } from "./settings.ts";

/** Resolves once the broker, and Redis if it is configured, have accepted the login. */
export async function connect(options: api.ConnectOptions): Promise<api.Client> {
  const client = new WarrenClient(readOptions("connect", options, clientSettings));
  try {
    await client.open();
  } catch (error) {
    await client.close({ timeout: 0 });
    throw error;
  }
  return client;
}

class WarrenClient extends EventEmitter<api.ClientEvents> implements api.Client {
  readonly #settings: ClientSettings;
  readonly #sending: Connector;
  /** By heartbeat. Each is opened by its first consumer. */
  readonly #consuming = new Map<number, Connector>();
  readonly #outbox: Outbox;
  readonly #requests: Requests;
  readonly #host: Host;
  /** For each exchange that has had a delayed send, whether its relay runs. */
  readonly #relays = new Map<string, boolean>();
  /** Requests, relays, and calls that read a queue. */
  readonly #chores = new Tally();
  /** Two walks at once would hide dead letters from each other. */
  readonly #walking = new Slots(1);
  readonly #closing = new AbortController();
  readonly #report = (status: api.Status): void => this.#emit("status", status);
  /** A failing renewal harms nothing until the day it is too late, so it must not go unheard. */
  readonly #reportTls = (status: api.Status): void => {
    const isUnheard = this.listenerCount("status") === 0;
    if (status.type === "certificate-failed" && isUnheard) process.emitWarning(status.error);
    this.#report(status);
  };
  #released: Promise<void> | undefined;

  constructor(settings: ClientSettings) {
    super();
    this.#settings = settings;
    this.#sending = new Connector("send", settings, this.#report);
    this.#outbox = new Outbox(this.#sending, settings.sendBufferBytes);
    this.#requests = new Requests(this.#sending, settings.sendBufferBytes, settings.sendTimeoutMs);
    this.#host = {
      declares: settings.declares,
      closing: this.#closing.signal,
      consumers: new Set(),
      dedup: undefined,
      sendCopy: (copy, signal) => this.#outbox.send(copy, settings.sendTimeoutMs, signal, true),
      requesters: new Map(),
      report: this.#report,
      record: (outcome) => this.#emit("outcome", outcome),
    };
    this.#sending.watch(() => this.#relays.forEach((_, exchange) => this.#relay(exchange)));
    if (settings.password) settings.password.report = this.#report;
  }

  get connected(): boolean {
    const isOpen = ({ started, session }: Connector): boolean => !started || session !== undefined;
    return this.#connectors.every(isOpen) && (this.#host.dedup?.store?.connected ?? true);
  }

  async open(): Promise<void> {
    const { dedup, endpoints, tls, waitForBrokerMs, connectTimeoutMs } = this.#settings;
    for (const files of [tls, dedup?.tls])
      await files?.open(waitForBrokerMs, this.#reportTls, this.#closing.signal);
    await this.#sending.open(waitForBrokerMs);
    if (!dedup) return;
    const redis = dedup.redis && (await import("./dedup/redis-store.ts"));
    const store = redis && new redis.RedisStore(dedup, dedup.tls ?? tls, this.#report);
    await store?.open(connectTimeoutMs);
    this.#host.dedup = new Dedup(dedup, () => this.#sending.origin, endpoints[0]!.vhost, store);
  }

  async sendMessage(queue: string, body: unknown, options: api.SendOptions = {}): Promise<api.Sent> {
    const timeoutMs = durationMs("timeout", options?.timeout ?? this.#settings.sendTimeoutMs);
    const message = newMessage(queue, body, options, this.#host);
    const { route, trace, messageId } = message;
    try {
      await this.#outbox.send(message, timeoutMs, options.signal);
    } catch (error) {
      if (trace) endSpan(trace, messageOf(error));
      // Failing the handler would repeat its work for a requester who is no longer there.
      if (!route.isReply || (error as WarrenError).code !== "UNROUTABLE") throw error;
      this.#report({ type: "reply-dropped", replyTo: queue, error: error as WarrenError });
      return { messageId, dropped: true };
    }
    if (trace) endSpan(trace);
    if (route.relayed !== undefined) this.#relay(route.relayed);
    return { messageId };
  }

  request<Body>(queue: string, body: unknown, options?: api.RequestOptions<Body>): Promise<api.Reply<Body>> {
    return this.#chores.track(this.#requests.request(queue, body, options === undefined ? {} : options));
  }

  async consumeMessage<Body>(
    queue: string,
    handler: api.Handler<Body>,
    options: api.ConsumeOptions<Body> = {},
  ): Promise<api.Consumer> {
    const settings = consumerSettings(queue, options, this.#settings.declares);
    if (typeof handler !== "function") throw invalid("the handler must be a function");
    if (this.#closing.signal.aborted) throw closed();
    const consumer = new Subscription(settings, handler, this.#connectorFor(settings.timeoutMs), this.#host);
    await consumer.start(this.#startTimeoutMs);
    return consumer;
  }

  async deadLetters(queue: string, options: api.DeadLetterOptions = {}): Promise<api.DeadLetter[]> {
    return (await this.#walk(new Walk("deadLetters", queue, options, this.#host))).listed;
  }

  async replay(queue: string, options: api.DeadLetterOptions = {}): Promise<api.Replayed> {
    const { taken, skipped } = await this.#walk(new Walk("replay", queue, options, this.#host));
    return { replayed: taken, skipped };
  }

  async discard(queue: string, options: api.DeadLetterOptions): Promise<{ discarded: number }> {
    return { discarded: (await this.#walk(new Walk("discard", queue, options, this.#host))).taken };
  }

  async depth(queue: string): Promise<number> {
    brokerName("the queue's name", queue);
    return (await this.#read(`to count "${queue}"`, ({ topology }) => topology.look(queue))).messageCount;
  }

  /** Sends are taken until the handlers have finished, since they may make some. */
  async close(options: api.CloseOptions = {}): Promise<void> {
    const timeoutMs = closeTimeoutMs(options);
    const deadlineMs = performance.now() + timeoutMs;
    this.#closing.abort();
    await Promise.all([...this.#host.consumers].map((consumer) => consumer.close({ timeout: timeoutMs })));
    const flushed = this.#chores.empty().then(() => this.#outbox.flushed());
    await settlesWithin(flushed, deadlineMs - performance.now());
    for (const files of [this.#settings.tls, this.#settings.dedup?.tls])
      await files?.close(deadlineMs - performance.now());
    await (this.#released ??= this.#release());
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
      new Connector("consume", { ...this.#settings, patientHeartbeatS }, this.#report);
    this.#consuming.set(patientHeartbeatS, connector);
    return connector;
  }

  /** One that stops is started again by the next delayed send or connection. */
  #relay(exchange: string): void {
    const { session } = this.#sending;
    if (this.#relays.get(exchange) || this.#closing.signal.aborted) return;
    this.#relays.set(exchange, session !== undefined);
    if (!session) return;
    const onEnd = (): void => {
      this.#relays.set(exchange, false);
      if (!session.alive) this.#relay(exchange);
    };
    this.#chores.track(relay(session, exchange, this.#host)).then(onEnd, onEnd);
  }

  #walk(walk: Walk): Promise<Walk> {
    return this.#read("to read dead letters", async (session) => {
      await this.#walking.take();
      return walk.through(session).finally(() => this.#walking.give());
    });
  }

  async #read<Result>(what: string, work: (session: Session) => Promise<Result>): Promise<Result> {
    const closing = this.#closing.signal;
    if (closing.aborted) throw closed();
    const connector = this.#connectorFor(HANDLER_TIMEOUT_MS);
    const session = await connector.whenOpen(closing, this.#startTimeoutMs);
    if (closing.aborted) throw closed();
    if (!session) throw connector.problem ?? new WarrenError("TIMEOUT", "the broker did not answer");
    return this.#chores.track(work(session)).catch(async (error: unknown) => {
      if (error instanceof WarrenError) throw error;
      throw session.alive ? refusal(what, error) : await session.ended;
    });
  }

  async #release(): Promise<void> {
    this.#requests.close();
    this.#outbox.close();
    this.#host.dedup?.store?.close();
    await Promise.all(this.#connectors.map((connector) => connector.close()));
    this.#report({ type: "closed" });
  }

  /** A listener's error is uncaught, as with any emitter, but does not unwind the SDK's own work. */
  #emit<Name extends keyof api.ClientEvents>(name: Name, event: api.ClientEvents[Name][0]): void {
    try {
      (this as EventEmitter).emit(name, event);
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
