/**
 * Knows which copies this proxy's clients hold or have settled, and decides, with its peers, what becomes of a
 * suspect. It is dropped only if a client settled that very copy, and a failure made it come again: the settlement
 * was on a lane or a node that then failed, or the publish was replayed. Each failure excuses one drop. Whatever is
 * forgotten, unanswered or late ends in a delivery.
 */

import type { Context } from "../context.ts";
import {
  CACHE_ENTRIES,
  FAILURE_NEWS_EVERY_MS,
  FAILURE_NEWS_MS,
  PEER_ANSWER_MS,
  PEER_RETRY_MS,
  QUESTION_COPIES,
  SILENT_PEER_MS,
} from "../limits.ts";
import { Copy, type CopyLane, type CopyWords, QueueId } from "./copy.ts";
import {
  ACKED,
  HAS_TWIN,
  HELD,
  INTACT,
  Memory,
  OTHER_SENDING,
  REJECTED,
  SAME_SENDING,
  SETTLED,
  UNDONE,
} from "./memory.ts";
import { Stamper } from "./stamp.ts";
import { Taken } from "./taken.ts";

/** `wait` may come first, and is followed by one of the others. */
export type Ruling = "deliver" | "acked" | "rejected" | "wait";

/** What may be dropped in a vhost. `undecided` lasts a few seconds at most. */
export type Scope = "everything" | "own replays" | "nothing" | "undecided";

export interface Question {
  readonly from: string;
  readonly copies: readonly CopyWords[];
}

/** The facts of each copy of the question. With `UNDONE`, the excuse for one drop passes to the proxy that asked. */
export type Answer = readonly number[];

export interface Witnesses {
  readonly self: string;
  /** The other proxies that are not apart. */
  present(): readonly string[];
  /** Hands the question to each one's `Copies.answer`, and calls back later with what came in time. */
  ask(
    question: Question,
    withinMs: number,
    done: (answers: readonly Answer[], isWhole: boolean) => void,
  ): void;
}

export interface Suspect {
  readonly copy: Copy;
  readonly vhost: string;
  /** Asked again and again while a client holds its twin. On false it is delivered. */
  mayWait(): boolean;
  decided(ruling: Ruling): void;
  /** The facts of the excuse that it has used up, if it is to be dropped. */
  excuse?: number;
}

const ALONE: Witnesses = { self: "", present: () => [], ask() {} };

function isFailuresCopy(facts: number): boolean {
  return (facts & UNDONE) !== 0 || (facts & (SAME_SENDING | OTHER_SENDING)) === OTHER_SENDING;
}

export class Copies {
  witnesses = ALONE;
  scopeIn = (_vhost: string): Scope => "everything";
  readonly stamper: Stamper;
  private readonly hub: Context;
  private memory: Memory | undefined;
  private readonly taken = new Taken();
  private readonly toAsk = new Set<Suspect>();
  private asked = new Set<Suspect>();
  private isAsking = false;
  private lastWasWhole = true;
  /** Claims that gave way to a peer's since the question went out, and what that peer's means for each. */
  private readonly overruled = new Map<Copy, number>();
  /** Suspects that cannot be decided yet, with when to look again. */
  private readonly waiting = new Map<Suspect, number>();
  /** Counts failures of nodes and deletes of queues, to tell which deliveries came before them. */
  private clock = 0;
  private readonly failedAt = new Map<number, number>();
  private readonly deletedAt = new Map<number, number>();
  private lanes = 0;
  /** When a suspect last began to wait for news of a failure. */
  private awaitsNewsSinceMs = -Infinity;

  constructor(hub: Context) {
    this.hub = hub;
    this.stamper = new Stamper(hub.host.randomName());
    this.configure();
  }

  /** Copies that are held, and suspects that are undecided. */
  get size(): number {
    return this.taken.size + this.toAsk.size + this.asked.size + this.waiting.size;
  }

  get isOn(): boolean {
    return this.memory !== undefined;
  }

  configure(): void {
    const { duplicateBytes } = this.hub.settings;
    if (duplicateBytes !== this.memory?.sizeBytes)
      this.memory = duplicateBytes ? new Memory(duplicateBytes) : undefined;
  }

  hasTwin(copy: Copy): boolean {
    return this.memory?.hasTwin(copy) === true;
  }

  /** It is on its way to a client. */
  hold(copy: Copy, state: "claimed" | "held" = "held"): void {
    copy.state = state;
    copy.takenAt = this.clock;
    this.taken.add(copy);
  }

  release(copy: Copy): void {
    if (copy.state === "free") return;
    copy.state = "free";
    this.taken.delete(copy);
  }

  /** A client is done with it for good, or it has been dropped. */
  settled(copy: Copy, isAck: boolean): void {
    const { memory } = this;
    const lane = copy.lane!;
    const fact = isAck ? ACKED : REJECTED;
    this.release(copy);
    if (this.isCutOff(copy)) return memory?.addInDoubt(copy, fact | UNDONE);
    memory?.add(copy, fact, lane.node.seed, (lane.serial ||= ++this.lanes));
    if (memory?.hasTwin(copy)) memory.addInDoubt(copy, fact);
  }

  /** The node may not have had the lane's latest settlements, and takes back what is held from it. */
  laneLost(lane: CopyLane): void {
    if (lane.serial !== 0 && !lane.isLost) this.memory?.doubtLane(lane.serial);
    lane.isLost = true;
  }

  /** The same for all lanes to a node that has failed, or one of whose brokers has. */
  nodeFailed(nodeSeed: number): void {
    this.failedAt.set(nodeSeed, ++this.clock);
    this.memory?.doubtNode(nodeSeed);
  }

  /** Whatever is in a queue of that name from now on, no client has had it from there. */
  queueDeleted(vhost: string, queue: string): void {
    const { deletedAt } = this;
    const { hash1 } = new QueueId(vhost, queue);
    deletedAt.delete(hash1);
    deletedAt.set(hash1, ++this.clock);
    if (deletedAt.size > CACHE_ENTRIES) deletedAt.delete(deletedAt.keys().next().value!);
  }

  /** Its lane or its node has failed since it was taken. */
  private isCutOff({ lane, takenAt }: Copy): boolean {
    return lane!.isLost || (takenAt < this.clock && takenAt < (this.failedAt.get(lane!.node.seed) ?? 0));
  }

  /** The ruling may come before this returns. After it the copy is held, until it is released or settled. */
  examine(suspect: Suspect): void {
    this.noteTwin(suspect.copy);
    this.consider(suspect);
    this.ask();
  }

  /** For a suspect under `no_ack`, which cannot wait for the peers. True if it is to be dropped. */
  dropsAtOnce(copy: Copy, vhost: string): boolean {
    const facts = this.factsOf(copy);
    if (!(facts & ACKED) || !isFailuresCopy(facts) || this.mayDrop(copy, vhost, facts) !== true) return false;
    this.spend(copy, facts);
    copy.takenAt = this.clock;
    this.settled(copy, true);
    return true;
  }

  /** Its delivery has gone back to its node. */
  withdraw(suspect: Suspect): void {
    this.toAsk.delete(suspect);
    this.asked.delete(suspect);
    this.waiting.delete(suspect);
    this.release(suspect.copy);
    this.keepExcuse(suspect.copy, suspect.excuse ?? 0);
  }

  private noteTwin(copy: Copy): void {
    if (copy.sending > 0 && !this.hasTwin(copy)) this.memory?.addInDoubt(copy, HAS_TWIN);
  }

  private keepExcuse(copy: Copy, facts: number): void {
    if (facts & UNDONE) this.memory?.addInDoubt(copy, facts & (SETTLED | UNDONE));
  }

  private spend(copy: Copy, facts: number): void {
    if (facts & UNDONE) this.memory?.spend(copy, this.deletedAt.get(copy.queue) ?? 0);
  }

  /** What this proxy knows of it. `counts` says which of the twins that are only claimed here count. */
  private factsOf(copy: Copy, counts: (claimed: Copy) => boolean = () => true): number {
    const since = this.deletedAt.get(copy.queue) ?? 0;
    let facts = this.memory?.factsOf(copy, since) ?? 0;
    for (const twin of this.taken.twinsOf(copy))
      if (twin.takenAt >= since && (twin.state === "held" || counts(twin)))
        facts |= this.factsFrom(twin, copy);
    return facts;
  }

  private factsFrom(twin: Copy, copy: Copy): number {
    if (twin.sending !== copy.sending) return HELD;
    return SAME_SENDING | (twin.lane && this.isCutOff(twin) ? HELD : INTACT);
  }

  /** Undefined while the vhost's scope is undecided. */
  private mayDrop(copy: Copy, vhost: string, facts: number): boolean | undefined {
    const scope = this.scopeIn(vhost);
    if (scope === "undecided") return undefined;
    const isReplayed = (facts & (HELD | OTHER_SENDING)) !== 0 && this.hasTwin(copy);
    return scope === "everything" || (scope === "own replays" && isReplayed && this.stamper.made(copy));
  }

  private consider(suspect: Suspect): void {
    const facts = this.factsOf(suspect.copy);
    const isAlone = this.witnesses.present().length === 0 || this.scopeIn(suspect.vhost) === "nothing";
    if (isAlone || facts & (UNDONE | HELD)) return this.decide(suspect, facts, 0);
    this.hold(suspect.copy, "claimed");
    this.toAsk.add(suspect);
  }

  private decide(suspect: Suspect, facts: number, retryInMs: number): void {
    const { copy } = suspect;
    const ruling = this.rule(suspect, facts);
    this.release(copy);
    if (ruling === "acked" || ruling === "rejected") this.spend(copy, (suspect.excuse = facts));
    if (ruling && ruling !== "wait") this.hold(copy);
    else this.waiting.set(suspect, this.hub.nowMs + retryInMs);
    if (ruling) suspect.decided(ruling);
  }

  /** Undefined if it is too early to say. */
  private rule(suspect: Suspect, facts: number): Ruling | undefined {
    const { nowMs } = this.hub;
    if (!isFailuresCopy(facts) && !(facts & (HELD | INTACT))) return "deliver";
    const mayDrop = this.mayDrop(suspect.copy, suspect.vhost, facts);
    if (!mayDrop) return mayDrop === undefined ? undefined : "deliver";
    if (isFailuresCopy(facts)) return facts & ACKED ? "acked" : "rejected";
    if (facts & HELD) return suspect.mayWait() ? "wait" : "deliver";
    // A node may know of a broken link before its proxy does. Where no news comes, the next ones do not wait.
    if (nowMs - this.awaitsNewsSinceMs > FAILURE_NEWS_EVERY_MS) this.awaitsNewsSinceMs = nowMs;
    return nowMs - this.awaitsNewsSinceMs < FAILURE_NEWS_MS ? undefined : "deliver";
  }

  /** One question at a time, so that suspects gather while it is out. */
  private ask(): void {
    if (this.isAsking || this.toAsk.size === 0) return;
    const suspects: Suspect[] = [];
    for (const suspect of this.toAsk) {
      this.toAsk.delete(suspect);
      if (suspects.push(suspect) === QUESTION_COPIES) break;
    }
    this.asked = new Set(suspects);
    this.overruled.clear();
    this.isAsking = true;
    const copies = suspects.map(({ copy }) => copy.words);
    const withinMs = this.lastWasWhole ? PEER_ANSWER_MS : SILENT_PEER_MS;
    this.witnesses.ask({ from: this.witnesses.self, copies }, withinMs, (answers, isWhole) => {
      if (this.lastWasWhole && !isWhole)
        this.hub.host.log(
          "warn",
          { withinMs },
          "another proxy did not answer, so duplicates may be delivered",
        );
      this.lastWasWhole = isWhole;
      suspects.forEach((suspect, index) => {
        const { copy } = suspect;
        let said = this.overruled.get(copy) ?? 0;
        for (const answer of answers) {
          this.keepExcuse(copy, answer[index]!);
          said |= answer[index]! & ~UNDONE;
        }
        if (this.asked.delete(suspect))
          this.decide(suspect, said | this.factsOf(copy, () => false), PEER_RETRY_MS);
      });
      this.isAsking = false;
      this.ask();
    });
  }

  /** Of two proxies that claim one copy at the same time, the one with the lower id gets it. */
  answer({ from, copies }: Question): Answer {
    return copies.map((words) => {
      const copy = new Copy(...words);
      this.noteTwin(copy);
      const facts = this.factsOf(copy, (claimed) => {
        if (from < this.witnesses.self) this.overruled.set(claimed, this.factsFrom(copy, claimed));
        return from > this.witnesses.self;
      });
      this.spend(copy, facts);
      return facts;
    });
  }

  /** Looks again at the suspects that wait. */
  review(): void {
    if (this.waiting.size === 0) return;
    const due = [...this.waiting].filter(([, atMs]) => atMs <= this.hub.nowMs);
    for (const [suspect] of due) if (this.waiting.delete(suspect)) this.consider(suspect);
    this.ask();
  }

  tick(): void {
    this.memory?.tick();
    this.review();
  }
}
