/** Picks a program's next step: mostly something valid, and often enough something that is not. */

import { EMPTY, type Method } from "../../src/amqp/methods.ts";
import { encodeTable, type Field, stringField, TRUE } from "../../src/amqp/tables.ts";
import { encodeProperties } from "../support/messages.ts";
import type { Random } from "../support/random.ts";

export interface Step {
  method: Method;
  content?: { properties: Buffer; body: Buffer };
}

/** What a channel has seen, the same on both sides for as long as they agree. */
export interface ChannelView {
  tags: number[];
  consumers: string[];
  /** Consumers that it began and has not cancelled, those that the broker named included. */
  running: number;
  /** By consumer tag. */
  queues?: Record<string, string>;
  /** It has had a global prefetch, for which its consumers' queues compete. */
  sharesCredit?: boolean;
  /** Some of its tags may be of messages that take no ack. */
  usesNoAck?: boolean;
  /** It has had one on a real queue. */
  hasNoAckConsumer?: boolean;
  mode?: "confirm" | "tx";
  /** Warren routes at the commit, so nothing else may happen until then. */
  uncommitted?: boolean;
  /** A direct reply-to address that was delivered here. */
  hasReplyAddress: boolean;
}

/** Stands for the direct reply-to address that the channel last received, which differs on each side. */
export const REPLY_ADDRESS = "<reply address>";
const REPLY_QUEUE = "amq.rabbitmq.reply-to";
const integer = (value: number): Field => ({ type: "I", value: Buffer.from([0, 0, 0, value]) });

/** What a closing connection requeues, its own `no_ack` consumer may or may not swallow, so the two never meet. */
const isNeverAcked = (queue: string) => /\.caf/.test(queue);

/** A connection's channels end in no fixed order, so before a step like this its others are closed. */
export function mayEndConnection(method: Method, view: ChannelView) {
  if (method.name === "basic.consume") return view.consumers.includes(method.consumerTag);
  if (method.name === "basic.qos") return method.prefetchSize > 0;
  if (method.name === "basic.recover") return !method.requeue;
  if (method.name === "exchange.declare") return !["direct", "fanout", "topic"].includes(method.type);
  return ["connection.close", "channel.open", "channel.flow", "basic.qos-ok"].includes(method.name);
}

/** Keeps a view in step with what is sent on its channel. */
export function noteSent(view: ChannelView, { method, content }: Step) {
  if ("noAck" in method && method.noAck) view.usesNoAck = true;
  if (method.name === "confirm.select") view.mode = "confirm";
  if (view.mode === "tx" && /publish|commit|rollback/.test(method.name))
    view.uncommitted = content !== undefined;
  if (method.name === "tx.select") view.mode = "tx";
  if (method.name === "basic.consume" && method.consumerTag) view.consumers.push(method.consumerTag);
  if (method.name === "basic.consume") view.running++;
  if (method.name === "basic.consume") view.queues = { ...view.queues, [method.consumerTag]: method.queue };
  if (method.name === "basic.consume" && method.noAck && method.queue !== REPLY_QUEUE)
    view.hasNoAckConsumer = true;
  if (method.name === "basic.qos" && method.global && method.prefetchCount > 0) view.sharesCredit = true;
  if (method.name === "basic.cancel" && view.consumers.includes(method.consumerTag)) view.running--;
  if (method.name === "basic.cancel")
    view.consumers = view.consumers.filter((tag) => tag !== method.consumerTag);
  if ("deliveryTag" in method) {
    const multiple = "multiple" in method && method.multiple;
    view.tags = view.tags.filter(
      (tag) => tag !== method.deliveryTag && !(multiple && tag < (method.deliveryTag || Infinity)),
    );
  }
  if (method.name.startsWith("basic.recover")) view.tags = [];
}

/** Values of `x-warren-key`: one for the program's messages, if they are to lie away from the home, and one a node. */
export interface Keys {
  own: string | undefined;
  byNode: string[];
}

function keyHeader(key: string | undefined): [string, Field][] {
  return key === undefined ? [] : [["x-warren-key", stringField(key)]];
}

export class Program {
  readonly queues: string[];
  readonly exchanges: string[];
  private messages = 0;
  private consumers = 0;
  /** How its groups change nodes, if they do. */
  readonly movesBy: "switch" | "gate" | undefined;

  constructor(
    private readonly random: Random,
    private readonly prefix: string,
    private readonly keys: Keys,
    /**
     * Its groups change nodes. Two that a binding joins have no order between them until they have come together,
     * and a temporary queue joins none at first, so it binds only lasting queues, and only before it publishes.
     */
    readonly moves: boolean,
  ) {
    // A message that is given back after its queue has opened on the new node comes among newer ones. So either every
    // queue has a length limit, and moves only while no message of it is out, or the program never holds a message.
    this.movesBy = moves ? random.pick(["switch", "gate"] as const) : undefined;
    this.queues = ["plain", "short", "ranked", "single", "own", "brief", "caf\xc3\xa9"].map(
      (name) => `${prefix}.${name}`,
    );
    this.exchanges = ["direct", "fanout", "topic"].map((name) => `${prefix}.${name}`);
  }

  /** Most of the topology, so that the program starts with something to work on. */
  prelude(): Method[] {
    const { random } = this;
    return [
      ...this.exchanges.map((exchange) => this.declareExchange(exchange)),
      ...this.queues
        .filter(() => random.chance(0.9))
        .flatMap((queue) => [
          this.declareQueue(queue),
          {
            name: "queue.bind",
            ticket: 0,
            queue,
            ...this.route(),
            exchange: random.pick(this.exchanges),
            nowait: false,
            arguments: EMPTY,
          } as const,
        ])
        .filter(
          (method) => !this.moves || method.name !== "queue.bind" || !/\.(own|brief)/.test(method.queue),
        ),
    ];
  }

  private rarely() {
    return this.random.chance(0.04);
  }

  private queue() {
    const { random, queues } = this;
    if (this.rarely())
      return random.pick(["", "", `${this.prefix}-missing`, "amq.reserved", `${queues[0]}\r\n`]);
    return random.chance(0.4) ? queues[0] : random.pick(queues);
  }

  private exchange() {
    return this.rarely()
      ? this.random.pick(["", `${this.prefix}-missing`, "amq.reserved"])
      : this.random.pick(this.exchanges);
  }

  private route() {
    return { exchange: this.exchange(), routingKey: this.random.pick(["k", "k", "j", "#", ""]) };
  }

  private declareQueue(queue: string): Method<"queue.declare"> {
    const kind = queue.split(".")[1];
    const fields: Record<string, [string, Field][]> = {
      short: [
        ["x-max-length", integer(3)],
        ["x-overflow", stringField("reject-publish")],
      ],
      ranked: [["x-max-priority", integer(3)]],
      single: [["x-single-active-consumer", TRUE]],
    };
    const given = fields[kind] ?? [];
    if (this.movesBy === "switch")
      given.push(["x-max-length-bytes", { type: "I", value: Buffer.of(127, 0, 0, 0) }]);
    const flags = {
      durable: kind === "plain",
      exclusive: kind === "own" || queue === "",
      autoDelete: kind === "brief",
    };
    return {
      name: "queue.declare",
      ticket: 0,
      queue,
      passive: false,
      ...flags,
      nowait: false,
      arguments: encodeTable(given),
    };
  }

  private declareExchange(exchange: string): Method<"exchange.declare"> {
    const flags = { passive: false, durable: false, autoDelete: false, internal: false, nowait: false };
    return {
      name: "exchange.declare",
      ticket: 0,
      exchange,
      type: exchange.split(".")[1] ?? "direct",
      ...flags,
      arguments: EMPTY,
    };
  }

  private publish(view: ChannelView): Step {
    const { random } = this;
    // In a transaction, RabbitMQ sends a direct reply, checks user_id and returns a message before the commit.
    const target =
      view.hasReplyAddress && view.mode !== "tx" && random.chance(0.7) ? REPLY_ADDRESS : this.queue();
    const route = random.chance(0.7) ? { exchange: "", routingKey: target } : this.route();
    const size = random.chance(0.1) ? random.pick([0, 8184, 8185, 20_000]) : random.below(20);
    const headers = keyHeader(this.keys.own);
    if (random.chance(0.3))
      headers.push(["big", { type: "l", value: Buffer.from("0020000000000001", "hex") }]);
    const properties = encodeProperties({
      headers: headers.length > 0 ? encodeTable(headers) : undefined,
      persistent: random.chance(0.3),
      priority: random.chance(0.5) ? random.below(4) : undefined,
      replyTo: view.consumers.includes("replies")
        ? REPLY_QUEUE
        : random.chance(0.1)
          ? "elsewhere"
          : undefined,
      userId: view.mode !== "tx" && this.rarely() ? random.pick(["warren", "stranger"]) : undefined,
    });
    const mandatory = view.mode !== "tx" && route.routingKey !== REPLY_ADDRESS && random.chance(0.3);
    const method = { name: "basic.publish", ticket: 0, ...route, mandatory, immediate: false } as const;
    return { method, content: { properties, body: Buffer.alloc(size, `m${this.messages++};`) } };
  }

  private unroutable(key: string | undefined, fault: "exchange" | "user" | "expiration" | "none"): Step {
    const route = { exchange: fault === "exchange" ? "nowhere" : "", routingKey: "nowhere" };
    const properties = encodeProperties({
      headers: encodeTable(keyHeader(key)),
      userId: fault === "user" ? "stranger" : undefined,
      expiration: fault === "expiration" ? "soon" : undefined,
    });
    const method = {
      name: "basic.publish",
      ticket: 0,
      ...route,
      mandatory: this.random.chance(0.7),
      immediate: false,
    } as const;
    return { method, content: { properties, body: Buffer.from("lost") } };
  }

  /** A publish that is refused by the node that the program's messages lie on. */
  doomed() {
    return this.unroutable(this.keys.own, this.random.pick(["exchange", "user", "expiration"] as const));
  }

  /** A publish to any node, which is refused, returned or dropped. */
  stray() {
    const fault = this.random.pick(["exchange", "user", "none", "none"] as const);
    return this.unroutable(this.random.pick(this.keys.byNode), fault);
  }

  private settle(view: ChannelView): Method {
    const { random } = this;
    const deliveryTag =
      this.rarely() || view.tags.length === 0 ? random.pick([0, 0, 1, 999]) : random.pick(view.tags);
    const [multiple, requeue] = [random.chance(0.4), random.chance(0.5)];
    return random.weighted<Method>([
      [5, { name: "basic.ack", deliveryTag, multiple }],
      [2, { name: "basic.nack", deliveryTag, multiple, requeue }],
      [2, { name: "basic.reject", deliveryTag, requeue }],
    ]);
  }

  private consume(view: ChannelView): Method {
    const { random } = this;
    const base = {
      name: "basic.consume",
      ticket: 0,
      noLocal: false,
      nowait: false,
      arguments: EMPTY,
    } as const;
    if (random.chance(0.12))
      return { ...base, queue: REPLY_QUEUE, consumerTag: "replies", noAck: !this.rarely(), exclusive: false };
    const consumerTag = this.rarely()
      ? (random.pick(view.consumers.filter((tag) => tag !== "replies")) ?? "")
      : `c${this.consumers++}`;
    // Among consumers of one priority, RabbitMQ's choice depends on timing.
    const priority = encodeTable([["x-priority", integer(this.consumers)]]);
    const queue = this.queue();
    return {
      ...base,
      queue,
      consumerTag,
      noAck: this.movesBy === "gate" || isNeverAcked(queue),
      exclusive: random.chance(0.1),
      arguments: priority,
    };
  }

  private get(): Method {
    const queue = this.queue();
    const noAck = this.movesBy === "gate" || isNeverAcked(queue) || this.random.chance(0.3);
    return { name: "basic.get", ticket: 0, queue, noAck };
  }

  private invalid(): Method {
    return this.random.pick<Method>([
      { name: "channel.open", outOfBand: "" },
      { name: "channel.flow", active: false },
      { name: "basic.qos", prefetchSize: 1, prefetchCount: 0, global: false },
      { name: "basic.recover", requeue: false },
      { name: "basic.qos-ok" },
      { name: "tx.commit" },
      { name: "tx.rollback" },
      { name: "tx.select" },
      { name: "confirm.select", nowait: false },
      {
        name: "access.request",
        realm: "",
        exclusive: false,
        passive: true,
        active: true,
        write: true,
        read: true,
      },
      { ...this.declareQueue(this.queues[0]), durable: false },
      { ...this.declareExchange(this.exchanges[0]), type: this.random.pick(["topic", "unheard-of"]) },
    ]);
  }

  next(view: ChannelView): Step {
    const { random } = this;
    if (random.chance(0.33)) return this.publish(view);
    if (view.uncommitted) return { method: { name: random.chance(0.75) ? "tx.commit" : "tx.rollback" } };
    const ticket = 0;
    const nowait = random.chance(0.1);
    const binding = () => ({
      ticket,
      destination: this.exchange(),
      source: this.exchange(),
      routingKey: "k",
      nowait,
      arguments: EMPTY,
    });
    const make = random.weighted<() => Method>([
      [view.tags.length > 0 ? 30 : 0.5, () => this.settle(view)],
      [10, () => ({ ...this.consume(view), nowait })],
      [3, () => ({ name: "basic.cancel", consumerTag: random.pick(view.consumers) ?? "unknown", nowait })],
      [8, () => this.get()],
      [
        6,
        () => ({
          name: "basic.qos",
          prefetchSize: 0,
          prefetchCount: random.below(3),
          // RabbitMQ leaves what an open transaction has settled out of a new global prefetch, and Warren does not.
          global: random.chance(0.25) && view.mode !== "tx",
        }),
      ],
      [1, () => ({ name: random.pick(["basic.recover", "basic.recover-async"] as const), requeue: true })],
      [8, () => ({ ...this.declareQueue(this.queue()), passive: random.chance(0.3), nowait })],
      [2, () => ({ ...this.declareQueue(""), autoDelete: random.chance(0.5) })],
      [
        3,
        () => ({
          name: "queue.bind",
          ticket,
          queue: this.queue(),
          ...this.route(),
          nowait,
          arguments: EMPTY,
        }),
      ],
      [1, () => ({ name: "queue.unbind", ticket, queue: this.queue(), ...this.route(), arguments: EMPTY })],
      [1, () => ({ name: "queue.purge", ticket, queue: this.queue(), nowait })],
      [
        2,
        () => ({
          name: "queue.delete",
          ticket,
          queue: this.queue(),
          ifUnused: random.chance(0.4),
          ifEmpty: random.chance(0.4),
          nowait,
        }),
      ],
      [2, () => ({ ...this.declareExchange(this.exchange()), passive: random.chance(0.3), nowait })],
      [
        0.5,
        () => ({
          name: "exchange.delete",
          ticket,
          exchange: this.exchange(),
          ifUnused: random.chance(0.5),
          nowait,
        }),
      ],
      [
        1.5,
        () => ({
          name: random.pick(["exchange.bind", "exchange.bind", "exchange.unbind"] as const),
          ...binding(),
        }),
      ],
      [view.mode ? 0 : 5, () => ({ name: "confirm.select", nowait })],
      [view.mode ? 0 : 2, () => ({ name: "tx.select" })],
      [view.mode === "tx" ? 20 : 0, () => ({ name: random.chance(0.75) ? "tx.commit" : "tx.rollback" })],
      [1.5, () => ({ name: "channel.close", replyCode: 200, replyText: "", classId: 0, methodId: 0 })],
      [1.5, () => this.invalid()],
    ]);
    const method = make();
    return this.moves && this.differsAfterMove(method, view) ? this.next(view) : { method };
  }

  /** A full global prefetch holds back a `no_ack` consumer on RabbitMQ, against the protocol, and only on its own node. */
  private differsAfterMove(method: Method, view: ChannelView) {
    if (method.name.endsWith(".bind")) return true;
    if (this.movesBy === "gate") return false;
    if (method.name === "basic.qos") return method.global && view.hasNoAckConsumer;
    return (
      method.name === "basic.consume" && method.noAck && method.queue !== REPLY_QUEUE && view.sharesCredit
    );
  }
}
