/** A broker whose quorum queue takes over 250 ms to give its counts answers that it has nothing. */

import { expect, test } from "vitest";
import { countOverAmqp } from "../../src/fleet/rabbit/depths.ts";
import { ADMIN, Broker } from "../fleet-simulation/broker.ts";
import { connect, Path } from "../fleet-simulation/network.ts";
import { Process, Timeline } from "../fleet-simulation/timeline.ts";

async function count(messages: number, timeouts: number, lateMs = 0) {
  const timeline = new Timeline(1, false);
  const broker = new Broker(timeline, "a", { enqueued() {}, handedOut() {} });
  broker.declareQueue("q", true, false);
  const empty = Buffer.alloc(0);
  for (let left = messages; left > 0; left--)
    broker.route({ exchange: "", routingKey: "q", properties: empty, body: empty });
  broker.isSlowToCount = () => timeouts-- > 0;
  const [process, path] = [new Process(timeline), Object.assign(new Path(timeline), { lateMs })];
  const host = {
    clock: process.clock,
    connect: (_, __, peer) => connect(path, process, peer, broker, false),
  };
  const counting = countOverAmqp({ host, node: ADMIN } as any, "/", ["q"]);
  await timeline.play(counting.catch(() => {}));
  return (await counting).get("q")!.ready;
}

test("a queue that is slow to answer is asked again, and is never taken for empty", async () => {
  expect(await count(3, 2)).toBe(3);
  expect(await count(3, 2, 1500)).toBe(3);
  await expect(count(3, Infinity)).rejects.toThrow('queue "q" is too slow to answer');
});

test("an empty queue on a distant node is seen to be empty", async () => {
  expect(await count(0, 0, 1500)).toBe(0);
});
