/**
 * A message's properties as they are written in its header frame. amqplib rounds, retypes and garbles values
 * as it decodes them, so copies and fingerprints are made from this. A string here holds one byte a character.
 */

import { VALUE_BYTES } from "../../amqp/tables.ts";

/** In the order of their flags. */
const NAMES = [
  "contentType",
  "contentEncoding",
  "headers",
  "deliveryMode",
  "priority",
  "correlationId",
  "replyTo",
  "expiration",
  "messageId",
  "timestamp",
  "type",
  "userId",
  "appId",
  "clusterId",
] as const;
type Name = (typeof NAMES)[number];

/** Each property that is present, with its length if it has one. */
export type Written = { [name in Name]?: string | undefined };

export interface WrittenHeader {
  readonly name: string;
  /** Name, type and value. */
  readonly bytes: string;
}

function longAt(bytes: string, offset: number): number {
  let value = 0;
  for (let index = 0; index < 4; index++) value = value * 256 + bytes.charCodeAt(offset + index);
  return value;
}

function long(value: number): string {
  return String.fromCharCode(value >>> 24, (value >>> 16) & 255, (value >>> 8) & 255, value & 255);
}

function sizeAt(bytes: string, offset: number, name: Name): number {
  if (name === "headers") return 4 + longAt(bytes, offset);
  if (name === "timestamp") return 8;
  return name === "deliveryMode" || name === "priority" ? 1 : 1 + bytes.charCodeAt(offset);
}

/** `bytes` start at the property flags. amqplib has decoded them, so they are well formed. */
export function splitProperties(bytes: string): Written {
  const flags = (bytes.charCodeAt(0) << 8) | bytes.charCodeAt(1);
  const written: Written = {};
  for (let index = 0, offset = 2; index < NAMES.length; index++) {
    if (!(flags & (0x8000 >> index))) continue;
    const name = NAMES[index]!;
    written[name] = bytes.slice(offset, (offset += sizeAt(bytes, offset, name)));
  }
  return written;
}

export function joinProperties(written: Written): string {
  const flags = NAMES.reduce((sum, name, index) => (written[name] ? sum | (0x8000 >> index) : sum), 0);
  return long(flags).slice(2) + NAMES.map((name) => written[name] ?? "").join("");
}

function valueEnd(bytes: string, typeAt: number): number {
  // The one type that the table lacks is "L", which some clients write for "l".
  const size = VALUE_BYTES[bytes[typeAt]!] ?? 8;
  return typeAt + 1 + (size >= 0 ? size : 4 + longAt(bytes, typeAt + 1));
}

export function splitHeaders(table = ""): WrittenHeader[] {
  const headers: WrittenHeader[] = [];
  for (let offset = 4; offset < table.length;) {
    const typeAt = offset + 1 + table.charCodeAt(offset);
    const end = valueEnd(table, typeAt);
    headers.push({ name: table.slice(offset + 1, typeAt), bytes: table.slice(offset, end) });
    offset = end;
  }
  return headers;
}

/** amqplib rounds a 64-bit integer. In `decoded`, a table or an array, this puts its digits in place of each such one. */
export function restoreIntegers(decoded: object, bytes: string, start = 0): void {
  const isArray = Array.isArray(decoded);
  for (let offset = start + 4, index = 0; offset < start + 4 + longAt(bytes, start); index++) {
    const typeAt = isArray ? offset : offset + 1 + bytes.charCodeAt(offset);
    const name = isArray ? index : Buffer.from(bytes.slice(offset + 1, typeAt), "latin1").toString();
    const [type, value] = [bytes[typeAt]!, Reflect.get(decoded, name) as unknown];
    offset = valueEnd(bytes, typeAt);
    if ("FA".includes(type) && typeof value === "object" && value) restoreIntegers(value, bytes, typeAt + 1);
    else if ("lL".includes(type) && typeof value === "number" && !Number.isSafeInteger(value))
      Reflect.set(
        decoded,
        name,
        String(Buffer.from(bytes.slice(typeAt + 1, offset), "latin1").readBigInt64BE()),
      );
  }
}

export function joinHeaders(headers: readonly WrittenHeader[]): string {
  const table = headers.map(({ bytes }) => bytes).join("");
  return long(table.length) + table;
}

export function shortString(text: string): string {
  const bytes = Buffer.from(text).toString("latin1");
  return String.fromCharCode(bytes.length) + bytes;
}

/** A number must be whole, and not negative. */
export function writeHeader(name: string, value: string | number): WrittenHeader {
  if (typeof value === "number") {
    return {
      name,
      bytes: `${shortString(name)}l${long(Math.floor(value / 2 ** 32))}${long(value % 2 ** 32)}`,
    };
  }
  const text = Buffer.from(value).toString("latin1");
  return { name, bytes: `${shortString(name)}S${long(text.length)}${text}` };
}
