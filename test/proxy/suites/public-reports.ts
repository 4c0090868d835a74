/** Faults that users of other proxies and clients have reported. Those that need time or a fault are in other suites. */

import { randomBytes } from "node:crypto";
import { describe, expect, onTestFinished, test } from "vitest";
import { VALUE_BYTES, encodeTable } from "../../../src/amqp/tables.ts";
import { until } from "../../support/index.ts";
import type { RawChannel } from "../../support/raw-client.ts";
import { contentHeader, table, uint } from "../../support/raw-content.ts";
import {
  MiB,
  allUp,
  connect,
  declare,
  depths,
  directly,
  drain,
  fill,
  followers,
  home,
  inspect,
  open,
  range,
  receives,
  roundTrip,
  setMemoryAlarm,
  sum,
  untilConsumers,
  warren,
  watchLog,
} from "../fleet.ts";

export const NODE_MESSAGE_BYTES = 2 * MiB;

/** Fails the test if the proxy says anything about a node before it ends. */
function expectNodesUndisturbed() {
  const logged = watchLog();
  onTestFinished(() => expect(logged().filter((line) => line.node)).toEqual([]));
}

async function raiseAlarm(node) {
  await setMemoryAlarm(node, true);
  const clear = () => setMemoryAlarm(node, false);
  onTestFinished(() => clear().then(allUp));
  return clear;
}

describe("public reports", () => {
  test.each([
    [131_072, 8192],
    [8192, 131_072],
  ])("amqproxy#155: 1 MiB published at frame_max %i and consumed at %i", async (sentAt, receivedAt) => {
    const publisher = await open({ frameMax: sentAt });
    const consumer = await open({ frameMax: receivedAt });
    const queue = await declare(publisher, "plain");
    const body = randomBytes(MiB);
    publisher.publish(queue, body);
    await drain(consumer, queue);
    const [message] = await consumer.delivered(1);
    expect(message.body.equals(body)).toBe(true);
    const sizes = message.pieces.slice(0, -1).map(({ length }) => length);
    expect(sizes).toEqual(range(Math.floor(MiB / (receivedAt - 8))).map(() => receivedAt - 8));
  });

  test("amqproxy#162: a 20 kB header table arrives intact", async () => {
    const channel = await open();
    const queue = await declare(channel, "plain");
    // In order, since RabbitMQ 4 sorts headers.
    const entries = range(200).map((index) => [`header-${100 + index}`, randomBytes(45).toString("hex")]);
    const headers = table({ ...Object.fromEntries(entries), "x-warren-key": "last" });
    expect(headers.length).toBeGreaterThan(20_000);
    channel.publish(queue, "body", { headers });
    await drain(channel, queue);
    expect((await channel.delivered(1))[0].header).toEqual(contentHeader(4, { headers }));
  });

  test.each(["plain", "spread"])(
    "amqp091-go#285: one byte over the node's size limit is 406 on that channel only (%s queue)",
    async (kind) => {
      expectNodesUndisturbed();
      const client = await connect();
      const [channel, other] = [await client.confirmChannel(), await client.confirmChannel()];
      const queue = await declare(channel, kind);
      channel.publish(queue, Buffer.alloc(NODE_MESSAGE_BYTES));
      await channel.confirmed();
      channel.publish(queue, Buffer.alloc(NODE_MESSAGE_BYTES + 1));
      await expect(channel.confirmed()).rejects.toThrow(
        `channel.close 406 PRECONDITION_FAILED - message size ${NODE_MESSAGE_BYTES + 1} is larger than configured max size`,
      );
      await fill(other, queue, 3);
      expect(sum(await depths(queue))).toBe(4);
    },
  );

  test("amqplib#646: every field type, 2^53+1 and a millisecond timestamp arrive as they do directly", async () => {
    const special = {
      l: uint(2n ** 53n + 1n, 8),
      T: uint(1_700_000_000_123n, 8),
      t: Buffer.of(1),
      A: Buffer.from("t\x01b\xfeV", "latin1"),
      F: table({ inner: { deep: 1 } }),
    };
    const headers = encodeTable(
      Object.entries(VALUE_BYTES).map(([type, size]) => [
        `field-${type}`,
        { type, value: special[type] ?? Buffer.alloc(size < 0 ? 5 : size, 0xc1) },
      ]),
    );
    const properties = { headers, timestamp: 1_700_000_000_123n };
    const through = await open();
    const queue = await declare(through, "plain");
    const headerVia = async (channel: RawChannel) => {
      await fill(channel, queue, 1, properties);
      return (await channel.call("basic.get", { queue, noAck: true })).header;
    };
    const direct = await directly(await home(), headerVia);
    expect(direct.includes(special.l)).toBe(true);
    expect(await headerVia(through)).toEqual(direct);
  });

  test("amqpprox#10: a handshake and a publish at one byte per write", async () => {
    const channel = await open({ byteByByte: true });
    const queue = await declare(channel, "plain");
    await drain(channel, queue);
    await receives(channel, await fill(channel, queue, 2));
  });

  test("node-amqp-connection-manager#378: deleting a consumed queue sends exactly one basic.cancel", async () => {
    const channel = await open();
    const queue = await declare(channel, "spread");
    const other = await declare(channel, "plain");
    const consumerTag = await drain(channel, queue);
    await untilConsumers(queue, 1);
    await (await open()).call("queue.delete", { queue });
    expect(await channel.next("basic.cancel")).toMatchObject({ consumerTag });
    await inspect(channel, other);
    expect(channel.inbox).toEqual([]);
  });

  test("amqpprox#72: a wrong password is 403 and an unknown vhost 530, in the node's words", async () => {
    expectNodesUndisturbed();
    const { port } = await home();
    for (const [login, replyCode] of [
      [{ password: "wrong" }, 403],
      [{ username: "nobody" }, 403],
      [{ vhost: "missing" }, 530],
    ] as const) {
      const { replyText } = await connect(login, port).catch((error) => error);
      await expect(connect(login)).rejects.toMatchObject({ replyCode, replyText });
    }
    await roundTrip(await connect());
  });

  test("amqproxy#146: a memory alarm gives blocked, then unblocked, and each publish is confirmed once", async () => {
    const first = await home();
    const [channel, spreader] = [await open(), await open()];
    const [queue, spread] = [await declare(channel, "plain"), await declare(spreader, "spread")];
    const clear = await raiseAlarm(first);
    for (const index of range(200)) channel.publish(queue, String(index));
    expect(await channel.client.control.next("connection.blocked")).toMatchObject({
      reason: "low on memory",
    });

    await until(async () => (await warren.nodes()).some(({ state }) => state === "blocked"));
    await fill(spreader, spread, 30);
    expect(spreader.client.control.inbox).toEqual([]);
    expect(await home()).toBe(first);

    await clear();
    await channel.client.control.next("connection.unblocked");
    await channel.confirmed();
    expect(sum(await depths(queue))).toBe(200);
    for (const node of await followers()) {
      expect(await directly(node, (direct) => inspect(direct, queue))).toMatchObject({ messageCount: 0 });
    }
  });

  test("amqplib#744: connection.close while blocked is answered once a node has the publishes", async () => {
    const channel = await open();
    const queue = await declare(channel, "plain");
    const clear = await raiseAlarm(await home());
    for (const index of range(20)) channel.publish(queue, String(index));
    await channel.client.control.next("connection.blocked");
    let isAnswered = false;
    const closed = channel.client.close().then(() => (isAnswered = true));
    const held = sum(await depths(queue));
    expect(held).toBeLessThan(20);
    expect(channel.acked.size).toBeLessThanOrEqual(held);
    expect(isAnswered).toBe(false);
    await clear();
    await closed;
    expect(sum(await depths(queue))).toBe(20);
  });
});
