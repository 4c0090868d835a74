import { connect } from "amqplib";
import { expect, test } from "vitest";
import { ADMIN, startNodes, startWarren, until } from "../support/index.ts";
import { typesOn } from "./brokers.ts";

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
