/** Takes to the new home the edits that were made directly on a home just before it failed. */

import { fromText } from "../../amqp/text.ts";
import { type Item, KINDS, labelOf } from "../definitions/definitions.ts";
import { compare, type Difference, isLasting, isTopology, itemOf } from "../definitions/plan.ts";
import type { Fences } from "../state/fences.ts";
import type { Contact } from "../record/member.ts";
import { digestOf, keyOfChange, keyOfDefinition, objectsIn, writtenKey } from "../state/missed.ts";
import type { Roster } from "../record/roster.ts";
import { Sync } from "./sync.ts";

/** A client's change that the node missed may be stamped this long before the home was moved. */
const STAMP_SLACK_MS = 10_000;

/** Resolves to false if nothing may be removed from the node yet: there is no telling which side changed. */
export async function carryForward(
  roster: Roster,
  contact: Contact,
  home: Contact,
  check: () => void,
): Promise<boolean> {
  const deposed = roster.deposed.live.get(contact.id!);
  if (!deposed) return true;
  const { epoch, by = roster.peers.self } = deposed.value!;
  // What an old disk differs in is no edit. Nor is what sync has done since, if a stalled proxy deposes it again.
  if (contact.restored || epoch <= (roster.carried.get(contact.id!) ?? -1)) {
    roster.report({ kind: "carried forward", contact, stamp: deposed.stamp });
    return true;
  }
  const { base } = contact.member;
  const fences = roster.fencesOf(contact.id!);
  if (!base || base.epoch < epoch - 1 || by !== roster.peers.self || fences.overflow.live.size > 0)
    return false;

  const [now, ours] = await Promise.all([contact.reader.snapshot(), home.reader.snapshot()]);
  const isReplayed = (difference: Difference): boolean =>
    touches(fences, deposed.stamp - STAMP_SLACK_MS, itemOf(difference));
  const edits = KINDS.flatMap((kind) => compare(kind, now, base.definitions)).filter(
    (edit) =>
      isLasting(itemOf(edit), edit.home ? now : base.definitions) &&
      ours[edit.kind].get(edit.key)?.content !== edit.home?.content &&
      !isReplayed(edit) &&
      // The base may be older than a write through a proxy, which the new home may since have undone.
      !(edit.home && roster.written.all.has(writtenKey(edit.kind, edit.key, digestOf(edit.home)))),
  );
  if (edits.some(({ kind, key, node }) => ours[kind].get(key)?.content !== node?.content)) return false;
  if (edits.length > 0) {
    const ids = new Set(edits.map(({ kind, key }) => kind + key));
    await new Sync(home).converge({
      home: contact.reader,
      diverged: false,
      notBefore: roster.clock.nowMs(),
      only: (step) => ids.has(step.kind + step.key) && !isReplayed(step),
      check,
      beforeWriting: async () => check(),
      beforeDeletingQueue: () => {},
      report: () => {},
    });
    const lines = edits.map((edit) => `${edit.home ? "copied" : "removed"} ${labelOf(itemOf(edit))}`);
    const message = `carried edits that were made directly on node ${contact.name} forward to the home, ${home.name}`;
    roster.journal.note("warn", contact.name, message, lines);
    for (const other of roster.contacts()) other.comparisons.want();
  }
  roster.report({ kind: "carried forward", contact, stamp: deposed.stamp, epoch });
  return true;
}

/** Whether a change made through a proxy, which is then the later one, names the item. */
function touches({ missed }: Fences, sinceStamp: number, { kind, key, row }: Item): boolean {
  const keys = [...missed.all]
    .filter(([, { stamp, removedAt }]) => stamp >= sinceStamp || removedAt === undefined)
    .map(([each]) => each);
  if (row.vhost !== undefined && keys.includes(keyOfChange({ kind: "deletion", vhost: fromText(row.vhost) })))
    return true;
  if (!isTopology(kind)) return keys.includes(keyOfDefinition(kind, key));
  const names = (kind === "bindings" ? [row.source, row.destination] : [row.name]).map(fromText);
  return keys.some((each) => {
    const named = objectsIn(each).filter(([, vhost]) => vhost === fromText(row.vhost));
    // Another binding to the same exchange says nothing about this one.
    const isThis = ([, , name]: [string, string, string]): boolean => names.includes(name);
    return kind === "bindings" && named.length === 2 ? named.every(isThis) : named.some(isThis);
  });
}
