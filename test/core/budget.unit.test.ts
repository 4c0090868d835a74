import { expect, test } from "vitest";
import { encodeMessage, encodeProperties } from "../support/messages.ts";
import { type Actor, Stage } from "./stage.ts";

const MiB = 1024 * 1024;
const READ_BYTES = 64 * 1024;

function publish(sizeBytes: number) {
  const route = { ticket: 0, exchange: "", routingKey: "", mandatory: false, immediate: false };
  return encodeMessage(
    1,
    { name: "basic.publish", ...route },
    encodeProperties({}),
    Buffer.alloc(sizeBytes),
    131072,
  );
}

/** Sends as much as the proxy reads, and returns the rest. */
function offer(stage: Stage, client: Actor, bytes: Buffer) {
  const { wire } = client.peer as any;
  while (bytes.length > 0 && !wire.paused) {
    const read = Buffer.from(bytes.subarray(0, READ_BYTES));
    stage.later(() => client.peer.receive(read));
    bytes = bytes.subarray(READ_BYTES);
  }
  return bytes;
}

test("a tiny publish is charged the whole read that it keeps alive, until it is confirmed", () => {
  const stage = new Stage({ a: "up" });
  const client = stage.connect();
  offer(stage, client, Buffer.concat([publish(10), publish(60_000)]));
  stage.link("a").send(1, { name: "basic.ack", deliveryTag: 2 });
  expect(stage.hub.heldBytes).toBeGreaterThan(60_000);
  stage.link("a").send(1, { name: "basic.ack", deliveryTag: 1 });
  expect(stage.hub.budget.totalBytes).toBe(0);
});

test("large messages take turns, and one that is larger than the limit passes alone", () => {
  const stage = new Stage({ a: "up" }, { processBytes: 2 * MiB });
  const clients = [stage.connect(), stage.connect(), stage.connect()];
  let unsent = clients.map(() => publish(3 * MiB));
  for (const [turn, link] of stage.links.entries()) {
    unsent = clients.map((client, index) => offer(stage, client, unsent[index]));
    stage.pass(1000);
    expect(unsent.filter(({ length }) => length === 0).length).toBe(turn + 1);
    expect(stage.hub.budget.totalBytes).toBeLessThan(4 * MiB);
    link.send(1, { name: "basic.ack", deliveryTag: 1 });
  }
  expect(stage.hub.stats).toMatchObject({ confirmed: 3, clientsClosed: 0 });
});

test("a client that stops halfway through a large message is closed only once another has waited for the room", () => {
  const stage = new Stage({ a: "up" }, { processBytes: 8 * MiB });
  const [stalled, other] = [stage.connect(), stage.connect()];
  offer(stage, stalled, publish(3 * MiB).subarray(0, MiB));
  stage.pass(60_000);
  const rest = offer(stage, other, publish(3 * MiB));
  expect([rest.length > 0, stalled.count("connection.close")]).toEqual([true, 0]);
  stage.pass(31_000);
  expect(stalled.got.at(-1)).toMatchObject({ name: "connection.close", replyCode: 506 });
  expect(offer(stage, other, rest).length).toBe(0);
  expect(stage.hub.stats.published).toBe(1);
});
