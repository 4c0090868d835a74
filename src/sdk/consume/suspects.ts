/**
 * Finds the message that kills its consumer. A quorum queue counts each return, and on RabbitMQ 4 it drops a
 * message at the limit, but a crash returns everything that was prefetched and so the count blames them all.
 * Those that keep coming back therefore move to a queue of their own, and are taken from there one at a time.
 * A count that rises there belongs to that message alone.
 */

import { DeadLetterError, type WarrenError } from "../base/errors.ts";
import { DELIVERY_LIMIT, FATAL_RETURNS, SUSPECT_RETURNS } from "../base/limits.ts";
import { allowed, queueRoute, type Route, suspectQueueOf, suspectRoute } from "../base/routes.ts";
import { pauseUntil, Slots } from "../base/waits.ts";
import type { Attachment } from "./attachment.ts";
import { Delivery, type Host } from "./delivery.ts";
import type { ConsumerSettings } from "./settings.ts";

type Taker = { accept(delivery: Delivery): void };

/** A crash takes every consumer of the process with it, so they try their suspects in turn. */
const stand = new Slots(1);

/** For one channel. */
export class Suspects {
  readonly #settings: ConsumerSettings<unknown>;
  readonly #feed: Attachment;
  readonly #host: Host;
  readonly #dispatcher: Taker;
  /** What has arrived since the trials began, in order. */
  readonly #arrivals: Delivery[] = [];
  /** Taken from the suspects' queue, and not yet acked. */
  readonly #taken = new Set<Delivery>();
  readonly #moves: Promise<boolean>[] = [];
  /** Asked at the first delivery, since a single active consumer may have stood by until then. */
  #hasAny: (() => Promise<boolean>) | undefined;
  #trials: Promise<void> | undefined;
  #hasBlamed = false;

  constructor(
    settings: ConsumerSettings<unknown>,
    feed: Attachment,
    host: Host,
    dispatcher: Taker,
    hasAny: () => Promise<boolean>,
  ) {
    this.#hasAny = hasAny;
    this.#settings = settings;
    this.#feed = feed;
    this.#host = host;
    this.#dispatcher = dispatcher;
  }

  /** Passes a delivery on, once the suspects ahead of it have been tried. */
  screen(delivery: Delivery): void {
    const isSuspect = delivery.returns >= SUSPECT_RETURNS;
    this.#feed.isOrdered ||= delivery.key !== undefined;
    if (this.#hasAny)
      this.#trials ??= this.#hasAny()
        .catch(() => false)
        .then((any) => this.#tryAll(any));
    this.#hasAny = undefined;
    if (!isSuspect && !this.#trials) return this.#dispatcher.accept(delivery);
    this.#arrivals.push(delivery);
    if (!isSuspect || this.#feed.stopped.aborted) return;
    this.#moves.push(this.#move(delivery, suspectRoute(this.#settings.queue)));
    this.#trials ??= this.#tryAll(false);
  }

  /** Tries those that an earlier consumer left. */
  resume(): Promise<void> {
    return (this.#trials ??= this.#tryAll(true));
  }

  /** Before the channel is closed on purpose, which would count against those in hand as a crash does. */
  async release(): Promise<void> {
    await this.#trials;
    const { queue, queueArguments } = this.#settings;
    // One with a key stays ahead of its key's later messages.
    const routeOf = ({ key }: Delivery): Route =>
      key === undefined ? queueRoute(queue, queueArguments) : suspectRoute(queue);
    const left = [...this.#taken].filter(({ isAcked }) => !isAcked);
    this.#taken.clear();
    // Those that were not yet taken go round too, or they would come first.
    while (left.some(({ key }) => key !== undefined)) {
      const next = await this.#feed.get(suspectQueueOf(queue));
      if (!next) break;
      left.push(new Delivery(this.#feed, next, queue));
    }
    await Promise.all(left.map((delivery) => this.#move(delivery, routeOf(delivery))));
  }

  async #move(delivery: Delivery, route: Route): Promise<boolean> {
    const { closed } = this.#feed;
    try {
      await this.#host.sendCopy(delivery.copy(allowed(this.#settings.declares, route), {}), closed);
      delivery.ack();
    } catch (error) {
      const isWorthTelling = this.#settings.declares && !closed.aborted;
      if (isWorthTelling)
        this.#host.report({ type: "copy-failed", queue: this.#settings.queue, error: error as WarrenError });
    }
    return delivery.isAcked;
  }

  async #tryAll(mayBeMore: boolean): Promise<void> {
    const { stopped } = this.#feed;
    while (this.#moves.length > 0 || (mayBeMore && !stopped.aborted)) {
      if (this.#moves.length === 0) mayBeMore = await this.#tryNext();
      else if ((await Promise.all(this.#moves.splice(0))).includes(true)) mayBeMore = true;
    }
    this.#trials = undefined;
    for (const delivery of this.#arrivals.splice(0)) {
      if (delivery.isAcked) continue;
      if (delivery.returns >= SUSPECT_RETURNS) this.#judgeInPlace(delivery);
      this.#dispatcher.accept(delivery);
    }
  }

  /** Whether there was one. */
  async #tryNext(): Promise<boolean> {
    const { queue } = this.#settings;
    const { stopped } = this.#feed;
    const turn = stand.take();
    await pauseUntil(turn, stopped);
    const delivered = stopped.aborted ? undefined : await this.#feed.get(suspectQueueOf(queue));
    if (!delivered) {
      void turn.then(() => stand.give());
      return false;
    }
    const delivery = new Delivery(this.#feed, delivered, queue);
    delivery.runsAlone = true;
    if (delivery.returns >= FATAL_RETURNS)
      delivery.verdict = crashed(`${delivery.returns} times while handling it alone`);
    this.#taken.add(delivery);
    let onStand = true;
    await new Promise<void>((next) => {
      delivery.onRest = (isDone) => {
        if (onStand) stand.give();
        onStand = false;
        if (delivery.isAcked) this.#taken.delete(delivery);
        // One that has been here before must not be in hand at the next one's crash.
        if (isDone || delivery.returns === 0) next();
      };
      this.#dispatcher.accept(delivery);
    });
    return true;
  }

  /** With no queue for suspects, the first to come is the likeliest. Any is better dead-lettered than dropped. */
  #judgeInPlace(delivery: Delivery): void {
    const limit = this.#hasBlamed ? DELIVERY_LIMIT : DELIVERY_LIMIT / 2;
    this.#hasBlamed = true;
    delivery.runsAlone = true;
    if (delivery.returns >= limit) delivery.verdict = crashed(`${delivery.returns} times while holding it`);
  }
}

function crashed(when: string): DeadLetterError {
  return new DeadLetterError(`its consumer ended ${when}`, { reason: "crash" });
}
