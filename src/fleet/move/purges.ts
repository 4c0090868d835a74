/** A purge misses what a carry has fetched from one node and not yet given to the other, so it is made again. */

import type { QueueName } from "../../core/layout.ts";
import type { Clock } from "../host.ts";
import type { Peers } from "../peers/peers.ts";
import { within } from "../wakeup.ts";
import type { Carrier } from "./carry.ts";
import { queueName, type SharedLayout } from "./layout.ts";

const TOPIC = "moves.purge";
const LANDING_MS = 2500;
/** A carry may end between a purge's arrival on one node and its answer from the last. */
const LINGER_MS = 5000;

export class Purges {
  readonly #peers: Peers;
  readonly #clock: Clock;
  readonly #carriers: ReadonlySet<Carrier>;
  #mayCarryUntilMs = -Infinity;

  /** `carriers` are this proxy's own, while they run. */
  constructor(peers: Peers, clock: Clock, carriers: ReadonlySet<Carrier>) {
    this.#peers = peers;
    this.#clock = clock;
    this.#carriers = carriers;
    peers.answer(TOPIC, (queue) => this.#landedHere(queueName.parse(queue)));
  }

  /** Nothing is carried but behind a gate, or from a node that is drained with `--move`. */
  follow({ drains, vhosts }: SharedLayout): void {
    const mayCarry = drains.some(({ move }) => move) || vhosts.some(({ gates }) => gates.length > 0);
    this.#mayCarryUntilMs = mayCarry
      ? Infinity
      : Math.min(this.#mayCarryUntilMs, this.#clock.nowMs() + LINGER_MS);
  }

  /** For a queue that every node has just purged. Undefined if that is all, and otherwise when to purge it again. */
  again(queue: QueueName): Promise<unknown> | undefined {
    if (this.#clock.nowMs() >= this.#mayCarryUntilMs) return undefined;
    const here = within(this.#clock, this.#landedHere(queue), LANDING_MS);
    return Promise.all([here, this.#peers.ask(TOPIC, queue, LANDING_MS)]);
  }

  async #landedHere({ vhost, name }: QueueName): Promise<void> {
    const some = [...this.#carriers].filter(({ load }) => load.vhost === vhost && load.queues.includes(name));
    await Promise.all(some.map((carrier) => carrier.landed()));
  }
}
