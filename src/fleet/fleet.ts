import { isDeepStrictEqual } from "node:util";
import type { Config, NodeAddress, NodeConfig } from "../config/config.ts";
import type { AcceptedChange, Removal } from "../core/host.ts";
import type { QueueName } from "../core/layout.ts";
import { UserError } from "../support/errors.ts";
import type { Log } from "../support/log.ts";
import type { Dialect } from "../translation/dialect.ts";
import { BrokerCommands } from "./brokers/commands.ts";
import type { BrokerDrained } from "./brokers/drain.ts";
import { BEAT_MS, type Clock, type FleetHost } from "./host.ts";
import type { RunMailbox } from "./peers/mailboxes.ts";
import type { Peers } from "./peers/peers.ts";
import type { Depths } from "./rabbit/depths.ts";
import { countQueues, Drainer } from "./move/drain.ts";
import { Changes } from "./sync/changes.ts";
import { beginEdit, type Edit, type Request } from "./sync/edit.ts";
import { whyRefused } from "./sync/removal.ts";
import { Replayer } from "./sync/replay.ts";
import { Starter } from "./record/founding.ts";
import { answerRefusals } from "./sync/newcomer.ts";
import { Joiner } from "./sync/join.ts";
import { BrokerNews } from "./rabbit/broker-news.ts";
import { Journal, type FleetEvent } from "./journal.ts";
import { watch } from "./record/keeper.ts";
import { type LoopFailure, Loops } from "./loops.ts";
import type { Management } from "./rabbit/management.ts";
import type { Outsider } from "./outsider-text.ts";
import { Member, Contact } from "./record/member.ts";
import { adopt, promote, type Adoption } from "./operator.ts";
import { drain, type DrainOptions, undrain, vhostDrainsOf } from "./drains.ts";
import { Moves } from "./move/moves.ts";
import type { Purge } from "./move/purges.ts";
import type { Recounted } from "./move/recount.ts";
import type { BusyGroup } from "./move/report.ts";
import { dialectOf } from "./definitions/dialects.ts";
import { topologyOf } from "./definitions/reader.ts";
import { checkEntry, checkGrowth, release } from "./reload.ts";
import { stateOf } from "./record/node-state.ts";
import { Roster } from "./record/roster.ts";
import { driftOf, outsidersOf, statusOf, type NodeDrift, type NodeStatus } from "./status.ts";
import { type Discard, Streams } from "./streams.ts";
import type { Traffic } from "./traffic.ts";
import { within } from "./wakeup.ts";

export type { Adoption, BusyGroup, FleetEvent, LoopFailure, NodeDrift, NodeStatus };

const CLOCK_MS = 200;
const SYNC_EVERY_MS = 5000;
/** Reading definitions may take up only one part in this many of a broker's time. */
const SYNC_COST_SHARE = 25;
const LONGEST_SYNC_GAP_MS = 60_000;
/** The proxy that compares for all may be cut off from a node's API, so the others look now and then. */
const ROUNDS_PER_OWN_SYNC = 6;
const DEPTHS_FRESH_MS = 2000;
const DEPTHS_OLDEST_MS = 10_000;
/** After this, a node that is slow to count its queues keeps its last count. */
const COUNT_WAIT_MS = 1000;

/** The time between two reads of a node that each take this long. */
function gapAfter(costMs: number): number {
  return Math.min(Math.max(SYNC_EVERY_MS, SYNC_COST_SHARE * costMs), LONGEST_SYNC_GAP_MS);
}

export interface FleetOptions {
  readonly host: FleetHost;
  readonly nodes: readonly NodeConfig[];
  readonly health: Config["health"];
  readonly log: Log;
  readonly traffic: Traffic;
  readonly isSidecar?: boolean | undefined;
}

export interface NodeApi {
  readonly node: string;
  readonly home: boolean;
  /** Undefined while the node is down. */
  readonly management: Management | undefined;
  /** It has every removal of access, so it may judge a caller's login. */
  readonly current: boolean;
  readonly depths: Depths | undefined;
}

/** Decides which nodes serve and which is the home, keeps them alike, and tells the core. */
export class Fleet {
  readonly streams: Streams;
  readonly #nodes: readonly NodeConfig[];
  readonly #clock: Clock;
  readonly #journal: Journal;
  readonly #loops: Loops;
  readonly #roster: Roster;
  readonly #moves: Moves;
  readonly #changes: Changes;
  readonly #brokers: BrokerCommands;
  readonly #abort = new AbortController();
  readonly #brokerNews = new BrokerNews();
  readonly #reported = new WeakMap<Member, string>();
  /** Reloads and operators' commands, which take turns. */
  #commands: Promise<unknown> = Promise.resolve();
  #counting: { at: number; done: Promise<unknown> } | undefined;
  #syncedAt: number;
  #tickedAt: number;
  #rounds = 1;
  #viewOwed = false;

  constructor({ host, nodes, health, log, traffic, isSidecar = false }: FleetOptions) {
    this.#nodes = nodes;
    this.#clock = host.clock;
    this.#syncedAt = this.#tickedAt = host.clock.nowMs();
    this.#journal = new Journal(host.clock, log);
    this.#loops = new Loops(host.clock, this.#journal, host.rest);
    this.#roster = new Roster(
      host,
      health,
      nodes.length === 1,
      this.#journal,
      this.#loops,
      traffic,
      () => this.#report(),
      isSidecar,
    );
    this.#brokers = new BrokerCommands(this.#roster);
    this.#changes = new Changes(this.#roster);
    this.streams = new Streams(this.#roster);
    this.#moves = new Moves(this.#roster);
  }

  get peers(): Peers {
    return this.#roster.peers;
  }

  /** Returns without waiting for any node. */
  async start(): Promise<void> {
    const roster = this.#roster;
    const { signal } = this.#abort;
    const starter = new Starter(roster);
    answerRefusals(roster);
    roster.members = this.#nodes.map((config) => this.#newMember(config));
    roster.decide();
    this.#loops.run({ name: "start", signal, wakeup: roster.startWakeup, turn: () => starter.turn() });
    this.#moves.start(this.#loops, signal);
    this.#loops.run({ name: "clock", signal, turn: async () => this.#tick() });
  }

  async stop(): Promise<void> {
    this.#abort.abort();
    await this.#moves.stopped();
    this.#roster.stopped = true;
    await this.#roster.fencing.leave();
    await this.peers.leave();
    await Promise.all(this.#roster.members.map((member) => this.#retire(member)));
  }

  /** Throws a UserError, having changed nothing, if the list is refused. */
  reconfigure(nodes: readonly NodeConfig[], health: Config["health"]): Promise<void> {
    return this.#inTurn(async () => {
      const roster = this.#roster;
      const growing = roster.lone && nodes.length > 1;
      const entries = nodes.map((config) => {
        const member = roster.members.find(({ name }) => name === config.name);
        return {
          member,
          config: member && isDeepStrictEqual(member.config, config) ? member.config : config,
        };
      });
      const leaving = roster.members.filter((member) => !entries.some((entry) => entry.member === member));
      for (const { member, config } of entries) {
        if (member && (growing || config !== member.config))
          await checkEntry(member, config, roster.lone, growing);
      }
      if (growing) checkGrowth(roster.members[0]!);
      await release(roster, leaving);

      roster.health = health;
      roster.members = entries.map(
        ({ member, config }) => member ?? Object.assign(this.#newMember(config), { isNew: true }),
      );
      const ending = leaving.map((member) => this.#retire(member));
      for (const { member, config } of entries) {
        if (!member || member.config === config) continue;
        member.config = config;
        ending.push(member.probe.reconfigure(config));
      }
      for (const { probe } of roster.members) probe.tryLogin();
      for (const { name } of leaving) this.#journal.note("info", name, `node ${name} was removed`);
      if (growing) roster.grow();
      roster.decide();
      await Promise.all(ending);
    });
  }

  /** Where new links go. */
  address(name: string, broker?: string): NodeAddress {
    return this.#roster.member(name).probe.addressOf(broker);
  }

  takesProxyHeader(name: string): boolean {
    return this.#roster.member(name).config.proxyProtocol === true;
  }

  /** A client's link broke, so the node is probed now. */
  suspect(name: string): void {
    this.#find(name)?.probe.probeNow();
  }

  /** The node refused what the home accepted. It takes no publishes until it has been compared again. */
  repair(name: string, reason: string): void {
    const contact = this.#find(name)?.contact;
    if (contact && contact !== this.#roster.home) {
      contact.advance("demote", reason);
      contact.repairs++;
      contact.wantSync();
    }
    if (this.#viewOwed) return;
    this.#viewOwed = true;
    queueMicrotask(() => {
      this.#viewOwed = false;
      this.#roster.decide(true);
    });
  }

  /** No other proxy may be serving clients. */
  isAlone(): boolean {
    return this.#roster.registry.isAlone;
  }

  ready(): boolean {
    return this.#roster.home !== undefined;
  }

  /** Why the fleet is not ready, or nothing. */
  reason(): string {
    return this.#roster.reason;
  }

  nodes(): NodeStatus[] {
    return this.#roster.members.map((member) => ({
      ...statusOf(this.#roster, member),
      vhostDrains: vhostDrainsOf(this.#roster, this.#moves, member),
      outsiders: outsidersOf(this.#roster, this.#moves.layout, member),
    }));
  }

  /** Over all nodes, as last listed. */
  outsiders(): Outsider[] {
    return this.#roster.contacts().flatMap(({ outsiders }) => outsiders.last.rows);
  }

  /** The latest, oldest first. */
  events(): FleetEvent[] {
    return this.#journal.events();
  }

  /** The background loops that have thrown. */
  failures(): LoopFailure[] {
    return this.#loops.failures();
  }

  drift(): NodeDrift[] {
    return this.#roster.members.map((member) => driftOf(this.#roster, member));
  }

  /** Each node's queues as last counted, also while it is down. It asks no node. */
  depths(): { node: string; depths: Depths | undefined }[] {
    return this.#roster.members.map(({ name, depths }) => ({ node: name, depths }));
  }

  /** Brings `depths` up to date for the nodes that answer. Callers share a count, so it may be polled. */
  async countQueues(): Promise<void> {
    await within(this.#clock, this.#sharedCount(), COUNT_WAIT_MS);
  }

  async #sharedCount(): Promise<void> {
    if (!this.#counting || this.#clock.nowMs() > this.#counting.at) {
      const began = this.#clock.nowMs();
      const counting = {
        at: Infinity,
        done: Promise.allSettled(this.#roster.contacts().map((contact) => countQueues(contact))),
      };
      this.#counting = counting;
      await counting.done;
      // A count that hung on a frozen broker cost that nothing.
      const restMs = Math.min(SYNC_COST_SHARE * (this.#clock.nowMs() - began), DEPTHS_OLDEST_MS);
      counting.at = this.#clock.nowMs() + Math.max(DEPTHS_FRESH_MS, restMs);
    }
    await this.#counting.done;
  }

  /** Returns once publishes have switched, unless messages are carried first. `nodes` shows the progress. */
  drain(name: string, options: DrainOptions = {}): Promise<void> {
    return this.#inTurn(() => drain(this.#roster, this.#moves, this.#roster.member(name), options));
  }

  undrain(name: string, vhost?: string): Promise<void> {
    return this.#inTurn(() => undrain(this.#roster, this.#moves, this.#roster.member(name), vhost));
  }

  /** Returns once the broker can be stopped. It waits for no other command, as an undrain must be able to end it. */
  async drainBroker(name: string, address: string): Promise<BrokerDrained> {
    return this.#brokers.drain(this.#roster.member(name), address);
  }

  async undrainBroker(name: string, address: string): Promise<void> {
    return this.#brokers.undrain(this.#roster.member(name), address);
  }

  setBalance(balance: Config["balance"]): void {
    this.#moves.balance = balance === "auto";
  }

  /** Under balancing, the busiest groups. */
  groups(): readonly BusyGroup[] {
    return this.#moves.report.groups;
  }

  promote(name: string): Promise<void> {
    return this.#inTurn(() => promote(this.#roster, this.#roster.member(name)));
  }

  discardStreams(name: string, confirmed: boolean): Promise<Discard> {
    return this.#inTurn(() => this.streams.discard(this.#roster.member(name), confirmed));
  }

  adopt(name: string, confirmed: boolean): Promise<Adoption> {
    return this.#inTurn(() => adopt(this.#roster, this.#roster.member(name), confirmed));
  }

  /** The management API of each node that has joined the fleet. */
  apis(): NodeApi[] {
    const roster = this.#roster;
    return roster.members
      .filter((member) => roster.lone || roster.idOf(member) !== undefined)
      .map((member) => ({
        node: member.name,
        home: member.contact !== undefined && member.contact === roster.source,
        management: member.contact?.management,
        current: member.contact !== undefined && member.contact.stage !== "detached",
        depths: member.depths,
      }));
  }

  /** The home's management API, for reading. */
  management(): Management {
    return this.#source().management;
  }

  /** What the home made of definitions when it was last read. */
  dialect(): Dialect {
    return dialectOf(this.#source().reader.last);
  }

  /** Counts those of the queues that have just been carried, if every node answers soon. */
  async recount(queues: readonly QueueName[]): Promise<readonly (Recounted | undefined)[]> {
    const nodes = this.#roster.contacts().map(({ member }) => this.#roster.tagOf(member));
    let counts: (Recounted | undefined)[] = [];
    const counting = this.#moves.recount.count(nodes, queues).then((sums) => (counts = sums));
    await within(this.#clock, counting, COUNT_WAIT_MS);
    return counts;
  }

  /** The home's management API, for a write. */
  async edit(request: Request): Promise<Edit> {
    const [kind, vhost = "", name = "", part] = request.segments;
    const needsAll =
      request.method === "DELETE" && kind === "queues" && (part === "contents" || request.ifEmpty);
    const purge = needsAll ? this.beginPurge({ vhost, name }) : undefined;
    try {
      const refusal = await purge?.refusal;
      if (refusal) throw new UserError(refusal);
      const edit = await beginEdit(this.#roster, this.#changes, () => this.#source(), request);
      return { ...edit, finish: (accepted) => edit.finish(accepted).finally(purge?.end) };
    } catch (error) {
      purge?.end();
      throw error;
    }
  }

  /** Stops a carry of the queue, and keeps one from starting until the purge has ended. */
  beginPurge(queue: QueueName): Purge {
    return this.#moves.purges.begin(queue);
  }

  /** As `Host.mayPublish`. */
  mayPublish(node: string, vhost: string, route: string | undefined): boolean {
    const id = this.#find(node)?.lastId;
    return id === undefined || this.#roster.holdings.note(id, vhost, route);
  }

  /** Why a purge or a delete must be refused, if it must. */
  whyRefused(removal: Removal): Promise<string | undefined> {
    return whyRefused(this.#roster, removal);
  }

  /** As `Host.changed`. */
  changed(change: AcceptedChange): Promise<boolean> | undefined {
    return this.#roster.lone ? undefined : this.#changes.accepted(change);
  }

  #source(): Contact {
    const { source, reason } = this.#roster;
    if (!source) throw new UserError(`there is no home: ${reason}`);
    return source;
  }

  #find(name: string): Member | undefined {
    return this.#roster.members.find((member) => member.name === name);
  }

  #inTurn<T>(command: () => Promise<T>): Promise<T> {
    const result = this.#commands.then(command);
    this.#commands = result.catch(() => {});
    return result;
  }

  #newMember(config: NodeConfig): Member {
    const member: Member = new Member(
      this.#roster.host,
      config,
      () => this.#roster.health.downAfterMs,
      () => this.#probed(member),
    );
    if (this.#abort.signal.aborted) void member.probe.stop();
    return member;
  }

  #retire(member: Member): Promise<void> {
    member.contact?.end();
    member.contact = undefined;
    return member.probe.stop();
  }

  #probed(member: Member): void {
    const { alive, life } = member.probe;
    if (member.contact && (!alive || member.contact.life !== life)) {
      member.contact.end();
      member.contact = undefined;
      // A node that restarted unseen has been away like any other.
      if (alive) this.#roster.decide();
    }
    if (alive) (member.contact ??= this.#newContact(member)).follow();
    this.#roster.decide();
  }

  #newContact(member: Member): Contact {
    const roster = this.#roster;
    const runMailbox: RunMailbox = (mailbox, signal) =>
      this.#loops.run({ name: "peers", node: member.name, signal, turn: () => mailbox.turn(signal) });
    const contact: Contact = new Contact(member, roster.peers, runMailbox, (snapshot, ageMs) => {
      roster.read(contact, snapshot, ageMs);
      roster.traffic.setDialect(member.name, dialectOf(snapshot));
      if (roster.source !== contact) return;
      const topology = topologyOf(snapshot);
      roster.traffic.setTopology(topology, ageMs);
      this.streams.homeRead(topology, ageMs);
    });
    contact.outsiders.onRead = () =>
      roster.traffic.setConsumedOutside(
        this.outsiders().flatMap(({ vhost, queues }) => queues.map((name) => ({ vhost, name }))),
      );
    const joiner = new Joiner(roster, contact);
    const drainer = new Drainer(roster, this.#moves, contact);
    const replayer = new Replayer(roster, contact);
    const { name: node, signal } = contact;
    // The loops start once the contact is in its place.
    queueMicrotask(() => {
      this.#loops.run({
        name: "record",
        node,
        signal,
        wakeup: contact.watchWakeup,
        turn: () => watch(roster, contact),
      });
      this.#loops.run({
        name: "replay",
        node,
        signal,
        wakeup: contact.replayWakeup,
        turn: () => replayer.turn(),
      });
      this.#loops.run({ name: "sync", node, signal, wakeup: contact.syncWakeup, turn: () => joiner.turn() });
      this.#loops.run({
        name: "drain",
        node,
        signal,
        wakeup: contact.drainWakeup,
        turn: () => drainer.turn(),
      });
      this.#loops.run({ name: "outsiders", node, signal, turn: () => this.#listOutsiders(contact) });
    });
    return contact;
  }

  async #listOutsiders({ outsiders }: Contact): Promise<number> {
    const beganMs = this.#clock.nowMs();
    // An API that fails is reported by those who cannot do without it.
    await outsiders.read(0).catch((error: unknown) => {
      if (!(error instanceof UserError)) throw error;
    });
    return gapAfter(this.#clock.nowMs() - beganMs);
  }

  #tick(): number {
    const roster = this.#roster;
    const now = this.#clock.nowMs();
    roster.tick(Math.min(now - this.#tickedAt, 2 * CLOCK_MS + (roster.host.rest?.isResting ? BEAT_MS : 0)));
    this.#tickedAt = now;
    if (!roster.lone && now - this.#syncedAt >= gapAfter(roster.source?.reader.costMs ?? 0)) {
      this.#syncedAt = now;
      // They all ask at one time, and so share one read of the home.
      // One proxy compares for all, and a difference that it finds fences the node for all. Each reads the home.
      const isFirst = this.peers.present().every((peer) => peer > this.peers.self);
      for (const contact of roster.contacts())
        if (
          isFirst ||
          this.#rounds % ROUNDS_PER_OWN_SYNC === 0 ||
          contact === roster.source ||
          contact.stage !== "admitted"
        )
          contact.wantSync(now);
      this.#rounds++;
    }
    return CLOCK_MS;
  }

  #report(): void {
    this.streams.follow();
    for (const member of this.#roster.members) {
      const { state, reason } = stateOf(this.#roster, member);
      this.#brokerNews.report(this.#journal, member.name, member.probe);
      if (member.probe.alive === undefined || this.#reported.get(member) === state + reason) continue;
      this.#reported.set(member, state + reason);
      this.#journal.state(member.name, state, reason);
    }
  }
}
