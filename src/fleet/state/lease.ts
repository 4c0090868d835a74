/**
 * For how long this proxy may serve without asking the nodes for the fences again. Another proxy that has written a
 * fence, and gets no answer from this one, need then wait no longer than that.
 */

import type { Clock } from "../host.ts";
import { LEASE_MS } from "../peers/registry.ts";
import type { ContactState } from "./node.ts";

/** A node that has not answered a question this recent, stalls left out, is not heard, and holds up no lease. */
const PATIENCE_MS = 1700;

/** A moment, by the clock and by the time in which this proxy ran. */
export interface Moment {
  readonly atMs: number;
  readonly ranMs: number;
}

export class Lease {
  readonly #clock: Pick<Clock, "nowMs">;
  readonly #asked = new WeakMap<ContactState, Moment>();
  #ranMs = 0;
  /** When a node's shared values were last read for the first time. */
  #metAt: Moment | undefined;
  #isReady = false;

  constructor(clock: Pick<Clock, "nowMs">) {
    this.#clock = clock;
  }

  now(): Moment {
    return { atMs: this.#clock.nowMs(), ranMs: this.#ranMs };
  }

  tick(elapsedMs: number): void {
    this.#ranMs += elapsedMs;
  }

  /** As at the start, for another fleet. */
  reset(): void {
    [this.#isReady, this.#metAt] = [false, undefined];
  }

  met(): void {
    this.#metAt = this.now();
  }

  /** The node has answered a question of that moment, and had this proxy's registration by then. */
  asked(contact: ContactState, moment: Moment): void {
    this.#asked.set(contact, moment);
  }

  answers(contact: ContactState): boolean {
    const asked = this.#asked.get(contact);
    return asked !== undefined && this.#ranMs - asked.ranMs <= PATIENCE_MS;
  }

  /** With no node to ask, this proxy is apart from all others. */
  untilMs(contacts: readonly ContactState[]): number {
    const times = contacts
      .filter((contact) => this.answers(contact))
      .map((each) => this.#asked.get(each)!.atMs);
    return Math.min(this.#clock.nowMs(), ...times) + LEASE_MS;
  }

  /** A starting proxy asks every node once more after it has read them all, which shows one with an old disk. */
  isReady(contacts: readonly ContactState[]): boolean {
    const met = this.#metAt;
    if (this.#isReady || !met) return this.#isReady;
    const isAsked = (contact: ContactState): boolean =>
      (this.#asked.get(contact)?.atMs ?? -Infinity) >= met.atMs;
    const known = contacts.filter(({ id, trouble }) => id !== undefined && !trouble);
    return (this.#isReady = known.every(isAsked) || this.#ranMs - met.ranMs > 3 * PATIENCE_MS);
  }
}
