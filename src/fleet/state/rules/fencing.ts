/** This proxy's own fences, and its obeying everyone's. */

import type { Row } from "../../peers/shared.ts";
import type { Held } from "../effects.ts";
import { type FleetRecord, reconcile, setMark } from "../record.ts";
import type { FleetState } from "../state.ts";
import { advance, compare, keep, wake } from "./basics.ts";

/** Takes a node out that is behind, or has been since the last look. */
export function obeyFences(state: FleetState): void {
  for (const contact of state.contacts()) {
    if (!contact.id) continue;
    const fences = state.fencesOf(contact.id);
    const isNews = contact.revision !== fences.revision;
    contact.revision = fences.revision;
    if (isNews && fences.owedCount > 0) wake(state, contact, "replay");
    if (contact === state.source || contact.stage !== "admitted") continue;
    // A fence that came and went unseen also says that it missed something.
    if (!isNews && !state.isBehind(contact.id)) continue;
    advance(contact, "demote", state.whyHeld(contact.id) ?? "it may have missed a change");
    compare(state, contact);
  }
}

/** Holds a fence on each node that this proxy's clients go without. */
export function holdFences(state: FleetState): void {
  const { self } = state.peers;
  const targets = state.targets();
  for (const id of new Set([...targets, ...state.held.keys()])) {
    const { fences } = state.fencesOf(id);
    const own = fences.get(self);
    const why =
      state.holds.get(id)?.[0] ?? (targets.includes(id) ? whyWithout(state, id, own?.held) : undefined);
    if (why === undefined) {
      state.held.delete(id);
      if (own?.held) fences.set(self, { held: false, why: own.why });
    } else if (!own?.held || !state.held.has(id)) hold(state, id, why);
    else if (own.why !== why) fences.set(self, { held: true, why });
  }
}

function hold(state: FleetState, id: string, why: string): void {
  state.fencesOf(id).fences.set(state.peers.self, { held: true, why });
  // A proxy that starts, or is of the first release, goes by the record.
  if (id !== state.record!.home.node) keep(state, setMark(state.record!, id, "stale", true));
  const held: Held = {};
  state.held.set(id, held);
  state.effects.push({ kind: "settle", held });
}

function whyWithout(state: FleetState, id: string, wasHeld = false): string | undefined {
  const { source, home, traffic } = state;
  const contact = state.contacts().find((each) => each.id === id);
  if (!source || contact === source) return undefined;
  if (!contact) return "that proxy cannot reach it";
  // A starting proxy has no clients yet.
  if (contact.stage === "detached") return home || wasHeld ? "its clients have no links to it" : undefined;
  // Its own record must say so, or it could one day start the fleet without the changes that it has missed.
  if (contact.member.leaving) return "it is being removed";
  if (contact.isSlow) return "it answers far later than the home";
  if (state.isDrained(contact.member)) return "no change waited for it while it was drained";
  // Under an alarm a broker runs what a link had sent, even one that is gone, once the alarm clears.
  contact.owesRemoval =
    traffic.owesRemoval(contact.name) || (contact.owesRemoval && contact.alarm !== undefined);
  return contact.owesRemoval ? "it has yet to answer an unbind or a delete" : undefined;
}

export function fenceNeeded(state: FleetState, { ids, why }: { ids: readonly string[]; why: string }): void {
  for (const id of ids) state.holds.set(id, [...(state.holds.get(id) ?? []), why]);
}

export function fenceDoneWith(state: FleetState, { ids }: { ids: readonly string[] }): void {
  for (const id of ids) {
    const rest = state.holds.get(id)!.slice(0, -1);
    if (rest.length > 0) state.holds.set(id, rest);
    else state.holds.delete(id);
  }
}

export function fenceObeyed(state: FleetState, { held }: { held: Held }): void {
  if (!state.source) return;
  held.obeyedAtMs = state.clock.nowMs();
  compare(state, state.source);
}

export function peerHeard(
  state: FleetState,
  { record, rows }: { record: FleetRecord | undefined; rows: readonly Row[] },
): void {
  if (!state.record || (record && record.fleet !== state.record.fleet)) return;
  state.shared.merge(rows);
  // With the record of a node comes the chance to defend the home.
  if (record && !state.blind) keep(state, reconcile(state.record, record));
}

export function peersAsked(state: FleetState, { lone }: { lone: readonly string[] }): void {
  state.lonePeers = new Set(lone);
}
