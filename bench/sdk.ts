/**
 * `npm run bench:sdk -- [--messages 20000] [--rounds 5]`: the SDK against raw amqplib, on one RabbitMQ.
 * A message is a persistent 1 KiB JSON body: published, confirmed, delivered, parsed and acked.
 */

import { parseArgs } from "node:util";
import amqp from "amqplib";
import type * as Sdk from "../src/sdk/index.ts";
import { redisServer } from "../test/sdk/support.ts";
import { cleanup, startNode } from "../test/support/index.ts";
import { median } from "./proxy/report.ts";

const TARGET_RATIO = 0.9;
const REDIS_TARGET_RATIO = 0.75;
const STALL_MS = 10_000;
const UNCONFIRMED = 500;
const PREFETCH = 500;
const BODY = { id: 7, text: "x".repeat(1006) };

// The build, as users run it: tsx adds a call to every closure that it compiles.
const { connect }: typeof Sdk = await import(new URL("../dist/sdk/index.js", import.meta.url).href);

const { values } = parseArgs({
  options: { messages: { type: "string", default: "20000" }, rounds: { type: "string", default: "5" } },
});
const [messages, rounds] = [Number(values.messages), Number(values.rounds)];
if (![messages, rounds].every((count) => Number.isInteger(count) && count > 0)) {
  throw new Error("--messages and --rounds take whole numbers");
}

interface Subject {
  send(): Promise<unknown>;
  close(): Promise<unknown>;
}
type Open = (queue: string, onAcked: () => void) => Promise<Subject>;

const raw =
  (url: string, noDelay: boolean): Open =>
  async (queue, onAcked) => {
    const connections = [await amqp.connect(url, { noDelay }), await amqp.connect(url, { noDelay })];
    const sending = await connections[0].createConfirmChannel();
    const consuming = await connections[1].createChannel();
    await consuming.assertQueue(queue);
    await consuming.prefetch(PREFETCH);
    await consuming.consume(queue, (message) => {
      JSON.parse(message!.content.toString());
      consuming.ack(message!);
      onAcked();
    });
    return {
      send: () =>
        new Promise((resolve, reject) => {
          const content = Buffer.from(JSON.stringify(BODY));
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
  async (queue, onAcked) => {
    const mq = await connect(options);
    mq.on("outcome", ({ type }) => type === "handled" && onAcked());
    await mq.consumeMessage(queue, () => {}, { concurrency: PREFETCH / 2, prefetch: PREFETCH });
    return { send: () => mq.sendMessage(queue, BODY), close: () => mq.close() };
  };

async function measure(open: Open, count: number) {
  let acked = 0;
  let finish!: () => void;
  const finished = new Promise<void>((resolve) => (finish = resolve));
  const subject = await open("bench", () => ++acked === count && finish());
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
  await Promise.all([finished, ...Array.from({ length: UNCONFIRMED }, sender)]);
  clearInterval(watchdog);
  const rate = (1000 * count) / (performance.now() - startMs);
  const { user, system } = process.cpuUsage(startCpu);
  await subject.close();
  return { rate, cpuUs: (user + system) / count };
}

try {
  const [{ url }, redis] = await Promise.all([startNode("a", { management: false }), redisServer()]);
  const subjects: Record<string, Open> = {
    amqplib: raw(url, false),
    "amqplib, noDelay": raw(url, true),
    SDK: sdk({ url }),
    "SDK with Redis": sdk({ url, dedup: { redis: redis.url } }),
  };
  const entries = Object.entries(subjects).map(([name, open]) => ({
    name,
    open,
    runs: [] as { rate: number; cpuUs: number }[],
  }));
  for (const { open } of entries) await measure(open, Math.min(messages, 5000));
  // In turns, so that a change in the machine's load falls on all alike.
  for (let round = 0; round < rounds; round++) {
    for (const { name, open, runs } of entries) {
      const run = await measure(open, messages);
      runs.push(run);
      console.error(`round ${round + 1}, ${name}: ${Math.round(run.rate)} messages/s`);
    }
  }
  const rates = entries.map(({ runs }) => median(runs.map(({ rate }) => rate)));
  const best = Math.max(rates[0], rates[1]);
  const rows = entries.map(({ name, runs }, index) => [
    name,
    {
      "messages/s": Math.round(rates[index]),
      slowest: Math.round(Math.min(...runs.map(({ rate }) => rate))),
      fastest: Math.round(Math.max(...runs.map(({ rate }) => rate))),
      "to the better amqplib": Number((rates[index] / best).toFixed(2)),
      "client CPU µs": Math.round(median(runs.map(({ cpuUs }) => cpuUs))),
    },
  ]);
  console.table(Object.fromEntries(rows));
  if (rates[2] / best < TARGET_RATIO || rates[3] / best < REDIS_TARGET_RATIO) process.exitCode = 1;
} finally {
  await cleanup();
}
