/** Gives the other nodes the one thing that a write has made or changed, with no comparison of all that they hold. */

import { translates } from "../../translation/dialect.ts";
import { importable, type Kind, SHAPES, type Snapshot } from "../definitions/definitions.ts";
import { dialectOf, translateItem } from "../definitions/dialects.ts";
import { actionFor, compare } from "../definitions/plan.ts";
import { NOTHING } from "../definitions/reader.ts";
import { isAddressable, path } from "../rabbit/management.ts";
import type { Contact } from "../record/member.ts";
import type { Roster } from "../record/roster.ts";
import { within } from "../wakeup.ts";
import type { Flushed } from "./flush.ts";

/** A node that takes longer is compared instead. */
const COPY_MS = 2000;

/** A short list that has all that a write can change. */
export interface Scope {
  readonly kind: Kind;
  readonly path: string;
}

/** Undefined for a write that may change several things, and for any delete but that of a queue. */
export function scopeOf(method: string, [first, ...names]: readonly string[]): Scope | undefined {
  const scope = (kind: Kind, parts: readonly string[], query = ""): Scope | undefined => {
    const at = `/${kind}${parts.map((part) => path`/${part}`).join("")}${query}`;
    return isAddressable(at) && !parts.includes("") ? { kind, path: at } : undefined;
  };
  if (method === "POST" && first === "bindings" && names.length === 5) return scope(first, names);
  const isOne = method === "PUT" || (method === "DELETE" && first === "queues");
  if (!isOne || names.length !== (first === "users" ? 1 : 2)) return undefined;
  if (first === "users" || first === "permissions") return scope(first, names);
  if (first === "queues" || first === "exchanges") return scope(first, names, "?disable_stats=true");
  // One policy may hide another, so a node must have the rest of the vhost's.
  return first === "policies" ? scope(first, names.slice(0, 1)) : undefined;
}

/** The node's last whole read, with only what is in the scope now for its kind. */
export async function readScope({ reader }: Contact, { kind, path }: Scope): Promise<Snapshot> {
  const items = await reader.reread(kind, path);
  return { ...reader.last, [kind]: items };
}

export interface Copied extends Flushed {
  /** What each node that took it holds in the scope. */
  readonly held: ReadonlyMap<Contact, Snapshot>;
}

/** In the place of a flush. Resolves to undefined if a node must be compared all the same. */
export async function copyToOthers(roster: Roster, home: Contact, scope: Scope): Promise<Copied | undefined> {
  const others = roster
    .contacts()
    .filter((contact) => contact !== home && (contact.stage === "admitted" || contact.stage === "attached"));
  const held = new Map<Contact, Snapshot>();
  const copies = others.map(async (contact) => {
    const theirs = await contact.copyTurns.take(() => copy(roster, home, contact, scope));
    if (!theirs) return;
    held.set(contact, theirs);
    contact.reader.learn(scope.kind, theirs[scope.kind]);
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
  const { kind } = scope;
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
    Promise.all([readScope(home, scope), readScope(contact, scope)]);
  let [ours, theirs] = await look();
  const [difference, ...more] = compare(kind, ours, theirs);
  if (!difference) return isInStep() ? theirs : undefined;
  const rules = { login: contact.member.config.username, diverged: false };
  if (more.length > 0 || actionFor(difference, ours, theirs, rules) !== "copy") return undefined;
  const item = difference.home!;
  // JSON does not keep the types of a binding's arguments.
  const isTyped = kind === "bindings" && Object.keys(item.row.arguments).length > 0;
  if (isTyped || !isInStep()) return undefined;
  roster.checkLease();
  const body = importable(translateItem(item, home.reader.last, contact.reader.last));
  // Even an import of one thing costs a broker more the more it holds.
  if (kind === "bindings") await contact.management.call("POST", scope.path, { body });
  else await contact.management.call("PUT", SHAPES[kind].path(item.row), { body });
  // Another proxy may have changed it again meanwhile.
  [ours, theirs] = await look();
  return isInStep() && compare(kind, ours, theirs).length === 0 ? theirs : undefined;
}
