/** The fleet as people and dashboards see it. Nothing here holds a secret. */

import { formatAddress } from "../support/address.ts";
import { abridge } from "../support/text.ts";
import { totalMessages } from "./depths.ts";
import type { DrainProgress } from "./drain.ts";
import type { Member } from "./member.ts";
import type { Roster } from "./roster.ts";

const MAX_DRIFT_SHOWN = 100;

export type NodeState = "down" | "syncing" | "up" | "blocked" | "draining" | "drained";

export interface NodeStatus {
  readonly name: string;
  readonly state: NodeState;
  /** Empty for a node that is up and has no trouble. */
  readonly reason: string;
  readonly home: boolean;
  /** The address that links use. */
  readonly address: string;
  readonly brokers: readonly { readonly address: string; readonly alive: boolean }[];
  /** RabbitMQ's version, while the node answers. */
  readonly version: string;
  /** It may lack some of the home's definitions, and cannot become the home. */
  readonly stale: boolean;
  /** An operator has drained it and not undrained it, whatever its state. */
  readonly draining: boolean;
  /** As last counted. */
  readonly messages: number | undefined;
  readonly drain: DrainProgress | undefined;
}

export interface NodeDrift {
  readonly node: string;
  /** When it was last compared with the home. Undefined for the home and for a node that is down. */
  readonly time: string | undefined;
  /** Why it cannot be compared now. */
  readonly problem: string | undefined;
  /** What sync could not or would not change. */
  readonly differences: readonly string[];
}

export function statusOf(roster: Roster, member: Member): NodeStatus {
  const { name, probe, visit, depths } = member;
  const draining = roster.has(member, "draining");
  return {
    name,
    ...stateOf(roster, member),
    home: visit !== undefined && visit === roster.home,
    address: formatAddress(probe.address),
    brokers: probe.brokers(),
    version: probe.version,
    stale: roster.has(member, "stale"),
    draining,
    messages: depths && totalMessages(depths.queues),
    drain: draining ? visit?.progress : undefined,
  };
}

export function stateOf(roster: Roster, member: Member): { state: NodeState; reason: string } {
  const { visit, probe } = member;
  if (!visit) return { state: "down", reason: probe.reason };
  const mode = roster.mode(member);
  if (mode === "draining") {
    if (visit.progress?.drained) return { state: "drained", reason: "it is empty and can be switched off" };
    return {
      state: "draining",
      reason: visit.progress?.problem ?? "it takes no publishes, and is being emptied",
    };
  }
  if (mode === "down" || mode === "joining")
    return { state: "syncing", reason: visit.trouble ?? visit.reason };
  if (!roster.home) return { state: "syncing", reason: roster.reason };
  return { state: mode, reason: visit.alarm ?? visit.trouble ?? visit.syncTrouble ?? "" };
}

export function driftOf(roster: Roster, { name, visit, probe }: Member): NodeDrift {
  const compared = visit !== roster.source ? visit : undefined;
  return {
    node: name,
    time: compared?.comparedAt,
    problem: visit ? (visit.trouble ?? visit.syncTrouble) : probe.reason,
    differences: abridge(compared?.drift.map(({ what }) => what) ?? [], MAX_DRIFT_SHOWN),
  };
}
