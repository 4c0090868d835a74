/** Each line is one thing that a proxy learns, and what it then serves. A star marks the home. */

import { expect, test } from "vitest";
import { toItem } from "../../src/fleet/definitions/definitions.ts";
import { NOTHING } from "../../src/fleet/definitions/reader.ts";
import { letsInMore } from "../../src/fleet/state/homes.ts";
import { ABSENT, digestOf } from "../../src/fleet/state/missed.ts";
import { Transcript } from "./transcript.ts";

test("the home fails, and is let back in only by a comparison", () => {
  const fleet = new Transcript(["a", "b"]);
  const { p } = fleet.proxies;
  p.loses("a");
  p.regains("a");
  p.compares("a")();
  expect(fleet.lines).toMatchInlineSnapshot(`
    [
      "p: a fails → a down, b* up",
      "p: a returns, and clients are attached → a joining, b* up",
      "p: a comparison of a begins → no change",
      "p: it finds a alike → a up, b* up",
    ]
  `);
});

test("a comparison that a missed change has crossed proves nothing", () => {
  const fleet = new Transcript(["a", "b"]);
  const { p } = fleet.proxies;
  p.loses("b");
  p.regains("b");
  const ends = p.compares("b");
  p.changes("a");
  p.replays("b");
  ends();
  p.compares("b")();
  expect(fleet.lines).toMatchInlineSnapshot(`
    [
      "p: b fails → a* up, b down",
      "p: b returns, and clients are attached → a* up, b joining",
      "p: a comparison of b begins → no change",
      "p: a delete reaches a → no change",
      "p: b catches up → no change",
      "p: it finds b alike → no change",
      "p: a comparison of b begins → no change",
      "p: it finds b alike → a* up, b up",
    ]
  `);
});

test("a node that missed a change does not take over", () => {
  const fleet = new Transcript(["a", "b", "c"]);
  const { p } = fleet.proxies;
  p.changes("a", "c");
  p.loses("a");
  p.loses("c");
  expect(fleet.lines).toMatchInlineSnapshot(`
    [
      "p: a delete reaches a and c → a* up, b joining, c up",
      "p: a fails → a down, b joining, c* up",
      "p: c fails → a down, b joining, c down",
    ]
  `);
});

test("one proxy's fence holds for the other, which cannot lift it", () => {
  const fleet = new Transcript(["a", "b"], ["p", "q"]);
  const { p, q } = fleet.proxies;
  p.loses("b");
  q.hears(p);
  q.compares("b")();
  p.regains("b");
  q.hears(p);
  q.compares("b")();
  expect(fleet.lines).toMatchInlineSnapshot(`
    [
      "p: b fails → a* up, b down",
      "q: hears p → a* up, b joining",
      "q: a comparison of b begins → no change",
      "q: it finds b alike → no change",
      "p: b returns, and clients are attached → a* up, b joining",
      "q: hears p → no change",
      "q: a comparison of b begins → no change",
      "q: it finds b alike → a* up, b up",
    ]
  `);
});

test("two proxies that have each lost the home of the other obey both fences, and serve no two histories", () => {
  const fleet = new Transcript(["a", "b"], ["p", "q"]);
  const { p, q } = fleet.proxies;
  p.loses("a");
  q.loses("b");
  p.hears(q);
  q.hears(p);
  fleet.pass(1500);
  expect(fleet.lines).toMatchInlineSnapshot(`
    [
      "p: a fails → a down, b* up",
      "q: b fails → a* up, b down",
      "p: hears q → a down, b joining",
      "q: hears p → a joining, b down",
      "p: 1500 ms pass → no change",
      "q: 1500 ms pass → no change",
    ]
  `);
});

test("a change that crosses a planned move of the home leaves the old one up", () => {
  const fleet = new Transcript(["a", "b"]);
  const { p } = fleet.proxies;
  p.drains("a", "b");
  p.changes("a", "b");
  expect(fleet.lines).toMatchInlineSnapshot(`
    [
      "p: an operator drains a → a up, b* up",
      "p: a delete reaches a and b → no change",
    ]
  `);
});

test("but not once that has been fenced, since sync may have undone the change there", () => {
  const fleet = new Transcript(["a", "b"]);
  const { p } = fleet.proxies;
  p.drains("a", "b");
  p.changes("b");
  p.replays("a");
  p.compares("a")();
  p.changes("a", "b");
  expect(fleet.lines).toMatchInlineSnapshot(`
    [
      "p: an operator drains a → a up, b* up",
      "p: a delete reaches b → a joining, b* up",
      "p: a catches up → no change",
      "p: a comparison of a begins → no change",
      "p: it finds a alike → a up, b* up",
      "p: a delete reaches a and b → a joining, b* up",
    ]
  `);
});

test("a node that is being drained serves when it is the only one left", () => {
  const fleet = new Transcript(["a", "b"]);
  const { p } = fleet.proxies;
  p.drains("a", "b");
  p.loses("b");
  expect(fleet.lines).toMatchInlineSnapshot(`
    [
      "p: an operator drains a → a up, b* up",
      "p: b fails → a* up, b down",
    ]
  `);
});

test("a stand-in may have a user that the home lacked only if a proxy has written it since", () => {
  const fleet = new Transcript(["a", "b"], ["p", "q"]);
  const { p, q } = fleet.proxies;
  const user = toItem("users", { name: "new", password_hash: "hash", tags: [] } as any)!;
  const theirs = { ...NOTHING, users: new Map([[user.key, user]]) };
  const readsHome = () =>
    p.report({ kind: "definitions read", contact: p.contact("a"), definitions: NOTHING, ageMs: 0 });
  const isBarred = () => letsInMore(p.state, p.contact("b"), theirs);
  readsHome();
  expect(isBarred()).toBe(true);

  fleet.pass(100);
  const change = {
    kind: "definition",
    of: "users",
    key: user.key,
    digest: digestOf(user),
    over: [ABSENT],
  } as const;
  q.report({ kind: "changed", changes: [change], keys: [], lacking: [] });
  p.hears(q);
  expect(isBarred()).toBe(false);

  // It has since been deleted directly on the home.
  fleet.pass(100);
  readsHome();
  expect(isBarred()).toBe(true);
});

test("of a definition that a node owes, only the latest form is kept, and only until it has caught up", () => {
  const { p } = new Transcript(["a", "b"]).proxies;
  const write = (name: string, password_hash: string) => {
    const user = toItem("users", { name, password_hash, tags: [] } as any)!;
    const change = {
      kind: "definition",
      of: "users",
      key: user.key,
      digest: digestOf(user),
      over: [],
    } as const;
    p.report({ kind: "items made", items: [user] });
    p.report({ kind: "changed", changes: [change], keys: [], lacking: ["b"] });
    return user;
  };
  write("app", "first");
  const latest = write("app", "second");
  expect([...p.state.owedItems.values()]).toEqual([latest]);

  p.replays("b");
  const other = write("other", "first");
  expect([...p.state.owedItems.values()]).toEqual([other]);
});
