/**
 * Field tables, read one level at a time. A nested table or array stays bytes until a caller opens
 * it, so nothing here recurses and no depth can exhaust the stack.
 */

import { readLong } from "./frames.ts";
import { refuse } from "./refusal.ts";
import { holdsAt, shortStringAt } from "./text.ts";

export interface Field {
  /** RabbitMQ's type tag. */
  readonly type: string;
  /** The value as it lies on the wire, without a length prefix. */
  readonly value: Buffer;
}

const PREFIXED = -1;
export const VALUE_BYTES: Readonly<Record<string, number>> = {
  V: 0,
  t: 1,
  b: 1,
  B: 1,
  s: 2,
  u: 2,
  I: 4,
  i: 4,
  f: 4,
  D: 5,
  l: 8,
  d: 8,
  T: 8,
  S: PREFIXED,
  x: PREFIXED,
  A: PREFIXED,
  F: PREFIXED,
};

const MALFORMED = -2;
const sizes = new Int8Array(256).fill(MALFORMED);
for (const [type, size] of Object.entries(VALUE_BYTES)) sizes[type.charCodeAt(0)] = size;

/** The offset past the entry at `offset`, or Infinity if it is cut short or of no known type. */
function entryEnd(bytes: Buffer, offset: number, end: number): number {
  const valueAt = offset + bytes[offset]! + 2;
  if (valueAt > end) return Infinity;
  const size = sizes[bytes[valueAt - 1]!]!;
  if (size >= 0) return valueAt + size;
  return size === PREFIXED && valueAt + 4 <= end ? valueAt + 4 + readLong(bytes, valueAt) : Infinity;
}

function fieldAt(bytes: Buffer, offset: number, end: number): Field {
  const typeAt = offset + bytes[offset]! + 1;
  const skip = sizes[bytes[typeAt]!] === PREFIXED ? 5 : 1;
  return { type: String.fromCharCode(bytes[typeAt]!), value: bytes.subarray(typeAt + skip, end) };
}

/** The first field of that name. A malformed table has none: refusing it is left to the node. */
export function findField(
  bytes: Buffer,
  name: string,
  start = 0,
  end: number = bytes.length,
): Field | undefined {
  for (let offset = start; offset < end;) {
    const next = entryEnd(bytes, offset, end);
    if (next > end) break;
    if (bytes[offset] === name.length && holdsAt(bytes, offset + 1, name))
      return fieldAt(bytes, offset, next);
    offset = next;
  }
  return undefined;
}

/** Of two fields with one name the first counts, as in RabbitMQ. */
export function decodeTable(bytes: Buffer): Map<string, Field> {
  const table = new Map<string, Field>();
  for (let offset = 0; offset < bytes.length;) {
    const next = entryEnd(bytes, offset, bytes.length);
    if (next > bytes.length) refuse("FRAME_ERROR", "cannot decode field table");
    const name = shortStringAt(bytes, offset);
    if (!table.has(name)) table.set(name, fieldAt(bytes, offset, next));
    offset = next;
  }
  return table;
}

export function encodeTable(table: Iterable<readonly [string, Field]>): Buffer {
  const parts: Buffer[] = [];
  for (const [name, { type, value }] of table) {
    const prefixed = VALUE_BYTES[type] === PREFIXED;
    const head = Buffer.allocUnsafe(name.length + (prefixed ? 6 : 2));
    head[0] = name.length;
    head.write(name + type, 1, "latin1");
    if (prefixed) head.writeUInt32BE(value.length, name.length + 2);
    parts.push(head, value);
  }
  return Buffer.concat(parts);
}

export const TRUE: Field = { type: "t", value: Buffer.from([1]) };

export function isTrue(field: Field | undefined): boolean {
  return field?.type === "t" && field.value[0] !== 0;
}

export function stringField(wire: string): Field {
  return { type: "S", value: Buffer.from(wire, "latin1") };
}

/** The arguments of a queue to which a vhost's default type must not apply. */
export const CLASSIC: Buffer = encodeTable([["x-queue-type", stringField("classic")]]);

/** A field as a string. Libraries pick different widths for one integer, so integers go by their digits. */
export function stringOf({ type, value }: Field): string {
  if (type === "l") return String(value.readBigInt64BE());
  if ("bsI".includes(type)) return String(value.readIntBE(0, value.length));
  if ("Bui".includes(type)) return String(value.readUIntBE(0, value.length));
  return value.toString("latin1");
}
