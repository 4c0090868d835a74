/**
 * `npm run bench:sdk -- [--rounds 5] [--records]`: the SDK against plain amqplib, on one RabbitMQ.
 * A message is a persistent JSON body: published, confirmed, delivered, parsed and acked. It holds one long
 * string, or with `--records` many small objects. The run fails if the SDK takes over 1.2 times the CPU.
 */

import { parseArgs } from "node:util";
import amqp from "amqplib";
import type * as Sdk from "../src/sdk/index.ts";
import { KiB, MiB } from "../src/support/units.ts";
import { redisServer } from "../test/sdk/support.ts";
import { cleanup, startNode } from "../test/support/index.ts";
import { median } from "./proxy/report.ts";

const TARGET_CPU_RATIO = 1.2;
const STALL_MS = 10_000;
/** `window` is both the sends under way and the prefetch. */
const LOADS = [
  { name: "100 B", sizeBytes: 100, messages: 20_000, window: 500 },
  { name: "1 KiB", sizeBytes: KiB, messages: 20_000, window: 500 },
  { name: "64 KiB", sizeBytes: 64 * KiB, messages: 2000, window: 100 },
  { name: "1 MiB", sizeBytes: MiB, messages: 150, window: 10 },
];

// The build, as users run it: tsx adds a call to every closure that it compiles.
const { connect }: typeof Sdk = await import(new URL("../dist/sdk/index.js", import.meta.url).href);

const { values } = parseArgs({
  options: { rounds: { type: "string", default: "5" }, records: { type: "boolean" } },
});
const rounds = Number(values.rounds);
if (!(Number.isInteger(rounds) && rounds > 0)) throw new Error("--rounds takes a whole number");

function bodyOf(sizeBytes: number) {
  if (!values.records) return { id: 7, text: "x".repeat(sizeBytes - 18) };
  const record = (n: number) => ({ id: 100_000 + n, name: "green tea", price: 12.5 });
  return Array.from({ length: Math.round(sizeBytes / 46) }, (_, n) => record(n));
}

interface Subject {
  send(): Promise<unknown>;
  close(): Promise<unknown>;
}
type Open = (body: unknown, window: number, onAcked: () => void) => Promise<Subject>;
const queue = "bench";

const raw =
  (url: string): Open =>
  async (body, window, onAcked) => {
    const connections = await Promise.all([0, 1].map(() => amqp.connect(url, { noDelay: true })));
    const sending = await connections[0].createConfirmChannel();
    const consuming = await connections[1].createChannel();
    await consuming.assertQueue(queue);
    await consuming.prefetch(window);
    await consuming.consume(queue, (message) => {
      JSON.parse(message!.content.toString());
      consuming.ack(message!);
      onAcked();
    });
    return {
      send: () =>
        new Promise((resolve, reject) => {
          const content = Buffer.from(JSON.stringify(body));
          sending.sendToQueue(queue, content, { persistent: true }, (error) =>
            error ? reject(error) : resolve(null),
          );
        }),
      close: () =>
        consuming.close().then(() => Promise.all(connections.map((connection) => connection.close()))),
    };
  };

const sdk =
  (options: Sdk.ConnectOptions): Open =>
  async (body, window, onAcked) => {
    const mq = await connect(options);
    mq.on("outcome", ({ type }) => type === "handled" && onAcked());
    await mq.consumeMessage(queue, () => {}, { concurrency: window / 2, prefetch: window });
    return { send: () => mq.sendMessage(queue, body), close: () => mq.close() };
  };

async function measure(open: Open, { sizeBytes, messages: count, window }: (typeof LOADS)[number]) {
  let acked = 0;
  let finish!: () => void;
  const finished = new Promise<void>((resolve) => (finish = resolve));
  const subject = await open(bodyOf(sizeBytes), window, () => ++acked === count && finish());
  const startMs = performance.now();
  const startCpu = process.cpuUsage();
  let sent = 0;
  const sender = async () => {
    while (sent++ < count) await subject.send();
  };
  let ackedBefore = -1;
  const watchdog = setInterval(() => {
    if (acked === ackedBefore) throw new Error(`stalled with ${sent} sent and ${acked} acked`);
    ackedBefore = acked;
  }, STALL_MS);
  await Promise.all([finished, ...Array.from({ length: window }, sender)]);
  clearInterval(watchdog);
  const rate = (1000 * count) / (performance.now() - startMs);
  const { user, system } = process.cpuUsage(startCpu);
  await subject.close();
  return { rate, cpuUs: (user + system) / count };
}

try {
  const [{ url }, redis] = await Promise.all([startNode("a", { management: false }), redisServer()]);
  const subjects = [raw(url), sdk({ url }), sdk({ url, dedup: { redis: redis.url } })];
  const rows: Record<string, object> = {};
  for (const load of LOADS) {
    const runs = subjects.map(() => [] as { rate: number; cpuUs: number }[]);
    // In turns, so that a change in the machine's load falls on all alike. The first round warms up.
    for (let round = 0; round <= rounds; round++) {
      for (const [index, open] of subjects.entries()) {
        const run = await measure(open, load);
        if (round > 0) runs[index].push(run);
      }
    }
    const [plain, own, shared] = runs.map((some) => median(some.map(({ cpuUs }) => cpuUs)));
    const [plainRate, ownRate] = runs.map((some) => median(some.map(({ rate }) => rate)));
    const ratio = (value: number) => Number(value.toFixed(2));
    rows[load.name] = {
      "amqplib CPU µs": Math.round(plain),
      "SDK CPU µs": Math.round(own),
      "CPU ratio": ratio(own / plain),
      "with Redis": ratio(shared / plain),
      "rate ratio": ratio(ownRate / plainRate),
    };
    if (own / plain > TARGET_CPU_RATIO) process.exitCode = 1;
  }
  console.table(rows);
} finally {
  await cleanup();
}
