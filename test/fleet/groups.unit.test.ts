import fc from "fast-check";
import { expect, test } from "vitest";
import type { Topology } from "../../src/core/fleet-view.ts";
import { chooseMoves, totalsOf } from "../../src/fleet/move/balance.ts";
import { findGroups } from "../../src/fleet/move/groups.ts";

const vhost = "/";
const queue = (name: string, settings = {}, more = {}) => ({ vhost, name, arguments: settings, ...more });
const bind = (source: string, destination: string, kind = "queue") => ({
  vhost,
  source,
  destination,
  destination_type: kind,
});

async function groupsOf(topology: Partial<Topology>, joins = (_queue: any) => true) {
  const whole = { queues: [], exchanges: [], bindings: [], policies: [], operatorPolicies: [], ...topology };
  const { groups } = (await findGroups(whole, joins, async () => {})).get(vhost)!;
  return groups
    .map(
      ({ routes, queues }) =>
        `${routes.toSorted().join(" ")}: ${queues
          .map(({ name }) => name)
          .sort()
          .join(" ")}`,
    )
    .sort();
}

test("bindings, alternate exchanges and dead-lettering join a group, and the default exchange joins nothing", async () => {
  const groups = await groupsOf({
    queues: [
      queue("alone"),
      queue("work", { "x-dead-letter-exchange": "", "x-dead-letter-routing-key": "retry" }),
      queue("retry"),
      queue("audit"),
      queue("unrouted"),
      queue("by-policy"),
    ],
    exchanges: [{ vhost, name: "in", arguments: { "alternate-exchange": "rest" } }],
    bindings: [
      bind("", "alone"),
      bind("", "work"),
      bind("in", "inner", "exchange"),
      bind("inner", "audit"),
      bind("rest", "unrouted"),
    ],
    policies: [
      {
        vhost,
        pattern: "^by-",
        "apply-to": "queues",
        priority: 0,
        definition: { "dead-letter-exchange": "in" },
      },
    ],
  });
  expect(groups).toEqual([
    "qalone: alone",
    "qaudit qby-policy qunrouted xin xinner xrest: audit by-policy unrouted",
    "qretry qwork: retry work",
  ]);
});

test("a queue that is only passing joins nothing, and is still handed over with each exchange that feeds it", async () => {
  const topology = {
    queues: [queue("tap", {}, { auto_delete: true })],
    bindings: [bind("a", "tap"), bind("b", "tap")],
  };
  expect(await groupsOf(topology, (each) => !each.auto_delete)).toEqual(["qtap: tap", "xa: tap", "xb: tap"]);
});

const NODES = ["a", "b", "c"];
const onOneNode = (rates: number[]) =>
  rates.map((perSecond, group) => ({ group, node: "a", perSecond, movable: true }));

function balanced(loads: ReturnType<typeof onOneNode>) {
  const moves = chooseMoves(loads, NODES, () => true);
  return loads.map((load) => ({
    ...load,
    node: moves.find(({ group }) => group === load.group)?.to ?? load.node,
  }));
}

test("equal groups are shared out evenly, while a quiet fleet, one large group and groups that must stay move nothing", () => {
  expect([...totalsOf(balanced(onOneNode(Array(12).fill(40))), NODES).values()]).toEqual([160, 160, 160]);
  const fixed = onOneNode([100, 100, 100]).map((load) => ({ ...load, movable: false }));
  for (const loads of [onOneNode([10, 10, 10]), onOneNode([5000]), fixed])
    expect(chooseMoves(loads, NODES, () => true)).toEqual([]);
});

test("any steady load settles within a few rounds, and no round makes the busiest node busier", () => {
  fc.assert(
    fc.property(fc.array(fc.integer({ min: 1, max: 5000 }), { minLength: 1, maxLength: 40 }), (rates) => {
      let loads = onOneNode(rates);
      const busiest = () => Math.max(...totalsOf(loads, NODES).values());
      for (let round = 0; round < 4; round++) {
        const before = busiest();
        loads = balanced(loads);
        expect(busiest()).toBeLessThanOrEqual(before);
      }
      expect(chooseMoves(loads, NODES, () => true)).toEqual([]);
    }),
    { seed: 1, numRuns: 200 },
  );
});
