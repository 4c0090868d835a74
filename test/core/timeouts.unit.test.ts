/** The consumer timeouts of RabbitMQ 4.3, against a node that is scripted to do as it does. */

import { expect, test } from "vitest";
import type { NodeMode } from "../../src/core/fleet-view.ts";
import { Stage } from "./stage.ts";

interface Options {
  nodes?: Record<string, NodeMode>;
  capabilities?: string[];
}

/** A consumer of a quorum queue that holds two deliveries from the home. */
function holdingTwo({ nodes = { a: "up" }, capabilities }: Options = {}) {
  const stage = new Stage(nodes);
  stage.version = "4.3.5";
  const queues = [{ vhost: "/", name: "jobs", type: "quorum", arguments: {} }];
  stage.hub.setTopology({ queues, exchanges: [], bindings: [], policies: [], operatorPolicies: [] }, 0);
  const client = stage.connect(capabilities);
  const consume = () => client.send(1, { name: "basic.consume", queue: "jobs", consumerTag: "jobs" });
  consume();
  const link = stage.link("a");
  const deliver = (deliveryTag: number) =>
    link.send(1, { name: "basic.deliver", consumerTag: "jobs", deliveryTag }, 1);
  deliver(1);
  deliver(2);
  const timeOut = () => link.send(1, { name: "basic.cancel", consumerTag: "jobs", nowait: true });
  const deleteQueue = () => {
    link.intercept = ({ name }, channel) => {
      if (name !== "queue.declare") return false;
      link.send(channel, {
        name: "channel.close",
        replyCode: 404,
        replyText: "NOT_FOUND - no queue 'jobs'",
        classId: 50,
        methodId: 10,
      });
      return true;
    };
    timeOut();
  };
  const closes = () => client.got.filter(({ name }) => name.endsWith(".close"));
  return { stage, client, link, consume, deliver, timeOut, deleteQueue, closes };
}

test("each timeout is a cancel, the channel stays, and a late ack resumes the consumer", () => {
  const { stage, client, link, deliver, timeOut, closes } = holdingTwo();
  timeOut();
  stage.pass(2000);
  timeOut();
  // The node would close the channel over the second timeout of a consumer that had been cancelled.
  expect([client.count("basic.cancel"), link.count("basic.cancel")]).toEqual([2, 0]);
  client.send(1, { name: "basic.ack", deliveryTag: 2, multiple: true });
  expect(link.got.findLast(({ name }) => name === "basic.ack")).toMatchObject({ deliveryTag: 2 });
  deliver(3);
  stage.pass(2000);
  expect([client.count("basic.deliver"), link.count("basic.consume")]).toEqual([3, 1]);
  expect(closes()).toEqual([]);
});

test("a client that answers the cancel ends the consumer on the node", () => {
  const { client, link, timeOut } = holdingTwo();
  timeOut();
  client.send(1, { name: "basic.cancel-ok", consumerTag: "jobs" });
  expect(link.count("basic.cancel")).toBe(1);
});

test("the tag of a consumer that timed out can be used again", () => {
  const { client, link, consume, timeOut, closes } = holdingTwo();
  timeOut();
  consume();
  expect([link.count("basic.cancel"), client.count("basic.consume-ok"), closes()]).toEqual([1, 2, []]);
});

test("a consumer that timed out does not come back on a new link", () => {
  const { stage, link, timeOut, closes } = holdingTwo();
  timeOut();
  stage.later(() => link.peer.closed("reset"));
  stage.pass(1000);
  expect(stage.link("a")).not.toBe(link);
  expect([stage.link("a").count("basic.consume"), closes()]).toEqual([0, []]);
});

test.each<Options["nodes"]>([{ a: "up" }, { a: "up", b: "up" }])(
  "a client that takes no cancels gets a 406, with nodes %j",
  (nodes) => {
    const { client, timeOut, closes } = holdingTwo({ nodes, capabilities: [] });
    timeOut();
    expect(client.count("basic.cancel")).toBe(0);
    expect(closes()).toMatchObject([
      { name: "channel.close", replyCode: 406, replyText: expect.stringContaining("timed out") },
    ]);
  },
);

test("a deleted queue is not taken for a timeout", () => {
  const { link, deleteQueue, closes } = holdingTwo({ capabilities: [] });
  deleteQueue();
  expect([link.count("basic.cancel"), closes()]).toEqual([1, []]);
});

test("among several nodes a timeout ends the consumer", () => {
  const { client, link, timeOut } = holdingTwo({ nodes: { a: "up", b: "up" } });
  timeOut();
  expect([client.count("basic.cancel"), link.count("basic.cancel")]).toEqual([1, 1]);
});
