/** What a client must change before it can do without Warren. */

import { type Dialect, vhostOf } from "./dialect.ts";
import { type Queue, translateQueue } from "./queues.ts";

export interface Need {
  readonly change: string;
  /** What the broker could be given instead. */
  readonly setting?: string | undefined;
}

const RELAXED =
  "make classic the vhost's default queue type, and set " +
  "quorum_queue.property_equivalence.relaxed_checks_on_redeclaration = true. New queues are then classic";
const TRANSIENT =
  "set deprecated_features.permit.transient_nonexcl_queues = true, and delete the queue once it is empty";

/** For a declare to work straight on the node. */
export function needsOf(declared: Queue, node: Dialect): Need[] {
  const { queue, type, leftOut } = translateQueue(declared, node, node);
  const { durable, exclusive, autoDelete, arguments: given } = declared;
  const isLasting = queue.durable && !exclusive && !autoDelete;
  const plainType =
    given["x-queue-type"] ?? (isLasting ? vhostOf(node, declared.vhost).defaultType : "classic");
  // The broker gives such a queue its default type, and a quorum queue cannot have that name.
  if (declared.name === "" && plainType === "quorum" && !("x-queue-type" in given))
    return [{ change: "declare its server-named queue with x-queue-type: classic", setting: RELAXED }];
  const relaxed = type === "quorum" ? RELAXED : undefined;
  const isLimitAdded = "x-delivery-limit" in queue.arguments && !("x-delivery-limit" in given);
  return [
    queue.durable !== durable && { change: "declare it durable", setting: TRANSIENT },
    type !== plainType && {
      change: `declare it with x-queue-type: ${type}`,
      setting: durable ? RELAXED : TRANSIENT,
    },
    leftOut.length > 0 && { change: `declare it without ${leftOut.join(" and ")}`, setting: relaxed },
    isLimitAdded && { change: "declare it with x-delivery-limit: -1", setting: relaxed },
  ].filter((need) => need !== false);
}
