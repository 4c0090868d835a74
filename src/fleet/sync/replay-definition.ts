/** Replays one change that was made through the management API. */

import { importable, type Item, SHAPES } from "../definitions/definitions.ts";
import { translateItem } from "../definitions/dialects.ts";
import { NOTHING } from "../definitions/reader.ts";
import { ManagementError } from "../rabbit/management.ts";
import type { Owed } from "../record/fences.ts";
import type { Contact } from "../record/member.ts";
import { type DefinitionChange, digestOf } from "../record/missed.ts";
import type { Roster } from "../record/roster.ts";

/** Resolves to false while no node that answers has its content, and one that does not answer may. */
export async function replayDefinition(roster: Roster, contact: Contact, { entry }: Owed): Promise<boolean> {
  const change = entry.value!.change as DefinitionChange;
  const present = await itemOn(contact, change);
  const call = (...args: Parameters<Contact["management"]["call"]>): Promise<unknown> => {
    roster.fencing.checkLease();
    // What the node refuses is for comparing to report.
    return contact.management.call(...args).catch((error: unknown) => {
      if (!(error instanceof ManagementError) || error.status === undefined) throw error;
    });
  };
  if (change.digest === undefined) {
    if (present) await call("DELETE", SHAPES[change.of].path(present.row));
    return true;
  }
  if (!change.over.includes(digestOf(present))) return true;
  const home = roster.homeDefinitions ?? NOTHING;
  const others = roster.contacts().filter((other) => other !== contact && roster.lease.answers(other));
  const copies = [
    home[change.of].get(change.key),
    ...(await Promise.all(others.map((other) => itemOn(other, change)))),
  ];
  const item = copies.find((copy) => digestOf(copy) === change.digest);
  if (!item)
    return others.some((other) => other === roster.source) || others.length === roster.members.length - 1;
  const body = { [change.of]: [importable(translateItem(item, home, contact.reader.last))] };
  await call("POST", "/definitions", { body });
  return true;
}

async function itemOn({ reader }: Contact, { of, key }: DefinitionChange): Promise<Item | undefined> {
  return (await reader.reread(of, SHAPES[of].list)).get(key);
}
