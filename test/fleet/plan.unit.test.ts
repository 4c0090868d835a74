import fc from "fast-check";
import { expect, test } from "vitest";
import {
  describe,
  type Item,
  type Kind,
  KINDS,
  type Row,
  type Snapshot,
  toItem,
} from "../../src/fleet/definitions/definitions.ts";
import { policyIn } from "../../src/fleet/definitions/dialects.ts";
import { isLasting, itemOf, plan, type Step, unrelated } from "../../src/fleet/definitions/plan.ts";
import { inSafeOrder } from "../../src/fleet/definitions/policy-order.ts";
import { settingsOf } from "../../src/translation/policies.ts";

fc.configureGlobal({ seed: 4, numRuns: 500 });

function snapshot(rows: Partial<Record<Kind, object[]>>): Snapshot {
  const items = (kind: Kind) => (rows[kind] ?? []).flatMap((row) => toItem(kind, row as Row) ?? []);
  return Object.fromEntries(
    KINDS.map((kind) => [kind, new Map(items(kind).map((item) => [item.key, item]))]),
  ) as any;
}

const vhost = fc.constantFrom("/", "v");
const name = fc.constantFrom("x", "y", "z");
const user = fc.constantFrom("login", "app");
const table = fc.constantFrom({}, { a: 1, b: 2 }, { b: 2, a: 1 }, { a: 2 });
const some = (shape: object) => fc.array(fc.record(shape as any) as fc.Arbitrary<object>, { maxLength: 5 });
const anySnapshot = (exclusive: fc.Arbitrary<boolean>) =>
  fc
    .record({
      vhosts: some({ name: vhost }),
      users: some({ name: user, password_hash: name, tags: fc.constantFrom([], ["administrator"]) }),
      permissions: some({ vhost, user, read: name }),
      policies: some({ vhost, name, definition: table }),
      exchanges: some({ vhost, name, type: fc.constantFrom("direct", "topic"), arguments: table }),
      queues: some({ vhost, name, exclusive, arguments: table }),
      bindings: some({
        vhost,
        source: name,
        destination: name,
        destination_type: fc.constantFrom("queue", "exchange"),
        arguments: table,
      }),
    })
    .map(snapshot);
const anyNode = anySnapshot(fc.boolean());
const plainNode = anySnapshot(fc.constant(false));
const rules = { login: "login", diverged: false };
const writes = (steps: Step[]) =>
  steps.filter(({ action }) => ["copy", "remove", "replace"].includes(action));

function apply(node: Snapshot, steps: Step[]): Snapshot {
  const result = structuredClone(node) as Record<Kind, Map<string, Item>>;
  for (const { kind, key, action, home } of writes(steps)) {
    if (action === "remove") result[kind].delete(key);
    else result[kind].set(key, home!);
  }
  return result;
}

test("a node like the home needs nothing", () => {
  fc.assert(fc.property(anyNode, (home) => plan(home, structuredClone(home), rules).length === 0));
});

test("one plan makes the topology and policies the home's, and leaves nothing to write", () => {
  fc.assert(
    fc.property(plainNode, plainNode, (home, node) => {
      const synced = apply(node, plan(home, node, rules));
      const contents = (side: Snapshot, kind: Kind) =>
        new Map([...side[kind]].map(([key, item]) => [key, item.content]));
      for (const kind of ["policies", "exchanges", "queues", "bindings"] as const) {
        expect(contents(synced, kind)).toEqual(contents(home, kind));
      }
      expect(writes(plan(home, synced, rules))).toEqual([]);
    }),
  );
});

test("no plan deletes a vhost, makes an exclusive queue or changes the proxy's login", () => {
  fc.assert(
    fc.property(anyNode, anyNode, (home, node) => {
      for (const step of writes(plan(home, node, rules))) {
        const { row } = itemOf(step);
        if (step.kind === "users") expect(row.name).not.toBe("login");
        if (step.kind === "vhosts" || row.user === "login") expect(step.node).toBeUndefined();
        if (step.action !== "remove") expect(row.exclusive).not.toBe(true);
      }
    }),
  );
});

test("a diverged node only gains topology, and loses none that lasts", () => {
  fc.assert(
    fc.property(anyNode, anyNode, (home, node) => {
      for (const step of writes(plan(home, node, { ...rules, diverged: true }))) {
        const isSpare = step.node !== undefined && !isLasting(step.node, node);
        expect([step.action, step.node]).toEqual(isSpare ? ["remove", step.node] : ["copy", undefined]);
        expect(["exchanges", "queues", "bindings"]).toContain(step.kind);
      }
    }),
  );
});

test("a node that joins unasked loses no queue, exchange, binding or policy", () => {
  fc.assert(
    fc.property(plainNode, plainNode, (home, node) => {
      const strange = unrelated(home, node, { users: ["login"], vhosts: ["/"] });
      for (const step of writes(plan(home, node, rules))) {
        if (step.node && !/users|permissions/.test(step.kind)) expect(strange).toContain(step.node);
      }
    }),
  );
});

test("the home's exclusive queue and its bindings are awaited, and the node's own are ignored", () => {
  const subscriber = (queue: string) => ({
    queues: [{ vhost: "/", name: queue, exclusive: true, arguments: {} }],
    bindings: [{ vhost: "/", source: "x", destination: queue, destination_type: "queue", arguments: {} }],
  });
  const steps = plan(snapshot(subscriber("here")), snapshot(subscriber("gone")), rules);
  expect(steps.map(({ kind, action }) => [kind, action])).toEqual([
    ["queues", "await"],
    ["bindings", "await"],
  ]);
});

test("a queue is the same on a broker that writes x-queue-type into its arguments", () => {
  const queue = (args: object) =>
    snapshot({ queues: [{ vhost: "/", name: "q", type: "classic", arguments: args }] });
  expect(plan(queue({}), queue({ "x-queue-type": "classic" }), rules)).toEqual([]);
});

test("a shovel from the broker itself is copied, and a feed from elsewhere is neither copied nor removed", () => {
  const parameters = [
    { component: "federation-upstream", name: "up", value: {} },
    { component: "shovel", name: "fan", value: { "src-uri": "amqp://far", "src-exchange": "x" } },
    { component: "shovel", name: "in", value: { "src-uri": ["amqp://u:p@far/v"], "src-queue": "q" } },
    { component: "shovel", name: "out", value: { "src-uri": "amqp://", "src-queue": "q" } },
    { component: "shovel", name: "tap", value: { "src-uri": "amqp://u@/v", "src-exchange": "x" } },
  ];
  const steps = (home: object, node: object) =>
    plan(snapshot(home), snapshot(node), rules).map(
      (step) => `${step.action} ${(step.home ?? step.node)!.row.name}`,
    );
  expect(steps({ parameters }, {})).toEqual(["copy out", "copy tap"]);
  expect(steps({}, { parameters })).toEqual(["remove out", "remove tap"]);
});

test("policies change in an order in which no queue has settings that are neither its old nor its new", () => {
  const policy = (name: string, pattern: string, priority: number, length: number) => ({
    vhost: "/",
    name,
    pattern,
    priority,
    "apply-to": "all",
    definition: { "max-length": length },
  });
  const queues = [{ vhost: "/", name: "jobs", type: "classic", durable: true, arguments: {} }];
  const order = (before: object[], after: object[]) => {
    const node = snapshot({ queues, policies: before });
    const steps = plan(snapshot({ queues, policies: after }), node, rules);
    return inSafeOrder(steps, node).map((step) => (step.home ?? step.node)!.row.name);
  };
  const [cap, keep, middle] = [
    policy("cap", "", 0, 1),
    policy("keep", "jobs", 10, 100),
    policy("middle", "", 5, 50),
  ];
  expect(order([], [cap, keep])).toEqual(["keep", "cap"]);
  expect(order([cap, keep], [])).toEqual(["cap", "keep"]);
  expect(order([cap, keep], [cap, { ...keep, pattern: "other" }, middle])).toEqual(["middle", "keep"]);
});

test.each(["policies", "parameters"] as const)(
  "any change of %s has such an order, with stand-ins if need be",
  (kind) => {
    const queues = ["a", "b", "c"].map((name) => ({ vhost: "/", name, type: "classic", arguments: {} }));
    const patterns = fc.array(fc.constantFrom("a", "b", "c", "a|b", "b|c", ".", undefined), {
      minLength: 5,
      maxLength: 5,
    });
    const priorities = fc.shuffledSubarray([0, 1, 2, 3, 4, 5, 6, 7, 8, 9], { minLength: 10 });
    const nodeWith = (list: (string | undefined)[], ranks: number[]) => {
      const rows = list.flatMap((pattern, at) => {
        const value = {
          pattern,
          priority: ranks[at],
          "apply-to": "all",
          definition: { "max-length": ranks[at] },
        };
        const row = kind === "policies" ? value : { component: "operator_policy", value };
        return pattern ? { vhost: "/", name: `p${at}`, ...row } : [];
      });
      return snapshot({ queues, [kind]: rows });
    };
    const lengths = (items: ReadonlyMap<string, Item>) =>
      queues.map(
        ({ name }) =>
          settingsOf([[...items.values()].map((item) => policyIn(item)!)], "classic", name)["max-length"],
      );
    let standIns = 0;
    fc.assert(
      fc.property(patterns, patterns, priorities, (before, after, ranks) => {
        const [node, home] = [nodeWith(before, ranks), nodeWith(after, ranks.slice(5))];
        const [old, wanted] = [lengths(node[kind]), lengths(home[kind])];
        const steps = plan(home, node, rules);
        const ordered = inSafeOrder(steps, node);
        const held = new Map(node[kind]);
        for (const step of ordered) {
          if (step.home) held.set(step.key, step.home);
          else held.delete(step.key);
          lengths(held).forEach((length, at) => expect([old[at], wanted[at]]).toContain(length));
        }
        expect(held).toEqual(home[kind]);
        standIns += ordered.length - steps.length;
      }),
    );
    expect(standIns).toBeGreaterThan(0);
  },
);

test("what is reported holds no secret", () => {
  const { users, parameters, global_parameters } = snapshot({
    users: [{ name: "app", password_hash: "SECRET", tags: [] }],
    parameters: [{ vhost: "/", component: "shovel", name: "s", value: { "src-uri": "amqp://u:SECRET@h" } }],
    global_parameters: [{ name: "g", value: "SECRET" }],
  });
  const lines = [users, parameters, global_parameters].flatMap((items) => [...items.values()].map(describe));
  expect(lines).toHaveLength(3);
  expect(lines.join()).not.toContain("SECRET");
});
