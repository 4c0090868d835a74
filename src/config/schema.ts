/** The config file's keys and defaults. Every message here completes the sentence "KEY takes ...". */

import { z } from "zod";
import type { Dialer } from "../certs/dialer.ts";
import { formatAddress } from "../support/address.ts";
import { isGlob } from "../support/glob.ts";
import { LOG_LEVELS } from "../support/log.ts";
import { nodeTls, tls } from "./tls.ts";
import {
  address,
  count,
  duration,
  managementUrls,
  networks,
  nodeUrls,
  scalar,
  section,
  size,
} from "./values.ts";
import type { NodeAddress } from "./values.ts";

export interface NodeConfig {
  readonly name: string;
  /** One for a single broker, several for a cluster. */
  readonly addresses: readonly NodeAddress[];
  readonly username: string;
  readonly password: string;
  readonly passwordFile?: string;
  readonly vhost: string;
  /** Base URLs, with no trailing slash. */
  readonly management: readonly string[];
  /** Its AMQP listeners take a PROXY header before anything else. */
  readonly proxyProtocol?: boolean;
  /** The login that sidecars share. */
  readonly sidecars?: Pick<NodeConfig, "username" | "password" | "vhost">;
  /** Carries `nodeTls`. The running proxy adds it. */
  readonly dialer?: Dialer;
}

function choice<const Values extends readonly string[]>(values: Values): z.ZodType<Values[number]> {
  return z.enum(values, `one of ${values.join(", ")}`);
}

const node = section({
  name: scalar("up to 64 letters, digits and . _ - @", (text) =>
    /^\w[\w.@-]{0,63}$/.test(text) ? text : undefined,
  ).describe("The node's name in logs, metrics and commands."),
  url: nodeUrls.describe("The broker, or each broker of a cluster. Its login only probes, syncs and drains."),
  passwordFile: z
    .string("a path")
    .min(1, "a path")
    .optional()
    .describe("Holds the password of the user in url. It is read again when it changes."),
  management: managementUrls
    .optional()
    .describe("The management API. By default the same host: port 15672, or HTTPS on 15671 for amqps."),
  proxyProtocol: z
    .boolean("true or false")
    .optional()
    .describe("Tells the node each client's address. The node needs proxy_protocol = true."),
  sidecars: nodeUrls
    .refine((urls) => urls.length === 1 && urls[0]!.login, "one URL, with the sidecars' user and password")
    .optional()
    .describe("The sidecars' URL. Its login and vhost are used to tell them of a broker's drain."),
}).transform(
  ({ name, url: urls, passwordFile, management, proxyProtocol, sidecars }, context): NodeConfig => {
    const login = urls.find((url) => url.login)?.login ?? { username: "guest", password: "guest" };
    const vhost = urls.find((url) => url.vhost)?.vhost ?? "/";
    const agree = urls.every(
      (url) => JSON.stringify(url.login ?? login) === JSON.stringify(login) && (url.vhost ?? vhost) === vhost,
    );
    if (!agree) {
      context.addIssue({ code: "custom", path: ["url"], message: "URLs that share one login and vhost" });
    }
    if (passwordFile !== undefined && urls.some((url) => url.login?.password)) {
      context.addIssue({
        code: "custom",
        path: ["url"],
        message: "a user and no password, as in amqp://USER@HOST, beside passwordFile",
      });
    }
    const addresses = urls.map((url) => url.address);
    return {
      name,
      addresses,
      ...login,
      vhost,
      management: management ?? addresses.map(defaultManagement),
      ...(passwordFile !== undefined && { passwordFile }),
      ...(proxyProtocol && { proxyProtocol }),
      ...(sidecars && { sidecars: { ...sidecars[0]!.login!, vhost: sidecars[0]!.vhost ?? "/" } }),
    };
  },
);

function defaultManagement({ host, tls }: NodeAddress): string {
  // A login that is protected over AMQP must not cross the same network in the clear over HTTP.
  return `${tls ? "https" : "http"}://${formatAddress({ host, port: tls ? 15671 : 15672 })}`;
}

const NODES = "a list of one or more nodes, each with a name and a url";
const nodes = z
  .array(node, NODES)
  .min(1, NODES)
  .superRefine(
    (list, context) => {
      const refuse = (path: (string | number)[], message: string): void =>
        context.addIssue({ code: "custom", path, message });
      const owners = new Map<string, number>();
      list.forEach(({ name, addresses }, index) => {
        const first = list.findIndex((other) => other.name === name);
        if (first < index) refuse([index, "name"], `a name of its own, and nodes[${first}] has this one`);
        for (const text of addresses.map(formatAddress)) {
          const owner = owners.get(text) ?? index;
          if (owner < index) refuse([index, "url"], `an address of its own, and nodes[${owner}] has ${text}`);
          owners.set(text, owner);
        }
      });
    },
    { when: ({ issues }) => issues.length === 0 },
  );

const glob = z
  .string('a shell glob in quotes, such as "jobs.*"')
  .refine(isGlob, "a shell glob whose ranges run upward, such as [a-z]")
  .optional();
const spreadRule = section({
  vhost: glob,
  exchange: glob,
  routingKey: glob,
  by: choice(["message", "routing-key", "vhost"]),
});

export const MAX_WORKERS = 64;
const workers = scalar<number | "auto">(`auto, or a whole number from 1 to ${MAX_WORKERS}`, (text) => {
  if (text === "auto") return text;
  return /^[1-9]\d?$/.test(text) && Number(text) <= MAX_WORKERS ? Number(text) : undefined;
});

const DEFAULT_LISTEN = { host: "127.0.0.1", port: 5672 };
const TOKEN = "text of at least 16 characters, with no spaces";
const USERS = "a list of user names, such as [guest], or []";

/** These may be left with nothing under them. */
export const OPTIONAL_SECTIONS = ["health", "limits", "spread"] as const;

export const configSchema = section({
  listen: address
    .optional()
    .describe("Where AMQP clients connect. By default 127.0.0.1:5672, or nowhere with tls.clientCa."),
  admin: address
    .prefault("127.0.0.1:15680")
    .describe("Where the dashboard, the API, the metrics and the health checks are served."),
  adminToken: z
    .string(TOKEN)
    .regex(/^[!-~]{16,}$/, TOKEN)
    .optional()
    .describe("Guards the dashboard and the API. Off loopback they need one."),
  managementListen: address.optional().describe("Serves RabbitMQ's own UI and API, for the whole fleet."),
  nodes: nodes.describe("The independent RabbitMQ nodes behind the proxy."),
  spread: z
    .array(spreadRule, 'a list of rules, such as [{ routingKey: "jobs.*", by: message }]')
    .default([])
    .describe("Which publishes are spread over the nodes. The first rule that matches wins."),
  balance: choice(["off", "auto"])
    .default("off")
    .describe("With auto, busy groups of queues are shared among the nodes."),
  health: section({
    downAfter: duration.prefault("2s").describe("How long a node may be silent before it is down."),
    slowAfter: duration
      .prefault("200ms")
      .describe("How much later than the home a node may answer before it is fenced and not waited for."),
    holdFor: duration.prefault("30s").describe("How long clients are kept while no node is left."),
  })
    .transform(({ downAfter, slowAfter, holdFor }) => ({
      downAfterMs: downAfter,
      slowAfterMs: slowAfter,
      holdForMs: holdFor,
    }))
    .prefault({}),
  duplicates: choice(["suppress", "deliver"])
    .default("suppress")
    .describe("Whether a message that a client has acked is kept from coming again after a failure."),
  loopbackUsers: z
    .array(z.string("a user name"), USERS)
    .optional()
    .describe("Users who may connect only from the proxy's own machine. By default guest."),
  limits: section({
    clientBytes: size.prefault("8M").describe("What is held for one client before it is slowed."),
    processBytes: size.prefault("512M").describe("The most memory for messages, over all clients."),
    messageBytes: size.prefault("128M").describe("The largest message body."),
    duplicateBytes: size
      .refine((bytes) => bytes <= 2 ** 30, "a size from 1K to 1G")
      .prefault("32M")
      .describe("What each process may use to remember acked messages."),
    connections: count.prefault(10_000).describe("The most clients at one time."),
    connectionsPerSecond: count.optional().describe("The most new clients in a second."),
  })
    .prefault({})
    .describe("Limits on memory and connections."),
  workers: workers.prefault(1).describe("The processes that carry traffic. auto is one for each core."),
  upgradeTimeout: duration
    .optional()
    .describe("How long clients may stay with the old code after an upgrade. For ever by default."),
  shutdownTimeout: duration.prefault("10s").describe("The time from SIGTERM to exit, at most."),
  proxyProtocol: section({
    from: networks.describe("The balancers whose connections start with a PROXY header."),
  }).optional(),
  tls: tls.optional().describe("The listener for AMQPS clients."),
  nodeTls: nodeTls.optional().describe("The CA and certificate for amqps:// and https:// nodes."),
  logLevel: choice(LOG_LEVELS).default("info").describe("The least severe lines that are logged."),
}).transform(({ shutdownTimeout, loopbackUsers, upgradeTimeout, ...rest }, context) => {
  const isSecure = (entry: NodeConfig): boolean =>
    entry.addresses.some((one) => one.tls) || entry.management.some((url) => url.startsWith("https:"));
  if (rest.nodeTls && !rest.nodes.some(isSecure)) {
    context.addIssue({
      code: "custom",
      path: ["nodeTls"],
      message: "effect only on amqps:// and https:// URLs, and no node has one",
    });
  }
  // A port that nobody asked for must not be a way round the certificates.
  const listen = rest.listen ?? (rest.tls?.clientCa === undefined ? DEFAULT_LISTEN : undefined);
  return {
    ...rest,
    listen,
    loopbackUsers: loopbackUsers ?? ["guest"],
    ...(loopbackUsers && { listsLoopbackUsers: true }),
    shutdownTimeoutMs: shutdownTimeout,
    upgradeTimeoutMs: upgradeTimeout,
  };
});

export type Config = Readonly<z.output<typeof configSchema> & { isSidecar?: true }>;
