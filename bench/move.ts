/** Carries a backlog with `warren drain --move` under a live publisher. It exits with 1 if a promise is broken. */

import { once } from "node:events";
import { parseArgs } from "node:util";
import { connect } from "amqplib";
import { cleanup, runCli, startNodes, startWarren, until } from "../test/support/index.ts";

const BODY_BYTES = 1024;
const WINDOW = 2000;
const LONGEST_PAUSE_MS = 1000;
const LEAST_SHARE = 0.5;
/** From the second quarter of the move, when the heap has found its size, to the last. */
const MOST_GROWTH_MIB = 32;
/** A count and its answer take time, in which some windows of messages go by. */
const LARGEST_ERROR = 5 * WINDOW;
const MiB = 1024 * 1024;

const { values } = parseArgs({
  options: {
    messages: { type: "string", default: "1000000" },
    direct: { type: "string", default: "200000" },
  },
});
const [count, directCount] = [Number(values.messages), Number(values.direct)];
if (!(count >= WINDOW && directCount >= WINDOW)) {
  console.error("usage: npm run bench:move -- [--messages 1000000] [--direct 200000]");
  process.exit(1);
}

async function channelTo(url: string) {
  const connection = (await connect(url, { noDelay: true })).on("error", () => {});
  const channel = (await connection.createConfirmChannel()).on("error", () => {});
  // A drain waits for every connection that bypasses Warren.
  return Object.assign(channel, { hangUp: () => connection.close() });
}

function numbered(number: number) {
  const body = Buffer.alloc(BODY_BYTES);
  body.writeUInt32BE(number);
  return body;
}

async function fill(url: string, queue: string, messages: number) {
  const channel = await channelTo(url);
  for (let number = 0; number < messages; number++) {
    if (!channel.sendToQueue(queue, numbered(number), { persistent: true })) await once(channel, "drain");
    if (number % (5 * WINDOW) === 0) await channel.waitForConfirms();
  }
  await channel.waitForConfirms();
  await channel.hangUp();
}

/** A consumer on one node that publishes to the other, and acks each message once it is confirmed. */
async function relay(fromUrl: string, toUrl: string, queue: string, messages: number) {
  const [from, to] = [await channelTo(fromUrl), await channelTo(toUrl)];
  await from.prefetch(WINDOW);
  let left = messages;
  const began = performance.now();
  await new Promise<void>((resolve) => {
    void from.consume(queue, (message) =>
      to.sendToQueue(queue, message!.content, { persistent: true }, () => {
        from.ack(message!);
        if (--left === 0) resolve();
      }),
    );
  });
  const rate = messages / ((performance.now() - began) / 1000);
  await Promise.all([from.hangUp(), to.hangUp()]);
  return rate;
}

try {
  const [a, b] = await startNodes(2);
  const warren = await startWarren({ nodes: [a, b], health: { downAfter: "20s" } });
  const setup = await channelTo(warren.url);
  // RabbitMQ 3 keeps any other queue's messages in memory.
  for (const queue of ["direct", "moved"])
    await setup.assertQueue(queue, { arguments: { "x-queue-mode": "lazy" } });
  await fill(a.url, "direct", directCount);
  const directRate = await relay(a.url, b.url, "direct", directCount);
  await setup.deleteQueue("direct");
  await fill(a.url, "moved", count);

  let [sent, longestPauseMs, largestError] = [count, 0, 0];
  const publishing = setInterval(() => {
    const sentAt = performance.now();
    const confirmed = () => (longestPauseMs = Math.max(longestPauseMs, performance.now() - sentAt));
    setup.sendToQueue("moved", numbered(sent++), { persistent: true }, confirmed);
  }, 10);
  const rssMiB = [0, 0, 0, 0];
  const began = performance.now();
  const draining = runCli(["drain", "a", "--move", "--admin", String(warren.adminPort)], {
    timeoutMs: 3_600_000,
  });
  const sample = async () => {
    const { messages, moved, handedOver } = (await warren.nodes())[0].drain ?? {};
    if (!moved) return false;
    const quarter = Math.min(3, Math.floor((4 * moved) / count));
    rssMiB[quarter] = Math.max(rssMiB[quarter], Math.round(warren.rssBytes() / MiB));
    if (!handedOver) largestError = Math.max(largestError, Math.abs(messages + moved - sent));
    return handedOver;
  };
  await until(sample, { timeoutMs: 3_600_000, intervalMs: 200 });
  const rate = count / ((performance.now() - began) / 1000);
  const { code } = await draining;
  clearInterval(publishing);
  await setup.waitForConfirms();

  let [received, misplaced] = [0, 0];
  const reader = await channelTo(b.url);
  const held = (await reader.checkQueue("moved")).messageCount;
  await reader.consume(
    "moved",
    (message) => (misplaced += Number(message!.content.readUInt32BE() !== received++)),
    { noAck: true },
  );
  await until(() => received >= held, { timeoutMs: 3_600_000 });

  const kept =
    code === 0 &&
    held === sent &&
    misplaced === 0 &&
    longestPauseMs <= LONGEST_PAUSE_MS &&
    rate >= LEAST_SHARE * directRate &&
    rssMiB[1] > 0 &&
    Math.max(...rssMiB.slice(2)) - rssMiB[1] <= MOST_GROWTH_MIB &&
    largestError <= LARGEST_ERROR;
  if (!kept) process.exitCode = 1;
  console.log(`${count} persistent messages of ${BODY_BYTES} bytes, and 100 more a second: ${kept ? "ok" : "FAILED"}
  drain --move              ${rate.toFixed(0)} a second
  a direct relay            ${directRate.toFixed(0)} a second, over ${directCount}
  share                     ${(rate / directRate).toFixed(2)} (at least ${LEAST_SHARE})
  slowest confirm           ${longestPauseMs.toFixed(0)} ms (limit ${LONGEST_PAUSE_MS})
  proxy's RSS, by quarter   ${rssMiB.join(", ")} MiB (may grow by ${MOST_GROWTH_MIB} after the second)
  progress was off by       ${largestError} messages at most (limit ${LARGEST_ERROR})
  on the new node           ${held} of ${sent}, ${misplaced} out of place`);
} finally {
  await cleanup();
}
process.exit();
