/** What is read on the nodes and written to them: their records, their shared values and their versions. */

import type { Snapshot } from "../../definitions/definitions.ts";
import { plan } from "../../definitions/plan.ts";
import type { Row } from "../../peers/shared.ts";
import type { Moment } from "../lease.ts";
import type { ContactState } from "../node.ts";
import {
  areTwins,
  enrol,
  entryOf,
  type FleetRecord,
  type Found,
  moveHome,
  reconcile,
  type StoredRecord,
} from "../record.ts";
import type { FleetState } from "../state.ts";
import { type About, advance, compare, keep, keepWithHome, note, wake } from "./basics.ts";
import { decide } from "./decide.ts";

/** One for each proxy that has run lately. */
const MAX_VERSIONS = 8;

export function cannotStart(state: FleetState, { reason }: { reason: string }): void {
  state.startReason = reason;
  note(state, "warn", undefined, `cannot serve yet: ${reason}`);
}

/** Starts from a record that the nodes carry. Of two nodes with one id, `first` is the one. */
export function resumed(
  state: FleetState,
  { record, first }: { record: FleetRecord; first?: ContactState },
): void {
  if (!first && !state.source) state.blind = {};
  takeUp(state, record, first);
}

/** Every node has left this proxy's fleet, so it joins their new one as a restart would. */
export function replaced(state: FleetState, { record }: { record: FleetRecord }): void {
  state.shared.clear();
  state.lease.reset();
  for (const member of state.members) member.lastId = member.base = undefined;
  for (const contact of state.contacts()) contact.informed = contact.replayed = false;
  note(state, "warn", undefined, "every node has left this proxy's fleet, so it joins their new one");
  takeUp(state, record);
}

function takeUp(state: FleetState, record: FleetRecord, first?: ContactState): void {
  for (const contact of [...(first ? [first] : []), ...state.contacts()]) identify(state, contact, record);
  keepWithHome(state, record);
}

/** The first of `nodes` carries the record. The others are enrolled at once, which shows a proxy that founds it too its twin. */
export function founded(
  state: FleetState,
  { record, nodes }: { record: FleetRecord; nodes: readonly (About & { id: string })[] },
): void {
  const { contact: home } = nodes[0]!;
  for (const { contact, id } of nodes)
    if (contact === home || !state.contacts().some((other) => other.id === id))
      contact.id = contact.member.lastId = id;
  home.trouble = undefined;
  compare(state, home);
  keepWithHome(state, record);
  note(state, "info", home.name, `founded the fleet on node ${home.name}`);
}

/** The node has been made to carry this record under a new id. */
export function claimed(
  state: FleetState,
  { contact, id, record }: About & { id: string; record: FleetRecord },
): void {
  contact.id = contact.member.lastId = id;
  contact.trouble = undefined;
  compare(state, contact);
  keep(state, reconcile(state.record!, record));
}

/** The node carries this, as it has just been read or written. */
export function found(state: FleetState, event: About & { found: Found }): void {
  if (!event.contact.found) compare(state, event.contact);
  event.contact.found = event.found;
}

/** Merges a node's record into this proxy's. */
export function recordRead(state: FleetState, { contact, theirs }: About & { theirs: StoredRecord }): void {
  if (!state.record) return;
  if (areTwins(theirs.record, state.record)) {
    if (state.record.fleet < theirs.record.fleet) return;
    state.record = theirs.record;
  }
  // Another fleet's record that took the node from nobody came in with imported definitions, and is written over.
  const { fleet } = state.record;
  if (contact.id && theirs.record.fleet !== fleet && theirs.replaces !== fleet) return;
  if (!identify(state, contact, state.record)) {
    // Another fleet has adopted it.
    if (contact.id) advance(contact, "detach");
    contact.id = undefined;
    return;
  }
  const record = reconcile(state.record, theirs.record);
  keep(
    state,
    entryOf(record, theirs.node) ? record : enrol(record, theirs.node, state.tagOf(contact.member)),
  );
}

/** Takes the node as the one that its record names, if that is of this fleet. */
function identify(state: FleetState, contact: ContactState, record: FleetRecord): boolean {
  const theirs = contact.found;
  if (theirs?.kind !== "record" || theirs.record.fleet !== record.fleet) return false;
  if (state.contacts().some((other) => other !== contact && other.id === theirs.node)) return false;
  if (contact.id !== theirs.node) compare(state, contact);
  contact.id = contact.member.lastId = theirs.node;
  return true;
}

/** The home's definitions, from before any client was served. */
export function readBlind({ blind }: FleetState, { definitions }: { definitions: Snapshot }): void {
  if (blind) blind.definitions ??= definitions;
}

/** The home stays if its definitions have changed since this proxy started: its clients would never declare theirs again. */
export function homeChallenged(
  state: FleetState,
  { contact, definitions, theirs }: About & { definitions: Snapshot; theirs: FleetRecord },
): void {
  const [before, record] = [state.blind?.definitions, state.record!];
  if (!before || state.source !== contact) return;
  const steps = plan(definitions, before, { login: contact.member.config.username, diverged: false });
  if (steps.every(({ action }) => action === "keep")) return;
  // Only once, or two proxies on two sides could outbid each other for ever.
  state.blind = undefined;
  keep(state, moveHome(record, contact.id!, Math.max(record.home.epoch, theirs.home.epoch) + 1));
}

/**
 * The node has answered a question of `moment` for its shared values. It had this proxy's `registration` by then.
 * `isRestored` if it lacks a version that it was given before any other node, as a disk from a backup does.
 */
export function sharedRead(
  state: FleetState,
  event: About & { rows: Iterable<Row>; moment: Moment; registration: Row | undefined; isRestored: boolean },
): void {
  const { contact, rows, moment, registration, isRestored } = event;
  const { shared, peers, lease } = state;
  const { version } = shared;
  shared.merge(rows);
  if (isRestored && !contact.restored) {
    const { fences } = state.fencesOf(contact.id!);
    if (!fences.get(peers.self)?.held) fences.set(peers.self, { held: false, why: "it was restored" });
    contact.member.base = undefined;
    const message = `node ${contact.name} has an older disk than it had, and is caught up from the others`;
    note(state, "warn", contact.name, message);
  }
  contact.restored = isRestored;
  if (!contact.informed) {
    contact.informed = true;
    wake(state, contact, "replay");
    lease.met();
    for (const each of state.contacts()) wake(state, each, "record");
  }
  // Others may have stopped waiting for this proxy, which must then register again first.
  if (shared.version !== version) decide(state);
  if (registration && state.registry.own?.[2] === registration[2]) lease.asked(contact, moment);
  else wake(state, contact, "record");
}

export function exchanged(
  _state: FleetState,
  { contact, trouble }: About & { trouble: string | undefined },
): void {
  contact.trouble = trouble;
}

/** These were read on a node, or are on one already. */
export function rowsStored({ shared }: FleetState, { rows }: { rows: Iterable<Row> }): void {
  shared.merge(rows);
}

export function versioned(
  state: FleetState,
  { contact, row, changeCount }: About & { row: Row; changeCount: number },
): void {
  state.shared.merge([row]);
  contact.versionedAt = changeCount;
  const versions = state.shared.table(row[0]);
  const oldest = [...versions.live].sort(([, a], [, b]) => b.stamp - a.stamp).slice(MAX_VERSIONS);
  for (const [proxy] of oldest) versions.remove(proxy);
}

/** A restored node has caught up, or is to be taken as it is. */
export function diskAccepted(_state: FleetState, { contact }: About): void {
  contact.restored = false;
}
