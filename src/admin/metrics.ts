/** Prometheus metrics, read from the proxy at each scrape. No label holds a client's text. */

import { LATENCY_BUCKETS_MS, type Stats } from "../core/stats.ts";
import type { NodeState } from "../fleet/status.ts";
import type { RunningProxy } from "../proxy/proxy.ts";
import type { Log } from "../support/log.ts";
import { VERSION } from "../support/version.ts";
import { certificateRows } from "./certificates.ts";
import { openClients } from "./listings.ts";

export const METRICS_TYPE = "text/plain; version=0.0.4; charset=utf-8";

const STATES: readonly NodeState[] = ["down", "syncing", "up", "blocked", "draining", "drained"];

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
  ["unparked_messages", "unparked", "Parked messages given back for another consumer."],
  ["clients_opened", "clientsOpened", "Clients that logged in."],
  ["clients_refused", "clientsRefused", "Clients refused during the AMQP handshake."],
  ["clients_closed", "clientsClosed", "Open clients that the proxy or a node closed."],
  ["links_opened", "linksOpened", "Connections made to nodes for clients."],
  ["links_reused", "linksReused", "Links handed on to a next client with the same login."],
  ["broken_invariants", "brokenInvariants", "Internal errors, each of which closed one client."],
];

type Labels = Readonly<Record<string, string>>;
type Point = readonly [labels: Labels, value: number | boolean, suffix?: string];

/** Writes the text format. Every value is kept elsewhere, so there is nothing for a registry to hold. */
class Page {
  text = "";

  counter(name: string, help: string, points: number | readonly Point[]): void {
    this.add(`${name}_total`, "counter", help, points);
  }

  gauge(name: string, help: string, points: number | boolean | readonly Point[]): void {
    this.add(name, "gauge", help, points);
  }

  add(name: string, type: string, help: string, points: number | boolean | readonly Point[]): void {
    this.text += `# HELP warren_${name} ${help}\n# TYPE warren_${name} ${type}\n`;
    for (const [labels, value, suffix = ""] of typeof points === "object"
      ? points
      : [[{}, points] as Point]) {
      const pairs = Object.entries(labels).map(([key, text]) => `${key}=${JSON.stringify(text)}`);
      this.text += `warren_${name}${suffix}${pairs.length > 0 ? `{${pairs.join(",")}}` : ""} ${Number(value)}\n`;
    }
  }
}

export function renderMetrics(proxy: RunningProxy, log: Log): string {
  const page = new Page();
  addTraffic(page, proxy);
  addNodes(page, proxy);
  addCertificates(page, proxy);
  addProcess(page, log);
  return page.text;
}

function addTraffic(page: Page, proxy: RunningProxy): void {
  const { hub, gate } = proxy;
  const { stats } = hub;
  const { limits } = proxy.config();
  page.gauge("ready", "1 while new clients can be served.", proxy.ready());
  for (const [name, key, help] of COUNTERS) page.counter(name, help, stats[key]);

  let count = 0;
  const buckets = stats.latencyCounts.map((inBucket, index): Point => {
    const boundMs = LATENCY_BUCKETS_MS[index];
    return [{ le: boundMs === undefined ? "+Inf" : String(boundMs / 1000) }, (count += inBucket), "_bucket"];
  });
  page.add("confirm_seconds", "histogram", "From sending a publish to a node until its confirm, sampled.", [
    ...buckets,
    [{}, stats.latencySumMs / 1000, "_sum"],
    [{}, count, "_count"],
  ]);

  page.gauge("clients", "Clients that are logged in.", openClients(hub).length);
  page.gauge("connections", "Open sockets on the AMQP listeners.", gate.open);
  page.gauge("connections_limit", "The config's limits.connections.", limits.connections);
  page.counter("connections_refused", "Sockets closed before the AMQP handshake.", byCause(gate.refused));
  page.gauge("held_bytes", "Unconfirmed publishes and waiting commands.", hub.heldBytes);
  page.gauge("held_limit_bytes", "The config's limits.processBytes.", limits.processBytes);
}

function addNodes(page: Page, { hub, fleet }: RunningProxy): void {
  const nodes = fleet.nodes();
  const byNode = <Node extends { name: string }>(
    list: readonly Node[],
    value: (node: Node) => number | boolean | undefined,
  ): Point[] =>
    list.flatMap((node): Point[] => {
      const found = value(node);
      return found === undefined ? [] : [[{ node: node.name }, found]];
    });

  page.gauge(
    "node_state",
    "1 for the state that the node is in.",
    nodes.flatMap((node) => STATES.map((state): Point => [{ node: node.name, state }, node.state === state])),
  );
  const drift = new Map(fleet.drift().map(({ node, differences }) => [node, differences.length > 0]));
  const statuses: Record<string, [string, (node: (typeof nodes)[number]) => number | boolean | undefined]> = {
    home: ["1 for the home.", (node) => node.home],
    draining: ["1 from a drain until the undrain, even while the node is down.", (node) => node.draining],
    drifted: ["1 while it differs from the home in ways that sync leaves.", (node) => drift.get(node.name)],
    messages: ["Messages in its queues, as last counted.", (node) => node.messages],
  };
  for (const [name, [help, value]] of Object.entries(statuses)) {
    page.gauge(`node_${name}`, help, byNode(nodes, value));
  }
  const traffic = (key: "published" | "delivered" | "unconfirmed" | "links"): Point[] =>
    byNode(hub.nodes, (node) => node[key]);
  page.counter("node_publishes", "Publishes sent to the node.", traffic("published"));
  page.counter("node_deliveries", "Messages delivered from the node.", traffic("delivered"));
  page.gauge("node_unconfirmed", "Publishes that await the node's confirm.", traffic("unconfirmed"));
  page.gauge("node_links", "Connections to the node for clients.", traffic("links"));

  const loops = fleet
    .failures()
    .map((each) => ({ ...each, labels: { loop: each.loop, node: each.node ?? "" } }));
  page.counter(
    "loop_failures",
    "Times that a background loop threw and restarted.",
    loops.map(({ labels, count }) => [labels, count]),
  );
  page.gauge(
    "loop_failing",
    "1 until that loop has worked again.",
    loops.map(({ labels, failing }) => [labels, failing]),
  );
}

function addCertificates(page: Page, proxy: RunningProxy): void {
  const statuses = proxy.certificates();
  const rows = certificateRows(statuses);
  page.counter(
    "tls_refusals",
    "Clients refused during or after the TLS handshake.",
    statuses.flatMap(({ refused = {} }) => byCause(refused)),
  );
  const times = (key: "startsAt" | "expiresAt"): Point[] =>
    rows.map((row) => [{ use: row.use }, Date.parse(row[key]) / 1000]);
  page.gauge("certificate_start_time_seconds", "When the certificate in use began.", times("startsAt"));
  page.gauge("certificate_expiry_time_seconds", "When the certificate in use expires.", times("expiresAt"));
  page.gauge(
    "certificate_failing",
    "1 while its files cannot be loaded, or its renewal fails.",
    rows.map(({ use, problem }) => [{ use }, problem !== null]),
  );
  const outcomes = (done: "reloads" | "renewals", failed: "reloadFailures" | "renewalFailures"): Point[] =>
    statuses.flatMap((status): Point[] => [
      [{ files: status.use, outcome: "done" }, status[done]],
      [{ files: status.use, outcome: "failed" }, status[failed]],
    ]);
  page.counter("certificate_reloads", "Changes of the TLS files.", outcomes("reloads", "reloadFailures"));
  page.counter("certificate_renewals", "Attempts to renew.", outcomes("renewals", "renewalFailures"));
}

function byCause(totals: Readonly<Record<string, number>>): Point[] {
  return Object.entries(totals).map(([cause, total]) => [{ cause }, total]);
}

function addProcess(page: Page, log: Log): void {
  const { user, system } = process.cpuUsage();
  page.gauge("build_info", "Warren's version.", [[{ version: VERSION }, 1]]);
  page.gauge("process_start_time_seconds", "When the process started.", performance.timeOrigin / 1000);
  page.counter("process_cpu_seconds", "User and system time.", (user + system) / 1e6);
  page.counter(
    "process_busy_seconds",
    "Time in which the thread that carries traffic was not idle.",
    performance.eventLoopUtilization().active / 1000,
  );
  page.gauge("process_resident_memory_bytes", "Resident memory.", process.memoryUsage.rss());
  page.counter("dropped_log_lines", "Log lines dropped while their reader was behind.", log.droppedLines());
}
