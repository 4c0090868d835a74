/** The state that a node is shown in, and why. */

import type { ContactState, MemberState } from "./node.ts";
import type { FleetState } from "./state.ts";

export type NodeState = "down" | "syncing" | "up" | "blocked" | "draining" | "drained";

export function stateOf(fleet: FleetState, member: MemberState): { state: NodeState; reason: string } {
  const { contact, probe } = member;
  if (!contact) return { state: "down", reason: probe.reason };
  const mode = fleet.mode(member);
  if (mode === "draining" || (mode !== "down" && contact !== fleet.home && fleet.has(member, "draining"))) {
    if (contact.progress?.drained) return { state: "drained", reason: "it is empty and can be switched off" };
    if (mode === "joining")
      return { state: "draining", reason: `it is fenced while it catches up: ${contact.reason}` };
    return {
      state: "draining",
      reason: contact.progress?.problem ?? "it hands its publishes over, and is being emptied",
    };
  }
  if (mode === "down" || mode === "joining")
    return {
      state: "syncing",
      reason: contact.trouble ?? whySlow(contact) ?? (fleet.source ? contact.reason : fleet.reason),
    };
  if (!fleet.home) return { state: "syncing", reason: fleet.reason };
  const minority = probe.census().hasMajority === false ? "it has lost most of its brokers" : undefined;
  return {
    state: mode,
    reason: contact.alarm ?? minority ?? probe.refusal ?? contact.trouble ?? contact.syncTrouble ?? "",
  };
}

function whySlow({ isSlow, member }: ContactState): string | undefined {
  // Rounded, so that each probe is not a new event.
  const lateMs = Math.max(100, Math.round(Math.min(...member.probe.roundTripsMs) / 100) * 100);
  return isSlow
    ? `it is slow, and answers about ${lateMs} ms late: nobody waits for it, and its messages flow`
    : undefined;
}
