/** A node's drains, as the dashboard and `warren status` both name them. It runs in the browser too. */

import type { DrainProgress } from "../fleet/drain-progress.ts";
import type { NodeStatus } from "../fleet/fleet.ts";

export interface NamedDrain extends DrainProgress {
  /** Such as `drain of node a`. */
  readonly title: string;
  /** Undefined for the whole node. */
  readonly vhost: string | undefined;
  readonly returning: boolean;
}

/** During an upgrade, the command may ask a proxy that knows no drains of vhosts. */
type DrainedNode = Pick<NodeStatus, "name" | "drain"> & Partial<Pick<NodeStatus, "vhostDrains">>;

/** Those that are under way. A node that is down says nothing of its own drain's progress. */
export function drainsOf({ name, drain, vhostDrains = [] }: DrainedNode): NamedDrain[] {
  const whole = drain
    ? [{ ...drain, title: `drain of node ${name}`, vhost: undefined, returning: false }]
    : [];
  const parts = vhostDrains.map((part) => {
    const route = part.returning
      ? `back to node ${name}`
      : `from node ${name}${part.to ? ` to node ${part.to}` : ""}`;
    return { ...part, title: `migration of vhost ${JSON.stringify(part.vhost)} ${route}` };
  });
  return [...whole, ...parts].filter(({ drained }) => !drained);
}
