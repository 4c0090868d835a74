import { randomBytes } from "node:crypto";
import { ADMIN, type Rabbit, type RabbitOptions, startRabbit } from "../../src/dev/rabbit.ts";
import { onCleanup, tempDir } from "./cleanup.ts";

type Options = Partial<RabbitOptions>;

export async function startNode(name = "a", options: Options = {}): Promise<Rabbit> {
  const node = await startRabbit({ name, dir: tempDir(), ...options });
  onCleanup(() => node.close());
  return node;
}

/** Independent brokers named a, b, c and so on. */
export function startNodes(count: number, options: Options = {}): Promise<Rabbit[]> {
  return Promise.all(
    Array.from({ length: count }, (_, index) => startNode(String.fromCharCode(97 + index), options)),
  );
}

/** The brokers of one cluster. They join in turn, since two that join at once can miss each other. */
export async function startCluster(count: number, options: Options = {}): Promise<Rabbit[]> {
  const brokers = [await startNode("broker1", options)];
  while (brokers.length < count) {
    brokers.push(await startNode(`broker${brokers.length + 1}`, { ...options, clusterWith: brokers[0] }));
  }
  return brokers;
}

/** The config's entry for a broker, or for a cluster of them. */
export function nodeEntry(brokers: Rabbit | Rabbit[], name = [brokers].flat()[0].name) {
  const list = [brokers].flat();
  return {
    name,
    url: list.map(({ url }) => url),
    management: list.map(({ managementUrl }) => managementUrl),
  };
}

/** Creates an empty vhost on these nodes, open to `warren` and `guest`. Its name needs no escaping in a URL. */
export async function freshVhost(nodes: Rabbit | Rabbit[]): Promise<string> {
  const vhost = `test-${randomBytes(4).toString("hex")}`;
  // In order, so that the home, which is usually the first, never lacks what another node has.
  for (const node of [nodes].flat()) {
    await node.api("PUT", `/vhosts/${vhost}`, {});
    for (const user of [ADMIN.username, "guest"]) {
      await node.api("PUT", `/permissions/${vhost}/${user}`, { configure: ".*", write: ".*", read: ".*" });
    }
  }
  return vhost;
}
