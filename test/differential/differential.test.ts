import { expect, test } from "vitest";
import { compareSeeds } from "./compare.ts";

test("random programs, with bursts and with messages away from the home, get the same transcript from Warren on three nodes as from one RabbitMQ", async () => {
  const { differences, lines, bursts } = await compareSeeds(0, 16, { steps: 120 });
  expect(differences).toEqual([]);
  expect(bursts).toBeGreaterThan(100);
  expect(lines).toBeGreaterThan(1000);
});
