/**
 * Keeps a purge from being replayed on a node that took publishes from a proxy which could not know of it. Each proxy
 * notes on the nodes which of them it has served from while it did not hear others.
 */

import type { Registry } from "../peers/registry.ts";
import type { Shared, Table } from "../peers/shared.ts";
import type { Fences, Owed } from "./fences.ts";

/** For each node that a proxy has served from, the nodes that it did not hear then, and has not heard since. */
type Service = Readonly<Record<string, readonly string[]>>;

export class Apart {
  readonly #self: string;
  readonly #registry: Pick<Registry, "others">;
  /** By proxy. */
  readonly #services: Table<Service>;

  constructor(shared: Shared, registry: Pick<Registry, "others">, self: string) {
    this.#registry = registry;
    this.#self = self;
    this.#services = shared.table("services");
  }

  /** Gives up the purges and deletes that the node must be spared, and returns them. Call it before `note`. */
  spare(node: string, { destroyed: table }: Fences): Owed[] {
    if (table.live.size === 0) return [];
    const proxies = new Set([this.#self, ...this.#registry.others(), ...this.#services.live.keys()]);
    // One that heard no node was apart from every other proxy, also from those that heard all.
    const users = Array.from(proxies, (proxy) => ({
      proxy,
      unheard: this.#services.get(proxy)?.[node] ?? [],
    }));
    const spared = [...table.live].filter(([, { value }]) =>
      users.some(
        ({ proxy, unheard }) => proxy !== value!.by && value!.heard.every((id) => unheard.includes(id)),
      ),
    );
    for (const [key] of spared) table.remove(key);
    return spared.map(([key, entry]) => ({ table, key, entry }));
  }

  /** `using` is empty while this proxy has no home. */
  note(unheard: readonly string[], using: readonly string[]): void {
    if (unheard.length === 0) return this.#services.remove(this.#self);
    const last = this.#services.get(this.#self) ?? {};
    // A node that falls silent after the last publish to another cannot have hidden a purge from that publish.
    const entries = [...new Set([...Object.keys(last), ...using])]
      .sort()
      .map((id) => [id, unheard.filter((other) => using.includes(id) || last[id]!.includes(other))] as const)
      .filter(([, others]) => others.length > 0);
    const service = Object.fromEntries(entries);
    if (entries.length === 0) this.#services.remove(this.#self);
    else if (JSON.stringify(service) !== JSON.stringify(last)) this.#services.set(this.#self, service);
  }

  /** Forgets a gone proxy's note once both sides have been read, so that every purge it bears on is known. */
  forget(isGone: (proxy: string) => boolean, heard: readonly string[], all: readonly string[]): void {
    for (const [proxy, { value }] of this.#services.live) {
      const isRead = (id: string): boolean => heard.includes(id) || !all.includes(id);
      if (isGone(proxy) && Object.entries(value!).flat(2).every(isRead)) this.#services.remove(proxy);
    }
  }
}
