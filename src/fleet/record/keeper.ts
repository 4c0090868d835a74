/** Reads each node's record and shared values for the machine, and writes the merged ones back. */

import { UserError } from "../../support/errors.ts";
import { RECORD_NAME } from "../own.ts";
import { ManagementError } from "../rabbit/management.ts";
import { challengesHome } from "../state/homes.ts";
import { hashId } from "../state/node.ts";
import {
  enrol,
  type FleetRecord,
  type Found,
  parseRecord,
  RECORD_VERSION,
  storedValue,
} from "../state/record.ts";
import type { Contact } from "./member.ts";
import type { Roster } from "./roster.ts";
import { versionsOf } from "./versions.ts";

const RECORD_PATH = `/global-parameters/${RECORD_NAME}`;
export const QUICK = { timeoutMs: 5000 };

/** What each reading was parsed from, and which record it was found equal to, so that most polls cost nothing. */
const texts = new WeakMap<Found, string | undefined>();
const agreed = new WeakMap<Found, FleetRecord>();

/** Learns what other proxies have written to these nodes, and leaves this proxy's record on them. */
export function exchangeAll(contacts: readonly Contact[]): Promise<boolean[]> {
  return Promise.all(contacts.map((contact) => contact.exchange()));
}

/** Resolves once a node has the record and the shared values as they are now. */
export async function save(roster: Roster): Promise<void> {
  const contacts = roster.contacts().filter(({ id }) => id);
  if ((await exchangeAll(contacts)).includes(true)) return;
  const why = contacts[0]?.trouble ?? "no node answers";
  throw new UserError(`this proxy obeys, but others will not until it can write the record: ${why}`);
}

/** The work of `Contact.exchange`. */
export async function exchange(roster: Roster, contact: Contact): Promise<boolean> {
  let trouble: string | undefined;
  try {
    await readAndWrite(roster, contact);
  } catch (error) {
    if (!(error instanceof ManagementError)) throw error;
    trouble = error.message;
  }
  if (trouble || contact.trouble || !contact.id) roster.report({ kind: "exchanged", contact, trouble });
  return trouble === undefined;
}

async function readAndWrite(roster: Roster, contact: Contact): Promise<void> {
  const [moment, own] = [roster.lease.now(), roster.registry.own];
  const found = await read(roster, contact);
  if (found.kind === "record" && (!contact.id || agreed.get(found) !== roster.record)) {
    const home = roster.source;
    if (home && challengesHome(roster, contact, found.record)) {
      const definitions = await home.reader.snapshot();
      roster.report({ kind: "home challenged", contact: home, definitions, theirs: found.record });
    }
    if (contact.signal.aborted) throw new ManagementError(`node ${contact.name} went down`);
    roster.report({ kind: "record read", contact, theirs: found });
  }
  if (found.kind === "newer" || (found.kind === "unreadable" && !contact.id)) throw unusable(contact, found);
  const { id, store } = contact;
  if (!roster.record || !id) return;
  const registration = own && !store.lacks(own) ? own : undefined;
  const versions = versionsOf(roster, id);
  const rows = await store.read(roster.record.fleet);
  const isRestored = versions.some((row) => store.lacks(row));
  roster.report({ kind: "shared read", contact, rows, moment, registration, isRestored });
  await Promise.all([write(roster, contact, roster.record, id), contact.storeShared()]);
}

/** The work of `Contact.storeShared`. */
export async function storeShared(roster: Roster, { id, informed, store }: Contact): Promise<void> {
  const { record, shared } = roster;
  if (!record || !id || !informed || store.isAt(shared)) return;
  const { version } = shared;
  const own = roster.fencesOf(id).versions.name;
  // A version that came from elsewhere would hide an old disk.
  const rows = [...shared.rows()].filter((row) => store.lacks(row) && (row[0] !== own || row[2].removedAt));
  await store.write(record.fleet, rows);
  store.reached(version);
}

/**
 * Makes the node carry a record under a new id, whatever it carried before, unless that was newer. The id counts only
 * once it is on the node, which `written` reports before any other exchange can begin.
 */
export function claim(
  roster: Roster,
  contact: Contact,
  id: string,
  make: () => FleetRecord,
  written = (record: FleetRecord): void => roster.report({ kind: "claimed", contact, id, record }),
): Promise<void> {
  return contact.recordTurns.take(async () => {
    const found = await read(roster, contact);
    if (found.kind === "newer") throw unusable(contact, found);
    const record = make();
    await write(roster, contact, record, id);
    written(record);
  });
}

/** Gives a node that is new to the fleet its id, stale. */
export function enlist(roster: Roster, contact: Contact, id: string): Promise<void> {
  const tag = roster.tagOf(contact.member);
  return claim(roster, contact, id, () => enrol(roster.record!, id, tag));
}

/** Random to each disk, and yet the same whichever proxy asks, so two that enrol a node at once agree. */
export async function diskId({ management, api, host }: Contact): Promise<string> {
  const own = await management.get<{ value: unknown }>("/global-parameters/internal_cluster_id", QUICK);
  return own ? hashId(JSON.stringify([own.value, await api.brokers()])) : host.randomId();
}

async function read(roster: Roster, contact: Contact): Promise<Found> {
  const brokers = await contact.api.brokers();
  const { management } = contact;
  const text = await management.call("GET", RECORD_PATH, QUICK);
  if (contact.signal.aborted) throw new ManagementError(`node ${contact.name} went down`);
  if (contact.found && text !== undefined && text === texts.get(contact.found)) return contact.found;
  const found = parseRecord(text && management.parse<{ value: unknown }>(text).value, brokers);
  texts.set(found, text);
  roster.report({ kind: "found", contact, found });
  return found;
}

async function write(roster: Roster, contact: Contact, record: FleetRecord, id: string): Promise<void> {
  const { found } = contact;
  if (found?.kind === "record" && found.node === id && agreed.get(found) === record) return;
  const brokers = await contact.api.brokers();
  const value = storedValue(record, id, brokers, found);
  const wanted = parseRecord(value, brokers);
  if (found && JSON.stringify(wanted) === JSON.stringify(found)) return void agreed.set(found, record);
  await contact.management.call("PUT", RECORD_PATH, { ...QUICK, body: { name: RECORD_NAME, value } });
  roster.report({ kind: "found", contact, found: wanted });
}

function unusable({ name }: Contact, found: Found): UserError {
  return new ManagementError(
    found.kind === "newer"
      ? `its fleet record has version ${found.version}, and this Warren knows only ${RECORD_VERSION}: upgrade Warren`
      : `its global parameter "${RECORD_NAME}" is not a fleet record: \`warren adopt ${name}\` replaces it`,
  );
}
