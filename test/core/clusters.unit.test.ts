import { expect, test } from "vitest";
import { encodeTable, stringField } from "../../src/amqp/tables.ts";
import { tableOf } from "../../src/fleet/definitions/methods.ts";
import { type Sketch, Stage } from "./stage.ts";

const publish = (routingKey: string): Sketch => ({ name: "basic.publish", routingKey });
const CLASSIC = encodeTable([["x-queue-type", stringField("classic")]]);
const CONSUME: Sketch = { name: "basic.consume", queue: "jobs", consumerTag: "jobs" };

/** The cluster's other brokers are silent. */
function useBrokers(stage: Stage, addresses: string[], more = {}) {
  const brokers = (addresses[0] === "balancer" ? addresses : ["one", "two", "three"]).map((address) => {
    const isUsable = addresses.includes(address);
    return { address, run: 0, isUsable, isResponsive: isUsable };
  });
  const cluster = { brokers, hasSilent: true, ...more };
  const nodes = [{ name: "a", id: "a", mode: "up" as const, generation: 0, cluster }];
  stage.later(() => stage.hub.setFleet({ home: "a", reason: "", nodes }));
  stage.pass(100);
}

/** A confirming client whose link has just been moved off a failed broker. */
function moved(before: Sketch[] = [], intercept: Stage["intercept"] = () => false) {
  const stage = new Stage({ a: "up" });
  useBrokers(stage, ["one"]);
  const client = stage.connect();
  for (const method of [{ name: "confirm.select" } as Sketch, ...before]) client.send(1, method);
  stage.intercept = intercept;
  useBrokers(stage, ["two"]);
  return { stage, client };
}

const lanesOf = (stage: Stage, name: string) =>
  stage.link("a").got.flatMap((method) => (method.name === name ? [method.channel] : []));

test("only the links of a failed broker move", () => {
  const stage = new Stage({ a: "up" });
  useBrokers(stage, ["one", "two", "three"]);
  for (let count = 0; count < 6; count++) stage.connect().send(1, CONSUME);
  useBrokers(stage, ["one", "two"]);
  expect(stage.links).toHaveLength(6 + 2);
});

test.each([
  ["an exclusive", { exclusive: true }, 1],
  ["a non-durable", { durable: false }, 1],
  ["a durable", { durable: true }, 0],
])(
  "the consumer of %s queue waits for a silent broker, and is then closed, only if that may take the queue",
  (_, flags, closes) => {
    const stage = new Stage({ a: "up" });
    useBrokers(stage, ["one"]);
    const client = stage.connect();
    for (const method of [{ name: "queue.declare", queue: "jobs", ...flags } as Sketch, CONSUME])
      client.send(1, method);
    stage.link("a").intercept = () => true;
    useBrokers(stage, ["two"]);
    stage.pass(29_000);
    expect([stage.links.length, client.count("connection.close")]).toEqual([2 - closes, 0]);
    stage.pass(2000);
    expect(client.count("connection.close")).toBe(closes);
  },
);

const limited = (key: string, value: number): Sketch => ({
  name: "queue.declare",
  queue: "jobs",
  durable: true,
  arguments: tableOf({ [key]: value }),
});

test.each<[string, Sketch[], Sketch | undefined, number]>([
  ["an unbind that could land late", [], { name: "queue.unbind", queue: "jobs" }, 1],
  ["a delete that could land late", [], { name: "exchange.delete", exchange: "x" }, 1],
  ["a consumer whose messages soon expire", [limited("x-message-ttl", 3000), CONSUME], undefined, 1],
  [
    "a consumer whose messages have no second delivery",
    [limited("x-delivery-limit", 0), CONSUME],
    undefined,
    1,
  ],
  ["a get of such a message", [limited("x-delivery-limit", 0)], { name: "basic.get", queue: "jobs" }, 1],
  ["a publish to a queue with a length limit", [limited("x-max-length", 9)], publish("jobs"), 1],
  ["an exclusive consumer", [{ ...CONSUME, exclusive: true }], undefined, 1],
  ["a consumer whose messages last a day", [limited("x-message-ttl", 86_400_000), CONSUME], undefined, 0],
  ["a declare", [], { name: "queue.declare", queue: "jobs", durable: true }, 0],
  ["a publish to any other queue", [], publish("jobs"), 0],
])(
  "a client with %s waits for a silent broker and is then closed, or else is moved",
  (_, before, last, closes) => {
    const stage = new Stage({ a: "up" });
    useBrokers(stage, ["one"]);
    const client = stage.connect();
    for (const method of before) client.send(1, method);
    stage.link("a").intercept = () => true;
    if (last) client.send(1, last, last.name === "basic.publish" ? 1 : undefined);
    useBrokers(stage, ["two"]);
    stage.pass(500);
    expect(stage.links.length).toBe(2 - closes);
    if (!closes) return;
    stage.pass(28_500);
    expect([stage.links.length, client.count("connection.close")]).toEqual([1, 0]);
    stage.pass(2000);
    expect(client.count("connection.close")).toBe(1);
  },
);

test("a publish that waits for a silent leader is tried again on a new lane, alone, and order holds", () => {
  const { stage, client } = moved();
  for (let count = 0; count < 3; count++) client.send(1, publish("jobs"), 1);
  stage.pass(1000);
  const [stuck, fresh] = lanesOf(stage, "basic.publish");
  const [asking] = lanesOf(stage, "queue.declare");
  expect(lanesOf(stage, "channel.close")).toEqual([asking, stuck]);
  stage.link("a").send(stuck, { name: "basic.nack", deliveryTag: 1 });
  stage.link("a").send(fresh, { name: "basic.ack", deliveryTag: 1 });
  expect(lanesOf(stage, "basic.publish")).toEqual([stuck, fresh, fresh, fresh]);
  expect(client.got.at(-1)).toMatchObject({ name: "basic.ack", deliveryTag: 1 });
  expect(client.count("basic.nack")).toBe(0);
});

test("such tries go on while the election is late, and end once the brokers themselves give a leader up", () => {
  const { stage, client } = moved();
  client.send(1, publish("jobs"), 1);
  const triesIn = (ms: number) => {
    const before = lanesOf(stage, "basic.publish").length;
    stage.pass(ms);
    return lanesOf(stage, "basic.publish").length - before;
  };
  triesIn(40_000);
  expect(triesIn(5000)).toBeGreaterThan(2);
  triesIn(80_000);
  expect(triesIn(20_000)).toBe(0);
});

test("after a broker has died, a publish waits out the election and is not sent twice", () => {
  const stage = new Stage({ a: "up" });
  useBrokers(stage, ["one"]);
  const client = stage.connect();
  useBrokers(stage, ["two"], { hasSilent: false });
  client.send(1, publish("jobs"), 1);
  stage.pass(5000);
  expect(lanesOf(stage, "basic.publish")).toHaveLength(1);
});

test.each([
  ["failed consuming from quorum queue 'jobs' in vhost '/': nodedown", 0],
  ["failed consuming from quorum queue 'jobs' in vhost '/': noproc", 0],
  ["something of the client's own making", 1],
])("a broker's 541 closes the client only if no election explains it: %s", (text, closes) => {
  const { stage, client } = moved([CONSUME]);
  for (let tries = 1; tries <= 3; tries++) {
    stage
      .link("a")
      .send(0, { name: "connection.close", replyCode: 541, replyText: `INTERNAL_ERROR - ${text}` });
    stage.pass(2000);
  }
  expect(client.count("connection.close")).toBe(closes);
  expect(stage.links.filter((link) => link.count("basic.consume") > 0)).toHaveLength(closes ? 2 : 5);
});

test("a nack during an election is tried again, and one that lasts reaches the client", () => {
  const { stage, client } = moved();
  client.send(1, publish("jobs"), 1);
  let tries = 0;
  while (client.count("basic.nack") === 0 && tries < 100) {
    stage.link("a").send(1, { name: "basic.nack", deliveryTag: ++tries });
    stage.pass(200);
  }
  expect(tries).toBe(26);
  expect(lanesOf(stage, "basic.publish")).toHaveLength(26);
});

test("a classic queue has no leader, so its publishes neither go alone nor are tried again", () => {
  const { stage, client } = moved([
    { name: "queue.declare", queue: "jobs", durable: true, arguments: CLASSIC },
  ]);
  for (let count = 0; count < 3; count++) client.send(1, publish("jobs"), 1);
  stage.link("a").send(1, { name: "basic.nack", deliveryTag: 3, multiple: true });
  expect(lanesOf(stage, "basic.publish")).toEqual([1, 1, 1]);
  expect(client.got.at(-1)).toMatchObject({ name: "basic.nack", deliveryTag: 3 });
});

test.each([
  ["NOT_FOUND - home node 'one' of durable queue 'jobs' in vhost '/' is down or inaccessible", 1],
  ["NOT_FOUND - no queue 'jobs' in vhost '/'", 0],
])("a publisher that was moved is closed only if its queue is away: %s", (replyText, closes) => {
  const { stage, client } = moved([], ({ name }) => name === "queue.declare");
  client.send(1, publish("jobs"), 1);
  const [asking] = lanesOf(stage, "queue.declare");
  stage
    .link("a")
    .send(asking, { name: "channel.close", replyCode: 404, replyText, classId: 50, methodId: 10 });
  expect(client.count("connection.close")).toBe(closes);
});

test.each([
  ["is started again on a new lane", false, 2],
  ["keeps its lane under no_ack, where a late delivery would be lost", true, 1],
])("a consumer that waits for a silent leader %s", (_, noAck, attempts) => {
  const { stage } = moved([{ ...CONSUME, noAck }], ({ name }) => /consume|flow/.test(name));
  stage.pass(11_000);
  expect(new Set(lanesOf(stage, "basic.consume")).size).toBe(attempts);
});

test("a stuck lane that holds a purge is kept, since the purge could still run", () => {
  const { stage, client } = moved([CONSUME], ({ name }) => /consume|purge/.test(name));
  client.send(1, { name: "queue.purge", queue: "jobs" });
  stage.pass(500);
  stage.link("a").intercept = () => true;
  stage.pass(11_000);
  expect(lanesOf(stage, "queue.purge")).toHaveLength(1);
  expect(lanesOf(stage, "channel.close")).not.toContain(lanesOf(stage, "queue.purge")[0]);
});

test("behind a balancer, a link finds out for itself that its broker is silent", () => {
  const stage = new Stage({ a: "up" });
  useBrokers(stage, ["balancer"], { silenceMs: 2000 });
  stage.connect().send(1, CONSUME);
  stage.link("a").intercept = () => true;
  stage.pass(5200);
  expect(stage.links.map((link) => link.count("basic.consume"))).toEqual([1, 1]);
});

/** A confirming client that stays on its broker while another falls silent. */
function stayed(before: Sketch[], ignored: RegExp) {
  const stage = new Stage({ a: "up" });
  useBrokers(stage, ["one"]);
  const client = stage.connect();
  const opening: Sketch[] = [
    { name: "confirm.select" },
    { name: "queue.declare", queue: "jobs", durable: true },
  ];
  for (const method of [...opening, ...before]) client.send(1, method);
  useBrokers(stage, ["one", "two"]);
  stage.link("a").intercept = ({ name }) => ignored.test(name);
  useBrokers(stage, ["one"]);
  return { stage, client };
}

test.each<[string, Sketch]>([
  ["first publish", publish("jobs")],
  ["consume", CONSUME],
  ["get", { name: "basic.get", queue: "jobs" }],
])("an old lane whose %s waits for a silent leader is replaced once the election is over", (_, method) => {
  const { stage, client } = stayed([], /flow|consume|get/);
  client.send(1, method, method.name === "basic.publish" ? 1 : undefined);
  stage.pass(9000);
  expect(lanesOf(stage, method.name)).toHaveLength(1);
  stage.pass(1500);
  expect(new Set(lanesOf(stage, method.name)).size).toBe(2);
  expect(client.count("channel.close") + client.count("connection.close")).toBe(0);
});

test("a stalled lane with enough publishes to block its link is replaced with the link", () => {
  const { stage, client } = stayed([], /flow/);
  for (let count = 0; count < 500; count++) client.send(1, publish("jobs"), 1);
  stage.pass(10_500);
  expect(stage.links.map((link) => link.count("basic.publish"))).toEqual([500, 1]);
  expect(client.count("connection.close")).toBe(0);
});

test.each<[string, Sketch[], RegExp]>([
  ["still answers", [], /^$/],
  ["has a no_ack consumer", [{ ...CONSUME, noAck: true }], /flow/],
])("an old lane that waits for confirms is kept if it %s", (_, before, ignored) => {
  const { stage, client } = stayed(before, ignored);
  client.send(1, publish("jobs"), 1);
  stage.pass(40_000);
  expect(stage.links.map((link) => link.count("basic.publish"))).toEqual([1]);
});

test("a consumer is not sent to a leader that does not answer, where it would spend deliveries later", () => {
  const { stage } = moved([CONSUME], ({ name }) => name === "queue.declare");
  const answer = (consumerCount: number) => {
    stage.pass(300);
    const lane = lanesOf(stage, "queue.declare").at(-1)!;
    stage.link("a").send(lane, { name: "queue.declare-ok", queue: "jobs", consumerCount });
  };
  for (let tries = 0; tries < 20; tries++) answer(0);
  expect(lanesOf(stage, "basic.consume")).toEqual([]);
  answer(1);
  expect(lanesOf(stage, "basic.consume")).toHaveLength(1);
});

test("while every broker is silent, a link is kept however many publishes wait on it", () => {
  const { stage, client } = stayed([], /./);
  useBrokers(stage, []);
  for (let count = 0; count < 500; count++) client.send(1, publish("jobs"), 1);
  stage.pass(20_000);
  expect(stage.links.map((link) => link.count("basic.publish"))).toEqual([500]);
});
