/**
 * Ways in which one stamp enters a queue again, with no failure. Each arrival has a body of its own, of the same
 * size, so the ledger tells them apart by what Warren never looks at.
 */

import { decodeTable, encodeTable, type Field, stringField } from "../../src/amqp/tables.ts";
import { decodeProperties, encodeProperties } from "../support/messages.ts";
import type { ModelNode } from "./model-node.ts";
import type { Message } from "./model-topology.ts";
import { idIn } from "./world.ts";

export function withHeaders(properties: Buffer, added: Record<string, Field>) {
  const fields = decodeProperties(properties);
  const headers = new Map([...decodeTable(fields.headers ?? Buffer.of()), ...Object.entries(added)]);
  return encodeProperties({ ...fields, headers: encodeTable(headers) });
}

/** An array of one field is that field's entry in a table, less its name. */
function arrayOf(field: Field): Field {
  return { type: "A", value: encodeTable([["", field]]).subarray(1) };
}

/** Its properties once that queue has dead-lettered it, having had it from that exchange. */
export function deadLettered({ properties, routingKey }: Message, queue: string, exchange: string) {
  const death = encodeTable([
    ["count", { type: "l", value: Buffer.from("0000000000000001", "hex") }],
    ["exchange", stringField(exchange)],
    ["queue", stringField(queue)],
    ["routing-keys", arrayOf(stringField(routingKey))],
  ]);
  return withHeaders(properties, { "x-death": arrayOf({ type: "F", value: death }) });
}

function arriveAgain(node: ModelNode, message: Message, queue: string, properties?: Buffer) {
  const { world } = node;
  const { size, clusterId, publish } = world.messages[message.id];
  const body = world.newMessage({ size, clusterId, publish });
  const id = idIn(body);
  const copy = world.ledger.copy(id, queue, !!properties);
  copy.isDue = true;
  world.note(`node ${node.name}: #${message.id} comes again as ${copy.name}`);
  node.enqueue(queue, {
    ...message,
    id,
    body,
    copy,
    properties: properties ?? message.properties,
    stored: true,
  });
  return id;
}

/** A shovel publishes a message again by its first route. */
export function shovel(node: ModelNode) {
  const { world } = node;
  const message = world.random.pick(node.published.slice(-10));
  if (!message || !node.running) return;
  world.messages[message.id].publish.ids.push(arriveAgain(node, message, message.copy.queue));
  world.reach("shovel");
}

/**
 * A publish has also been in two delay queues, whose TTLs dead-letter it into one. If both were then carried to
 * RabbitMQ 4 with their stamp, and dead-lettered again, nothing says that they came by two ways.
 */
export function expireTwice(node: ModelNode) {
  const { world } = node;
  const message = world.random.pick(node.published.slice(-10));
  if (!message || !node.running) return;
  const { publish } = world.messages[message.id];
  if (publish.hasExpired) return;
  publish.hasExpired = true;
  const wasCarried = world.random.chance(0.5);
  for (const queue of ["short delay", "long delay"]) {
    const way: [string, string] = wasCarried ? ["both delays", "warren.move.1"] : [queue, message.exchange];
    const id = arriveAgain(node, message, "plain", deadLettered(message, ...way));
    world.ledger.copy(id, "plain", true).wasCarried = wasCarried;
  }
  world.reach("two copies dead-lettered into one queue");
}
