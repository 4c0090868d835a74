/** Measures what sync costs: a node joining a home with many queues under traffic, and an idle fleet. Linux only. */

import { readFileSync } from "node:fs";
import { setTimeout as sleep } from "node:timers/promises";
import { parseArgs } from "node:util";
import { Ledger } from "../test/fleet/ledger.ts";
import { cleanup, startNodes, startWarren, until } from "../test/support/index.ts";

const TICKS_PER_SECOND = 100;
const { values } = parseArgs({
  options: { queues: { type: "string", default: "10000" }, "idle-s": { type: "string", default: "60" } },
});
const [queues, idleS] = [Number(values.queues), Number(values["idle-s"])];

function cpuSeconds(pid: number) {
  const fields = readFileSync(`/proc/${pid}/stat`, "utf8").split(") ")[1].split(" ");
  return (Number(fields[11]) + Number(fields[12])) / TICKS_PER_SECOND;
}

async function idle(title: string, processes: Record<string, number>) {
  const before = Object.values(processes).map(cpuSeconds);
  await sleep(idleS * 1000);
  const share = (pid: number, index: number) =>
    ((100 * (cpuSeconds(pid) - before[index])) / idleS).toFixed(1);
  const shares = Object.entries(processes).map(([name, pid], index) => `${name} ${share(pid, index)}%`);
  console.log(`${title}, share of one core: ${shares.join(", ")}`);
}

async function measure() {
  const [a, b] = await startNodes(2);
  const warren = await startWarren({ nodes: [a] });
  for (let first = 0; first < queues; first += 500) {
    const names = Array.from(
      { length: Math.min(500, queues - first) },
      (_, index) => `queue.${first + index}`,
    );
    const common = { vhost: "/", arguments: {} };
    await a.api("POST", "/definitions", {
      queues: names.map((name) => ({ ...common, name, durable: true, auto_delete: false })),
      bindings: names.map((name) => ({
        ...common,
        source: "amq.direct",
        destination: name,
        destination_type: "queue",
        routing_key: name,
      })),
    });
  }
  const ledger = new Ledger();
  await (await ledger.channel(warren.url)).assertQueue("jobs");
  await ledger.consume(warren.url, "jobs");
  await ledger.publish(warren.url, { routingKey: "jobs" });
  await ledger.flowing();

  ledger.longestGapMs = 0;
  let slowestMs = 0;
  const began = performance.now();
  warren.reload({ nodes: [a, b] });
  const joined = async () => {
    const askedAt = performance.now();
    const nodes = await warren.nodes();
    slowestMs = Math.max(slowestMs, performance.now() - askedAt);
    return nodes[1]?.state === "up";
  };
  await until(joined, { timeoutMs: 900_000, intervalMs: 10 });
  const joinS = ((performance.now() - began) / 1000).toFixed(1);
  const { lost, errors } = await ledger.finish();
  console.log(`${queues} queues: joined in ${joinS} s; lost ${lost}; client errors ${errors.length}`);
  console.log(
    `meanwhile: longest gap between confirms ${ledger.longestGapMs.toFixed(0)} ms, slowest admin answer ${slowestMs.toFixed(0)} ms`,
  );

  await idle("idle", { home: a.pid, "other node": b.pid, proxy: warren.pid });
  await warren.kill();
  await idle("idle with no proxy", { home: a.pid, "other node": b.pid });
  return lost === 0 && errors.length === 0;
}

const passed = await measure().finally(cleanup);
process.exit(passed ? 0 : 1);
