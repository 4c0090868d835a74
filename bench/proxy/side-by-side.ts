/** Direct, HAProxy and Warren in front of the same broker, which is the home of Warren's three. */

import { reservePort, startNodes, startWarren } from "../../test/support/index.ts";
import type { Target } from "./connection.ts";
import {
  cycleRate,
  declareQueues,
  oneAtATime,
  shortLived,
  streamOnce,
  USUAL,
  visitTemporaryQueue,
} from "./loads.ts";
import { interleave, median, type Panel, printTable, ratio, type Samples, spread } from "./report.ts";
import { makeCertificate, startHaproxy } from "./rig.ts";

const QUEUE = "bench";
/** Node optimizes what runs once for each connection only after a few thousand of them. */
const COMPILING_MS = 4000;
const SIZES = { "100 B": 100, "1 KiB": 1024 };

export async function sideBySide(rounds: number, durationMs: number): Promise<Panel[]> {
  const nodes = await startNodes(3);
  const { cert, key, both, ca } = await makeCertificate();
  const haproxy = await startHaproxy(nodes[0].port, both);
  const tlsPort = await reservePort();
  const warren = await startWarren({ nodes, tls: { listen: tlsPort, cert, key } });
  await declareQueues(warren, [QUEUE]);
  const plain = { Direct: { port: nodes[0].port }, HAProxy: haproxy, Warren: warren };
  const secure = {
    Direct: plain.Direct,
    HAProxy: { port: haproxy.tlsPort, ca },
    Warren: { port: tlsPort, ca },
  };
  const pids = { Direct: [], HAProxy: [haproxy.pid], Warren: [warren.pid] };
  const compare = (
    targets: Record<string, Target>,
    load: (target: Target, name: string) => Promise<Record<string, number>>,
  ) =>
    interleave(
      rounds,
      Object.fromEntries(Object.entries(targets).map(([name, target]) => [name, () => load(target, name)])),
    );
  const panels: Panel[] = [];
  const chart = (title: string, samples: Samples, measure: string) =>
    panels.push({
      title,
      bars: Object.entries(samples)
        .map(([name, each]) => [name, median(each[measure])] as [string, number])
        .filter(([, value]) => value > 0),
    });

  const rates = [["Message", "Direct", "HAProxy", "Warren", "Warren ÷ direct"]];
  const cpus = [["Message", "Broker, direct", "Generator", "HAProxy", "Warren", "Warren ÷ HAProxy"]];
  for (const [label, sizeBytes] of Object.entries({ ...SIZES, "1 KiB, TLS": 1024 })) {
    const shape = { ...USUAL, queues: [QUEUE], sizeBytes };
    const samples = await compare(label.endsWith("TLS") ? secure : plain, (target, name) =>
      streamOnce(target, shape, durationMs, { proxy: pids[name], broker: [nodes[0].pid] }),
    );
    const { Direct, HAProxy, Warren } = samples;
    rates.push([
      label,
      ...[Direct, HAProxy, Warren].map(({ rate }) => spread(rate)),
      ratio(Warren.rate, Direct.rate),
    ]);
    cpus.push([
      label,
      ...[Direct.broker, Direct.generator, HAProxy.proxy, Warren.proxy].map(spread),
      ratio(Warren.proxy, HAProxy.proxy),
    ]);
    if (label !== "1 KiB") continue;
    chart("Messages a second, 1 KiB (more is better)", samples, "rate");
    chart("Proxy CPU per message, µs (less is better)", samples, "proxy");
  }
  printTable("Messages a second", rates);
  printTable("CPU per message, µs", cpus);

  const latencies = [["Message", "Direct", "HAProxy", "Warren", "Warren ÷ HAProxy"]];
  // A transient message is confirmed without waiting for the disk, which lays the proxy's own delay bare.
  for (const [label, sizeBytes] of Object.entries({ ...SIZES, "1 KiB, transient": 1024 })) {
    const persistent = !label.endsWith("transient");
    const single = await compare(plain, (target) =>
      oneAtATime(target, QUEUE, sizeBytes, durationMs / 2, persistent),
    );
    for (const measure of ["p50", "p99"]) {
      const [direct, theirs, ours] = Object.values(single).map((each) => each[measure]);
      latencies.push([`${label}, ${measure}`, ...[direct, theirs, ours].map(spread), ratio(ours, theirs)]);
    }
    if (label === "1 KiB") chart("One-at-a-time confirm p50, µs (less is better)", single, "p50");
  }
  const cycles = [["Clients at a time", "Direct", "HAProxy", "Warren", "Warren ÷ direct"]];
  await shortLived(warren, QUEUE, 32, COMPILING_MS);
  for (const clients of [1, 32]) {
    const brief = await compare(plain, (target) => shortLived(target, QUEUE, clients, durationMs / 2));
    const figures = Object.values(brief).map(({ rate }) => spread(rate));
    cycles.push([String(clients), ...figures, ratio(brief.Warren.rate, brief.Direct.rate)]);
    if (clients > 1) chart("Connect, publish, close a second (more is better)", brief, "rate");
  }
  printTable("One-at-a-time confirm, µs", latencies);
  printTable("Connect, publish with confirm, close: cycles a second", cycles);
  return panels;
}

/** In front of one broker. */
export async function temporaryQueues(rounds: number, durationMs: number) {
  const nodes = await startNodes(1);
  const haproxy = await startHaproxy(nodes[0].port, (await makeCertificate()).both);
  const warren = await startWarren({ nodes });
  const visits =
    ({ port }: Target, clients: number, forMs = durationMs / 2) =>
    () =>
      cycleRate(clients, forMs, () => visitTemporaryQueue({ port }));
  await visits(warren, 32, COMPILING_MS)();
  const rows = [["Clients at a time", "Direct", "HAProxy", "Warren", "Warren ÷ HAProxy"]];
  for (const clients of [1, 32]) {
    const { direct, theirs, ours } = await interleave(rounds, {
      direct: visits(nodes[0], clients),
      theirs: visits(haproxy, clients),
      ours: visits(warren, clients),
    });
    const figures = [direct, theirs, ours].map(({ rate }) => spread(rate));
    rows.push([String(clients), ...figures, ratio(ours.rate, theirs.rate)]);
  }
  printTable("Connect, declare a temporary queue, consume, close: cycles a second", rows);
}
