/** A node's way from answering its probe to taking publishes, and back. */

import { abridge } from "../../../support/text.ts";
import type { Drift, Item, Snapshot } from "../../definitions/definitions.ts";
import { isoTime } from "../../host.ts";
import { type Began, isOutdated, whyFenced } from "../admission.ts";
import { standIn } from "../homes.ts";
import { ABSENT, type Change, deletesOf, keyOfDefinition, writtenKey } from "../missed.ts";
import { hasJoined, moveHome } from "../record.ts";
import type { FleetState } from "../state.ts";
import { type About, advance, compare, keepWithHome, markStale, note, trust, wake } from "./basics.ts";
import { obeyFences } from "./fencing.ts";
import { followRemoval } from "./holdings.ts";

/** A node that is up stays so this long while it cannot be compared. */
const PATIENCE_MS = 10_000;
const REMEMBERED_DECLARES = 10_000;

type Drifting = About & { readonly drift: readonly Drift[] };

/** Writes the change down for each node that is `lacking` it. */
export function changed(
  state: FleetState,
  {
    changes,
    keys,
    lacking,
  }: { changes: readonly Change[]; keys: readonly string[]; lacking: readonly string[] },
): void {
  const { shared } = state;
  count(state, keys);
  for (const change of changes) followRemoval(state, change);
  const stamps = changes.map(() => shared.nextStamp());
  for (const [index, change] of changes.entries()) {
    if (change.kind !== "definition") continue;
    const key = writtenKey(change.of, change.key, change.digest ?? ABSENT);
    shared.merge([state.written.removal(key, stamps[index])]);
  }
  const rows = state.targets().flatMap((id) => {
    const fences = state.fencesOf(id);
    if (!lacking.includes(id)) for (const key of keys) fences.missed.remove(key);
    // One that has never joined holds no messages, and is filled by comparison.
    const owed = lacking.includes(id) && hasJoined(state.record!, id) ? changes : [];
    return owed.map((change, index) => fences.add(change, stamps[index]!)).filter((row) => row !== undefined);
  });
  if (rows.length > 0) state.effects.push({ kind: "announce", rows });
}

/** A write has made these on the home, and is about to be written down for the nodes that lack it. */
export function itemsMade(state: FleetState, { items }: { items: readonly Item[] }): void {
  const { owedItems } = state;
  const tables = state.targets().map((id) => state.fencesOf(id).missed.live);
  for (const key of owedItems.keys()) if (!tables.some((missed) => missed.has(key))) owedItems.delete(key);
  for (const item of items) owedItems.set(keyOfDefinition(item.kind, item.key), item);
}

function count(state: FleetState, keys: readonly string[]): void {
  const { declared } = state;
  for (const key of keys) {
    const isDeclare = deletesOf(key).length > 0 && !key.startsWith('["binding"');
    if (isDeclare && declared.has(key)) continue;
    if (key.includes('.delete"') || declared.size >= REMEMBERED_DECLARES) declared.clear();
    if (isDeclare) declared.add(key);
    state.changeCount++;
  }
}

/** The node refused what the home accepted. It takes no publishes until it has been compared again. */
export function disagreed(
  state: FleetState,
  { contact, reason }: { contact: About["contact"] | undefined; reason: string },
): void {
  // The core waits for a view, also an unchanged one.
  state.lastView = "";
  if (!contact || contact === state.home) return;
  advance(contact, "demote", reason);
  contact.repairs++;
  compare(state, contact);
}

export function replayed(state: FleetState, { contact, trouble }: About & { trouble?: string }): void {
  contact.replayTrouble = trouble && `it cannot catch up: ${trouble}`;
  if (trouble) return;
  if (!contact.replayed || contact.stage !== "admitted") wake(state, contact, "sync");
  contact.replayed = true;
}

export function waits(_state: FleetState, { contact, reason }: About & { reason: string }): void {
  contact.reason = reason;
}

export function copying(state: FleetState, { contact }: About): void {
  // The reason of the last attempt may tell an operator what to do, so a retry leaves it in view.
  if (!contact.drift.some(({ effect, access }) => effect === "differs" && access))
    contact.reason = "copying the home's definitions";
  contact.member.isNew ||= !hasJoined(state.record!, contact.id!);
}

export function attaching(_state: FleetState, { contact }: About): void {
  advance(contact, "attach", "attaching clients");
}

export function attached(_state: FleetState, { contact }: About): void {
  advance(contact, "attached", "checking that it routes as the home does");
}

export function servesAlone(_state: FleetState, { contact }: About): void {
  advance(contact, "serve");
}

export function compared(state: FleetState, { contact, drift }: Drifting): void {
  contact.drift = drift;
  if (contact !== state.source) contact.comparedAt = isoTime(state.clock);
  if (!drift.some(({ effect }) => effect === "differs")) contact.doubtedSinceMs = undefined;
}

/** `drift` is what keeps it out. */
export function differs(state: FleetState, { contact, drift }: Drifting): void {
  const { member, name } = contact;
  const what = abridge(
    drift.map((one) => one.what),
    2,
  ).join("; ");
  const choice =
    `it served apart from the home, so nothing is removed from it (${what}): ` +
    `\`warren promote NODE\` chooses whose definitions stand`;
  const unknown =
    `it was the home, and there is no telling which side changed since (${what}): \`warren adopt ${name}\` ` +
    `makes it like the home, and \`warren promote ${name}\` makes the others like it`;
  const reason = state.has(member, "diverged") ? choice : state.isForked(contact) ? unknown : what;
  lacks(state, { contact, reason });
  markStale(state, member);
}

/** It lacks something that only a client or time can give it, and could take over all the same. */
export function lacks(_state: FleetState, { contact, reason }: About & { reason: string }): void {
  contact.reason = reason;
  advance(contact, "demote");
}

/** A comparison has found it like the home, but for what is `awaited`. */
export function foundAlike(
  state: FleetState,
  { contact, began, awaited }: About & { began: Began; awaited: string | undefined },
): void {
  const why = whyFenced(state, contact);
  if (why) contact.reason = why;
  if (why || isOutdated(state, contact, began)) return;
  // The queues it may still lack end with the home, so it can already take over if the home fails.
  trust(state, contact.id!);
  obeyFences(state);
  if (awaited) contact.reason = awaited;
  else if (contact.repairs === began.repairs) advance(contact, "admit");
}

/** A turn of the node's sync has ended, with this `trouble` if it could not be compared. */
export function synced(
  state: FleetState,
  { contact, trouble }: About & { trouble: string | undefined },
): void {
  const { source, clock } = state;
  const homeTrouble = source?.trouble ?? source?.syncTrouble;
  contact.syncTrouble = trouble;
  if (source && (contact.found || contact.trouble)) contact.tried = true;
  if (trouble === undefined) return;
  if (contact.stage !== "admitted") contact.reason = trouble;
  else if (contact !== source) {
    contact.doubtedSinceMs ??= clock.nowMs();
    // When it is the home that cannot be read, no other node is any better than this one.
    if (clock.nowMs() - contact.doubtedSinceMs <= PATIENCE_MS || homeTrouble) return;
    lacks(state, { contact, reason: trouble });
    if (contact.trouble) markStale(state, contact.member);
  }
}

/** The direct edits of a former home are on the new one up to `epoch`, or with none there are no such edits. */
export function carriedForward(
  state: FleetState,
  { contact, stamp, epoch }: About & { stamp: number; epoch?: number },
): void {
  if (epoch !== undefined) state.carried.set(contact.id!, epoch);
  state.shared.merge([state.deposed.removal(contact.id!, stamp)]);
}

/** No other proxy has a home, and this node, with these definitions, offers to be it. */
export function standsIn(
  state: FleetState,
  { contact, definitions }: About & { definitions: Snapshot },
): void {
  const id = contact.id!;
  if (standIn(state) !== contact || state.fencesOf(id).owedCount > 0) return;
  const { node: last, epoch } = state.record!.home;
  const lastHome = state.members.find((member) => state.idOf(member) === last);
  if (id !== last && lastHome) {
    // All that the last home has beyond this node is carried forward when it returns.
    lastHome.base = { definitions, epoch };
    state.deposed.set(last, { epoch, by: state.peers.self });
  }
  const message = `every node that answers was fenced, and node ${contact.name} has caught up`;
  note(state, "warn", contact.name, message);
  trust(state, id);
  keepWithHome(state, moveHome(state.record!, id));
}
