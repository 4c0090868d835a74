/** A quorum queue requeues a delivery that crosses a cancel, and without a delivery limit puts it at the back. */

import { describe, expect, test } from "vitest";
import { type Dialect, UNKNOWN } from "../../src/translation/dialect.ts";
import { Stage } from "./stage.ts";

const CONVERTS: Dialect = { ...UNKNOWN, broker: { version: "4.2.5", denied: [], defaultType: "quorum" } };

/** A consumer with a prefetch of 4, seated on `a`. Each node answers a count with what `counts` has for it. */
function consuming(kind: "converted" | "quorum", queueArguments = {}) {
  const stage = new Stage({ a: "up", b: "up" });
  const counts = { a: { messageCount: 0, consumerCount: 1 }, b: { messageCount: 0, consumerCount: 0 } };
  const type = kind === "quorum" ? "quorum" : "classic";
  const queues = [{ vhost: "/", name: "q", type, arguments: queueArguments }];
  stage.hub.setTopology({ queues, exchanges: [], bindings: [], policies: [], operatorPolicies: [] }, 0);
  if (kind === "converted") stage.hub.setDialect("b", CONVERTS);
  const client = stage.connect();
  stage.pass(2000);
  client.send(1, { name: "basic.qos", prefetchCount: 4 });
  client.send(1, { name: "basic.consume", queue: "q", consumerTag: "t" });
  for (const link of stage.links) {
    link.intercept = (method, channel) => {
      if (method.name === "queue.declare")
        link.send(channel, { name: "queue.declare-ok", queue: "q", ...counts[link.node!] });
      return method.name === "queue.declare";
    };
  }
  const tags = { a: 0, b: 0 };
  const last = (node: string, name: string): any => stage.link(node).got.findLast((got) => got.name === name);
  const deliver = (node: string, count: number) => {
    const { consumerTag, channel } = last(node, "basic.consume");
    for (let left = count; left > 0; left--)
      stage.link(node).send(channel, { name: "basic.deliver", consumerTag, deliveryTag: ++tags[node] }, 1);
  };
  const ackAll = () => client.send(1, { name: "basic.ack", deliveryTag: 0, multiple: true });
  // Having had a message, `a` keeps half of the prefetch for a while.
  deliver("a", 1);
  ackAll();
  client.got = [];
  const share = (node: string) => last(node, "basic.qos")?.prefetchCount;
  const cancels = (node: string) => stage.link(node).count("basic.cancel");
  return { stage, client, counts, deliver, ackAll, share, cancels };
}

describe("a converted queue's seat that has credit", () => {
  test("stays while another node takes over its ration, and what it then brings waits its turn", () => {
    const { stage, client, counts, deliver, ackAll, share, cancels } = consuming("converted");
    counts.b.messageCount = 9;
    stage.pass(10_000);
    expect([share("b"), cancels("a"), cancels("b")]).toEqual([2, 0, 0]);
    deliver("b", 2);
    deliver("a", 3);
    expect([client.count("basic.deliver"), cancels("a")]).toEqual([4, 0]);
    ackAll();
    expect(client.count("basic.deliver")).toBe(5);
  });

  test("grows only once it is full, however long the node is silent", () => {
    const { stage, client, counts, deliver, share, cancels } = consuming("converted");
    counts.b.messageCount = 9;
    stage.pass(2000);
    deliver("b", 1);
    stage.pass(10_000);
    expect([share("b"), cancels("b")]).toEqual([2, 0]);
    deliver("b", 1);
    stage.pass(100);
    deliver("b", 2);
    expect([client.count("basic.deliver"), cancels("b")]).toEqual([4, 1]);
  });

  test("gives a parked message back to another consumer, if the client is busy", () => {
    const { stage, counts, deliver } = consuming("converted");
    counts.b.messageCount = 9;
    stage.pass(2000);
    deliver("b", 2);
    deliver("a", 3);
    stage.pass(3000);
    expect(stage.link("a").count("basic.nack")).toBe(0);
    counts.a.consumerCount = 2;
    stage.pass(1000);
    expect(stage.link("a").got).toContainEqual(
      expect.objectContaining({ name: "basic.nack", deliveryTag: 4 }),
    );
  });

  test("makes way as any other does, if the queue has a delivery limit", () => {
    const { stage, counts, cancels } = consuming("converted", { "x-delivery-limit": 5 });
    counts.b.messageCount = 9;
    stage.pass(2000);
    expect(cancels("a")).toBeGreaterThan(0);
  });
});

test.each([
  ["has messages for it", { messageCount: 9, consumerCount: 1 }],
  ["is too busy to count them", { messageCount: 0, consumerCount: 0 }],
])("a silent seat does not leave a quorum queue that %s", (_, answer) => {
  const { stage, counts, cancels } = consuming("quorum");
  counts.a = answer;
  stage.hub.isShut = (_vhost, _queue, node) => node.name === "a";
  stage.setModes({ a: "up", b: "up" });
  stage.pass(3000);
  expect(cancels("a")).toBe(0);
  counts.a = { messageCount: 0, consumerCount: 1 };
  stage.pass(300);
  expect(cancels("a")).toBe(1);
});

test.each([
  [1, 3, "not empty"],
  [Infinity, 3, "cannot be checked"],
  [1, 0, undefined],
])(
  "if-empty on a converted queue that counts late %d times and holds %d",
  (lateCounts, messageCount, refusal) => {
    const stage = new Stage({ a: "up", b: "up" });
    stage.hub.setDialect("b", CONVERTS);
    const client = stage.connect();
    stage.pass(2000);
    const link = stage.link("b");
    const late: (() => void)[] = [];
    link.intercept = (method, channel) => {
      if (method.name !== "queue.declare") return false;
      const answer = { name: "queue.declare-ok", queue: "q" } as const;
      if (lateCounts-- > 0) late.push(() => link.send(channel, answer));
      else link.send(channel, { ...answer, messageCount });
      return true;
    };
    client.send(1, { name: "queue.delete", queue: "q", ifEmpty: true });
    while (late.length > 0) {
      stage.pass(300);
      late.shift()!();
    }
    const close: any = client.got.find(({ name }) => name === "channel.close");
    expect(close?.replyText).toEqual(refusal && expect.stringContaining(refusal));
    expect(link.count("queue.delete")).toBe(refusal ? 0 : 1);
  },
);
