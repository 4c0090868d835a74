/** The loop that takes a node from answering its probe to taking publishes, and keeps it like the home. */

import { fromText } from "../../amqp/text.ts";
import { UserError } from "../../support/errors.ts";
import { type Drift, labelOf } from "../definitions/definitions.ts";
import { isTopology, itemOf, type Step } from "../definitions/plan.ts";
import { NOTHING } from "../definitions/reader.ts";
import { settle, whileFenced } from "../record/fencing.ts";
import { diskId, enlist, exchangeAll } from "../record/keeper.ts";
import type { Contact } from "../record/member.ts";
import type { Roster } from "../record/roster.ts";
import { acceptDisk } from "../record/versions.ts";
import { beginComparison, isOutdated, strangeTo, whyFenced, whyStranger } from "../state/admission.ts";
import { letsInMore, standIn } from "../state/homes.ts";
import type { Stage } from "../state/node.ts";
import { within } from "../wakeup.ts";
import { attach } from "./attach.ts";
import { carryForward } from "./carry-forward.ts";
import { readDialect, readHome, refusalsBy, serveAlone } from "./newcomer.ts";
import { Rings } from "./rings.ts";
import { type Outcome, Sync } from "./sync.ts";

const IDLE_MS = 60_000;
const FIRST_RETRY_MS = 100;
const LONGEST_RETRY_MS = 3000;
/** A proxy that can tell what was edited on a former home gets this long to carry that forward. */
const CARRY_FORWARD_MS = 3000;

/** The home moved or a node went away, so the work in hand is void. */
class Superseded extends Error {}

/** A write is due that changes routing, so the node must first be fenced for every proxy. */
class FenceNeeded extends Error {}

export class Joiner {
  readonly #roster: Roster;
  readonly #contact: Contact;
  readonly #sync: Sync;
  readonly #rings: Rings;
  #retryMs = FIRST_RETRY_MS;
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
    const { notBefore, end } = contact.comparisons.begin();
    let synced: boolean | undefined = false;
    let trouble: string | undefined;
    try {
      synced = await this.#advance(notBefore);
    } catch (error) {
      if (error instanceof Superseded && !contact.signal.aborted) synced = undefined;
      if (error instanceof Superseded || contact.signal.aborted) return 0;
      if (!(error instanceof UserError)) throw error;
      trouble = error.message;
    } finally {
      end(synced);
    }
    roster.report({ kind: "synced", contact, trouble });
    const isHeld = roster.source && contact.stage === "attached" && contact.id && roster.whyHeld(contact.id);
    if (isHeld || (contact.stage === "admitted" && contact.doubtedSinceMs === undefined)) {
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
    if (roster.lone) return serveAlone(roster, contact);
    if (!source) return this.#withoutHome();
    if (source === contact) return this.#asHome(notBefore);
    if (contact.trouble) throw new UserError(contact.trouble);
    if (!roster.record || !contact.found || (!contact.id && !(await this.#enrol(source)))) return false;
    if (!contact.replayed) return this.#waits(contact.replayTrouble ?? "catching up on what it missed");
    if (!(await this.#mayCompare(source))) return false;

    if (contact.stage === "detached") {
      roster.report({ kind: "copying", contact });
      const { drift } = await this.#converge(source, notBefore);
      const refusals = drift.filter(({ effect, access }) => effect === "differs" && access);
      if (refusals.length > 0) return this.#differs(refusals);
    }
    if (contact.stage === "detached" || contact.stage === "attaching") await attach(roster, contact);
    return this.#verify(
      source,
      contact.stage === "admitted" ? notBefore : roster.clock.nowMs(),
      contact.stage,
    );
  }

  /** Offers it as the home, if it is the one that may stand in. */
  async #withoutHome(): Promise<false> {
    const [roster, contact] = [this.#roster, this.#contact];
    this.#waits(whyStranger(roster, contact) ?? "there is no home to compare it with");
    if (standIn(roster) !== contact) return false;
    const definitions = await contact.reader.snapshot();
    if (letsInMore(roster, contact, definitions)) return false;
    if (!(await settle(roster)).othersServe) roster.report({ kind: "stands in", contact, definitions });
    return false;
  }

  async #asHome(notBefore: number): Promise<true> {
    const [roster, contact] = [this.#roster, this.#contact];
    roster.report({ kind: "compared", contact, drift: [] });
    // Read before any client is served. A home that cannot be read must serve all the same.
    if (roster.blind && !roster.blind.definitions && !roster.home)
      roster.report({
        kind: "read blind",
        definitions: await contact.reader.snapshot().catch(() => NOTHING),
      });
    if (contact.reader.last === NOTHING) await readDialect(contact);
    if (contact.stage !== "admitted") await attach(roster, contact);
    // The core places publishes by the home's topology.
    else await readHome(contact, notBefore);
    return true;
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
    if (stranger) return this.#waits(stranger);
    const node = await contact.reader.snapshot();
    const strange = strangeTo(roster, await source.reader.snapshot(), node);
    // Another proxy may have enrolled it and begun to copy.
    await contact.exchange();
    if (contact.id) return true;
    const why = whyStranger(roster, contact, strange);
    if (why) return this.#waits(why);
    const id = await diskId(contact);
    const twin = roster.contacts().find((other) => other.id === id);
    if (twin) throw new UserError(`it is the same broker as node ${twin.name}`);
    await enlist(roster, contact, id);
    return true;
  }

  async #verify(source: Contact, notBefore: number, stage: Stage, mayRepeat = true): Promise<boolean> {
    const roster = this.#roster;
    const contact = this.#contact;
    const began = beginComparison(roster, contact);
    const { settled, drift } = await this.#converge(source, notBefore);
    const having = (effect: Drift["effect"]): Drift[] => drift.filter((one) => one.effect === effect);
    if (having("differs").length > 0) return this.#differs(having("differs"));

    const rings = settled && having("awaited").length === 0 ? await this.#rings.align(source) : [];
    this.#check(source);
    roster.report({ kind: "compared", contact, drift: [...drift, ...rings] });
    const awaited = [...having("awaited"), ...rings][0]?.what;
    if (contact.stage === "admitted") {
      if (awaited) roster.report({ kind: "lacks", contact, reason: awaited });
      return true;
    }
    // A client's queue that the core could not restore before the sync can be restored now.
    if (!whyFenced(roster, contact))
      await within(roster.clock, roster.traffic.attached(contact.name), IDLE_MS, contact.signal);
    const refusals = await refusalsBy(roster, contact);
    this.#check(source);
    if (refusals.length > 0) {
      roster.report({ kind: "compared", contact, drift: [...contact.drift, ...refusals] });
      return this.#differs(refusals);
    }
    // An empty queue that is about to go does not keep out a node that was serving with it.
    const [settling] = stage === "admitted" ? [] : having("settling");
    if (settling) return this.#waits(settling.what);
    if (!settled) return false;

    // A peer that does not send it changes says so now.
    if (!isOutdated(roster, contact, began) && roster.isBehind(contact.id!)) await settle(roster);
    if (!isOutdated(roster, contact, began)) await acceptDisk(roster, contact);
    this.#check(source);
    if (mayRepeat && !whyFenced(roster, contact) && isOutdated(roster, contact, began))
      return this.#verify(source, roster.clock.nowMs(), stage, false);
    roster.report({ kind: "found alike", contact, began, awaited });
    return true;
  }

  async #converge(source: Contact, notBefore: number): Promise<Outcome> {
    const roster = this.#roster;
    const id = this.#contact.id!;
    const fenced = (why: string, from: number): Promise<Outcome> =>
      whileFenced(roster, [id], why, (obeyed) => obeyed.then(() => this.#compare(source, from, true)));
    if (roster.isObeyed(id)) return fenced(roster.whyHeld(id)!, notBefore);
    try {
      return await this.#compare(source, notBefore, false);
    } catch (error) {
      if (!(error instanceof FenceNeeded)) throw error;
      return fenced(error.message, roster.clock.nowMs());
    }
  }

  async #compare(source: Contact, notBefore: number, isFenced: boolean): Promise<Outcome> {
    const roster = this.#roster;
    const contact = this.#contact;
    const diverged = roster.isForked(contact);
    const fence = (step: Step): void => {
      if (!isFenced) throw new FenceNeeded(`${labelOf(itemOf(step))} differs from the home's`);
    };
    const check = (): void => {
      this.#check(source);
      if (roster.isForked(contact) !== diverged) throw new Superseded();
      roster.checkLease();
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
        sparing: {
          isMoving: (vhost) => roster.moving.isDraining(vhost),
          made: roster.shared.table(`outsiders/${contact.id}`),
        },
        check,
        beforeWriting: async (steps) => {
          // If another proxy has moved the home, this would copy the wrong way.
          await exchangeAll([source, contact]);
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
      roster.report({ kind: "compared", contact, drift: outcome.drift });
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

  #waits(reason: string): false {
    this.#roster.report({ kind: "waits", contact: this.#contact, reason });
    return false;
  }

  #differs(drift: readonly Drift[]): false {
    this.#roster.report({ kind: "differs", contact: this.#contact, drift });
    return false;
  }
}
