/** The values that all proxies of a fleet share, and how two copies of them become one. No I/O. */

import type { Clock } from "../host.ts";

/** A value, or the note that the value with this stamp was removed. */
export interface Entry<Value = unknown> {
  readonly stamp: number;
  readonly value?: Value;
  /** In ms since 1970. */
  readonly removedAt?: number;
}

/** A table's name, a key in it, and the entry. */
export type Row = readonly [table: string, key: string, entry: Entry];

/** The later stamp wins. A removal beats the value that it saw and no later one. */
export function beats(entry: Entry, other: Entry | undefined): boolean {
  if (!other || entry.stamp !== other.stamp) return !other || entry.stamp > other.stamp;
  if (entry.removedAt !== undefined || other.removedAt !== undefined) return other.removedAt === undefined;
  return entry.value !== other.value && textOf(entry) > textOf(other);
}

/** Each write compares every entry with each node's copy of it. */
const texts = new WeakMap<Entry, string>();

function textOf(entry: Entry): string {
  if (!texts.has(entry)) texts.set(entry, JSON.stringify(entry.value));
  return texts.get(entry)!;
}

export class Table<Value> {
  readonly name: string;
  /** Rises with each value that is set, here or elsewhere, also one that is first seen as removed. */
  writes = 0;
  /** Removals included. */
  readonly all = new Map<string, Entry<Value>>();
  readonly live = new Map<string, Entry<Value>>();
  readonly #shared: Shared;

  constructor(shared: Shared, name: string) {
    this.#shared = shared;
    this.name = name;
  }

  get(key: string): Value | undefined {
    return this.live.get(key)?.value;
  }

  /** The value must be JSON, and is never changed afterwards. By default it beats every value seen so far. */
  set(key: string, value: Value, stamp: number = this.#shared.nextStamp()): Row {
    const row: Row = [this.name, key, { stamp, value }];
    this.#shared.merge([row]);
    return row;
  }

  /** The row that would remove the entry as it is now, and leave any that another proxy sets meanwhile. */
  removal(key: string, stamp: number = this.all.get(key)?.stamp ?? 0): Row {
    return [this.name, key, { stamp, removedAt: this.#shared.clock.wallMs() }];
  }

  remove(key: string): void {
    if (this.live.has(key)) this.#shared.merge([this.removal(key)]);
  }
}

const HORIZON = "horizon";

export class Shared {
  readonly clock: Pick<Clock, "wallMs">;
  /** Rises with every change. */
  version = 0;
  readonly #tables = new Map<string, Table<unknown>>();
  readonly #listeners: (() => void)[] = [];
  readonly #expires: (table: string) => boolean;
  #lastStamp = 0;
  #notifying = false;

  /** `expires` names the tables whose values, too, are void from before the horizon. */
  constructor(clock: Pick<Clock, "wallMs">, expires: (table: string) => boolean) {
    this.clock = clock;
    this.#expires = expires;
  }

  table<Value>(name: string): Table<Value> {
    let table = this.#tables.get(name);
    if (!table) this.#tables.set(name, (table = new Table(this, name)));
    return table as Table<Value>;
  }

  /** Called soon after changes, once for all that came together. */
  onChange(listener: () => void): void {
    this.#listeners.push(listener);
  }

  /** The time in ms, and yet above every stamp seen, so that a wrong clock cannot put an effect before its cause. */
  nextStamp(): number {
    return (this.#lastStamp = Math.max(this.#lastStamp + 1, Math.floor(this.clock.wallMs())));
  }

  /** Removals from before this time are forgotten. */
  get horizon(): number {
    return (this.#tables.get(HORIZON)?.get("") as number | undefined) ?? 0;
  }

  /** Whether the horizon has passed it, so that it is kept nowhere. */
  isVoid([table, , { stamp, removedAt }]: Row): boolean {
    const { horizon } = this;
    return stamp <= horizon && (removedAt === undefined ? this.#expires(table) : removedAt <= horizon);
  }

  /** Moves the horizon, if there are removals to forget. Every node must have them, and no value expires by it. */
  forgetBefore(wallMs: number): void {
    const rows = [...this.rows()];
    const oldest = rows.filter(([table, , entry]) => entry.removedAt === undefined && this.#expires(table));
    const horizon = oldest.reduce((least, [, , { stamp }]) => Math.min(least, stamp - 1), wallMs);
    if (rows.some(([, , { removedAt = Infinity, stamp }]) => Math.max(removedAt, stamp) <= horizon))
      this.table<number>(HORIZON).set("", horizon, horizon);
  }

  *rows(): Generator<Row> {
    for (const { name, all } of this.#tables.values())
      for (const [key, entry] of all) yield [name, key, entry];
  }

  merge(rows: Iterable<Row>): void {
    const { version, horizon } = this;
    for (const row of rows) this.#take(row);
    if (this.horizon !== horizon) for (const row of this.rows()) if (this.isVoid(row)) this.#forget(row);
    if (this.version !== version) this.#notify();
  }

  /** Forgets everything, as a restart would. */
  clear(): void {
    for (const row of this.rows()) this.#forget(row);
    this.#notify();
  }

  #notify(): void {
    if (this.#notifying) return;
    this.#notifying = true;
    queueMicrotask(() => {
      this.#notifying = false;
      for (const listener of this.#listeners) listener();
    });
  }

  #take(row: Row): void {
    const [name, key, entry] = row;
    const table = this.table(name);
    const known = table.all.get(key);
    if (!beats(entry, known)) return;
    if (this.isVoid(row)) return this.#forget(row);
    this.#lastStamp = Math.max(this.#lastStamp, entry.stamp);
    if (entry.stamp !== known?.stamp) table.writes++;
    table.all.set(key, entry);
    if (entry.removedAt === undefined) table.live.set(key, entry);
    else table.live.delete(key);
    this.version++;
  }

  #forget([name, key]: Row): void {
    const table = this.table(name);
    if (table.all.delete(key)) this.version++;
    table.live.delete(key);
  }
}
