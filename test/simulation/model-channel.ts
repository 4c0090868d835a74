/** One channel of a modelled client. */

import { EMPTY, type Method } from "../../src/amqp/methods.ts";
import { passiveDeclare } from "../../src/amqp/passive.ts";
import { NORMAL_CLOSE } from "../../src/amqp/refusal.ts";
import { encodeTable, findField, stringField } from "../../src/amqp/tables.ts";
import { REPLY_QUEUE } from "../../src/core/publish/reply-address.ts";
import { type contentOf, decodeProperties, encodeMessage, encodeProperties } from "../support/messages.ts";
import type { Trip } from "./ledger.ts";
import type { ModelClient } from "./model-client.ts";
import { Scratch } from "./scratch.ts";
import { EXCHANGE, idIn, QUEUES, type Sent, type World } from "./world.ts";

type Content = NonNullable<ReturnType<typeof contentOf>>;
export type Outcome = "ack" | "requeue" | "reject";

const CROSSED_TIMEOUT = "a timeout crossed its proxy's settling of a delivery that it never saw";

interface Consumer {
  queue: string;
  prefetch: number;
  unacked: number;
  cancelled: boolean;
  trips: Trip[];
}

export class ClientChannel {
  closing = false;
  hasFailed = false;
  globalPrefetch = 0;
  /** Calls without an answer yet. Some clients send several at once. */
  calls: Method[] = [];
  /** Sequence number to message id. */
  unconfirmed = new Map<number, number>();
  unacked = new Map<number, { trip: Trip; queue: string; consumer?: Consumer }>();
  consumers = new Map<string, Consumer>();
  private readonly queuesRead = new Set<string>();
  private unansweredRemovals = 0;
  private readonly trips: Trip[] = [];
  /** A node that was out of step lacked its scratch queue or exchange. */
  private hadMishap = false;
  private readonly endPurges: (() => void)[] = [];
  private confirming = false;
  private sequence = 0;
  private tag = 0;
  private prefetch = 0;
  /** Publishes that wait for a commit. */
  private transaction: { ids: number[] } | undefined;
  private commits = new Map<Method, number[]>();
  private readonly onAnswers = new Map<Method, (answer: Method) => void>();
  private readonly name: string;
  private readonly scratch: Scratch;
  private readonly usesScratch: boolean;
  private takesReplies = false;
  private errs = false;
  private published: number[] = [];
  private world: World;

  constructor(
    readonly client: ModelClient,
    readonly number: number,
  ) {
    this.world = client.world;
    this.name = `${client.name}.${client.everyChannel.length}`;
    this.scratch = new Scratch(this.world, this, `scratch ${this.name}`);
    this.world.onMishap.set(`scratch ${this.name}`, () => (this.hadMishap = true));
    this.usesScratch = this.world.random.chance(0.3);
  }

  call(method: Method, onAnswer?: (answer: Method) => void) {
    if (onAnswer) this.onAnswers.set(method, onAnswer);
    if (method.name === "basic.get" || method.name === "basic.consume") this.queuesRead.add(method.queue);
    if (/^queue.(purge|delete)$/.test(method.name)) this.unansweredRemovals++;
    this.calls.push(method);
    this.client.send(this.number, method);
  }

  confirm() {
    this.confirming = true;
    this.call({ name: "confirm.select", nowait: false });
  }

  /** After an error, nothing is promised for what was not confirmed. */
  forgive() {
    this.hasFailed = true;
    for (const id of this.published) this.world.mustArrive.delete(id);
  }

  /** Why a node may have closed it, though it did nothing wrong. It may have left before it could hear. */
  get misfortune() {
    if (this.trips.some(({ timedOut }) => timedOut)) return "a delivery that it had timed out";
    if (this.hadMishap) return "a node that was out of step lacked its own queue or exchange";
    if (this.hadCrossedTimeout) return CROSSED_TIMEOUT;
    if (this.client.state === "closed" && this.hadTrip(({ timedOut, holder }) => timedOut && !holder))
      return "a delivery timed out that it had hung up on";
    return this.unansweredRemovals > 0 && !this.world.steady ? "its purge or delete met a fault" : undefined;
  }

  private get hadCrossedTimeout() {
    return this.hadTrip(({ crossedTimeout }) => crossedTimeout);
  }

  /** From one of its queues, to its proxy. */
  private hadTrip(test: (trip: Trip) => unknown) {
    return this.world.ledger.trips.some(
      (trip) => test(trip) && trip.lane.proxy === this.client.proxy && this.queuesRead.has(trip.copy.queue),
    );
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

  private awaitReplies() {
    this.takesReplies = true;
    const flags = { noLocal: false, noAck: true, exclusive: false, nowait: false };
    this.call({
      name: "basic.consume",
      ticket: 0,
      queue: REPLY_QUEUE,
      consumerTag: "replies",
      ...flags,
      arguments: EMPTY,
    });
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
      [30, () => this.publishSome()],
      [this.usesScratch && !this.transaction ? 40 : 0, () => [0, 1, 2].forEach(() => this.scratch.act())],
      [sync(this.takesReplies ? 0 : 3), () => this.awaitReplies()],
      [sync(0.2), () => this.purge(queue)],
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
      [sync(this.unacked.size > 0 ? 4 : 1), () => this.err()],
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

  private purge(queue: string) {
    const end = this.world.ledger.purgeAsked(queue);
    this.endPurges.push(end);
    this.call({ name: "queue.purge", ticket: 0, queue, nowait: false }, end);
  }

  /** Sends a command that is refused, and behind it some that must have no effect. */
  private err() {
    const { world } = this;
    const { random } = world;
    this.errs = true;
    this.forgive();
    if (random.chance(0.3) || this.transaction) this.call(passiveDeclare("missing"));
    else this.publish("missing", random.pick(["spread", "home"]), {});
    if (this.unacked.size > 0) {
      this.client.send(this.number, {
        name: "basic.ack",
        deliveryTag: Math.max(...this.unacked.keys()),
        multiple: true,
      });
      for (const { consumer } of this.unacked.values()) if (consumer) consumer.unacked--;
      this.unacked.clear();
      world.reach("ack behind a refusal");
    }
    if (random.chance(0.5)) {
      const queue = `void ${this.name}`;
      world.forbidden.add(queue);
      this.call({ ...passiveDeclare(queue), passive: false, durable: true });
    }
    // Its close crosses the error.
    if (random.chance(0.5)) this.close();
    this.closing = true;
  }

  private cancel() {
    const [consumerTag, consumer] = [...this.consumers].find(([, { cancelled }]) => !cancelled) ?? [];
    if (!consumer) return;
    consumer.cancelled = true;
    this.call({ name: "basic.cancel", consumerTag: consumerTag!, nowait: false });
  }

  private publishSome() {
    const { random } = this.world;
    const routingKey = random.pick([...QUEUES, ...QUEUES, "both"]);
    const exchange = routingKey === "both" || random.chance(0.2) ? EXCHANGE : "";
    for (let count = 1 + random.below(4); count > 0; count--) {
      const id = this.publish(exchange, routingKey, {
        queues: routingKey === "both" ? QUEUES : [routingKey],
        requester: this.takesReplies && !this.transaction && random.chance(0.5) ? this : undefined,
      });
      this.published.push(id);
      if (this.transaction) {
        this.transaction.ids.push(id);
        this.world.uncommitted.add(id);
      } else if (!this.confirming || this.client.proxy.stoppingSinceMs === undefined) {
        this.world.mustArrive.add(id);
      }
    }
  }

  publish(exchange: string, routingKey: string, facts: Partial<Sent>) {
    const { world, client } = this;
    const { random } = world;
    const key = random.chance(0.2) ? `k${random.below(3)}` : undefined;
    const ordered = !facts.isReply && (key !== undefined || routingKey !== "spread");
    const clusterId = random.chance(0.1) ? random.pick(["", "own", "x".repeat(255)]) : undefined;
    const body = world.newMessage({
      ...facts,
      clusterId,
      stream: ordered ? `${this.name} ${key}` : undefined,
    });
    const headers = key === undefined ? undefined : encodeTable([["x-warren-key", stringField(key)]]);
    const replyTo = facts.requester && !facts.isReply ? REPLY_QUEUE : undefined;
    const mandatory = facts.isRouted !== undefined;
    const method = {
      name: "basic.publish",
      ticket: 0,
      exchange,
      routingKey,
      mandatory,
      immediate: false,
    } as const;
    world.note(`${client.name} →`, this.number, method, idIn(body));
    client.endpoint.write(
      encodeMessage(
        this.number,
        method,
        encodeProperties({ headers, replyTo, clusterId }),
        body,
        client.frameMax,
      ),
    );
    if (this.confirming) this.unconfirmed.set(++this.sequence, idIn(body));
    return idIn(body);
  }

  private settleSome() {
    const { random } = this.world;
    const outcome = random.weighted<Outcome>([
      [7, "ack"],
      [2, "requeue"],
      [1.5, "reject"],
    ]);
    this.settle(random.pick([...this.unacked.keys()]), random.chance(0.4), outcome);
  }

  settle(deliveryTag: number, multiple: boolean, outcome: Outcome) {
    for (const [tag, { trip, consumer }] of this.unacked) {
      if (tag !== deliveryTag && !(multiple && tag < deliveryTag)) continue;
      this.unacked.delete(tag);
      if (consumer) consumer.unacked--;
      trip.outcome = outcome;
      trip.settledAtMs = this.world.nowMs;
      trip.outlivedLane = trip.lane.wasLost;
      trip.behind = [...this.unconfirmed.values()];
    }
    const fields = { deliveryTag, multiple };
    this.client.send(
      this.number,
      outcome === "ack"
        ? { name: "basic.ack", ...fields }
        : { name: "basic.nack", ...fields, requeue: outcome === "requeue" },
    );
  }

  get hasLeft() {
    return this.closing || this.client.state !== "open";
  }

  get isTransactional() {
    return this.transaction !== undefined;
  }

  handle(method: Method, content: ReturnType<typeof contentOf>) {
    const { world, client } = this;
    const where = `${client.name} channel ${this.number}`;
    if (method.name === "basic.ack" || method.name === "basic.nack") return this.confirmed(method, where);
    if (content) this.received(method, content, where);
    if (method.name === "basic.deliver" || method.name === "basic.return") return;
    if (method.name === "basic.cancel") return this.cancelled(method.consumerTag, where);
    if (method.name === "channel.close") {
      if (!this.errs) world.lastChecks.push(() => this.checkClose(method.replyText, where));
      for (const end of this.endPurges) end();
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
    if (/^queue.(purge|delete)-ok$/.test(method.name)) this.unansweredRemovals--;
    if (answers) this.onAnswers.get(call!)?.(method);
    if (method.name === "channel.close-ok") client.channels.delete(this.number);
    else if (call?.name === "basic.qos") {
      this.globalPrefetch = call.global ? call.prefetchCount : 0;
      if (!call.global) this.prefetch = call.prefetchCount;
    } else if (call?.name === "basic.consume" && !call.noAck) {
      this.consumers.set(call.consumerTag, {
        queue: call.queue,
        prefetch: this.prefetch,
        unacked: 0,
        cancelled: false,
        trips: [],
      });
    } else if (call?.name === "basic.cancel") this.consumers.delete(call.consumerTag);
    else if (method.name === "queue.declare-ok" && method.queue.startsWith("warren.gen-")) {
      client.exclusiveQueue = method.queue;
    } else if (call?.name === "tx.commit") {
      for (const id of this.commits.get(call)!) world.confirmedToClient(id);
    }
  }

  private checkClose(text: string, where: string) {
    const { misfortune = "" } = this;
    const isRemoval = /may be only partly|was not (purged|deleted)/.test(text);
    const isExplained = isRemoval
      ? this.unansweredRemovals > 0 && !this.world.steady
      : misfortune && !misfortune.includes("purge");
    this.world.check(isExplained, `${where} was closed: ${text}`);
    this.world.excuse(`closed channel: ${isRemoval ? "its purge or delete met a fault" : misfortune}`);
  }

  private cancelled(consumerTag: string, where: string) {
    const hasHung = this.consumers.get(consumerTag)?.trips.some(({ timedOut }) => timedOut);
    if (!hasHung) {
      this.world.lastChecks.push(() => {
        this.world.check(
          this.hadCrossedTimeout,
          `${where}: a consumer was cancelled over nothing that it got`,
        );
        this.world.excuse(`cancelled consumer: ${CROSSED_TIMEOUT}`);
      });
    }
    this.world.reach("cancelled by a timeout");
    this.consumers.delete(consumerTag);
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

  private received(method: Method, content: Content, where: string) {
    const { world } = this;
    const id = idIn(content.body);
    const { requester, isReply, clusterId } = world.messages[id];
    const properties = decodeProperties(content.properties);
    world.checkBody(content.body);
    world.check(properties.clusterId === clusterId, `${where} got another cluster_id with message ${id}`);
    const short = content.frameSizes.slice(0, -1).some((size) => size !== this.client.frameMax);
    world.check(!short, `${where} got a body frame that is not full`);
    if (method.name === "basic.return") return void this.scratch.returnsDue.delete(id);
    if (isReply) {
      world.check(requester === this, `${where} got another channel's reply`);
      world.reach("direct reply");
      return void world.repliesDue.delete(id);
    }
    this.delivered(method as Method<"basic.deliver" | "basic.get-ok">, content, where);
    if (!requester || this.closing || this.transaction || this.client.state !== "open") return;
    world.repliesDue.add(this.publish("", properties.replyTo!, { requester, isReply: true }));
  }

  private delivered(method: Method<"basic.deliver" | "basic.get-ok">, content: Content, where: string) {
    const { world } = this;
    world.check(method.deliveryTag === ++this.tag, `${where} got tag ${method.deliveryTag}, not ${this.tag}`);
    const consumer = method.name === "basic.deliver" ? this.consumers.get(method.consumerTag) : undefined;
    world.check(consumer || method.name === "basic.get-ok", `${where} got a delivery for no consumer`);
    const { queue, noAck } = consumer
      ? { ...consumer, noAck: false }
      : (this.calls[0] as Method<"basic.get">);
    if (noAck) return;
    const number = findField(decodeProperties(content.properties).headers!, "trip")!.value;
    const trip = world.ledger.trips[Number(number.toString())];
    world.check(trip.copy.queue === queue, `${where} got message ${trip.copy.name} from ${queue}`);
    world.ledger.handOut(trip, this);
    this.trips.push(trip);
    consumer?.trips.push(trip);
    this.unacked.set(method.deliveryTag, { trip, queue, consumer });
    if (!consumer) return;
    const { prefetch } = consumer!;
    world.check(
      ++consumer!.unacked <= (prefetch || Infinity),
      `${where}: a consumer is over its prefetch of ${prefetch}`,
    );
    const total = [...this.unacked.values()].filter((each) => each.consumer).length;
    world.check(total <= (this.globalPrefetch || Infinity), `${where} is over its global prefetch`);
  }
}
