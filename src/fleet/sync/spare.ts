import { queueKey } from "../definitions/definitions.ts";
import type { Step } from "../definitions/plan.ts";
import type { Endpoint } from "../host.ts";
import { countOverAmqp } from "../rabbit/depths.ts";
import { ManagementError } from "../rabbit/management.ts";

/**
 * A queue that the home lacks, and that has a consumer on the node, is an outsider's: a proxy's consumers end with
 * the home's queue. Its bindings stay for that long, and so do their exchanges.
 */
export async function spareConsumed(steps: readonly Step[], endpoint: Endpoint): Promise<Step[]> {
  const removals = steps.filter(({ action, home }) => action === "remove" && !home);
  const spare = new Set(removals.flatMap(({ kind, key }) => (kind === "queues" ? [key] : [])));
  const bindings = removals.filter(
    ({ kind, node }) =>
      kind === "bindings" &&
      node!.row.destination_type === "queue" &&
      spare.has(queueKey(node!.row.vhost, node!.row.destination)),
  );
  const kept = new Set<string>();
  for (const vhost of new Set(bindings.map(({ node }) => node!.row.vhost))) {
    const own = bindings.filter(({ node }) => node!.row.vhost === vhost);
    const names = [...new Set(own.map(({ node }) => node!.row.destination))];
    const counts = await countOverAmqp(endpoint, vhost, names).catch((error: unknown) => {
      if (!(error instanceof ManagementError)) throw error;
    });
    for (const { key, node } of own) {
      if (counts?.get(node!.row.destination)?.consumers)
        kept.add(`bindings ${key}`).add(`exchanges ${queueKey(vhost, node!.row.source)}`);
    }
  }
  return steps.map((step) =>
    step.action === "remove" && kept.has(`${step.kind} ${step.key}`) ? { ...step, action: "keep" } : step,
  );
}
