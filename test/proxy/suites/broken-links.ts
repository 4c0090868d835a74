import { afterEach, beforeAll, describe, expect, onTestFinished, test } from "vitest";
import { type Rabbit, until } from "../../support/index.ts";
import {
  allUp,
  connect,
  copiesOf,
  declare,
  depths,
  directly,
  drain,
  fill,
  fillNodes,
  followers,
  fresh,
  home,
  inspect,
  logOf,
  nodes,
  open,
  range,
  receives,
  reconfigure,
  replaceProxy,
  roundTrip,
  sum,
  untilConsumers,
  warren,
  watchLog,
} from "../fleet.ts";
import { LinkRelay } from "../link-relay.ts";

const relays = new Map<Rabbit, LinkRelay>();

async function openNamed() {
  const name = fresh("client");
  const channel = await open({ properties: { connection_name: name } });
  return { channel, linkTo: (node: Rabbit) => relays.get(node)!.linkOf(name) };
}

async function pick(where: string) {
  return where === "the home" ? home() : (await followers())[0];
}

function healAll() {
  for (const relay of relays.values()) relay.heal();
  return allUp();
}

function refuseAll() {
  for (const relay of relays.values()) relay.refuse();
}

describe("through relays", () => {
  beforeAll(async () => {
    for (const node of nodes) relays.set(node, await LinkRelay.to(node));
    await replaceProxy([...relays.values()].map(({ entry }) => entry));
    await allUp();
  });
  afterEach(healAll);

  describe.each(["the home", "another node"])("a lone broken link to %s", (where) => {
    test("is rebuilt silently, with its consumer, its prefetch and its unconfirmed publishes", async () => {
      const [first, node, logged] = [await home(), await pick(where), watchLog()];
      const { channel, linkTo } = await openNamed();
      const queue = await declare(channel, "spread");
      await fillNodes(queue, 1, [node]);
      await channel.call("basic.qos", { prefetchCount: 1 });
      await channel.call("basic.consume", { queue });
      const [held] = await channel.delivered(1);

      const link = await linkTo(node);
      link.breakAfterBytes = 1;
      const bodies = await fill(channel, queue, 60);
      await inspect(channel, queue);
      expect(link.open).toBe(false);
      expect(channel.deliveries).toHaveLength(1);

      channel.onDelivery = (message) => channel.ack(message);
      channel.ack(held);
      await receives(channel, bodies);
      await channel.until(() =>
        channel.deliveries.some(({ text, redelivered }) => redelivered && text === held.text),
      );
      expect([...channel.inbox, ...channel.client.control.inbox]).toEqual([]);
      expect(await home()).toBe(first);
      expect(logged().filter((line) => line.node)).toEqual([]);
    });

    test.each([{ exclusive: true }, { autoDelete: true }])(
      "closes a client whose queue was %j",
      async (kind) => {
        const node = await pick(where);
        const bystander = await connect();
        const { channel, linkTo } = await openNamed();
        const queue = await declare(channel, "plain", kind);
        await drain(channel, queue);
        await inspect(channel, queue);
        (await linkTo(node)).break();
        expect(await channel.client.closed()).toMatchObject({
          replyCode: 320,
          replyText: expect.stringContaining(`the link to node ${node.name} broke`),
        });
        await roundTrip(bystander);
      },
    );
  });

  test("Q6: deliveries flow again each time a link breaks in the middle of a frame", async () => {
    const node = await home();
    const { channel, linkTo } = await openNamed();
    const queue = await declare(channel, "plain");
    await channel.call("basic.qos", { prefetchCount: 1 });
    await drain(channel, queue);
    // In a frame's head, in the method, in the content header, and in the first and second body frames.
    for (const cutAt of [3, 20, 90, 5000, 140_000]) {
      await inspect(channel, queue);
      const link = await linkTo(node);
      link.breakAfterBytes = cutAt;
      const body = Buffer.alloc(200_000, `cut at ${cutAt};`);
      await directly(node, async (direct) => {
        direct.publish(queue, body);
        await direct.confirmed();
      });
      await channel.until(() => channel.deliveries.at(-1)?.body.equals(body));
      expect(link.open).toBe(false);
    }
    expect(channel.deliveries.map(({ deliveryTag }) => deliveryTag)).toEqual([1, 2, 3, 4, 5]);
  });

  test("Q7: a consumer drains every node, also one that joins after it began", async () => {
    const [late, other] = await followers();
    const queue = await declare(await open(), "plain");
    const early = await fillNodes(queue, 20, [await home(), other]);
    const waiting = await fillNodes(queue, 20, [late]);
    relays.get(late)!.refuse();
    await warren.untilState(late.name, "down");

    const channel = await open();
    await drain(channel, queue);
    await receives(channel, early);
    expect(channel.deliveries).toHaveLength(early.length);
    relays.get(late)!.heal();
    await receives(channel, waiting);
    await untilConsumers(queue, 1);
  });

  test("a full consumer with the highest priority does not keep another node's messages from an idle one", async () => {
    const [busy, idle] = [await open(), await open()];
    const queue = await declare(busy, "plain");
    await busy.call("basic.qos", { prefetchCount: 1 });
    await busy.call("basic.consume", { queue, arguments: { "x-priority": 10 } });
    await idle.call("basic.consume", { queue });
    await untilConsumers(queue, 2);
    await fill(busy, queue, 1);
    const [held] = await busy.delivered(1);
    const [follower] = await followers();
    await receives(idle, await fillNodes(queue, 1, [follower]));

    busy.ack(held);
    await untilConsumers(queue, 2);
    await fillNodes(queue, 1, [follower]);
    await busy.delivered(2);
  });

  test("a consumer timeout on a parked message is silent, and on one that the client holds it is 406", async () => {
    const [strict] = await followers();
    const setTimeouts = (timeoutMs: number, tickMs: number) =>
      strict.ctl(
        "eval",
        `application:set_env([{rabbit, [{consumer_timeout, ${timeoutMs}}, {channel_tick_interval, ${tickMs}}]}]).`,
      );
    await setTimeouts(1000, 200);
    onTestFinished(() => setTimeouts(1_800_000, 60_000).then(() => {}));

    const channel = await open();
    const queue = await declare(channel, "plain");
    await channel.call("basic.qos", { prefetchCount: 1 });
    await channel.call("basic.consume", { queue });
    await fill(channel, queue, 1);
    const [held] = await channel.delivered(1);
    const [parked] = await fillNodes(queue, 1, [strict]);
    await until(async () => (await logOf(strict)).split("has timed out waiting for").length > 2);

    channel.ack(held);
    expect((await channel.delivered(2))[1]).toMatchObject({ text: parked, redelivered: true });
    await expect(channel.delivered(3)).rejects.toThrow(/channel.close 406.*acknowledgement.*timed out/);
    await expect.poll(async () => sum(await depths(queue))).toBe(1);
  });

  describe("with no node left", () => {
    test("publishes are held and confirmed on a node's return, and the client is blocked meanwhile", async () => {
      const channel = await open();
      const queue = await declare(channel, "plain");
      await drain(channel, queue);
      refuseAll();
      expect(await channel.client.control.next("connection.blocked")).toMatchObject({
        reason: "no node is up",
      });
      for (const index of range(50)) channel.publish(queue, String(index));
      expect((await warren.get("/readyz")).status).toBe(503);
      await expect(connect()).rejects.toThrow(/320.*no node is up/);
      expect(channel.acked.size).toBe(0);

      await healAll();
      await channel.client.control.next("connection.unblocked");
      await channel.confirmed();
      await channel.delivered(50);
      expect(channel.texts).toEqual(range(50).map(String));
    });

    test("a client that declared non-durable topology is closed on their return, to declare it again", async () => {
      const channel = await open();
      await declare(channel, "plain", { durable: false });
      refuseAll();
      await channel.client.control.next("connection.blocked");
      await until(async () => (await warren.nodes()).every(({ state }) => state === "down"));
      await healAll();
      expect(await channel.client.closed()).toMatchObject({
        replyCode: 320,
        replyText: expect.stringContaining("declare non-durable topology again"),
      });
    });

    test("clients get connection.blocked, and 320 after holdFor, with nothing confirmed", async () => {
      await reconfigure({ health: { downAfter: "20s", holdFor: "2s" } });
      onTestFinished(() => reconfigure());
      const channel = await open();
      const queue = await declare(channel, "plain");
      const lostAtMs = performance.now();
      refuseAll();
      await channel.client.control.next("connection.blocked");
      channel.publish(queue, "never confirmed");
      expect(await channel.client.closed()).toMatchObject({
        replyCode: 320,
        replyText: expect.stringContaining("no node is up"),
      });
      expect(performance.now() - lostAtMs).toBeGreaterThan(1900);
      expect(channel.acked.size).toBe(0);
      await healAll();
      expect(await copiesOf(queue)).toMatchObject(nodes.map(() => ({ messageCount: 0 })));
    });
  });
});
