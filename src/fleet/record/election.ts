/** Which node is the home. It runs after every change, without I/O. */

import type { Contact } from "./member.ts";
import { has, moveHome, setMark } from "./record.ts";
import type { Roster } from "./roster.ts";

/** A home that another proxy chose gets this long to answer this one, which may be about to redial. */
const NEW_HOME_GRACE_MS = 1000;
/** Moving the home reorders messages, so it must be this many times later than a slow node. */
const SLOW_HOME_FACTOR = 5;

const PROMOTE = "`warren promote NODE` serves from NODE as it is";

export class Election {
  readonly #roster: Roster;
  /** Ids that were marked stale for their present absence. Marking again would fight a proxy that sees them. */
  readonly #markedAbsent = new Set<string>();
  /** Ids that this proxy moved the home away from and has not reached since. */
  readonly #left = new Set<string>();
  /** The recorded home, and from when this proxy may move it for being out of reach. */
  #term: { epoch: number; node: string; movableAt: number } | undefined;

  constructor(roster: Roster) {
    this.#roster = roster;
  }

  /** The recorded home has had its chance to answer. */
  get isOpen(): boolean {
    const { movableAt = Infinity } = this.#term ?? {};
    return (
      this.#roster.clock.nowMs() >= movableAt || (movableAt === Infinity && this.#roster.registry.isAlone)
    );
  }

  /** The home in the record as it is now needs no time to answer. */
  accept(): void {
    this.#term = { ...this.#roster.record!.home, movableAt: 0 };
  }

  /** The nodes that could be the home, best first: those that are up, by name. */
  successors(): Contact[] {
    return this.#candidates().filter(({ member }) => !this.#roster.has(member, "draining"));
  }

  /** With those that are being drained. One that is drained is fenced, since it may be switched off at any time. */
  #candidates(): Contact[] {
    const roster = this.#roster;
    const rank = ({ stage, alarm }: Contact): number =>
      stage === "admitted" ? (alarm ? 1 : 0) : stage === "detached" ? 3 : 2;
    return roster
      .contacts()
      .filter(
        (contact) => contact !== roster.source && this.#isFit(contact) && contact.member.probe.responsive,
      )
      .filter(({ member }) => !member.leaving)
      .sort((a, b) => rank(a) - rank(b) || (a.name < b.name ? -1 : 1));
  }

  run(): void {
    const roster = this.#roster;
    const present = new Map(
      roster.contacts().flatMap((each) => (each.id && each.informed ? [[each.id, each]] : [])),
    );
    for (const id of present.keys()) {
      this.#markedAbsent.delete(id);
      this.#left.delete(id);
    }
    if (present.size === roster.members.length) roster.blind = undefined;
    const { node, epoch } = roster.record!.home;
    if (this.#term?.epoch !== epoch || this.#term.node !== node) {
      const movableAt = this.#left.has(node) ? Infinity : roster.clock.nowMs() + NEW_HOME_GRACE_MS;
      this.#term = { epoch, node, movableAt };
    }
    const recorded = present.get(node);
    if (recorded) this.#term.movableAt = 0;
    roster.source = recorded && this.#isFit(recorded) ? recorded : undefined;

    const next = this.successors()[0] ?? (roster.source ? undefined : this.#candidates()[0]);
    if (next && (roster.source ? this.#givesWay(roster.source, next) : this.isOpen)) {
      if (!recorded) this.#left.add(node);
      if (!recorded?.restored && !(recorded && has(roster.record!, node, "draining")))
        roster.deposed.set(node, { epoch });
      roster.keep(moveHome(roster.record!, next.id!));
      this.accept();
      roster.source = next;
    }

    for (const { id } of roster.source ? roster.record!.nodes : []) {
      if (present.has(id) || this.#markedAbsent.has(id) || roster.contacts().some((each) => each.id === id))
        continue;
      this.#markedAbsent.add(id);
      roster.keep(setMark(roster.record!, id, "stale", true));
    }
    for (const contact of present.values()) contact.isSlow = this.#isSlow(contact);
  }

  /** What keeps the nodes that answer from serving, and what to do. */
  explain(): string[] {
    const roster = this.#roster;
    if (this.#term?.movableAt === Infinity && !this.isOpen)
      return ["another proxy keeps the home on a node that this one cannot reach", PROMOTE];
    const unfit = roster.contacts().flatMap((contact) => {
      const { name, member, id } = contact;
      if (contact.trouble) return [];
      if (id === undefined) return [`node ${name} is new to the fleet`];
      if (!this.#isFit(contact)) return [`node ${name} is stale`];
      return roster.has(member, "draining")
        ? [`node ${name} is drained, until \`warren undrain ${name}\``]
        : [];
    });
    const last = roster.members.find(
      (member) => !member.contact && roster.idOf(member) === roster.record!.home.node,
    );
    return [...(last ? [`start node ${last.name}, the last home`] : []), ...unfit, PROMOTE];
  }

  #isFit({ id, informed }: Contact): boolean {
    const roster = this.#roster;
    return id !== undefined && informed && !has(roster.record!, id, "stale") && !roster.fencesOf(id).isFenced;
  }

  /** A home that is marked draining serves until another is up. */
  #givesWay(home: Contact, next: Contact): boolean {
    const roster = this.#roster;
    const isSlow = Math.min(...home.member.probe.roundTripsMs) > this.#lateMs(next, SLOW_HOME_FACTOR);
    return next.stage === "admitted" && (isSlow || has(roster.record!, home.id!, "draining"));
  }

  /** It takes several late answers in a row to be slow, and as many prompt ones to recover. */
  #isSlow(contact: Contact): boolean {
    const { source } = this.#roster;
    if (!source || contact === source) return false;
    const times = contact.member.probe.roundTripsMs;
    return contact.isSlow
      ? Math.max(...times) > this.#lateMs(source, 0.5)
      : Math.min(...times) > this.#lateMs(source, 1);
  }

  /** A busy proxy hears every node late, so lateness is measured against another node. */
  #lateMs(other: Contact, factor: number): number {
    return factor * this.#roster.health.slowAfterMs + 2 * Math.max(...other.member.probe.roundTripsMs);
  }
}
