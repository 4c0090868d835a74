/** The fleet as this proxy knows it, and the one place that acts on that and tells the core. */

import { toText } from "../../amqp/text.ts";
import type { Config } from "../../config/config.ts";
import type { FleetView, NodeMode } from "../../core/fleet-view.ts";
import { UserError } from "../../support/errors.ts";
import type { Clock, FleetHost } from "../host.ts";
import { Peers } from "../peers/peers.ts";
import { Registry } from "../peers/registry.ts";
import { Shared, type Table } from "../peers/shared.ts";
import { mayHoldMessages } from "../rabbit/depths.ts";
import { Wakeup } from "../wakeup.ts";
import type { Snapshot } from "../definitions/definitions.ts";
import type { Journal } from "../journal.ts";
import type { Loops } from "../loops.ts";
import { Election } from "./election.ts";
import { expires, Fences } from "./fences.ts";
import { Fencing } from "./fencing.ts";
import { Holdings } from "./holdings.ts";
import { storeShared } from "./keeper.ts";
import { Lease } from "./lease.ts";
import { hashId, type Member, type Contact } from "./member.ts";
import { entryOf, has, setMark, type FleetRecord, type MarkName } from "./record.ts";
import type { Traffic } from "../traffic.ts";

/** Key order needs a stable set of nodes, so a starting proxy gives them this long to come up together. */
const OPENING_MS = 2000;
/** For how long a removal from the shared values is kept after every node has it. */
const REMEMBER_MS = 10 * 60_000;
const FORGET_EVERY_MS = 60_000;

export class Roster {
  members: Member[] = [];
  health: Config["health"];
  /** A fleet of one node, which has no record and no sync. */
  lone: boolean;
  /** The lone node of a fleet that has just grown. It serves on until there is a record. */
  incumbent: Contact | undefined;
  stopped = false;
  /** Undefined until this proxy has started or founded the fleet. */
  record: FleetRecord | undefined;
  /** This proxy started without hearing from every node, so one may yet return with a later history. */
  blind: { definitions?: Snapshot } | undefined;
  /** Why there is no record yet. */
  startReason = "waiting for the nodes to answer";
  /** The recorded home, if it is here and fit. Sync copies from it. */
  source: Contact | undefined;
  /** Where the core sends publishes. It is the source, once clients are attached to that. */
  home: Contact | undefined;
  /** As last read from any home. */
  homeDefinitions: Snapshot | undefined;
  /** Rises when the definitions may have changed. */
  changeCount = 0;
  /** Why there is no home. */
  reason = this.startReason;
  isHandingOver = (_tag: string): boolean => false;
  isMoving = (_vhost: string): boolean => false;
  /** Wakes the loop that starts the fleet. */
  readonly startWakeup: Wakeup;

  readonly host: FleetHost;
  readonly clock: Clock;
  readonly peers: Peers;
  readonly shared: Shared;
  readonly registry: Registry;
  readonly lease: Lease;
  readonly election: Election;
  readonly fencing: Fencing;
  readonly holdings: Holdings;
  /** Former homes that may hold direct edits. `by` names the only proxy that can tell which. */
  readonly deposed: Table<{ readonly epoch: number; readonly by?: string }>;
  /** For each former home, the epoch up to which its direct edits have been carried forward. */
  readonly carried: Table<number>;
  /** The digests of what was lately written through a proxy. All are removals, which are forgotten in time. */
  readonly written: Table<never>;
  readonly journal: Journal;
  readonly #loops: Loops;
  readonly traffic: Traffic;
  readonly #published: () => void;
  readonly #fences = new Map<string, Fences>();
  #forgetsAt: number;
  #openedAt: number | undefined;
  #open = false;
  #lastView = "";

  constructor(
    host: FleetHost,
    health: Config["health"],
    lone: boolean,
    journal: Journal,
    loops: Loops,
    traffic: Traffic,
    published: () => void,
    isSidecar: boolean,
  ) {
    this.host = host;
    this.clock = host.clock;
    this.startWakeup = new Wakeup(host.clock);
    this.health = health;
    this.lone = lone;
    this.peers = new Peers(
      host.randomId(),
      host.clock,
      (topic, err) => journal.log.error({ topic, err }, "cannot answer a peer"),
      isSidecar,
    );
    this.shared = new Shared(host.clock, expires);
    this.shared.onChange(() => {
      this.decide();
      for (const contact of this.contacts()) {
        // A failure shows at the next exchange.
        if (!contact.trouble) storeShared(this, contact).catch(() => {});
        const isFree =
          contact.id && !this.fencing.whyHeld(contact.id) && this.fencesOf(contact.id).owedCount === 0;
        if (contact.stage !== "admitted" && isFree) contact.syncWakeup.wake();
      }
    });
    this.deposed = this.shared.table("deposed");
    this.carried = this.shared.table("carried");
    this.written = this.shared.table("written");
    this.registry = new Registry(this.shared, this.peers);
    this.lease = new Lease(host.clock);
    this.election = new Election(this);
    this.fencing = new Fencing(this);
    this.holdings = new Holdings(this);
    this.#forgetsAt = host.clock.nowMs() + REMEMBER_MS;
    this.journal = journal;
    this.#loops = loops;
    this.traffic = traffic;
    this.#published = published;
  }

  member(name: string): Member {
    const member = this.members.find((other) => other.name === name);
    if (member) return member;
    const names = this.members.map((other) => other.name).join(", ");
    throw new UserError(`no node is named ${JSON.stringify(name)}; the nodes are ${names}`);
  }

  contacts(): Contact[] {
    return this.members.map(({ contact }) => contact).filter((contact) => contact !== undefined);
  }

  /** The id of a node that may be down, and may have been since before this proxy started. */
  idOf(member: Member): string | undefined {
    if (member.contact?.found) return member.contact.id;
    const taken = (id: string): boolean => this.members.some(({ lastId }) => lastId === id);
    return (
      member.lastId ?? this.record?.nodes.findLast((e) => e.tag === member.defaultTag && !taken(e.id))?.id
    );
  }

  has(member: Member, mark: MarkName): boolean {
    const id = this.idOf(member);
    return this.record !== undefined && id !== undefined && has(this.record, id, mark);
  }

  /** Applies a change to the record, acts on it, and has it written to the nodes soon. */
  change(edit: (record: FleetRecord) => FleetRecord): void {
    if (this.record) this.keep(edit(this.record));
    this.decide();
  }

  markStale(member: Member, mark = setMark): void {
    const id = this.idOf(member);
    this.change((record) => (id && id !== record.home.node ? mark(record, id, "stale", true) : record));
  }

  /** Takes up a record at the start. Its home was chosen here, or has had its chance to answer. */
  begin(record: FleetRecord): void {
    this.keep(record);
    this.election.accept();
    this.decide();
  }

  grow(): void {
    this.lone = false;
    this.incumbent = this.source;
    for (const contact of this.contacts()) contact.watchWakeup.wake();
  }

  successors(): Contact[] {
    return this.election.successors();
  }

  fencesOf(id: string): Fences {
    if (!this.#fences.has(id)) this.#fences.set(id, new Fences(this.shared, id));
    return this.#fences.get(id)!;
  }

  /** An operator has drained it, and it was last seen to hold nothing. */
  isDrained(member: Member): boolean {
    const { contact, depths } = member;
    if (!this.has(member, "draining")) return false;
    return contact ? contact.progress?.drained === true : !depths?.queues.some(mayHoldMessages);
  }

  /** The node's shared values have been read for the first time. */
  met(contact: Contact): void {
    contact.informed = true;
    contact.replayWakeup.wake();
    this.lease.met();
    for (const each of this.contacts()) each.watchWakeup.wake();
  }

  /** A node's definitions have been read. */
  read(contact: Contact, definitions: Snapshot, ageMs: number): void {
    if (contact === this.source) {
      this.fencing.homeRead(definitions, this.clock.nowMs() - ageMs);
      if (definitions !== this.homeDefinitions) this.changeCount++;
      this.homeDefinitions = definitions;
    }
    if (this.record && contact.id && contact.stage === "admitted" && !this.deposed.live.has(contact.id))
      contact.member.base = { definitions, epoch: this.record.home.epoch };
  }

  /** `elapsedMs` leaves out stalls. */
  tick(elapsedMs: number): void {
    this.peers.tick(elapsedMs);
    this.lease.tick(elapsedMs);
    this.registry.tick(elapsedMs);
    const now = this.clock.nowMs();
    const isWhole = (): boolean =>
      this.fencing
        .targets()
        .every((id) => this.contacts().some((each) => each.id === id && each.store.isAt(this.shared)));
    if (this.record && now >= this.#forgetsAt && isWhole()) {
      this.#forgetsAt = now + FORGET_EVERY_MS;
      const targets = this.fencing.targets();
      for (const { id } of this.record.nodes) if (!targets.includes(id)) this.#forget(id);
      this.shared.forgetBefore(this.clock.wallMs() - REMEMBER_MS);
    }
    for (const member of this.members) this.#reportMissedPurges(member);
    this.decide();
  }

  /** Taking them off the nodes also keeps a proxy that is yet to be upgraded from carrying them out. */
  #reportMissedPurges(member: Member): void {
    const keys = this.fencesOf(this.idOf(member) ?? "").dropMissedPurges();
    if (keys.length === 0) return;
    const message = `node ${member.name} missed purges or deletes, which are not made later: it keeps those messages`;
    this.journal.note(
      "warn",
      member.name,
      message,
      keys.map((key) => `not carried out: ${toText(key)}`),
    );
  }

  /** It was wiped, or removed from every config. */
  #forget(id: string): void {
    const { fences, missed, overflow, holds, versions } = this.fencesOf(id);
    for (const table of [fences, missed, overflow, holds, versions])
      for (const key of table.live.keys()) table.remove(key);
    this.deposed.remove(id);
    this.carried.remove(id);
  }

  /** Cheap and without I/O, so that it can follow every change at once. `always` sends even an unchanged view. */
  decide(always = false): void {
    if (this.stopped) return;
    if (always) this.#lastView = "";
    this.#loops.guard("election", () => {
      const { source } = this;
      for (const { probe } of this.members) probe.isLone = this.lone;
      if (this.lone) this.source = this.members[0]?.contact;
      else if (this.record) {
        this.fencing.prepare();
        if (this.lease.isReady(this.contacts())) this.election.run();
        else if (this.source?.signal.aborted) this.source = undefined;
      } else {
        this.source = this.incumbent?.signal.aborted ? undefined : this.incumbent;
        this.startWakeup.wake();
      }
      if (this.source !== source) for (const contact of this.contacts()) contact.wantSync();
      if (this.record) this.#obey();
      this.#serve();
      if (this.record) {
        this.fencing.update();
        this.holdings.follow();
        this.#obey();
      }
      this.#publish();
    });
  }

  /** A drained node goes on serving until it has handed its publishes over. */
  mode(member: Member): NodeMode {
    const fitness = this.fitness(member);
    if (fitness === "down" || member.contact === this.home) return fitness;
    const isDrained = this.has(member, "draining") && !this.isHandingOver(this.tagOf(member));
    return member.leaving || isDrained ? "draining" : fitness;
  }

  /** Its mode, whatever an operator wants of it. */
  fitness(member: Member): NodeMode {
    const { contact } = member;
    if (!contact || contact.stage === "detached") return "down";
    if (contact.stage !== "admitted") return "joining";
    return contact.alarm ? "blocked" : "up";
  }

  /** The id that the core knows the node by. */
  tagOf(member: Member): string {
    const recorded = ({ lastId }: Member): string | undefined =>
      this.record && lastId !== undefined ? entryOf(this.record, lastId)?.tag : undefined;
    const tag = recorded(member);
    const owner = this.members.find((other) => recorded(other) === (tag ?? member.defaultTag));
    return !owner || owner === member
      ? (tag ?? member.defaultTag)
      : hashId(`${member.name} ${member.lastId}`);
  }

  /** As `change`, for a caller that is about to decide. */
  keep(record: FleetRecord): void {
    if (record === this.record || JSON.stringify(record) === JSON.stringify(this.record)) return;
    this.record = record;
    for (const contact of this.contacts()) {
      contact.watchWakeup.wake();
      contact.drainWakeup.wake();
      if (contact.stage !== "admitted") contact.syncWakeup.wake();
    }
  }

  /** Acts on what the election and the fences say of each node. */
  #obey(): void {
    for (const contact of this.contacts()) {
      if (!contact.id) continue;
      const fences = this.fencesOf(contact.id);
      const isNews = contact.revision !== fences.revision;
      contact.revision = fences.revision;
      if (isNews && fences.owedCount > 0) contact.replayWakeup.wake();
      if (contact === this.source || contact.stage !== "admitted") continue;
      // A fence that came and went unseen also says that it missed something.
      if (!isNews && !fences.isFenced && !has(this.record!, contact.id, "stale")) continue;
      contact.advance("demote", this.fencing.whyHeld(contact.id) ?? "it may have missed a change");
      contact.wantSync();
    }
  }

  #serve(): void {
    const { source, home } = this;
    source?.advance(this.lone && this.#open ? "serve" : "admit");
    if (source?.stage === "admitted") source.isUnfencedSinceHome = true;
    if (source && !this.#open) {
      this.#openedAt ??= this.clock.nowMs();
      const late = this.clock.nowMs() - this.#openedAt > OPENING_MS;
      this.#open =
        (late && !this.lone) || this.contacts().every(({ tried, stage }) => tried || stage === "admitted");
    }
    // While clients are being attached to a new home, the last one goes on if it still can.
    const stays = source && home?.member.contact === home && home?.stage === "admitted";
    this.home = !this.#open ? undefined : source?.stage === "admitted" ? source : stays ? home : undefined;
    this.reason = this.home ? "" : this.#whyNoHome();
    if (this.home === home) return;
    if (this.home) this.journal.note("info", this.home.name, `node ${this.home.name} is the home`);
    else this.journal.note("error", undefined, `no node can serve: ${this.reason}`);
  }

  #whyNoHome(): string {
    if (this.source) return `node ${this.source.name} is about to serve`;
    const down = this.members.flatMap(({ name, contact, probe }) => {
      const why = contact ? contact.trouble : probe.reason;
      return why ? [`node ${name}: ${why}`] : [];
    });
    if (this.lone || this.contacts().length === 0) return down.join("; ");
    if (!this.record) return [this.startReason, ...down].join("; ");
    return [...this.election.explain(), ...down].join("; ");
  }

  #publish(): void {
    const view: FleetView = {
      id: this.record?.fleet,
      home: this.home?.name,
      reason: this.reason,
      nodes: this.members.map((member) => ({
        name: member.name,
        id: this.tagOf(member),
        mode: this.mode(member),
        isNew: member.isNew,
        isSlow: member.contact?.isSlow,
        isDrained: this.isDrained(member),
        generation: member.probe.life,
        cluster: member.probe.cluster,
      })),
    };
    const text = JSON.stringify(view);
    if (text !== this.#lastView) this.traffic.setFleet(view);
    this.#lastView = text;
    this.traffic.setLease(this.record ? this.lease.untilMs(this.contacts()) : Infinity);
    this.#published();
  }
}
