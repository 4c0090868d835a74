/**
 * Counts and rates, summed over the nodes. The home is asked first, in the caller's name, and so decides which rows
 * the caller sees. The others are asked under the proxy's own login, and only add counts to those rows.
 */

import type { Fleet, NodeApi } from "../../fleet/fleet.ts";
import type { Management } from "../../fleet/rabbit/management.ts";
import { type Answer, type Caller, withBody } from "./caller.ts";
import { tally, type Tally } from "./other-nodes.ts";
import {
  addCounts,
  COUNT_FIELDS,
  DEPTH_FIELDS,
  isCount,
  keepColumns,
  keyOf,
  type Row,
  sortRows,
} from "./rows.ts";
import { isAt, pathOf, type Target } from "./target.ts";

const LISTS = ["/api/queues", "/api/queues/*", "/api/exchanges", "/api/exchanges/*", "/api/vhosts"];
const ITEMS = ["/api/queues/*/*", "/api/exchanges/*/*", "/api/vhosts/*"];
const OVERVIEW = "/api/overview";

/** Another node has this long, plus so many times what the home took. KEDA's scaler gives up after 3 s. */
const PATIENCE_MS = 2000;
const PATIENCE_FACTOR = 4;
/** RabbitMQ's own limit. */
const LARGEST_PAGE = 500;

const STATISTICS = /^((lengths|msg_rates)_(age|incr)|disable_stats|enable_queue_totals)$/;
const PAGING = /^(page|page_size|name|use_regex|sort|sort_reverse)$/;

interface Page {
  readonly items: Row[];
  readonly page: number;
  readonly page_size: number;
  readonly page_count: number;
  readonly filtered_count: number;
}

export function isSummed(target: Target): boolean {
  if (isAt(target, OVERVIEW)) return true;
  const columns = columnsOf(target);
  const wantsCounts = !columns || [...columns, target.query.get("sort") ?? ""].some(isCount);
  return wantsCounts && isAt(target, ...LISTS, ...ITEMS);
}

export class SummedRead {
  readonly #target: Target;
  readonly #caller: Caller;
  readonly #fleet: Fleet;
  readonly #home: Management;
  readonly #others: readonly NodeApi[];
  readonly #beganMs = performance.now();

  constructor(target: Target, caller: Caller, fleet: Fleet, others: readonly NodeApi[]) {
    this.#target = target;
    this.#caller = caller;
    this.#fleet = fleet;
    this.#home = fleet.management();
    this.#others = others;
  }

  async answer(): Promise<Answer> {
    const answer = await this.#askHome();
    if (answer.status !== 200) return answer;
    const body = this.#home.parse<unknown>(answer.text);
    if (isAt(this.#target, OVERVIEW)) return this.#overview(answer, body as Row);
    if (isAt(this.#target, ...ITEMS)) return this.#item(answer, body as Row);
    if (!Array.isArray(body)) return this.#page(answer, body as Page);
    const counts = await this.#tally((management) => this.#rowsOf(management));
    return withBody(answer, this.#trim(this.#sort(await this.#add(body as Row[], counts))), counts.missing);
  }

  async #item(answer: Answer, row: Row): Promise<Answer> {
    const counts = await this.#tally(async (management) => {
      const other = await management.get<Row>(this.#pathElsewhere(STATISTICS));
      return other ? [other] : [];
    });
    return withBody(answer, this.#trim((await this.#add([row], counts))[0]), counts.missing);
  }

  async #page(answer: Answer, page: Page): Promise<Answer> {
    // The fullest queue of the fleet may be on the home's last page.
    const needsAll = this.#countSort !== undefined && page.page_count > 1;
    const rows = needsAll ? await this.#everyPage(page.filtered_count) : page.items;
    const counts = await this.#tally(async (management) => {
      if (needsAll) return this.#rowsOf(management);
      // Nodes nearly always have the same queues, and one page is far cheaper for a broker than all.
      const same = await management.get<Page>(this.#pathElsewhere(STATISTICS, PAGING)).catch(() => undefined);
      const keys = new Set(same?.items.map(keyOf));
      return same && rows.every((row) => keys.has(keyOf(row))) ? same.items : this.#rowsOf(management);
    });
    const start = needsAll ? (page.page - 1) * page.page_size : 0;
    const items = this.#sort(await this.#add(rows, counts)).slice(start, start + page.page_size);
    return withBody(answer, { ...page, item_count: items.length, items: this.#trim(items) }, counts.missing);
  }

  /** Another node's own overview would cover vhosts that are not the caller's, so its vhosts are added up here. */
  async #overview(answer: Answer, overview: Row): Promise<Answer> {
    const listed = await this.#caller.ask(this.#home, { method: "GET", url: "/api/vhosts?columns=name" });
    if (listed.status !== 200) return listed;
    const counts = await this.#tally((management) => this.#rowsOf(management, ["vhosts"]));
    const total = { ...(overview["queue_totals"] as Row), message_stats: overview["message_stats"] } as Row;
    let unavailable = 0;
    for (const vhost of await this.#add(this.#home.parse<Row[]>(listed.text), counts)) {
      addCounts(total, vhost);
      unavailable += vhost["messages_unavailable"] as number;
    }
    const depths = Object.fromEntries(DEPTH_FIELDS.map((field) => [field, total[field]]));
    const summed = {
      ...overview,
      message_stats: total["message_stats"],
      // With statistics turned off there are no totals.
      queue_totals: overview["queue_totals"] && { ...depths, messages_unavailable: unavailable },
    };
    return withBody(answer, this.#trim(summed), counts.missing);
  }

  async #everyPage(rowCount: number): Promise<Row[]> {
    const rows = new Map<string, Row>();
    for (let page = 1; page <= Math.ceil(rowCount / LARGEST_PAGE); page++) {
      // By name, since an order by count changes from one request to the next.
      const { status, text } = await this.#askHome({
        page: `${page}`,
        page_size: `${LARGEST_PAGE}`,
        sort: "name",
      });
      // The list has become shorter.
      if (status === 400 && page > 1) break;
      if (status !== 200) throw new Error(`the home answered ${status} for page ${page} of the list`);
      for (const row of this.#home.parse<Page>(text).items) rows.set(keyOf(row), row);
    }
    return [...rows.values()];
  }

  #askHome(changes: Readonly<Record<string, string>> = {}): Promise<Answer> {
    const { segments, query: asked } = this.#target;
    const query = new URLSearchParams(asked);
    const columns = columnsOf(this.#target);
    if (columns) query.set("columns", [...columns, "vhost", "name", this.#countSort ?? []].flat().join());
    for (const [name, value] of Object.entries(changes)) query.set(name, value);
    return this.#caller.ask(this.#home, { method: "GET", url: pathOf(segments, query) });
  }

  /** A node that lacks the vhost has no rows. */
  async #rowsOf(management: Management, segments?: readonly string[]): Promise<Row[]> {
    const query = this.#queryElsewhere([STATISTICS]);
    return (await management.get<Row[]>(pathOf(segments ?? this.#target.segments.slice(1), query))) ?? [];
  }

  #pathElsewhere(...kept: readonly RegExp[]): string {
    return pathOf(this.#target.segments.slice(1), this.#queryElsewhere(kept));
  }

  #queryElsewhere(kept: readonly RegExp[]): URLSearchParams {
    const pairs = [...this.#target.query].filter(([name]) => kept.some((names) => names.test(name)));
    return new URLSearchParams([...pairs, ["columns", ["vhost", "name", ...COUNT_FIELDS].join()]]);
  }

  #tally(read: (management: Management) => Promise<readonly Row[]>): Promise<Tally> {
    return tally(this.#others, PATIENCE_MS + PATIENCE_FACTOR * (performance.now() - this.#beganMs), read);
  }

  async #add(rows: Row[], { counted, unavailable }: Tally): Promise<Row[]> {
    const holdsMessages = this.#target.segments[1] !== "exchanges";
    for (const row of rows) {
      const key = keyOf(row);
      for (const node of counted) addCounts(row, node.get(key) ?? {});
      if (holdsMessages) row["messages_unavailable"] = unavailable.get(key) ?? 0;
    }
    if (this.#target.segments[1] === "queues") await this.#recount(rows.filter((row) => "messages" in row));
    return rows;
  }

  async #recount(rows: Row[]): Promise<void> {
    const queues = rows.map(({ vhost, name }) => ({ vhost: String(vhost), name: String(name) }));
    for (const [at, count] of (await this.#fleet.recount(queues)).entries()) {
      const row = rows[at]!;
      if (!count || (count.isBeingCarried && count.ready < Number(row["messages"]))) continue;
      const unacked = count.consumers > 0 ? Number(row["messages_unacknowledged"] ?? 0) : 0;
      row["messages"] = count.ready + unacked;
      row["messages_ready"] = count.ready;
      row["messages_unacknowledged"] = unacked;
    }
  }

  /** The sort key, if the home's order is not the fleet's. */
  get #countSort(): string | undefined {
    const key = this.#target.query.get("sort");
    return key !== null && isCount(key) ? key : undefined;
  }

  #sort(rows: Row[]): Row[] {
    const key = this.#countSort;
    return key === undefined ? rows : sortRows(rows, key, this.#target.query.get("sort_reverse") === "true");
  }

  #trim(value: unknown): unknown {
    const columns = columnsOf(this.#target)?.map((column) => column.split("."));
    return columns ? keepColumns(value, columns) : value;
  }
}

function columnsOf({ query }: Target): string[] | undefined {
  return query.get("columns")?.split(",");
}
