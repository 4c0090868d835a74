/** What several nodes buy, and what they cost. */

import { setTimeout as sleep } from "node:timers/promises";
import { encodeTable, stringField } from "../../src/amqp/tables.ts";
import { startCluster, startNode, startNodes, startWarren, until } from "../../test/support/index.ts";
import { Connection, publishFrames, type Target } from "./connection.ts";
import {
  declareQueues,
  inParallel,
  publishAndWait,
  startConsumer,
  Stream,
  streamOnce,
  USUAL,
} from "./loads.ts";
import { interleave, printTable, ratio, type Rounds, spread } from "./report.ts";
import { capToPartOfCore, makeCertificate, startHaproxy } from "./rig.ts";

const SPREAD = [{ by: "message" }];
const SIZES = { "100 B": 100, "1 KiB": 1024 };
const pidsOf = (processes: { pid: number }[]) => processes.map(({ pid }) => pid);

export async function scaleOut(rounds: number, durationMs: number) {
  const [nodes, single] = await Promise.all([startNodes(3), startNode("single")]);
  const fleets = await inParallel(2, async (index) => {
    const members = index === 0 ? [single] : nodes;
    const warren = await startWarren({ nodes: members, spread: SPREAD });
    await declareQueues(warren, ["hot"]);
    return { warren, members };
  });
  const rows = [["Message", "1 node", "3 nodes", "3 ÷ 1"]];
  for (const [label, sizeBytes] of Object.entries(SIZES)) {
    const capped =
      ({ warren, members }: (typeof fleets)[number]) =>
      async () => {
        const stream = await Stream.open(warren, {
          ...USUAL,
          queues: ["hot"],
          sizeBytes,
          unconfirmed: 2000,
          prefetch: 1000,
        });
        const lift = capToPartOfCore(pidsOf(members), 4);
        const result = await stream.measure(durationMs, {}).finally(lift);
        await stream.close();
        return result;
      };
    const { one, three } = await interleave(rounds, { one: capped(fleets[0]), three: capped(fleets[1]) });
    rows.push([label, spread(one.rate), spread(three.rate), ratio(three.rate, one.rate)]);
  }
  printTable("One queue, messages a second, each node capped at a quarter of a core", rows);
}

export async function againstQuorum(rounds: number, durationMs: number) {
  const [nodes, cluster] = await Promise.all([startNodes(3), startCluster(3)]);
  const warren = await startWarren({ nodes, spread: SPREAD });
  await declareQueues(warren, ["hot"]);
  await declareQueues(cluster[0], ["hot"], encodeTable([["x-queue-type", stringField("quorum")]]));
  await until(
    async () => (await cluster[0].api<{ members: string[] }>("GET", "/queues/%2F/hot")).members.length === 3,
  );
  const rows = [["Message", "Quorum queue, 3 copies", "Warren and 3 nodes, 1 copy", "Warren ÷ quorum"]];
  for (const [label, sizeBytes] of Object.entries(SIZES)) {
    const shape = { ...USUAL, queues: ["hot"], sizeBytes };
    const { quorum, ours } = await interleave(rounds, {
      quorum: () => streamOnce(cluster[0], shape, durationMs, { total: pidsOf(cluster) }),
      ours: () => streamOnce(warren, shape, durationMs, { total: pidsOf([...nodes, warren]) }),
    });
    rows.push([label, spread(quorum.total), spread(ours.total), ratio(ours.total, quorum.total)]);
  }
  printTable("Total CPU per message, µs", rows);
}

export async function manyClients() {
  const nodes = await startNodes(3);
  const warren = await startWarren({ nodes });
  await declareQueues(warren, ["idle", "busy"]);
  const connectIdle = (count: number) => inParallel(count, () => startConsumer(warren, ["idle"], 10));
  const before = warren.rssBytes();
  const idle = await connectIdle(3000);
  const counts = await inParallel(3, async (index) => {
    const connection = await Connection.open(nodes[index]);
    await connection.openChannel(1);
    return [await connection.declare(1, "idle"), await connection.close()][0];
  });
  if (counts.some((reply) => (reply as { consumerCount: number }).consumerCount !== 3000))
    throw new Error("a node lacks consumers");
  await sleep(5000);
  const perClientKiB = (warren.rssBytes() - before) / 3000 / 1024;
  await inParallel(2100, () => idle.pop()!.close());

  // Of the thousand clients, a hundred publish, each ten times a second.
  let longestMs = 0;
  let running = true;
  const frames = publishFrames(2, "busy", 1024);
  const publishers = await inParallel(100, () => startConsumer(warren, ["busy"], 10));
  const loops = publishers.map(async (publisher, index) => {
    await publisher.openChannel(2, true);
    for (await sleep(index); running; await sleep(100)) {
      const startMs = performance.now();
      await publishAndWait(publisher, frames);
      longestMs = Math.max(longestMs, performance.now() - startMs);
    }
  });
  await sleep(3000);
  const calmMs = longestMs;
  await nodes[0].kill();
  await sleep(3000);
  running = false;
  await Promise.all(loops);
  await inParallel(1000, (index) => [...idle, ...publishers][index].close());
  printTable("Many clients on three nodes", [
    ["Measure", "Figure"],
    ["Resident memory per idle consuming client, at 3,000", `${perClientKiB.toFixed(1)} KiB`],
    ["Longest wait for a confirm among 1,000 clients, before the kill", `${calmMs.toFixed(0)} ms`],
    ["The same, with the home killed", `${longestMs.toFixed(0)} ms`],
  ]);
}

export async function tenfold(rounds: number, durationMs: number) {
  const nodes = await startNodes(3);
  const warren = await startWarren({ nodes });
  // A broker under more load writes in smaller pieces, which costs any proxy more. HAProxy shows how much.
  const haproxy = await startHaproxy(nodes[0].port, (await makeCertificate()).both);
  const queues = Array.from({ length: 10_000 }, (_, index) => `q${index}`);
  const usual = { ...USUAL, queues: queues.slice(0, 1) };
  await declareQueues(warren, usual.queues);
  const measure = (proxy: Target & { pid: number }, shape: Partial<typeof usual>) => () =>
    streamOnce(proxy, { ...usual, ...shape }, durationMs, { proxy: [proxy.pid] });
  const rows = [["Load", "Proxy", "Usual", "Ten times", "Ten times ÷ usual"]];
  const addRow = (label: string, proxy: string, { proxy: few }: Rounds, { proxy: many }: Rounds) =>
    rows.push([label, proxy, spread(few), spread(many), ratio(many, few)]);
  const cases = {
    "500 → 5,000 unconfirmed": [{}, { unconfirmed: 5000 }],
    "Prefetch 200 → 2,000": [{}, { prefetch: 2000 }],
    "100 → 1,000 channels": [{ channels: 100 }, { channels: 1000 }],
  };
  for (const [label, [small, large]] of Object.entries(cases)) {
    const { few, many, theirFew, theirMany } = await interleave(rounds, {
      few: measure(warren, small),
      many: measure(warren, large),
      theirFew: measure(haproxy, small),
      theirMany: measure(haproxy, large),
    });
    addRow(label, "Warren", few, many);
    addRow("", "HAProxy", theirFew, theirMany);
  }

  // These cannot be interleaved, since the larger fleet costs its sync whichever queues carry the traffic.
  const atSize = async (count: number) => {
    await declareQueues(warren, queues.slice(0, count));
    // A queue's first messages cost its broker twenty times as much, and would fall on whichever proxy goes first.
    const warming = await Stream.open(haproxy, { ...usual, queues: queues.slice(0, count) });
    while (warming.delivered < 5 * count) await warming.measure(durationMs, {});
    await warming.close();
    const results: Rounds[] = [];
    for (const proxy of [warren, haproxy]) {
      const stream = await Stream.open(proxy, { ...usual, queues: queues.slice(0, count) });
      const only = () => stream.measure(durationMs * 4, { proxy: [proxy.pid] });
      results.push((await interleave(rounds, { only })).only);
      await stream.close();
    }
    return results;
  };
  const [few, many] = [await atSize(1000), await atSize(10_000)];
  addRow("1,000 → 10,000 queues", "Warren", few[0], many[0]);
  addRow("", "HAProxy", few[1], many[1]);
  printTable("Proxy CPU per message at ten times the load, µs", rows);

  await nodes[2].wipe();
  await nodes[2].start();
  const consumer = await startConsumer(warren, usual.queues, 10);
  const frames = publishFrames(1, usual.queues[0], 1024);
  const startMs = performance.now();
  let synced = false;
  const sync = until(async () => (await warren.nodes()).every(({ state }) => state === "up"), {
    timeoutMs: 900_000,
    intervalMs: 500,
  });
  void sync.finally(() => (synced = true));
  const longestWait = async (target: Target) => {
    const publisher = await Connection.open(target);
    await publisher.openChannel(1, true);
    let longestMs = 0;
    for (; !synced; await sleep(5)) {
      const sentMs = performance.now();
      await publishAndWait(publisher, frames);
      longestMs = Math.max(longestMs, performance.now() - sentMs);
    }
    await publisher.close();
    return `${longestMs.toFixed(0)} ms`;
  };
  const waits = await Promise.all([longestWait(warren), longestWait(nodes[0])]);
  await consumer.close();
  printTable("A wiped node is refilled with 10,000 queues", [
    ["Time to up", "Longest wait for a confirm meanwhile", "The same, directly on the home"],
    [`${((performance.now() - startMs) / 1000).toFixed(0)} s`, ...waits],
  ]);
}
