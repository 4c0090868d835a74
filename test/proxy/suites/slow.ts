/** Tests that must let time pass, and so pass it together. */

import { setTimeout as sleep } from "node:timers/promises";
import { describe, test } from "vitest";
import { HEARTBEAT, PROTOCOL_HEADER } from "../../../src/amqp/frames.ts";
import { until } from "../../support/index.ts";
import { methodFrame } from "../../support/raw-client.ts";
import {
  addUser,
  declare,
  depths,
  dial,
  drain,
  fill,
  fillNodes,
  linksOf,
  nodes,
  open,
  range,
  receives,
  untilConsumers,
} from "../fleet.ts";

describe.concurrent("over time", () => {
  test("amqproxy#210: a client with heartbeat 0 that only receives for 15 s keeps its links", async ({
    expect,
  }) => {
    const user = await addUser();
    const [consumer, publisher] = [await open({ ...user, heartbeat: 0 }), await open()];
    const queue = await declare(publisher, "spread");
    await consumer.call("basic.consume", { queue });
    const links = () => Promise.all(nodes.map((node) => linksOf(node, user.username)));
    const before = await until(async () => {
      const found = await links();
      return found.every(({ length }) => length === 1) && found;
    });
    for (const _ of range(30)) await Promise.all([fill(publisher, queue, 1), sleep(500)]);
    await consumer.delivered(30);
    expect(consumer.deliveries.map(({ redelivered }) => redelivered)).toEqual(range(30).map(() => false));
    expect(await links()).toEqual(before);
    expect(consumer.client.heartbeats).toBe(0);
  });

  test("amqproxy#253: a client with heartbeat 2 that only publishes is sent heartbeats, and stays", async ({
    expect,
  }) => {
    const setup = await open();
    const queue = await declare(setup, "plain");
    const { client } = await open({ heartbeat: 2 });
    const channel = await client.channel();
    const publishing = setInterval(() => channel.publish(queue, "steady"), 100);
    await channel.until(() => client.heartbeats >= 8).finally(() => clearInterval(publishing));
    await channel.close();
    expect(await depths(queue)).toContain(channel.published);
  });

  test("a client that misses its heartbeats is dropped, and its message goes back", async ({ expect }) => {
    const setup = await open();
    const queue = await declare(setup, "plain");
    await fill(setup, queue, 1);
    const channel = await open({ heartbeat: 2 });
    await channel.call("basic.get", { queue });
    await channel.client.closed();
    await drain(setup, queue);
    expect(await setup.delivered(1)).toMatchObject([{ redelivered: true }]);
  });

  test("a client that never finishes its handshake is closed, however it stalls", async ({ expect }) => {
    const [silent, halfHeader, greeted, trickling] = await Promise.all(range(4).map(() => dial()));
    halfHeader.write(PROTOCOL_HEADER.subarray(0, 4));
    greeted.write(Buffer.concat([PROTOCOL_HEADER, methodFrame(0, "connection.start-ok").subarray(0, 9)]));
    trickling.write(PROTOCOL_HEADER);
    const trickle = setInterval(() => trickling.write(HEARTBEAT), 500);
    const closing = [silent, halfHeader, greeted, trickling].map((client) => client.closed());
    const timedOut = { replyCode: 320, replyText: "CONNECTION_FORCED - handshake timed out" };
    expect(await Promise.all(closing).finally(() => clearInterval(trickle))).toMatchObject([
      undefined,
      undefined,
      timedOut,
      timedOut,
    ]);
  });

  test("under prefetch 1, while one consumer holds a message for 10 s, another gets all the rest", async ({
    expect,
    annotate,
  }) => {
    const [busy, idle] = [await open(), await open()];
    const queue = await declare(busy, "spread");
    const bodies = await fillNodes(queue, 10);
    for (const channel of [busy, idle]) await channel.call("basic.qos", { prefetchCount: 1 });
    await busy.call("basic.consume", { queue });
    const [held] = await busy.delivered(1);
    await untilConsumers(queue, 1);
    const holding = sleep(10_000, "still waiting");

    const startedMs = performance.now();
    await drain(idle, queue);
    const rest = bodies.filter((body) => body !== held.text);
    expect(await Promise.race([receives(idle, rest), holding])).toBe(true);
    await annotate(`the rest arrived in ${Math.round(performance.now() - startedMs)} ms`);
    await holding;
    expect(busy.deliveries).toHaveLength(1);
    expect(idle.texts.sort()).toEqual(rest);
    busy.ack(held);
    await busy.close();
    expect(await depths(queue)).toEqual([0, 0, 0]);
  });
});
