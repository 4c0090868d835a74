/** The loop that takes a node from answering its probe to taking publishes, and keeps it like the home. */

import { UserError } from "../support/errors.ts";
import { abridge } from "../support/text.ts";
import { Bell, within } from "./bell.ts";
import { labelOf } from "./definitions.ts";
import { strangeTo } from "./founding.ts";
import { diskId, enlist, exchangeAll, whyStranger } from "./keeper.ts";
import type { Visit } from "./member.ts";
import { isTopology, itemOf, type Step } from "./plan.ts";
import { NOTHING } from "./reader.ts";
import { entryOf, setMark } from "./record.ts";
import type { Roster } from "./roster.ts";
import type { Drift, Outcome } from "./sync.ts";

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
  readonly #visit: Visit;
  #retryMs = FIRST_RETRY_MS;
  #doubtfulSince: number | undefined;
  /** Whether other proxies may have seen it down, and so have clients to attach. */
  readonly #returning: boolean;

  constructor(roster: Roster, visit: Visit) {
    this.#roster = roster;
    this.#visit = visit;
    this.#returning = roster.home !== undefined;
  }

  async turn(): Promise<number> {
    const roster = this.#roster;
    const visit = this.#visit;
    const notBefore = visit.wantedAt ?? performance.now();
    const waiters = visit.waiters.splice(0);
    visit.wantedAt = undefined;
    let synced = false;
    try {
      synced = await this.#advance(notBefore);
      visit.syncTrouble = undefined;
    } catch (error) {
      if (error instanceof Superseded || visit.signal.aborted) {
        visit.waiters.push(...(visit.signal.aborted ? [] : waiters.splice(0)));
        return 0;
      }
      if (!(error instanceof UserError)) throw error;
      this.#cannotCompare(error.message);
    } finally {
      for (const waiter of waiters) waiter(synced);
    }
    if (roster.source && (visit.found || visit.trouble)) visit.tried = true;
    roster.decide();
    if (visit.stage === "admitted" && this.#doubtfulSince === undefined) {
      this.#retryMs = FIRST_RETRY_MS;
      return IDLE_MS;
    }
    this.#retryMs = Math.min(2 * this.#retryMs, LONGEST_RETRY_MS);
    return Math.max(this.#retryMs, 3 * visit.reader.costMs);
  }

  /** Resolves to whether the node could now stand in for the home. */
  async #advance(notBefore: number): Promise<boolean> {
    const roster = this.#roster;
    const visit = this.#visit;
    const { source } = roster;
    if (!source) {
      visit.reason = whyStranger(roster, visit) ?? "there is no home to compare it with";
      return false;
    }
    if (source === visit) {
      this.#doubtfulSince = undefined;
      visit.drift = [];
      visit.behind = false;
      const { blind } = roster;
      // Read before any client is served. A home that cannot be read must serve all the same.
      if (blind && !roster.home) blind.definitions ??= await visit.reader.snapshot().catch(() => NOTHING);
      if (visit.stage !== "admitted") await this.#attach();
      // The core places publishes by the home's topology.
      else if (!roster.lone) await visit.reader.snapshot(notBefore);
      return true;
    }
    if (visit.trouble) throw new UserError(visit.trouble);
    if (!roster.record || !visit.found || (!visit.id && !(await this.#enrol(source)))) return false;

    if (visit.stage === "apart") {
      visit.reason = "copying the home's definitions";
      const { drift } = await this.#converge(source, notBefore);
      const refusals = drift.filter(({ effect, access }) => effect === "differs" && access);
      if (refusals.length > 0) return this.#differs(refusals);
      await this.#attach();
      if (this.#returning && roster.has(visit.member, "stale")) {
        await new Bell().wait(OTHER_PROXIES_MS, visit.signal);
      }
      return this.#verify(source, performance.now());
    }
    return this.#verify(source, notBefore);
  }

  async #enrol(source: Visit): Promise<boolean> {
    const roster = this.#roster;
    const visit = this.#visit;
    const stranger = whyStranger(roster, visit);
    if (stranger) {
      visit.reason = stranger;
      return false;
    }
    const node = await visit.reader.snapshot();
    const strange = strangeTo(roster, await source.reader.snapshot(), node);
    // Another proxy may have enrolled it and begun to copy.
    await exchangeAll(roster, [visit]);
    if (visit.id) return true;
    if (whyStranger(roster, visit)) return false;
    if (strange.length > 0) {
      visit.reason =
        `it has contents of its own (${abridge(strange.map(labelOf), 2).join(", ")}): ` +
        `\`warren adopt ${visit.name}\` lists what joining would remove`;
      return false;
    }
    const id = await diskId(visit);
    const twin = roster.visits().find((other) => other.id === id);
    if (twin) throw new UserError(`it is the same broker as node ${twin.name}`);
    await enlist(roster, visit, id);
    return true;
  }

  async #attach(): Promise<void> {
    const roster = this.#roster;
    const visit = this.#visit;
    visit.stage = "attaching";
    visit.reason = "attaching clients";
    roster.decide();
    await within(roster.traffic.attached(visit.name), IDLE_MS, visit.signal);
    if (visit.stage === "attaching") visit.stage = "attached";
    visit.reason = "checking that it routes as the home does";
    roster.decide();
  }

  async #verify(source: Visit, notBefore: number): Promise<boolean> {
    const roster = this.#roster;
    const visit = this.#visit;
    const id = visit.id!;
    const staleCount = (): number | undefined => entryOf(roster.record!, id)?.stale.count;
    const began = { repairs: visit.repairs, staleCount: staleCount(), stage: visit.stage };
    const { settled, drift } = await this.#converge(source, notBefore);
    const having = (effect: Drift["effect"]): Drift[] => drift.filter((one) => one.effect === effect);
    if (having("differs").length > 0) return this.#differs(having("differs"));

    this.#doubtfulSince = undefined;
    const [awaited] = having("awaited");
    if (visit.stage === "admitted") {
      if (awaited) this.#demote(awaited.what);
      return true;
    }
    // A client's queue that the core could not restore before the sync can be restored now.
    await within(roster.traffic.attached(visit.name), IDLE_MS, visit.signal);
    this.#check(source);
    // An empty queue that is about to go does not keep out a node that was serving with it.
    const [settling] = began.stage === "admitted" ? [] : having("settling");
    if (settling) visit.reason = settling.what;
    if (!settled || settling || staleCount() !== began.staleCount) return settled && !settling;

    // The queues it may still lack end with the home, so it can already take over if the home fails.
    visit.behind = false;
    roster.change((record) => setMark(setMark(record, id, "stale", false), id, "diverged", false));
    if (awaited) visit.reason = awaited.what;
    else if (visit.repairs === began.repairs) visit.stage = "admitted";
    return true;
  }

  async #converge(source: Visit, notBefore: number): Promise<Outcome> {
    const roster = this.#roster;
    const visit = this.#visit;
    const diverged = roster.has(visit.member, "diverged");
    const check = (): void => {
      this.#check(source);
      if (roster.has(visit.member, "diverged") !== diverged) throw new Superseded();
    };
    try {
      const outcome = await visit.sync.converge({
        home: source.reader,
        diverged,
        notBefore,
        check,
        beforeWriting: async (steps) => {
          // If another proxy has moved the home, this would copy the wrong way.
          await exchangeAll(roster, [source, visit]);
          check();
          const trouble = visit.trouble ?? source.trouble;
          if (trouble) throw new UserError(trouble);
          // A spare queue changes no route, and may be kept for days.
          const misrouting = steps.find(
            ({ kind, action }) => isTopology(kind) && !(kind === "queues" && action === "remove"),
          );
          if (misrouting) this.#pause(misrouting);
        },
        beforeDeletingQueue: (step) => this.#pause(step),
        report: (copied, undone) => {
          const wasHome = roster.record!.home.trail.at(-1)?.node === visit.id && visit.stage === "apart";
          const message = `synced node ${visit.name} from ${source.name}: copied ${copied}, undid ${undone.length}`;
          roster.journal.note(wasHome && undone.length > 0 ? "warn" : "info", visit.name, message, undone);
        },
      });
      check();
      visit.drift = outcome.drift;
      visit.comparedAt = new Date().toISOString();
      return outcome;
    } catch (error) {
      check();
      throw error;
    }
  }

  #check(source: Visit): void {
    if (this.#roster.source !== source || this.#visit.signal.aborted || !this.#visit.id)
      throw new Superseded();
  }

  #differs(drift: readonly Drift[]): false {
    const { member } = this.#visit;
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
    const visit = this.#visit;
    const homeTrouble = roster.source?.trouble ?? roster.source?.syncTrouble;
    visit.syncTrouble = why;
    if (visit.stage !== "admitted") visit.reason = why;
    // When it is the home that cannot be read, no other node is any better than this one.
    else if (visit !== roster.source && this.#outOfPatience() && !homeTrouble) {
      this.#demote(why);
      if (visit.trouble) roster.markStale(visit.member);
    }
  }

  #outOfPatience(): boolean {
    this.#doubtfulSince ??= performance.now();
    return performance.now() - this.#doubtfulSince > PATIENCE_MS;
  }

  /** Stops publishes while the step is taken. The comparison that follows admits them again. */
  #pause(step: Step): void {
    if (this.#visit.stage === "admitted") this.#demote(`${labelOf(itemOf(step))} differs from the home's`);
  }

  #demote(reason: string): void {
    const visit = this.#visit;
    visit.reason = reason;
    if (visit.stage === "admitted") visit.stage = "attached";
    this.#roster.decide();
  }
}
