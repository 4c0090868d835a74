/** What a node must show before clients depend on it: how it takes declares, and that it serves them all. */

import type { Drift } from "../definitions/definitions.ts";
import { liftLimits } from "../definitions/lifts.ts";
import type { Contact } from "../record/member.ts";
import type { Roster } from "../record/roster.ts";
import { within } from "../wakeup.ts";

/** How long a home's first clients wait for its management API to answer at all, and then for its definitions. */
const ANSWER_MS = 1000;
const FIRST_READ_MS = 10_000;
const TOPIC = "refusal";
const PEERS_MS = 500;

/** The home's own queues may have been translated, too. */
export async function readHome({ reader, management }: Contact, notBefore?: number): Promise<void> {
  const snapshot = await reader.snapshot(notBefore);
  await liftLimits(management, snapshot, snapshot);
}

/** A home whose management API is out of reach serves all the same, with declares as they come. */
export async function readDialect(home: Contact): Promise<void> {
  const { clock } = home.host;
  const read = readHome(home).catch(() => {});
  if (home.stage === "admitted") return;
  let waitMs = 0;
  const overview = home.management
    .get("/overview?columns=rabbitmq_version")
    .then(() => (waitMs = FIRST_READ_MS));
  await within(clock, overview, ANSWER_MS, home.signal);
  await within(clock, read, waitMs, home.signal);
}

/** A lone node serves as soon as it answers, but for the wait at the proxy's start. No client waits for another. */
export async function serveAlone(roster: Roster, contact: Contact): Promise<true> {
  await readDialect(contact);
  roster.report({ kind: "serves alone", contact });
  return true;
}

export function answerRefusals({ peers, traffic }: Roster): void {
  peers.answer<string>(TOPIC, (node) => traffic.refusalBy(node) ?? null);
}

/** What a new node refuses of any proxy's clients. It stays out for as long as it does. */
export async function refusalsBy(roster: Roster, { name, member }: Contact): Promise<Drift[]> {
  // A peer whose client is refused keeps the node stale.
  const asked = member.isNew || roster.has(member, "stale") ? roster.peers.present() : [];
  const { answers } = await roster.peers.ask<string | null>(TOPIC, name, PEERS_MS, asked);
  const refusal = [roster.traffic.refusalBy(name), ...answers.values()].find(
    (text) => typeof text === "string",
  );
  return refusal ? [{ what: `it refuses a client: ${refusal}`, effect: "differs", access: false }] : [];
}
