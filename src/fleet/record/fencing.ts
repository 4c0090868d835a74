/** Tells the nodes and the other proxies of this one's fences, and waits until every proxy that is not apart obeys them. */

import { LEASE_MS } from "../peers/registry.ts";
import type { Row } from "../peers/shared.ts";
import type { Held } from "../state/effects.ts";
import type { FleetRecord } from "../state/record.ts";
import { within } from "../wakeup.ts";
import type { Contact } from "./member.ts";
import type { Roster } from "./roster.ts";
import { renewVersion } from "./versions.ts";

const TOPIC = "fences";
/** For the nodes that answer to take a write. */
const WRITE_MS = 1000;
/** A lease may have begun this long before the clock here said so. */
const LEASE_MARGIN_MS = 50;

interface News {
  readonly record: FleetRecord | undefined;
  readonly rows: readonly Row[];
  /** The proxy has a home. */
  readonly serves: boolean;
  readonly isLone?: boolean;
}

const settling = new WeakMap<Held, Promise<unknown>>();

export function answerFences(roster: Roster): void {
  roster.peers.answer<News>(TOPIC, ({ record, rows }) => {
    roster.report({ kind: "peer heard", record, rows });
    return newsOf(roster);
  });
}

export function announce({ peers }: Roster, rows: readonly Row[]): void {
  peers.announce(TOPIC, { record: undefined, rows, serves: true });
}

/** Fences the nodes, and lets nobody lift that before the work has ended. The work is told when all obey. */
export async function whileFenced<T>(
  roster: Roster,
  ids: readonly string[],
  why: string,
  work: (obeyed: Promise<unknown>) => Promise<T>,
): Promise<T> {
  roster.report({ kind: "fence needed", ids, why });
  try {
    // The core may be the caller, and must not be called back before it has returned.
    await Promise.resolve();
    roster.report({ kind: "look" });
    return await work(Promise.all(ids.map(async (id) => settling.get(roster.held.get(id)!))));
  } finally {
    roster.report({ kind: "fence done with", ids });
  }
}

export function settleFence(roster: Roster, held: Held): void {
  const obeyed = Promise.resolve()
    .then(() => settle(roster))
    .then(() => roster.report({ kind: "fence obeyed", held }));
  settling.set(held, obeyed);
}

/**
 * Resolves once every proxy that is not apart has this one's fences, or has no lease. The
 * result says whether another proxy has a home.
 */
export async function settle(roster: Roster): Promise<{ othersServe: boolean }> {
  const { peers, registry } = roster;
  // A proxy registers before it reads, and this one reads after it writes, so one of them sees the other.
  await writeShared(roster, (contact) => contact.exchange());
  const { answers } = await peers.ask<News>(
    TOPIC,
    newsOf(roster),
    LEASE_MS + LEASE_MARGIN_MS,
    registry.others(),
  );
  for (const { record, rows } of answers.values()) roster.report({ kind: "peer heard", record, rows });
  roster.report({
    kind: "peers asked",
    lone: [...answers].flatMap(([peer, { isLone }]) => (isLone ? peer : [])),
  });
  return { othersServe: [...answers.values()].some(({ serves }) => serves) };
}

/** Resolves once the nodes that answer have the shared values as they are now. */
export async function writeShared(
  roster: Roster,
  then?: (contact: Contact) => Promise<unknown>,
): Promise<void> {
  const writes = roster.contacts().map(async (contact) => {
    const written = contact.storeShared().then(
      () => then?.(contact),
      () => {},
    );
    // One that has only just begun to answer counts, and one that has long been slow does not.
    if (!contact.trouble && !contact.isSlow && contact.member.probe.responsive) await written;
  });
  await within(roster.clock, Promise.all(writes), WRITE_MS);
}

/** Resolves once a copy of a node's disk from before the changes so far would show as old. Polls do that a second later. */
export async function writeVersions(roster: Roster): Promise<void> {
  await writeShared(roster, (contact) => renewVersion(roster, contact).catch(() => {}));
  await writeShared(roster);
}

function newsOf(roster: Roster): News {
  const { self } = roster.peers;
  const own = (roster.record ? roster.targets() : []).flatMap((id): Row[] => {
    const { fences, holds } = roster.fencesOf(id);
    return [fences, holds].flatMap(({ name, all }): Row[] =>
      all.has(self) ? [[name, self, all.get(self)!]] : [],
    );
  });
  const registration = roster.registry.own ? [roster.registry.own] : [];
  return {
    record: roster.record,
    rows: [...registration, ...own],
    serves: !roster.lone && roster.source !== undefined,
    isLone: roster.lone,
  };
}
