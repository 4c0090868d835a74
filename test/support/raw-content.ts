/** Field tables and content headers for the raw client. */

import { type Field, encodeTable, stringField } from "../../src/amqp/tables.ts";

export interface Properties {
  headers?: Buffer | Record<string, unknown>;
  persistent?: boolean;
  priority?: number;
  replyTo?: string;
  messageId?: string;
  timestamp?: bigint;
  clusterId?: string;
}

export function uint(value: number | bigint, sizeBytes: number) {
  return Buffer.from(value.toString(16).padStart(2 * sizeBytes, "0"), "hex");
}

function field(value: any): Field {
  if (typeof value === "string") return stringField(value);
  if (typeof value === "boolean") return { type: "t", value: Buffer.of(Number(value)) };
  if (typeof value === "number") return { type: "I", value: uint(value, 4) };
  return { type: "F", value: table(value) };
}

/** Bytes pass as they are. */
export function table(values: Buffer | Record<string, unknown>): Buffer {
  if (Buffer.isBuffer(values)) return values;
  return encodeTable(Object.entries(values).map(([name, value]) => [name, field(value)]));
}

export function contentHeader(bodyBytes: number, properties: Properties) {
  const { headers, persistent, priority, replyTo, messageId, timestamp, clusterId } = properties;
  const parts: Buffer[] = [];
  let flags = 0;
  const add = (flag: number, ...bytes: Buffer[]) => {
    flags |= flag;
    parts.push(...bytes);
  };
  if (headers) add(0x2000, uint(table(headers).length, 4), table(headers));
  if (persistent) add(0x1000, Buffer.of(2));
  if (priority !== undefined) add(0x0800, Buffer.of(priority));
  if (replyTo) add(0x0200, Buffer.of(replyTo.length), Buffer.from(replyTo));
  if (messageId) add(0x0080, Buffer.of(messageId.length), Buffer.from(messageId));
  if (timestamp) add(0x0040, uint(timestamp, 8));
  if (clusterId !== undefined) add(0x0004, Buffer.of(clusterId.length), Buffer.from(clusterId));
  return Buffer.concat([uint(60, 2), uint(0, 2), uint(bodyBytes, 8), uint(flags, 2), ...parts]);
}

/** Reads it from a header that has no properties but those above. */
export function replyToIn(header: Buffer) {
  const flags = header.readUInt16BE(12);
  if (!(flags & 0x0200)) return undefined;
  let at = 14;
  if (flags & 0x2000) at += 4 + header.readUInt32BE(at);
  if (flags & 0x1000) at++;
  if (flags & 0x0800) at++;
  return header.toString("latin1", at + 1, at + 1 + header[at]);
}
