/** `basic.get`, one at a time, as a polling client sends it. */

import { fileURLToPath } from "node:url";
import { encodeMethod } from "../../src/amqp/methods.ts";
import { run } from "../../src/dev/child.ts";
import { ADMIN, startNodes, startWarren } from "../../test/support/index.ts";
import { obtainPika } from "../../test/support/pika.ts";
import { Connection, publishFrames, type Target } from "./connection.ts";
import { declareQueues } from "./loads.ts";
import { interleave, printTable, ratio, spread } from "./report.ts";
import { makeCertificate, startHaproxy } from "./rig.ts";

const QUEUE = "polled";
const BATCH = 1000;
const PIKA_POLLER = fileURLToPath(new URL("pika_poller.py", import.meta.url));

/** Gets a second, each acked. The time that it takes to fill the queue is left out. */
async function poll(target: Target, hasMessages: boolean, durationMs: number) {
  const connection = await Connection.open(target);
  await connection.openChannel(1, true);
  let [gets, elapsedMs] = [0, 0];
  for (; elapsedMs < durationMs; gets += BATCH) {
    if (hasMessages) {
      connection.write(Buffer.concat(Array(BATCH).fill(publishFrames(1, QUEUE, 1024))));
      await new Promise<void>((resolve) => {
        connection.onConfirm = (_, tag) => tag === gets + BATCH && resolve();
      });
    }
    const startMs = performance.now();
    for (let count = 0; count < BATCH; count++) {
      const reply = await connection.call(1, { name: "basic.get", ticket: 0, queue: QUEUE, noAck: false });
      if ((reply.name === "basic.get-ok") !== hasMessages) throw new Error(`unexpected ${reply.name}`);
      if (reply.name === "basic.get-ok")
        connection.write(
          encodeMethod(1, { name: "basic.ack", deliveryTag: reply.deliveryTag, multiple: false }),
        );
    }
    elapsedMs += performance.now() - startMs;
  }
  await connection.close();
  return { rate: (gets * 1000) / elapsedMs };
}

async function pollWithPika({ port }: Target, hasMessages: boolean, durationMs: number) {
  const { python, env } = await obtainPika();
  const url = `amqp://${ADMIN.username}:${ADMIN.password}@127.0.0.1:${port}`;
  const args = [url, QUEUE, hasMessages, durationMs / 1000].map(String);
  return { rate: Number(await run([python, PIKA_POLLER, ...args], { env })) };
}

export async function polling(rounds: number, durationMs: number) {
  const nodes = await startNodes(3);
  const haproxy = await startHaproxy(nodes[0].port, (await makeCertificate()).both);
  const warren = await startWarren({ nodes });
  await declareQueues(warren, [QUEUE]);
  const rows = [["Client", "Queue", "Direct", "HAProxy", "Warren", "Warren ÷ HAProxy"]];
  const measure = async (label: string, hasMessages: boolean) => {
    for (const [client, load] of Object.entries({ pika: pollWithPika, "The generator": poll })) {
      const through = (target: Target) => () => load(target, hasMessages, durationMs / 2);
      const samples = await interleave(rounds, {
        Direct: through({ port: nodes[0].port }),
        HAProxy: through(haproxy),
        Warren: through(warren),
      });
      const rates = Object.values(samples).map(({ rate }) => spread(rate));
      rows.push([client, label, ...rates, ratio(samples.Warren.rate, samples.HAProxy.rate)]);
    }
  };
  await measure("Holds 1 KiB messages", true);
  await measure("Empty", false);
  await startWarren({ nodes });
  await measure("Holds 1 KiB messages, with a second proxy", true);
  await measure("Empty, with a second proxy", false);
  printTable("basic.get and ack, one at a time: gets a second", rows);
}
