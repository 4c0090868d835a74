import { afterAll, describe, expect, test } from "vitest";
import { startWarren, until } from "../../support/index.ts";
import type { RawChannel } from "../../support/raw-client.ts";
import {
  addUser,
  declare,
  drain,
  fill,
  fillNodes,
  followers,
  home,
  inspect,
  onEveryNode,
  open,
  proxyConfig,
  receives,
  restoreNodes,
  warren,
} from "../fleet.ts";

const SINGLE = { "x-single-active-consumer": true };

/** One on each port, in that order. */
async function consumersOf(queue: string, ports: number[]) {
  const consumers: RawChannel[] = [];
  for (const port of ports) {
    const channel = await open({}, port);
    await channel.call("basic.qos", { prefetchCount: 2 });
    await drain(channel, queue, { consumerTag: "same" });
    consumers.push(channel);
  }
  return consumers;
}

/** Puts messages on every node, all of which must reach this one consumer. */
async function expectActive(queue: string, consumers: RawChannel[], index: number) {
  for (const { deliveries } of consumers) deliveries.length = 0;
  const bodies = await fillNodes(queue, 5);
  const everyone = () => consumers.flatMap(({ texts }) => texts);
  await until(() => bodies.every((body) => everyone().includes(body)));
  expect(consumers.flatMap(({ deliveries }, each) => (deliveries.length > 0 ? [each] : []))).toEqual([index]);
}

describe("a single active consumer", () => {
  afterAll(restoreNodes);

  test.each(["classic", "quorum"])(
    "of a %s queue is one over two proxies, and passes to the next oldest",
    async (type) => {
      const other = await startWarren(proxyConfig());
      const channel = await open();
      const queue = await declare(channel, "plain", { arguments: { ...SINGLE, "x-queue-type": type } });
      const consumers = await consumersOf(queue, [warren.port, other.port, warren.port, other.port]);
      await expectActive(queue, consumers, 0);
      await until(async () => (await inspect(channel, queue)).consumerCount === 4);

      await consumers[0].call("basic.cancel", { consumerTag: "same" });
      await expectActive(queue, consumers, 1);
      await other.kill();
      await expectActive(queue, consumers, 2);
    },
  );

  test("stays the same through a node's return and the home's death", async () => {
    const channel = await open();
    const queue = await declare(channel, "plain", { arguments: SINGLE });
    const consumers = await consumersOf(queue, Array(5).fill(warren.port));
    const [first, [returning]] = [await home(), await followers()];
    await returning.kill();
    await warren.untilState(returning.name, "down");
    await restoreNodes();
    await expectActive(queue, consumers, 0);

    await first.kill();
    await warren.untilState(first.name, "down");
    await expectActive(queue, consumers, 0);
    await restoreNodes();
    await expectActive(queue, consumers, 0);
  });

  test("that stands by is cancelled with its queue, and is refused if it may not read", async () => {
    const user = await addUser();
    await onEveryNode("PUT", `/permissions/%2F/${user.username}`, {
      configure: ".*",
      write: ".*",
      read: "^$",
    });
    const channel = await open();
    const queue = await declare(channel, "plain", { arguments: SINGLE });
    const [active] = await consumersOf(queue, [warren.port]);
    const outsider = await open(user);
    await drain(outsider, queue);
    const [next, last] = await consumersOf(queue, [warren.port, warren.port]);

    await active.close();
    await receives(next, await fill(channel, queue, 3));
    await expect(outsider.delivered(1)).rejects.toThrow(/403/);
    await channel.call("queue.delete", { queue });
    for (const each of [next, last]) await each.next("basic.cancel");
  });
});
