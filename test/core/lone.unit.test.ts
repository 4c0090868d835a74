/** A broken link to the only node, which itself stays up. */

import { expect, test } from "vitest";
import { findField } from "../../src/amqp/tables.ts";
import { ATTACH_MS, HEAD_START_MS, LAST_CONFIRMS_MS, LINK_RETRY_MS } from "../../src/core/limits.ts";
import { Stage } from "./stage.ts";

const closing = (replyCode: number, replyText: string) =>
  ({ name: "connection.close", replyCode, replyText }) as const;

/** The link breaks, and the next one is refused. */
function refuseOnce(stage: Stage, replyText: string) {
  const { peer } = stage.link("a");
  stage.intercept = ({ name }) => name === "connection.open";
  stage.later(() => peer.closed("reset"));
  stage.pass(LINK_RETRY_MS);
  stage.intercept = () => false;
  stage.link("a").send(0, closing(530, replyText));
}

test("a client is told that its vhost is down, since an empty one may take its place", () => {
  const stage = new Stage({ a: "up" });
  const client = stage.connect();
  const close = closing(320, "CONNECTION_FORCED - vhost '/' is down");
  stage.link("a").send(0, close);
  expect(client.got.at(-1)).toMatchObject(close);
});

test("a client whose new link is refused is closed at once, and what it had published still goes out", () => {
  const stage = new Stage({ a: "up" });
  const client = stage.connect();
  client.send(1, { name: "basic.publish", routingKey: "q" }, 1);
  refuseOnce(stage, "NOT_ALLOWED - vhost / not found");
  expect(client.got.at(-1)).toMatchObject({ replyCode: 320, replyText: expect.stringMatching(/not found/) });
  stage.pass(1000);
  expect(stage.link("a").count("basic.publish")).toBe(1);
});

test("a client stays while the link that broke still counts against its connection limit", () => {
  const stage = new Stage({ a: "up" });
  const client = stage.connect();
  client.send(1, { name: "basic.publish", routingKey: "q" }, 1);
  refuseOnce(stage, "NOT_ALLOWED - connection limit (1) is reached");
  stage.pass(5000);
  expect([client.count("connection.close"), stage.link("a").count("basic.publish")]).toEqual([0, 1]);
});

test.each([
  { queue: "lasting", isHeld: false },
  { queue: "temporary", isHeld: true },
])("publishes to a $queue queue wait for it to be declared again: $isHeld", ({ queue, isHeld }) => {
  const stage = new Stage({ a: "up" });
  stage.connect().send(1, { name: "queue.declare", queue, durable: true, exclusive: isHeld });
  const publisher = stage.connect();
  const { peer } = stage.link("a");
  stage.later(() => peer.closed("reset"));
  publisher.send(1, { name: "basic.publish", routingKey: queue }, 1);
  stage.pass(HEAD_START_MS / 2);
  expect(stage.link("a").count("basic.publish")).toBe(isHeld ? 0 : 1);
  stage.pass(HEAD_START_MS);
  expect([publisher.count("connection.close"), stage.link("a").count("basic.publish")]).toEqual([0, 1]);
});

test("an exclusive consumer is soon closed if a rival has taken its queue", () => {
  const stage = new Stage({ a: "up" });
  const client = stage.connect();
  client.send(1, { name: "basic.consume", queue: "lock", consumerTag: "c", exclusive: true });
  const refusal = { replyCode: 403, replyText: "queue 'lock' in exclusive use", classId: 60, methodId: 20 };
  stage.intercept = ({ name }, channel) => {
    if (name === "basic.consume") stage.link("a").send(channel, { name: "channel.close", ...refusal });
    return name === "basic.consume";
  };
  const { peer } = stage.link("a");
  stage.later(() => peer.closed("reset"));
  stage.pass(1000);
  expect(client.got.at(-1)).toMatchObject({
    replyCode: 320,
    replyText: expect.stringMatching(/exclusive use/),
  });
});

test("a consumer goes on from its start if its queue has turned out to be a stream", () => {
  const stage = new Stage({ a: "up" });
  stage.connect().send(1, { name: "basic.consume", queue: "log", consumerTag: "c" });
  const queues = [{ vhost: "/", name: "log", type: "stream", arguments: {} }];
  stage.hub.setTopology({ queues, exchanges: [], bindings: [], policies: [], operatorPolicies: [] }, 0);
  const { peer } = stage.link("a");
  stage.later(() => peer.closed("reset"));
  stage.pass(200);
  const consume: any = stage.link("a").got.find(({ name }) => name === "basic.consume");
  expect(findField(consume.arguments, "x-stream-offset")).toMatchObject({ type: "T" });
});

test.each([
  ["4.0.9", []],
  ["4.1.0", [{ change: "ask for a frame_max of at least 8192" }]],
])("leave names a client with a frame_max of 4096 where RabbitMQ %s would refuse it", (version, needs) => {
  const stage = new Stage({ a: "up" });
  stage.version = version;
  stage.connect(undefined, 4096);
  expect(stage.hub.catalog.uses.dependents(stage.hub.nodes[0])).toMatchObject(needs);
});

test("what a dead client had not acked goes back, though its last publish is still unconfirmed", () => {
  const stage = new Stage({ a: "up" });
  const client = stage.connect();
  client.send(1, { name: "basic.consume", queue: "work", consumerTag: "c" });
  stage.link("a").send(1, { name: "basic.deliver", consumerTag: "c", deliveryTag: 1 }, 1);
  client.send(1, { name: "basic.publish", routingKey: "leaderless" }, 1);
  stage.later(() => client.peer.closed("reset"));
  stage.pass(LAST_CONFIRMS_MS);
  expect(stage.links).toHaveLength(1);
  expect(stage.link("a").got.at(-1)).toMatchObject({ deliveryTag: 1, requeue: true });
});

/** A client of quorum queues on a node that says they exist. */
function consumingQuorum(queueArguments = {}) {
  const stage = new Stage({ a: "up" });
  const queues = ["q", "r"].map((name) => ({ vhost: "/", name, type: "quorum", arguments: queueArguments }));
  stage.hub.setTopology({ queues, exchanges: [], bindings: [], policies: [], operatorPolicies: [] }, 0);
  const client = stage.connect();
  const deliver = (count: number) => {
    const link = stage.link("a");
    const { consumerTag, channel } = link.got.findLast(({ name }) => name === "basic.consume") as any;
    for (let deliveryTag = 1; deliveryTag <= count; deliveryTag++)
      link.send(channel, { name: "basic.deliver", consumerTag, deliveryTag }, 1);
  };
  const breakLink = () => {
    const { peer } = stage.link("a");
    stage.later(() => peer.closed("reset"));
    stage.pass(1000);
  };
  return { stage, client, deliver, breakLink };
}

test("a consumer waits for its first seat for as long as another holds all of a global prefetch", () => {
  const { stage, client, deliver, breakLink } = consumingQuorum();
  client.send(1, { name: "basic.qos", prefetchCount: 4, global: true });
  client.send(1, { name: "basic.consume", queue: "q", consumerTag: "full" });
  deliver(4);
  client.send(1, { name: "basic.consume", queue: "r", consumerTag: "waiting" });
  stage.pass(1000);
  breakLink();
  stage.pass(2 * ATTACH_MS);
  expect(client.count("connection.close")).toBe(0);
  client.send(1, { name: "basic.ack", deliveryTag: 0, multiple: true });
  stage.pass(1000);
  expect(stage.link("a").got).toContainEqual(expect.objectContaining({ name: "basic.consume", queue: "r" }));
});

test("a single active consumer leaves a seat that is too small only once it holds nothing", () => {
  const { stage, client, deliver, breakLink } = consumingQuorum({ "x-single-active-consumer": true });
  client.send(1, { name: "basic.qos", prefetchCount: 4 });
  client.send(1, { name: "basic.consume", queue: "q", consumerTag: "c" });
  deliver(2);
  breakLink();
  deliver(2);
  client.send(1, { name: "basic.ack", deliveryTag: 2, multiple: true });
  stage.pass(3000);
  expect(stage.link("a").count("basic.cancel")).toBe(0);
  client.send(1, { name: "basic.ack", deliveryTag: 4, multiple: true });
  stage.pass(1000);
  const shares = stage.link("a").got.flatMap((method) => method["prefetchCount"] ?? []);
  expect([stage.link("a").count("basic.cancel"), shares]).toEqual([1, [2, 4]]);
});
