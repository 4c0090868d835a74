/** One channel of a modelled node. */

import { idOf, type Method } from "../../src/amqp/methods.ts";
import { reason } from "../../src/amqp/refusal.ts";
import { type Field, stringField } from "../../src/amqp/tables.ts";
import { REPLY_PREFIX, REPLY_QUEUE } from "../../src/core/publish/reply-address.ts";
import { wordOf } from "../../src/core/stamps/stamp.ts";
import { type contentOf, decodeProperties, encodeMessage, encodeProperties } from "../support/messages.ts";
import type { Trip } from "./ledger.ts";
import { deadLettered, withHeaders } from "./model-detours.ts";
import type { Connection, ModelNode } from "./model-node.ts";
import { type Message, putBack, type Queue } from "./model-topology.ts";
import { idIn, QUEUES, type World } from "./world.ts";

type Content = { body: Buffer; properties: Buffer };

interface NodeConsumer {
  channel: NodeChannel;
  tag: string;
  queue: Queue;
  prefetch: number;
  unacked: number;
  /** It gets nothing more. */
  timedOut?: boolean;
}

export class NodeChannel {
  closing = false;
  unacked = new Map<number, { queue: Queue; message: Message; trip: Trip; consumer?: NodeConsumer }>();
  /** Tags whose messages a consumer timeout has taken back. Settling one does nothing. */
  private readonly timedOut = new Map<number, { trip: Trip; consumer?: NodeConsumer }>();
  private readonly failuresBefore: number;
  private consumers = new Map<string, NodeConsumer>();
  /** Answers that come from a queue, and that later ones overtake. */
  private late: Method[] = [];
  private replies: { tag: string; address: string } | undefined;
  private confirming = false;
  private unconfirmed: { sequence: number; id: number; copies: Message[] }[] = [];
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
    this.failuresBefore = this.node.failures;
  }

  get proxy() {
    return this.connection.proxy;
  }

  /** Its link or its node has failed, or the node has closed it. */
  get wasLost() {
    return this.closing || this.connection.wasCut || this.node.failures > this.failuresBefore;
  }

  /** RabbitMQ 4.3 cancels a quorum queue's consumer, and keeps its channel. Any other timeout closes that. */
  timeOut() {
    const { world } = this;
    const [{ queue, consumer, trip: oldest }] = this.unacked.values();
    const cancels = consumer && world.quorumQueues.includes(queue.name) && world.random.chance(0.7);
    if (cancels && (this.late.length > 0 || !queue.consumers.includes(consumer))) return;
    for (const [tag, held] of this.unacked) {
      if (held.consumer === consumer) held.trip.mayHaveTimedOut = true;
      if (cancels && (held.consumer !== consumer || held.trip.atMs > oldest.atMs)) continue;
      held.trip.timedOut = true;
      this.timedOut.set(tag, held);
      if (cancels) putBack(queue, this.take(tag).message);
    }
    if (!cancels) return this.refuse("PRECONDITION_FAILED", "delivery acknowledgement timed out", 0);
    consumer.timedOut = true;
    this.send({ name: "basic.cancel", consumerTag: consumer.tag, nowait: true });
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
    this.replies = undefined;
  }

  private take(tag: number) {
    const held = this.unacked.get(tag)!;
    this.unacked.delete(tag);
    if (held.consumer) held.consumer.unacked--;
    return held;
  }

  private requeue(tag: number) {
    const { queue, message } = this.take(tag);
    const { quorumQueues, deliveryLimit, ledger } = this.world;
    if (quorumQueues.includes(queue.name) && ++message.returns > deliveryLimit)
      ledger.metDeliveryLimit(message.copy);
    else putBack(queue, message);
  }

  private cancel(tag: string) {
    const consumer = this.consumers.get(tag);
    this.consumers.delete(tag);
    if (this.replies?.tag === tag) this.replies = undefined;
    if (consumer) consumer.queue.consumers = consumer.queue.consumers.filter((other) => other !== consumer);
  }

  hasCredit(consumer: NodeConsumer) {
    return (
      !consumer.timedOut &&
      (consumer.prefetch === 0 || consumer.unacked < consumer.prefetch) &&
      (this.globalPrefetch === 0 || this.unacked.size < this.globalPrefetch)
    );
  }

  deliver(queue: Queue, consumer?: NodeConsumer, noAck = false) {
    const message = queue.ready.shift()!;
    this.tag++;
    const { ledger } = this.world;
    const number = ledger.depart(message.copy, this, message.returns);
    const headers: Record<string, Field> = { trip: stringField(String(number)) };
    if (message.returns > 0) headers["x-delivery-count"] = { type: "B", value: Buffer.of(message.returns) };
    if (!noAck) this.unacked.set(this.tag, { queue, message, trip: ledger.trips[number], consumer });
    if (consumer) consumer.unacked++;
    const fields = {
      deliveryTag: this.tag,
      redelivered: message.redelivered,
      exchange: message.exchange,
      routingKey: message.routingKey,
    };
    const method: Method = consumer
      ? { name: "basic.deliver", consumerTag: consumer.tag, ...fields }
      : { name: "basic.get-ok", ...fields, messageCount: queue.ready.length };
    this.write(method, { body: message.body, properties: withHeaders(message.properties, headers) });
  }

  private write(method: Method, { properties, body }: Content) {
    this.world.note(`node ${this.node.name} →`, this.number, method, idIn(body));
    const { endpoint, frameMax } = this.connection;
    endpoint.write(encodeMessage(this.number, method, properties, body, frameMax));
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
    for (const { id, copies } of settled) {
      for (const copy of copies) copy.stored ||= !nack;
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
    for (const [tag, { trip, consumer }] of "deliveryTag" in method ? this.timedOut : []) {
      const isSettled = tag === method.deliveryTag || (method.multiple && tag < method.deliveryTag);
      const hasHeard = !this.closing && !this.consumers.has(consumer!.tag);
      trip.crossedTimeout ||= isSettled && !hasHeard && !trip.holder;
    }
    if (this.closing) return;
    const id = idOf(method.name);
    if (method.name === "basic.consume" && method.queue === REPLY_QUEUE) {
      this.replies = { tag: method.consumerTag, address: `${REPLY_PREFIX}${node.name}.${node.ordinal++}` };
      return this.send({ name: "basic.consume-ok", consumerTag: method.consumerTag });
    }
    let queue: Queue | undefined;
    if ("queue" in method) {
      // Methods do not wait for publishes that an alarm has stopped on another node.
      if (world.forbidden.has(method.queue)) {
        world.check(world.hadAlarm, `${method.queue} was declared behind a refused publish`);
        world.excuse("method behind a refused publish: there was an alarm");
      }
      const creates = method.name === "queue.declare" && !method.passive;
      queue = creates
        ? node.declare(method.queue, method.exclusive ? connection : undefined)
        : node.queues.get(method.queue);
      if (!queue && method.name === "queue.delete")
        return this.send({ name: "queue.delete-ok", messageCount: 0 });
      if (!queue) return this.missing(`queue '${method.queue}'`, id);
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
      case "queue.purge":
        if (QUEUES.includes(method.queue))
          for (const { copy, bornAt } of queue!.ready) world.ledger.purged(copy, bornAt, this);
        return this.send({ name: "queue.purge-ok", messageCount: queue!.ready.splice(0).length });
      case "queue.delete":
        node.delete(method.queue);
        return this.send({ name: "queue.delete-ok", messageCount: queue!.ready.length });
      case "exchange.declare":
        if (!node.route(method.exchange, "")) node.exchanges.set(method.exchange, new Set());
        return this.send({ name: "exchange.declare-ok" });
      case "exchange.delete":
        node.exchanges.delete(method.exchange);
        return this.send({ name: "exchange.delete-ok" });
      case "queue.bind":
        if (!node.exchanges.get(method.exchange)?.add(method.queue))
          return this.missing(`exchange '${method.exchange}'`, id);
        return this.send({ name: "queue.bind-ok" });
      case "queue.unbind":
        node.exchanges.get(method.exchange)?.delete(method.queue);
        return this.send({ name: "queue.unbind-ok" });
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
          ? this.deliver(queue!, undefined, method.noAck)
          : this.send({ name: "basic.get-empty", clusterId: "" });
      case "basic.publish":
        return this.publish(method, content!);
      case "basic.ack":
      case "basic.reject":
      case "basic.nack": {
        const last = method.deliveryTag;
        world.check(
          this.unacked.has(last) || this.timedOut.has(last),
          `node ${node.name} got an ack for unknown tag ${last}`,
        );
        for (const tag of "multiple" in method && method.multiple
          ? [...this.unacked.keys()].filter((each) => each <= last)
          : [last]) {
          if (this.timedOut.delete(tag)) continue;
          if (method.name === "basic.ack" || !method.requeue) this.remove(tag, method.name === "basic.ack");
          else {
            const { trip } = this.unacked.get(tag)!;
            if (!trip.holder) trip.copy.unseenReturns++;
            this.requeue(tag);
          }
        }
        return;
      }
      default:
        world.check(false, `the model has no ${method.name}`);
    }
  }

  private remove(tag: number, isAck: boolean) {
    const { world, node } = this;
    const { queue, message, trip } = this.take(tag);
    world.ledger.removed(trip, isAck ? "ack" : "reject");
    node.lazy.push({ queue, message });
    if (isAck || queue.name !== "spread") return;
    const copy = world.ledger.copy(message.id, "plain", true);
    copy.deadLetterings++;
    copy.isDue = true;
    const properties = deadLettered(message, queue.name, message.exchange);
    node.enqueue("plain", { ...message, copy, properties, stored: true });
  }

  private publish(method: Method<"basic.publish">, content: Content) {
    const { world, node, connection } = this;
    const { exchange, routingKey } = method;
    const { body } = content;
    const id = idIn(body);
    world.check(this.confirming, "a lane published outside confirm mode");
    world.checkBody(body);
    const queues = node.route(exchange, routingKey);
    const { isRouted } = world.messages[id];
    if (isRouted !== undefined && world.routesAlike) {
      world.check(
        queues && (queues.length > 0 || !isRouted),
        `message ${id} came after its route was removed`,
      );
    }
    if (!queues) return this.missing(`exchange '${exchange}'`, idOf(method.name));
    const fields = decodeProperties(content.properties);
    if (fields.replyTo === REPLY_QUEUE) {
      world.check(this.replies, `node ${node.name} got request ${id} on a lane that takes no replies`);
      fields.replyTo = this.replies!.address;
    }
    const properties = encodeProperties(fields);
    world.enqueued(id, this);
    const stored = world.random.chance(0.5);
    const { publish, sentAt, requester } = world.messages[id];
    const stamp = fields.clusterId?.startsWith("~W") ? Buffer.from(fields.clusterId, "latin1") : undefined;
    if (stamp) publish.stamp = [0, 1, 2, 3].map((word) => wordOf(stamp, 0, word)).join();
    publish.sendings++;
    const copies = queues.map(({ name }) => {
      const copy = world.ledger.copy(id, name);
      const message = node.enqueue(
        name,
        { id, copy, exchange, routingKey, properties, body, stored },
        sentAt,
      );
      if (QUEUES.includes(name) && !requester) node.published.push(message);
      return message;
    });
    if (routingKey.startsWith(REPLY_PREFIX)) this.reply(routingKey, { body, properties });
    else if (copies.length === 0) {
      world.check(method.mandatory, `node ${node.name} has no queue for message ${id}`);
      this.write(
        { name: "basic.return", replyCode: 312, replyText: "NO_ROUTE", exchange, routingKey },
        content,
      );
    }
    this.unconfirmed.push({ sequence: ++this.sequence, id, copies });
    if (node.alarm && !connection.blocked) {
      connection.blocked = true;
      connection.send(0, { name: "connection.blocked", reason: "low on memory" });
    }
  }

  private reply(routingKey: string, content: Content) {
    const { name, channels } = this.node;
    this.world.check(
      routingKey.startsWith(`${REPLY_PREFIX}${name}.`),
      `node ${name} got a reply for ${routingKey}`,
    );
    const requester = channels.find(({ replies }) => replies?.address === routingKey);
    const fields = { deliveryTag: (requester?.tag ?? 0) + 1, redelivered: false, exchange: "", routingKey };
    requester?.write({ name: "basic.deliver", consumerTag: requester.replies!.tag, ...fields }, content);
  }

  private missing(what: string, cause: number) {
    if (!this.world.routesAlike) this.world.onMishap.get(what.split("'")[1])?.();
    this.refuse("NOT_FOUND", `no ${what}`, cause);
  }
}
