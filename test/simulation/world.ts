/** The ledger that the models share, and the checks on it. */

import type { Method } from "../../src/amqp/methods.ts";
import { findField } from "../../src/amqp/tables.ts";
import { decodeProperties } from "../support/messages.ts";
import { Random } from "../support/random.ts";

/** A rule spreads the routing key "spread". What that queue's consumers reject is dead-lettered to "plain". */
export const QUEUES = ["plain", "spread"];
/** It routes each queue's name to that queue, and "both" to both. */
export const EXCHANGE = "direct";

export function idIn(body: Buffer) {
  return body.readUInt32BE(0);
}

/** Names one of a publish's arrivals in a queue, by what a client can see of it. */
export function copyName(id: number, queue: string, properties: Buffer) {
  const { headers } = decodeProperties(properties);
  return `${id} in ${queue}${headers && findField(headers, "x-death") ? ", dead-lettered" : ""}`;
}

export interface Sent {
  size: number;
  /** Messages of one stream are promised in order. */
  stream?: string;
  clusterId?: string;
  /** The shared queues that it must reach. */
  queues: string[];
  /** For a scratch exchange: whether one broker would have routed it. */
  isRouted?: boolean;
  /** For a request, and for its reply: the channel that asked. */
  requester?: object;
  isReply?: boolean;
  enqueued: boolean;
  /** The counts of `World` when it was published. */
  upsets: number;
  moves: number;
}

export interface Holder {
  /** Its acks may have been void, or it was closed before it knew. */
  hasFailed: boolean;
  isTransactional: boolean;
  hasLeft: boolean;
}

export class World {
  readonly random: Random;
  readonly transcript: string[] = [];
  /** The first broken check. It is kept here because the core catches whatever is thrown through it. */
  violation: string | undefined;
  nowMs = 0;
  readonly messages: Sent[] = [];
  readonly confirmedByNode = new Set<number>();
  readonly nackedByNode = new Set<number>();
  /** By `copyName`. */
  readonly ackedByClient = new Set<string>();
  readonly rejectedByClient = new Set<string>();
  /** Published with no error, whether or not a confirm was asked for. */
  readonly mustArrive = new Set<number>();
  readonly confirmed = new Set<number>();
  readonly uncommitted = new Set<number>();
  readonly repliesDue = new Set<number>();
  /** Names of queues that only a method behind a refused publish would declare. */
  readonly forbidden = new Set<string>();
  /** For each shared queue: the messages below this id may have been purged. */
  readonly purgedBelow = new Map<string, number>();
  /** By `copyName`: the channel that last got it, unless that one gave it back. */
  readonly handedTo = new Map<string, { holder: Holder; isSettled: boolean }>();
  /** A reject that its node forgot is made again, so one publish may be dead-lettered twice. */
  readonly deadLettered = new Map<number, number>();
  private readonly repeats: { copy: string; holder: Holder }[] = [];
  /** A proxy died, was silent, or had too little memory, which allows a duplicate. */
  mayForget = false;
  duplicates = 0;
  /** Channels that a node closed through no fault of their clients. */
  mishaps = 0;
  /** There has been no fault. */
  steady = true;
  hadAlarm = false;
  /** False once a node may have served with other definitions than the home's, which the real fleet prevents. */
  routesAlike = true;
  /** Faults and changes of the view. Between two, a stream arrives in order. */
  upsets = 0;
  /** Changes of the view other than a death. Between two, a stream is in order on each lane, replays included. */
  moves = 0;
  /** How often each check that depends on luck was made. */
  readonly reached: Record<string, number> = {};
  private readonly lastInStream = new WeakMap<object, Map<string, number>>();

  constructor(
    seed: number,
    private readonly recording: boolean,
  ) {
    this.random = new Random(seed);
  }

  note(who: string, channel?: number, method?: Method, messageId?: number) {
    if (!this.recording) return;
    const { name = "", ...fields } = method ?? {};
    const shown = Object.entries(fields).filter(([, value]) => value && !Buffer.isBuffer(value));
    const parts = [who, channel, name, ...shown.map(([key, value]) => `${key}=${String(value)}`)];
    if (messageId !== undefined) parts.push(`#${messageId}`);
    this.transcript.push(`${String(this.nowMs).padStart(6)} ms  ${parts.join(" ").trim()}`);
  }

  check(condition: unknown, violation: string) {
    if (condition) return;
    this.violation ??= violation;
    throw new Error(this.violation);
  }

  reach(what: string) {
    this.reached[what] = (this.reached[what] ?? 0) + 1;
  }

  newMessage(facts: Partial<Sent>) {
    // Most are of one size, so that only its id tells one from another.
    const size = this.random.chance(0.03)
      ? 4000 + this.random.below(14_000)
      : this.random.pick([4, 20, 20, 20]);
    const { upsets, moves } = this;
    const id = this.messages.push({ size, queues: [], enqueued: false, upsets, moves, ...facts }) - 1;
    const body = Buffer.alloc(size, id);
    body.writeUInt32BE(id);
    return body;
  }

  checkBody(body: Buffer) {
    const id = idIn(body);
    const intact =
      body.length === this.messages[id]?.size && body.subarray(4).equals(Buffer.alloc(body.length - 4, id));
    this.check(intact, `message ${id} is damaged`);
  }

  enqueued(id: number, lane: object) {
    const message = this.messages[id];
    this.check(!this.uncommitted.has(id), `message ${id} reached a node before its commit`);
    if (message.enqueued) this.duplicates++;
    if (message.stream && message.moves === this.moves) this.checkOrder(lane, id);
    if (message.stream && message.upsets === this.upsets && !message.enqueued) this.checkOrder(this, id);
    if (message.stream && message.moves === this.moves && message.enqueued) this.reach("order of a replay");
    message.enqueued = true;
  }

  private checkOrder(scope: object, id: number) {
    if (!this.lastInStream.has(scope)) this.lastInStream.set(scope, new Map());
    const [last, stream] = [this.lastInStream.get(scope)!, this.messages[id].stream!];
    this.check((last.get(stream) ?? -1) < id, `message ${id} was overtaken`);
    last.set(stream, id);
  }

  confirmedToClient(id: number) {
    // A reply that is owed to a dead node, or to nobody, is confirmed by the proxy.
    if (this.messages[id].isReply) return;
    this.check(this.confirmedByNode.has(id), `message ${id} was confirmed, and by no node`);
    this.confirmed.add(id);
  }

  handOut(id: number, copy: string, holder: Holder) {
    // It may have been on its way since before the channel closed and gave it back.
    if (holder.hasLeft) return;
    const earlier = this.handedTo.get(copy);
    const isOnly = !copy.endsWith("dead-lettered") || this.deadLettered.get(id) === 1;
    const hasRoomForStamp = (this.messages[id].clusterId?.length ?? 0) < 255;
    if (earlier && (earlier.isSettled || !earlier.holder.hasLeft) && isOnly && hasRoomForStamp)
      this.repeats.push({ copy, holder: earlier.holder });
    this.handedTo.set(copy, { holder, isSettled: false });
  }

  checkNothingRepeated() {
    if (this.mayForget || this.mishaps > 0) return;
    if (!this.steady) this.reach("no duplicate through a fault");
    for (const { copy, holder } of this.repeats)
      this.check(holder.hasFailed || holder.isTransactional, `message ${copy} was handed out twice`);
  }

  mayBePurged(id: number, queue: string) {
    return id < (this.purgedBelow.get(queue) ?? 0);
  }

  checkNothingLost() {
    for (const id of [...this.confirmed, ...this.mustArrive]) {
      // A node may close a channel under a client that has left before it could hear.
      if ((this.nackedByNode.has(id) || this.mishaps > 0) && !this.confirmed.has(id)) continue;
      for (const queue of this.messages[id].queues) {
        const copy = `${id} in ${queue}`;
        const isSettled = this.ackedByClient.has(copy) || this.rejectedByClient.has(copy);
        this.check(isSettled || this.mayBePurged(id, queue), `message ${copy} was lost`);
      }
    }
  }
}
