import { connect } from "amqplib";
import { afterEach, beforeAll, expect, test } from "vitest";
import { callApi } from "../admin/management.ts";
import {
  freshVhost,
  type Rabbit,
  reservePort,
  runCli,
  startNodes,
  startWarren,
  until,
  type Warren,
} from "../support/index.ts";
import { endTest, fill, open } from "./harness.ts";
import { IN_ORDER, Sequence } from "./sequence.ts";

let a: Rabbit, b: Rabbit, c: Rabbit;
let first: Warren, second: Warren;
let managementPort: number;
/** A loaded machine must not make a node seem silent or slow. */
const health = { downAfter: "20s", slowAfter: "20s" };

beforeAll(async () => {
  [a, b, c] = await startNodes(3);
  first = await startWarren({ nodes: [a, b], health });
  managementPort = await reservePort();
  second = await startWarren({ nodes: [a, b], health, managementListen: managementPort });
});

afterEach(async () => {
  await endTest();
  const alarming = /broken invariant|order (was|may be) lost|loop.* failed/;
  expect(
    [first, second].flatMap(({ logs }) => logs.splice(0).filter(({ msg }) => alarming.test(msg))),
  ).toEqual([]);
});

const cli = (warren: Warren, ...args: string[]) =>
  runCli([...args, "--admin", `127.0.0.1:${warren.adminPort}`]);
const command = (warren: Warren, path: string) =>
  fetch(`${warren.adminUrl}/api/nodes/${path}`, { method: "POST" });
async function publishesTo(node: string) {
  const metrics = await (await first.get("/metrics")).text();
  return Number(new RegExp(`^warren_node_publishes_total\\{node="${node}"\\} (\\d+)`, "m").exec(metrics)![1]);
}
const done = { code: 0 };

/** A vhost of its own, with publishers on the first proxy and consumers on the second. */
async function newVhost(nodes = [a, b]) {
  const vhost = await freshVhost(nodes);
  const [into, from] = [first, second].map(({ url }) => `${url}/${vhost}`);
  const ready = async (node: Rabbit, queue: string) => {
    const { connection, channel } = await open(`${node.url}/${vhost}`);
    return (await channel.checkQueue(queue).finally(() => connection.close())).messageCount;
  };
  const drainOf = async (warren: Warren, node: string) =>
    (await warren.nodes())
      .find(({ name }) => name === node)!
      .vhostDrains.find((each) => each.vhost === vhost);
  return { vhost, into, from, ready, drainOf, setup: (await open(from)).channel };
}

async function bodiesOf(channel: Awaited<ReturnType<typeof open>>["channel"], queue: string) {
  const bodies: number[] = [];
  for (let message; (message = await channel.get(queue, { noAck: true }));)
    bodies.push(Number(String(message.content)));
  return bodies;
}

const range = (from: number, to: number) => Array.from({ length: to - from }, (_, index) => from + index);

test("a vhost leaves and comes back in order behind slow consumers of every kind of queue, and other vhosts stay", async () => {
  const [{ vhost, into, from, setup, ready }, other] = [await newVhost(), await newVhost()];
  await other.setup.assertQueue("stays");
  const kinds = {
    classic: {},
    quorum: { arguments: { "x-queue-type": "quorum", "x-delivery-limit": 1 } },
    "auto-delete": { autoDelete: true },
    exclusive: { exclusive: true },
    "no-ack": { autoDelete: true },
    "one-active": { arguments: { "x-single-active-consumer": true } },
    keyed: {},
  };
  const sequences: Sequence[] = [];
  for (const [queue, options] of Object.entries(kinds)) {
    const { channel } = await open(from);
    await channel.assertQueue(queue, options);
    await setup.assertExchange(queue, "fanout");
    await channel.bindQueue(queue, queue, "");
    const sequence = await Sequence.open(into, {
      exchange: queue,
      routingKey: "",
      keys: queue === "keyed" ? 7 : 0,
    });
    sequence.workMs = 10;
    await sequence.send(300);
    await sequence.flow(20).consume(from, queue, { on: channel, noAck: queue === "no-ack" });
    sequences.push(sequence);
  }
  expect(await cli(first, "drain", "a", "--vhost", vhost)).toMatchObject({
    ...done,
    stdout: expect.stringContaining("holds nothing more"),
  });
  await fill(other.setup, "stays", 3);
  expect(await other.ready(a, "stays")).toBe(3);

  for (const sequence of sequences) await sequence.send(200);
  expect(await ready(a, "classic")).toBe(0);
  expect(await cli(second, "undrain", "a", "--vhost", vhost)).toMatchObject(done);
  await sequences[0].send(200);
  expect(await ready(a, "classic")).toBeGreaterThan(0);
  for (const sequence of sequences) await sequence.more();
  for (const sequence of sequences) sequence.workMs = 0;
  for (const sequence of sequences) expect(await sequence.finish()).toEqual(IN_ORDER);
});

test("--move carries a backlog ahead of newer messages, there and back, and a length limit keeps the newest", async () => {
  const { vhost, into, from, setup, ready } = await newVhost();
  await setup.assertQueue("idle");
  await setup.assertQueue("idle-quorum", { arguments: { "x-queue-type": "quorum" } });
  await setup.assertQueue("ten", { maxLength: 10 });
  await setup.assertQueue("ranked", { maxPriority: 5 });
  const [idle, quorum, ten] = await Promise.all(
    ["idle", "idle-quorum", "ten"].map((routingKey) => Sequence.open(into, { routingKey })),
  );
  await Promise.all([idle.send(5000), quorum.send(1000), ten.send(30)]);
  for (const [number, priority] of [
    [2, 1],
    [0, 5],
    [3, 1],
    [1, 5],
  ])
    setup.sendToQueue("ranked", Buffer.from(String(number)), { priority });
  await setup.waitForConfirms();
  for (const sequence of [idle, quorum, ten]) sequence.flow();

  expect(await cli(second, "drain", "a", "--vhost", vhost, "--to", "b", "--move")).toMatchObject(done);
  ten.stop();
  await ten.send(0);
  expect(await ready(b, "ten")).toBe(10);
  expect(await ready(b, "idle")).toBeGreaterThan(5000);
  expect(await cli(first, "undrain", "a", "--vhost", vhost)).toMatchObject(done);
  expect([await ready(b, "idle"), await ready(b, "idle-quorum")]).toEqual([0, 0]);

  expect(await bodiesOf(setup, "ten")).toEqual(range(ten.sent - 10, ten.sent));
  expect(await bodiesOf(setup, "ranked")).toEqual(range(0, 4));
  await Promise.all([
    idle.consume(from, "idle", { prefetch: 500 }),
    quorum.consume(from, "idle-quorum", { prefetch: 500 }),
  ]);
  expect([await idle.finish(), await quorum.finish()]).toEqual([IN_ORDER, IN_ORDER]);
});

test("a drain says what it waits for, is read oldest first, and keeps order when --move is added later", async () => {
  const { vhost, into, from, setup, ready, drainOf } = await newVhost();
  for (const queue of ["idle", "polled"]) await setup.assertQueue(queue);
  const [idle, polled] = await Promise.all(
    ["idle", "polled"].map((routingKey) => Sequence.open(into, { routingKey })),
  );
  await Promise.all([idle.send(500), polled.send(5)]);
  expect((await command(first, `a/drain?vhost=${vhost}`)).status).toBe(200);
  await Promise.all([idle.send(100), polled.send(5)]);
  expect([await ready(a, "idle"), await ready(b, "idle")]).toEqual([500, 100]);
  await expect
    .poll(async () => (await drainOf(second, "a"))?.queues[0])
    .toMatchObject({
      name: "idle",
      ready: 500,
      note: "no one consumes it",
      remedy: expect.stringContaining("--move"),
    });

  const got: number[] = [];
  await until(async () => got.push(...(await bodiesOf(setup, "polled"))) === 10);
  expect(got).toEqual(range(0, 10));

  idle.flow();
  expect(await cli(second, "drain", "a", "--vhost", vhost, "--move")).toMatchObject(done);
  await idle.consume(from, "idle", { prefetch: 500 });
  expect(await idle.finish()).toEqual(IN_ORDER);
  const events = async () => (await (await second.get("/api/events")).json()).map(({ message }) => message);
  for (const event of [
    /an operator drains vhost/,
    /carrying messages from node a to node b/,
    /handed 1 group over/,
    /holds nothing more/,
  ])
    await expect.poll(events).toContainEqual(expect.stringMatching(event));
});

test("what a worker holds unacked, as Celery does its ETA tasks, moves once the drain's advice is followed", async () => {
  const { vhost, from, setup, ready, drainOf } = await newVhost();
  await setup.assertQueue("tasks");
  await fill(setup, "tasks", 5);
  const worker = await open(from);
  await worker.channel.consume("tasks", () => {});
  await until(async () => (await ready(a, "tasks")) === 0);
  const draining = cli(first, "drain", "a", "--vhost", vhost, "--to", "b");
  await expect
    .poll(async () => (await drainOf(first, "a"))?.queues[0]?.remedy)
    .toMatch(/stop all of its consumers and run .*--move/);
  await worker.connection.close();
  expect(await cli(first, "drain", "a", "--vhost", vhost, "--move")).toMatchObject(done);
  expect(await draining).toMatchObject(done);
  expect([await ready(a, "tasks"), await ready(b, "tasks")]).toEqual([0, 5]);
  await cli(first, "undrain", "a", "--vhost", vhost);
  await until(async () => !(await drainOf(first, "a")));
});

test("a consumer that arrives while its backlog is being carried gets it in order", async () => {
  const { vhost, into, from, setup, drainOf } = await newVhost();
  await setup.assertQueue("idle");
  const idle = await (await Sequence.open(into, { routingKey: "idle" })).send(20_000);
  idle.flow();
  const draining = cli(first, "drain", "a", "--vhost", vhost, "--move");
  await until(async () => (await drainOf(first, "a"))?.moved > 0, { intervalMs: 5 });
  await idle.consume(from, "idle", { prefetch: 500 });
  expect(await draining).toMatchObject(done);
  expect(await idle.finish()).toEqual(IN_ORDER);
});

test.each(["AMQP", "managementListen"])(
  "a purge over %s leaves nothing of a backlog that is being carried",
  async (way) => {
    const { vhost, into, setup, ready } = await newVhost();
    await setup.assertQueue("idle");
    await (await Sequence.open(into, { routingKey: "idle" })).send(20_000);
    const onB = (await open(`${b.url}/${vhost}`)).channel;
    const draining = cli(first, "drain", "a", "--vhost", vhost, "--move");
    await until(async () => (await onB.checkQueue("idle")).messageCount > 0, { intervalMs: 5 });
    if (way === "AMQP") await setup.purgeQueue("idle");
    else expect((await callApi(managementPort, "DELETE", `/queues/${vhost}/idle/contents`)).status).toBe(204);
    expect(await draining).toMatchObject(done);
    expect([await ready(a, "idle"), await ready(b, "idle")]).toEqual([0, 0]);
  },
);

test("carried messages that were acked while their new node was dead do not come again", async () => {
  const { vhost, from, setup, ready } = await newVhost();
  await setup.assertQueue("jobs");
  for (const number of range(0, 20))
    setup.sendToQueue("jobs", Buffer.from(String(number)), { persistent: true });
  await until(async () => (await ready(a, "jobs")) === 20);
  expect(await cli(first, "drain", "a", "--vhost", vhost, "--move")).toMatchObject(done);
  const { channel } = await open(from);
  const bodies: string[] = [];
  await channel.consume("jobs", (message) => bodies.push(String(message!.content)));
  await until(() => bodies.length === 20);
  await b.kill();
  await second.untilState("b", "down");
  channel.ackAll();
  await b.start();
  for (const proxy of [first, second]) await proxy.untilState("b", "up");
  await until(
    async () =>
      /^warren_duplicates_suppressed_total 20$/m.test(await (await second.get("/metrics")).text()) ||
      bodies.length > 20,
  );
  expect(bodies).toEqual(range(0, 20).map(String));
});

test("copies of one publish that were carried and then dead-lettered into one queue are all redelivered", async () => {
  const { vhost, from, setup } = await newVhost();
  const into = (queue: string) => ({ deadLetterExchange: "", deadLetterRoutingKey: queue });
  await setup.assertQueue("last");
  await setup.assertQueue("joined", into("last"));
  for (const queue of ["left", "right"]) {
    await setup.assertQueue(queue, { ...into("joined"), maxLength: 0 });
    await setup.bindQueue(queue, "amq.fanout", "");
  }
  for (const number of range(0, 20)) setup.publish("amq.fanout", "", Buffer.from(String(number)));
  const holds = (queue: string) => until(async () => (await setup.checkQueue(queue)).messageCount === 40);
  await holds("joined");
  expect(await cli(first, "drain", "a", "--vhost", vhost, "--move")).toMatchObject(done);
  const onB = await open(`${b.url}/${vhost}`);
  for (const _ of range(0, 40)) {
    const message = await onB.channel.get("joined");
    // They have been dead-lettered, and such a publish gets no stamp.
    expect(message && message.properties.clusterId).toBeUndefined();
    onB.channel.reject(message as never, false);
  }
  await holds("last");
  for (const _ of range(0, 40)) await onB.channel.get("last");
  await onB.connection.close();
  const { channel } = await open(from);
  let count = 0;
  await channel.prefetch(1);
  await channel.consume("last", (message) => (count++, channel.ack(message!)));
  await expect.poll(() => count).toBe(40);
});

test("a mover that is frozen in mid-carry loses nothing, and an event says that order may be lost", async () => {
  const { vhost, into, from, setup, drainOf } = await newVhost();
  await setup.assertQueue("idle");
  const idle = await (await Sequence.open(into, { routingKey: "idle" })).send(20_000);
  const onB = (await open(`${b.url}/${vhost}`)).channel;
  await command(first, `a/drain?vhost=${vhost}&move=true`);
  await until(async () => (await onB.checkQueue("idle")).messageCount > 0, { intervalMs: 5 });
  first.child.signal("SIGSTOP");
  await until(() =>
    second.logs.some(({ msg }) => msg.startsWith("order may be lost: a proxy went away")),
  ).finally(() => first.child.signal("SIGCONT"));
  await until(async () => (await drainOf(second, "a"))?.drained);
  await idle.consume(from, "idle", { prefetch: 500 });
  expect(await idle.finish()).toMatchObject({ lost: 0, errors: [] });
  for (const { logs } of [first, second]) logs.splice(0);
});

test("a drain that cannot be is refused with the reason", async () => {
  const { vhost } = await newVhost();
  const refusal = async (path: string) => (await (await command(first, path)).json()).error;
  expect(await refusal("a/drain?vhost=nowhere")).toMatch(/no vhost is named "nowhere"/);
  expect(await refusal("a/undrain?vhost=nowhere")).toMatch(/no vhost is named "nowhere"/);
  expect(await refusal(`a/drain?vhost=${vhost}&to=a`)).toMatch(/cannot take over from itself/);
  expect(await refusal(`a/drain?vhost=${vhost}&to=z`)).toMatch(/no node is named "z"/);
  expect(await refusal(`b/drain?vhost=${vhost}`)).toBeUndefined();
  expect(await refusal(`a/drain?vhost=${vhost}`)).toMatch(/no other node/);
  expect(await refusal("a/drain")).toMatch(/warren undrain b --vhost/);
  expect(await refusal("b/undrain")).toBeUndefined();
});

test("the drain of a vhost ends when that is deleted", async () => {
  const { vhost, setup, drainOf } = await newVhost();
  await setup.assertQueue("left");
  await fill(setup, "left", 3);
  await command(first, `a/drain?vhost=${vhost}`);
  await until(async () => (await drainOf(first, "a"))?.messages === 3);
  expect((await callApi(managementPort, "DELETE", `/vhosts/${vhost}`)).status).toBe(204);
  await until(async () => (await drainOf(first, "a"))?.drained);
  await command(first, "a/undrain");
});

test("a vhost whose split group cannot move does not hold up the next", async () => {
  const [held, free] = [await newVhost(), await newVhost()].sort((x, y) => (x.vhost < y.vhost ? -1 : 1));
  for (const { vhost, setup } of [held, free]) {
    await setup.assertExchange("both", "direct");
    for (const queue of ["idle", "side"]) {
      await setup.assertQueue(queue);
      await setup.bindQueue(queue, "both", queue);
    }
    await fill(setup, "idle", 5);
    await command(first, `a/drain?vhost=${vhost}`);
    await fill(setup, "idle", 5);
  }
  const outsider = await connect(`${b.url}/${held.vhost}`);
  await (await outsider.createChannel()).consume("side", () => {});
  for (const warren of [first, second])
    await until(async () => /"side"/.test(await (await warren.get("/api/nodes")).text()));
  await command(first, `a/drain?vhost=${held.vhost}&move=true`);
  expect(await cli(first, "drain", "a", "--vhost", free.vhost, "--move")).toMatchObject(done);
  expect(await free.ready(b, "idle")).toBe(10);
  await outsider.close();
  for (const { vhost } of [held, free]) await callApi(managementPort, "DELETE", `/vhosts/${vhost}`);
  await command(first, "a/undrain");
});

test("a drain does not end while another proxy has only that node in its config", async () => {
  const { vhost, drainOf } = await newVhost();
  const lone = await startWarren({ nodes: [a], health });
  await command(first, `a/drain?vhost=${vhost}`);
  await expect.poll(async () => (await drainOf(first, "a"))?.problem).toMatch(/only this node in its config/);
  await lone.stop();
  await until(async () => (await drainOf(first, "a"))?.drained);
  await command(first, "a/undrain");
});

test("a new node gets a group's keys once its backlog is gone, and each key stays in order", async () => {
  const { into, from, setup, ready } = await newVhost();
  for (const queue of ["busy", "quiet"]) await setup.assertQueue(queue);
  const busy = await (await Sequence.open(into, { routingKey: "busy", keys: 30 })).send(900);
  busy.workMs = 20;
  await busy.flow(20).consume(from, "busy");
  first.reload({ nodes: [a, b, c], health });
  second.reload({ nodes: [a, b, c], health, managementListen: managementPort });
  await Promise.all([first, second].map((proxy) => proxy.untilState("c", "up")));
  const quiet = await Sequence.open(into, { routingKey: "quiet", keys: 30 });
  const reachesNewNode = async (sequence: Sequence, queue: string) =>
    (await sequence.send(30)) && (await ready(c, queue)) > 0;
  const stop = await quiet.consume(from, "quiet");
  const published = () => publishesTo("c");
  await until(async () => (await quiet.send(30)) && (await published()) > 0, { intervalMs: 300 });
  await stop();
  expect(await reachesNewNode(quiet, "quiet")).toBe(true);
  await quiet.consume(from, "quiet");
  expect(await quiet.finish()).toEqual(IN_ORDER);

  const before = await published();
  busy.workMs = 0;
  await until(async () => (await published()) > before + 10);
  expect(await busy.finish()).toEqual(IN_ORDER);
});

test("the home is drained to a chosen node and undrained in order, under a slow consumer and keys", async () => {
  const { into, from, setup, ready } = await newVhost([a, b, c]);
  const sequences: Sequence[] = [];
  for (const [queue, keys] of [
    ["plain", 0],
    ["keyed", 30],
  ] as const) {
    await setup.assertQueue(queue);
    const sequence = await (await Sequence.open(into, { routingKey: queue, keys })).send(900);
    sequence.workMs = 4;
    await sequence.flow(20).consume(from, queue);
    sequences.push(sequence);
  }
  expect(await cli(second, "drain", "a", "--to", "c", "--move")).toMatchObject({
    ...done,
    stdout: expect.stringContaining("can be switched off"),
  });
  expect((await first.nodes()).find(({ home }) => home)!.name).toBe("c");
  for (const sequence of sequences) await sequence.send(300);
  expect([await ready(a, "plain"), await ready(a, "keyed")]).toEqual([0, 0]);
  const published = () => publishesTo("a");
  const before = await published();
  expect(await cli(first, "undrain", "a")).toMatchObject(done);
  await until(async () => (await published()) > before + 10);
  for (const sequence of sequences) expect(await sequence.finish()).toEqual(IN_ORDER);
});

test("declares that cross a planned move of the home do not fence the old one, which still takes publishes", async () => {
  const { into, from } = await newVhost([a, b, c]);
  let isOver = false;
  const declarers = [into, from, into, from].map(async (url, index) => {
    const { channel } = await open(url);
    while (!isOver) await channel.assertQueue(`again${index}`);
  });
  for (let moves = 0; moves < 4; moves++) {
    await until(async () => (await first.nodes()).every(({ state }) => state === "up"));
    const home = (await first.nodes()).find((node) => node.home)!.name;
    const seen = [first, second].map(({ logs }) => logs.length);
    expect((await command(first, `${home}/drain`)).status).toBe(200);
    const logs = [first, second].flatMap(({ logs }, index) => logs.slice(seen[index]));
    expect(logs.filter(({ node, reason }) => node === home && /missed a change/.test(reason))).toEqual([]);
    expect((await command(first, `${home}/undrain`)).status).toBe(200);
  }
  isOver = true;
  await Promise.all(declarers);
});
