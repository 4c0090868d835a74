/** The mover's loop: compares where publishes go with where they ought to, and takes the next step. */

import type { Place } from "../../core/layout.ts";
import type { Balancer } from "./balancer.ts";
import type { Group, Groups } from "./groups.ts";
import type { Handovers } from "./handover.ts";
import {
  compact,
  editEveryPlace,
  editPlaces,
  gateOf,
  isPartlyListed,
  lossIn,
  placeOf,
  placesIn,
  samePlace,
  type SharedLayout,
  vhostOf,
} from "./layout.ts";
import type { Edit, Term } from "./sharing.ts";
import type { Site } from "./site.ts";
import type { Sweeper } from "./sweep.ts";
import type { Transfer, Transfers } from "./transfer.ts";
import type { Step, Wanted } from "./wanted.ts";

const IDLE_MS = 500;
/** After a turn in which nothing could be done. */
const RETRY_MS = { least: 500, most: 5000, costShare: 10 };
/** Such a retry makes do with sync's own reads of the home. */
const OLD_GROUPS_MS = 6000;

export class Mover {
  readonly #site: Site;
  readonly #handovers: Handovers;
  readonly #transfers: Transfers;
  readonly #sweeper: Sweeper;
  readonly #balancer: Balancer;
  /** What the last turn that could do nothing began with, and when to try that again. */
  #idle: { state: string; restMs: number; untilMs: number } | undefined;

  constructor(site: Site, handovers: Handovers, transfers: Transfers, sweeper: Sweeper, balancer: Balancer) {
    this.#site = site;
    this.#handovers = handovers;
    this.#transfers = transfers;
    this.#sweeper = sweeper;
    this.#balancer = balancer;
  }

  /** Resolves to how long to rest. */
  async turn(term: Term): Promise<number> {
    const site = this.#site;
    await this.#editIfChanged(term, (layout) => site.wanted()?.withoutLost(layout) ?? layout);
    const wanted = site.wanted();
    if (!wanted) return IDLE_MS;
    const layout = term.layout();
    const state = `${layout.term} ${layout.edit} ${wanted.describe()}`;
    const idle = this.#idle?.state === state ? this.#idle : undefined;
    const hasWork =
      layout.vhosts.length + layout.drains.length + layout.returns.length > 0 ||
      layout.rest.node !== undefined;
    if ((hasWork || wanted.step(undefined, layout.rest)) && site.nowMs() >= (idle?.untilMs ?? 0)) {
      const beganMs = site.nowMs();
      const isBusy = await this.#advance(term, wanted, await site.groups(idle ? OLD_GROUPS_MS : 0));
      if (term.layout() !== layout) return 0;
      const backedOffMs = idle && !isBusy ? Math.min(2 * idle.restMs, RETRY_MS.most) : RETRY_MS.least;
      const restMs = Math.max(backedOffMs, (isBusy ? 1 : RETRY_MS.costShare) * (site.nowMs() - beganMs));
      this.#idle = { state, restMs, untilMs: site.nowMs() + restMs };
    }
    await this.#balancer.turn(term, wanted);
    return IDLE_MS;
  }

  /** Resolves to whether a drain is waiting for something. */
  async #advance(term: Term, wanted: Wanted, groups: Groups): Promise<boolean> {
    const site = this.#site;
    // Vhosts that are made from now on begin where they ought to be.
    const rest = wanted.settled(term.layout().rest);
    if (!samePlace(rest, term.layout().rest)) {
      const vhosts = Array.from(groups, ([vhost, each]) =>
        each.groups.length > 0 ? [{ vhost }] : [],
      ).flat();
      await term.commit((layout) => ({ ...editPlaces(layout, vhosts, (place) => place), rest }));
    }

    const transfers = new Map<string, Transfer & { groups: Group[]; vhosts: string[] }>();
    const sharing: { vhost: string; groups: Group[]; whole: boolean; step: Step & { kind: "share keys" } }[] =
      [];
    for (const [vhost, { groups: all }] of groups) {
      const layout = term.layout();
      if (gateOf(layout, vhost)) continue;
      const own = wanted.step(vhost, placeOf(layout, vhost));
      if (!own && vhostOf(layout, vhost).groups.length === 0) continue;
      const add = (step: Step | undefined, group?: Group): void => {
        if (step?.kind === "hand over") {
          const key = `${step.from} ${step.to}`;
          const carries = (name: string): "all" | "none" =>
            wanted.carriesFrom(name, step.from) ? "all" : "none";
          if (!transfers.has(key)) transfers.set(key, { ...step, groups: [], vhosts: [], carries });
          if (group) transfers.get(key)!.groups.push(group);
          else transfers.get(key)!.vhosts.push(vhost);
        } else if (step) {
          if (sharing.at(-1)?.vhost !== vhost) sharing.push({ vhost, groups: [], whole: false, step });
          if (group) sharing.at(-1)!.groups.push(group);
          else sharing.at(-1)!.whole = true;
        }
      };
      const mixed = all.filter(
        (group) => isPartlyListed(layout, group) && !group.routes.every(isListedIn(layout, vhost)),
      );
      // What has joined a listed group stays with it, whatever becomes of the rest of the vhost.
      if (own && mixed.length > 0) await term.commit((now) => editPlaces(now, mixed, (place) => place));
      add(own);
      for (const group of all)
        add(isPartlyListed(layout, group) ? this.#stepOf(layout, wanted, group) : own, group);
    }

    for (const transfer of transfers.values()) {
      const { gone, more } = await this.#transfers.run(term, wanted, transfer);
      const { from, to, vhosts } = transfer;
      const names = [...new Set([...vhosts, ...gone.map(({ vhost }) => vhost)])].map(
        (name) => `vhost ${JSON.stringify(name)}`,
      );
      const what = `${gone.length} ${gone.length === 1 ? "group" : "groups"}`;
      if (gone.length > 0)
        site.note(
          "info",
          from,
          `node ${wanted.name(from)} handed ${what} over to node ${wanted.name(to)}`,
          names,
        );
      if (names.length > 0 || more) return true;
    }
    const before = term.layout();
    let isBusy = transfers.size > 0;
    for (const node of new Set(before.drains.flatMap((drain) => (drain.move ? [drain.node] : [])))) {
      if (wanted.facts(node)?.serves)
        isBusy = (await this.#sweeper.sweep(term, wanted, groups, node)) || isBusy;
      // A group that has come back must leave again before anything else is done with it.
      if (!samePlaces(before, term.layout())) return true;
    }
    for (const { vhost, groups: some, whole, step } of sharing) {
      const layout = term.layout();
      const gated = some.filter(({ queues }) => queues.some(({ name }) => gateOf(layout, vhost, name)));
      if (whole && gated.length > 0) await term.commit((now) => editPlaces(now, gated, (place) => place));
      const free = some.filter((group) => !gated.includes(group));
      const holders = placesIn(layout, vhost).flatMap(({ keys = [] }) => keys.map(([, node]) => node));
      const from = [...new Set(holders)].filter((node) => wanted.facts(node) && !site.isAbsent(node));
      const change = (place: Place): Place => ({ ...place, keys: step.keys });
      if (whole || free.length > 0)
        await this.#handovers.switchIfEmpty(term, free, from, change, whole ? { vhost } : undefined);
    }
    await this.#tidy(
      term,
      wanted,
      groups,
      new Set([...transfers.values()].flatMap((each) => each.groups.map(({ vhost }) => vhost))),
    );
    return isBusy;
  }

  #stepOf(layout: SharedLayout, wanted: Wanted, { vhost, routes }: Group): Step | undefined {
    const steps = Array.from(new Set(routes.map((route) => placeOf(layout, vhost, route))), (place) => {
      const node = place.node ?? wanted.home;
      return wanted.step(vhost, place, this.#balancer.keeps(wanted, vhost, node) ? node : undefined);
    });
    return steps.find((step) => step?.kind === "hand over") ?? steps.find(Boolean);
  }

  async #tidy(term: Term, wanted: Wanted, groups: Groups, unfinished: ReadonlySet<string>): Promise<void> {
    const { home } = wanted;
    const isBack = ({ vhost }: { vhost: string }): boolean =>
      !unfinished.has(vhost) && !gateOf(term.layout(), vhost) && !lossIn(term.layout(), vhost);
    const back = term.layout().returns.filter(isBack);
    // A place that names no node follows each proxy's own idea of the home.
    const namesHome =
      placesIn(term.layout()).some(({ node }) => node === home) && !wanted.facts(home)?.drained;
    const heard = namesHome ? await term.settle() : undefined;
    const agreed = heard?.heard && heard.homes.every((each) => each === home);
    const exists = (vhost: string, route?: string): boolean =>
      route === undefined ? groups.has(vhost) : groups.get(vhost)?.byRoute.has(route) === true;
    await this.#editIfChanged(term, (layout) => ({
      ...compact(
        editEveryPlace(layout, (place) => (agreed && place.node === home ? { keys: place.keys } : place)),
        exists,
      ),
      drains: wanted.standingDrains(),
      returns: layout.returns.filter((each) => !back.includes(each)),
    }));
    for (const { node, vhost } of back)
      this.#site.note(
        "info",
        node,
        `vhost ${JSON.stringify(vhost)} is no longer drained from node ${wanted.name(node)}`,
      );
  }

  async #editIfChanged(term: Term, edit: Edit): Promise<void> {
    const [before, after] = [term.layout(), edit(term.layout())];
    if (before !== after && JSON.stringify(before) !== JSON.stringify(after)) await term.commit(edit);
  }
}

function isListedIn(layout: SharedLayout, vhost: string): (route: string) => boolean {
  return (route) => isPartlyListed(layout, { vhost, routes: [route] });
}

function samePlaces(a: SharedLayout, b: SharedLayout): boolean {
  const text = ({ vhosts }: SharedLayout): string =>
    JSON.stringify(vhosts.map(({ place, groups }) => [place, groups]));
  return a === b || text(a) === text(b);
}
