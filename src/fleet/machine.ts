/** Runs the state machine: gives it the probes and the clock, keeps each node's loops going, and carries out its effects. */

import type { Config, NodeConfig } from "../config/config.ts";
import { UserError } from "../support/errors.ts";
import { dialectOf } from "./definitions/dialects.ts";
import { topologyOf } from "./definitions/reader.ts";
import { BEAT_MS, type FleetHost } from "./host.ts";
import type { Journal } from "./journal.ts";
import type { Loops } from "./loops.ts";
import { Drainer } from "./move/drain.ts";
import { Moves } from "./move/moves.ts";
import { Peers } from "./peers/peers.ts";
import { BrokerNews } from "./rabbit/broker-news.ts";
import { Probe } from "./rabbit/probe.ts";
import { announce, answerFences, settleFence, writeShared, writeVersions } from "./record/fencing.ts";
import { Starter } from "./record/founding.ts";
import { exchange, storeShared } from "./record/keeper.ts";
import { Contact, Member } from "./record/member.ts";
import { Roster } from "./record/roster.ts";
import { Watcher } from "./record/watch.ts";
import { whyFenced } from "./state/admission.ts";
import type { Effect } from "./state/effects.ts";
import { stateOf } from "./state/shown.ts";
import { Streams } from "./streams.ts";
import { Joiner } from "./sync/join.ts";
import { answerRefusals } from "./sync/newcomer.ts";
import { Replayer } from "./sync/replay.ts";
import type { Traffic } from "./traffic.ts";
import { Wakeup } from "./wakeup.ts";

const CLOCK_MS = 200;
const SYNC_EVERY_MS = 5000;
/** Reading definitions may take up only one part in this many of a broker's time. */
export const READ_COST_SHARE = 25;
const LONGEST_SYNC_GAP_MS = 60_000;
/** The proxy that compares for all may be cut off from a node's API, so the others look now and then. */
const ROUNDS_PER_OWN_SYNC = 6;

/** The time between two reads of a node that each take this long. */
function gapAfter(costMs: number): number {
  return Math.min(Math.max(SYNC_EVERY_MS, READ_COST_SHARE * costMs), LONGEST_SYNC_GAP_MS);
}

export interface MachineOptions {
  readonly host: FleetHost;
  readonly nodes: readonly NodeConfig[];
  readonly health: Config["health"];
  readonly traffic: Traffic;
  readonly isSidecar?: boolean | undefined;
}

export class Machine {
  readonly roster: Roster;
  readonly streams: Streams;
  readonly moves: Moves;
  readonly #loops: Loops;
  readonly #startWakeup: Wakeup;
  readonly #abort = new AbortController();
  readonly #brokerNews = new BrokerNews();
  readonly #logged = new WeakMap<Member, string>();
  #hasSeveral = false;
  #syncedAt: number;
  #tickedAt: number;
  #rounds = 1;

  constructor(
    { host, nodes, health, traffic, isSidecar = false }: MachineOptions,
    journal: Journal,
    loops: Loops,
  ) {
    const cannotAnswer = (topic: string, err: unknown): void =>
      journal.log.error({ topic, err }, "cannot answer a peer");
    const peers = new Peers(host.randomId(), host.clock, cannotAnswer, isSidecar);
    const carryOut = (effect: Effect): void => this.#carryOut(effect);
    this.roster = new Roster({ host, peers, traffic, journal, loops, carryOut }, health, nodes.length === 1);
    this.roster.shared.onChange(() => this.#sharedChanged());
    answerFences(this.roster);
    answerRefusals(this.roster);
    this.streams = new Streams(this.roster);
    this.moves = new Moves(this.roster);
    this.#loops = loops;
    this.#startWakeup = new Wakeup(host.clock);
    this.#syncedAt = this.#tickedAt = host.clock.nowMs();
  }

  /** Starts with the first list of nodes. Resolves once those that have left it are let go. */
  async configure(nodes: readonly NodeConfig[], health: Config["health"]): Promise<void> {
    const { roster } = this;
    const before = roster.members;
    const members = nodes.map(
      (config) => before.find(({ name }) => name === config.name) ?? this.#newMember(config),
    );
    roster.report({ kind: "configured", members, health });
    const ending = before.flatMap((member) => (members.includes(member) ? [] : member.probe.stop()));
    for (const [index, { probe, config }] of members.entries()) {
      probe.setLone(roster.lone);
      if (config !== nodes[index]) ending.push(probe.reconfigure(nodes[index]!));
      if (before.length > 0) probe.tryLogin();
    }
    if (!roster.lone && !this.#hasSeveral) this.#startForSeveral();
    if (before.length === 0)
      this.#loops.run({ name: "clock", signal: this.#abort.signal, turn: async () => this.#tick() });
    await Promise.all(ending);
  }

  async stop(): Promise<void> {
    const { roster } = this;
    this.#abort.abort();
    await this.moves.stopped();
    roster.report({ kind: "stopping" });
    await writeVersions(roster);
    await roster.peers.leave();
    for (const member of roster.members) roster.report({ kind: "failed", member });
    await Promise.all(roster.members.map(({ probe }) => probe.stop()));
  }

  #carryOut(effect: Effect): void {
    const { roster } = this;
    const contact = ("contact" in effect && effect.contact) as Contact;
    switch (effect.kind) {
      case "view":
        return roster.traffic.setFleet(effect.view);
      case "lease":
        roster.traffic.setLease(effect.untilMs);
        this.streams.follow();
        return this.#logStates();
      case "note":
        return roster.journal.note(effect.level, effect.node, effect.message, effect.details);
      case "wake":
        return contact.wakeups[effect.loop].wake();
      case "compare":
        return contact.comparisons.want();
      case "end":
        return contact.end();
      case "start":
        return this.#startWakeup.wake();
      case "settle":
        return settleFence(roster, effect.held);
      case "announce":
        return announce(roster, effect.rows);
      case "store":
        return void writeShared(roster).then(() => {
          roster.report({ kind: "holdings stored", noted: effect.noted });
          roster.traffic.wakeClients();
        });
    }
  }

  /** One node alone needs no record, replay or move, so none of that runs. */
  #startForSeveral(): void {
    const { signal } = this.#abort;
    const starter = new Starter(this.roster);
    this.#hasSeveral = true;
    this.#loops.run({ name: "start", signal, wakeup: this.#startWakeup, turn: () => starter.turn() });
    this.moves.start(this.#loops, signal);
    for (const contact of this.roster.contacts()) this.#startAmongSeveral(contact);
  }

  #startAmongSeveral(contact: Contact): void {
    this.#run(contact, "replay", new Replayer(this.roster, contact));
    this.#run(contact, "drain", new Drainer(this.roster, this.moves, contact));
  }

  #run(contact: Contact, name: keyof Contact["wakeups"], loop: { turn(): Promise<number> }): void {
    const { name: node, signal, wakeups } = contact;
    queueMicrotask(() =>
      this.#loops.run({ name, node, signal, wakeup: wakeups[name], turn: () => loop.turn() }),
    );
  }

  #newMember(config: NodeConfig): Member {
    const { roster } = this;
    const downAfterMs = (): number => roster.health.downAfterMs;
    const member: Member = new Member(
      roster.host,
      new Probe(roster.host, config, downAfterMs, () => this.#probed(member)),
    );
    if (this.#abort.signal.aborted) void member.probe.stop();
    return member;
  }

  #probed(member: Member): void {
    const { roster } = this;
    const { alive, life } = member.probe;
    // A node that restarted unseen has been away like any other.
    if (member.contact && (!alive || member.contact.life !== life)) roster.report({ kind: "failed", member });
    const isNew = alive && !member.contact;
    const contact = isNew ? this.#newContact(member) : member.contact;
    contact?.follow();
    roster.report(isNew ? { kind: "answered", contact: contact! } : { kind: "look" });
  }

  #newContact(member: Member): Contact {
    const { roster } = this;
    const { traffic, peers } = roster;
    const node = member.name;
    const contact: Contact = new Contact(member, {
      peers,
      runMailbox: (mailbox, signal) =>
        this.#loops.run({ name: "peers", node, signal, turn: () => mailbox.turn(signal) }),
      definitionsRead: (definitions, ageMs) => {
        roster.report({ kind: "definitions read", contact, definitions, ageMs });
        traffic.setDialect(node, dialectOf(definitions));
        if (roster.source !== contact) return;
        const topology = topologyOf(definitions);
        traffic.setTopology(topology, ageMs);
        this.streams.homeRead(topology, ageMs);
      },
      outsidersRead: () => {
        const rows = roster.contacts().flatMap(({ outsiders }) => outsiders.last.rows);
        traffic.setConsumedOutside(
          rows.flatMap(({ vhost, queues }) => queues.map((name) => ({ vhost, name }))),
        );
      },
      exchange: () => exchange(roster, contact),
      storeShared: () => storeShared(roster, contact),
    });
    this.#run(contact, "record", new Watcher(roster, contact));
    this.#run(contact, "sync", new Joiner(roster, contact));
    if (this.#hasSeveral) this.#startAmongSeveral(contact);
    this.#loops.run({
      name: "outsiders",
      node,
      signal: contact.signal,
      turn: () => this.#listOutsiders(contact),
    });
    return contact;
  }

  async #listOutsiders({ outsiders, host: { clock } }: Contact): Promise<number> {
    const beganMs = clock.nowMs();
    // An API that fails is reported by those who cannot do without it.
    await outsiders.read(0).catch((error: unknown) => {
      if (!(error instanceof UserError)) throw error;
    });
    return gapAfter(clock.nowMs() - beganMs);
  }

  #sharedChanged(): void {
    const { roster } = this;
    roster.report({ kind: "look" });
    for (const contact of roster.contacts()) {
      // A failure shows at the next exchange.
      if (!contact.trouble) contact.storeShared().catch(() => {});
      if (contact.stage !== "admitted" && contact.id && !whyFenced(roster, contact))
        contact.wakeups.sync.wake();
    }
  }

  #tick(): number {
    const { roster } = this;
    const { peers, clock, host, shared } = roster;
    const now = clock.nowMs();
    const elapsedMs = Math.min(now - this.#tickedAt, 2 * CLOCK_MS + (host.rest?.isResting ? BEAT_MS : 0));
    this.#tickedAt = now;
    peers.tick(elapsedMs);
    const stored = roster.contacts().flatMap(({ id, store }) => (store.isAt(shared) ? [id] : []));
    roster.report({ kind: "tick", elapsedMs, stored });
    if (roster.lone || now - this.#syncedAt < gapAfter(roster.source?.reader.costMs ?? 0)) return CLOCK_MS;
    this.#syncedAt = now;
    // One proxy compares for all, and a difference that it finds fences the node for all. Each reads the home.
    const isDue =
      peers.present().every((peer) => peer > peers.self) || this.#rounds % ROUNDS_PER_OWN_SYNC === 0;
    this.#rounds++;
    // They all ask at one time, and so share one read of the home.
    for (const contact of roster.contacts())
      if (isDue || contact === roster.source || contact.stage !== "admitted") contact.comparisons.want(now);
    return CLOCK_MS;
  }

  #logStates(): void {
    const { members, journal } = this.roster;
    for (const member of members) {
      const { state, reason } = stateOf(this.roster, member);
      this.#brokerNews.report(journal, member.name, member.probe);
      if (member.probe.alive === undefined || this.#logged.get(member) === state + reason) continue;
      this.#logged.set(member, state + reason);
      journal.state(member.name, state, reason);
    }
  }
}
