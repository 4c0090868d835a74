/** A modelled broker's AMQP port. */

import { HEARTBEAT } from "../../src/amqp/frames.ts";
import { decodeMethod, EMPTY, encodeMethod, idOf, type Method } from "../../src/amqp/methods.ts";
import { CommandReader } from "../../src/amqp/reader.ts";
import { decodeTable, findField, stringOf } from "../../src/amqp/tables.ts";
import type { Transport } from "../../src/core/host.ts";
import { LINK_PROPERTY } from "../../src/core/layout.ts";
import { contentOf, encodeMessage } from "../support/messages.ts";
import type { Broker, Message, Queue, Subscription } from "./broker.ts";
import { nameOf, qualify } from "./names.ts";

const FRAME_MAX = 131_072;

/** What came with a method. */
type Content = Partial<ReturnType<typeof contentOf>> & { readonly sentAtMs: number };

function argumentsOf(method: Method<"queue.declare" | "queue.bind">) {
  return Object.fromEntries(
    [...decodeTable(method.arguments)].map(([key, field]) => [
      key,
      field.type === "S" ? stringOf(field) : Number(stringOf(field)),
    ]),
  );
}

export class BrokerConnection {
  readonly channels = new Map<number, BrokerChannel>();
  vhost = "";
  user = "";
  /** It is a proxy's own, and no client's link. */
  isOwn = false;
  /** The proxy whose link it is. */
  proxy: string | undefined;
  private readonly reader = new CommandReader(this, FRAME_MAX, Infinity);
  private greeted = false;
  private silentBeats = 0;
  /** What it has not read since an alarm blocked it, the end of its socket included. */
  private unread: (() => void)[] | undefined;

  constructor(
    readonly broker: Broker,
    readonly transport: Transport,
  ) {
    broker.connections.add(this);
  }

  send(channel: number, method: Method) {
    this.transport.write(encodeMethod(channel, method));
  }

  receive(chunk: Buffer) {
    this.silentBeats = 0;
    const skip = this.greeted ? 0 : 8;
    this.greeted = true;
    const empty = { properties: EMPTY, mechanisms: EMPTY, locales: EMPTY };
    if (skip > 0) this.send(0, { name: "connection.start", major: 0, minor: 9, ...empty });
    this.reader.push(chunk, skip);
  }

  drained() {}

  oversized() {}

  closed() {
    if (this.unread) return void this.unread.push(() => this.closed());
    if (!this.broker.connections.delete(this)) return;
    this.reader.stop();
    this.transport.end();
    for (const channel of this.channels.values()) channel.unsubscribe();
    for (const channel of this.channels.values()) channel.release();
    for (const queue of this.broker.disk.queues.values())
      if (queue.owner === this) this.broker.deleteQueue(queue);
  }

  unblock() {
    const { unread } = this;
    this.unread = undefined;
    if (unread) this.send(0, { name: "connection.unblocked" });
    for (const work of unread ?? []) work();
  }

  command(number: number, bytes: Buffer, start: number, end: number) {
    const method = decodeMethod(bytes, start);
    const content = { ...contentOf(bytes, start, end), sentAtMs: this.broker.timeline.sentAtMs };
    if (method.name === "basic.publish" && this.broker.alarm && !this.unread) {
      this.unread = [];
      this.send(0, { name: "connection.blocked", reason: "low on memory" });
    }
    if (this.unread) this.unread.push(() => this.handle(number, method, content));
    else this.handle(number, method, content);
  }

  private handle(number: number, method: Method, content: Content) {
    const { disk, connections } = this.broker;
    if (!connections.has(this)) return;
    switch (method.name) {
      case "connection.start-ok": {
        const [, user, password] = method.response.toString().split("\0");
        this.user = user;
        const name = findField(method.properties, "connection_name");
        this.isOwn = name !== undefined && !stringOf(name).includes("warren client");
        const proxy = findField(method.properties, LINK_PROPERTY);
        this.proxy = proxy && stringOf(proxy);
        if (disk.users.get(user) !== password) return this.refuse(403, "ACCESS_REFUSED - Login was refused");
        return this.send(0, {
          name: "connection.tune",
          channelMax: 2047,
          frameMax: FRAME_MAX,
          heartbeat: 60,
        });
      }
      case "connection.tune-ok":
        return method.heartbeat > 0 ? this.beat(method.heartbeat * 1000) : undefined;
      case "connection.open":
        if (!disk.permissions.has(qualify(method.vhost, this.user)))
          return this.refuse(530, "NOT_ALLOWED - access to vhost refused");
        this.vhost = method.vhost;
        return this.send(0, { name: "connection.open-ok", knownHosts: "" });
      case "connection.close":
        this.send(0, { name: "connection.close-ok" });
        return this.closed();
      case "channel.open":
        this.channels.set(number, new BrokerChannel(this, number));
        return this.send(number, { name: "channel.open-ok", channelId: EMPTY });
      default:
        this.channels.get(number)?.handle(method, content);
    }
  }

  refuse(replyCode: number, replyText: string) {
    this.send(0, { name: "connection.close", replyCode, replyText, classId: 0, methodId: 0 });
    this.closed();
  }

  private beat(everyMs: number) {
    this.broker.process!.clock.after(everyMs, () => {
      if (!this.broker.connections.has(this)) return;
      if (!this.unread && ++this.silentBeats > 2) return this.closed();
      this.transport.write(HEARTBEAT);
      this.beat(everyMs);
    });
  }
}

export class BrokerChannel {
  private readonly broker: Broker;
  private readonly unacked = new Map<
    number,
    { queue: Queue; message: Message; subscription?: Subscription }
  >();
  private readonly subscriptions = new Map<string, Subscription>();
  private closing = false;
  /** What has come while it waits for a queue. */
  private waiting: [Method, Content][] | undefined;
  /** The last publish's number, once it is in confirm mode. */
  private sequence: number | undefined;
  private tag = 0;
  private prefetch = 0;
  private globalPrefetch = 0;

  constructor(
    private readonly connection: BrokerConnection,
    private readonly number: number,
  ) {
    this.broker = connection.broker;
  }

  private send(method: Method) {
    if (!("nowait" in method && method.nowait && method.name !== "basic.cancel"))
      this.connection.send(this.number, method);
  }

  private refuse(replyCode: number, replyText: string, { name }: Method) {
    this.unsubscribe();
    this.release();
    this.closing = true;
    this.send({
      name: "channel.close",
      replyCode,
      replyText,
      classId: idOf(name) >>> 16,
      methodId: idOf(name) & 0xffff,
    });
  }

  unsubscribe(tags: Iterable<string> = this.subscriptions.keys()) {
    for (const tag of tags) {
      const subscription = this.subscriptions.get(tag);
      if (!subscription) continue;
      this.subscriptions.delete(tag);
      this.leave(subscription);
    }
  }

  private leave(subscription: Subscription) {
    const { queue } = subscription;
    queue.subscriptions = queue.subscriptions.filter((other) => other !== subscription);
    if (queue.autoDelete && queue.subscriptions.length === 0) this.broker.deleteQueue(queue);
  }

  private cancel(consumerTag: string) {
    const subscription = this.subscriptions.get(consumerTag);
    if (!subscription) return this.send({ name: "basic.cancel-ok", consumerTag });
    this.subscriptions.delete(consumerTag);
    subscription.isCancelled = true;
    this.waiting = [];
    this.broker.apply(subscription.queue, () => {
      this.leave(subscription);
      this.resume({ name: "basic.cancel-ok", consumerTag });
    });
  }

  private resume(answer: Method) {
    const waiting = this.waiting!;
    this.waiting = undefined;
    this.send(answer);
    if (this.broker.connections.has(this.connection)) for (const each of waiting) this.handle(...each);
  }

  release() {
    this.settle([...this.unacked.keys()], "requeued");
  }

  cancelled({ tag }: Subscription) {
    this.subscriptions.delete(tag);
    this.send({ name: "basic.cancel", consumerTag: tag, nowait: true });
  }

  hasCredit({ noAck, prefetch, unacked }: Subscription) {
    return (
      noAck ||
      ((prefetch === 0 || unacked < prefetch) &&
        (this.globalPrefetch === 0 || this.unacked.size < this.globalPrefetch))
    );
  }

  deliver(queue: Queue, noAck: boolean, subscription?: Subscription, sentAtMs = subscription?.sentAtMs) {
    const message = queue.ready.shift()!;
    const { exchange, routingKey, redelivered, properties, body } = message;
    const fields = { deliveryTag: ++this.tag, redelivered, exchange: nameOf(exchange), routingKey };
    if (!noAck) {
      this.unacked.set(this.tag, { queue, message, subscription });
      queue.unacked.add(message);
      if (subscription) subscription.unacked++;
    }
    this.broker.witness.handedOut(this.broker, queue.name, message, this.connection.isOwn);
    if (noAck) this.broker.end(queue, [message], "sent with no_ack", sentAtMs);
    const method: Method = subscription
      ? { name: "basic.deliver", consumerTag: subscription.tag, ...fields }
      : { name: "basic.get-ok", ...fields, messageCount: queue.ready.length };
    this.connection.transport.write(encodeMessage(this.number, method, properties, body, FRAME_MAX));
  }

  private settle(tags: number[], how: "acked" | "rejected" | "requeued", sentAtMs?: number) {
    const queues = new Set([...this.subscriptions.values()].map(({ queue }) => queue));
    for (const tag of tags) {
      const { queue, message, subscription } = this.unacked.get(tag)!;
      this.unacked.delete(tag);
      queues.add(queue);
      this.broker.apply(queue, () => {
        if (subscription) subscription.unacked--;
        if (!queue.unacked.delete(message)) return;
        if (how === "requeued") this.broker.requeue(queue, message);
        else this.broker.end(queue, [message], this.connection.isOwn ? "acked by a carry" : how, sentAtMs);
      });
    }
    for (const queue of queues) this.broker.apply(queue, () => this.broker.dispatch(queue));
  }

  handle(method: Method, content: Content) {
    const { broker, connection } = this;
    if (this.waiting) return void this.waiting.push([method, content]);
    if (method.name === "channel.close") {
      this.unsubscribe();
      this.release();
      if (!this.closing) connection.channels.delete(this.number);
      return this.send({ name: "channel.close-ok" });
    }
    if (method.name === "channel.close-ok") return void connection.channels.delete(this.number);
    if (this.closing) return;
    if ("queue" in method) return this.onQueue(method, content);
    const { exchanges, permissions } = broker.disk;
    const exchange = qualify(connection.vhost, method["exchange"] ?? "");
    switch (method.name) {
      case "confirm.select":
        this.sequence ??= 0;
        return method.nowait ? undefined : this.send({ name: "confirm.select-ok" });
      case "channel.flow":
        return this.send({ name: "channel.flow-ok", active: true });
      case "exchange.declare":
        if (
          !method.passive &&
          !new RegExp(permissions.get(qualify(connection.vhost, connection.user))?.configure ?? "^$").test(
            method.exchange,
          )
        )
          return this.refuse(403, `ACCESS_REFUSED - access to exchange '${method.exchange}' refused`, method);
        if (!exchanges.has(exchange)) {
          if (method.passive) return this.refuse(404, `NOT_FOUND - no exchange '${method.exchange}'`, method);
          exchanges.set(exchange, {
            type: method.type,
            durable: method.durable,
            autoDelete: method.autoDelete,
          });
        }
        return this.send({ name: "exchange.declare-ok" });
      case "exchange.delete":
        broker.deleteExchange(exchange);
        return this.send({ name: "exchange.delete-ok" });
      case "basic.qos":
        this.globalPrefetch = method.global ? method.prefetchCount : 0;
        if (!method.global) this.prefetch = method.prefetchCount;
        this.send({ name: "basic.qos-ok" });
        return this.settle([], "acked");
      case "basic.cancel":
        return this.cancel(method.consumerTag);
      case "basic.publish": {
        const { routingKey } = method;
        if (method.exchange !== "" && !exchanges.has(exchange))
          return this.refuse(404, `NOT_FOUND - no exchange '${method.exchange}'`, method);
        const [properties, body] = [content.properties!, content.body!];
        if (body.length > broker.maxBodyBytes) {
          const text = `message size ${body.length} is larger than configured max size ${broker.maxBodyBytes}`;
          return this.refuse(406, `PRECONDITION_FAILED - ${text}`, method);
        }
        const deliveryTag = this.sequence === undefined ? 0 : ++this.sequence;
        const confirm = () => {
          if (deliveryTag > 0 && !this.closing && connection.channels.get(this.number) === this)
            this.send({ name: "basic.ack", deliveryTag, multiple: false });
        };
        if (
          broker.route(
            { exchange, routingKey, properties, body },
            confirm,
            connection.isOwn ? "carried" : "published",
          )
        )
          return;
        if (method.mandatory) {
          const returned = {
            name: "basic.return",
            replyCode: 312,
            replyText: "NO_ROUTE",
            exchange: method.exchange,
            routingKey,
          } as const;
          connection.transport.write(encodeMessage(this.number, returned, properties, body, FRAME_MAX));
        }
        return confirm();
      }
      case "basic.ack":
      case "basic.nack":
      case "basic.reject": {
        const last = method.deliveryTag;
        broker.timeline.check(
          this.unacked.has(last),
          `node ${broker.name} got ${method.name} for unknown tag ${last}`,
        );
        const tags = [...this.unacked.keys()].filter(
          (tag) => tag === last || ("multiple" in method && method.multiple && tag < last),
        );
        return this.settle(
          tags,
          method.name === "basic.ack" ? "acked" : method.requeue ? "requeued" : "rejected",
          content.sentAtMs,
        );
      }
      default:
        broker.timeline.check(false, `the model has no ${method.name}`);
    }
  }

  private onQueue(method: Method & { queue: string }, { sentAtMs }: Content) {
    const { broker, connection } = this;
    const name = qualify(connection.vhost, method.queue);
    const queue =
      method.name === "queue.declare" && !method.passive
        ? broker.declareQueue(
            name,
            method.durable,
            method.autoDelete,
            method.exclusive ? connection : undefined,
            argumentsOf(method),
          )
        : broker.disk.queues.get(name);
    if (queue?.owner && queue.owner !== connection)
      return this.refuse(405, `RESOURCE_LOCKED - queue '${method.queue}'`, method);
    const binding = () => ({
      source: qualify(connection.vhost, method["exchange"]),
      destination: name,
      routingKey: method["routingKey"],
    });
    if (method.name === "queue.unbind") {
      broker.unbind(binding());
      return this.send({ name: "queue.unbind-ok" });
    }
    if (!queue && method.name === "queue.delete")
      return this.send({ name: "queue.delete-ok", messageCount: 0 });
    if (!queue)
      return this.refuse(
        404,
        `NOT_FOUND - no queue '${method.queue}' in vhost '${connection.vhost}'`,
        method,
      );
    const messageCount = queue.ready.length;
    switch (method.name) {
      case "queue.declare":
        if (broker.isSlowToCount(queue)) {
          this.waiting = [];
          return void broker.process!.clock.after(250, () =>
            this.resume({ name: "queue.declare-ok", queue: method.queue, messageCount: 0, consumerCount: 0 }),
          );
        }
        return this.send({
          name: "queue.declare-ok",
          queue: method.queue,
          messageCount,
          consumerCount: queue.subscriptions.length,
        });
      case "queue.bind":
        if (
          !broker.bind({ ...binding(), ...(argumentsOf(method)["x-match"] === "any" && { wantsAny: true }) })
        )
          return this.refuse(404, `NOT_FOUND - no exchange '${method.exchange}'`, method);
        return this.send({ name: "queue.bind-ok" });
      case "queue.purge":
        this.waiting = [];
        return broker.apply(queue, () =>
          this.resume({ name: "queue.purge-ok", messageCount: broker.purge(queue, sentAtMs) }),
        );
      case "queue.delete":
        if ((method.ifEmpty && messageCount > 0) || (method.ifUnused && queue.subscriptions.length > 0))
          return this.refuse(406, `PRECONDITION_FAILED - queue '${queue.name}' not empty, or in use`, method);
        broker.deleteQueue(queue, sentAtMs);
        return this.send({ name: "queue.delete-ok", messageCount });
      case "basic.consume": {
        const tag = method.consumerTag || `ctag-${this.subscriptions.size}`;
        const subscription = {
          channel: this,
          tag,
          queue,
          noAck: method.noAck,
          prefetch: this.prefetch,
          sentAtMs,
          unacked: 0,
        };
        this.subscriptions.set(tag, subscription);
        queue.subscriptions.push(subscription);
        this.send({ name: "basic.consume-ok", consumerTag: tag });
        return broker.dispatch(queue);
      }
      case "basic.get":
        return messageCount > 0
          ? this.deliver(queue, method.noAck, undefined, sentAtMs)
          : this.send({ name: "basic.get-empty", clusterId: "" });
      default:
    }
  }
}
