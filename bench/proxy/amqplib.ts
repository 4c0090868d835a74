/** Pairs of real amqplib clients, as an application would write them. */

import { setTimeout as sleep } from "node:timers/promises";
import { connect } from "amqplib";
import { ADMIN } from "../../src/dev/rabbit.ts";
import { until } from "../../test/support/until.ts";
import type { Target } from "./connection.ts";
import { cpuUs, type Shape } from "./loads.ts";

/** Messages a second, and microseconds of the proxy's CPU for each. */
export async function amqplibOnce({ port }: Target, shape: Shape, durationMs: number, proxy: number[]) {
  const url = `amqp://${ADMIN.username}:${ADMIN.password}@127.0.0.1:${port}`;
  const [queue] = shape.queues;
  const body = Buffer.alloc(shape.sizeBytes, 120);
  const connections = [await connect(url, { noDelay: true }), await connect(url, { noDelay: true })];
  const [publisher, consumer] = [
    await connections[0].createConfirmChannel(),
    await connections[1].createChannel(),
  ];
  let [sent, confirmed, delivered, running] = [0, 0, 0, true];
  const onConfirm = (error: unknown) => {
    if (error) throw error;
    confirmed++;
    pump();
  };
  const pump = () => {
    const { unconfirmed, prefetch } = shape;
    for (; running && sent - confirmed < unconfirmed && sent - delivered < 2 * unconfirmed + prefetch; sent++)
      publisher.sendToQueue(queue, body, { persistent: true }, onConfirm);
  };
  await consumer.prefetch(shape.prefetch);
  await consumer.consume(queue, (message) => {
    consumer.ack(message!);
    delivered++;
    pump();
  });

  pump();
  await sleep(durationMs / 5);
  const [startMs, before, cpuBefore] = [performance.now(), delivered, cpuUs(proxy)];
  await sleep(durationMs);
  const count = delivered - before;
  const result = {
    rate: (count * 1000) / (performance.now() - startMs),
    proxy: (cpuUs(proxy) - cpuBefore) / count,
  };
  running = false;
  await until(() => confirmed === sent && delivered === sent, { intervalMs: 5 });
  // Closing the connection first could overtake the last acks.
  await consumer.close();
  await Promise.all(connections.map((connection) => connection.close()));
  return result;
}
