/**
 * Which proxies may hold a lease. One writes itself down before it asks for its first, and another forgets it only
 * a whole lease after saying that it will, so that a proxy which is still alive has time to object.
 */

import type { Peers } from "./peers.ts";
import type { Row, Shared, Table } from "./shared.ts";

/** From when a proxy last asked the nodes for the fences, stalls included. */
export const LEASE_MS = 2500;
const SUSPECT_AFTER_MS = 2000;
/** The suspicion must have reached the nodes before the lease that it outwaits began. */
const FORGET_AFTER_MS = LEASE_MS + 1000;

export type Presence = Pick<Peers, "self" | "present" | "hasPresent">;

interface Registration {
  /** The ids of the nodes in its config. */
  readonly nodes: readonly string[];
}

export class Registry {
  readonly #peers: Presence;
  readonly #proxies: Table<Registration>;
  /** The stamp of each registration that is about to be forgotten. */
  readonly #suspects: Table<number>;
  /** For how long each registration has been unheard, and then suspect. */
  readonly #waits = new Map<string, { stamp: number; suspect: boolean; waitedMs: number }>();

  constructor(shared: Shared, peers: Presence) {
    this.#peers = peers;
    this.#proxies = shared.table("proxies");
    this.#suspects = shared.table("suspects");
  }

  /** This proxy's registration, once it has one. */
  get own(): Row | undefined {
    const { self } = this.#peers;
    const entry = this.#proxies.live.get(self);
    return entry && [this.#proxies.name, self, entry];
  }

  has(proxy: string): boolean {
    return this.#proxies.live.has(proxy);
  }

  /** Those that must hear of a fence: the registered, and the present, which may be about to register. */
  others(): string[] {
    const all = new Set([...this.#proxies.live.keys(), ...this.#peers.present()]);
    all.delete(this.#peers.self);
    return [...all];
  }

  get isAlone(): boolean {
    return !this.#peers.hasPresent && this.#proxies.live.size === Number(this.has(this.#peers.self));
  }

  /** The nodes that any proxy has in its config. */
  nodes(): string[] {
    return [...this.#proxies.live.values()].flatMap(({ value }) => value!.nodes);
  }

  /** Returns true if others may have stopped waiting for this proxy. */
  register(nodes: readonly string[]): boolean {
    const { self } = this.#peers;
    const entry = this.#proxies.live.get(self);
    const lapsed = !entry || this.#suspects.get(self) === entry.stamp;
    if (lapsed || entry.value!.nodes.join() !== nodes.join()) this.#proxies.set(self, { nodes });
    this.#suspects.remove(self);
    return lapsed;
  }

  leave(): void {
    this.#proxies.remove(this.#peers.self);
  }

  tick(elapsedMs: number): void {
    const present = [this.#peers.self, ...this.#peers.present()];
    for (const proxy of this.#waits.keys())
      if (!this.has(proxy) || present.includes(proxy)) this.#waits.delete(proxy);
    for (const proxy of this.#suspects.live.keys()) if (!this.has(proxy)) this.#suspects.remove(proxy);
    for (const [proxy, { stamp }] of this.#proxies.live) {
      if (present.includes(proxy)) continue;
      const suspect = this.#suspects.get(proxy) === stamp;
      const last = this.#waits.get(proxy);
      const waitedMs = last?.stamp === stamp && last.suspect === suspect ? last.waitedMs + elapsedMs : 0;
      this.#waits.set(proxy, { stamp, suspect, waitedMs });
      if (suspect && waitedMs >= FORGET_AFTER_MS) this.#proxies.remove(proxy);
      else if (!suspect && waitedMs >= SUSPECT_AFTER_MS) this.#suspects.set(proxy, stamp);
    }
  }
}
