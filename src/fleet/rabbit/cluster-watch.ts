/** Finds what a broker's own liveness does not show: that it is cut off, or is one of many behind an address. */

import type { NodeAddress, NodeConfig } from "../../config/config.ts";
import type { Endpoint, FleetHost } from "../host.ts";
import { MajorityProbe } from "./majority-probe.ts";
import { Management, ManagementError } from "./management.ts";

const ROUND_MS = 1000;
const FEWEST_ROUNDS = 3;
/** Each question is a write for the whole cluster, and sidecars come by the hundred. */
const RESTING_SIDECAR_ASKS_EVERY_MS = 30_000;
const MEMBERS = "/nodes?disable_stats=true&columns=name,running";
const MEMBERS_TIMEOUT_MS = 15_000;
const MEMBERS_EVERY_MS = 3000;
/** For a node with one address, which is read only to learn whether it has become a cluster. */
const ONE_ADDRESS_EVERY_MS = 60_000;
const REFUSED_EVERY_MS = 600_000;

export interface WatchedBroker {
  readonly address: NodeAddress;
  readonly alive: boolean | undefined;
}

interface ClusterMember {
  readonly name: string;
  readonly running?: boolean;
}

/** What is known of a broker since it last came alive. */
class Standing {
  readonly probe: MajorityProbe;
  readonly management: Management;
  /** Rounds since it last had a majority's answer, and those of them in which another broker had one. */
  silentRounds = 0;
  lonelyRounds = 0;
  answered = true;
  /** Whether it counts more than half of its cluster as running. */
  seesMajority: boolean | undefined;
  members: readonly ClusterMember[] = [];
  readAt = 0;

  constructor(endpoint: Endpoint, management: readonly string[]) {
    this.management = new Management(endpoint.host, { ...endpoint.node, management });
    this.probe = new MajorityProbe(endpoint, () => (this.answered = true));
  }

  close(): void {
    this.probe.close();
    this.management.close();
  }
}

export class ClusterWatch {
  /** The node has one address and several brokers, so the address may be a balancer's. */
  balanced = false;

  readonly #host: FleetHost;
  readonly #node: () => NodeConfig;
  readonly #brokers: () => readonly WatchedBroker[];
  readonly #downAfterMs: () => number;
  readonly #changed: () => void;
  readonly #standings = new Map<WatchedBroker, Standing>();
  #cancelRound: () => void;
  #cutOff = new Set<WatchedBroker>();
  /** Since the brokers were last asked. */
  #rounds = 0;

  constructor(
    host: FleetHost,
    node: () => NodeConfig,
    brokers: () => readonly WatchedBroker[],
    downAfterMs: () => number,
    changed: () => void,
  ) {
    this.#host = host;
    this.#node = node;
    this.#brokers = brokers;
    this.#downAfterMs = downAfterMs;
    this.#changed = changed;
    this.#cancelRound = host.clock.after(ROUND_MS, () => this.#round());
  }

  /** As a broker lists them that is not cut off. */
  get members(): readonly ClusterMember[] {
    const heard = [...this.#standings].find(
      ([broker, { members }]) => members.length > 0 && !this.isCutOff(broker),
    );
    return heard?.[1].members ?? [];
  }

  isCutOff(broker: WatchedBroker): boolean {
    return this.#cutOff.has(broker);
  }

  /** Starts again with the node's new config. */
  reset(): void {
    for (const standing of this.#standings.values()) standing.close();
    this.#standings.clear();
  }

  stop(): void {
    this.#cancelRound();
    this.reset();
  }

  /** Begins and ends its dealings with the brokers that have come alive or failed. */
  follow(): void {
    const brokers = this.#brokers();
    const { management } = this.#node();
    // Only then is it known which broker a management URL speaks for.
    const isPaired = management.length === brokers.length;
    for (const [broker, standing] of this.#standings) {
      if (broker.alive) continue;
      standing.close();
      this.#standings.delete(broker);
      this.#cutOff.delete(broker);
    }
    brokers.forEach((broker, index) => {
      if (!broker.alive || this.#standings.has(broker)) return;
      const urls = isPaired ? [management[index]!] : management;
      this.#standings.set(
        broker,
        new Standing({ host: this.#host, node: this.#node(), address: broker.address }, urls),
      );
    });
    for (const standing of this.#standings.values()) {
      if (this.#host.clock.nowMs() >= standing.readAt) void this.#readMembers(standing, isPaired);
    }
  }

  /** Rounds are counted, not timed, so a stalled proxy blames no broker. */
  #round(): void {
    this.#cancelRound = (this.#host.rest ?? this.#host.clock).after(ROUND_MS, () => this.#round());
    this.follow();
    if (this.#brokers().length > 1) this.#ask();
    this.#judge();
  }

  /** All are asked together, so that their answers compare: every round while one of them owes an answer. */
  #ask(): void {
    const standings = [...this.#standings.values()];
    const someAnswered = standings.some(({ answered }) => answered);
    for (const standing of standings) {
      standing.silentRounds = standing.answered ? 0 : standing.silentRounds + 1;
      standing.lonelyRounds = standing.answered ? 0 : standing.lonelyRounds + Number(someAnswered);
    }
    const allAnswered = standings.every(({ answered }) => answered);
    const isRestingSidecar = this.#host.rest?.isResting && this.#node().management.length === 0;
    const everyMs = isRestingSidecar ? RESTING_SIDECAR_ASKS_EVERY_MS : this.#downAfterMs();
    if (allAnswered && ++this.#rounds * ROUND_MS < everyMs) return;
    this.#rounds = 0;
    for (const standing of standings) {
      standing.answered = false;
      void standing.probe.ask();
    }
  }

  /**
   * While the cluster elects a leader nobody is answered, and nobody is blamed. Before RabbitMQ 4, both sides
   * of a partition answer, so only their own counts of the running brokers tell them apart.
   */
  #judge(): void {
    const patience = Math.max(FEWEST_ROUNDS, (2 * this.#downAfterMs()) / ROUND_MS);
    const hasMajority = [...this.#standings.values()].some(({ seesMajority }) => seesMajority);
    const cutOff = new Set<WatchedBroker>();
    for (const [broker, { silentRounds, lonelyRounds, seesMajority }] of this.#standings) {
      const isMinority = seesMajority === false && (hasMajority || silentRounds >= patience);
      if (isMinority || lonelyRounds >= patience) cutOff.add(broker);
    }
    const before = this.#cutOff;
    this.#cutOff = cutOff;
    if (cutOff.size !== before.size || [...cutOff].some((broker) => !before.has(broker))) this.#changed();
  }

  async #readMembers(standing: Standing, isPaired: boolean): Promise<void> {
    standing.readAt = Infinity;
    const { length: addresses } = this.#node().addresses;
    let pauseMs = addresses > 1 ? MEMBERS_EVERY_MS : ONE_ADDRESS_EVERY_MS;
    try {
      const members = await standing.management.list<ClusterMember>(MEMBERS, {
        timeoutMs: MEMBERS_TIMEOUT_MS,
      });
      standing.members = members;
      if (members.length > 1) pauseMs = MEMBERS_EVERY_MS;
      const running = members.filter((member) => member.running).length;
      standing.seesMajority = isPaired && addresses > 1 ? running > members.length / 2 : undefined;
      const balanced = addresses === 1 && members.length > 1;
      if (balanced !== this.balanced && [...this.#standings.values()].includes(standing)) {
        this.balanced = balanced;
        this.#changed();
      }
    } catch (error) {
      // The node's own loops report what is wrong with its management API.
      standing.seesMajority = undefined;
      standing.members = [];
      pauseMs =
        error instanceof ManagementError && error.status === 401 ? REFUSED_EVERY_MS : MEMBERS_EVERY_MS;
    }
    standing.readAt = this.#host.clock.nowMs() + pauseMs;
  }
}
