/** The one judgement that the dashboard, `warren status` and the metrics all show. */

import type { LoopFailure, NodeDrift, NodeStatus } from "../fleet/fleet.ts";
import { describeOutsider } from "../fleet/outsider-text.ts";
import { abridge } from "../support/text.ts";
import { certificateWarning } from "./certificate-facts.ts";
import type { CertificateRow } from "./certificates.ts";
import { plural } from "./dashboard/format.ts";
import { drainsOf } from "./drain-facts.ts";
import { type CountedNode, drainMark } from "./node-facts.ts";
import type { ProxyRow } from "./proxies/proxies.ts";
import { proxyTrouble, REFUSED_CHANGE } from "./proxy-facts.ts";

/** Worst first. Clients are served under `degraded` too, but something is broken. */
export const SERVICES = ["not served", "degraded", "served"] as const;
export type Service = (typeof SERVICES)[number];

export interface Finding {
  /** What clients would get if this were the only one. */
  readonly service: Service;
  readonly cause: string;
  /** Absent for planned work, and where the cause says what to do. */
  readonly next?: string;
  readonly isPlanned?: true;
}

export interface Health {
  readonly service: Service;
  readonly title: "Not serving" | "Degraded" | "In maintenance" | "Healthy";
  /** What clients are getting, and then each cause with its next step. */
  readonly detail: string;
  /** Worst first. */
  readonly findings: readonly Finding[];
}

export interface Facts {
  /** The proxy's clock, which the other times are to be compared with. */
  readonly timeMs: number;
  readonly ready: boolean;
  /** Why it is not ready. */
  readonly reason: string;
  /** Its last reload or upgrade was refused. */
  readonly refusedChange: boolean;
  readonly nodes: readonly CountedNode[];
  readonly proxies: readonly ProxyRow[];
  readonly drift: readonly NodeDrift[];
  readonly failures: readonly LoopFailure[];
  readonly certificates: readonly CertificateRow[];
}

export function healthOf(facts: Facts): Health {
  const { ready, nodes } = facts;
  const found = [...findingsOf(facts)];
  const findings = SERVICES.flatMap((each) => found.filter(({ service }) => service === each));
  const service = findings[0]?.service ?? "served";
  const serving = nodes.filter(({ state }) => state === "up").length;
  const share = serving < nodes.length && serving > 0 ? `, by ${serving} of ${nodes.length} nodes` : "";
  const unserved = ready ? "Publishers are not served" : "Clients are not served";
  const sentences = [
    service === "not served" ? unserved : `Clients are served${share}`,
    ...findings.flatMap(({ cause, next }) => (next ? [cause, next] : [cause])),
  ];
  const calm = findings.some(({ isPlanned }) => isPlanned) ? "In maintenance" : "Healthy";
  return {
    service,
    title: ({ "not served": "Not serving", degraded: "Degraded", served: calm } as const)[service],
    detail: [...new Set(sentences)]
      .map((text) => `${text.charAt(0).toUpperCase()}${text.slice(1)}.`)
      .join(" "),
    findings,
  };
}

function* findingsOf(facts: Facts): Iterable<Finding> {
  const { ready, reason, nodes, proxies, drift, failures, certificates, timeMs } = facts;
  const degraded = (cause: string, next: string): Finding => ({ service: "degraded", cause, next });
  if (!ready) {
    const isAway = nodes.every(({ state }) => state === "down");
    const cause = reason || "the proxy's certificate has expired";
    yield {
      service: "not served",
      cause,
      ...(isAway && { next: "bring the brokers back, or mend the way to them" }),
    };
  }
  for (const node of nodes) if (ready) yield* nodeFindings(node, nodes.length === 1);
  if (facts.refusedChange) yield degraded(`this proxy ${REFUSED_CHANGE}`, "read its log");
  for (const row of proxies) {
    const trouble = row.retired || row.self ? undefined : proxyTrouble(row, proxies);
    if (trouble) yield degraded(`proxy ${row.name} ${trouble}`, "read that proxy's log");
  }
  for (const { node, differences } of drift) {
    if (differences.length > 0)
      yield degraded(`node ${node} differs from the home`, "mend the differences that are listed for it");
  }
  for (const { message } of failures) yield degraded(message, "please report the proxy's log");
  for (const row of certificates) {
    const warning = certificateWarning(row, timeMs);
    if (warning) yield degraded(warning, "replace its files, or mend its renewal");
  }
}

function* nodeFindings(node: NodeStatus, isLone: boolean): Iterable<Finding> {
  const { name, state, reason, home, brokersOut, peerProblem } = node;
  const ifNeeded = home ? "not served" : "degraded";
  if (drainMark(node) === "drain unfinished") {
    const { messages } = node;
    const left =
      messages === undefined
        ? "and this proxy has not counted what is left"
        : `with ${plural(messages, "message")} left`;
    const next = "bring it back, and the drain goes on";
    yield { service: "degraded", cause: `the drain of node ${name} did not finish, ${left}`, next };
  } else if (state === "blocked") {
    const next = "free memory or disk there, or let consumers catch up";
    yield { service: ifNeeded, cause: `node ${name} is blocked by a memory or disk alarm`, next };
  } else if (state !== "up" && node.draining) {
    // A drained node is expected to be switched off.
    yield { service: "served", cause: `node ${name} is ${state}`, isPlanned: true };
  } else if (state === "down") {
    const next = "bring it back: its messages wait for it";
    yield { service: "degraded", cause: `node ${name} is down: ${reason}`, next };
  } else if (node.hasMajority === false) {
    const cause = `node ${name} has lost most of its brokers, so its quorum queues and streams have stopped`;
    yield { service: ifNeeded, cause, next: `bring them back: ${brokersOut.join("; ")}` };
  } else if (state !== "up" || reason) {
    yield {
      service: "degraded",
      cause: `node ${name} ${state === "up" ? "needs attention" : `is ${state}`}: ${reason}`,
    };
  }
  for (const { vhost, title, problem, missing } of drainsOf(node)) {
    const service = missing || state === "down" ? "degraded" : "served";
    if (problem) yield { service, cause: `the ${title} is held up: ${problem}`, isPlanned: true };
    else if (vhost !== undefined) yield { service, cause: `the ${title} is under way`, isPlanned: true };
  }
  if (state === "down") return;
  for (const { address, alive, drain } of node.brokers) {
    if (!alive || !drain) continue;
    const cause = `broker ${address} of node ${name} is ${drain === "drained" ? drain : "being drained"}`;
    const next = `${drain === "drained" ? "restart it" : "wait for the command"}, or run \`warren undrain ${name} --broker ${address}\``;
    yield { service: "served", cause, next, isPlanned: true };
  }
  for (const why of node.hasMajority === false ? [] : brokersOut) {
    const next = "bring it back before another fails";
    yield { service: "degraded", cause: `a broker of node ${name} is down: ${why}`, next };
  }
  if (peerProblem && !node.refusal) {
    // With one node, proxies need each other only to hide duplicates and to list each other.
    const next =
      "give Warren's login full permissions on its vhost, and exempt warren.peer.* from any policy";
    const cause = `proxies cannot hear each other through node ${name}: ${peerProblem}`;
    yield { service: isLone ? "served" : "degraded", cause, next };
  }
  const starved = node.outsiders.filter((each) => each.starved.length > 0);
  if (starved.length > 0) {
    const who = abridge(
      starved.map((each) => describeOutsider({ ...each, queues: each.starved })),
      3,
    ).join("; ");
    const cause = `clients that bypass Warren get nothing from node ${name}, as their publishes go to another: ${who}`;
    yield { service: "degraded", cause, next: "connect them through Warren, or to that node" };
  }
}
