import { queueKey } from "../../support/queue-key.ts";
import type { Node } from "../upstream/node.ts";
import type { Consumer } from "./consumer.ts";
import { Lookout } from "./lookout.ts";
import type { ConsumeHub, ConsumingClient } from "./needs.ts";

/** What this proxy's clients have in common about a queue. */
export class QueueIndex {
  private readonly queues = new Map<string, { consumers: Set<Consumer>; lookout: Lookout }>();

  get size(): number {
    return this.queues.size;
  }

  add(vhost: string, consumer: Consumer, hub: ConsumeHub): void {
    const key = queueKey({ vhost, name: consumer.queue });
    if (!this.queues.has(key))
      this.queues.set(key, { consumers: new Set(), lookout: new Lookout(hub, consumer.queue) });
    this.queues.get(key)!.consumers.add(consumer);
  }

  remove(vhost: string, consumer: Consumer): void {
    const key = queueKey({ vhost, name: consumer.queue });
    const consumers = this.queues.get(key)?.consumers;
    if (consumers?.delete(consumer) && consumers.size === 0) this.queues.delete(key);
  }

  /** Oldest first. */
  consumersOf(vhost: string, queue: string): Consumer[] {
    return [...(this.queues.get(queueKey({ vhost, name: queue }))?.consumers ?? [])];
  }

  lookout(vhost: string, queue: string): Lookout | undefined {
    return this.queues.get(queueKey({ vhost, name: queue }))?.lookout;
  }

  isConsumedBy(client: ConsumingClient, queue: string): boolean {
    return this.consumersOf(client.vhost, queue).some(({ channel }) => channel.client === client);
  }

  /**
   * The consumers of an auto-delete queue cannot stand by in the proxy. If it has a single active consumer, they
   * take their seats in one order everywhere, so that each node chooses the same.
   */
  isNextInLine(consumer: Consumer, node: Node): boolean {
    const { hub, client } = consumer.channel;
    if (!hub.catalog.queue(client.vhost, consumer.queue)?.singleActive) return true;
    for (const earlier of this.consumersOf(client.vhost, consumer.queue)) {
      if (earlier === consumer) break;
      const isComing = earlier.state === "active" && earlier.channel.client.links.isComing(node);
      if (isComing && earlier.places.get(node)?.seat?.state !== "live") return false;
    }
    return true;
  }

  /** The home no longer had the queue at this time. Consumers that have no seat there would not hear of it. */
  deleted(vhost: string, queue: string, home: Node, atMs: number): void {
    for (const consumer of this.consumersOf(vhost, queue)) {
      if (consumer.isPinned || consumer.places.get(home)?.seat || consumer.startedAtMs > atMs) continue;
      if (consumer.isMoving || consumer.movedAtMs >= atMs) continue;
      const { consumers, hub } = consumer.channel;
      if (hub.isLone) consumers.queueGone(consumer.place(home), `no queue '${queue}'`);
      else consumers.cancelForClient(consumer);
    }
  }

  /** A queue's consumers as clients have them, from the counts of the nodes, of which none need have them all. */
  consumerCount(vhost: string, queue: string, counts: readonly [Node, number][]): number {
    const consumers = this.consumersOf(vhost, queue).filter(({ state }) => state === "active");
    const seatsLeft = (node: Node): number =>
      consumers
        .flatMap(({ isCounted, places }) => (isCounted && places.get(node)?.left) || [])
        .filter((seat) => seat.lingers).length;
    return Math.max(consumers.length, ...counts.map(([node, count]) => count - seatsLeft(node)));
  }

  /** To a client, parked messages are still in the queue. */
  parked(vhost: string, queue: string): number {
    let count = 0;
    for (const { parked, heldBack } of this.queues.get(queueKey({ vhost, name: queue }))?.consumers ?? [])
      count += parked.length + heldBack.length;
    return count;
  }

  /** Discards the parked messages of a queue that was purged or deleted, and returns their number. */
  purgeParked(vhost: string, queue: string): number {
    const count = this.parked(vhost, queue);
    for (const consumer of this.consumersOf(vhost, queue))
      consumer.channel.deliveries.unpark(consumer, "ack");
    return count;
  }
}
