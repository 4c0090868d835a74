/** The record that every node of a fleet carries, and how two copies become one. All of it is pure. */

import { z } from "zod";

export const RECORD_VERSION = 1;

const MAX_TRAIL = 16;
/** Each replaced disk leaves an entry behind. Only the newest few are kept for each tag. */
const MAX_ENTRIES_PER_TAG = 8;
/** Two proxies that start together can each found the fleet, within this time of each other. */
const TWIN_WINDOW_MS = 10_000;

const id = z.string().regex(/^[a-zA-Z0-9]{1,64}$/);
const mark = z.object({ set: z.boolean(), count: z.int().nonnegative() });
const term = z.object({ node: id, epoch: z.int().positive() });
const entry = z.object({ id, tag: id, serial: z.int(), stale: mark, draining: mark, diverged: mark });
const shared = z.object({
  fleet: id,
  foundedAt: z.int(),
  home: term.extend({ trail: z.array(term) }),
  nodes: z.array(entry),
});
const own = z.object({ node: id, brokers: z.array(z.string()), replaces: id.optional() });

export type Mark = Readonly<z.infer<typeof mark>>;
export type MarkName = "stale" | "draining" | "diverged";
export type Entry = Readonly<z.infer<typeof entry>>;
/** The part that is the same on every node. */
export type FleetRecord = Readonly<z.infer<typeof shared>>;

export interface StoredRecord {
  readonly kind: "record";
  readonly record: FleetRecord;
  readonly node: string;
  readonly brokers: readonly string[];
  /** The fleet that the node was taken from. */
  readonly replaces?: string | undefined;
}

/** What a node was found to carry. */
export type Found =
  | StoredRecord
  | { readonly kind: "none" }
  | { readonly kind: "unreadable" }
  | { readonly kind: "newer"; readonly version: number };

/** `brokers` are the node's Erlang names. A record that names none of them came in with imported definitions. */
export function parseRecord(value: unknown, brokers: readonly string[]): Found {
  if (value === undefined) return { kind: "none" };
  const version = z.object({ version: z.number() }).safeParse(value).data?.version;
  if (version !== undefined && version > RECORD_VERSION) return { kind: "newer", version };
  const record = shared.safeParse(value).data;
  const owner = own.safeParse(value).data;
  if (version !== RECORD_VERSION || !record || !owner) return { kind: "unreadable" };
  if (!owner.brokers.some((name) => brokers.includes(name))) return { kind: "none" };
  return { kind: "record", record, ...owner };
}

/** `over` is what the node carries now. */
export function storedValue(
  record: FleetRecord,
  node: string,
  brokers: readonly string[],
  over?: Found,
): object {
  const last = over?.kind === "record" ? over : undefined;
  const replaces = last?.record.fleet === record.fleet ? last.replaces : last?.record.fleet;
  return { version: RECORD_VERSION, node, brokers, ...(replaces && { replaces }), ...record };
}

export function entryOf(record: FleetRecord, node: string): Entry | undefined {
  return record.nodes.find((other) => other.id === node);
}

/** A node that the record does not know is stale. */
export function has(record: FleetRecord, node: string, name: MarkName): boolean {
  return entryOf(record, node)?.[name].set ?? name === "stale";
}

/** A node is enrolled stale, and that mark is first cleared as it joins. */
export function hasJoined(record: FleetRecord, node: string): boolean {
  return (entryOf(record, node)?.stale.count ?? 0) > 1;
}

export function setMark(record: FleetRecord, node: string, name: MarkName, set: boolean): FleetRecord {
  return has(record, node, name) === set ? record : stampMark(record, node, name, set);
}

/** Counts even when the value stays, so that it also outweighs a change that another proxy is making now. */
export function stampMark(record: FleetRecord, node: string, name: MarkName, set: boolean): FleetRecord {
  const nodes = record.nodes.map((other) =>
    other.id === node ? { ...other, [name]: { set, count: other[name].count + 1 } } : other,
  );
  return { ...record, nodes };
}

/** Adds the node, stale. */
export function enrol(record: FleetRecord, node: string, tag: string): FleetRecord {
  if (entryOf(record, node)) return stampMark(record, node, "stale", true);
  const serial = Math.max(0, ...record.nodes.map((other) => other.serial)) + 1;
  const clear = { set: false, count: 0 };
  const added = { id: node, tag, serial, stale: { set: true, count: 1 }, draining: clear, diverged: clear };
  return { ...record, nodes: tidy([...record.nodes, added]) };
}

export function foundRecord(
  fleet: string,
  foundedAt: number,
  home: string,
  nodes: readonly { id: string; tag: string }[],
): FleetRecord {
  const empty: FleetRecord = { fleet, foundedAt, home: { node: home, epoch: 1, trail: [] }, nodes: [] };
  const record = nodes.reduce((sum, node) => enrol(sum, node.id, node.tag), empty);
  return setMark(record, home, "stale", false);
}

export function moveHome(record: FleetRecord, node: string, epoch = record.home.epoch + 1): FleetRecord {
  const { trail, ...last } = record.home;
  return { ...record, home: { node, epoch, trail: [...trail, last].slice(-MAX_TRAIL) } };
}

/** A stale home has another history than the rest, so they must be synced from it before they serve. */
export function makeHome(before: FleetRecord, id: string): FleetRecord {
  let record = before.home.node === id && !has(before, id, "stale") ? before : moveHome(before, id);
  for (const other of before.nodes) {
    record = setMark(record, other.id, "diverged", false);
    if (has(before, id, "stale")) record = setMark(record, other.id, "stale", other.id !== id);
  }
  return setMark(record, id, "draining", false);
}

/** Makes a node from outside the home. Its contents have nothing to do with the others', so each keeps its own until it is adopted. */
export function makeStrangerHome(record: FleetRecord, id: string, tag: string): FleetRecord {
  const made = makeHome(enrol(record, id, tag), id);
  return record.nodes.reduce((sum, other) => setMark(sum, other.id, "diverged", true), made);
}

/** Commutative, associative and idempotent, so proxies agree in whatever order they read the nodes. */
export function merge(a: FleetRecord, b: FleetRecord): FleetRecord {
  const entries = new Map(a.nodes.map((node) => [node.id, node]));
  for (const theirs of b.nodes) {
    const mine = entries.get(theirs.id) ?? theirs;
    entries.set(theirs.id, {
      id: mine.id,
      tag: mine.tag < theirs.tag ? mine.tag : theirs.tag,
      serial: Math.max(mine.serial, theirs.serial),
      stale: mergeMark(mine.stale, theirs.stale),
      draining: mergeMark(mine.draining, theirs.draining),
      diverged: mergeMark(mine.diverged, theirs.diverged),
    });
  }
  return { ...byHome(a, b)[0], nodes: tidy([...entries.values()]) };
}

/**
 * Merges, and notices when each copy's home served without the other's. The nodes of the history that lost
 * may hold edits that the home never saw, so they are marked `diverged`, and sync removes nothing from them.
 */
export function reconcile(a: FleetRecord, b: FleetRecord): FleetRecord {
  const [winner, loser] = byHome(a, b);
  let record = merge(a, b);
  const home = record.home.node;
  const forked = !descends(winner.home, loser.home) && has(winner, loser.home.node, "stale");
  if (!forked && !has(record, home, "stale")) return record;
  for (const { id: node } of record.nodes) {
    if (node === home || !has(winner, node, "stale") || has(loser, node, "stale")) continue;
    record = setMark(setMark(record, node, "stale", true), node, "diverged", true);
  }
  // A stale home gives way to a node that both histories trust. If there is none, it stands.
  const trusted = record.nodes.some(({ stale, draining }) => !stale.set && !draining.set);
  const yields = trusted && has(record, home, "stale");
  return setMark(setMark(record, home, "stale", yields), home, "diverged", yields);
}

/** Two foundings of one fleet. The one with the lower id stands, and the other is forgotten. */
export function areTwins(a: FleetRecord, b: FleetRecord): boolean {
  return (
    a.fleet !== b.fleet &&
    Math.abs(a.foundedAt - b.foundedAt) < TWIN_WINDOW_MS &&
    a.nodes.some((node) => entryOf(b, node.id))
  );
}

function descends(later: FleetRecord["home"], earlier: FleetRecord["home"]): boolean {
  const terms = [...later.trail, later];
  const forgotten = earlier.epoch < terms[0]!.epoch;
  return forgotten || terms.some(({ node, epoch }) => node === earlier.node && epoch === earlier.epoch);
}

/** The copy whose home wins, then the other. */
function byHome(a: FleetRecord, b: FleetRecord): [FleetRecord, FleetRecord] {
  const tieBreak = ({ home }: FleetRecord): string => JSON.stringify([home.node, home.trail]);
  const first = a.home.epoch === b.home.epoch ? tieBreak(a) <= tieBreak(b) : a.home.epoch > b.home.epoch;
  return first ? [a, b] : [b, a];
}

function mergeMark(a: Mark, b: Mark): Mark {
  if (a.count !== b.count) return a.count > b.count ? a : b;
  return a.set ? a : b;
}

function tidy(entries: readonly Entry[]): Entry[] {
  const seen = new Map<string, number>();
  return entries
    .toSorted((a, b) => b.serial - a.serial || (a.id < b.id ? -1 : 1))
    .filter(({ tag }) => {
      seen.set(tag, (seen.get(tag) ?? 0) + 1);
      return seen.get(tag)! <= MAX_ENTRIES_PER_TAG;
    })
    .reverse();
}
