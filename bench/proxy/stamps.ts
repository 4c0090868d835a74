/** What suppressing duplicates costs a healthy fleet: two proxies that differ only in that. */

import { startNodes, startWarren, type Warren } from "../../test/support/index.ts";
import { declareQueues, streamOnce, USUAL } from "./loads.ts";
import { interleave, printTable, ratio, spread } from "./report.ts";

const QUEUE = "stamped";

export async function stamps(rounds: number, durationMs: number) {
  const nodes = await startNodes(3);
  const [on, off] = [await startWarren({ nodes }), await startWarren({ nodes, duplicates: "deliver" })];
  await declareQueues(on, [QUEUE]);
  const rows = [
    ["Message", "CPU without, µs", "CPU with, µs", "CPU, with ÷ without", "Rate, with ÷ without"],
  ];
  for (const [label, sizeBytes] of Object.entries({ "100 B": 100, "1 KiB": 1024 })) {
    const through = (warren: Warren) => () =>
      streamOnce(warren, { ...USUAL, queues: [QUEUE], sizeBytes }, durationMs, { proxy: [warren.pid] });
    const samples = await interleave(rounds, { on: through(on), off: through(off) });
    const ratios = ["proxy", "rate"].map((measure) => ratio(samples.on[measure], samples.off[measure]));
    rows.push([label, spread(samples.off.proxy), spread(samples.on.proxy), ...ratios]);
  }
  printTable("Suppressing duplicates", rows);
}
