/** Modelled brokers that share their definitions and queues. A temporary queue lives on one, and dies with it. */

import { Broker, type Queue } from "./broker.ts";
import type { Timeline } from "./timeline.ts";

/** A broker hears of another's declare at most this late, and at once if it makes a change itself. */
export const LAG_MS = 60;
const NO_WITNESS = { enqueued() {}, handedOut() {} };

class Member extends Broker {
  readonly heardAtMs = new WeakMap<Queue, number>();

  override knows(queue: Queue) {
    return this.timeline.nowMs >= (this.heardAtMs.get(queue) ?? 0);
  }

  override declareQueue(...given: Parameters<Broker["declareQueue"]>) {
    const isNew = !this.disk.queues.has(given[0]);
    const queue = super.declareQueue(...given);
    const { random, nowMs } = this.timeline;
    for (const other of isNew ? (this.cluster as Member[]) : [])
      if (other !== this) other.heardAtMs.set(queue, nowMs + random.below(LAG_MS));
    return queue;
  }

  override deleteExchange(name: string) {
    for (const queue of this.disk.queues.values()) this.heardAtMs.delete(queue);
    super.deleteExchange(name);
  }

  override apply(queue: Queue, command: () => void) {
    // A quorum queue's log outlasts any one broker.
    if (this.process) return Broker.prototype.apply.call(this.cluster.at(-1)!, queue, command);
    command();
  }

  override kill() {
    const { process } = this;
    if (!process) return;
    for (const queue of this.disk.queues.values())
      if (queue.broker === this && (!queue.durable || queue.autoDelete)) this.deleteQueue(queue);
    for (const connection of this.connections) connection.closed();
    process.dead = true;
    this.process = undefined;
  }
}

/** The last of them has no address and is never killed: it keeps the quorum queues' logs. */
export function newCluster(timeline: Timeline, names: string[]): Broker[] {
  const members = [...names, "log"].map((name) => new Member(timeline, name, NO_WITNESS));
  for (const member of members) Object.assign(member, { cluster: members, disk: members[0].disk });
  return members.slice(0, -1);
}
