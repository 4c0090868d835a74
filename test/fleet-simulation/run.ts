/** npm run simulate:fleet -- [--handovers] [--seeds 20000] [--from 0], or --seed N for one failure's whole transcript. */

import { parseArgs } from "node:util";
import { simulateHandovers } from "./handovers.ts";
import { simulate } from "./simulation.ts";
import { Tally } from "./tally.ts";

const { values } = parseArgs({
  options: {
    seeds: { type: "string", default: "20000" },
    from: { type: "string", default: "0" },
    handovers: { type: "boolean" },
    seed: { type: "string" },
  },
});
const run = values.handovers ? simulateHandovers : simulate;
const first = Number(values.seed ?? values.from);
const count = values.seed ? 1 : Number(values.seeds);
const tally = new Tally();
let failed = 0;
for (let seed = first; seed < first + count; seed++) {
  try {
    tally.add(await run(seed, values.seed ? Infinity : 0));
  } catch (error) {
    console.error((error as Error).message);
    failed++;
  }
}
console.log(`${count - failed} of ${count} seeds from ${first} ran clean`, tally.totals);
console.log(["Excuses, with the clean seeds that needed each:", ...tally.shares()].join("\n"));
if (tally.needsOperatorTooOften) console.error("too many seeds needed `warren adopt` or `warren promote`");
process.exitCode = failed > 0 || tally.needsOperatorTooOften ? 1 : 0;
