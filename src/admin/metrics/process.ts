/** What one process has done and holds. Each of these adds up over the processes of a proxy. */

import { LATENCY_BUCKETS_MS, type Stats } from "../../core/stats.ts";
import type { RunningProxy } from "../../proxy/proxy.ts";
import type { Log } from "../../support/log.ts";
import { openClients } from "../proxies/clients.ts";
import { byNode, counter, type Family, family, gauge, type Point } from "./families.ts";

type Counter = { [Key in keyof Stats]: Stats[Key] extends number ? Key : never }[keyof Stats];

const COUNTERS: readonly (readonly [name: string, key: Counter, help: string])[] = [
  ["publishes", "published", "Publishes taken from clients."],
  ["confirms", "confirmed", "Publishes that a node confirmed."],
  ["nacks", "nacked", "Publishes that a node nacked."],
  ["returns", "returned", "Mandatory publishes that no queue took."],
  ["replays", "replayed", "Publishes sent again after their node or link failed."],
  ["abandoned_publishes", "abandoned", "Unconfirmed publishes given up: refused, or no node came back."],
  ["deliveries", "delivered", "Messages delivered to clients."],
  ["settlements", "settled", "Deliveries that clients acked, nacked or rejected."],
  ["duplicates_suppressed", "suppressed", "Deliveries dropped because a client had already settled them."],
  ["unparked_messages", "unparked", "Parked messages given back for another consumer."],
  ["clients_opened", "clientsOpened", "Clients that logged in."],
  ["clients_refused", "clientsRefused", "Clients refused during the AMQP handshake."],
  ["clients_closed", "clientsClosed", "Open clients that the proxy or a node closed."],
  ["links_opened", "linksOpened", "Connections made to nodes for clients."],
  ["links_reused", "linksReused", "Links handed on to a next client with the same login."],
  ["broken_invariants", "brokenInvariants", "Internal errors, each of which closed one client."],
];

export function processMetrics(proxy: RunningProxy, log: Log): Family[] {
  return [...traffic(proxy), ...nodeTraffic(proxy), ...loops(proxy), ...tls(proxy), ...resources(log)];
}

function traffic(proxy: RunningProxy): Family[] {
  const { hub, gate } = proxy;
  const { stats } = hub;
  let count = 0;
  const buckets = stats.latencyCounts.map((inBucket, index): Point => {
    const boundMs = LATENCY_BUCKETS_MS[index];
    return [{ le: boundMs === undefined ? "+Inf" : String(boundMs / 1000) }, (count += inBucket), "_bucket"];
  });
  return [
    ...COUNTERS.map(([name, key, help]) => counter(name, help, stats[key])),
    family("histogram", "confirm_seconds", "From sending a publish to a node until its confirm, sampled.", [
      ...buckets,
      [{}, stats.latencySumMs / 1000, "_sum"],
      [{}, count, "_count"],
    ]),
    gauge("clients", "Clients that are logged in.", openClients(hub).length),
    gauge("connections", "Open sockets on the AMQP listeners.", gate.open),
    counter("connections_refused", "Sockets closed before the AMQP handshake.", byCause(gate.refused)),
    gauge("held_bytes", "Unconfirmed publishes and waiting commands.", hub.heldBytes),
    gauge("held_limit_bytes", "The config's limits.processBytes.", proxy.config().limits.processBytes),
  ];
}

function nodeTraffic({ hub }: RunningProxy): Family[] {
  const each = (key: "published" | "delivered" | "unconfirmed" | "links"): Point[] =>
    byNode(hub.nodes, (node) => node[key]);
  return [
    counter("node_publishes", "Publishes sent to the node.", each("published")),
    counter("node_deliveries", "Messages delivered from the node.", each("delivered")),
    gauge("node_unconfirmed", "Publishes that await the node's confirm.", each("unconfirmed")),
    gauge("node_links", "Connections to the node for clients.", each("links")),
  ];
}

function loops({ fleet }: RunningProxy): Family[] {
  const each = (key: "count" | "failing"): Point[] =>
    fleet.failures().map((failure) => [{ loop: failure.loop, node: failure.node ?? "" }, failure[key]]);
  return [
    counter("loop_failures", "Times that a background loop threw and restarted.", each("count")),
    gauge("loop_failing", "Processes in which that loop has not worked since.", each("failing")),
  ];
}

function tls(proxy: RunningProxy): Family[] {
  const statuses = proxy.certificates();
  const outcomes = (done: "reloads" | "renewals", failed: "reloadFailures" | "renewalFailures"): Point[] =>
    statuses.flatMap((status): Point[] => [
      [{ files: status.use, outcome: "done" }, status[done]],
      [{ files: status.use, outcome: "failed" }, status[failed]],
    ]);
  const refusals = statuses.flatMap(({ refused = {} }) => byCause(refused));
  return [
    counter("tls_refusals", "Clients refused during or after the TLS handshake.", refusals),
    counter("certificate_reloads", "Changes of the TLS files.", outcomes("reloads", "reloadFailures")),
    counter("certificate_renewals", "Attempts to renew.", outcomes("renewals", "renewalFailures")),
  ];
}

function resources(log: Log): Family[] {
  const { user, system } = process.cpuUsage();
  const busySeconds = performance.eventLoopUtilization().active / 1000;
  return [
    gauge("processes", "Processes that carry traffic, each on one core.", 1),
    counter("process_cpu_seconds", "User and system time.", (user + system) / 1e6),
    counter("process_busy_seconds", "Time in which a thread that carries traffic was not idle.", busySeconds),
    gauge("process_resident_memory_bytes", "Resident memory.", process.memoryUsage.rss()),
    counter("dropped_log_lines", "Log lines dropped while their reader was behind.", log.droppedLines()),
  ];
}

function byCause(totals: Readonly<Record<string, number>>): Point[] {
  return Object.entries(totals).map(([cause, total]) => [{ cause }, total]);
}
