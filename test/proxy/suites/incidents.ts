import { connect as connectSocket } from "node:net";
import { describe, expect, test } from "vitest";
import { until } from "../../support/index.ts";
import {
  MiB,
  connect,
  connectionsAccepted,
  copiesOf,
  declare,
  depths,
  fill,
  fillNodes,
  home,
  inspect,
  liveBytes,
  open,
  range,
  roundTrip,
  sum,
  untilConsumers,
  warren,
  watchLog,
} from "../fleet.ts";

describe("incidents", () => {
  test.each([
    { prefetchCount: 1, global: false },
    { prefetchCount: 4, global: false },
    { prefetchCount: 2, global: true },
  ])("Q3: with messages on three nodes, %j leaves exactly that many unacked", async (qos) => {
    const channel = await open();
    const queue = await declare(channel, "spread");
    const bodies = await fillNodes(queue, 6);
    await channel.call("basic.qos", qos);
    await channel.call("basic.consume", { queue });
    await untilConsumers(queue, 1);
    for (const acked of range(bodies.length)) {
      const due = Math.min(acked + qos.prefetchCount, bodies.length);
      await channel.delivered(due);
      // This goes to every node and back, so whatever they have sent has reached the proxy.
      const { messageCount } = await inspect(channel, queue);
      expect(channel.deliveries).toHaveLength(due);
      if (acked === 0) expect(messageCount).toBe(bodies.length - due);
      channel.ack(channel.deliveries[acked]);
    }
    await channel.close();
    expect(channel.texts.sort()).toEqual(bodies);
    expect(await depths(queue)).toEqual([0, 0, 0]);
  });

  test("Q4: 70,000 channels, opened and closed on one connection, leave nothing behind", async () => {
    const client = await connect();
    const first = await client.confirmChannel(2047);
    const queue = await declare(first, "spread");
    const idle = await declare(first, "plain");
    let cycles = 0;
    // Numbers wrap as a client's would. One channel in 50 has state on every node as well as in the proxy.
    const cycle = async () => {
      const turn = cycles++;
      const channel = await client.confirmChannel(1 + (turn % 2000));
      if (turn % 50 === 0) {
        await channel.call("basic.qos", { prefetchCount: 1 });
        await channel.call("basic.consume", { queue: idle });
        await fill(channel, queue, 1);
      }
      await channel.close();
    };
    const runTo = async (total: number) => {
      while (cycles < total) await Promise.all(range(100).map(cycle));
    };
    await runTo(10_000);
    const before = await liveBytes();
    await runTo(70_000);
    expect((await liveBytes()) - before).toBeLessThan(2 * MiB);
    expect(sum(await depths(queue))).toBe(70_000 / 50);
    expect(await copiesOf(idle)).toMatchObject(range(3).map(() => ({ consumerCount: 0 })));
    await fill(first, queue, 1);
  });

  test.each(["the client", "a node"])(
    "Q5: after %s closes a channel, its number starts at tag 1 with no qos, consumers or mode",
    async (closer) => {
      const client = await connect();
      const old = await client.confirmChannel(1);
      const queue = await declare(old, "spread");
      await old.call("basic.qos", { prefetchCount: 1 });
      await old.call("basic.qos", { prefetchCount: 1, global: true });
      await old.call("basic.consume", { queue, consumerTag: "mine" });
      await fill(old, queue, 6);
      await old.delivered(1);
      if (closer === "the client") await old.close();
      else await expect(inspect(old, "missing")).rejects.toThrow(/404/);

      // Confirm mode would refuse this, and a transaction would refuse the next.
      const transactional = await client.channel(1);
      await transactional.call("tx.select");
      transactional.publish(queue, "never committed");
      await transactional.close();

      const reused = await client.confirmChannel(1);
      await untilConsumers(queue, 0);
      await fill(reused, queue, 1);
      expect([...reused.acked]).toEqual([1]);
      await reused.call("basic.consume", { queue, consumerTag: "mine" });
      await reused.delivered(7);
      await inspect(reused, queue);
      expect(reused.deliveries.map(({ deliveryTag }) => deliveryTag)).toEqual([1, 2, 3, 4, 5, 6, 7]);
    },
  );

  test("Q8: 100,000 health checks reach no node, log nothing and leave memory flat", async () => {
    const probe = (reset: boolean) =>
      new Promise((resolve, reject) => {
        const socket = connectSocket(warren.port, "127.0.0.1", () =>
          reset ? socket.resetAndDestroy() : socket.end(),
        );
        socket.on("error", reject).on("close", resolve).resume();
      });
    const probes = (count: number) =>
      Promise.all(
        range(50).map(async () => {
          for (const turn of range(count / 50)) await probe(turn % 4 !== 0);
        }),
      );
    const accepted = async () => connectionsAccepted(await home());
    const logged = watchLog();
    const acceptedBefore = await accepted();
    await probes(5000);
    const before = await liveBytes();
    await probes(95_000);
    await until(async () => (await liveBytes()) - before < 2 * MiB, { intervalMs: 500, timeoutMs: 5000 });
    expect(logged()).toEqual([]);
    // The fleet's own work and earlier tests' clients may open a few.
    expect((await accepted()) - acceptedBefore).toBeLessThan(100);
    await roundTrip(await connect());
  }, 600_000);
});
