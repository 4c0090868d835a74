/** What a second worker buys, when the workers are what is short of CPU. */

import { startNode, startWarren, until } from "../../test/support/index.ts";
import { declareQueues, Stream, streamOnce, USUAL } from "./loads.ts";
import { interleave, printTable, ratio, spread } from "./report.ts";
import { capToPartOfCore } from "./rig.ts";

const QUEUES = ["one", "two"];
const SMALL = { sizeBytes: 100, unconfirmed: 2000, prefetch: 1000 };
const LARGE = { sizeBytes: 64 * 1024, unconfirmed: 25, prefetch: 25 };
/** With small messages, a quarter of a core lets one worker carry all that a small machine's broker can. */
const LOADS = [
  { label: "64 KiB", parts: 4, ...LARGE },
  { label: "64 KiB", parts: 12, ...LARGE },
  { label: "100 B", parts: 48, ...SMALL },
].map((load) => ({ ...USUAL, persistent: false, queues: QUEUES, pairs: 4, ...load }));

export async function twoWorkers(rounds: number, durationMs: number) {
  const node = await startNode();
  const start = async (workers: number) => {
    const warren = await startWarren({ nodes: [node], workers });
    const ready = () => warren.logs.filter(({ msg }) => msg === "worker ready").map(({ pid }) => pid);
    const pids = workers === 1 ? [warren.pid] : await until(() => ready().length === workers && ready());
    await declareQueues(warren, QUEUES);
    // Under the cap, the compiler would take all the rounds to warm up.
    for (const load of LOADS.slice(1)) await streamOnce(warren, load, 2 * durationMs, {});
    return (load: (typeof LOADS)[number]) => async () => {
      const { parts } = load;
      const stream = await Stream.open(warren, load);
      const lift = capToPartOfCore(pids, parts);
      const result = await stream.measure(durationMs, { workers: pids }).finally(lift);
      await stream.close();
      return { ...result, busyPercent: (result.rate * result.workers * parts) / pids.length / 1e4 };
    };
  };
  const [single, double] = [await start(1), await start(2)];
  const rows = [
    [
      "Message",
      "Cap of each",
      "1 worker",
      "2 workers",
      "2 ÷ 1",
      "% of the cap that 1 uses",
      "and that 2 use",
    ],
  ];
  for (const load of LOADS) {
    const { one, two } = await interleave(rounds, { one: single(load), two: double(load) });
    const rates = [spread(one.rate), spread(two.rate), ratio(two.rate, one.rate)];
    rows.push([
      load.label,
      `1/${load.parts} core`,
      ...rates,
      spread(one.busyPercent),
      spread(two.busyPercent),
    ]);
  }
  printTable("Messages a second through capped workers", rows);
}
