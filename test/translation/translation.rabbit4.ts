/** A RabbitMQ 4 node that defaults to quorum queues joins a 3.x node under old clients. The tests run in order. */

import { writeFileSync } from "node:fs";
import { join } from "node:path";
import { type ConfirmChannel, connect } from "amqplib";
import { beforeAll, describe, expect, test } from "vitest";
import { stringify } from "yaml";
import { checkConfig } from "../../src/check/check.ts";
import { SAME } from "../../src/translation/queues.ts";
import { ADMIN_LOGIN, callApi, fill } from "../admin/management.ts";
import {
  nodeEntry,
  type Rabbit,
  reservePort,
  runCli,
  startNode,
  startWarren,
  tempDir,
  until,
  type Warren,
} from "../support/index.ts";
import { addMirroredVhost, addVhost, hideDenials, startNewNode, typesOn } from "./brokers.ts";
import { Flows } from "./flows.ts";
import { DIFFERENT, SAME_SCENES, type Scene, Stage } from "./same.ts";

const QUEUES = {
  plain: {},
  lazy: { arguments: { "x-queue-mode": "lazy" } },
  ranked: { maxPriority: 5 },
  passing: { durable: false },
  located: { autoDelete: true, arguments: { "x-queue-master-locator": "client-local" } },
  locked: {},
  delay: { expires: 600_000, messageTtl: 90_000, deadLetterExchange: "" },
  native: { arguments: { "x-queue-type": "quorum" } },
};
const TYPES = {
  plain: "quorum",
  lazy: "quorum",
  ranked: "classic",
  passing: "classic",
  located: "classic",
  locked: "quorum",
  delay: "classic",
  native: "quorum",
};

let old: Rabbit;
let fresh: Rabbit;
let warren: Warren;
let managementListen: number;
/** The clients that stay connected throughout. */
const flows = new Flows();
let live: ConfirmChannel;

const api = (method: string, path: string, body?: unknown) => callApi(managementListen, method, path, body);

async function readyOn(broker: Rabbit, vhost: string, queue: string) {
  return (await visit((channel) => channel.checkQueue(queue), vhost, broker)).messageCount;
}

async function declareAll(channel: ConfirmChannel) {
  for (const [queue, options] of Object.entries(QUEUES)) await channel.assertQueue(queue, options);
}

/** Runs on a connection of its own, which may fail. */
async function visit<T>(
  work: (channel: ConfirmChannel) => Promise<T>,
  vhost = "shop",
  at: { url: string } = warren,
) {
  const connection = (await connect(`${at.url}/${vhost}`)).on("error", () => {});
  try {
    return await work((await connection.createConfirmChannel()).on("error", () => {}));
  } finally {
    await connection.close().catch(() => {});
  }
}

async function expectLiveClientsServed() {
  for (const queue of ["plain", "ranked"]) await flows.send(live, queue, "", queue);
  await flows.until(
    () => ["plain", "ranked"].every((queue) => flows.received[queue]?.length === flows.sent[queue]),
    "both arrive",
  );
}

function configOf(...brokers: Rabbit[]) {
  const file = join(tempDir(), "warren.yaml");
  writeFileSync(
    file,
    stringify({ nodes: brokers.map((broker) => nodeEntry(broker)), admin: warren.adminPort }),
  );
  return file;
}

async function dryRun() {
  return (await checkConfig(configOf(old, fresh), false)).filter(({ subject }) => subject === "node new");
}

async function policyOf(queue: string, vhost = "shop") {
  const row = await fresh.api<any>("GET", `/queues/${vhost}/${queue}?disable_stats=true`);
  return row.effective_policy_definition;
}

async function requeueOften(channel: ConfirmChannel, queue: string) {
  channel.sendToQueue(queue, Buffer.from("again"));
  await channel.waitForConfirms();
  for (let returns = 0; returns < 30; returns++)
    channel.reject(await until(() => channel.get(queue), { timeoutMs: 20_000 }));
}

async function expectConditionalDeletes(queue: string) {
  await visit(async (channel) => {
    await channel.assertQueue(queue);
    channel.sendToQueue(queue, Buffer.from("x"));
    await channel.waitForConfirms();
  });
  expect((await typesOn(fresh, "shop"))[queue]).toBe("quorum");
  await expect(visit((channel) => channel.deleteQueue(queue, { ifEmpty: true }))).rejects.toThrow(
    /406.*not empty/,
  );
  await visit((channel) => channel.purgeQueue(queue));
  await visit(async (consumer) => {
    await consumer.consume(queue, () => {});
    await expect(visit((channel) => channel.deleteQueue(queue, { ifUnused: true }))).rejects.toThrow(
      /406.*in use/,
    );
  });
  await until(() => visit((channel) => channel.deleteQueue(queue, { ifEmpty: true, ifUnused: true })));
  expect(await typesOn(fresh, "shop")).not.toHaveProperty(queue);
}

beforeAll(async () => {
  const plugins = ["rabbitmq_consistent_hash_exchange", "rabbitmq_shovel"];
  [old, fresh] = await Promise.all([
    startNode("old", { version: "3.13.7", plugins }),
    startNewNode(["rabbitmq_shovel"]),
  ]);
  managementListen = await reservePort();
  await addMirroredVhost(old, "shop");
  await old.api("PUT", "/policies/shop/short", {
    pattern: "^(lazy|native)$",
    priority: 1,
    definition: { "ha-mode": "all", "queue-mode": "lazy", "max-length": 2 },
  });
  await old.api("PUT", "/operator-policies/shop/cap", {
    pattern: "^(plain|ranked)$",
    "apply-to": "queues",
    definition: { "max-length": 1000 },
  });
  await old.api("PUT", "/users/narrow", { password: "narrow", tags: "" });
  await old.api("PUT", "/permissions/shop/narrow", { configure: "^amq\\.gen", write: "", read: ".*" });
  await fresh.api("PUT", "/users/watch", { password: "its-own", tags: "protected,monitoring" });
  warren = await startWarren({ nodes: [old], managementListen });
  live = await flows.channel(`${warren.url}/shop`);
  await declareAll(live);
  await live.assertQueue("mine", {
    exclusive: true,
    arguments: { "x-queue-master-locator": "client-local" },
  });
  await live.prefetch(3, true);
  for (const queue of ["plain", "ranked", "mine"]) await flows.consume(live, queue);
  await (await flows.channel(`${warren.url}/shop`)).consume("locked", () => {}, { exclusive: true });
  await live.assertExchange("shards", "x-consistent-hash");
});

describe("side by side, a classic queue of 3.13 and a quorum queue of 4.2", () => {
  beforeAll(async () => {
    await Promise.all([old, fresh].map((broker) => addVhost(broker, "sides")));
    return () => Promise.all([old, fresh].map((broker) => broker.api("DELETE", "/vhosts/sides")));
  });

  async function play(broker: Rabbit, name: string, { settings, play: scene }: Scene, by: string) {
    const connection = await connect(`${broker.url}/sides`);
    const channel = (await connection.createConfirmChannel()).on("error", () => {});
    const [queue, dead] = [`${name} by ${by}`, `dead ${name} by ${by}`];
    await channel.assertExchange(dead, "fanout");
    await channel.assertQueue(dead);
    await channel.bindQueue(dead, dead, "");
    const definition = { "dead-letter-exchange": dead, ...settings };
    if (by === "policy")
      await broker.api("PUT", `/policies/sides/${queue}`, { pattern: `^${queue}$`, definition });
    const given =
      by === "policy" ? [] : Object.entries(definition).map(([key, value]) => [`x-${key}`, value]);
    const declare = () => channel.assertQueue(queue, { arguments: Object.fromEntries(given) });
    await declare();
    expect((await typesOn(broker, "sides"))[queue]).toBe(broker === old ? "classic" : "quorum");
    return scene(new Stage(channel, queue, dead, declare)).finally(() => connection.close());
  }

  test.concurrent.each(Object.keys(SAME))("do the same with %s", async (name) => {
    const scene = SAME_SCENES[name];
    // No policy can set this one.
    for (const by of name === "single-active-consumer" ? ["argument"] : ["argument", "policy"])
      for (const broker of [old, fresh]) expect(await play(broker, name, scene, by)).toEqual(scene.outcome);
  });

  test.concurrent.each(Object.entries(DIFFERENT))("differ over %s", async (name, scene) => {
    const [classic, quorum] = await Promise.all(
      [old, fresh].map((broker) => play(broker, name, scene, "argument").catch(String)),
    );
    expect(classic).toEqual(scene.outcome);
    expect(quorum).not.toEqual(scene.outcome);
  });
});

describe("before the node has joined", () => {
  test("check lists what is copied, what is translated, and what blocks the move", async () => {
    const findings = await until(
      async () => {
        const all = await dryRun();
        return all.some(({ message }) => message.includes("exclusive consumer")) && all;
      },
      { intervalMs: 1000 },
    );
    const about = (text: string) =>
      findings.find(({ message }) => message.startsWith('vhost "shop": ') && message.includes(text));
    expect(about("joining copies")?.message).toContain(
      "the vhost, 2 permissions, 1 parameter, 2 policies, 1 exchange, 8 queues",
    );
    expect(about("a requeued message goes to the back")?.details).toEqual([
      'queue "lazy"',
      'queue "locked"',
      'queue "plain"',
    ]);
    expect(about("no longer mirrored")?.details).toContain('queue "ranked": it has priorities');
    expect(about("no longer mirrored")?.details).toContainEqual(
      expect.stringMatching(/"delay": its x-expires/),
    );
    expect(about("x-death")?.details).toEqual(['queue "delay"']);
    expect(about("left to expire")?.details).toEqual(['queue "delay": 90 s']);
    expect(about("become durable")?.details).toEqual(['queue "passing"']);
    expect(about("exclusive consumer")?.details).toEqual(['queue "locked"']);
    expect(about("without the keys")?.details).toContain('policy "short": ha-mode, queue-mode');
    expect(findings.filter(({ level }) => level === "problem")).toEqual([
      about("rabbitmq-plugins enable rabbitmq_consistent_hash_exchange"),
    ]);
  });

  test("check begins with each vhost's verdict, and names a stream's messages and a user of amq.gen", async () => {
    await live.assertQueue("log", { arguments: { "x-queue-type": "stream" } });
    await flows.send(live, "log", "", "log");
    const { stdout } = await until(
      async () => {
        const run = await runCli(["check", "--config", configOf(old, fresh)]);
        return /FAIL.*stream's messages.*\n.*"log"/.test(run.stdout) && run;
      },
      { intervalMs: 1000 },
    );
    expect(stdout).toMatch(
      /^verdict\n +ok +vhost "\/": ready\n +FAIL +vhost "shop": blocked by 2 problems\n/,
    );
    expect(stdout).toMatch(/WARN.*warren\.gen.*\n +user "narrow": configure\n/);
    await live.deleteQueue("log");
  });

  test("what it refuses is its own drift, with its reason, and closes no client", async () => {
    const nodes = [old, { ...nodeEntry(fresh), management: await hideDenials(fresh) }];
    warren.reload({ nodes, managementListen });
    await until(async () =>
      /invalid exchange type 'x-consistent-hash'/.test((await warren.nodes())[1].reason),
    );
    await visit((channel) => channel.assertExchange("more-shards", "x-consistent-hash"));
    await live.assertExchange("shards", "x-consistent-hash");
    await expectLiveClientsServed();
    expect((await warren.nodes())[1].state).toBe("syncing");
    for (const exchange of ["shards", "more-shards"]) await live.deleteExchange(exchange);
  });
});

describe("beside the old node", () => {
  beforeAll(() => warren.untilState("new", "up"));

  test("each queue has the form that the node permits, and nothing is made twice", async () => {
    expect(await typesOn(fresh, "shop")).toEqual({ ...TYPES, mine: "classic" });
    expect(JSON.stringify(warren.logs)).not.toContain("removed queue");
    await declareAll(live);
    await expectLiveClientsServed();
    expect((await warren.nodes())[1].state).toBe("up");
  });

  test("a policy loses its mirroring, and still governs the quorum queue", async () => {
    expect(await policyOf("lazy")).toEqual({ "max-length": 2, "delivery-limit": -1 });
  });

  test("a policy whose mirroring kept it from a quorum queue still does not govern that", async () => {
    expect(await policyOf("native")).toEqual({ "delivery-limit": -1 });
  });

  test("an operator policy governs queues of both types, beside the one that lifts the delivery limit", async () => {
    expect(await policyOf("plain")).toMatchObject({ "max-length": 1000, "delivery-limit": -1 });
    expect(await policyOf("ranked")).toMatchObject({ "max-length": 1000 });
  });

  test("its protected user is left alone", async () => {
    expect(await fresh.api("GET", "/users/watch")).toMatchObject({ tags: ["protected", "monitoring"] });
  });

  test("if-empty and if-unused work on a translated queue", () => expectConditionalDeletes("brief"));
});

describe("in a vhost that moves", () => {
  const LIMITED = { pattern: "^limited$", "apply-to": "quorum_queues", definition: { "delivery-limit": 3 } };
  const both = (queue: string) => Promise.all([old, fresh].map((broker) => readyOn(broker, "moving", queue)));
  const depthOf = async (queue: string) => (await api("GET", `/queues/moving/${queue}`)).json.messages;
  const progress = async () => (await warren.nodes())[0].vhostDrains[0];
  const publish = (queue: string) =>
    api("POST", "/exchanges/moving/amq.default/publish", {
      routing_key: queue,
      properties: {},
      payload: "x",
      payload_encoding: "string",
    });
  let drain: ReturnType<typeof runCli>;

  beforeAll(async () => {
    const full = { configure: ".*", write: ".*", read: ".*" };
    const queue = (name: string, given = {}) => ({ vhost: "moving", name, durable: true, arguments: given });
    await api("POST", "/definitions", {
      vhosts: [{ name: "moving" }],
      permissions: [{ vhost: "moving", user: "warren", ...full }],
      policies: [
        {
          vhost: "moving",
          name: "brief",
          pattern: "^kept$",
          definition: { "ha-mode": "all", "message-ttl": 1 },
        },
      ],
      queues: [
        ...["jobs", "limited", "from", "to"].map((name) => queue(name)),
        queue("kept", QUEUES.native.arguments),
      ],
    });
    await until(async () => (await typesOn(fresh, "moving")).limited === "quorum");
    await api("PUT", "/policies/moving/limited", LIMITED);
    await Promise.all([fill(old, "moving", "jobs", 300), fill(old, "moving", "kept", 20)]);
    await warren.untilState("new", "up");
  });

  test("the UI's Move messages moves them on every node", async () => {
    await Promise.all([fill(old, "moving", "from", 3), fill(fresh, "moving", "from", 4)]);
    const value = {
      "src-uri": "amqp:///moving",
      "src-queue": "from",
      "src-delete-after": "queue-length",
      "dest-uri": "amqp:///moving",
      "dest-queue": "to",
    };
    expect((await api("PUT", "/parameters/shovel/moving/Move from from", { value })).status).toBe(201);
    await expect.poll(() => both("to")).toEqual([3, 4]);
    await api("DELETE", "/queues/moving/to/contents");
  });

  test("an autoscaler reads the same sum while a queue is carried, and after", async () => {
    await until(async () => (await depthOf("jobs")) === 300, { intervalMs: 500 });
    const args = ["drain", "old", "--vhost", "moving", "--to", "new", "--move", "--admin", warren.adminUrl];
    drain = runCli(args, { timeoutMs: 240_000 });
    const seen = new Set<number>();
    const statisticOn = async (broker: Rabbit) =>
      (await broker.api<any>("GET", "/queues/moving/jobs")).messages;
    await until(
      async () => {
        seen.add(await depthOf("jobs"));
        return (await statisticOn(old)) === 0 && (await statisticOn(fresh)) === 300;
      },
      { intervalMs: 200 },
    );
    expect([...seen]).toEqual([300]);
  });

  test("a quorum queue is carried whole, though a policy with a TTL and mirroring matches it", () =>
    expect.poll(() => both("kept")).toEqual([0, 20]));

  test("a group stays while the new node's policies would treat its queue otherwise, and check says so too", async () => {
    const why = /"limited".*delivery-limit 3, not none/;
    await expect
      .poll(async () => JSON.stringify((await progress()).queues).replaceAll("\\", ""))
      .toMatch(why);
    const problems = (await dryRun()).filter(({ level }) => level === "problem");
    expect(problems.flatMap(({ details }) => details)).toEqual([expect.stringMatching(why)]);
    expect(await progress()).toMatchObject({ handedOver: false });
  });

  test("a publish through the API goes to the node of its group", async () => {
    for (const queue of ["limited", "to"]) expect((await publish(queue)).json).toEqual({ routed: true });
    expect([await both("limited"), await both("to")]).toEqual([
      [1, 0],
      [0, 1],
    ]);
  });

  test("the group follows once the policy is mended", async () => {
    await api("DELETE", "/policies/moving/limited");
    expect(await drain).toMatchObject({ code: 0 });
    expect(await both("limited")).toEqual([0, 1]);
    await api("DELETE", "/vhosts/moving");
  });
});

describe("as the home", () => {
  beforeAll(async () =>
    expect(await runCli(["promote", "new", "--admin", warren.adminUrl])).toMatchObject({ code: 0 }),
  );

  test("it gives the old node each queue as it was declared, and leaves it its mirroring", async () => {
    await old.api("DELETE", "/queues/shop/lazy");
    await old.api("DELETE", "/queues/shop/passing");
    const onOld = (queue: string) =>
      until(() => old.api<any>("GET", `/queues/shop/${queue}?disable_stats=true`));
    const { type, arguments: args } = await onOld("lazy");
    expect({ type, args }).toEqual({ type: "classic", args: { "x-queue-mode": "lazy" } });
    expect(await onOld("passing")).toMatchObject({ type: "classic", durable: false });
    expect((await old.api<any>("GET", "/policies/shop/short")).definition).toHaveProperty("ha-mode");
    await declareAll(live);
    await expectLiveClientsServed();
  });
});

describe("once the old node is gone, behind a new proxy", () => {
  beforeAll(async () => {
    await Promise.all([warren.kill(), old.close()]);
    warren = await startWarren({ nodes: [fresh], managementListen });
  });

  test("old declares are still equivalent, and one that now names quorum is too", async () => {
    await visit(declareAll);
    await visit((channel) => channel.assertQueue("plain", { arguments: { "x-queue-type": "quorum" } }));
    expect(await typesOn(fresh, "shop")).toMatchObject(TYPES);
    await expect(visit((channel) => channel.assertQueue("plain", { maxLength: 1 }))).rejects.toThrow(
      /406.*x-max-length/,
    );
  });

  test("managementListen shows each queue as it was declared, and takes it again so", async () => {
    const declared = {
      plain: { durable: true, arguments: {} },
      lazy: { durable: true, ...QUEUES.lazy },
      passing: { durable: false, arguments: {} },
      ranked: { durable: true, arguments: { "x-max-priority": 5 } },
    };
    const listed = (await api("GET", "/queues/shop?columns=name,durable,arguments")).json;
    for (const [name, queue] of Object.entries(declared)) {
      const { durable, arguments: given } = (await api("GET", `/queues/shop/${name}`)).json;
      expect({ durable, arguments: given }).toEqual(queue);
      expect(listed).toContainEqual({ name, ...queue });
      expect((await api("PUT", `/queues/shop/${name}`, queue)).status).toBe(204);
    }
    expect((await api("PUT", "/queues/shop/plain", declared.ranked)).status).toBe(400);
  });

  test("managementListen gives a new queue the form that a client's declare would", async () => {
    const expiring = { durable: true, arguments: { "x-expires": 600_000 } };
    const definitions = (name: string) => ({ queues: [{ vhost: "shop", name, ...expiring }] });
    await api("PUT", "/queues/shop/put", expiring);
    await api("POST", "/definitions", definitions("posted"));
    const body = new FormData();
    body.set("file", new Blob([JSON.stringify(definitions("uploaded"))]), "definitions.json");
    const headers = { authorization: `Basic ${btoa(ADMIN_LOGIN)}` };
    await fetch(`http://127.0.0.1:${managementListen}/api/definitions`, { method: "POST", headers, body });
    expect(await typesOn(fresh, "shop")).toMatchObject({
      put: "classic",
      posted: "classic",
      uploaded: "classic",
    });
    expect(
      (await callApi(managementListen, "PUT", "/queues/shop/put", expiring, "warren:wrong")).status,
    ).toBe(401);
  });

  test("managementListen leaves Warren's objects out, and its export imports straight into a broker", async () => {
    const own = /warren\.(peer|shared)|x-warren|"name":"warren","value"/;
    for (const list of ["queues", "queues?page=1", "exchanges", "bindings", "global-parameters"]) {
      expect(JSON.stringify(await fresh.api("GET", `/${list}`))).toMatch(own);
      expect((await api("GET", `/${list}`)).text).not.toMatch(own);
    }
    expect((await api("GET", "/definitions")).text).not.toMatch(own);
    await addVhost(fresh, "copy");
    const { queues } = (await api("GET", "/definitions/shop")).json;
    await fresh.api("POST", "/definitions/copy", { queues: queues.filter(({ durable }: any) => durable) });
    const types = { plain: "quorum", lazy: "classic", ranked: "classic", delay: "classic", native: "quorum" };
    expect(await typesOn(fresh, "copy")).toMatchObject(types);
  });

  test("a proxy that cannot reach the API serves a plain declare of a translated queue", async () => {
    const management = `http://127.0.0.1:${await reservePort()}`;
    const blind = await startWarren({ nodes: [{ ...nodeEntry(fresh), management }] });
    await visit((channel) => channel.assertQueue("plain"), "shop", blind);
    await blind.stop();
  });

  test("a translated queue has no delivery limit, and takes a plain declare that bypasses Warren", async () => {
    await visit(
      async (channel) => {
        await channel.assertQueue("plain");
        await requeueOften(channel, "plain");
      },
      "shop",
      fresh,
    );
  });

  test("a change of one operator policy holds at once, and never lets another govern a translated queue", async () => {
    const limit = (name: string, pattern: string, priority: number, length: number) =>
      api("PUT", `/operator-policies/shop/${name}`, {
        pattern,
        priority,
        "apply-to": "queues",
        definition: { "max-length": length },
      });
    const twins = async () =>
      (await fresh.api("GET", "/operator-policies/shop"))
        .filter(({ name }: any) => /^warren-.*-(small|large)$/.test(name))
        .map(({ priority, definition }: any) => [priority, definition["max-length"]]);
    await limit("other", "^other$", 1, 1);
    await limit("large", "^roomy$", 3, 500);
    await limit("small", "^roomy", 2, 10);
    const before = await twins();
    expect(before).toHaveLength(2);
    await api("DELETE", "/operator-policies/shop/other");
    expect(await twins()).toEqual(before);
    await limit("large", "^roomy$", 3, 900);
    expect((await twins()).map(([, length]: number[]) => length).toSorted()).toEqual([10, 900]);
    for (const name of ["small", "large"]) await api("DELETE", `/operator-policies/shop/${name}`);
    expect(await twins()).toEqual([]);
  });

  test("if-empty and if-unused work on a translated queue", () => expectConditionalDeletes("briefer"));

  test("an exclusive consumer still has a translated queue to itself", async () => {
    const consume = (exclusive: boolean) =>
      visit((channel) => channel.consume("locked", () => {}, { exclusive }));
    await visit(async (holder) => {
      await until(() => visit(async (channel) => (await channel.checkQueue("locked")).consumerCount === 0));
      await holder.consume("locked", () => {}, { exclusive: true });
      for (const exclusive of [true, false])
        await expect(consume(exclusive)).rejects.toThrow(/403.*exclusive use/);
    });
    const direct = await connect(`${fresh.url}/shop`);
    await (await direct.createChannel()).consume("locked", () => {});
    await expect(consume(true)).rejects.toThrow(/403.*exclusive use/);
    await direct.close();
    await until(() => consume(true));
  });

  test("Celery gets past more ETA tasks than its prefetch, on a quorum queue", async () => {
    const celery = new Flows();
    await celery.celeryWorker(`${warren.url}/shop`);
    const caller = await celery.python(["old_celery.py", "far-off"], `${warren.url}/shop`);
    expect({ code: (await caller.exited).code, errors: celery.errors }).toEqual({ code: 0, errors: [] });
    expect(await typesOn(fresh, "shop")).toMatchObject({ celery: "quorum" });
  });

  test("a vhost that never had classic queues keeps the broker's own defaults", async () => {
    await visit((channel) => channel.assertQueue("native"), "%2F");
    expect((await fresh.api<any>("GET", "/queues/%2F/native?disable_stats=true")).arguments).toEqual({
      "x-queue-type": "quorum",
    });
  });
});

describe("in a vhost that defaults to quorum", () => {
  const CLASSIC = { arguments: { "x-queue-type": "classic" } };
  /** As Warren 0.2 made them. */
  const FORMER = {
    "x-queue-type": "quorum",
    "x-delivery-limit": -1,
    "x-warren-declared": '{"type":"classic","added":["x-delivery-limit"]}',
  };
  const DELAY = { expires: 600_000 };
  let other: Warren;

  beforeAll(async () => {
    for (const vhost of ["upgraded", "former"]) await addVhost(fresh, vhost);
    await visit((channel) => channel.assertQueue("old", CLASSIC), "upgraded", fresh);
    await visit(
      async (channel) => {
        await channel.assertQueue("jobs", { arguments: FORMER });
        await channel.assertQueue("delay", { ...DELAY, arguments: FORMER });
      },
      "former",
      fresh,
    );
    [other] = await Promise.all([startWarren({ nodes: [fresh] }), warren.restart()]);
  });

  test("an old classic queue stays so, and is a quorum queue for every proxy once it is deleted and declared again", async () => {
    await visit((channel) => channel.assertQueue("old"), "upgraded");
    expect(await typesOn(fresh, "upgraded")).toEqual({ old: "classic" });
    await visit((channel) => channel.deleteQueue("old"), "upgraded");
    for (const proxy of [warren, other])
      await visit((channel) => channel.assertQueue("old"), "upgraded", proxy);
    expect(await typesOn(fresh, "upgraded")).toEqual({ old: "quorum" });
  });

  test("the queues that Warren 0.2 translated keep working, and new ones need no argument", async () => {
    await visit(async (channel) => {
      await channel.assertQueue("delay", DELAY);
      for (const queue of ["jobs", "later"]) {
        await channel.assertQueue(queue);
        await requeueOften(channel, queue);
      }
    }, "former");
    await visit((channel) => channel.assertQueue("later"), "former", fresh);
  });

  test("check names one that would now stay classic, which it does once it is deleted", async () => {
    const { stdout } = await runCli(["check", "--config", configOf(fresh)]);
    expect(stdout).toMatch(
      /would now stay classic: delete each.*\n +queue "delay": its x-expires.*\n(?! +queue)/,
    );
    await visit((channel) => channel.deleteQueue("delay"), "former");
    for (const proxy of [warren, other])
      await visit((channel) => channel.assertQueue("delay", DELAY), "former", proxy);
    expect(await typesOn(fresh, "former")).toEqual({ jobs: "quorum", later: "quorum", delay: "classic" });
  });

  test("leave names the declares that fail without Warren, and each of its remedies works", async () => {
    const { stdout } = await runCli(["leave", "--config", configOf(fresh)]);
    const [, lines] =
      /user "warren", unnamed \(amqplib\), in vhost "former", depends on Warren\n((?: +queue.*\n)+)/.exec(
        stdout,
      )!;
    expect(lines.trim().split(/\n +/).sort()).toEqual([
      'queue "delay": declare it with x-queue-type: classic',
      'queue "jobs": declare it with x-delivery-limit: -1',
    ]);
    expect(stdout).toContain('queue "jobs" in vhost "former": declare it with x-delivery-limit: -1');
    expect(stdout).not.toContain('"upgraded"');

    const direct = (queue: string, options: object, vhost = "former") =>
      visit((channel) => channel.assertQueue(queue, options), vhost, fresh);
    await expect(direct("jobs", {})).rejects.toThrow(/406/);
    await expect(direct("delay", DELAY)).rejects.toThrow(/406/);
    await direct("jobs", { arguments: { "x-delivery-limit": -1 } });
    await direct("delay", { ...DELAY, ...CLASSIC });

    expect(stdout).toContain("relaxed_checks_on_redeclaration = true");
    await fresh.ctl("eval", "application:set_env(rabbit, quorum_relaxed_checks_on_redeclaration, true).");
    for (const vhost of ["former", "shop"])
      await fresh.api("PUT", `/vhosts/${vhost}`, { default_queue_type: "classic" });
    await Promise.all([
      direct("jobs", {}),
      direct("later", CLASSIC),
      direct("delay", DELAY),
      direct("lazy", QUEUES.lazy, "shop"),
    ]);
  });
});

test("managementListen serves a broker that has a path prefix, under it and without", async () => {
  await fresh.ctl(
    "eval",
    'application:set_env(rabbitmq_management, path_prefix, "/mq"), rabbit_mgmt_app:reset_dispatcher([]).',
  );
  const port = await reservePort();
  await startWarren({
    nodes: [{ ...nodeEntry(fresh), management: `${fresh.managementUrl}/mq` }],
    managementListen: port,
  });
  const get = (path: string) =>
    fetch(`http://127.0.0.1:${port}${path}`, { headers: { authorization: `Basic ${btoa(ADMIN_LOGIN)}` } });
  for (const prefix of ["/mq", ""]) {
    expect(await (await get(prefix)).text()).toContain("RabbitMQ Management");
    expect(await (await get(`${prefix}/api/queues/shop/lazy`)).json()).toMatchObject(QUEUES.lazy);
  }
});
