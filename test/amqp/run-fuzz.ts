/** npm run fuzz -- [--minutes 10] [--from 0]. Fails on a crash, a slow batch or a growing heap. */

import { parseArgs } from "node:util";
import { fuzz } from "./fuzz.ts";

const BATCH = 2000;
const { values } = parseArgs({
  options: { minutes: { type: "string", default: "10" }, from: { type: "string", default: "0" } },
});
const deadlineMs = performance.now() + Number(values.minutes) * 60_000;
const memoryMiB: number[] = [];
let slowestCpuMs = 0;
let seed = Number(values.from);
for (; performance.now() < deadlineMs; seed += BATCH) {
  const before = process.cpuUsage();
  fuzz(seed, BATCH);
  slowestCpuMs = Math.max(slowestCpuMs, process.cpuUsage(before).user / 1000);
  gc!();
  memoryMiB.push(process.memoryUsage().heapUsed / 2 ** 20);
}
const [first, last] = [memoryMiB[0], memoryMiB.at(-1)!];
console.log(
  `${seed - Number(values.from)} streams and tables, no crash; heap ${first.toFixed(1)} → ${last.toFixed(1)} MiB`,
);
console.log(`slowest batch of ${BATCH}: ${slowestCpuMs.toFixed(0)} ms of CPU`);
if (last > first + 16 || slowestCpuMs > 10_000) process.exitCode = 1;
