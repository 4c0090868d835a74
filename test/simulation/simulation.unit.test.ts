import { expect, test } from "vitest";
import { simulate } from "./simulation.ts";

test("1,000 seeds of kills, freezes, cuts, slow readers and crossing closes keep every promise", () => {
  const runs = Array.from({ length: 1000 }, (_, seed) => simulate(seed));
  // The runs must have reached the paths that the checks are about.
  for (const counter of [
    "confirmed",
    "nacked",
    "replayed",
    "delivered",
    "unparked",
    "linksReused",
  ] as const) {
    expect(runs.filter((stats) => stats[counter] > 0).length, counter).toBeGreaterThan(5);
  }
});
