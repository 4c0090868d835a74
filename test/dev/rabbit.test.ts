import { connect } from "amqplib";
import { beforeAll, expect, test } from "vitest";
import { tryReservePort } from "../../src/dev/ports.ts";
import { freshVhost, type Rabbit, startNode } from "../support/index.ts";

let node: Rabbit;
beforeAll(async () => {
  node = await startNode();
});

test("guest and warren can both log in to a fresh vhost", async () => {
  const vhost = await freshVhost(node);
  for (const url of [node.url, `amqp://127.0.0.1:${node.port}`]) {
    const connection = await connect(`${url}/${vhost}`);
    expect(connection.connection.serverProperties.product).toBe("RabbitMQ");
    await connection.close();
  }
});

test("a killed node keeps its port and its data, and a wiped one starts afresh", async () => {
  const users = async () => (await node.api<{ name: string }[]>("GET", "/users")).map(({ name }) => name);
  await node.ctl("delete_user", "guest");
  await node.kill();
  expect(await tryReservePort(node.port)).toBe(false);
  await node.start();
  expect(await users()).toEqual(["warren"]);

  await node.wipe();
  await node.start();
  expect(await users()).toEqual(["guest", "warren"]);
});
