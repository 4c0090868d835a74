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
}

export interface Queue {
  readonly name: string;
  readonly durable: boolean;
  readonly autoDelete: boolean;
  readonly owner?: BrokerConnection;
  ready: Message[];
  readonly unacked: Set<Message>;
  subscriptions: Subscription[];
}

export interface Binding {
  readonly source: string;
  readonly destination: string;
  readonly routingKey: string;
}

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
}

export class Broker {
  disk!: Disk;
  process: Process | undefined;
  alarm = false;
  /** As a busy quorum queue is. The broker then waits 250 ms, and answers a declare with two zeros. */
  isSlowToCount = (_queue: Queue) => false;
  readonly connections = new Set<BrokerConnection>();
  private ordinal = 0;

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

  declareQueue(name: string, durable: boolean, autoDelete: boolean, owner?: BrokerConnection) {
    const { queues } = this.disk;
    if (!queues.has(name)) {
      this.change(`makes queue ${name}`);
      queues.set(name, {
        name,
        durable,
        autoDelete,
        owner,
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

  /** Returns whether it reached a queue. */
  route(published: Pick<Message, "exchange" | "routingKey" | "properties" | "body">) {
    const { exchange, routingKey } = published;
    const { queues, exchanges, bindings } = this.disk;
    const names = new Set(exchange === "" && queues.has(routingKey) ? [routingKey] : []);
    const toAll = exchanges.get(exchange)?.type === "fanout";
    for (const binding of bindings.values())
      if (binding.source === exchange && (toAll || binding.routingKey === routingKey))
        names.add(binding.destination);
    for (const name of names) {
      const message = { ...published, ordinal: this.ordinal++, redelivered: false };
      queues.get(name)!.ready.push(message);
      this.witness.enqueued(this, name, message);
      this.dispatch(queues.get(name)!);
    }
    return names.size > 0;
  }

  dispatch(queue: Queue) {
    while (queue.ready.length > 0) {
      const index = queue.subscriptions.findIndex((each) => each.channel.hasCredit(each));
      if (index < 0) return;
      const [subscription] = queue.subscriptions.splice(index, 1);
      queue.subscriptions.push(subscription);
      subscription.channel.deliver(queue, subscription.noAck, subscription);
    }
  }

  change(what: string) {
    if (!what.includes("warren.")) this.timeline.note(`    node ${this.name} ${what}`);
  }
}
