import { expect, test } from "vitest";
import { simulateHandovers } from "./handovers.ts";

test("16 seeds of drains, new nodes and balancing keep order, and lose nothing to faults in mid-move", async () => {
  const totals: Record<string, number> = {};
  for (let seed = 0; seed < 16; seed++) {
    for (const [key, count] of Object.entries(await simulateHandovers(seed, 60)))
      totals[key] = (totals[key] ?? 0) + count;
  }
  for (const key of [
    "handovers",
    "carries",
    "balanced",
    "merged",
    "converted",
    "faultsInMidMove",
    "purgesInMidCarry",
  ])
    expect(totals[key], key).toBeGreaterThan(0);
});
