/** What a second worker buys, when the workers are what is short of CPU. */

import { startNode, startWarren, until } from "../../test/support/index.ts";
import { declareQueues, Stream, streamOnce, USUAL } from "./loads.ts";
import { interleave, printTable, ratio, spread } from "./report.ts";
import { capToPartOfCore } from "./rig.ts";

const QUEUES = ["one", "two"];
/** Far less than a quarter of a core lets one worker carry all that a small machine's broker can. */
const PARTS = [4, 24];
/** Messages that cost the broker least. */
const SHAPE = {
  ...USUAL,
  sizeBytes: 100,
  persistent: false,
  queues: QUEUES,
  pairs: 4,
  unconfirmed: 2000,
  prefetch: 1000,
};

export async function twoWorkers(rounds: number, durationMs: number) {
  const node = await startNode();
  const start = async (workers: number) => {
    const warren = await startWarren({ nodes: [node], workers });
    const ready = () => warren.logs.filter(({ msg }) => msg === "worker ready").map(({ pid }) => pid);
    const pids = workers === 1 ? [warren.pid] : await until(() => ready().length === workers && ready());
    await declareQueues(warren, QUEUES);
    // Under the cap, the compiler would take all the rounds to warm up.
    await streamOnce(warren, SHAPE, 2 * durationMs, {});
    return (parts: number) => async () => {
      const stream = await Stream.open(warren, SHAPE);
      const lift = capToPartOfCore(pids, parts);
      const result = await stream.measure(durationMs, { workers: pids }).finally(lift);
      await stream.close();
      return { ...result, busyPercent: (result.rate * result.workers * parts) / pids.length / 1e4 };
    };
  };
  const [single, double] = [await start(1), await start(2)];
  const rows = [
    ["Cap of each", "1 worker", "2 workers", "2 ÷ 1", "% of the cap that 1 uses", "and that 2 use"],
  ];
  for (const parts of PARTS) {
    const { one, two } = await interleave(rounds, { one: single(parts), two: double(parts) });
    const rates = [spread(one.rate), spread(two.rate), ratio(two.rate, one.rate)];
    rows.push([`1/${parts} core`, ...rates, spread(one.busyPercent), spread(two.busyPercent)]);
  }
  printTable("Messages a second through capped workers", rows);
}
