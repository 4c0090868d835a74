/** A proxy starts on half of the nodes, so more than half must have a removal of access before it is promised. */

import { UserError } from "../../support/errors.ts";
import { isProtected, type Item, type Kind, type Snapshot } from "../definitions/definitions.ts";
import { isAccess, restricts } from "../definitions/plan.ts";
import type { Contact, Member } from "../record/member.ts";
import { ABSENT, digestOf, keyOfDefinition } from "../state/missed.ts";
import type { Roster } from "../record/roster.ts";
import { isNamed, userIn, type Write } from "./write.ts";

/**
 * Throws a UserError unless enough nodes hold the home's form of all that the write names, or nothing of it. What the
 * write changed on the home does not come into it, since the repeat of a write changes nothing there. `held` is
 * what the nodes hold that have been compared with the home since.
 */
export function checkAccess(
  roster: Roster,
  home: Contact,
  write: Write,
  held: ReadonlyMap<Contact, Snapshot>,
): void {
  // A node that lost its disk counts again as soon as it is being refilled.
  const isFirstJoin = (member: Member): boolean =>
    member.isNew && roster.record?.nodes.filter(({ tag }) => tag === roster.tagOf(member)).length === 1;
  const voters = roster.members.filter(
    (member) => !isFirstJoin(member) && roster.idOf(member) && !roster.has(member, "draining"),
  );
  const lacking = voters.filter(
    (member) =>
      member.contact !== home &&
      mayGrantMore(roster, member, write, member.contact && held.get(member.contact)),
  );
  if (lacking.length === 0 || lacking.length * 2 < voters.length) return;
  const isOwnLogin = lacking.every(({ config }) => write.names.includes(config.username));
  throw new UserError(
    `this change of access is on only ${voters.length - lacking.length} of ${voters.length} nodes, and more than half are needed to promise it. ` +
      (isOwnLogin
        ? "Warren never changes its own login on another node: make the change there directly"
        : `It holds on those, and reaches ${lacking.map(({ name }) => name).join(" and ")} once they have caught up`),
  );
}

function mayGrantMore(roster: Roster, member: Member, write: Write, held: Snapshot | undefined): boolean {
  const { kinds, names, was, is } = write;
  const { contact, base } = member;
  const isCompared = held !== undefined;
  const seen = held ?? base?.definitions;
  const { missed, overflow } = roster.fencesOf(roster.idOf(member)!);
  // Sync leaves these as each node has them, so they count only for a write that is about them.
  const leftAlone = [...(seen?.users.values() ?? [])].flatMap(({ row }) =>
    isProtected(row) ? row.name : [],
  );
  const counts = (kind: Kind, key: string): boolean => {
    if (names.length > 0) return isNamed(write, kind, key);
    const user = userIn(kind, key);
    const isChanged = was[kind].get(key)?.content !== is[kind].get(key)?.content;
    return isChanged || (user !== member.config.username && !leftAlone.includes(user));
  };

  /** The digests of the forms that it may hold, or undefined if there is no telling. */
  const formsOf = (kind: Kind, key: string): readonly string[] | undefined => {
    const owed = missed.get(keyOfDefinition(kind, key))?.change;
    if (!isCompared && overflow.live.size > 0) return undefined;
    // Any proxy may be filling one that has come back, with any form that the home has had.
    const isReturning = member.isNew || (contact !== undefined && contact.stage !== "admitted");
    const isFirstForm = is[kind].has(key) && !was[kind].has(key);
    if (!isCompared && isReturning && !isFirstForm) return undefined;
    if (!isCompared && owed?.kind === "definition") return owed.over;
    return seen && [digestOf(seen[kind].get(key))];
  };
  const owedKeys = (kind: Kind): string[] =>
    [...missed.live.values()].flatMap(({ value }) =>
      value!.change.kind === "definition" && value!.change.of === kind ? value!.change.key : [],
    );
  // A vhost gives no access without permissions, which go with it.
  return kinds
    .filter((kind) => isAccess(kind) && kind !== "vhosts")
    .some((kind) =>
      [
        ...was[kind].keys(),
        ...(restricts(kind) ? is[kind].keys() : []),
        ...(seen?.[kind].keys() ?? []),
        ...owedKeys(kind),
      ]
        .filter((key) => counts(kind, key))
        .some((key) => {
          const wanted: Item | undefined = is[kind].get(key);
          const isSafe = (form: string): boolean =>
            form === digestOf(wanted) || (form === ABSENT && !restricts(kind));
          return formsOf(kind, key)?.every(isSafe) !== true;
        }),
    );
}
