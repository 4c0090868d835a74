/**
 * This proxy's mailboxes on one node: one on each broker that is in use. Proxies need each other most when a broker
 * has just failed, and a cluster declares no new queue until it has elected a leader.
 */

import type { NodeAddress, NodeConfig } from "../../config/config.ts";
import type { FleetHost } from "../host.ts";
import type { Probe } from "../rabbit/probe.ts";
import type { Mailbox } from "./mailbox.ts";
import type { Peers } from "./peers.ts";

/** Behind a balancer no broker can be chosen, so it is left to spread this many. */
const BALANCED_SLOTS = [0, 1, 2];

/** Runs a mailbox's turns until the signal. */
export type RunMailbox = (mailbox: Mailbox, signal: AbortSignal) => void;

interface Running {
  readonly mailbox: Mailbox;
  readonly node: NodeConfig;
  readonly abort: AbortController;
}

export class Mailboxes {
  readonly #host: FleetHost;
  readonly #peers: Peers;
  readonly #run: RunMailbox;
  readonly #running = new Map<string, Running>();

  constructor(host: FleetHost, peers: Peers, run: RunMailbox) {
    this.#host = host;
    this.#peers = peers;
    this.#run = run;
  }

  /** Why none of them works. */
  get problem(): string | undefined {
    const problems = [...this.#running.values()].map(({ mailbox }) => mailbox.problem);
    return problems.includes(undefined) ? undefined : problems[0];
  }

  get open(): Mailbox[] {
    return [...this.#running.values()].flatMap(({ mailbox }) => (mailbox.isOpen ? mailbox : []));
  }

  /** Opens and closes them as brokers come and go, and as the config changes. */
  follow(node: NodeConfig, probe: Probe): void {
    const isBalanced = probe.cluster?.silenceMs !== undefined;
    const wanted = new Map<string, { address: NodeAddress; slot: number }>(
      probe
        .inUse()
        .flatMap(({ address, index, run }) =>
          (isBalanced ? BALANCED_SLOTS : [index]).map((slot) => [`${slot} ${run}`, { address, slot }]),
        ),
    );
    for (const [key, running] of this.#running) {
      if (wanted.has(key) && running.node === node) continue;
      this.#running.delete(key);
      void running.mailbox.close().then(() => running.abort.abort());
    }
    for (const [key, { address, slot }] of wanted) {
      if (this.#running.has(key)) continue;
      const abort = new AbortController();
      const mailbox = this.#peers.newMailbox({ host: this.#host, node, address }, slot, abort.signal);
      this.#running.set(key, { mailbox, node, abort });
      this.#run(mailbox, abort.signal);
    }
  }

  end(): void {
    for (const { abort } of this.#running.values()) abort.abort();
    this.#running.clear();
  }
}
