/** Tries one node as the proxy would use it. */

import { once } from "node:events";
import { passiveDeclare } from "../amqp/passive.ts";
import { findField } from "../amqp/tables.ts";
import type { NodeAddress, NodeConfig } from "../config/config.ts";
import { PEER_QUEUE_PREFIX, RECORD_NAME } from "../fleet/own.ts";
import { type ByteChannel, ChannelClosed, LoginRefused, withChannel } from "../fleet/rabbit/byte-channel.ts";
import { connectSocket, grantAdvice, shellWord } from "../fleet/rabbit/connect.ts";
import { itemKey, type Snapshot } from "../fleet/definitions/definitions.ts";
import { type QueueDepth, readDepths } from "../fleet/rabbit/depths.ts";
import { Management, ManagementError } from "../fleet/rabbit/management.ts";
import type { Outsider } from "../fleet/outsider-text.ts";
import { readOutsiders } from "../fleet/rabbit/outsiders.ts";
import { Reader } from "../fleet/definitions/reader.ts";
import { SYSTEM } from "../fleet/rabbit/system.ts";
import { type Found, parseRecord } from "../fleet/state/record.ts";
import { formatAddress } from "../support/address.ts";
import { codeOf, messageOf } from "../support/errors.ts";
import { isLoopback } from "../support/loopback.ts";
import { Report } from "./finding.ts";

const TIMEOUT_MS = 5000;
const QUICK = { timeoutMs: TIMEOUT_MS };
const OLDEST_TESTED = "3.10";
const MEMBERS = "/nodes?columns=name,applications,enabled_plugins";

const SOCKET_ADVICE: Readonly<Record<string, string>> = {
  ECONNREFUSED: "refuses connections: start RabbitMQ, or correct the port in the node's url",
  ENOTFOUND: "does not resolve: correct the host in the node's url",
  EAI_AGAIN: "does not resolve: correct the host in the node's url, or this machine's DNS",
  ABORT_ERR: `does not answer in ${TIMEOUT_MS / 1000} s: check the host, and any firewall on the way`,
  ERR_SSL_WRONG_VERSION_NUMBER: "does not speak TLS: use amqp://, or the node's TLS port",
};

/** What the management API showed. */
export interface Contents {
  /** Equal for the brokers of one cluster. */
  readonly cluster: string;
  readonly clusterName: string;
  readonly brokerCount: number;
  readonly login: string;
  readonly exchangeTypes: readonly string[];
  /** Undefined if the node does not say. */
  readonly plugins: readonly string[] | undefined;
  /** The keys of the queues that have an exclusive consumer now. */
  readonly exclusivelyConsumed: ReadonlySet<string>;
  readonly found: Found;
  readonly snapshot: Snapshot;
  readonly depths: readonly QueueDepth[];
  readonly outsiders: readonly Outsider[];
}

export interface CheckedNode {
  readonly config: NodeConfig;
  readonly report: Report;
  readonly version: string | undefined;
  readonly contents: Contents | undefined;
}

interface Greeting {
  readonly version: string;
  readonly cluster_name: string | undefined;
}

interface BrokerOverview {
  readonly cluster_name: string;
  readonly exchange_types: readonly { readonly name: string }[];
}

interface ClusterMember {
  readonly name: string;
  readonly applications?: readonly { readonly name: string }[];
  readonly enabled_plugins?: readonly string[];
}

export async function checkNode(config: NodeConfig, isLone: boolean): Promise<CheckedNode> {
  const report = new Report(`node ${config.name}`);
  const greetings: Greeting[] = [];
  for (const address of config.addresses) {
    const greeting =
      (await checkPort(config, address, report)) && (await checkLogin(config, address, report));
    if (greeting) greetings.push(greeting);
  }
  const version = greetings[0]?.version;
  if (version !== undefined && version.localeCompare(OLDEST_TESTED, "en", { numeric: true }) < 0) {
    report.add(
      "warning",
      `Warren is not tested with RabbitMQ ${version}: upgrade to ${OLDEST_TESTED} or later`,
    );
  }

  let contents: Contents | undefined;
  for (const url of config.management) {
    const management = new Management(SYSTEM, { ...config, management: [url] });
    try {
      const overview = await checkManagement(config, management, greetings, report);
      contents ??= await checkContents(config, management, overview, report);
    } catch (error) {
      if (!(error instanceof ManagementError)) throw error;
      // One node alone is served without its management API. Only its queues go unseen.
      report.add(isLone ? "warning" : "problem", error.message);
    } finally {
      management.close();
    }
  }
  return { config, report, version, contents };
}

async function checkPort(config: NodeConfig, address: NodeAddress, report: Report): Promise<boolean> {
  const socket = connectSocket(config, address).on("error", () => {});
  try {
    await once(socket, address.tls ? "secureConnect" : "connect", {
      signal: AbortSignal.timeout(TIMEOUT_MS),
    });
    return true;
  } catch (error) {
    const other = address.tls
      ? "check that nodeTls has the node's CA, and the url a name on its certificate"
      : "check the node's url";
    const advice = SOCKET_ADVICE[codeOf(error) ?? ""] ?? `cannot be reached (${messageOf(error)}): ${other}`;
    report.add("problem", `${formatAddress(address)} ${advice}`);
    return false;
  } finally {
    socket.destroy();
  }
}

async function checkLogin(
  node: NodeConfig,
  address: NodeAddress,
  report: Report,
): Promise<Greeting | undefined> {
  const where = formatAddress(address);
  try {
    return await withChannel(
      { host: SYSTEM, node, address },
      { purpose: "check", ...QUICK },
      async (channel) => {
        const property = (name: string): string | undefined =>
          findField(channel.serverProperties, name)?.value.toString();
        const greeting = { version: property("version") ?? "", cluster_name: property("cluster_name") };
        report.add("ok", `${where} is RabbitMQ ${greeting.version}, and lets "${node.username}" in`);
        if (address === node.addresses[0]) await checkPeers(node, channel, report);
        return greeting;
      },
    );
  } catch (error) {
    const advice =
      (error instanceof LoginRefused ? error.message : undefined) ??
      `does not complete an AMQP handshake (${messageOf(error)}): check that it is the node's ` +
        `${address.tls ? "AMQPS port, and whether it needs nodeTls.cert" : "plain AMQP port"}`;
    const isFarGuest = node.username === "guest" && !isLoopback(address.host);
    report.add(
      "problem",
      `${where} ${advice}`,
      isFarGuest ? ["RabbitMQ lets guest in only from its own machine"] : [],
    );
    return undefined;
  }
}

async function checkPeers(node: NodeConfig, channel: ByteChannel, report: Report): Promise<void> {
  const declare = {
    ...passiveDeclare(`${PEER_QUEUE_PREFIX}check-${SYSTEM.randomId()}`),
    passive: false,
    exclusive: true,
  };
  if (!((await channel.attempt(declare, "queue.declare-ok")) instanceof ChannelClosed)) return;
  report.add(
    "warning",
    `"${node.username}" may not declare queues, so proxies cannot meet on it: ${grantAdvice(node, node.vhost)}`,
    [
      "without peers, each proxy's status shows only itself, and suppresses only the duplicates that it saw itself",
      "with several nodes, one that has missed a change cannot be caught up",
    ],
  );
}

async function checkManagement(
  { username }: NodeConfig,
  management: Management,
  greetings: readonly Greeting[],
  report: Report,
): Promise<BrokerOverview> {
  const { url } = management;
  const user = await management.get<{ tags?: string | string[] }>("/whoami", QUICK);
  if (user?.tags === undefined) {
    throw new ManagementError(`${url} is not RabbitMQ's management API: correct the node's management URL`);
  }
  if (!String(user.tags).split(",").includes("administrator")) {
    throw new ManagementError(
      `user "${username}" is not an administrator: run rabbitmqctl set_user_tags ${shellWord(username)} administrator`,
    );
  }
  const overview = (await management.get<BrokerOverview>("/overview", QUICK))!;
  // Unless cluster_name is set, each broker of a cluster gives its own name, with its host's in another form.
  const brokers = await management.list<{ name: string }>("/nodes?columns=name", QUICK);
  const isBroker = (name: string): boolean =>
    brokers.length > 1 && brokers.some((broker) => isSameBroker(broker.name, name));
  const stranger = greetings.find(
    ({ cluster_name: name }) => name && name !== overview.cluster_name && !isBroker(name),
  );
  if (stranger) {
    throw new ManagementError(
      `${url} belongs to ${overview.cluster_name}, and the node's url to ${stranger.cluster_name}: ` +
        "make both name the same broker or cluster",
    );
  }
  report.add("ok", `${url} is its management API, and "${username}" an administrator`);
  return overview;
}

function isSameBroker(erlangName: string, greeted: string): boolean {
  const [[name, host], [otherName, otherHost]] = [erlangName.split(/[@.]/), greeted.split(/[@.]/)];
  return name === otherName && (host === otherHost || host === "localhost");
}

async function checkContents(
  config: NodeConfig,
  management: Management,
  overview: BrokerOverview,
  report: Report,
): Promise<Contents> {
  await management.get("/health/checks/alarms", QUICK).catch((error: unknown) => {
    if (!(error instanceof ManagementError) || error.status !== 503) throw error;
    report.add(
      "warning",
      "a memory or disk alarm blocks its publishers: free memory or disk, or raise the limit",
    );
  });
  const parameter = async (name: string): Promise<unknown> =>
    (await management.get<{ value: unknown }>(`/global-parameters/${name}`, QUICK))?.value;
  const members = await management.list<ClusterMember>(MEMBERS, QUICK);
  const brokers = members.map(({ name }) => name);
  const snapshot = await Reader.once(SYSTEM.clock, management);
  checkPermissions(config, snapshot, report);
  return {
    cluster: JSON.stringify([await parameter("internal_cluster_id"), brokers.sort()]),
    clusterName: overview.cluster_name,
    brokerCount: brokers.length,
    login: config.username,
    exchangeTypes: overview.exchange_types.map(({ name }) => name),
    plugins: pluginsOf(members),
    exclusivelyConsumed: await exclusivelyConsumed(management),
    found: parseRecord(await parameter(RECORD_NAME), brokers),
    snapshot,
    depths: await readDepths(management),
    outsiders: (await readOutsiders(management)).rows,
  };
}

/** What runs is listed up to 5 s late after a start, and what is enabled is listed without its dependencies. */
function pluginsOf(members: readonly ClusterMember[]): string[] | undefined {
  const plugins = members.flatMap(({ applications = [], enabled_plugins: enabled = [] }) => [
    ...applications.map(({ name }) => name),
    ...enabled,
  ]);
  return plugins.length > 0 ? plugins : undefined;
}

/** A node whose statistics are off refuses to list its consumers. */
async function exclusivelyConsumed(management: Management): Promise<Set<string>> {
  type Consumer = { exclusive: boolean; queue: { vhost: string; name: string } };
  const consumers = await management
    .list<Consumer>("/consumers?columns=exclusive,queue")
    .catch((error: unknown) => {
      if (!(error instanceof ManagementError)) throw error;
      return [];
    });
  return new Set(
    consumers.flatMap(({ exclusive, queue }) => (exclusive ? [itemKey(queue.vhost, queue.name)] : [])),
  );
}

/** Sync and drains touch the queues of every vhost. */
function checkPermissions(config: NodeConfig, { vhosts, permissions }: Snapshot, report: Report): void {
  const open = new Set<string>();
  for (const { row } of permissions.values()) {
    const isFull = ["configure", "write", "read"].every((key) => /^\^?\.[*+]\$?$/.test(String(row[key])));
    if (row.user === config.username && isFull) open.add(row.vhost);
  }
  const closed = [...vhosts.values()].map(({ row }) => row.name).filter((name) => !open.has(name));
  if (closed.length === 0)
    return report.add("ok", `"${config.username}" has full permissions on every vhost`);
  report.add(
    "warning",
    `"${config.username}" lacks permissions that sync and drains need: grant them`,
    closed.map((vhost) => grantAdvice(config, vhost)),
  );
}
