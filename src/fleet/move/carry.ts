/** Carries queues' messages to the same queues on another node, in order. Each is acked only after that node's confirm. */

import { withoutUserId } from "../../amqp/content.ts";
import { isSureCount } from "../../amqp/passive.ts";
import { NORMAL_CLOSE } from "../../amqp/refusal.ts";
import { fromText } from "../../amqp/text.ts";
import { messageOf, UserError } from "../../support/errors.ts";
import { exchangeDelete } from "../definitions/methods.ts";
import { MOVE_EXCHANGE_PREFIX } from "../own.ts";
import type { ByteChannel } from "../rabbit/byte-channel.ts";
import { hashId } from "../state/node.ts";
import { type CarriedQueue, CarryFrom, type Counts, type Fetched, PREFETCH } from "./carry-from.ts";
import { CarrySignal } from "./carry-signal.ts";
import { type CarryOwner, CarryTo } from "./carry-to.ts";
import { deliveryCount, hasExpiration } from "../../core/publish/republish.ts";
import type { Site } from "./site.ts";

const GETS_AT_ONCE = 200;
const COUNT_EVERY_MS = { near: 5, far: 50 };
/** Spent in full only if a client consumes the queue too. */
const ACKS_MS = 2000;
const SILENCE_MS = 30_000;
const WATCH_MS = 1000;

export interface Load {
  readonly from: string;
  readonly to: string;
  readonly vhost: string;
  readonly queues: readonly string[];
  /** Whether a later mover carries the queue by now, through the same exchange. */
  readonly isTakenOver: (queue: string) => boolean;
}

export class Carrier {
  readonly load: Load;
  readonly queues: readonly CarriedQueue[];
  readonly #site: Site;
  readonly #signal: CarrySignal;
  readonly #source: ByteChannel;
  readonly #from: CarryFrom;
  readonly #to: CarryTo;
  /** Publishes the `#spent` to the queues that they came from. */
  #back: CarryTo | undefined;
  /** Declined messages that a requeue would leave with no delivery to spare. */
  readonly #spent: Fetched[] = [];
  #opened: Promise<void> | undefined;
  #closed: Promise<void> | undefined;
  /** Undefined once it has closed. */
  #closeByMs: number | undefined = Infinity;
  #hasEnded = false;
  #hasDeclined = false;

  constructor(load: Load, site: Site, moved: (count: number) => void) {
    this.load = load;
    this.#site = site;
    this.queues = load.queues.map((name) => {
      const queue = site.queue({ vhost: load.vhost, name });
      return {
        name,
        wire: fromText(name),
        // A move that is taken up again finds the exchange that was left, and removes it.
        exchange: MOVE_EXCHANGE_PREFIX + hashId(`${load.from} ${name}`),
        polled: queue?.autoDelete ?? true,
        deliveryLimit: queue?.deliveryLimit ?? Infinity,
        mayExpire: queue?.ttlMs !== Infinity,
        found: 0,
        fetched: 0,
        confirmed: 0,
      };
    });
    this.#signal = new CarrySignal(site);
    this.#source = site.connect(load.from);
    this.#from = new CarryFrom(this.#source, this.queues);
    this.#to = this.#publisher(load.to, {
      confirmed: (messages) => {
        // One ack for many would also cover those that were declined.
        this.#from.ack(messages, !this.#hasDeclined);
        for (const { queue } of messages) queue.confirmed++;
        moved(messages.length);
      },
      declined: (message) => {
        this.#hasDeclined = true;
        if (message.spentBytes) this.#spent.push(message);
      },
      stopped: (queue, why, remedy) => {
        queue.stop ??= { why, remedy };
        this.#from.cancel(queue);
      },
    });
  }

  #publisher(node: string, owner: Omit<CarryOwner, "from" | "signal" | "stamper">): CarryTo {
    const own = { from: this.load.from, signal: this.#signal, stamper: this.#site.stamper };
    return new CarryTo(this.#site.connect(node), this.queues, { ...owner, ...own });
  }

  /** It carries no more, or not all of its queues. */
  get isStopped(): boolean {
    return this.#closed !== undefined || this.queues.some(({ stop }) => stop);
  }

  /**
   * Resolves to true once the old node has had at most `most` messages ready, and the new one has confirmed all
   * before those; to false if it is late or stopped first. Carrying goes on after that, until `close`.
   */
  async catchUp(most: number, isLate: () => boolean): Promise<boolean> {
    const isOver = (): boolean => this.isStopped || isLate();
    try {
      if (!isOver()) await (this.#opened ??= this.#open());
      for (;;) {
        const counts = await this.#count(isOver);
        if (!counts) return false;
        const ready = counts.reduce((sum, count) => sum + count, 0);
        if (ready <= most) break;
        const polled = this.queues.filter((queue, index) => queue.polled && counts[index]! > 0);
        for (const queue of polled)
          this.#from.get(queue, Math.min(counts[this.queues.indexOf(queue)]!, GETS_AT_ONCE));
        if (polled.length === 0)
          await this.#site.sleep(ready > PREFETCH ? COUNT_EVERY_MS.far : COUNT_EVERY_MS.near);
      }
      // A queue's last deliveries can come behind the count that no longer includes them, but not behind the next.
      if (!(await this.#count(isOver))) return false;
      const { published } = this.#to;
      return (await this.#signal.until(() => this.#to.settled >= published, isOver)) && !this.isStopped;
    } catch (error) {
      return this.#failed(error);
    }
  }

  /** Carries what has been fetched, so that nothing goes back to its queue out of order or twice. */
  close(): Promise<void> {
    return (this.#closed ??= this.#close());
  }

  async #close(): Promise<void> {
    const signal = this.#signal;
    this.#closeByMs = this.#site.nowMs() + SILENCE_MS;
    const ends = (): CarryTo[] => (this.#back ? [this.#to, this.#back] : [this.#to]);
    const channels = (): ByteChannel[] => [this.#source, ...ends().map(({ channel }) => channel)];
    try {
      if (!this.#opened) return;
      await this.#opened;
      for (const queue of this.queues) this.#from.cancel(queue);
      await signal.until(() => this.#from.isStill && this.#to.isStill);
      await this.#putBack();
      await signal.until(() => this.#back?.isStill ?? true);
      await this.#letAcksLand();
      for (const end of ends()) end.closeChannel(this.load.isTakenOver);
      this.#source.send({ name: "channel.close", ...NORMAL_CLOSE });
      await signal.until(() => this.#hasEnded && ends().every(({ hasEnded }) => hasEnded));
      await Promise.all(channels().map((channel) => channel.close()));
    } catch (error) {
      this.#failed(error);
    } finally {
      this.#closeByMs = undefined;
      for (const channel of channels()) channel.destroy("the move has ended");
      if (this.#to.channel.blocked) await this.#voidUnread().catch((error: unknown) => this.#failed(error));
    }
  }

  /** A node reads what it was sent once its alarm ends, which may be after a purge. With no exchange, that goes nowhere. */
  async #voidUnread(): Promise<void> {
    const channel = this.#site.connect(this.load.to);
    try {
      await channel.open(this.load.vhost);
      for (const { exchange } of this.queues)
        await channel.call(exchangeDelete(exchange), "exchange.delete-ok");
      await channel.close();
    } finally {
      channel.destroy("the move has ended");
    }
  }

  #failed(error: unknown): false {
    if (!(error instanceof UserError)) throw error;
    for (const queue of this.queues) queue.stop ??= { why: error.message };
    return false;
  }

  /** Gives up on the end that does not answer. What a node under an alarm has not read, it takes later. */
  async #watch(): Promise<void> {
    const [site, signal, to] = [this.#site, this.#signal, this.#to];
    const why = `no answer in ${SILENCE_MS / 1000} s`;
    for (; this.#closeByMs !== undefined; await site.sleep(WATCH_MS)) {
      if (to.channel.blocked && !to.hasEnded) signal.changedAtMs = site.nowMs();
      const isSilent = site.nowMs() - signal.changedAtMs > SILENCE_MS;
      if (!to.isStill && (isSilent || site.nowMs() > this.#closeByMs)) to.channel.destroy(why);
      else if (isSilent) signal.fail(why);
    }
  }

  /**
   * A channel that closes drops the acks that a busy quorum queue has not taken yet. Such a queue counts a
   * cancelled consumer until it has them all.
   */
  async #letAcksLand(): Promise<void> {
    const site = this.#site;
    const deadlineMs = site.nowMs() + ACKS_MS;
    const isLate = (): boolean => site.nowMs() > deadlineMs;
    for (const queue of this.queues.filter(({ fetched }) => fetched > 0)) {
      while (!isLate()) {
        const askedAtMs = site.nowMs();
        let counts: Counts | undefined;
        this.#from.count(queue, (answer) => (counts = answer));
        await this.#signal.until(() => counts !== undefined, isLate);
        if (counts?.consumerCount === 0 && isSureCount(counts, site.nowMs() - askedAtMs)) break;
        await site.sleep(COUNT_EVERY_MS.far);
      }
    }
  }

  async #open(): Promise<void> {
    const { vhost } = this.load;
    await Promise.all([this.#source.open(vhost), this.#to.open(vhost)]);
    await this.#from.start();
    void this.#fetch().catch((error: unknown) => this.#signal.fail(messageOf(error)));
    this.#signal.changed();
    void this.#watch();
    await this.#signal.until(() => !this.#from.isStarting);
  }

  /** What each queue has ready. Undefined if it is late. */
  async #count(isLate: () => boolean): Promise<number[] | undefined> {
    while (!isLate()) {
      const all: Counts[] = [];
      for (const queue of this.queues) this.#from.count(queue, (counts) => all.push(counts));
      if (!(await this.#signal.until(() => all.length === this.queues.length, isLate)) || isLate()) break;
      // A quorum queue that is slow to answer reads as empty, and as having no consumer though it has this one.
      const isTrue = (queue: CarriedQueue, index: number): boolean =>
        !this.#from.consumes(queue) || all[index]!.consumerCount > 0;
      if (this.queues.every(isTrue)) return all.map(({ messageCount }) => messageCount);
      await this.#site.sleep(COUNT_EVERY_MS.near);
    }
    return undefined;
  }

  /** Reads the old node, and only as fast as the new one confirms. */
  async #fetch(): Promise<void> {
    for (; !this.#hasEnded; this.#signal.changed()) {
      for (const { method, bytes } of await this.#source.batch()) {
        if (method.name === "channel.close-ok") this.#hasEnded = true;
        else if (method.name === "basic.deliver" || method.name === "basic.get-ok") {
          const queue = this.#from.queueOf(method);
          queue.fetched++;
          queue.mayExpire ||= hasExpiration(bytes);
          const spentBytes = deliveryCount(bytes) + 1 >= queue.deliveryLimit ? bytes : undefined;
          await this.#to.send({ queue, deliveryTag: method.deliveryTag, spentBytes }, bytes);
          if (this.#spent.length > 0) await this.#putBack();
        }
        this.#from.heard(method);
      }
      this.#to.flush();
    }
  }

  /** They lose their place in the queue and their `user_id`, which the node might refuse, and begin their count again. */
  async #putBack(): Promise<void> {
    if (this.#spent.length > 0 && !this.#back) {
      const confirmed = (messages: readonly Fetched[]): void => this.#from.ack(messages, false);
      this.#back = this.#publisher(this.load.from, { confirmed, declined: () => {}, stopped: () => {} });
      await this.#back.open(this.load.vhost);
    }
    for (const message of this.#spent.splice(0))
      await this.#back!.send(message, withoutUserId(message.spentBytes!));
    this.#back?.flush();
  }
}
