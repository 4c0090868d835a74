/** Every process of every proxy, as this one can learn of them by asking. */

import type { RunningProxy } from "../../proxy/proxy.ts";
import type { Listing } from "../listing.ts";
import { topClients } from "./clients.ts";
import { HISTORY_MS, type Sample, sumHistories } from "./history.ts";
import {
  type ClientQuery,
  type ClientReport,
  type Dependents,
  type ProcessStatus,
  type Question,
  report,
  type Report,
  type Tick,
} from "./report.ts";
import type { Reporter } from "./reporter.ts";

const TOPIC = "status";
const ANSWER_TIMEOUT_MS = 1000;
/** However many people look, the others are asked no more often than this. */
const FRESH_MS = 500;
const OVERLAP_MS = 2000;

export interface ProxyRow extends ProcessStatus {
  /** It is the process that answers this call. */
  readonly self: boolean;
  /** It is connected to the nodes and did not answer, so the rest is what it last said, if anything. */
  readonly silent: boolean;
}

export interface ClientRow extends ClientReport {
  readonly proxy: string;
  readonly pid: number;
}

interface Known {
  readonly status: ProcessStatus;
  readonly heardAtMs: number;
  /** The time of the latest tick by its own clock. `history` is by ours. */
  readonly lastTickMs: number;
  readonly history: readonly Tick[];
}

const NEVER_HEARD: ProcessStatus = {
  name: "unknown",
  pid: 0,
  generation: 1,
  worker: 1,
  retired: false,
  version: "",
  ready: false,
  reason: "",
  down: [],
  clients: 0,
  publishRate: 0,
  deliveryRate: 0,
};

export class Proxies {
  readonly #proxy: RunningProxy;
  readonly #own: Reporter;
  /** Also those that have lately gone, whose traffic stays in the charts. */
  readonly #known = new Map<string, Known>();
  #round = { untilMs: 0, rows: Promise.resolve<ProxyRow[]>([]) };
  #completeAtMs = 0;

  constructor(proxy: RunningProxy, own: Reporter) {
    this.#proxy = proxy;
    this.#own = own;
    proxy.fleet.peers.answer(TOPIC, (question) => own.report(question));
  }

  list(): Promise<ProxyRow[]> {
    if (performance.now() >= this.#round.untilMs) {
      const rows = this.#refresh().finally(() => (this.#round.untilMs = performance.now() + FRESH_MS));
      this.#round = { untilMs: Infinity, rows };
    }
    return this.#round.rows;
  }

  /** As of the last `list`. */
  history(): Sample[] {
    return sumHistories(
      this.#own.history,
      Array.from(this.#known.values(), ({ history }) => history),
    );
  }

  async clients(query: ClientQuery): Promise<Listing<ClientRow>> {
    const { others } = await this.#ask({ clients: query });
    const reports = [this.#own.report({ clients: query }), ...others];
    const rows = reports.flatMap(
      ({ status: { name: proxy, pid }, clients }) =>
        clients?.rows.map((row) => ({ ...row, proxy, pid })) ?? [],
    );
    const total = reports.reduce((sum, { clients }) => sum + (clients?.total ?? 0), 0);
    return { total, rows: topClients(rows, query.sort) };
  }

  async dependents(): Promise<Dependents> {
    const { others, silent } = await this.#ask({ dependents: true });
    const all = [this.#own.report({ dependents: true }), ...others].map(({ dependents }) => dependents);
    const isPartial = silent.length > 0 || all.some((each) => each?.isPartial !== false);
    return { isPartial, rows: all.flatMap((each) => each?.rows ?? []) };
  }

  async #refresh(): Promise<ProxyRow[]> {
    const askedAtMs = Date.now();
    const { others, silent } = await this.#ask({ historyMs: askedAtMs - this.#completeAtMs + OVERLAP_MS });
    // One that stays silent must not make the others send ever more.
    this.#completeAtMs =
      silent.length === 0 ? askedAtMs : Math.max(this.#completeAtMs, askedAtMs - 5 * OVERLAP_MS);
    for (const other of others) this.#remember(other);
    for (const [id, { heardAtMs }] of this.#known)
      if (Date.now() - heardAtMs > HISTORY_MS && !silent.includes(id)) this.#known.delete(id);
    return [
      { ...this.#own.report({}).status, self: true, silent: false },
      ...others.map(({ status }) => ({ ...status, self: false, silent: false })),
      ...silent.map((id) => ({ ...(this.#known.get(id)?.status ?? NEVER_HEARD), self: false, silent: true })),
    ].sort((a, b) => a.name.localeCompare(b.name) || b.generation - a.generation || a.worker - b.worker);
  }

  #remember({ id, timeMs, status, history }: Report): void {
    const heardAtMs = Date.now();
    const { lastTickMs = 0, history: before = [] } = this.#known.get(id) ?? {};
    const added = history
      .filter((tick) => tick.timeMs > lastTickMs)
      .map((tick) => ({ ...tick, timeMs: tick.timeMs + heardAtMs - timeMs }));
    this.#known.set(id, {
      status,
      heardAtMs,
      lastTickMs: history.at(-1)?.timeMs ?? lastTickMs,
      history: [...before, ...added].filter((tick) => tick.timeMs > heardAtMs - HISTORY_MS),
    });
  }

  /** This proxy's own processes are asked directly too, since they are peers only while a node is up. */
  async #ask(question: Question): Promise<{ others: Report[]; silent: string[] }> {
    const { fleet, process } = this.#proxy;
    const [peers, siblings = []] = await Promise.all([
      fleet.peers.ask(TOPIC, question, ANSWER_TIMEOUT_MS),
      process.allReports?.(question),
    ]);
    const reports = new Map<string, Report>();
    for (const answer of [...peers.answers.values(), ...siblings]) {
      const { data } = report.safeParse(answer);
      if (data && data.id !== this.#own.id) reports.set(data.id, data);
    }
    return { others: [...reports.values()], silent: peers.silent.filter((id) => !reports.has(id)) };
  }
}
