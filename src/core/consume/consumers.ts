import { passiveDeclare } from "../../amqp/passive.ts";
import { reason } from "../../amqp/refusal.ts";
import { toText } from "../../amqp/text.ts";
import { ATTACH_MS, ATTACH_RETRY_MS, BUSY_MS, EXCLUSIVE_ATTACH_MS } from "../limits.ts";
import type { Call } from "../upstream/call.ts";
import type { Lane } from "../upstream/lane.ts";
import type { Node } from "../upstream/node.ts";
import type { Consumer, Failure, Place } from "./consumer.ts";
import type { ConsumingChannel } from "./needs.ts";
import { Plan } from "./plan.ts";
import { LaneSeats, Seat } from "./seat.ts";

/** Keeps a channel's consumers seated as its plan says, through whatever happens to the nodes. */
export class Consumers {
  /** Some consumer's seats may not be as the plan wants them. */
  incomplete = false;
  /** A seat is to be taken as soon as the client has settled enough. */
  awaitsCredit = false;
  /** The channel has failed, so a consumer that has lost its lane stays off the node. */
  retired = false;
  readonly byTag = new Map<string, Consumer>();
  /** The one that takes direct replies. */
  replies: Consumer | undefined;
  readonly plan: Plan;
  /** The one whose `basic.consume` has not been answered yet. */
  private starting: Consumer | undefined;
  private readonly byLane = new WeakMap<Lane, LaneSeats>();
  private readonly channel: ConsumingChannel;

  constructor(channel: ConsumingChannel) {
    this.channel = channel;
    this.plan = new Plan(channel);
  }

  on(lane: Lane): LaneSeats {
    let seats = this.byLane.get(lane);
    if (!seats) this.byLane.set(lane, (seats = new LaneSeats(lane)));
    return seats;
  }

  /** With the one that is starting, which may have a seat already. */
  get all(): Consumer[] {
    return [...this.byTag.values(), ...(this.starting ? [this.starting] : [])];
  }

  begin(consumer: Consumer): void {
    this.starting = consumer;
    this.plan.add(consumer);
    this.channel.hub.elections.settle(consumer);
    if (this.plan.isStale) this.reconcile();
  }

  /** Adopts a consumer that the client has been told of. */
  add(consumer: Consumer): void {
    const { hub, client } = this.channel;
    this.starting = undefined;
    this.byTag.set(consumer.tag, consumer);
    if (consumer.takesReplies) this.replies = consumer;
    hub.queues.add(client.vhost, consumer, hub);
    if (this.incomplete || this.plan.isStale || consumer.isCounted || consumer.isRationed) this.reconcile();
    else this.fitAll([consumer]);
    this.watch(consumer);
  }

  /**
   * It waits for `consume-ok` only from a new node, which may yet refuse: one stuck queue or unread link must
   * not keep a node from returning.
   */
  isAttached(node: Node): boolean {
    return [...this.byTag.values()].every((consumer) => {
      const seat = consumer.places.get(node)?.seat;
      if (!seat) return !this.plan.needsSeat(consumer, node);
      return !node.isNew || seat.state !== "starting" || seat.lane.link.wire.paused;
    });
  }

  /** The node's reason, if it has refused one of them and not accepted it since. */
  refusalBy(node: Node): string | undefined {
    const places = [...this.byTag.values()].map((consumer) => consumer.places.get(node));
    const text = places.find((place) => place?.failure)?.failure?.text;
    return text && toText(text);
  }

  takesRepliesOn(lane: Lane): boolean {
    const seat = this.replies?.places.get(lane.node)?.seat;
    return seat?.lane === lane && seat.state !== "cancelling";
  }

  /** Something that the plan rests on has changed. */
  changed(): void {
    this.incomplete = this.plan.isStale = true;
    this.channel.client.links.wake();
  }

  private get isRunning(): boolean {
    return !this.retired && this.channel.writable;
  }

  reconcile(): void {
    this.awaitsCredit = false;
    this.fitAll([...this.byTag.values()]);
  }

  /** The consumers that are left out must be seated as the plan wants them. */
  private fitAll(consumers: readonly Consumer[]): void {
    const { hub } = this.channel;
    const active = consumers.filter(({ state }) => state === "active");
    const lanes: Lane[] = [];
    let lacksLane = false;
    for (const node of this.isRunning && active.length > 0 ? hub.nodes : []) {
      const lane = node.mode === "down" ? undefined : this.channel.laneOn(node, false);
      if (lane) lanes.push(lane);
      else lacksLane ||= node.mode !== "down";
    }
    if (this.isRunning) this.plan.update();
    this.incomplete = lacksLane;
    for (const consumer of active) {
      for (const lane of lanes) this.fit(consumer.place(lane.node), lane);
      this.channel.deliveries.releaseHeldBack(consumer);
    }
  }

  /** A new lane gets its consumers ahead of anything else. */
  laneOpened(lane: Lane): void {
    this.incomplete = this.plan.isStale = true;
    for (const consumer of this.isRunning ? this.byTag.values() : []) {
      if (this.plan.needsSeat(consumer, lane.node)) this.fit(consumer.place(lane.node), lane);
    }
  }

  laneLost(lane: Lane): void {
    this.incomplete = this.plan.isStale = true;
    for (const seat of this.on(lane).values()) {
      seat.place.wasCut ||= lane.link.stage === "gone";
      seat.end();
      this.endIfSuspended(seat.place.consumer.tag);
    }
  }

  private fit(place: Place, lane: Lane): void {
    const { consumer, seat, failure } = place;
    const { hub } = this.channel;
    const { nowMs } = hub;
    if (consumer.isMoving) return;
    if (seat && seat.lane !== lane) return this.follow(seat, lane);
    const needsRenewal = !failure && this.plan.needsRenewal(place);
    place.isRenewing ||= needsRenewal;
    place.holdsBack =
      (consumer.isPinned || place.isRenewing || place.holdsBack) &&
      !consumer.noAck &&
      !consumer.mayUse(lane.node);
    if (needsRenewal && !(this.plan.wantsSeat(place) && this.plan.shareFor(place) !== undefined)) {
      this.incomplete = consumer.hasLeftSeat = true;
      this.seat(place, lane, 1);
    } else if (seat && this.plan.hasOutgrown(seat)) {
      // In this order, or the node would delete the queue.
      consumer.hasLeftSeat = true;
      this.seat(place, lane);
      seat.leave();
    } else if (seat) {
      if (seat.state !== "filling" && !this.plan.mustLeave(place)) return;
      this.incomplete = consumer.hasLeftSeat = true;
      if (consumer.isCounted && !consumer.noAck) seat.leaveWhenStill(nowMs);
      else seat.leave();
    } else if (!this.plan.wantsSeat(place)) {
      place.failure = undefined;
    } else if (!failure && !consumer.isProven) {
      // Its turn may have come because the queue was deleted.
      place.failure = { sinceMs: nowMs, retryAtMs: nowMs, text: "it did not answer", queueSeen: false };
      this.fit(place, lane);
    } else if (failure && !failure.queueSeen) {
      this.incomplete = true;
      if (nowMs >= failure.retryAtMs) this.lookForQueue(lane, consumer, failure);
    } else if (
      (consumer.isPinned && !hub.queues.isNextInLine(consumer, lane.node)) ||
      !this.seat(place, lane)
    ) {
      this.incomplete = true;
    }
  }

  /** Takes a seat from a link that was left to the new one. Direct replies still come where they were asked for. */
  private follow(seat: Seat, lane: Lane): void {
    const { place } = seat;
    const { isPinned, takesReplies, noAck } = place.consumer;
    this.incomplete = place.wasCut = true;
    if (!isPinned) return noAck ? seat.leave() : seat.leaveWhenStill(this.channel.hub.nowMs);
    if (seat.state !== "starting" && this.seat(place, lane) && !takesReplies) place.replaced = seat;
  }

  /** Its queue is about to be deleted and made again. */
  unseat(consumer: Consumer): void {
    consumer.hasLeftSeat = true;
    for (const place of consumer.places.values()) place.wasCut = true;
    for (const seat of consumer.seats) seat.leave();
  }

  /** Another refusal would close the lane under the channel's other consumers, so a retry looks first. */
  private lookForQueue({ link, node }: Lane, consumer: Consumer, failure: Failure): void {
    const { hub, client } = this.channel;
    const side = link.sideLane();
    if (!side) return;
    failure.retryAtMs = Infinity;
    side.call(passiveDeclare(consumer.queue), ({ reply, refusal }) => {
      failure.retryAtMs = hub.nowMs + ATTACH_RETRY_MS;
      failure.queueSeen =
        reply?.name === "queue.declare-ok" && !(consumer.method.exclusive && reply.consumerCount > 0);
      client.links.wake();
      if (refusal?.replyCode !== 404) return;
      if (node === hub.home) this.queueGone(consumer.place(node), refusal.replyText);
      else hub.disagree(node, `it lacks a queue that a client consumes: ${toText(refusal.replyText)}`);
    });
  }

  /** Undefined while the place has to wait, for credit, for its tag or for its queue's leader. */
  seat(place: Place, lane: Lane, share: number | undefined = this.plan.shareFor(place)): Call | undefined {
    const { consumer, node } = place;
    const { hub } = this.channel;
    const seats = this.on(lane);
    this.awaitsCredit ||= share === undefined;
    if (share === undefined || (!consumer.hasLeftSeat && seats.has(consumer.tag))) return undefined;
    if (!place.seat && !consumer.takesReplies && !lane.link.mayConsume(lane, consumer.queue))
      return undefined;
    const tag = consumer.hasLeftSeat ? seats.freshTag(consumer.tag) : consumer.tag;
    place.waitingSinceMs = undefined;
    lane.setQos(share, this.plan.globalOnNodes);
    const call = new Seat(place, seats, tag, share, hub.nowMs).start(({ reply, refusal, decisive }) => {
      if (reply) {
        place.replaced?.leave();
        place.failure = undefined;
        place.wasCut = false;
        this.incomplete ||= !consumer.isProven && consumer !== this.starting;
        consumer.isProven = true;
      } else if (refusal && decisive) {
        // While the client waits for the answer, the method itself reports it.
        if (consumer !== this.starting) this.channel.fail(refusal);
      } else if (refusal) {
        if (refusal.replyCode === 404 && node === hub.home) this.queueGone(place, refusal.replyText);
        else this.failed(place, refusal.replyText);
      }
    });
    call.decisive = !consumer.isProven && node === hub.home;
    return call;
  }

  /** Few clients declare again after a cancel, and all that reconnect do. */
  queueGone({ consumer, wasCut }: Place, text: string): void {
    if (!wasCut || consumer.state !== "active") return this.cancelForClient(consumer);
    this.channel.client.dismiss(reason("CONNECTION_FORCED", `declare again what has gone: ${text}`));
  }

  private failed(place: Place, text: string): void {
    if (place.consumer.state !== "active") return;
    const { nowMs } = this.channel.hub;
    const sinceMs = place.failure?.sinceMs ?? nowMs;
    const retryAtMs = nowMs + Math.min(ATTACH_MS / 2, Math.max(ATTACH_RETRY_MS, nowMs - sinceMs));
    place.failure = { sinceMs, retryAtMs, text, queueSeen: false };
    this.incomplete = true;
  }

  /**
   * A node has cancelled a seat: its queue is gone or, from RabbitMQ 4.3, a delivery from a quorum queue timed
   * out. A copy that is gone from another node than the home is restored, and the client hears nothing.
   */
  cancelledBy(lane: Lane, tag: string): void {
    const seat = this.on(lane).get(tag);
    if (!seat) return;
    const { place } = seat;
    const { consumer } = place;
    if (consumer.isMoving || seat === place.replaced) return seat.leave();
    const { home, nodes } = this.channel.hub;
    // Its queue may be on the broker that it was moved off, where it would have been closed.
    place.wasCut ||= this.channel.client.hasMoved;
    const speaksForHome = lane.node === home || (home && !this.plan.wantsSeat(consumer.place(home)));
    // The node keeps the consumer and resumes it on a late ack, which would not bring it back on other nodes.
    const mayResume = nodes.length === 1 && lane.node.habits.cancelsOnTimeout && seat.state === "live";
    const mayHaveTimedOut = (consumer.isCounted || mayResume) && seat.held > 0;
    const isClientsFault = mayHaveTimedOut && seat.hasShownOldest;
    if (!(isClientsFault && mayResume)) seat.leave();
    if (mayHaveTimedOut) this.channel.deliveries.timedOut(seat);
    if (isClientsFault && consumer.isWanted) this.timedOut(seat, mayResume);
    else if (speaksForHome && !mayHaveTimedOut && !this.channel.client.hasMoved)
      this.cancelForClient(consumer);
    else this.failed(place, "the node cancelled it");
  }

  /** A deleted queue looks the same at first. RabbitMQ closes the channel of a client that takes no cancels. */
  private timedOut({ lane, place: { consumer } }: Seat, mayResume: boolean): void {
    const { channel } = this;
    if (mayResume) {
      consumer.state = "suspended";
      this.tellCancelled(consumer);
    } else {
      this.cancelForClient(consumer);
    }
    if (!lane.node.habits.cancelsOnTimeout) return;
    lane.link.sideLane()?.call(passiveDeclare(consumer.queue), ({ refusal }) => {
      if (refusal?.replyCode === 404) return this.endIfSuspended(consumer.tag);
      if (channel.client.can("consumer_cancel_notify")) return;
      const text = `delivery acknowledgement on channel ${channel.number} timed out`;
      channel.fail(reason("PRECONDITION_FAILED", text), false);
    });
  }

  cancelForClient(consumer: Consumer): void {
    if (!consumer.isWanted) return;
    this.stop(consumer);
    this.end(consumer);
    this.tellCancelled(consumer);
  }

  private tellCancelled({ tag }: Consumer): void {
    if (this.channel.client.can("consumer_cancel_notify"))
      this.channel.reply({ name: "basic.cancel", consumerTag: tag, nowait: true });
  }

  endIfSuspended(tag: string): void {
    const consumer = this.byTag.get(tag);
    if (consumer?.state !== "suspended") return;
    this.stop(consumer);
    this.end(consumer);
  }

  /** Cancels it on every node. */
  stop(consumer: Consumer): void {
    if (!consumer.isWanted) return;
    consumer.state = "stopping";
    for (const seat of consumer.seats) seat.leave();
  }

  /**
   * Whether a stopped consumer must wait for a node. What a blocked one sends later is requeued, but under
   * `no_ack` it would be lost.
   */
  mayStillDeliver(consumer: Consumer): boolean {
    if (consumer.detained > 0) return true;
    for (const { lane } of consumer.seats) {
      const { link } = lane;
      const isLate = link.blocked !== undefined || !link.node.isAwaited;
      if (isLate && !consumer.noAck && link.node !== this.channel.hub.home) continue;
      link.awaited();
      return true;
    }
    return false;
  }

  end(consumer: Consumer): void {
    const { hub, client, deliveries } = this.channel;
    consumer.state = "ended";
    this.byTag.delete(consumer.tag);
    if (consumer === this.replies) this.replies = undefined;
    hub.queues.remove(client.vhost, consumer);
    deliveries.unpark(consumer, "requeue");
    deliveries.suspects.withdraw(({ source }) => source?.place.consumer === consumer);
    if (consumer !== this.starting) client.consumerEnded(consumer.queue);
    this.plan.remove(consumer);
    this.incomplete = true;
  }

  endAll(): void {
    for (const consumer of this.all) {
      this.stop(consumer);
      this.end(consumer);
    }
  }

  fleetChanged(failed: readonly Node[]): void {
    const { hub, client } = this.channel;
    this.incomplete = this.plan.isStale = true;
    for (const consumer of this.byTag.values()) {
      hub.queues.lookout(client.vhost, consumer.queue)?.expectChange();
      for (const node of failed) consumer.places.delete(node);
    }
  }

  tick(): void {
    if (this.byTag.size === 0 || !this.isRunning) return;
    for (const consumer of this.byTag.values()) this.watch(consumer);
    this.plan.tick();
    this.incomplete ||= this.plan.isStale;
    if (this.incomplete) this.checkDeadlines();
  }

  /** Has the lookout watch the nodes where the consumer has no seat, or too small a one to keep up. */
  private watch(consumer: Consumer): void {
    const { hub, client, lanes } = this.channel;
    if (consumer.isPinned && consumer.unacked > 0)
      this.incomplete ||= consumer.seats.some((seat) => this.plan.hasOutgrown(seat));
    if (consumer.isPinned || consumer.isMoving || consumer.state !== "active") return;
    if (!consumer.isCounted && !consumer.isRationed && consumer.seatCount === lanes.size) return;
    for (const [node, lane] of lanes) {
      const place = consumer.place(node);
      this.incomplete ||= this.plan.needsRenewal(place);
      const wanted = consumer.isRationed && consumer.mayUse(node);
      if (place.seat) {
        const isBusy = place.seat.held > 0 || hub.nowMs - place.deliveredAtMs < BUSY_MS;
        if (!wanted || !isBusy || !this.plan.isDivided(place.seat)) continue;
      }
      const expiresMs = hub.catalog.queue(client.vhost, consumer.queue)?.expiresMs ?? Infinity;
      const askedAtMs = hub.host.clockMs();
      const onMissing = (): void => {
        if (node === hub.home) hub.queues.deleted(client.vhost, consumer.queue, node, askedAtMs);
      };
      hub.queues.lookout(client.vhost, consumer.queue)!.look(lane, wanted, expiresMs, onMissing, () => {
        this.incomplete = true;
        client.links.wake();
      });
    }
  }

  /** Closes a client whose consumer a node keeps refusing: it must not be silently left out. */
  private checkDeadlines(): void {
    const { hub, client } = this.channel;
    for (const consumer of this.byTag.values()) {
      const withinMs = hub.isLone && consumer.method.exclusive ? EXCLUSIVE_ATTACH_MS : ATTACH_MS;
      for (const { node, failure } of consumer.places.values()) {
        if (!failure || node.isNew || hub.nowMs - failure.sinceMs < withinMs) continue;
        // No node has refused it, and it waits for credit for its first seat.
        if (failure.queueSeen && !consumer.isProven) continue;
        return client.dismiss(
          reason("CONNECTION_FORCED", `cannot resume a consumer on node ${node.name}: ${failure.text}`),
        );
      }
    }
  }
}
