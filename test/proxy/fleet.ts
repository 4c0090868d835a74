/** The three nodes and the proxy that all suites of one test file share. */

import { createHash, randomBytes } from "node:crypto";
import { readFile } from "node:fs/promises";
import { join } from "node:path";
import { afterEach, beforeAll, expect } from "vitest";
import { onCleanup, type Rabbit, startNode, startWarren, until, type Warren } from "../support/index.ts";
import { untilQuorumQueuesStored } from "../support/quorum.ts";
import { type PublishOptions, type RawChannel, RawClient, type RawOptions } from "../support/raw-client.ts";
import { RESTLESS } from "../support/restless.ts";

export const MiB = 1024 * 1024;

/** Tests choose a placement by the names they use. */
const SPREAD = [
  { routingKey: "spread.pinned.*", by: "routing-key" },
  { routingKey: "spread.*", by: "message" },
  { exchange: "by-key.*", by: "routing-key" },
  { vhost: "tenant-*", by: "vhost" },
  { vhost: "spread-*", by: "message" },
];
/** A loaded machine must not make a node seem silent or slow. */
const HEALTH = { downAfter: "20s", slowAfter: "20s" };
const HEAP_PROBE = new URL("heap-probe.js", import.meta.url).href;

/** With `WARREN_MOVES=1`, groups change nodes every second. It is meant for the client suites. */
export const MOVES = process.env.WARREN_MOVES === "1";

export const nodes: Rabbit[] = [];
export let warren: Warren;
let entries: (Rabbit | object)[] = nodes;

/** `extraConfig` holds lines of `rabbitmq.conf`, by node. */
export function useFleet(extraConfig: Record<string, string> = {}) {
  beforeAll(async () => {
    const starting = ["a", "b", "c"].map((name) => startNode(name, { extraConfig: extraConfig[name] }));
    nodes.push(...(await Promise.all(starting)));
    await replaceProxy(nodes);
  });
  afterEach(async () => {
    expect(warren.logs.filter(({ msg }) => msg === "broken invariant")).toEqual([]);
    // The next test may begin with a kill.
    await Promise.all(running().map(untilQuorumQueuesStored));
  });
}

export function proxyConfig(settings: object = {}) {
  return { nodes: entries, spread: SPREAD, health: HEALTH, ...(MOVES && RESTLESS.config), ...settings };
}

export async function replaceProxy(nodeEntries: (Rabbit | object)[]) {
  await warren?.kill();
  entries = nodeEntries;
  const nodeArgs = ["--expose-gc", "--import", HEAP_PROBE, ...(MOVES ? RESTLESS.nodeArgs : [])];
  warren = await startWarren(proxyConfig(), { nodeArgs });
}

/** Gives the lines that the proxy logs from now on. */
export function watchLog() {
  const from = warren.logs.length;
  return () => warren.logs.slice(from).filter((line) => !line.liveBytes);
}

/** Without settings, it goes back to those it began with. */
export async function reconfigure(settings?: object) {
  const logged = watchLog();
  warren.reload(proxyConfig(settings));
  await until(() => logged().some(({ msg }) => msg === "config reloaded"));
}

export async function liveBytes(): Promise<number> {
  const from = warren.logs.length;
  warren.child.signal("SIGWINCH");
  return until(() => warren.logs.slice(from).find((line) => line.liveBytes)?.liveBytes);
}

export async function home(): Promise<Rabbit> {
  return until(async () => {
    const name = (await warren.nodes()).find((node) => node.home)?.name;
    return nodes.find((node) => node.name === name);
  });
}

export async function followers() {
  const first = await home();
  return running().filter((node) => node !== first);
}

export function running() {
  return nodes.filter((node) => node.running);
}

/** A stale node could not take over, so a test that is about to kill the home waits for this. */
export async function allUp() {
  let last;
  const isUp = async () =>
    (last = await warren.nodes()).every(({ state, stale }) => state === "up" && !stale);
  await until(isUp).catch((cause) => {
    throw new Error(`not every node is up: ${JSON.stringify(last)}`, { cause });
  });
}

/** Undoes whatever a test did to the nodes, also one that failed halfway. */
export async function restoreNodes() {
  for (const node of nodes) node.thaw();
  await Promise.all(nodes.map((node) => node.start()));
  await allUp();
}

/** The home first, so that sync never undoes it. */
export async function onEveryNode(method: string, path: string, body?: object) {
  for (const node of [await home(), ...(await followers())]) await node.api(method, path, body);
}

/** With one hash for all nodes. If each chose a salt, sync would even them out, and log that, during a later test. */
export async function setPassword(username: string, password: string) {
  const salt = randomBytes(4);
  const digest = createHash("sha256").update(salt).update(password).digest();
  await onEveryNode("PUT", `/users/${username}`, {
    password_hash: Buffer.concat([salt, digest]).toString("base64"),
    hashing_algorithm: "rabbit_password_hashing_sha256",
    tags: "",
  });
}

export async function addUser(password = "first") {
  const username = fresh("user");
  await setPassword(username, password);
  await onEveryNode("PUT", `/permissions/%2F/${username}`, { configure: ".*", write: ".*", read: ".*" });
  return { username, password };
}

export async function addVhost(prefix: string) {
  const vhost = `${prefix}-${randomBytes(4).toString("hex")}`;
  await onEveryNode("PUT", `/vhosts/${vhost}`, {});
  await onEveryNode("PUT", `/permissions/${vhost}/warren`, { configure: ".*", write: ".*", read: ".*" });
  return vhost;
}

export function setMemoryAlarm(node: Rabbit, raised: boolean) {
  return node.ctl("set_vm_memory_high_watermark", raised ? "0" : "0.4");
}

export function fresh(prefix: string) {
  return `${prefix}.${randomBytes(4).toString("hex")}`;
}

export function range(count: number) {
  return Array.from({ length: count }, (_, index) => index);
}

export function sum(values: number[]) {
  return values.reduce((total, value) => total + value, 0);
}

export async function dial(port = warren.port) {
  const client = await RawClient.dial(port);
  onCleanup(() => client.socket.destroy());
  return client;
}

export async function connect(options: RawOptions = {}, port = warren.port) {
  return (await dial(port)).handshake(options);
}

/** A channel in confirm mode, on a connection of its own. */
export async function open(options?: RawOptions, port?: number) {
  return (await connect(options, port)).confirmChannel();
}

/** Works on one node, without the proxy. */
export async function directly<T>(node: Rabbit, work: (channel: RawChannel) => Promise<T>, vhost = "/") {
  const channel = await open({ vhost }, node.port);
  try {
    return await work(channel);
  } finally {
    await channel.client.close();
  }
}

/** A durable queue with a fresh name. */
export async function declare(channel: RawChannel, prefix: string, settings: object = {}): Promise<string> {
  return (await channel.call("queue.declare", { queue: fresh(prefix), durable: true, ...settings })).queue;
}

export async function declareFanout(channel: RawChannel, prefix: string, ...queues: string[]) {
  const exchange = fresh(prefix);
  await channel.call("exchange.declare", { exchange, type: "fanout", durable: true });
  for (const queue of queues) await channel.call("queue.bind", { queue, exchange });
  return exchange;
}

export function inspect(channel: RawChannel, queue: string) {
  return channel.call("queue.declare", { queue, passive: true });
}

/** What each running node itself says of a queue. */
export function copiesOf(queue: string, vhost?: string) {
  return Promise.all(running().map((node) => directly(node, (channel) => inspect(channel, queue), vhost)));
}

/** The messages that are ready on each running node. */
export async function depths(queue: string, vhost?: string): Promise<number[]> {
  return (await copiesOf(queue, vhost)).map(({ messageCount }) => messageCount);
}

export async function untilConsumers(queue: string, count: number) {
  await until(async () => (await copiesOf(queue)).every(({ consumerCount }) => consumerCount === count), {
    what: `${queue} has ${count} consumers on every node`,
  });
}

/** Publishes the bodies "0", "1" and so on, and waits for their confirms. */
export async function fill(channel: RawChannel, routingKey: string, count: number, options?: PublishOptions) {
  const bodies = range(count).map(String);
  for (const body of bodies) channel.publish(routingKey, body, options);
  await channel.confirmed();
  return bodies;
}

/** Puts the bodies "a0", "a1", "b0" and so on straight into these nodes' copies of a queue. */
export async function fillNodes(queue: string, count: number, some = running()) {
  const bodies = some.map((node) =>
    directly(node, async (channel) => {
      const own = range(count).map((index) => `${node.name}${index}`);
      for (const body of own) channel.publish(queue, body, { persistent: true });
      await channel.confirmed();
      return own;
    }),
  );
  return (await Promise.all(bodies)).flat();
}

/** Consumes and acks. */
export async function drain(channel: RawChannel, queue: string, settings: object = {}) {
  channel.onDelivery = (message) => channel.ack(message);
  return (await channel.call("basic.consume", { queue, ...settings })).consumerTag;
}

export function receives(channel: RawChannel, bodies: string[]) {
  const missing = new Set(bodies);
  let seen = 0;
  return channel
    .until(() => {
      while (seen < channel.deliveries.length) missing.delete(channel.deliveries[seen++].text);
      return missing.size === 0;
    }, `${bodies.length} messages`)
    .catch((cause) => {
      throw new Error(`${missing.size} did not arrive, such as ${[...missing][0]}`, { cause });
    });
}

/** Shows that a client is served: a message of its own goes there and back. */
export async function roundTrip(client: RawClient) {
  const channel = await client.confirmChannel();
  const queue = await declare(channel, "round-trip");
  await drain(channel, queue);
  await receives(channel, await fill(channel, queue, 1));
  await channel.call("queue.delete", { queue });
  await channel.close();
}

/** The names of a user's connections to a node. */
export async function linksOf(node: Rabbit, username: string): Promise<string[]> {
  const listed = await node.api<{ name: string }[]>("GET", `/connections/username/${username}`);
  return listed.map(({ name }) => name).sort();
}

/** How many AMQP connections a node has had, by its own log. */
export async function connectionsAccepted(node: Rabbit) {
  const count = async () => {
    const log = await logOf(node);
    return log.includes(marker) && log.split("accepting AMQP connection").length - 1;
  };
  // The log is written in order, but late.
  const marker = fresh("marker");
  await (await connect({ properties: { connection_name: marker } }, node.port)).close();
  return until(count);
}

export function logOf(node: Rabbit) {
  return readFile(join(node.dir, "rabbit.log"), "utf8");
}
