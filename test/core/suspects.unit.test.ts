import { expect, test } from "vitest";
import { frameEnd } from "../../src/amqp/frames.ts";
import { encodeMethod, type Method } from "../../src/amqp/methods.ts";
import { encodeTable } from "../../src/amqp/tables.ts";
import { hashText, roomForStamp, Stamper } from "../../src/core/stamps/stamp.ts";
import { encodeMessage, encodeProperties } from "../support/messages.ts";
import { Stage } from "./stage.ts";

const ROUTE = { exchange: "", routingKey: "jobs" };

/** The one publish, as a quorum queue delivers it after counting that many deliveries. */
function redelivery(deliveryTag: number, count: number) {
  const headers = encodeTable([["x-delivery-count", { type: "I", value: Buffer.from([0, 0, 0, count]) }]]);
  const method = { name: "basic.publish", ticket: 0, ...ROUTE } as Method;
  const publish = encodeMessage(1, method, encodeProperties({ headers }), Buffer.from("x"), 4096);
  const roomBytes = roomForStamp(publish, 0, 4096);
  const bytes = Buffer.concat([Buffer.alloc(roomBytes), publish]);
  new Stamper("origin").write(bytes, roomBytes, roomBytes, hashText(0, "/"), { serial: 0, sendings: 0 });
  const deliver: Method = {
    name: "basic.deliver",
    consumerTag: "jobs",
    deliveryTag,
    redelivered: true,
    ...ROUTE,
  };
  return Buffer.concat([encodeMethod(1, deliver), bytes.subarray(frameEnd(bytes, 0))]);
}

/** A client that holds one copy of a message, while a much counted twin arrives. */
function holdingTwin() {
  const stage = new Stage({ a: "up" }, { duplicateBytes: 100_000 });
  const client = stage.connect();
  client.send(1, { name: "basic.consume", queue: "jobs", consumerTag: "jobs" });
  stage.later(() => stage.link("a").peer.receive(Buffer.concat([redelivery(1, 1), redelivery(2, 3)])));
  stage.pass(1000);
  return { stage, client };
}

test("a twin that a quorum queue has counted three times is dropped if the other is acked soon", () => {
  const { stage, client } = holdingTwin();
  client.send(1, { name: "basic.ack", deliveryTag: 1 });
  stage.pass(10_000);
  expect(client.count("basic.deliver")).toBe(1);
  expect(stage.hub.stats.suppressed).toBe(1);
});

test("such a twin is delivered if the other is held for long", () => {
  const { stage, client } = holdingTwin();
  stage.pass(4200);
  expect(client.count("basic.deliver")).toBe(2);
});
