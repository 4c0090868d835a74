/** What `balance: auto` does for clients that know nothing of it. */

import assert from "node:assert/strict";
import { once } from "node:events";
import { createServer } from "node:http";
import type { AddressInfo } from "node:net";
import { monitorEventLoopDelay } from "node:perf_hooks";
import { setImmediate as breathe, setTimeout as sleep } from "node:timers/promises";
import { parseConfig } from "../../src/config/config.ts";
import { TICK_MS } from "../../src/core/limits.ts";
import { Catalog } from "../../src/core/publish/catalog.ts";
import { type Kind, SHAPES } from "../../src/fleet/definitions/definitions.ts";
import { dialectOf } from "../../src/fleet/definitions/dialects.ts";
import { NOTHING, Reader, topologyOf } from "../../src/fleet/definitions/reader.ts";
import { findGroups } from "../../src/fleet/move/groups.ts";
import { Management } from "../../src/fleet/rabbit/management.ts";
import { SYSTEM } from "../../src/fleet/rabbit/system.ts";
import { startPikaSequences } from "../../test/fleet/pika-sequences.ts";
import { startNode, startNodes, startWarren, until, type Warren } from "../../test/support/index.ts";
import { declareQueues, inParallel, Stream, USUAL } from "./loads.ts";
import { interleave, median, printTable, ratio, spread } from "./report.ts";
import { capToPartOfCore } from "./rig.ts";

const WATCH_MS = 300_000;
const moves = ({ logs }: Warren) => logs.filter(({ msg }) => / moved from node /.test(msg)).length;

function target(isMet: boolean, what: string) {
  console.log(`${isMet ? "Met" : "MISSED"}: ${what}`);
  if (!isMet) process.exitCode = 1;
}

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
  target(tookMs <= 45_000 && share <= 0.5, "within 45 s no node takes more than half");
  target(moves(warren) === settled, "nothing moves in the next five minutes");
  target(wrong.length === 0, "every queue is in order");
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
  const ratios = results.three.rate.map((rate, round) => rate / results.one.rate[round]);
  target(median(ratios) >= 2.6, "three nodes carry 2.6 times as much as one");
}

/** All that a proxy does when the home's bindings have changed: it reads them, indexes them and finds the groups. */
export async function grouping() {
  const vhost = "/";
  const queues = Array.from({ length: 10_000 }, (_, index) => ({
    vhost,
    name: `q${index}`,
    type: "classic",
    durable: true,
    auto_delete: false,
    arguments: {},
  }));
  const bindings = (round: number) =>
    Array.from({ length: 50_000 }, (_, index) => ({
      vhost,
      source: `x${(index * 7 + round) % 4999}`,
      destination: `q${index % 10_000}`,
      destination_type: "queue",
      routing_key: `key.${index}`,
      arguments: {},
      properties_key: `key.${index}`,
    }));
  const policies = [
    { vhost, name: "p", pattern: "^q1", "apply-to": "queues", priority: 0, definition: { "max-length": 10 } },
  ];
  const lists = new Map<string, Buffer>();
  const serve = (kind: Kind, rows: object[]) =>
    lists.set(`/api${SHAPES[kind].list}`, Buffer.from(JSON.stringify(rows)));
  serve("vhosts", [{ name: vhost }]);
  serve("queues", queues);
  serve("policies", policies);
  const api = createServer(({ url }, response) => response.end(lists.get(url!) ?? "[]"));
  await once(api.listen(0, "127.0.0.1"), "listening");
  const management = `http://127.0.0.1:${(api.address() as AddressInfo).port}`;
  const [node] = parseConfig({ nodes: [{ name: "a", url: "amqp://127.0.0.1", management }] }).nodes;
  const client = new Management(SYSTEM, node);
  const catalog = new Catalog({ nodes: [], home: undefined });
  catalog.replace(topologyOf(NOTHING), 0);
  const ticks = setInterval(() => catalog.tick(), TICK_MS);
  const reader = new Reader(
    SYSTEM.clock,
    () => client,
    (snapshot) => {
      dialectOf(snapshot);
      catalog.replace(topologyOf(snapshot), 0);
    },
  );

  const rounds: { tookMs: number; pauseMs: number }[] = [];
  for (let round = 0; round < 5; round++) {
    serve("bindings", bindings(round));
    const delay = monitorEventLoopDelay({ resolution: 1 });
    delay.enable();
    await sleep(5);
    const [startMs, { version }] = [performance.now(), catalog];
    const groups = await findGroups(topologyOf(await reader.snapshot()), () => true, breathe);
    await until(() => catalog.version > version);
    const tookMs = performance.now() - startMs;
    await sleep(5);
    delay.disable();
    assert.equal(groups.get(vhost)?.queues.size, queues.length);
    rounds.push({ tookMs, pauseMs: delay.max / 1e6 });
  }
  clearInterval(ticks);
  client.close();
  api.close();
  const pauses = rounds.map(({ pauseMs }) => pauseMs);
  printTable("Reading 10,000 queues and 50,000 changed bindings, and finding their groups", [
    ["In all, ms", "Longest pause, ms"],
    [spread(rounds.map(({ tookMs }) => tookMs)), spread(pauses)],
  ]);
  target(Math.max(...pauses) <= 50, "no pause is over 50 ms");
}
