/** A purge or a delete through `managementListen`. The home makes it for the caller, and Warren on the other nodes. */

import type { Method } from "../../amqp/methods.ts";
import { fromText } from "../../amqp/text.ts";
import { UserError } from "../../support/errors.ts";
import { queueDelete } from "../definitions/methods.ts";
import { ChannelClosed } from "../rabbit/byte-channel.ts";
import { countOverAmqp } from "../rabbit/depths.ts";
import { path } from "../rabbit/management.ts";
import { whileFenced } from "../record/fencing.ts";
import type { Contact } from "../record/member.ts";
import type { Roster } from "../record/roster.ts";
import { within } from "../wakeup.ts";
import { inVhost, NoSuchVhost } from "./lock.ts";
import { whyRefused } from "./removal.ts";

/** A node that takes longer to show that it answers takes no part. */
const ANSWER_MS = 3000;

/** Names are text. */
export interface Removal {
  readonly vhost: string;
  /** Undefined for the whole vhost. */
  readonly queue: string | undefined;
  readonly isPurge: boolean;
  readonly ifEmpty: boolean;
}

/** Resolves to the other nodes that will take part, having touched none. Throws a UserError if it must be refused. */
export async function prepareRemoval(roster: Roster, home: Contact, removal: Removal): Promise<Contact[]> {
  const answering: Contact[] = [];
  const ask = async (contact: Contact): Promise<void> => {
    if (removal.queue === undefined) await contact.management.get(path`/vhosts/${removal.vhost}`);
    else await inVhost(contact, removal.vhost, async () => {}).catch(unlessNoVhost);
    answering.push(contact);
  };
  const asked = roster
    .contacts()
    .filter((each) => each !== home && each.id && each.stage !== "detached" && !each.isSlow);
  await within(roster.clock, Promise.allSettled(asked.map(ask)), ANSWER_MS);
  const others = [...answering];
  await check(roster, removal, [home, ...others]);
  return others;
}

/** Whether `if-empty` fails on one of these nodes. The home checks its own copy. */
export async function holdsReady(
  others: readonly Contact[],
  { vhost, queue = "" }: Removal,
): Promise<boolean> {
  // A node that cannot be counted keeps the condition when it deletes.
  const counts = await Promise.allSettled(
    others.map(({ endpoint }) => countOverAmqp(endpoint, vhost, [queue])),
  );
  return counts.some((count) => count.status === "fulfilled" && count.value.get(queue)?.ready);
}

/** Once the home has made it. Resolves to the nodes that did too, and throws a UserError if one that had to did not. */
export async function completeRemoval(
  roster: Roster,
  home: Contact,
  others: readonly Contact[],
  removal: Removal,
): Promise<Contact[]> {
  const results = await Promise.allSettled(others.map((contact) => removeFrom(contact, removal)));
  const takers = others.filter((_, index) => results[index]!.status === "fulfilled");
  if (removal.queue !== undefined) roster.traffic.purged(fromText(removal.vhost), fromText(removal.queue));
  const failed = others.filter((each) => !takers.includes(each));
  const ids = failed.flatMap(({ id }) => id || []);
  if (ids.length === 0) return takers;
  // It may yet land there, ahead of any publish that follows the answer.
  await whileFenced(roster, ids, "it did not answer a purge or a delete", (obeyed) => obeyed);
  await check(roster, removal, [home, ...takers], failed);
  return takers;
}

async function removeFrom(contact: Contact, { vhost, queue, isPurge, ifEmpty }: Removal): Promise<void> {
  if (queue === undefined) {
    await contact.management.call("DELETE", path`/vhosts/${vhost}`);
    return;
  }
  const method: Method<"queue.purge" | "queue.delete"> = isPurge
    ? { name: "queue.purge", ticket: 0, queue: fromText(queue), nowait: false }
    : queueDelete(queue, ifEmpty);
  const answer = await inVhost(contact, vhost, (channel) =>
    channel.attempt(method, `${method.name}-ok`),
  ).catch(unlessNoVhost);
  // A queue whose broker is down is also "not found", in other words.
  if (answer instanceof ChannelClosed && !answer.message.includes("no queue")) throw answer;
}

async function check(
  roster: Roster,
  removal: Removal,
  contacts: readonly Contact[],
  failed?: readonly Contact[],
): Promise<void> {
  const { vhost, queue, isPurge } = removal;
  const nodes = contacts.map(({ name }) => name);
  const why = await whyRefused(roster, {
    vhost: fromText(vhost),
    queue: queue && fromText(queue),
    isPurge,
    nodes,
    failed: failed?.map(({ name }) => name) ?? [],
  });
  const how = failed ? "may be only partly" : "was not";
  const what = `${queue === undefined ? "" : `queue '${queue}' in `}vhost '${vhost}'`;
  if (why) throw new UserError(`${what} ${how} ${isPurge ? "purged" : "deleted"}: ${why}`);
}

function unlessNoVhost(error: unknown): void {
  if (!(error instanceof NoSuchVhost)) throw error;
}
