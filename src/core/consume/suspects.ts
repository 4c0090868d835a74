import { findHeader } from "../../amqp/content.ts";
import { stringOf } from "../../amqp/tables.ts";
import { Fifo } from "../../support/fifo.ts";
import { BRIEF_WAIT_MS, SUSPECT_DELIVERIES, TWIN_WAIT_MS } from "../limits.ts";
import type { Suspect, Ruling } from "../stamps/copies.ts";
import { type Copy, type QueueId, readCopy } from "../stamps/copy.ts";
import type { Lane } from "../upstream/lane.ts";
import type { Delivery } from "./deliveries.ts";
import type { ConsumingChannel } from "./needs.ts";

/** A delivery that is kept from its client for now: a suspect, or one that came behind a suspect. */
interface Detained {
  readonly delivery: Delivery;
  suspect: Suspect | undefined;
  ruling: Ruling | undefined;
  /** What became of it when it first left the line. */
  outcome: "cleared" | "withheld" | undefined;
}

/**
 * One channel's deliveries that may be duplicates. While the peers are asked about one, those behind it stay
 * in line, which keeps their order. One whose twin a client holds steps aside, and waits for that client.
 */
export class Suspects {
  hasDropped = false;
  private readonly channel: ConsumingChannel;
  private readonly line = new Fifo<Detained>();
  private readonly aside = new Set<Detained>();
  /** How long each consumer has been short of credit, over all the copies that have lately waited in its place. */
  private readonly costs = new WeakMap<object, { lookedAtMs: number; costlyMs: number }>();

  constructor(channel: ConsumingChannel) {
    this.channel = channel;
  }

  get isDeciding(): boolean {
    return this.line.length > 0;
  }

  /** Reads a stamped `basic.deliver` or `basic.get-ok`, whose delivery tag is at `tagOffset` from its start. */
  identify(
    lane: Lane,
    queue: QueueId,
    bytes: Buffer,
    start: number,
    tagOffset: number,
    stamp: number,
  ): Copy | undefined {
    const { copies } = this.channel.hub;
    const redelivered = start + tagOffset + 8;
    const copy = copies.isOn ? readCopy(queue, bytes, start, redelivered + 1, stamp) : undefined;
    if (!copy) return undefined;
    copy.lane = lane;
    copy.isSuspect = (bytes[redelivered]! & 1) !== 0 || copy.sending > 0 || copies.hasTwin(copy);
    // A stream is meant to be read again.
    return copy.isSuspect && findHeader(bytes, start, "x-stream-offset") ? undefined : copy;
  }

  /** True, and its copy is then held, unless it is a suspect. */
  passes(copy: Copy | undefined): boolean {
    if (copy && !copy.isSuspect) this.channel.hub.copies.hold(copy);
    return !copy?.isSuspect;
  }

  /** Under `no_ack` the node has let go of the message, so it waits for nobody. */
  dropsUnacked(copy: Copy | undefined): boolean {
    const { copies, stats } = this.channel.hub;
    if (!copy?.isSuspect || !copies.dropsAtOnce(copy, this.channel.client.vhost)) return false;
    stats.suppressed++;
    return true;
  }

  /** Puts a delivery in line, and has it examined if it is a suspect. */
  detain(delivery: Delivery, queue: string, message: Buffer): Pick<Detained, "outcome"> {
    const { hub } = this.channel;
    const { copy } = delivery;
    const detained: Detained = { delivery, suspect: undefined, ruling: "deliver", outcome: undefined };
    this.enter(detained);
    if (!copy?.isSuspect) return detained;
    detained.ruling = undefined;
    detained.suspect = {
      copy,
      vhost: this.channel.client.vhost,
      mayWait: this.isWorn(queue, message) ? () => false : this.patienceOf(delivery),
      decided: (ruling) => this.decided(detained, ruling),
    };
    hub.copies.examine(detained.suspect);
    return detained;
  }

  /** A copy that waits may go back unseen, which a quorum queue counts against its delivery limit. */
  private isWorn(queue: string, message: Buffer): boolean {
    const { hub, client } = this.channel;
    const counted = findHeader(message, 0, "x-delivery-count");
    const limit = hub.catalog.queue(client.vhost, queue)?.deliveryLimit ?? Infinity;
    return counted !== undefined && Number(stringOf(counted)) >= Math.min(SUSPECT_DELIVERIES, limit - 1);
  }

  /** A copy that waits takes up credit on its node. That costs nothing while there is credit to spare. */
  private patienceOf({ lane, source }: Delivery): () => boolean {
    const { hub, deliveries } = this.channel;
    const payer = source?.place.consumer ?? this;
    const untilMs = hub.nowMs + TWIN_WAIT_MS;
    return () => {
      const { nowMs } = hub;
      let cost = this.costs.get(payer);
      if (!cost || nowMs - cost.lookedAtMs > BRIEF_WAIT_MS)
        this.costs.set(payer, (cost = { lookedAtMs: nowMs, costlyMs: 0 }));
      const isFull = source?.isFull || lane.deliveries.size >= (deliveries.globalPrefetch || Infinity);
      if (isFull) cost.costlyMs += nowMs - cost.lookedAtMs;
      cost.lookedAtMs = nowMs;
      return nowMs < untilMs && (!isFull || cost.costlyMs < BRIEF_WAIT_MS);
    };
  }

  private enter(detained: Detained): void {
    this.count(detained, 1);
    this.line.push(detained);
  }

  private count({ delivery }: Detained, change: number): void {
    if (delivery.source) delivery.source.place.consumer.detained += change;
  }

  private decided(detained: Detained, ruling: Ruling): void {
    if (ruling === detained.ruling) return;
    detained.ruling = ruling;
    if (this.aside.delete(detained)) this.enter(detained);
    this.channel.client.guard(() => this.channel.wake());
  }

  /** Moves the line on as far as there are rulings. */
  advance(): void {
    const { hub, deliveries } = this.channel;
    for (let next = this.line.peek(); next?.ruling; next = this.line.peek()) {
      const { delivery, ruling } = next;
      this.count(this.line.shift()!, -1);
      next.outcome ??= ruling === "deliver" ? "cleared" : "withheld";
      if (ruling === "wait") {
        this.aside.add(next);
        delivery.hasWaited = true;
      } else if (ruling !== "deliver") {
        hub.stats.suppressed++;
        this.hasDropped = true;
        hub.copies.settled(delivery.copy!, ruling === "acked");
        deliveries.drop(delivery, ruling === "acked" ? "ack" : "discard");
      } else if (delivery.source) deliveries.admit(delivery);
      // The `basic.get` that took it has long been answered.
      else if (delivery.hasWaited) deliveries.drop(delivery, "requeue");
    }
    deliveries.releaseParked();
  }

  /** Gives back those of a consumer that has ended, or of a lane that has. */
  withdraw(matches: (delivery: Delivery) => boolean): void {
    if (this.line.length + this.aside.size === 0) return;
    const { hub, deliveries } = this.channel;
    const inLine = this.line.extract(({ delivery }) => matches(delivery));
    for (const detained of inLine) this.count(detained, -1);
    for (const detained of [...inLine, ...[...this.aside].filter(({ delivery }) => matches(delivery))]) {
      this.aside.delete(detained);
      detained.outcome ??= "withheld";
      if (detained.suspect) hub.copies.withdraw(detained.suspect);
      deliveries.drop(detained.delivery, "requeue");
    }
  }
}
