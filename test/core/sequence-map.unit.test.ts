import { expect, test } from "vitest";
import { SequenceMap } from "../../src/core/sequence-map.ts";
import { Random } from "../support/random.ts";

test.each([1, 2 ** 31 - 500, 2 ** 32 - 500, 2 ** 45])("it behaves as a sorted map, from %d on", (start) => {
  const random = new Random(1);
  const map = new SequenceMap<string>();
  const model = new Map<number, string>();
  let next = start;
  for (let step = 0; step < 5000; step++) {
    if (random.chance(0.5)) {
      // Deliveries under no_ack leave gaps.
      next += random.chance(0.02) ? random.below(3000) + 1 : 1;
      map.add(next, `item ${next}`);
      model.set(next, `item ${next}`);
    } else {
      const sequence = random.chance(0.9)
        ? (random.pick([...model.keys()]) ?? 0)
        : next - random.below(5) + 2;
      expect(map.take(sequence)).toBe(model.get(sequence));
      model.delete(sequence);
    }
    if (random.chance(0.005)) map.restore(map.takeAll().reverse());
    expect([map.size, map.lowest()]).toEqual([model.size, Math.min(...model.keys())]);
  }
  expect(map.takeAll()).toEqual([...model]);
});

test("one message that is never acked does not make it grow with the millions that are", () => {
  const map = new SequenceMap<true>();
  map.add(1, true);
  for (let tag = 2; tag < 2_000_000; tag++) {
    map.add(tag, true);
    map.take(tag);
  }
  expect(map.lowest()).toBe(1);
  expect(map["window"].length).toBeLessThanOrEqual(2048);
});
