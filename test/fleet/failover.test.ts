import { setTimeout as sleep } from "node:timers/promises";
import { afterEach, beforeAll, expect, test } from "vitest";
import { ADMIN, type Rabbit, reservePort, runCli, startNodes, until } from "../support/index.ts";
import {
  addUser,
  afterTest,
  canLogIn,
  definitions,
  endTest,
  homeOf,
  names,
  newLedger,
  open,
  recordOn,
  reset,
  startProxy,
} from "./harness.ts";
import { Relay } from "./relay.ts";

let a: Rabbit, b: Rabbit, c: Rabbit;

beforeAll(async () => {
  [a, b, c] = await startNodes(3);
});

afterEach(async () => {
  await endTest();
  await Promise.all([a, b, c].map(reset));
});

test("a frozen home goes unnoticed by clients, and a paused proxy marks no node down", async () => {
  const warren = await startProxy({ nodes: [a, b] });
  const ledger = newLedger();
  await (await ledger.channel(warren.url)).assertQueue("jobs");
  await ledger.consume(warren.url, "jobs");
  await ledger.publish(warren.url, { routingKey: "jobs" });
  await ledger.flowing();

  warren.child.signal("SIGSTOP");
  await sleep(5000);
  warren.child.signal("SIGCONT");
  await ledger.flowing();
  expect(warren.logs.filter(({ msg }) => msg === "node is down")).toEqual([]);
  expect(await homeOf(warren)).toBe("a");

  a.freeze();
  await ledger.flowing();
  expect(await homeOf(warren)).toBe("b");
  a.thaw();
  await warren.untilState("a", "up");
  expect(await ledger.finish()).toMatchObject({ lost: 0, errors: [] });
});

test("a node that was away routes as the old home did, and never lets in a deleted user or an old password", async () => {
  await addUser(a, "fired", "secret");
  await addUser(a, "app", "old");
  const warren = await startProxy({ nodes: [a, b] });
  const { channel, connection } = await open(warren.url);
  await channel.assertExchange("events", "topic");
  for (const queue of ["stays", "deleted-over-amqp", "deleted-directly"]) {
    await channel.assertQueue(queue);
    await channel.bindQueue(queue, "events", "all");
  }
  for (const key of ["unbound-over-amqp", "unbound-directly"])
    await channel.bindQueue("stays", "events", key);
  expect(await canLogIn(b.port, "fired", "secret")).toBe(true);

  await b.kill();
  await warren.untilState("b", "down");
  await channel.assertQueue("declared-over-amqp");
  await channel.bindQueue("declared-over-amqp", "events", "all");
  await channel.deleteQueue("deleted-over-amqp");
  await channel.unbindQueue("stays", "events", "unbound-over-amqp");
  await connection.close();
  await a.api("PUT", "/queues/%2F/declared-directly", { durable: true });
  await a.api("POST", "/bindings/%2F/e/events/q/declared-directly", { routing_key: "all" });
  await a.api("DELETE", "/queues/%2F/deleted-directly");
  await a.api("DELETE", "/bindings/%2F/e/events/q/stays/unbound-directly");
  await a.api("PUT", "/policies/%2F/short", { pattern: "^stays$", definition: { "max-length": 1 } });
  await a.api("DELETE", "/users/fired");
  await a.api("PUT", "/users/app", { password: "new", tags: "" });
  const wanted = await definitions(a);

  let watching = true;
  const watcher = (async () => {
    const tries: boolean[] = [];
    for (; watching; await sleep(30)) {
      tries.push(await canLogIn(warren.port, "fired", "secret"), await canLogIn(warren.port, "app", "old"));
    }
    return tries;
  })();
  afterTest(() => (watching = false));
  await warren.restart("ready");
  await b.start();
  await warren.untilState("b", "up");
  await a.kill();
  await until(async () => (await homeOf(warren)) === "b");

  const after = (await open(warren.url)).channel;
  const returned: string[] = [];
  after.on("return", ({ fields }) => returned.push(fields.routingKey));
  for (const key of ["all", "all", "unbound-over-amqp", "unbound-directly"]) {
    after.publish("events", key, Buffer.from(key), { mandatory: true });
  }
  await after.waitForConfirms();
  expect(returned).toEqual(["unbound-over-amqp", "unbound-directly"]);
  const counts = {};
  for (const queue of await names(b, "/queues")) counts[queue] = (await after.checkQueue(queue)).messageCount;
  expect(counts).toEqual({ stays: 1, "declared-over-amqp": 2, "declared-directly": 2 });
  expect(await definitions(b)).toEqual(wanted);
  expect(await canLogIn(warren.port, "app", "new")).toBe(true);
  watching = false;
  expect(new Set(await watcher)).toEqual(new Set([false]));
});

test("a fanout subscriber on another proxy misses no message while a node rejoins", async () => {
  // Each proxy has its own way to the node, so the subscriber's can be the later to see it.
  const relays = [await Relay.to(b), await Relay.to(b)];
  const spread = [{ exchange: "amq.fanout", by: "message" }];
  const publishing = await startProxy({ nodes: [a, relays[0].entry], spread });
  const subscribing = await startProxy({ nodes: [a, relays[1].entry], spread });
  const ledger = newLedger();
  await ledger.subscribe(subscribing.url, "amq.fanout");
  await b.kill();
  relays[1].refuse();
  await Promise.all([publishing, subscribing].map((proxy) => proxy.untilState("b", "down")));
  await ledger.publish(publishing.url, { exchange: "amq.fanout", routingKey: "" }, 2);

  await b.start();
  await until(async () => (await publishing.nodes())[1].reason.includes("another proxy has fenced it"));
  await ledger.flowing();
  relays[1].heal();
  await publishing.untilState("b", "up");
  await until(
    async () => (await b.api<any>("GET", "/exchanges/%2F/amq.fanout")).message_stats?.publish_out > 0,
    { intervalMs: 250 },
  );
  expect(await ledger.finish()).toEqual({ lost: 0, duplicated: 0, errors: [] });
});

test("two proxies agree on the home after each failure, and both obey a drain given to one", async () => {
  const relays = await Promise.all([a, b, c].map((node) => Relay.to(node)));
  const nodes = relays.map(({ entry }) => entry);
  const proxies = [await startProxy({ nodes }), await startProxy({ nodes: nodes.toReversed() })];
  const everywhere = (name: string, state: string) =>
    Promise.all(proxies.map((proxy) => proxy.untilState(name, state)));
  const homes = () => Promise.all(proxies.map(homeOf));
  const ledger = newLedger();
  await (await ledger.channel(proxies[0].url)).assertQueue("jobs");
  await ledger.consume(proxies[0].url, "jobs");
  await ledger.publish(proxies[1].url, { routingKey: "jobs", headers: (id) => ({ "x-warren-key": id }) });

  for (const [failing, next] of [
    [0, "b"],
    [1, "a"],
    [2, "a"],
  ] as const) {
    relays[failing].refuse();
    await everywhere(nodes[failing].name, "down");
    expect(await homes()).toEqual([next, next]);
    relays[failing].heal();
    await everywhere(nodes[failing].name, "up");
    expect(await homes()).toEqual([next, next]);
  }

  // The other proxy's publisher goes on, and its keys would refill the node if that proxy did not obey.
  expect(await runCli(["drain", "a", "--admin", String(proxies[0].adminPort)])).toMatchObject({ code: 0 });
  await everywhere("a", "drained");
  expect(await homes()).toEqual(["b", "b"]);
  const onA = (await open(a.url)).channel;
  const seen: unknown[] = [];
  await onA.consume("jobs", (message) => seen.push(message), { priority: 10 });
  await ledger.flowing();
  expect(seen).toEqual([]);
  await onA.close();

  expect(await runCli(["undrain", "a", "--admin", String(proxies[1].adminPort)])).toMatchObject({ code: 0 });
  await everywhere("a", "up");
  expect(await ledger.finish()).toMatchObject({ lost: 0, errors: [] });
});

test("a user deleted through managementListen just before the home is killed stays deleted, and a wiped home is refilled", async () => {
  await addUser(a, "fired", "secret");
  await addUser(a, "app", "secret");
  const port = await reservePort();
  const warren = await startProxy({ nodes: [a, b], managementListen: port });
  const call = (method: string, path: string, password: string = ADMIN.password, body?: object) =>
    fetch(`http://127.0.0.1:${port}${path}`, {
      method,
      headers: {
        authorization: `Basic ${btoa(`${ADMIN.username}:${password}`)}`,
        "content-type": "application/json",
      },
      ...(body && { body: JSON.stringify(body) }),
    });
  expect(await (await call("GET", "/")).text()).toContain("RabbitMQ Management");
  expect((await call("DELETE", "/api/users/fired", "wrong")).status).toBe(401);
  expect((await call("PUT", "/api/queues/%2F/jobs", undefined, { durable: true })).status).toBe(201);
  expect(await names(b, "/queues")).toEqual(["jobs"]);

  expect((await call("DELETE", "/api/users/fired")).status).toBe(204);
  await a.wipe();
  await until(async () => (await homeOf(warren)) === "b");
  expect(await canLogIn(warren.port, "fired", "secret")).toBe(false);
  expect(await (await call("GET", "/api/overview")).json()).toMatchObject({ node: "b@localhost" });

  // The proxy that meets the wiped node knows nothing of what happened.
  const wanted = await definitions(b);
  await warren.kill();
  await a.start();
  await warren.start();
  expect(await homeOf(warren)).toBe("b");
  expect(await definitions(a)).toEqual(wanted);
  expect(await names(a, "/users")).toEqual(["app", "guest", "warren"]);
});

test("a home wiped while no proxy runs is refilled, and a whole fleet restarts in another order with its definitions whole", async () => {
  const warren = await startProxy({ nodes: [a, b, c] });
  const { channel, connection } = await open(warren.url);
  await channel.assertQueue("jobs");
  await channel.bindQueue("jobs", "amq.topic", "jobs.#");
  await connection.close();
  await c.kill();
  await addUser(a, "late", "secret");
  await until(
    async () =>
      (await names(b, "/users")).includes("late") && (await recordOn(b)).nodes.some(({ stale }) => stale.set),
  );
  await until(async () => JSON.stringify(await definitions(a)) === JSON.stringify(await definitions(b)));
  const wanted = await definitions(a);
  await warren.kill();
  await Promise.all([a.wipe(), b.stop()]);

  // The stale node and the empty one come first, and neither may serve.
  await Promise.all([c.start(), a.start()]);
  await warren.start("alive");
  await until(async () =>
    /only 1 of 3.*warren promote/.test((await (await warren.get("/api/fleet")).json()).reason),
  );
  expect((await warren.get("/readyz")).status).toBe(503);
  await b.start();
  for (const node of [a, b, c]) await warren.untilState(node.name, "up");
  expect(await homeOf(warren)).toBe("b");
  for (const node of [a, b, c]) expect(await definitions(node)).toEqual(wanted);
});
