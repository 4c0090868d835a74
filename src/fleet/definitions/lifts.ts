import { isDeepStrictEqual } from "node:util";
import { isLift, liftsFor } from "../../translation/delivery-limit.ts";
import type { Policy } from "../../translation/dialect.ts";
import { type Management, ManagementError, path } from "../rabbit/management.ts";
import { itemsIn, type Snapshot } from "./definitions.ts";
import { dialectOf, policyIn, translateItem } from "./dialects.ts";

export function liftsOn(node: Snapshot, home: Snapshot, vhost: string): Policy[] {
  if (!dialectOf(home).vhosts.has(vhost)) return [];
  const operators = itemsIn(home.parameters, vhost).flatMap(
    (item) => policyIn(translateItem(item, home, node)) ?? [],
  );
  return liftsFor(dialectOf(node), dialectOf(home), vhost, operators);
}

/**
 * Gives a node, which may be the home, the operator policies that lift its delivery limit. A failure waits for the
 * next call, and until then no group switches to a queue that has the limit.
 */
export async function liftLimits(management: Management, home: Snapshot, node: Snapshot): Promise<void> {
  const dialect = dialectOf(node);
  if (dialect.broker.denied.includes("operator_policy_changes")) return;
  for (const [vhost, { policies }] of dialect.vhosts) {
    const wanted = liftsOn(node, home, vhost);
    const present = wanted.length > 0 ? policies[1]!.filter(({ name }) => isLift(name)) : [];
    try {
      for (const policy of wanted) {
        if (present.some((each) => isDeepStrictEqual(each, policy))) continue;
        await management.call("PUT", path`/operator-policies/${vhost}/${policy.name!}`, { body: policy });
      }
      for (const { name } of present.toSorted((a, b) => a.priority - b.priority)) {
        if (wanted.some((each) => each.name === name)) continue;
        await management.call("DELETE", path`/operator-policies/${vhost}/${name!}`);
      }
    } catch (error) {
      if (!(error instanceof ManagementError)) throw error;
      if (error.status === undefined) return;
    }
  }
}
