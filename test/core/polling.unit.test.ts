import { expect, test } from "vitest";
import { Stage } from "./stage.ts";

/** Node `a` has that many messages, and `b` none. */
function polling(messages: number, isAlone = true) {
  const stage = new Stage({ a: "up", b: "up" });
  stage.hub.host.isAlone = () => isAlone;
  const client = stage.connect();
  stage.pass(2000);
  let tag = 0;
  for (const link of stage.links) {
    link.intercept = ({ name }, channel) => {
      if (name !== "basic.get") return false;
      if (link.node === "a" && tag < messages)
        link.send(channel, { name: "basic.get-ok", deliveryTag: ++tag }, 1);
      else link.send(channel, { name: "basic.get-empty", clusterId: "" });
      return true;
    };
  }
  const poll = (times: number) => {
    for (let left = times; left > 0; left--) {
      client.send(1, { name: "basic.get", queue: "q" });
      const answer = client.got.at(-1)!;
      if (answer.name === "basic.get-ok")
        client.send(1, { name: "basic.ack", deliveryTag: answer.deliveryTag });
    }
  };
  return { stage, client, poll, questions: () => stage.link("b").count("queue.declare") };
}

test("a proxy with no peers stops asking the other nodes about a queue that is polled without a pause", () => {
  const { stage, client, poll, questions } = polling(0);
  poll(50);
  expect([client.count("basic.get-empty"), questions()]).toEqual([50, 8]);
  stage.pass(100);
  poll(50);
  expect(questions()).toBe(9);
});

test("it asks a node again as soon as anything may have been put there", () => {
  const { stage, poll, questions } = polling(0);
  poll(50);
  stage.hub.nodes[1].changes++;
  poll(1);
  expect(questions()).toBe(9);
});

test("a proxy with peers asks every node before it calls a queue empty", () => {
  const { poll, questions } = polling(0, false);
  poll(50);
  expect(questions()).toBe(50);
});

/** Node `b` is slow, holds that many messages of the known queue `q`, and answers only when `catchUp` is called. */
function behindSlowNode(messageCount: number) {
  const made = polling(0);
  const { stage } = made;
  made.client.send(1, { name: "queue.declare", queue: "q", durable: true });
  stage.hub.nodes[1].isSlow = true;
  const late: (() => void)[] = [];
  const link = stage.link("b");
  link.intercept = ({ name }, channel) =>
    late.push(() => {
      if (name === "basic.get") link.send(channel, { name: "basic.get-ok", deliveryTag: 1 }, 1);
      else link.send(channel, { name: "queue.declare-ok", queue: "q", messageCount });
    });
  const catchUp = () => {
    while (late.length > 0) late.shift()!();
  };
  return { ...made, catchUp };
}

test.each([
  [{ name: "basic.get", queue: "q" }, { name: "basic.get-ok" }],
  [{ name: "queue.declare", queue: "q", passive: true }, { messageCount: 3 }],
  [{ name: "queue.declare", queue: "q", durable: true }, { messageCount: 3 }],
] as const)("%o waits for a slow node that holds the messages", (question, answer) => {
  const { stage, client, catchUp } = behindSlowNode(3);
  const before = client.got.length;
  client.send(1, question);
  stage.pass(1000);
  catchUp();
  expect(client.got.slice(before)).toMatchObject([answer]);
});

test("a declare does not wait for a slow node if its queue is new, or that has just said that it holds nothing", () => {
  const { client, catchUp } = behindSlowNode(0);
  client.send(1, { name: "queue.declare", queue: "q", durable: true });
  catchUp();
  const before = client.count("queue.declare-ok");
  for (const queue of ["q", "new"]) client.send(1, { name: "queue.declare", queue, durable: true });
  expect(client.count("queue.declare-ok") - before).toBe(2);
});

test("a slow poller's ack goes to the node at once", () => {
  const { stage, poll } = polling(50);
  poll(3);
  expect(stage.link("a").count("basic.ack")).toBe(3);
});

test.each([
  ["its next method", ({ client }) => client.send(1, { name: "basic.qos" })],
  ["its next publish", ({ client }) => client.send(1, { name: "basic.publish", routingKey: "q" }, 1)],
  [
    "the close of its channel",
    ({ client }) => client.send(1, { name: "channel.close", replyText: "", replyCode: 200 }),
  ],
  ["the next tick", ({ stage }) => stage.pass(100)],
])("a fast poller's last ack goes ahead of %s", (_, next) => {
  const made = polling(50);
  const { got } = made.stage.link("a");
  made.poll(50);
  expect(got.at(-1)).toMatchObject({ name: "basic.get" });
  const before = got.length;
  next(made);
  expect(got[before]).toMatchObject({ name: "basic.ack", deliveryTag: 50 });
});

test("a get that differs from the last in its queue or its no_ack goes to the node as it is", () => {
  const { stage, client } = polling(0);
  const gets = [
    { queue: "q", noAck: false },
    { queue: "q", noAck: false },
    { queue: "r", noAck: false },
    { queue: "r", noAck: true },
    { queue: "q", noAck: true },
  ];
  for (const get of gets) client.send(1, { name: "basic.get", ...get });
  expect(stage.link("a").got.filter(({ name }) => name === "basic.get")).toMatchObject(gets);
});

test("a get that names no queue follows the channel's last declare", () => {
  const { stage, client } = polling(0);
  for (const queue of ["q", "r"]) {
    client.send(1, { name: "queue.declare", queue });
    for (let times = 0; times < 2; times++) client.send(1, { name: "basic.get", queue: "" });
  }
  const asked = stage.link("a").got.flatMap((method) => (method.name === "basic.get" ? method.queue : []));
  expect(asked).toEqual(["q", "q", "r", "r"]);
});
