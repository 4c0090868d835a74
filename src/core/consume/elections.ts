/**
 * Chooses the one active consumer of each queue that has `x-single-active-consumer`, among all proxies.
 *
 * Left alone, each node would choose its own. So only the chosen consumer takes seats, and the others stand by
 * in their proxies. A proxy tells its peers of its best consumer and hears of theirs. It takes a queue only if
 * they have all been told, and none holds it or has a better one. Of two that try at once, at least one has
 * heard of the other by then.
 */

import { findField, stringOf } from "../../amqp/tables.ts";
import { queueKey } from "../../support/queue-key.ts";
import { CLAIM_MS, ELECTION_MS } from "../limits.ts";
import type { Consumer } from "./consumer.ts";

/** A proxy's best consumer of one queue. */
export interface Claim {
  readonly queue: string;
  readonly holds: boolean;
  readonly hasDelivered: boolean;
  readonly priority: number;
  /** By the wall clock. Skew changes only who is next. */
  readonly sinceMs: number;
  /** How many consumers the proxy has there. */
  readonly consumers: number;
}

/** All of a proxy's claims. A later one has a higher version. */
export interface Statement {
  readonly proxy: string;
  readonly version: number;
  readonly claims: readonly Claim[];
}

export interface Electorate {
  readonly self: string;
  /** The wall clock's time when the host's clock read zero. */
  readonly epochMs: number;
  /** The other proxies that are not apart. */
  present(): readonly string[];
  /** Hands the statement to each one's `Elections.answer`, and calls back later with what came in time. */
  ask(statement: Statement, done: (answers: readonly Statement[]) => void): void;
}

interface Contest {
  readonly candidates: Set<Consumer>;
  holder: Consumer | undefined;
}

interface Rival {
  readonly version: number;
  readonly heardAtMs: number;
  readonly claims: ReadonlyMap<string, Claim>;
}

const ALONE: Electorate = { self: "", epochMs: 0, present: () => [], ask() {} };

function priorityOf({ method }: Consumer): number {
  const field = findField(method.arguments, "x-priority");
  return (field && Number(stringOf(field))) || 0;
}

/** One that has had messages comes first: it was active before the election began. */
function compare(a: Claim, b: Claim): number {
  return Number(b.hasDelivered) - Number(a.hasDelivered) || b.priority - a.priority || a.sinceMs - b.sinceMs;
}

function keyFor({ channel, queue }: Consumer): string {
  return queueKey({ vhost: channel.client.vhost, name: queue });
}

export class Elections {
  electorate = ALONE;
  private readonly hub: { readonly nowMs: number; readonly priorityPreempts: boolean };
  private readonly contests = new Map<string, Contest>();
  private readonly rivals = new Map<string, Rival>();
  private version = 0;
  private isAsking = false;
  /** The peers have yet to be told. */
  private hasNews = false;
  private hasHeard = false;
  private askedAtMs = 0;

  constructor(hub: { readonly nowMs: number; readonly priorityPreempts: boolean }) {
    this.hub = hub;
  }

  get size(): number {
    return this.contests.size;
  }

  /** A peer may know that a queue has a single active consumer before this proxy's catalog does. */
  isContested(vhost: string, queue: string): boolean {
    return this.rivals.size > 0 && this.rivalClaims(queueKey({ vhost, name: queue })).length > 0;
  }

  /** The consumers that clients have, most of which no node knows of. */
  consumerCount(vhost: string, queue: string): number {
    const key = queueKey({ vhost, name: queue });
    const own = this.contests.get(key)?.candidates.size ?? 0;
    return this.rivalClaims(key).reduce((sum, [, claim]) => sum + claim.consumers, own);
  }

  /** It is `undecided` until `settle` or the next tick. */
  enter(consumer: Consumer): void {
    const key = keyFor(consumer);
    if (!this.contests.has(key)) this.contests.set(key, { candidates: new Set(), holder: undefined });
    const { candidates } = this.contests.get(key)!;
    if (candidates.has(consumer)) return;
    candidates.add(consumer);
    consumer.role = "undecided";
    this.hasNews = true;
  }

  leave(consumer: Consumer): void {
    if (this.contests.size === 0) return;
    const key = keyFor(consumer);
    const contest = this.contests.get(key);
    if (!contest?.candidates.delete(consumer)) return;
    consumer.role = "serving";
    if (contest.holder === consumer) contest.holder = undefined;
    if (contest.candidates.size === 0) this.contests.delete(key);
    this.hasNews = true;
    this.settle(consumer);
  }

  /** Decides what can be decided about this consumer's queue, and asks the peers about the rest. */
  settle(consumer: Consumer): void {
    const key = keyFor(consumer);
    if (this.contests.has(key)) this.decide(key, undefined);
    this.ask();
  }

  answer(statement: Statement): Statement {
    this.hear(statement);
    this.hasHeard = true;
    return this.statement();
  }

  tick(): void {
    const { nowMs } = this.hub;
    for (const [proxy, { heardAtMs }] of this.rivals)
      if (nowMs - heardAtMs > CLAIM_MS) this.rivals.delete(proxy);
    this.hasNews ||= this.contests.size > 0 && nowMs - this.askedAtMs >= ELECTION_MS;
    if (this.hasNews || this.hasHeard) for (const key of this.contests.keys()) this.decide(key, undefined);
    this.hasHeard = false;
    this.ask();
  }

  private ask(): void {
    if (!this.hasNews || this.isAsking) return;
    this.hasNews = false;
    this.askedAtMs = this.hub.nowMs;
    if (this.electorate.present().length === 0) return;
    this.isAsking = true;
    const told = new Map([...this.contests].map(([key, contest]) => [key, this.best(key, contest)]));
    this.electorate.ask(this.statement(), (answers) => {
      this.isAsking = false;
      for (const answer of answers) this.hear(answer);
      for (const key of this.contests.keys()) this.decide(key, told.get(key));
      this.ask();
    });
  }

  private hear({ proxy, version, claims }: Statement): void {
    if (version <= (this.rivals.get(proxy)?.version ?? -1)) return;
    const byQueue = new Map(claims.map((claim) => [claim.queue, claim]));
    this.rivals.set(proxy, { version, heardAtMs: this.hub.nowMs, claims: byQueue });
  }

  private statement(): Statement {
    const claims = [...this.contests].flatMap(([key, contest]) => {
      const consumer = contest.holder ?? this.best(key, contest);
      return consumer ? [this.claimOf(key, contest, consumer)] : [];
    });
    return { proxy: this.electorate.self, version: ++this.version, claims };
  }

  private claimOf(queue: string, { holder, candidates }: Contest, consumer: Consumer): Claim {
    return {
      queue,
      holds: consumer === holder,
      hasDelivered: consumer.hasDelivered,
      priority: priorityOf(consumer),
      sinceMs: this.electorate.epochMs + consumer.startedAtMs,
      consumers: candidates.size,
    };
  }

  private best(key: string, contest: Contest): Consumer | undefined {
    let best: { consumer: Consumer; claim: Claim } | undefined;
    for (const consumer of contest.candidates) {
      if (consumer.state !== "active") continue;
      const claim = this.claimOf(key, contest, consumer);
      if (!best || compare(claim, best.claim) < 0) best = { consumer, claim };
    }
    return best?.consumer;
  }

  private rivalClaims(key: string): [proxy: string, claim: Claim][] {
    if (this.rivals.size === 0) return [];
    return this.electorate.present().flatMap((proxy): [string, Claim][] => {
      const claim = this.rivals.get(proxy)?.claims.get(key);
      return claim ? [[proxy, claim]] : [];
    });
  }

  /** `told`: the consumer that the peers have just been told of. */
  private decide(key: string, told: Consumer | undefined): void {
    const contest = this.contests.get(key)!;
    const rivals = this.rivalClaims(key);
    const beats = (consumer: Consumer, [proxy, claim]: [string, Claim]): boolean =>
      (compare(claim, this.claimOf(key, contest, consumer)) || (proxy < this.electorate.self ? -1 : 1)) < 0;
    if (contest.holder) this.review(contest, contest.holder, rivals, beats);
    const best = contest.holder ? undefined : this.best(key, contest);
    if (best && !rivals.some((rival) => rival[1].holds || beats(best, rival))) {
      if (best !== told && this.electorate.present().length > 0) return void (this.hasNews = true);
      contest.holder = best;
      cast(best, "serving");
    }
    for (const consumer of contest.candidates) if (consumer !== contest.holder) cast(consumer, "standby");
  }

  /** A holder gives way to another, after two proxies were apart, and to a higher priority where RabbitMQ would. */
  private review(
    contest: Contest,
    holder: Consumer,
    rivals: readonly [string, Claim][],
    beats: (consumer: Consumer, rival: [string, Claim]) => boolean,
  ): void {
    if (holder.role === "serving") {
      const priorities = [
        ...rivals.map(([, { priority }]) => priority),
        ...[...contest.candidates].map(priorityOf),
      ];
      const isPreempted =
        holder.isCounted && this.hub.priorityPreempts && priorities.some((each) => each > priorityOf(holder));
      if (isPreempted || rivals.some((rival) => rival[1].holds && beats(holder, rival)))
        cast(holder, "standby");
    } else if (holder.seats.length + holder.unacked + holder.parked.length === 0) {
      contest.holder = undefined;
      holder.hasDelivered = false;
      this.hasNews = true;
    }
  }
}

function cast(consumer: Consumer, role: Consumer["role"]): void {
  if (consumer.role === role) return;
  consumer.role = role;
  consumer.channel.consumers.changed();
}
