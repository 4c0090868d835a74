import type { NodeAddress, NodeConfig } from "../../config/config.ts";
import type { ClusterView } from "../../core/fleet-view.ts";
import { formatAddress } from "../../support/address.ts";
import type { FleetHost } from "../host.ts";
import { BrokerProbe } from "./broker-probe.ts";
import { ClusterWatch } from "./cluster-watch.ts";

export interface BrokerStatus {
  readonly address: string;
  readonly alive: boolean;
  readonly reason?: string | undefined;
  readonly drain?: BrokerProbe["drain"];
}

const keyOfAddress = (address: NodeAddress): string => `${address.tls} ${formatAddress(address)}`;

/**
 * Says whether a node is alive and which of its addresses links should use. All addresses of a cluster
 * are probed all the time, so that a move needs no new connection and never looks like an outage.
 */
export class Probe {
  /** Undefined until one address has answered or all have failed. */
  alive: boolean | undefined;
  /** Rises whenever the fleet's own connections must move to another broker, or another run of one. */
  generation = 0;
  /** Rises whenever the whole node may have been away. A move within a cluster leaves it alone. */
  life = 0;

  #node: NodeConfig;
  readonly #host: FleetHost;
  readonly #downAfterMs: () => number;
  readonly #changed: () => void;
  readonly #cluster: ClusterWatch;
  #stopped = false;
  #isLone = false;
  #brokers: BrokerProbe[] = [];
  #current: { broker: BrokerProbe; incarnation: number } | undefined;

  constructor(host: FleetHost, node: NodeConfig, downAfterMs: () => number, changed: () => void) {
    this.#host = host;
    this.#node = node;
    this.#downAfterMs = downAfterMs;
    this.#changed = changed;
    this.#cluster = new ClusterWatch(
      host,
      () => this.#node,
      () => this.#brokers,
      downAfterMs,
      () => this.#choose(),
    );
    this.#brokers = node.addresses.map((address) => this.#watch(address));
  }

  get config(): NodeConfig {
    return this.#node;
  }

  get address(): NodeAddress {
    return (this.#current?.broker ?? this.#brokers[0]!).address;
  }

  get all(): readonly BrokerProbe[] {
    return this.#brokers;
  }

  /** The position of `address` in the node's list. */
  get index(): number {
    return this.#current ? this.#brokers.indexOf(this.#current.broker) : 0;
  }

  get responsive(): boolean {
    return this.#brokers.some((broker) => broker.responsive && !this.#cluster.isCutOff(broker));
  }

  get refused(): boolean {
    return !this.alive && this.refusal !== undefined;
  }

  /** Why a new connection under the proxy's own login would not be let in. */
  get refusal(): string | undefined {
    return this.#brokers.find((broker) => broker.refusal !== undefined)?.refusal;
  }

  /** The only node serves clients whether or not it lets the proxy in. */
  setLone(isLone: boolean): void {
    this.#isLone = isLone;
    for (const broker of this.#brokers) broker.needsNoLogin = isLone;
  }

  tryLogin(): void {
    for (const broker of this.#brokers) void broker.tryLogin();
  }

  get version(): string {
    return this.#current?.broker.version ?? "";
  }

  get roundTripsMs(): readonly number[] {
    return this.#current?.broker.roundTripsMs ?? [];
  }

  get reason(): string {
    return this.#brokers.flatMap((broker) => this.#whyUnused(broker) ?? []).join("; ");
  }

  /** What the core spreads links over. Undefined for a single broker. */
  get cluster(): ClusterView | undefined {
    const { balanced } = this.#cluster;
    if (this.#brokers.length === 1 && !balanced) return undefined;
    return {
      brokers: this.#brokers.map((broker) => ({
        address: formatAddress(broker.address),
        run: broker.incarnation,
        isUsable: this.#whyUnused(broker) === undefined,
        isResponsive: broker.responsive,
        isDrained: broker.drain !== undefined,
      })),
      hasSilent: this.#brokers.some((broker) => broker.silent || this.#cluster.isCutOff(broker)),
      silenceMs: balanced ? this.#downAfterMs() : undefined,
    };
  }

  /** The brokers that links may use, each with its position in the node's list. */
  inUse(): { address: NodeAddress; index: number; run: number }[] {
    return this.#usable().map((broker) => ({
      address: broker.address,
      index: this.#brokers.indexOf(broker),
      run: broker.incarnation,
    }));
  }

  /** Takes an address as `cluster` gives it. */
  addressOf(broker: string | undefined): NodeAddress {
    return this.#brokers.find(({ address }) => formatAddress(address) === broker)?.address ?? this.address;
  }

  /** `alive` means that links may use it. One that is still being probed has no `reason` either. */
  brokers(): BrokerStatus[] {
    return this.#brokers.map((broker) => ({
      address: formatAddress(broker.address),
      alive: this.#whyUnused(broker) === undefined,
      reason: broker.alive === undefined ? undefined : this.#whyUnused(broker),
      drain: broker.drain,
    }));
  }

  /** What this proxy sees and what the cluster itself says, since either may know of a failure first. */
  census(): { brokersOut: string[]; hasMajority: boolean | undefined } {
    const { members } = this.#cluster;
    const unused = this.brokers().flatMap(({ reason }) => reason ?? []);
    const stopped = members.flatMap(({ name, running }) => (running ? [] : `${name} is not running`));
    const brokersOut = stopped.length > unused.length ? stopped : unused;
    const size = members.length || this.#brokers.length;
    // One of two that only this proxy cannot reach may still be with the other.
    const hasMajority = this.alive === true && stopped.length < size / 2 && unused.length <= size / 2;
    return {
      brokersOut,
      hasMajority: size > 1 ? hasMajority : undefined,
    };
  }

  probeNow(): void {
    for (const broker of this.#brokers) broker.probeNow();
  }

  /** Takes a new login or list of addresses. Addresses that stay keep their connections. */
  async reconfigure(node: NodeConfig): Promise<void> {
    this.#node = node;
    this.#cluster.reset();
    const old = this.#brokers;
    this.#brokers = node.addresses.map(
      (address) =>
        old.find((broker) => keyOfAddress(broker.address) === keyOfAddress(address)) ?? this.#watch(address),
    );
    this.setLone(this.#isLone);
    this.#choose();
    await Promise.all(old.filter((broker) => !this.#brokers.includes(broker)).map((broker) => broker.stop()));
  }

  async stop(): Promise<void> {
    this.#stopped = true;
    this.#cluster.stop();
    await Promise.all(this.#brokers.map((broker) => broker.stop()));
  }

  #watch(address: NodeAddress): BrokerProbe {
    return new BrokerProbe(
      this.#host,
      address,
      () => this.#node,
      this.#downAfterMs,
      () => this.#choose(),
    );
  }

  #whyUnused(broker: BrokerProbe): string | undefined {
    if (!broker.alive) return broker.reason;
    return this.#cluster.isCutOff(broker)
      ? `${formatAddress(broker.address)} is cut off from its cluster`
      : undefined;
  }

  #usable(): BrokerProbe[] {
    return this.#brokers.filter((broker) => this.#whyUnused(broker) === undefined);
  }

  #choose(): void {
    if (this.#stopped) return;
    this.#cluster.follow();
    for (const broker of this.#brokers) broker.balanced = this.#cluster.balanced;
    const was = this.#current;
    const living = this.#usable();
    if (!was || !living.includes(was.broker) || was.broker.incarnation !== was.incarnation) {
      const broker = living.find((other) => other !== was?.broker) ?? living[0];
      this.#current = broker && { broker, incarnation: broker.incarnation };
      if (broker) this.generation++;
      if (broker && (!was || broker === was.broker)) this.life++;
      const undecided = this.alive === undefined && this.#brokers.some(({ alive }) => alive === undefined);
      this.alive = broker ? true : undecided ? undefined : false;
    }
    this.#changed();
  }
}
