import { toText } from "../amqp/text.ts";
import type { Config } from "../config/config.ts";
import type { Answers, Order, Step } from "../core/drain-orders.ts";
import type { FleetView, Topology } from "../core/fleet-view.ts";
import type { AcceptedChange, Host, Peer, Removal, Route, Settings, Transport } from "../core/host.ts";
import { Hub } from "../core/hub.ts";
import type { QueueName, Steering } from "../core/layout.ts";
import { TICK_MS } from "../core/limits.ts";
import { Fleet } from "../fleet/fleet.ts";
import { BEAT_MS, sleep } from "../fleet/host.ts";
import type { Traffic } from "../fleet/traffic.ts";
import { parseAddress } from "../support/address.ts";
import type { Log } from "../support/log.ts";
import { Backlogs } from "./backlogs.ts";
import { joinElections } from "./electorate.ts";
import { Duplicates } from "./duplicates.ts";
import type { Machine } from "./machine.ts";
import { IdleRest } from "./rest.ts";
import type { Dialect } from "../translation/dialect.ts";
import { streamTraffic } from "./stream-traffic.ts";

const POLL_MS = 20;
/** At rest a heartbeat may go out three beats late. */
const RESTFUL_HEARTBEAT_MS = 10 * BEAT_MS;

export function settingsOf({ nodes, spread, loopbackUsers, health, limits, duplicates }: Config): Settings {
  const { clientBytes, processBytes, messageBytes } = limits;
  const passesAddresses = nodes.some(({ proxyProtocol }) => proxyProtocol);
  return {
    passesAddresses,
    spread,
    loopbackUsers,
    holdForMs: health.holdForMs,
    clientBytes,
    processBytes,
    messageBytes,
    duplicateBytes: duplicates === "suppress" ? limits.duplicateBytes : 0,
  };
}

/** Gives the core its clocks, sockets and randomness, and stands between it and the fleet. */
export class Driver implements Host, Traffic {
  readonly hub: Hub;
  readonly id: string;
  readonly steering: Steering;
  readonly fleet: Fleet;
  readonly streams: Traffic["streams"];
  readonly duplicates: Duplicates;
  readonly rest: IdleRest;
  private readonly backlogs: Backlogs;
  private readonly logger: Log;
  private readonly machine: Machine;
  private wokeAtMs = 0;
  private isTicking = false;
  private cancelTick: (() => void) | undefined;

  constructor(config: Config, log: Log, machine: Machine) {
    this.machine = machine;
    this.logger = log;
    this.rest = new IdleRest(machine.clock);
    this.hub = new Hub(this, settingsOf(config));
    this.streams = streamTraffic(this.hub);
    this.steering = this.hub.steering;
    const { nodes, health, isSidecar } = config;
    const host = { ...machine, rest: this.rest };
    this.fleet = new Fleet({ host, nodes, health, log, traffic: this, isSidecar });
    this.id = this.fleet.peers.self;
    joinElections(this.hub.elections, this.fleet.peers, machine.clock);
    this.duplicates = new Duplicates(this.hub.copies, this.fleet, machine.clock, log);
    this.backlogs = new Backlogs(this.fleet, machine.clock);
    this.fleet.setBalance(config.balance);
  }

  async start(): Promise<void> {
    this.duplicates.start();
    this.tickAfter(this.clockMs());
    await this.fleet.start();
  }

  private tickAfter(lastMs: number): void {
    this.cancelTick = this.rest.after(TICK_MS, (restedMs = 0) => {
      const nowMs = this.clockMs();
      this.tickAfter(nowMs);
      this.machine.tendHeap?.(this.hub.settings.processBytes, this.hub.pacer.readBytes);
      // Time in which this process was stalled must not count against its peers.
      const elapsedMs = Math.min(nowMs - lastMs, 2 * TICK_MS + restedMs);
      this.isTicking = true;
      this.hub.tick(elapsedMs);
      this.isTicking = false;
      if (this.mayRest()) this.rest.idle(elapsedMs);
      else this.rest.stir();
    });
  }

  /** Several nodes have leases to renew and peers that wait, so only a proxy with one node rests. */
  private mayRest(): boolean {
    const { isLone, isOut, stopping, heldBytes, clients } = this.hub;
    if (!isLone || isOut || stopping || heldBytes > 0) return false;
    for (const { handshake, wire } of clients)
      if (handshake || (wire.heartbeatMs || Infinity) < RESTFUL_HEARTBEAT_MS) return false;
    return true;
  }

  /** Lets clients finish for up to `withinMs`, then closes whatever is left. */
  async stop(withinMs: number): Promise<void> {
    const { hub } = this;
    const deadlineMs = this.clockMs() + withinMs;
    this.rest.stir();
    hub.shutDown(withinMs);
    while (hub.clients.size + hub.pool.size > 0 && this.clockMs() < deadlineMs)
      await sleep(this.machine.clock, POLL_MS);
    this.cancelTick?.();
    this.duplicates.stop();
    hub.destroy();
    await this.fleet.stop();
  }

  connect(node: string, peer: Peer, { broker, origin }: Route): Transport {
    this.rest.stir();
    const client = origin && this.fleet.takesProxyHeader(node) ? parseAddress(origin.address) : undefined;
    return this.machine.connectLink(this.fleet.address(node, broker), peer, client);
  }

  clockMs(): number {
    return this.machine.clock.nowMs();
  }

  wallMs(): number {
    return this.machine.clock.wallMs();
  }

  shareStream(vhost: string, method: Buffer, done: () => void): void {
    this.machine.soon(() => void this.fleet.streams.share(toText(vhost), method).then(done, done));
  }

  /** As long as the random part of a name that RabbitMQ makes. */
  randomName(): string {
    return (this.machine.randomId() + this.machine.randomId()).slice(0, 22);
  }

  private readonly flush = (): void => this.hub.outbox.flush();

  private readonly flushAndNap = (): void => {
    this.flush();
    this.machine.nap?.(this.wokeAtMs + this.hub.pacer.napMs - this.clockMs());
    this.wokeAtMs = this.clockMs();
  };

  /** Under load, after every socket that is ready has been read, so that each gets one write for all of it. */
  scheduleFlush(): void {
    // A tick writes heartbeats, which are no reason to stay up.
    if (!this.isTicking) this.rest.stir();
    if (this.hub.pacer.napMs > 0) this.machine.clock.after(0, this.flushAndNap);
    else this.machine.soon(this.flush);
  }

  shortly(run: () => void): void {
    this.machine.clock.after(1, run);
  }

  obeyDrain(broker: string, order: Order, done: (answer: Answers[Step]) => void): void {
    this.rest.stir();
    this.hub.drains.obey(broker, order, done);
  }

  suspect(node: string): void {
    this.rest.stir();
    this.fleet.suspect(node);
  }

  repair(node: string, reason: string): void {
    this.fleet.repair(node, reason);
  }

  hasReady(node: string, vhost: string, queue: string): boolean {
    return this.backlogs.hasReady(node, vhost, queue);
  }

  isAlone(): boolean {
    return this.fleet.isAlone();
  }

  mayPublish(node: string, vhost: string, route: string | undefined): boolean {
    return this.fleet.mayPublish(node, vhost, route);
  }

  checkRemoval(removal: Removal, done: (refusal: string | undefined) => void): void {
    void this.fleet.whyRefused(removal).then(done);
  }

  beginPurge(vhost: string, queue: string, ready: (refusal: string | undefined) => void): () => void {
    const { refusal, end } = this.fleet.beginPurge({ vhost: toText(vhost), name: toText(queue) });
    void refusal.then(ready);
    return end;
  }

  changed(change: AcceptedChange, done: (stands: boolean) => void): boolean {
    this.duplicates.changed(change);
    const fenced = this.fleet.changed(change);
    void fenced?.then(done);
    return fenced === undefined;
  }

  log(level: "debug" | "info" | "warn" | "error", fields: object, message: string): void {
    this.logger[level](fields, message);
  }

  setFleet(view: FleetView): void {
    this.rest.stir();
    this.hub.setFleet(view);
  }

  setTopology(topology: Topology, ageMs: number): void {
    this.hub.setTopology(topology, ageMs);
  }

  setConsumedOutside(queues: readonly QueueName[]): void {
    this.hub.catalog.setConsumedOutside(queues);
  }

  setDialect(node: string, dialect: Dialect): void {
    this.hub.setDialect(node, dialect);
  }

  refusalBy(node: string): string | undefined {
    return this.hub.refusalBy(node);
  }

  async attached(node: string): Promise<void> {
    while (!this.hub.isAttached(node)) await sleep(this.machine.clock, POLL_MS);
  }

  setLease(untilMs: number): void {
    this.hub.setLease(untilMs);
  }

  wakeClients(): void {
    this.hub.wakeClients();
  }

  reaches(vhost: string, route: string, queue: string): boolean {
    return this.hub.catalog.reaches(vhost, route, queue);
  }

  owesRemoval(name: string): boolean {
    return this.hub.nodes.some((node) => node.name === name && node.lateRemovals > 0);
  }

  purged(vhost: string, queue: string): void {
    this.hub.queues.purgeParked(vhost, queue);
  }

  unconfirmed(node: string): number {
    return this.hub.nodes.find(({ name }) => name === node)?.unconfirmed ?? 0;
  }
}
