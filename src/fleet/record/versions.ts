/** Shows a node whose disk was restored from a backup: it lacks a version that it was given before any other node. */

import type { Row } from "../peers/shared.ts";
import type { Contact } from "./member.ts";
import type { Roster } from "./roster.ts";

export function versionsOf(roster: Roster, id: string): Row[] {
  const { versions } = roster.fencesOf(id);
  // When two proxies found a fleet at once, what was written under the id that loses cannot be read again.
  const own = [...versions.live].filter(([, { value }]) => value === roster.record!.fleet);
  return own.map(([proxy, entry]) => [versions.name, proxy, entry]);
}

/** Gives a node that is like the home a new version, if definitions have changed since its last. */
export async function renewVersion(roster: Roster, contact: Contact): Promise<void> {
  const { changeCount, peers, shared } = roster;
  if (!contact.id || contact.versionedAt === changeCount || contact.stage !== "admitted") return;
  const { isFenced, versions } = roster.fencesOf(contact.id);
  if (isFenced) return;
  const { fleet } = roster.record!;
  const row: Row = [versions.name, peers.self, { stamp: shared.nextStamp(), value: fleet }];
  await contact.store.write(fleet, [row]);
  roster.report({ kind: "versioned", contact, row, changeCount });
}

/** Says that a restored node has caught up, or is to be taken as it is. */
export async function acceptDisk(roster: Roster, contact: Contact): Promise<void> {
  if (!contact.restored) return;
  await contact.store.write(roster.record!.fleet, versionsOf(roster, contact.id!));
  roster.report({ kind: "disk accepted", contact });
}
