/** The loop that takes a node from answering its probe to taking publishes, and keeps it like the home. */

import { fromText } from "../../amqp/text.ts";
import { UserError } from "../../support/errors.ts";
import { abridge } from "../../support/text.ts";
import { isoTime } from "../host.ts";
import { acceptDisk } from "../record/versions.ts";
import type { Stage } from "../stages.ts";
import { within } from "../wakeup.ts";
import { type Drift, labelOf } from "../definitions/definitions.ts";
import { strangeTo } from "../record/founding.ts";
import { diskId, enlist, exchangeAll, whyStranger } from "../record/keeper.ts";
import { attach } from "./attach.ts";
import { carryForward } from "./carry-forward.ts";
import { readDialect, readHome, refusalsBy, serveAlone } from "./newcomer.ts";
import type { Contact } from "../record/member.ts";
import { isTopology, itemOf, type Step } from "../definitions/plan.ts";
import { NOTHING } from "../definitions/reader.ts";
import { entryOf, hasJoined, setMark } from "../record/record.ts";
import type { Roster } from "../record/roster.ts";
import { Rings } from "./rings.ts";
import { standIn } from "./stand-in.ts";
import { type Outcome, Sync } from "./sync.ts";

const IDLE_MS = 60_000;
const FIRST_RETRY_MS = 100;
const LONGEST_RETRY_MS = 3000;
/** A proxy that can tell what was edited on a former home gets this long to carry that forward. */
const CARRY_FORWARD_MS = 3000;
/** A node that is up stays so this long while it cannot be compared. */
const PATIENCE_MS = 10_000;

/** The home moved or a node went away, so the work in hand is void. */
class Superseded extends Error {}

/** A write is due that changes routing, so the node must first be fenced for every proxy. */
class FenceNeeded extends Error {}

function isRefusal({ effect, access }: Drift): boolean {
  return effect === "differs" && access;
}

/** Nothing is removed from it, and no login changed, until it is found alike or an operator chooses. */
export function isUndecided(roster: Roster, { member, id }: Contact): boolean {
  return roster.has(member, "diverged") || roster.deposed.live.has(id ?? "");
}

export class Joiner {
  readonly #roster: Roster;
  readonly #contact: Contact;
  readonly #sync: Sync;
  readonly #rings: Rings;
  #retryMs = FIRST_RETRY_MS;
  #doubtfulSince: number | undefined;
  #uncarriedSince: number | undefined;

  constructor(roster: Roster, contact: Contact) {
    this.#roster = roster;
    this.#contact = contact;
    this.#sync = new Sync(contact);
    this.#rings = new Rings(roster, contact);
  }

  async turn(): Promise<number> {
    const roster = this.#roster;
    const contact = this.#contact;
    const notBefore = contact.wantedAt ?? this.#roster.clock.nowMs();
    const waiters = contact.waiters.splice(0);
    contact.wantedAt = undefined;
    let synced = false;
    try {
      synced = await this.#advance(notBefore);
      contact.syncTrouble = undefined;
    } catch (error) {
      if (error instanceof Superseded || contact.signal.aborted) {
        contact.waiters.push(...(contact.signal.aborted ? [] : waiters.splice(0)));
        return 0;
      }
      if (!(error instanceof UserError)) throw error;
      this.#cannotCompare(error.message);
    } finally {
      for (const waiter of waiters) waiter(synced);
    }
    if (roster.source && (contact.found || contact.trouble)) contact.tried = true;
    roster.decide();
    const isHeld = contact.stage === "attached" && contact.id && roster.fencing.whyHeld(contact.id);
    if (isHeld || (contact.stage === "admitted" && this.#doubtfulSince === undefined)) {
      this.#retryMs = FIRST_RETRY_MS;
      return IDLE_MS;
    }
    this.#retryMs = Math.min(2 * this.#retryMs, LONGEST_RETRY_MS);
    return Math.max(this.#retryMs, 3 * contact.reader.costMs);
  }

  /** Resolves to whether the node could now stand in for the home. */
  async #advance(notBefore: number): Promise<boolean> {
    const roster = this.#roster;
    const contact = this.#contact;
    const { source } = roster;
    if (roster.lone) return serveAlone(contact);
    if (!source) {
      contact.reason = whyStranger(roster, contact) ?? "there is no home to compare it with";
      await standIn(roster, contact);
      return false;
    }
    if (source === contact) {
      this.#doubtfulSince = undefined;
      contact.drift = [];
      const { blind } = roster;
      // Read before any client is served. A home that cannot be read must serve all the same.
      if (blind && !roster.home) blind.definitions ??= await contact.reader.snapshot().catch(() => NOTHING);
      if (contact.reader.last === NOTHING) await readDialect(contact);
      if (contact.stage !== "admitted") await attach(roster, contact);
      // The core places publishes by the home's topology.
      else await readHome(contact, notBefore);
      return true;
    }
    if (contact.trouble) throw new UserError(contact.trouble);
    if (!roster.record || !contact.found || (!contact.id && !(await this.#enrol(source)))) return false;

    const id = contact.id!;
    if (!contact.replayed) {
      contact.reason = contact.replayTrouble ?? "catching up on what it missed";
      return false;
    }
    if (!(await this.#mayCompare(source))) return false;

    if (contact.stage === "detached") {
      // The reason of the last attempt may tell an operator what to do, so a retry leaves it in view.
      if (!contact.drift.some(isRefusal)) contact.reason = "copying the home's definitions";
      contact.member.isNew ||= !hasJoined(roster.record, id);
      const { drift } = await this.#converge(source, notBefore);
      const refusals = drift.filter(isRefusal);
      if (refusals.length > 0) return this.#differs(refusals);
    }
    if (contact.stage === "detached" || contact.stage === "attaching") await attach(roster, contact);
    return this.#verify(
      source,
      contact.stage === "admitted" ? notBefore : roster.clock.nowMs(),
      contact.stage,
    );
  }

  /** Comparing would undo the edits that were made directly on a former home, so they go to the new one first. */
  async #mayCompare(source: Contact): Promise<boolean> {
    const roster = this.#roster;
    if (await carryForward(roster, this.#contact, source, () => this.#check(source)))
      this.#uncarriedSince = undefined;
    else this.#uncarriedSince ??= roster.clock.nowMs();
    const waitedMs = roster.clock.nowMs() - (this.#uncarriedSince ?? -Infinity);
    return waitedMs >= CARRY_FORWARD_MS || roster.peers.present().length === 0;
  }

  async #enrol(source: Contact): Promise<boolean> {
    const roster = this.#roster;
    const contact = this.#contact;
    const stranger = whyStranger(roster, contact);
    if (stranger) {
      contact.reason = stranger;
      return false;
    }
    const node = await contact.reader.snapshot();
    const strange = strangeTo(roster, await source.reader.snapshot(), node);
    // Another proxy may have enrolled it and begun to copy.
    await exchangeAll(roster, [contact]);
    if (contact.id) return true;
    if (whyStranger(roster, contact)) return false;
    if (strange.length > 0) {
      contact.reason =
        `it has contents of its own (${abridge(strange.map(labelOf), 2).join(", ")}): ` +
        `\`warren adopt ${contact.name}\` lists what joining would remove`;
      return false;
    }
    const id = await diskId(contact);
    const twin = roster.contacts().find((other) => other.id === id);
    if (twin) throw new UserError(`it is the same broker as node ${twin.name}`);
    await enlist(roster, contact, id);
    return true;
  }

  async #verify(source: Contact, notBefore: number, stage: Stage, mayRepeat = true): Promise<boolean> {
    const roster = this.#roster;
    const contact = this.#contact;
    const id = contact.id!;
    const fences = roster.fencesOf(id);
    const staleCount = (): number | undefined => entryOf(roster.record!, id)?.stale.count;
    const whyFenced = (): string | undefined =>
      roster.fencing.whyHeld(id) ??
      (fences.owedCount > 0 ? (contact.replayTrouble ?? "catching up on what it missed") : undefined);
    const began = {
      repairs: contact.repairs,
      staleCount: staleCount(),
      revision: fences.revision,
      why: whyFenced(),
    };
    const isOutdated = (): boolean =>
      began.why !== undefined || staleCount() !== began.staleCount || fences.revision !== began.revision;
    const { settled, drift } = await this.#converge(source, notBefore);
    const having = (effect: Drift["effect"]): Drift[] => drift.filter((one) => one.effect === effect);
    if (having("differs").length > 0) return this.#differs(having("differs"));

    this.#doubtfulSince = undefined;
    const rings = settled && having("awaited").length === 0 ? await this.#rings.align(source) : [];
    contact.drift = [...drift, ...rings];
    const [awaited] = [...having("awaited"), ...rings];
    if (contact.stage === "admitted") {
      if (awaited) this.#demote(awaited.what);
      return true;
    }
    // A client's queue that the core could not restore before the sync can be restored now.
    if (!whyFenced())
      await within(roster.clock, roster.traffic.attached(contact.name), IDLE_MS, contact.signal);
    const refusals = await refusalsBy(roster, contact);
    this.#check(source);
    contact.drift = [...contact.drift, ...refusals];
    if (refusals.length > 0) return this.#differs(refusals);
    // An empty queue that is about to go does not keep out a node that was serving with it.
    const [settling] = stage === "admitted" ? [] : having("settling");
    if (settling) contact.reason = settling.what;
    if (!settled || settling) return false;

    // A peer that does not send it changes says so now.
    if (!isOutdated() && (fences.isFenced || roster.has(contact.member, "stale")))
      await roster.fencing.settle();
    if (!isOutdated()) await acceptDisk(roster, contact);
    this.#check(source);
    const why = whyFenced();
    if (why) contact.reason = why;
    if (why || isOutdated())
      return !why && mayRepeat ? this.#verify(source, roster.clock.nowMs(), stage, false) : true;

    // The queues it may still lack end with the home, so it can already take over if the home fails.
    fences.lift();
    roster.deposed.remove(id);
    roster.change((record) => setMark(setMark(record, id, "stale", false), id, "diverged", false));
    if (awaited) contact.reason = awaited.what;
    else if (contact.repairs === began.repairs) contact.advance("admit");
    return true;
  }

  async #converge(source: Contact, notBefore: number): Promise<Outcome> {
    const { fencing, clock } = this.#roster;
    const id = this.#contact.id!;
    const fenced = (why: string, from: number): Promise<Outcome> =>
      fencing.whileFenced([id], why, (obeyed) => obeyed.then(() => this.#compare(source, from, true)));
    if (fencing.isObeyed(id)) return fenced(fencing.whyHeld(id)!, notBefore);
    try {
      return await this.#compare(source, notBefore, false);
    } catch (error) {
      if (!(error instanceof FenceNeeded)) throw error;
      return fenced(error.message, clock.nowMs());
    }
  }

  async #compare(source: Contact, notBefore: number, isFenced: boolean): Promise<Outcome> {
    const roster = this.#roster;
    const contact = this.#contact;
    const diverged = isUndecided(roster, contact);
    const fence = (step: Step): void => {
      if (!isFenced) throw new FenceNeeded(`${labelOf(itemOf(step))} differs from the home's`);
    };
    const check = (): void => {
      this.#check(source);
      if (isUndecided(roster, contact) !== diverged) throw new Superseded();
      roster.fencing.checkLease();
    };
    // A deleted queue that was kept for its messages is no edit that an operator must choose to keep.
    const isUnexplained = ({ kind, home, node }: Step): boolean =>
      kind !== "queues" ||
      home !== undefined ||
      !roster.fencesOf(contact.id!).missedDeleteOf(fromText(node!.row.vhost), fromText(node!.row.name));
    try {
      const outcome = await this.#sync.converge({
        home: source.reader,
        diverged,
        ...(diverged && { only: isUnexplained }),
        notBefore,
        sparing: { isMoving: roster.isMoving, made: roster.shared.table(`outsiders/${contact.id}`) },
        check,
        beforeWriting: async (steps) => {
          // If another proxy has moved the home, this would copy the wrong way.
          await exchangeAll(roster, [source, contact]);
          check();
          const trouble = contact.trouble ?? source.trouble;
          if (trouble) throw new UserError(trouble);
          // A spare queue changes no route, and may be kept for days.
          const misrouting = steps.find(
            ({ kind, action }) => isTopology(kind) && !(kind === "queues" && action === "remove"),
          );
          if (misrouting) fence(misrouting);
        },
        beforeDeletingQueue: fence,
        report: (copied, undone) => {
          const wasHome =
            roster.record!.home.trail.at(-1)?.node === contact.id && contact.stage === "detached";
          const message = `synced node ${contact.name} from ${source.name}: copied ${copied}, undid ${undone.length}`;
          roster.journal.note(wasHome && undone.length > 0 ? "warn" : "info", contact.name, message, undone);
        },
      });
      check();
      contact.drift = outcome.drift;
      contact.comparedAt = isoTime(this.#roster.clock);
      return outcome;
    } catch (error) {
      check();
      throw error;
    }
  }

  #check(source: Contact): void {
    if (this.#roster.source !== source || this.#contact.signal.aborted || !this.#contact.id)
      throw new Superseded();
  }

  #differs(drift: readonly Drift[]): false {
    const { member } = this.#contact;
    const what = abridge(
      drift.map((one) => one.what),
      2,
    ).join("; ");
    const choice =
      `it served apart from the home, so nothing is removed from it (${what}): ` +
      `\`warren promote NODE\` chooses whose definitions stand`;
    const unknown =
      `it was the home, and there is no telling which side changed since (${what}): \`warren adopt ${member.name}\` ` +
      `makes it like the home, and \`warren promote ${member.name}\` makes the others like it`;
    const isDiverged = this.#roster.has(member, "diverged");
    this.#demote(isDiverged ? choice : isUndecided(this.#roster, this.#contact) ? unknown : what);
    this.#roster.markStale(member);
    return false;
  }

  #cannotCompare(why: string): void {
    const roster = this.#roster;
    const contact = this.#contact;
    const homeTrouble = roster.source?.trouble ?? roster.source?.syncTrouble;
    contact.syncTrouble = why;
    if (contact.stage !== "admitted") contact.reason = why;
    // When it is the home that cannot be read, no other node is any better than this one.
    else if (contact !== roster.source && this.#outOfPatience() && !homeTrouble) {
      this.#demote(why);
      if (contact.trouble) roster.markStale(contact.member);
    }
  }

  #outOfPatience(): boolean {
    this.#doubtfulSince ??= this.#roster.clock.nowMs();
    return this.#roster.clock.nowMs() - this.#doubtfulSince > PATIENCE_MS;
  }

  #demote(reason: string): void {
    const contact = this.#contact;
    contact.reason = reason;
    contact.advance("demote");
    this.#roster.decide();
  }
}
