/** npm run bench -- [--only ordinary,side-by-side,temporary,get,memory,stamps,scale-out,balance,settling,grouping,workers,quorum,clients,tenfold] [--rounds 5] [--seconds 2] [--chart FILE] */

import { writeFileSync } from "node:fs";
import { arch, availableParallelism, totalmem } from "node:os";
import { parseArgs } from "node:util";
import { cleanup } from "../../test/support/index.ts";
import { balancedScaleOut, grouping, settling } from "./balance.ts";
import { againstQuorum, manyClients, scaleOut, tenfold } from "./fleet.ts";
import { memoryMixes } from "./memory.ts";
import { ordinaryLoads } from "./ordinary.ts";
import { polling } from "./polling.ts";
import { drawChart } from "./report.ts";
import { sideBySide, temporaryQueues } from "./side-by-side.ts";
import { stamps } from "./stamps.ts";
import { twoWorkers } from "./workers.ts";

const { values } = parseArgs({
  options: {
    only: { type: "string" },
    rounds: { type: "string", default: "5" },
    seconds: { type: "string", default: "2" },
    chart: { type: "string", default: "docs/performance.svg" },
  },
});
const [rounds, durationMs] = [Number(values.rounds), Number(values.seconds) * 1000];
const parts = {
  ordinary: () => ordinaryLoads(rounds, durationMs),
  "side-by-side": async () => writeFileSync(values.chart, drawChart(await sideBySide(rounds, durationMs))),
  temporary: () => temporaryQueues(rounds, durationMs),
  get: () => polling(rounds, durationMs),
  memory: memoryMixes,
  stamps: () => stamps(rounds, durationMs),
  "scale-out": () => scaleOut(rounds, durationMs),
  balance: () => balancedScaleOut(rounds, durationMs),
  settling,
  grouping,
  workers: () => twoWorkers(rounds, durationMs),
  quorum: () => againstQuorum(rounds, durationMs),
  clients: manyClients,
  tenfold: () => tenfold(rounds, durationMs),
};

console.log(
  `${availableParallelism()} ${arch()} cores, ${Math.round(totalmem() / 2 ** 30)} GiB, Node ${process.version}`,
);
console.log(`Median (lowest–highest) of ${rounds} rounds of ${values.seconds} s`);
for (const name of values.only?.split(",") ?? Object.keys(parts)) {
  if (!(name in parts)) throw new Error(`--only takes ${Object.keys(parts).join(", ")}`);
  await parts[name]().finally(cleanup);
}
