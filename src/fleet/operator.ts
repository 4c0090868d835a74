/** What an operator can tell the fleet. Each refusal is a UserError that says what to do instead. */

import { UserError } from "../support/errors.ts";
import { describe } from "./definitions/definitions.ts";
import { sleep } from "./host.ts";
import { plan } from "./definitions/plan.ts";
import { found } from "./record/founding.ts";
import { claim, enlist, exchangeAll, save } from "./record/keeper.ts";
import type { Contact, Member } from "./record/member.ts";
import type { Roster } from "./record/roster.ts";
import { acceptDisk } from "./record/versions.ts";
import { successors } from "./state/homes.ts";
import type { Stage } from "./state/node.ts";
import { makeStrangerHome } from "./state/record.ts";
import { mergedWithOthers } from "./state/starting.ts";
import { flush } from "./sync/flush.ts";
import { until } from "./wakeup.ts";

const CATCH_UP_MS = 10_000;
const CATCH_UP_POLL_MS = 50;

export interface Adoption {
  readonly node: string;
  readonly adopted: boolean;
  /** What sync removes from the node, or overwrites on it. A queue that holds messages is only unbound. */
  readonly removes: readonly string[];
}

/** Makes the node the home as it is, whatever the rules say. */
export async function promote(roster: Roster, member: Member): Promise<void> {
  const contact = await reach(roster, member);
  if (roster.lone) return;
  if (!roster.record) {
    if (contact.found?.kind === "record") {
      roster.report({
        kind: "resumed",
        record: mergedWithOthers(roster, contact.found.record),
        first: contact,
      });
      await install(roster, contact);
    } else await found(roster, contact, []);
  } else if (contact.id) {
    // A node that serves becomes the home with all that the present one has.
    if (roster.source && !roster.has(member, "stale")) {
      const { unsynced, homeTrouble } = await flush(roster, roster.source);
      // This is the only way to leave a home that serves and cannot be read.
      if (unsynced.includes(member) && !homeTrouble)
        throw new UserError(`node ${member.name} could not be synced: ${contact.reason}`);
    }
    await install(roster, contact);
  } else {
    const [id, tag] = [roster.host.randomId(), roster.tagOf(member)];
    await claim(roster, contact, id, () => makeStrangerHome(roster.record!, id, tag));
  }
  roster.journal.note("warn", member.name, `an operator made node ${member.name} the home`);
  await save(roster);
}

/** Lets sync make a node with contents of its own like the home. Without `confirmed`, it only lists them. */
export async function adopt(roster: Roster, member: Member, confirmed: boolean): Promise<Adoption> {
  const contact = await reach(roster, member);
  const { source } = roster;
  if (!source) throw new UserError(`there is no home to copy from: ${roster.reason}`);
  if (roster.lone || (contact.id && !roster.isForked(contact))) {
    throw new UserError(`node ${member.name} already belongs to the fleet`);
  }
  const [home, node] = await Promise.all([source.reader.snapshot(), contact.reader.snapshot()]);
  const removes = plan(home, node, { login: member.config.username, diverged: false })
    .filter(({ action }) => action === "remove" || action === "replace" || action === "copy")
    .flatMap((step) => (step.node ? [describe(step.node)] : []));
  if (confirmed) {
    if (contact.id) roster.report({ kind: "adopted", contact });
    else await enlist(roster, contact, roster.host.randomId());
    roster.journal.note("warn", member.name, `an operator adopted node ${member.name}`);
    await save(roster);
  }
  return { node: member.name, adopted: confirmed, removes };
}

/** Sync takes a node out for a moment whenever it mends something there, which is no ground to refuse a command. */
export async function untilMended(roster: Roster, leaving: Member, chosen?: Member): Promise<void> {
  const takers = chosen ? [chosen] : roster.members.filter((other) => other !== leaving);
  const isAny = (stage: Stage): boolean => takers.some(({ contact }) => contact?.stage === stage);
  await until(roster.clock, () => !isAny("attached") || isAny("admitted"), CATCH_UP_MS);
}

/** Syncs, and resolves to the node that can then take over from the home. */
export async function successor(roster: Roster, member: Member, chosen?: Member): Promise<Contact> {
  const fit = (): Contact[] =>
    successors(roster).filter(
      (other) => (chosen ?? other.member) === other.member && other.stage === "admitted",
    );
  const deadlineMs = roster.clock.nowMs() + CATCH_UP_MS;
  while (fit().length > 0 && roster.clock.nowMs() < deadlineMs) {
    const { unsynced, homeTrouble } = await flush(roster, member.contact!);
    if (roster.source !== member.contact) throw new UserError("the home moved meanwhile: try again");
    if (homeTrouble) {
      throw new UserError(
        `node ${member.name} is the home, and cannot be read (${homeTrouble}): ` +
          "`warren promote NODE` moves the home without a sync",
      );
    }
    const next = fit().find((other) => !unsynced.includes(other.member));
    if (next) return next;
    // The sync itself may have found something to mend.
    await sleep(roster.clock, CATCH_UP_POLL_MS);
    await untilMended(roster, member, chosen);
  }
  const lack = chosen ? `node ${chosen.name} is not` : "no other node is";
  throw new UserError(`node ${member.name} is the home, and ${lack} up to take over`);
}

/** It first catches up on what it is known to have missed, as far as it can. */
async function install(roster: Roster, contact: Contact): Promise<void> {
  const fences = roster.fencesOf(contact.id!);
  await exchangeAll(readable(roster));
  // What it still owes is then forgotten, so it is waited for while it gets any further.
  for (let owed = Infinity; fences.owedCount < owed && fences.owedCount > 0;) {
    owed = fences.owedCount;
    await until(roster.clock, () => fences.owedCount === 0 || contact.signal.aborted, CATCH_UP_MS);
  }
  await acceptDisk(roster, contact);
  const isRead = !contact.signal.aborted && (await contact.exchange());
  if (!isRead || contact.signal.aborted || !contact.member.probe.responsive)
    throw new UserError(`node ${contact.name} stopped answering, so it was not made the home`);
  roster.report({ kind: "promoted", contact });
}

async function reach(roster: Roster, member: Member): Promise<Contact> {
  const { contact, name, probe } = member;
  if (!contact) throw new UserError(`node ${name} is down: ${probe.reason}`);
  if (roster.lone) return contact;
  await exchangeAll(readable(roster));
  if (!(await contact.exchange()) && contact.found?.kind !== "unreadable") {
    throw new UserError(`node ${name}: ${contact.trouble}`);
  }
  return contact;
}

export async function recordedId(roster: Roster, member: Member): Promise<string> {
  if (roster.lone) throw new UserError(`node ${member.name} is the only node: add another first`);
  await exchangeAll(readable(roster));
  if (!roster.record) throw new UserError(`the fleet has not started: ${roster.reason}`);
  const id = roster.idOf(member);
  if (id === undefined) {
    const why = member.contact?.reason ?? member.probe.reason;
    throw new UserError(`node ${member.name} has not joined the fleet: ${why}`);
  }
  return id;
}

function readable(roster: Roster): Contact[] {
  return roster.contacts().filter(({ trouble }) => !trouble);
}
