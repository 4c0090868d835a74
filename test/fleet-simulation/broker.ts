/** One modelled RabbitMQ: its definitions and messages, and what a kill or a lost disk does to them. */

import { BrokerConnection, type BrokerChannel } from "./broker-amqp.ts";
import type { Transport } from "../../src/core/host.ts";
import { Process, type Timeline } from "./timeline.ts";

export const ADMIN = { username: "warren", password: "secret" };

export interface Message {
  readonly exchange: string;
  readonly routingKey: string;
  readonly properties: Buffer;
  readonly body: Buffer;
  readonly ordinal: number;
  redelivered: boolean;
}

export interface Subscription {
  readonly channel: BrokerChannel;
  readonly tag: string;
  readonly queue: Queue;
  readonly noAck: boolean;
  readonly prefetch: number;
  unacked: number;
  /** Its channel has forgotten it, though its queue may not have yet. */
  isCancelled?: boolean;
}

export interface Queue {
  readonly name: string;
  readonly durable: boolean;
  readonly autoDelete: boolean;
  readonly owner?: BrokerConnection;
  readonly arguments: Record<string, unknown>;
  ready: Message[];
  readonly unacked: Set<Message>;
  subscriptions: Subscription[];
}

export interface Binding {
  readonly source: string;
  readonly destination: string;
  readonly routingKey: string;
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
  permitted = new Set([ADMIN.username]);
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
    copy.permitted = new Set(this.permitted);
    copy.parameters = new Map(this.parameters);
    return copy;
  }
}

/** Hears what brokers do with messages. */
export interface Witness {
  enqueued(broker: Broker, queue: string, message: Message): void;
  handedOut(broker: Broker, queue: string, message: Message): void;
  crossedCancel?(queue: string, message: Message): void;
}

export class Broker {
  disk!: Disk;
  process: Process | undefined;
  alarm = false;
  /** Whether it is a RabbitMQ 4 whose queues are quorum queues by default. */
  defaultsToQuorum = false;
  /** As a busy quorum queue is. The broker then waits 250 ms, and answers a declare with two zeros. */
  isSlowToCount = (_queue: Queue) => false;
  readonly connections = new Set<BrokerConnection>();
  private ordinal = 0;
  private readonly appliedAtMs = new WeakMap<Queue, number>();

  constructor(
    readonly timeline: Timeline,
    readonly name: string,
    readonly witness: Witness,
  ) {
    this.wipe();
    this.start();
  }

  start() {
    this.process = new Process(this.timeline);
  }

  kill() {
    if (!this.process) return;
    this.process.dead = true;
    this.process = undefined;
    this.alarm = false;
    this.disk = this.disk.copy();
    for (const connection of this.connections) connection.transport.end();
    this.connections.clear();
  }

  wipe() {
    this.disk = new Disk();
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

  deleteQueue(queue: Queue) {
    this.change(`deletes queue ${queue.name} with ${queue.ready.length}`);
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
  route(published: Pick<Message, "exchange" | "routingKey" | "properties" | "body">, taken = () => {}) {
    const { exchange, routingKey } = published;
    const { queues, exchanges, bindings } = this.disk;
    const names = new Set(exchange === "" && queues.has(routingKey) ? [routingKey] : []);
    const toAll = exchanges.get(exchange)?.type === "fanout";
    for (const binding of bindings.values())
      if (binding.source === exchange && (toAll || binding.routingKey === routingKey))
        names.add(binding.destination);
    let left = names.size;
    for (const name of names) {
      const queue = queues.get(name)!;
      this.apply(queue, () => {
        const message = { ...published, ordinal: this.ordinal++, redelivered: false };
        queue.ready.push(message);
        this.witness.enqueued(this, name, message);
        this.dispatch(queue);
        if (--left === 0) taken();
      });
    }
    return names.size > 0;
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
      queue.ready.push({ ...message, ordinal: this.ordinal++, redelivered: true });
      this.dispatch(queue);
    });
  }

  change(what: string) {
    if (!what.includes("warren.")) this.timeline.note(`    node ${this.name} ${what}`);
  }
}
