/** Sees to it that every node has a change, or is fenced with the change written down, before a client hears of it. */

import type { AcceptedChange } from "../../core/host.ts";
import { whileFenced, writeShared } from "../record/fencing.ts";
import type { Roster } from "../record/roster.ts";
import { type Made, missing } from "../state/admission.ts";
import { type Change, keyOfChange, methodChange, type TopologyMethod } from "../state/missed.ts";

/** A client's change. What is temporary needs a fence and no replay, and a purge needs neither. */
export function accepted(
  roster: Roster,
  { vhost, method, life, home, takers }: AcceptedChange,
): Promise<boolean> | undefined {
  if (method.name === "queue.purge" && life !== "exclusive") return undefined;
  const change = (): Change =>
    method.name === "queue.delete"
      ? { kind: "deletion", vhost, queue: method.queue }
      : methodChange(vhost, method as TopologyMethod);
  return made(roster, life === "lasting" ? [change()] : [], {
    first: roster.members.find(({ name }) => name === home),
    takers: roster.contacts().filter(({ name }) => takers.includes(name)),
    isRouting: true,
  });
}

/**
 * Returns nothing if the client may be answered at once. Otherwise it resolves to whether the change stands: if not,
 * the home has moved meanwhile.
 */
export function made(
  roster: Roster,
  changes: readonly Change[],
  how: Omit<Made, "keys">,
): Promise<boolean> | undefined {
  const { record, lease, shared } = roster;
  if (roster.lone || !record) return undefined;
  const facts = { ...how, keys: changes.map(keyOfChange) };
  const lacking = missing(roster, facts);
  roster.report({ kind: "changed", changes, keys: facts.keys, lacking });
  if (lacking.length === 0) return undefined;
  const isStored = (): boolean =>
    roster.contacts().every((contact) => !lease.answers(contact) || contact.store.isAt(shared));
  if (lacking.every((id) => roster.isObeyed(id)) && (changes.length === 0 || isStored())) return undefined;

  // The home may have moved while the other nodes were waited for, and more than once.
  const { trail, ...latest } = record.home;
  const { epoch = -Infinity } = [latest, trail.at(-1)].find((term) => term?.node === how.first?.lastId) ?? {};
  const write = (obeyed: Promise<unknown>): Promise<unknown> => Promise.all([obeyed, writeShared(roster)]);
  // Under another home, sync may have taken it from the nodes that had it.
  return whileFenced(roster, lacking, "it missed a change", write).then(
    () =>
      roster.source !== undefined &&
      how.takers.includes(roster.source) &&
      roster.record!.home.epoch <= epoch + 1,
  );
}
