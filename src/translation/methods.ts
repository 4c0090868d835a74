/** Translation of what clients send. Every argument that it does not touch keeps its bytes. */

import type { Method } from "../amqp/methods.ts";
import { Refusal } from "../amqp/refusal.ts";
import { decodeTable, encodeTable, type Field, stringField, stringOf } from "../amqp/tables.ts";
import { fromText, toText } from "../amqp/text.ts";
import { type Dialect, vhostOf } from "./dialect.ts";
import { mayBeConverted, ORIGINAL, type Queue, translateQueue } from "./queues.ts";

type Declare = Method<"queue.declare">;

/** A quorum queue closes the connection over `if-empty` or `if-unused`, so the sender must check them first. */
export function dropsConditions(
  method: Method<"queue.delete">,
  vhost: string,
  node: Dialect,
  home: Dialect,
): boolean {
  return mayBeConverted(toText(vhost), toText(method.queue), node, home);
}

/** The method as `node` must get it. `vhost` is in wire form, like the names in the method. */
export function translateMethod(method: Method, vhost: string, node: Dialect, home: Dialect): Method {
  if (method.name === "queue.delete" && dropsConditions(method, vhost, node, home))
    return { ...method, ifEmpty: false, ifUnused: false };
  if (method.name !== "queue.declare" || method.passive) return method;
  const fields = fieldsOf(method.arguments);
  if (!fields) return method;
  const declared = queueOf(method, vhost, fields);
  const given = declared.arguments;
  const { queue } = translateQueue(declared, node, home);
  if (queue === declared) return method;
  const table = Object.entries(queue.arguments).map(([key, value]): [string, Field] => [
    key,
    value === given[key] ? fields.get(key)! : fieldOf(value),
  ]);
  return { ...method, durable: queue.durable, arguments: encodeTable(table) };
}

/** Whether the declare has its form on the node only because a queue of that name was last seen there. */
export function followsHeld(method: Declare, vhost: string, node: Dialect, home: Dialect): boolean {
  const known = vhostOf(node, toText(vhost));
  const held = known.queues.get(toText(method.queue));
  if (!held || (!held.isTranslated && held.type === known.defaultType)) return false;
  const without = { ...node, vhosts: new Map([[toText(vhost), { ...known, queues: new Map() }]]) };
  const declared = queueOf(method, vhost);
  const formOn = (one: Dialect): string => {
    const { queue, type } = translateQueue(declared, one, node === home ? one : home);
    return JSON.stringify([type, queue.durable, Object.keys(queue.arguments).filter(isCompared)]);
  };
  return formOn(node) !== formOn(without);
}

function isCompared(key: string): boolean {
  return key !== ORIGINAL && key !== "x-queue-type";
}

export function queueOf(method: Declare, vhost: string, fields = fieldsOf(method.arguments)): Queue {
  const { durable, exclusive, autoDelete } = method;
  const given = Object.fromEntries([...(fields ?? [])].map(([key, field]) => [key, valueOf(field)]));
  return {
    vhost: toText(vhost),
    name: toText(method.queue),
    durable,
    exclusive,
    autoDelete,
    arguments: given,
  };
}

/** Refusing a malformed table is left to the node. */
function fieldsOf(table: Buffer): Map<string, Field> | undefined {
  try {
    return decodeTable(table);
  } catch (error) {
    if (error instanceof Refusal) return undefined;
    throw error;
  }
}

/** Strings and integers as the management API lists them. The table reads no other type. */
function valueOf(field: Field): unknown {
  if (field.type === "S") return toText(stringOf(field));
  return "lbsIBui".includes(field.type) ? Number(stringOf(field)) : null;
}

function fieldOf(value: unknown): Field {
  if (typeof value === "string") return stringField(fromText(value));
  const bytes = Buffer.alloc(8);
  bytes.writeBigInt64BE(BigInt(value as number));
  return { type: "l", value: bytes };
}
