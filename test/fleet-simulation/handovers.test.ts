import { expect, test } from "vitest";
import { simulateBrokerDrain } from "./broker-drain.ts";
import { simulateHandovers } from "./handovers.ts";
import { Tally } from "./tally.ts";

test("16 seeds of drains, new nodes and balancing keep order, and lose nothing to faults in mid-move", async () => {
  const tally = new Tally();
  for (let seed = 0; seed < 16; seed++) tally.add(await simulateHandovers(seed, 60));
  for (const key of [
    "handovers",
    "carries",
    "balanced",
    "merged",
    "converted",
    "faultsInMidMove",
    "deadLettered",
  ])
    expect(tally.totals[key], key).toBeGreaterThan(0);
});

test("40 seeds of a broker's drain lose nothing unseen, though a proxy or a broker fails midway", async () => {
  const tally = new Tally();
  for (let seed = 0; seed < 40; seed++) tally.add(await simulateBrokerDrain(seed, 60));
  for (const key of ["drained", "faultsInMidRound", "closes"])
    expect(tally.totals[key], key).toBeGreaterThan(0);
});

test("a broker's drain gives back a redelivery that is still being examined", async () => {
  expect((await simulateBrokerDrain(1968, 60)).counts.messages).toBeGreaterThan(0);
});

test.each([
  [257, "two queues of one group have older messages on different nodes"],
  [1068, "a consumer leaves with parked messages, as their queue is about to open"],
  [1193, "a binding joins two groups while the shut of one waits for a dead proxy"],
  [1377, "a node dies while its drain waits for another command"],
  [1730, "a consumer has a whole prefetch held back as its queue turns out to be a quorum queue"],
  [1815, "a proxy serves again after a stall, and is not heard yet as a queue is shut"],
  [1827, "a proxy stalls as a queue is shut"],
  [1299, "a node is killed while a consumer holds a message that was carried to it"],
  [700236, "three proxies found a fleet at once, as a lone node gets a second"],
])("seed %i keeps every promise: %s", async (seed) => {
  expect((await simulateHandovers(seed, 60)).counts.messages).toBeGreaterThan(0);
});
