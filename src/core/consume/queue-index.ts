import type { ConsumingClient } from "./needs.ts";
import type { Consumer } from "./consumer.ts";

function keyOf(vhost: string, queue: string): string {
  return `${vhost.length} ${vhost}${queue}`;
}

/** What this proxy's clients have in common about a queue. */
export class QueueIndex {
  private readonly consumers = new Map<string, Set<Consumer>>();

  get size(): number {
    return this.consumers.size;
  }

  add(vhost: string, consumer: Consumer): void {
    const key = keyOf(vhost, consumer.queue);
    this.consumers.set(key, (this.consumers.get(key) ?? new Set<Consumer>()).add(consumer));
  }

  remove(vhost: string, consumer: Consumer): void {
    const key = keyOf(vhost, consumer.queue);
    const consumers = this.consumers.get(key);
    if (consumers?.delete(consumer) && consumers.size === 0) this.consumers.delete(key);
  }

  isConsumedBy(client: ConsumingClient, queue: string): boolean {
    for (const consumer of this.consumers.get(keyOf(client.vhost, queue)) ?? []) {
      if (consumer.channel.client === client) return true;
    }
    return false;
  }

  /** To a client, parked messages are still in the queue. */
  parked(vhost: string, queue: string): number {
    let count = 0;
    for (const consumer of this.consumers.get(keyOf(vhost, queue)) ?? []) count += consumer.parked.length;
    return count;
  }

  /** Discards the parked messages of a queue that was purged or deleted, and returns their number. */
  purgeParked(vhost: string, queue: string): number {
    const count = this.parked(vhost, queue);
    for (const consumer of this.consumers.get(keyOf(vhost, queue)) ?? []) {
      consumer.channel.deliveries.unpark(consumer, "ack");
    }
    return count;
  }
}
