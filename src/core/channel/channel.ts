import { reframe } from "../../amqp/content.ts";
import { ARGUMENTS_OFFSET, frameEnd, methodIdAt, readLongLong } from "../../amqp/frames.ts";
import { ACK, type Method, PUBLISH, decodeMethod, undecodable } from "../../amqp/methods.ts";
import { type CloseReason, Refusal, reason, refuse } from "../../amqp/refusal.ts";
import { Fifo } from "../../support/fifo.ts";
import { describeRefusal } from "./ask.ts";
import type { Call, Task } from "../upstream/call.ts";
import { Consumers } from "../consume/consumers.ts";
import { Deliveries } from "../consume/deliveries.ts";
import { SECOND_OPEN, execute } from "./execute.ts";
import { LeftLanes } from "./left-lanes.ts";
import { Order, Voided } from "./order.ts";
import type { ChannelClient, ChannelHub } from "./needs.ts";
import type { Poll } from "./poll.ts";
import type { Lane, LaneOwner } from "../upstream/lane.ts";
import { CLOSE_MS, COMMAND_OVERHEAD_BYTES, LAST_CONFIRMS_MS } from "../limits.ts";
import type { Node } from "../upstream/node.ts";
import { EXCHANGE_OFFSET } from "../publish/placement.ts";
import { Publisher } from "../publish/publisher.ts";
import { Publish } from "../upstream/publish.ts";
import { findStamp, removeStamp } from "../stamps/stamp.ts";
import type { Transaction } from "./transaction.ts";
import { returnStaleParked } from "../consume/parking.ts";

type Command = Publish | { readonly method: Method | Refusal; readonly costBytes: number };

const ACK_FRAME_BYTES = 21;

/**
 * One channel of a client. It runs the client's commands strictly in order, and holds all their state,
 * so nothing outlives it. It may outlive its number: a closed channel stays until its publishes are confirmed.
 */
export class Channel implements LaneOwner {
  readonly hub: ChannelHub;
  readonly client: ChannelClient;
  readonly number: number;
  readonly lanes = new Map<Node, Lane>();
  readonly publisher: Publisher;
  readonly deliveries: Deliveries;
  readonly consumers: Consumers = new Consumers(this);
  readonly order: Order = new Order(this);
  transaction: Transaction | undefined;
  poll: Poll | undefined;
  /** The queues that it has lately asked for a message. */
  polled: Set<string> | undefined;
  lastQueue = "";
  /** The client may still be sent frames on it. */
  writable = true;
  /** Why the proxy or a node is closing it. */
  failure: CloseReason | undefined;
  private readonly commands = new Fifo<Command>();
  private left: LeftLanes | undefined;
  private task: Task | undefined;
  private running = false;
  private runAgain = false;
  /** `finishing`: no new commands, and the queued ones run out. `winding`: its lanes close. */
  private stage: "open" | "finishing" | "winding" | "gone" = "open";
  private closingLanes: Lane[] = [];
  private closeOkOwed = false;
  private answerByMs = Infinity;
  /** The client has sent `channel.open` on its number, which is an error even once it is closing. */
  private reopened = false;
  /** A publish was turned away, so what follows it is too. */
  private deaf = false;
  private deferredCancels: Method[] | undefined;

  constructor(hub: ChannelHub, client: ChannelClient, number: number) {
    this.hub = hub;
    this.client = client;
    this.number = number;
    this.publisher = new Publisher(hub, client, this);
    this.deliveries = new Deliveries(this);
  }

  /** The client awaits an answer or a confirm. */
  get owesClient(): boolean {
    const { publisher } = this;
    return !!this.task || this.commands.length > 0 || (publisher.confirming && publisher.pending > 0);
  }

  /** A command that it has begun has not ended. */
  get isBusy(): boolean {
    return !!this.task || this.publisher.pending > 0 || this.order.isHolding;
  }

  get allLanes(): Lane[] {
    return [...this.lanes.values(), ...(this.left?.all ?? [])];
  }

  get hasPendingPublishes(): boolean {
    return this.publisher.pending > 0 || this.commands.length > 0;
  }

  reply(method: Method): void {
    if (this.deferredCancels && method.name === "basic.cancel") this.deferredCancels.push(method);
    else if (this.writable) this.client.wire.method(this.number, method);
  }

  /** A delete is answered before it cancels the channel's own consumers, though the home is done long before. */
  deferCancels(): void {
    this.deferredCancels = [];
  }

  sendCancels(): void {
    const cancels = this.deferredCancels;
    this.deferredCancels = undefined;
    if (cancels) for (const cancel of cancels) this.reply(cancel);
  }

  /** Its lane on a node, or undefined while there is no link for one. `urgent` if the client is waiting. */
  laneOn(node: Node, urgent = true): Lane | undefined {
    let lane = this.lanes.get(node);
    if (lane) return lane;
    lane = this.client.links.openLane(node, this, urgent);
    if (!lane) return undefined;
    this.lanes.set(node, lane);
    this.consumers.laneOpened(lane);
    return lane;
  }

  /** Its client has another link to the node now. It must not be busy. */
  leave(node: Node): void {
    const lane = this.lanes.get(node);
    if (lane && this.lanes.delete(node)) this.keepLane(lane);
    this.consumers.incomplete = this.consumers.plan.isStale = true;
  }

  keepLane(lane: Lane): Lane {
    (this.left ??= new LeftLanes(this)).add(lane);
    return lane;
  }

  private forget(lane: Lane): void {
    if (this.lanes.get(lane.node) === lane) this.lanes.delete(lane.node);
    else this.left?.delete(lane);
  }

  /** A command from the client. Publishes and acks on an idle channel skip the queue and the decoder. */
  command(bytes: Buffer, start: number, end: number): void {
    const id = methodIdAt(bytes, start);
    if (id === PUBLISH) return this.publish(bytes, start, end);
    if (id === ACK && end - start === ACK_FRAME_BYTES && this.isIdle && !this.deaf) {
      const at = start + ARGUMENTS_OFFSET;
      const tag = readLongLong(bytes, at);
      if (this.deliveries.unacked.get(tag))
        return this.deliveries.settle(tag, (bytes[at + 8]! & 1) !== 0, "ack", id);
    }
    const method = this.poll?.isAt(bytes, start, end) ? this.poll.method : decodeMethod(bytes, start);
    if (method.name === "channel.open") {
      if (!this.writable) throw new Refusal(SECOND_OPEN);
      this.reopened = true;
    }
    if (method.name === "channel.close") this.closeRequested();
    else if (method.name === "channel.close-ok" && this.failure && !this.writable)
      this.client.freeNumber(this);
    else this.enqueue({ method, costBytes: end - start + COMMAND_OVERHEAD_BYTES });
  }

  private get isIdle(): boolean {
    return (
      this.stage === "open" &&
      !this.task &&
      this.commands.length === 0 &&
      !this.publisher.isWaiting &&
      !this.client.pausedBy &&
      this.hub.lease.isHeld
    );
  }

  private publish(bytes: Buffer, start: number, end: number): void {
    const routingKey = start + EXCHANGE_OFFSET + 1 + bytes[start + EXCHANGE_OFFSET]!;
    if (routingKey + bytes[routingKey]! + 3 !== frameEnd(bytes, start)) undecodable(PUBLISH);
    // Never confirmed, so the client sends it again, once, through another proxy.
    this.deaf ||= this.client.refusesPublishes && this.publisher.confirming;
    if (this.deaf) return;
    if (this.hub.budget.refusesPublish(this.client.isYoung)) {
      refuse(
        "RESOURCE_ERROR",
        "Warren holds all the unconfirmed publishes that it can: the nodes are blocked or down",
        PUBLISH,
      );
    }
    if (this.stage !== "open") return;
    const publish = new Publish(bytes, start, end, this.client.account.chunkOf(bytes));
    if (!this.isIdle || this.transaction) return this.enqueue(publish);
    this.client.hold(publish.costBytes);
    this.publisher.accept(publish);
  }

  oversized(sizeBytes: number): void {
    const text = `message size ${sizeBytes} is larger than configured max size ${this.hub.settings.messageBytes}`;
    this.enqueue({
      method: new Refusal(reason("PRECONDITION_FAILED", text, PUBLISH)),
      costBytes: COMMAND_OVERHEAD_BYTES,
    });
  }

  private enqueue(command: Command): void {
    if (this.stage !== "open" || this.deaf) return;
    this.client.hold(command.costBytes);
    this.commands.push(command);
    this.wake();
  }

  /** Does all that can be done now. */
  wake(): void {
    this.runAgain = true;
    if (this.running || this.client.links.isDropping) return;
    this.running = true;
    try {
      while (this.runAgain && this.stage !== "gone") {
        this.runAgain = false;
        this.run();
      }
    } finally {
      this.running = false;
    }
  }

  private run(): void {
    // Winding down needs no lease, and an abandoned channel has nothing else left.
    const hasWork =
      this.stage === "open" || this.task || this.commands.length > 0 || this.publisher.isWaiting;
    if (hasWork && !this.hub.lease.isHeld) return;
    if (this.consumers.incomplete) this.consumers.reconcile();
    this.publisher.sendWaiting();
    this.order.release();
    this.deliveries.receipts.advance();
    if (this.deliveries.suspects.isDeciding) this.deliveries.suspects.advance();
    for (;;) {
      if (this.task && !this.step(this.task)) return;
      if (this.client.pausedBy) return;
      if (this.publisher.isWaiting) break;
      const command = this.commands.shift();
      if (!command) break;
      if (command instanceof Publish && !this.transaction) {
        this.publisher.accept(command);
        continue;
      }
      this.client.release(command.costBytes);
      if (command instanceof Publish) this.task = this.transaction!.add(command);
      else this.task = execute(this, command.method);
    }
    if (this.stage !== "open" && this.commands.length === 0) this.windDown();
  }

  /** True once the task has ended. */
  private step(task: Task): boolean {
    try {
      if (!task.next().done) return false;
      this.task = undefined;
    } catch (error) {
      this.task = undefined;
      if (error instanceof Refusal) this.fail(error.reason);
      else if (!(error instanceof Voided)) throw error;
    }
    return true;
  }

  /** A method that is under way still reaches every node, or the nodes would drift apart. */
  fail(closeReason: CloseReason, refusesCommand = true): void {
    // What follows a refused command is void. A timeout refuses none.
    if (refusesCommand) this.dropCommands();
    if (closeReason.replyCode >= 500) return this.client.close(closeReason);
    this.failure ??= closeReason;
    this.consumers.retired = true;
    this.finish();
  }

  dropCommands(): void {
    this.order.refused = true;
    for (const command of this.commands.extract()) {
      this.client.release(command.costBytes);
      if (command instanceof Publish) command.unpin();
    }
  }

  private closeRequested(): void {
    if (this.writable) {
      this.closeOkOwed = true;
      return this.finish();
    }
    // The closes crossed.
    if (this.client.writable) this.client.wire.method(this.number, { name: "channel.close-ok" });
    this.client.freeNumber(this);
  }

  /** Takes no more commands, and closes once it has carried out those it has. */
  finish(): void {
    if (this.stage === "open") {
      this.stage = "finishing";
      this.answerByMs = this.hub.nowMs + CLOSE_MS;
    }
    this.wake();
  }

  /** Closing a lane would cost the confirms of its publishes, so each closes only once it has none. */
  private windDown(): void {
    const { consumers, publisher, order } = this;
    if (this.hub.nowMs >= this.answerByMs) order.dropHeld();
    const closingMs = this.hub.nowMs - (this.answerByMs - CLOSE_MS);
    const isOverdue = this.hub.isLone && this.stage === "winding" && closingMs >= LAST_CONFIRMS_MS;
    for (const lane of this.allLanes) {
      if (lane.heldSettlements > 0) continue;
      if (lane.publishes.size > 0) {
        if (isOverdue) lane.requeueSeen();
        continue;
      }
      this.forget(lane);
      lane.close(this);
      this.deliveries.laneEnded(lane);
      // What the close requeues or deletes must be done before the client hears that it is closed.
      if (!lane.onlyPublished) this.closingLanes.push(lane);
    }
    if (this.stage === "finishing") {
      this.stage = "winding";
      this.transaction?.rollback();
      consumers.endAll();
      this.deliveries.end(publisher.pending > 0);
    }
    this.closingLanes = this.closingLanes.filter(
      (lane) => lane.state !== "gone" && lane.link.blocked === undefined && lane.node.isAwaited,
    );
    if (publisher.pending > 0 || (this.closingLanes.length > 0 && this.hub.nowMs < this.answerByMs)) return;
    this.stage = "gone";
    this.deliveries.receipts.end();
    this.answerClose();
    this.client.channelEnded(this);
  }

  private answerClose(): void {
    if (!this.writable) return;
    if (this.failure) this.reply({ ...this.failure, name: "channel.close" });
    if (this.closeOkOwed) {
      this.reply({ name: "channel.close-ok" });
      this.client.freeNumber(this);
    }
    if (!this.failure && !this.closeOkOwed) return;
    this.writable = false;
    if (this.reopened) this.client.close(SECOND_OPEN);
  }

  /** Gives up everything that still waits for a node. */
  abandon(): void {
    this.dropCommands();
    this.order.dropHeld();
    this.task = undefined;
    for (const lane of this.lanes.values()) this.publisher.reclaim(lane, Infinity);
    this.publisher.abandonWaiting();
    for (const lane of this.allLanes) lane.close();
    this.answerByMs = 0;
    if (this.stage === "open") this.stage = "finishing";
    this.wake();
  }

  tick(): void {
    const { consumers, deliveries } = this;
    for (const consumer of deliveries.congested) returnStaleParked(consumer);
    for (const lane of this.lanes.values()) lane.sendLateAck();
    this.left?.tick();
    consumers.tick();
    if (this.hub.nowMs >= this.answerByMs && (this.failure || !this.hasPendingPublishes)) this.answerClose();
    if (consumers.incomplete || !this.isIdle || this.order.isHolding || deliveries.suspects.isDeciding)
      this.wake();
  }

  confirmed(lane: Lane, sequence: number, multiple: boolean, accepted: boolean): void {
    this.publisher.confirmed(lane, sequence, multiple, accepted);
    this.deliveries.receipts.advance();
    if (this.task || this.stage !== "open" || this.order.isHolding) this.wake();
  }

  delivered(lane: Lane, bytes: Buffer, start: number, end: number): void {
    this.deliveries.arrive(lane, bytes, start, end);
  }

  returned(lane: Lane, bytes: Buffer, start: number, end: number): void {
    const { frameMax, wire } = this.client;
    this.hub.stats.returned++;
    if (!this.writable) return;
    const stamp = findStamp(bytes, start);
    const lent = bytes.subarray(stamp < 0 ? start : removeStamp(bytes, start, stamp), end);
    const message = lane.link.frameMax === frameMax ? lent : reframe(lent, frameMax);
    wire.message(this.number, message, 0, message.length);
  }

  cancelled(lane: Lane, consumerTag: string): void {
    this.consumers.cancelledBy(lane, consumerTag);
    this.wake();
  }

  lost(lane: Lane, closeReason: CloseReason | undefined, culprit: Call | undefined): void {
    const oldestIsUnseen = lane.deliveries.get(lane.deliveries.lowest())?.isSeen === false;
    this.forget(lane);
    this.deliveries.laneEnded(lane);
    const consumers = [...this.consumers.on(lane).values()].map(({ place }) => place.consumer);
    this.consumers.laneLost(lane);
    if (culprit) {
      // Before the client's own error, a publish was routed, and replaying it could only duplicate it.
      this.publisher.reclaim(lane, culprit.decisive ? culprit.nextSequence : 0);
      if (culprit.decisive) this.consumers.retired = true;
      else this.hub.disagree(lane.node, describeRefusal(culprit));
    } else if (!closeReason) {
      this.publisher.reclaim(lane, lane.link.poisoned ? Infinity : 0);
    } else if (closeReason.classId === 0 && oldestIsUnseen) {
      // A consumer timeout over a message that the client never saw.
      this.publisher.reclaim(lane, 0);
    } else {
      if (closeReason.classId === 0) this.publisher.reclaim(lane, 0);
      else this.publisher.refused(lane);
      this.fail(closeReason, closeReason.classId !== 0);
    }
    // A client that is told expects its last acks to be void. Nobody expects that of a drop.
    if (!this.consumers.retired || this.deliveries.suspects.hasDropped) this.hub.copies.laneLost(lane);
    if (closeReason && !this.consumers.retired && this.client.owned.diesWith(consumers)) {
      this.client.links.restoreAgain(lane.node);
    }
  }
}
