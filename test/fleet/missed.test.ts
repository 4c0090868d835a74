/** What clients were told stays true, whichever node missed it and whichever proxy they use. */

import { afterEach, beforeAll, expect, test } from "vitest";
import { type Rabbit, startNodes, until } from "../support/index.ts";
import { addUser, canLogIn, endTest, fill, homeOf, names, open, reset, storeFixture } from "./harness.ts";
import { allUp, depthOn, startBehindRelays, takeAll } from "./relayed.ts";

let a: Rabbit, b: Rabbit, c: Rabbit;

beforeAll(async () => {
  [a, b, c] = await startNodes(3, { plugins: ["rabbitmq_shovel"] });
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

const AWAY = (node: string) =>
  new RegExp(`node ${node} is away, and may hold its messages.*warren drain ${node}`);
const said = async (answer: Promise<Response>) => `${(await answer).status} ${await (await answer).text()}`;

test("purges and deletes are refused while a former home is away, and touch no node, also through a new proxy", async () => {
  const proxy = await startBehindRelays([a, b]);
  const channel = async () => (await open(proxy.url)).channel;
  const first = await channel();
  await first.assertQueue("jobs");
  await fill(first, "jobs", 5);
  proxy.to.a.refuse();
  await until(async () => (await homeOf(proxy)) === "b");
  await fill(first, "jobs", 1);
  for (const isRestarted of [false, true]) {
    if (isRestarted) await proxy.restart("ready");
    await expect((await channel()).purgeQueue("jobs")).rejects.toThrow(AWAY("a"));
    await expect((await channel()).deleteQueue("jobs")).rejects.toThrow(/406.*was not deleted/);
    await expect((await channel()).deleteQueue("jobs", { ifEmpty: true })).rejects.toThrow(/406/);
    for (const path of ["/queues/%2F/jobs/contents", "/queues/%2F/jobs", "/vhosts/%2F"])
      expect(await said(proxy.api("DELETE", path))).toMatch(/^503 .*node a is away/);
  }
  proxy.to.a.heal();
  await allUp(proxy);
  expect(await (await channel()).purgeQueue("jobs")).toEqual({ messageCount: 6 });
});

test("what an away node dead-letters into a queue is never taken by an earlier purge", async () => {
  const proxy = await startBehindRelays([a, b]);
  const { channel } = await open(proxy.url);
  await channel.assertQueue("work");
  await channel.assertQueue("delay", {
    messageTtl: 1500,
    deadLetterExchange: "",
    deadLetterRoutingKey: "work",
  });
  await fill(channel, "delay", 100);
  proxy.to.a.refuse();
  await until(async () => (await homeOf(proxy)) === "b");
  await expect((await open(proxy.url)).channel.purgeQueue("work")).rejects.toThrow(AWAY("a"));
  await until(async () => (await depthOn(a, "work")) === 100);
  proxy.to.a.heal();
  await allUp(proxy);
  expect(await takeAll(channel, "work")).toHaveLength(100);
});

test("a queue that dead-letters by its messages' own keys may lead to any queue", async () => {
  const proxy = await startBehindRelays([a, b]);
  const { channel } = await open(proxy.url);
  await channel.assertQueue("work");
  await channel.assertQueue("delay", { messageTtl: 600_000, deadLetterExchange: "" });
  await channel.bindQueue("delay", "amq.fanout", "");
  await until(async () => {
    channel.publish("amq.fanout", "work", Buffer.of(), keyed(Math.random()));
    await channel.waitForConfirms();
    return depthOn(b, "delay");
  });
  proxy.to.b.refuse();
  await proxy.untilState("b", "down");
  await expect(channel.purgeQueue("work")).rejects.toThrow(AWAY("b"));
});

test("a queue stays refused after the binding is removed by which an away node dead-lettered into it", async () => {
  const proxy = await startBehindRelays([a, b]);
  const { channel } = await open(proxy.url);
  await channel.assertQueue("dead");
  await channel.bindQueue("dead", "amq.fanout", "");
  await channel.assertQueue("delay", { messageTtl: 600_000, deadLetterExchange: "amq.fanout" });
  await until(async () => {
    channel.sendToQueue("delay", Buffer.of(), keyed(Math.random()));
    await channel.waitForConfirms();
    return depthOn(b, "delay");
  });
  proxy.to.b.refuse();
  await proxy.untilState("b", "down");
  await channel.unbindQueue("dead", "amq.fanout", "");
  await expect(channel.purgeQueue("dead")).rejects.toThrow(AWAY("b"));
});

test("a slow node keeps an auto-delete queue when one consumer leaves just after another has begun", async () => {
  const proxy = await startBehindRelays([a, b], { health: { downAfter: "10s" } });
  await allUp(proxy);
  const first = await open(proxy.url);
  await first.channel.assertQueue("passing", { autoDelete: true });
  await first.channel.prefetch(1);
  await first.channel.consume("passing", () => {});
  for (let key = 0; key < 40; key++) first.channel.sendToQueue("passing", Buffer.of(key), keyed(key));
  await first.channel.waitForConfirms();
  proxy.to.b.delay(400);
  await until(async () => /slow/.test((await proxy.nodes())[1].reason));
  const received = new Set<number>();
  const { channel } = await open(proxy.url);
  await channel.consume("passing", (message) => received.add(message!.content[0]));
  await first.connection.close();
  await expect.poll(() => received.size).toBe(40);
});

test.each(["is away", "is up"])(
  "no policy governs a queue for a moment, or before its targets, on a node that %s",
  async (state) => {
    const proxy = await startBehindRelays([a, b]);
    const { channel } = await open(proxy.url);
    for (const queue of ["kept", "capped"]) {
      await channel.assertQueue(queue);
      await fill((await open(b.url)).channel, queue, 100);
    }
    if (state === "is away") {
      proxy.to.b.refuse();
      await proxy.untilState("b", "down");
    }
    const policy = (name: string, pattern: string, priority: number, definition: object) => ({
      vhost: "/",
      name,
      pattern,
      priority,
      definition,
      "apply-to": "queues",
    });
    const imported = await proxy.api("POST", "/definitions", {
      queues: [{ vhost: "/", name: "overflow", durable: true, auto_delete: false, arguments: {} }],
      policies: [
        policy("work", "^(kept|overflow)$", 10, { "max-length": 1000 }),
        policy("default", "^(kept|capped)$", 0, {
          "max-length": 10,
          "dead-letter-exchange": "amq.direct",
          "dead-letter-routing-key": "over",
        }),
      ],
      bindings: [
        {
          vhost: "/",
          source: "amq.direct",
          destination: "overflow",
          destination_type: "queue",
          routing_key: "over",
          arguments: {},
        },
      ],
    });
    expect(imported.ok).toBe(true);
    proxy.to.b.heal();
    await allUp(proxy);
    await expect
      .poll(() => Promise.all(["kept", "capped", "overflow"].map((queue) => depthOn(b, queue))))
      .toEqual([100, 10, 90]);
  },
);

test("a shovel that a node missed starts there only after the bindings that it missed", async () => {
  const proxy = await startBehindRelays([a, b]);
  const { channel } = await open(proxy.url);
  await channel.assertQueue("source");
  await fill((await open(b.url)).channel, "source", 200);
  proxy.to.b.refuse();
  await proxy.untilState("b", "down");
  for (let n = 0; n < 20; n++) await channel.assertQueue(`other-${n}`);
  await channel.assertQueue("target");
  await channel.bindQueue("target", "amq.fanout", "");
  const ends = { "src-uri": "amqp://", "dest-uri": "amqp://" };
  const value = { ...ends, "src-queue": "source", "dest-exchange": "amq.fanout" };
  expect((await proxy.api("PUT", "/parameters/shovel/%2F/on", { value })).ok).toBe(true);
  proxy.to.b.heal();
  await allUp(proxy);
  await expect.poll(() => depthOn(b, "target")).toBe(200);
  await proxy.api("DELETE", "/parameters/shovel/%2F/on");
});

test("an away node causes no refusal for what it cannot hold, for temporary queues, or once it is given up", async () => {
  const proxy = await startBehindRelays([a, b]);
  const { channel } = await open(proxy.url);
  await channel.assertQueue("jobs");
  await channel.assertQueue("replies", { expires: 600_000 });
  for (const queue of ["jobs", "replies"]) await fill(channel, queue, 5);
  proxy.to.a.refuse();
  await until(async () => (await homeOf(proxy)) === "b");
  await (await open(proxy.url)).channel.deleteQueue("replies");
  let made = 0;
  await until(async () => {
    const { channel: own } = await open(proxy.url);
    const { queue } = await own.assertQueue(`newer-${made++}`);
    return own.purgeQueue(queue).then(() => own.deleteQueue(queue));
  });
  await fetch(`${proxy.adminUrl}/api/nodes/a/drain`, { method: "POST" });
  await channel.purgeQueue("jobs");
  await channel.deleteQueue("jobs");

  proxy.to.a.heal();
  await until(async () => /"jobs".*holds messages/.test(await (await proxy.get("/api/fleet")).text()));
  expect([await depthOn(a, "jobs"), await depthOn(a, "replies")]).toEqual([5, 5]);
});

test("a node that took keyed publishes causes refusals for the queues that they could reach, through any proxy", async () => {
  const [one, two] = [await startBehindRelays([a, b]), await startBehindRelays([a, b])];
  const { channel } = await open(one.url);
  for (const queue of ["named", "bound", "unbound", "dead", "other"]) await channel.assertQueue(queue);
  await channel.assertQueue("dying", { deadLetterExchange: "", deadLetterRoutingKey: "dead" });
  for (const queue of ["bound", "unbound"]) await channel.bindQueue(queue, "amq.direct", "k");
  await until(async () => {
    for (let key = 0; key < 20; key++) {
      for (const queue of ["named", "dying"]) channel.sendToQueue(queue, Buffer.from("x"), keyed(key));
      channel.publish("amq.direct", "k", Buffer.from("x"), keyed(key));
    }
    await channel.waitForConfirms();
    return depthOn(b, "bound");
  });
  await channel.unbindQueue("unbound", "amq.direct", "k");
  await one.kill();
  two.to.b.refuse();
  for (const queue of ["named", "bound", "unbound", "dead"])
    await expect((await open(two.url)).channel.purgeQueue(queue), queue).rejects.toThrow(/406.*node b/);
  await (await open(two.url)).channel.purgeQueue("other");
});

test("with a node down that never took publishes, purges and deletes succeed, and it catches up on the deletes", async () => {
  const proxy = await startBehindRelays([a, b, c]);
  const { channel } = await open(proxy.url);
  const makeShop = async () => {
    expect((await proxy.api("PUT", "/vhosts/shop", {})).status).toBe(201);
    await (await open(`${proxy.url}/shop`)).channel.assertQueue("jobs");
  };
  await makeShop();
  expect((await proxy.api("PUT", "/vhosts/gone", {})).status).toBe(201);
  await fill((await open(`${b.url}/shop`)).channel, "jobs", 5);
  for (const queue of ["purged", "deleted", "purged-by-api", "deleted-by-api"]) {
    await channel.assertQueue(queue);
    await fill(channel, queue, 5);
  }
  proxy.to.c.refuse();
  expect(await channel.purgeQueue("purged")).toEqual({ messageCount: 5 });
  expect(await channel.deleteQueue("deleted")).toEqual({ messageCount: 5 });
  for (const path of [
    "queues/%2F/purged-by-api/contents",
    "queues/%2F/deleted-by-api",
    "vhosts/shop",
    "vhosts/gone",
  ])
    expect(await said(proxy.api("DELETE", `/${path}`))).toBe("204 ");
  await makeShop();
  proxy.to.c.heal();
  await allUp(proxy);
  expect(await names(c, "/queues/%2F")).toEqual(["purged", "purged-by-api"]);
  expect(await names(c, "/vhosts")).toEqual(["/", "shop"]);
  expect((await (await open(`${proxy.url}/shop`)).channel.checkQueue("jobs")).messageCount).toBe(0);
});

test("a purge through managementListen never lands on a node after its answer", async () => {
  const proxy = await startBehindRelays([a, b], { health: { downAfter: "60s", slowAfter: "60s" } });
  const { channel } = await open(proxy.url);
  await channel.assertQueue("jobs");
  proxy.to.b.amqp.holdNew();
  expect(await said(proxy.api("DELETE", "/queues/%2F/jobs/contents"))).toBe("204 ");
  await fill((await open(b.url)).channel, "jobs", 100);
  await proxy.to.b.amqp.releaseNew();
  expect(await depthOn(b, "jobs")).toBe(100);
});

test("a purge that a node does not answer fails, is not repeated, and takes nothing that is published afterwards", async () => {
  const proxy = await startBehindRelays([a, b]);
  const { channel } = await open(proxy.url);
  await channel.assertQueue("jobs");
  await fill(channel, "jobs", 5);
  const purger = (await open(proxy.url)).channel;
  proxy.to.a.amqp.refuseAt(Buffer.from([0, 50, 0, 30]));
  await expect(purger.purgeQueue("jobs")).rejects.toThrow(/406.*may be only partly purged/);
  await fill(channel, "jobs", 3);
  proxy.to.a.heal();
  await allUp(proxy);
  expect(await takeAll(channel, "jobs")).toHaveLength(8);
});

test("the purges and deletes that 0.2.0 wrote down for a node are reported, and never carried out", async () => {
  const { channel } = await open(a.url);
  for (const queue of ["purged", "deleted"]) {
    await channel.assertQueue(queue);
    await fill(channel, queue, 5);
  }
  await channel.bindQueue("deleted", "amq.fanout", "");
  const onB = (await open(b.url)).channel;
  await onB.assertQueue("purged");
  for (const each of [channel, onB]) await each.bindQueue("purged", "amq.direct", "k");
  await storeFixture("missed-purges-0.2.0", { a, b });
  const proxy = await startBehindRelays([a, b]);
  expect(await homeOf(proxy)).toBe("b");
  const events = await (await proxy.get("/api/events")).text();
  expect(events).toMatch(/node a missed purges or deletes, which are not made later/);
  for (const what of [/queue\.purge.{1,12}purged/, /queue\.delete.{1,12}deleted/])
    expect(events).toMatch(what);
  expect([await depthOn(a, "purged"), await depthOn(a, "deleted")]).toEqual([5, 5]);
  expect(await a.api("GET", "/exchanges/%2F/amq.fanout/bindings/source")).toEqual([]);
});

test("a drain that 0.2.0 left in mid-move goes on, in order", async () => {
  const [onA, onB] = [(await open(a.url)).channel, (await open(b.url)).channel];
  for (const channel of [onA, onB]) await channel.assertQueue("jobs");
  await fill(onA, "jobs", 50);
  await storeFixture("mid-move-0.2.0", { a, b });
  const proxy = await startBehindRelays([a, b], {}, { waitFor: "ready" });
  await proxy.untilState("a", "draining");
  const { channel } = await open(proxy.url);
  channel.sendToQueue("jobs", Buffer.from("50"));
  await channel.waitForConfirms();
  expect(await depthOn(b, "jobs")).toBe(1);
  const received: number[] = [];
  await channel.prefetch(5);
  await channel.consume("jobs", (message) => {
    received.push(Number(message!.content));
    channel.ack(message!);
  });
  await until(() => received.length === 51);
  expect(received).toEqual([...Array(51).keys()]);
  await proxy.untilState("a", "drained");
});

test("a node that is being drained serves while it is the only one left, and its drain then goes on", async () => {
  const proxy = await startBehindRelays([a, b]);
  const { channel } = await open(proxy.url);
  await channel.assertQueue("jobs");
  await fill(channel, "jobs", 5);
  await fetch(`${proxy.adminUrl}/api/nodes/a/drain`, { method: "POST" });
  expect(await homeOf(proxy)).toBe("b");
  proxy.to.b.refuse();
  await fill(channel, "jobs", 3);
  expect([await homeOf(proxy), await depthOn(a, "jobs")]).toEqual(["a", 8]);
  proxy.to.b.heal();
  await until(async () => (await homeOf(proxy)) === "b");
  expect(await takeAll(channel, "jobs")).toHaveLength(8);
  await proxy.untilState("a", "drained");

  // It has been said that it can be switched off.
  proxy.to.b.refuse();
  await proxy.untilState("b", "down");
  expect(await homeOf(proxy)).toBeUndefined();
});

test("a node that is being drained does not serve while it may lack a removal of access", async () => {
  await addUser(a, "fired", "secret");
  const proxy = await startBehindRelays([a, b]);
  const { channel } = await open(proxy.url);
  await channel.assertQueue("jobs");
  await fill(channel, "jobs", 5);
  await fetch(`${proxy.adminUrl}/api/nodes/a/drain`, { method: "POST" });
  proxy.to.a.refuse();
  await proxy.untilState("a", "down");
  expect(await said(proxy.api("DELETE", "/users/fired"))).toBe("204 ");
  await proxy.kill();
  proxy.to.b.refuse();
  proxy.to.a.heal();
  await proxy.start("alive");
  await until(async () => /undrained nodes answer/.test(await (await proxy.get("/api/fleet")).text()));
  expect(await canLogIn(proxy.port, "fired", "secret")).toBe(false);
});

test("a removal of access that too few nodes hold is answered 503 however often it is repeated", async () => {
  for (const user of ["narrowed", "fired"]) await addUser(a, user, "secret");
  const proxy = await startBehindRelays([a, b]);
  proxy.to.b.refuse();
  await proxy.untilState("b", "down");
  const narrow = () =>
    proxy.api("PUT", "/permissions/%2F/narrowed", { configure: "", write: "", read: "^x" });
  for (const round of ["first", "repeated", "restarted"]) {
    if (round === "restarted") await proxy.restart("ready");
    expect(await said(narrow()), round).toMatch(/^503 .*only 1 of 2 nodes/);
    expect(await said(proxy.api("DELETE", "/users/fired")), round).toMatch(/^503 .*only 1 of 2 nodes/);
    expect((await proxy.api("PUT", `/users/hired-${round}`, { password: round, tags: "" })).ok, round).toBe(
      true,
    );
  }
  proxy.to.b.heal();
  await allUp(proxy);
  expect([(await narrow()).status, (await proxy.api("DELETE", "/users/fired")).status]).toEqual([204, 404]);
  expect(await b.api("GET", "/permissions/%2F/narrowed")).toMatchObject({ read: "^x" });
});

test("the repeat of a revocation that had reached only the home outlasts that home", async () => {
  for (const user of ["narrowed", "fired", "dismissed"]) await addUser(a, user, "secret");
  const proxy = await startBehindRelays([a, b, c]);
  await allUp(proxy);
  proxy.to.b.api.refuse();
  const narrow = { configure: "", write: "", read: "^x" };
  await a.api("PUT", "/permissions/%2F/narrowed", narrow);
  for (const user of ["fired", "dismissed"]) await a.api("DELETE", `/users/${user}`);
  expect((await proxy.api("PUT", "/permissions/%2F/narrowed", narrow)).status).toBe(204);
  expect((await proxy.api("DELETE", "/users/fired")).status).toBe(404);
  // RabbitMQ 3 refuses this when a user is missing, and 4 does not.
  expect([204, 400]).toContain(
    (await proxy.api("POST", "/users/bulk-delete", { users: ["dismissed"] })).status,
  );
  proxy.to.a.refuse();
  proxy.to.b.heal();
  await until(async () => (await homeOf(proxy)) !== "a");
  proxy.to.a.heal();
  await allUp(proxy);
  for (const node of [a, b, c]) {
    expect(await node.api("GET", "/permissions/%2F/narrowed"), node.name).toMatchObject(narrow);
    expect(await names(node, "/users"), node.name).toEqual(expect.not.arrayContaining(["fired"]));
    expect(await names(node, "/users"), node.name).toEqual(expect.not.arrayContaining(["dismissed"]));
  }
});

test.each(["made directly", "made directly, after a restart", "swapped"])(
  "a node that catches up on policies never uncovers a hidden limit, with the ones above it %s",
  async (how) => {
    const policy = (pattern: string, priority: number, length: number) => ({
      pattern,
      priority,
      definition: { "max-length": length },
    });
    await a.api("PUT", "/policies/%2F/low", policy("^q", 0, 1));
    for (const [name, pattern] of [
      ["one", "^q1"],
      ["two", "^q2"],
    ])
      await a.api("PUT", `/policies/%2F/${name}`, policy(pattern, 5, 100));
    const proxy = await startBehindRelays([a, b]);
    const { channel } = await open(proxy.url);
    for (const queue of ["q1", "q2"]) {
      await channel.assertQueue(queue);
      await fill(channel, queue, 20);
    }
    proxy.to.a.refuse();
    await until(async () => (await homeOf(proxy)) === "b");
    if (how.endsWith("restart")) await proxy.restart("ready");
    const write = async (method: string, name: string, body?: object) =>
      expect((await proxy.api(method, `/policies/%2F/${name}`, body)).ok).toBe(true);
    if (how === "swapped") {
      await write("PUT", "cover", policy("^q", 9, 100));
      await write("PUT", "one", policy("^q2", 6, 200));
      await write("PUT", "two", policy("^q1", 6, 300));
      await write("DELETE", "cover");
    } else {
      await b.api("PUT", "/policies/%2F/new", policy("^q", 9, 200));
      for (const name of ["one", "two"]) await write("DELETE", name);
    }
    proxy.to.a.heal();
    await allUp(proxy);
    expect(await names(a, "/policies")).toEqual(await names(b, "/policies"));
    for (const queue of ["q1", "q2"]) expect(await depthOn(a, queue), queue).toBe(20);
  },
);

test("a first topic permission is a removal of access", async () => {
  await addUser(a, "limited", "secret");
  const proxy = await startBehindRelays([a, b]);
  proxy.to.b.refuse();
  await proxy.untilState("b", "down");
  const limit = () =>
    proxy.api("PUT", "/topic-permissions/%2F/limited", { exchange: "amq.topic", write: "^x", read: "^x" });
  for (const round of ["first", "repeated"])
    expect(await said(limit()), round).toMatch(/^503 .*only 1 of 2 nodes/);
  proxy.to.b.heal();
  await allUp(proxy);
  expect((await limit()).status).toBe(204);
});

test("a node takes over though it missed a write of which the home died with the only copy", async () => {
  const proxy = await startBehindRelays([a, b]);
  const { api, amqp } = proxy.to.a;
  // The home fails as the comparison that would copy the write begins.
  api.onSent = (chunk) =>
    chunk.includes("PUT /api/global-parameters/motd") && api.refuseAt(Buffer.from("GET /api/bindings"), amqp);
  expect((await proxy.api("PUT", "/global-parameters/motd", { value: "hello" })).status).toBe(503);
  await until(async () => (await homeOf(proxy)) === "b");
  await (await open(proxy.url)).channel.assertQueue("served");
  await proxy.untilState("b", "up");
});

test("a new permission is no removal of access, also where its user and its vhost have one name", async () => {
  await a.api("PUT", "/vhosts/shop", {});
  await addUser(a, "shop", "secret");
  const proxy = await startBehindRelays([a, b]);
  proxy.to.b.refuse();
  await proxy.untilState("b", "down");
  const granted = await proxy.api("PUT", "/permissions/shop/shop", { configure: "", write: "", read: ".*" });
  expect(granted.status).toBe(201);
});

test("a removal of a permission of Warren's own login says why it stays on the home alone", async () => {
  const proxy = await startBehindRelays([a, b]);
  await proxy.api("PUT", "/vhosts/shop", {});
  expect(await said(proxy.api("DELETE", "/permissions/shop/warren"))).toMatch(
    /^503 .*never changes its own login/,
  );
});

test("a write with no credentials is refused before Warren reads anything for it", async () => {
  const proxy = await startBehindRelays([a, b]);
  // Warren's own login can now read nothing, so a read for the write would fail it with 503.
  await a.ctl("set_user_tags", "warren", "management");
  try {
    const answer = await fetch(`http://127.0.0.1:${proxy.file.managementListen}/api/definitions`, {
      method: "POST",
      body: "{}",
    });
    expect(answer.status).toBe(401);
  } finally {
    await a.ctl("set_user_tags", "warren", "administrator");
  }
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

test("a client that an alarm blocks on one node can delete a queue of which that node holds nothing, and it goes there too", async () => {
  const proxy = await startBehindRelays([a, b]);
  const { channel, connection } = await open(proxy.url);
  for (const queue of ["doomed", "other"]) await channel.assertQueue(queue);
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
