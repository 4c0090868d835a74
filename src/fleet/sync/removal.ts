/** Whether a purge or a delete may be made. Nothing is destroyed later, so every node that may hold the messages must take part. */

import { toText } from "../../amqp/text.ts";
import type { Removal } from "../../core/host.ts";
import { queueRoute } from "../../core/layout.ts";
import { itemKey, type Snapshot } from "../definitions/definitions.ts";
import { isLasting } from "../definitions/plan.ts";
import { settle } from "../record/fencing.ts";
import type { Member } from "../record/member.ts";
import type { Roster } from "../record/roster.ts";
import { within } from "../wakeup.ts";

/** Without the home's routing by then, any route may lead to the queue. */
const READ_MS = 2000;

/** Resolves to the reason and the way out, if it must be refused. */
export async function whyRefused(roster: Roster, removal: Removal): Promise<string | undefined> {
  if (roster.lone || !roster.record) return undefined;
  const memberOf = (id: string): Member | undefined =>
    roster.members.find((each) => roster.idOf(each) === id);
  const absent = roster.targets().filter((id) => !removal.nodes.includes(memberOf(id)?.name ?? ""));
  if (absent.length === 0) return undefined;
  // Another proxy may have begun to publish there.
  if (!absent.every((id) => roster.isObeyed(id))) await settle(roster);
  const holders = absent.filter((id) =>
    roster.holdingsOf(id).some(([vhost = removal.vhost]) => vhost === removal.vhost),
  );
  if (holders.length === 0) return undefined;

  let home: Snapshot | undefined;
  const read = roster.source?.reader.snapshot().then((snapshot) => (home = snapshot));
  if (read) await within(roster.clock, read, READ_MS);
  const known = home ?? roster.homeDefinitions;
  const queue = known?.queues.get(itemKey(toText(removal.vhost), toText(removal.queue ?? "")));
  // Clients delete temporary queues as they close, and must not fail over that.
  if (queue && !removal.isPurge && !isLasting(queue, known!)) return undefined;
  // The home has deleted it by now, and with it the routes that led to it. So the queue is written down in their place.
  const missed = holders.filter(
    (id) => !removal.isPurge && removal.failed.includes(memberOf(id)?.name ?? ""),
  );
  for (const id of missed) roster.mayHold(id, removal.vhost, removal.queue && queueRoute(removal.queue));
  const holder = holders.find(
    (id) => missed.includes(id) || mayHold(roster, id, memberOf(id), removal, home !== undefined),
  );
  return holder === undefined ? undefined : explain(memberOf(holder));
}

function mayHold(
  roster: Roster,
  id: string,
  member: Member | undefined,
  { vhost, queue }: Removal,
  knowsRoutes: boolean,
): boolean {
  const isNamed = ({ queues }: Snapshot): boolean =>
    queue === undefined
      ? [...queues.values()].some(({ row }) => row.vhost === toText(vhost))
      : queues.has(itemKey(toText(vhost), toText(queue)));
  const atFence = roster.held.get(id)?.definitions;
  const isNewer = atFence && !isNamed(atFence) && !(member?.base && isNamed(member.base.definitions));
  return roster.holdingsOf(id).some(([held = vhost, route]) => {
    if (held !== vhost) return false;
    if (route === undefined) return !isNewer;
    if (queue === undefined || route === queueRoute(queue)) return true;
    return !isNewer && (!knowsRoutes || roster.traffic.reaches(vhost, route, queue));
  });
}

function explain(member: Member | undefined): string {
  if (!member)
    return "a node that only another proxy has in its config may hold its messages: add it here too";
  const { name, contact } = member;
  if (!contact)
    return `node ${name} is away, and may hold its messages: bring it back, or give them up with \`warren drain ${name}\``;
  const why = contact.isSlow ? "is slow" : contact.alarm ? "has an alarm" : "cannot take part now";
  return `node ${name} ${why}, and may hold its messages: try again once it is up`;
}
