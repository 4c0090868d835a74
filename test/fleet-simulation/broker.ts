/** One modelled RabbitMQ: its definitions and messages, and what a kill or a lost disk does to them. */

import { BrokerConnection, type BrokerChannel } from "./broker-amqp.ts";
import type { Transport } from "../../src/core/host.ts";
import { withDeath } from "./dead-letter.ts";
import { nameOf, qualify, vhostOf } from "./names.ts";
import { Process, type Timeline } from "./timeline.ts";

export const ADMIN = { username: "warren", password: "secret" };
export const ALL = { configure: ".*", write: ".*", read: ".*" };
const DEFAULT_DELIVERY_LIMIT = 20;

export interface Message {
  readonly exchange: string;
  readonly routingKey: string;
  readonly properties: Buffer;
  readonly body: Buffer;
  readonly ordinal: number;
  readonly atMs: number;
  redelivered: boolean;
  returns: number;
}

export interface Subscription {
  readonly channel: BrokerChannel;
  readonly tag: string;
  readonly queue: Queue;
  readonly noAck: boolean;
  readonly prefetch: number;
  /** When it was asked for. */
  readonly sentAtMs: number;
  unacked: number;
  /** Its channel has forgotten it, though its queue may not have yet. */
  isCancelled?: boolean;
}

export interface Queue {
  readonly name: string;
  readonly durable: boolean;
  readonly autoDelete: boolean;
  readonly owner?: BrokerConnection;
  /** The one that it was declared through. */
  readonly broker: Broker;
  readonly arguments: Record<string, unknown>;
  ready: Message[];
  readonly unacked: Set<Message>;
  subscriptions: Subscription[];
}

export interface Binding {
  readonly source: string;
  readonly destination: string;
  readonly routingKey: string;
  /** It has `x-match: any`. */
  readonly wantsAny?: true;
}

export const typeOf = (queue: Queue) => queue.arguments["x-queue-type"] ?? "classic";

export const bindingKey = ({ source, destination, routingKey }: Binding) =>
  `${source} ${destination} ${routingKey}`;

class Disk {
  queues = new Map<string, Queue>();
  exchanges = new Map<string, { type: string; durable: boolean; autoDelete: boolean }>();
  bindings = new Map<string, Binding>();
  /** Each user's password hash, which here is the password. */
  users = new Map([[ADMIN.username, ADMIN.password]]);
  vhosts = new Set(["/"]);
  /** By the user's name, qualified. */
  permissions = new Map([[ADMIN.username, ALL]]);
  /** Operator policies, by qualified name. */
  policies = new Map<string, { pattern: string; priority?: number; definition: Record<string, unknown> }>();
  /** As JSON. */
  parameters = new Map<string, string>();

  /** What a start from it would find. */
  copy() {
    const copy = new Disk();
    for (const queue of this.queues.values()) {
      if (!queue.durable || queue.owner) continue;
      const ready = [...queue.unacked, ...queue.ready].map((message) => ({ ...message, redelivered: true }));
      ready.sort((a, b) => a.ordinal - b.ordinal);
      copy.queues.set(queue.name, { ...queue, ready, unacked: new Set(), subscriptions: [] });
    }
    copy.exchanges = new Map([...this.exchanges].filter(([, { durable }]) => durable));
    copy.bindings = new Map(
      [...this.bindings].filter(
        ([, each]) => copy.queues.has(each.destination) && copy.exchanges.has(each.source),
      ),
    );
    copy.users = new Map(this.users);
    copy.vhosts = new Set(this.vhosts);
    copy.permissions = new Map(this.permissions);
    copy.policies = new Map(this.policies);
    copy.parameters = new Map(this.parameters);
    return copy;
  }
}

export type Arrival = "published" | "carried" | "dead-lettered";
export type Ending =
  | "acked"
  | "acked by a carry"
  | "rejected"
  | "sent with no_ack"
  | "purged"
  | "deleted"
  | "expired"
  | "over its delivery limit"
  | "lost with the disk";

/** Hears what brokers do with messages. `sentAtMs` is when the request that did it left its proxy. */
export interface Witness {
  enqueued(broker: Broker, queue: string, message: Message, how: Arrival): void;
  handedOut(broker: Broker, queue: string, message: Message, toCarry: boolean): void;
  returned?(broker: Broker, queue: string, message: Message): void;
  removed?(broker: Broker, queue: string, message: Message, how: Ending, sentAtMs?: number): void;
  crossedCancel?(queue: string, message: Message): void;
}

export class Broker {
  disk = new Disk();
  process: Process | undefined;
  alarm = false;
  /** Whether it is a RabbitMQ 4 whose queues are quorum queues by default. */
  defaultsToQuorum = false;
  /** As a busy quorum queue is. The broker then waits 250 ms, and answers a declare with two zeros. */
  isSlowToCount = (_queue: Queue) => false;
  maxBodyBytes = Infinity;
  /** Told of each queue that is deleted, and of when that was asked for. */
  deleted = (_queue: string, _sentAtMs: number | undefined) => {};
  readonly connections = new Set<BrokerConnection>();
  /** The brokers of its cluster, itself included. */
  cluster: Broker[] = [this];
  ordinals = 0;
  private readonly appliedAtMs = new WeakMap<Queue, number>();

  constructor(
    readonly timeline: Timeline,
    readonly name: string,
    readonly witness: Witness,
  ) {
    this.wipe();
    this.start();
  }

  private nextOrdinal() {
    return this.cluster[0].ordinals++;
  }

  /** Whether it has heard of a queue that was declared through another broker of its cluster. */
  knows(_queue: Queue) {
    return true;
  }

  start() {
    this.process = new Process(this.timeline);
    for (const queue of this.disk.queues.values())
      for (const message of queue.ready) this.time(queue, message);
  }

  kill() {
    if (!this.process) return;
    this.process.dead = true;
    this.process = undefined;
    this.alarm = false;
    for (const { name, unacked } of this.disk.queues.values())
      for (const message of unacked) this.witness.returned?.(this, name, message);
    this.disk = this.disk.copy();
    for (const connection of this.connections) connection.transport.end();
    this.connections.clear();
  }

  /** While it is killed. */
  replaceDisk(disk: Disk) {
    for (const queue of this.disk.queues.values()) this.end(queue, queue.ready, "lost with the disk");
    this.disk = disk;
  }

  wipe() {
    this.replaceDisk(new Disk());
    this.disk.parameters.set(
      "internal_cluster_id",
      JSON.stringify(`cluster-${this.timeline.random.below(1e9)}`),
    );
  }

  setAlarm(alarm: boolean) {
    this.alarm = alarm;
    if (!alarm) for (const connection of this.connections) connection.unblock();
  }

  accept(transport: Transport) {
    return new BrokerConnection(this, transport);
  }

  declareQueue(name: string, durable: boolean, autoDelete: boolean, owner?: BrokerConnection, given = {}) {
    const { queues } = this.disk;
    if (!queues.has(name)) {
      this.change(`makes queue ${name}`);
      queues.set(name, {
        name,
        durable,
        autoDelete,
        owner,
        broker: this,
        arguments: {
          ...(this.defaultsToQuorum && {
            "x-queue-type": durable && !autoDelete && !owner ? "quorum" : "classic",
          }),
          ...given,
        },
        ready: [],
        unacked: new Set(),
        subscriptions: [],
      });
    }
    return queues.get(name)!;
  }

  end(queue: Queue, messages: Iterable<Message>, how: Ending, sentAtMs?: number) {
    for (const message of messages) this.witness.removed?.(this, queue.name, message, how, sentAtMs);
  }

  purge(queue: Queue, sentAtMs: number) {
    const messages = queue.ready.splice(0);
    this.change(`purges ${messages.length} from ${queue.name}`);
    this.end(queue, messages, "purged", sentAtMs);
    return messages.length;
  }

  deleteVhost(vhost: string, sentAtMs: number) {
    const { queues, exchanges, permissions, policies, vhosts } = this.disk;
    this.change(`deletes vhost ${vhost}`);
    for (const connection of this.connections)
      if (connection.vhost === vhost) connection.refuse(320, `CONNECTION_FORCED - vhost '${vhost}' is down`);
    for (const queue of queues.values()) if (vhostOf(queue.name) === vhost) this.deleteQueue(queue, sentAtMs);
    for (const table of [exchanges, permissions, policies])
      for (const name of table.keys()) if (vhostOf(name) === vhost) table.delete(name);
    return vhosts.delete(vhost);
  }

  deleteQueue(queue: Queue, sentAtMs?: number) {
    if (this.disk.queues.get(queue.name) !== queue) return;
    this.change(`deletes queue ${queue.name} with ${queue.ready.length}`);
    this.end(queue, [...queue.ready.splice(0), ...queue.unacked], "deleted", sentAtMs);
    queue.unacked.clear();
    this.deleted(queue.name, sentAtMs);
    this.disk.queues.delete(queue.name);
    for (const binding of this.disk.bindings.values())
      if (binding.destination === queue.name) this.unbind(binding);
    for (const subscription of queue.subscriptions) subscription.channel.cancelled(subscription);
    queue.subscriptions = [];
  }

  deleteExchange(name: string) {
    this.disk.exchanges.delete(name);
    for (const binding of this.disk.bindings.values()) if (binding.source === name) this.unbind(binding);
  }

  /** False if an end of it is missing. */
  bind(binding: Binding) {
    const { queues, exchanges, bindings } = this.disk;
    if (!queues.has(binding.destination) || !exchanges.has(binding.source)) return false;
    if (!bindings.has(bindingKey(binding))) this.change(`binds ${bindingKey(binding)}`);
    bindings.set(bindingKey(binding), binding);
    return true;
  }

  unbind(binding: Binding) {
    const { bindings, exchanges } = this.disk;
    if (!bindings.delete(bindingKey(binding))) return;
    this.change(`unbinds ${bindingKey(binding)}`);
    const used = [...bindings.values()].some(({ source }) => source === binding.source);
    if (!used && exchanges.get(binding.source)?.autoDelete) exchanges.delete(binding.source);
  }

  /** A quorum queue takes each command through its log: in order, and now and then after a stall. */
  apply(queue: Queue, command: () => void) {
    if (typeOf(queue) !== "quorum") return command();
    const { random, nowMs } = this.timeline;
    const lagMs = 1 + random.below(random.chance(0.02) ? 300 : 5);
    const atMs = Math.max(nowMs + lagMs, (this.appliedAtMs.get(queue) ?? 0) + 1e-3);
    this.appliedAtMs.set(queue, atMs);
    this.process!.clock.after(atMs - nowMs, command);
  }

  /** Returns whether it reaches a queue. `taken` is called once each has it. */
  route(
    published: Pick<Message, "exchange" | "routingKey" | "properties" | "body">,
    taken = () => {},
    how: Arrival = "published",
  ) {
    const { exchange, routingKey } = published;
    const { queues, exchanges, bindings } = this.disk;
    const named = qualify(vhostOf(exchange), routingKey);
    const names = new Set(nameOf(exchange) === "" && queues.has(named) ? [named] : []);
    const type = exchanges.get(exchange)?.type;
    // A headers exchange is modelled only for bindings that name no header.
    const matches = (binding: Binding) =>
      type === "headers" ? !binding.wantsAny : type === "fanout" || binding.routingKey === routingKey;
    for (const binding of bindings.values())
      if (binding.source === exchange && matches(binding)) names.add(binding.destination);
    for (const name of names) if (!this.knows(queues.get(name)!)) names.delete(name);
    let left = names.size;
    for (const name of names) {
      const queue = queues.get(name)!;
      this.apply(queue, () => {
        const message = {
          ...published,
          ordinal: this.nextOrdinal(),
          atMs: this.timeline.nowMs,
          redelivered: false,
          returns: 0,
        };
        queue.ready.push(message);
        this.witness.enqueued(this, name, message, how);
        this.time(queue, message);
        this.dispatch(queue);
        if (--left === 0) taken();
      });
    }
    return names.size > 0;
  }

  /** Has it expire and be dead-lettered, if it is then ready. */
  private time(queue: Queue, message: Message) {
    const ttlMs = queue.arguments["x-message-ttl"] as number | undefined;
    if (ttlMs === undefined) return;
    this.process!.clock.after(message.atMs + ttlMs - this.timeline.nowMs, () => {
      if (!queue.ready.includes(message)) return;
      this.end(queue, queue.ready.splice(queue.ready.indexOf(message), 1), "expired");
      const letter = {
        exchange: qualify(vhostOf(queue.name), queue.arguments["x-dead-letter-exchange"] as string),
        routingKey: queue.arguments["x-dead-letter-routing-key"] as string,
        properties: withDeath(message, nameOf(queue.name), this.timeline.nowMs),
        body: message.body,
      };
      this.route(letter, undefined, "dead-lettered");
    });
  }

  /** The definition of the operator policy that governs it. */
  policyOf({ name }: Queue) {
    const matching = [...this.disk.policies]
      .filter(
        ([key, { pattern }]) => vhostOf(key) === vhostOf(name) && new RegExp(pattern).test(nameOf(name)),
      )
      .sort(([, a], [, b]) => (b.priority ?? 0) - (a.priority ?? 0));
    return matching[0]?.[1].definition ?? {};
  }

  private deliveryLimit(queue: Queue) {
    if (typeOf(queue) !== "quorum") return Infinity;
    const limits = [queue.arguments["x-delivery-limit"], this.policyOf(queue)["delivery-limit"]].filter(
      (limit) => typeof limit === "number",
    );
    if (limits.length === 0 && this.defaultsToQuorum) return DEFAULT_DELIVERY_LIMIT;
    return Math.min(...limits.filter((limit) => limit >= 0));
  }

  /** Puts a message that was unacked back in its place. */
  requeue(queue: Queue, message: Message) {
    this.witness.returned?.(this, queue.name, message);
    if (++message.returns > this.deliveryLimit(queue))
      return this.end(queue, [message], "over its delivery limit");
    message.redelivered = true;
    queue.ready = [...queue.ready, message].sort((a, b) => a.ordinal - b.ordinal);
    this.time(queue, message);
  }

  dispatch(queue: Queue) {
    while (queue.ready.length > 0) {
      const index = queue.subscriptions.findIndex((each) => each.channel.hasCredit(each));
      if (index < 0) return;
      const [subscription] = queue.subscriptions.splice(index, 1);
      queue.subscriptions.push(subscription);
      if (!subscription.isCancelled) subscription.channel.deliver(queue, subscription.noAck, subscription);
      else this.cross(queue, subscription);
    }
  }

  /** A delivery that crosses a cancel is requeued, which without a delivery limit means to the back. */
  private cross(queue: Queue, subscription: Subscription) {
    const message = queue.ready.shift()!;
    this.change(`requeues what crossed a cancel on ${queue.name}`);
    this.witness.crossedCancel?.(queue.name, message);
    queue.unacked.add(message);
    subscription.unacked++;
    this.apply(queue, () => {
      queue.unacked.delete(message);
      const isLimited = this.deliveryLimit(queue) < Infinity;
      this.requeue(queue, isLimited ? message : { ...message, ordinal: this.nextOrdinal() });
      this.dispatch(queue);
    });
  }

  change(what: string) {
    if (!what.includes("warren.")) this.timeline.note(`    node ${this.name} ${what}`);
  }
}
