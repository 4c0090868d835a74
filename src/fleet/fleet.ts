import { isDeepStrictEqual } from "node:util";
import type { Config, NodeAddress, NodeConfig } from "../config/config.ts";
import type { AcceptedChange, Removal } from "../core/host.ts";
import type { QueueName } from "../core/layout.ts";
import { UserError } from "../support/errors.ts";
import type { Log } from "../support/log.ts";
import { Turns } from "../support/turns.ts";
import type { Dialect } from "../translation/dialect.ts";
import { BrokerCommands } from "./brokers/commands.ts";
import type { BrokerDrained } from "./brokers/drain.ts";
import { dialectOf } from "./definitions/dialects.ts";
import { drain, type DrainOptions, undrain, vhostDrainsOf } from "./drains.ts";
import type { Clock } from "./host.ts";
import { type FleetEvent, Journal } from "./journal.ts";
import { type LoopFailure, Loops } from "./loops.ts";
import { Machine, type MachineOptions, READ_COST_SHARE } from "./machine.ts";
import { countQueues } from "./move/drain.ts";
import type { Moves } from "./move/moves.ts";
import type { Purge } from "./move/purges.ts";
import type { Recounted } from "./move/recount.ts";
import type { BusyGroup } from "./move/report.ts";
import { adopt, type Adoption, promote } from "./operator.ts";
import type { Outsider } from "./outsider-text.ts";
import type { Peers } from "./peers/peers.ts";
import type { Depths } from "./rabbit/depths.ts";
import type { Management } from "./rabbit/management.ts";
import type { Contact, Member } from "./record/member.ts";
import type { Roster } from "./record/roster.ts";
import { checkEntry, checkGrowth, release } from "./reload.ts";
import { driftOf, type NodeDrift, type NodeStatus, outsidersOf, statusOf } from "./status.ts";
import type { Discard, Streams } from "./streams.ts";
import { accepted } from "./sync/changes.ts";
import { beginEdit, type Edit, type Request } from "./sync/edit.ts";
import { whyRefused } from "./sync/removal.ts";
import { within } from "./wakeup.ts";

export type { Adoption, BusyGroup, FleetEvent, LoopFailure, NodeDrift, NodeStatus };

const DEPTHS_FRESH_MS = 2000;
const DEPTHS_OLDEST_MS = 10_000;
/** After this, a node that is slow to count its queues keeps its last count. */
const COUNT_WAIT_MS = 1000;

export interface FleetOptions extends MachineOptions {
  readonly log: Log;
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

/** What the rest of the proxy may ask of the fleet, and tell it. */
export class Fleet {
  readonly streams: Streams;
  readonly #nodes: readonly NodeConfig[];
  readonly #clock: Clock;
  readonly #journal: Journal;
  readonly #loops: Loops;
  readonly #machine: Machine;
  readonly #roster: Roster;
  readonly #moves: Moves;
  readonly #brokers: BrokerCommands;
  /** For reloads and operators' commands. */
  readonly #commands = new Turns();
  #counting: { at: number; done: Promise<unknown> } | undefined;
  #viewOwed = false;

  constructor(options: FleetOptions) {
    const { host, nodes, log } = options;
    this.#nodes = nodes;
    this.#clock = host.clock;
    this.#journal = new Journal(host.clock, log);
    this.#loops = new Loops(host.clock, this.#journal, host.rest);
    this.#machine = new Machine(options, this.#journal, this.#loops);
    ({ roster: this.#roster, moves: this.#moves, streams: this.streams } = this.#machine);
    this.#brokers = new BrokerCommands(this.#roster);
  }

  get peers(): Peers {
    return this.#roster.peers;
  }

  /** Returns without waiting for any node. */
  start(): Promise<void> {
    return this.#machine.configure(this.#nodes, this.#roster.health);
  }

  stop(): Promise<void> {
    return this.#machine.stop();
  }

  /** Throws a UserError, having changed nothing, if the list is refused. */
  reconfigure(nodes: readonly NodeConfig[], health: Config["health"]): Promise<void> {
    return this.#commands.take(async () => {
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
      if (roster.members.length === 1 && nodes.length > 1) checkGrowth(roster.members[0]!);
      await release(roster, leaving);
      await this.#machine.configure(
        entries.map(({ config }) => config),
        health,
      );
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
    this.#roster.report({ kind: "disagreed", contact: this.#find(name)?.contact, reason });
    if (this.#viewOwed) return;
    this.#viewOwed = true;
    queueMicrotask(() => {
      this.#viewOwed = false;
      this.#roster.report({ kind: "look" });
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
        done: Promise.allSettled(
          this.#roster.contacts().map((contact) => countQueues(this.#roster, contact)),
        ),
      };
      this.#counting = counting;
      await counting.done;
      // A count that hung on a frozen broker cost that nothing.
      const restMs = Math.min(READ_COST_SHARE * (this.#clock.nowMs() - began), DEPTHS_OLDEST_MS);
      counting.at = this.#clock.nowMs() + Math.max(DEPTHS_FRESH_MS, restMs);
    }
    await this.#counting.done;
  }

  /** Returns once publishes have switched, unless messages are carried first. `nodes` shows the progress. */
  async drain(name: string, options: DrainOptions = {}): Promise<void> {
    // A node that dies while the command waits or runs is not one that its operator has given up.
    const order = { ...options, wasDown: !this.#roster.member(name).contact };
    await this.#commands.take(() => drain(this.#roster, this.#moves, this.#roster.member(name), order));
  }

  undrain(name: string, vhost?: string): Promise<void> {
    return this.#commands.take(() => undrain(this.#roster, this.#moves, this.#roster.member(name), vhost));
  }

  /** Returns once the broker can be stopped. It waits for no other command, as an undrain must be able to end it. */
  async drainBroker(name: string, address: string): Promise<BrokerDrained> {
    return this.#brokers.drain(this.#roster.member(name), address);
  }

  async undrainBroker(name: string, address: string): Promise<void> {
    return this.#brokers.undrain(this.#roster.member(name), address);
  }

  setBalance(balance: Config["balance"]): void {
    this.#moves.setBalancing(balance === "auto");
  }

  /** Under balancing, the busiest groups. */
  groups(): readonly BusyGroup[] {
    return this.#moves.report.groups;
  }

  promote(name: string): Promise<void> {
    return this.#commands.take(() => promote(this.#roster, this.#roster.member(name)));
  }

  discardStreams(name: string, confirmed: boolean): Promise<Discard> {
    return this.#commands.take(() => this.streams.discard(this.#roster.member(name), confirmed));
  }

  adopt(name: string, confirmed: boolean): Promise<Adoption> {
    return this.#commands.take(() => adopt(this.#roster, this.#roster.member(name), confirmed));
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
      const edit = await beginEdit(this.#roster, () => this.#source(), request);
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
    return id === undefined || this.#roster.mayHold(id, vhost, route);
  }

  /** Why a purge or a delete must be refused, if it must. */
  whyRefused(removal: Removal): Promise<string | undefined> {
    return whyRefused(this.#roster, removal);
  }

  /** As `Host.changed`. */
  changed(change: AcceptedChange): Promise<boolean> | undefined {
    return this.#roster.lone ? undefined : accepted(this.#roster, change);
  }

  #source(): Contact {
    const { source, reason } = this.#roster;
    if (!source) throw new UserError(`there is no home: ${reason}`);
    return source;
  }

  #find(name: string): Member | undefined {
    return this.#roster.members.find((member) => member.name === name);
  }
}
