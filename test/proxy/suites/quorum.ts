import { describe, expect, test } from "vitest";
import { until } from "../../support/index.ts";
import type { RawChannel } from "../../support/raw-client.ts";
import {
  copiesOf,
  declare,
  depths,
  directly,
  drain,
  fill,
  fillNodes,
  followers,
  inspect,
  open,
  range,
  receives,
  sum,
} from "../fleet.ts";

/** With a limit of 0, a message that goes back even once is dropped. */
function declareLimited(channel: RawChannel, prefix = "plain", limit = 0) {
  return declare(channel, prefix, { arguments: { "x-queue-type": "quorum", "x-delivery-limit": limit } });
}

async function consumerWith(prefetchCount: number, global = false) {
  const channel = await open();
  await channel.call("basic.qos", { prefetchCount, global });
  return channel;
}

describe("a quorum queue with messages on several nodes", () => {
  test("loses none to its delivery limit when consumers take one message each and leave", async () => {
    const queue = await declareLimited(await open());
    const bodies = await fillNodes(queue, 8);
    const seen: string[] = [];
    for (const _ of bodies) {
      const channel = await consumerWith(1);
      await channel.call("basic.consume", { queue, consumerTag: "once" });
      const [message] = await channel.delivered(1);
      await channel.call("basic.cancel", { consumerTag: "once" });
      channel.ack(message);
      await channel.client.close();
      expect(channel.deliveries).toMatchObject([{ consumerTag: "once", redelivered: false }]);
      seen.push(message.text);
    }
    expect(seen.toSorted()).toEqual(bodies.toSorted());
  });

  test.each([1, 2, 30])(
    "gives all of them to a consumer with a prefetch of %i, as they come",
    async (prefetch) => {
      const publisher = await open();
      const queue = await declareLimited(publisher, "spread", 1);
      const channel = await consumerWith(prefetch);
      const consumerTag = await drain(channel, queue);
      const backlog = await fillNodes(queue, 60);
      await receives(channel, [...backlog, ...(await fill(publisher, queue, 120))]);
      expect(channel.deliveries.length).toBe(300);
      expect(channel.deliveries.filter((message) => message.consumerTag !== consumerTag)).toEqual([]);
      expect(channel.texts.filter((text) => text.startsWith("b"))).toEqual(
        range(60).map((index) => `b${index}`),
      );
    },
  );

  test("fills the whole prefetch of a consumer that acks in batches, and no more", async () => {
    const channel = await consumerWith(20);
    const queue = await declareLimited(channel);
    await fillNodes(queue, 9);
    await channel.call("basic.consume", { queue });
    const batch = await channel.delivered(20);
    expect(sum(await depths(queue))).toBe(7);
    expect(await inspect(channel, queue)).toMatchObject({ messageCount: 7, consumerCount: 1 });
    channel.ack(batch[19], true);
    await channel.delivered(27);
  });

  test("is consumed under a global prefetch, which can be raised while nothing is acked", async () => {
    const channel = await consumerWith(2, true);
    const queues = [await declareLimited(channel), await declare(channel, "plain")];
    for (const queue of queues) {
      await fillNodes(queue, 2);
      await channel.call("basic.consume", { queue });
    }
    for (const prefetchCount of [2, 5, 11]) {
      await channel.call("basic.qos", { prefetchCount, global: true });
      await channel.delivered(prefetchCount);
      expect(sum([...(await depths(queues[0])), ...(await depths(queues[1]))])).toBe(12 - prefetchCount);
    }
  });

  test("cancels its consumer when it is deleted, wherever the consumer is", async () => {
    const channel = await consumerWith(1);
    const queue = await declareLimited(channel);
    const [follower] = await followers();
    await drain(channel, queue);
    await receives(channel, await fillNodes(queue, 1, [follower]));
    expect(await directly(follower, (direct) => inspect(direct, queue))).toMatchObject({ consumerCount: 1 });
    await (await open()).call("queue.delete", { queue });
    await channel.next("basic.cancel");
  });

  test("does not expire on the nodes where its consumer is not", async () => {
    const channel = await consumerWith(1);
    const settings = { arguments: { "x-queue-type": "quorum", "x-expires": 3000 } };
    const queue = await declare(channel, "plain", settings);
    await drain(channel, queue);
    const [follower] = await followers();
    const unused = await directly(follower, (direct) => declare(direct, "plain", settings));
    const names = async () =>
      (await follower.api<{ name: string }[]>("GET", "/queues?disable_stats=true")).map(({ name }) => name);
    await until(async () => !(await names()).includes(unused));
    expect(sum((await copiesOf(queue)).map(({ consumerCount }) => consumerCount))).toBe(1);
  });
});
