import { expect, test } from "vitest";
import { Pacer } from "../../src/core/upstream/pacer.ts";

function saturated() {
  return { nowMs: 0, isSaturated: true, stats: { lastLatencyMs: 100 }, host: { clockMs: () => 0 } } as any;
}

test("a link that brings a few messages at a time rests longer and longer, up to 4 ms", () => {
  const [pacer, hub] = [new Pacer(), saturated()];
  expect([1, 2, 3, 4, 5].map(() => pacer.restAfter(hub, 2, 0, 2000))).toEqual([0, 2, 3, 4, 4]);
});

test("a link never rests while the nodes keep up, its reads are large, or its client waits in step", () => {
  const [pacer, hub] = [new Pacer(), saturated()];
  expect(pacer.restAfter({ ...hub, isSaturated: false }, 8, 0, 8000)).toBe(0);
  expect(pacer.restAfter(hub, 8, 0, 200_000)).toBe(0);
  pacer.hurry(hub);
  expect(pacer.restAfter(hub, 8, 0, 8000)).toBe(0);
  expect(pacer.restAfter({ ...hub, nowMs: 200 }, 8, 0, 8000)).toBeGreaterThan(0);
});
