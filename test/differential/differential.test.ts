import { expect, test } from "vitest";
import { compareSeeds } from "./compare.ts";

test("random programs get the same transcript from Warren on three nodes as from one RabbitMQ", async () => {
  const { differences, lines } = await compareSeeds(0, 16, 120);
  expect(differences).toEqual([]);
  expect(lines).toBeGreaterThan(1000);
});
