/**
 * Keeps a purge from being replayed on a node that took publishes from a proxy which could not know of it. Each proxy
 * notes on the nodes which of them it serves from, and which it does not hear meanwhile.
 */

import type { Shared, Table } from "../peers/shared.ts";
import type { Fences, Owed } from "./fences.ts";

interface Service {
  readonly unheard: readonly string[];
  /** Since it last heard every node. */
  readonly used: readonly string[];
}

export class Apart {
  readonly #self: string;
  /** By proxy. */
  readonly #services: Table<Service>;

  constructor(shared: Shared, self: string) {
    this.#self = self;
    this.#services = shared.table("services");
  }

  /** Gives up the purges and deletes that the node must be spared, and returns them. Call it before `note`. */
  spare(node: string, fences: Fences): Owed[] {
    const users = [...this.#services.live].filter(([, { value }]) => value!.used.includes(node));
    if (users.length === 0) return [];
    const table = fences.destroyed;
    const spared = [...table.live].filter(([, { value }]) =>
      users.some(
        ([proxy, service]) =>
          proxy !== value!.by && value!.heard.every((id) => service.value!.unheard.includes(id)),
      ),
    );
    for (const [key] of spared) table.remove(key);
    return spared.map(([key, entry]) => ({ table, key, entry }));
  }

  /** `using` is empty while this proxy has no home. */
  note(unheard: readonly string[], using: readonly string[]): void {
    const last = this.#services.get(this.#self);
    const service = {
      unheard: using.length > 0 ? unheard : unheard.filter((id) => last?.unheard.includes(id)),
      used: [...new Set([...(last?.used ?? []), ...using])].sort(),
    };
    if (service.unheard.length === 0) this.#services.remove(this.#self);
    else if (JSON.stringify(service) !== JSON.stringify(last)) this.#services.set(this.#self, service);
  }

  /** Forgets a gone proxy's note once both sides have been read, so that every purge it bears on is known. */
  forget(isGone: (proxy: string) => boolean, heard: readonly string[], all: readonly string[]): void {
    for (const [proxy, { value }] of this.#services.live) {
      const isRead = (id: string): boolean => heard.includes(id) || !all.includes(id);
      if (isGone(proxy) && [...value!.used, ...value!.unheard].every(isRead)) this.#services.remove(proxy);
    }
  }
}
