/** The kinds of thing that sync copies: how each is listed, named, compared and deleted. Pure. */

import { isOwnExchange, isOwnParameter, isOwnQueue } from "../own.ts";
import type { Broker } from "../../translation/dialect.ts";
import { type Queue, restoreQueue } from "../../translation/queues.ts";
import { path, unquoteLongIntegers } from "../rabbit/management.ts";

/** In the order in which they depend on each other. Each is also its list's name in an import. */
export const KINDS = [
  "vhosts",
  "users",
  "permissions",
  "topic_permissions",
  "global_parameters",
  "parameters",
  "policies",
  "exchanges",
  "queues",
  "bindings",
] as const;
export type Kind = (typeof KINDS)[number];

/** One object from the management API. Each kind has only some of these fields. */
export interface Row {
  readonly name: string;
  readonly vhost: string;
  readonly user: string;
  readonly exchange: string;
  readonly component: string;
  readonly source: string;
  readonly destination: string;
  readonly destination_type: string;
  readonly routing_key: string;
  readonly properties_key: string;
  readonly type: string;
  readonly arguments: Readonly<Record<string, unknown>>;
  readonly [field: string]: unknown;
}

export interface Item {
  readonly kind: Kind;
  readonly key: string;
  /** Equal on two nodes exactly when they need no sync. */
  readonly content: string;
  readonly row: Row;
}

export type Items = ReadonlyMap<string, Item>;
export type Snapshot = Readonly<Record<Kind, Items>> & { readonly broker?: Broker };

/** A lasting difference between a node and the home. */
export interface Drift {
  readonly what: string;
  /**
   * `differs`: the node cannot stand in for the home. `awaited`: it can, but a client's own queue is not on
   * it. `settling`: an empty queue is about to go. `kept`: it changes nothing for clients.
   */
  readonly effect: "differs" | "awaited" | "settling" | "kept";
  /** Clients' logins could be refused over it. */
  readonly access: boolean;
}

interface Shape {
  readonly list: string;
  readonly key: (row: Row) => unknown[];
  readonly content: (row: Row) => unknown;
  /** Where it is deleted. */
  readonly path: (row: Row) => string;
  /** A cheap read that includes it. By default the whole list. */
  readonly reread?: (row: Row) => string;
  readonly label: (row: Row) => string;
  readonly skip?: (row: Row) => boolean;
}

const NODE_OWN_PARAMETERS = new Set([
  "internal_cluster_id",
  "cluster_name",
  "cluster_tags",
  "imported_definition_hash",
]);

/** Amazon MQ puts these on each of its brokers, in that broker's own form, and lets nobody change them. */
const isProviders = (name: string): boolean =>
  name === "default_operator_policy_AWS_managed" || name.endsWith("-AWS-OWNED-DO-NOT-DELETE");

const quote = (text: string): string => JSON.stringify(text);
const inVhost = (what: string, row: Row): string => `${what} in vhost ${quote(row.vhost)}`;
const bindingsPath = (row: Row): string =>
  path`/bindings/${row.vhost}/e/${row.source}/${row.destination_type[0]!}/${row.destination}`;

export const SHAPES: Readonly<Record<Kind, Shape>> = {
  vhosts: {
    list: "/vhosts?disable_stats=true",
    key: (row) => [row.name],
    content: (row) => defaultTypeOf(row) ?? "classic",
    path: (row) => path`/vhosts/${row.name}`,
    label: (row) => `vhost ${quote(row.name)}`,
  },
  users: {
    list: "/users",
    key: (row) => [row.name],
    content: (row) => [
      row["password_hash"],
      row["password_hash"] && row["hashing_algorithm"],
      tagsOf(row),
      limitsOf(row),
    ],
    path: (row) => path`/users/${row.name}`,
    label: (row) => `user ${quote(row.name)}`,
    skip: (row) => isProviders(row.name),
  },
  permissions: {
    list: "/permissions",
    key: (row) => [row.vhost, row.user],
    content: (row) => pick(row, "configure", "write", "read"),
    path: (row) => path`/permissions/${row.vhost}/${row.user}`,
    label: (row) => inVhost(`permissions of ${quote(row.user)}`, row),
    skip: (row) => isProviders(row.user),
  },
  topic_permissions: {
    list: "/topic-permissions",
    key: (row) => [row.vhost, row.user, row.exchange],
    content: (row) => pick(row, "write", "read"),
    path: (row) => path`/topic-permissions/${row.vhost}/${row.user}/${row.exchange}`,
    label: (row) => inVhost(`topic permissions of ${quote(row.user)} on ${quote(row.exchange)}`, row),
  },
  global_parameters: {
    list: "/global-parameters",
    key: (row) => [row.name],
    content: (row) => row["value"],
    path: (row) => path`/global-parameters/${row.name}`,
    label: (row) => `global parameter ${quote(row.name)}`,
    skip: (row) => NODE_OWN_PARAMETERS.has(row.name) || isOwnParameter(row.name),
  },
  parameters: {
    list: "/parameters",
    key: (row) => [row.vhost, row.component, row.name],
    content: (row) => row["value"],
    path: (row) => path`/parameters/${row.component}/${row.vhost}/${row.name}`,
    label: (row) => inVhost(`${row.component} parameter ${quote(row.name)}`, row),
    // RabbitMQ 3 keeps a note of its own here while it deletes an exchange.
    skip: ({ component, name, value }) =>
      component === "exchange-delete-in-progress" ||
      (component === "operator_policy" && isProviders(name)) ||
      (component === "shovel" && endsByItself(value)),
  },
  policies: {
    list: "/policies",
    key: (row) => [row.vhost, row.name],
    content: (row) => pick(row, "pattern", "apply-to", "priority", "definition"),
    path: (row) => path`/policies/${row.vhost}/${row.name}`,
    label: (row) => inVhost(`policy ${quote(row.name)}`, row),
    skip: (row) => isProviders(row.name),
  },
  exchanges: {
    list: "/exchanges?disable_stats=true",
    key: (row) => [row.vhost, row.name],
    content: (row) => pick(row, "type", "durable", "auto_delete", "internal", "arguments"),
    path: (row) => path`/exchanges/${row.vhost}/${row.name}`,
    reread: (row) => path`/exchanges/${row.vhost}/${row.name}?disable_stats=true`,
    label: (row) => inVhost(`exchange ${quote(row.name)}`, row),
    skip: ({ name }) => name === "" || name.startsWith("amq.") || isOwnExchange(name),
  },
  queues: {
    list: "/queues?disable_stats=true",
    key: (row) => [row.vhost, row.name],
    content: (row) => {
      if (row["exclusive"] === true) return "exclusive";
      // Newer brokers add x-queue-type to every queue, and older ones only keep what the client gave.
      const declared = restoreQueue(queueIn(row), row.type);
      const { "x-queue-type": type, ...rest } = declared.arguments;
      return { type, durable: declared.durable, auto_delete: declared.autoDelete, arguments: rest };
    },
    path: (row) => path`/queues/${row.vhost}/${row.name}`,
    reread: (row) => path`/queues/${row.vhost}/${row.name}?disable_stats=true`,
    label: (row) => inVhost(`${row["exclusive"] === true ? "exclusive " : ""}queue ${quote(row.name)}`, row),
    skip: ({ name }) => isOwnQueue(name),
  },
  bindings: {
    list: "/bindings",
    key: (row) => [
      row.vhost,
      row.source,
      row.destination_type,
      row.destination,
      row.routing_key,
      row.arguments,
      // Only this shows the types of the arguments.
      Object.keys(row.arguments).length > 0 && row.properties_key,
    ],
    content: () => null,
    path: (row) => bindingsPath(row) + path`/${row.properties_key}`,
    reread: bindingsPath,
    label: (row) =>
      inVhost(
        `binding from ${quote(row.source)} to ${row.destination_type} ${quote(row.destination)} ` +
          `with key ${quote(row.routing_key)}`,
        row,
      ),
    skip: ({ source, destination, destination_type: type }) =>
      source === "" || isOwnExchange(source) || (type === "queue" && isOwnQueue(destination)),
  },
};

export function toItem(kind: Kind, row: Row): Item | undefined {
  const shape = SHAPES[kind];
  if (shape.skip?.(row)) return undefined;
  return { kind, key: canonical(shape.key(row)), content: canonical(shape.content(row)), row };
}

export function itemsIn(items: Items, vhost: string): Item[] {
  return [...items.values()].filter(({ row }) => row.vhost === vhost);
}

/** The key of a vhost or a user, from its name, or of a queue or an exchange, from its vhost and name. */
export function itemKey(...names: string[]): string {
  return JSON.stringify(names);
}

export function queueIn(row: Row): Queue {
  const { vhost, name, durable, exclusive, auto_delete: autoDelete } = row;
  const flags = { durable: durable === true, exclusive: exclusive === true, autoDelete: autoDelete === true };
  return { vhost, name, ...flags, arguments: row.arguments };
}

/** Whether a shovel only moves what a queue of its own broker holds. Each node's ends by itself. */
export function movesMessages(shovel: unknown): boolean {
  return endOf(shovel) === "queue-length" && namesNoHost(shovel, "src-uri");
}

/** Such a shovel deletes itself, so sync would start it again and again. */
function endsByItself(shovel: unknown): boolean {
  return (endOf(shovel) ?? "never") !== "never" && namesNoHost(shovel, "src-uri");
}

function endOf(shovel: unknown): unknown {
  const { "src-delete-after": end, "delete-after": formerEnd } = Object(shovel) as Row;
  return end ?? formerEnd;
}

/** Whether the URI under this key leads to the broker that has the parameter. */
export function namesNoHost(value: unknown, key: string): boolean {
  return /^amqp:\/\/([^/@]*@)?(\/|\?|$)/.test(String((Object(value) as Row)[key]));
}

/** Such a link reads only the node that it runs on, and each node's has a queue of another name. */
export function federatesItself({ component, value }: Row): boolean {
  return component === "federation-upstream" && namesNoHost(value, "uri");
}

export const FEDERATE_THROUGH_WARREN = "once its queue is empty, give it Warren's address as its uri";

/** A feed brings messages from another broker, and runs on one node: federation, or a shovel with a remote source. */
export function isFeed({ kind, row }: Item): boolean {
  if (kind !== "parameters") return false;
  return row.component === "shovel"
    ? !namesNoHost(row["value"], "src-uri")
    : row.component.startsWith("federation");
}

/** Whether each node that runs the feed takes its own copy of every message, by a queue of its own at the source. */
export function multiplies(feed: Row): boolean {
  return feed.component !== "shovel" || Object.hasOwn(Object(feed["value"]) as object, "src-exchange");
}

/** Undefined if the vhost names none. */
export function defaultTypeOf({ default_queue_type: type }: Row): string | undefined {
  return typeof type === "string" && type !== "undefined" ? type : undefined;
}

/** The management API will not change or delete such a user, though an import would overwrite it. */
export function isProtected(user: Row): boolean {
  return tagsOf(user).includes("protected");
}

export function labelOf({ kind, row }: Item): string {
  return SHAPES[kind].label(row);
}

/** Enough to make it again by hand. Password hashes and parameters, whose URIs hold logins, are left out. */
export function describe(item: Item): string {
  const { kind, row } = item;
  const secret = kind === "global_parameters" || (kind === "parameters" && !isLimit(row));
  if (secret || kind === "vhosts") return labelOf(item);
  if (kind === "users") return `${labelOf(item)} with tags [${tagsOf(row).join(", ")}]`;
  return `${labelOf(item)} ${unquoteLongIntegers(kind === "bindings" ? canonical(row.arguments) : item.content)}`;
}

/** Operator policies and vhost limits, which RabbitMQ keeps as parameters. */
export function isLimit(row: Row): boolean {
  return row.component === "operator_policy" || row.component === "vhost-limits";
}

/** Its entry in a document for POST /api/definitions. */
export function importable({ kind, row }: Item): object {
  if (kind === "vhosts") {
    const type = defaultTypeOf(row);
    const queueType = type === undefined ? {} : { default_queue_type: type };
    const metadata = { ...pick(row, "description", "tags"), ...queueType };
    return { name: row.name, ...metadata, metadata };
  }
  if (kind !== "queues") return row;
  const type = row.type === "classic" ? {} : { "x-queue-type": row.type };
  return {
    ...pick(row, "vhost", "name", "durable", "auto_delete"),
    arguments: { ...row.arguments, ...type },
  };
}

export function limitsOf(user: Row): Readonly<Record<string, unknown>> {
  return { ...(user["limits"] as object | undefined) };
}

function tagsOf(row: Row): string[] {
  return String(row["tags"]).split(",").filter(Boolean).sort();
}

function pick(row: Row, ...fields: string[]): Record<string, unknown> {
  return Object.fromEntries(fields.map((field) => [field, row[field]]));
}

/** JSON with every object's keys in order. */
function canonical(value: unknown): string {
  return JSON.stringify(value ?? null, (_key, inner: unknown) =>
    inner !== null && typeof inner === "object" && !Array.isArray(inner)
      ? Object.fromEntries(Object.entries(inner).sort(([a], [b]) => (a < b ? -1 : 1)))
      : inner,
  );
}
