/** The loads that applications have, through HAProxy and through Warren with and without its read pacer. */

import { startNodes, startWarren } from "../../test/support/index.ts";
import { amqplibOnce } from "./amqplib.ts";
import type { Target } from "./connection.ts";
import { declareQueues, streamOnce, USUAL } from "./loads.ts";
import { interleave, printTable, ratio, spread } from "./report.ts";
import { makeCertificate, startHaproxy } from "./rig.ts";

const QUEUE = "ordinary";
const NO_PACER = new URL("no-pacer.js", import.meta.url).href;
const LOADS = {
  "One pair": {},
  "One pair of amqplib clients": {},
  "20 pairs": { pairs: 20 },
  "20 pairs that wait for each confirm": { pairs: 20, unconfirmed: 1 },
  "One pair, 64 KiB": { sizeBytes: 64 * 1024, unconfirmed: 100, prefetch: 100 },
  "One pair, 1 MiB": { sizeBytes: 1024 * 1024, unconfirmed: 8, prefetch: 8 },
};

export async function ordinaryLoads(rounds: number, durationMs: number) {
  const nodes = await startNodes(3);
  const haproxy = await startHaproxy(nodes[0].port, (await makeCertificate()).both);
  const warren = await startWarren({ nodes });
  const unpaced = await startWarren({ nodes }, { nodeArgs: ["--import", NO_PACER] });
  await declareQueues(warren, [QUEUE]);

  const rates = [["Load", "Direct", "Warren", "÷ direct", "÷ HAProxy", "÷ Warren with no pacer"]];
  const cpus = [["Load", "HAProxy", "Warren", "÷ HAProxy", "÷ Warren with no pacer"]];
  for (const [label, load] of Object.entries(LOADS)) {
    const shape = { ...USUAL, queues: [QUEUE], ...load };
    const through = (target: Target, proxy: number[]) => () =>
      label.includes("amqplib")
        ? amqplibOnce(target, shape, durationMs, proxy)
        : streamOnce(target, shape, durationMs, { proxy });
    const { direct, theirs, ours, plain } = await interleave(rounds, {
      direct: through({ port: nodes[0].port }, []),
      theirs: through(haproxy, [haproxy.pid]),
      ours: through(warren, [warren.pid]),
      plain: through(unpaced, [unpaced.pid]),
    });
    const against = (measure: string, ...others: (typeof ours)[]) => [
      spread(others[0][measure]),
      spread(ours[measure]),
      ...others.map((other) => ratio(ours[measure], other[measure])),
    ];
    rates.push([label, ...against("rate", direct, theirs, plain)]);
    cpus.push([label, ...against("proxy", theirs, plain)]);
    console.error(
      `${label}: CPU ${cpus.at(-1)!.slice(1).join(" | ")}; rate ${rates.at(-1)!.slice(1).join(" | ")}`,
    );
  }
  printTable("Ordinary loads: messages a second", rates);
  printTable("Ordinary loads: CPU per message, µs", cpus);
}
