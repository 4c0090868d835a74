/** npm run simulate -- [--seeds 100000] [--from 0], or --seed N for one failure's whole transcript. */

import { parseArgs } from "node:util";
import { simulate } from "./simulation.ts";
import { EXCUSE } from "./world.ts";

const MOST_FAILURES = 20;
const PROGRESS_EVERY = 1000;

const { values } = parseArgs({
  options: {
    seeds: { type: "string", default: "100000" },
    from: { type: "string", default: "0" },
    seed: { type: "string" },
  },
});
const first = Number(values.seed ?? values.from);
const count = values.seed ? 1 : Number(values.seeds);
const totals: Record<string, number> = {};
const seedsByExcuse: Record<string, number> = {};
let failures = 0;
let ran = 0;
for (; ran < count && failures < MOST_FAILURES; ran++) {
  if (ran > 0 && ran % PROGRESS_EVERY === 0) console.log(`${ran} seeds, ${failures} failed`);
  try {
    const stats = simulate(first + ran, values.seed ? Infinity : undefined);
    for (const [key, count] of Object.entries(stats)) {
      if (key.startsWith(EXCUSE)) seedsByExcuse[key] = (seedsByExcuse[key] ?? 0) + 1;
      else totals[key] = (totals[key] ?? 0) + count;
    }
  } catch (error) {
    console.error((error as Error).message);
    failures++;
    process.exitCode = 1;
  }
}
console.log(`${ran} seeds from ${first}: ${failures === 0 ? "all ran clean" : `${failures} failed`}`, totals);
console.log("Seeds that needed an excuse for a");
for (const [excuse, seeds] of Object.entries(seedsByExcuse).sort(([a], [b]) => a.localeCompare(b)))
  console.log(`${((100 * seeds) / ran).toFixed(3).padStart(8)}%  ${excuse.slice(EXCUSE.length)}`);
