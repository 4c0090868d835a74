/** What every process of a proxy sees alike, so only the one that is scraped reports it. */

import type { NodeState } from "../../fleet/status.ts";
import type { RunningProxy } from "../../proxy/proxy.ts";
import { VERSION } from "../../support/version.ts";
import { certificateRows } from "../certificates.ts";
import { healthOf, SERVICES } from "../health.ts";
import { factsOf } from "../overview.ts";
import type { QueueRow } from "../queues.ts";
import { byNode, type Family, gauge, type Point } from "./families.ts";

const STATES: readonly NodeState[] = ["down", "syncing", "up", "blocked", "draining", "drained"];
const MAX_QUEUES = 1000;

export function viewMetrics(proxy: RunningProxy): Family[] {
  // Other proxies are scraped themselves.
  const { service } = healthOf(factsOf(proxy, []));
  return [
    gauge(
      "service",
      "1 for what clients are getting.",
      SERVICES.map((state): Point => [{ state }, state === service]),
    ),
    gauge("ready", "1 while new clients can be served.", proxy.ready()),
    gauge("connections_limit", "The config's limits.connections.", proxy.config().limits.connections),
    gauge("build_info", "Warren's version.", [[{ version: VERSION }, 1]]),
    gauge("process_start_time_seconds", "When the process started.", performance.timeOrigin / 1000),
    ...nodeMetrics(proxy),
    ...certificateMetrics(proxy),
  ];
}

/** `rows` come fullest first. A temporary queue gets no series, since each has a name that is never used again. */
export function queueMetrics(rows: readonly QueueRow[]): Family[] {
  const lasting = rows.filter(({ exclusive, name }) => !exclusive && !name.startsWith("amq.gen-"));
  const listed = lasting.slice(0, MAX_QUEUES);
  const each = (value: (row: QueueRow) => number | null): Point[] =>
    listed.flatMap((row): Point[] => {
      const found = value(row);
      return found === null ? [] : [[{ vhost: row.vhost, queue: row.name }, found]];
    });
  const ready = each((row) => row.ready);
  const unacked = each((row) => row.unacked);
  const all = each((row) => row.ready + row.unacked);
  const unavailable = each((row) => row.unavailable);
  const consumers = each((row) => row.consumers);
  return [
    gauge("queue_messages", "Ready and unacked messages, over the nodes that are not down.", all),
    gauge("queue_messages_ready", "Ready messages, over the nodes that are not down.", ready),
    gauge("queue_messages_unacked", "Unacked messages, over the nodes that are not down.", unacked),
    gauge("queue_messages_unavailable", "Messages on nodes that are down, as last counted.", unavailable),
    gauge("queue_consumers", "Consumers, through any proxy.", consumers),
    gauge("queues_unlisted", `Queues beyond the fullest ${MAX_QUEUES}.`, lasting.length - listed.length),
  ];
}

function nodeMetrics({ fleet }: RunningProxy): Family[] {
  const nodes = fleet.nodes();
  const drift = new Map(fleet.drift().map(({ node, differences }) => [node, differences.length > 0]));
  const counted = new Map(
    fleet.depths().map(({ node, depths }) => [node, depths && Date.parse(depths.time) / 1000]),
  );
  const statuses: Record<string, [string, (node: (typeof nodes)[number]) => number | boolean | undefined]> = {
    home: ["1 for the home.", (node) => node.home],
    draining: ["1 from a drain until the undrain, even while the node is down.", (node) => node.draining],
    drifted: ["1 while it differs from the home in ways that sync leaves.", (node) => drift.get(node.name)],
    brokers_out: ["Its brokers that are down or cut off.", (node) => node.brokersOut.length],
    majority: ["1 while most of a cluster's brokers are there.", (node) => node.hasMajority],
    login_refused: ["1 while it refuses Warren's own login.", (node) => node.refusal !== undefined],
    peers_unheard: [
      "1 while proxies cannot hear each other through it.",
      (node) => node.peerProblem !== undefined,
    ],
    messages: ["Messages in its queues, as last counted.", (node) => node.messages],
    counted_time_seconds: ["When its queues were last counted.", (node) => counted.get(node.name)],
  };
  const states = nodes.flatMap((node) =>
    STATES.map((state): Point => [{ node: node.name, state }, node.state === state]),
  );
  const brokers = nodes.flatMap(({ name, brokers: all }) =>
    all.map(({ address, alive }): Point => [{ node: name, broker: address }, alive]),
  );
  const outsiders = nodes.flatMap(({ name: node, outsiders: all }) =>
    all.map(({ vhost, protocol, user, address, connections }): Point => [
      { node, vhost, protocol, user, address },
      connections,
    ]),
  );
  return [
    gauge("outsiders", "Connections to a node that bypass Warren.", outsiders),
    gauge("broker_up", "1 while clients may use the broker at this address.", brokers),
    gauge("node_state", "1 for the state that the node is in.", states),
    ...Object.entries(statuses).map(([name, [help, value]]) =>
      gauge(`node_${name}`, help, byNode(nodes, value)),
    ),
  ];
}

function certificateMetrics(proxy: RunningProxy): Family[] {
  const rows = certificateRows(proxy.certificates());
  const times = (key: "startsAt" | "expiresAt"): Point[] =>
    rows.map((row) => [{ use: row.use }, Date.parse(row[key]) / 1000]);
  const failing = rows.map(({ use, problem }): Point => [{ use }, problem !== null]);
  return [
    gauge("certificate_start_time_seconds", "When the certificate in use began.", times("startsAt")),
    gauge("certificate_expiry_time_seconds", "When the certificate in use expires.", times("expiresAt")),
    gauge("certificate_failing", "1 while its files cannot be loaded, or its renewal fails.", failing),
  ];
}
