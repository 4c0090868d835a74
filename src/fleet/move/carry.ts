/** Carries queues' messages to the same queues on another node, in order. Each is acked only after that node's confirm. */

import { isSureCount } from "../../amqp/passive.ts";
import { NORMAL_CLOSE } from "../../amqp/refusal.ts";
import { fromText } from "../../amqp/text.ts";
import { messageOf, UserError } from "../../support/errors.ts";
import { MiB } from "../../support/units.ts";
import { MOVE_EXCHANGE_PREFIX } from "../own.ts";
import type { ByteChannel, Command } from "../rabbit/byte-channel.ts";
import { hashId } from "../record/member.ts";
import { type CarriedQueue, CarryFrom, type Counts, PREFETCH } from "./carry-from.ts";
import { CarrySignal, SILENCE_MS } from "./carry-signal.ts";
import { type CarryRefused, CarryTo } from "./carry-to.ts";
import { hasUserId } from "./republish.ts";
import type { Clock } from "./site.ts";

const GETS_AT_ONCE = 200;
const COUNT_EVERY_MS = { near: 5, far: 50 };
/** Spent in full only if a client consumes the queue too. */
const ACKS_MS = 2000;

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
  closed(): void;
}

export class Carrier {
  readonly load: Load;
  readonly #ends: Ends;
  readonly #clock: Clock;
  readonly #queues: readonly CarriedQueue[];
  readonly #signal: CarrySignal;
  readonly #from: CarryFrom;
  readonly #to: CarryTo;
  #opened: Promise<void> | undefined;
  #closed: Promise<void> | undefined;
  #loopsEnded = 0;
  #refusal: CarryRefused | undefined;

  constructor(load: Load, ends: Ends, clock: Clock) {
    this.load = load;
    this.#ends = ends;
    this.#clock = clock;
    // A move that is taken up again finds the exchange that was left, and removes it.
    this.#queues = load.queues.map((name) => ({
      name,
      wire: fromText(name),
      exchange: MOVE_EXCHANGE_PREFIX + hashId(`${load.from} ${name}`),
      polled: ends.isAutoDelete(name),
      refused: false,
    }));
    // What a node under an alarm has not read, it takes later. Giving up on it would carry that twice.
    this.#signal = new CarrySignal(clock, () => ends.to.blocked);
    this.#from = new CarryFrom(ends.from, this.#queues);
    this.#to = new CarryTo(ends.to, this.#queues, {
      username: ends.username,
      from: load.from,
      confirmed: (tags) => {
        // After a refusal, one ack for many would also cover messages that were not carried.
        this.#from.ack(tags, !this.#refusal);
        ends.moved(tags.length);
      },
      refused: (queue, refusal) => {
        this.#refusal ??= refusal;
        queue.refused = true;
        this.#from.cancel(queue);
      },
      changed: () => this.#signal.changed(),
    });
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
      const polled = this.#queues.filter((queue, index) => queue.polled && counts[index]! > 0);
      for (const queue of polled)
        this.#from.get(queue, Math.min(counts[this.#queues.indexOf(queue)]!, GETS_AT_ONCE));
      if (polled.length === 0)
        await this.#clock.sleep(ready > PREFETCH ? COUNT_EVERY_MS.far : COUNT_EVERY_MS.near);
    }
    // A queue's last deliveries can come behind the count that no longer includes them, but not behind the next.
    if (!(await this.#count(isLate))) return false;
    const { published } = this.#to;
    const done = await this.#signal.until(() => this.#to.settled >= published || !!this.#refusal, isLate);
    if (this.#refusal) throw this.#refusal;
    return done;
  }

  /** Resolves once all that has been fetched so far lies in a queue again, or carrying has failed. */
  async landed(): Promise<void> {
    const isClosing = (): boolean => this.#closed !== undefined;
    if (!isClosing()) await this.catchUp(Infinity, isClosing).catch(() => {});
    await this.#closed;
  }

  /** Carries what has been fetched, so that nothing goes back to its queue out of order or twice. */
  close(): Promise<void> {
    return (this.#closed ??= this.#close().finally(() => this.#ends.closed()));
  }

  async #close(): Promise<void> {
    const { from, to } = this.#ends;
    const deadlineMs = this.#clock.nowMs() + SILENCE_MS;
    const isLate = (): boolean => this.#clock.nowMs() > deadlineMs;
    try {
      await this.#opened;
      for (const queue of this.#queues) this.#from.cancel(queue);
      if (await this.#signal.until(() => this.#from.isStill && this.#to.isStill, isLate)) {
        await this.#letAcksLand();
        this.#to.removeExchanges();
        // A connection that closes does not wait for its channel.
        for (const channel of [from, to]) channel.send({ name: "channel.close", ...NORMAL_CLOSE });
        await this.#signal.until(() => this.#loopsEnded === 2, isLate);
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
    for (const queue of this.#queues.filter(({ refused }) => !refused)) {
      while (!isLate()) {
        const askedAtMs = this.#clock.nowMs();
        let counts: Counts | undefined;
        this.#from.count(queue, (answer) => (counts = answer));
        await this.#signal.until(() => counts !== undefined, isLate);
        if (counts?.consumerCount === 0 && isSureCount(counts, this.#clock.nowMs() - askedAtMs)) break;
        await this.#clock.sleep(COUNT_EVERY_MS.far);
      }
    }
  }

  async #open(): Promise<void> {
    const { from, to } = this.#ends;
    try {
      await Promise.all([from.open(this.load.vhost), to.open(this.load.vhost)]);
      await this.#to.prepare();
      await this.#from.start();
    } catch (error) {
      throw error instanceof UserError ? error : new UserError(`cannot carry messages: ${messageOf(error)}`);
    }
    for (const loop of [this.#fetch(), this.#to.listen()]) {
      void loop.then(
        () => (this.#loopsEnded++, this.#signal.changed()),
        (error: unknown) => this.#signal.fail(messageOf(error)),
      );
    }
    this.#signal.changed();
    await this.#signal.until(
      () => !this.#from.isStarting,
      () => false,
    );
  }

  /** What each queue has ready. Undefined if it is late. */
  async #count(isLate: () => boolean): Promise<number[] | undefined> {
    for (;;) {
      const all: Counts[] = [];
      for (const queue of this.#queues) this.#from.count(queue, (counts) => all.push(counts));
      await this.#signal.until(() => all.length === this.#queues.length || !!this.#refusal, isLate);
      if (this.#refusal) throw this.#refusal;
      if (all.length < this.#queues.length || isLate()) return undefined;
      // A quorum queue that is slow to answer reads as empty, and as having no consumer though it has this one.
      const isTrue = (queue: CarriedQueue, index: number): boolean =>
        !this.#from.consumes(queue) || all[index]!.consumerCount > 0;
      if (this.#queues.every(isTrue)) return all.map(({ messageCount }) => messageCount);
      await this.#clock.sleep(COUNT_EVERY_MS.near);
    }
  }

  /** Reads the old node, and only as fast as the new one confirms. */
  async #fetch(): Promise<void> {
    const [from, to] = [this.#from, this.#to];
    for (; ; this.#signal.changed()) {
      for (const command of await this.#ends.from.batch()) {
        const { method, bytes } = command;
        if (method.name === "channel.close-ok") return;
        if (method.name !== "basic.deliver" && method.name !== "basic.get-ok") {
          from.heard(method);
          continue;
        }
        const queue = from.queueOf(method);
        // A publish that closes the channel takes the confirms of those before it along, which would duplicate them.
        const alone = bytes.length > MiB || hasUserId(bytes);
        const mayGo = (): boolean => (alone ? to.isStill : to.hasRoom);
        if (!mayGo()) await this.#flushUntil(mayGo);
        if (!queue.refused) to.publish(queue, command as Command<"basic.deliver">);
        from.heard(method);
        if (alone) await this.#flushUntil(mayGo);
      }
      to.flush();
    }
  }

  #flushUntil(test: () => boolean): Promise<boolean> {
    this.#to.flush();
    return this.#signal.until(test);
  }
}
