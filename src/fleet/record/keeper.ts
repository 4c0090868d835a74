/** Reads each node's record, merges it into this proxy's, and writes the result back. */

import { UserError } from "../../support/errors.ts";
import { RECORD_NAME } from "../own.ts";
import { ManagementError } from "../rabbit/management.ts";
import { hashId, type Contact } from "./member.ts";
import { plan } from "../definitions/plan.ts";
import {
  areTwins,
  enrol,
  entryOf,
  has,
  moveHome,
  parseRecord,
  reconcile,
  RECORD_VERSION,
  storedValue,
  type FleetRecord,
  type Found,
  type StoredRecord,
} from "./record.ts";
import type { Roster } from "./roster.ts";
import { checkVersions, renewVersion, versionsOf } from "./versions.ts";

const RECORD_PATH = `/global-parameters/${RECORD_NAME}`;
const QUICK = { timeoutMs: 5000 };
/** How soon this proxy obeys another's drain or move of the home. */
export const POLL_MS = 500;
/** A link that publishes hears of an alarm at once, so this only spares the other clients finding out. */
const ALARMS_EVERY_MS = 2000;
const ALARMS_REFUSED_MS = 600_000;

/** What each reading was parsed from, and which record it was found equal to, so that most polls cost nothing. */
const texts = new WeakMap<Found, string | undefined>();
const agreed = new WeakMap<Found, FleetRecord>();

/** A turn of the loop that watches a node. */
export async function watch(roster: Roster, contact: Contact): Promise<number> {
  if (roster.lone) {
    await checkAlarms(roster, contact);
    return POLL_MS;
  }
  const began = roster.clock.nowMs();
  if (await exchange(roster, contact)) {
    await checkAlarms(roster, contact);
    if (contact.id && contact.informed) await tidy(roster, contact);
  }
  return contact.trouble ? POLL_MS : Math.max(1, began + POLL_MS - roster.clock.nowMs());
}

/** What can wait. It is tried again at the next turn. */
async function tidy(roster: Roster, contact: Contact): Promise<void> {
  try {
    await renewVersion(roster, contact);
    await contact.store.compact(roster.shared);
  } catch (error) {
    if (!(error instanceof ManagementError)) throw error;
  }
}

/** Resolves once the node has the shared values as they are now. */
export function storeShared(roster: Roster, contact: Contact): Promise<void> {
  // One that has not begun yet serves every caller.
  contact.nextStore ??= contact.stores.then(async () => {
    contact.nextStore = undefined;
    const { record, shared } = roster;
    if (!record || !contact.id || !contact.informed || contact.store.isAt(shared)) return;
    const { version } = shared;
    const own = roster.fencesOf(contact.id).versions.name;
    // A version that came from elsewhere would hide an old disk.
    const rows = [...shared.rows()].filter(
      (row) => contact.store.lacks(row) && (row[0] !== own || row[2].removedAt),
    );
    await contact.store.write(record.fleet, rows);
    contact.store.reached(version);
  });
  contact.stores = contact.nextStore.catch(() => {});
  return contact.nextStore;
}

export async function readShared(
  roster: Roster,
  contact: Contact,
  fleet: string = roster.record!.fleet,
): Promise<void> {
  roster.shared.merge(await contact.store.read(fleet));
}

/** Takes in a record that a peer has sent. */
export function hearRecord(roster: Roster, theirs: FleetRecord): void {
  // With the record of a node comes the chance to defend the home.
  if (!roster.blind) roster.keep(reconcile(roster.record!, theirs));
}

/** Learns what other proxies have written to these nodes, and leaves this proxy's record on them. */
export async function exchangeAll(roster: Roster, contacts = roster.contacts()): Promise<boolean[]> {
  return Promise.all(contacts.map((contact) => exchange(roster, contact)));
}

/** Resolves once a node has the record and the shared values as they are now. */
export async function save(roster: Roster): Promise<void> {
  const contacts = roster.contacts().filter(({ id }) => id);
  if ((await exchangeAll(roster, contacts)).includes(true)) return;
  const why = contacts[0]?.trouble ?? "no node answers";
  throw new UserError(`this proxy obeys, but others will not until it can write the record: ${why}`);
}

/** Resolves to whether it worked. If not, `contact.trouble` says why. */
export function exchange(roster: Roster, contact: Contact): Promise<boolean> {
  // One that has not begun yet serves every caller, so the queue of them cannot grow.
  return (contact.nextExchange ??= exchangeOnce(roster, contact));
}

async function exchangeOnce(roster: Roster, contact: Contact): Promise<boolean> {
  try {
    await inTurn(contact, async () => {
      contact.nextExchange = undefined;
      const [moment, registration] = [roster.lease.now(), roster.registry.own];
      const found = await read(contact);
      if (found.kind === "record" && (!contact.id || agreed.get(found) !== roster.record)) {
        await defendHome(roster, found.record, contact.id === undefined);
        if (contact.signal.aborted) throw new ManagementError(`node ${contact.name} went down`);
        absorb(roster, contact, found);
      }
      if (found.kind === "newer" || (found.kind === "unreadable" && !contact.id))
        throw unusable(contact, found);
      const { id } = contact;
      if (!roster.record || !id) return;
      const isRegistered = registration !== undefined && !contact.store.lacks(registration);
      const [versions, { version }] = [versionsOf(roster, id), roster.shared];
      await readShared(roster, contact);
      checkVersions(roster, contact, versions);
      if (!contact.informed) roster.met(contact);
      // Others may have stopped waiting for this proxy, which must then register again first.
      if (roster.shared.version !== version) roster.decide();
      if (isRegistered && roster.registry.own?.[2] === registration[2]) roster.lease.asked(contact, moment);
      else contact.watchWakeup.wake();
      roster.decide();
      await Promise.all([write(contact, roster.record, id), storeShared(roster, contact)]);
    });
    if (contact.trouble === undefined && contact.id) return true;
    contact.trouble = undefined;
  } catch (error) {
    if (!(error instanceof ManagementError)) throw error;
    contact.trouble = error.message;
  }
  roster.decide();
  return contact.trouble === undefined;
}

/**
 * Makes the node carry `record` under a new id, whatever it carried before, unless that was newer. The id
 * counts only once it is on the node. `accept` then runs before any other exchange can.
 */
export async function claim(
  contact: Contact,
  id: string,
  record: () => FleetRecord,
  accept: (written: FleetRecord) => void,
): Promise<void> {
  await inTurn(contact, async () => {
    const found = await read(contact);
    if (found.kind === "newer") throw unusable(contact, found);
    const written = record();
    await write(contact, written, id);
    contact.id = contact.member.lastId = id;
    contact.trouble = undefined;
    accept(written);
  });
  contact.wantSync();
}

/** Gives a node that is new to the fleet its id, stale. */
export async function enlist(roster: Roster, contact: Contact, id: string): Promise<void> {
  const tag = roster.tagOf(contact.member);
  await claim(
    contact,
    id,
    () => enrol(roster.record!, id, tag),
    (written) => roster.change((record) => reconcile(record, written)),
  );
}

/** Random to each disk, and yet the same whichever proxy asks, so two that enrol a node at once agree. */
export async function diskId(contact: Contact): Promise<string> {
  const own = await contact.management.get<{ value: unknown }>(
    "/global-parameters/internal_cluster_id",
    QUICK,
  );
  return own ? hashId(JSON.stringify([own.value, await brokersOf(contact)])) : contact.host.randomId();
}

/** Why a node that carries a record is not taken as one of this fleet. Undefined if it can be enrolled. */
export function whyStranger(roster: Roster, { found, name, id }: Contact): string | undefined {
  if (id !== undefined) return undefined;
  if (found?.kind !== "record" || !roster.record || areTwins(found.record, roster.record)) return undefined;
  const other = roster.contacts().find((each) => each.id === found.node);
  if (other)
    return `it has the id of node ${other.name}: it is that node, or a copy that needs \`warren adopt ${name}\``;
  if (found.record.fleet === roster.record.fleet) return "reading its record";
  return `it belongs to another fleet: \`warren adopt ${name}\` makes it like the home, and \`warren promote ${name}\` makes it the home`;
}

/** Takes the node as the one that its record names, if that is of this fleet. */
export function identify(roster: Roster, contact: Contact, record: FleetRecord): boolean {
  const { found } = contact;
  if (found?.kind !== "record" || found.record.fleet !== record.fleet) return false;
  if (roster.contacts().some((other) => other !== contact && other.id === found.node)) return false;
  if (contact.id !== found.node) contact.wantSync();
  contact.id = contact.member.lastId = found.node;
  return true;
}

/**
 * After a whole fleet has restarted, the node that went down last may come back last, with the highest
 * epoch. It knows more, and takes the home, unless definitions have changed since this proxy started:
 * clients that are connected now would never declare theirs again.
 */
async function defendHome(roster: Roster, theirs: FleetRecord, hasJustReturned: boolean): Promise<void> {
  const { source, record, blind } = roster;
  if (!source?.id || !blind?.definitions || record?.fleet !== theirs.fleet) return;
  const joined = reconcile(record, theirs);
  if (!has(joined, source.id, "diverged") && !(hasJustReturned && joined.home.node !== source.id)) return;
  const now = await source.reader.snapshot();
  const steps = plan(now, blind.definitions, { login: source.member.config.username, diverged: false });
  if (roster.blind !== blind || roster.source !== source || steps.every(({ action }) => action === "keep"))
    return;
  // Only once, or two proxies on two sides could outbid each other for ever.
  roster.blind = undefined;
  roster.change((mine) => moveHome(mine, source.id!, Math.max(mine.home.epoch, theirs.home.epoch) + 1));
}

function absorb(roster: Roster, contact: Contact, found: StoredRecord): void {
  if (!roster.record) return;
  if (areTwins(found.record, roster.record)) {
    if (roster.record.fleet < found.record.fleet) return;
    roster.record = found.record;
  }
  // Another fleet's record that took the node from nobody came in with imported definitions, and is written over.
  const { fleet } = roster.record;
  if (contact.id && found.record.fleet !== fleet && found.replaces !== fleet) return;
  if (!identify(roster, contact, roster.record)) {
    // Another fleet has adopted it.
    if (contact.id) contact.advance("detach");
    contact.id = undefined;
    return;
  }
  roster.change((mine) => {
    const record = reconcile(mine, found.record);
    return entryOf(record, found.node) ? record : enrol(record, found.node, roster.tagOf(contact.member));
  });
}

async function read(contact: Contact): Promise<Found> {
  const brokers = await brokersOf(contact);
  const { management } = contact;
  const text = await management.call("GET", RECORD_PATH, QUICK);
  if (contact.signal.aborted) throw new ManagementError(`node ${contact.name} went down`);
  if (contact.found && text !== undefined && text === texts.get(contact.found)) return contact.found;
  if (!contact.found) contact.wantSync();
  contact.found = parseRecord(text && management.parse<{ value: unknown }>(text).value, brokers);
  texts.set(contact.found, text);
  return contact.found;
}

async function write(contact: Contact, record: FleetRecord, id: string): Promise<void> {
  const { found } = contact;
  if (found?.kind === "record" && found.node === id && agreed.get(found) === record) return;
  const brokers = await brokersOf(contact);
  const value = storedValue(record, id, brokers, found);
  const wanted = parseRecord(value, brokers);
  if (found && JSON.stringify(wanted) === JSON.stringify(found)) return void agreed.set(found, record);
  await contact.management.call("PUT", RECORD_PATH, { ...QUICK, body: { name: RECORD_NAME, value } });
  contact.found = wanted;
}

async function brokersOf(contact: Contact): Promise<readonly string[]> {
  contact.brokers ??= (await contact.management.list<{ name: string }>("/nodes?columns=name", QUICK))
    .map(({ name }) => name)
    .sort();
  return contact.brokers;
}

function unusable({ name }: Contact, found: Found): UserError {
  return new ManagementError(
    found.kind === "newer"
      ? `its fleet record has version ${found.version}, and this Warren knows only ${RECORD_VERSION}: upgrade Warren`
      : `its global parameter "${RECORD_NAME}" is not a fleet record: \`warren adopt ${name}\` replaces it`,
  );
}

async function checkAlarms(roster: Roster, contact: Contact): Promise<void> {
  if (!contact.alarm && roster.clock.nowMs() - contact.alarmsReadAt < ALARMS_EVERY_MS) return;
  contact.alarmsReadAt = roster.clock.nowMs();
  try {
    await contact.management.call("GET", "/health/checks/alarms", QUICK);
    contact.alarm = undefined;
  } catch (error) {
    if (!(error instanceof ManagementError)) throw error;
    if (error.status === 503) contact.alarm = "it has a memory or disk alarm";
    // The only node may have any login, and each refusal costs it a line in its log.
    if (error.status === 401 && roster.lone) contact.alarmsReadAt += ALARMS_REFUSED_MS;
  }
  roster.decide();
}

function inTurn(contact: Contact, work: () => Promise<void>): Promise<void> {
  const turn = contact.exchanges.then(work);
  contact.exchanges = turn.catch(() => {});
  return turn;
}
