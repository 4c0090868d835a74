import { reframe, replyToOffset, withReplyTo } from "../../amqp/content.ts";
import {
  ARGUMENTS_OFFSET,
  LARGE_BYTES,
  keep,
  frameEnd,
  readLongLong,
  writeLongLong,
} from "../../amqp/frames.ts";
import { type Method, decodeMethod } from "../../amqp/methods.ts";
import { refuse } from "../../amqp/refusal.ts";
import { holdsAt, shortStringAt } from "../../amqp/text.ts";
import type { ConsumingChannel } from "./needs.ts";
import type { Consumer, Place } from "./consumer.ts";
import type { Seat } from "./seat.ts";
import type { Lane } from "../upstream/lane.ts";
import { HELD_BACK_MESSAGES, PARKED_OVERHEAD_BYTES } from "../limits.ts";
import { REPLY_PREFIX, tagReplyAddress } from "../publish/reply-address.ts";
import type { Copy } from "../stamps/copy.ts";
import { findStamp, removeStamp } from "../stamps/stamp.ts";
import { Receipts } from "./receipts.ts";
import { Suspects } from "./suspects.ts";
import { SequenceMap } from "../sequence-map.ts";
import type { Disposition } from "../wire.ts";

/** A message that a node has handed over and wants settled. */
export class Delivery {
  lane: Lane;
  /** 0 once it has been given back behind its client's back. */
  laneTag: number;
  readonly queue: string;
  /** Undefined for `basic.get`, which no prefetch limits. */
  readonly source: Seat | undefined;
  /** Its frames, while it is parked. */
  message: Buffer | undefined;
  /** Undefined if it has no stamp that tells it from all others. */
  copy: Copy | undefined;
  /** It has been sent to the client. */
  isSeen = false;
  /** It has waited for a client that held its twin. */
  hasWaited = false;
  parkedAtMs = 0;
  parkedOrdinal = 0;

  constructor(lane: Lane, laneTag: number, source: Seat | undefined, queue: string) {
    this.queue = queue;
    this.lane = lane;
    this.laneTag = laneTag;
    this.source = source;
    lane.deliveries.add(laneTag, this);
    if (!source) return;
    source.unsettled++;
    source.held++;
  }

  giveBack(): void {
    this.lane.settle(this.laneTag, "requeue");
    this.laneTag = 0;
  }

  /** After `giveBack`: another delivery of the same message, which the client's ack now settles. */
  moveTo(lane: Lane, laneTag: number): void {
    this.lane = lane;
    this.laneTag = laneTag;
    lane.deliveries.add(laneTag, this);
    if (this.source) this.source.unsettled++;
  }
}

/** A client's ack, nack or reject that waits for its transaction to commit. */
export interface Settlement {
  readonly tag: number;
  readonly delivery: Delivery;
  readonly disposition: Disposition;
}

/** One channel's deliveries: numbers them, enforces prefetch over all nodes, and maps acks back. */
export class Deliveries {
  /** For consumers that begin later; 0 for none. */
  prefetch = 0;
  /** Live, over all of the channel's consumers; 0 for none. */
  globalPrefetch = 0;
  /** By the client's tag. */
  readonly unacked = new SequenceMap<Delivery>();
  /** Consumers that have parked messages. */
  readonly congested = new Set<Consumer>();
  /** What the global prefetch limits. */
  consumersUnacked = 0;
  /** When the client last settled a consumer's delivery. */
  settledAtMs = -Infinity;
  readonly suspects: Suspects;
  readonly receipts: Receipts;
  private readonly channel: ConsumingChannel;
  private readonly sittingOut = new Set<Place>();
  private nextTag = 1;
  private parkedSoFar = 0;

  constructor(channel: ConsumingChannel) {
    this.channel = channel;
    this.suspects = new Suspects(channel);
    this.receipts = new Receipts(channel.hub.copies, channel.publisher);
  }

  /** Takes a `basic.deliver`, whose bytes are only lent. */
  arrive(lane: Lane, bytes: Buffer, start: number, end: number): void {
    const { hub, consumers, writable } = this.channel;
    const seat = consumers.on(lane).at(bytes, start + ARGUMENTS_OFFSET);
    if (!seat) throw new Error(`node ${lane.node.name} delivered to an unknown consumer`);
    const { place } = seat;
    const { consumer } = place;
    if (consumer.divert) return consumer.divert(lane, keep(bytes, start, end));
    if (consumer.takesReplies) lane.replied(bytes, start);
    place.deliveredAtMs = hub.nowMs;
    consumer.hasDelivered = true;
    if (consumer.state === "suspended") {
      consumer.state = "active";
      consumers.incomplete = true;
    }
    const window = Math.min(seat.share || Infinity, this.globalPrefetch || Infinity);
    if (!consumer.noAck) hub.pacer.arrived(seat.pace, window);
    const tagOffset = ARGUMENTS_OFFSET + 1 + seat.tag.length;
    const stamp = findStamp(bytes, start);
    const copy =
      stamp < 0 ? undefined : this.suspects.identify(lane, consumer.queueId, bytes, start, tagOffset, stamp);
    if (stamp >= 0) start = removeStamp(bytes, start, stamp);
    if (consumer.noAck) {
      if (consumer.state === "ended" || !writable || this.suspects.dropsUnacked(copy)) return;
      const usesTag = !consumer.takesReplies || lane.node.habits.numbersReplies;
      return this.forward(lane, seat, bytes, start, end, usesTag ? this.nextTag++ : this.nextTag);
    }
    const laneTag = readLongLong(bytes, start + tagOffset);
    const delivery = new Delivery(lane, laneTag, seat, consumer.queue);
    if (consumer.state === "ended") return lane.settle(laneTag, "requeue");
    if (seat.withholdsAcks) seat.leaveWhenStill(hub.nowMs);
    delivery.copy = copy;
    const isClear = this.suspects.passes(copy) && !this.suspects.isDeciding;
    if (isClear && !place.holdsBack && consumer.parked.length === 0 && this.hasCredit(consumer)) {
      return this.forward(lane, seat, bytes, start, end, this.register(delivery));
    }
    delivery.message = keep(bytes, start, end);
    this.channel.client.account.stored.add(end - start + PARKED_OVERHEAD_BYTES);
    if (isClear) this.admit(delivery);
    else this.suspects.detain(delivery, consumer.queue, delivery.message);
  }

  /** Takes a consumer's delivery that has its `message`, and could not be handed over as it arrived. */
  admit(delivery: Delivery): void {
    const seat = delivery.source!;
    const { place } = seat;
    const { consumer } = place;
    if (!place.holdsBack) return this.park(consumer, delivery);
    consumer.heldBack.push(delivery);
    // With no prefetch nothing else bounds them, and order gives way to memory.
    if (seat.share > 0 || consumer.heldBack.length <= HELD_BACK_MESSAGES) return;
    this.park(consumer, consumer.heldBack.shift()!);
    this.releaseParked();
  }

  private park(consumer: Consumer, delivery: Delivery): void {
    delivery.parkedAtMs = this.channel.hub.nowMs;
    delivery.parkedOrdinal = this.parkedSoFar++;
    consumer.parked.push(delivery);
    this.congested.add(consumer);
  }

  /** Lets through what was held back from nodes where the queue has opened. */
  releaseHeldBack(consumer: Consumer): void {
    if (consumer.heldBack.length === 0) return;
    for (const delivery of consumer.heldBack.extract(({ source }) => !source!.place.holdsBack))
      this.park(consumer, delivery);
    this.releaseParked();
  }

  /** Sends a `basic.get-ok`. `delivery` is undefined under `no_ack`. */
  forwardGet(lane: Lane, message: Buffer, delivery: Delivery | undefined): void {
    if (!this.channel.writable) return delivery && this.release(delivery);
    this.forward(
      lane,
      undefined,
      message,
      0,
      message.length,
      delivery ? this.register(delivery) : this.nextTag++,
    );
  }

  private hasCredit(consumer: Consumer): boolean {
    return (
      (consumer.prefetch === 0 || consumer.unacked < consumer.prefetch) &&
      (this.globalPrefetch === 0 || this.consumersUnacked < this.globalPrefetch) &&
      this.channel.writable &&
      !(this.channel.hub.stopping && consumer.state === "stopping" && !consumer.isCounted)
    );
  }

  private register(delivery: Delivery): number {
    if (delivery.source) {
      delivery.source.place.consumer.unacked++;
      this.consumersUnacked++;
    }
    delivery.isSeen = true;
    this.unacked.add(this.nextTag, delivery);
    return this.nextTag++;
  }

  private forward(
    lane: Lane,
    seat: Seat | undefined,
    bytes: Buffer,
    start: number,
    end: number,
    tag: number,
  ): void {
    const { hub, client, number } = this.channel;
    seat?.place.consumer.passed(lane.node, bytes, start);
    let rewritten: Buffer | undefined;
    const replyTo = hub.nodes.length > 1 ? replyToOffset(bytes, start) : -1;
    if (replyTo >= 0 && holdsAt(bytes, replyTo + 1, REPLY_PREFIX)) {
      rewritten = withReplyTo(
        bytes.subarray(start, end),
        tagReplyAddress(shortStringAt(bytes, replyTo), lane.node.id),
      );
    }
    if (lane.link.frameMax !== client.frameMax)
      rewritten = reframe(rewritten ?? bytes.subarray(start, end), client.frameMax);
    if (rewritten) [bytes, start, end] = [rewritten, 0, rewritten.length];
    const consumerTag = seat?.place.consumer.tag;
    if (seat?.tag === consumerTag && end - start < LARGE_BYTES) {
      const at = client.wire.frames(number, bytes, start, end);
      writeLongLong(client.wire.buffer, at + ARGUMENTS_OFFSET + (seat ? 1 + seat.tag.length : 0), tag);
    } else {
      client.wire.method(number, { ...decodeMethod(bytes, start), consumerTag, deliveryTag: tag } as Method);
      client.wire.message(number, bytes, frameEnd(bytes, start), end);
    }
    hub.stats.delivered++;
    client.delivered++;
    lane.node.delivered++;
  }

  /** A client's ack, nack or reject. `cause` is its method id. */
  settle(tag: number, multiple: boolean, disposition: Disposition, cause: number): void {
    const { unacked } = this;
    const all = multiple && tag === 0;
    if (!all && !unacked.get(tag)) refuse("PRECONDITION_FAILED", `unknown delivery tag ${tag}`, cause);
    const { transaction } = this.channel;
    const last = all ? Number.MAX_SAFE_INTEGER : tag;
    for (
      let next = multiple ? unacked.lowest() : tag;
      next <= last;
      next = multiple ? unacked.lowest() : Infinity
    ) {
      const delivery = unacked.take(next)!;
      if (transaction) transaction.settlements.push({ tag: next, delivery, disposition });
      else this.finish(delivery, disposition);
    }
    this.releaseParked();
    if (this.channel.consumers.awaitsCredit) this.channel.wake();
  }

  /** Tells the node in its turn, and frees the credit at once, even if that node has since died. */
  finish(delivery: Delivery, disposition: Disposition): void {
    this.channel.order.settle(delivery.lane, delivery.laneTag, disposition);
    this.channel.hub.stats.settled++;
    if (disposition === "requeue" || disposition === "reject-requeue") this.release(delivery);
    else if (delivery.copy) this.receipts.add(delivery.copy, disposition === "ack");
    const seat = delivery.source;
    if (!seat) return;
    seat.held--;
    seat.place.consumer.unacked--;
    this.consumersUnacked--;
    this.settledAtMs = this.channel.hub.nowMs;
  }

  /** Has a full consumer leave a node until it has credit again. */
  sitOut(place: Place): void {
    place.sitsOut = place.consumer.hasLeftSeat = true;
    this.sittingOut.add(place);
    place.seat?.leave();
  }

  private endSittingOut(): void {
    for (const place of this.sittingOut) {
      if (place.consumer.state === "active" && !this.hasCredit(place.consumer)) continue;
      this.sittingOut.delete(place);
      place.sitsOut = false;
      this.channel.consumers.incomplete = true;
    }
  }

  /** Hands over as many parked messages as there is credit for, oldest first. */
  releaseParked(): void {
    if (this.sittingOut.size > 0) this.endSittingOut();
    while (this.congested.size > 0) {
      let oldest: Delivery | undefined;
      for (const consumer of this.congested) {
        const first = consumer.parked.peek()!;
        if (this.hasCredit(consumer) && (!oldest || first.parkedOrdinal < oldest.parkedOrdinal))
          oldest = first;
      }
      if (!oldest) return;
      const { consumer } = oldest.source!.place;
      consumer.parked.shift();
      if (consumer.parked.length === 0) this.congested.delete(consumer);
      const message = this.takeMessage(oldest);
      this.forward(oldest.lane, oldest.source, message, 0, message.length, this.register(oldest));
    }
  }

  /** Settles a consumer's parked messages, or those that match, without the client seeing them. */
  unpark(consumer: Consumer, disposition: Disposition, matches?: (delivery: Delivery) => boolean): number {
    const deliveries = [...consumer.parked.extract(matches), ...consumer.heldBack.extract(matches)];
    for (const delivery of deliveries) this.drop(delivery, disposition);
    if (consumer.parked.length === 0) this.congested.delete(consumer);
    return deliveries.length;
  }

  /** Settles a delivery that the client has not seen. */
  drop(delivery: Delivery, disposition: Disposition): void {
    if (delivery.message) this.takeMessage(delivery);
    if (delivery.source) delivery.source.held--;
    this.release(delivery);
    delivery.lane.settle(delivery.laneTag, disposition);
  }

  private release({ copy }: Delivery): void {
    if (copy) this.channel.hub.copies.release(copy);
  }

  /** The client will settle nothing more, so others may have what it holds: together and at once, to keep its order. */
  end(hasPublishesPending: boolean): void {
    for (const [, delivery] of this.unacked.takeAll()) this.release(delivery);
    if (!hasPublishesPending) this.receipts.end();
    this.channel.hub.copies.review();
  }

  /** RabbitMQ 4.3 may have taken back this seat's oldest deliveries, so others may have them. */
  timedOut(seat: Seat): void {
    const isOwn = ({ source }: Delivery): boolean => source === seat;
    if (seat.hasShownOldest)
      for (const [, delivery] of this.unacked.entries()) if (isOwn(delivery)) this.release(delivery);
    this.suspects.withdraw(isOwn);
    this.unpark(seat.place.consumer, "requeue", isOwn);
  }

  /** The node has requeued what was parked from this lane. */
  laneEnded(lane: Lane): void {
    this.suspects.withdraw((delivery) => delivery.lane === lane);
    for (const consumer of this.channel.consumers.byTag.values())
      this.unpark(consumer, "requeue", (delivery) => delivery.lane === lane);
  }

  private takeMessage(delivery: Delivery): Buffer {
    const message = delivery.message!;
    delivery.message = undefined;
    this.channel.client.account.stored.add(-message.length - PARKED_OVERHEAD_BYTES);
    return message;
  }
}
