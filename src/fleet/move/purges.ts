/**
 * A purge would miss what a carry has fetched from one node and not yet given to the other, so the two never
 * overlap. A purge is noted here and then looks in the layout; a carry is put in the layout and then asks here.
 */

import { z } from "zod";
import type { QueueName } from "../../core/layout.ts";
import { queueKey } from "../../support/queue-key.ts";
import type { Peers } from "../peers/peers.ts";
import type { Clock } from "../host.ts";
import { until } from "../wakeup.ts";
import { queueName, type SharedLayout } from "./layout.ts";

const STOP = "moves.stop";
const PURGING = "moves.purging";
const ASK_MS = 1000;
const STOP_MS = 4000;
/** A purge whose client has left never ends. */
const FORGET_MS = 30_000;

export interface Purge {
  /** Resolves to why it must be refused, or to nothing once it may be made. */
  readonly refusal: Promise<string | undefined>;
  readonly end: () => void;
}

export class Purges {
  readonly #peers: Peers;
  readonly #clock: Clock;
  readonly #layout: () => SharedLayout;
  readonly #open = new Set<{ readonly key: string; readonly untilMs: number }>();
  #stopCarry = (): unknown => undefined;

  constructor(peers: Peers, clock: Clock, layout: () => SharedLayout) {
    this.#peers = peers;
    this.#clock = clock;
    this.#layout = layout;
    peers.answer(STOP, (queue) => this.#stopHere(queueKey(queueName.parse(queue))));
    peers.answer(PURGING, (queues) => this.#isPurgingHere(z.array(queueName).parse(queues)));
  }

  begin(queue: QueueName): Purge {
    this.#forgetOld();
    const purge = { key: queueKey(queue), untilMs: this.#clock.nowMs() + FORGET_MS };
    this.#open.add(purge);
    return {
      refusal: this.#isCarried(purge.key) ? this.#stop(queue) : Promise.resolve(undefined),
      end: () => this.#open.delete(purge),
    };
  }

  /** Whether the carry that is in the layout may begin. A purge that comes later calls `stop`. */
  async admit(queues: readonly QueueName[], stop: () => unknown): Promise<boolean> {
    this.#stopCarry = stop;
    const { answers, silent } = await this.#peers.ask<boolean>(PURGING, queues, ASK_MS);
    return silent.length === 0 && ![this.#isPurgingHere(queues), ...answers.values()].includes(true);
  }

  async #stop(queue: QueueName): Promise<string | undefined> {
    this.#stopHere(queueKey(queue));
    this.#peers.announce(STOP, queue);
    if (await until(this.#clock, () => !this.#isCarried(queueKey(queue)), STOP_MS)) return undefined;
    return `queue '${queue.name}' in vhost '${queue.vhost}' was left as it is: a drain has some of its messages between two nodes, so try again`;
  }

  #stopHere(key: string): void {
    if (this.#isCarried(key)) this.#stopCarry();
  }

  #isCarried(key: string): boolean {
    return this.#layout().carrying.some((queue) => queueKey(queue) === key);
  }

  #isPurgingHere(queues: readonly QueueName[]): boolean {
    this.#forgetOld();
    const keys = new Set(queues.map(queueKey));
    return [...this.#open].some(({ key }) => keys.has(key));
  }

  #forgetOld(): void {
    for (const purge of this.#open) {
      if (purge.untilMs > this.#clock.nowMs()) return;
      this.#open.delete(purge);
    }
  }
}
