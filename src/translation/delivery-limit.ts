/**
 * RabbitMQ 4 drops a quorum queue's message after 20 deliveries, where a classic queue and RabbitMQ 3 never do.
 * Operator policies lift that limit: an argument would make plain declares fail, and any user's policy would hide
 * an ordinary one.
 */

import { type Dialect, isAtLeast, type Policy, type VhostDialect, vhostOf } from "./dialect.ts";
import { allBut, appliesTo, both, noticeable } from "./policies.ts";

export const LIFT = "warren-delivery-limit";
/** Far above an operator's own priorities. Each twin's is fixed by its original's alone, so no two trade places. */
const LIFT_PRIORITY = 1e9;

export function isLift(name = ""): boolean {
  return name === LIFT || name.startsWith(`${LIFT}-`);
}

export function liftIn({ policies: [, operators = []] }: VhostDialect): Policy | undefined {
  return operators.find(({ name }) => name === LIFT);
}

/** Whether the node's quorum queues in the vhost are, or can be made, free of a limit. */
export function canLift(node: Dialect, vhost: string): boolean {
  const isBarred = isAtLeast(node.broker, 4) && node.broker.denied.includes("operator_policy_changes");
  return !isBarred || liftIn(vhostOf(node, vhost)) !== undefined;
}

/**
 * The operator policies that a node needs, highest first. One governs a queue at most, so each of the operator's
 * own gets a twin for quorum queues. `operators` are the home's, as the node has them. Adding the key to the original would take it from classic queues.
 */
export function liftsFor(
  node: Dialect,
  home: Dialect,
  vhost: string,
  operators: readonly Policy[],
): Policy[] {
  const ours = vhostOf(home, vhost);
  const isOld = !isAtLeast(home.broker, 4);
  const quorum = [...ours.queues].filter(([, { declaredType }]) => declaredType === "quorum");
  const converts = vhostOf(node, vhost).defaultType === "quorum" && (isOld || ours.defaultType === "classic");
  const isNeeded = liftIn(ours) || ours.hasConverted || converts || (isOld && quorum.length > 0);
  if (!isNeeded || !isAtLeast(node.broker, 4)) return [];

  const { pattern, definition } = liftIn(ours) ?? {
    pattern: allBut(isOld ? [] : quorum.map(([name]) => name)),
    definition: { "delivery-limit": -1 },
  };
  const others = operators.filter((each) => !isLift(each.name) && appliesTo(each, "quorum"));
  const twins = others
    .toSorted((a, b) => b.priority - a.priority)
    .map((other) => ({
      name: `${LIFT}-${other.name}`,
      pattern: both(pattern, other.pattern),
      definition: { ...definition, ...noticeable(other.definition) },
      priority: 2 * LIFT_PRIORITY + other.priority,
    }));
  const lift = { name: LIFT, pattern, definition, priority: LIFT_PRIORITY };
  return [...twins, lift].map((policy) => ({ ...policy, "apply-to": "quorum_queues" }));
}
