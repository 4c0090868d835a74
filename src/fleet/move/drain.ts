/** The loop that counts a node's messages, and says how far its drains have come. */

import { isOutsidersQueue } from "../../core/layout.ts";
import { UserError } from "../../support/errors.ts";
import { queueKey } from "../../support/queue-key.ts";
import { isFeed, itemKey } from "../definitions/definitions.ts";
import { drainCommand, type DrainProgress, type WaitingQueue } from "../drain-progress.ts";
import { isoTime } from "../host.ts";
import {
  mayHoldMessages,
  readContents,
  totalMessages,
  TOTALS_LAG_MS,
  type QueueDepth,
} from "../rabbit/depths.ts";
import { settle } from "../record/fencing.ts";
import { POLL_MS } from "../record/watch.ts";
import type { Contact } from "../record/member.ts";
import { stateOf } from "../state/shown.ts";
import type { Roster } from "../record/roster.ts";
import { BriefVisits, whyOutsidersHold } from "./bypass.ts";
import { moveFeeds } from "./feeds.ts";
import type { Groups } from "./groups.ts";
import { failureOf, gateOf, lossIn } from "./layout.ts";
import type { Moves } from "./moves.ts";
import type { Note } from "./report.ts";
import { describeQueue } from "./site.ts";
import { isLeftToExpire, lacksDeliveries } from "./transfer.ts";
import type { Wanted } from "./wanted.ts";

const DRAINING_EVERY_MS = 500;
const IDLE_EVERY_MS = 10_000;
/** Counting wakes every queue, so it may take up only one part in this many of a broker's time. */
const IDLE_COST_SHARE = 50;
const MAX_QUEUES_SHOWN = 20;

/** Counts the node's queues now, and keeps the result for when it is down. */
export async function countQueues(
  roster: Roster,
  contact: Contact,
  exact = false,
): Promise<readonly QueueDepth[]> {
  const { management, endpoint } = contact;
  const queues = await readContents(management, endpoint, exact);
  roster.report({ kind: "counted", contact, depths: { time: isoTime(roster.clock), queues } });
  return queues;
}

/** One drain, of a vhost or of the whole node. */
interface Watch {
  /** Since when every count has found it handed over and empty. */
  emptySinceMs: number | undefined;
  /** When it was first found handed over, since 1970. */
  handedOverAtMs?: number | undefined;
  late?: BriefVisits | undefined;
}

export class Drainer {
  readonly #roster: Roster;
  readonly #moves: Moves;
  readonly #contact: Contact;
  readonly #watches = new Map<string | undefined, Watch>();
  #countAt = 0;

  constructor(roster: Roster, moves: Moves, contact: Contact) {
    this.#roster = roster;
    this.#moves = moves;
    this.#contact = contact;
  }

  get #node(): string {
    return this.#roster.tagOf(this.#contact.member);
  }

  /** Undefined stands for the whole node. */
  #drained(): (string | undefined)[] {
    const contact = this.#contact;
    const whole = contact !== this.#roster.home && this.#roster.has(contact.member, "draining");
    const vhosts = this.#moves.layout.drains.flatMap(({ node, vhost }) =>
      node === this.#node && vhost !== undefined ? [vhost] : [],
    );
    return whole ? [undefined, ...vhosts] : vhosts;
  }

  async turn(): Promise<number> {
    const [roster, contact] = [this.#roster, this.#contact];
    const { clock } = roster;
    const { drains: progress, id } = contact;
    const drained = this.#drained();
    roster.report({ kind: "drains counted", contact, drained });
    for (const vhost of drained)
      if (!progress.has(vhost)) this.#watches.set(vhost, { emptySinceMs: undefined });
    if (!id) return POLL_MS;
    const began = clock.nowMs();
    const busy = drained.some((vhost) => !progress.get(vhost)?.drained);
    if (!busy && began < this.#countAt) return POLL_MS;
    try {
      const counted = await this.#advance(drained);
      roster.report({ kind: "drains counted", contact, drained: this.#drained(), progress: counted });
    } catch (error) {
      if (!(error instanceof UserError)) throw error;
      roster.report({ kind: "drains counted", contact, drained, problem: error.message });
    }
    const costMs = clock.nowMs() - began;
    this.#countAt = clock.nowMs() + Math.max(IDLE_EVERY_MS, IDLE_COST_SHARE * (busy ? 0 : costMs));
    roster.report({ kind: "look" });
    return Math.max(DRAINING_EVERY_MS, Math.min(costMs, IDLE_EVERY_MS));
  }

  async #advance(drained: readonly (string | undefined)[]): Promise<Map<string | undefined, DrainProgress>> {
    const contact = this.#contact;
    const { site, report } = this.#moves;
    const node = this.#node;
    const isHandedOver = (vhost: string | undefined): boolean =>
      site.wanted()?.sendsTo(vhost, node) === false || (vhost !== undefined && this.#isDeleted(vhost));
    const handedOver = drained.filter(isHandedOver);
    const isSettled = (vhost: string | undefined): boolean =>
      vhost === undefined
        ? this.#roster.traffic.unconfirmed(contact.name) === 0
        : this.#roster.traffic.steering.watchPublishes([vhost], [node])();
    const settled = handedOver.filter(isSettled);
    const hasFeeds = drained.length > 0 || [...contact.reader.last.parameters.values()].some(isFeed);
    const feeds = hasFeeds ? await moveFeeds(this.#moves, contact, node) : [];
    const isLeft = (vhost: string): boolean => site.wanted()?.isTold("leavesOutsiders", vhost, node) === true;
    const beganMs = site.nowMs();
    // One count is no snapshot: a message that is dead-lettered meanwhile can be in neither queue's figure. And
    // the totals of a quorum queue show only later what it has.
    const due = drained.filter((vhost) => {
      const lags = contact.member.depths?.queues.some(
        (queue) => queue.type !== "classic" && (vhost ?? queue.vhost) === queue.vhost,
      );
      return (
        beganMs - (this.#watches.get(vhost)!.emptySinceMs ?? Infinity) > POLL_MS + (lags ? TOTALS_LAG_MS : 0)
      );
    });
    const counted = await countQueues(
      this.#roster,
      contact,
      due.some((vhost) => !contact.drains.get(vhost)?.drained),
    );

    const lonePeer = drained.length > 0 ? await this.#whyLonePeerHolds() : undefined;

    const all = new Map<string | undefined, DrainProgress>();
    for (const vhost of drained) {
      const isIn = (name: string): boolean => (vhost ?? name) === name;
      const watch = this.#watches.get(vhost)!;
      const isSwitched = settled.includes(vhost) && isHandedOver(vhost);
      watch.handedOverAtMs = handedOver.includes(vhost)
        ? (watch.handedOverAtMs ?? contact.host.clock.wallMs())
        : undefined;
      // Only the whole node can be switched off.
      watch.late = isSwitched && vhost === undefined ? (watch.late ?? new BriefVisits(contact)) : undefined;
      const isAwaited = (name: string): boolean => isIn(name) && !isLeft(name);
      const late = await watch.late?.look(isAwaited);
      const ownFeeds = feeds.filter((feed) => isIn(feed.vhost));
      const leave = drainCommand(contact.name, vhost, "--leave-outsiders");
      const feedProblem = ownFeeds.find(({ problem }) => problem)?.problem;
      const outside = feedProblem
        ? undefined
        : ((await whyOutsidersHold(contact, isAwaited)) ?? late?.problem);
      const bypass =
        lonePeer ??
        feedProblem ??
        (outside && `${outside}: point them at Warren or at another node, or run ${leave}`);
      const holding = counted.filter(
        (queue) =>
          isIn(queue.vhost) &&
          mayHoldMessages(queue) &&
          !(queue.exclusive && isOutsidersQueue(queue.name) && isLeft(queue.vhost)),
      );
      const moved = report.moved(node, vhost);
      // An empty queue can keep its group from switching.
      const isInTheWay = (queue: QueueDepth): boolean =>
        isIn(queue.vhost) &&
        !handedOver.includes(vhost) &&
        report.notes.get(queueKey(queue))?.remedy !== undefined;
      const waiting = [...new Set([...holding, ...counted.filter(isInTheWay)])];
      const queues = await this.#explain(
        waiting.sort((a, b) => b.ready + b.unacked - a.ready - a.unacked),
        watch,
      );
      const isGated = this.#moves.layout.vhosts.some(
        ({ name, gates }) => isIn(name) && gates.some(({ first }) => first === node),
      );
      const loss = lossIn(this.#moves.layout, vhost);
      const isEmpty =
        holding.length + ownFeeds.length === 0 && !loss && isSwitched && isHandedOver(vhost) && !isGated;
      watch.emptySinceMs = isEmpty ? (watch.emptySinceMs ?? beganMs) : undefined;
      const untaken = isEmpty ? undefined : this.#whyUntaken(vhost);
      all.set(vhost, {
        drained: isEmpty && due.includes(vhost) && !bypass && late?.isQuiet !== false,
        handedOver: handedOver.includes(vhost),
        messages: totalMessages(holding),
        moved,
        queues,
        ...(report.problem !== undefined && !isEmpty && { problem: report.problem }),
        ...(untaken && { problem: `${untaken.note}: ${untaken.remedy}` }),
        ...(bypass !== undefined && { problem: bypass }),
        ...(loss && {
          missing: loss.missing,
          problem: `${describeQueue(loss)} was ${loss.note}: ${loss.remedy}`,
        }),
      });
    }
    return all;
  }

  /** A proxy with one node knows of no drain, so its clients may publish here at any time. */
  async #whyLonePeerHolds(): Promise<string | undefined> {
    const roster = this.#roster;
    const isHere = (peer: string): boolean =>
      !roster.registry.has(peer) && this.#contact.mailboxes.open.some((mailbox) => mailbox.knows(peer));
    const isUnasked = (peer: string): boolean => isHere(peer) && !roster.lonePeers.has(peer);
    if (roster.peers.present().some(isUnasked)) await settle(roster);
    if (!roster.peersWithOneNode().some(isHere)) return undefined;
    return "another proxy has only this node in its config: give it the same nodes, and send it SIGHUP";
  }

  /** The layout keeps no place for such a vhost, and nothing is published to it. */
  #isDeleted(vhost: string): boolean {
    const isListed = this.#roster.homeDefinitions?.vhosts.has(itemKey(vhost)) !== false;
    return !isListed && this.#contact.member.depths?.queues.every((queue) => queue.vhost !== vhost) === true;
  }

  /** If no node can take over now. */
  #whyUntaken(vhost: string | undefined): Note | undefined {
    const roster = this.#roster;
    const wanted = this.#moves.site.wanted();
    const to = wanted?.destination(vhost);
    if (!wanted || (to !== undefined && wanted.facts(to)?.ready)) return undefined;
    const unfit = roster.members.flatMap((member) => {
      const id = roster.tagOf(member);
      const isMeant = to === undefined ? !wanted.isDrained(vhost, id) : id === to;
      return isMeant ? [{ name: member.name, ...stateOf(roster, member) }] : [];
    });
    const causes = unfit.map(
      ({ name, state, reason }) => `node ${name} is ${state}${reason && ` (${reason})`}`,
    );
    const names = unfit.map(({ name }) => `node ${name}`).join(" or ");
    return {
      note: `no node can take over, since ${causes.join(", and ") || "all are drained"}`,
      remedy: names ? `mend ${names}, and the move goes on by itself` : "undrain one",
    };
  }

  /** The fullest, and first those that an operator must act on. */
  async #explain(holding: readonly QueueDepth[], watch: Watch): Promise<WaitingQueue[]> {
    const { site, report, sharing, layout } = this.#moves;
    const carried = new Set(layout.carrying.map(queueKey));
    const noteOn = (queue: QueueDepth): Note | undefined => {
      if (carried.has(queueKey(queue))) return { note: "it is being carried" };
      const { note, remedy } = failureOf(layout, queue) ?? {};
      return note && remedy ? { note, remedy } : report.notes.get(queueKey(queue));
    };
    const isStuck = (queue: QueueDepth): boolean => noteOn(queue)?.remedy !== undefined;
    const shown = [...holding.filter(isStuck), ...holding.filter((queue) => !isStuck(queue))].slice(
      0,
      MAX_QUEUES_SHOWN,
    );
    const wanted = site.wanted();
    if (shown.length === 0 || !wanted) return shown;
    const [consumed, groups] = await Promise.all([
      sharing.which("consumed", shown),
      site.groups(IDLE_EVERY_MS),
    ]);
    return shown.map((queue) => ({
      ...queue,
      ...(noteOn(queue) ?? this.#why(queue, consumed.has(queueKey(queue)), wanted, groups, watch)),
    }));
  }

  #why(queue: QueueDepth, isConsumed: boolean, wanted: Wanted, groups: Groups, watch: Watch): Note {
    const { vhost, name, ready, unacked } = queue;
    const run = (option: string): string => `run ${wanted.command(vhost, this.#node, option)}`;
    if (queue.obstacle) return queue.obstacle;
    if (!queue.counted) return { note: "it does not answer", remedy: "start the brokers that hold it" };
    if (ready === 0)
      return {
        note: "its consumers have not acked these yet",
        // One that only restarts takes them from this node again.
        remedy: `wait, or stop all of its consumers and ${run("--move")}`,
      };
    if (isConsumed || unacked > 0) return { note: "left to its consumers", remedy: "wait, or add consumers" };
    if (queue.exclusive)
      return {
        note: "only its own client can consume it",
        remedy: "wait for it, or close it and lose the messages",
      };
    const known = groups.get(vhost)?.queues.get(name);
    if (isLeftToExpire(known, true)) return { note: "its messages expire within a minute", remedy: "wait" };
    if (isLeftToExpire(known, wanted.isTold("carriesDelays", vhost, this.#node))) {
      const until = new Date((watch.handedOverAtMs ?? NaN) + known!.ttlMs).toJSON();
      return {
        note: `its messages wait to be dead-lettered, and keep their times${until ? `, until about ${until.replace(/\.\d+/, "")}` : ""}`,
        remedy: `wait, or ${run("--carry-delays")}, which starts their times again`,
      };
    }
    if (lacksDeliveries(this.#moves.layout, queue, known))
      return {
        note: "with so low a delivery limit, a carry that broke would drop them",
        remedy: "consume them",
      };
    if (!wanted.carriesFrom(vhost, this.#node))
      return { note: "no one consumes it", remedy: `${run("--move")}, or purge it` };
    const untaken = this.#whyUntaken(vhost);
    if (untaken) return untaken;
    if (!wanted.facts(this.#node)?.serves)
      return {
        note: `nothing is carried while this node is out of step (${this.#contact.reason})`,
        remedy: "wait, or consume them",
      };
    const isSplit = gateOf(this.#moves.layout, vhost, name)?.first === this.#node;
    return {
      note: `it is carried ${isSplit ? "once the rest of its group has been consumed" : "in its turn"}`,
      remedy: "wait",
    };
  }
}
