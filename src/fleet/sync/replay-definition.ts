/** Replays the changes that were made through the management API. */

import { importable, type Item, SHAPES } from "../definitions/definitions.ts";
import { translateItem } from "../definitions/dialects.ts";
import { inSafeOrder, type PolicyChange } from "../definitions/policy-order.ts";
import { NOTHING } from "../definitions/reader.ts";
import { ManagementError } from "../rabbit/management.ts";
import type { Owed } from "../state/fences.ts";
import type { Contact } from "../record/member.ts";
import { type DefinitionChange, digestOf, keyOfChange } from "../state/missed.ts";
import type { Roster } from "../record/roster.ts";

/** Resolves to false while no node that answers has its content, and one that does not answer may. */
export async function replayDefinition(roster: Roster, contact: Contact, owed: Owed): Promise<boolean> {
  const write = await writeFor(roster, contact, owed);
  if (typeof write === "boolean") return write;
  await apply(roster, contact, write);
  return true;
}

/** The same for policies, which are made all together or not yet, since one may hide another. */
export async function replayPolicies(
  roster: Roster,
  contact: Contact,
  list: readonly Owed[],
): Promise<boolean> {
  const writes: PolicyChange[] = [];
  for (const owed of list) {
    const write = await writeFor(roster, contact, owed);
    if (write === false) return false;
    if (write !== true) writes.push(write);
  }
  for (const write of inSafeOrder(writes, await contact.reader.snapshot()))
    await apply(roster, contact, write);
  return true;
}

/** True if there is nothing to write, and false if its content is not to be had yet. */
async function writeFor(roster: Roster, contact: Contact, { entry }: Owed): Promise<PolicyChange | boolean> {
  const change = entry.value!.change as DefinitionChange;
  const present = await itemOn(contact, change);
  if (change.digest === undefined) return !present || { node: present, home: undefined };
  if (!change.over.includes(digestOf(present))) return true;
  const home = roster.homeDefinitions ?? NOTHING;
  const others = roster.contacts().filter((other) => other !== contact && roster.lease.answers(other));
  const copies = [
    home[change.of].get(change.key),
    roster.owedItems.get(keyOfChange(change)),
    ...(await Promise.all(others.map((other) => itemOn(other, change)))),
  ];
  const item = copies.find((copy) => digestOf(copy) === change.digest);
  if (item) return { node: present, home: translateItem(item, home, contact.reader.last) };
  return others.some((other) => other === roster.source) || others.length === roster.members.length - 1;
}

async function apply(roster: Roster, { management }: Contact, { home, node }: PolicyChange): Promise<void> {
  roster.checkLease();
  const writing = home
    ? management.call("POST", "/definitions", { body: { [home.kind]: [importable(home)] } })
    : management.call("DELETE", SHAPES[node!.kind].path(node!.row));
  // What the node refuses is for comparing to report.
  await writing.catch((error: unknown) => {
    if (!(error instanceof ManagementError) || error.status === undefined) throw error;
  });
}

async function itemOn({ reader }: Contact, { of, key }: DefinitionChange): Promise<Item | undefined> {
  return (await reader.reread(of, SHAPES[of].list)).get(key);
}
