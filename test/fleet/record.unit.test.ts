import fc from "fast-check";
import { describe, expect, test } from "vitest";
import { chooseStart, type Witness } from "../../src/fleet/state/quorum.ts";
import {
  enrol,
  type FleetRecord,
  foundRecord,
  has,
  merge,
  moveHome,
  parseRecord,
  reconcile,
  setMark,
  stampMark,
  storedValue,
} from "../../src/fleet/state/record.ts";

fc.configureGlobal({ seed: 4, numRuns: 500 });

const IDS = ["a", "b", "c"];
const founded = foundRecord(
  "f",
  0,
  "a",
  IDS.map((id) => ({ id, tag: id })),
);
const whole = IDS.reduce((record, id) => setMark(record, id, "stale", false), founded);
const stale = (record: FleetRecord, ...ids: string[]) =>
  ids.reduce((sum, id) => setMark(sum, id, "stale", true), record);
const marked = (record: FleetRecord, mark: "stale" | "diverged") => IDS.filter((id) => has(record, id, mark));

const anyId = fc.constantFrom(...IDS);
const anyEdit = fc.oneof(
  anyId.map((id) => (record: FleetRecord) => moveHome(record, id)),
  fc
    .tuple(anyId, fc.constantFrom("stale", "draining", "diverged"), fc.boolean())
    .map((args) => (record: FleetRecord) => stampMark(record, ...args)),
  fc.constantFrom("d", "e").map((id) => (record: FleetRecord) => enrol(record, id, id)),
);
const anyRecord = fc
  .array(anyEdit, { maxLength: 25, size: "max" })
  .map((edits) => edits.reduce((sum, edit) => edit(sum), whole));

/** What one proxy does as nodes fail and are synced again: every record along the way. */
const anyHistory = fc.array(anyId, { maxLength: 100, size: "max" }).map((toggles) => {
  const history = [whole];
  for (const id of toggles) {
    const last = history.at(-1)!;
    const next = IDS.find((other) => other !== id && !has(last, other, "stale"));
    if (id !== last.home.node) history.push(setMark(last, id, "stale", !has(last, id, "stale")));
    else if (next) history.push(stale(moveHome(last, next), id));
  }
  return history;
});

describe("merging", () => {
  test("gives one result in any order and however often", () => {
    fc.assert(
      fc.property(anyRecord, anyRecord, anyRecord, (a, b, c) => {
        expect(merge(a, b)).toEqual(merge(b, a));
        expect(merge(merge(a, b), c)).toEqual(merge(a, merge(b, c)));
        expect(merge(a, a)).toEqual(a);
        expect(merge(a, b).home.epoch).toBe(Math.max(a.home.epoch, b.home.epoch));
      }),
    );
  });

  test("two proxies that exchange records come to rest on the same one", () => {
    fc.assert(
      fc.property(anyRecord, anyRecord, (a, b) => {
        const agreed = reconcile(a, b);
        expect(reconcile(b, a)).toEqual(agreed);
        expect(reconcile(agreed, agreed)).toEqual(agreed);
      }),
    );
  });

  test("a drain and a move of the home made at once both hold", () => {
    const merged = merge(setMark(whole, "c", "draining", true), moveHome(whole, "b"));
    expect([merged.home.node, has(merged, "c", "draining")]).toEqual(["b", true]);
  });

  test("on a tie a mark is set", () => {
    const away = stale(whole, "b");
    const merged = merge(setMark(away, "b", "stale", false), stampMark(away, "b", "stale", true));
    expect(has(merged, "b", "stale")).toBe(true);
  });

  test("a node that returns with an old record of the same history changes nothing", () => {
    fc.assert(
      fc.property(anyHistory, (history) => {
        for (const old of history) expect(reconcile(history.at(-1)!, old)).toEqual(history.at(-1));
      }),
      { numRuns: 100 },
    );
  });

  test("when two sides served apart, the side that loses is marked diverged, whatever came before or since", () => {
    fc.assert(
      fc.property(fc.nat(6), fc.nat(6), (movesBefore, movesSince) => {
        const swap = (record: FleetRecord) => {
          const [from, to] = record.home.node === "a" ? ["a", "c"] : ["c", "a"];
          return setMark(stale(moveHome(record, to), from), from, "stale", false);
        };
        const repeat = (record: FleetRecord, times: number) =>
          Array.from({ length: times }).reduce(swap, record);
        const shared = repeat(whole, movesBefore);
        const alone = stale(moveHome(shared, "b"), "a", "c");
        const merged = reconcile(alone, repeat(stale(shared, "b"), movesSince));
        const lost = merged.home.node === "b" ? ["a", "c"] : ["b"];
        expect(marked(merged, "diverged")).toEqual(expect.arrayContaining(lost));
        expect(marked(merged, "stale")).toEqual(expect.arrayContaining(lost));
        expect(marked(merged, "stale")).not.toEqual(IDS);
      }),
    );
  });

  test("a home that was chosen without knowing it was stale stays stale while another node is fit", () => {
    const merged = reconcile(stale(whole, "b"), stale(moveHome(whole, "b"), "a"));
    expect(marked(merged, "stale")).toEqual(["a", "b"]);
  });

  test("replacing a disk again and again does not grow the record", () => {
    let record = whole;
    for (let disk = 0; disk < 1000; disk++) record = moveHome(enrol(record, `disk${disk}`, "c"), "a");
    expect(JSON.stringify(record).length).toBeLessThan(3000);
    expect(record.nodes.map(({ id }) => id)).toEqual(expect.arrayContaining(["a", "b", "disk999"]));
  });
});

describe("reading", () => {
  test("what is stored reads back", () => {
    fc.assert(
      fc.property(anyRecord, (record) => {
        const value = JSON.parse(JSON.stringify(storedValue(record, "a", ["rabbit@a"])));
        expect(parseRecord(value, ["rabbit@a"])).toEqual({
          kind: "record",
          record,
          node: "a",
          brokers: ["rabbit@a"],
        });
      }),
    );
  });

  test("a record imported from another broker is no record", () => {
    expect(parseRecord(storedValue(whole, "a", ["rabbit@a"]), ["rabbit@b"])).toEqual({ kind: "none" });
  });

  test("anything else is unreadable or newer", () => {
    fc.assert(fc.property(fc.jsonValue(), (value) => /unreadable|newer/.test(parseRecord(value, []).kind)));
    expect(parseRecord({ version: 2 }, [])).toEqual({ kind: "newer", version: 2 });
  });
});

describe("a starting proxy", () => {
  const seeing = (records: Record<string, FleetRecord | "none">): Witness[] =>
    IDS.map((id) => {
      const record = records[id];
      const found =
        record === "none" ? { kind: "none" } : record && { kind: "record", record, node: id, brokers: [] };
      return { name: id, tag: id, found } as Witness;
    });

  test("needs half of the nodes", () => {
    expect(chooseStart(seeing({ a: whole, c: whole })).kind).toBe("resume");
    expect(chooseStart(seeing({ a: whole }))).toEqual({
      kind: "wait",
      reason: expect.stringMatching(/1 of 3.*promote/),
    });
  });

  test("does not count drained nodes", () => {
    expect(chooseStart(seeing({ a: setMark(whole, "b", "draining", true) })).kind).toBe("resume");
  });

  test("does not take a wiped node for a witness, or wait when all have answered", () => {
    expect(chooseStart(seeing({ a: "none" })).kind).toBe("wait");
    expect(chooseStart(seeing({ a: "none", b: whole })).kind).toBe("wait");
    expect(chooseStart(seeing({ a: "none", b: whole, c: "none" })).kind).toBe("resume");
  });

  test("needs one node that is not stale, by the word of any of them", () => {
    const start = chooseStart(seeing({ b: whole, c: stale(whole, "b", "c") }));
    expect(start).toEqual({ kind: "wait", reason: expect.stringMatching(/stale.*promote/) });
  });

  test("follows the fleet on most nodes, and will not choose between equals", () => {
    const other = foundRecord("g", 1e9, "c", [{ id: "c", tag: "c" }]);
    expect(chooseStart(seeing({ a: whole, b: whole, c: other }))).toEqual({ kind: "resume", record: whole });
    expect(chooseStart(seeing({ a: whole, c: other })).kind).toBe("wait");
  });
});
