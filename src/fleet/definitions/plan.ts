/** What sync must do to make a node like the home. Pure. */

import { isOutsidersQueue } from "../../core/layout.ts";
import { isAtLeast } from "../../translation/dialect.ts";
import { dialectOf, differByTranslation, liftsLimit } from "./dialects.ts";
import {
  isFeed,
  isLimit,
  isProtected,
  KINDS,
  itemKey,
  type Item,
  type Kind,
  type Row,
  type Snapshot,
} from "./definitions.ts";

/** One thing on which the two disagree. At least one side has it. */
export interface Difference {
  readonly kind: Kind;
  readonly key: string;
  readonly home: Item | undefined;
  readonly node: Item | undefined;
}

export type Action =
  /** Import the home's, over the node's if it has one. */
  | "copy"
  | "remove"
  /** A queue or an exchange cannot be changed, so it is removed and copied. */
  | "replace"
  /** Only the client that owns it can make it. */
  | "await"
  /** Reported and left as it is. */
  | "keep"
  /** Left until an operator chooses between two histories. */
  | "hold";

export interface Step extends Difference {
  readonly action: Action;
}

export interface Rules {
  /** The user that the proxy logs in as on the node. */
  readonly login: string;
  /** The node is from another history: topology is added to it, and nothing else changes. */
  readonly diverged: boolean;
}

export function itemOf(difference: Difference): Item {
  return (difference.home ?? difference.node)!;
}

export function compare(kind: Kind, home: Snapshot, node: Snapshot): Difference[] {
  const differences: Difference[] = [];
  for (const [key, item] of home[kind]) {
    const other = node[kind].get(key);
    if (other && (other.content === item.content || differByTranslation(item, other, home, node))) continue;
    differences.push({ kind, key, home: item, node: other });
  }
  for (const [key, item] of node[kind]) {
    if (!home[kind].has(key)) differences.push({ kind, key, home: undefined, node: item });
  }
  return differences.filter((difference) => !liftsLimit(itemOf(difference)));
}

export function plan(home: Snapshot, node: Snapshot, rules: Rules): Step[] {
  return KINDS.flatMap((kind) => compare(kind, home, node)).flatMap((difference) => {
    const action = actionFor(difference, home, node, rules);
    return action ? [{ ...difference, action }] : [];
  });
}

export function actionFor(
  difference: Difference,
  home: Snapshot,
  node: Snapshot,
  rules: Rules,
): Action | undefined {
  const { kind } = difference;
  const { row } = itemOf(difference);
  const missing = !difference.node;

  // Clients may share the proxy's login, so it does gain the home's permissions on a vhost where it has none.
  if (userOf(kind, row) === rules.login && !(kind === "permissions" && missing)) return undefined;
  if (isProtectedOn(node, userOf(kind, row)) && !(kind === "permissions" && missing))
    return kind === "users" ? "keep" : undefined;
  if (kind === "vhosts" && !missing)
    return difference.home && !rules.diverged && isAtLeast(dialectOf(node).broker, 3, 12) ? "copy" : "keep";
  if (isFeed(itemOf(difference))) return undefined;

  let action: Action = difference.home ? "copy" : "remove";
  if (difference.home && !missing && (kind === "queues" || kind === "exchanges")) action = "replace";
  const queue = queueOf(kind, row);
  if (queue !== undefined) {
    const onHome = home.queues.get(queue);
    const onNode = node.queues.get(queue);
    // A subscription that outlasts its connection is copied, so that it can resume on any node. None is removed.
    if (isOutsidersQueue(kind === "queues" ? row.name : row.destination)) {
      if (!missing || !onHome || isOwned(onHome.row) || onHome.row["auto_delete"]) return undefined;
    }
    const inTheWay = kind === "queues" && onNode && !isOwned(onNode.row);
    if (onHome && isOwned(onHome.row) && !inTheWay) return "await";
    if (onHome && isOwned(onHome.row)) action = "remove";
    if (!onHome && onNode && isOwned(onNode.row)) return undefined;
  }
  const isFree = isTopology(kind) && (missing || (!difference.home && !isLasting(difference.node!, node)));
  return rules.diverged && !isFree ? "hold" : action;
}

/**
 * What the node has that the home knows nothing of. A node with none of it is empty or alike, and can join
 * with nothing lost. `expected` are the users and vhosts that any new broker of this fleet starts with.
 */
export function unrelated(
  home: Snapshot,
  node: Snapshot,
  expected: { readonly users: readonly string[]; readonly vhosts: readonly string[] },
): Item[] {
  return KINDS.flatMap((kind) => compare(kind, home, node)).flatMap(({ kind, home: ours, node: theirs }) => {
    if (!theirs) return [];
    const user = userOf(kind, theirs.row);
    // Equal passwords have different hashes.
    if (user !== undefined && (ours || expected.users.includes(user) || isProtectedOn(node, user))) return [];
    if (kind === "vhosts" && (ours || expected.vhosts.includes(theirs.row.name))) return [];
    const queue = node.queues.get(queueOf(kind, theirs.row) ?? "");
    return queue?.row["exclusive"] === true ? [] : [theirs];
  });
}

export function isTopology(kind: Kind): boolean {
  return kind === "exchanges" || kind === "queues" || kind === "bindings";
}

/** False for what a restart, a client's leaving or time alone can remove. */
export function isLasting({ kind, row }: Item, snapshot: Snapshot): boolean {
  if (kind === "bindings") {
    const ends = [
      snapshot.exchanges.get(itemKey(row.vhost, row.source)),
      snapshot[row.destination_type === "queue" ? "queues" : "exchanges"].get(
        itemKey(row.vhost, row.destination),
      ),
    ];
    return ends.every((end) => !end || isLasting(end, snapshot));
  }
  if (!isTopology(kind)) return true;
  return (
    row["durable"] === true && !row["auto_delete"] && !row["exclusive"] && !("x-expires" in row.arguments)
  );
}

/** Decides whether a client's link is let in. */
export function isAccess(kind: Kind): boolean {
  return kind === "vhosts" || kind === "users" || kind === "permissions" || kind === "topic_permissions";
}

/** A node that lacks one of these allows more, and not less. */
export function restricts(kind: Kind): boolean {
  return kind === "topic_permissions";
}

/** A node cannot stand in for the home while it differs in this. */
export function matters(difference: Difference): boolean {
  if (difference.kind === "parameters") return isLimit(itemOf(difference).row);
  // Declares are translated to the home's default type, whatever the node's own is.
  if (difference.kind === "vhosts") return !difference.node;
  return difference.kind !== "global_parameters";
}

/** Why a step's action is "keep". */
export function whyKept({ kind, home }: Step): string {
  if (kind === "users") return "it is protected on this node";
  if (kind !== "vhosts") return "a client that bypasses Warren may need it";
  return home
    ? "this node cannot change its default queue type, so Warren names each queue's"
    : "sync never deletes a vhost";
}

function isProtectedOn(node: Snapshot, user: string | undefined): boolean {
  const row = user === undefined ? undefined : node.users.get(itemKey(user))?.row;
  return row !== undefined && isProtected(row);
}

function userOf(kind: Kind, row: Row): string | undefined {
  if (kind === "users") return row.name;
  return kind === "permissions" || kind === "topic_permissions" ? row.user : undefined;
}

function queueOf(kind: Kind, row: Row): string | undefined {
  if (kind === "queues") return itemKey(row.vhost, row.name);
  if (kind === "bindings" && row.destination_type === "queue") return itemKey(row.vhost, row.destination);
  return undefined;
}

/** No import can make an exclusive queue, or one whose name the broker chose. */
function isOwned(queue: Row): boolean {
  return queue["exclusive"] === true || queue.name.startsWith("amq.");
}
