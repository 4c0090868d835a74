/**
 * `npm run bench:worker`: how fast the worker empties a full queue, against the least that could do the job.
 * Every contender is its own process on the same broker. The rate is taken from the moment when a tenth of
 * the messages have left the queue, so start-up does not count, until nine tenths have or five seconds pass.
 */

import { cpus } from "node:os";
import { setTimeout as sleep } from "node:timers/promises";
import { fileURLToPath } from "node:url";
import { parseArgs } from "node:util";
import amqp from "amqplib";
import { Child, run } from "../src/dev/child.ts";
import { obtainProgram } from "../src/dev/debian-packages.ts";
import { cleanup } from "../test/support/cleanup.ts";
import { startNode } from "../test/support/nodes.ts";
import { CLI } from "../test/support/warren.ts";

const { values } = parseArgs({ options: { rounds: { type: "string", default: "3" } } });
const ROUNDS = Number(values.rounds);
if (!Number.isInteger(ROUNDS) || ROUNDS < 1) throw new Error("--rounds takes a whole number above 0");
const BOLT_MESSAGES = 40_000;
const EXEC_MESSAGES = 1500;
const BODY = Buffer.from("x".repeat(100));
const WINDOW_MS = 5000;
const RUN_TIMEOUT_MS = 120_000;
const HANDLER = "/bin/cat";

const BOLT = `
  const send = (frame) => process.stdout.write(JSON.stringify(frame) + "\\nend\\n");
  require("node:readline").createInterface({ input: process.stdin }).on("line", (line) => {
    if (line === "end") return;
    const { pidDir, stream, id } = JSON.parse(line);
    send(pidDir ? { pid: process.pid } : stream === "__heartbeat" ? { command: "sync" } : { command: "ack", id });
  });`;

/** With the worker's default of 32 tuples in hand. */
const SDK = `
  import(${JSON.stringify(fileURLToPath(new URL("../dist/sdk/index.js", import.meta.url)))}).then(async ({ connect }) => {
    const client = await connect({ url: process.argv[1] });
    await client.consumeMessage(process.argv[2], () => {}, { concurrency: 32 });
  });`;

/** No broker: it only starts the handler, feeds it and reads it. */
const SPAWN_LOOP = `(async () => {
  const startMs = performance.now();
  let count = 0;
  for (; count < ${EXEC_MESSAGES} && performance.now() - startMs < ${WINDOW_MS}; count++) {
    const child = require("node:child_process").spawn("${HANDLER}");
    child.stdin.end("${BODY.toString()}");
    child.stdout.resume();
    child.stderr.resume();
    await new Promise((resolve) => child.on("close", resolve));
  }
  console.log(count * 1000 / (performance.now() - startMs));
})()`;

const amqpConsume = await obtainProgram("amqp-consume", ["amqp-tools"]);
const { url } = await startNode("a", { management: false });
const connection = await amqp.connect(url);
const channel = await connection.createConfirmChannel();
let queues = 0;

async function drainRate(total: number, command: (queue: string) => string[], env = {}): Promise<number> {
  const { queue } = await channel.assertQueue(`bench-${++queues}`);
  for (let sent = 1; sent <= total; sent++) {
    channel.sendToQueue(queue, BODY, { persistent: true, messageId: `${queue}-${sent}` });
    if (sent % 1000 === 0 || sent === total) await channel.waitForConfirms();
  }
  const child = new Child(command(queue), { env: { ...process.env, ...env } });
  const deadlineMs = performance.now() + RUN_TIMEOUT_MS;
  const reach = async (share: number, untilMs = Infinity) => {
    while (child.running && performance.now() < deadlineMs) {
      const { messageCount } = await channel.checkQueue(queue);
      const atMs = performance.now();
      if (messageCount <= share * total || atMs > untilMs) return { messageCount, atMs };
      await sleep(25);
    }
    throw new Error(`the queue was not emptied:\n${child.output}`);
  };
  const from = await reach(0.9);
  const to = await reach(0.1, from.atMs + WINDOW_MS);
  await child.stop(10_000);
  if (/"level":"(warn|error)"/.test(child.output)) throw new Error(`a handler failed:\n${child.output}`);
  await channel.deleteQueue(queue);
  return (1000 * (from.messageCount - to.messageCount)) / (to.atMs - from.atMs);
}

const node = process.execPath;
const worker = (queue: string, ...args: string[]) => [node, CLI, "worker", queue, "--url", url, ...args];
const contenders = {
  "SDK alone": () => drainRate(BOLT_MESSAGES, (queue) => [node, "-e", SDK, url, queue]),
  multilang: () =>
    drainRate(BOLT_MESSAGES, (queue) => worker(queue, "--protocol", "multilang", "--", node, "-e", BOLT)),
  "spawn loop": async () => Number(await run([node, "-e", SPAWN_LOOP])),
  exec: () => drainRate(EXEC_MESSAGES, (queue) => worker(queue, "--", HANDLER)),
  "amqp-consume": () =>
    drainRate(
      EXEC_MESSAGES,
      (queue) => [amqpConsume.path, "--url", url, "--queue", queue, "--prefetch-count", "2", HANDLER],
      amqpConsume.env,
    ),
};
type Name = keyof typeof contenders;

try {
  console.log(`${cpus().length} cores, ${process.arch}, Node ${process.version}; messages a second`);
  const rounds: Record<Name, number>[] = [];
  while (rounds.length < ROUNDS) {
    const rates = {} as Record<Name, number>;
    for (const name of Object.keys(contenders) as Name[]) rates[name] = Math.round(await contenders[name]());
    rounds.push(rates);
  }
  console.table(rounds);

  const median = (of: (rates: Record<Name, number>) => number) =>
    rounds.map(of).sort((a, b) => a - b)[Math.floor(ROUNDS / 2)];
  const report = (what: string, figure: number, target?: number) => {
    const verdict = target === undefined ? "" : ` (target ${target}: ${figure >= target ? "met" : "MISSED"})`;
    console.log(`${what}: ${Number(figure.toFixed(2))}${verdict}`);
    if (target !== undefined && figure < target) process.exitCode = 1;
  };
  const ratio = (a: Name, b: Name) => median((rates) => rates[a] / rates[b]);
  report(
    "multilang",
    median((rates) => rates.multilang),
    5000,
  );
  report("multilang / SDK alone", ratio("multilang", "SDK alone"));
  report("exec / spawn loop", ratio("exec", "spawn loop"), 0.7);
  report("exec / amqp-consume", ratio("exec", "amqp-consume"));
} finally {
  await connection.close();
  await cleanup();
}
