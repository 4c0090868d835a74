import { expect, test } from "vitest";
import { simulate } from "./simulation.ts";
import { Tally } from "./tally.ts";

test(
  "60 seeds of lost, slow and cut-off nodes and stalled proxies keep every promise",
  { timeout: 1_200_000 },
  async () => {
    const tally = new Tally();
    for (let seed = 0; seed < 60; seed++) tally.add(await simulate(seed));
    // The runs must have reached what the checks are about.
    for (const counter of ["routed", "purged", "refused", "deadLettered", "revoked", "repeated"])
      expect(tally.totals[counter], counter).toBeGreaterThan(10);
    expect(tally.needsOperatorTooOften).toBe(false);
  },
);

test.each([
  [7, "another proxy mends the nodes while a user is being deleted"],
  [550, "access is narrowed while one node is frozen and another is being refilled"],
  [10117, "the home moves while a user is being deleted on it"],
  [10979, "a node is restored from a backup while its proxy is stalled"],
  [12989, "access is narrowed through a proxy that has yet to learn that a node was wiped"],
  [13474, "every node is wiped, and one proxy restarts and founds a new fleet"],
  [5013, "the home moves in mid-delete, and the next home dies before the delete is made again"],
  [16484, "the home moves twice while a user is being deleted"],
  [17194, "a queue is declared again and purged, while a node that missed its delete is away"],
  [20145, "a proxy stalls in mid-bind while the home moves and the old one is compared"],
  [21064, "a node that holds a queue's messages dies as that is being deleted"],
])("seed %i keeps every promise: %s", async (seed) => {
  expect((await simulate(seed, 60)).counts.routed).toBeGreaterThan(0);
});
