import { passiveDeclare } from "../../amqp/passive.ts";
import { reason } from "../../amqp/refusal.ts";
import { toText } from "../../amqp/text.ts";
import type { Call } from "../upstream/call.ts";
import type { ConsumingChannel } from "./needs.ts";
import type { Consumer, Failure } from "./consumer.ts";
import type { Lane } from "../upstream/lane.ts";
import { LaneConsumers } from "./lane-consumers.ts";
import { ATTACH_MS, ATTACH_RETRY_MS } from "../limits.ts";
import type { Node } from "../upstream/node.ts";

/** Keeps each of a channel's consumers running on every node that is not down. */
export class Consumers {
  /** Some consumer may be missing from some node. */
  incomplete = false;
  /** The channel has failed, so a consumer that has lost its lane stays off the node. */
  retired = false;
  readonly byTag = new Map<string, Consumer>();
  private readonly byLane = new WeakMap<Lane, LaneConsumers>();
  private readonly channel: ConsumingChannel;

  constructor(channel: ConsumingChannel) {
    this.channel = channel;
  }

  on(lane: Lane): LaneConsumers {
    let consumers = this.byLane.get(lane);
    if (!consumers) this.byLane.set(lane, (consumers = new LaneConsumers()));
    return consumers;
  }

  /** Adopts a consumer that the home has accepted. */
  add(consumer: Consumer): void {
    const { hub, client, lanes } = this.channel;
    this.byTag.set(consumer.tag, consumer);
    hub.queues.add(client.vhost, consumer);
    for (const lane of lanes.values()) this.attachIfDue(lane, consumer);
    if (lanes.size < hub.reachableCount) this.attachEverywhere();
  }

  /** It does not wait for `consume-ok`: one stuck queue or unread link must not keep a node from joining. */
  isAttached(node: Node): boolean {
    const lane = this.channel.lanes.get(node);
    return [...this.byTag.values()].every(
      ({ tag, state }) => state !== "active" || (lane && this.on(lane).has(tag)),
    );
  }

  attachEverywhere(): void {
    this.incomplete = false;
    if (
      this.retired ||
      !this.channel.writable ||
      ![...this.byTag.values()].some(({ state }) => state === "active")
    )
      return;
    for (const node of this.channel.hub.nodes) {
      if (node.mode === "down") continue;
      const lane = this.channel.laneOn(node, false);
      if (lane) this.attachAll(lane);
      else this.incomplete = true;
    }
  }

  attachAll(lane: Lane): void {
    for (const consumer of this.byTag.values()) this.attachIfDue(lane, consumer);
  }

  private attachIfDue(lane: Lane, consumer: Consumer): void {
    const present = this.on(lane).get(consumer.tag);
    if (this.retired || !this.channel.writable || consumer.state !== "active" || present === consumer) return;
    const failure = consumer.failures?.get(lane.node);
    if (!present && (!failure || failure.queueSeen)) return void this.attach(lane, consumer);
    this.incomplete = true;
    if (failure && this.channel.hub.nowMs >= failure.retryAtMs) this.lookForQueue(lane, consumer, failure);
  }

  /** Another refusal would close the lane under the channel's other consumers, so a retry looks first. */
  private lookForQueue({ link, node }: Lane, consumer: Consumer, failure: Failure): void {
    const { hub } = this.channel;
    const waker = { wake: (): void => this.channel.wake() };
    const side = link.openLane(0xffff, waker);
    if (!side) return;
    failure.retryAtMs = Infinity;
    side.call(passiveDeclare(consumer.queue), ({ reply, refusal }) => {
      side.close(waker);
      failure.retryAtMs = hub.nowMs + ATTACH_RETRY_MS;
      failure.queueSeen =
        reply?.name === "queue.declare-ok" && !(consumer.method.exclusive && reply.consumerCount > 0);
      if (refusal?.replyCode !== 404) return;
      if (node === hub.home) this.cancelForClient(consumer);
      else hub.disagree(node, `it lacks a queue that a client consumes: ${toText(refusal.replyText)}`);
    });
  }

  attach(lane: Lane, consumer: Consumer): Call {
    const { globalPrefetch } = this.channel.deliveries;
    lane.setQos(consumer.prefetch, consumer.beganUnderGlobal ? globalPrefetch : 0);
    this.on(lane).set(consumer.tag, consumer);
    consumer.startingOn.push(lane);
    const call = lane.call(consumer.method, ({ reply, refusal, decisive }) => {
      consumer.startingOn = consumer.startingOn.filter((other) => other !== lane);
      if (reply) consumer.failures?.delete(lane.node);
      if (reply && consumer.state !== "active") this.cancelOn(lane, consumer);
      if (!refusal || decisive) return;
      if (refusal.replyCode === 404 && lane.node === this.channel.hub.home) this.cancelForClient(consumer);
      else this.failed(consumer, lane.node, refusal.replyText);
    });
    lane.setGlobalQos(globalPrefetch);
    return call;
  }

  private failed(consumer: Consumer, node: Node, text: string): void {
    if (consumer.state !== "active") return;
    const { hub } = this.channel;
    consumer.failures ??= new Map();
    const sinceMs = consumer.failures.get(node)?.sinceMs ?? hub.nowMs;
    const retryAtMs = hub.nowMs + Math.max(ATTACH_RETRY_MS, hub.nowMs - sinceMs);
    consumer.failures.set(node, { sinceMs, retryAtMs, text, queueSeen: false });
    this.incomplete = true;
  }

  /** A node says that the queue is gone. Only the home's word reaches the client; another's copy is restored. */
  cancelledBy(lane: Lane, tag: string): void {
    const consumer = this.on(lane).get(tag);
    if (!consumer) return;
    this.on(lane).forget(consumer);
    if (lane.node === this.channel.hub.home) this.cancelForClient(consumer);
    else this.failed(consumer, lane.node, "the node cancelled it");
  }

  private cancelForClient(consumer: Consumer): void {
    if (consumer.state !== "active") return;
    this.stop(consumer);
    this.end(consumer);
    if (this.channel.client.can("consumer_cancel_notify")) {
      this.channel.reply({ name: "basic.cancel", consumerTag: consumer.tag, nowait: true });
    }
  }

  /** Cancels it on every node. */
  stop(consumer: Consumer): void {
    if (consumer.state !== "active") return;
    consumer.state = "stopping";
    for (const lane of this.channel.lanes.values()) {
      // RabbitMQ crashes the connection over a cancel that arrives before it has sent consume-ok.
      if (this.on(lane).get(consumer.tag) === consumer && !consumer.startingOn.includes(lane))
        this.cancelOn(lane, consumer);
    }
  }

  private cancelOn(lane: Lane, consumer: Consumer): void {
    lane.call({ name: "basic.cancel", consumerTag: consumer.tag, nowait: false }, () =>
      this.on(lane).forget(consumer),
    );
  }

  /**
   * Whether a stopped consumer must wait for a node. What a blocked one sends later is requeued, but under
   * `no_ack` it would be lost.
   */
  mayStillDeliver(consumer: Consumer): boolean {
    for (const lane of this.channel.lanes.values()) {
      const { link } = lane;
      if (this.on(lane).get(consumer.tag) !== consumer) continue;
      if (link.blocked !== undefined && !consumer.noAck && link.node !== this.channel.hub.home) continue;
      link.awaited();
      return true;
    }
    return false;
  }

  end(consumer: Consumer): void {
    const { hub, client, deliveries } = this.channel;
    consumer.state = "ended";
    this.byTag.delete(consumer.tag);
    hub.queues.remove(client.vhost, consumer);
    deliveries.unpark(consumer, "requeue");
    client.consumerEnded(consumer.queue);
  }

  fleetChanged(failed: readonly Node[]): void {
    this.incomplete = true;
    for (const consumer of this.byTag.values()) for (const node of failed) consumer.failures?.delete(node);
  }

  /** Closes a client whose consumer a node keeps refusing: it must not be silently left out. */
  checkDeadlines(): void {
    const { hub, client } = this.channel;
    for (const consumer of this.byTag.values()) {
      for (const [node, { sinceMs, text }] of consumer.failures ?? []) {
        if (hub.nowMs - sinceMs < ATTACH_MS) continue;
        return client.dismiss(
          reason("CONNECTION_FORCED", `cannot resume a consumer on node ${node.name}: ${text}`),
        );
      }
    }
  }
}
