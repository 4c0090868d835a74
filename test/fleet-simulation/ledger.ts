/** What clients have been told about queues and bindings, and the checks that it stays true. */

import { bindingKey, type Broker } from "./broker.ts";
import type { Custody } from "./custody.ts";
import type { Proxy } from "./proxy.ts";
import type { Knowledge, Reach } from "./reach.ts";
import type { Timeline } from "./timeline.ts";

export const EXCHANGE = "events";

/** A definition whose making was answered, and which no client has begun to remove since. */
export interface Standing extends Knowledge {
  readonly takers: readonly Broker[];
}

export class QueueFacts {
  declared: Standing | undefined;
  bound = new Map<string, Standing>();
  /** A client is changing it. */
  busy = false;
  /** Keys whose unbind got no answer. It may yet land, so they are not bound again. */
  readonly doubtfulKeys = new Set<string>();
  /** When its deletes that got no answer were awaited. */
  readonly doubtfulDeletes: { beganMs: number; endedMs: number }[] = [];

  constructor(
    readonly name: string,
    readonly exclusive = false,
  ) {}

  forget() {
    this.declared = undefined;
    this.bound = new Map();
  }
}

export class Ledger {
  readonly queues = new Map<string, QueueFacts>();
  readonly counts = { routed: 0 };
  private lastId = 0;

  constructor(
    private readonly timeline: Timeline,
    readonly custody: Custody,
    readonly reach: Reach,
    readonly brokers: readonly Broker[],
  ) {
    for (const broker of brokers) broker.deleted = (name, sentAtMs) => this.deleted(name, sentAtMs!);
  }

  add(name: string, exclusive = false) {
    const queue = new QueueFacts(name, exclusive);
    this.queues.set(name, queue);
    this.custody.track(name, { isTemporary: exclusive });
    return queue;
  }

  standing(by: Proxy, beganMs: number, has: (broker: Broker) => boolean): Standing {
    return { ...this.reach.answered(by, beganMs), takers: this.brokers.filter(has) };
  }

  private deleted(name: string, sentAtMs: number) {
    const queue = this.queues.get(name);
    const isLate = queue?.doubtfulDeletes.some(
      ({ beganMs, endedMs }) => beganMs <= sentAtMs && sentAtMs <= endedMs,
    );
    if (!isLate || !queue!.declared) return;
    this.timeline.excuse("definitions: a delete that got no answer landed after the next declare");
    queue!.forget();
  }

  /** Returns the body, and what to call once it is confirmed. Without a key it goes straight to a queue. */
  publishing(proxy: Proxy, routingKey?: string) {
    const { timeline, reach, custody } = this;
    const [id, beganMs] = [String(++this.lastId), timeline.nowMs];
    const taken = custody.publishing(proxy, id);
    const targets = [...this.queues.values()]
      .map((queue) => ({ queue, binding: queue.bound.get(routingKey!)! }))
      .filter(({ binding }) => binding);
    const confirmed = () => {
      taken();
      for (const { queue, binding } of targets) {
        if (queue.bound.get(routingKey!) !== binding) continue;
        this.counts.routed++;
        if (custody.entry(queue.name, id)) continue;
        if (queue.exclusive && reach.wasTroubled(binding.atMs))
          timeline.excuse("not routed: an exclusive queue went with its link");
        else if (!this.isKept(binding)) continue;
        else if (!reach.knows(proxy, binding, beganMs))
          timeline.excuse("not routed: the proxy was apart from the one that bound the queue");
        else
          timeline.check(
            false,
            `message ${id} for key ${routingKey} was confirmed by ${proxy.name}, and missed queue ${queue.name}`,
          );
      }
    };
    return { body: Buffer.from(id), confirmed };
  }

  /** Once all is healed and every node is up. */
  checkDefinitions() {
    for (const { name, disk } of this.brokers) {
      for (const queue of this.queues.values()) {
        if (queue.exclusive) continue;
        const lacks = queue.declared && !disk.queues.has(queue.name) && this.isKept(queue.declared);
        this.timeline.check(!lacks, `node ${name} lacks queue ${queue.name}`);
        for (const [routingKey, binding] of queue.bound) {
          const key = bindingKey({ source: EXCHANGE, destination: queue.name, routingKey });
          this.timeline.check(
            disk.bindings.has(key) || !this.isKept(binding),
            `node ${name} lacks binding ${key}`,
          );
        }
      }
    }
  }

  /** Asked only about one that is missing somewhere, so that an excuse is counted only where it is needed. */
  isKept({ takers, written, atMs }: Standing) {
    const sure = takers.filter((broker) => written.includes(broker));
    if (sure.some((broker) => !this.reach.hasLostDisk(broker, atMs))) return true;
    return !this.timeline.excuse(
      sure.length > 0
        ? "definitions: every node that took one lost its disk"
        : "definitions: one was made while its proxy had no node for sure",
    );
  }
}
