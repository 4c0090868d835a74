/** A RabbitMQ 4 node that defaults to quorum queues joins a 3.x node under old clients. The tests run in order. */

import { writeFileSync } from "node:fs";
import { join } from "node:path";
import { type ConfirmChannel, connect } from "amqplib";
import { beforeAll, describe, expect, test } from "vitest";
import { stringify } from "yaml";
import { checkConfig } from "../../src/check/check.ts";
import {
  nodeEntry,
  type Rabbit,
  runCli,
  startNode,
  startWarren,
  tempDir,
  until,
  type Warren,
} from "../support/index.ts";
import { addMirroredVhost, hideDenials, startNewNode, typesOn } from "./brokers.ts";
import { Flows } from "./flows.ts";

const QUEUES = {
  plain: {},
  lazy: { arguments: { "x-queue-mode": "lazy" } },
  ranked: { maxPriority: 5 },
  passing: { durable: false },
  located: { autoDelete: true, arguments: { "x-queue-master-locator": "client-local" } },
  locked: {},
};
const TYPES = {
  plain: "quorum",
  lazy: "quorum",
  ranked: "classic",
  passing: "classic",
  located: "classic",
  locked: "quorum",
};

let old: Rabbit;
let fresh: Rabbit;
let warren: Warren;
/** The clients that stay connected throughout. */
const flows = new Flows();
let live: ConfirmChannel;

async function declareAll(channel: ConfirmChannel) {
  for (const [queue, options] of Object.entries(QUEUES)) await channel.assertQueue(queue, options);
}

/** Runs on a connection of its own, which may fail. */
async function visit<T>(work: (channel: ConfirmChannel) => Promise<T>, vhost = "shop") {
  const connection = (await connect(`${warren.url}/${vhost}`)).on("error", () => {});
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

async function dryRun() {
  const file = join(tempDir(), "warren.yaml");
  writeFileSync(file, stringify({ nodes: [nodeEntry(old), nodeEntry(fresh)] }));
  return (await checkConfig(file, false)).filter(({ subject }) => subject === "node new");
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
  const plugins = ["rabbitmq_consistent_hash_exchange"];
  [old, fresh] = await Promise.all([startNode("old", { version: "system", plugins }), startNewNode()]);
  await addMirroredVhost(old, "shop");
  await old.api("PUT", "/policies/shop/short", {
    pattern: "^lazy$",
    priority: 1,
    definition: { "ha-mode": "all", "queue-mode": "lazy", "max-length": 2 },
  });
  await fresh.api("PUT", "/users/watch", { password: "its-own", tags: "protected,monitoring" });
  warren = await startWarren({ nodes: [old] });
  live = await flows.channel(`${warren.url}/shop`);
  await declareAll(live);
  await live.assertQueue("mine", {
    exclusive: true,
    arguments: { "x-queue-master-locator": "client-local" },
  });
  await live.prefetch(3, true);
  for (const queue of ["plain", "ranked", "mine"]) await flows.consume(live, queue);
  await live.consume("locked", () => {}, { exclusive: true });
  await live.assertExchange("shards", "x-consistent-hash");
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
      "the vhost, 1 permission, 2 policies, 1 exchange, 6 queues",
    );
    expect(about("a requeued message goes to the back")?.details).toEqual([
      'queue "lazy"',
      'queue "locked"',
      'queue "plain"',
    ]);
    expect(about("no longer mirrored")?.details).toContain('queue "ranked": it has priorities');
    expect(about("become durable")?.details).toEqual(['queue "passing"']);
    expect(about("exclusive consumer")?.details).toEqual(['queue "locked"']);
    expect(about("without the keys")?.details).toContain('policy "short": ha-mode, queue-mode');
    expect(findings.filter(({ level }) => level === "problem")).toEqual([
      about("rabbitmq-plugins enable rabbitmq_consistent_hash_exchange"),
    ]);
  });

  test("what it refuses is its own drift, with its reason, and closes no client", async () => {
    warren.reload({ nodes: [old, { ...nodeEntry(fresh), management: await hideDenials(fresh) }] });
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
    const { effective_policy_definition: definition } = await fresh.api<any>(
      "GET",
      "/queues/shop/lazy?disable_stats=true",
    );
    expect(definition).toEqual({ "max-length": 2 });
  });

  test("its protected user is left alone", async () => {
    expect(await fresh.api("GET", "/users/watch")).toMatchObject({ tags: ["protected", "monitoring"] });
  });

  test("if-empty and if-unused work on a translated queue", () => expectConditionalDeletes("brief"));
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
    warren = await startWarren({ nodes: [fresh] });
  });

  test("old declares are still equivalent, and one that now names quorum is too", async () => {
    await visit(declareAll);
    await visit((channel) => channel.assertQueue("plain", { arguments: { "x-queue-type": "quorum" } }));
    expect(await typesOn(fresh, "shop")).toMatchObject(TYPES);
    await expect(visit((channel) => channel.assertQueue("plain", { maxLength: 1 }))).rejects.toThrow(
      /406.*x-max-length/,
    );
  });

  test("a translated queue has no delivery limit", async () => {
    await visit(async (channel) => {
      channel.sendToQueue("plain", Buffer.from("again"));
      await channel.waitForConfirms();
      for (let returns = 0; returns < 30; returns++)
        channel.reject(await until(() => channel.get("plain"), { timeoutMs: 20_000 }));
    });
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
