/** How a proxy gets its first record: from the nodes, or by founding the fleet. */

import type { Snapshot } from "../definitions/definitions.ts";
import { NOTHING } from "../definitions/reader.ts";
import { strangeTo } from "./admission.ts";
import type { MemberState } from "./node.ts";
import { chooseStart, fleetsOf, type Start, type Witness } from "./quorum.ts";
import { areTwins, type FleetRecord, has, setMark } from "./record.ts";
import type { FleetState } from "./state.ts";

/** Founding waits this long for nodes that may have contents and be booting. */
const GRACE_MS = 10_000;

export function witnesses({ members }: FleetState): Witness[] {
  return members.map(({ name, defaultTag, contact }) => ({ name, tag: defaultTag, found: contact?.found }));
}

/** The merged record of the fleet that this one is of. */
export function mergedWithOthers(state: FleetState, record: FleetRecord): FleetRecord {
  return fleetsOf(witnesses(state)).find((each) => each.record.fleet === record.fleet)?.record ?? record;
}

/** Undefined until every node has been read, or has failed to be. */
export function nextStart(state: FleetState): Start | undefined {
  const isPending = ({ probe, contact }: MemberState): boolean =>
    contact ? !contact.found && !contact.trouble : probe.alive === undefined;
  if (state.members.some(isPending)) return undefined;
  if (!state.source) return chooseStart(witnesses(state));
  // The node that served alone stays the home, unless another proxy has grown the fleet and moved it.
  const own = state.source.found;
  if (own?.kind !== "record") return own?.kind === "none" ? { kind: "found" } : undefined;
  const record = mergedWithOthers(state, own.record);
  // If it is stale it has served apart from the recorded home, and may have what that lacks.
  return { kind: "resume", record: setMark(record, own.node, "diverged", has(record, own.node, "stale")) };
}

/** The index of the node that has all that the others have, or why the fleet cannot be founded yet. */
export function chooseFounder(
  state: FleetState,
  read: readonly { name: string; contents: Snapshot }[],
  waitedMs: number,
): number | string {
  const { members } = state;
  const filled = read.filter(({ contents }) => strangeTo(state, NOTHING, contents).length > 0);
  const unread = members.find(({ contact, probe }) => probe.refused || (contact && !contact.found));
  if (unread && filled.length === 0)
    return `the other nodes are empty, and node ${unread.name} cannot be read`;
  if (waitedMs < GRACE_MS && unread?.contact)
    return `node ${unread.name} cannot be read yet, and gets ${GRACE_MS / 1000} s`;
  if (waitedMs < GRACE_MS && filled.length === 0 && read.length * 2 <= members.length)
    return `the nodes that answer are empty, so the others get ${GRACE_MS / 1000} s to start`;
  const index = read.findIndex((ours) =>
    read.every((theirs) => strangeTo(state, ours.contents, theirs.contents).length === 0),
  );
  if (index >= 0) return index;
  const names = filled.map(({ name }) => name).join(", ");
  return `nodes ${names} have different contents and no record: \`warren promote NODE\` chooses the home`;
}

/**
 * The record of another fleet, if every node has been read and none is left in this proxy's own. That happens when all
 * were wiped and a proxy that started since has founded the fleet anew.
 */
export function replacement(state: FleetState): FleetRecord | undefined {
  const own = state.record;
  const hasLeft = ({ contact }: MemberState): boolean => !!contact?.found && !contact.trouble && !contact.id;
  if (!own || !state.members.every(hasLeft)) return undefined;
  const all = witnesses(state);
  if (fleetsOf(all).some(({ record }) => record.fleet === own.fleet || areTwins(record, own)))
    return undefined;
  const start = chooseStart(all);
  return start.kind === "resume" ? start.record : undefined;
}
