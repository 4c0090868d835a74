/** What only RabbitMQ 4.3 or an expiring token does, and what a shut queue does to its consumers. */

import { describe, expect, test, vi } from "vitest";
import { type Sketch, Stage } from "./stage.ts";

const CONSUME: Sketch = { name: "basic.consume", queue: "q", consumerTag: "t" };
const NODE_CANCEL: Sketch = { name: "basic.cancel", consumerTag: "t", nowait: true };
const deliver = (deliveryTag: number): Sketch => ({ name: "basic.deliver", consumerTag: "t", deliveryTag });

function withQueue(queue: object = {}) {
  const stage = new Stage({ a: "up", b: "up" });
  const queues = [{ vhost: "/", name: "q", arguments: {}, ...queue }];
  stage.hub.setTopology({ queues, exchanges: [], bindings: [], policies: [], operatorPolicies: [] }, 0);
  return { stage, client: stage.connect() };
}

function shut(stage: Stage, name: string | undefined) {
  stage.hub.isShut = (_vhost, _queue, node) => node.name === name;
  stage.setModes({ a: "up", b: "up" });
}

test("a reject reaches the node as a reject, and a nack as a nack", () => {
  const { stage, client } = withQueue();
  client.send(1, CONSUME);
  stage.link("b").intercept = () => true;
  for (const tag of [1, 2, 3]) stage.link("b").send(1, deliver(tag), 1);
  client.send(1, { name: "basic.reject", deliveryTag: 1, requeue: true });
  client.send(1, { name: "basic.reject", deliveryTag: 2, requeue: false });
  client.send(1, { name: "basic.nack", deliveryTag: 3, requeue: true });
  expect(stage.link("b").got.slice(-3)).toMatchObject([
    { name: "basic.reject", deliveryTag: 1, requeue: true },
    { name: "basic.reject", deliveryTag: 2, requeue: false },
    { name: "basic.nack", deliveryTag: 3, requeue: true },
  ]);
});

test.each(["a", "b"])(
  "a consumer that times out on %s is cancelled, and a late ack does not resume it",
  (name) => {
    const { stage, client } = withQueue({ type: "quorum" });
    client.send(1, CONSUME);
    const link = stage.link(name);
    link.send(1, deliver(1), 1);
    link.intercept = () => true;
    link.send(1, NODE_CANCEL);
    expect(client.got.at(-1)).toMatchObject({ name: "basic.cancel", consumerTag: "t" });
    client.send(1, { name: "basic.cancel-ok", consumerTag: "t" });
    client.send(1, { name: "basic.ack", deliveryTag: 1 });
    expect(link.got.slice(-2)).toMatchObject([{ name: "basic.cancel" }, { name: "basic.ack" }]);

    // One that was already on its way goes back.
    link.send(1, deliver(2), 1);
    link.send(1, { name: "basic.cancel-ok", consumerTag: "t" });
    expect(link.got.at(-1)).toMatchObject({ name: "basic.nack", deliveryTag: 2, requeue: true });
    link.intercept = () => false;
    client.send(1, CONSUME);
    expect(client.got.at(-1)).toMatchObject({ name: "basic.consume-ok" });
    expect(client.count("basic.deliver")).toBe(1);
  },
);

test("a quorum queue's consumer is cancelled on a busy node only once it has no credit there", () => {
  const { stage, client } = withQueue({ type: "quorum" });
  client.send(1, { name: "basic.qos", prefetchCount: 3 });
  client.send(1, CONSUME);
  const link = stage.link("a");
  link.send(1, deliver(1), 1);
  shut(stage, "a");
  for (const tag of [1, 2]) {
    client.send(1, { name: "basic.ack", deliveryTag: tag });
    expect(link.count("basic.cancel") + link.count("basic.ack")).toBe(0);
    link.send(1, deliver(tag + 1), 1);
  }
  expect(link.got.slice(-2)).toMatchObject([{ name: "basic.cancel" }, { name: "basic.ack", deliveryTag: 2 }]);
});

test("a raised global prefetch reaches an auto-delete queue on a node that has none, and never deletes it", () => {
  const { stage, client } = withQueue({ auto_delete: true });
  for (const node of stage.hub.nodes) Object.defineProperty(node, "lacksGlobalQos", { value: true });
  client.send(1, { name: "basic.qos", prefetchCount: 1, global: true });
  client.send(1, CONSUME);
  stage.link("a").send(1, deliver(1), 1);
  client.send(1, { name: "basic.qos", prefetchCount: 2, global: true });
  const [consume, cancel] = stage.link("a").got.slice(-2) as any[];
  expect([consume.name, cancel.name, cancel.consumerTag]).toEqual(["basic.consume", "basic.cancel", "t"]);
  stage.link("a").send(1, { ...deliver(2), consumerTag: consume.consumerTag }, 1);
  expect(client.got.at(-1)).toMatchObject({ name: "basic.deliver", consumerTag: "t", deliveryTag: 2 });
});

describe("a queue that is shut on the home", () => {
  test("has its consumer accepted by another node, and seated on the home once it opens", () => {
    const { stage, client } = withQueue();
    shut(stage, "a");
    client.send(1, CONSUME);
    expect(client.got.at(-1)).toMatchObject({ name: "basic.consume-ok" });
    expect(["a", "b"].map((name) => stage.link(name).count("basic.consume"))).toEqual([0, 1]);
    shut(stage, undefined);
    expect(stage.link("a").count("basic.consume")).toBe(1);
  });

  test("keeps its consumer there if it is auto-delete, and holds the deliveries back", () => {
    const { stage, client } = withQueue({ auto_delete: true });
    client.send(1, CONSUME);
    shut(stage, "a");
    stage.link("a").send(1, deliver(1), 1);
    stage.link("b").send(1, deliver(1), 1);
    expect([stage.link("a").count("basic.cancel"), client.count("basic.deliver")]).toEqual([0, 1]);
    shut(stage, undefined);
    expect(client.count("basic.deliver")).toBe(2);
  });
});

describe("a token", () => {
  const EXPIRED: Sketch = { name: "connection.close", replyCode: 403, replyText: "credential expired" };
  const RENEW: Sketch = { name: "connection.update-secret", secret: Buffer.from("new"), reason: "" };

  test("that runs out closes the client in the broker's words, and its publishes are still replayed", () => {
    const { stage, client } = withQueue();
    client.send(1, { name: "basic.publish", routingKey: "q" }, 1);
    stage.link("a").send(0, EXPIRED);
    expect(client.got.at(-1)).toMatchObject(EXPIRED);
    expect(stage.hub.stats).toMatchObject({ abandoned: 0, replayed: 1 });
  });

  test("that was renewed in time costs only the link that an alarm kept from reading it", () => {
    const { stage, client } = withQueue();
    client.send(1, CONSUME);
    stage.link("b").block();
    client.send(0, RENEW);
    expect(client.got.at(-1)).toMatchObject({ name: "connection.update-secret-ok" });
    stage.link("b").send(0, EXPIRED);
    stage.pass(1000);
    expect(stage.link("b").got[0]).toMatchObject({ response: Buffer.from("\0u\0new") });
    expect([stage.link("b").count("basic.consume"), client.count("connection.close")]).toEqual([1, 0]);
  });

  test("that a returning node refuses is tried ever less often, and at once when it is renewed", () => {
    const stage = new Stage({ a: "up", b: "down" });
    const client = stage.connect();
    stage.pass(20_000);
    stage.intercept = (method) => {
      if (method.name !== "connection.start-ok" || method.response.includes("new")) return false;
      stage.link("b").send(0, { name: "connection.close", replyCode: 403, replyText: "ACCESS_REFUSED" });
      return true;
    };
    stage.setModes({ a: "up", b: "joining" });
    expect(stage.hub.isAttached("b")).toBe(true);
    stage.pass(25_000);
    expect(stage.links.length).toBeLessThan(12);
    client.send(0, RENEW);
    expect(stage.link("b").count("connection.open")).toBe(1);
    expect([stage.repairs, client.count("connection.close")]).toEqual([[], 0]);
  });
});

test("one more consumer of a classic queue is seated without a look at the channel's others", () => {
  const { stage, client } = withQueue();
  stage.pass(2000);
  for (let count = 0; count < 50; count++) client.send(1, { ...CONSUME, consumerTag: `t${count}` });
  const looks = vi.spyOn(stage.hub, "isShut");
  client.send(1, CONSUME);
  stage.pass(100);
  expect(stage.links.map((link) => link.count("basic.consume"))).toEqual([51, 51]);
  expect(looks.mock.calls.length).toBeLessThan(10);
});

describe("a handover", () => {
  const QUEUE = { vhost: "/", name: "q" };
  const shutOnA = (stage: Stage, isVacated = false) => {
    const gates = [{ queue: "q", first: "b", shut: "a", isVacated }];
    const layout = { rest: {}, drains: [], vhosts: [{ name: "/", groups: [], gates }] };
    stage.later(() => stage.hub.steering.setLayout(layout));
  };

  test("does not take a queue to be shut while a consumer's first seat there is unanswered", () => {
    const { stage, client } = withQueue();
    stage.pass(2000);
    stage.link("a").intercept = ({ name }) => name === "basic.consume";
    client.send(1, CONSUME);
    shutOnA(stage);
    expect(stage.hub.steering.isShutTight()).toBe(false);
    stage.link("a").send(1, { name: "basic.consume-ok", consumerTag: "t" });
    expect(stage.hub.steering.isShutTight()).toBe(true);
  });

  test("learns that a consumer of a queue which its proxy has not seen holds messages back", () => {
    const stage = new Stage({ a: "up", b: "up" });
    stage.connect().send(1, CONSUME);
    expect(stage.hub.steering.isHeldBack(QUEUE)).toBe(false);
    shutOnA(stage);
    expect(stage.hub.steering.isHeldBack(QUEUE)).toBe(true);
  });

  test("keeps such a consumer off the node that its queue is being carried from", () => {
    const stage = new Stage({ a: "up", b: "up" });
    shutOnA(stage, true);
    const client = stage.connect();
    client.send(1, CONSUME);
    expect(client.got.at(-1)).toMatchObject({ name: "basic.consume-ok" });
    expect(["a", "b"].map((node) => stage.link(node).count("basic.consume"))).toEqual([0, 1]);
  });
});
