/** What the dashboard and `warren status` both conclude about a node. It runs in the browser too. */

import type { Fleet, NodeStatus } from "../fleet/fleet.ts";

/** A node is counted every 10 s, and every 2 s while someone looks. */
const FRESH_MS = 5000;
const FRESH_UNWATCHED_MS = 15_000;

export interface CountedNode extends NodeStatus {
  /** How old `messages` is. Undefined if the node has never been counted. */
  readonly countAgeMs: number | undefined;
}

export function countedNodes(fleet: Pick<Fleet, "nodes" | "depths">): CountedNode[] {
  const times = new Map(fleet.depths().map(({ node, depths }) => [node, depths?.time]));
  return fleet.nodes().map((node) => {
    const time = times.get(node.name);
    return { ...node, countAgeMs: time === undefined ? undefined : Date.now() - Date.parse(time) };
  });
}

/** The count's age, if it must not pass for current. */
export function staleAgeMs({ state, reason, countAgeMs }: CountedNode): number | undefined {
  const freshMs = state === "down" ? -Infinity : state === "up" && !reason ? FRESH_UNWATCHED_MS : FRESH_MS;
  return countAgeMs !== undefined && countAgeMs > freshMs ? countAgeMs : undefined;
}

/** For a node that an operator drained, and whose state now says something else. */
export function drainMark({
  draining,
  state,
  messages,
  mayHoldMessages,
}: NodeStatus): "drained" | "drain unfinished" | "draining" | undefined {
  if (!draining || state === "draining" || state === "drained") return undefined;
  // During an upgrade, the command may ask a proxy that says neither.
  if (state !== "down" || (messages ?? mayHoldMessages) === undefined) return "draining";
  return (messages === undefined ? mayHoldMessages : messages > 0) ? "drain unfinished" : "drained";
}

/** Its state, unless that would hide that it cannot confirm. */
export function shownState({ state, hasMajority }: NodeStatus): NodeStatus["state"] | "no majority" {
  return state === "up" && hasMajority === false ? "no majority" : state;
}
