/** Queues that give messages up, and what a broker adds to a dead letter. */

import { decodeTable, encodeTable, stringField } from "../../src/amqp/tables.ts";
import type { Message } from "./broker.ts";
import { nameOf } from "./names.ts";

const HEADERS = 0x2000;

function long(value: number) {
  const bytes = Buffer.alloc(8);
  bytes.writeBigInt64BE(BigInt(Math.floor(value)));
  return bytes;
}

function prefixed(bytes: Buffer) {
  return Buffer.concat([long(bytes.length).subarray(4), bytes]);
}

/** For a queue whose messages expire into another. */
export function delayArguments(ttlMs: number, target: string) {
  return encodeTable([
    ["x-message-ttl", { type: "l", value: long(ttlMs) }],
    ["x-dead-letter-exchange", stringField("")],
    ["x-dead-letter-routing-key", stringField(target)],
  ]);
}

export function limitArguments(deliveryLimit: number) {
  return encodeTable([
    ["x-queue-type", stringField("quorum")],
    ["x-delivery-limit", { type: "l", value: long(deliveryLimit) }],
  ]);
}

/** Adds the `x-death` of a first expiry to properties that have none before their headers. */
export function withDeath({ properties, exchange, routingKey }: Message, queue: string, atMs: number) {
  const flags = properties.readUInt16BE();
  const rest = flags & HEADERS ? 6 + properties.readUInt32BE(2) : 2;
  const death = encodeTable([
    ["count", { type: "l", value: long(1) }],
    ["reason", stringField("expired")],
    ["queue", stringField(queue)],
    ["exchange", stringField(nameOf(exchange))],
    [
      "routing-keys",
      { type: "A", value: Buffer.concat([Buffer.from("S"), prefixed(Buffer.from(routingKey))]) },
    ],
    ["time", { type: "T", value: long(atMs / 1000) }],
  ]);
  const headers = decodeTable(properties.subarray(6, rest));
  headers.set("x-death", { type: "A", value: Buffer.concat([Buffer.from("F"), prefixed(death)]) });
  const head = long(flags | HEADERS).subarray(6);
  return Buffer.concat([head, prefixed(encodeTable(headers)), properties.subarray(rest)]);
}
