/** The config, the probes, the counts and the clock. */

import { toText } from "../../../amqp/text.ts";
import type { Config } from "../../../config/config.ts";
import type { Snapshot } from "../../definitions/definitions.ts";
import type { DrainProgress } from "../../drain-progress.ts";
import type { Depths } from "../../rabbit/depths.ts";
import type { MemberState } from "../node.ts";
import { type FleetState, type Moving, REMEMBER_MS } from "../state.ts";
import { type About, advance, note, wake } from "./basics.ts";

const FORGET_EVERY_MS = 60_000;

export function configured(
  state: FleetState,
  { members, health }: { members: readonly MemberState[]; health: Config["health"] },
): void {
  const before = state.members;
  [state.members, state.health] = [members, health];
  for (const member of members) member.isNew ||= before.length > 0 && !before.includes(member);
  for (const member of before.filter((each) => !members.includes(each))) {
    failed(state, { member });
    note(state, "info", member.name, `node ${member.name} was removed`);
  }
  if (!state.lone || members.length === 1) return;
  [state.lone, state.incumbent] = [false, state.source];
  for (const contact of state.contacts()) wake(state, contact, "record");
}

export function answered(_state: FleetState, { contact }: About): void {
  contact.member.contact = contact;
}

export function failed(state: FleetState, { member }: { member: MemberState }): void {
  const { contact } = member;
  if (!contact) return;
  member.contact = undefined;
  advance(contact, "fail");
  state.effects.push({ kind: "end", contact });
}

/** Nobody need wait for this proxy, and its fences may be lifted. */
export function stopping(state: FleetState): void {
  state.stopped = true;
  state.registry.leave();
}

export function alarmRead(_state: FleetState, { contact, isOn }: About & { isOn: boolean }): void {
  contact.alarm = isOn ? "it has a memory or disk alarm" : undefined;
}

export function definitionsRead(
  state: FleetState,
  { contact, definitions, ageMs }: About & { definitions: Snapshot; ageMs: number },
): void {
  if (contact === state.source) {
    const beganAtMs = state.clock.nowMs() - ageMs;
    for (const held of state.held.values())
      if (beganAtMs >= (held.obeyedAtMs ?? Infinity)) held.definitions ??= definitions;
    if (definitions !== state.homeDefinitions) state.changeCount++;
    state.homeDefinitions = definitions;
    state.homeReadAtMs = state.clock.wallMs() - ageMs;
  }
  if (state.record && contact.id && contact.stage === "admitted" && !state.deposed.live.has(contact.id))
    contact.member.base = { definitions, epoch: state.record.home.epoch };
}

export function counted(_state: FleetState, { contact, depths }: About & { depths: Depths }): void {
  contact.member.depths = depths;
}

/** `drained` are the node's drains, by vhost, and `progress` those of them that have just been counted. */
export function drainsCounted(
  state: FleetState,
  event: About & {
    drained: readonly (string | undefined)[];
    progress?: ReadonlyMap<string | undefined, DrainProgress>;
    problem?: string;
  },
): void {
  const { contact, progress, problem } = event;
  const { drains, member, name } = contact;
  const drained = new Set(event.drained);
  for (const counts of [drains, member.vhostDrains])
    for (const vhost of counts.keys()) if (!drained.has(vhost)) counts.delete(vhost!);
  for (const vhost of drained) {
    const [last, now] = [drains.get(vhost), progress?.get(vhost)];
    const unknown = { handedOver: false, messages: 0, moved: 0, queues: [] };
    if (problem !== undefined) drains.set(vhost, { ...(last ?? unknown), drained: false, problem });
    if (now) drains.set(vhost, now);
    if (!now || vhost === undefined) continue;
    member.vhostDrains.set(vhost, now);
    if (now.drained && !last?.drained)
      note(state, "info", name, `node ${name} holds nothing more of vhost ${JSON.stringify(vhost)}`);
  }
}

export function layoutChanged(state: FleetState, { moving }: { moving: Moving }): void {
  state.moving = moving;
  for (const contact of state.contacts()) wake(state, contact, "drain");
}

/** `elapsedMs` leaves out stalls. `stored` are the ids of the nodes that have all the shared values. */
export function tick(
  state: FleetState,
  { elapsedMs, stored }: { elapsedMs: number; stored: readonly (string | undefined)[] },
): void {
  state.lease.tick(elapsedMs);
  state.registry.tick(elapsedMs);
  if (!state.record) return;
  for (const member of state.members) reportMissedPurges(state, member);
  const nowMs = state.clock.nowMs();
  if (nowMs < state.forgetsAtMs) return;
  const targets = state.targets();
  if (!targets.every((id) => stored.includes(id))) return;
  state.forgetsAtMs = nowMs + FORGET_EVERY_MS;
  for (const { id } of state.record.nodes) if (!targets.includes(id)) forget(state, id);
  state.shared.forgetBefore(state.clock.wallMs() - REMEMBER_MS);
}

/** Taking them off the nodes also keeps a proxy that is yet to be upgraded from carrying them out. */
function reportMissedPurges(state: FleetState, member: MemberState): void {
  const keys = state.fencesOf(state.idOf(member) ?? "").dropMissedPurges();
  if (keys.length === 0) return;
  const message = `node ${member.name} missed purges or deletes, which are not made later: it keeps those messages`;
  const details = keys.map((key) => `not carried out: ${toText(key)}`);
  note(state, "warn", member.name, message, details);
}

/** It was wiped, or removed from every config. */
function forget(state: FleetState, id: string): void {
  const { fences, missed, overflow, holds, versions } = state.fencesOf(id);
  for (const table of [fences, missed, overflow, holds, versions])
    for (const key of table.live.keys()) table.remove(key);
  state.deposed.remove(id);
  state.carried.remove(id);
}
