/** Shows a node whose disk was restored from a backup: it lacks a version that it was given before any other node. */

import type { Row } from "../peers/shared.ts";
import type { Contact } from "./member.ts";
import type { Roster } from "./roster.ts";

/** One for each proxy that has run lately. */
const MAX_VERSIONS = 8;

export function versionsOf(roster: Roster, id: string): Row[] {
  const { versions } = roster.fencesOf(id);
  // When two proxies found a fleet at once, what was written under the id that loses cannot be read again.
  const own = [...versions.live].filter(([, { value }]) => value === roster.record!.fleet);
  return own.map(([proxy, entry]) => [versions.name, proxy, entry]);
}

/** `known` is from before the node was read. */
export function checkVersions(roster: Roster, contact: Contact, known: readonly Row[]): void {
  const restored = known.some((row) => contact.store.lacks(row));
  if (restored && !contact.restored) {
    const { fences } = roster.fencesOf(contact.id!);
    if (!fences.get(roster.peers.self)?.held)
      fences.set(roster.peers.self, { held: false, why: "it was restored" });
    contact.member.base = undefined;
    roster.journal.note(
      "warn",
      contact.name,
      `node ${contact.name} has an older disk than it had, and is caught up from the others`,
    );
  }
  contact.restored = restored;
}

/** Gives a node that is like the home a new version, if definitions have changed since its last. */
export async function renewVersion(roster: Roster, contact: Contact): Promise<void> {
  const { changeCount, peers, shared } = roster;
  if (!contact.id || contact.versionedAt === changeCount || contact.stage !== "admitted") return;
  const fences = roster.fencesOf(contact.id);
  if (fences.isFenced) return;
  const { versions } = fences;
  const rows: Row[] = [
    [versions.name, peers.self, { stamp: shared.nextStamp(), value: roster.record!.fleet }],
  ];
  await contact.store.write(roster.record!.fleet, rows);
  shared.merge(rows);
  contact.versionedAt = changeCount;
  const oldest = [...versions.live].sort(([, a], [, b]) => b.stamp - a.stamp).slice(MAX_VERSIONS);
  for (const [proxy] of oldest) versions.remove(proxy);
}

/** Says that a restored node has caught up, or is to be taken as it is. */
export async function acceptDisk(roster: Roster, contact: Contact): Promise<void> {
  if (!contact.restored) return;
  await contact.store.write(roster.record!.fleet, versionsOf(roster, contact.id!));
  contact.restored = false;
}
