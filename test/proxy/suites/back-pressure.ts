import { describe, expect, test } from "vitest";
import { until } from "../../support/index.ts";
import {
  MiB,
  connect,
  declare,
  declareFanout,
  depths,
  directly,
  liveBytes,
  nodes,
  open,
  range,
  roundTrip,
  sum,
} from "../fleet.ts";

/** Three times what one client may hold by default, and a small part of what each test sends. */
const FLAT_BYTES = 24 * MiB;

describe("back-pressure", () => {
  test.each([{ noAck: true }, { noAck: false }])(
    "a consumer (%j) that stops reading leaves memory flat and others served, and then gets everything",
    async ({ noAck }) => {
      const bystander = await connect();
      const channel = await open();
      const queue = await declare(channel, "plain");
      await channel.call("basic.consume", { queue, noAck });
      channel.client.socket.pause();
      const before = await liveBytes();

      const body = Buffer.alloc(MiB / 8);
      const perNode = 512;
      const filling = nodes.map((node) =>
        directly(node, async (direct) => {
          for (const index of range(perNode)) {
            direct.publish(queue, body);
            if (index % 32 === 31) await direct.confirmed();
          }
        }),
      );
      await Promise.all(filling);
      await roundTrip(bystander);
      expect((await liveBytes()) - before).toBeLessThan(FLAT_BYTES);

      let received = 0;
      channel.onDelivery = (message) => {
        received++;
        channel.deliveries.pop();
        if (!noAck) channel.ack(message);
      };
      channel.client.socket.resume();
      await channel.until(() => received === perNode * nodes.length);
      await channel.close();
      expect(sum(await depths(queue))).toBe(0);
    },
  );

  test("a publisher faster than the nodes is slowed, with memory flat and others served", async () => {
    const bystander = await connect();
    const channel = await open();
    const queues: string[] = [];
    for (const _ of range(24))
      queues.push(await declare(channel, "plain", { arguments: { "x-max-length": 1 } }));
    const exchange = await declareFanout(channel, "plain", ...queues);
    const before = await liveBytes();

    // All 96 MiB are offered at once, and a node has to put each message in 24 queues.
    const message = channel.frames("spread.flood", Buffer.alloc(8192), { exchange });
    const batch = Buffer.concat(range(128).map(() => message));
    channel.published = 128 * 96;
    for (const _ of range(96)) channel.client.write(batch);
    await channel.until(() => channel.acked.size > 0);
    const served = roundTrip(bystander).then(() => channel.acked.size);
    const samples: number[] = [];
    const sample = async () => {
      samples.push((await liveBytes()) - before);
      return channel.acked.size === channel.published;
    };
    await until(sample, { intervalMs: 200, timeoutMs: 150_000 });

    expect(await served).toBeLessThan(channel.published);
    // The lower bound shows that the publisher did get ahead.
    expect(Math.max(...samples)).toBeGreaterThan(3 * MiB);
    expect(Math.max(...samples)).toBeLessThan(FLAT_BYTES);
  });
});
