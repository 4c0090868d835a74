/** Gives the other nodes the one thing that a write has changed, with no comparison of all that they hold. */

import { translates } from "../../translation/dialect.ts";
import { importable, type Items, type Kind, SHAPES, type Snapshot } from "../definitions/definitions.ts";
import { dialectOf, translateItem } from "../definitions/dialects.ts";
import { actionFor, compare, isTopology, itemOf } from "../definitions/plan.ts";
import { NOTHING } from "../definitions/reader.ts";
import { isAddressable, path } from "../rabbit/management.ts";
import type { Contact } from "../record/member.ts";
import type { Roster } from "../record/roster.ts";
import { within } from "../wakeup.ts";
import type { Flushed } from "./flush.ts";

/** A node that takes longer is compared instead. */
const COPY_MS = 2000;

interface List {
  readonly kind: Kind;
  readonly path: string;
}

/** Short lists that have all that a write can change. The first has what it names, and the rest what goes with that. */
export type Scope = readonly [List, ...List[]];

const DELETED_ALONE = ["queues", "users", "permissions", "policies"];

/** Undefined for a write that may change more than such lists show. */
export function scopeOf(method: string, [first, ...names]: readonly string[]): Scope | undefined {
  const scope = (kind: Kind, parts: readonly string[], query = ""): Scope | undefined => {
    const at = `/${kind}${parts.map((part) => path`/${part}`).join("")}${query}`;
    return isAddressable(at) && !parts.includes("") ? [{ kind, path: at }] : undefined;
  };
  if (method === "POST" && first === "bindings" && names.length === 5) return scope(first, names);
  const isOne = method === "PUT" || (method === "DELETE" && DELETED_ALONE.includes(first!));
  if (!isOne || names.length !== (first === "users" ? 1 : 2)) return undefined;
  if (first === "users" && method === "DELETE") {
    const [user] = scope(first, names) ?? [];
    return (
      user && [
        user,
        { kind: "permissions", path: `${user.path}/permissions` },
        { kind: "topic_permissions", path: `${user.path}/topic-permissions` },
      ]
    );
  }
  if (first === "users" || first === "permissions") return scope(first, names);
  if (first === "queues" || first === "exchanges") return scope(first, names, "?disable_stats=true");
  // One policy may hide another, so a node must have the rest of the vhost's.
  return first === "policies" ? scope(first, names.slice(0, 1)) : undefined;
}

/** The node's last whole read, with only what is in these lists now for their kinds. */
export async function readLists({ reader }: Contact, lists: readonly List[]): Promise<Snapshot> {
  const read = await Promise.all(
    lists.map(async ({ kind, path }): Promise<[Kind, Items]> => [kind, await reader.reread(kind, path)]),
  );
  return { ...reader.last, ...Object.fromEntries(read) };
}

export interface Copied extends Flushed {
  /** What each node that took it holds in the scope. */
  readonly held: ReadonlyMap<Contact, Snapshot>;
}

/**
 * In the place of a flush. `was` is what the home had in the scope before the write. Resolves to undefined if a node
 * must be compared all the same.
 */
export async function copyToOthers(
  roster: Roster,
  home: Contact,
  scope: Scope,
  was: Snapshot,
): Promise<Copied | undefined> {
  const others = roster
    .contacts()
    .filter((contact) => contact !== home && (contact.stage === "admitted" || contact.stage === "attached"));
  const held = new Map<Contact, Snapshot>();
  const copies = others.map(async (contact) => {
    const theirs = await contact.copyTurns.take(() => copy(roster, home, contact, scope));
    if (!theirs) return;
    held.set(contact, theirs);
    for (const { kind } of scope) contact.reader.learn(kind, theirs[kind], was[kind]);
  });
  await within(roster.clock, Promise.allSettled(copies), COPY_MS);
  if (held.size < others.length || roster.source !== home || home.trouble) return undefined;
  const unsynced = roster.members.filter(
    ({ contact }) => contact !== home && !(contact && held.has(contact)),
  );
  return { held, unsynced, homeTrouble: undefined };
}

/** Resolves to what the node holds in the scope, if that is what the home holds. */
async function copy(
  roster: Roster,
  home: Contact,
  contact: Contact,
  scope: Scope,
): Promise<Snapshot | undefined> {
  const [{ kind, path: listPath }] = scope;
  const isInStep = (): boolean =>
    roster.source === home &&
    home.reader.last !== NOTHING &&
    contact.stage === "admitted" &&
    contact.id !== undefined &&
    !roster.fencesOf(contact.id).isFenced &&
    !roster.isForked(contact) &&
    !(contact.trouble ?? home.trouble);
  // The form that these take on another kind of node depends on more than the scope.
  const hasForms = kind === "queues" || kind === "policies";
  if (!isInStep() || (hasForms && translates(dialectOf(contact.reader.last), dialectOf(home.reader.last))))
    return undefined;
  const look = (): Promise<[Snapshot, Snapshot]> =>
    Promise.all([readLists(home, scope), readLists(contact, scope)]);
  let [ours, theirs] = await look();
  const isAlike = (): boolean =>
    isInStep() && scope.every((list) => compare(list.kind, ours, theirs).length === 0);
  const [difference, ...more] = compare(kind, ours, theirs);
  if (!difference) return isAlike() ? theirs : undefined;
  const rules = { login: contact.member.config.username, diverged: false };
  const action = actionFor(difference, ours, theirs, rules);
  // Only sync knows when a node can spare a queue, an exchange or a binding.
  const isRemoval = action === "remove" && !isTopology(kind);
  if (more.length > 0 || (action !== "copy" && !isRemoval)) return undefined;
  const item = itemOf(difference);
  // JSON does not keep the types of a binding's arguments.
  const isTyped = kind === "bindings" && Object.keys(item.row.arguments).length > 0;
  if (isTyped || !isInStep()) return undefined;
  roster.checkLease();
  if (isRemoval) await contact.management.call("DELETE", SHAPES[kind].path(item.row));
  else {
    const body = importable(translateItem(item, home.reader.last, contact.reader.last));
    // Even an import of one thing costs a broker more the more it holds.
    if (kind === "bindings") await contact.management.call("POST", listPath, { body });
    else await contact.management.call("PUT", SHAPES[kind].path(item.row), { body });
  }
  // Another proxy may have changed it again meanwhile.
  [ours, theirs] = await look();
  return isAlike() ? theirs : undefined;
}
