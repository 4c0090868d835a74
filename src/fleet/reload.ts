/** The checks that a new list of nodes must pass before anything changes. */

import { passiveDeclare } from "../amqp/passive.ts";
import type { NodeAddress, NodeConfig } from "../config/config.ts";
import { formatAddress } from "../support/address.ts";
import { messageOf, UserError } from "../support/errors.ts";
import { RECORD_NAME } from "./own.ts";
import { type FleetHost, sleep } from "./host.ts";
import { ChannelClosed, LoginRefused, withChannel } from "./rabbit/byte-channel.ts";
import { mayHoldMessages, totalMessages, TOTALS_LAG_MS } from "./rabbit/depths.ts";
import { countQueues } from "./move/drain.ts";
import { Management, ManagementError } from "./rabbit/management.ts";
import { exchangeAll } from "./record/keeper.ts";
import type { Member, Contact } from "./record/member.ts";
import { successor } from "./operator.ts";
import { parseRecord } from "./state/record.ts";
import type { Roster } from "./record/roster.ts";
import { until } from "./wakeup.ts";

const CHECK_TIMEOUT_MS = 5000;
const CHECK = { purpose: "check", timeoutMs: CHECK_TIMEOUT_MS };
const CONFIRMS_TIMEOUT_MS = 5000;

/** The fleet would be founded on the new, empty nodes. */
export function checkGrowth({ name, contact, probe }: Member): void {
  if (contact) return;
  throw new UserError(
    `node ${name} is down (${probe.reason}): new nodes copy from it, so add them once it is up`,
  );
}

/** A node that serves must still work under its new entry. One that is down has nothing to lose. */
export async function checkEntry(
  member: Member,
  config: NodeConfig,
  lone: boolean,
  growing: boolean,
): Promise<void> {
  const { contact, name, host } = member;
  if (!contact) return;
  try {
    if (config !== member.config) {
      const dial = (address: NodeAddress): Promise<void> =>
        withChannel({ host, node: config, address }, CHECK, async () => {});
      await Promise.any(config.addresses.map(dial)).catch(({ errors: [error] }: AggregateError) => {
        throw error instanceof LoginRefused
          ? error
          : new UserError(`its new url does not answer (${messageOf(error)})`);
      });
    }
    if (lone) await checkSameBroker(contact, config);
    if (lone && !growing) return;
    const id = await recordedId(host, config);
    const known = new Set(member.config.addresses.map(formatAddress));
    const moved = !config.addresses.some((address) => known.has(formatAddress(address)));
    if (moved && contact.id !== undefined && id !== contact.id) {
      throw anotherBroker(name);
    }
  } catch (error) {
    throw error instanceof UserError ? new UserError(`node ${name}: ${error.message}`) : error;
  }
}

function anotherBroker(name: string): UserError {
  return new UserError(
    `its new url is another broker: add that under a new name, then \`warren drain ${name}\` and remove this one`,
  );
}

/** As for a node with a record, an address that does not answer passes if another shows the same cluster. */
async function checkSameBroker(contact: Contact, config: NodeConfig): Promise<void> {
  const known = new Set(contact.member.config.addresses.map(formatAddress));
  const added = config.addresses.filter((address) => !known.has(formatAddress(address)));
  const results = await Promise.allSettled(added.map((address) => sharesQueues(contact, config, address)));
  if (results.some((result) => result.status === "fulfilled" && !result.value))
    throw anotherBroker(contact.name);
  const failed = results.filter((result) => result.status === "rejected");
  if (failed.length < config.addresses.length) return;
  throw new UserError(
    `its new url cannot be shown to be the same broker (${messageOf(failed[0]!.reason)}): restart the proxy to use it`,
  );
}

/**
 * A lone node has no record and may have no management API, and unrelated brokers can share a cluster name.
 * But only the same broker or cluster knows of an exclusive queue that has just been declared.
 */
function sharesQueues({ endpoint }: Contact, config: NodeConfig, address: NodeAddress): Promise<boolean> {
  // The old login may have been withdrawn already.
  const { username, password, vhost } = config;
  const old = { ...endpoint, node: { ...endpoint.node, username, password, vhost } };
  return withChannel({ ...endpoint, node: config, address }, CHECK, async (there) => {
    const declare = { ...passiveDeclare(""), passive: false, exclusive: true };
    const { queue } = (await there.call(declare, "queue.declare-ok")).method;
    const answer = await withChannel(old, CHECK, (here) =>
      here.attempt(passiveDeclare(queue), "queue.declare-ok"),
    );
    if (!(answer instanceof ChannelClosed) || answer.replyCode === 405) return true;
    if (answer.replyCode === 404) return false;
    throw answer;
  });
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
    roster.report({ kind: "leaving", members: leaving });
    const home = leaving.find(({ contact }) => contact && contact === roster.source);
    if (home) roster.report({ kind: "leaving", members: leaving, successor: await successor(roster, home) });
    // A publish may have gone to one of them since it was counted.
    const isConfirmed = ({ name }: Member): boolean => roster.traffic.unconfirmed(name) === 0;
    await until(roster.clock, () => leaving.every(isConfirmed), CONFIRMS_TIMEOUT_MS);
    if (leaving.some(countsLate)) await sleep(roster.clock, TOTALS_LAG_MS);
    for (const member of leaving) await checkEmpty(roster, member);
    await exchangeAll(leaving.flatMap(({ contact }) => (contact?.id ? contact : [])));
  } catch (error) {
    roster.report({ kind: "leaving", members: [] });
    throw error;
  }
}

/** A quorum queue's unacked messages show only in its totals. A finished drain has waited for those. */
function countsLate({ contact, depths }: Member): boolean {
  if (!contact?.id || contact.progress?.drained) return false;
  return depths?.queues.some(({ type }) => type === "quorum") ?? false;
}

async function checkEmpty(roster: Roster, member: Member): Promise<void> {
  const { name, contact } = member;
  // What a stranger holds never came through this fleet.
  if (contact?.found && !contact.id) return;
  const counted =
    contact &&
    (await countQueues(roster, contact, true).catch((error: unknown) => {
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
  // One that never joined the fleet took no publishes.
  if (!counted && (contact?.id || (!member.depths && roster.idOf(member) !== undefined))) {
    throw new UserError(
      `the messages of node ${name} cannot be counted: run \`warren drain ${name}\` before removing it`,
    );
  }
}

/** Also shows that the login is an administrator's, as no one else may list users. */
async function recordedId(host: FleetHost, config: NodeConfig): Promise<string | undefined> {
  const management = new Management(host, config);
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
