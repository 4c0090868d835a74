import { describe, expect, test } from "vitest";
import { onCleanup, startWarren, until, type Warren } from "../../support/index.ts";
import { MiB, declare, home, open, proxyConfig, range, setMemoryAlarm, sum } from "../fleet.ts";

export const LARGEST_MESSAGE_BYTES = 128 * MiB;
/** Node itself, and garbage that it has yet to collect. */
const MARGIN_BYTES = 200 * MiB;

async function startCapped(capMiB: number) {
  const proxy = await startWarren(proxyConfig({ limits: { processBytes: `${capMiB}M` } }));
  let peakBytes = 0;
  const sampler = setInterval(() => (peakBytes = Math.max(peakBytes, proxy.rssBytes())), 10);
  const finish = async () => {
    clearInterval(sampler);
    await proxy.stop();
    expect(peakBytes).toBeLessThan(capMiB * MiB + MARGIN_BYTES);
    expect(proxy.logs.filter(({ level }) => level === "error")).toEqual([]);
  };
  onCleanup(() => clearInterval(sampler));
  return { proxy, finish };
}

async function heldBytes(proxy: Warren) {
  return Number(/^warren_held_bytes\S* (\d+)/m.exec(await (await proxy.get("/metrics")).text())![1]);
}

describe("resident memory stays near limits.processBytes", () => {
  test("when six 100 MiB messages are published at once, and then delivered at once", async () => {
    const { proxy, finish } = await startCapped(512);
    const channels = await Promise.all(range(6).map(() => open({}, proxy.port)));
    const queue = await declare(channels[0], "spread");
    const frames = channels[0].frames(queue, Buffer.alloc(100 * MiB, "warren"));
    for (const channel of channels) {
      channel.published++;
      channel.client.write(frames);
    }
    for (const channel of channels) await channel.confirmed();

    const sizes: number[] = [];
    for (const channel of channels) {
      channel.onDelivery = () => sizes.push(channel.deliveries.pop()!.body.length);
      channel.send("basic.consume", { queue, noAck: true });
    }
    await until(() => sizes.length === 6);
    expect(sum(sizes)).toBe(600 * MiB);
    await finish();
  });

  test("when tiny publishes wait for an alarm among large ones that do not", async () => {
    const { proxy, finish } = await startCapped(64);
    const channels = await Promise.all(range(4).map(() => open({}, proxy.port)));
    const node = await home();
    await setMemoryAlarm(node, true);
    try {
      await proxy.untilState(node.name, "blocked");
      const [first] = channels;
      const pair = Buffer.concat([
        first.frames("nowhere", Buffer.alloc(10)),
        first.frames("spread.nowhere", Buffer.alloc(60_000)),
      ]);
      for (const channel of channels) {
        channel.published = 2 * 1500;
        for (const _ of range(1500)) channel.client.write(pair);
      }
      // Each tiny one keeps a whole read alive, so the clients are paused long before they have sent all.
      await until(async () => (await heldBytes(proxy)) > 16 * MiB);
      expect(sum(channels.map(({ acked }) => acked.size))).toBeLessThan(1500);
    } finally {
      await setMemoryAlarm(node, false);
    }
    for (const channel of channels) await channel.confirmed();
    await finish();
  });
});
