import { reframe, replyToOffset, withReplyTo } from "../../amqp/content.ts";
import { ARGUMENTS_OFFSET, copyOf, readLongLong, writeLongLong } from "../../amqp/frames.ts";
import { refuse } from "../../amqp/refusal.ts";
import { holdsAt, shortStringAt } from "../../amqp/text.ts";
import type { ConsumingChannel } from "./needs.ts";
import type { Consumer } from "./consumer.ts";
import type { Lane } from "../upstream/lane.ts";
import { DEEP_WINDOW } from "../limits.ts";
import { REPLY_PREFIX, tagReplyAddress } from "../publish/reply-address.ts";
import { SequenceMap } from "../sequence-map.ts";
import type { Disposition } from "../wire.ts";

/** A message that a node has handed over and wants settled. */
export class Delivery {
  readonly lane: Lane;
  readonly laneTag: number;
  /** Undefined for `basic.get`, which no prefetch limits. */
  readonly consumer: Consumer | undefined;
  /** Its frames, while it is parked. */
  message: Buffer | undefined;
  parkedAtMs = 0;
  parkedOrdinal = 0;

  constructor(lane: Lane, laneTag: number, consumer: Consumer | undefined) {
    this.lane = lane;
    this.laneTag = laneTag;
    this.consumer = consumer;
    lane.deliveries.add(laneTag, this);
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
  private readonly channel: ConsumingChannel;
  private nextTag = 1;
  private consumersUnacked = 0;
  private parkedSoFar = 0;

  constructor(channel: ConsumingChannel) {
    this.channel = channel;
  }

  /** Takes a `basic.deliver`, whose bytes are only lent. */
  arrive(lane: Lane, bytes: Buffer, start: number, end: number): void {
    const consumer = this.channel.consumers.on(lane).at(bytes, start + ARGUMENTS_OFFSET);
    if (!consumer) throw new Error(`node ${lane.node.name} delivered to an unknown consumer`);
    const tagOffset = ARGUMENTS_OFFSET + 1 + consumer.tag.length;
    if (consumer.waitsInStep || (this.globalPrefetch > 0 && this.globalPrefetch < DEEP_WINDOW))
      lane.link.hurry();
    if (consumer.noAck) {
      if (consumer.state === "ended" || !this.channel.writable) return;
      return this.forward(
        lane,
        bytes,
        start,
        end,
        tagOffset,
        consumer.takesReplies ? this.nextTag : this.nextTag++,
      );
    }
    const delivery = new Delivery(lane, readLongLong(bytes, start + tagOffset), consumer);
    if (consumer.state === "ended") return lane.settle(delivery.laneTag, "requeue");
    if (consumer.parked.length === 0 && this.hasCredit(consumer)) {
      return this.forward(lane, bytes, start, end, tagOffset, this.register(delivery));
    }
    delivery.message = copyOf(bytes, start, end);
    delivery.parkedAtMs = this.channel.hub.nowMs;
    delivery.parkedOrdinal = this.parkedSoFar++;
    this.channel.client.storedBytes += end - start;
    consumer.parked.push(delivery);
    this.congested.add(consumer);
  }

  /** Sends a `basic.get-ok`. `delivery` is undefined under `no_ack`. */
  forwardGet(lane: Lane, message: Buffer, delivery: Delivery | undefined): void {
    if (!this.channel.writable) return;
    this.forward(
      lane,
      message,
      0,
      message.length,
      ARGUMENTS_OFFSET,
      delivery ? this.register(delivery) : this.nextTag++,
    );
  }

  private hasCredit(consumer: Consumer): boolean {
    return (
      (consumer.prefetch === 0 || consumer.unacked < consumer.prefetch) &&
      (this.globalPrefetch === 0 || this.consumersUnacked < this.globalPrefetch) &&
      this.channel.writable &&
      !(this.channel.hub.stopping && consumer.state === "stopping")
    );
  }

  private register(delivery: Delivery): number {
    if (delivery.consumer) {
      delivery.consumer.unacked++;
      this.consumersUnacked++;
    }
    this.unacked.add(this.nextTag, delivery);
    return this.nextTag++;
  }

  private forward(
    lane: Lane,
    bytes: Buffer,
    start: number,
    end: number,
    tagOffset: number,
    tag: number,
  ): void {
    const { hub, client, number } = this.channel;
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
    const at = rewritten
      ? client.wire.frames(number, rewritten, 0, rewritten.length)
      : client.wire.frames(number, bytes, start, end);
    writeLongLong(client.wire.buffer, at + tagOffset, tag);
    hub.stats.delivered++;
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
  }

  /** Tells the node in its turn, and frees the credit at once, even if that node has since died. */
  finish(delivery: Delivery, disposition: Disposition): void {
    this.channel.order.settle(delivery.lane, delivery.laneTag, disposition);
    this.channel.hub.stats.settled++;
    if (!delivery.consumer) return;
    delivery.consumer.unacked--;
    this.consumersUnacked--;
  }

  /** Hands over as many parked messages as there is credit for, oldest first. */
  releaseParked(): void {
    while (this.congested.size > 0) {
      let oldest: Delivery | undefined;
      for (const consumer of this.congested) {
        const first = consumer.parked.peek()!;
        if (this.hasCredit(consumer) && (!oldest || first.parkedOrdinal < oldest.parkedOrdinal))
          oldest = first;
      }
      if (!oldest) return;
      const consumer = oldest.consumer!;
      consumer.parked.shift();
      if (consumer.parked.length === 0) this.congested.delete(consumer);
      const message = this.takeMessage(oldest);
      const tagOffset = ARGUMENTS_OFFSET + 1 + consumer.tag.length;
      this.forward(oldest.lane, message, 0, message.length, tagOffset, this.register(oldest));
    }
  }

  /** Settles a consumer's parked messages, or those that match, without the client seeing them. */
  unpark(consumer: Consumer, disposition: Disposition, matches?: (delivery: Delivery) => boolean): number {
    const deliveries = consumer.parked.extract(matches);
    for (const delivery of deliveries) {
      this.takeMessage(delivery);
      delivery.lane.settle(delivery.laneTag, disposition);
    }
    if (consumer.parked.length === 0) this.congested.delete(consumer);
    return deliveries.length;
  }

  /** The node has requeued what was parked from this lane. */
  laneEnded(lane: Lane): void {
    for (const consumer of this.congested)
      this.unpark(consumer, "requeue", (delivery) => delivery.lane === lane);
  }

  private takeMessage(delivery: Delivery): Buffer {
    const message = delivery.message!;
    delivery.message = undefined;
    this.channel.client.storedBytes -= message.length;
    return message;
  }
}
