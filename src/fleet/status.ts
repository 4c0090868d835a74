/** The fleet as people and dashboards see it. Nothing here holds a secret. */

import { queueRoute } from "../core/layout.ts";
import { formatAddress } from "../support/address.ts";
import { abridge } from "../support/text.ts";
import { totalMessages } from "./rabbit/depths.ts";
import type { DrainProgress, VhostDrain } from "./drain-progress.ts";
import { placeOf, type SharedLayout } from "./move/layout.ts";
import type { Outsider } from "./outsider-text.ts";
import type { BrokerStatus } from "./rabbit/probe.ts";
import type { Member } from "./record/member.ts";
import { type NodeState, stateOf } from "./state/shown.ts";
import type { Roster } from "./record/roster.ts";

const MAX_DRIFT_SHOWN = 100;
const MAX_OUTSIDERS_SHOWN = 100;

export type { NodeState };

export interface NodeStatus {
  readonly name: string;
  readonly state: NodeState;
  /** Empty for a node that is up and has no trouble. */
  readonly reason: string;
  readonly home: boolean;
  /** The address that the proxy's own connections use. Clients' links use every broker that is alive. */
  readonly address: string;
  readonly brokers: readonly BrokerStatus[];
  /** Why each of its brokers is out, also one that has no address here. */
  readonly brokersOut: readonly string[];
  /** Undefined for a single broker. */
  readonly hasMajority: boolean | undefined;
  /** Why it would not let Warren's own login in. */
  readonly refusal: string | undefined;
  /** Why proxies cannot hear each other through it. */
  readonly peerProblem: string | undefined;
  /** RabbitMQ's version, while the node answers. */
  readonly version: string;
  /** It may lack some of the home's definitions, and cannot become the home. */
  readonly stale: boolean;
  /** An operator has drained it and not undrained it, whatever its state. */
  readonly draining: boolean;
  /** As last counted. */
  readonly messages: number | undefined;
  /** False once it is known to be empty, or an operator has given its messages up. */
  readonly mayHoldMessages: boolean;
  readonly drain: DrainProgress | undefined;
  readonly vhostDrains: readonly VhostDrain[];
  readonly outsiders: readonly NodeOutsider[];
}

export interface NodeOutsider extends Outsider {
  /** Those of its queues whose publishes go to another node. */
  readonly starved: readonly string[];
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

export function statusOf(roster: Roster, member: Member): Omit<NodeStatus, "vhostDrains" | "outsiders"> {
  const { name, probe, contact, depths } = member;
  const draining = roster.has(member, "draining");
  const id = roster.idOf(member);
  return {
    name,
    ...stateOf(roster, member),
    home: contact !== undefined && contact === roster.home,
    address: formatAddress(probe.address),
    brokers: probe.brokers(),
    ...probe.census(),
    refusal: probe.refusal,
    peerProblem: contact?.mailboxes.problem,
    version: probe.version,
    stale: id !== undefined && roster.record !== undefined && roster.isBehind(id),
    draining,
    messages: depths && totalMessages(depths.queues),
    mayHoldMessages: id === undefined || !roster.record || roster.holdingsOf(id).length > 0,
    drain: draining ? contact?.progress : undefined,
  };
}

export function outsidersOf(roster: Roster, layout: SharedLayout, member: Member): NodeOutsider[] {
  const [node, home] = [member, roster.home?.member ?? member].map((each) => roster.tagOf(each));
  const rows = member.contact?.outsiders.last.rows.slice(0, MAX_OUTSIDERS_SHOWN) ?? [];
  return rows.map((row) => {
    const queues = row.queues.slice(0, MAX_OUTSIDERS_SHOWN);
    const isStarved = (name: string): boolean =>
      (placeOf(layout, row.vhost, queueRoute(name)).node ?? home) !== node;
    return { ...row, queues, starved: roster.lone ? [] : queues.filter(isStarved) };
  });
}

export function driftOf(roster: Roster, { name, contact, probe }: Member): NodeDrift {
  const compared = contact !== roster.source ? contact : undefined;
  return {
    node: name,
    time: compared?.comparedAt,
    problem: contact ? (contact.trouble ?? contact.syncTrouble) : probe.reason,
    differences: abridge(compared?.drift.map(({ what }) => what) ?? [], MAX_DRIFT_SHOWN),
  };
}
