import { expect, test } from "vitest";
import { simulate } from "./simulation.ts";

test.each([4601, 9590])(
  "a client that has left keeps its publishes while the home refuses its login (seed %d)",
  (seed) => {
    expect(() => simulate(seed)).not.toThrow();
  },
);

test("when two nodes fail at once, no publish overtakes the replays of either (seed 19160)", () => {
  expect(() => simulate(19160)).not.toThrow();
});

test("a channel that is slow to close gives no message back twice (seed 17934)", () => {
  expect(() => simulate(17934)).not.toThrow();
});

test.each([796, 8453, 13074, 16005])("seed %d needs an excuse that few others do", (seed) => {
  expect(() => simulate(seed)).not.toThrow();
});

test("600 seeds of kills, freezes, cuts, alarms, drains, shutdowns and crossing closes keep every promise", () => {
  const runs = Array.from({ length: 600 }, (_, seed) => simulate(seed));
  // The runs must have reached the paths that the checks are about.
  for (const counter of [
    "confirmed",
    "nacked",
    "replayed",
    "delivered",
    "linksReused",
    "order of a replay",
    "ack behind a refusal",
    "return before answer",
    "exact count",
    "direct reply",
    "drain",
    "suppressed",
    "dropped on a peer's word",
    "no duplicate through a fault",
    "closed by a shutdown",
    "proxy killed",
    "purged",
    "shovel",
    "two copies dead-lettered into one queue",
    "cancelled by a timeout",
  ]) {
    expect(runs.filter((stats) => stats[counter] > 0).length, counter).toBeGreaterThan(5);
  }
});
