/** What a node must show before clients depend on it: how it takes declares, and that it serves them all. */

import { isAtLeast, UNKNOWN } from "../../translation/dialect.ts";
import type { Drift } from "../definitions/definitions.ts";
import { NOTHING } from "../definitions/reader.ts";
import type { Contact } from "../record/member.ts";
import type { Roster } from "../record/roster.ts";
import { within } from "../wakeup.ts";

/** How long a home's first clients wait for its dialect. On RabbitMQ 3 few declares need translating. */
const FIRST_READ_MS = { version3: 1000, version4: 10_000 };
const TOPIC = "refusal";
const PEERS_MS = 500;

/** A home whose management API is out of reach serves all the same, with declares as they come. */
export async function readDialect(home: Contact): Promise<void> {
  const isFirst = home.reader.last === NOTHING && home.stage !== "admitted";
  const read = home.reader.snapshot().catch(() => {});
  const isVersion4 = isAtLeast({ ...UNKNOWN.broker, version: home.member.probe.version }, 4);
  if (isFirst)
    await within(home.host.clock, read, FIRST_READ_MS[isVersion4 ? "version4" : "version3"], home.signal);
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
