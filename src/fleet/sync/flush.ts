/** Brings the other nodes up to the home now, before the home moves or a write to it is answered. */

import { messageOf } from "../../support/errors.ts";
import { within } from "../wakeup.ts";
import type { Member, Contact } from "../record/member.ts";
import type { Roster } from "../record/roster.ts";

const FLUSH_TIMEOUT_MS = 30_000;
const LOOK_EVERY_MS = 200;

export interface Flushed {
  /** The nodes that are not known to have what the home had when the flush began. */
  readonly unsynced: readonly Member[];
  /** Why the home could not be read. It is then no fault of theirs. */
  readonly homeTrouble: string | undefined;
}

/** `patient` waits for slow nodes too. */
export async function flush(roster: Roster, home: Contact, patient = true): Promise<Flushed> {
  const now = roster.clock.nowMs();
  const others = roster.members.filter(({ contact }) => contact !== home);
  const [trouble, synced] = await Promise.all([
    whyUnreadable(home, now),
    Promise.all(others.map(({ contact }) => sync(roster, home, contact, now, patient))),
  ]);
  const unsynced = others.filter((_, index) => !synced[index]);
  return { unsynced, homeTrouble: unsynced.length > 0 ? (trouble ?? home.trouble) : undefined };
}

async function sync(
  roster: Roster,
  home: Contact,
  contact: Contact | undefined,
  now: number,
  patient: boolean,
): Promise<boolean> {
  if (contact?.stage !== "admitted" && contact?.stage !== "attached") return false;
  let synced: boolean | undefined;
  const done = new Promise<boolean>((resolve) => contact.comparisons.want(now, resolve)).then(
    // A comparison with a later home says nothing of what this one had.
    (result) => (synced = result && roster.source === home),
  );
  const isAwaited = (): boolean =>
    roster.clock.nowMs() < now + FLUSH_TIMEOUT_MS && !contact.trouble && (patient || !contact.isSlow);
  while (synced === undefined && isAwaited()) await within(roster.clock, done, LOOK_EVERY_MS);
  return synced ?? false;
}

/** The comparisons share this read. */
async function whyUnreadable(home: Contact, now: number): Promise<string | undefined> {
  let why: string | undefined = "its definitions were not read in time";
  const read = home.reader.snapshot(now).then(
    () => (why = undefined),
    (error: unknown) => (why = messageOf(error)),
  );
  await within(home.host.clock, read, FLUSH_TIMEOUT_MS, home.signal);
  return why;
}
