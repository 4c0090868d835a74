/**
 * Makes one temporary queue again on another broker, with its bindings and messages, under one client's login. Every
 * client of the vhost is paused meanwhile, and no other consumes the queue.
 */

import { userIdOf } from "../../amqp/content.ts";
import { frameEnd } from "../../amqp/frames.ts";
import { EMPTY, type Method, decodeMethod } from "../../amqp/methods.ts";
import { passiveDeclare, passiveExchange } from "../../amqp/passive.ts";
import { CLASSIC, encodeTable, findField, stringField, stringOf } from "../../amqp/tables.ts";
import { stemOf } from "../../amqp/text.ts";
import type { Channel } from "../channel/channel.ts";
import { messageCount } from "../channel/topology-methods.ts";
import type { Client } from "../client/client.ts";
import type { Consumer } from "../consume/consumer.ts";
import { Delivery } from "../consume/deliveries.ts";
import { CARRIED_BYTES, CARRIED_MESSAGES, CARRY_GETS, PARKED_OVERHEAD_BYTES } from "../limits.ts";
import { republished } from "../publish/republish.ts";
import { hashText } from "../stamps/stamp.ts";
import type { Call, Task } from "../upstream/call.ts";
import type { Lane, LaneOwner } from "../upstream/lane.ts";
import type { Link } from "../upstream/link.ts";
import {
  answered,
  arrivals,
  ask,
  deliveriesOf,
  type Held,
  NOBODY,
  openLane,
  ownConsumers,
  settle,
  Unmoved,
} from "./steps.ts";

const PUBLISHED = "something other than Warren's clients published to it meanwhile";
const EXPIRED = "a message that it had delivered has expired";
const BIND = { name: "queue.bind", ticket: 0, routingKey: "", nowait: false } as const;
/** On a headers exchange. With no arguments at all, a binding matches everything. */
const MATCHES_NOTHING = encodeTable([["x-match", stringField("any")]]);

type Taken = Held & { readonly message: Buffer };

/** A requeue from another broker takes a longer way to the queue than a get, which may overtake it. */
const isNear = ({ link }: Lane): boolean => link.broker.isDrained;
const LATE_REQUEUE_MS = 100;
const LATE_PUBLISH_MS = 1000;
const NOT_FIFO = ["x-max-priority", "x-max-length", "x-max-length-bytes"];

/** How many of these, from the first, come back in a known order: those on one lane, and from afar only for a consumer. */
function runOf(all: readonly Held[]): number {
  const batch = all.slice(0, CARRY_GETS).map(({ delivery }) => delivery);
  const { lane } = batch[0]!;
  const other = batch.findIndex(
    (each) => each.lane !== lane || !(isNear(lane) || each.source?.state === "live"),
  );
  return other < 0 ? batch.length : Math.max(1, other);
}

export class QueueMove {
  readonly queue: string;
  /** The old queue or its deliveries have been touched, so there is no way back. */
  isCommitted = false;
  private readonly client: Client;
  private readonly from: Link;
  private readonly to: Link;
  private readonly declare: Method<"queue.declare">;
  private bindings: readonly Method<"queue.bind">[];
  /**
   * Names an exchange, through which messages keep their routing keys, and a queue with the same bindings, which
   * keeps that and other auto-delete exchanges alive and shows whether anything was published meanwhile. As it begins like the queue's
   * own name, the client's permissions are likely to cover it.
   */
  private readonly helper: string;
  private readonly helpers = { exchange: false, queue: false };
  private readonly ready: Buffer[] = [];
  /** The old queue's deliveries of what `takeBack` gave back. */
  private readonly retaken: Delivery[] = [];
  private readonly diverted: Buffer[] = [];
  private fetching: Lane | undefined;
  private storedBytes = 0;
  private isGone = false;

  constructor(
    client: Client,
    [from, to]: readonly [Link, Link],
    declare: Method<"queue.declare">,
    bindings: readonly Method<"queue.bind">[],
  ) {
    this.client = client;
    this.from = from;
    this.to = to;
    this.declare = declare;
    this.bindings = bindings;
    this.queue = declare.queue;
    this.helper = `${stemOf(declare.queue)}.warren-${client.hub.host.randomName().slice(0, 8)}`;
  }

  private get consumers(): Consumer[] {
    return ownConsumers(this.client, this.queue);
  }

  /** What expires while the client holds it is no loss, since a requeue would have been its end too. */
  private get hasTtl(): boolean {
    return !!findField(this.declare.arguments, "x-message-ttl");
  }

  /** Fetches what is ready, and tries all that the login must be allowed. `end` then leaves the queue as it was. */
  *take(): Task {
    const { client, queue } = this;
    const counts = yield* settle(client, this.from, queue);
    this.isGone = !counts;
    if (!counts) return;
    if (counts.consumerCount !== this.consumers.flatMap(({ seats }) => seats).length)
      throw new Unmoved("another connection consumes it");
    const unacked = deliveriesOf(client, queue).length;
    if (counts.messageCount + unacked > CARRIED_MESSAGES)
      throw new Unmoved(`it has over ${CARRIED_MESSAGES} messages`);
    const limit = findField(this.declare.arguments, "x-max-length");
    // What the client holds must pass through the queue, one at a time.
    if (limit && Math.max(counts.messageCount, Math.min(unacked, 1)) > Number(stringOf(limit)))
      throw new Unmoved("it is over its length limit");
    if (!this.declare.exclusive) yield* ask(this.from, this.declare);
    this.helpers.exchange = counts.messageCount + unacked > 0;
    if (this.helpers.exchange || this.bindings.length > 0) yield* this.watch();
    yield* this.fetch(counts.messageCount);
  }

  private *watch(): Task {
    const { helper, to } = this;
    this.helpers.queue = true;
    yield* ask(to, { ...passiveDeclare(helper), passive: false, exclusive: true, arguments: CLASSIC });
    if (this.helpers.exchange)
      yield* ask(
        to,
        { ...passiveExchange(helper), passive: false, type: "headers", autoDelete: true },
        { ...BIND, queue: helper, exchange: helper, arguments: MATCHES_NOTHING },
      );
    for (let left = this.bindings; left.length > 0;) {
      try {
        yield* ask(to, ...left.map((binding) => ({ ...binding, queue: helper })));
        return;
      } catch (error) {
        const refused =
          error instanceof Unmoved && error.call?.refusal?.replyCode === 404 && error.call.method;
        if (!refused || refused.name !== "queue.bind") throw error;
        // Its exchange was deleted through another proxy.
        left = this.bindings = this.bindings.filter(({ exchange }) => exchange !== refused.exchange);
      }
    }
  }

  private *fetch(count: number): Task {
    let largestBytes = CARRIED_BYTES;
    for (let left = count; left > 0;) {
      const lane = (this.fetching ??= openLane(this.from, NOBODY));
      const room = Math.ceil((CARRIED_BYTES + 1 - this.storedBytes) / largestBytes);
      const length = Math.min(left, room, CARRY_GETS, 2 * this.ready.length + 1);
      const calls = yield* answered(Array.from({ length }, () => this.get(lane)));
      if (this.ready.length === 0) largestBytes = 1;
      for (const { message } of calls) {
        if (!message) continue;
        this.ready.push(this.keep(message));
        largestBytes = Math.max(largestBytes, message.length);
      }
      left -= length;
    }
  }

  private get(lane: Lane, onDone?: (call: Call) => void): Call {
    return lane.call({ name: "basic.get", ticket: 0, queue: this.queue, noAck: false }, onDone);
  }

  private keep(message: Buffer): Buffer {
    const { account, login } = this.client;
    this.storedBytes += message.length + PARKED_OVERHEAD_BYTES;
    account.stored.add(message.length + PARKED_OVERHEAD_BYTES);
    if (this.storedBytes > CARRIED_BYTES) throw new Unmoved(`it holds over ${CARRIED_BYTES / 2 ** 20} MiB`);
    if ((userIdOf(message, 0) ?? login!.username) !== login!.username)
      throw new Unmoved("it holds a message with another user's user_id");
    const headerAt = frameEnd(message, 0);
    if (frameEnd(message, headerAt) - headerAt > this.to.frameMax)
      throw new Unmoved("it holds a message whose headers are over its client's frame_max");
    return message;
  }

  /** Its consumers are left without seats, until `end`. */
  *put(): Task {
    const { from, to, queue, helper, consumers } = this;
    if (this.isGone) return;
    this.isCommitted = true;
    for (const consumer of consumers) consumer.isMoving = true;
    const taken = yield* this.takeBack();
    const removal = { name: "queue.delete", ticket: 0, ifUnused: false, nowait: false } as const;
    yield* ask(from, { ...removal, queue, ifEmpty: true });
    // A channel goes on waiting for these acks, though their queue has gone.
    for (const { lane, laneTag } of this.retaken.splice(0)) lane.settle(laneTag, "ack");
    for (const consumer of consumers) consumer.channel.consumers.unseat(consumer);
    yield* this.declareAgain();
    const own = this.helpers.exchange ? [{ ...BIND, queue, exchange: helper, arguments: EMPTY }] : [];
    yield* ask(to, ...this.bindings, ...own);
    yield* this.handBack(taken);
    if (this.ready.length > 0) yield* this.refill();
    const [watched] = this.helpers.queue ? yield* ask(to, { ...removal, queue: helper, ifEmpty: false }) : [];
    this.helpers.queue = false;
    while (consumers.some(({ seats }) => seats.length > 0)) yield;
    if (this.diverted.length + (watched ? messageCount(watched) : 0) > 0) throw new Unmoved(PUBLISHED);
  }

  /** The new broker may not have heard of the delete yet. */
  private *declareAgain(): Task {
    for (; ; yield) {
      try {
        yield* ask(this.to, this.declare);
        return;
      } catch (error) {
        if (!(error instanceof Unmoved) || error.call?.refusal?.replyCode !== 405) throw error;
      }
    }
  }

  /**
   * The proxy has kept no copy of what the client holds unacked. So each goes back to the queue, which is empty by now,
   * and comes straight out again: to a consumer that has credit, or else to the get behind it.
   */
  private *takeBack(): Task<Taken[]> {
    const { consumers, diverted } = this;
    for (const consumer of consumers) {
      consumer.divert = (lane, message): void => {
        if (!consumer.noAck) this.hold(lane, message);
        diverted.push(message);
      };
    }
    const taken: Taken[] = [];
    const left = deliveriesOf(this.client, this.queue);
    while (left.length > 0)
      taken.push(
        ...(yield* this.retake(left.splice(0, consumers.length > 1 || this.hasTtl ? 1 : runOf(left)))),
      );
    if (taken.length === 0) for (const consumer of consumers) consumer.divert = undefined;
    return taken;
  }

  private *retake(batch: readonly Held[]): Task<Taken[]> {
    const { diverted } = this;
    const { host } = this.client.hub;
    const { lane } = batch[0]!.delivery;
    const get = (): Call => this.get(lane, ({ message }) => message && this.hold(lane, message));
    const gets = batch.map(({ delivery }) => {
      delivery.giveBack();
      return get();
    });
    const missing = (): number => gets.filter(({ message }) => !message).length - diverted.length;
    yield* answered(gets);
    const untilMs = host.clockMs() + LATE_REQUEUE_MS;
    for (; missing() > 0; yield) {
      yield* arrivals(this.consumers);
      if (missing() <= 0 || isNear(lane) || host.clockMs() > untilMs) break;
      if (batch.length === 1) yield* answered([(gets[0] = get())]);
    }
    if (missing() > 0 && this.hasTtl) return [];
    if (missing() !== 0) throw new Unmoved(missing() > 0 ? EXPIRED : PUBLISHED);
    if (!isNear(lane) && batch.length > 1 && diverted.length < batch.length)
      throw new Unmoved("its unacked messages came back in an unknown order");
    return batch.map((held, index) => {
      const message = this.keep(gets[index]!.message ?? diverted.shift()!);
      if (!(decodeMethod(message, 0) as Method<"basic.deliver">).redelivered) throw new Unmoved(PUBLISHED);
      return { ...held, message };
    });
  }

  private hold(lane: Lane, message: Buffer): void {
    const { deliveryTag } = decodeMethod(message, 0) as Method<"basic.deliver">;
    this.retaken.push(new Delivery(lane, deliveryTag, undefined, ""));
  }

  /**
   * Each is fetched from the new queue as soon as it is in it, and stands for the one that the client holds. A queue
   * that could drop or reorder what waits in it gets one at a time.
   */
  private *handBack(taken: readonly Taken[]): Task {
    const isFifo = !NOT_FIFO.some((name) => findField(this.declare.arguments, name));
    const lanes = new Map<Channel, Lane>();
    for (const left = [...taken]; left.length > 0;) {
      const { channel } = left[0]!;
      const lane = lanes.get(channel) ?? channel.keepLane(openLane(this.to, channel));
      lanes.set(channel, lane);
      const other = left.findIndex((each, index) => each.channel !== channel || (index > 0 && !isFifo));
      yield* this.handBackOn(lane, left.splice(0, other < 0 ? left.length : other));
    }
  }

  /** A leader locator may have put the queue on a third broker, where a get can overtake the publish before it. */
  private *handBackOn(lane: Lane, taken: readonly Taken[]): Task {
    const { host } = this.client.hub;
    let [count, heardAtMs] = [0, host.clockMs()];
    const get = (): Call =>
      this.get(lane, ({ reply }) => {
        if (reply?.name !== "basic.get-ok") return;
        taken[count++]!.delivery.moveTo(lane, reply.deliveryTag);
        heardAtMs = host.clockMs();
      });
    yield* answered(taken.map(({ message }) => (this.publish(lane, message), get())));
    while (count < taken.length) {
      if (host.clockMs() - heardAtMs > LATE_PUBLISH_MS)
        throw new Unmoved("the new queue dropped a message that its client holds");
      yield* answered(taken.slice(count).map(get));
    }
  }

  private *refill(): Task {
    let [confirmed, isNacked] = [0, false];
    const owner: LaneOwner = {
      ...NOBODY,
      confirmed(_lane, sequence, _multiple, accepted) {
        confirmed = Math.max(confirmed, sequence);
        isNacked ||= !accepted;
      },
    };
    const lane = openLane(this.to, owner);
    lane.call({ name: "confirm.select", nowait: false });
    for (const message of this.ready) this.publish(lane, message);
    while (confirmed < this.ready.length && lane.state === "open") yield;
    lane.close();
    if (isNacked || confirmed < this.ready.length) throw new Unmoved("the new queue refused its messages");
  }

  private publish({ link, number }: Lane, message: Buffer): void {
    const { hub, vhost } = this.client;
    const how = { frameMax: link.frameMax, stamper: hub.copies.stamper, vhostHash: hashText(0, vhost) };
    const bytes = republished(message, { exchange: this.helper, mandatory: false }, how);
    link.wire.frames(number, bytes, 0, bytes.length);
  }

  /** Ends what it began, however far it has come. What it has fetched from a queue that is still there goes back. */
  end(): void {
    const { helper, helpers, to } = this;
    this.client.account.stored.add(-this.storedBytes);
    this.fetching?.close();
    for (const delivery of this.retaken.splice(0)) delivery.giveBack();
    for (const consumer of this.isCommitted ? this.consumers : []) consumer.endMove();
    const common = { ticket: 0, ifUnused: false, nowait: false };
    if (to.stage !== "open") return;
    const tidy = (method: Method): void => {
      const lane = to.openLane(0xffff, NOBODY);
      lane?.call(method, () => lane.close());
    };
    if (helpers.exchange) tidy({ name: "exchange.delete", ...common, exchange: helper });
    if (helpers.queue) tidy({ name: "queue.delete", ...common, queue: helper, ifEmpty: false });
  }
}
