/**
 * Knows which copies this proxy's clients hold or have settled, and decides, with its peers, what becomes of a
 * suspect. A suspect is dropped only on the word of a proxy whose client settled that very copy. Whatever is
 * forgotten, unanswered or late ends in a delivery.
 */

import type { Context } from "../context.ts";
import {
  PEER_ANSWER_MS,
  PEER_RETRY_MS,
  QUESTION_COPIES,
  RELAY_LINGER_MS,
  SILENT_PEER_MS,
} from "../limits.ts";
import { Copy } from "./copy.ts";
import { ACKED, HAS_TWIN, Memory, REJECTED } from "./memory.ts";
import { Stamper } from "./stamp.ts";
import { Taken } from "./taken.ts";

/** `wait` may come first, and is followed by one of the others. */
export type Ruling = "deliver" | "acked" | "rejected" | "wait";

/** The six words of each copy, and 1 if it is a replay. */
export interface Question {
  readonly from: string;
  readonly copies: readonly (readonly number[])[];
}

/** For each copy of the question. */
export type Answer = readonly Ruling[];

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
  /** From then on it is delivered, whoever holds its twin. */
  readonly waitsUntilMs: number;
  decided(ruling: Ruling): void;
}

const ALONE: Witnesses = { self: "", present: () => [], ask() {} };

export class Copies {
  witnesses = ALONE;
  /** False while a node that has just come has yet to say whether it runs a shovel. */
  knowsRelays = (): boolean => true;
  readonly stamper: Stamper;
  private readonly hub: Context;
  private memory: Memory | undefined;
  private readonly taken = new Taken();
  private readonly toAsk = new Set<Suspect>();
  private asked = new Set<Suspect>();
  private isAsking = false;
  private lastWasWhole = true;
  /** Claims that gave way to a peer's since the question went out. */
  private readonly overruled = new Set<Copy>();
  /** Suspects whose twin a client holds, or that wait for `knowsRelays`, with when to look again. */
  private readonly waiting = new Map<Suspect, number>();
  private readonly relayedUntilMs = new Map<string, number>();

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

  /** The vhosts where a shovel or federation publishes, with the stamps that it found. What it left outlasts it. */
  setRelayed(vhosts: readonly string[]): void {
    const { relayedUntilMs, hub } = this;
    for (const [vhost, untilMs] of relayedUntilMs) {
      if (untilMs === Infinity) relayedUntilMs.set(vhost, hub.nowMs + RELAY_LINGER_MS);
      else if (untilMs < hub.nowMs) relayedUntilMs.delete(vhost);
    }
    for (const vhost of vhosts) relayedUntilMs.set(vhost, Infinity);
  }

  covers(vhost: string): boolean {
    return (
      this.isOn && (this.relayedUntilMs.size === 0 || (this.relayedUntilMs.get(vhost) ?? -1) < this.hub.nowMs)
    );
  }

  hasTwin(copy: Copy): boolean {
    return this.memory?.hasTwin(copy) === true;
  }

  wasAcked(copy: Copy): boolean {
    return this.recall(copy) === "acked" && this.knowsRelays();
  }

  /** It is on its way to a client. */
  hold(copy: Copy, state: "claimed" | "held" = "held"): void {
    copy.state = state;
    this.taken.add(copy);
  }

  release(copy: Copy): void {
    if (copy.state === "free") return;
    copy.state = "free";
    this.taken.delete(copy);
  }

  /** A client is done with it for good. `nodeSeed` is undefined if the node cannot have heard. */
  settled(copy: Copy, isAck: boolean, nodeSeed: number | undefined): void {
    const { memory } = this;
    const fact = isAck ? ACKED : REJECTED;
    this.release(copy);
    if (nodeSeed === undefined || memory?.hasTwin(copy)) memory?.addInDoubt(copy, fact);
    else memory?.add(copy, fact, nodeSeed);
  }

  /** A node, or a link to it, has failed. */
  doubt(nodeSeed: number): void {
    this.memory?.doubt(nodeSeed);
  }

  /** The ruling may come before this returns. On `deliver` the copy is held. */
  examine(suspect: Suspect): void {
    this.noteTwin(suspect.copy);
    this.consider(suspect);
    this.ask();
  }

  /** Its delivery has gone back to its node. */
  withdraw(suspect: Suspect): void {
    this.toAsk.delete(suspect);
    this.asked.delete(suspect);
    this.waiting.delete(suspect);
    this.release(suspect.copy);
  }

  private noteTwin(copy: Copy): void {
    if (copy.isReplay && !this.memory?.hasTwin(copy)) this.memory?.addInDoubt(copy, HAS_TWIN);
  }

  private recall(copy: Copy): Ruling | undefined {
    const facts = this.memory?.factsOf(copy) ?? 0;
    return facts & ACKED ? "acked" : facts & REJECTED ? "rejected" : undefined;
  }

  private consider(suspect: Suspect): void {
    const { copy } = suspect;
    const ruling = this.recall(copy) ?? (this.taken.twinOf(copy) && "wait");
    if (ruling || this.witnesses.present().length === 0) return this.decide(suspect, ruling ?? "deliver", 0);
    this.hold(copy, "claimed");
    this.toAsk.add(suspect);
  }

  private decide(suspect: Suspect, proposed: Ruling, retryInMs: number): void {
    const { nowMs } = this.hub;
    const isOver = proposed === "wait" && nowMs >= suspect.waitsUntilMs;
    const ruling = isOver || !this.covers(suspect.vhost) ? "deliver" : proposed;
    this.release(suspect.copy);
    if ((ruling === "acked" || ruling === "rejected") && !this.knowsRelays())
      return void this.waiting.set(suspect, nowMs);
    if (ruling === "deliver") this.hold(suspect.copy);
    if (ruling === "wait") this.waiting.set(suspect, nowMs + retryInMs);
    suspect.decided(ruling);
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
    const copies = suspects.map(({ copy }) => [
      copy.origin1,
      copy.origin2,
      copy.serial1,
      copy.serial2,
      copy.way1,
      copy.way2,
      Number(copy.isReplay),
    ]);
    const withinMs = this.lastWasWhole ? PEER_ANSWER_MS : SILENT_PEER_MS;
    this.witnesses.ask({ from: this.witnesses.self, copies }, withinMs, (answers, isWhole) => {
      if (this.lastWasWhole && !isWhole)
        this.hub.host.log(
          "warn",
          { withinMs },
          "another proxy did not answer, so duplicates may be delivered",
        );
      this.lastWasWhole = isWhole;
      const overruled = new Set(this.overruled);
      suspects.forEach((suspect, index) => {
        if (!this.asked.delete(suspect)) return;
        const said = [this.recall(suspect.copy), ...answers.map((answer) => answer[index])];
        const ruling = (["acked", "rejected", "wait"] as const).find((each) => said.includes(each));
        this.decide(suspect, ruling ?? (overruled.has(suspect.copy) ? "wait" : "deliver"), PEER_RETRY_MS);
      });
      this.isAsking = false;
      this.ask();
    });
  }

  /** Of two proxies that claim one copy at the same time, the one with the lower id gets it. */
  answer({ from, copies }: Question): Answer {
    return copies.map(([origin1, origin2, serial1, serial2, way1, way2, replay]) => {
      const copy = new Copy(origin1!, origin2!, serial1!, serial2!, way1!, way2!, replay === 1);
      this.noteTwin(copy);
      const ruling = this.recall(copy);
      const twin = this.taken.twinOf(copy);
      if (ruling || !twin) return ruling ?? "deliver";
      if (twin.state === "held" || this.witnesses.self < from) return "wait";
      this.overruled.add(twin);
      return "deliver";
    });
  }

  tick(): void {
    this.memory?.tick();
    if (this.waiting.size === 0) return;
    const due = [...this.waiting].filter(([, atMs]) => atMs <= this.hub.nowMs);
    for (const [suspect] of due) if (this.waiting.delete(suspect)) this.consider(suspect);
    this.ask();
  }
}
