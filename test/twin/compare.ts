/** Says where a flow fared worse behind Warren than its twin did behind HAProxy. */

import type { Flow } from "./flow.ts";

/** Twins do not meet a fault in the very same instant. */
const IN_FLIGHT_MS = 1000;

/** The first `due` messages should have arrived by now. */
export function compare(ours: Flow, twin: Flow, due: number, slackMs: number, deletedAtMs = 0): string[] {
  const findings: string[] = [];
  const lostBy = (flow: Flow) => [...Array(due).keys()].filter((id) => !flow.arrived.has(id));
  const [lost, twinLost] = [lostBy(ours), lostBy(twin)];

  const { queue, noAck, publisher } = ours.kind;
  const isLasting = ["classic", "quorum", "stream"].includes(queue);
  const isSafe = isLasting && !noAck && ["confirms", "transactions"].includes(publisher);
  // Which messages a broken connection or a missing queue costs such a flow is chance, at the edges.
  const reconnects = Object.values(twin.clients).flatMap(({ closes, openedAtMs }) => [
    ...closes.map(({ atMs }) => atMs),
    ...openedAtMs.slice(1),
  ]);
  const edgesMs = [...twinLost.map((id) => twin.sentAtMs[id]), ...(isSafe ? [] : reconnects)];
  const isAtEdge = (id: number) => edgesMs.some((atMs) => Math.abs(ours.sentAtMs[id] - atMs) <= IN_FLIGHT_MS);
  const wasDeleted = (id: number) => ours.sentAtMs[id] < deletedAtMs;
  const kept = lost.filter((id) => twin.arrived.has(id) && !isAtEdge(id) && !wasDeleted(id));
  if (kept.length > 0)
    findings.push(`lost ${kept.length} that its twin kept, from ${kept[0]} to ${kept.at(-1)}`);
  // With a lasting queue, a close says nothing of a loss to one that only declared it, or that consumes with acks.
  const losers = isLasting ? ["publisher", ...(noAck ? ["consumer"] : [])] : Object.keys(ours.clients);
  const isTold = ({ clients }: Flow) => losers.some((role) => clients[role].closes.length > 0);
  if (lost.length > 0 && !isTold(ours) && isTold(twin))
    findings.push(`lost ${lost.length} untold, where its twin was told`);

  for (const [role, client] of Object.entries(ours.clients)) {
    const other = twin.clients[role];
    if (client.closes.length > 0 && other.closes.length === 0)
      findings.push(`its ${role} was closed, and its twin was not: ${client.closes[0].why}`);
    const [waitedMs, twinWaitedMs] = [client, other].map(({ longestWaitMs }) => Math.round(longestWaitMs));
    if (waitedMs > twinWaitedMs + slackMs)
      findings.push(`its ${role} waited ${waitedMs} ms, and its twin ${twinWaitedMs} ms`);
  }
  return findings;
}
