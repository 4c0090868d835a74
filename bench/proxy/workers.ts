/** What a second worker buys, when the workers are what is short of CPU. */

import { startNode, startWarren, until } from "../../test/support/index.ts";
import { declareQueues, Stream, streamOnce, USUAL } from "./loads.ts";
import { interleave, printTable, ratio, spread } from "./report.ts";
import { capToPartOfCore } from "./rig.ts";

const PARTS = 4;
/**
 * With small messages, a quarter of a core lets one worker carry all that a small machine's broker can. The windows
 * give a worker enough to do for its whole turn.
 */
const LOAD = {
  ...USUAL,
  sizeBytes: 64 * 1024,
  unconfirmed: 100,
  prefetch: 100,
  persistent: false,
  queues: ["one", "two"],
  pairs: 4,
};

export async function twoWorkers(rounds: number, durationMs: number) {
  const node = await startNode();
  const start = async (workers: number) => {
    const warren = await startWarren({ nodes: [node], workers });
    const ready = () => warren.logs.filter(({ msg }) => msg === "worker ready").map(({ pid }) => pid);
    const pids = workers === 1 ? [warren.pid] : await until(() => ready().length === workers && ready());
    await declareQueues(warren, LOAD.queues);
    // Under the cap, the compiler would take all the rounds to warm up.
    await streamOnce(warren, LOAD, 2 * durationMs, {});
    return async () => {
      const stream = await Stream.open(warren, LOAD);
      const lift = capToPartOfCore(pids, PARTS);
      const result = await stream.measure(durationMs, { workers: pids }).finally(lift);
      await stream.close();
      return { ...result, busyPercent: (result.rate * result.workers * PARTS) / pids.length / 1e4 };
    };
  };
  const { one, two } = await interleave(rounds, { one: await start(1), two: await start(2) });
  printTable("64 KiB messages a second, each worker capped at a quarter of a core", [
    ["1 worker", "2 workers", "2 ÷ 1", "% of the cap that 1 uses", "and that 2 use"],
    [
      spread(one.rate),
      spread(two.rate),
      ratio(two.rate, one.rate),
      spread(one.busyPercent),
      spread(two.busyPercent),
    ],
  ]);
}
