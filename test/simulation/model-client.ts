/** A client that does random legal things, and checks everything it is sent. */

import { PROTOCOL_HEADER } from "../../src/amqp/frames.ts";
import { decodeMethod, EMPTY, encodeMethod, type Method } from "../../src/amqp/methods.ts";
import { CommandReader } from "../../src/amqp/reader.ts";
import { NORMAL_CLOSE } from "../../src/amqp/refusal.ts";
import { encodeTable, stringField, TRUE } from "../../src/amqp/tables.ts";
import { passiveDeclare } from "../../src/amqp/passive.ts";
import { contentOf, encodeMessage, encodeProperties } from "../support/messages.ts";
import type { Endpoint } from "./network.ts";
import { idIn, QUEUES, type World } from "./world.ts";

const FRAME_MAX = 8192;
const PROPERTIES = encodeTable([
  ["capabilities", { type: "F", value: encodeTable([["consumer_cancel_notify", TRUE]]) }],
]);

export class ModelClient {
  state: "opening" | "open" | "closing" | "closed" = "opening";
  channels = new Map<number, ClientChannel>();
  private slow = false;
  exclusiveQueue: string | undefined;
  frameMax = 0;
  /** With both of these, Warren has to close it, since its queue went while no node failed or none was left. */
  lostLinks = false;
  askedForExclusive = false;
  private reader = new CommandReader(this, FRAME_MAX, Infinity);

  constructor(
    readonly world: World,
    readonly name: string,
    readonly endpoint: Endpoint,
  ) {
    endpoint.peer = this;
    endpoint.stalled = () => this.slow;
    endpoint.write(PROTOCOL_HEADER);
  }

  send(channel: number, method: Method) {
    this.world.note(`${this.name} →`, channel, method);
    this.endpoint.write(encodeMethod(channel, method));
  }

  receive(chunk: Buffer) {
    this.reader.push(chunk);
  }

  drained() {}

  oversized() {}

  closed() {
    this.world.check(this.state === "closed", `${this.name} lost its socket while ${this.state}`);
  }

  command(number: number, bytes: Buffer, start: number, end: number) {
    const method = decodeMethod(bytes, start);
    const content = contentOf(bytes, start, end);
    this.world.note(`${this.name} ←`, number, method, content && idIn(content.body));
    if (this.state === "closed") return;
    if (number !== 0) {
      const channel = this.channels.get(number);
      this.world.check(channel, `${this.name} got ${method.name} on closed channel ${number}`);
      return channel!.handle(method, content);
    }
    switch (method.name) {
      case "connection.start": {
        const response = Buffer.from("\0app\0secret");
        return this.send(0, {
          name: "connection.start-ok",
          properties: PROPERTIES,
          mechanism: "PLAIN",
          response,
          locale: "",
        });
      }
      case "connection.tune":
        this.send(0, {
          name: "connection.tune-ok",
          channelMax: 8,
          frameMax: Math.min(FRAME_MAX, method.frameMax),
          heartbeat: 0,
        });
        this.frameMax = Math.min(FRAME_MAX, method.frameMax);
        return this.send(0, { name: "connection.open", vhost: "/", capabilities: "", insist: false });
      case "connection.open-ok":
        this.state = "open";
        return;
      case "connection.close":
        this.world.check(
          (this.lostLinks && this.askedForExclusive) || this.state === "opening",
          `${this.name} was closed: ${method.replyText}`,
        );
        for (const channel of this.channels.values()) channel.forgive();
        this.send(0, { name: "connection.close-ok" });
        return this.hangUp();
      default:
        this.world.check(
          method.name === "connection.close-ok" && this.state === "closing",
          `unexpected ${method.name}`,
        );
        return this.hangUp();
    }
  }

  readSlowly(slow: boolean) {
    this.slow = slow;
  }

  hangUp() {
    this.state = "closed";
    this.endpoint.end();
  }

  close() {
    this.state = "closing";
    this.send(0, { name: "connection.close", ...NORMAL_CLOSE });
  }

  open(number: number) {
    const channel = new ClientChannel(this, number);
    this.channels.set(number, channel);
    channel.call({ name: "channel.open", outOfBand: "" });
    return channel;
  }

  act() {
    const { random } = this.world;
    if (this.state !== "open") return;
    if (random.chance(0.01)) return random.chance(0.5) ? this.close() : this.hangUp();
    const number = 1 + random.below(2);
    const channel = this.channels.get(number);
    if (channel) channel.act();
    else if (random.chance(0.7)) this.open(number).confirm();
    else this.open(number);
  }
}

export class ClientChannel {
  closing = false;
  /** Calls without an answer yet. Some clients send several at once. */
  calls: Method[] = [];
  /** Sequence number to message id. */
  unconfirmed = new Map<number, number>();
  unacked = new Map<number, { id: number; consumer?: { unacked: number } }>();
  consumers = new Map<string, { queue: string; prefetch: number; unacked: number; cancelled: boolean }>();
  private confirming = false;
  private sequence = 0;
  private tag = 0;
  private prefetch = 0;
  private globalPrefetch = 0;
  /** Publishes that wait for a commit. */
  private transaction: { ids: number[] } | undefined;
  private commits = new Map<Method, number[]>();
  private static serials = 0;
  private serial = ClientChannel.serials++;
  private errs = false;
  private published: number[] = [];
  private world: World;

  constructor(
    readonly client: ModelClient,
    readonly number: number,
  ) {
    this.world = client.world;
  }

  call(method: Method) {
    this.calls.push(method);
    this.client.send(this.number, method);
  }

  confirm() {
    this.confirming = true;
    this.call({ name: "confirm.select", nowait: false });
  }

  /** After an error, nothing is promised for what was not confirmed. */
  forgive() {
    for (const id of this.published) this.world.mustArrive.delete(id);
  }

  consume(queue: string) {
    const flags = { noLocal: false, noAck: false, exclusive: false, nowait: false };
    // A cancelled tag comes back, to catch anything that still answers to it.
    const used = [
      ...this.consumers.keys(),
      ...this.calls.map((call) => "consumerTag" in call && call.consumerTag),
    ];
    const consumerTag = ["x", "y", "z"].find((tag) => !used.includes(tag));
    if (consumerTag)
      this.call({ name: "basic.consume", ticket: 0, queue, consumerTag, ...flags, arguments: EMPTY });
  }

  close() {
    this.closing = true;
    this.call({ name: "channel.close", ...NORMAL_CLOSE });
  }

  act() {
    const { random } = this.world;
    if (this.closing) return;
    const queue = random.pick(QUEUES);
    const waits = this.calls.length > 0 && random.chance(0.8);
    const sync = (weight: number) => (waits ? 0 : weight);
    random.weighted<() => void>([
      [30, () => this.publishSome(queue)],
      [this.unacked.size > 0 ? 25 : 0, () => this.settleSome()],
      [
        sync(8),
        () =>
          this.call({
            name: "basic.qos",
            prefetchSize: 0,
            prefetchCount: random.below(4),
            global: random.chance(0.3),
          }),
      ],
      [
        sync(8),
        () =>
          this.consume(this.client.exclusiveQueue && random.chance(0.3) ? this.client.exclusiveQueue : queue),
      ],
      [sync(2), () => this.cancel()],
      [sync(3), () => this.call({ name: "basic.get", ticket: 0, queue, noAck: false })],
      [sync(2), () => this.call({ ...passiveDeclare(queue), passive: false, durable: true })],
      [sync(0.7), () => this.declareExclusive()],
      [sync(this.confirming ? 0 : 3), () => this.transact()],
      [sync(3), () => this.close()],
      [sync(1), () => this.err()],
    ])();
  }

  private declareExclusive() {
    this.client.askedForExclusive = true;
    this.call({ ...passiveDeclare(""), passive: false, exclusive: true });
  }

  private transact() {
    const { transaction, world } = this;
    this.transaction = { ids: [] };
    if (!transaction) return this.call({ name: "tx.select" });
    // A nack fails the commit.
    this.errs = true;
    const commit = { name: "tx.commit" } as const;
    this.commits.set(commit, transaction.ids);
    for (const id of transaction.ids) world.uncommitted.delete(id);
    this.call(commit);
  }

  private err() {
    this.errs = true;
    this.forgive();
    if (this.world.random.chance(0.5) || this.transaction) this.call(passiveDeclare("missing"));
    else this.publish("missing", "");
    // Its close crosses the error.
    if (this.world.random.chance(0.5)) this.close();
    this.closing = true;
  }

  private cancel() {
    const [consumerTag, consumer] = [...this.consumers].find(([, { cancelled }]) => !cancelled) ?? [];
    if (!consumer) return;
    consumer.cancelled = true;
    this.call({ name: "basic.cancel", consumerTag: consumerTag!, nowait: false });
  }

  private publishSome(queue: string) {
    for (let count = 1 + this.world.random.below(4); count > 0; count--) {
      const id = this.publish("", queue);
      this.published.push(id);
      if (this.transaction) {
        this.transaction.ids.push(id);
        this.world.uncommitted.add(id);
      } else {
        this.world.mustArrive.add(id);
      }
    }
  }

  private publish(exchange: string, routingKey: string) {
    const { world, client } = this;
    const { random } = world;
    const key = random.chance(0.2) ? `k${random.below(3)}` : undefined;
    const ordered = key !== undefined || routingKey !== "spread";
    const body = world.newMessage(ordered ? `${client.name} ${this.serial} ${routingKey} ${key}` : undefined);
    const headers = key === undefined ? undefined : encodeTable([["x-warren-key", stringField(key)]]);
    const method = {
      name: "basic.publish",
      ticket: 0,
      exchange,
      routingKey,
      mandatory: false,
      immediate: false,
    } as const;
    world.note(`${client.name} →`, this.number, method, idIn(body));
    client.endpoint.write(
      encodeMessage(this.number, method, encodeProperties({ headers }), body, client.frameMax),
    );
    if (this.confirming) this.unconfirmed.set(++this.sequence, idIn(body));
    return idIn(body);
  }

  private settleSome() {
    const { random } = this.world;
    this.settle(random.pick([...this.unacked.keys()]), random.chance(0.4), random.chance(0.2));
  }

  settle(deliveryTag: number, multiple: boolean, requeue: boolean) {
    for (const [tag, { id, consumer }] of this.unacked) {
      if (tag !== deliveryTag && !(multiple && tag < deliveryTag)) continue;
      this.unacked.delete(tag);
      if (consumer) consumer.unacked--;
      if (!requeue) this.world.settledByClient.add(id);
    }
    const fields = { deliveryTag, multiple };
    this.client.send(
      this.number,
      requeue ? { name: "basic.nack", ...fields, requeue } : { name: "basic.ack", ...fields },
    );
  }

  get isTransactional() {
    return this.transaction !== undefined;
  }

  handle(method: Method, content: ReturnType<typeof contentOf>) {
    const { world, client } = this;
    const where = `${client.name} channel ${this.number}`;
    if (method.name === "basic.ack" || method.name === "basic.nack") return this.confirmed(method, where);
    if (content) this.delivered(method as Method<"basic.deliver" | "basic.get-ok">, content, where);
    if (method.name === "basic.deliver") return;
    if (method.name === "channel.close") {
      const timedOut = method.classId === 0 && world.timeouts > 0;
      world.check(this.errs || timedOut, `${where} was closed: ${method.replyText}`);
      this.forgive();
      if (client.state === "open") client.send(this.number, { name: "channel.close-ok" });
      this.calls = this.calls.filter((call) => call.name === "channel.close");
      if (this.calls.length === 0) client.channels.delete(this.number);
      return;
    }
    const call = this.calls.shift();
    const answers =
      method.name === `${call?.name}-ok` || (call?.name === "basic.get" && method.name === "basic.get-empty");
    // A close that has waited long enough is answered ahead of the calls before it.
    const closesEarly = method.name === "channel.close-ok" && this.calls.at(-1)?.name === "channel.close";
    world.check(answers || closesEarly, `${where} got ${method.name} for ${call?.name}`);
    if (method.name === "channel.close-ok") client.channels.delete(this.number);
    else if (call?.name === "basic.qos") {
      this.globalPrefetch = call.global ? call.prefetchCount : 0;
      if (!call.global) this.prefetch = call.prefetchCount;
    } else if (call?.name === "basic.consume") {
      this.consumers.set(call.consumerTag, {
        queue: call.queue,
        prefetch: this.prefetch,
        unacked: 0,
        cancelled: false,
      });
    } else if (call?.name === "basic.cancel") this.consumers.delete(call.consumerTag);
    else if (method.name === "queue.declare-ok" && method.queue.startsWith("warren.gen-")) {
      client.exclusiveQueue = method.queue;
    } else if (call?.name === "tx.commit") {
      for (const id of this.commits.get(call)!) world.confirmedToClient(id);
    }
  }

  private confirmed({ name, deliveryTag, multiple }: Method<"basic.ack" | "basic.nack">, where: string) {
    const { world } = this;
    world.check(
      this.unconfirmed.has(deliveryTag),
      `${where}: publish ${deliveryTag} was settled twice, or never sent`,
    );
    for (const [sequence, id] of this.unconfirmed) {
      if (sequence !== deliveryTag && !(multiple && sequence < deliveryTag)) continue;
      this.unconfirmed.delete(sequence);
      if (name === "basic.ack") world.confirmedToClient(id);
      else world.check(world.nackedByNode.has(id), `${where}: message ${id} was nacked, and by no node`);
    }
  }

  private delivered(
    method: Method<"basic.deliver" | "basic.get-ok">,
    content: NonNullable<ReturnType<typeof contentOf>>,
    where: string,
  ) {
    const { world } = this;
    world.checkBody(content.body);
    const short = content.frameSizes.slice(0, -1).some((size) => size !== this.client.frameMax);
    world.check(!short, `${where} got a body frame that is not full`);
    world.check(method.deliveryTag === ++this.tag, `${where} got tag ${method.deliveryTag}, not ${this.tag}`);
    const consumer = method.name === "basic.deliver" ? this.consumers.get(method.consumerTag) : undefined;
    this.unacked.set(method.deliveryTag, { id: idIn(content.body), consumer });
    if (method.name === "basic.get-ok") return;
    world.check(consumer, `${where} got a delivery for no consumer`);
    const { prefetch } = consumer!;
    world.check(
      ++consumer!.unacked <= (prefetch || Infinity),
      `${where}: a consumer is over its prefetch of ${prefetch}`,
    );
    const total = [...this.unacked.values()].filter((each) => each.consumer).length;
    world.check(total <= (this.globalPrefetch || Infinity), `${where} is over its global prefetch`);
  }
}
