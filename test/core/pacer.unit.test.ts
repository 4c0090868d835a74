import { expect, test } from "vitest";
import { Pace, Pacer } from "../../src/core/pacer.ts";

/** The nap after one tick with that many messages, in which `traffic` happened. */
function napAfter(messages: number, traffic: (pacer: Pacer) => void, clientsOpened = 0) {
  const hub = { nowMs: 0, stats: { published: messages / 2, delivered: messages / 2, clientsOpened } };
  const pacer = new Pacer(hub);
  traffic(pacer);
  pacer.tick(100);
  return pacer.napMs;
}

const confirms =
  (...waitsMs: number[]) =>
  (pacer: Pacer) =>
    waitsMs.forEach((waitMs) => pacer.confirmed(new Pace(), waitMs));

test("a nap is an eighth of the quickest publisher's wait, and at most 4 ms", () => {
  expect(napAfter(2000, confirms(8, 200))).toBe(1);
  expect(napAfter(2000, confirms(200))).toBe(4);
});

test("one quick confirm among a publisher's slow ones does not end the naps", () => {
  const pace = new Pace();
  expect(napAfter(2000, (pacer) => [16, 16, 0].forEach((ms) => pacer.confirmed(pace, ms)))).toBe(1.75);
});

test("there is no nap that would gather only a message or two, and none without confirms", () => {
  expect(napAfter(60, confirms(200))).toBe(0);
  expect(napAfter(600, confirms(0.3))).toBe(0);
  expect(napAfter(2000, () => {})).toBe(0);
});

test("naps go on between confirms that each take several ticks, and end once those have stopped", () => {
  const hub = { nowMs: 0, stats: { published: 0, delivered: 0, clientsOpened: 0 } };
  const pacer = new Pacer(hub);
  confirms(150)(pacer);
  const naps = Array.from({ length: 5 }, () => {
    hub.nowMs += 100;
    hub.stats.published += 2000;
    pacer.tick(100);
    return pacer.napMs;
  });
  expect(naps).toEqual([4, 4, 4, 4, 0]);
});

test("clients that keep connecting end the naps, and one now and then does not", () => {
  expect(napAfter(300, confirms(200), 150)).toBe(0);
  expect(napAfter(300, confirms(200), 1)).toBe(4);
});

test("a client that waits in step shortens the nap, and one that takes its time does not", () => {
  const withConsumer = (deliveries: number, window: number) =>
    napAfter(2000, (pacer) => {
      const pace = new Pace();
      confirms(200)(pacer);
      for (let count = 0; count < deliveries; count++) pacer.arrived(pace, window);
    });
  expect(withConsumer(300, 1)).toBe(0);
  expect(withConsumer(100, 8)).toBe(1);
  expect(withConsumer(2, 1)).toBe(4);
  expect(withConsumer(1000, Infinity)).toBe(4);
});
