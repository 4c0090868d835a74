/** npm run differential -- [--seeds 500] [--from 0] [--steps 150] */

import { parseArgs } from "node:util";
import { cleanup } from "../support/index.ts";
import { compareSeeds } from "./compare.ts";

const option = (value: number) => ({ type: "string", default: String(value) }) as const;
const { values } = parseArgs({ options: { seeds: option(500), from: option(0), steps: option(150) } });
try {
  const { differences, ...totals } = await compareSeeds(
    Number(values.from),
    Number(values.seeds),
    Number(values.steps),
  );
  for (const difference of differences) console.error(`${difference}\n`);
  console.log({ ...totals, differences: differences.length });
  if (differences.length > 0) process.exitCode = 1;
} finally {
  await cleanup();
}
