import { setTimeout as sleep } from "node:timers/promises";
import { afterEach, beforeAll, expect, test } from "vitest";
import type { Topology } from "../../src/core/fleet-view.ts";
import type { Fleet } from "../../src/fleet/fleet.ts";
import { type Rabbit, startNode, startNodes, until } from "../support/index.ts";
import {
  addUser,
  afterTest,
  canLogIn,
  definitions,
  endTest,
  fill,
  names,
  open,
  recordOn,
  reset,
  startFleet,
  startPair,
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

test("copies every kind of definition, and later removes it", async () => {
  const vhost = encodeURIComponent("two words/é");
  const huge = { arguments: { "x-max-length-bytes": { "!": "long", value: 2n ** 63n - 1n } } };
  await a.api("PUT", `/vhosts/${vhost}`, { description: "second" });
  await addUser(a, "app", "secret");
  await a.api("PUT", "/user-limits/app/max-connections", { value: 5 });
  await a.api("PUT", `/permissions/${vhost}/app`, { configure: "^app", write: ".*", read: ".*" });
  await a.api("PUT", "/topic-permissions/%2F/app", { exchange: "amq.topic", write: "^a", read: "^b" });
  await a.api("PUT", "/policies/%2F/ttl", { pattern: "^t", definition: { "message-ttl": 9000 } });
  await a.api("PUT", "/operator-policies/%2F/cap", { pattern: "^t", definition: { "max-length": 9 } });
  await a.api("PUT", `/vhost-limits/${vhost}/max-queues`, { value: 50 });
  await a.api("PUT", "/global-parameters/team", { value: { name: "ops" } });
  const { channel } = await open(`${a.url}/${vhost}`);
  await channel.assertExchange("in/box?#", "headers", { alternateExchange: "amq.fanout" });
  await channel.assertQueue("a b%2F", { durable: false, autoDelete: true, maxPriority: 3 });
  await channel.assertQueue("huge", huge);
  await channel.assertQueue("quorum", { arguments: { "x-queue-type": "quorum" } });
  await channel.bindQueue("a b%2F", "in/box?#", "k/1 #", { "x-match": "any", n: 1, list: [1, "x"] });
  await channel.bindQueue("huge", "amq.topic", "");
  await channel.bindExchange("in/box?#", "amq.direct", "key");

  const fleet = await startFleet([b, a]);
  await fleet.allUp();
  expect(fleet.home()).toBe("a");
  expect(await definitions(b)).toEqual(await definitions(a));
  expect(await canLogIn(b.port, "app", "secret")).toBe(true);
  await (await open(`${b.url}/${vhost}`)).channel.assertQueue("huge", huge);

  const settled = fleet.views.length;
  await a.api("PUT", "/user-limits/app/max-channels", { value: 7 });
  await a.api("DELETE", "/user-limits/app/max-connections");
  await a.api("DELETE", "/topic-permissions/%2F/app");
  await a.api("DELETE", `/permissions/${vhost}/app`);
  await a.api("DELETE", "/policies/%2F/ttl");
  await a.api("DELETE", "/operator-policies/%2F/cap");
  await a.api("DELETE", `/vhost-limits/${vhost}/max-queues`);
  await a.api("DELETE", "/global-parameters/team");
  await channel.unbindQueue("huge", "amq.topic", "");
  await channel.deleteExchange("in/box?#");
  await channel.deleteQueue("a b%2F");
  await channel.deleteQueue("quorum");
  await expect.poll(() => definitions(b), { interval: 500 }).toEqual(await definitions(a));
  await fleet.allUp();
  // It takes no publishes while its topology is changed, and keeps its links.
  const modes = fleet.views.slice(settled).map(({ nodes }) => nodes[0].mode);
  expect(new Set(modes)).toEqual(new Set(["joining", "up"]));
});

test("never deletes a message, acked or not, and reports the queue that it unbinds", async () => {
  const { channel } = await open(a.url);
  const holding = ["quorum", "ready", "unacked"];
  for (const queue of [...holding, "empty"]) {
    await channel.assertQueue(queue, { arguments: queue === "quorum" ? { "x-queue-type": "quorum" } : {} });
    await channel.bindQueue(queue, "amq.fanout", "");
  }
  const { fleet, toB } = await startPair(a, b);
  toB.refuse();
  await fleet.state("b", "down");
  const onB = await open(b.url);
  for (const queue of holding) await fill(onB.channel, queue, 1);
  await onB.channel.get("unacked");
  await onB.channel.get("quorum");
  for (const queue of await names(a, "/queues")) await channel.deleteQueue(queue);
  toB.heal();
  await fleet.allUp();

  expect(await names(b, "/queues")).toEqual(holding);
  // RabbitMQ counts whoever holds a quorum queue's message as its consumer, for whom it stays bound.
  const bound = async () => (await definitions(b)).bindings.map(({ destination }: any) => destination);
  expect((await bound()).filter((name) => name !== "quorum")).toEqual([]);
  expect(fleet.drift()[1].differences).toContain(
    'queue "unacked" in vhost "/" is not on the home: it holds messages',
  );
  await onB.channel.close();
  await expect.poll(bound).toEqual([]);
  const again = await open(b.url);
  for (const queue of holding) await until(() => again.channel.get(queue));
});

test("a queue declared anew with other arguments is replaced once it is empty", async () => {
  const { channel } = await open(a.url);
  await channel.assertQueue("jobs");
  const { fleet } = await startPair(a, b);
  const onB = await open(b.url);
  await fill(onB.channel, "jobs", 1);
  await channel.deleteQueue("jobs");
  await channel.assertQueue("jobs", { maxLength: 5 });
  await fleet.synced();
  expect(fleet.node("b")).toMatchObject({
    state: "syncing",
    stale: true,
    reason: expect.stringMatching(/"jobs".*holds messages/),
  });
  expect(await onB.channel.get("jobs", { noAck: true })).toBeTruthy();
  await fleet.allUp();
  expect(await definitions(b)).toEqual(await definitions(a));
});

test("reports, with its content, what it undoes on a node that is not the home", async () => {
  const { fleet } = await startPair(a, b);
  await b.api("PUT", "/policies/%2F/late", { pattern: "^x", definition: { "max-length": 77 } });
  await fleet.synced();
  expect(fleet.events()).toContainEqual(
    expect.objectContaining({
      node: "b",
      details: [expect.stringMatching(/removed policy "late".*"max-length":77/)],
    }),
  );
});

test("what a node refuses keeps it out with the broker's reason, and is not reported as copied", async () => {
  const home = await startNode("home", { plugins: ["rabbitmq_consistent_hash_exchange"] });
  afterTest(() => home.close());
  await home.api("PUT", "/exchanges/%2F/hashed", { type: "x-consistent-hash" });
  await home.api("PUT", "/exchanges/%2F/plain", { type: "direct" });
  const fleet = await startFleet([home, b]);
  await fleet.says("b", /exchange "hashed".* is missing: .* 400 .*x-consistent-hash/);
  expect(await names(b, "/exchanges")).toContain("plain");
  const copies = () => fleet.events().filter(({ message }) => message.includes("copied"));
  const [before, { time }] = [copies(), fleet.drift()[1]];
  await fleet.when(() => fleet.drift()[1].time !== time);
  expect(copies()).toEqual(before);

  await home.api("DELETE", "/exchanges/%2F/hashed");
  await fleet.allUp();
});

test("leaves a node with unrelated contents untouched until it is adopted", async () => {
  await (await open(a.url)).channel.assertQueue("ours");
  await (await open(c.url)).channel.assertQueue("theirs");
  await addUser(c, "stranger", "secret");
  const before = await definitions(c);
  const fleet = await startFleet([a, b]);
  await fleet.allUp();
  await fleet.reload([a, b, c]);
  await fleet.says("c", /contents of its own.*warren adopt c/);
  await fleet.synced();

  const { removes } = await fleet.adopt("c", false);
  expect(removes).toEqual(
    expect.arrayContaining([
      expect.stringMatching(/^queue "theirs"/),
      expect.stringMatching(/^user "stranger"/),
    ]),
  );
  expect(await definitions(c)).toEqual(before);
  expect(await recordOn(c)).toBeUndefined();
  expect(fleet.views.flatMap(({ nodes }) => nodes[2]?.mode ?? [])).not.toContain("joining");

  await fleet.adopt("c", true);
  await fleet.allUp();
  expect(await definitions(c)).toEqual(await definitions(a));
});

test("a node seeded with an export of the home, record and all, joins under its own id", async () => {
  await (await open(a.url)).channel.assertQueue("ours");
  const fleet = await startFleet([a, b]);
  await fleet.allUp();
  const { queues, global_parameters } = await a.api<any>("GET", "/definitions");
  await c.api("POST", "/definitions", {
    queues,
    global_parameters: global_parameters.filter(({ name }) => name === "warren"),
  });
  await fleet.reload([c, a, b]);
  await fleet.allUp();
  expect((await recordOn(c)).node).not.toBe((await recordOn(a)).node);
});

test("the home keeps its own record when another fleet's export is imported, with brokers of the same names", async () => {
  const fleet = await startFleet([a, b]);
  await fleet.allUp();
  const own = await recordOn(a);
  const text = JSON.stringify({ ...own, fleet: "other", foundedAt: 1 }).replaceAll(own.node, "elsewhere");
  await a.api("POST", "/definitions", { global_parameters: [{ name: "warren", value: JSON.parse(text) }] });
  await until(async () => (await recordOn(a)).fleet === own.fleet);
  expect(await recordOn(a)).toMatchObject({ node: own.node, home: own.home });
  expect(fleet.node("a")).toMatchObject({ state: "up", home: true });
});

test("a direct client's exclusive queue keeps publishes from the other node, which can still take over", async () => {
  await (await open(a.url)).channel.assertQueue("tap", { exclusive: true });
  const toA = await Relay.to(a);
  const fleet = await startFleet([toA.entry, b]);
  await fleet.says("b", /exclusive queue "tap".*only its client/);
  await fleet.when(() => fleet.ready());
  const before = fleet.views.length;
  toA.refuse();
  await fleet.when(() => fleet.home() === "b");
  expect(fleet.views.slice(before).map(({ home }) => home)).not.toContain(undefined);
});

test("a repair stops publishes at once, always answers with a view, and mends the node", async () => {
  await (await open(a.url)).channel.assertQueue("jobs");
  const { fleet } = await startPair(a, b);
  await b.api("DELETE", "/queues/%2F/jobs");
  const before = fleet.views.length;
  for (let count = 0; count < 1000; count++) fleet.repair("b", "no queue 'jobs'");
  expect(fleet.node("b").state).toBe("syncing");
  expect(fleet.views).toHaveLength(before);
  await sleep(0);
  expect(fleet.views.slice(before).map(({ nodes }) => nodes[1].mode)).toEqual(["joining"]);
  await fleet.allUp();
  expect(await names(b, "/queues")).toEqual(["jobs"]);
});

test("does not flap over topology that changes on the home first and on the node a moment later", async () => {
  const { fleet } = await startPair(a, b);
  const [home, node] = [(await open(a.url)).channel, (await open(b.url)).channel];
  const both = async (action: (channel: typeof home) => Promise<unknown>) => {
    await action(home);
    await sleep(3);
    await action(node);
  };
  await both((channel) => channel.assertQueue("steady"));
  const views = fleet.views.length;
  let churning = true;
  const churn = async (step: (round: number) => Promise<void>) => {
    for (let round = 0; churning; round++) await step(round);
  };
  const churners = Promise.all([
    churn(async (round) => {
      await both((channel) => channel.assertQueue(`short${round}`, { durable: false }));
      await both((channel) => channel.bindQueue(`short${round}`, "amq.fanout", ""));
      await both((channel) => channel.deleteQueue(`short${round}`));
    }),
    churn(async () => {
      await both((channel) => channel.bindQueue("steady", "amq.direct", "toggled"));
      const routed = await node.assertQueue("steady");
      node.publish("amq.direct", "toggled", Buffer.from("x"));
      await node.waitForConfirms();
      expect((await node.assertQueue("steady")).messageCount).toBe(routed.messageCount + 1);
      await both((channel) => channel.unbindQueue("steady", "amq.direct", "toggled"));
    }),
  ]);
  for (let round = 0; round < 20; round++) await fleet.synced();
  churning = false;
  await churners;
  expect(fleet.views.slice(views)).toEqual([]);
  expect(await names(b, "/queues")).toEqual(["steady"]);
});

async function write(fleet: Fleet, method: "PUT" | "POST" | "DELETE", path: string, body?: object) {
  const edit = await fleet.edit({ method, segments: path.split("/").slice(1).map(decodeURIComponent) });
  await edit.management.call(method, path, { body });
  await edit.finish(true);
}

test("what a write makes is on the other node and known to the core when it ends, and takes no node out", async () => {
  let topology: Topology | undefined;
  const fleet = await startFleet([a, b], { setTopology: (read) => void (topology = read) });
  await fleet.allUp();
  const settled = fleet.views.length;
  const writes = [
    ["PUT", "/users/app", { password: "first", tags: "management" }],
    ["PUT", "/users/app", { password: "secret", tags: "" }],
    ["PUT", "/permissions/%2F/app", { configure: "", write: ".*", read: ".*" }],
    ["PUT", "/policies/%2F/cap", { pattern: "^jobs$", definition: { "max-length": 9 } }],
    ["PUT", "/policies/%2F/cap", { pattern: "^jobs$", definition: { "max-length": 5 } }],
    ["PUT", "/exchanges/%2F/in%2Fbox", { type: "topic", durable: true }],
    ["PUT", "/queues/%2F/jobs", { durable: true, arguments: { "x-max-priority": 3 } }],
    ["POST", "/bindings/%2F/e/in%2Fbox/q/jobs", { routing_key: "a.#" }],
  ] as const;
  for (const [method, path, body] of writes) {
    await write(fleet, method, path, body);
    expect(await definitions(b), path).toEqual(await definitions(a));
  }
  expect(await canLogIn(b.port, "app", "secret")).toBe(true);
  expect(fleet.views.length).toBe(settled);
  expect(topology).toMatchObject({
    policies: [{ definition: { "max-length": 5 } }],
    queues: [{ name: "jobs" }],
    bindings: [{ source: "in/box", destination: "jobs" }],
  });
});

test("a deleted user, permission or policy is gone from the other node and the core when the write ends", async () => {
  for (const user of ["leaver", "stayer"]) {
    await a.api("PUT", `/users/${user}`, { password: "secret", tags: "" });
    await a.api("PUT", `/permissions/%2F/${user}`, { configure: "", write: ".*", read: ".*" });
    await a.api("PUT", `/topic-permissions/%2F/${user}`, { exchange: "amq.topic", write: "^a", read: "^a" });
  }
  await a.api("PUT", "/policies/%2F/cap", { pattern: "^jobs$", definition: { "max-length": 9 } });
  let topology: Topology | undefined;
  const fleet = await startFleet([a, b], { setTopology: (read) => void (topology = read) });
  await fleet.allUp();
  expect(await canLogIn(b.port, "leaver", "secret")).toBe(true);
  const settled = fleet.views.length;
  for (const path of ["/users/leaver", "/permissions/%2F/stayer", "/policies/%2F/cap"]) {
    await write(fleet, "DELETE", path);
    expect(await definitions(b), path).toEqual(await definitions(a));
  }
  for (const user of ["leaver", "stayer"]) expect(await canLogIn(b.port, user, "secret"), user).toBe(false);
  expect(await b.api("GET", "/topic-permissions")).toMatchObject([{ user: "stayer" }]);
  expect(fleet.views.length).toBe(settled);
  expect(topology!.policies).toEqual([]);
});

test("a written policy does not reach a node ahead of one that hides it on the home", async () => {
  await a.api("PUT", "/queues/%2F/kept", { durable: true });
  const { fleet } = await startPair(a, b);
  const { channel } = await open(b.url);
  await fill(channel, "kept", 3);
  await a.api("PUT", "/policies/%2F/roomy", { pattern: ".", priority: 9, definition: { "max-length": 99 } });
  await write(fleet, "PUT", "/policies/%2F/tight", { pattern: ".", definition: { "max-length": 1 } });
  expect(await definitions(b)).toEqual(await definitions(a));
  expect(await channel.checkQueue("kept")).toMatchObject({ messageCount: 3 });
});
