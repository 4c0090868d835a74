/** This proxy's own fences, and the wait after which every proxy that is not apart obeys one. */

import { UserError } from "../../support/errors.ts";
import type { Snapshot } from "../definitions/definitions.ts";
import { LEASE_MS } from "../peers/registry.ts";
import type { Row } from "../peers/shared.ts";
import { within } from "../wakeup.ts";
import { exchange, hearRecord, storeShared } from "./keeper.ts";
import type { Contact, Member } from "./member.ts";
import { type FleetRecord, setMark } from "./record.ts";
import type { Roster } from "./roster.ts";
import { renewVersion } from "./versions.ts";

const TOPIC = "fences";
/** For the nodes that answer to take a write. */
const WRITE_MS = 1000;
/** A lease may have begun this long before the clock here said so. */
const LEASE_MARGIN_MS = 50;

interface News {
  readonly record: FleetRecord | undefined;
  readonly rows: readonly Row[];
  /** The proxy has a home. */
  readonly serves: boolean;
  readonly isLone?: boolean;
}

interface Held {
  readonly done: Promise<unknown>;
  obeyedAtMs?: number;
  /** The home's, first read after that. The node has had no publish for a queue that came later. */
  definitions?: Snapshot;
}

export class Fencing {
  readonly #roster: Roster;
  /** Why a node that is sent changes is fenced all the same, for each piece of work that needs it so. */
  readonly #holds = new Map<string, string[]>();
  /** This proxy's held fences, each with the wait for the others to obey it. */
  readonly #held = new Map<string, Held>();

  /** Those whose config has one node, so that they send the others nothing. */
  #lonePeers = new Set<string>();

  constructor(roster: Roster) {
    this.#roster = roster;
    roster.peers.answer<News>(TOPIC, (news) => {
      this.#hear(news);
      return this.#news();
    });
  }

  /** The nodes that must get every change: those in any proxy's config. */
  targets(): string[] {
    return [...new Set([...this.#ownNodes(), ...this.#roster.registry.nodes()])];
  }

  /** Whether every proxy that is not apart already keeps publishes from the node, and will until this one says. */
  isObeyed(id: string): boolean {
    return this.#held.get(id)?.obeyedAtMs !== undefined;
  }

  /** The home's definitions from when the node had just been fenced, if they are known. */
  definitionsAtFence(id: string): Snapshot | undefined {
    return this.#held.get(id)?.definitions;
  }

  homeRead(definitions: Snapshot, beganAtMs: number): void {
    for (const held of this.#held.values())
      if (beganAtMs >= (held.obeyedAtMs ?? Infinity)) held.definitions ??= definitions;
  }

  /** Why the node's fence cannot be lifted yet. */
  whyHeld(id: string): string | undefined {
    const { registry, peers } = this.#roster;
    const { fences } = this.#roster.fencesOf(id);
    const own = fences.get(peers.self);
    if (own?.held) return own.why;
    const other = [...fences.live].find(([proxy, { value }]) => value!.held && registry.has(proxy));
    if (other) return `another proxy has fenced it: ${other[1].value!.why}`;
    const isLone = (proxy: string): boolean => !registry.has(proxy) && this.#lonePeers.has(proxy);
    return peers.present().some(isLone) ? "another proxy has only one node in its config" : undefined;
  }

  /** Fences the nodes, and lets nobody lift that before the work has ended. The work is told when all obey. */
  async whileFenced<T>(
    ids: readonly string[],
    why: string,
    work: (obeyed: Promise<unknown>) => Promise<T>,
  ): Promise<T> {
    for (const id of ids) this.#holds.set(id, [...(this.#holds.get(id) ?? []), why]);
    try {
      // The core may be the caller, and must not be called back before it has returned.
      await Promise.resolve();
      this.#roster.decide();
      const obeyed = Promise.all(ids.map(async (id) => this.#held.get(id)?.done));
      return await work(obeyed);
    } finally {
      for (const id of ids)
        if (this.#holds.get(id)!.length === 1) this.#holds.delete(id);
        else this.#holds.get(id)!.pop();
      this.#roster.decide();
    }
  }

  /** Resolves once the nodes that answer have the shared values as they are now. */
  async write(then?: (contact: Contact) => Promise<unknown>): Promise<void> {
    const roster = this.#roster;
    const writes = roster.contacts().map(async (contact) => {
      const written = storeShared(roster, contact).then(
        () => then?.(contact),
        () => {},
      );
      // One that has only just begun to answer counts, and one that has long been slow does not.
      if (!contact.trouble && !contact.isSlow && contact.member.probe.responsive) await written;
    });
    await within(roster.clock, Promise.all(writes), WRITE_MS);
  }

  /** Tells the peers at once, which covers one that will lose the nodes these rows are written to. */
  announce(rows: readonly Row[]): void {
    if (rows.length > 0) this.#roster.peers.announce(TOPIC, { record: undefined, rows, serves: true });
  }

  /**
   * Resolves once every proxy that is not apart has this one's fences, or has no lease. The
   * result says whether another proxy has a home.
   */
  async settle(): Promise<{ othersServe: boolean }> {
    const roster = this.#roster;
    const { peers, registry } = roster;
    // A proxy registers before it reads, and this one reads after it writes, so one of them sees the other.
    await this.write((contact) => exchange(roster, contact));
    const { answers } = await peers.ask<News>(
      TOPIC,
      this.#news(),
      LEASE_MS + LEASE_MARGIN_MS,
      registry.others(),
    );
    for (const news of answers.values()) this.#hear(news);
    this.#lonePeers = new Set([...answers].flatMap(([peer, { isLone }]) => (isLone ? peer : [])));
    return { othersServe: [...answers.values()].some(({ serves }) => serves) };
  }

  /** Throws unless this proxy may still write to a node that it has fenced. */
  checkLease(): void {
    const roster = this.#roster;
    if (roster.clock.nowMs() >= roster.lease.untilMs(roster.contacts()))
      throw new UserError("this proxy was stalled");
  }

  /** Before an election. */
  prepare(): void {
    // The others may have lifted this proxy's fences.
    if (this.#roster.registry.register(this.#ownNodes())) this.#held.clear();
  }

  /** After an election: holds a fence on each node that this proxy's clients go without. */
  update(): void {
    const roster = this.#roster;
    const { self } = roster.peers;
    const targets = this.targets();
    for (const id of new Set([...targets, ...this.#held.keys()])) {
      const { fences } = roster.fencesOf(id);
      const own = fences.get(self);
      const why =
        this.#holds.get(id)?.[0] ?? (targets.includes(id) ? this.#whyWithout(id, own?.held) : undefined);
      if (why === undefined) {
        this.#held.delete(id);
        if (own?.held) fences.set(self, { held: false, why: own.why });
      } else if (!own?.held || !this.#held.has(id)) this.#hold(id, why);
      else if (own.why !== why) fences.set(self, { held: true, why });
    }
  }

  /** Resolves once a copy of a node's disk from before the changes so far would show as old. Polls do that a second later. */
  async writeVersions(): Promise<void> {
    await this.write((contact) => renewVersion(this.#roster, contact).catch(() => {}));
    await this.write();
  }

  /** On the way out: nobody need wait for this proxy, and its fences may be lifted. */
  async leave(): Promise<void> {
    this.#roster.registry.leave();
    await this.writeVersions();
  }

  #hold(id: string, why: string): void {
    const roster = this.#roster;
    roster.fencesOf(id).fences.set(roster.peers.self, { held: true, why });
    // A proxy that starts, or is of the first release, goes by the record.
    if (id !== roster.record!.home.node) roster.keep(setMark(roster.record!, id, "stale", true));
    const held: Held = { done: Promise.resolve().then(() => this.settle()) };
    void held.done.then(() => roster.source?.wantSync((held.obeyedAtMs = roster.clock.nowMs())));
    this.#held.set(id, held);
  }

  #whyWithout(id: string, wasHeld = false): string | undefined {
    const { source, home, traffic } = this.#roster;
    const contact = this.#roster.contacts().find((each) => each.id === id);
    if (!source || contact === source) return undefined;
    if (!contact) return "that proxy cannot reach it";
    // A starting proxy has no clients yet.
    if (contact.stage === "detached") return home || wasHeld ? "its clients have no links to it" : undefined;
    if (contact.isSlow) return "it answers far later than the home";
    if (this.#roster.isDrained(contact.member)) return "no change waited for it while it was drained";
    // Under an alarm a broker runs what a link had sent, even one that is gone, once the alarm clears.
    contact.owesRemoval =
      traffic.owesRemoval(contact.name) || (contact.owesRemoval && contact.alarm !== undefined);
    return contact.owesRemoval ? "it has yet to answer an unbind or a delete" : undefined;
  }

  /** A node whose id is not known here may be any that the record has and no other node accounts for. */
  #ownNodes(): string[] {
    const roster = this.#roster;
    const idOf = (member: Member): string | undefined =>
      member.contact?.id ?? member.lastId ?? roster.idOf(member);
    const ids = roster.members.flatMap((member) => idOf(member) ?? []);
    if (roster.members.every((member) => member.contact?.found || member.isNew || idOf(member))) return ids;
    const newest = new Map(roster.record!.nodes.map(({ tag, id }) => [tag, id]));
    return [...new Set([...ids, ...newest.values()])];
  }

  #news(): News {
    const roster = this.#roster;
    const { self } = roster.peers;
    const own = (roster.record ? this.targets() : []).flatMap((id): Row[] => {
      const { fences, holds } = roster.fencesOf(id);
      return [fences, holds].flatMap(({ name, all }): Row[] =>
        all.has(self) ? [[name, self, all.get(self)!]] : [],
      );
    });
    const registration = roster.registry.own ? [roster.registry.own] : [];
    return {
      record: roster.record,
      rows: [...registration, ...own],
      serves: !roster.lone && roster.source !== undefined,
      isLone: roster.lone,
    };
  }

  #hear({ record, rows }: News): void {
    const roster = this.#roster;
    if (!roster.record || (record && record.fleet !== roster.record.fleet)) return;
    roster.shared.merge(rows);
    if (record) hearRecord(roster, record);
    roster.decide();
  }
}
