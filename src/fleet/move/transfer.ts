/** Sorts groups that are to change nodes by what their queues hold, and hands them over. */

import type { Gate, Place, QueueName } from "../../core/layout.ts";
import { UserError } from "../../support/errors.ts";
import { queueKey } from "../../support/queue-key.ts";
import type { QueueDepth } from "../rabbit/depths.ts";
import type { Group, GroupQueue } from "./groups.ts";
import type { Carried, Handovers } from "./handover.ts";
import { editPlaces, failureOf, gateOf, isPartlyListed, type SharedLayout } from "./layout.ts";
import type { Note, Report } from "./report.ts";
import type { Term } from "./sharing.ts";
import { byVhost, describeQueue, hasBacklog, type Site } from "./site.ts";
import type { Wanted } from "./wanted.ts";

/** Carrying would start a message's time again, so a queue that empties itself within this is left to. */
const SHORT_TTL_MS = 60_000;
/** Groups are carried together until they have this many queues to carry. */
const QUEUES_AT_ONCE = 32;
/** One sorting serves further batches for this many times as long as it took, since it asks about every queue. */
const SORT_COST_SHARE = 10;

export interface Transfer {
  readonly from: string;
  readonly to: string;
  readonly groups: readonly Group[];
  /** Vhosts whose unlisted routes go too. `groups` has all of their groups that do. */
  readonly vhosts: readonly string[];
  /** `gated`: only where the new node already holds older messages of the queue. */
  readonly carries: (vhost: string) => "all" | "gated" | "none";
}

interface Blocked {
  readonly group: Group;
  readonly queue: string;
  readonly gate: Gate;
}

interface Sorted {
  readonly plain: Group[];
  readonly carried: Map<Group, Carried[]>;
  readonly waiting: Group[];
  readonly blocked: Blocked[];
}

export function isLeftToExpire(queue: GroupQueue | undefined, carriesDelays: boolean): boolean {
  const { ttlMs = Infinity, deadLetters = false } = queue ?? {};
  return ttlMs <= SHORT_TTL_MS || (ttlMs < Infinity && deadLetters && !carriesDelays);
}

/** A carry is tried twice, and each connection that breaks spends a delivery of all that it had fetched. */
export function lacksDeliveries(
  layout: SharedLayout,
  depth: QueueDepth,
  queue: GroupQueue | undefined,
): boolean {
  const spent = Math.max(1, failureOf(layout, depth)?.breaks ?? 0);
  return depth.type === "quorum" && (queue?.deliveryLimit ?? Infinity) <= spent;
}

/** Whether its messages can be carried, if no one consumes them. */
export function isCarriable(
  layout: SharedLayout,
  depth: QueueDepth,
  queue: GroupQueue | undefined,
  carriesDelays: boolean,
): boolean {
  if (isLeftToExpire(queue, carriesDelays) || lacksDeliveries(layout, depth, queue)) return false;
  return !depth.exclusive && /^(classic|quorum)$/.test(depth.type);
}

/** Those of the queues whose messages could push others out of a length limit on the node, which may be newer, if it holds more than `mayHold`. */
export async function wouldPushOut(
  site: Site,
  to: string,
  vhost: string,
  queues: readonly string[],
  mayHold: (queue: string) => number = () => 0,
): Promise<Map<string, Note>> {
  const there = await site.ask(
    to,
    vhost,
    queues.filter((name) => site.queue({ vhost, name })?.dropsHead),
  );
  const noteOn = (name: string): Note => ({
    note: `${describeQueue({ vhost, name })} has a length limit, so a carry could push newer messages out on node ${site.nameOf(to)}`,
    remedy: "consume its messages, or purge it",
  });
  return new Map(
    [...there].flatMap(([name, { ready }]) =>
      ready > mayHold(name) ? [[queueKey({ vhost, name }), noteOn(name)]] : [],
    ),
  );
}

export class Transfers {
  readonly #site: Site;
  readonly #handovers: Handovers;
  readonly #report: Report;
  /** The queues that are partly carried, each with the node that it leaves, and whether a carry of it has failed. */
  readonly #begun = new Map<string, boolean>();

  constructor(site: Site, handovers: Handovers, report: Report) {
    this.#site = site;
    this.#handovers = handovers;
    this.#report = report;
  }

  /** Hands over what can go now, and some batches to carry. Resolves to the groups that went, and whether more can. */
  async run(term: Term, wanted: Wanted, transfer: Transfer): Promise<{ gone: Group[]; more: boolean }> {
    const { gone, more, blocked } = await this.#handOver(term, wanted, transfer);
    return { gone, more: more || (await this.#unblock(term, wanted, blocked)) };
  }

  async #handOver(
    term: Term,
    wanted: Wanted,
    transfer: Transfer,
  ): Promise<{ gone: Group[]; more: boolean; blocked: Blocked[] }> {
    const { from, to, vhosts, carries } = transfer;
    if (!wanted.facts(to)?.ready) throw new UserError(`node ${wanted.name(to)} cannot take publishes now`);
    const site = this.#site;
    const ordersOf = (now: Wanted | undefined): string =>
      JSON.stringify([now?.describe(), term.layout().drains, term.layout().returns]);
    const [beganMs, orders] = [site.nowMs(), ordersOf(wanted)];
    const { plain, carried, waiting, blocked } = await this.#sort(term, wanted, transfer);
    const untilMs = site.nowMs() + SORT_COST_SHARE * (site.nowMs() - beganMs);
    const change = (place: Place, vhost: string): Place =>
      wanted.handedOver(place, from, to, wanted.isDrained(vhost, from) || carries(vhost) !== "none");

    const wholes = new Set(vhosts);
    const staying = [...carried.keys(), ...waiting].filter(({ vhost }) => wholes.has(vhost));
    if (staying.length > 0) await term.commit((layout) => editPlaces(layout, staying, (place) => place));
    if (plain.length + vhosts.length > 0) {
      const layout = term.layout();
      const listed = new Set(
        plain.filter((group) => !wholes.has(group.vhost) || isPartlyListed(layout, group)),
      );
      // A vhost's gate leaves out a queue that has one of its own, which may be about to open.
      const queues = plain.flatMap((group) =>
        queuesOf(group).filter(({ vhost, name }) => listed.has(group) || gateOf(layout, vhost, name)),
      );
      const rests = vhosts.map((vhost) => ({ vhost }));
      await this.#handovers.handOver(term, {
        from,
        to,
        change,
        scopes: [...rests, ...listed],
        queues: [...rests, ...queues],
        carried: [],
      });
    }

    const [gone, left] = [[...plain], [...carried]];
    while (left.length > 0) {
      const batch = await this.#carryBatch(term, wanted, transfer, left);
      gone.push(...batch);
      if (batch.length === 0 || ordersOf(site.wanted()) !== orders || site.nowMs() >= untilMs) break;
    }
    return { gone, more: carried.size > 0, blocked };
  }

  /** Takes a batch off the list, and resolves to its groups if they went. */
  async #carryBatch(
    term: Term,
    wanted: Wanted,
    { from, to }: Transfer,
    left: [Group, Carried[]][],
  ): Promise<Group[]> {
    const batch: Group[] = [];
    const names: Carried[] = [];
    while (left.length > 0 && names.length < QUEUES_AT_ONCE) {
      const [group, some] = left.shift()!;
      batch.push(group);
      names.push(...some);
    }
    const keys = new Set(names.map(queueKey));
    const queues = batch.flatMap(queuesOf).filter((queue) => !keys.has(queueKey(queue)));
    for (const key of keys) this.#begun.set(`${from} ${key}`, this.#begun.get(`${from} ${key}`) ?? false);
    // Carried messages are on the new node whatever their keys, so the keys must follow them.
    const change = (place: Place): Place => wanted.handedOver(place, from, to, true);
    if (!(await this.#handovers.handOver(term, { from, to, change, scopes: batch, queues, carried: names })))
      return [];
    for (const key of keys) this.#begun.delete(`${from} ${key}`);
    return batch;
  }

  /**
   * A queue that lies on two nodes blocks its group for as long as no one consumes it. Carrying its newer messages
   * behind the older ones frees it. The rest of the group is carried too, or the next queue would block it from there.
   */
  async #unblock(term: Term, wanted: Wanted, blocked: readonly Blocked[]): Promise<boolean> {
    for (const { group, queue, gate } of blocked) {
      if (!wanted.facts(gate.first)?.ready || wanted.facts(gate.shut)?.lost !== false) continue;
      if ((await this.#site.unconsumed(gate.first, group.vhost, [queue])).length === 0) continue;
      const back = {
        from: gate.shut,
        to: gate.first,
        groups: [group],
        vhosts: [],
        carries: () => "all" as const,
      };
      if ((await this.#handOver(term, wanted, back)).gone.length > 0) return true;
    }
    return false;
  }

  /** What a carry that stopped has brought to the new node is older. One that failed may bring it again, which needs room. */
  async #crowded(
    layout: SharedLayout,
    { from, to }: Pick<Transfer, "from" | "to">,
    depths: ReadonlyMap<string, QueueDepth>,
    unconsumed: ReadonlySet<string>,
  ): Promise<Map<string, Note>> {
    const mayHold = new Map<string, number>();
    for (const [key, queue] of depths) {
      const begun = `${from} ${key}`;
      const isBehind = gateOf(layout, queue.vhost, queue.name)?.first === to;
      if (failureOf(layout, queue) && (isBehind || this.#begun.has(begun))) this.#begun.set(begun, true);
      const hasFailed = this.#begun.get(begun);
      if (hasFailed && queue.ready > 0 && (isBehind || unconsumed.has(key)))
        mayHold.set(key, Math.max(0, (this.#site.queue(queue)?.room ?? 0) - queue.ready - queue.unacked));
      else if (hasFailed === undefined && unconsumed.has(key)) mayHold.set(key, 0);
    }
    const crowded = new Map<string, Note>();
    for (const [vhost, names] of byVhost([...mayHold.keys()].map((key) => depths.get(key)!))) {
      const most = (name: string): number => mayHold.get(queueKey({ vhost, name }))!;
      for (const [key, note] of await wouldPushOut(this.#site, to, vhost, names, most))
        crowded.set(key, note);
    }
    return crowded;
  }

  async #sort(term: Term, wanted: Wanted, { from, to, groups, carries }: Transfer): Promise<Sorted> {
    const layout = term.layout();
    const asked = new Set(
      groups
        .flatMap(queuesOf)
        .flatMap((queue) =>
          carries(queue.vhost) === "all" || gateOf(layout, queue.vhost, queue.name) ? [queueKey(queue)] : [],
        ),
    );
    const depths =
      asked.size > 0
        ? await this.#site.count(from, (queue) => asked.has(queueKey(queue)))
        : new Map<string, QueueDepth>();
    const backlogs = new Map<string, string[]>();
    for (const { vhost, queues } of groups) {
      for (const queue of carries(vhost) === "all" ? queues : []) {
        const depth = depths.get(queueKey({ vhost, name: queue.name }));
        const canGo = depth && isCarriable(layout, depth, queue, wanted.isTold("carriesDelays", vhost, from));
        // Behind a gate the new node may have newer messages, which these must not be put after.
        if (canGo && depth.ready > 0 && !gateOf(layout, vhost, queue.name))
          (backlogs.get(vhost) ?? backlogs.set(vhost, []).get(vhost)!).push(queue.name);
      }
    }
    const unconsumed = new Set<string>();
    for (const [vhost, names] of backlogs) {
      const idle = await this.#site.unconsumed(from, vhost, names);
      const delayed = await this.#site.delayed(from, vhost, idle);
      for (const name of idle) if (!delayed.has(name)) unconsumed.add(queueKey({ vhost, name }));
    }
    const crowded = await this.#crowded(layout, { from, to }, depths, unconsumed);

    const gated = groups.flatMap(queuesOf).filter(({ vhost, name }) => gateOf(layout, vhost, name));
    const heldBack = gated.length > 0 ? await term.heldBack(gated) : new Set<string>();

    const changeOf = await this.#site.changes(from, to);
    const outsiderOf = await this.#site.outsiders(from);
    const sorted: Sorted = { plain: [], carried: new Map(), waiting: [], blocked: [] };
    for (const group of groups) {
      const { vhost } = group;
      const carried: Carried[] = [];
      let obstacle: Note | undefined;
      for (const { name, stream, autoDelete } of group.queues) {
        const [key, gate] = [queueKey({ vhost, name }), gateOf(layout, vhost, name)];
        const depth = depths.get(key);
        if (stream || (gate?.first === from && gate.shut === to)) continue;
        obstacle ??= outsiderOf({ vhost, name }) ?? crowded.get(key) ?? changeOf({ vhost, name });
        const isHeld = depth?.exclusive || heldBack.has(key) || (autoDelete && depth?.unacked !== 0);
        const isBehind = gate?.first === to && gate.shut === from;
        if (
          unconsumed.has(key) ||
          (isBehind && depth && !isHeld && (carries(vhost) !== "none" || (!autoDelete && !hasBacklog(depth))))
        ) {
          if (failureOf(layout, { vhost, name })?.remedy) obstacle = WAITS_FOR_GROUP;
          else if (hasBacklog(depth!) && lacksDeliveries(layout, depth!, this.#site.queue(depth!)))
            obstacle = {
              note: `${describeQueue({ vhost, name })} has so low a delivery limit that a carry that broke would drop its messages`,
              remedy: "consume them",
            };
          carried.push({ vhost, name, isVacated: !autoDelete });
        } else if (gate) {
          obstacle = {
            note: `${describeQueue({ vhost, name })} has older messages on node ${wanted.name(gate.first)}, so its group cannot change nodes yet`,
            remedy:
              carries(vhost) === "none"
                ? `consume them, or run ${wanted.command(vhost, from, "--move")}`
                : "consume or purge them",
          };
          if (carries(vhost) === "all" && !depth?.exclusive)
            sorted.blocked.push({ group, queue: name, gate });
        }
      }
      for (const key of queuesOf(group).map(queueKey)) {
        if (obstacle) this.#report.notes.set(key, obstacle);
        else this.#report.notes.delete(key);
      }
      if (obstacle) sorted.waiting.push(group);
      else if (carried.length > 0) sorted.carried.set(group, carried);
      else sorted.plain.push(group);
    }
    return sorted;
  }
}

const WAITS_FOR_GROUP: Note = {
  note: "it still takes publishes, since another queue of its group was not moved",
  remedy: "mend that queue",
};

function queuesOf({ vhost, queues }: Group): QueueName[] {
  return queues.flatMap(({ name, stream }) => (stream ? [] : [{ vhost, name }]));
}
