import type { Contact } from "../record/member.ts";
import type { Roster } from "../record/roster.ts";
import { within } from "../wakeup.ts";

const ATTACH_MS = 60_000;

/** Gives every client its link, exclusive queues and consumers on the node. */
export async function attach(roster: Roster, contact: Contact): Promise<void> {
  roster.report({ kind: "attaching", contact });
  await within(roster.clock, roster.traffic.attached(contact.name), ATTACH_MS, contact.signal);
  roster.report({ kind: "attached", contact });
}
