/** A node's drains, as the dashboard and `warren status` both name them. It runs in the browser too. */

import type { DrainProgress } from "../fleet/drain-progress.ts";
import type { NodeStatus } from "../fleet/fleet.ts";
import { count, plural } from "./dashboard/format.ts";
import { drainMark } from "./node-facts.ts";

export interface NamedDrain extends DrainProgress {
  /** Such as `drain of node a`. */
  readonly title: string;
  /** How far it has come. */
  readonly stage: string;
  /** Undefined for the whole node. */
  readonly vhost: string | undefined;
}

type Progress = DrainProgress & { readonly returning?: boolean; readonly isUncounted?: true };

/** Those that are under way. A node that is down says nothing of its own drain's progress. */
export function drainsOf(node: NodeStatus): NamedDrain[] {
  // During an upgrade, the command may ask a proxy that knows no drains of vhosts.
  const { name, drain, state, vhostDrains = [] } = node as Partial<NodeStatus>;
  const isDown = state === "down";
  const named = (progress: Progress, title: string, vhost?: string): NamedDrain => {
    const isStopped = isDown && !progress.returning;
    return {
      ...progress,
      ...(isStopped && { queues: [], problem: `node ${name} is down: bring it back, and the move goes on` }),
      stage: stageOf(progress, isStopped),
      title,
      vhost,
    };
  };
  const isEmpty = isDown && drainMark(node) === "drained";
  const parts = vhostDrains.flatMap((part) => {
    if (isEmpty && !part.returning) return [];
    const route = part.returning
      ? `back to node ${name}`
      : `from node ${name}${part.to ? ` to node ${part.to}` : ""}`;
    return named(part, `migration of vhost ${JSON.stringify(part.vhost)} ${route}`, part.vhost);
  });
  return [...(drain ? [named(drain, `drain of node ${name}`)] : []), ...parts].filter(
    ({ drained }) => !drained,
  );
}

function stageOf(progress: Progress, isStopped: boolean): string {
  const { returning, isUncounted, handedOver, messages, moved, queues, problem } = progress;
  const carried = moved > 0 ? ` · ${count(moved)} moved` : "";
  const left = `${plural(messages, "message")} left`;
  if (returning) return `its publishes are on their way back${carried}`;
  if (isUncounted) return "what is left is not known, since this proxy has not counted it";
  if (isStopped) return `stopped · ${messages > 0 ? left : "not finished"} when last counted${carried}`;
  const publishes = handedOver ? "publishes have moved" : "publishes have not all moved yet";
  if (queues.length > 0) return `${publishes} · ${left}${carried}`;
  return `${handedOver && !problem ? "empty; making sure that it stays so" : publishes}${carried}`;
}
