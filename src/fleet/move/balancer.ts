/** `balance: auto`: gathers the load from every proxy, and hands groups over until the nodes carry even shares. */

import type { Place, RouteLoad } from "../../core/layout.ts";
import { queueKey } from "../../support/queue-key.ts";
import { chooseMoves, isOverloaded, type Load, QUIET_PER_SECOND, totalsOf } from "./balance.ts";
import { type Group, type Groups, nameOf } from "./groups.ts";
import type { Handovers } from "./handover.ts";
import { gateOf, isPartlyListed, placeOf } from "./layout.ts";
import type { BusyGroup, Report } from "./report.ts";
import type { Term } from "./sharing.ts";
import { type Site } from "./site.ts";
import type { Transfers } from "./transfer.ts";
import type { Wanted } from "./wanted.ts";

const ROUND_MS = 3000;
/** A rate is the mean of this many rounds. */
const ROUNDS_KEPT = 10;
/** The nodes must be uneven in this many rounds in a row, so that a burst moves nothing. */
const UNEVEN_ROUNDS = 4;
const OLD_GROUPS_MS = 6000;
/** A group stays where it is if a queue of it has more ready than this, and than two seconds of its publishes. */
const DEEP_BACKLOG = 5000;
/** A group has outgrown its node when it is this much of the node's load, and the node this many times another's. */
const OUTGROWN = { share: 0.8, times: 2, perSecond: 1000 };
const GROUPS_SHOWN = 50;

export interface Loads {
  isOn(): boolean;
  /** Every proxy's publishes since the last call, and the nodes that balancing may use. Undefined if one is silent. */
  gather(): Promise<{ routes: RouteLoad[]; nodes: string[] } | undefined>;
}

export class Balancer {
  readonly #site: Site;
  readonly #loads: Loads;
  readonly #handovers: Handovers;
  readonly #transfers: Transfers;
  readonly #report: Report;
  #rounds: { tookMs: number; routes: RouteLoad[] }[] = [];
  #gatheredAtMs = -Infinity;
  #unevenRounds = 0;
  /** Why each group that the last moves were for has stayed, by `queueKey` its name. */
  #stayed = new Map<string, string>();

  constructor(site: Site, loads: Loads, handovers: Handovers, transfers: Transfers, report: Report) {
    this.#site = site;
    this.#loads = loads;
    this.#handovers = handovers;
    this.#transfers = transfers;
    this.#report = report;
  }

  /** Whether a group that is on this node may stay, though the rest of its vhost is not. */
  keeps(wanted: Wanted, vhost: string, node: string): boolean {
    return this.#loads.isOn() && !wanted.isChosen(vhost) && wanted.mayServe(vhost, node);
  }

  async turn(term: Term, wanted: Wanted): Promise<void> {
    const site = this.#site;
    if (!this.#loads.isOn()) return void (this.#report.groups = []);
    const tookMs = site.nowMs() - this.#gatheredAtMs;
    if (tookMs < ROUND_MS) return;
    this.#gatheredAtMs = site.nowMs();
    const gathered = await this.#loads.gather();
    if (!gathered) {
      const note = "nothing moves while a proxy does not answer, and this rate is from before that";
      this.#report.groups = this.#report.groups.map((group) => ({ ...group, note }));
    }
    // After a gap, another mover may have taken some of the counts.
    if (!gathered || tookMs > ROUNDS_KEPT * ROUND_MS) return void (this.#rounds = []);
    this.#rounds = [...this.#rounds, { tookMs, routes: gathered.routes }].slice(-ROUNDS_KEPT);

    const groups = await site.groups(OLD_GROUPS_MS);
    const rates = this.#rates(groups);
    const notes = await this.#unite(term, wanted, groups, rates);
    const nodes = gathered.nodes.filter(
      (node) => wanted.facts(node)?.ready && wanted.mayServe(undefined, node),
    );
    const layout = term.layout();
    for (const group of rates.keys()) {
      const { vhost, queues } = group;
      if (wanted.isChosen(vhost)) notes.set(group, "an operator chose its node");
      else if (queues.some(({ stream }) => stream)) notes.set(group, "it has a stream");
      else if (
        !notes.has(group) &&
        (gateOf(layout, vhost) || queues.some(({ name }) => gateOf(layout, vhost, name)))
      )
        notes.set(group, "its last node still has messages of it");
    }
    const loads = (): Load<Group>[] =>
      Array.from(rates, ([group, perSecond]) => {
        const node = placeOf(term.layout(), group.vhost, group.routes[0]).node ?? wanted.home;
        return { group, node, perSecond, movable: !notes.has(group) };
      });
    const choose = (): ReturnType<typeof chooseMoves<Group>> =>
      chooseMoves(loads(), nodes, ({ vhost }, node) => wanted.mayServe(vhost, node));

    const chosen = new Set(choose().map(({ group }) => group));
    this.#unevenRounds = chosen.size > 0 ? this.#unevenRounds + 1 : 0;
    if (this.#unevenRounds >= UNEVEN_ROUNDS) {
      await this.#noteBacklogs(loads(), nodes, notes);
      const totals = totalsOf(loads(), nodes);
      const moves = choose();
      this.#stayed = new Map();
      for (const key of new Set(moves.map(({ from, to }) => `${from} ${to}`))) {
        const some = moves.filter(({ from, to }) => `${from} ${to}` === key);
        const { from, to } = some[0]!;
        const carried = (node: string): string => `${Math.round(totals.get(node)!)} on ${wanted.name(node)}`;
        const why = `to balance publishes a second: ${carried(from)}, ${carried(to)}`;
        const stayed = await this.move(
          term,
          wanted,
          some.map(({ group }) => group),
          from,
          to,
          why,
        );
        for (const group of stayed) this.#stayed.set(keyOfGroup(group), this.#obstacle(group));
      }
      // A node that was full held its groups' rates down, so those say little now.
      if (moves.length > 0) [this.#rounds, this.#unevenRounds] = [[], 0];
    }
    const totals = totalsOf(loads(), nodes);
    const unmoved = new Map<Group, string>();
    for (const { group, node, movable } of loads()) {
      if (!movable) continue;
      const why = chosen.has(group)
        ? this.#stayed.get(keyOfGroup(group))
        : nodes.every((other) => other === node || !wanted.mayServe(group.vhost, other))
          ? "no other node can take it: each is away, blocked, drained, or would change its queues' type"
          : isOverloaded(totals.get(node) ?? 0, Math.min(...totals.values())) && chosen.size === 0
            ? "its node is the busier, but moving it would not even the load"
            : undefined;
      if (why) unmoved.set(group, why);
    }
    this.#report.groups = describe(loads(), nodes, notes, unmoved, wanted);
  }

  #obstacle({ vhost, queues }: Group): string {
    if (queues.some(({ limited }) => limited))
      return "it has a length limit or priorities, so it moves only at a moment when it is empty";
    const [known] = queues.flatMap(({ name }) => this.#report.notes.get(queueKey({ vhost, name })) ?? []);
    return known?.note ?? "its last move did not go through, and will be tried again";
  }

  /** Resolves to the groups that stay. */
  async move(
    term: Term,
    wanted: Wanted,
    groups: readonly Group[],
    from: string,
    to: string,
    why: string | undefined,
  ): Promise<Group[]> {
    const change = (place: Place): Place => wanted.handedOver(place, from, to, false);
    const gone = new Set<Group>();
    for (const vhost of new Set(groups.map((group) => group.vhost))) {
      const some = groups.filter((group) => group.vhost === vhost);
      for (const group of await this.#handovers.switchIfEmpty(term, some, [from], change)) gone.add(group);
    }
    // A length limit and priorities hold only while a queue is on one node, so such a group waits until it is empty.
    const rest = groups.filter((group) => !gone.has(group) && !group.queues.some(({ limited }) => limited));
    if (rest.length > 0) {
      const transfer = { from, to, groups: rest, vhosts: [], carries: () => "none" as const };
      for (const group of (await this.#transfers.run(term, wanted, transfer)).gone) gone.add(group);
    }
    const moved = `moved from node ${wanted.name(from)} to node ${wanted.name(to)}, ${why}`;
    const lines = Array.from(
      why ? gone : [],
      (group) => `the group of ${nameOf(group)} in vhost ${JSON.stringify(group.vhost)} ${moved}`,
    );
    // One event for all, so that they push no other out.
    if (lines.length > 1) this.#site.note("info", to, `${lines.length} groups ${moved}`, lines);
    else if (lines.length > 0) this.#site.note("info", to, lines[0]!);
    return groups.filter((group) => !gone.has(group));
  }

  #rates(groups: Groups): Map<Group, number> {
    const seconds = this.#rounds.reduce((sum, { tookMs }) => sum + tookMs, 0) / 1000;
    const rates = new Map<Group, number>();
    for (const { vhost, route, publishes } of this.#rounds.flatMap(({ routes }) => routes)) {
      const group = groups.get(vhost)?.byRoute.get(route);
      if (group) rates.set(group, (rates.get(group) ?? 0) + publishes / seconds);
    }
    return rates;
  }

  /** Brings together what a bind has joined, on the node that takes most of it. Resolves to why some cannot be. */
  async #unite(
    term: Term,
    wanted: Wanted,
    groups: Groups,
    rates: ReadonlyMap<Group, number>,
  ): Promise<Map<Group, string>> {
    const notes = new Map<Group, string>();
    for (const { name: vhost } of term.layout().vhosts) {
      if (gateOf(term.layout(), vhost) || wanted.isChosen(vhost)) continue;
      for (const group of groups.get(vhost)?.groups.filter((each) => isPartlyListed(term.layout(), each)) ??
        []) {
        const nodeOf = (route: string): string => placeOf(term.layout(), vhost, route).node ?? wanted.home;
        const weights = new Map(group.routes.map((route) => [nodeOf(route), 0]));
        if (weights.size < 2) continue;
        for (const load of rates.has(group) ? this.#rounds.flatMap(({ routes }) => routes) : []) {
          if (load.vhost === vhost && groups.get(vhost)!.byRoute.get(load.route) === group)
            weights.set(nodeOf(load.route), weights.get(nodeOf(load.route))! + load.publishes);
        }
        const [to, from] = [...weights].sort((a, b) => b[1] - a[1]).map(([node]) => node) as [string, string];
        // A new queue on a busy exchange is only listed with it, which moves no traffic.
        const why = weights.get(from) ? "since a binding joined it with what was there" : undefined;
        if (!wanted.facts(to)?.ready || (await this.move(term, wanted, [group], from, to, why)).length > 0)
          notes.set(
            group,
            `a binding joined it with what is on node ${wanted.name(from)}, which must first hand out its messages`,
          );
      }
    }
    return notes;
  }

  async #noteBacklogs(
    loads: readonly Load<Group>[],
    nodes: readonly string[],
    notes: Map<Group, string>,
  ): Promise<void> {
    for (const node of nodes) {
      const here = loads.filter((load) => load.node === node && load.movable);
      const keys = ({ vhost, queues }: Group): string[] =>
        queues.map(({ name }) => queueKey({ vhost, name }));
      const asked = new Set(here.flatMap(({ group }) => keys(group)));
      const depths =
        asked.size > 0 ? await this.#site.count(node, (queue) => asked.has(queueKey(queue))) : undefined;
      for (const { group, perSecond } of here) {
        const deepest = keys(group).reduce((most, key) => Math.max(most, depths?.get(key)?.ready ?? 0), 0);
        if (deepest > Math.max(DEEP_BACKLOG, 2 * perSecond)) notes.set(group, "it has a deep backlog");
      }
    }
  }
}

function keyOfGroup(group: Group): string {
  return queueKey({ vhost: group.vhost, name: nameOf(group) });
}

function describe(
  loads: readonly Load<Group>[],
  nodes: readonly string[],
  notes: ReadonlyMap<Group, string>,
  unmoved: ReadonlyMap<Group, string>,
  wanted: Wanted,
): BusyGroup[] {
  const totals = totalsOf(loads, nodes);
  const least = Math.min(...totals.values());
  const shown = loads.filter(
    ({ group, perSecond }) => perSecond >= QUIET_PER_SECOND / 50 || notes.has(group),
  );
  return shown
    .toSorted((a, b) => b.perSecond - a.perSecond)
    .slice(0, GROUPS_SHOWN)
    .map(({ group, node, perSecond }) => {
      const outgrown =
        perSecond >=
        Math.max(OUTGROWN.perSecond, OUTGROWN.share * (totals.get(node) ?? Infinity), OUTGROWN.times * least);
      const note = outgrown
        ? `it is more than one node's share: the \`spread\` rule ${splittingRule(group)} would split it`
        : (notes.get(group) ?? unmoved.get(group));
      return {
        vhost: group.vhost,
        name: nameOf(group),
        node: wanted.name(node),
        perSecond: Math.round(perSecond),
        note,
      };
    });
}

/** By routing key where there can be several, since that keeps each key's order. */
function splittingRule({ vhost, routes }: Group): string {
  const glob = (text: string): string => JSON.stringify(text.replace(/[*?[\\]/g, "\\$&"));
  const [exchange] = routes.filter((route) => route.startsWith("x")).sort();
  return exchange === undefined
    ? `{ vhost: ${glob(vhost)}, exchange: "", routingKey: ${glob(routes[0]!.slice(1))}, by: message }`
    : `{ vhost: ${glob(vhost)}, exchange: ${glob(exchange.slice(1))}, by: routing-key }`;
}
