/** Which node is the home. */

import { candidates, isFit, isHomeMovable, successors } from "../homes.ts";
import type { ContactState } from "../node.ts";
import { has, moveHome, setMark } from "../record.ts";
import type { FleetState } from "../state.ts";
import { keep, keepWithHome } from "./basics.ts";

/** A home that another proxy chose gets this long to answer this one, which may be about to redial. */
const NEW_HOME_GRACE_MS = 1000;
/** Moving the home reorders messages, so it must be this many times later than a slow node. */
const SLOW_HOME_FACTOR = 5;

export function elect(state: FleetState): void {
  const { markedAbsent, leftHomes } = state;
  const present = new Map(
    state.contacts().flatMap((each) => (each.id && each.informed ? [[each.id, each]] : [])),
  );
  for (const id of present.keys()) {
    markedAbsent.delete(id);
    leftHomes.delete(id);
  }
  if (present.size === state.members.length) state.blind = undefined;
  const { node, epoch } = state.record!.home;
  if (state.term?.epoch !== epoch || state.term.node !== node) {
    const movableAt = leftHomes.has(node) ? Infinity : state.clock.nowMs() + NEW_HOME_GRACE_MS;
    state.term = { epoch, node, movableAt };
  }
  const recorded = present.get(node);
  if (recorded) state.term.movableAt = 0;
  state.source = recorded && isFit(state, recorded) ? recorded : undefined;

  const next = successors(state)[0] ?? (state.source ? undefined : candidates(state)[0]);
  if (next && (state.source ? givesWay(state, state.source, next) : isHomeMovable(state))) {
    if (!recorded) leftHomes.add(node);
    if (!recorded?.restored && !(recorded && has(state.record!, node, "draining")))
      state.deposed.set(node, { epoch });
    keepWithHome(state, moveHome(state.record!, next.id!));
    state.source = next;
  }

  for (const { id } of state.source ? state.record!.nodes : []) {
    if (markedAbsent.has(id) || state.contacts().some((each) => each.id === id)) continue;
    markedAbsent.add(id);
    keep(state, setMark(state.record!, id, "stale", true));
  }
  for (const contact of present.values()) contact.isSlow = isSlow(state, contact);
}

/** A home that is marked draining serves until another is up. */
function givesWay(state: FleetState, home: ContactState, next: ContactState): boolean {
  const isLate = Math.min(...home.member.probe.roundTripsMs) > lateMs(state, next, SLOW_HOME_FACTOR);
  return next.stage === "admitted" && (isLate || has(state.record!, home.id!, "draining"));
}

/** It takes several late answers in a row to be slow, and as many prompt ones to recover. */
function isSlow(state: FleetState, contact: ContactState): boolean {
  const { source } = state;
  if (!source || contact === source) return false;
  const times = contact.member.probe.roundTripsMs;
  return contact.isSlow
    ? Math.max(...times) > lateMs(state, source, 0.5)
    : Math.min(...times) > lateMs(state, source, 1);
}

/** A busy proxy hears every node late, so lateness is measured against another node. */
function lateMs({ health }: FleetState, other: ContactState, factor: number): number {
  return factor * health.slowAfterMs + 2 * Math.max(...other.member.probe.roundTripsMs);
}
