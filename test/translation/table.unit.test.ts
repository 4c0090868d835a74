import fc from "fast-check";
import { describe, expect, test } from "vitest";
import { EMPTY, type Method } from "../../src/amqp/methods.ts";
import { decodeTable, encodeTable, stringField, stringOf } from "../../src/amqp/tables.ts";
import { readBroker } from "../../src/fleet/definitions/broker.ts";
import {
  importable,
  type Kind,
  KINDS,
  type Row,
  type Snapshot,
  toItem,
} from "../../src/fleet/definitions/definitions.ts";
import { dialectOf, translateItem } from "../../src/fleet/definitions/dialects.ts";
import { plan, unrelated } from "../../src/fleet/definitions/plan.ts";
import { moveNotes } from "../../src/check/move.ts";
import { vhostNotes } from "../../src/check/vhosts.ts";
import { liftsOn } from "../../src/fleet/definitions/lifts.ts";
import { settingsOf, without } from "../../src/translation/policies.ts";
import type { Broker } from "../../src/translation/dialect.ts";
import { translateMethod } from "../../src/translation/methods.ts";
import { needsOf } from "../../src/translation/needs.ts";
import { type Queue, translateQueue } from "../../src/translation/queues.ts";

const OLD = { version: "3.10.8", denied: [], defaultType: "classic" };
const V3_13 = { ...OLD, version: "3.13.7" };
const NEW = { version: "4.2.5", denied: ["global_qos", "transient_nonexcl_queues"], defaultType: "quorum" };
const V4_3 = { ...NEW, version: "4.3.5", denied: [...NEW.denied, "queue_master_locator"] };
const rules = { login: "login", diverged: false };

function node(broker: Broker, rows: Partial<Record<Kind, object[]>> = {}): Snapshot {
  const all = { vhosts: [{ name: "v", default_queue_type: broker.defaultType }], ...rows };
  const items = (kind: Kind) => (all[kind] ?? []).flatMap((row) => toItem(kind, row as Row) ?? []);
  const lists = KINDS.map((kind) => [kind, new Map(items(kind).map((item) => [item.key, item]))]);
  return { ...Object.fromEntries(lists), broker };
}

const queue = (args = {}, flags = {}): Queue => ({
  vhost: "v",
  name: "q",
  durable: true,
  exclusive: false,
  autoDelete: false,
  arguments: args,
  ...flags,
});
const form = (declared: Queue, on: Snapshot, home: Snapshot) =>
  translateQueue(declared, dialectOf(on), dialectOf(home));
/** As the management API lists it. */
const listed = ({ autoDelete, ...rest }: Queue, type: string) => ({ ...rest, auto_delete: autoDelete, type });
const policy = (definition: object, more = {}) => ({
  vhost: "v",
  name: "p",
  pattern: "",
  "apply-to": "queues",
  priority: 0,
  definition,
  ...more,
});
const operator = (name: string, definition: object, more = {}) => ({
  vhost: "v",
  component: "operator_policy",
  name,
  value: { pattern: ".*", definition, ...more },
});
const imports = (home: Snapshot, to: Snapshot) =>
  plan(home, to, rules).map((step) => importable(translateItem(step.home!, home, to)));

describe("a queue", () => {
  test.each([
    ["plain", queue(), "quorum"],
    ["named classic", queue({ "x-queue-type": "classic" }), "quorum"],
    ["lazy", queue({ "x-queue-mode": "lazy" }), "quorum"],
    ["length-limited", queue({ "x-max-length": 5, "x-overflow": "drop-head" }), "quorum"],
    ["that refuses its overflow", queue({ "x-max-length": 5, "x-overflow": "reject-publish" }), "classic"],
    ["that expires", queue({ "x-expires": 5000 }), "classic"],
    ["with a plugin's argument", queue({ "x-message-deduplication": true }), "classic"],
    ["exclusive", queue({}, { exclusive: true }), "classic"],
    ["auto-delete", queue({}, { autoDelete: true }), "classic"],
    ["transient", queue({}, { durable: false }), "classic"],
    ["with priorities", queue({ "x-max-priority": 5 }), "classic"],
    ["that dead-letters its overflow", queue({ "x-overflow": "reject-publish-dlx" }), "classic"],
    ["a stream", queue({ "x-queue-type": "stream" }), "stream"],
  ])("%s, on a node that defaults to quorum", (_, declared, type) => {
    const { arguments: args } = form(declared, node(NEW), node(OLD)).queue;
    expect(args["x-queue-type"]).toBe(type);
    expect(args).not.toHaveProperty("x-delivery-limit");
    expect(args).not.toHaveProperty("x-queue-mode");
  });

  test("stays classic where no operator policy can lift its delivery limit", () => {
    const barred = { ...NEW, denied: ["operator_policy_changes"] };
    expect(form(queue(), node(barred), node(OLD)).type).toBe("classic");
    const parameters = [operator("warren-delivery-limit", { "delivery-limit": -1 })];
    expect(form(queue(), node(barred, { parameters }), node(OLD)).type).toBe("quorum");
  });

  test("is left alone in a fleet whose vhost has always defaulted to quorum", () => {
    const declared = queue();
    expect(form(declared, node(NEW), node(NEW)).queue).toBe(declared);
  });

  test("takes the home's default type on a node that has another, and keeps it when that node is the home", () => {
    const made = form(queue(), node(OLD), node(NEW)).queue;
    expect(made.arguments["x-queue-type"]).toBe("quorum");
    const survivor = node(OLD, { queues: [listed(made, "quorum")] });
    expect(form(queue(), survivor, survivor).type).toBe("quorum");
  });

  test("stays classic if its policy has an unknown key, or would be another", () => {
    const typeUnder = (...policies: object[]) =>
      form(queue(), node(NEW, { policies }), node(V3_13, { policies })).type;
    expect(typeUnder(policy({ expires: 1000 }))).toBe("classic");
    expect(typeUnder(policy({ "delivery-limit": 5 }))).toBe("classic");
    expect(typeUnder(policy({ "message-ttl": 5, "dead-letter-strategy": "at-least-once" }))).toBe("classic");
    const classic = policy({ "dead-letter-exchange": "x" }, { "apply-to": "classic_queues" });
    expect(typeUnder(classic)).toBe("classic");
    expect(typeUnder(classic, { ...classic, name: "twin", "apply-to": "quorum_queues" })).toBe("quorum");
    expect(typeUnder(policy({ overflow: "reject-publish-dlx" }))).toBe("classic");
    expect(typeUnder({ ...classic, pattern: "^other" })).toBe("quorum");
  });

  test("loses the arguments that 4.3 refuses, and only there", () => {
    const declared = queue(
      { "x-queue-master-locator": "client-local", "x-queue-mode": "lazy", "x-consumer-timeout": 9 },
      { exclusive: true },
    );
    expect(form(declared, node(V4_3), node(OLD)).leftOut).toEqual([
      "x-queue-master-locator",
      "x-consumer-timeout",
    ]);
    expect(form(declared, node(NEW), node(OLD)).leftOut).toEqual([]);
  });

  const anyQueue = fc
    .tuple(
      fc.record(
        {
          "x-queue-type": fc.constant("classic"),
          "x-queue-mode": fc.constant("lazy"),
          "x-queue-version": fc.constantFrom(1, 2),
          "x-queue-master-locator": fc.constant("min-masters"),
          "x-max-priority": fc.constant(3),
          "x-message-ttl": fc.constantFrom(0, 5),
          "x-delivery-limit": fc.constant(7),
          own: fc.string(),
        },
        { requiredKeys: [] },
      ),
      fc.record({ durable: fc.boolean(), autoDelete: fc.boolean() }),
    )
    .map(([args, flags]) => queue({ ...args }, flags));

  test("has one form whoever makes it and whichever node is the home, and a move back restores it", () => {
    fc.assert(
      fc.property(
        anyQueue,
        fc.constantFrom(NEW, V4_3, { ...NEW, defaultType: "classic" }),
        (declared, broker) => {
          const old = node(OLD, { queues: [listed(declared, "classic")] });
          const { queue: made, type } = form(declared, node(broker), old);
          const moved = node(broker, { queues: [listed(made, type)] });
          const essence = ({ durable, arguments: given }: any) => [
            durable,
            { "x-queue-type": "classic", ...without(given, ["x-warren-declared"]) },
          ];
          expect(imports(old, node(broker)).map(essence)).toEqual([essence(made)]);
          expect([...plan(old, moved, rules), ...plan(moved, old, rules)]).toEqual([]);
          expect(essence(form(declared, moved, moved).queue)).toEqual(essence(made));
          expect(essence(form(declared, old, moved).queue)).toEqual(essence(declared));
          expect(imports(moved, node(OLD)).map(essence)).toEqual([essence(declared)]);
        },
      ),
      { seed: 16, numRuns: 200 },
    );
  });

  test("keeps the bytes of the arguments that translation does not touch, and a malformed table whole", () => {
    const short = { type: "s", value: Buffer.from([0, 9]) };
    const declare = (table: Buffer) =>
      ({
        name: "queue.declare",
        queue: "q",
        durable: true,
        passive: false,
        arguments: table,
      }) as Method<"queue.declare">;
    const send = (method: Method) =>
      translateMethod(method, "v", dialectOf(node(NEW)), dialectOf(node(OLD))) as Method<"queue.declare">;
    const table = decodeTable(
      send(
        declare(
          encodeTable([
            ["x-max-length", short],
            ["note", stringField("\xff")],
          ]),
        ),
      ).arguments,
    );
    expect([table.get("x-max-length"), table.get("note")]).toEqual([short, stringField("\xff")]);
    expect(stringOf(table.get("x-queue-type")!)).toBe("classic");
    for (const method of [declare(Buffer.from([9, 1])), { ...declare(EMPTY), passive: true }])
      expect(send(method)).toBe(method);
  });
});

test.each([
  ["(?i)^audit\\.", ["AUDIT.x", "audit.x"]],
  ["\\Aorders\\z", ["orders"]],
  ["\\\\A", []],
])("the pattern %s matches what it does in PCRE", (pattern, matched) => {
  const names = ["AUDIT.x", "audit.x", "orders", "Aordersz"];
  const governed = (name: string) =>
    settingsOf([[policy({ expires: 1 }, { pattern })]], "classic", name).expires;
  expect(names.filter(governed)).toEqual(matched);
});

describe("a policy", () => {
  const mirrored = node(OLD, {
    policies: [policy({ "ha-mode": "all", "queue-mode": "lazy", "max-length": 5 })],
  });

  test("goes to RabbitMQ 4 without its mirroring, and keeps that on the old node whichever is the home", () => {
    expect(imports(mirrored, node(NEW))).toEqual([policy({ "max-length": 5 })]);
    const moved = node(NEW, { policies: [policy({ "max-length": 5 })] });
    expect([...plan(mirrored, moved, rules), ...plan(moved, mirrored, rules)]).toEqual([]);
    expect(imports(node(NEW, { policies: [policy({ "max-length": 6 })] }), mirrored)).toEqual([
      policy({ "ha-mode": "all", "queue-mode": "lazy", "max-length": 6 }),
    ]);
  });

  test("that only mirrors still hides the policies below it", () => {
    const old = node(OLD, { policies: [policy({ "ha-mode": "all" })] });
    const policies = imports(old, node(NEW));
    expect(policies).toEqual([policy({ "queue-version": 2 })]);
    expect(plan(old, node(NEW, { policies }), rules)).toEqual([]);
  });

  test("is kept from the quorum queues that its mirroring kept it from, whichever node is the home", () => {
    const queues = [listed({ ...queue({ "x-queue-type": "quorum" }), name: "a.b" }, "quorum")];
    const old = node(V3_13, { policies: [policy({ "ha-mode": "all", "message-ttl": 5 })], queues });
    const policies: any[] = imports(old, node(NEW, { queues }));
    expect(["a.b", "a-b", "a.b.c"].map((name) => new RegExp(policies[0].pattern).test(name))).toEqual([
      false,
      true,
      true,
    ]);
    const moved = node(NEW, { policies, queues });
    expect([...plan(old, moved, rules), ...plan(moved, old, rules)]).toEqual([]);
    expect(plan(old, node(NEW, { policies: [policy({ "message-ttl": 5 })], queues }), rules)).toHaveLength(1);
  });

  test("is compared whole between nodes that both mirror", () => {
    expect(imports(mirrored, node(V3_13, { policies: [policy({ "max-length": 5 })] }))).toHaveLength(1);
  });
});

describe("the delivery limit", () => {
  const lifts = (to: Snapshot, home: Snapshot) => liftsOn(to, home, "v");
  const native = [listed(queue({ "x-queue-type": "quorum" }), "quorum")];

  test("is lifted on RabbitMQ 4 only, and not in a vhost that always had it", () => {
    expect(lifts(node({ ...V3_13, defaultType: "quorum" }), node(OLD))).toEqual([]);
    expect(lifts(node(NEW), node(NEW, { queues: native }))).toEqual([]);
    expect(lifts(node({ ...NEW, defaultType: "classic" }), node(OLD, { queues: native }))).toHaveLength(1);
  });

  test("is lifted with the limits of an operator policy that also mirrors", () => {
    const parameters = [operator("ha", { "ha-mode": "all", "max-length": 5 })];
    expect(settingsOf([lifts(node(NEW), node(V3_13, { parameters }))], "quorum", "q")).toEqual({
      "max-length": 5,
      "delivery-limit": -1,
    });
  });

  test("stays on the quorum queues that had it before the move, under each operator policy", () => {
    const parameters = [
      operator("low", { "max-length": 9 }),
      operator("high", { "max-length": 3 }, { pattern: "^[qr]", priority: 4 }),
    ];
    const home = node({ ...NEW, defaultType: "classic" }, { queues: native, parameters });
    const operators = [...dialectOf(home).vhosts.get("v")!.policies[1], ...lifts(node(NEW), home)];
    expect(["q", "r", "s"].map((name) => settingsOf([operators], "quorum", name))).toEqual([
      { "max-length": 3 },
      { "max-length": 3, "delivery-limit": -1 },
      { "max-length": 9, "delivery-limit": -1 },
    ]);
    expect(settingsOf([operators], "classic", "r")).toEqual({ "max-length": 3 });
  });
});

test("check names what RabbitMQ 4.3 refuses, and how it orders a plain queue", () => {
  const contents = (snapshot: Snapshot): any => ({
    snapshot,
    depths: [],
    outsiders: [{ vhost: "v", protocol: "AMQP 1-0" }],
    exchangeTypes: ["topic"],
    exclusivelyConsumed: new Set(),
  });
  const binding = (key: string) => ({
    vhost: "v",
    source: "amq.topic",
    destination_type: "queue",
    destination: "q",
    routing_key: key,
    arguments: {},
  });
  const timed = { ...queue({ "x-consumer-timeout": 9 }), name: "timed" };
  const old = node(V3_13, {
    queues: [queue(), timed].map((each) => listed(each, "classic")),
    bindings: ["#.a.#", "#.a.#.b.#"].map(binding),
  });
  const said = (broker: Broker) =>
    [...moveNotes(contents(old), contents(node(broker)), [])].map(
      ({ level, message, detail }) => `${level} ${message} ${detail}`,
    );
  expect(said(V4_3).filter((line) => line.startsWith("problem"))).toEqual([
    expect.stringContaining('"#.a.#.b.#"'),
  ]);
  expect(said(V4_3).join("\n")).toMatch(
    /in order of priority.*queue "q"[^]*left out queue "timed": x-consumer-timeout/,
  );
  expect(said(V4_3).join()).not.toContain("goes to the back");
  expect(said(V4_3).join()).toContain("amqp_address_v1");
  expect(said(NEW).join()).not.toMatch(/problem|left out|amqp_address_v1/);
  expect(said(NEW).join()).toContain("a carried message loses what 0-9-1 lacks");
});

test("check names what would keep a node from joining, stay behind or work otherwise", () => {
  const contents = (snapshot: Snapshot): any => ({
    snapshot,
    login: "warren",
    plugins: [],
    depths: [],
    outsiders: [],
    exchangeTypes: ["x-recent-history"],
    exclusivelyConsumed: new Set(),
  });
  const quorumDelays = { "x-queue-type": "quorum", "x-dead-letter-exchange": "" };
  const shovel = { "src-uri": "amqp://far", "src-queue": "q", "src-delete-after": 10 };
  const old = node(V3_13, {
    users: [{ name: "app" }],
    parameters: [
      { vhost: "v", component: "shovel", name: "ten", value: shovel },
      { vhost: "v", component: "federation-upstream", name: "far", value: { uri: "amqp://far" } },
    ],
    policies: [policy({ "max-length": 1 }, { pattern: "^[[:digit:]]", "apply-to": "streams" })],
    exchanges: [{ vhost: "v", name: "last", type: "x-recent-history", arguments: {} }],
    queues: [
      listed(queue({}, { name: "amq.gen-a" }), "classic"),
      listed(queue({ "x-single-active-consumer": true }, { name: "single" }), "classic"),
      listed(queue(quorumDelays, { name: "later" }), "quorum"),
    ],
    bindings: ["event", "log"].map((name) => ({
      vhost: "v",
      source: `amq.rabbitmq.${name}`,
      destination: "single",
      routing_key: "#",
      arguments: {},
    })),
  });
  const said = [...moveNotes(contents(old), contents(node(NEW)), [])].map(
    ({ level, message, detail }) => `${level} ${message} ${detail}`,
  );
  for (const line of [
    /^problem .*another broker named.*"amq.gen-a"/,
    /^problem .*enable rabbitmq_event_exchange/,
    /^problem .*set_cluster_name/,
    /^warning .*log.exchange = true/,
    /^warning .*refuses basic.get.*"single"/,
    /^warning .*2,000 unacked.*"single"/,
    /^warning .*own expiration starts again.*"later"/,
    /^warning .*history.*"last"/,
    /^warning .*cannot read these patterns.*digit/,
    /^warning .*src-delete-after anew.*"ten"/,
    /^warning .*set_user_tags warren administrator impersonator/,
  ])
    expect(said).toContainEqual(expect.stringMatching(line));
});

test("check names the setting that keeps a dead broker's messages waiting in a 4.3 cluster", () => {
  const names = (broker: Broker, brokerCount: number, governing = {}) => {
    const queues = [{ ...listed(queue(), "quorum"), effective_policy_definition: governing }];
    const contents: any = { snapshot: node(broker, { queues }), depths: [], outsiders: [], brokerCount };
    return [...vhostNotes(contents)].some(({ message }) => message.includes("consumer_disconnected_timeout"));
  };
  const tuned = { "consumer-disconnected-timeout": 1000 };
  expect([names(V4_3, 3), names(V4_3, 3, tuned), names(V4_3, 1), names(NEW, 3)]).toEqual([
    true,
    false,
    false,
    false,
  ]);
});

test("sync does not copy a shovel that deletes itself", () => {
  const shovel = (end: unknown) => ({
    vhost: "v",
    component: "shovel",
    name: String(end),
    value: { "src-uri": "amqp:///v", "src-delete-after": end },
  });
  const home = node(OLD, { parameters: ["never", "queue-length", 20].map(shovel) });
  expect(imports(home, node(OLD))).toMatchObject([{ name: "never" }]);
});

test("leave names a durable queue that the broker is to name, where that defaults to quorum", () => {
  const needs = (broker: Broker) => needsOf(queue({}, { name: "" }), dialectOf(node(broker)));
  expect(needs(NEW)).toMatchObject([{ change: expect.stringContaining("x-queue-type: classic") }]);
  expect(needs({ ...NEW, defaultType: "classic" })).toEqual([]);
});

describe("a managed broker", () => {
  const expected = { users: ["login"], vhosts: ["/"] };
  const amazon = (broker: Broker, definition: object) =>
    node(broker, {
      users: [
        { name: "monitoring-AWS-OWNED-DO-NOT-DELETE", password_hash: broker.version, tags: ["protected"] },
      ],
      parameters: [
        {
          vhost: "v",
          component: "operator_policy",
          name: "default_operator_policy_AWS_managed",
          value: { pattern: ".*", definition },
        },
      ],
    });

  test("keeps Amazon MQ's own operator policy and user, which go nowhere else", () => {
    const nodes = [
      amazon(V3_13, { "ha-mode": "all", "queue-version": 2 }),
      amazon(NEW, { "queue-version": 2 }),
      node(OLD),
    ];
    for (const home of nodes)
      for (const other of nodes)
        expect([...plan(home, other, rules), ...unrelated(home, other, expected)]).toEqual([]);
  });

  test("keeps a protected user, which does not stop it from joining", () => {
    const withUser = (hash: string) =>
      node(NEW, {
        users: [{ name: "watch", password_hash: hash, tags: ["protected"] }],
        permissions: [{ vhost: "v", user: "watch", read: hash }],
      });
    for (const home of [node(NEW), withUser("other")]) {
      expect(plan(home, withUser("own"), rules).map(({ action }) => action)).toEqual(["keep"]);
      expect(unrelated(home, withUser("own"), expected)).toEqual([]);
    }
  });

  test("that lists only the phase of its deprecated features denies those past permitted_by_default", async () => {
    const features = [
      { name: "transient_nonexcl_queues", deprecation_phase: "denied_by_default" },
      { name: "queue_master_locator", deprecation_phase: "denied_by_default", state: "permitted" },
    ];
    const get = async (path: string): Promise<any> =>
      path.includes("overview") ? { rabbitmq_version: "4.3.5" } : features;
    expect((await readBroker({ get })).denied).toEqual(["transient_nonexcl_queues"]);
  });
});
