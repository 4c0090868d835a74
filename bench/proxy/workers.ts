/** What a second worker buys, when the workers are what is short of CPU. */

import { startNode, startWarren, until } from "../../test/support/index.ts";
import { declareQueues, Stream, USUAL } from "./loads.ts";
import { interleave, printTable, ratio, spread } from "./report.ts";
import { capToQuarterCore } from "./rig.ts";

const QUEUES = ["one", "two", "three", "four"];

export async function twoWorkers(rounds: number, durationMs: number) {
  const node = await startNode();
  const capped = async (workers: number) => {
    const warren = await startWarren({ nodes: [node], workers });
    const ready = () => warren.logs.filter(({ msg }) => msg === "worker ready").map(({ pid }) => pid);
    const pids = workers === 1 ? [warren.pid] : await until(() => ready().length === workers && ready());
    await declareQueues(warren, QUEUES);
    return async () => {
      const stream = await Stream.open(warren, { ...USUAL, queues: QUEUES, pairs: QUEUES.length });
      const lift = capToQuarterCore(pids);
      const result = await stream.measure(durationMs, { workers: pids }).finally(lift);
      await stream.close();
      if (process.env.DBG) console.log(workers, JSON.stringify(result));
      return result;
    };
  };
  const { one, two } = await interleave(rounds, { one: await capped(1), two: await capped(2) });
  printTable("Messages a second, each worker capped at a quarter of a core", [
    ["1 worker", "2 workers", "2 ÷ 1"],
    [spread(one.rate), spread(two.rate), ratio(two.rate, one.rate)],
  ]);
}
