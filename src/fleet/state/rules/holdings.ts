/**
 * Which messages each node may hold, so that a purge can be refused while that node is away. Each proxy writes down the
 * routes that it publishes to a node before it does, and the queues in which it has counted messages there. It takes
 * them off again once two counts have found nothing.
 */

import { fromText } from "../../../amqp/text.ts";
import { exchangeRoute, queueRoute } from "../../../core/layout.ts";
import { type Depths, mayHoldMessages, TOTALS_LAG_MS } from "../../rabbit/depths.ts";
import type { Noted } from "../effects.ts";
import { type Holding, keyOfHolding } from "../fences.ts";
import { type Change, isPolicy, methodOf } from "../missed.ts";
import type { ContactState } from "../node.ts";
import { hasJoined } from "../record.ts";
import type { FleetState } from "../state.ts";

/** For one proxy and one node. Past this, the node may hold anything. */
const MAX_HOLDINGS = 500;
const EVERYTHING = keyOfHolding([]);

/** Each count is acted on once. */
const counts = new WeakSet<Depths>();

export function mayHold(state: FleetState, { id, holding }: { id: string; holding: Holding }): void {
  const own = ownOf(state, id);
  const size = own.size;
  add(own, holding);
  if (own.size > size) store(state, id, own);
}

export function holdingsStored(_state: FleetState, { noted }: { noted: readonly Noted[] }): void {
  for (const each of noted) each.isStored = true;
}

/** What a removed route has brought stays where it is, so its far end is written down in its place. */
export function followRemoval(state: FleetState, change: Change): void {
  const removed = removalIn(change);
  if (!removed) return;
  const { vhost, end, queue } = removed;
  // What a queue holds may have been dead-lettered that way.
  const isRouted = ([held, route]: Holding): boolean =>
    held === vhost &&
    route !== undefined &&
    (queue === undefined ||
      route.startsWith(exchangeRoute("")) ||
      state.traffic.reaches(vhost, route, queue));
  const holding: Holding = end === undefined ? [vhost] : [vhost, end];
  for (const id of state.targets()) if (state.holdingsOf(id).some(isRouted)) mayHold(state, { id, holding });
}

/** An operator has given up on its messages. If it returns with some, they are counted and delivered. */
export function giveUpHoldings(state: FleetState, id: string): void {
  const { holds } = state.fencesOf(id);
  for (const proxy of holds.live.keys()) holds.remove(proxy);
  store(state, id, ownOf(state, id));
}

export function followHoldings(state: FleetState): void {
  for (const contact of state.contacts()) {
    const { id, informed, member } = contact;
    if (!id) continue;
    if (contact === state.source || contact === state.home) mayHold(state, { id, holding: [] });
    else if (!hasJoined(state.record!, id) && state.fencesOf(id).holds.live.size === 0)
      store(state, id, ownOf(state, id));
    if (informed && member.depths && !counts.has(member.depths)) takeCount(state, contact, id, member.depths);
  }
}

/** The route that a change may take away. With no `end`, it may have led anywhere in the vhost. */
function removalIn(change: Change): { vhost: string; end?: string; queue?: string } | undefined {
  if (change.kind === "definition")
    return isPolicy(change) ? { vhost: fromText((JSON.parse(change.key) as string[])[0]!) } : undefined;
  const { vhost } = change;
  const method = change.kind === "method" ? methodOf(change) : undefined;
  if (method?.name === "queue.unbind") return { vhost, end: queueRoute(method.queue), queue: method.queue };
  if (method?.name === "exchange.unbind") return { vhost, end: exchangeRoute(method.destination) };
  return method?.name === "exchange.delete" ? { vhost } : undefined;
}

function takeCount(state: FleetState, contact: ContactState, id: string, depths: Depths): void {
  const { clock, peers, registry, source } = state;
  counts.add(depths);
  const { holds } = state.fencesOf(id);
  const own = ownOf(state, id);
  const others = registry.others();
  const gone = [...holds.live.keys()].filter((proxy) => proxy !== peers.self && !others.includes(proxy));
  for (const holding of gone.flatMap((proxy) => holds.get(proxy)!)) add(own, holding);
  const nowMs = clock.nowMs();
  for (const [key, noted] of own) {
    // Under an alarm, publishes wait where no count sees them.
    noted.emptyAtMs = contact.alarm ? undefined : (noted.emptyAtMs ?? nowMs);
    const isEmpty = nowMs - (noted.emptyAtMs ?? nowMs) > TOTALS_LAG_MS;
    if (isEmpty || contact.progress?.drained) own.delete(key);
  }
  for (const { vhost, name, type } of contact === source ? [] : depths.queues.filter(mayHoldMessages)) {
    const isQueue = type === "classic" || type === "quorum" || type === "stream";
    add(own, isQueue ? [fromText(vhost), queueRoute(fromText(name))] : [fromText(vhost)]);
  }
  store(state, id, own);
  for (const proxy of gone) holds.remove(proxy);
}

function ownOf(state: FleetState, id: string): Map<string, Noted> {
  const isKept = state.fencesOf(id).holds.live.has(state.peers.self);
  if (!isKept || !state.noted.has(id)) state.noted.set(id, new Map());
  return state.noted.get(id)!;
}

function add(own: Map<string, Noted>, holding: Holding): void {
  const key = keyOfHolding(holding);
  const noted = own.get(key);
  if (noted) noted.emptyAtMs = undefined;
  else if (own.size >= MAX_HOLDINGS && key !== EVERYTHING) add(own, []);
  else own.set(key, { holding, isStored: own.get(EVERYTHING)?.isStored === true });
}

function store(state: FleetState, id: string, own: ReadonlyMap<string, Noted>): void {
  const { peers, effects } = state;
  const { holds } = state.fencesOf(id);
  const all = [...own].sort(([a], [b]) => (a < b ? -1 : 1)).map(([, each]) => each);
  const value = all.map(({ holding }) => holding);
  if (JSON.stringify(value) === JSON.stringify(holds.get(peers.self))) return;
  effects.push({ kind: "announce", rows: [holds.set(peers.self, value)] });
  const noted = all.filter(({ isStored }) => !isStored);
  if (noted.length > 0) effects.push({ kind: "store", noted });
}
