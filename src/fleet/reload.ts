/** The checks that a new list of nodes must pass before anything changes. */

import { setTimeout as sleep } from "node:timers/promises";
import type { NodeConfig } from "../config/config.ts";
import { formatAddress } from "../support/address.ts";
import { messageOf, UserError } from "../support/errors.ts";
import { loginAdvice, withAmqp } from "./connect.ts";
import { mayHoldMessages, totalMessages } from "./depths.ts";
import { countQueues } from "./drain.ts";
import { Management, ManagementError } from "./management.ts";
import type { Member } from "./member.ts";
import { successor } from "./operator.ts";
import { moveHome, parseRecord, RECORD_NAME } from "./record.ts";
import type { Roster } from "./roster.ts";

const CHECK_TIMEOUT_MS = 5000;
const CONFIRMS_TIMEOUT_MS = 5000;
const CONFIRMS_POLL_MS = 20;

/** A node that serves must still work under its new entry. One that is down has nothing to lose. */
export async function checkEntry(
  member: Member,
  config: NodeConfig,
  needsManagement: boolean,
): Promise<void> {
  const { visit, name } = member;
  if (!visit) return;
  try {
    if (config !== member.config) {
      const dial = (address: NodeConfig["addresses"][number]): Promise<void> =>
        withAmqp({ node: config, address, purpose: "check" }, CHECK_TIMEOUT_MS, async () => {});
      await Promise.any(config.addresses.map(dial)).catch((error: unknown) => {
        throw new UserError(
          loginAdvice(firstMessage(error), config) ?? `its new url does not answer (${firstMessage(error)})`,
        );
      });
    }
    if (!needsManagement) return;
    const id = await recordedId(config);
    const known = new Set(member.config.addresses.map(formatAddress));
    const moved = !config.addresses.some((address) => known.has(formatAddress(address)));
    if (moved && visit.id !== undefined && id !== visit.id) {
      throw new UserError(
        `its new url is another broker: add that under a new name, then \`warren drain ${name}\` and remove this one`,
      );
    }
  } catch (error) {
    throw error instanceof UserError ? new UserError(`node ${name}: ${error.message}`) : error;
  }
}

/** Leaves the nodes empty and taking no publishes, or throws and leaves them as they were. */
export async function release(roster: Roster, leaving: readonly Member[]): Promise<void> {
  if (leaving.length === 0) return;
  if (leaving.length === roster.members.length && roster.home) {
    const { name } = roster.home;
    throw new UserError(
      `no node that serves would be left: add the new ones first, then \`warren drain ${name}\``,
    );
  }
  for (const member of leaving) await checkEmpty(roster, member);
  try {
    for (const member of leaving) member.leaving = true;
    const home = leaving.find(({ visit }) => visit && visit === roster.source);
    const next = home && (await successor(roster, home));
    roster.change((record) => (next ? moveHome(record, next.id!) : record));
    // A publish may have gone to one of them since it was counted.
    const deadline = performance.now() + CONFIRMS_TIMEOUT_MS;
    for (const member of leaving) {
      while (roster.traffic.unconfirmed(member.name) > 0 && performance.now() < deadline)
        await sleep(CONFIRMS_POLL_MS);
      await checkEmpty(roster, member);
    }
  } catch (error) {
    for (const member of leaving) member.leaving = false;
    roster.decide();
    throw error;
  }
}

async function checkEmpty(roster: Roster, member: Member): Promise<void> {
  const { name, visit } = member;
  // What a stranger holds never came through this fleet.
  if (visit?.found && !visit.id) return;
  const counted =
    visit &&
    (await countQueues(visit, true).catch((error: unknown) => {
      if (error instanceof ManagementError) return undefined;
      throw error;
    }));
  // Draining a node that cannot be counted is how an operator gives up on what it held.
  if (!counted && roster.has(member, "draining")) return;
  const holding = (counted ?? member.depths?.queues ?? []).filter(mayHoldMessages);
  if (holding.length > 0) {
    const held = `${counted ? "holds" : "held, when last seen,"} ${totalMessages(holding)} messages`;
    throw new UserError(`node ${name} ${held}: run \`warren drain ${name}\` before removing it`);
  }
  if (!counted && visit?.id) {
    throw new UserError(
      `the messages of node ${name} cannot be counted: run \`warren drain ${name}\` before removing it`,
    );
  }
}

/** Also shows that the login is an administrator's, as no one else may list users. */
async function recordedId(config: NodeConfig): Promise<string | undefined> {
  const management = new Management(config);
  const options = { timeoutMs: CHECK_TIMEOUT_MS };
  try {
    const brokers = await management.list<{ name: string }>("/nodes?columns=name", options);
    await management.list("/users?columns=name", options);
    const parameter = await management.get<{ value: unknown }>(`/global-parameters/${RECORD_NAME}`, options);
    const found = parseRecord(
      parameter?.value,
      brokers.map(({ name }) => name),
    );
    return found.kind === "record" ? found.node : undefined;
  } finally {
    management.close();
  }
}

function firstMessage(error: unknown): string {
  return messageOf(error instanceof AggregateError ? error.errors[0] : error);
}
