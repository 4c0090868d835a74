import { expect, test } from "vitest";
import { simulate } from "./simulation.ts";

test(
  "200 seeds of lost, slow and cut-off nodes and stalled proxies keep every promise",
  { timeout: 1_200_000 },
  async () => {
    const runs: Record<string, number>[] = [];
    for (let seed = 0; seed < 200; seed++) runs.push(await simulate(seed));
    // The runs must have reached what the checks are about.
    for (const counter of ["routed", "purged", "revoked"])
      expect(runs.filter((run) => run[counter] > 0).length, counter).toBeGreaterThan(100);
  },
);

test.each([
  [10979, "a node is restored from a backup while its proxy is stalled"],
  [13474, "every node is wiped, and one proxy restarts and founds a new fleet"],
  [16484, "the home moves twice while a user is being deleted"],
])("seed %i keeps every promise: %s", async (seed) => {
  expect((await simulate(seed, 60)).routed).toBeGreaterThan(0);
});
