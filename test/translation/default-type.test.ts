import { connect } from "amqplib";
import { expect, test } from "vitest";
import { ADMIN, startNode, startNodes, startWarren, until } from "../support/index.ts";
import { addVhost, typesOn } from "./brokers.ts";

test("a vhost that is made again to default to quorum gets quorum queues on every node, and survives the home", async () => {
  const [a, b] = await startNodes(2);
  const makeVhost = async (settings: object) => {
    await a.api("PUT", "/vhosts/v", settings);
    await a.api("PUT", `/permissions/v/${ADMIN.username}`, { configure: ".*", write: ".*", read: ".*" });
  };
  await makeVhost({});
  await a.api("PUT", "/queues/v/early", { durable: true });
  const warren = await startWarren({ nodes: [a, b], health: { downAfter: "20s", slowAfter: "20s" } });
  await a.api("DELETE", "/vhosts/v");
  // 3.10 reads only the second spelling.
  await makeVhost({ default_queue_type: "quorum", defaultqueuetype: "quorum" });

  const connection = await connect(`${warren.url}/v`);
  const channel = await connection.createConfirmChannel();
  const declare = async () => {
    for (const queue of ["early", "late"]) await channel.assertQueue(queue);
  };
  await declare();
  await until(async () => JSON.stringify(await typesOn(b, "v")) === '{"early":"quorum","late":"quorum"}');
  await warren.untilState("b", "up");

  await a.kill();
  await declare();
  channel.sendToQueue("late", Buffer.from("x"));
  await channel.waitForConfirms();
  expect(await channel.get("late")).toBeTruthy();
  await connection.close();
});

test("global qos works in a vhost that has only just been made to default to quorum", async () => {
  const node = await startNode("a", { version: "4.2.5" });
  const warren = await startWarren({ nodes: [node] });
  await addVhost(node, "v", { default_queue_type: "quorum" });
  const connection = await connect(`${warren.url}/v`);
  const channel = await connection.createConfirmChannel();
  await channel.assertQueue("tasks");
  await channel.prefetch(2, true);
  let held = 0;
  await channel.consume("tasks", () => held++);
  for (let count = 0; count < 5; count++) channel.sendToQueue("tasks", Buffer.from("x"));
  await channel.waitForConfirms();
  await until(() => held >= 2);
  expect(await typesOn(node, "v")).toEqual({ tasks: "quorum" });
  expect(held).toBe(2);
  await connection.close();
});
