/** What the models share, and the checks on publishes. */

import type { Method } from "../../src/amqp/methods.ts";
import { Random } from "../support/random.ts";
import { Ledger } from "./ledger.ts";

/** A rule spreads the routing key "spread". What that queue's consumers reject is dead-lettered to "plain". */
export const QUEUES = ["plain", "spread"];
/** It routes each queue's name to that queue, and "both" to both. */
export const EXCHANGE = "direct";

export function idIn(body: Buffer) {
  return body.readUInt32BE(0);
}

export const EXCUSE = "excuse for a ";

/** What the messages that bear one stamp have in common. */
interface Publish {
  /** The four words that name it. */
  stamp?: string;
  /** How often a proxy has sent it, as far as the nodes can tell. */
  sendings: number;
  /** The client's message, and those that a shovel made of it. */
  ids: number[];
  hasExpired?: boolean;
}

export interface Sent {
  size: number;
  publish: Publish;
  sentAt: number;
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

export class World {
  readonly random: Random;
  readonly transcript: string[] = [];
  /** The first broken check. It is kept here because the core catches whatever is thrown through it. */
  violation: string | undefined;
  nowMs = 0;
  readonly messages: Sent[] = [];
  readonly confirmedByNode = new Set<number>();
  readonly nackedByNode = new Set<number>();
  readonly ledger = new Ledger(this);
  /** Published with no error, whether or not a confirm was asked for. */
  readonly mustArrive = new Set<number>();
  readonly confirmed = new Set<number>();
  readonly uncommitted = new Set<number>();
  readonly repliesDue = new Set<number>();
  /** Names of queues that only a method behind a refused publish would declare. */
  readonly forbidden = new Set<string>();
  /** By the name of a scratch queue and exchange: what to call if a node that is out of step lacks one. */
  readonly onMishap = new Map<string, () => void>();
  /** Whether a shovel repeats publishes, and whether the proxies know of it. */
  readonly shovel: "none" | "hidden" | "known";
  /** Of the quorum queues. */
  readonly deliveryLimit: number;
  readonly quorumQueues: readonly string[];
  /** Checks that need to know what was still on its way. */
  readonly lastChecks: (() => void)[] = [];
  duplicates = 0;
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
  private events = 0;
  private readonly lastInStream = new WeakMap<object, Map<string, number>>();

  constructor(
    seed: number,
    private readonly recording: boolean,
  ) {
    const random = (this.random = new Random(seed));
    this.shovel = random.weighted([
      [14, "none"],
      [5, "hidden"],
      [1, "known"],
    ]);
    this.deliveryLimit = random.pick([4, 20]);
    this.quorumQueues = QUEUES.filter(() => random.chance(0.5));
  }

  /** Orders events, of which many share one `nowMs`. */
  now() {
    return ++this.events;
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

  /** A check would have failed, but for this. */
  excuse(why: string) {
    this.reach(EXCUSE + why);
  }

  newMessage(facts: Partial<Sent>) {
    // Most are of one size, so that only its id tells one from another.
    const size = this.random.chance(0.03)
      ? 4000 + this.random.below(14_000)
      : this.random.pick([4, 20, 20, 20]);
    const { upsets, moves } = this;
    const id = this.messages.length;
    const [publish, sentAt] = [{ sendings: 0, ids: [id] }, this.now()];
    this.messages.push({ size, publish, sentAt, queues: [], enqueued: false, upsets, moves, ...facts });
    const body = Buffer.alloc(this.messages[id].size, id);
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
}
