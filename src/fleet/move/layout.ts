/** The layout that the proxies share, and the edits that are made to it. All of it is pure. */

import { z } from "zod";
import {
  type Gate,
  type Layout,
  type Place,
  type QueueName,
  queueRoute,
  type VhostLayout,
} from "../../core/layout.ts";

/** An operator's wish. Whether a whole node is drained is in the record, and this only adds how. */
export interface Drain {
  readonly node: string;
  readonly vhost?: string | undefined;
  readonly to?: string | undefined;
  /** Messages that no one consumes are carried. */
  readonly move: boolean;
  /** So are those that wait to be dead-lettered, whose time then starts again. */
  readonly carriesDelays?: boolean | undefined;
  /** It does not wait for the node's outsiders. */
  readonly leavesOutsiders?: boolean | undefined;
}

export interface FailedCarry extends QueueName {
  readonly note: string;
  /** With one, the queue is not carried until an operator gives a command. Without, it is tried once more. */
  readonly remedy?: string | undefined;
  /** How many of its messages are on neither node. */
  readonly missing?: number | undefined;
  /** How often a carry has broken off with its messages in hand, each time spending a delivery of them. */
  readonly breaks?: number | undefined;
}

export interface SharedLayout extends Layout {
  /** Rises when another proxy takes over. The highest stands, and then the highest `edit`. */
  readonly term: number;
  readonly edit: number;
  /** The only proxy that edits it in this term. */
  readonly mover: string;
  readonly drains: readonly Drain[];
  /** Vhosts that were undrained, until their publishes are back. */
  readonly returns: readonly (Drain & { readonly vhost: string })[];
  /** The queues that the mover may have fetched messages of. */
  readonly carrying: readonly QueueName[];
  readonly failed: readonly FailedCarry[];
}

/** A part of one vhost: these routes, or else all that are in no listed group. */
export interface Scope {
  readonly vhost: string;
  readonly routes?: readonly string[] | undefined;
}

export const NO_LAYOUT: SharedLayout = {
  term: 0,
  edit: 0,
  mover: "",
  rest: {},
  vhosts: [],
  drains: [],
  returns: [],
  carrying: [],
  failed: [],
};

export const queueName: z.ZodType<QueueName> = z.object({ vhost: z.string(), name: z.string() });
const place = z.object({
  node: z.string().optional(),
  keys: z.array(z.tuple([z.string(), z.string()])).optional(),
});
const gate = z.object({
  queue: z.string().optional(),
  first: z.string(),
  shut: z.string(),
  isVacated: z.boolean().optional(),
});
const drain = z.object({
  node: z.string(),
  vhost: z.string().optional(),
  to: z.string().optional(),
  move: z.boolean(),
  carriesDelays: z.boolean().optional(),
  leavesOutsiders: z.boolean().optional(),
});
const failedCarry = z.object({
  vhost: z.string(),
  name: z.string(),
  note: z.string(),
  remedy: z.string().optional(),
  missing: z.number().optional(),
  breaks: z.number().optional(),
});
const stored = z.object({
  term: z.int(),
  edit: z.int(),
  mover: z.string(),
  rest: place,
  vhosts: z.array(
    z.object({
      name: z.string(),
      place: place.optional(),
      groups: z.array(z.object({ routes: z.array(z.string()), place })),
      gates: z.array(gate),
    }),
  ),
  drains: z.array(drain),
  returns: z.array(drain.extend({ vhost: z.string() })),
  carrying: z.array(queueName).default([]),
  failed: z.array(failedCarry).default([]),
});

export function parseLayout(value: unknown): SharedLayout | undefined {
  return stored.safeParse(value).data;
}

export function isNewer(a: SharedLayout, b: SharedLayout): boolean {
  if (a.term !== b.term) return a.term > b.term;
  return a.mover === b.mover ? a.edit > b.edit : a.mover < b.mover;
}

export function samePlace(a: Place, b: Place): boolean {
  return placeKey(a) === placeKey(b);
}

function placeKey({ node, keys }: Place): string {
  return `${node} ${keys?.join(" ")}`;
}

/** Each of these nodes takes its own keys. */
export function ownKeys(nodes: readonly string[]): NonNullable<Place["keys"]> {
  return nodes.toSorted().map((id) => [id, id]);
}

interface VhostIndex {
  readonly routes: ReadonlyMap<string, Place>;
  readonly gates: ReadonlyMap<string | undefined, Gate>;
}

const vhostsByName = new WeakMap<readonly VhostLayout[], Map<string, VhostLayout>>();
const indexes = new WeakMap<VhostLayout, VhostIndex>();

export function vhostOf({ vhosts }: Layout, name: string): VhostLayout {
  if (!vhostsByName.has(vhosts))
    vhostsByName.set(vhosts, new Map(vhosts.map((vhost) => [vhost.name, vhost])));
  return vhostsByName.get(vhosts)!.get(name) ?? { name, groups: [], gates: [] };
}

function indexOf(vhost: VhostLayout): VhostIndex {
  if (!indexes.has(vhost)) {
    indexes.set(vhost, {
      routes: new Map(vhost.groups.flatMap((group) => group.routes.map((route) => [route, group.place]))),
      gates: new Map(vhost.gates.map((gate) => [gate.queue, gate])),
    });
  }
  return indexes.get(vhost)!;
}

export function isListed(layout: Layout, vhost: string, route: string): boolean {
  return indexOf(vhostOf(layout, vhost)).routes.has(route);
}

export function isPartlyListed(layout: Layout, { vhost, routes = [] }: Scope): boolean {
  return routes.some((route) => isListed(layout, vhost, route));
}

/** Without a route, the place of those that are not listed. */
export function placeOf(layout: Layout, name: string, route?: string): Place {
  const vhost = vhostOf(layout, name);
  return (route === undefined ? undefined : indexOf(vhost).routes.get(route)) ?? vhost.place ?? layout.rest;
}

/** The queue's own gate, or without a queue the gate of the whole vhost. */
export function gateOf(layout: Layout, vhost: string, queue?: string): Gate | undefined {
  return indexOf(vhostOf(layout, vhost)).gates.get(queue);
}

/** Whether a gate of the whole vhost applies to this queue. */
export function isUnderVhostGate(layout: Layout, vhost: string, queue: string): boolean {
  return !gateOf(layout, vhost, queue) && !isListed(layout, vhost, queueRoute(queue));
}

/** Every place in one vhost, or in all. */
export function placesIn(layout: Layout, vhost?: string): Place[] {
  const vhosts = vhost === undefined ? layout.vhosts : [vhostOf(layout, vhost)];
  const places = vhosts.flatMap((each) => [
    each.place ?? layout.rest,
    ...each.groups.map((group) => group.place),
  ]);
  return vhost === undefined ? [layout.rest, ...places] : places;
}

/** Whether the node still takes publishes, or may have to again to put a queue in order. */
export function isHandingOver(layout: Layout, node: string): boolean {
  return (
    placesIn(layout).some((each) => each.node === node || each.keys?.some(([, to]) => to === node)) ||
    layout.vhosts.some(({ gates }) => gates.some(({ first }) => first === node))
  );
}

function editVhost(
  layout: SharedLayout,
  name: string,
  edit: (vhost: VhostLayout) => VhostLayout,
): SharedLayout {
  return {
    ...layout,
    vhosts: [...layout.vhosts.filter((other) => other.name !== name), edit(vhostOf(layout, name))],
  };
}

/** Lists the routes of each scope, or gives its vhost a place of its own, and changes those places. */
export function editPlaces(
  layout: SharedLayout,
  scopes: readonly Scope[],
  edit: (place: Place, vhost: string) => Place,
): SharedLayout {
  const edited = new Map<string, { place: Place | undefined; routes: Map<string, Place> }>();
  for (const { vhost, routes } of scopes) {
    const before = vhostOf(layout, vhost);
    if (!edited.has(vhost))
      edited.set(vhost, { place: before.place, routes: new Map(indexOf(before).routes) });
    const entry = edited.get(vhost)!;
    if (!routes) entry.place = edit(placeOf(layout, vhost), vhost);
    for (const route of routes ?? []) entry.routes.set(route, edit(placeOf(layout, vhost, route), vhost));
  }
  const changed = Array.from(edited, ([name, entry]) => ({
    ...vhostOf(layout, name),
    place: entry.place,
    groups: byPlace(entry.routes),
  }));
  return { ...layout, vhosts: [...layout.vhosts.filter(({ name }) => !edited.has(name)), ...changed] };
}

function byPlace(routes: Iterable<readonly [string, Place]>): VhostLayout["groups"] {
  const groups = new Map<string, { routes: string[]; place: Place }>();
  for (const [route, at] of routes) {
    const key = placeKey(at);
    if (!groups.has(key)) groups.set(key, { routes: [], place: at });
    groups.get(key)!.routes.push(route);
  }
  return [...groups.values()];
}

export function editEveryPlace(layout: SharedLayout, edit: (place: Place) => Place): SharedLayout {
  const vhosts = layout.vhosts.map((vhost) => ({
    ...vhost,
    place: vhost.place && edit(vhost.place),
    groups: vhost.groups.map((group) => ({ ...group, place: edit(group.place) })),
  }));
  return { ...layout, rest: edit(layout.rest), vhosts };
}

/** Puts gates in place of those that their queues had. */
export function withGates(layout: SharedLayout, vhost: string, gates: readonly Gate[]): SharedLayout {
  const replaced = new Set(gates.map(({ queue }) => queue));
  return editVhost(layout, vhost, (each) => ({
    ...each,
    gates: [...each.gates.filter(({ queue }) => !replaced.has(queue)), ...gates],
  }));
}

/** A gate is known by its identity, so one that has been replaced meanwhile stays. */
export function withoutGates(layout: SharedLayout, gates: ReadonlySet<Gate>): SharedLayout {
  const vhosts = layout.vhosts.map((vhost) =>
    vhost.gates.some((gate) => gates.has(gate))
      ? { ...vhost, gates: vhost.gates.filter((gate) => !gates.has(gate)) }
      : vhost,
  );
  return { ...layout, vhosts };
}

export function failureOf({ failed }: SharedLayout, { vhost, name }: QueueName): FailedCarry | undefined {
  return failed.find((each) => each.vhost === vhost && each.name === name);
}

/** In one vhost, or in all. */
export function lossIn({ failed }: SharedLayout, vhost: string | undefined): FailedCarry | undefined {
  return failed.find((each) => each.missing && (vhost ?? each.vhost) === each.vhost);
}

/** A queue's second error stops it as a refusal does. */
export function withFailures(layout: SharedLayout, failures: readonly FailedCarry[]): SharedLayout {
  const before = failures.map((failure) => failureOf(layout, failure));
  const added = failures.map((failure, index) => {
    const remedy = failure.remedy ?? (before[index] && "it has failed twice, so mend the cause");
    const breaks = (before[index]?.breaks ?? 0) + (failure.breaks ?? 0);
    return { ...failure, breaks, remedy: remedy && `${remedy}, then run the command again` };
  });
  return { ...layout, failed: [...layout.failed.filter((each) => !before.includes(each)), ...added] };
}

/** Leaves out what changes nothing, and what no longer exists. */
export function compact(
  layout: SharedLayout,
  exists: (vhost: string, route?: string) => boolean,
): SharedLayout {
  const vhosts = layout.vhosts.flatMap((vhost): VhostLayout[] => {
    // What such a gate shuts depends on what is listed.
    if (gateOf(layout, vhost.name)) return [vhost];
    const own = placeOf(layout, vhost.name);
    const routes = [...indexOf(vhost).routes].filter(
      ([route, at]) => exists(vhost.name, route) && !samePlace(at, own),
    );
    const differs = exists(vhost.name) && !samePlace(own, layout.rest);
    if (!differs && routes.length + vhost.gates.length === 0) return [];
    return [{ ...vhost, place: differs ? own : undefined, groups: byPlace(routes) }];
  });
  const failed = layout.failed.filter(({ vhost, name }) => exists(vhost, queueRoute(name)));
  return { ...layout, vhosts, failed };
}
