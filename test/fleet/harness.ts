import { readFileSync } from "node:fs";
import { type ChannelModel, type ConfirmChannel, connect } from "amqplib";
import { parseConfig } from "../../src/config/config.ts";
import type { FleetView } from "../../src/core/fleet-view.ts";
import { LINK_PROPERTY, type Steering } from "../../src/core/layout.ts";
import { Fleet } from "../../src/fleet/fleet.ts";
import { SYSTEM } from "../../src/fleet/rabbit/system.ts";
import type { Traffic } from "../../src/fleet/traffic.ts";
import { Rabbit } from "../../src/dev/rabbit.ts";
import { createLog } from "../../src/support/log.ts";
import { ADMIN, nodeEntry, startWarren, until, type Warren } from "../support/index.ts";
import { Ledger } from "./ledger.ts";
import { Relay } from "./relay.ts";

const log = createLog({ level: process.env.WARREN_TEST_LOG ? "info" : "silent" });
const endings: (() => unknown)[] = [];

const NO_CLIENTS: Steering = {
  setLayout: () => {},
  watchPublishes: () => () => true,
  watchDeliveries: () => () => [],
  isShutTight: () => true,
  hasLooseConsumers: () => false,
  isConsumed: () => false,
  isHeldBack: () => false,
  takeLoad: () => [],
};

export function afterTest(task: () => unknown) {
  endings.push(task);
}

/** Ends what one test started, so that the next can have the same nodes. */
export async function endTest() {
  for (let task = endings.pop(); task; task = endings.pop()) await task();
}

export function nodeConfigs(nodes: (Rabbit | object)[]) {
  return parseConfig({ nodes: nodes.map((node) => (node instanceof Rabbit ? nodeEntry(node) : node)) }).nodes;
}

/** A fleet in this process and without clients, which keeps every view it gives the core. */
export async function startFleet(nodes: (Rabbit | object)[], traffic: Partial<Traffic> = {}) {
  const views: FleetView[] = [];
  // A loaded machine must not make a node seem silent.
  const health = { downAfterMs: 10_000, slowAfterMs: 10_000, holdForMs: 30_000 };
  const fleet = new Fleet({
    host: SYSTEM,
    nodes: nodeConfigs(nodes),
    health,
    log,
    traffic: {
      steering: NO_CLIENTS,
      setFleet: (view) => void views.push(view),
      setTopology: () => {},
      attached: async () => {},
      setDialect() {},
      setConsumedOutside() {},
      refusalBy: () => undefined,
      setLease: () => {},
      wakeClients: () => {},
      reaches: () => true,
      owesRemoval: () => false,
      purged: () => {},
      obeyDrain: () => {},
      unconfirmed: () => 0,
      streams: { set() {}, defaultNode: () => undefined, declared() {} },
      ...traffic,
    },
  });
  afterTest(() => fleet.stop());
  await fleet.start();
  const node = (name: string) => fleet.nodes().find((other) => other.name === name)!;
  const when = (condition: () => unknown) =>
    until(condition).catch((cause) => {
      const states = fleet.nodes().map(({ name, state, reason }) => `${name} is ${state}: ${reason}`);
      throw new Error([cause.message, fleet.reason(), ...states].join("\n"), { cause });
    });
  return Object.assign(fleet, {
    views,
    node,
    when,
    home: () => views.at(-1)!.home,
    state: (name: string, state: string) => when(() => node(name).state === state),
    says: (name: string, reason: RegExp) => when(() => reason.test(node(name).reason)),
    allUp: () => when(() => fleet.nodes().every(({ state }) => state === "up")),
    reload: (list: (Rabbit | object)[]) => fleet.reconfigure(nodeConfigs(list), health),
    /** Resolves once every node has been compared with the home as it is now. */
    synced: async () => (await fleet.edit({ method: "PUT", segments: [] })).finish(true),
  });
}

export async function startProxy(...args: Parameters<typeof startWarren>) {
  const warren = await startWarren(...args);
  afterTest(() => warren.kill());
  return warren;
}

export function newLedger() {
  const ledger = new Ledger();
  afterTest(() => ledger.close());
  return ledger;
}

export async function homeOf(warren: Warren) {
  return (await warren.nodes()).find((node) => node.home)?.name;
}

/** Straight to a node, it stands for a proxy's link: no drain waits for it. */
export async function open(url: string): Promise<{ connection: ChannelModel; channel: ConfirmChannel }> {
  const connection = (await connect(url, { noDelay: true, clientProperties: { [LINK_PROPERTY]: true } })).on(
    "error",
    () => {},
  );
  afterTest(() => connection.close().catch(() => {}));
  return { connection, channel: (await connection.createConfirmChannel()).on("error", () => {}) };
}

export async function fill(channel: ConfirmChannel, queue: string, count: number) {
  for (let index = 0; index < count; index++)
    channel.sendToQueue(queue, Buffer.from(String(index)), { persistent: true });
  await channel.waitForConfirms();
}

export async function addUser(node: Rabbit, name: string, password: string) {
  await node.api("PUT", `/users/${name}`, { password, tags: "" });
  await node.api("PUT", `/permissions/%2F/${name}`, { configure: ".*", write: ".*", read: ".*" });
}

export async function canLogIn(port: number, username: string, password: string) {
  try {
    const connection = await connect(
      { hostname: "127.0.0.1", port, username, password },
      { timeout: 30_000 },
    );
    await connection
      .on("error", () => {})
      .close()
      .catch(() => {});
    return true;
  } catch {
    return false;
  }
}

export async function names(node: Rabbit, list: string) {
  return (await node.api<{ name: string }[]>("GET", `${list}?disable_stats=true`))
    .map(({ name }) => name)
    .filter((name) => !name.startsWith("warren.peer") && name !== "warren.lock")
    .sort();
}

export async function recordOn(node: Rabbit) {
  return (await node.api<any[]>("GET", "/global-parameters")).find(({ name }) => name === "warren")?.value;
}

/** Gives the nodes the global parameters that an earlier release left on nodes of these names. */
export async function storeFixture(name: string, nodes: Record<string, Rabbit>) {
  const stored = JSON.parse(readFileSync(new URL(`fixtures/${name}.json`, import.meta.url), "utf8"));
  for (const [key, node] of Object.entries(nodes))
    for (const { name: parameter, value } of stored[key])
      await node.api("PUT", `/global-parameters/${parameter}`, { value });
}

/** RabbitMQ's own export, in order, less what is each node's own. It shares no code with sync. */
export async function definitions(node: Rabbit) {
  const { global_parameters, users, ...rest } = await node.api<Record<string, any>>("GET", "/definitions");
  const lists = {
    ...rest,
    exchanges: rest.exchanges.filter(({ name }) => name !== "warren.peers"),
    bindings: rest.bindings.filter(({ source }) => source !== "warren.peers"),
    users: users.filter(({ name }) => name !== ADMIN.username),
    global_parameters: global_parameters.filter(
      ({ name }) => !/^(warren(\.shared\..*)?|internal_cluster_id|cluster_name|cluster_tags)$/.test(name),
    ),
  };
  const text = (row: object) => JSON.stringify(Object.entries(row).sort(([x], [y]) => (x < y ? -1 : 1)));
  const sorted = (list: object[]) => list.toSorted((x, y) => (text(x) < text(y) ? -1 : 1));
  return Object.fromEntries(
    Object.entries(lists).flatMap(([kind, list]) => (Array.isArray(list) ? [[kind, sorted(list)]] : [])),
  );
}

/** Makes the node as a new one, without the seconds that a boot takes. */
export async function reset(node: Rabbit) {
  node.thaw();
  await node.start();
  const found = await node.api<Record<string, any[]>>("GET", "/definitions");
  const remove = (...parts: string[]) => node.api("DELETE", `/${parts.map(encodeURIComponent).join("/")}`);
  const own = (kind: string) => found[kind].filter(({ vhost }) => vhost === "/");
  for (const { name } of found.vhosts) if (name !== "/") await remove("vhosts", name);
  for (const { name } of found.users)
    if (name !== "guest" && name !== ADMIN.username) await remove("users", name);
  for (const { name } of found.global_parameters)
    if (name !== "internal_cluster_id") await remove("global-parameters", name);
  for (const { name } of own("policies")) await remove("policies", "/", name);
  for (const { component, name } of own("parameters")) await remove("parameters", component, "/", name);
  const connection = await connect(node.url, { noDelay: true });
  const channel = await connection.createChannel();
  for (const { name } of own("queues")) await channel.deleteQueue(name);
  for (const { name } of own("exchanges")) await channel.deleteExchange(name);
  await connection.close();
}

/** A fleet of two that is up, with a relay in front of each node. */
export async function startPair(a: Rabbit, b: Rabbit) {
  const [toA, toB] = [await Relay.to(a), await Relay.to(b)];
  const fleet = await startFleet([toA.entry, toB.entry]);
  await fleet.allUp();
  await until(async () => (await recordOn(b)).nodes.every((node) => !node.stale.set));
  return { fleet, toA, toB };
}
