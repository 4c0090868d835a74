/** What clients were told stays true, whichever node missed it and whichever proxy they use. */

import { afterEach, beforeAll, expect, test } from "vitest";
import { type Rabbit, startNodes, until } from "../support/index.ts";
import { addUser, canLogIn, endTest, fill, homeOf, names, open, reset } from "./harness.ts";
import { allUp, depthOn, startBehindRelays, takeAll } from "./relayed.ts";

let a: Rabbit, b: Rabbit, c: Rabbit;

beforeAll(async () => {
  [a, b, c] = await startNodes(3);
});

afterEach(async () => {
  await endTest();
  await Promise.all([a, b, c].map(reset));
});

const keyed = (key: number) => ({ persistent: true, headers: { "x-warren-key": `k${key}` } });

test("a binding made through a proxy that is cut from one node holds for another's publishes, and outlasts the home", async () => {
  const [one, two] = [await startBehindRelays([a, b, c]), await startBehindRelays([a, b, c])];
  const [binder, publisher] = [(await open(one.url)).channel, (await open(two.url)).channel];
  one.to.b.refuse();
  await binder.assertQueue("new");
  await binder.bindQueue("new", "amq.direct", "k");
  for (let key = 0; key < 200; key++) publisher.publish("amq.direct", "k", Buffer.from("x"), keyed(key));
  await publisher.waitForConfirms();
  expect((await publisher.checkQueue("new")).messageCount).toBe(200);

  for (const proxy of [one, two]) proxy.to.a.refuse();
  for (const proxy of [one, two]) await until(async () => (await homeOf(proxy)) === "c");
  for (let key = 0; key < 20; key++) publisher.publish("amq.direct", "k", Buffer.from("x"), keyed(key));
  await publisher.waitForConfirms();
  for (const relay of [one.to.a, one.to.b, two.to.a]) relay.heal();
  await allUp(one, two);
  expect(await takeAll(publisher, "new")).toHaveLength(220);
});

test("what was purged, or deleted and declared again, while the home was away stays gone, also for a new proxy", async () => {
  const proxy = await startBehindRelays([a, b]);
  const { channel } = await open(proxy.url);
  const queues = ["purged", "remade", "purged-by-api", "remade-by-api", "kept"];
  for (const queue of queues) {
    await channel.assertQueue(queue);
    await fill(channel, queue, 5);
  }
  proxy.to.a.refuse();
  await until(async () => (await homeOf(proxy)) === "b");
  await channel.purgeQueue("purged");
  await channel.deleteQueue("remade");
  expect((await proxy.api("DELETE", "/queues/%2F/purged-by-api/contents")).status).toBe(204);
  expect((await proxy.api("DELETE", "/queues/%2F/remade-by-api")).status).toBe(204);
  for (const queue of queues) {
    await channel.assertQueue(queue);
    channel.sendToQueue(queue, Buffer.from("new"));
  }
  await channel.waitForConfirms();
  await expect((await open(proxy.url)).channel.deleteQueue("kept", { ifEmpty: true })).rejects.toThrow(
    /406.*node a is away, and may hold its messages/,
  );

  const conditional = await proxy.api("DELETE", "/queues/%2F/kept?if-empty=true");
  expect([conditional.status, await conditional.text()]).toEqual([
    400,
    expect.stringContaining("node a is away"),
  ]);

  await proxy.restart("ready");
  const received = Object.fromEntries(queues.map((queue) => [queue, [] as string[]]));
  const after = (await open(proxy.url)).channel;
  for (const queue of queues)
    await after.consume(queue, (message) => received[queue].push(String(message?.content)), { noAck: true });
  proxy.to.a.heal();
  await allUp(proxy);
  await until(() => received.kept.length === 6);
  for (const queue of queues) expect(await depthOn(a, queue)).toBe(0);
  for (const queue of queues.slice(0, 4)) expect(received[queue], queue).toEqual(["new"]);
});

test("a purge through one proxy keeps another's consumer from a node that only the other reaches", async () => {
  const [one, two] = [await startBehindRelays([a, b]), await startBehindRelays([a, b])];
  const { channel } = await open(one.url);
  await channel.assertQueue("jobs");
  await fill((await open(b.url)).channel, "jobs", 50);
  const consumer = (await open(two.url)).channel;
  const received: any[] = [];
  await consumer.prefetch(1);
  await consumer.consume("jobs", (message) => received.push(message));
  await until(() => received.length === 1);
  one.to.b.refuse();
  await channel.purgeQueue("jobs");
  consumer.ack(received[0]);
  await until(async () => (await depthOn(b, "jobs")) === 0);
  channel.sendToQueue("jobs", Buffer.from("new"));
  await until(() => received.length === 2);
  expect(received.map(({ content }) => String(content))).toEqual(["0", "new"]);
});

test("a vhost that is deleted and made again is empty, on a node that answers and on one that was away", async () => {
  const proxy = await startBehindRelays([a, b, c]);
  const make = async () => {
    expect((await proxy.api("PUT", "/vhosts/shop", {})).status).toBe(201);
    await (await open(`${proxy.url}/shop`)).channel.assertQueue("jobs");
  };
  await make();
  for (const node of [b, c]) await fill((await open(`${node.url}/shop`)).channel, "jobs", 5);
  proxy.to.c.refuse();
  await proxy.untilState("c", "down");
  expect((await proxy.api("DELETE", "/vhosts/shop")).status).toBe(204);
  await make();
  proxy.to.c.heal();
  await allUp(proxy);
  expect((await (await open(`${proxy.url}/shop`)).channel.checkQueue("jobs")).messageCount).toBe(0);
});

test("a deletion of a user that reaches too few nodes is answered 503, and wins when the histories meet", async () => {
  await addUser(a, "fired", "secret");
  const proxy = await startBehindRelays([a, b, c]);
  for (const name of ["b", "c"]) {
    proxy.to[name].refuse();
    await proxy.untilState(name, "down");
  }
  const answer = await proxy.api("DELETE", "/users/fired");
  expect([answer.status, await answer.text()]).toEqual([503, expect.stringMatching(/only 1 of 3 nodes/)]);
  expect(await canLogIn(proxy.port, "fired", "secret")).toBe(false);
  await proxy.kill();
  proxy.to.a.refuse();
  for (const name of ["b", "c"]) proxy.to[name].heal();
  await proxy.start("ready");
  proxy.to.a.heal();
  await allUp(proxy);
  for (const node of [a, b, c]) expect(await names(node, "/users")).toEqual(["guest", "warren"]);
  expect(await canLogIn(proxy.port, "fired", "secret")).toBe(false);
});

test("the messages of a node that returns flow while the home's API is out of reach", async () => {
  const proxy = await startBehindRelays([a, b]);
  const { channel } = await open(proxy.url);
  await channel.assertQueue("jobs");
  await fill((await open(b.url)).channel, "jobs", 3);
  proxy.to.b.refuse();
  await proxy.untilState("b", "down");
  proxy.to.a.api.refuse();
  let received = 0;
  await channel.consume("jobs", () => received++, { noAck: true });
  proxy.to.b.heal();
  await until(() => received === 3);
  expect((await proxy.nodes())[1].state).toBe("syncing");
});

test("a slow node is fenced and says so, is not waited for, and takes over once caught up if the home fails", async () => {
  const proxy = await startBehindRelays([a, b], { health: { downAfter: "60s" } });
  const { channel } = await open(proxy.url);
  proxy.to.b.delay(1000);
  await until(async () => /slow.*about \d+ ms late/.test((await proxy.nodes())[1].reason));
  // If anything waited for the node, this would not end.
  proxy.to.b.cut();
  const { channel: fresh, connection } = await open(proxy.url);
  await fresh.assertQueue("new");
  await fresh.bindQueue("new", "amq.direct", "k");
  for (let key = 0; key < 20; key++) fresh.publish("amq.direct", "k", Buffer.from("x"), keyed(key));
  await fresh.waitForConfirms();
  await connection.close();
  expect(await depthOn(a, "new")).toBe(20);

  proxy.to.a.refuse();
  proxy.to.b.delay(0);
  proxy.to.b.heal();
  await until(async () => (await homeOf(proxy)) === "b");
  channel.publish("amq.direct", "k", Buffer.from("x"));
  await channel.waitForConfirms();
  expect(await depthOn(b, "new")).toBe(1);
});

test("a client that an alarm blocks on one node can delete a queue, which goes there too", async () => {
  const proxy = await startBehindRelays([a, b]);
  const { channel, connection } = await open(proxy.url);
  for (const queue of ["doomed", "other"]) await channel.assertQueue(queue);
  await fill((await open(b.url)).channel, "doomed", 3);
  await b.ctl("set_vm_memory_high_watermark", "0");
  try {
    const blocked = new Promise((resolve) => connection.once("blocked", resolve));
    for (let key = 0; key < 20; key++) channel.sendToQueue("other", Buffer.from("x"), keyed(key));
    await blocked;
    await channel.deleteQueue("doomed");
    await expect.poll(() => names(b, "/queues")).toEqual(["other"]);
  } finally {
    await b.ctl("set_vm_memory_high_watermark", "0.4");
  }
  await channel.waitForConfirms();
  await allUp(proxy);
  expect((await channel.checkQueue("other")).messageCount).toBe(20);
});
