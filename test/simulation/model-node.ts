/** As much of RabbitMQ as the simulated clients use. It is strict about what the proxy sends it. */

import { decodeMethod, EMPTY, encodeMethod, idOf, type Method } from "../../src/amqp/methods.ts";
import { CommandReader } from "../../src/amqp/reader.ts";
import { reason } from "../../src/amqp/refusal.ts";
import { contentOf, encodeMessage } from "../support/messages.ts";
import type { Endpoint } from "./network.ts";
import { idIn, type World } from "./world.ts";

interface Message {
  id: number;
  ordinal: number;
  properties: Buffer;
  body: Buffer;
  /** Survives a kill. */
  stored: boolean;
  redelivered: boolean;
}

interface Queue {
  name: string;
  ready: Message[];
  consumers: NodeConsumer[];
  owner?: Connection;
}

interface NodeConsumer {
  channel: NodeChannel;
  tag: string;
  queue: Queue;
  prefetch: number;
  unacked: number;
}

export class ModelNode {
  queues = new Map<string, Queue>();
  connections = new Set<Connection>();
  running = true;
  frozen = false;
  alarm = false;
  ordinal = 0;

  constructor(
    readonly world: World,
    readonly name: string,
    readonly frameMax: number,
  ) {}

  accept(endpoint: Endpoint) {
    const connection = new Connection(this, endpoint);
    endpoint.peer = connection;
    endpoint.stalled = () => this.frozen || connection.blocked;
    if (this.running) this.connections.add(connection);
    else endpoint.destroy();
  }

  declare(name: string, owner?: Connection) {
    if (!this.queues.has(name)) this.queues.set(name, { name, ready: [], consumers: [], owner });
    return this.queues.get(name)!;
  }

  /** `graceful`: the links are told why. */
  stop(graceful: boolean) {
    this.running = this.frozen = this.alarm = false;
    for (const connection of this.connections) {
      if (graceful) {
        const why = reason("CONNECTION_FORCED", "broker forced connection closure with reason 'shutdown'");
        connection.send(0, { name: "connection.close", ...why });
      } else {
        connection.endpoint.other.truncate(this.world.random);
      }
      connection.closed();
    }
    for (const queue of this.queues.values()) queue.ready = queue.ready.filter(({ stored }) => stored);
  }

  clearAlarm() {
    this.alarm = false;
    for (const connection of this.connections) {
      if (connection.blocked) connection.send(0, { name: "connection.unblocked" });
      connection.blocked = false;
    }
  }

  get channels() {
    return [...this.connections].flatMap((connection) => [...connection.channels.values()]);
  }

  /** Confirms and deliveries, which a broker sends in its own time. True if there was any. */
  work() {
    if (!this.running || this.frozen) return false;
    let worked = false;
    for (const connection of this.connections) {
      for (const channel of connection.channels.values()) worked = channel.answerSome() || worked;
    }
    for (const queue of this.queues.values()) {
      while (queue.ready.length > 0) {
        const index = queue.consumers.findIndex((consumer) => consumer.channel.hasCredit(consumer));
        if (index < 0) break;
        const [consumer] = queue.consumers.splice(index, 1);
        queue.consumers.push(consumer);
        consumer.channel.deliver(queue, consumer);
        worked = true;
      }
    }
    return worked;
  }
}

class Connection {
  channels = new Map<number, NodeChannel>();
  blocked = false;
  frameMax = 0;
  private header = 0;
  private reader: CommandReader;

  constructor(
    readonly node: ModelNode,
    readonly endpoint: Endpoint,
  ) {
    this.reader = new CommandReader(this, node.frameMax, Infinity);
  }

  send(channel: number, method: Method) {
    this.node.world.note(`node ${this.node.name} →`, channel, method);
    this.endpoint.write(encodeMethod(channel, method));
  }

  receive(chunk: Buffer) {
    const skip = Math.min(8 - this.header, chunk.length);
    this.header += skip;
    if (skip > 0 && this.header === 8) {
      this.send(0, {
        name: "connection.start",
        major: 0,
        minor: 9,
        properties: EMPTY,
        mechanisms: EMPTY,
        locales: EMPTY,
      });
    }
    this.reader.push(chunk, skip);
  }

  drained() {}

  oversized() {}

  closed() {
    this.reader.stop();
    this.endpoint.destroy();
    this.node.connections.delete(this);
    for (const channel of this.channels.values()) channel.release();
    for (const queue of this.node.queues.values())
      if (queue.owner === this) this.node.queues.delete(queue.name);
  }

  command(number: number, bytes: Buffer, start: number, end: number) {
    const { world, name, frameMax } = this.node;
    const method = decodeMethod(bytes, start);
    const content = contentOf(bytes, start, end);
    world.note(`node ${name} ←`, number, method, content && idIn(content.body));
    if (method.name === "connection.start-ok") {
      this.send(0, { name: "connection.tune", channelMax: 8, frameMax, heartbeat: 60 });
    } else if (method.name === "connection.tune-ok") {
      this.reader.frameMax = this.frameMax = method.frameMax;
    } else if (method.name === "connection.open") {
      this.send(0, { name: "connection.open-ok", knownHosts: "" });
    } else if (method.name === "connection.close") {
      this.send(0, { name: "connection.close-ok" });
      this.closed();
    } else if (method.name === "channel.open") {
      world.check(!this.channels.has(number), `node ${name} got a second channel.open on ${number}`);
      this.channels.set(number, new NodeChannel(this, number));
      this.send(number, { name: "channel.open-ok", channelId: EMPTY });
    } else {
      const channel = this.channels.get(number);
      world.check(channel, `node ${name} got ${method.name} on channel ${number}, which is not open`);
      channel!.handle(method, content);
    }
  }
}

class NodeChannel {
  closing = false;
  unacked = new Map<number, { queue: Queue; message: Message; consumer?: NodeConsumer }>();
  private consumers = new Map<string, NodeConsumer>();
  /** Answers that come from a queue, and that later ones overtake. */
  private late: Method[] = [];
  private confirming = false;
  private unconfirmed: { sequence: number; id: number; message?: Message }[] = [];
  private sequence = 0;
  private tag = 0;
  private prefetch = 0;
  private globalPrefetch = 0;
  private world: World;
  private node: ModelNode;

  constructor(
    readonly connection: Connection,
    readonly number: number,
  ) {
    this.node = connection.node;
    this.world = this.node.world;
  }

  private send(method: Method) {
    this.connection.send(this.number, method);
  }

  refuse(code: Parameters<typeof reason>[0], text: string, cause: number) {
    this.release();
    this.closing = true;
    this.send({ name: "channel.close", ...reason(code, text, cause) });
  }

  release() {
    for (const tag of this.unacked.keys()) this.requeue(tag);
    for (const tag of this.consumers.keys()) this.cancel(tag);
    this.unconfirmed = [];
    this.late = [];
  }

  private take(tag: number) {
    const held = this.unacked.get(tag)!;
    this.unacked.delete(tag);
    if (held.consumer) held.consumer.unacked--;
    return held;
  }

  private requeue(tag: number) {
    const { queue, message } = this.take(tag);
    message.redelivered = true;
    queue.ready.push(message);
    queue.ready.sort((a, b) => a.ordinal - b.ordinal);
  }

  private cancel(tag: string) {
    const consumer = this.consumers.get(tag);
    this.consumers.delete(tag);
    if (consumer) consumer.queue.consumers = consumer.queue.consumers.filter((other) => other !== consumer);
  }

  hasCredit(consumer: NodeConsumer) {
    return (
      (consumer.prefetch === 0 || consumer.unacked < consumer.prefetch) &&
      (this.globalPrefetch === 0 || this.unacked.size < this.globalPrefetch)
    );
  }

  deliver(queue: Queue, consumer?: NodeConsumer) {
    const message = queue.ready.shift()!;
    this.unacked.set(++this.tag, { queue, message, consumer });
    if (consumer) consumer.unacked++;
    const fields = {
      deliveryTag: this.tag,
      redelivered: message.redelivered,
      exchange: "",
      routingKey: queue.name,
    };
    const method: Method = consumer
      ? { name: "basic.deliver", consumerTag: consumer.tag, ...fields }
      : { name: "basic.get-ok", ...fields, messageCount: queue.ready.length };
    this.world.note(`node ${this.node.name} →`, this.number, method, message.id);
    const { endpoint, frameMax } = this.connection;
    endpoint.write(encodeMessage(this.number, method, message.properties, message.body, frameMax));
  }

  /** Confirms are late, and sometimes out of order. */
  answerSome() {
    const { random } = this.world;
    const late = this.late.splice(0);
    for (const method of late) this.send(method);
    if (this.unconfirmed.length === 0) return late.length > 0;
    const index = random.below(this.unconfirmed.length);
    const multiple = random.chance(0.6);
    const settled = multiple ? this.unconfirmed.splice(0, index + 1) : this.unconfirmed.splice(index, 1);
    const deliveryTag = settled.at(-1)!.sequence;
    const nack = !multiple && random.chance(0.05);
    for (const { id, message } of settled) {
      if (message && !nack) message.stored = true;
      (nack ? this.world.nackedByNode : this.world.confirmedByNode).add(id);
    }
    this.send(
      nack
        ? { name: "basic.nack", deliveryTag, multiple, requeue: false }
        : { name: "basic.ack", deliveryTag, multiple },
    );
    return true;
  }

  handle(method: Method, content: ReturnType<typeof contentOf>) {
    const { world, node, connection } = this;
    if (method.name === "channel.close") {
      this.release();
      if (!this.closing) connection.channels.delete(this.number);
      return this.send({ name: "channel.close-ok" });
    }
    if (method.name === "channel.close-ok") return void connection.channels.delete(this.number);
    if (this.closing) return;
    const id = idOf(method.name);
    let queue: Queue | undefined;
    if ("queue" in method) {
      const creates = method.name === "queue.declare" && !method.passive;
      queue = creates
        ? node.declare(method.queue, method.exclusive ? connection : undefined)
        : node.queues.get(method.queue);
      if (!queue) return this.refuse("NOT_FOUND", `no queue '${method.queue}'`, id);
      if (queue.owner && queue.owner !== connection) return this.refuse("PRECONDITION_FAILED", "locked", id);
    }
    switch (method.name) {
      case "confirm.select":
        this.confirming = true;
        return;
      case "channel.flow":
        return this.send({ name: "channel.flow-ok", active: true });
      case "queue.declare":
        return this.send({
          name: "queue.declare-ok",
          queue: method.queue,
          messageCount: queue!.ready.length,
          consumerCount: queue!.consumers.length,
        });
      case "basic.qos":
        this.globalPrefetch = method.global ? method.prefetchCount : 0;
        if (!method.global) this.prefetch = method.prefetchCount;
        return this.send({ name: "basic.qos-ok" });
      case "basic.consume": {
        world.check(!this.consumers.has(method.consumerTag), `node ${node.name} saw a consumer tag reused`);
        const consumer = {
          channel: this,
          tag: method.consumerTag,
          queue: queue!,
          prefetch: this.prefetch,
          unacked: 0,
        };
        this.consumers.set(consumer.tag, consumer);
        queue!.consumers.push(consumer);
        return void this.late.push({ name: "basic.consume-ok", consumerTag: consumer.tag });
      }
      case "basic.cancel":
        world.check(
          !this.late.some(
            (each) => each.name === "basic.consume-ok" && each.consumerTag === method.consumerTag,
          ),
          `node ${node.name} got a cancel ahead of its consume-ok, which crashes RabbitMQ`,
        );
        this.cancel(method.consumerTag);
        return void this.late.push({ name: "basic.cancel-ok", consumerTag: method.consumerTag });
      case "basic.get":
        return queue!.ready.length > 0
          ? this.deliver(queue!)
          : this.send({ name: "basic.get-empty", clusterId: "" });
      case "basic.publish":
        return this.publish(method, content!);
      case "basic.ack":
      case "basic.nack": {
        const last = method.deliveryTag;
        world.check(this.unacked.has(last), `node ${node.name} got an ack for unknown tag ${last}`);
        for (const tag of method.multiple
          ? [...this.unacked.keys()].filter((each) => each <= last)
          : [last]) {
          if (method.name === "basic.nack" && method.requeue) this.requeue(tag);
          else {
            const { id: messageId } = this.take(tag).message;
            world.check(
              world.settledByClient.has(messageId),
              `message ${messageId} was acked, and by no client`,
            );
          }
        }
        return;
      }
      default:
        world.check(false, `the model has no ${method.name}`);
    }
  }

  private publish(
    method: Method<"basic.publish">,
    { body, properties }: { body: Buffer; properties: Buffer },
  ) {
    const { world, node, connection } = this;
    world.check(this.confirming, "a lane published outside confirm mode");
    if (method.exchange !== "") return this.refuse("NOT_FOUND", "no exchange", idOf(method.name));
    const id = idIn(body);
    const queue = node.queues.get(method.routingKey);
    world.check(queue, `node ${node.name} took message ${id} for queue ${method.routingKey}, which it lacks`);
    world.checkBody(body);
    world.enqueued(id);
    const message = {
      id,
      ordinal: node.ordinal++,
      properties,
      body,
      stored: world.random.chance(0.5),
      redelivered: false,
    };
    queue!.ready.push(message);
    this.unconfirmed.push({ sequence: ++this.sequence, id, message });
    if (node.alarm && !connection.blocked) {
      connection.blocked = true;
      connection.send(0, { name: "connection.blocked", reason: "low on memory" });
    }
  }
}
