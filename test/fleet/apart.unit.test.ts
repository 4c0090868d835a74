import { expect, test } from "vitest";
import { Shared } from "../../src/fleet/peers/shared.ts";
import { Apart } from "../../src/fleet/record/apart.ts";
import { expires, Fences } from "../../src/fleet/record/fences.ts";
import { methodChange } from "../../src/fleet/record/missed.ts";

const PURGE = methodChange("/", { name: "queue.purge", ticket: 0, queue: "q", nowait: false });

/** Whether node `b` keeps its messages, when P1 purged without it, and P2 went through these states. */
function keeps(heardByP1: string[], ...states: { unheard: string[]; using: string[] }[]) {
  const shared = new Shared({ nowMs: () => 0, wallMs: () => 1, after: () => () => {} }, expires);
  const apart = new Apart(shared, { others: () => ["P1"] }, "P2");
  for (const { unheard, using } of states) apart.note(unheard, using);
  const fences = new Fences(shared, "b");
  fences.add({ change: PURGE, by: "P1", heard: heardByP1 }, shared.nextStamp());
  apart.spare("b", fences);
  return fences.destroyed.live.size === 0;
}

test("a node that a proxy served from while it heard none of the purge's nodes keeps its messages", () => {
  expect(keeps(["a"], { unheard: ["a"], using: ["b"] })).toBe(true);
  expect(keeps(["a"], { unheard: ["a"], using: ["b"] }, { unheard: ["a", "b"], using: [] })).toBe(true);
});

test("one is purged if that proxy heard any of them, then or since", () => {
  expect(keeps(["a", "c"], { unheard: ["a"], using: ["b", "c"] })).toBe(false);
  expect(keeps(["a"], { unheard: ["a"], using: ["b"] }, { unheard: ["b"], using: ["a"] })).toBe(false);
});

test("one is purged if the proxy lost those nodes only after its last publish there", () => {
  expect(
    keeps(["a"], { unheard: ["c"], using: ["a", "b"] }, { unheard: ["a", "b", "c"], using: ["a"] }),
  ).toBe(false);
});

test("a purge by a proxy that heard no node is given up, since no other proxy can have known of it", () => {
  expect(keeps([], { unheard: [], using: ["a", "b"] })).toBe(true);
});
