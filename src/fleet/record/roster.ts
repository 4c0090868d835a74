/** The fleet as this proxy knows it, and the one place that chooses the home and tells the core. */

import type { Config } from "../../config/config.ts";
import type { FleetView, NodeMode } from "../../core/fleet-view.ts";
import { UserError } from "../../support/errors.ts";
import type { Clock, FleetHost } from "../host.ts";
import { Peers } from "../peers/peers.ts";
import { Shared } from "../peers/shared.ts";
import { Wakeup } from "../wakeup.ts";
import type { Snapshot } from "../definitions/definitions.ts";
import type { Journal } from "../journal.ts";
import type { Loops } from "../loops.ts";
import { hashId, type Member, type Contact } from "./member.ts";
import { entryOf, has, moveHome, setMark, type FleetRecord, type MarkName } from "./record.ts";
import type { Traffic } from "../traffic.ts";

/** A home that another proxy chose gets this long to answer this one, which may be about to redial. */
const NEW_HOME_GRACE_MS = 1000;
/** Key order needs a stable set of nodes, so a starting proxy gives them this long to come up together. */
const OPENING_MS = 2000;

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
  /** Why there is no home. */
  reason = this.startReason;
  isHandingOver = (_tag: string): boolean => false;
  /** Wakes the loop that starts the fleet. */
  readonly startWakeup: Wakeup;

  readonly host: FleetHost;
  readonly clock: Clock;
  readonly peers: Peers;
  readonly shared: Shared;
  readonly journal: Journal;
  readonly #loops: Loops;
  readonly traffic: Traffic;
  readonly #published: () => void;
  /** Ids that were marked stale for their present absence. Marking again would fight a proxy that sees them. */
  readonly #markedAbsent = new Set<string>();
  /** Ids that this proxy moved the home away from and has not reached since. */
  readonly #deposed = new Set<string>();
  /** The recorded home, and from when this proxy may move it for being out of reach. */
  #term: { epoch: number; node: string; movableAt: number } | undefined;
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
  ) {
    this.host = host;
    this.clock = host.clock;
    this.startWakeup = new Wakeup(host.clock);
    this.health = health;
    this.lone = lone;
    this.peers = new Peers(host.randomId(), host.clock, (topic, err) =>
      journal.log.error({ topic, err }, "cannot answer a peer"),
    );
    this.shared = new Shared(host.clock, () => false);
    this.shared.onChange(() => {
      for (const contact of this.contacts()) contact.watchWakeup.wake();
      this.decide();
    });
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
    return this.members.flatMap(({ contact }) => contact ?? []);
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
    if (this.record) this.#keep(edit(this.record));
    this.decide();
  }

  markStale(member: Member, mark = setMark): void {
    const id = this.idOf(member);
    this.change((record) => (id && id !== record.home.node ? mark(record, id, "stale", true) : record));
  }

  /** Takes up a record at the start. Its home was chosen here, or has had its chance to answer. */
  begin(record: FleetRecord): void {
    this.#keep(record);
    this.#term = { ...record.home, movableAt: 0 };
    this.decide();
  }

  grow(): void {
    this.lone = false;
    this.incumbent = this.source;
    for (const contact of this.contacts()) contact.watchWakeup.wake();
  }

  /** The nodes that could be the home, best first: those that are up, by name. */
  successors(): Contact[] {
    const rank = ({ stage, alarm }: Contact): number =>
      stage === "admitted" ? (alarm ? 1 : 0) : stage === "detached" ? 3 : 2;
    return this.contacts()
      .filter(
        (contact) => contact !== this.source && contact.id !== undefined && contact.member.probe.responsive,
      )
      .filter(({ behind }) => !behind)
      .filter(({ member }) => !member.leaving && !this.has(member, "stale") && !this.has(member, "draining"))
      .sort((a, b) => rank(a) - rank(b) || (a.name < b.name ? -1 : 1));
  }

  /** Cheap and without I/O, so that it can follow every change at once. `always` sends even an unchanged view. */
  decide(always = false): void {
    if (this.stopped) return;
    if (always) this.#lastView = "";
    this.#loops.guard("election", () => {
      const { source } = this;
      if (this.lone) this.source = this.members[0]?.contact;
      else if (this.record) this.#elect();
      else {
        this.source = this.incumbent?.signal.aborted ? undefined : this.incumbent;
        this.startWakeup.wake();
      }
      if (this.source !== source) for (const contact of this.contacts()) contact.wantSync();
      this.#serve();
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

  #keep(record: FleetRecord): void {
    const changed = JSON.stringify(record) !== JSON.stringify(this.record);
    this.record = record;
    if (!changed) return;
    for (const contact of this.contacts()) {
      contact.watchWakeup.wake();
      contact.drainWakeup.wake();
      if (contact.stage !== "admitted") contact.syncWakeup.wake();
    }
  }

  #elect(): void {
    let record = this.record!;
    const now = this.clock.nowMs();
    const present = new Map(
      this.contacts().flatMap((contact) => (contact.id ? [[contact.id, contact]] : [])),
    );
    for (const id of present.keys()) {
      this.#markedAbsent.delete(id);
      this.#deposed.delete(id);
    }
    // A node without links misses clients' declares. It is marked once, as another proxy may find it synced.
    for (const [id, contact] of this.home ? present : []) {
      if (contact.stage !== "detached" || contact.behind || id === record.home.node) continue;
      contact.behind = true;
      record = setMark(record, id, "stale", true);
    }
    if (present.size === this.members.length) this.blind = undefined;
    const { node, epoch } = record.home;
    if (this.#term?.epoch !== epoch || this.#term.node !== node) {
      this.#term = { epoch, node, movableAt: this.#deposed.has(node) ? Infinity : now + NEW_HOME_GRACE_MS };
    }
    const recorded = present.get(node);
    if (recorded) this.#term.movableAt = 0;
    this.source = has(record, node, "stale") ? undefined : recorded;

    // A home that is marked draining serves until another is up, which only two drains at once can cause.
    const [next] = this.successors();
    const handOver = this.source && has(record, node, "draining") && next?.stage === "admitted";
    if (next && (handOver || (!this.source && now >= this.#term.movableAt))) {
      if (!recorded) this.#deposed.add(node);
      record = moveHome(record, next.id!);
      this.#term = { ...record.home, movableAt: 0 };
      this.source = next;
    }

    for (const { id } of this.source ? record.nodes : []) {
      if (present.has(id) || this.#markedAbsent.has(id)) continue;
      this.#markedAbsent.add(id);
      record = setMark(record, id, "stale", true);
    }
    this.#keep(record);
    for (const [id, contact] of present) {
      if (contact.stage !== "admitted" || !has(record, id, "stale")) continue;
      contact.advance("demote", "another proxy found it behind the home");
      contact.wantSync();
    }
  }

  #serve(): void {
    const { source, home } = this;
    source?.advance("admit");
    if (source && !this.#open) {
      this.#openedAt ??= this.clock.nowMs();
      const late = this.clock.nowMs() - this.#openedAt > OPENING_MS;
      this.#open = late || this.contacts().every(({ tried, stage }) => tried || stage === "admitted");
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
    const promote = "`warren promote NODE` serves from NODE as it is";
    if (this.#term?.movableAt === Infinity) {
      return [`another proxy keeps the home on a node that this one cannot reach`, promote, ...down].join(
        "; ",
      );
    }
    const unfit = this.contacts().flatMap(({ name, member, id, trouble, behind }) => {
      if (trouble) return [];
      if (id === undefined) return [`node ${name} is new to the fleet`];
      if (behind || this.has(member, "stale")) return [`node ${name} is stale`];
      return this.has(member, "draining")
        ? [`node ${name} is drained, until \`warren undrain ${name}\``]
        : [];
    });
    return [...unfit, promote, ...down].join("; ");
  }

  #publish(): void {
    const view: FleetView = {
      home: this.home?.name,
      reason: this.reason,
      nodes: this.members.map((member) => ({
        name: member.name,
        id: this.tagOf(member),
        mode: this.mode(member),
        isNew: member.isNew,
        generation: member.probe.life,
        cluster: member.probe.cluster,
      })),
    };
    const text = JSON.stringify(view);
    if (text !== this.#lastView) this.traffic.setFleet(view);
    this.#lastView = text;
    this.#published();
  }
}
