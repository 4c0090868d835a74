/** What an operator orders, once the command's checks have passed. */

import type { ContactState, MemberState } from "../node.ts";
import { makeHome, moveHome, setMark } from "../record.ts";
import type { FleetState } from "../state.ts";
import { type About, compare, keep, keepWithHome } from "./basics.ts";
import { giveUpHoldings } from "./holdings.ts";

/** The node becomes the home as it is, and what it still owes is forgotten. */
export function promoted(state: FleetState, { contact }: About): void {
  const id = contact.id!;
  const fences = state.fencesOf(id);
  if (fences.isFenced) keep(state, setMark(state.record!, id, "stale", true));
  for (const { key } of fences.owed()) fences.missed.remove(key);
  for (const node of state.deposed.live.keys()) state.deposed.remove(node);
  fences.lift();
  keepWithHome(state, makeHome(state.record!, id));
}

/** A forked node is only behind from now on, so sync makes it like the home. */
export function adopted(state: FleetState, { contact }: About): void {
  state.deposed.remove(contact.id!);
  keep(state, setMark(state.record!, contact.id!, "diverged", false));
  compare(state, contact);
}

/** Of one vhost, or of the whole node, which as the home gives way to `successor`. */
export function drained(
  state: FleetState,
  event: {
    member: MemberState;
    id: string;
    vhost: string | undefined;
    isNew: boolean;
    wasDown: boolean;
    successor: ContactState | undefined;
  },
): void {
  const { member, id, vhost, isNew, wasDown, successor } = event;
  const { contact } = member;
  // One that is given again as a last check counts again.
  if (isNew || contact?.drains.get(vhost)?.drained) contact?.drains.delete(vhost);
  if (isNew && vhost !== undefined) member.vhostDrains.delete(vhost);
  if (vhost !== undefined) return;
  if (wasDown && !contact) giveUpHoldings(state, id);
  const record = successor ? moveHome(state.record!, successor.id!) : state.record!;
  keep(state, setMark(record, id, "draining", true));
}

export function undrained(state: FleetState, { id }: { id: string }): void {
  keep(state, setMark(state.record!, id, "draining", false));
}

/** A reload is about to remove these nodes and no others, and the home among them gives way to `successor`. */
export function leaving(
  state: FleetState,
  { members, successor }: { members: readonly MemberState[]; successor?: ContactState | undefined },
): void {
  for (const member of state.members) member.leaving = members.includes(member);
  if (successor && state.record) keep(state, moveHome(state.record, successor.id!));
}
