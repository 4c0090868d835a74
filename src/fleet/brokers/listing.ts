/** What a drain reads of a cluster, from its management API. */

import { encodeMethod, type Method } from "../../amqp/methods.ts";
import { passiveDeclare } from "../../amqp/passive.ts";
import { fromText } from "../../amqp/text.ts";
import type { Orders, SharedQueue } from "../../core/drain-orders.ts";
import { LINK_PROPERTY, type QueueName } from "../../core/layout.ts";
import type { Row } from "../definitions/definitions.ts";
import { bindingOf, tableOf } from "../definitions/methods.ts";
import { isOwnQueue } from "../own.ts";
import { isAddressable, type Management, path } from "../rabbit/management.ts";

const QUEUES =
  "/queues?disable_stats=true&enable_queue_totals=true" +
  "&columns=vhost,name,type,node,durable,auto_delete,exclusive,arguments,effective_policy_definition,messages";
const LINKS = `/connections?columns=vhost,peer_host,client_properties.${LINK_PROPERTY}`;
/** Clients are paused meanwhile. */
const BINDINGS_MS = 500;

type Settings = Readonly<Record<string, unknown>>;

export interface ListedQueue extends QueueName {
  readonly type: string;
  /** Its broker's Erlang name. */
  readonly node?: string;
  readonly durable: boolean;
  readonly auto_delete: boolean;
  readonly exclusive: boolean;
  readonly arguments: Settings;
  readonly effective_policy_definition?: Settings | null;
  readonly messages?: unknown;
}

export function listQueues(management: Management): Promise<ListedQueue[]> {
  return management.list<ListedQueue>(QUEUES);
}

/** Each link, with the id of its proxy. That is `true` for a proxy of an earlier release. */
export async function listLinks(
  management: Management,
): Promise<{ vhost: string; host: string; proxy: unknown }[]> {
  const rows = await management.list<{ vhost: string; peer_host: string; client_properties?: Settings }>(
    LINKS,
  );
  return rows.flatMap(({ vhost, peer_host: host, client_properties: { [LINK_PROPERTY]: proxy } = {} }) =>
    proxy ? { vhost, host, proxy } : [],
  );
}

export function isTemporary({ type, name, durable, auto_delete, exclusive }: ListedQueue): boolean {
  return type === "classic" && !isOwnQueue(name) && (!durable || auto_delete || exclusive);
}

export function deadLettersIn(vhost: string, all: readonly ListedQueue[]): Orders["carry"]["deadLetters"] {
  return all.flatMap((queue) => {
    const setting = (name: string): unknown =>
      queue.arguments[`x-${name}`] ?? queue.effective_policy_definition?.[name];
    if (queue.vhost !== vhost || setting("dead-letter-exchange") !== "") return [];
    const key = setting("dead-letter-routing-key");
    return { source: fromText(queue.name), ...(typeof key === "string" && { key: fromText(key) }) };
  });
}

export function inWireForm({ vhost, name }: QueueName): QueueName {
  return { vhost: fromText(vhost), name: fromText(name) };
}

const frameOf = (method: Method): string => encodeMethod(0, method).toString("base64");

export function declareOf({
  name,
  type,
  durable,
  auto_delete: autoDelete,
  arguments: values,
}: ListedQueue): string {
  const table = tableOf(type === "classic" ? values : { ...values, "x-queue-type": type });
  return frameOf({
    ...passiveDeclare(fromText(name)),
    passive: false,
    durable,
    autoDelete,
    arguments: table,
  });
}

export async function readShared(management: Management, queue: ListedQueue): Promise<SharedQueue> {
  const own = path`/queues/${queue.vhost}/${queue.name}/bindings`;
  const rows = await management.get<Row[]>(isAddressable(own) ? own : "/bindings", {
    timeoutMs: BINDINGS_MS,
  });
  const bindings = (rows ?? []).filter(
    ({ vhost, source, destination, destination_type: kind }) =>
      vhost === queue.vhost && source !== "" && destination === queue.name && kind === "queue",
  );
  return { declare: declareOf(queue), bindings: bindings.map((row) => frameOf(bindingOf(row, "bind"))) };
}
