/** What a move would change about a queue, going by what both brokers say of it. Pure. */

import { differingKey } from "../../translation/policies.ts";
import { asDeclared, heldAs, obstacleOf } from "../../translation/queues.ts";
import { queueIn, type Row, type Snapshot } from "./definitions.ts";
import { policyOf } from "./dialects.ts";

export interface QueueChange {
  /** Follows the name of the node that it would move to. */
  readonly what: string;
  readonly remedy: string;
}

export function changeIn(key: string, from: Snapshot, to: Snapshot): QueueChange | undefined {
  const [before, after] = [from.queues.get(key)?.row, to.queues.get(key)?.row];
  if (!before || !after) return undefined;
  const [was, is] = [policyOf(from, before), policyOf(to, after)];
  const changed = differingKey(was, is);
  if (changed) {
    const [old, next] = [was, is].map((settings) => JSON.stringify(settings[changed]) ?? "none");
    return {
      what: `has policies that make its ${changed} ${next}, not ${old}`,
      remedy: "change the policies on the home until they give it the same on both nodes",
    };
  }
  const obstacle = before.type === "classic" && misfitOf(to, after);
  if (obstacle)
    return {
      what: `has it as a quorum queue, and ${obstacle}`,
      remedy: "delete it straight on that node while it is empty there, and it comes back classic",
    };
  if (!hasDefaultLimit(after) || hasDefaultLimit(before)) return undefined;
  return {
    what: "would drop its messages after 20 deliveries",
    remedy: "wait for Warren's operator policy there, or give it one with delivery-limit: -1",
  };
}

/** Why a queue that was made a quorum queue would now stay classic. */
export function misfitOf(snapshot: Snapshot, row: Row): string | undefined {
  const queue = queueIn(row);
  if (row.type !== "quorum" || heldAs(queue, row.type).declaredType !== "classic") return undefined;
  return obstacleOf(asDeclared(queue), policyOf(snapshot, row));
}

/** Only RabbitMQ 4 lists a queue's whole policy. */
function hasDefaultLimit({ type, arguments: given, effective_policy_definition: policy }: Row): boolean {
  const isSet = "x-delivery-limit" in given || "delivery-limit" in Object(policy);
  return type === "quorum" && policy !== undefined && !isSet;
}
