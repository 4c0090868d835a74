import { reason } from "../amqp/refusal.ts";
import type { Call } from "./call.ts";
import type { Channel } from "./channel.ts";
import type { Consumer } from "./consumer.ts";
import type { Lane } from "./lane.ts";
import { ATTACH_MS, ATTACH_RETRY_MS } from "./limits.ts";
import type { Node } from "./node.ts";

/** Keeps each of a channel's consumers running on every node that is not down. */
export class Consumers {
  /** Some consumer may be missing from some node. */
  incomplete = false;
  /** The channel has failed, so a consumer that has lost its lane stays off the node. */
  retired = false;
  readonly byTag = new Map<string, Consumer>();
  private readonly channel: Channel;
  /** `basic.consume` and `basic.cancel` calls that no node has answered yet. */
  private unanswered = 0;

  constructor(channel: Channel) {
    this.channel = channel;
  }

  get isSettled(): boolean {
    return this.unanswered === 0;
  }

  /** Adopts a consumer that the home has accepted. */
  add(consumer: Consumer): void {
    const { hub, client } = this.channel;
    this.byTag.set(consumer.tag, consumer);
    hub.queues.add(client.vhost, consumer);
    this.incomplete = true;
    this.attachEverywhere();
  }

  isAttached(node: Node): boolean {
    const lane = this.channel.lanes.get(node);
    return (
      // A client that does not read must not keep a node from joining.
      (this.unanswered === 0 || this.channel.client.linksPaused) &&
      [...this.byTag.values()].every(({ tag, state }) => state !== "active" || lane?.consumers.has(tag))
    );
  }

  attachEverywhere(): void {
    this.incomplete = false;
    if (this.retired || ![...this.byTag.values()].some(({ state }) => state === "active")) return;
    for (const node of this.channel.hub.nodes) {
      if (node.mode === "down") continue;
      const lane = this.channel.laneOn(node, false);
      if (lane) this.attachAll(lane);
      else this.incomplete = true;
    }
  }

  attachAll(lane: Lane): void {
    if (this.retired) return;
    for (const consumer of this.byTag.values()) {
      const present = lane.consumers.get(consumer.tag);
      if (consumer.state !== "active" || present === consumer) continue;
      const retryAtMs = consumer.failures?.get(lane.node)?.retryAtMs ?? 0;
      if (present || this.channel.hub.nowMs < retryAtMs) this.incomplete = true;
      else this.attach(lane, consumer);
    }
  }

  attach(lane: Lane, consumer: Consumer): Call {
    const { globalPrefetch } = this.channel.deliveries;
    lane.setQos(consumer.prefetch, consumer.beganUnderGlobal ? globalPrefetch : 0);
    lane.consumers.set(consumer.tag, consumer);
    this.unanswered++;
    const call = lane.call(consumer.method, ({ reply, refusal, decisive }) => {
      this.unanswered--;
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
    consumer.failures.set(node, { sinceMs, retryAtMs: hub.nowMs + ATTACH_RETRY_MS, text });
    this.incomplete = true;
  }

  /** A node says that the queue is gone. Only the home's word reaches the client; another's copy is restored. */
  cancelledBy(lane: Lane, tag: string): void {
    const consumer = lane.consumers.get(tag);
    if (!consumer) return;
    lane.forget(consumer);
    if (lane.node === this.channel.hub.home) this.cancelForClient(consumer);
    else this.failed(consumer, lane.node, "the node cancelled it");
  }

  private cancelForClient(consumer: Consumer): void {
    if (consumer.state !== "active") return;
    this.stop(consumer);
    this.end(consumer);
    if (this.channel.client.login!.can("consumer_cancel_notify")) {
      this.channel.reply({ name: "basic.cancel", consumerTag: consumer.tag, nowait: true });
    }
  }

  /** Cancels it on every node. */
  stop(consumer: Consumer): void {
    if (consumer.state !== "active") return;
    consumer.state = "stopping";
    for (const lane of this.channel.lanes.values()) {
      // RabbitMQ crashes the connection over a cancel that arrives before it has sent consume-ok.
      if (lane.consumers.get(consumer.tag) === consumer && !lane.awaits(consumer.method))
        this.cancelOn(lane, consumer);
    }
  }

  private cancelOn(lane: Lane, consumer: Consumer): void {
    this.unanswered++;
    lane.call({ name: "basic.cancel", consumerTag: consumer.tag, nowait: false }, () => {
      this.unanswered--;
      lane.forget(consumer);
    });
  }

  end(consumer: Consumer): void {
    const { hub, client, deliveries } = this.channel;
    consumer.state = "ended";
    this.byTag.delete(consumer.tag);
    hub.queues.remove(client.vhost, consumer);
    deliveries.unpark(consumer, "requeue");
    if (!client.consumes(consumer.queue)) client.owned.lastConsumerEnded(consumer.queue);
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
        return client.close(
          reason("CONNECTION_FORCED", `cannot resume a consumer on node ${node.name}: ${text}`),
        );
      }
    }
  }
}
