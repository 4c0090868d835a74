/** What `balance: auto` does for clients that know nothing of it. */

import { monitorEventLoopDelay } from "node:perf_hooks";
import { setImmediate as breathe, setTimeout as sleep } from "node:timers/promises";
import { findGroups } from "../../src/fleet/move/groups.ts";
import { startPikaSequences } from "../../test/fleet/pika-sequences.ts";
import { startNode, startNodes, startWarren, until, type Warren } from "../../test/support/index.ts";
import { declareQueues, inParallel, Stream, USUAL } from "./loads.ts";
import { interleave, printTable, ratio, spread } from "./report.ts";
import { capToPartOfCore } from "./rig.ts";

const WATCH_MS = 300_000;
const moves = ({ logs }: Warren) => logs.filter(({ msg }) => / moved from node /.test(msg)).length;

/** The busiest node's share of the publishes, by what the proxy has sent in one second. */
async function busiestShare(warren: Warren) {
  const counts = async () => {
    const metrics = await (await warren.get("/metrics")).text();
    return Array.from(metrics.matchAll(/^warren_node_publishes_total\{.*\} (\d+)$/gm), (match) =>
      Number(match[1]),
    );
  };
  const before = await counts();
  await sleep(1000);
  const sent = (await counts()).map((count, index) => count - before[index]);
  return Math.max(...sent) / sent.reduce((sum, count) => sum + count);
}

export async function settling() {
  const warren = await startWarren({ nodes: await startNodes(3), balance: "auto" });
  const stop = await startPikaSequences(`${warren.url}/%2F`, 12, 500);
  const startMs = performance.now();
  await until(async () => (await busiestShare(warren)) <= 0.5, { timeoutMs: 120_000 });
  const tookMs = performance.now() - startMs;
  await sleep(Math.max(0, 45_000 - tookMs));
  const settled = moves(warren);
  await sleep(WATCH_MS);
  const share = await busiestShare(warren);
  const { sent, wrong } = await stop();
  printTable("Twelve unrelated queues, pika, 500 messages a second, three nodes", [
    [
      "No node over half after",
      "Moves in 45 s",
      "In the next 5 min",
      "Busiest node",
      "Messages",
      "Queues out of order",
    ],
    [
      `${(tookMs / 1000).toFixed(0)} s`,
      settled,
      moves(warren) - settled,
      `${(100 * share).toFixed(0)}%`,
      sent,
      wrong.length,
    ].map(String),
  ]);
}

export async function balancedScaleOut(rounds: number, durationMs: number) {
  const queues = Array.from({ length: 30 }, (_, index) => `q${index}`);
  const [nodes, single] = await Promise.all([startNodes(3), startNode("single")]);
  const [one, three] = await inParallel(2, async (index) => {
    const members = index === 0 ? [single] : nodes;
    const warren = await startWarren({ nodes: members, balance: "auto" });
    await declareQueues(warren, queues);
    const capped = async (forMs = durationMs) => {
      const stream = await Stream.open(warren, { ...USUAL, queues, unconfirmed: 2000, prefetch: 100 });
      const lift = capToPartOfCore(
        members.map(({ pid }) => pid),
        4,
      );
      const result = await stream.measure(forMs, {}).finally(lift);
      await stream.close();
      return result;
    };
    return { warren, capped };
  });
  // The groups find their nodes under the same load and cap.
  await three.capped(25_000);
  const results = await interleave(rounds, { one: () => one.capped(), three: () => three.capped() });
  printTable("Thirty unrelated queues, 1 KiB messages a second, each node capped at 1/4 of a core", [
    ["1 node", "3 nodes", "3 ÷ 1", "Moves"],
    [
      spread(results.one.rate),
      spread(results.three.rate),
      ratio(results.three.rate, results.one.rate),
      String(moves(three.warren)),
    ],
  ]);
}

export async function grouping() {
  const vhost = "/";
  const queues = Array.from({ length: 10_000 }, (_, index) => ({ vhost, name: `q${index}`, arguments: {} }));
  const bindings = Array.from({ length: 50_000 }, (_, index) => ({
    vhost,
    source: `x${(index * 7) % 4999}`,
    destination: `q${index % 10_000}`,
    destination_type: "queue",
  }));
  const policies = [
    { vhost, pattern: "^q1", "apply-to": "queues", priority: 0, definition: { "max-length": 10 } },
  ];
  const delay = monitorEventLoopDelay({ resolution: 1 });
  delay.enable();
  const startMs = performance.now();
  await findGroups({ queues, exchanges: [], bindings, policies, operatorPolicies: [] }, () => true, breathe);
  const tookMs = performance.now() - startMs;
  await sleep(5);
  delay.disable();
  printTable("Finding the groups of 10,000 queues and 50,000 bindings", [
    ["In all", "Longest pause"],
    [`${tookMs.toFixed(0)} ms`, `${(delay.max / 1e6).toFixed(0)} ms`],
  ]);
}
