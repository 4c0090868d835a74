import { expect, test } from "vitest";
import { encodeMessage, encodeProperties } from "../support/messages.ts";
import { type Sketch, Stage } from "./stage.ts";

const PUBLISH: Sketch = { name: "basic.publish", routingKey: "out" };
const consume = (queue: string, noAck = false): Sketch => ({
  name: "basic.consume",
  queue,
  consumerTag: queue,
  noAck,
});
const deliver = (consumerTag: string): Sketch => ({ name: "basic.deliver", consumerTag, deliveryTag: 1 });

test("a commit whose publish was given up does not ack its input", () => {
  const stage = new Stage({ a: "up", b: "up" });
  const client = stage.connect();
  client.send(1, consume("in"));
  client.send(1, { name: "tx.select" });
  stage.link("b").send(1, deliver("in"), 1);
  client.send(1, PUBLISH, 1);
  client.send(1, { name: "basic.ack", deliveryTag: 1 });
  client.send(1, { name: "tx.commit" });
  stage.link("a").send(0, { name: "connection.close", replyCode: 541, replyText: "INTERNAL_ERROR" });
  expect(stage.link("b").count("channel.close")).toBe(1);
  expect(stage.link("b").count("basic.ack")).toBe(0);
});

test("one consumer's cancel-ok may overtake another's", () => {
  const stage = new Stage({ a: "up" });
  const client = stage.connect();
  for (const queue of ["slow", "quick"]) client.send(1, consume(queue, true));
  stage.link("a").intercept = () => true;
  stage.later(() => stage.hub.shutDown(10_000));
  stage.link("a").send(1, { name: "basic.cancel-ok", consumerTag: "quick" });
  stage.link("a").send(1, deliver("slow"), 1);
  expect(client.got.at(-1)).toMatchObject({ name: "basic.deliver", consumerTag: "slow" });
});

test("replies still arrive while a stopping proxy waits for an ack", () => {
  const stage = new Stage({ a: "up" });
  const client = stage.connect();
  client.send(1, consume("in"));
  client.send(1, consume("amq.rabbitmq.reply-to", true));
  stage.link("a").send(1, deliver("in"), 1);
  stage.later(() => stage.hub.shutDown(10_000));
  stage.pass(1000);
  expect(stage.link("a").got.filter(({ name }) => name === "basic.cancel")).toMatchObject([
    { consumerTag: "in" },
  ]);
  client.send(1, { name: "basic.ack", deliveryTag: 1 });
  stage.pass(100);
  expect(client.got.at(-1)).toMatchObject({ name: "connection.close", replyCode: 320 });
});

test("an exclusive auto-delete queue that went with a follower's lane is declared again", () => {
  const stage = new Stage({ a: "up", b: "up" });
  const client = stage.connect();
  client.send(1, consume("work"));
  client.send(1, { name: "queue.declare", queue: "own", exclusive: true, autoDelete: true });
  client.send(1, consume("own"));
  const follower = stage.link("b");
  const queues = new Set(["work"]);
  const closed = new Set<number>();
  follower.intercept = (method, channel) => {
    if (method.name === "channel.close-ok") closed.delete(channel);
    if (method.name === "queue.declare" && !method.passive) queues.add(method.queue);
    if (closed.has(channel) || !("queue" in method) || queues.has(method.queue)) return closed.has(channel);
    const [classId, methodId] = method.name === "basic.consume" ? [60, 20] : [50, 10];
    follower.send(channel, {
      name: "channel.close",
      replyCode: 404,
      replyText: `no queue '${method.queue}'`,
      classId,
      methodId,
    });
    return closed.add(channel);
  };
  client.send(1, { name: "queue.declare", queue: "expired", passive: true });
  stage.pass(40_000);
  expect(queues.has("own") && stage.hub.isAttached("b")).toBe(true);
  expect(
    follower.got.filter((method) => "consumerTag" in method && method.consumerTag === "work").length,
  ).toBeLessThanOrEqual(3);
  expect(client.count("connection.close")).toBe(0);
});

test("an alarm on the home does not keep a client's exclusive queue from a joining node", () => {
  const stage = new Stage({ a: "up", b: "down" });
  stage.connect().send(1, { name: "queue.declare", queue: "own", exclusive: true });
  stage.link("a").block();
  stage.setModes({ a: "blocked", b: "joining" });
  expect(stage.link("b").count("queue.declare")).toBe(1);
  expect(stage.hub.isAttached("b")).toBe(true);
});

test("a queue that never answers a consume does not keep its node from joining", () => {
  const stage = new Stage({ a: "up", b: "down" });
  stage.connect().send(1, consume("leaderless"));
  stage.intercept = (method) => method.name === "basic.consume";
  stage.setModes({ a: "up", b: "joining" });
  expect(stage.link("b").count("basic.consume")).toBe(1);
  expect(stage.hub.isAttached("b")).toBe(true);
});

test("a method that made a node close the link is not tried again on a new one", () => {
  const stage = new Stage({ a: "up" });
  const client = stage.connect();
  client.send(1, { name: "queue.declare", queue: "own", exclusive: true });
  stage.link("a").intercept = () => true;
  client.send(1, { name: "channel.flow", active: false });
  stage.link("a").send(0, { name: "connection.close", replyCode: 540, replyText: "NOT_IMPLEMENTED" });
  stage.pass(5000);
  expect(client.got.at(-1)).toMatchObject({ name: "connection.close", replyCode: 540 });
  expect([stage.links.length, stage.hub.clients.size]).toEqual([1, 0]);
});

function withBlockedFollower() {
  const stage = new Stage({ a: "up", b: "up" }, { spread: [{ by: "message" }] });
  const client = stage.connect();
  client.send(1, consume("in"));
  for (let count = 0; count < 2; count++) client.send(1, PUBLISH, 1);
  stage.link("b").block();
  return { stage, client };
}

test("a follower under an alarm holds up neither a cancel nor a declare, and is reported to have missed it", () => {
  const { stage, client } = withBlockedFollower();
  client.send(1, { name: "basic.cancel", consumerTag: "in" });
  client.send(1, { name: "queue.declare", queue: "new" });
  expect(client.got.slice(-2)).toMatchObject([{ name: "basic.cancel-ok" }, { name: "queue.declare-ok" }]);
  expect(stage.takers.at(-1)).toEqual(["a"]);
  expect(client.count("connection.blocked")).toBe(0);
});

test("a purge is never sent on a link that an alarm blocks, where it would land late", () => {
  const { stage, client } = withBlockedFollower();
  stage.link("a").send(1, { name: "basic.ack", deliveryTag: 1 });
  client.send(1, { name: "queue.purge", queue: "in" });
  expect(client.got.at(-1)!.name).toBe("queue.purge-ok");
  expect([stage.takers.at(-1), stage.link("b").count("queue.purge")]).toEqual([["a"], 0]);
});

test("clients that publish and leave under an alarm cannot outgrow the process's limit", () => {
  const stage = new Stage({ a: "blocked" }, { processBytes: 1_000_000 });
  const clients = Array.from({ length: 40 }, () => {
    const client = stage.connect();
    client.send(1, PUBLISH, 100_000);
    stage.later(() => client.peer.closed("left"));
    return client;
  });
  expect(stage.hub.heldBytes).toBeLessThan(1_100_000);
  expect(clients.at(-1)!.got.at(-1)).toMatchObject({ name: "connection.close", replyCode: 506 });
});

test("no message is gathered for a peer that has not logged in", () => {
  const stage = new Stage({ a: "up" });
  const client = stage.greet();
  const method = {
    name: "basic.publish",
    ticket: 0,
    exchange: "",
    routingKey: "",
    mandatory: false,
    immediate: false,
  } as const;
  const message = encodeMessage(1, method, encodeProperties({}), Buffer.alloc(2_000_000), 8192);
  stage.later(() => client.peer.receive(message.subarray(0, 1_000_000)));
  expect(client.got.at(-1)).toMatchObject({ name: "connection.close", replyCode: 503 });
  expect([...stage.hub.clients][0].retainedBytes).toBe(0);
});

test.each(["queue.purge", "queue.delete"] as const)(
  "a %s whose client has gone meanwhile reaches no node",
  (name) => {
    const stage = new Stage({ a: "up", b: "up" });
    const client = stage.connect();
    client.send(1, { name: "queue.declare", queue: "jobs", durable: true });
    stage.link("b").intercept = (method) => method.name === "channel.flow";
    client.send(1, { name, queue: "jobs" });
    stage.later(() => client.peer.closed("reset"));
    stage.link("b").send(1, { name: "channel.flow-ok", active: true });
    stage.pass(1000);
    expect(stage.links.map((link) => link.count(name))).toEqual([0, 0]);
  },
);
