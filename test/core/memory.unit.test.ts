import { expect, test } from "vitest";
import { Copy } from "../../src/core/stamps/copy.ts";
import { ACKED, ENTRY_BYTES, Memory, UNDONE } from "../../src/core/stamps/memory.ts";
import { relayedVhosts } from "../../src/fleet/rabbit/relays.ts";
import { Random } from "../support/random.ts";

const ENTRIES = 100;
const newMemory = () => new Memory(2 * ENTRY_BYTES * ENTRIES);
const numbered = (serial: number) => new Copy(1, 2, 0, serial, 3, 4, 0, 3);

test("it knows exactly the latest copies, however alike they are", () => {
  const random = new Random(1);
  const memory = newMemory();
  const added: string[] = [];
  const draw = () =>
    Array.from({ length: 6 }, () => random.below(3)) as [number, number, number, number, number, number];
  for (let step = 0; step < 5000; step++) {
    const [next, probe] = [draw(), draw()];
    memory.add(new Copy(...next, 0, 0), ACKED, 7, 1);
    added.push(next.join());
    expect(memory.factsOf(new Copy(...probe, 0, 0), 0) & ACKED).toBe(
      added.slice(-ENTRIES).includes(probe.join()) ? ACKED : 0,
    );
  }
});

test("a failed node's latest acks outlast any amount of healthy traffic", () => {
  const memory = newMemory();
  const [failed, healthy] = [-5, 6];
  for (let serial = 0; serial < 250; serial++)
    memory.add(numbered(serial), ACKED, serial % 2 ? failed : healthy, 1);
  memory.doubtNode(failed);
  memory.tick();
  for (let serial = 250; serial < 1000; serial++) memory.add(numbered(serial), ACKED, healthy, 2);
  const known = Array.from({ length: 250 }, (_, serial) => serial).filter((serial) =>
    memory.factsOf(numbered(serial), 0),
  );
  expect(known).toEqual(Array.from({ length: 13 }, (_, index) => 225 + 2 * index));
});

test("a large memory saves them over several ticks, ahead of the traffic", () => {
  const entries = 100_000;
  const memory = new Memory(2 * ENTRY_BYTES * entries);
  const inDoubt = Array.from({ length: entries / 4 }, (_, serial) => numbered(serial));
  const unknown = () => inDoubt.filter((copy) => !(memory.factsOf(copy, 0) & UNDONE)).length;
  for (const copy of inDoubt) memory.add(copy, ACKED, 5, 1);
  memory.doubtNode(5);
  for (let tick = 1; tick <= 12; tick++) {
    for (let index = 0; index < 20_000; index++) memory.add(numbered(tick * entries + index), ACKED, 6, 2);
    memory.tick();
  }
  expect(unknown()).toBe(0);
});

test("a lost lane puts its own acks in doubt at once, each for one drop", () => {
  const memory = newMemory();
  for (const serial of [1, 2]) memory.add(numbered(serial), ACKED, 5, serial);
  const undone = () => [1, 2].filter((serial) => memory.factsOf(numbered(serial), 0) & UNDONE);
  memory.doubtLane(1);
  expect(undone()).toEqual([1]);
  memory.spend(numbered(1), 0);
  memory.tick();
  expect(undone()).toEqual([]);
});

test("a shovel counts for its own vhost and for those it publishes to, and an upstream for its own", () => {
  const value = { "dest-uri": ["amqp://", "amqps://user:pass@host:5671/a%2Fb?heartbeat=5"] };
  expect(
    relayedVhosts([
      { vhost: "own", component: "shovel", value },
      { vhost: "federated", component: "federation-upstream" },
      { vhost: "plain", component: "operator_policy" },
    ]),
  ).toEqual(["own", "/", "a/b", "federated"]);
});
