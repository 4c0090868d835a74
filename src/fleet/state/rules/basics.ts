/** The small changes that all rules are made of. */

import type { FleetEvent } from "../../journal.ts";
import type { Effect } from "../effects.ts";
import { type ContactState, type MemberState, stageAfter, type Transition } from "../node.ts";
import { type FleetRecord, setMark } from "../record.ts";
import type { FleetState } from "../state.ts";

/** Most events are about one node. */
export interface About {
  readonly contact: ContactState;
}

export function note(
  state: FleetState,
  level: FleetEvent["level"],
  node: string | undefined,
  message: string,
  details: string[] = [],
): void {
  state.effects.push({ kind: "note", level, node, message, details });
}

export function wake(
  state: FleetState,
  contact: ContactState,
  loop: (Effect & { kind: "wake" })["loop"],
): void {
  state.effects.push({ kind: "wake", contact, loop });
}

export function compare(state: FleetState, contact: ContactState): void {
  state.effects.push({ kind: "compare", contact });
}

/** `reason` says why the node is not admitted, if this changes its stage. */
export function advance(contact: ContactState, transition: Transition, reason = contact.reason): void {
  const stage = stageAfter(contact.stage, transition);
  if (stage !== contact.stage) contact.reason = reason;
  contact.stage = stage;
  if (stage === "admitted") contact.member.isNew = false;
  else contact.isUnfencedSinceHome = false;
}

/** Takes this record for the proxy's own, and has it written to the nodes soon. */
export function keep(state: FleetState, record: FleetRecord): void {
  if (record === state.record || JSON.stringify(record) === JSON.stringify(state.record)) return;
  state.record = record;
  for (const contact of state.contacts()) {
    wake(state, contact, "record");
    wake(state, contact, "drain");
    if (contact.stage !== "admitted") wake(state, contact, "sync");
  }
}

/** The same for a record whose home was chosen here, or has had its chance to answer. */
export function keepWithHome(state: FleetState, record: FleetRecord): void {
  keep(state, record);
  state.term = { ...state.record!.home, movableAt: 0 };
}

export function markStale(state: FleetState, member: MemberState): void {
  const [id, { record }] = [state.idOf(member), state];
  if (id && record && id !== record.home.node) keep(state, setMark(record, id, "stale", true));
}

/** The node is neither behind nor forked. */
export function trust(state: FleetState, id: string): void {
  state.fencesOf(id).lift();
  state.deposed.remove(id);
  keep(state, setMark(setMark(state.record!, id, "stale", false), id, "diverged", false));
}
