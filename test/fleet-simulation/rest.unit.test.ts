/** An idle proxy with one node, in virtual time. */

import { expect, test } from "vitest";
import { passiveDeclare } from "../../src/amqp/passive.ts";
import { ADMIN, Broker } from "./broker.ts";
import { Proxy } from "./proxy.ts";
import { Timeline } from "./timeline.ts";

const PHASES_MS = [0, 150, 300, 450, 600, 750, 900];

/** Tells the story of a proxy that has had an idle client for half a minute. */
async function afterIdling(
  story: (idle: Awaited<ReturnType<typeof idleProxy>>) => Promise<unknown>,
  options: Parameters<typeof idleProxy>[1] = {},
) {
  const timeline = new Timeline(1, false);
  await timeline.play(idleProxy(timeline, options).then(story));
  expect(timeline.violation).toBeUndefined();
}

async function idleProxy(timeline: Timeline, { names = ["a"], heartbeatS = 60, settings = {} }) {
  const brokers = names.map((name) => new Broker(timeline, name, { enqueued() {}, handedOut() {} }));
  const proxy = new Proxy(timeline, "P1", brokers, settings);
  proxy.start();
  expect(await timeline.until(() => proxy.fleet.ready(), 30_000)).toBe(true);
  const client = proxy.connect(ADMIN, { heartbeatS });
  await client.open();
  await timeline.sleep(30_000);
  const declare = () =>
    client.call({ ...passiveDeclare("q"), passive: false, durable: true }, "queue.declare-ok");
  return { timeline, proxy, brokers, declare, path: proxy.paths.get(brokers[0])!.amqp };
}

test("it rests, keeps time, its client and its peer, and is woken by a command", () =>
  afterIdling(async ({ timeline, proxy, brokers, declare }) => {
    const peer = new Proxy(timeline, "P2", brokers);
    peer.start();
    await timeline.sleep(10_000);
    const { rest, hub } = proxy.driver;
    const behindMs = timeline.nowMs - hub.nowMs;
    const isAmiss = () => !rest.isResting || !peer.driver.rest.isResting || !proxy.fleet.peers.hasPresent;
    expect(await timeline.until(isAmiss, 600_000)).toBe(false);
    expect(Math.abs(timeline.nowMs - hub.nowMs - behindMs)).toBeLessThan(1000);
    await declare();
    expect(rest.isResting).toBe(false);
  }));

test.each([
  ["several nodes", { names: ["a", "b"] }],
  ["a client with a short heartbeat", { heartbeatS: 5 }],
  ["a short downAfter", { settings: { health: { downAfter: "1s" } } }],
])("with %s it never rests", (_, options) =>
  afterIdling(async ({ timeline, proxy }) => {
    expect(await timeline.until(() => proxy.driver.rest.isResting, 30_000)).toBe(false);
  }, options),
);

test.each(PHASES_MS)("a pause shorter than downAfter is no failure, %i ms into a beat", (phaseMs) =>
  afterIdling(async ({ timeline, proxy, path }) => {
    await timeline.sleep(phaseMs);
    path.set("silent");
    timeline.after(1700, () => path.set("open"));
    await timeline.sleep(10_000);
    expect(proxy.fleet.events().filter(({ level }) => level !== "info")).toEqual([]);
  }),
);

test.each(PHASES_MS.flatMap((phaseMs) => [false, true].map((isWaitedFor) => ({ phaseMs, isWaitedFor }))))(
  "a silent broker is down after downAfter, or a beat later if no client waits: %j",
  ({ phaseMs, isWaitedFor }) =>
    afterIdling(async ({ timeline, proxy, path, declare }) => {
      await timeline.sleep(phaseMs);
      expect(proxy.driver.rest.isResting).toBe(true);
      path.set("silent");
      if (isWaitedFor) declare().catch(() => {});
      await timeline.sleep(isWaitedFor ? 2050 : 3000);
      expect(proxy.fleet.ready()).toBe(false);
    }),
);
