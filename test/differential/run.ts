/** npm run differential -- [--seeds 500] [--from 0] [--seed N] [--steps 150] [--daring 0.2] [--moves] */

import { parseArgs } from "node:util";
import { cleanup } from "../support/index.ts";
import { compareSeeds } from "./compare.ts";

const option = (value: number) => ({ type: "string", default: String(value) }) as const;
const { values } = parseArgs({
  options: {
    seeds: option(500),
    from: option(0),
    seed: { type: "string", multiple: true },
    steps: option(150),
    daring: option(0.2),
    moves: { type: "boolean", default: false },
  },
});
const seeds =
  values.seed?.map(Number) ??
  Array.from({ length: Number(values.seeds) }, (_, index) => Number(values.from) + index);
try {
  const { differences, ...totals } = await compareSeeds(seeds, {
    steps: Number(values.steps),
    daring: Number(values.daring),
    moves: values.moves,
    onProgress: (programs) => programs % 20 === 0 && console.log(`${programs} programs`),
    onDifference: (transcript) => console.error(`${transcript}\n`),
  });
  console.log({ ...totals, differences: differences.length });
  for (const [race, programs] of Object.entries(totals.raced))
    console.log(`${((100 * programs) / totals.programs).toFixed(1)}% of programs ended in a race of ${race}`);
  const hasMoved = !values.moves || totals.programsMoved >= totals.programs / 2;
  if (!hasMoved) console.error("most programs had no group moved");
  if (differences.length > 0 || !hasMoved) process.exitCode = 1;
} finally {
  await cleanup();
}
