import { createServer } from "node:http";
import { afterEach, beforeAll, expect, test } from "vitest";
import { listen } from "../../src/support/listen.ts";
import { startBrowser } from "../admin/browser.ts";
import { ADMIN, type Rabbit, runCli, startNode, until, type Warren } from "../support/index.ts";
import {
  addUser,
  afterTest,
  endTest,
  fill,
  homeOf,
  names,
  newLedger,
  open,
  reset,
  startProxy,
} from "./harness.ts";
import { allUp, depthOn, startBehindRelays, takeAll } from "./relayed.ts";

let a: Rabbit, b: Rabbit;

beforeAll(async () => {
  [a, b] = await Promise.all([startNode("a"), startNode("b", { extraConfig: "max_message_size = 524288" })]);
});

afterEach(async () => {
  await endTest();
  await Promise.all([a, b].map(reset));
});

const cli = (warren: Warren, ...args: string[]) =>
  runCli([...args, "--admin", `127.0.0.1:${warren.adminPort}`]);
const reloads = (warren: Warren) => warren.logs.filter(({ msg }) => /^config (not )?reloaded/.test(msg));

test("--move carries what no one consumes to the home as it was, and says why when it cannot", async () => {
  const onA = (await open(a.url)).channel;
  await onA.assertQueue("idle", { autoDelete: true });
  await onA.assertQueue("copied");
  await onA.assertQueue("bulk", { arguments: { "x-queue-type": "quorum" } });
  await onA.assertQueue("signed");
  await onA.bindQueue("idle", "amq.topic", "orders.*");
  await onA.bindQueue("copied", "amq.topic", "audit");
  await addUser(a, "app", "secret");
  const warren = await startProxy({ nodes: [b, a] });
  expect(await homeOf(warren)).toBe("a");

  const big = Buffer.alloc(300_000, "body");
  const headers = {
    CC: ["audit"],
    when: { "!": "timestamp", value: 7 },
    id: { "!": "long", value: 2n ** 53n + 1n },
  };
  const properties = {
    persistent: true,
    priority: 3,
    messageId: "m",
    correlationId: "c",
    replyTo: "r",
    timestamp: 5,
    type: "t",
    headers,
  };
  onA.publish("amq.topic", "orders.new", big, properties);
  await fill(onA, "bulk", 1000);
  const original = await onA.get("copied", { noAck: true });
  const app = (await open(a.url.replace(`${ADMIN.username}:${ADMIN.password}`, "app:secret"))).channel;
  for (const userId of [undefined, "app"]) app.sendToQueue("signed", Buffer.from("x"), { userId });
  await app.waitForConfirms();

  const first = cli(warren, "drain", "a", "--move");
  const advice = /set_user_tags warren administrator impersonator/;
  await until(async () => advice.test(JSON.stringify(await warren.nodes())));
  await b.api("PUT", "/users/warren", { password: ADMIN.password, tags: "administrator,impersonator" });
  const second = await cli(warren, "drain", "a", "--move", "--json");
  expect(JSON.parse(second.stdout)).toMatchObject({ state: "drained", drain: { moved: 1003 } });
  expect(await first).toMatchObject({ code: 0, stdout: expect.stringContaining("1003 messages were moved") });

  // Client libraries round this header, so it is read as text.
  const exact = await fetch(`${b.managementUrl}/api/queues/%2F/idle/get`, {
    method: "POST",
    headers: { authorization: `Basic ${btoa(`${ADMIN.username}:${ADMIN.password}`)}` },
    body: JSON.stringify({ count: 1, ackmode: "ack_requeue_true", encoding: "auto", truncate: 1 }),
  });
  expect(await exact.text()).toContain('"id":9007199254740993');
  const onB = (await open(b.url)).channel;
  const moved = await onB.get("idle");
  expect(moved && [moved.fields.routingKey, moved.content.equals(big), moved.properties]).toEqual([
    "orders.new",
    true,
    original && original.properties,
  ]);
  const counts = {};
  for (const queue of ["copied", "bulk", "signed"])
    counts[queue] = (await onB.checkQueue(queue)).messageCount;
  expect(counts).toEqual({ copied: 0, bulk: 1000, signed: 2 });
  expect((await names(b, "/exchanges")).filter((name) => name.startsWith("warren."))).toEqual([]);
});

const logged = (warren: Warren, pattern: RegExp) => warren.logs.filter(({ msg }) => pattern.test(msg));
const drainWithMove = (warren: Warren) =>
  fetch(`${warren.adminUrl}/api/nodes/a/drain?move=true`, { method: "POST" });
const waiting = async (warren: Warren) => (await warren.nodes())[0].drain?.queues[0];
const quorum = (limit: number) => ({ arguments: { "x-queue-type": "quorum", "x-delivery-limit": limit } });

test.each([20, 2])(
  "a message that the new node refuses stops the carry, and each try keeps all the rest under a delivery limit of %i",
  async (limit) => {
    const { channel } = await open(a.url);
    await channel.assertQueue("jobs", quorum(limit));
    for (let index = 0; index < 300; index++)
      channel.sendToQueue("jobs", Buffer.from(String(index).padEnd(index === 20 ? 534_000 : 3)));
    await channel.waitForConfirms();
    const warren = await startBehindRelays([a, b]);
    warren.to.b.delay(2);
    for (const tries of [1, 2]) {
      await drainWithMove(warren);
      await until(() => logged(warren, /was not moved: .*larger than/).length === tries);
      await expect
        .poll(() => waiting(warren))
        .toMatchObject({
          note: expect.stringMatching(/^not moved: /),
          remedy: expect.stringMatching(/again/),
        });
    }
    // A new mover does not try again either.
    await warren.restart("ready");
    await expect.poll(() => waiting(warren)).toMatchObject({ note: expect.stringMatching(/^not moved: /) });
    expect(logged(warren, /^carrying/)).toHaveLength(2);
    const bodies = [];
    for (const node of [b, a]) bodies.push(...(await takeAll((await open(node.url)).channel, "jobs")));
    expect(bodies.map(Number)).toEqual(Array.from({ length: 300 }, (_, index) => index));
  },
);

test("a drain fails over messages that left the old node and never reached the new one", async () => {
  await addUser(a, "app", "secret");
  const { channel } = await open(a.url.replace(`${ADMIN.username}:${ADMIN.password}`, "app:secret"));
  await channel.assertQueue("signed", quorum(2));
  // Neither node takes it from Warren's login, and its queue drops it when it is requeued a third time.
  channel.sendToQueue("signed", Buffer.from("x"), { userId: "app" });
  await channel.waitForConfirms();
  for (let returns = 0; returns < 2; returns++)
    channel.reject(await until(() => channel.get("signed")), true);
  await b.api("PUT", "/users/warren", { password: ADMIN.password, tags: "administrator" });
  await a.api("PUT", "/permissions/%2F/warren", { configure: "^(?!warren.move)", write: ".*", read: ".*" });
  afterTest(() => a.api("PUT", "/permissions/%2F/warren", { configure: ".*", write: ".*", read: ".*" }));
  const warren = await startProxy({ nodes: [a, b] });
  expect(await cli(warren, "drain", "a", "--move")).toMatchObject({
    code: 1,
    stderr: expect.stringContaining("1 of its messages left node a without reaching node b"),
  });
  expect((await warren.nodes())[0].state).toBe("draining");
});

test("a carry that breaks twice is not tried again until the command is", async () => {
  const { channel } = await open(a.url);
  await channel.assertQueue("jobs", quorum(20));
  await fill(channel, "jobs", 300);
  const warren = await startBehindRelays([a, b]);
  await b.api("PUT", "/permissions/%2F/warren", { configure: "^(?!warren.move)", write: ".*", read: ".*" });
  afterTest(() => b.api("PUT", "/permissions/%2F/warren", { configure: ".*", write: ".*", read: ".*" }));
  await drainWithMove(warren);
  await expect
    .poll(() => waiting(warren))
    .toMatchObject({ note: expect.stringMatching(/ACCESS_REFUSED/), remedy: expect.stringMatching(/twice/) });
  expect(logged(warren, /^carrying/)).toHaveLength(2);
  await b.api("PUT", "/permissions/%2F/warren", { configure: ".*", write: ".*", read: ".*" });
  expect(await cli(warren, "drain", "a", "--move")).toMatchObject({ code: 0 });
  expect(await depthOn(b, "jobs")).toBe(300);
});

test("a purge or an if-empty that cannot stop a carry to a slow node is refused, and takes no newer message later", async () => {
  const onA = (await open(a.url)).channel;
  await onA.assertQueue("jobs");
  await fill(onA, "jobs", 10_000);
  const warren = await startBehindRelays([a, b], { health: { downAfter: "60s", slowAfter: "60s" } });
  const [purger, deleter] = [(await open(warren.url)).channel, (await open(warren.url)).channel];
  warren.to.b.amqp.delay(50);
  const draining = cli(warren, "drain", "a", "--vhost", "/", "--move");
  await until(async () => (await depthOn(b, "jobs")) > 0, { intervalMs: 5 });
  warren.to.b.amqp.cut();
  const [purge, deletion] = await Promise.all([
    warren.api("DELETE", "/queues/%2F/jobs/contents"),
    warren.api("DELETE", "/queues/%2F/jobs?if-empty=true"),
    expect(purger.purgeQueue("jobs")).rejects.toThrow(/406.*between two nodes/),
    expect(deleter.deleteQueue("jobs", { ifEmpty: true })).rejects.toThrow(/406.*between two nodes/),
  ]);
  expect([purge.status, deletion.status]).toEqual([503, 503]);
  warren.to.b.delay(0);
  warren.to.b.heal();
  await fill((await open(warren.url)).channel, "jobs", 100);
  expect(await draining).toMatchObject({ code: 0 });
  expect(await depthOn(b, "jobs")).toBe(10_100);
});

test("messages with no delivery left outlast each refused carry, though neither node takes their user_id", async () => {
  await (await open(a.url)).channel.assertQueue("jobs", quorum(2));
  await addUser(a, "app", "secret");
  await b.api("PUT", "/users/warren", { password: ADMIN.password, tags: "administrator" });
  const app = (await open(a.url.replace(`${ADMIN.username}:${ADMIN.password}`, "app:secret"))).channel;
  for (let index = 0; index < 50; index++)
    app.sendToQueue("jobs", Buffer.from(String(index)), { userId: "app" });
  await app.waitForConfirms();
  const warren = await startBehindRelays([a, b]);
  for (const tries of [1, 2, 3, 4]) {
    await drainWithMove(warren);
    await until(() => logged(warren, /was not moved: .*user_id/).length === tries || depthOn(b, "jobs"));
  }
  await until(async () => (await depthOn(a, "jobs")) + (await depthOn(b, "jobs")) >= 50);
  const bodies = [];
  for (const node of [b, a]) bodies.push(...(await takeAll((await open(node.url)).channel, "jobs")));
  expect(new Set(bodies).size).toBe(50);
});

test("a queue that could not outlast a broken carry is left to its consumers", async () => {
  const { channel } = await open(a.url);
  await channel.assertQueue("jobs", quorum(1));
  await fill(channel, "jobs", 10);
  const warren = await startBehindRelays([a, b]);
  await drainWithMove(warren);
  await expect.poll(async () => (await waiting(warren))?.note).toMatch(/so low a delivery limit/);
  expect(logged(warren, /^carrying/)).toEqual([]);
});

test("no command carries a queue again once proxies that died have used up its deliveries", async () => {
  const { channel } = await open(a.url);
  await channel.assertQueue("jobs", quorum(2));
  await fill(channel, "jobs", 500);
  const warren = await startBehindRelays([a, b], { health: { downAfter: "60s", slowAfter: "60s" } });
  warren.to.b.amqp.delay(300);
  await drainWithMove(warren);
  for (const _ of [1, 2]) {
    await until(async () => (await depthOn(a, "jobs")) === 0, { intervalMs: 5 });
    await warren.kill();
    await until(async () => (await depthOn(a, "jobs")) > 0);
    await warren.restart("ready");
  }
  await expect.poll(async () => (await waiting(warren))?.remedy).toMatch(/twice/);
  await drainWithMove(warren);
  await expect.poll(async () => (await waiting(warren))?.note).toMatch(/so low a delivery limit/);
  expect(await depthOn(a, "jobs")).toBeGreaterThan(0);
}, 240_000);

test("what a failover left on a node is not carried into a queue where it would push newer messages out", async () => {
  const warren = await startBehindRelays([a, b]);
  const { channel } = await open(warren.url);
  await channel.assertQueue("jobs", { maxLength: 5 });
  await fill(channel, "jobs", 5);
  warren.to.a.refuse();
  await until(async () => (await homeOf(warren)) === "b");
  for (let index = 5; index < 10; index++) channel.sendToQueue("jobs", Buffer.from(String(index)));
  await channel.waitForConfirms();
  warren.to.a.heal();
  await allUp(warren);
  await drainWithMove(warren);
  await expect.poll(async () => (await waiting(warren))?.note).toMatch(/could push newer messages out/);
  expect(await takeAll((await open(b.url)).channel, "jobs")).toEqual(["5", "6", "7", "8", "9"]);
  await expect.poll(() => depthOn(b, "jobs")).toBe(5);
});

test("a carry that broke is not repeated into a length limit that has no room for its duplicates", async () => {
  const { channel } = await open(a.url);
  await channel.assertQueue("jobs", { maxLength: 6000 });
  await fill(channel, "jobs", 6000);
  const warren = await startBehindRelays([a, b], { health: { downAfter: "60s", slowAfter: "60s" } });
  warren.to.a.amqp.delay(200);
  await drainWithMove(warren);
  await until(async () => (await depthOn(b, "jobs")) > 0, { intervalMs: 5 });
  warren.to.a.amqp.breakSockets();
  warren.to.a.delay(0);
  await expect.poll(async () => (await waiting(warren))?.note).toMatch(/has a length limit/);
  await warren.stop();
  const left = await Promise.all([a, b].map(async ({ url }) => takeAll((await open(url)).channel, "jobs")));
  expect(new Set(left.flat()).size).toBe(6000);
});

test("what a carry sent into an alarm does not arrive after a purge", async () => {
  const onA = (await open(a.url)).channel;
  await onA.assertQueue("jobs");
  await fill(onA, "jobs", 3000);
  const warren = await startBehindRelays([a, b]);
  warren.to.b.amqp.delay(1000);
  afterTest(() => b.ctl("set_vm_memory_high_watermark", "0.4"));
  await drainWithMove(warren);
  await until(() => logged(warren, /^carrying/).length > 0);
  await b.ctl("set_vm_memory_high_watermark", "0");
  warren.to.b.amqp.delay(0);
  await until(async () => (await warren.api("DELETE", "/queues/%2F/jobs/contents")).ok, {
    timeoutMs: 120_000,
  });
  await b.ctl("set_vm_memory_high_watermark", "0.4");
  await warren.untilState("a", "drained");
  expect(await depthOn(b, "jobs")).toBe(0);
});

test("a carry stops while the new node is fenced, and goes on afterwards with no duplicate", async () => {
  const onA = (await open(a.url)).channel;
  await onA.assertQueue("jobs");
  await fill(onA, "jobs", 20_000);
  const warren = await startBehindRelays([a, b], { health: { downAfter: "60s", slowAfter: "500ms" } });
  await allUp(warren);
  warren.to.b.amqp.delay(20);
  await fetch(`${warren.adminUrl}/api/nodes/a/drain?move=true&vhost=%2F`, { method: "POST" });
  await until(async () => (await depthOn(b, "jobs")) > 0, { intervalMs: 5 });
  warren.to.b.delay(1000);
  await (await open(warren.url)).channel.assertQueue("missed");
  await warren.untilState("b", "syncing");
  await until(async () => (await onA.checkQueue("jobs")).consumerCount === 0);
  expect(await depthOn(a, "jobs")).toBeGreaterThan(0);
  warren.to.b.delay(0);
  expect(await cli(warren, "drain", "a", "--vhost", "/")).toMatchObject({ code: 0 });
  expect(await depthOn(b, "jobs")).toBe(20_000);
});

test("a drain that is given while sync mends the other node waits for that", async () => {
  const proxy = await startBehindRelays([a, b]);
  // Mending takes several calls, so it lasts until the command has come.
  proxy.to.b.api.delay(300);
  await (await open(b.url)).channel.assertExchange("stray", "fanout");
  await proxy.untilState("b", "syncing");
  const answer = fetch(`${proxy.adminUrl}/api/nodes/a/drain?to=b&move=true`, { method: "POST" });
  await proxy.nodes();
  proxy.to.b.api.delay(0);
  expect(await (await answer).json()).toMatchObject({ draining: true });
});

test("what appears on the new node in a move stays, also for a proxy that starts later", async () => {
  const first = await startProxy({ nodes: [a, b] });
  expect(await cli(first, "drain", "a", "--vhost", "/", "--to", "b")).toMatchObject({ code: 0 });
  const { channel, connection } = await open(b.url);
  await channel.assertQueue("theirs");
  await channel.bindQueue("theirs", "amq.fanout", "");
  await connection.close();
  const drift = async (warren: Warren) =>
    JSON.stringify((await (await warren.get("/api/fleet")).json()).drift);
  await expect.poll(() => drift(first)).toMatch(/binding from[^,]*may need it/);
  await until(
    async () => JSON.stringify(await b.api("GET", "/global-parameters")).match(/outsiders\//g)!.length >= 2,
  );
  await first.stop();
  const second = await startProxy({ nodes: [a, b] });
  expect(await drift(second)).toMatch(/binding from[^,]*may need it/);
});

test("status, promote and adopt say what they do and why they will not", async () => {
  await (await open(a.url)).channel.assertQueue("ours");
  await (await open(b.url)).channel.assertQueue("theirs\x1b[2J");
  const warren = await startProxy({ nodes: [a, b] }, { waitFor: "alive" });
  await expect
    .poll(() => cli(warren, "status"))
    .toMatchObject({ code: 1, stdout: expect.stringMatching(/Not serving: .*warren promote/) });
  expect(await cli(warren, "promote", "z")).toMatchObject({
    code: 1,
    stderr: 'error: no node is named "z"; the nodes are a, b\n',
  });
  expect(await cli(warren, "promote", "a")).toMatchObject({ code: 0 });
  await warren.untilState("a", "up");
  expect(await cli(warren, "drain", "a")).toMatchObject({
    code: 1,
    stderr: expect.stringMatching(/no other node is up/),
  });

  const listed = await cli(warren, "adopt", "b");
  expect(listed).toMatchObject({
    code: 1,
    stdout: expect.stringContaining('queue "theirs'),
    stderr: expect.stringContaining("--yes"),
  });
  expect(listed.stdout).not.toContain("\x1b");
  expect(await names(b, "/queues")).toHaveLength(1);
  expect(await cli(warren, "adopt", "b", "--yes")).toMatchObject({ code: 0 });
  await warren.untilState("b", "up");
  expect(await names(b, "/queues")).toEqual(["ours"]);

  expect(await cli(warren, "promote", "b")).toMatchObject({ code: 0 });
  expect((await cli(warren, "status")).stdout).toMatch(/^a +up .*\nb +up \(home\) /m);
  expect(JSON.parse((await cli(warren, "status", "--json")).stdout)).toMatchObject([
    { name: "a" },
    { name: "b", home: true },
  ]);

  const adminToken = "a-token-of-some-length";
  warren.reload({ nodes: [a, b], adminToken });
  await until(() => reloads(warren).length === 1);
  expect(await cli(warren, "promote", "a")).toMatchObject({
    code: 1,
    stderr: expect.stringContaining("WARREN_ADMIN_TOKEN"),
  });
  expect(await homeOf(warren)).toBe("b");
  expect(
    await runCli(["promote", "a", "--admin", String(warren.adminPort)], {
      env: { WARREN_ADMIN_TOKEN: adminToken },
    }),
  ).toMatchObject({ code: 0 });
  await warren.kill();
  expect(await cli(warren, "status")).toMatchObject({
    code: 1,
    stderr: expect.stringMatching(/^error: no proxy answers.*--admin\n$/),
  });
});

test("another site's page in a browser cannot drain a node, and the proxy's own page can", async () => {
  const warren = await startProxy({ nodes: [a, b] });
  const site = createServer((_request, response) => response.end("another site"));
  const { port } = await listen(site, { host: "127.0.0.1", port: 0 });
  afterTest(() => site.close().closeAllConnections());
  const browser = await startBrowser();
  afterTest(() => browser.close());
  const page = await browser.newPage();
  const target = `${warren.adminUrl}/api/nodes/b/drain`;
  const postFrom = async (url: string) => {
    await page.goto(url);
    await page.evaluate(
      (to) =>
        fetch(to, { method: "POST", mode: "no-cors" }).then(
          () => {},
          () => {},
        ),
      target,
    );
    return (await warren.nodes())[1].draining;
  };
  for (const host of ["127.0.0.1", "localhost"]) expect(await postFrom(`http://${host}:${port}`)).toBe(false);
  expect(await postFrom(`${warren.adminUrl}/healthz`)).toBe(true);
});

test("an upgrade: an empty node is added, and the old one is drained and switched off, with no error, loss or duplicate", async () => {
  const warren = await startProxy({ nodes: [b] });
  const [work, news] = [newLedger(), newLedger()];
  const setup = await work.channel(warren.url);
  await setup.assertQueue("jobs");
  await setup.assertQueue("backlog");
  await fill(setup, "backlog", 500);
  await work.consume(warren.url, "jobs");
  await work.publish(warren.url, { routingKey: "jobs" }, 3);
  await news.subscribe(warren.url, "amq.fanout");
  await news.publish(warren.url, { exchange: "amq.fanout", routingKey: "" });

  warren.reload({ nodes: [a, b] });
  await warren.untilState("a", "up");
  expect(await homeOf(warren)).toBe("b");
  warren.reload({ nodes: [a] });
  await until(() => reloads(warren).length === 2);
  expect(reloads(warren)[1].reason).toMatch(/node b holds \d+ messages: run `warren drain b`/);

  expect(await cli(warren, "drain", "b", "--move")).toMatchObject({
    code: 0,
    stdout: expect.stringContaining("can be switched off"),
  });
  await b.stop();
  await warren.untilState("b", "down");
  warren.reload({ nodes: [a] });
  await until(async () => (await warren.nodes()).length === 1);
  await Promise.all([work.flowing(), news.flowing()]);
  expect((await setup.checkQueue("backlog")).messageCount).toBe(500);
  for (const ledger of [work, news])
    expect(await ledger.finish()).toEqual({ lost: 0, duplicated: 0, errors: [] });
});
