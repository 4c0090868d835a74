/**
 * One node's copy of the shared values. RabbitMQ has no compare-and-set, so a write never replaces anything:
 * each is a new global parameter, a part, and parts are deleted only once a later one holds all that they did.
 */

import { z } from "zod";
import { PART_PREFIX } from "../own.ts";
import type { FleetHost } from "../host.ts";
import { type Management, path } from "../rabbit/management.ts";
import { beats, type Entry, type Row, type Shared } from "./shared.ts";

const PART_VERSION = 1;
const MAX_PARTS = 8;
/** Past this many new parts, one read of every parameter is cheaper than a read of each. */
const MAX_SINGLE_READS = 3;
const QUICK = { timeoutMs: 5000 };

const entry = z.object({
  stamp: z.number(),
  value: z.unknown().optional(),
  removedAt: z.number().optional(),
});
const part = z.object({
  version: z.literal(PART_VERSION),
  fleet: z.string(),
  rows: z.array(z.tuple([z.string(), z.string(), entry])),
});

interface Part {
  readonly fleet: string;
  readonly rows: readonly Row[];
}

interface Parameter {
  readonly name: string;
  readonly value: unknown;
}

export class Store {
  readonly #host: FleetHost;
  readonly #management: () => Management;
  /** Undefined for one of a later version, which is left alone. */
  readonly #parts = new Map<string, Part | undefined>();
  #held = new Map<string, Row>();
  #fleet = "";
  #sharedVersion = -1;

  constructor(host: FleetHost, management: () => Management) {
    this.#host = host;
    this.#management = management;
  }

  /** As the node had it when last read or written. */
  entry(table: string, key: string): Entry | undefined {
    return this.#held.get(`${table} ${key}`)?.[2];
  }

  /** Whether it is known to have the shared values as they are now. */
  isAt(shared: Shared): boolean {
    return this.#sharedVersion === shared.version;
  }

  reached(sharedVersion: number): void {
    this.#sharedVersion = sharedVersion;
  }

  /** The next read gives all of its rows. */
  reset(): void {
    this.#fleet = "";
  }

  lacks([table, key, entry]: Row): boolean {
    return beats(entry, this.entry(table, key));
  }

  /** Resolves to those of the node's rows that may be new. */
  async read(fleet: string): Promise<Iterable<Row>> {
    const management = this.#management();
    const known = [...this.#parts.keys()];
    const list = async (query: string): Promise<Parameter[]> =>
      (await management.list<Parameter>(`/global-parameters${query}`, QUICK)).filter(({ name }) =>
        name.startsWith(PART_PREFIX),
      );
    let listed = await list("?columns=name");
    const added = listed.filter(({ name }) => !this.#parts.has(name));
    const singly = added.length <= MAX_SINGLE_READS ? added : [];
    let read = (
      await Promise.all(
        singly.map(({ name }) => management.get<Parameter>(path`/global-parameters/${name}`, QUICK)),
      )
    ).filter((parameter) => parameter !== undefined);
    // One that has gone since the listing is in a part that the listing may have missed.
    if (read.length < added.length) listed = read = await list("");

    const names = new Set(listed.map(({ name }) => name));
    const gone = known.filter((name) => !names.has(name) && this.#parts.delete(name));
    for (const { name, value } of read) {
      if (!this.#parts.has(name)) this.#parts.set(name, part.safeParse(value).data as Part | undefined);
    }
    const ofFleet = (parts: (Part | undefined)[]): Part[] =>
      parts.filter((each): each is Part => each?.fleet === fleet);
    if (gone.length === 0 && fleet === this.#fleet) {
      const fresh = ofFleet(read.map(({ name }) => this.#parts.get(name)));
      merged(fresh, this.#held);
      return fresh.flatMap(({ rows }) => rows);
    }
    this.#fleet = fleet;
    if (gone.length > 0 || read.length === 0) this.#sharedVersion = -1;
    this.#held = merged(ofFleet([...this.#parts.values()]));
    return this.#held.values();
  }

  async write(fleet: string, rows: readonly Row[]): Promise<void> {
    if (rows.length === 0) return;
    const name = PART_PREFIX + this.#host.randomId();
    const body = { name, value: { version: PART_VERSION, fleet, rows } };
    await this.#management().call("PUT", path`/global-parameters/${name}`, { ...QUICK, body });
    this.#parts.set(name, { fleet, rows });
    if (fleet === this.#fleet) merged([{ fleet, rows }], this.#held);
  }

  /**
   * Joins the small parts into one. Only a joining of all may leave out what is void, which hides older values.
   * Another fleet's parts are left alone: of two that were founded at once, it may be the one that stands.
   */
  async compact(shared: Shared): Promise<void> {
    const fleet = this.#fleet;
    const own = [...this.#parts].flatMap(([name, each]) =>
      each?.fleet === fleet ? [{ name, ...each }] : [],
    );
    if (own.length <= MAX_PARTS) return;
    own.sort((a, b) => a.rows.length - b.rows.length);
    // Each part is rewritten only once the smaller ones have half its size, so that rewriting stays cheap.
    let rowCount = 0;
    const end = own.findIndex(({ rows }, index) => {
      if (index > MAX_PARTS / 2 && rows.length > 2 * rowCount) return true;
      rowCount += rows.length;
      return false;
    });
    const joined = end < 0 ? own : own.slice(0, end);
    const rows = [...merged(joined).values()].filter((row) => end >= 0 || !shared.isVoid(row));
    await this.write(fleet, rows);
    for (const { name } of joined) {
      await this.#management().call("DELETE", path`/global-parameters/${name}`, QUICK);
      this.#parts.delete(name);
    }
  }
}

function merged(parts: readonly Part[], into = new Map<string, Row>()): Map<string, Row> {
  for (const { rows } of parts) {
    for (const row of rows) {
      const id = `${row[0]} ${row[1]}`;
      if (beats(row[2], into.get(id)?.[2])) into.set(id, row);
    }
  }
  return into;
}
