import type { Method } from "../amqp/methods.ts";
import { type CloseReason, reason } from "../amqp/refusal.ts";
import { fromText } from "../amqp/text.ts";
import type { Dialect } from "../translation/dialect.ts";
import { isAtLeast } from "../translation/dialect.ts";
import { Budget } from "./budget.ts";
import { Shedder } from "./client/shedding.ts";
import { Drains } from "./drain/drains.ts";
import { Lease } from "./lease.ts";
import { Catalog, type Declaration } from "./publish/catalog.ts";
import { Destinations } from "./publish/destinations.ts";
import { ClientSteering } from "./client/steering.ts";
import { Tallies } from "./channel/tallies.ts";
import { Client } from "./client/client.ts";
import type { ClientHub } from "./client/needs.ts";
import type { FleetView, StreamsView, Topology } from "./fleet-view.ts";
import type { Host, Origin, Settings, Transport } from "./host.ts";
import type { Steering } from "./layout.ts";
import { UNCONFIRMED_HOLD_MS } from "./limits.ts";
import { Pacer } from "./pacer.ts";
import { Streams } from "./publish/streams.ts";
import { LinkPool } from "./upstream/link-pool.ts";
import { Node } from "./upstream/node.ts";
import { type Rule, compileRule, hashOf } from "./publish/placement.ts";
import { Elections } from "./consume/elections.ts";
import { QueueIndex } from "./consume/queue-index.ts";
import { windDownClient } from "./client/shutdown.ts";
import { Copies } from "./stamps/copies.ts";
import { Stats } from "./stats.ts";
import { Outbox } from "./wire.ts";

/** The core's entry point: all clients of one proxy, and what they share. Time and bytes come from its driver. */
export class Hub implements ClientHub {
  readonly host: Host;
  readonly outbox: Outbox;
  readonly lease: Lease;
  readonly clients = new Set<Client>();
  readonly pool: LinkPool = new LinkPool(this);
  readonly catalog: Catalog = new Catalog(this);
  readonly destinations: Destinations = new Destinations(this);
  readonly steering: Steering = new ClientSteering(this);
  readonly streams: Streams = new Streams(this);
  readonly drains: Drains = new Drains(this);
  readonly queues = new QueueIndex();
  readonly copies: Copies;
  readonly tallies = new Tallies();
  readonly elections: Elections = new Elections(this);
  readonly budget: Budget = new Budget(this);
  readonly stats = new Stats();
  readonly pacer: Pacer = new Pacer(this);
  settings: Settings;
  rules: readonly Rule[];
  nodes: readonly Node[] = [];
  home: Node | undefined;
  isLone = false;
  isOut = true;
  /** Nodes that are not down. */
  reachableCount = 0;
  /** The index of the node that last took a `by: message` publish. */
  rotation = -1;
  /** The home's, as last seen. */
  serverProperties: Buffer | undefined;
  fleetId: string | undefined;
  /** The sum of all ticks. */
  nowMs = 0;
  stopping = false;
  onDeparted = (_client: Client): void => {};
  private readonly shedder: Shedder = new Shedder(this);
  private stop = { fromMs: 0, withinMs: 0 };
  private outage = { sinceMs: 0, text: "no node has been reached yet" };

  constructor(host: Host, settings: Settings) {
    this.host = host;
    this.lease = new Lease(host);
    this.outbox = new Outbox(host);
    this.settings = settings;
    this.rules = settings.spread.map(compileRule);
    this.copies = new Copies(this);
  }

  configure(settings: Settings): void {
    this.rules = settings.spread.map(compileRule);
    this.settings = settings;
    this.copies.configure();
  }

  accept(transport: Transport, origin: Origin): Client {
    const client = new Client(this, transport, origin);
    this.clients.add(client);
    return client;
  }

  get heldBytes(): number {
    return this.budget.held.bytes;
  }

  /** From RabbitMQ 4, a quorum queue's single active consumer gives way to one of higher priority. */
  get priorityPreempts(): boolean {
    return this.home !== undefined && isAtLeast(this.home.habits.dialect.broker, 4);
  }

  isShut(vhost: string, queue: string, node: Node): boolean {
    return this.destinations.isShut(vhost, queue, node);
  }

  setLease(untilMs: number): void {
    if (this.lease.renew(untilMs)) this.wakeClients();
  }

  wakeClients(): void {
    for (const client of this.clients) client.links.wake();
  }

  get outageMs(): number {
    return this.isOut ? this.nowMs - this.outage.sinceMs : 0;
  }

  outageReason(): CloseReason {
    return reason("CONNECTION_FORCED", `no node is up: ${fromText(this.outage.text)}`);
  }

  setFleet(view: FleetView): void {
    const known = new Map(this.nodes.map((node) => [node.name, node]));
    const failed: Node[] = [];
    const wasOut = this.isOut;
    this.isOut = view.home === undefined;
    this.isLone = view.nodes.length === 1 && view.id === undefined;
    this.nodes = view.nodes.map((each) => {
      const { name, id, generation, isNew = false, isSlow = false, isDrained = false } = each;
      const node = known.get(name) ?? new Node(name);
      known.delete(name);
      const hasFailed = node.mode !== "down" && (each.mode === "down" || generation !== node.generation);
      if (hasFailed) this.copies.nodeFailed(node.seed);
      if (hasFailed && this.isLone) node.absences++;
      else if (hasFailed) failed.push(node);
      node.brokers.update(each, this.nowMs);
      const mode = this.isLone && this.isOut ? "up" : each.mode;
      return Object.assign(node, { id, seed: hashOf(id), mode, generation, isNew, isSlow, isDrained });
    });
    for (const removed of known.values()) failed.push(Object.assign(removed, { mode: "down" }));
    this.reachableCount = this.nodes.filter((node) => node.mode !== "down").length;
    this.fleetId = view.id;
    const previous = this.home;
    this.home = this.nodes.find((node) => this.isLone || node.name === view.home);
    this.outage = { sinceMs: wasOut ? this.outage.sinceMs : this.nowMs, text: view.reason };
    for (const node of failed) node.hasTransients = false;
    const forgotTransient = !previous && this.home?.hasTransients === false;
    if (this.home) for (const node of this.nodes) node.hasTransients ||= node.takesPublishes;

    for (const node of failed) this.pool.drop(node);
    for (const removed of known.values()) this.copies.nodeFailed(removed.seed);
    for (const client of this.clients) {
      this.guard(client, () => {
        if (forgotTransient && client.owned.hasTransient) {
          client.dismiss(
            reason("CONNECTION_FORCED", "every node was down: declare non-durable topology again"),
          );
        }
        client.links.drop(failed);
        if (this.isLone && this.isOut !== wasOut) client.links.outageChanged();
        for (const { consumers } of client.channels) consumers.fleetChanged(failed);
        client.wake();
      });
    }
  }

  setTopology(topology: Topology, ageMs: number): void {
    this.streams.topologyRead();
    this.catalog.replace(topology, this.host.clockMs() - ageMs);
  }

  setDialect(name: string, dialect: Dialect): void {
    this.nodes.find((node) => node.name === name)?.habits.setRead(dialect);
    this.catalog.changed();
  }

  /** Why a new node cannot serve some client. */
  refusalBy(name: string): string | undefined {
    const node = this.nodes.find((each) => each.name === name);
    if (!node?.isNew) return undefined;
    return [...this.clients].map((client) => client.refusalBy(node)).find((text) => text !== undefined);
  }

  setStreams(view: StreamsView): void {
    this.streams.set(view);
    for (const client of this.clients) {
      this.guard(client, () => {
        for (const { consumers } of client.channels) consumers.fleetChanged([]);
        client.wake();
      });
    }
  }

  isAttached(name: string): boolean {
    const node = this.nodes.find((each) => each.name === name);
    return !node || node.mode === "down" || [...this.clients].every((client) => client.isAttached(node));
  }

  /** The home has accepted a client's change of topology. */
  accepted(client: Client, method: Method): void {
    client.owned.accepted(method);
    if (method.name === "queue.delete" && this.home)
      this.queues.deleted(client.vhost, method.queue, this.home, Infinity);
    if (method.name === "exchange.delete") {
      for (const { vhost, owned } of this.clients) {
        if (owned.hasTransient && vhost === client.vhost) owned.exchangeDeleted(method.exchange);
      }
    }
    const declares =
      (method.name === "queue.declare" || method.name === "exchange.declare") && !method.passive;
    if (declares || method.name === "queue.bind" || method.name === "exchange.bind") {
      this.catalog.declared(client.vhost, method as Declaration, this.host.clockMs());
    }
  }

  /** A node does not match the home. It takes no publishes from this moment until the fleet says so. */
  disagree(node: Node, why: string): void {
    if (node === this.home || node.mode === "down") return;
    if (node.takesPublishes) node.mode = "joining";
    node.hasTransients = false;
    this.host.repair(node.name, why);
  }

  /** Takes no new work and closes every client, gently at first, within the time given. */
  shutDown(withinMs: number): void {
    this.stopping = true;
    this.stop = { fromMs: this.nowMs, withinMs };
    this.tick(0);
  }

  /** Closes every socket now. */
  destroy(): void {
    let unconfirmed = 0;
    for (const client of this.clients) {
      for (const channel of client.channels) unconfirmed += channel.publisher.pending;
      // After a plain close a blocked broker still reads what it was sent, and no other node can have overtaken that.
      for (const { wire } of client.links.all()) wire[this.isLone ? "end" : "destroy"]();
      client.wire.destroy();
    }
    this.clients.clear();
    this.drains.destroy();
    for (const node of this.nodes) this.pool.drop(node);
    for (const node of this.nodes) node.mode = "down";
    if (unconfirmed > 0)
      this.host.log("warn", { unconfirmed }, "stopped with publishes that no node had confirmed");
  }

  tick(elapsedMs: number): void {
    this.nowMs += elapsedMs;
    this.pacer.tick(elapsedMs);
    this.catalog.tick();
    this.destinations.tick();
    const hasGivenUp = this.outageMs > this.settings.holdForMs;
    this.budget.departed = 0;
    for (const client of this.clients) {
      try {
        if (hasGivenUp && !client.handshake && client.isStranded) this.giveUpOn(client);
        if (this.stopping) windDownClient(client, (this.nowMs - this.stop.fromMs) / this.stop.withinMs);
        client.tick();
      } catch (error) {
        client.broken(error);
      }
      if (!client.writable && client.heldBytes > 0) this.budget.departed++;
    }
    this.drains.tick();
    this.elections.tick();
    this.streams.tick();
    this.pool.tick();
    this.copies.tick();
    this.budget.tick();
    this.shedder.tick();
  }

  private giveUpOn(client: Client): void {
    const mayHold = this.isLone && this.outageMs < this.settings.holdForMs + UNCONFIRMED_HOLD_MS;
    const wouldNeverKnow = [...client.channels].some(
      ({ publisher, transaction }) => publisher.pending > 0 && !publisher.confirming && !transaction,
    );
    if (!mayHold || !wouldNeverKnow) client.abandon(this.outageReason());
    else if (client.writable) client.dismiss(this.outageReason());
  }

  /** Runs work for one client. Whatever it throws ends that client and nothing else. */
  guard(client: Client, work: () => void): void {
    try {
      work();
    } catch (error) {
      client.broken(error);
    }
  }

  reportBroken(error: unknown, fields: object): void {
    this.stats.brokenInvariants++;
    this.host.log("error", { ...fields, err: error }, "broken invariant");
  }
}
