/** Brings the other nodes up to the home now, before the home moves or a write to it is answered. */

import { messageOf, UserError } from "../../support/errors.ts";
import { within } from "../wakeup.ts";
import { exchangeAll } from "../record/keeper.ts";
import type { Member, Contact } from "../record/member.ts";
import { stampMark } from "../record/record.ts";
import type { Roster } from "../record/roster.ts";

const FLUSH_TIMEOUT_MS = 30_000;

export interface Flushed {
  /** The nodes that are not known to have what the home had when the flush began. */
  readonly unsynced: readonly Member[];
  /** Why the home could not be read. It is then no fault of theirs. */
  readonly homeTrouble: string | undefined;
}

export async function flush(roster: Roster, home: Contact): Promise<Flushed> {
  const now = roster.clock.nowMs();
  const others = roster.members.filter(({ contact }) => contact !== home);
  const [trouble, synced] = await Promise.all([
    whyUnreadable(home, now),
    Promise.all(others.map(({ contact }) => sync(contact, now))),
  ]);
  const unsynced = others.filter((_, index) => !synced[index]);
  return { unsynced, homeTrouble: unsynced.length > 0 ? (trouble ?? home.trouble) : undefined };
}

/** Resolves once every node that could become the home has a write. One that lacks it is marked stale. */
export async function syncEdit(roster: Roster, home: Contact): Promise<void> {
  const checkHome = (): void => {
    if (roster.source !== home)
      throw new UserError("the home moved during this write, which may be lost: repeat it");
  };
  const { unsynced, homeTrouble } = await flush(roster, home);
  checkHome();
  if (homeTrouble) throw new UserError(`this write may be on the home alone, so repeat it: ${homeTrouble}`);
  if (unsynced.length === 0) return;
  for (const member of unsynced) roster.markStale(member, stampMark);
  await exchangeAll(
    roster,
    roster.contacts().filter(({ id, trouble }) => id && !trouble),
  );
  checkHome();
}

async function sync(contact: Contact | undefined, now: number): Promise<boolean> {
  if (contact?.stage !== "admitted" && contact?.stage !== "attached") return false;
  let synced = false;
  const done = new Promise<boolean>((resolve) => contact.waiters.push(resolve));
  contact.wantSync(now);
  await within(
    contact.host.clock,
    done.then((result) => (synced = result)),
    FLUSH_TIMEOUT_MS,
    contact.signal,
  );
  return synced;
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
