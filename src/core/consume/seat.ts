import { passiveDeclare } from "../../amqp/passive.ts";
import { holdsAt, shortStringAt, stemOf } from "../../amqp/text.ts";
import { FILL_MS, HANDOVER_MS, QUIET_MS } from "../limits.ts";
import { Pace } from "../pacer.ts";
import type { Call } from "../upstream/call.ts";
import type { Lane, Source } from "../upstream/lane.ts";
import type { Place } from "./consumer.ts";
import { namesOffset } from "./stream-cursor.ts";

/** One subscription of a consumer on one lane, from its `basic.consume` until it is cancelled or the lane goes. */
export class Seat implements Source {
  readonly place: Place;
  readonly lane: Lane;
  /** The client's own tag, until the consumer has left a seat: RabbitMQ 3.10 may crash over a tag used again. */
  readonly tag: string;
  /** Its prefetch on the node; 0 for none. */
  readonly share: number;
  readonly takenAtMs: number;
  readonly pace: Pace = new Pace();
  /** `filling`: it is about to be cancelled, and gets no more credit. */
  state: "starting" | "live" | "filling" | "cancelling" | "gone" = "starting";
  /** Deliveries that the node has not been told about, each of which takes up its credit there. */
  unsettled = 0;
  /** Deliveries that the client has not settled, parked or not. */
  held = 0;
  private readonly seats: LaneSeats;
  private mustLeave = false;
  private fillByMs = 0;
  /** When the node last answered. Deliveries may follow an answer, however long it took. */
  private answeredAtMs = 0;
  private isAsking = false;

  constructor(place: Place, seats: LaneSeats, tag: string, share: number, nowMs: number) {
    this.place = place;
    this.seats = seats;
    this.lane = seats.lane;
    this.tag = tag;
    this.share = share;
    this.takenAtMs = nowMs;
    if (!place.seat) place.consumer.seatCount++;
    place.seat = this;
    seats.set(tag, this);
  }

  get withholdsAcks(): boolean {
    return this.state === "filling";
  }

  /** The node has no credit for it, so nothing can cross a cancel. */
  get isFull(): boolean {
    return this.share > 0 && this.unsettled >= this.share;
  }

  /** The client has had the oldest of its unsettled deliveries, which is the first to time out. */
  get hasShownOldest(): boolean {
    return this.lane.deliveries.entries().find(([, { source }]) => source === this)?.[1].isSeen !== false;
  }

  get lingers(): boolean {
    return this.unsettled > 0 && this.lane.state === "open";
  }

  start(onDone: (call: Call) => void): Call {
    const { consumer, node } = this.place;
    const method = consumer.methodFor(node);
    return this.lane.call({ ...method, consumerTag: this.tag }, (call) => {
      if (call.reply) consumer.cursor?.seated(node, method);
      // It was no stream after all, but a queue of messages that had been in one.
      else if (call.refusal?.replyCode === 406 && !namesOffset(consumer.method)) consumer.cursor = undefined;
      this.answeredAtMs = this.place.consumer.channel.hub.nowMs;
      if (!call.reply) this.end();
      else if (this.state === "starting") this.state = "live";
      if (this.mustLeave) this.leave();
      onDone(call);
    });
  }

  /**
   * A quorum queue requeues a delivery that crosses the cancel, though it never leaves the broker: that is counted,
   * and without a delivery limit it goes to the back. So the seat first runs out of credit, or of messages. To be
   * called again until it is `cancelling`.
   */
  leaveWhenStill(nowMs: number): void {
    if (this.state === "live") {
      this.state = "filling";
      this.fillByMs = nowMs + FILL_MS;
    }
    if (this.state !== "filling") return;
    // The next in line would work beside its client, which would come back with too little credit and so leave again.
    if (this.held > 0 && this.place.consumer.isChosenByNode && nowMs < this.fillByMs + HANDOVER_MS) return;
    if (this.share === 0 || this.isFull || nowMs >= this.fillByMs) return this.leave();
    const isQuiet = nowMs - Math.max(this.place.deliveredAtMs, this.answeredAtMs) > QUIET_MS;
    if (isQuiet && !this.isAsking) this.leaveIfEmpty();
  }

  /** Silence alone proves nothing, since a busy node is silent too. */
  private leaveIfEmpty(): void {
    const { consumer, deliveredAtMs } = this.place;
    this.isAsking = true;
    (this.lane.link.sideLane() ?? this.lane).call(passiveDeclare(consumer.queue), ({ reply, refusal }) => {
      this.isAsking = false;
      this.answeredAtMs = consumer.channel.hub.nowMs;
      // A quorum queue that is slow to answer reads as empty, and as having no consumer though it has this one.
      const isEmpty =
        reply?.name === "queue.declare-ok" && reply.messageCount === 0 && reply.consumerCount > 0;
      if (this.state === "filling" && (refusal || (isEmpty && this.place.deliveredAtMs === deliveredAtMs)))
        this.leave();
    });
  }

  leave(): void {
    this.mustLeave = true;
    // RabbitMQ crashes the connection over a cancel that arrives before it has sent consume-ok.
    if (this.state !== "live" && this.state !== "filling") return;
    if (this.lane.state !== "open") return this.end();
    this.state = "cancelling";
    this.lane.call({ name: "basic.cancel", consumerTag: this.tag, nowait: false }, () => this.end());
  }

  end(): void {
    if (this.state === "gone") return;
    this.state = "gone";
    this.seats.forget(this);
    if (this.place.seat === this) {
      this.place.seat = undefined;
      this.place.consumer.seatCount--;
    }
    this.place.vacatedAtMs = this.place.consumer.channel.hub.nowMs;
    this.place.left = [...this.place.left, this].filter((seat) => seat.lingers);
    this.place.consumer.channel.consumers.incomplete = true;
  }
}

/** The seats on one lane, by tag. */
export class LaneSeats extends Map<string, Seat> {
  readonly lane: Lane;
  private last: Seat | undefined;
  private serial = 0;

  constructor(lane: Lane) {
    super();
    this.lane = lane;
  }

  /** The seat whose tag is the short string at `offset`. */
  at(bytes: Buffer, offset: number): Seat | undefined {
    const { last } = this;
    if (last && bytes[offset] === last.tag.length && holdsAt(bytes, offset + 1, last.tag)) return last;
    return (this.last = this.get(shortStringAt(bytes, offset)));
  }

  /** A tag that is new to the lane, in which an operator still sees the client's. */
  freshTag(clientTag: string): string {
    return `${stemOf(clientTag)}.warren-${++this.serial}`;
  }

  forget(seat: Seat): void {
    this.delete(seat.tag);
    this.last = undefined;
  }
}
