/** npm run simulate:fleet -- [--handovers | --brokers] [--seeds 20000] [--from 0], or --seed N for one failure's whole transcript. */

import { setImmediate } from "node:timers/promises";
import { parseArgs } from "node:util";
import { simulateBrokerDrain } from "./broker-drain.ts";
import { simulateHandovers } from "./handovers.ts";
import { simulate } from "./simulation.ts";
import { Tally } from "./tally.ts";

const { values } = parseArgs({
  options: {
    seeds: { type: "string", default: "20000" },
    from: { type: "string", default: "0" },
    handovers: { type: "boolean" },
    brokers: { type: "boolean" },
    seed: { type: "string" },
  },
});
const run = values.brokers ? simulateBrokerDrain : values.handovers ? simulateHandovers : simulate;
const first = Number(values.seed ?? values.from);
const count = values.seed ? 1 : Number(values.seeds);
const tally = new Tally();
let [failed, isStopped] = [0, false];
// A run that is cut short still gives its figures.
for (const signal of ["SIGINT", "SIGTERM"]) process.once(signal, () => (isStopped = true));
for (let seed = first; seed < first + count; seed++) {
  await setImmediate();
  if (isStopped) break;
  try {
    tally.add(await run(seed, values.seed ? Infinity : 0));
  } catch (error) {
    console.error((error as Error).message);
    failed++;
  }
}
console.log(`${tally.runs} of ${tally.runs + failed} seeds from ${first} ran clean`, tally.totals);
console.log(["Excuses, with the clean seeds that needed each:", ...tally.shares()].join("\n"));
if (tally.needsOperatorTooOften) console.error("too many seeds needed `warren adopt` or `warren promote`");
process.exitCode = isStopped || failed > 0 || tally.needsOperatorTooOften ? 1 : 0;
