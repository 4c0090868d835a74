/** npm run simulate -- [--seeds 100000] [--from 0], or --seed N for one failure's whole transcript. */

import { parseArgs } from "node:util";
import { simulate } from "./simulation.ts";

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
try {
  for (let seed = first; seed < first + count; seed++) {
    const stats = simulate(seed, values.seed ? Infinity : undefined);
    for (const [key, count] of Object.entries(stats)) totals[key] = (totals[key] ?? 0) + count;
  }
  console.log(`${count} seeds from ${first} ran clean`, totals);
} catch (error) {
  console.error((error as Error).message);
  process.exitCode = 1;
}
