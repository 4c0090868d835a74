/** The fleet as this proxy knows it, and the questions that can be asked of that. Only `step` changes it. */

import type { Config } from "../../config/config.ts";
import type { NodeMode } from "../../core/fleet-view.ts";
import { UserError } from "../../support/errors.ts";
import type { Item, Snapshot } from "../definitions/definitions.ts";
import type { Clock } from "../host.ts";
import { type Presence, Registry } from "../peers/registry.ts";
import { Shared, type Table } from "../peers/shared.ts";
import { mayHoldMessages } from "../rabbit/depths.ts";
import type { Traffic } from "../traffic.ts";
import type { Effect, Held, Noted } from "./effects.ts";
import { expires, Fences, type Holding, keyOfHolding } from "./fences.ts";
import { Lease } from "./lease.ts";
import { type ContactState, hashId, type MemberState } from "./node.ts";
import { entryOf, type FleetRecord, has, hasJoined, type MarkName } from "./record.ts";

/** For how long a removal from the shared values is kept after every node has it. */
export const REMEMBER_MS = 10 * 60_000;

/** All that the machine reads beside its state and its nodes' probes. */
export interface World {
  readonly clock: Pick<Clock, "nowMs" | "wallMs">;
  readonly peers: Presence;
  readonly traffic: Pick<Traffic, "owesRemoval" | "reaches">;
}

/** What the layout of moves says. */
export interface Moving {
  isHandingOver(tag: string): boolean;
  isDraining(vhost: string): boolean;
}

type ContactOf<Member extends MemberState> = NonNullable<Member["contact"]>;

export class FleetState<Member extends MemberState = MemberState> {
  readonly clock: World["clock"];
  readonly peers: World["peers"];
  readonly traffic: World["traffic"];
  /** Those of the step that is under way. */
  readonly effects: Effect[] = [];

  members: readonly Member[] = [];
  health: Config["health"];
  /** A fleet of one node, which has no record, election, fence or sync. */
  lone: boolean;
  /** The lone node of a fleet that has just grown. It serves on until there is a record. */
  incumbent: ContactOf<Member> | undefined;
  stopped = false;
  moving: Moving = { isHandingOver: () => false, isDraining: () => false };

  /** Undefined until this proxy has started or founded the fleet. */
  record: FleetRecord | undefined;
  /** Why there is no record yet. */
  startReason = "waiting for the nodes to answer";
  /** This proxy started without hearing from every node, so one may yet return with a later history. */
  blind: { definitions?: Snapshot } | undefined;

  /** The recorded home, and from when this proxy may move it for being out of reach. */
  term: { epoch: number; node: string; movableAt: number } | undefined;
  /** Ids that were marked stale for their present absence. Marking again would fight a proxy that sees them. */
  readonly markedAbsent = new Set<string>();
  /** Ids that this proxy moved the home away from and has not reached since. */
  readonly leftHomes = new Set<string>();
  /** The recorded home, if it is here and fit. Sync copies from it. */
  source: ContactOf<Member> | undefined;
  /** Where the core sends publishes. It is the source, once clients are attached to that. */
  home: ContactOf<Member> | undefined;
  /** Why there is no home. */
  reason = this.startReason;
  /** Since when the nodes of a starting proxy have been given time to come up together, and whether that is over. */
  opening: { sinceMs: number; isOver: boolean } | undefined;
  lastView = "";
  /** As last read from any home. */
  homeDefinitions: Snapshot | undefined;
  /** The time of day at which that read began. */
  homeReadAtMs = 0;
  /** What this proxy last wrote and some node still owes, by `keyOfDefinition`. The home may die with the only other copy. */
  readonly owedItems = new Map<string, Item>();
  /** Rises when the definitions may have changed. */
  changeCount = 0;
  /** The keys of declares that were made lately, whose repeats are no change. */
  readonly declared = new Set<string>();

  readonly lease: Lease;
  /** This proxy's held fences, by node. */
  readonly held = new Map<string, Held>();
  /** Why a node that is sent changes is fenced all the same, for each piece of work that needs it so. */
  readonly holds = new Map<string, readonly string[]>();
  /** The peers whose config has one node, so that they send the others nothing. */
  lonePeers: ReadonlySet<string> = new Set();
  /** What this proxy has written down that each node may hold, by node and `keyOfHolding`. */
  readonly noted = new Map<string, Map<string, Noted>>();

  readonly shared: Shared;
  readonly registry: Registry;
  readonly fences = new Map<string, Fences>();
  /** Former homes that may hold direct edits. `by` names the only proxy that can tell which. */
  readonly deposed: Table<{ readonly epoch: number; readonly by?: string }>;
  /** For each former home, the epoch up to which its direct edits have been carried forward. */
  readonly carried: Table<number>;
  /** The digests of what was lately written or removed through a proxy. All are removals, which are forgotten in time. */
  readonly written: Table<never>;
  /** When old removals are next taken off the shared values. */
  forgetsAtMs: number;

  constructor({ clock, peers, traffic }: World, health: Config["health"], lone: boolean) {
    this.clock = clock;
    this.peers = peers;
    this.traffic = traffic;
    this.health = health;
    this.lone = lone;
    this.forgetsAtMs = clock.nowMs() + REMEMBER_MS;
    this.lease = new Lease(clock);
    this.shared = new Shared(clock, expires);
    this.registry = new Registry(this.shared, peers);
    this.deposed = this.shared.table("deposed");
    this.carried = this.shared.table("carried");
    this.written = this.shared.table("written");
  }

  member(name: string): Member {
    const member = this.members.find((other) => other.name === name);
    if (member) return member;
    const names = this.members.map((other) => other.name).join(", ");
    throw new UserError(`no node is named ${JSON.stringify(name)}; the nodes are ${names}`);
  }

  contacts(): ContactOf<Member>[] {
    return this.members.map(({ contact }) => contact).filter((contact) => contact !== undefined);
  }

  /** The id of a node that may be down, and may have been since before this proxy started. */
  idOf(member: MemberState): string | undefined {
    if (member.contact?.found) return member.contact.id;
    const taken = (id: string): boolean => this.members.some(({ lastId }) => lastId === id);
    return (
      member.lastId ?? this.record?.nodes.findLast((e) => e.tag === member.defaultTag && !taken(e.id))?.id
    );
  }

  /** The id that the core knows the node by. */
  tagOf(member: MemberState): string {
    const recorded = ({ lastId }: MemberState): string | undefined =>
      this.record && lastId !== undefined ? entryOf(this.record, lastId)?.tag : undefined;
    const tag = recorded(member);
    const owner = this.members.find((other) => recorded(other) === (tag ?? member.defaultTag));
    return !owner || owner === member
      ? (tag ?? member.defaultTag)
      : hashId(`${member.name} ${member.lastId}`);
  }

  /** A node whose id is not known here may be any that the record has and no other node accounts for. */
  ownIds(): string[] {
    const idOf = (member: MemberState): string | undefined =>
      member.contact?.id ?? member.lastId ?? this.idOf(member);
    const ids = this.members.map(idOf).filter((id) => id !== undefined);
    if (this.members.every((member) => member.contact?.found || member.isNew || idOf(member))) return ids;
    const newest = new Map(this.record!.nodes.map(({ tag, id }) => [tag, id]));
    return [...new Set([...ids, ...newest.values()])];
  }

  /** The nodes that must get every change: those in any proxy's config. */
  targets(): string[] {
    return [...new Set([...this.ownIds(), ...this.registry.nodes()])];
  }

  has(member: MemberState, mark: MarkName): boolean {
    const id = this.idOf(member);
    return this.record !== undefined && id !== undefined && has(this.record, id, mark);
  }

  /** It may lack a change, so it takes no publishes and cannot become the home. Sync mends that. */
  isBehind(id: string): boolean {
    return has(this.record!, id, "stale") || this.fencesOf(id).isFenced;
  }

  /** It may have changes that the home lacks. Nothing is removed from it until it is found alike or an operator chooses. */
  isForked({ member, id }: ContactState): boolean {
    return this.has(member, "diverged") || this.deposed.live.has(id ?? "");
  }

  /** An operator has drained it, and it was last seen to hold nothing. */
  isDrained(member: MemberState): boolean {
    const { contact, depths } = member;
    if (!this.has(member, "draining")) return false;
    return contact ? contact.progress?.drained === true : !depths?.queues.some(mayHoldMessages);
  }

  /** A drained node goes on serving until it has handed its publishes over. */
  mode(member: MemberState): NodeMode {
    const fitness = this.fitness(member);
    if (fitness === "down" || member.contact === this.home) return fitness;
    const isDrained = this.has(member, "draining") && !this.moving.isHandingOver(this.tagOf(member));
    return member.leaving || isDrained ? "draining" : fitness;
  }

  /** Its mode, whatever an operator wants of it. */
  fitness({ contact }: MemberState): NodeMode {
    if (!contact || contact.stage === "detached") return "down";
    if (contact.stage !== "admitted") return "joining";
    return contact.alarm ? "blocked" : "up";
  }

  fencesOf(id: string): Fences {
    if (!this.fences.has(id)) this.fences.set(id, new Fences(this.shared, id));
    return this.fences.get(id)!;
  }

  /** Whether every proxy that is not apart already keeps publishes from the node, and will until this one says. */
  isObeyed(id: string): boolean {
    return this.held.get(id)?.obeyedAtMs !== undefined;
  }

  /** Why the node's fence cannot be lifted yet. */
  whyHeld(id: string): string | undefined {
    const { registry, peers } = this;
    const { fences } = this.fencesOf(id);
    const own = fences.get(peers.self);
    if (own?.held) return own.why;
    const other = [...fences.live].find(([proxy, { value }]) => value!.held && registry.has(proxy));
    if (other) return `another proxy has fenced it: ${other[1].value!.why}`;
    return this.peersWithOneNode().length > 0 ? "another proxy has only one node in its config" : undefined;
  }

  peersWithOneNode(): string[] {
    return this.peers.present().filter((proxy) => !this.registry.has(proxy) && this.lonePeers.has(proxy));
  }

  /** If not, this proxy was stalled, and others may have fenced or admitted a node without it. */
  hasLease(): boolean {
    return this.clock.nowMs() < this.lease.untilMs(this.contacts());
  }

  /** Of all proxies. A node of which nothing is written down may hold anything. */
  holdingsOf(id: string): Holding[] {
    const { live } = this.fencesOf(id).holds;
    if (live.size > 0) return [...live.values()].flatMap(({ value }) => value!);
    return hasJoined(this.record!, id) ? [[]] : [];
  }

  /** This proxy's own note of it. A row that has gone was given up, or taken over while this proxy was stalled. */
  noteOf(id: string, holding: Holding): Readonly<Noted> | undefined {
    const isKept = this.fencesOf(id).holds.live.has(this.peers.self);
    return isKept ? this.noted.get(id)?.get(keyOfHolding(holding)) : undefined;
  }
}
