/** What unmodified clients of two proxies get when a node fails: each message as often as from a healthy broker. */

import { afterEach, beforeAll, expect, test } from "vitest";
import { encodeTable } from "../../src/amqp/tables.ts";
import { Relay } from "../fleet/relay.ts";
import {
  ADMIN,
  reservePort,
  runCli,
  freshVhost,
  onCleanup,
  type Rabbit,
  startNodes,
  startWarren,
  until,
  type Warren,
} from "../support/index.ts";
import { untilQuorumQueuesStored } from "../support/quorum.ts";
import { type Message, type PublishOptions, type RawChannel, RawClient } from "../support/raw-client.ts";
import { contentHeader } from "../support/raw-content.ts";

const persistent = true;
let nodes: Rabbit[];
let proxies: Warren[];
let vhost: string;
let managementPort: number;

async function open({ port }: { port: number }, prefetchCount = 0) {
  const client = await RawClient.dial(port);
  onCleanup(() => client.socket.destroy());
  const channel = await (await client.handshake({ vhost })).confirmChannel();
  await channel.call("basic.qos", { prefetchCount });
  return channel;
}

async function declare(queue: string, table = {}) {
  await (await open(proxies[0])).call("queue.declare", { queue, durable: true, arguments: table });
}

async function send(queue: string, bodies: string[], options: PublishOptions = {}) {
  const channel = await open(proxies[0]);
  for (const body of bodies) channel.publish(queue, body, { persistent, ...options });
  await channel.confirmed();
}

/** A client of the first proxy that holds that many messages. */
async function hold(queue: string, count: number) {
  const channel = await open(proxies[0], count);
  const { consumerTag } = await channel.call("basic.consume", { queue });
  await channel.delivered(count);
  await channel.call("basic.cancel", { consumerTag });
  return channel;
}

async function take(queue: string, proxy = proxies[1]) {
  const channel = await open(proxy, 100);
  channel.onDelivery = (message) => channel.ack(message);
  await channel.call("basic.consume", { queue });
  return channel;
}

/** All that a consumer has had, once a last message has come through from each node. */
async function upToLast(channel: RawChannel, queue: string) {
  for (const node of nodes) {
    const direct = await open(node);
    direct.publish(queue, "last");
    await direct.confirmed();
    // One that stayed would be an outsider, beside which nothing is suppressed.
    direct.client.socket.destroy();
  }
  await channel.until(() => channel.texts.filter((text) => text === "last").length === nodes.length);
  return channel.texts.filter((text) => text !== "last");
}

async function home() {
  const { name } = await until(async () => (await proxies[0].nodes()).find((node) => node.home));
  return nodes.find((node) => node.name === name)!;
}

async function allUp() {
  for (const proxy of proxies)
    await until(async () => (await proxy.nodes()).every(({ state, stale }) => state === "up" && !stale));
}

async function suppressed() {
  const pages = await Promise.all(proxies.map(async (proxy) => (await proxy.get("/metrics")).text()));
  return pages.reduce(
    (sum, page) => sum + Number(/^warren_duplicates_suppressed_total (\d+)/m.exec(page)![1]),
    0,
  );
}

const numbers = (count: number, from = 0) =>
  Array.from({ length: count }, (_, index) => String(from + index));
const ackAll = (channel: RawChannel) => channel.ack(channel.deliveries.at(-1)!, true);
const roundTrip = (channel: RawChannel) => channel.call("basic.qos", {});

beforeAll(async () => {
  nodes = await startNodes(2, { plugins: ["rabbitmq_shovel"] });
  const config = { nodes, health: { downAfter: "4s", slowAfter: "4s" } };
  managementPort = await reservePort();
  proxies = [await startWarren({ ...config, managementListen: managementPort }), await startWarren(config)];
  vhost = await freshVhost(nodes);
});

afterEach(async () => {
  for (const node of nodes) node.thaw();
  await Promise.all(nodes.map((node) => node.start()));
  await allUp();
  expect(proxies.flatMap(({ logs }) => logs.filter(({ msg }) => msg === "broken invariant"))).toEqual([]);
});

test("clients see their properties byte for byte, in deliveries, gets and returns", async () => {
  await declare("properties");
  const [channel, direct] = [await open(proxies[0]), await open(await home())];
  await send("properties", ["x"]);
  const { header } = await direct.call("basic.get", { queue: "properties", noAck: true });
  const stamp = header.toString("latin1", header.length - 23);
  expect(stamp).toMatch(/^~W/);
  const full = { headers: { padding: "x".repeat(channel.client.frameMax - 60) } };
  const clusterIds = ["", "mine", stamp, `${stamp}x`, "x".repeat(232), "x".repeat(255)];
  for (const properties of [
    {},
    full,
    ...clusterIds.map((clusterId) => ({ clusterId, messageId: "1", timestamp: 1n })),
  ]) {
    for (const routingKey of ["properties", "properties", "nowhere"])
      channel.publish(routingKey, "x", { ...properties, mandatory: true });
    await channel.confirmed();
    const got = await channel.call("basic.get", { queue: "properties", noAck: true });
    const { consumerTag } = await channel.call("basic.consume", { queue: "properties", noAck: true });
    await channel.delivered(1);
    await channel.call("basic.cancel", { consumerTag });
    const headers = [got, channel.deliveries.pop()!, channel.returns.pop()!].map((each) =>
      each.header.toString("hex"),
    );
    expect(headers).toEqual(Array(3).fill(contentHeader(1, properties).toString("hex")));
  }
});

test("through a kill, what was acked stays gone, what is held stays held, and all else arrives", async () => {
  const setup = await open(proxies[0]);
  const plain = ["identical", "one-id", "again", "twice", "requeued", "held", "polled", "rejects", "expired"];
  for (const queue of plain) await declare(queue);
  await declare("quorum", { "x-queue-type": "quorum" });
  await declare("rejected", { "x-dead-letter-exchange": "", "x-dead-letter-routing-key": "rejects" });
  await declare("detour", { "x-message-ttl": 0, "x-dead-letter-exchange": "amq.fanout" });
  await declare("expiring", {
    "x-message-ttl": 0,
    "x-dead-letter-exchange": "",
    "x-dead-letter-routing-key": "expired",
  });
  await setup.call("queue.bind", { queue: "twice", exchange: "amq.fanout" });
  for (const queue of ["twice", "detour"])
    await setup.call("queue.bind", { queue, exchange: "amq.direct", routingKey: "k" });

  await send("identical", Array(3000).fill("same"));
  await send("one-id", numbers(20), { messageId: "1" });
  await send("k", ["twice"], { exchange: "amq.direct" });
  await until(
    async () => (await setup.call("queue.declare", { queue: "twice", passive: true })).messageCount === 2,
  );
  await send("expiring", ["0"]);
  await until(async () => (await depthOf("expired")) === 1);
  // Nothing confirms a dead-lettered copy. A confirm behind it shows that it is on disk.
  for (const queue of ["twice", "expired"]) await send(queue, ["behind"]);
  for (const queue of ["again", "requeued", "rejected"]) await send(queue, ["0"]);
  for (const queue of ["held", "polled", "quorum"]) await send(queue, numbers(4));

  const acked = await Promise.all([
    hold("identical", 1000),
    hold("one-id", 10),
    hold("twice", 1),
    hold("expired", 1),
    hold("again", 1),
    hold("polled", 2),
    hold("quorum", 2),
  ]);
  await send("again", ["0"]);
  const [requeued, rejected] = [await hold("requeued", 1), await hold("rejected", 1)];
  const [acksLate, requeuesLate, leaves] = [
    await hold("held", 1),
    await hold("held", 1),
    await hold("held", 1),
  ];
  const before = await suppressed();

  const victim = await home();
  await untilQuorumQueuesStored(victim);
  await victim.kill();
  for (const channel of acked) ackAll(channel);
  requeued.send("basic.nack", { deliveryTag: 1, requeue: true });
  rejected.send("basic.reject", { deliveryTag: 1 });
  await Promise.all([...acked, requeued, rejected].map(roundTrip));
  await victim.start();
  await allUp();

  const rest = async (queue: string) => upToLast(await take(queue), queue);
  expect(await rest("identical")).toHaveLength(2000);
  expect(await rest("one-id")).toEqual(numbers(10, 10));
  for (const queue of ["again", "requeued"]) expect(await rest(queue), queue).toEqual(["0"]);
  expect(await rest("twice")).toEqual(["twice", "behind"]);
  expect(await rest("expired")).toEqual(["behind"]);
  expect(await rest("quorum")).toEqual(["2", "3"]);
  expect(await rest("rejected")).toEqual([]);
  expect(await (await take("rejects")).delivered(1)).toMatchObject([{ text: "0" }]);

  const poller = await open(proxies[1]);
  const get = (queue: string): Promise<Message> => poller.call("basic.get", { queue });
  expect([await get("polled"), await get("polled"), await get("polled")]).toMatchObject([
    { text: "2" },
    { text: "3" },
    { name: "basic.get-empty" },
  ]);

  const other = await take("held");
  expect(await upToLast(other, "held")).toEqual(["3"]);
  ackAll(acksLate);
  requeuesLate.send("basic.nack", { deliveryTag: 1, requeue: true });
  await other.until(() => other.texts.includes("1"));
  leaves.client.socket.destroy();
  await other.until(() => other.texts.includes("2"));
  await until(async () => (await suppressed()) - before === 1000 + 10 + 1 + 1 + 1 + 2 + 2 + 1 + 1);
  expect(other.texts.filter((text) => text !== "last")).toEqual(["3", "1", "2"]);
});

test("a publish that a frozen node stored, and that was replayed on another, arrives once", async () => {
  await declare("replayed");
  const channel = await open(proxies[0]);
  channel.publish("replayed", "first");
  await channel.confirmed();
  const consumer = await take("replayed");
  await consumer.delivered(1);
  const before = await suppressed();
  const victim = await home();
  victim.freeze();
  for (const body of numbers(50)) channel.publish("replayed", body, { persistent });
  await channel.confirmed();
  victim.thaw();
  await allUp();
  await until(async () => (await suppressed()) > before);
  expect(await upToLast(consumer, "replayed")).toEqual(["first", ...numbers(50)]);
});

async function useFreshVhost() {
  const first = await home();
  vhost = await freshVhost([first, ...nodes.filter((node) => node !== first)]);
}

async function depthOf(queue: string) {
  const channel = await open(proxies[0]);
  const { messageCount } = await channel.call("queue.declare", { queue, passive: true });
  channel.client.socket.destroy();
  return messageCount;
}

/** A consumer is handed all that many, and leaves with no ack. */
async function restartConsumer(queue: string, count: number) {
  await until(async () => (await depthOf(queue)) === count);
  (await hold(queue, count)).client.socket.destroy();
  await until(async () => (await depthOf(queue)) === count);
}

/** A hundred jobs are done, and their blind copies lie in an archive. Resolves to the shovel that sends them again. */
async function archivedJobs() {
  await useFreshVhost();
  for (const queue of ["jobs", "archive"]) await declare(queue);
  const blindCopy = encodeTable([["BCC", { type: "A", value: Buffer.from("S\0\0\0\x07archive") }]]);
  await send("jobs", numbers(100), { headers: blindCopy });
  const worker = await hold("jobs", 100);
  ackAll(worker);
  await roundTrip(worker);
  const uri = `amqp:///${vhost}`;
  const ends = { "src-uri": uri, "src-queue": "archive", "dest-uri": uri, "dest-queue": "jobs" };
  return { value: { ...ends, "src-delete-after": "queue-length" } };
}

test("jobs that a one-shot shovel sends again all arrive, though their consumer restarts", async () => {
  const shovel = await archivedJobs();
  await (await home()).api("PUT", `/parameters/shovel/${vhost}/move`, shovel);
  await restartConsumer("jobs", 100);
  expect(await upToLast(await take("jobs"), "jobs")).toEqual(numbers(100));
});

test("copies that were dead-lettered into one queue, carried, and dead-lettered again all arrive", async () => {
  await useFreshVhost();
  const into = (queue: string) => ({ "x-dead-letter-exchange": "", "x-dead-letter-routing-key": queue });
  await declare("work");
  await declare("parked", into("work"));
  for (const queue of ["one", "other"]) {
    await declare(queue, { "x-message-ttl": 0, ...into("parked") });
    await (await open(proxies[0])).call("queue.bind", { queue, exchange: "amq.fanout" });
  }
  await send("", numbers(20), { exchange: "amq.fanout" });
  await until(async () => (await depthOf("parked")) === 40);
  const drain = ["drain", (await home()).name, "--vhost", vhost, "--move"];
  expect(await runCli([...drain, "--admin", proxies[0].adminUrl])).toMatchObject({ code: 0 });
  (await hold("parked", 40)).send("basic.nack", { deliveryTag: 40, multiple: true });
  await until(async () => (await depthOf("work")) === 40);
  const worker = await hold("work", 20);
  ackAll(worker);
  await roundTrip(worker);
  await restartConsumer("work", 20);
  const rest = await upToLast(await take("work"), "work");
  expect([...worker.texts, ...rest].sort()).toEqual([...numbers(20), ...numbers(20)].sort());
});

test("a poll and a count find the messages of a node that answers 400 ms late", async () => {
  await useFreshVhost();
  await declare("late");
  const first = await home();
  const slow = nodes.find((node) => node !== first)!;
  const direct = await open(slow);
  for (const body of numbers(3)) direct.publish("late", body);
  await direct.confirmed();
  const relay = await Relay.to(slow);
  const health = { downAfter: "20s" };
  const proxy = await startWarren({
    nodes: nodes.map((node) => (node === slow ? relay.entry : node)),
    health,
  });
  await until(async () => (await proxy.nodes()).every(({ state }) => state === "up"));
  relay.delay(400);
  await until(async () => (await proxy.nodes()).some(({ reason }) => /slow/.test(reason ?? "")));
  const channel = await open(proxy);
  for (const passive of [true, false])
    expect(await channel.call("queue.declare", { queue: "late", durable: true, passive })).toMatchObject({
      messageCount: 3,
    });
  for (const text of numbers(3))
    expect(await channel.call("basic.get", { queue: "late", noAck: true })).toMatchObject({ text });
  relay.delay(0);
  await allUp();
  await proxy.stop();
});

test("nothing is suppressed where a shovel repeats a publish by its own route, nor by a proxy that is told not to", async () => {
  await useFreshVhost();
  const victim = await home();
  const plainVhost = vhost;
  await declare("off");
  await send("off", ["0"]);
  const off = await hold("off", 1);

  // This shovel is gone too soon for any list to show it, and the other proxy must know of it all the same.
  const oneShot = await archivedJobs();
  const movedVhost = vhost;
  const made = await fetch(`http://127.0.0.1:${managementPort}/api/parameters/shovel/${vhost}/move`, {
    method: "PUT",
    headers: { authorization: `Basic ${btoa(`${ADMIN.username}:${ADMIN.password}`)}` },
    body: JSON.stringify(oneShot),
  });
  expect(made.status).toBe(201);
  await restartConsumer("jobs", 100);

  await useFreshVhost();
  for (const queue of ["source", "target"]) await declare(queue);
  const uri = `amqp:///${vhost}`;
  const value = { "src-uri": uri, "src-queue": "source", "dest-uri": uri, "dest-queue": "target" };
  await victim.api("PUT", `/parameters/shovel/${vhost}/copy`, { value });
  const blindCopy = encodeTable([["BCC", { type: "A", value: Buffer.from("S\0\0\0\x06source") }]]);
  await send("target", ["0"], { headers: blindCopy });
  const setup = await open(proxies[0]);
  await until(
    async () => (await setup.call("queue.declare", { queue: "target", passive: true })).messageCount === 2,
  );
  const shovelled = await hold("target", 1);

  await victim.kill();
  for (const channel of [off, shovelled]) ackAll(channel);
  await victim.start();
  await allUp();
  const before = await suppressed();
  const target = await take("target");
  await upToLast(target, "target");
  expect(await suppressed()).toBe(before);
  await target.until(() => target.texts.filter((text) => text === "0").length >= 2);

  vhost = movedVhost;
  expect(new Set(await upToLast(await take("jobs"), "jobs"))).toEqual(new Set(numbers(100)));
  expect(await suppressed()).toBe(before);

  vhost = plainVhost;
  const told = await startWarren({ nodes, duplicates: "deliver" });
  expect(await upToLast(await take("off", told), "off")).toEqual(["0"]);
});
