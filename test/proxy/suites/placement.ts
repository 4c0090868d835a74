import { describe, expect, test } from "vitest";
import { until } from "../../support/index.ts";
import type { PublishOptions, RawChannel } from "../../support/raw-client.ts";
import {
  addVhost,
  declare,
  declareFanout,
  depths,
  directly,
  drain,
  fill,
  fillNodes,
  fresh,
  home,
  inspect,
  nodes,
  onEveryNode,
  open,
  range,
  receives,
  sum,
  watchLog,
} from "../fleet.ts";

const SPREADING = { properties: { "warren-spread": true } };

/** Each node's messages, in its order. */
function contents(queue: string) {
  return Promise.all(
    nodes.map((node) =>
      directly(node, async (channel) => {
        const { messageCount } = await inspect(channel, queue);
        await channel.call("basic.consume", { queue, noAck: true });
        await channel.delivered(messageCount);
        return channel.texts;
      }),
    ),
  );
}

/** With nothing unconfirmed the nodes tie, so they take turns however loaded the machine is. */
async function oneByOne(channel: RawChannel, routingKey: string, count: number, options?: PublishOptions) {
  for (const _ of range(count)) await fill(channel, routingKey, 1, options);
}

async function onlyOnHome(count: number) {
  const first = await home();
  return nodes.map((node) => (node === first ? count : 0));
}

/** Sends 5 messages for each of 60 keys, and expects each key whole and in order on one node. */
async function expectHashed(channel: RawChannel, queue: string, send: (key: string, body: string) => void) {
  for (const turn of range(5)) for (const key of range(60)) send(`key${key}`, `key${key}/${turn}`);
  await channel.confirmed();
  const held = await contents(queue);
  for (const key of range(60)) {
    const parts = held.map((texts) => texts.filter((text) => text.startsWith(`key${key}/`)));
    expect(parts.filter((part) => part.length > 0)).toEqual([range(5).map((turn) => `key${key}/${turn}`)]);
  }
  for (const texts of held) expect(texts.length).toBeGreaterThan(0);
}

describe("placement", () => {
  test("by default every publish goes to the home, and arrives in order", async () => {
    const channel = await open();
    const queue = await declare(channel, "plain");
    const bodies = await fill(channel, queue, 500);
    expect(await depths(queue)).toEqual(await onlyOnHome(500));
    await drain(channel, queue);
    await channel.delivered(500);
    expect(channel.texts).toEqual(bodies);
  });

  test.each(["plain", "spread"])("x-warren-key keeps a key in order on one node (%s queue)", async (kind) => {
    const channel = await open();
    const queue = await declare(channel, kind);
    await expectHashed(channel, queue, (key, body) =>
      channel.publish(queue, body, { headers: { "x-warren-key": key } }),
    );
  });

  test("by: routing-key keeps a routing key in order on one node, also for a client that spreads", async () => {
    const channel = await open(SPREADING);
    const queue = await declare(channel, "plain");
    const exchange = await declareFanout(channel, "by-key", queue);
    await expectHashed(channel, queue, (key, body) => channel.publish(key, body, { exchange }));
  });

  test("by: vhost keeps all of a vhost on one node", async () => {
    const vhost = await addVhost("tenant");
    const channel = await open({ vhost, ...SPREADING });
    const found: number[][] = [];
    for (const _ of range(6)) {
      const queue = await declare(channel, "plain");
      await oneByOne(channel, queue, 6);
      found.push(await depths(queue, vhost));
    }
    expect(found[0].toSorted((a, b) => a - b)).toEqual([0, 0, 6]);
    expect(found).toEqual(found.map(() => found[0]));
  });

  test("the first rule that matches wins", async () => {
    const channel = await open();
    const queue = await declare(channel, "spread.pinned");
    await oneByOne(channel, queue, 9);
    expect((await depths(queue)).toSorted((a, b) => a - b)).toEqual([0, 0, 9]);
  });

  test("by: message gives each node a fair share, a declare reports the total, and one consumer drains all", async () => {
    const channel = await open();
    const queue = await declare(channel, "spread");
    await oneByOne(channel, queue, 30);
    expect(await depths(queue)).toEqual([10, 10, 10]);
    expect(await channel.call("queue.purge", { queue })).toMatchObject({ messageCount: 30 });

    const bodies: string[] = [];
    for (const batch of range(30)) {
      for (const index of range(100)) channel.publish(queue, (bodies[batch * 100 + index] = fresh("m")));
      await channel.confirmed();
    }
    for (const depth of await depths(queue)) expect(depth).toBeGreaterThan(600);
    expect(await channel.call("queue.declare", { queue, durable: true })).toMatchObject({
      messageCount: 3000,
    });
    await drain(channel, queue);
    await receives(channel, bodies);
    expect(channel.deliveries.map(({ deliveryTag }) => deliveryTag - 1)).toEqual(range(3000));
    await channel.close();
    expect(await depths(queue)).toEqual([0, 0, 0]);
  });

  test("a poller that keeps finding a queue empty gets a message from any node at once, and 404 once it is gone", async () => {
    const [channel, other] = [await open(), await open()];
    const queue = await declare(channel, "plain");
    const poll = () => channel.call("basic.get", { queue, noAck: true });
    for (const node of nodes) {
      for (const _ of range(3)) expect(await poll()).toMatchObject({ name: "basic.get-empty" });
      const [text] = await fillNodes(queue, 1, [node]);
      expect(await poll()).toMatchObject({ text });
    }
    await poll();
    const logged = watchLog();
    await other.call("queue.delete", { queue });
    await expect(poll()).rejects.toThrow(/404/);
    expect(JSON.stringify(logged())).not.toContain("refused what the home accepted");
  });

  test("basic.get, if-empty and delete see every node", async () => {
    const channel = await open();
    const queue = await declare(channel, "spread");
    const bodies = await fillNodes(queue, 3);
    const got: string[] = [];
    for (const left of range(9).reverse()) {
      const message = await channel.call("basic.get", { queue, noAck: true });
      expect(message.messageCount).toBe(left);
      got.push(message.text);
    }
    expect(got.sort()).toEqual(bodies);
    expect(await channel.call("basic.get", { queue })).toMatchObject({ name: "basic.get-empty" });

    await fillNodes(queue, 2, [nodes[2]]);
    await expect(channel.call("queue.delete", { queue, ifEmpty: true })).rejects.toThrow(/406.*not empty/);
    expect(sum(await depths(queue))).toBe(2);
    expect(await (await open()).call("queue.delete", { queue })).toMatchObject({ messageCount: 2 });
  });

  describe("warren-spread", () => {
    test("spreads an ordinary queue, directly and through an exchange", async () => {
      const channel = await open(SPREADING);
      const queue = await declare(channel, "plain");
      await oneByOne(channel, queue, 9);
      await oneByOne(channel, "", 9, { exchange: await declareFanout(channel, "plain", queue) });
      expect(await depths(queue)).toEqual([6, 6, 6]);
    });

    test.each([
      { "x-max-length": 100 },
      { "x-max-length-bytes": 10_000 },
      { "x-max-priority": 5 },
      { "x-single-active-consumer": true },
    ])("leaves a queue with %j on the home", async (settings) => {
      const channel = await open(SPREADING);
      const queue = await declare(channel, "plain", { arguments: settings });
      const inner = await declareFanout(channel, "plain", queue);
      const outer = await declareFanout(channel, "plain", await declare(channel, "plain"));
      await channel.call("exchange.bind", { source: outer, destination: inner });
      await oneByOne(channel, queue, 3);
      await oneByOne(channel, "", 3, { exchange: outer });
      expect(await depths(queue)).toEqual(await onlyOnHome(6));
    });

    test("leaves a limited queue that was not declared through the proxy on the home", async () => {
      const queue = fresh("plain");
      const settings = { durable: true, arguments: { "x-max-length": 100 } };
      await onEveryNode("PUT", `/queues/%2F/${queue}`, settings);
      await oneByOne(await open(SPREADING), queue, 6);
      expect(await depths(queue)).toEqual(await onlyOnHome(6));
    });

    test("stops once a policy or an operator's policy limits the queue", async () => {
      const channel = await open(SPREADING);
      const limited: string[] = [];
      for (const [kind, definition] of [
        ["policies", { "max-length": 1000 }],
        ["policies", { "max-length-bytes": 100_000 }],
        ["operator-policies", { "max-length": 1000 }],
      ] as const) {
        const queue = await declare(channel, "plain");
        await oneByOne(channel, queue, 3);
        expect(await depths(queue)).toEqual([1, 1, 1]);
        await onEveryNode("PUT", `/${kind}/%2F/${queue}`, {
          pattern: queue,
          "apply-to": "queues",
          definition,
        });
        limited.push(queue);
      }
      const expected = String(await onlyOnHome(6));
      for (const queue of limited) {
        // The proxy learns of a policy when it next reads the home.
        const staysHome = async () => {
          await channel.call("queue.purge", { queue });
          await oneByOne(channel, queue, 6);
          return String(await depths(queue)) === expected;
        };
        await until(staysHome, { intervalMs: 500 });
      }
    });
  });
});
