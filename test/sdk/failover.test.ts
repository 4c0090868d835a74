import { join } from "node:path";
import amqp from "amqplib";
import { beforeAll, expect, test } from "vitest";
import { Child } from "../../src/dev/child.ts";
import type { Message } from "../../src/sdk/index.ts";
import { onCleanup, type Rabbit, startNodes, startWarren, until, type Warren } from "../support/index.ts";
import { edges } from "./edges.ts";
import { freshName, inspector, open, range, ROOT } from "./support.ts";

let nodes: Rabbit[];
let warren: Warren;

beforeAll(async () => {
  nodes = await startNodes(2);
  // A node that a loaded machine has made seem slow is fenced, and cannot take over from a killed home.
  warren = await startWarren({ nodes, health: { slowAfter: "20s" } });
});

/** Keeps 200 sends under way, and stops at each given count until its step has begun. */
async function sendAll(
  send: (n: number) => Promise<unknown>,
  total: number,
  steps: Record<number, () => Promise<unknown>>,
) {
  let next = 0;
  let turn: Promise<unknown> = Promise.resolve();
  let begun = turn;
  const sender = async () => {
    for (let n = next++; n < total; n = next++) {
      if (steps[n]) {
        begun = turn;
        turn = turn.then(steps[n]);
      }
      await begun;
      await send(n);
    }
  };
  await Promise.all(range(200).map(sender));
  await turn;
}

edges(() => warren.url);

test("delays, retries, topics and replay work on every node", async () => {
  const { mq, count } = await open({ url: warren.url });
  const queue = freshName();
  let isMended = false;
  const handle = () => isMended || Promise.reject(new Error("no"));
  await mq.consumeMessage(queue, handle, {
    topics: [queue],
    concurrency: 10,
    retry: { attempts: 2, delay: 100 },
  });
  await Promise.all(
    range(40).map((n) => mq.sendMessage(queue, n, { key: `k${n}`, topic: n % 2 === 0, delay: (n % 3) * 50 })),
  );
  await until(() => count("dead-lettered") === 40);
  for (const node of nodes)
    expect(await (await inspector(node.url)).depth(`${queue}.dead`)).toBeGreaterThan(0);
  isMended = true;
  expect((await mq.replay(queue)).replayed).toBe(40);
  await until(() => count("handled") === 40);
});

test("the fleet gives its own id, for keys in Redis that outlast a change of home", async () => {
  const connection = await amqp.connect(warren.url);
  const { product, "warren-fleet": id } = connection.connection.serverProperties;
  await connection.close();
  const { value } = await nodes[1].api<any>("GET", "/global-parameters/warren");
  expect([product, id]).toEqual(["RabbitMQ", value.fleet]);
});

test("20,000 messages while a node and then the proxy are killed: every send resolves, each id runs once", async () => {
  const total = 20_000;
  const { mq, count, statuses } = await open({ url: warren.url, sendTimeout: "2m" });
  const queue = freshName();
  const runs = new Uint8Array(total);
  await mq.consumeMessage(queue, ({ body }: Message<number>) => runs[body]++, { concurrency: 100 });
  await sendAll((n) => mq.sendMessage(queue, n), total, {
    4000: () => nodes[0].kill(),
    8000: () => nodes[0].start().then(() => warren.untilState("a", "up")),
    12_000: async () => {},
    15_000: () => warren.restart(),
  });
  await until(() => count("handled") >= total);
  const brokers = await Promise.all(nodes.map(({ url }) => inspector(url)));
  await until(async () =>
    (await Promise.all(brokers.map((broker) => broker.depth(queue)))).every((depth) => depth === 0),
  );
  await mq.close();
  expect(range(total).filter((n) => runs[n] !== 1)).toEqual([]);
  expect(statuses.filter(({ type }) => type === "disconnected")).toHaveLength(2);
  console.log(`duplicates suppressed: ${count("duplicate")}`);
});

test("the order service of the examples loses no order when a node dies", async () => {
  const total = 150;
  const start = (...args: string[]) => {
    const child = new Child([process.execPath, ...args], {
      cwd: join(ROOT, "examples/orders"),
      env: { ...process.env, WARREN_URL: warren.url },
    });
    onCleanup(() => child.kill());
    return child;
  };
  const service = start("service.js");
  await until(() => service.output.includes("ready"));
  const shop = start("shop.js", String(total));
  await until(() => shop.output.includes("placed 30"), { intervalMs: 5 });
  await nodes[1].kill();
  const placedAtDeath = shop.output.match(/placed/g)!.length;
  await until(() => !shop.running);
  await nodes[1].start();
  await warren.untilState("b", "up");
  expect([(await shop.endWithin(1000)).code, placedAtDeath < total]).toEqual([0, true]);

  const receipts = () => [...service.output.matchAll(/receipt (\d+): (.*)/g)];
  await until(() => receipts().length >= total - 1);
  expect(
    receipts()
      .map(([, id]) => Number(id))
      .sort((a, b) => a - b),
  ).toEqual(
    range(total)
      .map((n) => n + 1)
      .filter((id) => id !== 13),
  );
  // Events that the dead node held come late, so only orders placed after its death are sure of their order.
  const later = receipts().filter(([, id]) => Number(id) > placedAtDeath + 1);
  expect(later.filter(([, , events]) => events !== "created, paid, shipped")).toEqual([]);
  const { mq } = await open({ url: warren.url });
  await expect
    .poll(async () => (await mq.deadLetters("ledger")).find(({ routingKey }) => routingKey === "order.paid"))
    .toMatchObject({ messageId: "order-13", reason: "fraud", exchange: "shop", routingKey: "order.paid" });
});

test("when a proxy stops, its clients go on through the next one", async () => {
  const total = 3000;
  const second = await startWarren({ nodes });
  const { mq, count } = await open({ url: [warren.url, second.url] });
  const queue = freshName();
  const seen: Record<string, number[]> = {};
  await mq.consumeMessage(queue, ({ key = "", body }: Message<number>) => (seen[key] ??= []).push(body), {
    concurrency: 50,
  });
  await sendAll((n) => mq.sendMessage(queue, n, { key: `k${n % 10}` }), total, { 1000: () => warren.stop() });
  await until(() => count("handled") === total);
  for (const key of range(10)) expect(seen[`k${key}`]).toEqual(range(total / 10).map((n) => n * 10 + key));
});
