/** The two ways in which publishes change nodes without overtaking what went before. */

import { type Gate, type Place, type QueueName, queueRoute } from "../../core/layout.ts";
import { UserError } from "../../support/errors.ts";
import { queueKey } from "../../support/queue-key.ts";
import type { QueueDepth } from "../rabbit/depths.ts";
import type { Carries, CatchUp } from "./carries.ts";
import type { Group, Groups } from "./groups.ts";
import { editPlaces, isPartlyListed, type Scope, withGates, withoutGates } from "./layout.ts";
import type { Edit, Term } from "./sharing.ts";
import { hasBacklog, type Site } from "./site.ts";

const SHUT_MS = 10_000;
/** After one that took this long, as it does when a proxy has just died, the groups are read again. */
const SLOW_SHUT_MS = 1000;
/** Publishes pause for this long at most. Only a tail that keeps missing it gets longer. */
const PAUSE_MS = 700;
const TRIES_AT_ONE_PAUSE = 8;
const LONGEST_PAUSE_MS = 6000;
const AFTER_PAUSE_MS = 500;
/** What may be left of a backlog when publishes pause for its tail. */
const TAIL_MESSAGES = 100;
const LOOK_AGAIN_MS = 20;
/** A count that takes longer is made again, lest one slow answer lengthen a pause. */
const USUAL_COUNT_MS = 100;

export interface Carried extends QueueName {
  /** As `Gate.isVacated`. */
  readonly isVacated: boolean;
}

export interface Handover {
  readonly from: string;
  readonly to: string;
  readonly scopes: readonly Scope[];
  /** The queues that are read from `from` until it has handed out what it has. No name means the rest of a vhost. */
  readonly queues: readonly { readonly vhost: string; readonly name?: string }[];
  /** Those whose messages go ahead of the switch. */
  readonly carried: readonly Carried[];
  readonly change: (place: Place, vhost: string) => Place;
}

export class Handovers {
  /** Gates that must stay, since more is still to come on their first node. */
  readonly busy = new Set<Gate>();
  readonly #site: Site;
  readonly #carries: Carries;

  constructor(site: Site, carries: Carries) {
    this.#site = site;
    this.#carries = carries;
  }

  /**
   * Ends at the switch, and resolves to whether it got there. The gates that it leaves open by themselves, and so
   * they do if it fails at any point.
   */
  async handOver(term: Term, handover: Handover): Promise<boolean> {
    const { from, to, scopes, queues, carried, change } = handover;
    const switched: Edit = (layout) => editPlaces(layout, scopes, change);
    try {
      if (carried.length === 0) {
        const { loose } = await this.#shut(term, queues, from, to);
        await (loose ? this.#switchAfterPause(term, handover, switched) : term.commit(switched));
        return true;
      }
      // The new node gets the older messages, so a consumer that arrives meanwhile must read that one.
      const { gates } = await this.#shut(term, carried, to, from);
      // One that came just before holds the oldest of them, which the carried ones would overtake.
      if ((await term.heldBack(carried)).size > 0) return false;
      return await this.#carries.run(term, handover, carried, async (catchUp) => {
        await catchUp(TAIL_MESSAGES);
        const { loose } = await this.#shut(term, queues, from, to);
        await this.#carryTail(term, handover, catchUp, loose, (layout) =>
          withoutGates(switched(layout), gates),
        );
      });
    } finally {
      this.busy.clear();
    }
  }

  /** A queue that has joined one of the groups since is not shut, and its messages would be overtaken. */
  async #checkGroups(queues: Handover["queues"], before: Groups): Promise<void> {
    const now = await this.#site.groups(0);
    const hasGrown = ({ vhost, name }: Handover["queues"][number]): boolean => {
      const size = (groups: Groups): number =>
        groups.get(vhost)?.byRoute.get(queueRoute(name!))?.routes.length ?? 0;
      return name !== undefined && size(now) > size(before);
    };
    if (queues.some(hasGrown)) throw new UserError("a group grew during its handover, which begins again");
  }

  async #shut(
    term: Term,
    queues: readonly (Handover["queues"][number] & Partial<Carried>)[],
    first: string,
    shut: string,
  ): Promise<{ gates: Set<Gate>; loose: boolean }> {
    if (queues.length === 0) return { gates: new Set(), loose: false };
    const site = this.#site;
    const groups = await site.groups(Infinity);
    const byVhost = new Map<string, Gate[]>();
    for (const { vhost, name: queue, isVacated } of queues)
      (byVhost.get(vhost) ?? byVhost.set(vhost, []).get(vhost)!).push({ queue, first, shut, isVacated });
    const gates = new Set([...byVhost.values()].flat());
    for (const gate of gates) this.busy.add(gate);
    const wait = { for: "shut" as const, vhosts: [], nodes: [], withinMs: SHUT_MS / 10 };
    const beganMs = site.nowMs();
    const edit: Edit = (layout) =>
      [...byVhost].reduce((sum, [vhost, some]) => withGates(sum, vhost, some), layout);
    const start = await term.commit(edit, wait);
    let end = start;
    while (!end.settled && site.nowMs() < beganMs + SHUT_MS) {
      await site.sleep(LOOK_AGAIN_MS);
      end = await term.settle(wait);
    }
    if (!end.settled || start.asked.some((proxy) => !end.asked.includes(proxy)))
      site.note(
        "warn",
        shut,
        `order may be lost: a proxy did not stop its consumers on node ${site.nameOf(shut)}`,
      );
    if (end.settled && site.nowMs() - beganMs > SLOW_SHUT_MS) await this.#checkGroups(queues, groups);
    return { gates, loose: end.loose };
  }

  /** A consumer that takes whatever comes has no backlog, so it is enough that the last messages arrive first. */
  #switchAfterPause(term: Term, { from, scopes }: Handover, switched: Edit): Promise<unknown> {
    const wait = {
      vhosts: [...new Set(scopes.map(({ vhost }) => vhost))],
      nodes: [from],
      withinMs: PAUSE_MS / 2,
    };
    return term.holding(switched, PAUSE_MS, async () => {
      await term.settle({ ...wait, for: "publishes" });
      await term.settle({ ...wait, for: "deliveries", withinMs: PAUSE_MS / 4 });
      await term.commit(switched);
    });
  }

  async #carryTail(
    term: Term,
    { from, to, carried }: Handover,
    catchUp: CatchUp,
    loose: boolean,
    switched: Edit,
  ): Promise<void> {
    const site = this.#site;
    for (let tries = 0; ; tries++) {
      if (!site.wanted()?.facts(to)?.ready)
        throw new UserError(`node ${site.nameOf(to)} cannot take publishes now`);
      const pauseMs = Math.min(PAUSE_MS * 2 ** Math.floor(tries / TRIES_AT_ONE_PAUSE), LONGEST_PAUSE_MS);
      const deadlineMs = site.nowMs() + pauseMs;
      const isLate = (): boolean => site.nowMs() > deadlineMs;
      const done = await term.holding(switched, pauseMs, async () => {
        const wait = {
          vhosts: [...new Set(carried.map(({ vhost }) => vhost))],
          nodes: [from],
          withinMs: pauseMs,
        };
        const { settled } = await term.settle({ ...wait, for: "publishes" });
        if (!settled || !(await catchUp(0, isLate))) return false;
        if (loose) await term.settle({ ...wait, for: "deliveries", withinMs: PAUSE_MS / 8 });
        await term.commit(switched);
        return true;
      });
      if (done) return;
      await site.sleep(AFTER_PAUSE_MS);
      await catchUp(TAIL_MESSAGES);
    }
  }

  /**
   * Switches those of one vhost's groups that have nothing left on the nodes `from`, and resolves to them. No queue
   * is shut, and none is ever on two nodes. With `rest`, what is in no listed group goes along, and a group that
   * is not switched is listed.
   */
  async switchIfEmpty(
    term: Term,
    groups: readonly Group[],
    from: readonly string[],
    change: (place: Place) => Place,
    rest?: Scope,
  ): Promise<Group[]> {
    const site = this.#site;
    const { vhost } = rest ?? groups[0]!;
    const keys = (group: Group): string[] => group.queues.map(({ name }) => queueKey({ vhost, name }));
    const asked = new Set(groups.flatMap(keys));
    const known = new Set((await site.groups(Infinity)).get(vhost)?.groups.flatMap(keys));
    const limited = new Set(
      groups.flatMap(({ queues }) =>
        queues.flatMap(({ name, limited }) => (limited ? [queueKey({ vhost, name })] : [])),
      ),
    );
    /** What a consumer gives back would put a queue on two nodes, each with its own length limit and priorities. */
    const isHeld = (key: string, { unacked }: QueueDepth): boolean => unacked > 0 && limited.has(key);
    /** A queue that is newer than the groups may be in any of them. */
    const backlogs = async (): Promise<Set<string>> => {
      const wanted = (queue: QueueName): boolean =>
        queue.vhost === vhost && (asked.has(queueKey(queue)) || !known.has(queueKey(queue)));
      const counts = await Promise.all(from.map((node) => site.count(node, wanted)));
      return new Set(
        counts.flatMap((count) =>
          [...count].flatMap(([key, depth]) => (hasBacklog(depth) || isHeld(key, depth) ? [key] : [])),
        ),
      );
    };
    const without = (some: readonly Group[], queues: ReadonlySet<string>): Group[] =>
      some.filter((group) => !keys(group).some((key) => queues.has(key)));
    const hasStranger = (queues: ReadonlySet<string>): boolean => [...queues].some((key) => !known.has(key));
    const switched =
      (some: readonly Group[]): Edit =>
      (layout) => {
        if (!rest) return editPlaces(layout, some, change);
        const going = new Set(some);
        const pinned = editPlaces(
          layout,
          groups.filter((group) => !going.has(group)),
          (place) => place,
        );
        return editPlaces(pinned, [rest, ...some.filter((group) => isPartlyListed(layout, group))], change);
      };

    let countMs = Infinity;
    const timed = async (): Promise<Set<string>> => {
      const beganMs = site.nowMs();
      return backlogs().finally(() => (countMs = Math.min(countMs, site.nowMs() - beganMs)));
    };
    const before = await timed();
    // Where consumers keep up, a queue is seen empty now and then. Only one that holds more is not worth a pause.
    const again = before.size > 0 || countMs > USUAL_COUNT_MS ? await timed() : before;
    const pauseMs = Math.min(PAUSE_MS / 2 + 3 * countMs, LONGEST_PAUSE_MS);
    const outsiders = await Promise.all(from.map((node) => site.outsiders(node)));
    const free = groups.filter(
      ({ queues }) => !queues.some(({ name }) => outsiders.some((holds) => holds({ vhost, name }))),
    );
    const hopeful = without(free, new Set([...before].filter((key) => again.has(key))));
    if (hopeful.length === 0 && !rest) return [];

    const deadlineMs = site.nowMs() + pauseMs;
    return term.holding(switched(hopeful), pauseMs, async () => {
      const wait = { vhosts: [vhost], nodes: [...from], withinMs: pauseMs };
      if (!(await term.settle({ ...wait, for: "publishes" })).settled) return [];
      const late = site.sleep(deadlineMs - site.nowMs());
      let waiting = await Promise.race([backlogs(), late]);
      if (!waiting) return [];
      while (
        (hasStranger(waiting) || without(hopeful, waiting).length < hopeful.length) &&
        site.nowMs() < deadlineMs
      ) {
        await site.sleep(LOOK_AGAIN_MS);
        const still = await Promise.race([backlogs(), late]);
        if (!still) break;
        waiting = new Set([...waiting].filter((key) => still.has(key)));
      }
      const { heard, queues: behind } = await term.settle({
        ...wait,
        for: "deliveries",
        withinMs: PAUSE_MS / 4,
      });
      if (!heard || hasStranger(waiting) || site.nowMs() > deadlineMs + PAUSE_MS) return [];
      const empty = without(without(hopeful, waiting), behind);
      if (empty.length > 0 || rest) await term.commit(switched(empty));
      return empty;
    });
  }
}
