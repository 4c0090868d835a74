import { expect, test } from "vitest";
import { compareSeeds } from "./compare.ts";

/** The first reason of a refused delete, a refused get behind a publish, and a get under a global prefetch. */
const ONCE_DIFFERED = [146, 272, 275, 298, 359];

test("random programs, with bursts and with messages away from the home, get the same transcript from Warren on three nodes as from one RabbitMQ", async () => {
  const { differences, lines, bursts } = await compareSeeds([...Array(12).keys(), ...ONCE_DIFFERED], {
    steps: 150,
  });
  expect(differences).toEqual([]);
  expect(bursts).toBeGreaterThan(100);
  expect(lines).toBeGreaterThan(1000);
});
