/** Definitions that a comparison of two snapshots cannot keep right by itself. */

import { cp, rm } from "node:fs/promises";
import { join } from "node:path";
import { afterEach, beforeAll, expect, test } from "vitest";
import { type Rabbit, runCli, startNodes, tempDir, until } from "../support/index.ts";
import {
  addUser,
  canLogIn,
  definitions,
  endTest,
  homeOf,
  names,
  open,
  reset,
  startFleet,
  startPair,
} from "./harness.ts";
import { Relay } from "./relay.ts";
import { allUp, startBehindRelays, takeAll } from "./relayed.ts";

let a: Rabbit, b: Rabbit, c: Rabbit;

beforeAll(async () => {
  [a, b, c] = await startNodes(3, { plugins: ["rabbitmq_consistent_hash_exchange"] });
});

afterEach(async () => {
  await endTest();
  await Promise.all([a, b, c].map(reset));
});

const bindingsOn = async (node: Rabbit) =>
  (await node.api<any[]>("GET", "/exchanges/%2F/amq.match/bindings/source"))
    .map((each) => each.properties_key as string)
    .sort();

test("bindings keep the types of their arguments on a node that was away, and on one that is new", async () => {
  const proxy = await startBehindRelays([a, b]);
  const { channel } = await open(proxy.url);
  await channel.assertQueue("typed");
  proxy.to.b.refuse();
  await proxy.untilState("b", "down");
  const typed = (type: string, value: unknown) => ({ "!": type, value });
  const all = [
    { list: [1, "x", 70_000] },
    { n: 7 },
    { n: typed("int", 7) },
    { n: typed("long", 7), half: 0.5, yes: true },
    { at: typed("timestamp", 1_700_000_000), n: 300 },
    { raw: Buffer.from("bytes") },
  ];
  for (const values of all) await channel.bindQueue("typed", "amq.match", "", values);
  proxy.to.b.heal();
  proxy.reload({ ...proxy.file, nodes: [...proxy.file.nodes, c] });
  await proxy.untilState("c", "up");
  await allUp(proxy);
  expect(await bindingsOn(a)).toHaveLength(all.length);
  for (const node of [b, c]) {
    expect(await bindingsOn(node)).toEqual(await bindingsOn(a));
    const direct = (await open(node.url)).channel;
    direct.publish("amq.match", "", Buffer.from("x"), { headers: all[0] });
    await direct.waitForConfirms();
    expect(await takeAll(direct, "typed")).toEqual(["x"]);
  }
  for (const values of all) await channel.unbindQueue("typed", "amq.match", "", values);
  for (const node of [b, c]) expect(await bindingsOn(node)).toEqual([]);
});

test("check warns of a binding that cannot be copied from the API, and binding it again lets the node join", async () => {
  const proxy = await startBehindRelays([a]);
  const { channel } = await open(proxy.url);
  await channel.assertQueue("nested");
  const bind = () => channel.bindQueue("nested", "amq.match", "", { inner: { z: "1", a: "2" } });
  await bind();
  proxy.reload({ ...proxy.file, nodes: [...proxy.file.nodes, b] });
  const { stdout } = await runCli(["check", "--config", proxy.configFile]);
  expect(stdout).toMatch(/WARN .*a table among their arguments.*\n.*from "amq.match" to "nested"/);
  await expect.poll(async () => (await proxy.nodes())[1]?.reason).toMatch(/bind it again through Warren/);
  await bind();
  await proxy.untilState("b", "up");
  expect(await bindingsOn(b)).toEqual(await bindingsOn(a));
});

test("a consistent-hash exchange sends each key to the same queue on a new node, and no sample reaches a queue", async () => {
  const { channel } = await open(a.url);
  await channel.assertExchange("hashed", "x-consistent-hash");
  const weights = { m: 1, z: 4, b: 2, q: 1, a: 1 };
  for (const [queue, weight] of Object.entries(weights)) {
    await channel.assertQueue(queue);
    await channel.bindQueue(queue, "hashed", String(weight));
  }
  const before = await a.api("GET", "/vhosts/%2F?columns=tracing,description,tags,default_queue_type");
  await (await startFleet([a, b])).allUp();
  const routesOn = async (node: Rabbit) => {
    const direct = (await open(node.url)).channel;
    for (let key = 0; key < 60; key++) direct.publish("hashed", `key-${key}`, Buffer.from(`key-${key}`));
    await direct.waitForConfirms();
    const routes: string[][] = [];
    for (const queue of Object.keys(weights)) routes.push(await takeAll(direct, queue));
    return routes;
  };
  const wanted = await routesOn(a);
  expect(wanted.flat()).toHaveLength(60);
  expect(await routesOn(b)).toEqual(wanted);
  expect(await a.api("GET", "/vhosts/%2F?columns=tracing,description,tags,default_queue_type")).toEqual(
    before,
  );
});

test("tracing that a killed proxy left on while it sampled a ring is turned off, and an operator's is left on", async () => {
  const { channel } = await open(a.url);
  await channel.assertExchange("hashed", "x-consistent-hash");
  for (const queue of ["one", "two"]) {
    await channel.assertQueue(queue);
    await channel.bindQueue(queue, "hashed", "1");
  }
  const isTraced = async (node: Rabbit) =>
    (await node.api<any>("GET", "/vhosts/%2F?columns=tracing")).tracing;
  const [toA, toB] = [await Relay.to(a), await Relay.to(b)];
  toB.amqp.refuseAt(Buffer.from("\x00\x3c\x00\x28\x00\x00\x13warren.move.tracing", "latin1"), toB.api);
  const first = await startFleet([toA.entry, toB.entry]);
  await until(() => isTraced(b));
  await first.state("b", "down");
  await first.stop();
  expect(await isTraced(b)).toBe(true);

  await a.ctl("trace_on");
  await (await startFleet([a, b])).allUp();
  expect([await isTraced(a), await isTraced(b)]).toEqual([true, false]);
  await a.ctl("trace_off");
});

test("queues and exchanges named with dots, which the API cannot reach, are copied and removed", async () => {
  const { fleet, toB } = await startPair(a, b);
  const { channel } = await open(a.url);
  const whileAway = async (change: () => Promise<unknown>) => {
    toB.refuse();
    await fleet.state("b", "down");
    await change();
    toB.heal();
    await fleet.allUp();
    expect(await definitions(b)).toEqual(await definitions(a));
  };
  await whileAway(async () => {
    await channel.assertExchange(".", "direct");
    for (const queue of ["..", "."]) {
      await channel.assertQueue(queue);
      await channel.bindQueue(queue, ".", "..");
      await channel.bindQueue(queue, "amq.direct", "k");
    }
  });
  await whileAway(async () => {
    await channel.deleteQueue("..");
    await channel.unbindQueue(".", "amq.direct", "k");
    await channel.deleteExchange(".");
  });
  expect(await names(b, "/queues")).toEqual(["."]);
});

test("edits made directly on a home that then fails are carried forward, and a conflict waits for an operator", async () => {
  await addUser(a, "fired", "secret");
  await (await open(a.url)).channel.assertQueue("old");
  const { fleet, toA, toB } = await startPair(a, b);
  await fleet.synced();
  toA.refuse();
  await fleet.when(() => fleet.home() === "b");
  await a.api("DELETE", "/users/fired");
  await a.api("DELETE", "/queues/%2F/old");
  await a.api("PUT", "/policies/%2F/late", { pattern: "^x", definition: { "max-length": 77 } });
  await addUser(b, "hired", "secret");
  toA.heal();
  await fleet.allUp();
  for (const node of [a, b]) {
    expect(await names(node, "/users")).toEqual(["guest", "hired", "warren"]);
    expect([await names(node, "/policies"), await names(node, "/queues")]).toEqual([["late"], []]);
  }
  expect(fleet.events().flatMap(({ details }) => details)).toContain('removed user "fired"');

  await fleet.synced();
  toB.refuse();
  await fleet.when(() => fleet.home() === "a");
  for (const node of [a, b]) await node.api("PUT", "/users/hired", { password: node.name, tags: "" });
  toB.heal();
  await fleet.says("b", /no telling which side changed.*"hired".*warren adopt b/);
  await fleet.adopt("b", true);
  await fleet.allUp();
  expect(await canLogIn(b.port, "hired", "a")).toBe(true);
});

test("a home that is restored from an old copy of its disk is caught up from the others", async () => {
  await addUser(a, "fired", "secret");
  const proxy = await startBehindRelays([a, b, c]);
  const [data, backup] = [join(a.dir, "data"), tempDir()];
  await proxy.stop();
  await a.stop();
  await cp(data, backup, { recursive: true });
  await a.start();
  await proxy.start();
  expect(await homeOf(proxy)).toBe("a");
  await (await open(proxy.url)).channel.assertQueue("newer");
  expect((await proxy.api("DELETE", "/users/fired")).status).toBe(204);
  await proxy.stop();
  await a.kill();
  await rm(data, { recursive: true });
  await cp(backup, data, { recursive: true });
  await a.start();
  await proxy.start("ready");
  expect(await canLogIn(proxy.port, "fired", "secret")).toBe(false);
  await allUp(proxy);
  for (const node of [a, b, c])
    expect([await names(node, "/users"), await names(node, "/queues")]).toEqual([
      ["guest", "warren"],
      ["newer"],
    ]);
});

test("when every node has gone and the first returns, the status names the last home, whose return mends all", async () => {
  const proxy = await startBehindRelays([a, b, c]);
  for (const name of ["a", "b", "c"]) {
    await until(async () => (await homeOf(proxy)) === name);
    proxy.to[name].refuse();
  }
  await proxy.untilState("c", "down");
  proxy.to.a.heal();
  await until(async () =>
    (await proxy.nodes())[0].reason.startsWith("start node c, the last home; node a is stale"),
  );
  proxy.to.c.heal();
  await proxy.untilState("a", "up");
});

test("a reload with a new node and a glob that cannot be read changes nothing, and check says why", async () => {
  const proxy = await startBehindRelays([a]);
  proxy.reload({
    ...proxy.file,
    nodes: [...proxy.file.nodes, b],
    spread: [{ routingKey: "[z-a]", by: "message" }],
  });
  await until(() => JSON.stringify(proxy.logs).includes("ranges run upward"));
  expect(await proxy.nodes()).toHaveLength(1);
  const { code, stdout, stderr } = await runCli(["check", "--config", proxy.configFile]);
  expect([code, stdout + stderr]).toEqual([
    1,
    expect.stringMatching(/spread\[0\]\.routingKey.*ranges run upward/),
  ]);
});
