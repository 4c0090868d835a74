/** RabbitMQ's statistics are seconds old, so for a while they show a carried queue's messages on neither node, or on both. */

import type { QueueName } from "../../core/layout.ts";
import { queueKey } from "../../support/queue-key.ts";
import { byVhost, type Site } from "./site.ts";

/** A queue reports every 5 s, and the management API takes as long again to show that. */
const STATISTICS_LAG_MS = 15_000;

export interface Recounted {
  ready: number;
  consumers: number;
  /** Messages that are between the nodes are then not counted. */
  readonly isBeingCarried: boolean;
}

export class Recount {
  readonly #site: Site;
  readonly #carriedAtMs = new Map<string, number>();
  #carrying = new Set<string>();

  constructor(site: Site) {
    this.#site = site;
  }

  /** Told of every change of the layout. */
  follow(carrying: readonly QueueName[]): void {
    for (const key of this.#carriedAtMs.keys()) if (!this.#lags(key)) this.#carriedAtMs.delete(key);
    for (const key of this.#carrying) this.#carriedAtMs.set(key, this.#site.nowMs());
    this.#carrying = new Set(carrying.map(queueKey));
  }

  /** The sums over these nodes, in the order of `queues`, for those whose statistics a carry has outdated. */
  async count(nodes: readonly string[], queues: readonly QueueName[]): Promise<(Recounted | undefined)[]> {
    const lagging = queues.filter((queue) => this.#lags(queueKey(queue)));
    const sums = new Map<string, Recounted>(
      lagging
        .map(queueKey)
        .map((key) => [key, { ready: 0, consumers: 0, isBeingCarried: this.#carrying.has(key) }]),
    );
    for (const [vhost, names] of byVhost(lagging)) {
      const counts = await Promise.all(nodes.map((node) => this.#site.ask(node, vhost, names)));
      for (const [name, { ready, consumers }] of counts.flatMap((each) => [...each])) {
        const sum = sums.get(queueKey({ vhost, name }))!;
        sum.ready += ready;
        sum.consumers += consumers;
      }
    }
    return queues.map((queue) => sums.get(queueKey(queue)));
  }

  #lags(key: string): boolean {
    const sinceMs = this.#site.nowMs() - (this.#carriedAtMs.get(key) ?? -Infinity);
    return this.#carrying.has(key) || sinceMs < STATISTICS_LAG_MS;
  }
}
