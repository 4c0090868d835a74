import { z } from "zod";
import { fromText } from "../../amqp/text.ts";
import type { Topology } from "../../core/fleet-view.ts";
import { isOutsidersQueue, type QueueName, queueRoute } from "../../core/layout.ts";
import { Stamper } from "../../core/stamps/stamp.ts";
import { UserError } from "../../support/errors.ts";
import { queueKey } from "../../support/queue-key.ts";
import { abridge } from "../../support/text.ts";
import { type Arguments, translates } from "../../translation/dialect.ts";
import { itemKey, type Snapshot } from "../definitions/definitions.ts";
import { dialectOf, policyOf } from "../definitions/dialects.ts";
import { changeIn } from "../definitions/queue-change.ts";
import { topologyOf } from "../definitions/reader.ts";
import { drainCommand } from "../drain-progress.ts";
import { type Clock, sleep } from "../host.ts";
import type { FleetEvent } from "../journal.ts";
import { ByteChannel } from "../rabbit/byte-channel.ts";
import { countOverAmqp, firstExpires, type QueueDepth, readDepths } from "../rabbit/depths.ts";
import type { Contact, Member } from "../record/member.ts";
import type { Roster } from "../record/roster.ts";
import { findGroups, type GroupQueue, type Groups } from "./groups.ts";
import type { SharedLayout } from "./layout.ts";
import type { Note } from "./report.ts";
import { describeQueue, type Site } from "./site.ts";
import { Wanted } from "./wanted.ts";

/** Longer than a repair holds publishes back, and than the nodes of a starting proxy take to come up. */
const LOST_MS = 5000;
/** Under balancing, a temporary queue joins groups only once it has been there this long. */
const PASSING_MS = 30_000;
/** A proxy that freezes in mid-move gives back what it had fetched after two or three of these. */
const HEARTBEAT_S = 10;
/** How old the reads may be that let a group switch. */
const FRESH_MS = 2000;
const EVENTS = "moves.event";
const DETAILS_TOLD = 49;
const event = z.object({
  level: z.enum(["info", "warn", "error"]),
  name: z.string().optional(),
  message: z.string(),
  details: z.array(z.string()),
});
const NO_GROUPS = { groups: [], byRoute: new Map(), queues: new Map() };

export interface SiteOwner {
  layout(): SharedLayout;
  isBalancing(): boolean;
}

/** The real fleet, as moving sees it. */
export class RosterSite implements Site {
  readonly clock: Clock;
  readonly stamper: Stamper;
  readonly #roster: Roster;
  readonly #owner: SiteOwner;
  readonly #seen = new WeakMap<Member, { fitAtMs: number; presentAtMs: number }>();
  #temporarySince = new Map<string, number>();
  #found: { topology: Topology; elsewhere: string; groups: Groups; untilMs: number } | undefined;

  constructor(roster: Roster, owner: SiteOwner) {
    this.#roster = roster;
    this.#owner = owner;
    this.clock = roster.clock;
    this.stamper = new Stamper(`carried by ${roster.peers.self}`);
    // Only the mover sees a move happen, and people may be watching any proxy.
    roster.peers.answer(EVENTS, (body) => {
      const told = event.safeParse(body).data;
      if (told) roster.journal.note(told.level, told.name, told.message, told.details);
    });
  }

  nowMs(): number {
    return this.#roster.clock.nowMs();
  }

  sleep(ms: number): Promise<void> {
    return sleep(this.#roster.clock, ms);
  }

  /** Called often, so that it is known for how long a node has been away. */
  observe(member: Member): { fitAtMs: number; presentAtMs: number } {
    const [nowMs, fitness] = [this.nowMs(), this.#roster.fitness(member)];
    const seen = this.#seen.get(member) ?? { fitAtMs: nowMs, presentAtMs: nowMs };
    if (fitness === "up" || fitness === "blocked" || !this.#roster.home) seen.fitAtMs = nowMs;
    if (fitness !== "down" || !this.#roster.home) seen.presentAtMs = nowMs;
    this.#seen.set(member, seen);
    return seen;
  }

  wanted(): Wanted | undefined {
    const roster = this.#roster;
    if (!roster.home || roster.home !== roster.source) return undefined;
    const nodes = roster.members.map((member) => ({
      id: roster.tagOf(member),
      name: member.name,
      drained: roster.has(member, "draining"),
      serves: /up|blocked/.test(roster.fitness(member)),
      ready: roster.fitness(member) === "up" && !member.leaving,
      lost: this.nowMs() - this.observe(member).fitAtMs > LOST_MS,
    }));
    return new Wanted(this.#owner.layout(), nodes, roster.tagOf(roster.home.member));
  }

  isAbsent(node: string): boolean {
    const member = this.member(node);
    return !member || this.nowMs() - this.observe(member).presentAtMs > LOST_MS;
  }

  member(node: string): Member | undefined {
    return this.#roster.members.find((member) => this.#roster.tagOf(member) === node);
  }

  nameOf(node: string): string {
    return this.member(node)?.name ?? node;
  }

  async groups(ageMs: number): Promise<Groups> {
    const { source, reason } = this.#roster;
    if (ageMs === Infinity && this.#found) return this.#found.groups;
    if (!source) throw new UserError(`there is no home: ${reason}`);
    const snapshot = await source.reader.snapshot(this.nowMs() - ageMs);
    const topology = topologyOf(snapshot);
    const nowMs = this.nowMs();
    const { queues, bindings } = this.#outsidersElsewhere(snapshot);
    const elsewhere = JSON.stringify(bindings);
    if (
      this.#found?.topology !== topology ||
      this.#found.elsewhere !== elsewhere ||
      nowMs >= this.#found.untilMs
    ) {
      const since = new Map<string, number>();
      let untilMs = Infinity;
      const joins = (row: Topology["queues"][number], { autoDelete, expires }: GroupQueue): boolean => {
        if (!this.#owner.isBalancing() || !(autoDelete || expires || row.exclusive)) return true;
        const sinceMs = this.#temporarySince.get(queueKey(row)) ?? nowMs;
        since.set(queueKey(row), sinceMs);
        if (nowMs - sinceMs < PASSING_MS) untilMs = nowMs + PASSING_MS;
        return nowMs - sinceMs >= PASSING_MS;
      };
      const all = {
        ...topology,
        queues: [...topology.queues, ...queues],
        bindings: [...topology.bindings, ...bindings],
      };
      const governing = ({ vhost, name }: QueueName): Arguments | undefined => {
        const row = snapshot.queues.get(itemKey(vhost, name))?.row;
        return row && policyOf(snapshot, row);
      };
      const found = await findGroups(all, joins, () => this.sleep(0), governing);
      const groups = new Map(
        Array.from(snapshot.vhosts.values(), ({ row: { name } }) => [name, found.get(name) ?? NO_GROUPS]),
      );
      [this.#found, this.#temporarySince] = [{ topology, elsewhere, groups, untilMs }, since];
    }
    return this.#found.groups;
  }

  /** Outsiders' own queues that the home lacks, as those of a former home. */
  #outsidersElsewhere(home: Snapshot): Pick<Topology, "queues" | "bindings"> {
    const others = this.#roster.contacts().map(({ reader }) => topologyOf(reader.last));
    const isOne = (vhost: string, name: string): boolean =>
      isOutsidersQueue(name) && !home.queues.has(itemKey(vhost, name));
    return {
      queues: others.flatMap(({ queues }) => queues.filter(({ vhost, name }) => isOne(vhost, name))),
      bindings: others.flatMap(({ bindings }) =>
        bindings.filter(({ vhost, destination }) => isOne(vhost, destination)),
      ),
    };
  }

  async outsiders(node: string): ReturnType<Site["outsiders"]> {
    const contact = this.member(node)?.contact;
    if (!contact) return () => undefined;
    const { rows, shovelled } = await contact.outsiders.read(FRESH_MS);
    const consumed = new Set(
      rows.flatMap(({ vhost, queues }) => queues.map((name) => queueKey({ vhost, name }))),
    );
    // Such a shovel runs on every node, or moves as a feed.
    const passed = new Set(shovelled.map(queueKey));
    const wanted = this.wanted();
    return (queue) => {
      const row = contact.reader.last.queues.get(itemKey(queue.vhost, queue.name))?.row;
      const isOwn = isOutsidersQueue(queue.name) && (row?.["exclusive"] || row?.["auto_delete"]);
      const isHeld = consumed.has(queueKey(queue)) || (isOwn && !passed.has(queueKey(queue)));
      if (!isHeld || wanted?.isTold("leavesOutsiders", queue.vhost, node)) return undefined;
      return {
        note: `its group stays, since a client that bypasses Warren consumes ${describeQueue(queue)} on node ${contact.name}`,
        remedy: `disconnect that client, or run ${drainCommand(contact.name, wanted?.facts(node)?.drained ? undefined : queue.vhost, "--leave-outsiders")}`,
      };
    };
  }

  async count(node: string, asked: (queue: QueueName) => boolean): Promise<Map<string, QueueDepth>> {
    const { management, endpoint } = this.#contact(node);
    const depths = new Map(
      (await readDepths(management)).filter(asked).map((depth) => [queueKey(depth), depth]),
    );
    // A quorum queue's totals are seconds old. Asking renews `x-expires`, so a backlog that could expire is not asked about.
    const lagging = [...depths.values()].filter(
      (depth) =>
        depth.type === "quorum" &&
        (depth.counted || !depth.obstacle) &&
        !(depth.ready > 0 && this.queue(depth)?.expires),
    );
    for (const each of new Set(lagging.map((depth) => depth.vhost))) {
      const some = lagging.filter((depth) => depth.vhost === each);
      const counts = await countOverAmqp(
        endpoint,
        each,
        some.map(({ name }) => name),
      );
      for (const depth of some)
        depths.set(queueKey(depth), { ...depth, counted: true, ready: counts.get(depth.name)?.ready ?? 0 });
    }
    return depths;
  }

  async unconsumed(node: string, vhost: string, queues: readonly string[]): Promise<string[]> {
    const counts = await this.ask(node, vhost, queues);
    return queues.filter((name) => counts.get(name)?.consumers === 0);
  }

  async delayed(node: string, vhost: string, queues: readonly string[]): ReturnType<Site["delayed"]> {
    const delayed = new Map<string, Note>();
    const wanted = this.wanted();
    if (!wanted || wanted.isTold("carriesDelays", vhost, node)) return delayed;
    const { reader, management } = this.#contact(node);
    const note = {
      note: "its messages wait to be dead-lettered, and each keeps its own expiration",
      remedy: `wait, or run ${wanted.command(vhost, node, "--carry-delays")}, which starts their times again`,
    };
    for (const name of queues) {
      // A look at a quorum queue's first message would spend one of its deliveries.
      const isClassic = reader.last.queues.get(itemKey(vhost, name))?.row.type === "classic";
      if (
        isClassic &&
        this.queue({ vhost, name })?.deadLetters &&
        (await firstExpires(management, vhost, name))
      )
        delayed.set(name, note);
    }
    return delayed;
  }

  async ask(node: string, vhost: string, queues: readonly string[]): ReturnType<Site["ask"]> {
    return queues.length === 0 ? new Map() : countOverAmqp(this.#contact(node).endpoint, vhost, queues);
  }

  async changes(from: string, to: string): ReturnType<Site["changes"]> {
    const readers = [from, to].flatMap((node) => this.member(node)?.contact?.reader ?? []);
    const [ours, theirs] = readers.map(({ last }) => dialectOf(last));
    // Sync has given them the same policies, and brokers that are alike make the same of those.
    if (!ours || !theirs || (ours.broker.version === theirs.broker.version && !translates(theirs, ours)))
      return () => undefined;
    const [before, after] = await Promise.all(readers.map((each) => each.snapshot(this.nowMs() - FRESH_MS)));
    return (queue) => {
      const change = changeIn(itemKey(queue.vhost, queue.name), before!, after!);
      const note = `its group stays, since for ${describeQueue(queue)} node ${this.nameOf(to)} ${change?.what}`;
      return change && { note, remedy: change.remedy };
    };
  }

  mayHold(node: string, queues: readonly QueueName[]): boolean {
    const id = this.#contact(node).id!;
    const noted = queues.map(({ vhost, name }) =>
      this.#roster.mayHold(id, fromText(vhost), queueRoute(fromText(name))),
    );
    return !noted.includes(false);
  }

  connect(node: string): ByteChannel {
    const { endpoint, signal } = this.#contact(node);
    return new ByteChannel(endpoint, { purpose: "move", signal, heartbeatS: HEARTBEAT_S });
  }

  note(level: FleetEvent["level"], node: string | undefined, message: string, details?: string[]): void {
    const name = node && this.nameOf(node);
    this.#roster.journal.note(level, name, message, details);
    this.#roster.peers.announce(EVENTS, {
      level,
      name,
      message,
      details: abridge(details ?? [], DETAILS_TOLD),
    });
  }

  queue({ vhost, name }: QueueName): GroupQueue | undefined {
    return this.#found?.groups.get(vhost)?.queues.get(name);
  }

  #contact(node: string): Contact {
    const contact = this.member(node)?.contact;
    if (!contact) throw new UserError(`node ${this.nameOf(node)} is down`);
    return contact;
  }
}
