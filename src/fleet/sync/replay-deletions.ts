/** Replays the deletes of queues and vhosts that a node missed. As in any sync, what holds messages is only unbound. */

import { toText } from "../../amqp/text.ts";
import { type Item, type Items, itemKey, SHAPES, type Snapshot } from "../definitions/definitions.ts";
import { path } from "../rabbit/management.ts";
import type { Owed } from "../state/fences.ts";
import type { Contact } from "../record/member.ts";
import { keyOfDefinition } from "../state/missed.ts";
import type { Roster } from "../record/roster.ts";
import type { Sync } from "./sync.ts";

/** Resolves to false while a queue must still be watched to be sure that it is empty. */
export async function replayDeletions(
  roster: Roster,
  contact: Contact,
  sync: Sync,
  list: readonly Owed[],
): Promise<boolean> {
  const { reader } = contact;
  const deletions = list.flatMap(({ entry: { value } }) =>
    value!.change.kind === "deletion" ? value!.change : [],
  );
  const vhosts = deletions.flatMap(({ vhost, queue }) => (queue === undefined ? toText(vhost) : []));
  const queues = new Set(deletions.map(({ vhost, queue = "" }) => itemKey(toText(vhost), toText(queue))));
  const isDeleted = ({ kind, row }: Item): boolean =>
    vhosts.includes(row.vhost) ||
    (kind === "queues" && queues.has(itemKey(row.vhost, row.name))) ||
    (row.destination_type === "queue" && queues.has(itemKey(row.vhost, row.destination)));
  const without = (items: Items): Items => new Map([...items].filter(([, item]) => !isDeleted(item)));
  const { settled, drift } = await sync.converge({
    // The node is made like itself, less what was deleted.
    home: {
      snapshot: async (): Promise<Snapshot> => {
        const now = await reader.snapshot();
        return {
          ...now,
          queues: without(now.queues),
          bindings: without(now.bindings),
          exchanges: without(now.exchanges),
        };
      },
      reread: async (kind, apiPath) => without(await reader.reread(kind, apiPath)),
    },
    diverged: false,
    notBefore: roster.clock.nowMs(),
    only: ({ action, node }) => action === "remove" && isDeleted(node!),
    check: () => roster.checkLease(),
    beforeWriting: async () => {},
    beforeDeletingQueue: () => {},
    report: () => {},
  });
  if (!settled || drift.some(({ effect }) => effect === "settling")) return false;
  for (const vhost of vhosts) await deleteIfEmpty(roster, contact, vhost);
  return true;
}

/** A request to the API could land late, so a vhost that has been made again is left for comparing to mend. */
async function deleteIfEmpty(roster: Roster, contact: Contact, vhost: string): Promise<void> {
  const key = itemKey(vhost);
  const made = keyOfDefinition("vhosts", key);
  const onHome = await roster.source?.reader.reread("vhosts", SHAPES.vhosts.list).catch(() => undefined);
  if (onHome?.has(key) !== false || roster.fencesOf(contact.id!).missed.live.has(made)) return;
  const left = await contact.reader.reread("queues", SHAPES.queues.list);
  if (![...left.values()].some(({ row }) => row.vhost === vhost))
    await contact.management.call("DELETE", path`/vhosts/${vhost}`);
}
