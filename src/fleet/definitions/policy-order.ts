/**
 * A policy takes effect at once, and a length limit or a TTL that held for an instant has done its harm. So a node's
 * policies are changed in an order in which each queue only ever has its old settings or its new ones. Pure.
 */

import type { Policy } from "../../translation/dialect.ts";
import { differingKey, settingsOf } from "../../translation/policies.ts";
import { type Item, itemsIn, type Snapshot, toItem } from "./definitions.ts";
import { policyIn } from "./dialects.ts";

const STAND_IN = "warren.stand-in.";

/** One policy, or one operator policy, as the node has it and as it is to be. */
export interface PolicyChange {
  readonly node: Item | undefined;
  readonly home: Item | undefined;
}

const itemOf = ({ home, node }: PolicyChange): Item => (home ?? node)!;
const priorityOf = (item: Item): number => policyIn(item)!.priority;

/** Where the changes have no such order among themselves, the result also makes and removes stand-ins. */
export function inSafeOrder<Change extends PolicyChange>(
  changes: readonly Change[],
  node: Snapshot,
): Change[] {
  const rank = (change: Change): number => (change.home ? -1 : 1) * priorityOf(itemOf(change));
  const sorted = changes.toSorted((a, b) => Number(!a.home) - Number(!b.home) || rank(a) - rank(b));
  return [...new Set(sorted.map((change) => itemOf(change).row.vhost))].flatMap((vhost) =>
    orderIn(
      vhost,
      sorted.filter((change) => itemOf(change).row.vhost === vhost),
      node,
    ),
  );
}

function orderIn<Change extends PolicyChange>(vhost: string, left: Change[], node: Snapshot): Change[] {
  if (left.length < 2) return left;
  const queues = itemsIn(node.queues, vhost).map(({ row }) => row);
  const present = [...itemsIn(node.policies, vhost), ...itemsIn(node.parameters, vhost)];
  const policies = new Map(
    [...present, ...left.flatMap(({ home }) => home ?? [])].map((item) => [item, policyIn(item)]),
  );
  const settingsAfter = (made: readonly Change[]): ReturnType<typeof settingsOf>[] => {
    const changed = new Set(made.map((change) => itemOf(change).key));
    const items = [
      ...present.filter(({ key }) => !changed.has(key)),
      ...made.flatMap(({ home }) => home ?? []),
    ];
    const lists = ["policies", "parameters"].map((kind) =>
      items.flatMap((item): Policy | [] => (item.kind === kind && policies.get(item)) || []),
    );
    return queues.map(({ type, name }) => settingsOf(lists, type, name));
  };
  const ends = [settingsAfter([]), settingsAfter(left)];
  const made: Change[] = [];
  while (left.length > 0) {
    const isSafe = (change: Change): boolean =>
      settingsAfter([...made, change]).every((now, at) => ends.some((end) => !differingKey(now, end[at]!)));
    const next = left.findIndex(isSafe);
    if (next < 0) return [...made, ...withStandIns(left)];
    made.push(...left.splice(next, 1));
  }
  return made;
}

/**
 * New forms come from the highest priority down, and then old ones go from the lowest up, so none is uncovered. A
 * policy cannot have two forms at once, so its new one has another name meanwhile.
 */
function withStandIns<Change extends PolicyChange>(changes: readonly Change[]): Change[] {
  const only = (change: Change, side: "home" | "node", item: Item): Change => ({
    ...change,
    key: item.key,
    home: undefined,
    node: undefined,
    [side]: item,
  });
  const standIns = changes.flatMap((change) => {
    const { home, node } = change;
    return home && node
      ? { change, item: toItem(home.kind, { ...home.row, name: STAND_IN + home.row.name })! }
      : [];
  });
  const coming = [
    ...changes.filter(({ node }) => !node),
    ...standIns.map(({ change, item }) => only(change, "home", item)),
  ];
  const going = changes.filter(({ node }) => node);
  return [
    ...coming.toSorted((a, b) => priorityOf(b.home!) - priorityOf(a.home!)),
    ...going.toSorted((a, b) => priorityOf(a.node!) - priorityOf(b.node!)),
    ...standIns.map(({ change, item }) => only(change, "node", item)),
  ];
}
