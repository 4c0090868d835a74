import type { ConfirmChannel, Message as Delivered } from "amqplib";
import { messageOf } from "../../support/errors.ts";
import { Fifo } from "../../support/fifo.ts";
import { type ErrorCode, SendError } from "../base/errors.ts";
import { HEADER } from "../base/headers.ts";
import { NEW_QUORUM_QUEUE_MS, PROPERTY_BYTES, WINDOW_BYTES } from "../base/limits.ts";
import type { Route } from "../base/routes.ts";
import { inTrace } from "../base/tracing.ts";
import { publishWith } from "../connection/amqplib.ts";
import type { Connector } from "../connection/connector.ts";
import type { Session } from "../connection/session.ts";
import { NOT_FOUND, refusal, replyCodeOf } from "../connection/topology.ts";
import type { Outgoing } from "./outgoing.ts";

export interface Entry {
  /** Gone once the caller has its answer. */
  message: Outgoing | undefined;
  readonly sizeBytes: number;
  readonly askedMs: number;
  /** When the broker showed that something on its route is missing. */
  doubtedMs: number;
  inFlight: boolean;
  returned: boolean;
  /** An earlier publish of it was never answered. */
  maybeSent: boolean;
  answer: ((error?: SendError) => void) | undefined;
}

/** Readies each new channel before anything is published on it. */
export type SetUp = (channel: ConfirmChannel) => Promise<unknown>;

export function fail(entry: Entry, code: ErrorCode, why: string, cause?: unknown): void {
  const { message, maybeSent, inFlight } = entry;
  if (message)
    entry.answer?.(
      new SendError(code, why, { messageId: message.messageId, maybeSent: maybeSent || inFlight, cause }),
    );
}

/** Publishes on one confirm channel, in the order of the calls, over any reconnects. */
export class Lane {
  readonly #connector: Connector;
  readonly #maxMessages: number;
  readonly #setUp: SetUp | undefined;
  readonly #unwatch: () => void;
  readonly #waiting = new Fifo<Entry>();
  /** Published before, and so ahead of all that wait. */
  readonly #again = new Fifo<Entry>();
  /** For each quorum queue too new to trust, what waits for it. Other sends pass these. */
  readonly #parked = new Map<string, Entry[]>();
  /** What is unanswered on the channel. */
  readonly #window = new Set<Entry>();
  #channel: ConfirmChannel | undefined;
  #windowMessages: number;
  #windowBytes = 0;
  #isPreparing = false;

  constructor(connector: Connector, maxMessages: number, setUp?: SetUp) {
    this.#connector = connector;
    this.#maxMessages = this.#windowMessages = maxMessages;
    this.#setUp = setUp;
    this.#unwatch = connector.watch(() => this.pump());
  }

  add(entry: Entry): void {
    this.#waiting.push(entry);
    this.pump();
  }

  entries(): Entry[] {
    return [
      ...this.#window,
      ...[...this.#parked.values()].flat(),
      ...this.#again.toArray(),
      ...this.#waiting.toArray(),
    ];
  }

  closeIfIdle(): boolean {
    if (
      this.#isPreparing ||
      this.#window.size + this.#parked.size + this.#again.length + this.#waiting.length > 0
    )
      return false;
    this.#unwatch();
    (async () => this.#channel?.close())().catch(() => {});
    return true;
  }

  pump(): void {
    for (;;) {
      const line = this.#again.length > 0 ? this.#again : this.#waiting;
      const entry = line.peek();
      if (!entry) return;
      if (!entry.message) {
        line.shift();
        continue;
      }
      const { session } = this.#connector;
      if (!session || session.blockedBy !== undefined || this.#isPreparing) return;
      const { route } = entry.message;
      if (!this.#channel || !session.topology.has(route.needs, entry.askedMs, entry.doubtedMs))
        return void this.#prepare(session, entry, route);
      const tooNew = this.#parked.size > 0 && route.needs.find(({ name }) => this.#parked.has(name));
      if (tooNew) this.#parked.get(tooNew.name)?.push(entry);
      else if (this.#window.size >= this.#windowMessages || this.#windowBytes >= WINDOW_BYTES) return;
      line.shift();
      if (!tooNew) this.#publish(session, this.#channel, entry, entry.message);
    }
  }

  /** Everything behind the first entry waits for this, which keeps the order and shares the declare. */
  async #prepare(session: Session, entry: Entry, route: Route): Promise<void> {
    this.#isPreparing = true;
    try {
      if (!this.#channel) await this.#open(session);
      await session.topology.ensure(route.needs, entry.askedMs, entry.doubtedMs, (name) => this.#park(name));
    } catch (error) {
      const ids = ({ needs }: Route): string => needs.map(({ id }) => id).join();
      for (const other of session.alive ? this.entries() : []) {
        if (other.message && !other.inFlight && ids(other.message.route) === ids(route))
          fail(other, "REFUSED", messageOf(error), error);
      }
    }
    this.#isPreparing = false;
    this.pump();
  }

  #park(queue: string): void {
    const entries = this.#parked.get(queue) ?? [];
    this.#parked.set(queue, entries);
    // Each send has a timer of its own to keep Node alive.
    setTimeout(() => {
      this.#parked.delete(queue);
      for (const entry of entries.splice(0)) this.#again.push(entry);
      this.pump();
    }, NEW_QUORUM_QUEUE_MS).unref();
  }

  async #open(session: Session): Promise<void> {
    const channel = await session.confirmChannel();
    if (this.#setUp) await session.call(this.#setUp(channel));
    let error: unknown;
    channel.on("error", (reason: unknown) => (error = reason));
    channel.on("return", (returned: Delivered) => this.#onReturn(returned));
    // Ahead of amqplib's own listener, which fails each publish as a nack would.
    channel.prependListener("close", () => this.#onClose(error));
    this.#channel = channel;
  }

  #publish({ frameMaxBytes }: Session, channel: ConfirmChannel, entry: Entry, message: Outgoing): void {
    const { route, content, properties, own, headerBytes, lifeMs, trace } = message;
    if (lifeMs !== undefined) Object.assign(own, { [HEADER.expiresAt]: Date.now() + lifeMs });
    try {
      // The broker would close the whole connection, at every resend.
      if (headerBytes + (typeof own === "string" ? 0 : PROPERTY_BYTES) > frameMaxBytes)
        throw new Error(`they do not fit the broker's frame_max of ${frameMaxBytes} bytes`);
      const onConfirm = (nack: unknown): unknown =>
        this.#channel === channel && this.#onConfirm(entry, !nack);
      const { exchange, routingKey } = route;
      const publish = (): unknown => channel.publish(exchange, routingKey, content, properties, onConfirm);
      // This may be the turn of another send, whose trace an instrumented amqplib would pick up.
      inTrace(trace, () => publishWith(own, publish));
    } catch (error) {
      return fail(entry, "INVALID_OPTION", `the headers cannot be sent: ${messageOf(error)}`, error);
    }
    entry.inFlight = true;
    entry.returned = false;
    this.#window.add(entry);
    this.#windowBytes += entry.sizeBytes;
  }

  /** A return has no sequence number. Every publish that it could be is marked: at worst one is sent twice. */
  #onReturn({ fields, properties }: Delivered): void {
    for (const entry of this.#window) {
      const { message } = entry;
      if (!message || message.properties.messageId !== properties.messageId) continue;
      const { exchange, routingKey } = message.route;
      if (exchange === fields.exchange && routingKey === fields.routingKey) entry.returned = true;
    }
  }

  #onConfirm(entry: Entry, isAck: boolean): void {
    this.#window.delete(entry);
    this.#windowBytes -= entry.sizeBytes;
    if (this.#windowMessages < this.#maxMessages) this.#windowMessages++;
    const route = entry.message?.route;
    if (route && !isAck) {
      // A nack does not say that no queue took it: of a topic's queues, only one may be full.
      fail(entry, "REFUSED", `the broker did not accept a message for ${route.label}, which may be full`);
    } else if (route && entry.returned) {
      entry.inFlight = false;
      if (route.needs.some(({ kind }) => kind === "queue") && doubt(entry)) {
        this.#again.push(entry);
      } else {
        const hint = entry.doubtedMs < 0 ? "" : ", which this login may lack the permission to create";
        fail(entry, "UNROUTABLE", `no queue takes messages for ${route.label}${hint}`);
      }
    } else {
      entry.answer?.();
    }
    this.pump();
  }

  /**
   * A broker that closes the channel does not say over which publish. The window then shrinks to one and
   * grows with each confirm, until the one at fault is alone in it.
   */
  #onClose(error: unknown): void {
    const entries = [...this.#window];
    this.#channel = undefined;
    this.#window.clear();
    this.#windowBytes = 0;
    if (error) this.#windowMessages = 1;
    for (const entry of entries) {
      entry.inFlight = false;
      // RabbitMQ 3 closes the whole connection over a reply address that it cannot read, at every try.
      if (entry.maybeSent && entry.message?.route.isDirect)
        fail(entry, "UNROUTABLE", `the connection closed twice over ${entry.message.route.label}`);
      else if (!error || entries.length > 1) entry.maybeSent = true;
      else if (entry.message && !(replyCodeOf(error) === NOT_FOUND && doubt(entry)))
        fail(entry, "REFUSED", refusal(`a message for ${entry.message.route.label}`, error).message, error);
    }
    for (const entry of [...entries, ...this.#again.extract()].sort((a, b) => a.askedMs - b.askedMs))
      this.#again.push(entry);
    // If the whole connection is closing, its session does not know yet.
    queueMicrotask(() => this.pump());
  }
}

/** Has its route declared again, once. */
function doubt(entry: Entry): boolean {
  if (entry.doubtedMs >= 0) return false;
  entry.doubtedMs = performance.now();
  return true;
}
