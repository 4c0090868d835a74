/** What an operator can tell the fleet. Each refusal is a UserError that says what to do instead. */

import { UserError } from "../support/errors.ts";
import { describe } from "./definitions/definitions.ts";
import { sleep } from "./host.ts";
import { found, resume, witnesses } from "./record/founding.ts";
import { acceptDisk } from "./record/versions.ts";
import { flush } from "./sync/flush.ts";
import { claim, enlist, exchange, exchangeAll, identify, save } from "./record/keeper.ts";
import type { Contact, Member } from "./record/member.ts";
import { plan } from "./definitions/plan.ts";
import { fleetsOf } from "./record/quorum.ts";
import { enrol, has, moveHome, reconcile, setMark, type FleetRecord } from "./record/record.ts";
import type { Roster } from "./record/roster.ts";
import type { Stage } from "./stages.ts";
import { isUndecided } from "./sync/join.ts";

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
    const { found: own } = contact;
    const fleet = fleetsOf(witnesses(roster)).find(
      ({ record }) => own?.kind === "record" && record.fleet === own.record.fleet,
    );
    if (fleet) {
      identify(roster, contact, fleet.record);
      resume(roster, fleet.record);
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
    // Its contents have nothing to do with the others', so each keeps its own until it is adopted.
    const id = roster.host.randomId();
    const tag = roster.tagOf(member);
    const taken = (record: FleetRecord): FleetRecord =>
      record.nodes.reduce(
        (sum, other) => setMark(sum, other.id, "diverged", true),
        makeHome(enrol(record, id, tag), id),
      );
    await claim(
      contact,
      id,
      () => taken(roster.record!),
      (written) => roster.change((record) => reconcile(record, written)),
    );
  }
  roster.journal.note("warn", member.name, `an operator made node ${member.name} the home`);
  await save(roster);
}

/** Lets sync make a node with contents of its own like the home. Without `confirmed`, it only lists them. */
export async function adopt(roster: Roster, member: Member, confirmed: boolean): Promise<Adoption> {
  const contact = await reach(roster, member);
  const { source } = roster;
  if (!source) throw new UserError(`there is no home to copy from: ${roster.reason}`);
  if (roster.lone || (contact.id && !isUndecided(roster, contact))) {
    throw new UserError(`node ${member.name} already belongs to the fleet`);
  }
  const [home, node] = await Promise.all([source.reader.snapshot(), contact.reader.snapshot()]);
  const removes = plan(home, node, { login: member.config.username, diverged: false })
    .filter(({ action }) => action === "remove" || action === "replace" || action === "copy")
    .flatMap((step) => (step.node ? [describe(step.node)] : []));
  if (confirmed) {
    if (contact.id) {
      roster.deposed.remove(contact.id);
      roster.change((record) => setMark(record, contact.id!, "diverged", false));
      contact.wantSync();
    } else await enlist(roster, contact, roster.host.randomId());
    roster.journal.note("warn", member.name, `an operator adopted node ${member.name}`);
    await save(roster);
  }
  return { node: member.name, adopted: confirmed, removes };
}

/** Sync takes a node out for a moment whenever it mends something there, which is no ground to refuse a command. */
export async function untilMended(roster: Roster, leaving: Member, chosen?: Member): Promise<void> {
  const takers = chosen ? [chosen] : roster.members.filter((other) => other !== leaving);
  const deadlineMs = roster.clock.nowMs() + CATCH_UP_MS;
  const isAny = (stage: Stage): boolean => takers.some(({ contact }) => contact?.stage === stage);
  while (isAny("attached") && !isAny("admitted") && roster.clock.nowMs() < deadlineMs)
    await sleep(roster.clock, CATCH_UP_POLL_MS);
}

/** Syncs, and resolves to the node that can then take over from the home. */
export async function successor(roster: Roster, member: Member, chosen?: Member): Promise<Contact> {
  const fit = (): Contact[] =>
    roster
      .successors()
      .filter((other) => (chosen ?? other.member) === other.member && other.stage === "admitted");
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
  const id = contact.id!;
  const fences = roster.fencesOf(id);
  await exchangeAll(roster, readable(roster));
  const deadlineMs = roster.clock.nowMs() + CATCH_UP_MS;
  while (fences.owedCount > 0 && !contact.signal.aborted && roster.clock.nowMs() < deadlineMs)
    await sleep(roster.clock, CATCH_UP_POLL_MS);
  await acceptDisk(roster, contact);
  if (fences.isFenced) roster.keep(setMark(roster.record!, id, "stale", true));
  for (const { key } of fences.owed()) fences.missed.remove(key);
  for (const node of roster.deposed.live.keys()) roster.deposed.remove(node);
  fences.lift();
  roster.keep(makeHome(roster.record!, id));
  roster.election.accept();
  roster.decide();
}

/** A stale home has another history than the rest, so they must be synced from it before they serve. */
function makeHome(before: FleetRecord, id: string): FleetRecord {
  let record = before.home.node === id && !has(before, id, "stale") ? before : moveHome(before, id);
  for (const other of before.nodes) {
    record = setMark(record, other.id, "diverged", false);
    if (has(before, id, "stale")) record = setMark(record, other.id, "stale", other.id !== id);
  }
  return setMark(record, id, "draining", false);
}

async function reach(roster: Roster, member: Member): Promise<Contact> {
  const { contact, name, probe } = member;
  if (!contact) throw new UserError(`node ${name} is down: ${probe.reason}`);
  if (roster.lone) return contact;
  await exchangeAll(roster, readable(roster));
  if (!(await exchange(roster, contact)) && contact.found?.kind !== "unreadable") {
    throw new UserError(`node ${name}: ${contact.trouble}`);
  }
  return contact;
}

export async function recordedId(roster: Roster, member: Member): Promise<string> {
  if (roster.lone) throw new UserError(`node ${member.name} is the only node: add another first`);
  await exchangeAll(roster, readable(roster));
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
