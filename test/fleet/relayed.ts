import type { ConfirmChannel } from "amqplib";
import { ADMIN, type Rabbit, reservePort, until, type Warren } from "../support/index.ts";
import { open, startProxy } from "./harness.ts";
import { Relay } from "./relay.ts";

/** A proxy with relays of its own to the nodes, so that it alone can be cut from one. */
export async function startBehindRelays(nodes: Rabbit[], config: object = {}, options: object = {}) {
  const to: Record<string, Relay> = {};
  for (const node of nodes) to[node.name] = await Relay.to(node);
  const port = await reservePort();
  // A loaded machine must not make a node seem silent or slow.
  const file = {
    nodes: Object.values(to).map(({ entry }) => entry),
    managementListen: port,
    health: { downAfter: "10s", slowAfter: "10s" },
    ...config,
  };
  const api = (method: string, path: string, body?: object) =>
    fetch(`http://127.0.0.1:${port}/api${path}`, {
      method,
      headers: {
        authorization: `Basic ${btoa(`${ADMIN.username}:${ADMIN.password}`)}`,
        "content-type": "application/json",
        connection: "close",
      },
      ...(body && { body: JSON.stringify(body) }),
    });
  return Object.assign(await startProxy(file, options), { to, api, file });
}

export type RelayedProxy = Awaited<ReturnType<typeof startBehindRelays>>;

export async function allUp(...proxies: Warren[]) {
  const states = async () => (await Promise.all(proxies.map((proxy) => proxy.nodes()))).flat();
  await until(async () => (await states()).every(({ state }) => state === "up")).catch(async (cause) => {
    const lines = (await states()).map(({ name, state, reason }) => `${name} is ${state}: ${reason}`);
    throw new Error(lines.join("\n"), { cause });
  });
}

export async function depthOn(node: Rabbit, queue: string) {
  const { channel, connection } = await open(node.url);
  const { messageCount } = await channel.checkQueue(queue);
  await connection.close();
  return messageCount;
}

export async function takeAll(channel: ConfirmChannel, queue: string) {
  const bodies: string[] = [];
  for (let message; (message = await channel.get(queue, { noAck: true }));)
    bodies.push(String(message.content));
  return bodies;
}
