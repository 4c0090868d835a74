/** The loop that takes a node from answering its probe to taking publishes, and keeps it like the home. */

import { UserError } from "../../support/errors.ts";
import { abridge } from "../../support/text.ts";
import { isoTime } from "../host.ts";
import { Wakeup, within } from "../wakeup.ts";
import { type Drift, labelOf } from "../definitions/definitions.ts";
import { strangeTo } from "../record/founding.ts";
import { diskId, enlist, exchangeAll, whyStranger } from "../record/keeper.ts";
import { readDialect, refusalsBy } from "./newcomer.ts";
import type { Contact } from "../record/member.ts";
import { isTopology, itemOf, type Step } from "../definitions/plan.ts";
import { NOTHING } from "../definitions/reader.ts";
import { entryOf, hasJoined, setMark } from "../record/record.ts";
import type { Roster } from "../record/roster.ts";
import { type Outcome, Sync } from "./sync.ts";

const IDLE_MS = 60_000;
const FIRST_RETRY_MS = 100;
const LONGEST_RETRY_MS = 3000;
/** Time for other proxies to attach their clients. Until they have, those clients' declares miss the node. */
const OTHER_PROXIES_MS = 1000;
/** A node that is up stays so this long while it cannot be compared. */
const PATIENCE_MS = 10_000;

/** The home moved or a node went away, so the work in hand is void. */
class Superseded extends Error {}

export class Joiner {
  readonly #roster: Roster;
  readonly #contact: Contact;
  readonly #sync: Sync;
  #retryMs = FIRST_RETRY_MS;
  #doubtfulSince: number | undefined;
  /** Whether other proxies may have seen it down, and so have clients to attach. */
  readonly #returning: boolean;

  constructor(roster: Roster, contact: Contact) {
    this.#roster = roster;
    this.#contact = contact;
    this.#sync = new Sync(contact);
    this.#returning = roster.home !== undefined;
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
    if (contact.stage === "admitted" && this.#doubtfulSince === undefined) {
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
    if (!source) {
      contact.reason = whyStranger(roster, contact) ?? "there is no home to compare it with";
      return false;
    }
    if (source === contact) {
      this.#doubtfulSince = undefined;
      contact.drift = [];
      contact.behind = false;
      const { blind } = roster;
      // Read before any client is served. A home that cannot be read must serve all the same.
      if (blind && !roster.home) blind.definitions ??= await contact.reader.snapshot().catch(() => NOTHING);
      if (roster.lone || contact.reader.last === NOTHING) await readDialect(contact);
      if (contact.stage !== "admitted") await this.#attach();
      // The core places publishes by the home's topology.
      else if (!roster.lone) await contact.reader.snapshot(notBefore);
      return true;
    }
    if (contact.trouble) throw new UserError(contact.trouble);
    if (!roster.record || !contact.found || (!contact.id && !(await this.#enrol(source)))) return false;

    if (contact.stage === "detached") {
      contact.reason = "copying the home's definitions";
      contact.member.isNew ||= !hasJoined(roster.record, contact.id!);
      const { drift } = await this.#converge(source, notBefore);
      const refusals = drift.filter(({ effect, access }) => effect === "differs" && access);
      if (refusals.length > 0) return this.#differs(refusals);
      await this.#attach();
      if (this.#returning && roster.has(contact.member, "stale")) {
        await new Wakeup(this.#roster.clock).wait(OTHER_PROXIES_MS, contact.signal);
      }
      return this.#verify(source, this.#roster.clock.nowMs());
    }
    return this.#verify(source, notBefore);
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

  async #attach(): Promise<void> {
    const roster = this.#roster;
    const contact = this.#contact;
    contact.advance("attach", "attaching clients");
    roster.decide();
    await within(this.#roster.clock, roster.traffic.attached(contact.name), IDLE_MS, contact.signal);
    contact.advance("attached");
    contact.reason = "checking that it routes as the home does";
    roster.decide();
  }

  async #verify(source: Contact, notBefore: number): Promise<boolean> {
    const roster = this.#roster;
    const contact = this.#contact;
    const id = contact.id!;
    const staleCount = (): number | undefined => entryOf(roster.record!, id)?.stale.count;
    const began = { repairs: contact.repairs, staleCount: staleCount(), stage: contact.stage };
    const { settled, drift } = await this.#converge(source, notBefore);
    const having = (effect: Drift["effect"]): Drift[] => drift.filter((one) => one.effect === effect);
    if (having("differs").length > 0) return this.#differs(having("differs"));

    this.#doubtfulSince = undefined;
    const [awaited] = having("awaited");
    if (contact.stage === "admitted") {
      if (awaited) this.#demote(awaited.what);
      return true;
    }
    // A client's queue that the core could not restore before the sync can be restored now.
    await within(this.#roster.clock, roster.traffic.attached(contact.name), IDLE_MS, contact.signal);
    const refusals = await refusalsBy(roster, contact);
    this.#check(source);
    contact.drift = [...contact.drift, ...refusals];
    if (refusals.length > 0) return this.#differs(refusals);
    // An empty queue that is about to go does not keep out a node that was serving with it.
    const [settling] = began.stage === "admitted" ? [] : having("settling");
    if (settling) contact.reason = settling.what;
    if (!settled || settling || staleCount() !== began.staleCount) return settled && !settling;

    // The queues it may still lack end with the home, so it can already take over if the home fails.
    contact.behind = false;
    roster.change((record) => setMark(setMark(record, id, "stale", false), id, "diverged", false));
    if (awaited) contact.reason = awaited.what;
    else if (contact.repairs === began.repairs) contact.advance("admit");
    return true;
  }

  async #converge(source: Contact, notBefore: number): Promise<Outcome> {
    const roster = this.#roster;
    const contact = this.#contact;
    const diverged = roster.has(contact.member, "diverged");
    const check = (): void => {
      this.#check(source);
      if (roster.has(contact.member, "diverged") !== diverged) throw new Superseded();
    };
    try {
      const outcome = await this.#sync.converge({
        home: source.reader,
        diverged,
        notBefore,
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
          if (misrouting) this.#pause(misrouting);
        },
        beforeDeletingQueue: (step) => this.#pause(step),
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
    this.#demote(this.#roster.has(member, "diverged") ? choice : what);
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

  /** Stops publishes while the step is taken. The comparison that follows admits them again. */
  #pause(step: Step): void {
    if (this.#contact.stage === "admitted") this.#demote(`${labelOf(itemOf(step))} differs from the home's`);
  }

  #demote(reason: string): void {
    const contact = this.#contact;
    contact.reason = reason;
    contact.advance("demote");
    this.#roster.decide();
  }
}
