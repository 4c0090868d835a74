import { afterEach, expect, test } from "vitest";
import { nodeEntry, startCluster, until } from "../support/index.ts";
import { endTest, newLedger, startProxy } from "./harness.ts";

afterEach(endTest);

test("a cluster with a quorum queue is restarted one broker at a time under clients that never reconnect", async () => {
  const brokers = await startCluster(3);
  // A broker that rejoins a cluster on a loaded machine can keep the others busy for seconds.
  const warren = await startProxy({ nodes: [nodeEntry(brokers, "cluster")], health: { downAfter: "10s" } });
  const ledger = newLedger();
  await (await ledger.channel(warren.url)).assertQueue("jobs", { arguments: { "x-queue-type": "quorum" } });
  await ledger.consume(warren.url, "jobs");
  await ledger.publish(warren.url, { routingKey: "jobs" });
  const used = new Set<string>();
  const status = async () => (await warren.nodes())[0];

  for (let left = [...brokers]; left.length > 0;) {
    await until(async () => (await status()).brokers.every(({ alive }) => alive));
    await until(
      async () => (await left[0].api<any>("GET", "/queues/%2F/jobs?disable_stats=true")).online.length === 3,
    );
    await ledger.flowing();
    // The one in use, whenever it has not had its turn, so that links have to move.
    const { address } = await status();
    const broker = left.find(({ port }) => address.endsWith(`:${port}`)) ?? left[0];
    left = left.filter((other) => other !== broker);
    used.add(address);
    await broker.stop();
    await ledger.flowing();
    await broker.start();
  }

  expect(await ledger.finish()).toMatchObject({ lost: 0, errors: [] });
  expect(used.size).toBeGreaterThan(1);
  expect(warren.logs.filter(({ level }) => level !== "info")).toEqual([]);
});
