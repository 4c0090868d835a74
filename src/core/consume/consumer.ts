import type { Method } from "../../amqp/methods.ts";
import { Fifo } from "../../support/fifo.ts";
import { REPLY_QUEUE } from "../publish/reply-address.ts";
import { QueueId } from "../stamps/copy.ts";
import type { Lane } from "../upstream/lane.ts";
import type { Node } from "../upstream/node.ts";
import type { Delivery } from "./deliveries.ts";
import type { ConsumingChannel } from "./needs.ts";
import type { Seat } from "./seat.ts";
import { namesOffset, offsetOf, StreamCursor } from "./stream-cursor.ts";

export interface Failure {
  readonly sinceMs: number;
  readonly text: string;
  retryAtMs: number;
  /** The node has since shown that it has the queue. */
  queueSeen: boolean;
}

/** One consumer's dealings with one node. */
export class Place {
  readonly consumer: Consumer;
  readonly node: Node;
  seat: Seat | undefined;
  /** Its seat on a link that was left, which stays until the new one has been accepted. */
  replaced: Seat | undefined;
  /** Seats that it has left, which a quorum queue counts as consumers until their deliveries are settled. */
  left: Seat[] = [];
  /** For a rationed consumer: the share of its prefetch that is meant for this node. */
  ration = 0;
  /** Since when it has had a ration and no credit for a seat. */
  waitingSinceMs: number | undefined;
  rationedAtMs = -Infinity;
  deliveredAtMs = -Infinity;
  vacatedAtMs = -Infinity;
  /** It takes seats to keep the node's copy from expiring, also while the queue is shut there. */
  isRenewing = false;
  /** The queue is shut on the node and the seat must stay, so its deliveries wait in the proxy. */
  holdsBack = false;
  /** When parked messages last went back to the node. */
  gaveBackAtMs = -Infinity;
  /** It has no seat until the client has room, so that the node's messages go to other consumers. */
  sitsOut = false;
  /** Its seat went with a link, and it has had none since. */
  wasCut = false;
  /** The node has refused or cancelled the consumer. */
  failure: Failure | undefined;

  constructor(consumer: Consumer, node: Node) {
    this.consumer = consumer;
    this.node = node;
  }
}

/** What a client asked for with one `basic.consume`. It has a place on every node, and a seat on some. */
export class Consumer {
  readonly channel: ConsumingChannel;
  readonly method: Method<"basic.consume">;
  readonly tag: string;
  readonly queue: string;
  readonly queueId: QueueId;
  readonly noAck: boolean;
  readonly takesReplies: boolean;
  /** The channel's per-consumer limit when it began; 0 for none. */
  readonly prefetch: number;
  readonly startedAtMs: number;
  readonly places = new Map<Node, Place>();
  /**
   * `suspended`: it has timed out and the client has been told, but the node may yet resume it. `stopping`: cancelled
   * on the nodes, while the client still takes what is on its way.
   */
  state: "active" | "suspended" | "stopping" | "ended" = "active";
  /** Anything but `serving` only on a queue with a single active consumer. */
  role: "serving" | "undecided" | "standby" = "serving";
  /** Its queue is a quorum queue on some node, where a message that goes back has spent a delivery. */
  isCounted = false;
  /**
   * That is a translation with no delivery limit. Parking then costs nothing, while a delivery that crosses a
   * cancel goes to the back of the queue. So a seat that has credit is not cancelled to resize it.
   */
  isConverted = false;
  /** Its queue may be auto-delete, so it keeps its seat on every node. */
  isPinned = true;
  /** Its seats together hold no more credit than the client gave, so nothing is parked. */
  isRationed = false;
  /** A node has accepted it. Until then a refusal is the client's answer. */
  isProven = false;
  /** The places that have a seat. */
  seatCount = 0;
  hasLeftSeat = false;
  hasDelivered = false;
  /** Its queue is being carried to another broker, so it takes no seat, and a cancel by the node is no news. */
  isMoving = false;
  /** When that last ended. The queue may have been missing before then. */
  movedAtMs = -Infinity;
  /** Meanwhile, this may take its deliveries in the client's place. */
  divert: ((lane: Lane, message: Buffer) => void) | undefined;
  /** Set if its queue is a stream. */
  cursor: StreamCursor | undefined;
  /** Until then, nothing but a delivery's header may show that it is. */
  private hasPassedOne = false;
  /** Deliveries that the client has and has not settled. */
  unacked = 0;
  /** Deliveries that are in line as, or behind, a suspect. */
  detained = 0;
  readonly parked = new Fifo<Delivery>();
  readonly heldBack = new Fifo<Delivery>();
  nextParkedCheckMs = 0;

  constructor(channel: ConsumingChannel, method: Method<"basic.consume">) {
    this.channel = channel;
    this.method = method;
    this.tag = method.consumerTag;
    this.queue = method.queue;
    this.queueId = new QueueId(channel.client.vhost, method.queue);
    this.noAck = method.noAck;
    this.takesReplies = method.queue === REPLY_QUEUE;
    this.prefetch = channel.deliveries.prefetch;
    this.startedAtMs = channel.hub.host.clockMs();
    if (namesOffset(method) || this.isOfStream) this.cursor = new StreamCursor(channel.hub.host.wallMs());
  }

  private get isOfStream(): boolean {
    return this.channel.hub.catalog.queue(this.channel.client.vhost, this.queue)?.type === "stream";
  }

  /** Its queue has a single active consumer, and the node chooses which. */
  get isChosenByNode(): boolean {
    const { hub, client } = this.channel;
    return hub.isLone && hub.catalog.queue(client.vhost, this.queue)?.singleActive === true;
  }

  endMove(): void {
    this.divert = undefined;
    this.isMoving = false;
    this.movedAtMs = this.channel.hub.host.clockMs();
    this.channel.consumers.changed();
  }

  /** Its `basic.consume` for the node. Its queue may have been found to be a stream only since it began. */
  methodFor(node: Node): Method<"basic.consume"> {
    const { host, isLone } = this.channel.hub;
    if (isLone && !this.cursor && this.isProven && !this.hasPassedOne && this.isOfStream) {
      this.cursor = new StreamCursor(host.wallMs() - (host.clockMs() - this.startedAtMs));
      this.cursor.seated(node, this.method);
    }
    return this.cursor?.resume(node, this.method) ?? this.method;
  }

  /** The client is being sent this delivery. */
  passed(node: Node, bytes: Buffer, start: number): void {
    if (!this.hasPassedOne && !this.cursor) {
      const { hub, client } = this.channel;
      // A proxy with one node does not read its topology.
      if (
        hub.nodes.length === 1 &&
        !hub.catalog.queue(client.vhost, this.queue) &&
        offsetOf(bytes, start) !== undefined
      )
        this.cursor = new StreamCursor(hub.host.wallMs());
    }
    this.hasPassedOne = true;
    this.cursor?.passed(node, bytes, start);
  }

  place(node: Node): Place {
    let place = this.places.get(node);
    if (!place) this.places.set(node, (place = new Place(this, node)));
    return place;
  }

  get isWanted(): boolean {
    return this.state === "active" || this.state === "suspended";
  }

  get seats(): Seat[] {
    const all = [...this.places.values()].flatMap(({ seat, replaced }) =>
      [seat ?? [], replaced ?? []].flat(),
    );
    return all.filter(({ state }) => state !== "gone");
  }

  get isChangingSeats(): boolean {
    return [...this.places.values()].some(
      ({ seat, replaced }) => seat?.state === "starting" || (replaced && replaced.state !== "gone"),
    );
  }

  /** Whether it may take messages from the node. */
  mayUse(node: Node): boolean {
    const { hub, client } = this.channel;
    if (this.cursor) return node.mode !== "down" && node === hub.streams.nodeOf(client.vhost);
    return node.mode !== "down" && this.role !== "standby" && !hub.isShut(client.vhost, this.queue, node);
  }
}
