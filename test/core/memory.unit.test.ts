import { expect, test } from "vitest";
import { Copy } from "../../src/core/stamps/copy.ts";
import { ACKED, Memory } from "../../src/core/stamps/memory.ts";
import { relayedVhosts } from "../../src/proxy/duplicates.ts";
import { Random } from "../support/random.ts";

const ENTRIES = 100;
const newMemory = () => new Memory(2 * 36 * ENTRIES);
const numbered = (serial: number) => new Copy(1, 2, 0, serial, 3, 4, false);

test("it knows exactly the latest copies, however alike they are", () => {
  const random = new Random(1);
  const memory = newMemory();
  const added: string[] = [];
  const draw = () =>
    Array.from({ length: 6 }, () => random.below(3)) as [number, number, number, number, number, number];
  for (let step = 0; step < 5000; step++) {
    const [next, probe] = [draw(), draw()];
    memory.add(new Copy(...next, false), ACKED, 7);
    added.push(next.join());
    expect(memory.factsOf(new Copy(...probe, false))).toBe(
      added.slice(-ENTRIES).includes(probe.join()) ? ACKED : 0,
    );
  }
});

test("a failed node's latest acks outlast any amount of healthy traffic", () => {
  const memory = newMemory();
  const [failed, healthy] = [-5, 6];
  for (let serial = 0; serial < 250; serial++)
    memory.add(numbered(serial), ACKED, serial % 2 ? failed : healthy);
  memory.doubt(failed);
  for (let serial = 250; serial < 1000; serial++) memory.add(numbered(serial), ACKED, healthy);
  const known = Array.from({ length: 250 }, (_, serial) => serial).filter((serial) =>
    memory.factsOf(numbered(serial)),
  );
  expect(known).toEqual(Array.from({ length: 13 }, (_, index) => 225 + 2 * index));
});

test("a large memory saves them over several ticks, and knows them all the while", () => {
  const entries = 100_000;
  const memory = new Memory(2 * 36 * entries);
  const inDoubt = Array.from({ length: entries / 4 }, (_, serial) => numbered(serial));
  const unknown = () => inDoubt.filter((copy) => !memory.factsOf(copy)).length;
  for (const copy of inDoubt) memory.add(copy, ACKED, 5);
  memory.doubt(5);
  for (let tick = 1; tick <= 12; tick++) {
    for (let index = 0; index < 20_000; index++) memory.add(numbered(tick * entries + index), ACKED, 6);
    expect(unknown()).toBe(0);
    memory.tick();
  }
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
