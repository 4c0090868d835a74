/** What clients have been told, and the checks that it stays true. */

import { bindingKey, type Broker, type Message, type Witness } from "./broker.ts";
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
  readonly bound = new Map<string, Standing>();
  /** A client is changing it. */
  busy = false;
  /** Purges and deletes that have begun or ended, so that a publish can tell whether one overlapped it. */
  removals = 0;
  removing = false;
  /** A change of it got no answer, so that anything may yet become of it. */
  unknown = false;
  /** Confirmed into it, and neither delivered nor purged: by id, with the nodes that had each. */
  readonly owed = new Map<number, { atMs: number; holders: readonly Broker[] }>();
  /** Ready when it was purged or deleted. */
  readonly doomed = new Map<number, Removal>();
  readonly holders = new Map<number, Broker[]>();
  readonly received = new Set<number>();
  readonly handedOutAtMs = new Map<number, number>();

  constructor(
    readonly name: string,
    readonly exclusive = false,
  ) {}
}

interface Removal {
  readonly beganMs: number;
  answer?: Knowledge;
}

const idOf = ({ body }: Pick<Message, "body">) => body.readUInt32BE(0);

export class Ledger implements Witness {
  readonly queues = new Map<string, QueueFacts>();
  /** Users whose deletion was answered 2xx. */
  readonly revoked = new Map<string, Standing>();
  readonly counts = { routed: 0, purged: 0, revoked: 0, duplicated: 0 };
  reach!: Reach;
  brokers: readonly Broker[] = [];
  proxies: readonly Proxy[] = [];
  private readonly removals: Removal[] = [];
  private readonly confirmed = new Set<number>();
  private lastId = 0;

  constructor(private readonly timeline: Timeline) {}

  add(name: string, exclusive = false) {
    const queue = new QueueFacts(name, exclusive);
    this.queues.set(name, queue);
    return queue;
  }

  standing(by: Proxy, beganMs: number, has: (broker: Broker) => boolean): Standing {
    return { ...this.reach.answered(by, beganMs), takers: this.brokers.filter(has) };
  }

  enqueued(broker: Broker, name: string, message: Message) {
    const holders = this.queues.get(name)?.holders;
    holders?.set(idOf(message), [...(holders.get(idOf(message)) ?? []), broker]);
  }

  handedOut(_broker: Broker, name: string, message: Message) {
    const doomed = this.queues.get(name)?.doomed;
    this.queues.get(name)?.handedOutAtMs.set(idOf(message), this.timeline.nowMs);
    // It left the queue before the answer, as it may on one RabbitMQ.
    if (doomed && !doomed.get(idOf(message))?.answer) doomed.delete(idOf(message));
  }

  /** Returns the body, and what to call once it is confirmed. */
  publishing(proxy: Proxy, routingKey: string) {
    const [id, beganMs] = [++this.lastId, this.timeline.nowMs];
    const body = Buffer.alloc(4);
    body.writeUInt32BE(id);
    const targets = [...this.queues.values()]
      .filter((queue) => queue.bound.has(routingKey) && !queue.removing)
      .map((queue) => ({ queue, binding: queue.bound.get(routingKey)!, removals: queue.removals }));
    const confirmed = () => {
      this.confirmed.add(id);
      for (const { queue, binding, removals } of targets) {
        if (queue.bound.get(routingKey) !== binding || queue.removals !== removals || queue.unknown) continue;
        // An exclusive queue goes with its link.
        if (queue.exclusive && !this.reach.isQuietSince(binding.atMs)) continue;
        const holders = queue.holders.get(id);
        const promised = this.reach.knows(proxy, binding, beganMs) && this.isKept(binding);
        this.timeline.check(
          holders || !promised,
          `message ${id} for key ${routingKey} was confirmed by ${proxy.name}, and missed queue ${queue.name}`,
        );
        this.counts.routed++;
        if (holders && promised && !queue.exclusive && !queue.received.has(id))
          queue.owed.set(id, { atMs: beganMs, holders });
      }
    };
    return { body, confirmed };
  }

  /** Returns what to call once the purge or delete is answered. */
  removing(proxy: Proxy, queue: QueueFacts) {
    const removal: Removal = { beganMs: this.timeline.nowMs };
    const copies = this.brokers.flatMap(({ disk }) => disk.queues.get(queue.name) ?? []);
    const unacked = new Set(copies.flatMap((copy) => [...copy.unacked].map(idOf)));
    // A copy of one that is not yet confirmed may still be on its way.
    for (const id of copies.flatMap(({ ready }) => ready.map(idOf)))
      if (
        this.confirmed.has(id) &&
        !unacked.has(id) &&
        !queue.received.has(id) &&
        queue.holders.get(id)?.length === 1 &&
        !queue.doomed.has(id)
      )
        queue.doomed.set(id, removal);
    queue.owed.clear();
    queue.removals++;
    queue.removing = true;
    return () => {
      removal.answer = this.reach.answered(proxy, removal.beganMs);
      this.removals.push(removal);
      this.counts.purged += [...queue.doomed.values()].filter((each) => each === removal).length;
      queue.removals++;
      queue.removing = false;
    };
  }

  /** Called often, since a proxy that serves while it does not know of a removal makes its nodes keep their messages. */
  watch() {
    for (const removal of this.removals) {
      const { answer } = removal;
      const unaware = (proxy: Proxy) =>
        !proxy.process.dead && !this.reach.knows(proxy, answer!, this.timeline.nowMs);
      if (answer!.byAll && this.proxies.some(unaware)) removal.answer = { ...answer!, byAll: false };
    }
  }

  delivered(proxy: Proxy, name: string, body: Buffer) {
    const [id, queue] = [idOf({ body }), this.queues.get(name)!];
    if (queue.received.has(id)) this.counts.duplicated++;
    queue.received.add(id);
    queue.owed.delete(id);
    this.watch();
    const { answer, beganMs = 0 } = queue.doomed.get(id) ?? {};
    const restored = queue.holders
      .get(id)
      ?.some((broker) => this.reach.hasLostDisk(broker, beganMs - 20_000));
    const copied = queue.holders.get(id)?.length !== 1;
    // It was on its way to a consumer, and ready only because its node had died since.
    const wasFetched = queue.handedOutAtMs.get(id)! < beganMs;
    this.timeline.check(
      !answer?.byAll || restored || copied || wasFetched,
      `message ${id} was purged from ${name}, and ${proxy.name} delivered it`,
    );
  }

  loggedIn(proxy: Proxy, user: string, beganMs: number) {
    const removal = this.revoked.get(user);
    if (!removal || removal.atMs >= beganMs) return;
    const reachesIt = this.reach
      .since(proxy, beganMs)
      .some((broker) => removal.takers.includes(broker) && !this.reach.hasLostDisk(broker, removal.atMs));
    this.timeline.check(!reachesIt, `user ${user} was deleted, and ${proxy.name} let it in`);
  }

  /** Once all is healed and every node is up. */
  checkDefinitions() {
    for (const { name, disk } of this.brokers) {
      for (const queue of this.queues.values()) {
        if (queue.unknown || queue.exclusive) continue;
        const kept = queue.declared && this.isKept(queue.declared);
        this.timeline.check(!kept || disk.queues.has(queue.name), `node ${name} lacks queue ${queue.name}`);
        for (const [routingKey, binding] of queue.bound) {
          const key = bindingKey({ source: EXCHANGE, destination: queue.name, routingKey });
          this.timeline.check(
            !this.isKept(binding) || disk.bindings.has(key),
            `node ${name} lacks binding ${key}`,
          );
        }
      }
      for (const [user, removal] of this.revoked)
        this.timeline.check(
          !this.isKept(removal) || !disk.users.has(user),
          `node ${name} has user ${user} again`,
        );
    }
  }

  /** Once every queue has been read to its end. */
  checkMessages() {
    for (const { name, owed, unknown } of this.queues.values()) {
      for (const [id, { atMs, holders }] of unknown ? [] : owed) {
        const excused = holders.some((broker) => this.reach.hasLostDisk(broker, atMs));
        this.timeline.check(
          excused,
          `message ${id} was confirmed into ${name} on ${holders.map((each) => each.name).join()}, and is lost`,
        );
      }
    }
  }

  private isKept({ takers, written, atMs }: Standing) {
    return takers.some((broker) => written.includes(broker) && !this.reach.hasLostDisk(broker, atMs));
  }
}
