import type { ConfirmChannel, Message as Delivered } from "amqplib";
import { messageOf } from "../../support/errors.ts";
import { Fifo } from "../../support/fifo.ts";
import { inTrace } from "../base/tracing.ts";
import { publishAsWritten } from "../connection/amqplib.ts";
import type { Connector } from "../connection/connector.ts";
import { type ErrorCode, SendError } from "../base/errors.ts";
import { HEADER } from "../base/headers.ts";
import {
  NEW_QUORUM_QUEUE_MS,
  PROPERTY_BYTES,
  SEND_OVERHEAD_BYTES,
  WINDOW_BYTES,
  WINDOW_MESSAGES,
} from "../base/limits.ts";
import type { Outgoing } from "./outgoing.ts";
import type { Route } from "../base/routes.ts";
import type { Session } from "../connection/session.ts";
import { NOT_FOUND, refusal, replyCodeOf } from "../connection/topology.ts";
import type { Sent } from "../base/types.ts";
import { onAbort, Tally } from "../base/waits.ts";

interface Entry {
  /** Gone once the caller has its answer. */
  message: Outgoing | undefined;
  readonly order: number;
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

/** A confirm channel and what is unanswered on it. */
interface Window {
  readonly channel: ConfirmChannel;
  readonly session: Session;
  readonly entries: Set<Entry>;
  sizeBytes: number;
}

/** Readies each new channel before anything is published on it. */
type SetUp = (channel: ConfirmChannel) => Promise<unknown>;

const NEVER = -Infinity;

/** Holds each message until it is confirmed, and publishes in the order of the calls, over any reconnects. */
export class Outbox {
  readonly #connector: Connector;
  readonly #maxBytes: number;
  readonly #setUp: SetUp | undefined;
  readonly #unanswered = new Tally();
  readonly #waiting = new Fifo<Entry>();
  /** Published before, and so ahead of all that wait. */
  #again = new Fifo<Entry>();
  /** For each quorum queue too new to trust, by its need's id, what waits for it. Other sends pass these. */
  readonly #parked = new Map<string, Entry[]>();
  #window: Window | undefined;
  #windowMessages = WINDOW_MESSAGES;
  #heldBytes = 0;
  #count = 0;
  #isPreparing = false;
  #isClosed = false;

  constructor(connector: Connector, maxBytes: number, setUp?: SetUp) {
    this.#setUp = setUp;
    this.#connector = connector;
    this.#maxBytes = maxBytes;
    connector.watch(() => this.#pump());
  }

  /** A copy is let past the byte limit: its bytes are held anyway, and prefetch bounds them. */
  send(message: Outgoing, timeoutMs: number, signal: AbortSignal | undefined, isCopy = false): Promise<Sent> {
    const { messageId } = message;
    const sizeBytes = message.content.length + message.headerBytes + SEND_OVERHEAD_BYTES;
    const refuse = (code: ErrorCode, why: string, cause?: unknown): Promise<never> =>
      Promise.reject(new SendError(code, why, { messageId, maybeSent: false, cause }));
    if (this.#isClosed) return refuse("CLOSED", "the client is closed");
    if (signal?.aborted) return refuse("ABORTED", "the send was aborted", signal.reason);
    if (!isCopy && this.#heldBytes + sizeBytes > this.#maxBytes) {
      const sizes = `${sizeBytes} bytes on top of ${this.#heldBytes} unconfirmed`;
      return refuse(
        "BUFFER_FULL",
        `${sizes} would pass sendBufferBytes (${this.#maxBytes})${this.#obstacle()}`,
      );
    }

    return new Promise((resolve, reject) => {
      const timer = setTimeout(() => {
        this.#fail(entry, "TIMEOUT", `no confirm in ${timeoutMs} ms${this.#obstacle()}`);
        this.#pump();
      }, timeoutMs);
      const forget =
        signal && onAbort(signal, () => this.#fail(entry, "ABORTED", "the send was aborted", signal.reason));
      const entry: Entry = {
        message,
        order: this.#count++,
        sizeBytes,
        askedMs: performance.now(),
        doubtedMs: NEVER,
        inFlight: false,
        returned: false,
        maybeSent: false,
        answer: (error) => {
          // The entry may stay in line for a while, and this closure holds the message too.
          entry.message = entry.answer = undefined;
          clearTimeout(timer);
          forget?.();
          this.#heldBytes -= sizeBytes;
          if (error) reject(error);
          else resolve({ messageId });
          this.#unanswered.remove();
        },
      };
      this.#heldBytes += sizeBytes;
      this.#unanswered.add();
      this.#waiting.push(entry);
      this.#pump();
    });
  }

  flushed(): Promise<void> {
    return this.#unanswered.empty();
  }

  close(): void {
    this.#isClosed = true;
    for (const entry of [...(this.#window?.entries ?? []), ...this.#unpublished()]) {
      this.#fail(entry, "CLOSED", `the client closed before a confirm${this.#obstacle()}`);
    }
  }

  #unpublished(): Entry[] {
    return [...[...this.#parked.values()].flat(), ...this.#again.toArray(), ...this.#waiting.toArray()];
  }

  #obstacle(): string {
    const { session, problem } = this.#connector;
    if (session?.blockedBy !== undefined) return ` (the broker blocks publishes: ${session.blockedBy})`;
    return problem ? ` (${problem.message})` : "";
  }

  #fail(entry: Entry, code: ErrorCode, why: string, cause?: unknown): void {
    if (!entry.message) return;
    const { messageId } = entry.message;
    entry.answer?.(
      new SendError(code, why, { messageId, maybeSent: entry.maybeSent || entry.inFlight, cause }),
    );
  }

  #pump(): void {
    for (;;) {
      const line = this.#again.peek() ? this.#again : this.#waiting;
      const entry = line.peek();
      if (!entry) return;
      if (!entry.message) {
        line.shift();
        continue;
      }
      const { session } = this.#connector;
      if (!session || session.blockedBy !== undefined || this.#isPreparing) return;
      const window = this.#window;
      const { route } = entry.message;
      if (!window || !session.topology.has(route.needs, entry.askedMs, entry.doubtedMs)) {
        void this.#prepare(session, entry, route);
        return;
      }
      const tooNew = this.#parked.size > 0 && route.needs.find(({ id }) => this.#parked.has(id));
      if (tooNew) {
        line.shift();
        this.#parked.get(tooNew.id)?.push(entry);
        continue;
      }
      if (window.entries.size >= this.#windowMessages || window.sizeBytes >= WINDOW_BYTES) return;
      line.shift();
      this.#publish(window, entry, entry.message);
    }
  }

  /** Everything behind the first entry waits for this, which keeps the order and shares the declare. */
  async #prepare(session: Session, entry: Entry, route: Route): Promise<void> {
    this.#isPreparing = true;
    try {
      if (!this.#window) {
        const channel = await session.confirmChannel();
        if (this.#setUp) await session.call(this.#setUp(channel));
        this.#open(session, channel);
      }
      await session.topology.ensure(route.needs, entry.askedMs, entry.doubtedMs, (id) => this.#park(id));
    } catch (error) {
      if (session.alive) {
        const ids = ({ needs }: Route): string => needs.map(({ id }) => id).join();
        const refused = ids(route);
        for (const other of this.#unpublished()) {
          if (other.message && ids(other.message.route) === refused) {
            this.#fail(other, "REFUSED", messageOf(error), error);
          }
        }
      }
    }
    this.#isPreparing = false;
    this.#pump();
  }

  #park(id: string): void {
    const entries = this.#parked.get(id) ?? [];
    this.#parked.set(id, entries);
    // Each send has a timer of its own to keep Node alive.
    setTimeout(() => {
      this.#parked.delete(id);
      for (const entry of entries.splice(0)) this.#again.push(entry);
      this.#pump();
    }, NEW_QUORUM_QUEUE_MS).unref();
  }

  #open(session: Session, channel: ConfirmChannel): void {
    const window: Window = { channel, session, entries: new Set(), sizeBytes: 0 };
    let error: unknown;
    channel.on("error", (reason: unknown) => (error = reason));
    channel.on("return", (returned: Delivered) => markReturned(window, returned));
    // Ahead of amqplib's own listener, which fails each publish as a nack would.
    channel.prependListener("close", () => this.#onClose(window, error));
    this.#window = window;
  }

  #publish(
    window: Window,
    entry: Entry,
    { route, content, properties, written, headerBytes, lifeMs, trace }: Outgoing,
  ): void {
    if (lifeMs !== undefined)
      (properties.headers as Record<string, unknown>)[HEADER.expiresAt] = Date.now() + lifeMs;
    const { frameMaxBytes } = window.session;
    try {
      // The broker would close the whole connection, at every resend.
      if (headerBytes + (written ? 0 : PROPERTY_BYTES) > frameMaxBytes) {
        throw new Error(`they do not fit the broker's frame_max of ${frameMaxBytes} bytes`);
      }
      const { channel } = window;
      const onConfirm = (nack: unknown): void => {
        if (this.#window === window) this.#onConfirm(window, entry, !nack);
      };
      const publish = (): unknown =>
        channel.publish(
          route.exchange,
          route.routingKey,
          content,
          written ? { mandatory: properties.mandatory } : properties,
          onConfirm,
        );
      // This may be the turn of another send, whose trace an instrumented amqplib would pick up.
      inTrace(trace, written ? () => publishAsWritten(channel, written, publish) : publish);
    } catch (error) {
      return this.#fail(entry, "INVALID_OPTION", `the headers cannot be sent: ${messageOf(error)}`, error);
    }
    entry.inFlight = true;
    entry.returned = false;
    window.entries.add(entry);
    window.sizeBytes += entry.sizeBytes;
  }

  #onConfirm(window: Window, entry: Entry, isAck: boolean): void {
    window.entries.delete(entry);
    window.sizeBytes -= entry.sizeBytes;
    if (this.#windowMessages < WINDOW_MESSAGES) this.#windowMessages++;
    const route = entry.message?.route;
    if (route && !isAck) {
      // A nack does not say that no queue took it: of a topic's queues, only one may be full.
      this.#fail(
        entry,
        "REFUSED",
        `the broker did not accept a message for ${route.label}, which may be full`,
      );
    } else if (route && entry.returned) {
      entry.inFlight = false;
      if (entry.doubtedMs === NEVER && route.needs.some(({ kind }) => kind === "queue")) {
        entry.doubtedMs = performance.now();
        this.#again.push(entry);
      } else {
        const hint = entry.doubtedMs === NEVER ? "" : ", which this login may lack the permission to create";
        this.#fail(entry, "UNROUTABLE", `no queue takes messages for ${route.label}${hint}`);
      }
    } else if (route) {
      entry.answer?.();
    }
    this.#pump();
  }

  /**
   * A broker that closes the channel does not say over which publish. The window then shrinks to one and
   * grows with each confirm, until the one at fault is alone in it.
   */
  #onClose(window: Window, error: unknown): void {
    this.#window = undefined;
    const entries = [...window.entries];
    const isMissing = replyCodeOf(error) === NOT_FOUND;
    if (error) this.#windowMessages = 1;
    for (const entry of entries) {
      entry.inFlight = false;
      if (!error || entries.length > 1) {
        entry.maybeSent = true;
      } else if (isMissing && entry.doubtedMs === NEVER) {
        entry.doubtedMs = performance.now();
      } else if (entry.message) {
        this.#fail(
          entry,
          "REFUSED",
          refusal(`a message for ${entry.message.route.label}`, error).message,
          error,
        );
      }
    }
    const again = [...entries, ...this.#again.toArray()].sort((a, b) => a.order - b.order);
    this.#again = new Fifo();
    for (const entry of again) this.#again.push(entry);
    // If the whole connection is closing, its session does not know yet.
    queueMicrotask(() => this.#pump());
  }
}

/** A return has no sequence number. Every publish that it could be is marked: at worst one is sent twice. */
function markReturned(window: Window, { fields, properties }: Delivered): void {
  for (const entry of window.entries) {
    const { message } = entry;
    if (!message || message.properties.messageId !== properties.messageId) continue;
    const { exchange, routingKey } = message.route;
    if (exchange === fields.exchange && routingKey === fields.routingKey) entry.returned = true;
  }
}
