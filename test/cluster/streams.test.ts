import type { ConfirmChannel } from "amqplib";
import { afterEach, beforeAll, expect, test } from "vitest";
import { endTest, homeOf, open, reset, startProxy } from "../fleet/harness.ts";
import { Relay } from "../fleet/relay.ts";
import { type Rabbit, runCli, startNodes, until, type Warren } from "../support/index.ts";
import { PATIENT } from "./support.ts";

const STREAM = { arguments: { "x-queue-type": "stream" } };
const upTo = (count: number) => Array.from({ length: count }, (_, index) => index);

let a: Rabbit;
let b: Rabbit;
beforeAll(async () => {
  [a, b] = await startNodes(2);
});
afterEach(async () => {
  await endTest();
  for (const node of [a, b]) await reset(node);
});

/** With a key each, which would spread them over the nodes. */
async function send(channel: ConfirmChannel, numbers: number[]) {
  for (const number of numbers)
    channel.publish("amq.topic", "k", Buffer.from(String(number)), {
      headers: { "x-warren-key": `k${number}` },
    });
  await channel.waitForConfirms();
}

async function declare(url: string) {
  const { channel } = await open(url);
  await channel.assertQueue("events", STREAM);
  await channel.bindQueue("events", "amq.topic", "#");
  return channel;
}

async function read(url: string, offset?: string) {
  const { channel } = await open(url);
  const numbers: number[] = [];
  await channel.prefetch(7);
  const take = (message: any) => {
    numbers.push(Number(message.content));
    channel.ack(message);
  };
  await channel.consume("events", take, { arguments: offset ? { "x-stream-offset": offset } : {} });
  return numbers;
}

const cli = (warren: Warren, ...args: string[]) =>
  runCli([...args, "--admin", `127.0.0.1:${warren.adminPort}`]);
const statusOf = async (warren: Warren, name: string) =>
  (await warren.nodes()).find((node) => node.name === name)!;
const drain = (warren: Warren, name: string) =>
  fetch(`${warren.adminUrl}/api/nodes/${name}/drain`, { method: "POST" });

test("a stream stays whole on its node, through two proxies and while the home moves away", async () => {
  const toA = await Relay.to(a);
  const config = { nodes: [toA.entry, b], health: PATIENT };
  const first = await startProxy(config);
  const second = await startProxy(config);
  const other = (await open(second.url)).channel;
  const channel = await declare(first.url);
  await send(other, upTo(20));
  const numbers = await read(second.url, "first");
  await expect.poll(() => numbers).toEqual(upTo(20));

  toA.refuse();
  await until(async () => (await homeOf(first)) === "b");
  const sending = send(channel, upTo(40).slice(20));
  const late = await read(first.url, "first");
  toA.heal();
  await sending;
  await expect.poll(() => numbers).toEqual(upTo(40));
  await expect.poll(() => late).toEqual(upTo(40));
  expect(await homeOf(first)).toBe("b");
});

test("a publisher is closed once the stream's node has been away for holdFor, and nothing is confirmed", async () => {
  const toA = await Relay.to(a);
  const warren = await startProxy({ nodes: [toA.entry, b], health: { ...PATIENT, holdFor: "1s" } });
  await declare(warren.url);
  const { connection, channel } = await open(warren.url);
  const closed = new Promise<Error>((resolve) => connection.on("close", resolve));
  toA.refuse();
  await until(async () => (await homeOf(warren)) === "b");
  await expect(send(channel, [0])).rejects.toThrow();
  expect((await closed).message).toMatch(/320.*stream.*node a/);
});

test.each([undefined, "next"])(
  "a consumer from offset %s misses nothing while its link is rebuilt",
  async (offset) => {
    const toA = await Relay.to(a);
    const direct = await declare(a.url);
    const warren = await startProxy({ nodes: [toA.entry], health: PATIENT });
    const numbers = await read(warren.url, offset);
    // Without an offset, only a delivery shows a proxy with one node that it is a stream.
    if (!offset) await send(direct, [0]);
    await until(() => offset || numbers.length > 0);
    toA.refuse();
    await warren.untilState("a", "down");
    await send(direct, upTo(10).slice(numbers.length));
    toA.heal();
    await expect.poll(() => numbers).toEqual(upTo(10));
  },
);

test("a stream is consumed while a second node is configured that never joins", async () => {
  const warren = await startProxy({ nodes: [a], health: PATIENT });
  await send(await declare(warren.url), upTo(3));
  const toB = await Relay.to(b);
  toB.refuse();
  warren.reload({ nodes: [a, toB.entry], health: PATIENT });
  await warren.untilState("b", "down");
  const numbers = await read(warren.url, "first");
  await expect.poll(() => numbers).toEqual(upTo(3));
});

test("a drain names a stream and dead letters that stay, and ends once they are let go", async () => {
  const warren = await startProxy({ nodes: [a, b], health: PATIENT });
  const channel = await declare(warren.url);
  await channel.assertQueue("empty", STREAM);
  await channel.assertQueue("dying", {
    messageTtl: 1,
    deadLetterExchange: "amq.direct",
    arguments: {
      "x-queue-type": "quorum",
      "x-dead-letter-strategy": "at-least-once",
      "x-overflow": "reject-publish",
    },
  });
  channel.sendToQueue("dying", Buffer.from("x"));
  await send(channel, upTo(3));
  const numbers = await read(warren.url, "first");
  await drain(warren, "a");
  const notes = async () =>
    (await statusOf(warren, "a")).drain?.queues.map(({ name, note }) => `${name}: ${note}`).sort();
  await expect
    .poll(notes)
    .toEqual([expect.stringMatching(/^dying: .*dead letters/), expect.stringMatching(/^events: .*stream/)]);
  await send(channel, [3]);
  await expect.poll(() => numbers).toEqual(upTo(4));

  expect(await cli(warren, "discard-streams", "b", "--yes")).toMatchObject({
    code: 1,
    stderr: expect.stringContaining("in use"),
  });
  expect(await cli(warren, "discard-streams", "a")).toMatchObject({
    code: 1,
    stdout: expect.stringContaining('"events"'),
  });
  expect(await cli(warren, "discard-streams", "a", "--yes")).toMatchObject({ code: 0 });
  await send(channel, [4]);
  await expect.poll(() => numbers).toEqual(upTo(5));
  await channel.deleteQueue("dying");
  await warren.untilState("a", "drained");
  warren.reload({ nodes: [b], health: PATIENT });
  await until(async () => (await warren.nodes()).length === 1);
});

test("an empty stream does not hold up a drain, and follows the home", async () => {
  const warren = await startProxy({ nodes: [a, b], health: PATIENT });
  const channel = await declare(warren.url);
  await drain(warren, "a");
  await warren.untilState("a", "drained");
  await send(channel, upTo(3));
  const numbers = await read(b.url, "first");
  await expect.poll(() => numbers).toEqual(upTo(3));
});
