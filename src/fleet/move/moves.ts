/** Runs this proxy's share of moving traffic: it follows the layout, and while it is the mover it edits it too. */

import { z } from "zod";
import { UserError } from "../../support/errors.ts";
import { translates } from "../../translation/dialect.ts";
import { dialectOf } from "../definitions/dialects.ts";
import type { Loops } from "../loops.ts";
import type { Peers } from "../peers/peers.ts";
import type { Table } from "../peers/shared.ts";
import { mayHoldMessages, readDepths } from "../rabbit/depths.ts";
import { save } from "../record/keeper.ts";
import type { Roster } from "../record/roster.ts";
import { Wakeup, within } from "../wakeup.ts";
import { Balancer, type Loads } from "./balancer.ts";
import { Carries } from "./carries.ts";
import { Gates } from "./gates.ts";
import { Handovers } from "./handover.ts";
import {
  isHandingOver,
  isNewer,
  NO_LAYOUT,
  ownKeys,
  parseLayout,
  type SharedLayout,
  withFailures,
} from "./layout.ts";
import { Mover } from "./mover.ts";
import { Purges } from "./purges.ts";
import { Recount } from "./recount.ts";
import { Report } from "./report.ts";
import { RosterSite } from "./roster-site.ts";
import { Deposed, type Edit, Sharing, type Term } from "./sharing.ts";
import { describeQueue } from "./site.ts";
import { Sweeper } from "./sweep.ts";
import { Transfers } from "./transfer.ts";

const LAYOUT = "layout";
const STORE_MS = 500;
const WATCH_MS = 200;
const RETRY_MS = 1000;
const ASK_MS = 1000;
/** Presence can miss a proxy for a moment. */
const MOVER_GONE_MS = 1000;
const REPORT_AGAIN_MS = 2000;

const load = z.object({
  routes: z.array(z.object({ vhost: z.string(), route: z.string(), publishes: z.number() })),
  nodes: z.array(z.string()),
});

export class Moves {
  readonly report = new Report();
  readonly site: RosterSite;
  readonly sharing: Sharing;
  readonly purges: Purges;
  readonly recount: Recount;
  #isBalancing = false;
  readonly #roster: Roster;
  readonly #peers: Peers;
  readonly #stored: Table<SharedLayout>;
  readonly #mover: Mover;
  readonly #gates: Gates;
  readonly #moverWakeup: Wakeup;
  readonly #gatesWakeup: Wakeup;
  #turn: Promise<unknown> = Promise.resolve();
  #commanding = false;
  #lastRead: SharedLayout | undefined;
  #moverSeenAtMs: number;
  #told = { text: "", atMs: 0 };
  #nodes = "";
  #signal: AbortSignal | undefined;

  constructor(roster: Roster) {
    const { peers, shared } = roster;
    this.#roster = roster;
    this.#peers = peers;
    this.#stored = shared.table("moves");
    this.#moverSeenAtMs = roster.clock.nowMs();
    [this.#moverWakeup, this.#gatesWakeup] = [new Wakeup(roster.clock), new Wakeup(roster.clock)];
    const { report } = this;
    const site = (this.site = new RosterSite(roster, {
      layout: () => this.layout,
      isBalancing: () => this.#isBalancing,
    }));
    this.purges = new Purges(peers, roster.clock, () => (roster.lone ? NO_LAYOUT : this.layout));
    this.recount = new Recount(site);
    this.sharing = new Sharing(peers, roster.traffic.steering, roster.clock, {
      home: () => roster.home && roster.tagOf(roster.home.member),
      others: () => roster.registry.others(),
      changed: () => this.#changed(),
      store: (layout) => this.#store(layout),
      stopped: () => this.stopped(),
    });
    const carries = new Carries(site, this.purges, report);
    const handovers = new Handovers(site, carries);
    const transfers = new Transfers(site, handovers, report);
    const loads: Loads = { isOn: () => this.#isBalancing, gather: () => this.#gather() };
    this.#mover = new Mover(
      site,
      handovers,
      transfers,
      new Sweeper(site, transfers, carries, report),
      new Balancer(site, loads, handovers, transfers, report),
    );
    this.#gates = new Gates(site, this.sharing, handovers.busy);
    shared.onChange(() => this.#read());
    peers.answer("moves.report", (told, from) => from === this.layout.mover && report.replace(told));
    peers.answer("moves.load", async () => this.#load());
  }

  get layout(): SharedLayout {
    return this.sharing.layout;
  }

  setBalancing(isOn: boolean): void {
    this.#isBalancing = isOn;
  }

  start(loops: Loops, signal: AbortSignal): void {
    this.#signal = signal;
    signal.addEventListener("abort", () => this.sharing.resign());
    loops.run({ name: "layout", signal, turn: () => this.#watch() });
    loops.run({ name: "handover", signal, wakeup: this.#moverWakeup, turn: () => this.#move() });
    loops.run({
      name: "gates",
      signal,
      wakeup: this.#gatesWakeup,
      turn: () => this.#asMover((term) => this.#gates.turn(term)),
    });
  }

  /** Resolves once a move that was under way has ended without a duplicate. */
  async stopped(): Promise<void> {
    await this.#turn;
  }

  #read(): void {
    const stored = this.#stored.get(LAYOUT);
    if (stored === this.#lastRead) return;
    this.#lastRead = stored;
    const layout = parseLayout(stored);
    this.sharing.adopt(layout);
    // A mover that did not know that its term was over has written last.
    if (layout && this.sharing.isMover && isNewer(this.layout, layout)) this.#stored.set(LAYOUT, this.layout);
  }

  /** Peers that are there are told directly. This is for those that start later, and a slow node must not hold it up. */
  async #store(layout: SharedLayout): Promise<void> {
    this.#stored.set(LAYOUT, (this.#lastRead = layout));
    await within(this.#roster.clock, save(this.#roster), STORE_MS);
  }

  /** Makes this proxy the mover and edits the layout. Nothing moves until `then` has run too. */
  async command(edit: Edit, then?: () => Promise<void>): Promise<void> {
    this.#commanding = true;
    try {
      await this.#takeOver(edit);
      await then?.();
    } catch (error) {
      throw error instanceof Deposed
        ? new UserError("another proxy took a command at the same moment: try again")
        : error;
    } finally {
      this.#commanding = false;
      this.#moverWakeup.wake();
    }
  }

  async #takeOver(edit: Edit): Promise<void> {
    const keys = this.layout.rest.keys ?? (await this.#firstKeys());
    await this.sharing.takeOver((layout) => {
      const { carrying, rest } = layout;
      const why = "a proxy went away while it was carrying messages";
      if (carrying.length > 0)
        this.site.note("warn", undefined, `order may be lost: ${why}`, carrying.map(describeQueue));
      const failures = carrying.map((queue) => ({ ...queue, note: `not moved: ${why}`, breaks: 1 }));
      return edit({
        ...withFailures(layout, failures),
        carrying: [],
        rest: { ...rest, keys: rest.keys ?? keys },
      });
    });
    this.report.notes.clear();
  }

  /** While the home is empty there is no order to keep, so nodes that are still joining get their keys as they come up. */
  async #firstKeys(): Promise<NonNullable<SharedLayout["rest"]["keys"]>> {
    const roster = this.#roster;
    const serving = roster.members.filter((member) => !roster.has(member, "draining"));
    const joined = serving.filter(
      (member) => roster.idOf(member) !== undefined && !roster.has(member, "stale"),
    );
    const depths = roster.source && (await readDepths(roster.source.management).catch(() => undefined));
    const isEmpty = depths?.some(mayHoldMessages) === false && !roster.incumbent;
    return ownKeys((isEmpty ? serving : joined).map((member) => roster.tagOf(member)));
  }

  async #watch(): Promise<number> {
    const { sharing, site } = this;
    const roster = this.#roster;
    for (const member of roster.members) site.observe(member);
    if (!roster.record || !roster.source) return WATCH_MS;
    if (!sharing.isHeir || this.#commanding) this.#moverSeenAtMs = site.nowMs();
    else if (this.layout.term === 0 || site.nowMs() - this.#moverSeenAtMs > MOVER_GONE_MS) {
      await this.#takeOver((layout) => layout).catch((error: unknown) => {
        if (!(error instanceof Deposed || error instanceof UserError)) throw error;
      });
    }
    if (!sharing.isMover) return WATCH_MS;
    const nodes = site.wanted()?.describe() ?? "";
    if (nodes !== this.#nodes) this.#moverWakeup.wake();
    this.#nodes = nodes;
    const text = JSON.stringify(this.report);
    const isNews = text !== this.#told.text;
    if (
      isNews ||
      (text !== JSON.stringify(new Report()) && site.nowMs() - this.#told.atMs > REPORT_AGAIN_MS)
    ) {
      this.#told = { text, atMs: site.nowMs() };
      this.#peers.announce("moves.report", this.report.toJSON());
    }
    return WATCH_MS;
  }

  #move(): Promise<number> {
    if (this.#commanding) return Promise.resolve(RETRY_MS);
    const turn = this.#asMover(async (term) => {
      try {
        const restMs = await this.#mover.turn(term);
        this.report.problem = undefined;
        return restMs;
      } catch (error) {
        if (error instanceof UserError) this.report.problem = error.message;
        throw error;
      } finally {
        this.#gatesWakeup.wake();
      }
    });
    this.#turn = turn.catch(() => {});
    return turn;
  }

  async #asMover(work: (term: Term) => Promise<number>): Promise<number> {
    const term = this.sharing.term();
    try {
      return Math.min(term ? await work(term) : RETRY_MS, 60_000);
    } catch (error) {
      if (error instanceof Deposed) return 0;
      if (error instanceof UserError) return RETRY_MS;
      throw error;
    }
  }

  #changed(): void {
    if (this.#signal?.aborted) return;
    this.recount.follow(this.layout.carrying);
    const { layout } = this;
    const moving = {
      isHandingOver: (tag: string) => isHandingOver(layout, tag),
      isDraining: (vhost: string) => layout.drains.some((drain) => (drain.vhost ?? vhost) === vhost),
    };
    this.#roster.report({ kind: "layout changed", moving });
    this.#gatesWakeup.wake();
  }

  /** A node that needs translation would make balancing a migration. */
  #load(): z.infer<typeof load> {
    const roster = this.#roster;
    const home = roster.source && dialectOf(roster.source.reader.last);
    const usable = roster
      .contacts()
      .filter(
        ({ member, reader }) =>
          roster.mode(member) === "up" && home && !translates(dialectOf(reader.last), home),
      );
    return {
      routes: roster.traffic.steering.takeLoad(),
      nodes: usable.map(({ member }) => roster.tagOf(member)),
    };
  }

  async #gather(): ReturnType<Loads["gather"]> {
    const own = this.#load();
    const { answers, silent } = await this.#peers.ask("moves.load", null, ASK_MS);
    const others = [...answers.values()].flatMap((answer) => load.safeParse(answer).data ?? []);
    if (silent.length > 0 || others.length < answers.size) return undefined;
    return {
      routes: [own, ...others].flatMap(({ routes }) => routes),
      nodes: own.nodes.filter((node) => others.every(({ nodes }) => nodes.includes(node))),
    };
  }
}
