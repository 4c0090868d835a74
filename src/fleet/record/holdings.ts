/**
 * Which messages each node may hold, so that a purge can be refused while that node is away. Each proxy writes down the
 * routes that it publishes to a node before it does, and the queues in which it has counted messages there. It takes
 * them off again once two counts have found nothing.
 */

import { fromText } from "../../amqp/text.ts";
import { exchangeRoute, queueRoute } from "../../core/layout.ts";
import { type Depths, mayHoldMessages, TOTALS_LAG_MS } from "../rabbit/depths.ts";
import type { Holding } from "./fences.ts";
import type { Contact } from "./member.ts";
import { type Change, isPolicy, methodOf } from "./missed.ts";
import { hasJoined } from "./record.ts";
import type { Roster } from "./roster.ts";

/** For one proxy and one node. Past this, the node may hold anything. */
const MAX_HOLDINGS = 500;
const EVERYTHING = "";

interface Noted {
  readonly holding: Holding;
  /** The nodes that answer have it, or something wider. */
  isStored: boolean;
  /** The first count that found it empty, if nothing has been published since. */
  emptyAtMs?: number | undefined;
}

function keyOf([vhost, route = ""]: Holding): string {
  return vhost === undefined ? EVERYTHING : `${vhost.length} ${vhost}${route}`;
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

export class Holdings {
  readonly #roster: Roster;
  /** This proxy's own, by node. */
  readonly #noted = new Map<string, Map<string, Noted>>();
  readonly #counts = new WeakSet<Depths>();

  constructor(roster: Roster) {
    this.#roster = roster;
  }

  /** Of all proxies. A node of which nothing is written down may hold anything. */
  of(id: string): Holding[] {
    const { live } = this.#roster.fencesOf(id).holds;
    if (live.size > 0) return [...live.values()].flatMap(({ value }) => value!);
    return hasJoined(this.#roster.record!, id) ? [[]] : [];
  }

  /** Returns whether it is on the nodes already. If not, the clients are woken once it is. */
  note(id: string, vhost?: string, route?: string): boolean {
    const holding: Holding = vhost === undefined ? [] : route === undefined ? [vhost] : [vhost, route];
    const own = this.#own(id);
    const size = own.size;
    const noted = this.#add(own, holding);
    if (own.size > size) this.#store(id, own);
    return noted.isStored;
  }

  /** What a removed route has brought stays where it is, so its far end is written down in its place. */
  changed(change: Change): void {
    const removed = removalIn(change);
    if (!removed) return;
    const { vhost, end, queue } = removed;
    const { fencing, traffic } = this.#roster;
    // What a queue holds may have been dead-lettered that way.
    const isRouted = ([held, route]: Holding): boolean =>
      held === vhost &&
      route !== undefined &&
      (queue === undefined || route.startsWith(exchangeRoute("")) || traffic.reaches(vhost, route, queue));
    for (const id of fencing.targets()) if (this.of(id).some(isRouted)) this.note(id, vhost, end);
  }

  /** An operator has given up on its messages. If it returns with some, they are counted and delivered. */
  giveUp(id: string): void {
    const { holds } = this.#roster.fencesOf(id);
    for (const proxy of holds.live.keys()) holds.remove(proxy);
    this.#store(id, this.#own(id));
  }

  /** Cheap and without I/O, so that it can follow every change of the fleet. */
  follow(): void {
    const roster = this.#roster;
    for (const contact of roster.contacts()) {
      const { id, informed, member } = contact;
      if (!id) continue;
      if (contact === roster.source || contact === roster.home) this.note(id);
      else if (!hasJoined(roster.record!, id) && roster.fencesOf(id).holds.live.size === 0)
        this.#store(id, this.#own(id));
      if (informed && member.depths && !this.#counts.has(member.depths))
        this.#counted(contact, id, member.depths);
    }
  }

  #counted(contact: Contact, id: string, depths: Depths): void {
    const { clock, peers, registry, source } = this.#roster;
    this.#counts.add(depths);
    const { holds } = this.#roster.fencesOf(id);
    const own = this.#own(id);
    const others = registry.others();
    const gone = [...holds.live.keys()].filter((proxy) => proxy !== peers.self && !others.includes(proxy));
    for (const holding of gone.flatMap((proxy) => holds.get(proxy)!)) this.#add(own, holding);
    const nowMs = clock.nowMs();
    for (const [key, noted] of own) {
      // Under an alarm, publishes wait where no count sees them.
      noted.emptyAtMs = contact.alarm ? undefined : (noted.emptyAtMs ?? nowMs);
      const isEmpty = nowMs - (noted.emptyAtMs ?? nowMs) > TOTALS_LAG_MS;
      if (isEmpty || contact.progress?.drained) own.delete(key);
    }
    for (const { vhost, name, type } of contact === source ? [] : depths.queues.filter(mayHoldMessages)) {
      const isQueue = type === "classic" || type === "quorum" || type === "stream";
      this.#add(own, isQueue ? [fromText(vhost), queueRoute(fromText(name))] : [fromText(vhost)]);
    }
    this.#store(id, own);
    for (const proxy of gone) holds.remove(proxy);
  }

  /** A row that has gone was given up, or taken over while this proxy was stalled. */
  #own(id: string): Map<string, Noted> {
    const { holds } = this.#roster.fencesOf(id);
    if (!holds.live.has(this.#roster.peers.self) || !this.#noted.has(id)) this.#noted.set(id, new Map());
    return this.#noted.get(id)!;
  }

  #add(own: Map<string, Noted>, holding: Holding): Noted {
    const key = keyOf(holding);
    let noted = own.get(key);
    if (!noted && own.size >= MAX_HOLDINGS && key !== EVERYTHING) return this.#add(own, []);
    if (!noted) own.set(key, (noted = { holding, isStored: own.get(EVERYTHING)?.isStored === true }));
    noted.emptyAtMs = undefined;
    return noted;
  }

  #store(id: string, own: ReadonlyMap<string, Noted>): void {
    const { fencing, peers, traffic } = this.#roster;
    const { holds } = this.#roster.fencesOf(id);
    const noted = [...own].sort(([a], [b]) => (a < b ? -1 : 1)).map(([, each]) => each);
    const value = noted.map(({ holding }) => holding);
    if (JSON.stringify(value) === JSON.stringify(holds.get(peers.self))) return;
    fencing.announce([holds.set(peers.self, value)]);
    const awaited = noted.filter(({ isStored }) => !isStored);
    if (awaited.length === 0) return;
    void fencing.write().then(() => {
      for (const each of awaited) each.isStored = true;
      traffic.wakeClients();
    });
  }
}
