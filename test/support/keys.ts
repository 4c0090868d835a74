import { randomUUID } from "node:crypto";
import type { Rabbit } from "../../src/dev/rabbit.ts";
import { RawClient } from "./raw-client.ts";

async function channelTo(port: number) {
  return (await (await RawClient.dial(port)).handshake()).confirmChannel();
}

/** For each node, a value of `x-warren-key` that goes to it. */
export async function keysByNode(warren: { port: number }, nodes: Rabbit[]) {
  const channel = await channelTo(warren.port);
  const queue = `keys.${randomUUID()}`;
  await channel.call("queue.declare", { queue, durable: true });
  for (let index = 0; index < 100; index++)
    channel.publish(queue, `key${index}`, { headers: { "x-warren-key": `key${index}` } });
  await channel.confirmed();
  const keys: string[] = [];
  for (const node of nodes) {
    const direct = await channelTo(node.port);
    keys.push((await direct.call("basic.get", { queue, noAck: true })).text);
    await direct.client.close();
  }
  await channel.call("queue.delete", { queue });
  await channel.client.close();
  return keys;
}
