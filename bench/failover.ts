/** Kills and restarts the home under load, and reports what the client noticed. It exits with 1 if a promise is broken. */

import { parseArgs } from "node:util";
import { BODY_BYTES, CLIENTS, WINDOW, failOver } from "../test/proxy/failover.ts";
import { cleanup, startNodes, startWarren } from "../test/support/index.ts";

const LONGEST_GAP_MS = 250;
const QUEUES = { default: "plain", "by-message": "spread" };
const USAGE =
  "npm run bench:failover -- [--messages 100000] [--client amqplib|pika] [--placement default|by-message]";

const { values } = parseArgs({
  options: {
    messages: { type: "string", default: "100000" },
    client: { type: "string", multiple: true, default: Object.keys(CLIENTS) },
    placement: { type: "string", multiple: true, default: Object.keys(QUEUES) },
  },
});
const count = Number(values.messages);
const isKnown = (names: string[], known: object) => names.every((name) => Object.hasOwn(known, name));
if (!(count >= WINDOW) || !isKnown(values.client, CLIENTS) || !isKnown(values.placement, QUEUES)) {
  console.error(`usage: ${USAGE}`);
  process.exit(1);
}

console.log(
  `Three local nodes. At least ${count} persistent messages of ${BODY_BYTES} bytes, ${WINDOW} unconfirmed at most.\n` +
    "The home gets SIGKILL a third of the way in, and publishing goes on until it is up again.",
);
try {
  const nodes = await startNodes(3);
  const warren = await startWarren({ nodes, spread: [{ routingKey: "spread.*", by: "message" }] });
  for (const client of values.client as (keyof typeof CLIENTS)[]) {
    for (const placement of values.placement) {
      const loads = [{ client, queue: `${QUEUES[placement]}.${client}` }];
      const [run] = await failOver({ warren, nodes, loads, count, outlastReturn: true });
      const kept = run.lost + run.unexplained === 0 && run.longestGapMs <= LONGEST_GAP_MS;
      if (!kept) process.exitCode = 1;
      console.log(`
${client}, ${placement}: ${kept ? "ok" : "FAILED"}
  confirmed            ${run.messages}, of which ${run.lost} lost
  longest confirm gap  ${run.longestGapMs.toFixed(0)} ms (limit ${LONGEST_GAP_MS})
    before the kill    ${run.gapMs.before.toFixed(0)} ms
    at the kill        ${run.gapMs.failover.toFixed(0)} ms
    restart and join   ${run.gapMs.after.toFixed(0)} ms
  slowest confirm      ${run.slowestConfirmMs.toFixed(0)} ms
  replayed publishes   ${run.replayedPublishes} duplicates, of ${run.unconfirmedAtKill} unconfirmed at the kill
  forgotten acks       ${run.forgottenAcks} duplicates
  other duplicates     ${run.unexplained}`);
    }
  }
} finally {
  await cleanup();
}
