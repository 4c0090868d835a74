/** What the fleet's fences ask of the core: a lease on clients' commands, and queues to withhold. */

import type { Withheld } from "./fleet-view.ts";
import type { Host } from "./host.ts";

export class Fences {
  readonly #host: Host;
  readonly #withheld = new Map<string, ReadonlySet<string>>();
  #leaseUntilMs = Infinity;
  #hasLapsed = false;

  constructor(host: Host) {
    this.#host = host;
  }

  /** Without a lease another proxy may have answered a change that this one has not heard of, so clients wait. */
  get isLeased(): boolean {
    if (this.#leaseUntilMs === Infinity || this.#host.clockMs() < this.#leaseUntilMs) return true;
    this.#hasLapsed = true;
    return false;
  }

  /** Returns whether there are clients to wake. */
  setLease(untilMs: number): boolean {
    this.#leaseUntilMs = untilMs;
    if (!this.#hasLapsed || !this.isLeased) return false;
    this.#hasLapsed = false;
    return true;
  }

  withhold(node: string, list: readonly Withheld[]): void {
    if (list.length === 0) this.#withheld.delete(node);
    else this.#withheld.set(node, new Set(list.map(({ vhost, queue }) => keyOf(vhost, queue))));
  }

  hasWithheld(node: string): boolean {
    return this.#withheld.has(node);
  }

  withholds(node: string, vhost: string, queue: string): boolean {
    const keys = this.#withheld.get(node);
    return keys !== undefined && (keys.has(keyOf(vhost, queue)) || keys.has(keyOf(vhost, undefined)));
  }
}

function keyOf(vhost: string, queue: string | undefined): string {
  return JSON.stringify([vhost, queue]);
}
