import type { Channel, Message as Delivered } from "amqplib";
import { WarrenError } from "../base/errors.ts";
import { FAREWELL_MS } from "../base/limits.ts";
import { settlesWithin } from "../base/waits.ts";
import type { Session } from "../connection/session.ts";
import { refusal } from "../connection/topology.ts";
import { Acks } from "./acks.ts";

type Taker = (delivered: Delivered) => void;

/** A consumer's channel. Whatever is unacked when it closes goes back to the queue. */
export class Attachment {
  readonly frameMaxBytes: number;
  /** The channel has closed, or is closing. */
  readonly closed: AbortSignal;
  /** No more of its deliveries are started. It aborts no later than `closed`. */
  readonly stopped: AbortSignal;
  /** Why deliveries have ended, or nothing if `stop` ended them. Never rejects. */
  readonly ended: Promise<WarrenError | undefined>;
  /** It has had a message with a key. */
  isOrdered = false;
  readonly #session: Session;
  readonly #channel: Channel;
  readonly #acks: Acks;
  readonly #queue: string;
  readonly #closed = new AbortController();
  readonly #stopped = new AbortController();
  #end!: (why: WarrenError | Promise<WarrenError> | undefined) => void;
  #onDelivery: Taker | undefined;
  #consumerTag: string | undefined;
  #consuming: Promise<unknown> = Promise.resolve();
  #closing: Promise<unknown> = Promise.resolve();

  constructor(session: Session, channel: Channel, queue: string) {
    this.frameMaxBytes = session.frameMaxBytes;
    this.closed = this.#closed.signal;
    this.stopped = this.#stopped.signal;
    this.ended = new Promise((resolve) => (this.#end = resolve));
    this.#session = session;
    this.#channel = channel;
    this.#acks = new Acks(channel);
    this.#queue = queue;
    channel.on("error", (error: unknown) => this.#end(refusal(`the consumer on "${queue}"`, error)));
    channel.on("close", () => {
      // Only a connection that is closing takes a channel with it unasked and without an error.
      if (!this.closed.aborted) this.#end(session.ended);
      this.#stopped.abort();
      this.#closed.abort();
    });
  }

  /** A prefetch holds for consumers made after it, so a second call replaces the consumer. Unacked messages stay. */
  async consume(prefetch: number, onDelivery: Taker | undefined = this.#onDelivery): Promise<void> {
    if (!onDelivery) return;
    this.#onDelivery = onDelivery;
    const channel = this.#channel;
    const onCancel = (): void => {
      const why = `"${this.#queue}" may have been deleted, or a message held past the consumer timeout`;
      this.#stopped.abort();
      this.#end(new WarrenError("REFUSED", `the broker cancelled the consumer: ${why}`));
    };
    const work = this.#consuming.then(async () => {
      if (!this.stopped.aborted) await this.#session.call(channel.prefetch(prefetch));
      if (this.stopped.aborted) return;
      const consuming = channel.consume(this.#queue, (delivered) =>
        delivered ? onDelivery(delivered) : onCancel(),
      );
      const { consumerTag } = await this.#session.call(consuming);
      // Only now, or an auto-delete queue would go.
      this.#cancel();
      this.#consumerTag = consumerTag;
      if (this.stopped.aborted) this.#cancel();
    });
    this.#consuming = work.catch(() => {});
    return work;
  }

  ack(delivered: Delivered): void {
    if (!this.closed.aborted) this.#acks.add(delivered);
  }

  async get(queue: string): Promise<Delivered | undefined> {
    this.#acks.flush();
    const getting = (async () => this.#session.call(this.#channel.get(queue)))();
    // If this fails the channel has closed, and `ended` says why.
    return (await getting.catch(() => undefined)) || undefined;
  }

  /** A cancel would let a consumer that stands by begin, ahead of what this one still holds. */
  stop(): void {
    if (!this.isOrdered) this.#cancel();
    this.#stopped.abort();
    this.#end(undefined);
  }

  /** The round trip shows that the broker has read every ack. */
  close(): Promise<unknown> {
    this.#acks.flush();
    if (!this.closed.aborted)
      this.#closing = settlesWithin(this.#session.call(this.#channel.close()), FAREWELL_MS);
    this.#stopped.abort();
    this.#closed.abort();
    return this.#closing;
  }

  #cancel(): void {
    if (this.#consumerTag && !this.closed.aborted) this.#channel.cancel(this.#consumerTag).catch(() => {});
    this.#consumerTag = undefined;
  }
}
