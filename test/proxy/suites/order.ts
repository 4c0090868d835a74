/** Commands sent with no wait between them. Each test also runs on one broker, whose result is the right one. */

import { beforeAll, describe, expect, test } from "vitest";
import { keysByNode } from "../../support/keys.ts";
import { methodFrame, type RawChannel } from "../../support/raw-client.ts";
import { connect, declare, fill, fillNodes, inspect, nodes, open, range, warren } from "../fleet.ts";

let keys: string[];
const toNode = (index: number) => ({ headers: { "x-warren-key": keys[index] } });

describe.each(["one broker", "Warren"])("the order of commands, on %s", (name) => {
  const port = () => (name === "Warren" ? warren.port : nodes[0].port);
  const plain = async () => (await connect({}, port())).channel();
  const atOnce = (channel: RawChannel, ...frames: Buffer[]) => channel.client.write(Buffer.concat(frames));
  const refused = (channel: RawChannel, node: number) =>
    channel.frames("", "result", { exchange: "missing", ...toNode(node) });
  const closed = (channel: RawChannel) => channel.until(() => channel.closedBy);
  const depth = async (queue: string) => (await inspect(await plain(), queue)).messageCount;

  /** A queue with that many messages on the second node. */
  async function filled(count: number) {
    const channel = await open({}, port());
    const queue = await declare(channel, "plain");
    await fill(channel, queue, count, toNode(1));
    return queue;
  }

  beforeAll(async () => {
    keys ??= await keysByNode(warren, nodes);
  });

  describe.each([0, 1, 2])("behind a publish that node %i refuses", (node) => {
    test.each([
      ["queue.delete", {}],
      ["queue.purge", {}],
      ["basic.get", { noAck: true }],
      ["basic.consume", { noAck: true }],
      ["confirm.select", {}],
      ["tx.commit", {}],
      ["basic.cancel", { consumerTag: "none" }],
      ["basic.recover", { requeue: true }],
      ["basic.ack", { deliveryTag: 9 }],
    ] as const)("%s has no effect and no answer", async (method, given) => {
      const queue = await filled(3);
      const channel = await plain();
      atOnce(channel, refused(channel, node), methodFrame(1, method, { queue, ...given }));
      expect(await closed(channel)).toMatchObject({ replyCode: 404, classId: 60, methodId: 40 });
      expect([channel.inbox, channel.deliveries, await depth(queue)]).toEqual([[], [], 3]);
    });

    test.each(["basic.ack", "basic.reject"] as const)(
      "%s leaves the job in its queue, unlike the ack before",
      async (method) => {
        const queue = await filled(2);
        const channel = await plain();
        await channel.call("basic.consume", { queue });
        await channel.delivered(2);
        atOnce(
          channel,
          channel.frames("nowhere", "result", toNode(node)),
          methodFrame(1, "basic.ack", { deliveryTag: 1 }),
          refused(channel, node),
          methodFrame(1, method, { deliveryTag: 2 }),
        );
        expect(await closed(channel)).toMatchObject({ replyCode: 404 });
        const next = await plain();
        await next.call("basic.consume", { queue });
        await next.delivered(1);
        await next.close();
        expect(next.texts).toEqual(["1"]);
      },
    );
  });

  test.each([0, 1])("a return from node %i comes before the answer to the next method", async (node) => {
    for (const method of ["confirm.select", "tx.select", "basic.qos", "basic.cancel"] as const) {
      const channel = await plain();
      atOnce(
        channel,
        channel.frames("nowhere", "x", { mandatory: true, ...toNode(node) }),
        methodFrame(1, method),
      );
      const returnsByThen = await channel.until(() => channel.inbox.length > 0 && [channel.returns.length]);
      expect(returnsByThen, method).toEqual([1]);
    }
  });

  test("a channel that deletes the queue it consumes hears delete-ok, then the cancel", async () => {
    const channel = await plain();
    const queue = await declare(channel, "plain");
    await channel.call("basic.consume", { queue });
    channel.send("queue.delete", { queue });
    await channel.until(() => channel.inbox.length === 2);
    expect(channel.inbox.map((method) => method.name)).toEqual(["queue.delete-ok", "basic.cancel"]);
  });

  test.each(["after it came", "before it came"])(
    "channel.open with no answer to a close, %s, is 504",
    async (when) => {
      const channel = await plain();
      const { client } = channel;
      const write = client.write.bind(client);
      const closeOk = methodFrame(1, "channel.close-ok");
      client.write = (bytes) => (bytes.equals(closeOk) ? undefined : write(bytes));
      client.write(refused(channel, 1));
      if (when === "after it came") await closed(channel);
      channel.send("channel.open");
      expect(await client.closed()).toMatchObject({
        replyCode: 504,
        replyText: "CHANNEL_ERROR - second 'channel.open' seen",
      });
    },
  );
});

describe("basic.get", () => {
  test("finds what reached another node, without this proxy, a moment after that node was counted", async () => {
    const channel = await open();
    const queue = await declare(channel, "plain");
    const direct = await open({}, nodes[2].port);
    for (const turn of range(20)) {
      await fill(direct, queue, 1);
      expect(await channel.call("basic.get", { queue, noAck: true }), `turn ${turn}`).toMatchObject({
        text: "0",
      });
    }
  });

  test("counts what this proxy has just published to, requeued on or purged from another node", async () => {
    const [channel, other] = [await open(), await open()];
    const queue = await declare(channel, "plain");
    const left = async () => (await channel.call("basic.get", { queue, noAck: true })).messageCount;
    await fillNodes(queue, 10, [nodes[0]]);
    expect([await left(), await left()]).toEqual([9, 8]);
    await fill(other, queue, 5, toNode(2));
    expect(await left()).toBe(12);
    await other.call("basic.get", { queue });
    expect(await left()).toBe(10);
    await other.call("basic.recover", { requeue: true });
    await other.close();
    expect(await left()).toBe(10);
    await channel.call("queue.purge", { queue });
    await fill(channel, queue, 1);
    expect(await left()).toBe(0);
  });
});
