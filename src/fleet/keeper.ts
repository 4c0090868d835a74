/** Reads each node's record, merges it into this proxy's, and writes the result back. */

import { UserError } from "../support/errors.ts";
import { ManagementError } from "./management.ts";
import { hashId, randomId, type Visit } from "./member.ts";
import { plan } from "./plan.ts";
import {
  areTwins,
  enrol,
  entryOf,
  has,
  moveHome,
  parseRecord,
  reconcile,
  RECORD_NAME,
  RECORD_VERSION,
  storedValue,
  type FleetRecord,
  type Found,
  type StoredRecord,
} from "./record.ts";
import type { Roster } from "./roster.ts";

const RECORD_PATH = `/global-parameters/${RECORD_NAME}`;
const QUICK = { timeoutMs: 5000 };
/** How soon this proxy obeys another's drain or move of the home. */
export const POLL_MS = 500;
/** A link that publishes hears of an alarm at once, so this only spares the other clients finding out. */
const ALARMS_EVERY_MS = 2000;

/** A turn of the loop that watches a node. */
export async function watch(roster: Roster, visit: Visit): Promise<number> {
  if (roster.lone) return POLL_MS;
  if (await exchange(roster, visit)) await checkAlarms(roster, visit);
  return visit.trouble ? 2 * POLL_MS : POLL_MS;
}

/** Learns what other proxies have written to these nodes, and leaves this proxy's record on them. */
export async function exchangeAll(roster: Roster, visits = roster.visits()): Promise<boolean[]> {
  return Promise.all(visits.map((visit) => exchange(roster, visit)));
}

/** Resolves to whether it worked. If not, `visit.trouble` says why. */
export function exchange(roster: Roster, visit: Visit): Promise<boolean> {
  // One that has not begun yet serves every caller, so the queue of them cannot grow.
  return (visit.nextExchange ??= exchangeOnce(roster, visit));
}

async function exchangeOnce(roster: Roster, visit: Visit): Promise<boolean> {
  try {
    await inTurn(visit, async () => {
      visit.nextExchange = undefined;
      const found = await read(visit);
      if (found.kind === "record") {
        await defendHome(roster, found.record);
        if (visit.signal.aborted) throw new ManagementError(`node ${visit.name} went down`);
        absorb(roster, visit, found);
      }
      if (found.kind === "newer" || (found.kind === "unreadable" && !visit.id)) throw unusable(visit, found);
      if (roster.record && visit.id) await write(visit, roster.record, visit.id);
    });
    visit.trouble = undefined;
  } catch (error) {
    if (!(error instanceof ManagementError)) throw error;
    visit.trouble = error.message;
  }
  roster.decide();
  return visit.trouble === undefined;
}

/**
 * Makes the node carry `record` under a new id, whatever it carried before, unless that was newer. The id
 * counts only once it is on the node. `accept` then runs before any other exchange can.
 */
export async function claim(
  visit: Visit,
  id: string,
  record: () => FleetRecord,
  accept: (written: FleetRecord) => void,
): Promise<void> {
  await inTurn(visit, async () => {
    const found = await read(visit);
    if (found.kind === "newer") throw unusable(visit, found);
    const written = record();
    await write(visit, written, id);
    visit.id = visit.member.lastId = id;
    visit.trouble = undefined;
    accept(written);
  });
  visit.wantSync();
}

/** Gives a node that is new to the fleet its id, stale. */
export async function enlist(roster: Roster, visit: Visit, id: string): Promise<void> {
  const tag = roster.tagOf(visit.member);
  await claim(
    visit,
    id,
    () => enrol(roster.record!, id, tag),
    (written) => roster.change((record) => reconcile(record, written)),
  );
}

/** Random to each disk, and yet the same whichever proxy asks, so two that enrol a node at once agree. */
export async function diskId(visit: Visit): Promise<string> {
  const own = await visit.management.get<{ value: unknown }>("/global-parameters/internal_cluster_id", QUICK);
  return own ? hashId(JSON.stringify([own.value, await brokersOf(visit)])) : randomId();
}

/** Why a node that carries a record is not taken as one of this fleet. Undefined if it can be enrolled. */
export function whyStranger(roster: Roster, { found, name }: Visit): string | undefined {
  if (found?.kind !== "record" || !roster.record || areTwins(found.record, roster.record)) return undefined;
  const other = roster.visits().find(({ id }) => id === found.node);
  if (other)
    return `it has the id of node ${other.name}: it is that node, or a copy that needs \`warren adopt ${name}\``;
  if (found.record.fleet === roster.record.fleet) return "reading its record";
  return `it belongs to another fleet: \`warren adopt ${name}\` makes it like the home, and \`warren promote ${name}\` makes it the home`;
}

/** Takes the node as the one that its record names, if that is of this fleet. */
export function identify(roster: Roster, visit: Visit, record: FleetRecord): boolean {
  const { found } = visit;
  if (found?.kind !== "record" || found.record.fleet !== record.fleet) return false;
  if (roster.visits().some((other) => other !== visit && other.id === found.node)) return false;
  if (visit.id !== found.node) visit.wantSync();
  visit.id = visit.member.lastId = found.node;
  return true;
}

/**
 * After a whole fleet has restarted, the node that went down last may come back last, with the highest
 * epoch. It knows more, and takes the home, unless definitions have changed since this proxy started:
 * clients that are connected now would never declare theirs again.
 */
async function defendHome(roster: Roster, theirs: FleetRecord): Promise<void> {
  const { source, record, blind } = roster;
  if (!source?.id || !blind?.definitions || record?.fleet !== theirs.fleet) return;
  if (!has(reconcile(record, theirs), source.id, "diverged")) return;
  const now = await source.reader.snapshot();
  const steps = plan(now, blind.definitions, { login: source.member.config.username, diverged: false });
  if (roster.blind !== blind || roster.source !== source || steps.every(({ action }) => action === "keep"))
    return;
  // Only once, or two proxies on two sides could outbid each other for ever.
  roster.blind = undefined;
  roster.change((mine) => moveHome(mine, source.id!, Math.max(mine.home.epoch, theirs.home.epoch) + 1));
}

function absorb(roster: Roster, visit: Visit, found: StoredRecord): void {
  if (!roster.record) return;
  if (areTwins(found.record, roster.record)) {
    if (roster.record.fleet < found.record.fleet) return;
    roster.record = found.record;
  }
  if (!identify(roster, visit, roster.record)) {
    // Another fleet has adopted it.
    if (visit.id) visit.stage = "apart";
    visit.id = undefined;
    return;
  }
  roster.change((mine) => {
    const record = reconcile(mine, found.record);
    return entryOf(record, found.node) ? record : enrol(record, found.node, roster.tagOf(visit.member));
  });
}

async function read(visit: Visit): Promise<Found> {
  const brokers = await brokersOf(visit);
  const parameter = await visit.management.get<{ value: unknown }>(RECORD_PATH, QUICK);
  if (visit.signal.aborted) throw new ManagementError(`node ${visit.name} went down`);
  if (!visit.found) visit.wantSync();
  visit.found = parseRecord(parameter?.value, brokers);
  return visit.found;
}

async function write(visit: Visit, record: FleetRecord, id: string): Promise<void> {
  const brokers = await brokersOf(visit);
  const value = storedValue(record, id, brokers);
  const wanted = parseRecord(value, brokers);
  if (JSON.stringify(wanted) === JSON.stringify(visit.found)) return;
  await visit.management.call("PUT", RECORD_PATH, { ...QUICK, body: { name: RECORD_NAME, value } });
  visit.found = wanted;
}

async function brokersOf(visit: Visit): Promise<readonly string[]> {
  visit.brokers ??= (await visit.management.list<{ name: string }>("/nodes?columns=name", QUICK))
    .map(({ name }) => name)
    .sort();
  return visit.brokers;
}

function unusable({ name }: Visit, found: Found): UserError {
  return new ManagementError(
    found.kind === "newer"
      ? `its fleet record has version ${found.version}, and this Warren knows only ${RECORD_VERSION}: upgrade Warren`
      : `its global parameter "${RECORD_NAME}" is not a fleet record: \`warren adopt ${name}\` replaces it`,
  );
}

async function checkAlarms(roster: Roster, visit: Visit): Promise<void> {
  if (!visit.alarm && performance.now() - visit.alarmsReadAt < ALARMS_EVERY_MS) return;
  visit.alarmsReadAt = performance.now();
  try {
    await visit.management.call("GET", "/health/checks/alarms", QUICK);
    visit.alarm = undefined;
  } catch (error) {
    if (!(error instanceof ManagementError)) throw error;
    if (error.status === 503) visit.alarm = "it has a memory or disk alarm";
  }
  roster.decide();
}

function inTurn(visit: Visit, work: () => Promise<void>): Promise<void> {
  const turn = visit.exchanges.then(work);
  visit.exchanges = turn.catch(() => {});
  return turn;
}
