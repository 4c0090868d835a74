/** Carries queues' messages to the same queues on another node, in order. Each is acked only after that node's confirm. */

import { EMPTY, encodeMethod, type Method } from "../../amqp/methods.ts";
import { passiveDeclare } from "../../amqp/passive.ts";
import { NORMAL_CLOSE } from "../../amqp/refusal.ts";
import { fromText } from "../../amqp/text.ts";
import { messageOf, UserError } from "../../support/errors.ts";
import { Fifo } from "../../support/fifo.ts";
import { MiB } from "../../support/units.ts";
import { hashId } from "../record/member.ts";
import { type ByteChannel, CHANNEL, ChannelClosed, type Command } from "../rabbit/byte-channel.ts";
import { shellWord } from "../rabbit/connect.ts";
import { MOVE_EXCHANGE_PREFIX } from "../own.ts";
import { hasUserId, republished } from "./republish.ts";
import type { Clock } from "./site.ts";

/** Shared among the queues. It bounds what a failure in mid-move can duplicate. */
const PREFETCH = 2000;
const LEAST_PREFETCH = 100;
const UNCONFIRMED_BYTES = 4 * MiB;
const GETS_AT_ONCE = 200;
const COUNT_EVERY_MS = { near: 5, far: 50 };
/** Spent in full only if a client consumes the queue too. */
const ACKS_MS = 2000;
const SILENCE_MS = 30_000;

export interface Load {
  readonly from: string;
  readonly to: string;
  readonly vhost: string;
  readonly queues: readonly string[];
}

export interface Ends {
  readonly from: ByteChannel;
  readonly to: ByteChannel;
  /** The login on the node that takes the messages. */
  readonly username: string;
  /** Whether the queue would be deleted with its last consumer. */
  isAutoDelete(queue: string): boolean;
  moved(count: number): void;
}

/** The new node will not take one queue's messages. */
export class CarryRefused extends UserError {
  readonly queue: string;
  readonly remedy: string;

  constructor(queue: string, why: string, remedy: string) {
    super(why);
    this.queue = queue;
    this.remedy = remedy;
  }
}

interface Source {
  readonly name: string;
  readonly wire: string;
  /** A fanout exchange with one binding keeps the routing key, and routes no second copy for a CC header. */
  readonly exchange: string;
  /** It is read with basic.get, because the end of a consumer would delete it with what is left in it. */
  readonly polled: boolean;
  refused: boolean;
}

interface Sent {
  readonly source: Source;
  readonly deliveryTag: number;
  readonly sequence: number;
  readonly sizeBytes: number;
  outcome?: "confirmed" | "refused";
}

export class Carrier {
  readonly #load: Load;
  readonly #ends: Ends;
  readonly #clock: Clock;
  readonly #sources: readonly Source[];
  readonly #sent = new Fifo<Sent>();
  readonly #unconfirmed = new Map<number, Sent>();
  /** Who waits for each answer of the old node, in the order of asking. */
  readonly #asked = new Fifo<{ source: Source; answered?: (counts: Method<"queue.declare-ok">) => void }>();
  readonly #consumed = new Set<Source>();
  readonly #starting = new Set<Source>();
  readonly #cancelled = new Set<Source>();
  readonly #waiters = new Set<() => void>();
  #opened: Promise<void> | undefined;
  #sequence = 0;
  #sentBytes = 0;
  #forwarded = 0;
  #loopsEnded = 0;
  #changedAtMs = 0;
  /** The new node's channel is being opened again. */
  #mending = false;
  #refusal: CarryRefused | undefined;
  #failure: UserError | undefined;

  constructor(load: Load, ends: Ends, clock: Clock) {
    this.#load = load;
    this.#ends = ends;
    this.#clock = clock;
    // A move that is taken up again finds the exchange that was left, and removes it.
    this.#sources = load.queues.map((name) => ({
      name,
      wire: fromText(name),
      exchange: MOVE_EXCHANGE_PREFIX + hashId(`${load.from} ${name}`),
      polled: ends.isAutoDelete(name),
      refused: false,
    }));
  }

  /**
   * Resolves to true once the old node has had at most `most` messages ready, and the new one has confirmed all
   * before those. Carrying goes on after that, until `close`.
   */
  async catchUp(most: number, isLate: () => boolean): Promise<boolean> {
    await (this.#opened ??= this.#open());
    for (;;) {
      const counts = await this.#count(isLate);
      if (!counts) return false;
      const ready = counts.reduce((sum, count) => sum + count, 0);
      if (ready <= most) break;
      const polled = this.#sources.filter((source, index) => source.polled && counts[index]! > 0);
      for (const source of polled)
        this.#get(source, Math.min(counts[this.#sources.indexOf(source)]!, GETS_AT_ONCE));
      if (polled.length === 0)
        await this.#clock.sleep(ready > PREFETCH ? COUNT_EVERY_MS.far : COUNT_EVERY_MS.near);
    }
    // A queue's last deliveries can come behind the count that no longer includes them, but not behind the next.
    if (!(await this.#count(isLate))) return false;
    const forwarded = this.#forwarded;
    const areSettled = (): boolean => this.#forwarded - this.#sent.length >= forwarded;
    const done = await this.#until(() => areSettled() || !!this.#refusal, isLate);
    if (this.#refusal) throw this.#refusal;
    return done;
  }

  /** Carries what has been fetched, so that nothing goes back to its queue out of order or twice. */
  async close(): Promise<void> {
    const { from, to } = this.#ends;
    const deadlineMs = this.#clock.nowMs() + SILENCE_MS;
    const isLate = (): boolean => this.#clock.nowMs() > deadlineMs;
    try {
      await this.#opened;
      for (const source of this.#consumed) this.#cancel(source);
      const isDone = (): boolean =>
        this.#consumed.size + this.#asked.length + this.#sent.length === 0 && !this.#mending;
      if (await this.#until(isDone, isLate)) {
        await this.#letAcksLand();
        for (const { exchange } of this.#sources)
          to.send({ name: "exchange.delete", ticket: 0, exchange, ifUnused: false, nowait: true });
        // A connection that closes does not wait for its channel.
        for (const channel of [from, to]) channel.send({ name: "channel.close", ...NORMAL_CLOSE });
        await this.#until(() => this.#loopsEnded === 2, isLate);
      }
    } catch (error) {
      if (!(error instanceof UserError)) throw error;
    } finally {
      if (this.#loopsEnded === 2) await Promise.all([from.close(), to.close()]);
      else for (const channel of [from, to]) channel.destroy("the move has ended");
    }
  }

  /**
   * A channel that closes drops the acks that a busy quorum queue has not taken yet. Such a queue counts a
   * cancelled consumer until it has them all.
   */
  async #letAcksLand(): Promise<void> {
    const deadlineMs = this.#clock.nowMs() + ACKS_MS;
    const isLate = (): boolean => this.#clock.nowMs() > deadlineMs;
    for (const source of this.#sources.filter(({ refused }) => !refused)) {
      for (let consumers: number | undefined; consumers !== 0 && !isLate();) {
        if (consumers) await this.#clock.sleep(COUNT_EVERY_MS.far);
        consumers = undefined;
        this.#asked.push({ source, answered: ({ consumerCount }) => (consumers = consumerCount) });
        this.#ends.from.send(passiveDeclare(source.wire));
        await this.#until(() => consumers !== undefined, isLate);
      }
    }
  }

  async #open(): Promise<void> {
    const { from, to } = this.#ends;
    try {
      await Promise.all([from.open(this.#load.vhost), to.open(this.#load.vhost)]);
      for (const { name, wire } of this.#sources) {
        await to.call(passiveDeclare(wire), "queue.declare-ok").catch((error: unknown) => {
          if (!(error instanceof ChannelClosed)) throw error;
          throw new CarryRefused(
            name,
            `the new node has no such queue (${error.message})`,
            "declare it there, or purge it",
          );
        });
      }
      for (const { wire, exchange } of this.#sources) {
        const common = { ticket: 0, exchange, nowait: false, arguments: EMPTY };
        const flags = { passive: false, durable: false, autoDelete: true, internal: false };
        await to.call(
          { name: "exchange.declare", ...common, ...flags, type: "fanout" },
          "exchange.declare-ok",
        );
        await to.call({ name: "queue.bind", ...common, queue: wire, routingKey: "" }, "queue.bind-ok");
      }
      await to.call({ name: "confirm.select", nowait: false }, "confirm.select-ok");
      const prefetchCount = Math.max(LEAST_PREFETCH, Math.floor(PREFETCH / this.#sources.length));
      await from.call({ name: "basic.qos", prefetchSize: 0, prefetchCount, global: false }, "basic.qos-ok");
    } catch (error) {
      throw error instanceof UserError ? error : new UserError(`cannot carry messages: ${messageOf(error)}`);
    }
    this.#sources.forEach((source, index) => {
      if (source.polled) return;
      const flags = { noLocal: false, noAck: false, exclusive: false, nowait: false };
      from.send({
        name: "basic.consume",
        ticket: 0,
        queue: source.wire,
        consumerTag: String(index),
        ...flags,
        arguments: EMPTY,
      });
      this.#starting.add(source);
      this.#consumed.add(source);
    });
    for (const loop of [this.#fetch(), this.#confirm()]) {
      void loop
        .then(
          () => this.#loopsEnded++,
          (error: unknown) => (this.#failure ??= new UserError(`cannot carry messages: ${messageOf(error)}`)),
        )
        .then(() => this.#changed());
    }
    // RabbitMQ crashes the connection over a cancel that arrives before it has sent consume-ok.
    this.#changed();
    await this.#until(
      () => this.#starting.size === 0,
      () => false,
    );
  }

  async #count(isLate: () => boolean): Promise<number[] | undefined> {
    const counts: number[] = [];
    for (const source of this.#sources) {
      this.#asked.push({ source, answered: ({ messageCount }) => counts.push(messageCount) });
      this.#ends.from.send(passiveDeclare(source.wire));
    }
    const answered = await this.#until(
      () => counts.length === this.#sources.length || !!this.#refusal,
      isLate,
    );
    if (this.#refusal) throw this.#refusal;
    return answered && !isLate() ? counts : undefined;
  }

  #get(source: Source, count: number): void {
    for (let index = 0; index < count; index++) {
      this.#asked.push({ source });
      this.#ends.from.send({ name: "basic.get", ticket: 0, queue: source.wire, noAck: false });
    }
  }

  #cancel(source: Source): void {
    if (!this.#consumed.has(source) || this.#cancelled.has(source)) return;
    this.#cancelled.add(source);
    this.#ends.from.send({
      name: "basic.cancel",
      consumerTag: String(this.#sources.indexOf(source)),
      nowait: false,
    });
  }

  /** Reads the old node, and only as fast as the new one confirms. */
  async #fetch(): Promise<void> {
    const { from, to } = this.#ends;
    for (;;) {
      let output: Buffer[] = [];
      const flush = (): void => {
        if (output.length > 0) to.write(output.length === 1 ? output[0]! : Buffer.concat(output));
        output = [];
      };
      for (const command of await from.batch()) {
        const { method, bytes } = command;
        if (method.name === "channel.close-ok") return;
        if (method.name !== "basic.deliver" && method.name !== "basic.get-ok") {
          this.#answered(method);
          continue;
        }
        const source =
          "consumerTag" in method ? this.#sources[Number(method.consumerTag)]! : this.#asked.peek()!.source;
        // A publish that closes the channel takes the confirms of those before it along, which would duplicate them.
        const alone = bytes.length > MiB || hasUserId(bytes);
        const mayGo = (): boolean =>
          !this.#mending && (alone ? this.#sent.length === 0 : this.#sentBytes < UNCONFIRMED_BYTES);
        if (!mayGo()) {
          flush();
          await this.#until(mayGo);
        }
        if (!source.refused) {
          output.push(
            republished(command as Command<"basic.deliver">, source.exchange, this.#load.from, to.frameMax),
          );
          const sent = {
            source,
            deliveryTag: method.deliveryTag,
            sequence: ++this.#sequence,
            sizeBytes: bytes.length,
          };
          this.#sent.push(sent);
          this.#unconfirmed.set(sent.sequence, sent);
          this.#sentBytes += bytes.length;
          this.#forwarded++;
        }
        if (method.name === "basic.get-ok") this.#asked.shift();
        if (alone) {
          flush();
          await this.#until(() => this.#sent.length === 0);
        }
      }
      flush();
      this.#changed();
    }
  }

  #answered(method: Method): void {
    if (method.name === "queue.declare-ok") this.#asked.shift()!.answered!(method);
    else if (method.name === "basic.get-empty") this.#asked.shift();
    else if (method.name === "basic.consume-ok")
      this.#starting.delete(this.#sources[Number(method.consumerTag)]!);
    else if (method.name === "basic.cancel-ok")
      this.#consumed.delete(this.#sources[Number(method.consumerTag)]!);
  }

  async #confirm(): Promise<void> {
    const { to, username } = this.#ends;
    for (;;) {
      try {
        for (const { method } of await to.batch()) {
          if (method.name === "channel.close-ok") return;
          // A return does not say which publish it is for, so none of its queue's that are still open may be acked.
          if (method.name === "basic.return") {
            const source = this.#sources.find(({ exchange }) => exchange === method.exchange)!;
            for (const sent of this.#unconfirmed.values())
              if (sent.source === source) sent.outcome = "refused";
            this.#refuse(source, "the queue was deleted on the new node", "declare it again, or purge it");
          } else if (method.name === "basic.ack" || method.name === "basic.nack") this.#confirmed(method);
        }
        this.#acknowledge();
      } catch (error) {
        const open = [...this.#unconfirmed.values()];
        // Only a publish that went alone is known to be the one that was refused.
        if (!(error instanceof ChannelClosed) || open.length !== 1) throw error;
        const remedy = /user_id property/.test(error.message)
          ? `run rabbitmqctl set_user_tags ${shellWord(username)} administrator impersonator on the new node`
          : "let the new node take it, or consume it";
        this.#refuse(open[0]!.source, error.message, remedy);
        this.#mending = true;
        this.#confirmed({
          name: "basic.nack",
          deliveryTag: open[0]!.sequence,
          multiple: false,
          requeue: false,
        });
        this.#acknowledge();
        await to.openChannel();
        await to.call({ name: "confirm.select", nowait: false }, "confirm.select-ok");
        [this.#sequence, this.#mending] = [0, false];
      }
      this.#changed();
    }
  }

  #confirmed({ name, deliveryTag, multiple }: Method<"basic.ack" | "basic.nack">): void {
    for (const sequence of multiple ? this.#unconfirmed.keys() : [deliveryTag]) {
      if (sequence > deliveryTag) break;
      const sent = this.#unconfirmed.get(sequence)!;
      this.#unconfirmed.delete(sequence);
      sent.outcome ??= name === "basic.ack" ? "confirmed" : "refused";
      if (name === "basic.nack")
        this.#refuse(sent.source, "the new node's queue is full, or refuses publishes", "make room there");
    }
  }

  #acknowledge(): void {
    const tags: number[] = [];
    for (
      let sent = this.#sent.peek();
      sent && !this.#unconfirmed.has(sent.sequence);
      sent = this.#sent.peek()
    ) {
      this.#sent.shift();
      this.#sentBytes -= sent.sizeBytes;
      if (sent.outcome === "confirmed") tags.push(sent.deliveryTag);
    }
    if (tags.length === 0) return;
    // After a refusal, one ack for many would also cover messages that were not carried.
    const multiple = !this.#refusal;
    const acks = (multiple ? tags.slice(-1) : tags).map((deliveryTag) =>
      encodeMethod(CHANNEL, { name: "basic.ack", deliveryTag, multiple }),
    );
    this.#ends.from.write(Buffer.concat(acks));
    this.#ends.moved(tags.length);
  }

  #refuse(source: Source, why: string, remedy: string): void {
    this.#refusal ??= new CarryRefused(source.name, why, remedy);
    source.refused = true;
    if (!this.#starting.has(source)) this.#cancel(source);
  }

  #changed(): void {
    this.#changedAtMs = this.#clock.nowMs();
    for (const waiter of this.#waiters) waiter();
  }

  /** False if it is late first. */
  async #until(test: () => boolean, isLate?: () => boolean): Promise<boolean> {
    for (;;) {
      if (this.#failure) throw this.#failure;
      if (test()) return true;
      if (isLate?.()) return false;
      // What a node under an alarm has not read, it takes later. Giving up on it would carry that twice.
      if (this.#ends.to.blocked) this.#changedAtMs = this.#clock.nowMs();
      if (this.#clock.nowMs() - this.#changedAtMs > SILENCE_MS)
        throw (this.#failure = new UserError(`cannot carry messages: no answer in ${SILENCE_MS / 1000} s`));
      let wake!: () => void;
      const changed = new Promise<void>((resolve) => this.#waiters.add((wake = resolve)));
      await (isLate ? Promise.race([changed, this.#clock.sleep(COUNT_EVERY_MS.far)]) : changed);
      this.#waiters.delete(wake);
    }
  }
}
