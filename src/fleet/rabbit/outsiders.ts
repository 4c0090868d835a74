/** A node's outsiders: the connections on which no proxy speaks AMQP 0-9-1. RabbitMQ lists each up to 5 s late. */

import { LINK_PROPERTY, type QueueName } from "../../core/layout.ts";
import type { Clock } from "../host.ts";
import { INTERNAL, type Outsider } from "../outsider-text.ts";
import type { Management } from "./management.ts";

/** How old the list may be that a move acts on. */
export const LIST_FRESH_MS = 2000;

const CONNECTIONS = "/connections?columns=name,vhost,user,protocol,peer_host,client_properties";
const CONSUMERS = "/consumers?columns=queue,channel_details.connection_name";
const CHANNELS = "/channels?columns=connection_details.name,message_stats.publish";
const PARAMETERS = "/parameters?columns=component,name,value.src-delete-after";
const VISITS =
  "/queues?columns=vhost,name,message_stats.publish,message_stats.get_empty,message_stats.deliver_get";

export interface Outsiders {
  readonly rows: readonly Outsider[];
  /** The queues that the broker's own shovels consume, if Warren copies or moves those. */
  readonly shovelled: readonly QueueName[];
  /** The names of those that are connected to it. */
  readonly shovels: readonly string[];
}

interface Connection {
  readonly name: string;
  readonly vhost?: string;
  readonly user: string;
  /** Absent on a node whose statistics are off, which does not say whose a connection is. */
  readonly protocol?: string;
  readonly peer_host?: string;
  readonly client_properties?: Readonly<Record<string, unknown>> & { readonly connection_name?: string };
}

interface Consumer {
  readonly queue: QueueName;
  readonly channel_details?: { readonly connection_name?: string };
}

interface Parameter {
  readonly component: string;
  readonly name: string;
  readonly value?: { readonly "src-delete-after"?: unknown };
}

interface Counted {
  readonly message_stats?: {
    readonly publish?: number;
    readonly get_empty?: number;
    readonly deliver_get?: number;
  };
}

const NONE: Outsiders = { rows: [], shovelled: [], shovels: [] };

export async function readOutsiders(management: Management): Promise<Outsiders> {
  const others = (await management.list<Connection>(CONNECTIONS)).filter(
    ({ vhost, protocol, client_properties: properties = {} }) =>
      vhost !== undefined && protocol && !properties[LINK_PROPERTY] && properties["product"] !== "Warren",
  );
  if (others.length === 0) return NONE;
  const [consumers, channels, parameters] = await Promise.all([
    management.list<Consumer>(CONSUMERS),
    management.list<Counted & { connection_details?: { name?: string } }>(CHANNELS),
    management.list<Parameter>(PARAMETERS),
  ]);
  const managed = new Set(
    parameters.flatMap(({ component, name, value }) =>
      component === "shovel" && typeof value?.["src-delete-after"] !== "number" ? [`Shovel ${name}`] : [],
    ),
  );
  const shovels = others.flatMap(({ protocol, client_properties: { connection_name: name = "" } = {} }) =>
    protocol === INTERNAL && name.startsWith("Shovel ") ? [name.slice("Shovel ".length)] : [],
  );
  const publishing = new Set(
    channels.flatMap((each) => (each.message_stats?.publish ? [each.connection_details?.name] : [])),
  );
  const consumed = new Map<string | undefined, QueueName[]>();
  for (const { queue, channel_details: { connection_name: name } = {} } of consumers)
    (consumed.get(name) ?? consumed.set(name, []).get(name)!).push(queue);

  const rows = new Map<string, Outsider>();
  const shovelled: QueueName[] = [];
  for (const {
    name,
    vhost = "",
    protocol = "",
    user,
    peer_host: host = "",
    client_properties: properties,
  } of others) {
    // RabbitMQ 4 does not say which connection an AMQP 1.0 consumer is on.
    const own = consumed.get(protocol === "AMQP 1-0" ? undefined : name) ?? [];
    const queues = own.filter((queue) => queue.vhost === vhost);
    const link = protocol === INTERNAL ? (properties?.connection_name ?? "plugin") : undefined;
    // Federation's own end only publishes, and moves as a feed. A shovel from a config file, or one that counts its messages, stays where it is.
    if (link !== undefined && (managed.has(link) || (queues.length === 0 && !link.startsWith("Shovel ")))) {
      shovelled.push(...queues);
      continue;
    }
    const address = link ?? host;
    const key = JSON.stringify([vhost, protocol, user, address]);
    const before = rows.get(key);
    rows.set(key, {
      vhost,
      protocol,
      user,
      address,
      connections: (before?.connections ?? 0) + 1,
      queues: [...new Set([...(before?.queues ?? []), ...queues.map((queue) => queue.name)])],
      publishes: before?.publishes === true || publishing.has(name),
    });
  }
  return { rows: [...rows.keys()].sort().map((key) => rows.get(key)!), shovelled, shovels };
}

/**
 * How often each queue has been used, also over connections that were too brief to be listed. RabbitMQ counts no
 * publish over MQTT or its own AMQP 1.0, so only their deliveries show those.
 */
export async function readVisits(management: Management): Promise<(QueueName & { count: number })[]> {
  const queues = await management.list<QueueName & Counted>(VISITS);
  return queues.map(
    ({
      vhost,
      name,
      message_stats: { publish = 0, get_empty: polls = 0, deliver_get: deliveries = 0 } = {},
    }) => ({
      vhost,
      name,
      count: publish + polls + deliveries,
    }),
  );
}

/** One node's list, which callers share. */
export class OutsiderList {
  last = NONE;
  readonly #onRead: () => void;
  readonly #clock: Clock;
  readonly #management: () => Management;
  #latest: { beganAtMs: number; list: Promise<Outsiders> } | undefined;

  constructor(clock: Clock, management: () => Management, onRead: () => void) {
    this.#onRead = onRead;
    this.#clock = clock;
    this.#management = management;
  }

  /** From a read that is at most this old. */
  read(ageMs: number): Promise<Outsiders> {
    const nowMs = this.#clock.nowMs();
    if (!this.#latest || nowMs - this.#latest.beganAtMs > ageMs) {
      const list = readOutsiders(this.#management()).then((found) => {
        this.last = found;
        this.#onRead();
        return found;
      });
      this.#latest = { beganAtMs: nowMs, list };
    }
    return this.#latest.list;
  }
}
