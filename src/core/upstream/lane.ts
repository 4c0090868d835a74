import { correlationIdOf, reframe } from "../../amqp/content.ts";
import {
  ARGUMENTS_OFFSET,
  LARGE_BYTES,
  copyOf,
  frameEnd,
  methodIdAt,
  readLongLong,
} from "../../amqp/frames.ts";
import {
  ACK,
  DELIVER,
  GET_EMPTY,
  GET_OK,
  type Method,
  NACK,
  NO_MESSAGE,
  RETURN,
  decodeMethod,
} from "../../amqp/methods.ts";
import { type CloseReason, NORMAL_CLOSE } from "../../amqp/refusal.ts";
import { Call } from "./call.ts";
import type { LeaderWatch } from "./leader-watch.ts";
import type { Link } from "./link.ts";
import type { Node } from "./node.ts";
import type { Publish } from "./publish.ts";
import type { CopyLane } from "../stamps/copy.ts";
import { type Stamper, roomForStamp } from "../stamps/stamp.ts";
import { CALL_MS, FAST_POLLS, REMEMBERED_CALLS } from "../limits.ts";
import { Pace } from "../pacer.ts";
import { SequenceMap } from "../sequence-map.ts";
import type { Disposition } from "../wire.ts";

export interface LaneOwner {
  /** A call was answered, or the lane finished closing. */
  wake(): void;
  confirmed?(lane: Lane, sequence: number, multiple: boolean, accepted: boolean): void;
  delivered?(lane: Lane, bytes: Buffer, start: number, end: number): void;
  returned?(lane: Lane, bytes: Buffer, start: number, end: number): void;
  cancelled?(lane: Lane, consumerTag: string): void;
  /** The link went, or the node closed the lane: over `culprit`, or else over a publish or a timeout. */
  lost?(lane: Lane, reason: CloseReason | undefined, culprit: Call | undefined): void;
}

/** The subscription that a delivery came through. */
export interface Source {
  unsettled: number;
  /** Its acks wait, so that the node runs out of credit for it. */
  readonly withholdsAcks: boolean;
}

/** One channel on one link. It is never reused: a late frame or ack for it can reach nothing else. */
export class Lane implements CopyLane {
  readonly link: Link;
  readonly node: Node;
  readonly number: number;
  /** Only once a broker of its cluster has failed. */
  watch: LeaderWatch | undefined;
  state: "open" | "closing" | "gone" = "open";
  /** Unconfirmed, by the node's sequence number. */
  readonly publishes = new SequenceMap<Publish>();
  /** Unsettled, parked or not, by the node's delivery tag. */
  readonly deliveries = new SequenceMap<{
    readonly isSeen: boolean;
    readonly source: Source | undefined;
  }>();
  /** It has carried nothing but publishes, so closing it changes nothing that a client could see. */
  onlyPublished = true;
  /** The publish whose latency is being measured, and when it was sent. */
  timedSequence = 0;
  timedAtMs = 0;
  readonly pace: Pace = new Pace();
  /** The node is being asked whether another consumer could take what is parked from here. */
  checkingParked = false;
  /** The number that its next publish gets. */
  nextSequence = 1;
  /** The last publish that the node is known to have taken: it has routed those up to here, and refused none. */
  taken = 0;
  /** The client's acks, nacks and rejects for it that wait for publishes on other lanes. */
  heldSettlements = 0;
  /** The client has nacked or rejected one of its deliveries. */
  hasGivenBack = false;
  /** Commands that the node has sent on it. */
  heard = 0;
  serial = 0;
  isLost = false;
  /** When each request that has had no direct reply was sent, by its correlation id. */
  private requests: Map<string, number> | undefined;
  private askedAbout = 0;
  /** It has a consumer whose deliveries would be lost with it, or which would shut out its own successor. */
  private mustStay = false;
  private owner: LaneOwner | undefined;
  private calls: Call[] = [];
  private withheld: number[] = [];
  /** The ack of a message that `basic.get` took. It frees no credit, so it can go with the next command, or tick. */
  private lateAck: number | undefined;
  private prefetch = 0;
  private globalPrefetch = 0;

  constructor(link: Link, number: number, owner: LaneOwner) {
    this.link = link;
    this.node = link.node;
    this.number = number;
    this.owner = owner;
    // Nothing waits for open-ok: a node handles a channel's frames in order.
    this.call({ name: "channel.open", outOfBand: "" });
    this.onlyPublished = true;
  }

  /** `frame` is the method already encoded, if it needs no translation. */
  call(method: Method, onDone?: (call: Call) => void, frame?: Buffer): Call {
    const call = new Call(this, method, this.nextSequence);
    call.onDone = onDone;
    this.onlyPublished = false;
    this.calls.push(call);
    this.sendLateAck();
    this.link.holdsQueues ||=
      method.name === "basic.consume" ||
      method.name === "basic.get" ||
      (method.name === "queue.declare" && method.exclusive);
    this.mustStay ||= method.name === "basic.consume" && (method.noAck || method.exclusive);
    // A cancel is what the acks were waiting for. Any other method might be refused, which would void them.
    if (method.name !== "basic.cancel") this.sendWithheld();
    if (frame) this.link.wire.message(this.number, frame, 0, frame.length);
    else this.link.wire.method(this.number, this.link.translate(method));
    this.sendWithheld();
    return call;
  }

  /** The sequence number of the last publish. */
  get sent(): number {
    return this.nextSequence - 1;
  }

  /** A message that was published or given back here may still be on its way into a queue. */
  get mayBeEnqueuing(): boolean {
    return this.publishes.size > 0 || this.hasGivenBack;
  }

  /** Has `taken` catch up with `sent` in one round trip, unless the node refuses a publish. */
  askTaken(): void {
    if (this.askedAbout === this.sent) return;
    this.askedAbout = this.sent;
    this.call({ name: "channel.flow", active: true });
  }

  /** Returns the publish's sequence number here. */
  publish(publish: Publish, clientFrameMax: number, stamper: Stamper | undefined, vhostHash: number): number {
    const { wire, frameMax } = this.link;
    this.sendLateAck();
    if (this.nextSequence === 1) wire.method(this.number, { name: "confirm.select", nowait: true });
    let { bytes, start, end } = publish;
    if (frameMax < clientFrameMax) {
      bytes = reframe(bytes.subarray(start, end), frameMax);
      [start, end] = [0, bytes.length];
    }
    const roomBytes = stamper ? roomForStamp(bytes, start, frameMax) : 0;
    if (roomBytes > 0) {
      // The body of a large one is not copied.
      const rest = end - start < LARGE_BYTES ? end : frameEnd(bytes, frameEnd(bytes, start));
      const at = wire.frames(this.number, bytes, start, rest, roomBytes);
      stamper!.write(wire.buffer, at, roomBytes, vhostHash, publish);
      start = rest;
    }
    if (start < end) wire.message(this.number, bytes, start, end);
    this.node.changes++;
    this.publishes.add(this.nextSequence, publish);
    return this.nextSequence++;
  }

  requested({ bytes, start }: Publish, nowMs: number): void {
    const requests = (this.requests ??= new Map());
    requests.set(correlationIdOf(bytes, start), nowMs);
    if (requests.size > REMEMBERED_CALLS) requests.delete(requests.keys().next().value!);
  }

  /** A reply that names no request is taken to be for the oldest. */
  replied(bytes: Buffer, start: number): void {
    const id = correlationIdOf(bytes, start);
    this.requests?.delete(id || (this.requests.keys().next().value ?? id));
  }

  awaitsReply(nowMs: number): boolean {
    return [...(this.requests?.values() ?? [])].some((atMs) => nowMs - atMs < CALL_MS);
  }

  /** On a lane that has gone this does nothing: the node has requeued the message. Nor does it for the tag 0. */
  settle(tag: number, disposition: Disposition): void {
    if (this.state !== "open" || tag === 0) return;
    this.sendLateAck();
    const source = this.deliveries.get(tag)?.source;
    if (disposition === "ack" && source?.withholdsAcks) this.withheld.push(tag);
    else if (disposition === "ack" && !source && this.isPolledFast) this.lateAck = tag;
    else this.sendSettlement(tag, disposition);
  }

  /** Gives back what a client that will settle nothing more has not acked. What it never saw has other owners. */
  requeueSeen(): void {
    if (this.state !== "open") return;
    this.sendLateAck();
    this.sendWithheld();
    for (const [tag, { isSeen }] of this.deliveries.entries())
      if (isSeen) this.sendSettlement(tag, "requeue");
  }

  /** A node counts what was got against a global prefetch. */
  private get isPolledFast(): boolean {
    return this.pace.turns >= FAST_POLLS && this.globalPrefetch === 0;
  }

  sendLateAck(): void {
    const tag = this.lateAck;
    this.lateAck = undefined;
    if (tag !== undefined && this.state === "open") this.sendSettlement(tag, "ack");
  }

  private sendWithheld(): void {
    if (this.withheld.length > 0) for (const tag of this.withheld.splice(0)) this.sendSettlement(tag, "ack");
  }

  private sendSettlement(tag: number, disposition: Disposition): void {
    const source = this.deliveries.take(tag)?.source;
    if (source) source.unsettled--;
    if (disposition !== "ack") this.node.changes++;
    this.link.wire.settle(this.number, tag, disposition, this.deliveries.lowest() > tag);
  }

  /** Sends what it takes to reach these limits. A per-consumer `basic.qos` clears the global one. */
  setQos(prefetch: number, globalPrefetch: number): void {
    const qos = { name: "basic.qos", prefetchSize: 0 } as const;
    if (prefetch !== this.prefetch) {
      this.call({ ...qos, prefetchCount: prefetch, global: false });
      this.noteQos(prefetch, false);
    }
    this.setGlobalQos(globalPrefetch);
  }

  setGlobalQos(prefetchCount: number): void {
    if (prefetchCount === this.globalPrefetch) return;
    this.call({ name: "basic.qos", prefetchSize: 0, prefetchCount, global: true });
    this.noteQos(prefetchCount, true);
  }

  noteQos(prefetchCount: number, global: boolean): void {
    this.globalPrefetch = global ? prefetchCount : 0;
    if (!global) this.prefetch = prefetchCount;
  }

  /** The owner hears of nothing more, but is woken at the end if it asks. */
  close(waiter?: LaneOwner): void {
    if (this.state !== "open") return;
    this.sendLateAck();
    this.sendWithheld();
    this.state = "closing";
    this.owner = waiter;
    this.link.wire.method(this.number, { name: "channel.close", ...NORMAL_CLOSE });
  }

  get owesAnswer(): boolean {
    return this.state === "open" && this.publishes.size + this.calls.length > 0;
  }

  get polledQueues(): string[] {
    return this.calls.flatMap(({ method }) => (method.name === "basic.get" ? [method.queue] : []));
  }

  get awaitsUnacked(): boolean {
    return this.calls.some(({ method }) => method.name === "basic.get" && method.noAck);
  }

  /** Whether it may be given up while its broker runs, and may yet carry out all that it was sent. */
  get isReplaceable(): boolean {
    return !this.mustStay && this.calls.every((call) => call.isHarmless);
  }

  /** The same for a broker that is left. A declare that lands late can only bring back something empty. */
  get mayBeLeft(): boolean {
    return (
      !this.mustStay && this.calls.every((call) => call.isHarmless || call.method.name.endsWith(".declare"))
    );
  }

  /** Gives up a lane that waits for a leader that is gone. Its owner takes it for lost, and opens another. */
  replace(): void {
    if (this.state !== "open" || !this.isReplaceable) return;
    const { owner } = this;
    this.close();
    this.disown(owner, true, undefined);
  }

  command(bytes: Buffer, start: number, end: number): void {
    this.heard++;
    if (this.state !== "open") return this.whileClosing(decodeMethod(bytes, start));
    const id = methodIdAt(bytes, start);
    if (id === DELIVER || id === ACK) this.node.changes++;
    if (id === DELIVER) return this.owner?.delivered?.(this, bytes, start, end);
    if (id === ACK || id === NACK) {
      const at = start + ARGUMENTS_OFFSET;
      const sequence = readLongLong(bytes, at);
      if (sequence > this.taken) this.taken = sequence;
      this.owner?.confirmed?.(this, sequence, (bytes[at + 8]! & 1) !== 0, id === ACK);
      // Publishes may be waiting for one that went alone.
      if (this.watch?.triesRoutes && this.publishes.size === 0) this.owner?.wake();
      return;
    }
    if (id === RETURN) return this.owner?.returned?.(this, bytes, start, end);
    const method = id === GET_EMPTY ? NO_MESSAGE : decodeMethod(bytes, start);
    if (method.name === "basic.cancel") return this.owner?.cancelled?.(this, method.consumerTag);
    if (method.name === "channel.close") {
      this.link.wire.method(this.number, { name: "channel.close-ok" });
      return this.end(method);
    }
    // Answers are not in order: consume-ok and cancel-ok come from the queue, and later ones overtake them.
    const call = this.calls.find((each) => each.isAnsweredBy(method));
    if (!call) throw new Error(`node ${this.node.name} sent ${method.name}, which answers nothing`);
    if (this.calls.length === 1) this.calls = [];
    else this.calls.splice(this.calls.indexOf(call), 1);
    this.link.answered(this);
    this.taken = Math.max(this.taken, call.nextSequence - 1);
    if (method.name === "queue.purge-ok" || method.name === "queue.delete-ok") this.node.changes++;
    call.reply = method;
    if (id === GET_OK)
      call.message = end - start < LARGE_BYTES ? copyOf(bytes, start, end) : bytes.subarray(start, end);
    call.finish();
    this.owner?.wake();
  }

  private whileClosing(method: Method): void {
    // When closes cross, each side answers the other's, and the number is free only after both.
    if (method.name === "channel.close") this.link.wire.method(this.number, { name: "channel.close-ok" });
    else if (method.name === "channel.close-ok") this.end(undefined);
  }

  /** Called once, when the node has closed the lane or the link has gone. */
  end(reason: CloseReason | undefined): void {
    const wasOpen = this.state === "open";
    this.state = "gone";
    this.link.release(this);
    this.disown(this.owner, wasOpen, reason);
  }

  private disown(owner: LaneOwner | undefined, wasOpen: boolean, reason: CloseReason | undefined): void {
    const { calls } = this;
    this.owner = undefined;
    this.calls = [];
    this.node.changes++;
    const culprit = reason && Call.blame(calls, reason);
    if (culprit) culprit.refusal = reason;
    if (wasOpen) owner?.lost?.(this, reason, culprit);
    for (const call of calls) call.finish();
    this.deliveries.takeAll();
    owner?.wake();
  }
}
