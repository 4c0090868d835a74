import {
  ARGUMENTS_OFFSET,
  FRAME_END,
  METHOD_FRAME,
  copyOf,
  frameEnd,
  methodIdAt,
  readLong,
  readLongLong,
  readShort,
  writeLong,
  writeLongLong,
  writeShort,
} from "./frames.ts";
import { METHOD_TABLE } from "./method-table.ts";
import { refuse } from "./refusal.ts";
import { shortStringAt } from "./text.ts";

/** Tables stay bytes, so no field changes type on its way through. */
interface Values {
  bit: boolean;
  octet: number;
  short: number;
  long: number;
  longlong: number;
  shortstr: string;
  longstr: Buffer;
  table: Buffer;
}
type Kind = keyof Values;
type Value = Values[Kind];

export type MethodName = keyof typeof METHOD_TABLE;
type Arguments<Kinds> = { readonly [Key in keyof Kinds]: Values[Kinds[Key] & Kind] };
export type Method<Name extends MethodName = MethodName> = Name extends MethodName
  ? { readonly name: Name } & Arguments<(typeof METHOD_TABLE)[Name][2]>
  : never;

interface Layout {
  readonly name: MethodName;
  readonly id: number;
  readonly fields: readonly { readonly key: string; readonly kind: Kind }[];
}

const layouts: Layout[] = Object.entries(METHOD_TABLE).map(([name, [classId, methodId, kinds]]) => ({
  name: name as MethodName,
  id: (classId << 16) | methodId,
  fields: Object.entries<Kind>(kinds).map(([key, kind]) => ({ key, kind })),
}));
const byId = new Map(layouts.map((layout) => [layout.id, layout]));
const byName = new Map(layouts.map((layout) => [layout.name, layout]));

/** The class and method id in one number, as they lie in a frame. */
export function idOf(name: MethodName): number {
  return byName.get(name)!.id;
}

export const PUBLISH: number = idOf("basic.publish");
export const RETURN: number = idOf("basic.return");
export const DELIVER: number = idOf("basic.deliver");
export const GET: number = idOf("basic.get");
export const GET_OK: number = idOf("basic.get-ok");
export const GET_EMPTY: number = idOf("basic.get-empty");
export const ACK: number = idOf("basic.ack");
export const NACK: number = idOf("basic.nack");

export const EMPTY: Buffer = Buffer.alloc(0);
export const NO_MESSAGE: Method = { name: "basic.get-empty", clusterId: "" };

/** The bytes that a value takes, or that its length takes. */
const FIXED_BYTES: Record<Kind, number> = {
  bit: 1,
  octet: 1,
  short: 2,
  long: 4,
  longlong: 8,
  shortstr: 1,
  longstr: 4,
  table: 4,
};

export function undecodable(id: number): never {
  return refuse("FRAME_ERROR", `cannot decode ${byId.get(id)?.name ?? "method"}`, id);
}

/** Decodes the whole method frame at `start`. The result shares no memory with `bytes`. */
export function decodeMethod(bytes: Buffer, start: number): Method {
  const id = methodIdAt(bytes, start);
  const layout = byId.get(id) ?? refuse("FRAME_ERROR", `unknown method ${id >>> 16}/${id & 0xffff}`);
  const end = frameEnd(bytes, start) - 1;
  const method: Record<string, Value> = { name: layout.name };
  let offset = start + ARGUMENTS_OFFSET;
  let bit = 0;
  for (const { key, kind } of layout.fields) {
    if (kind === "bit" && bit > 0) {
      method[key] = (bytes[offset - 1]! & (1 << bit++)) !== 0;
      continue;
    }
    const at = offset;
    offset += FIXED_BYTES[kind];
    if (offset > end) undecodable(id);
    if (kind === "shortstr") offset += bytes[at]!;
    else if (kind === "longstr" || kind === "table") offset += readLong(bytes, at);
    if (offset > end) undecodable(id);
    method[key] = readValue(kind, bytes, at, offset);
    bit = kind === "bit" ? 1 : 0;
  }
  if (offset !== end) undecodable(id);
  return method as Method;
}

function readValue(kind: Kind, bytes: Buffer, at: number, end: number): Value {
  switch (kind) {
    case "bit":
      return (bytes[at]! & 1) !== 0;
    case "octet":
      return bytes[at]!;
    case "short":
      return readShort(bytes, at);
    case "long":
      return readLong(bytes, at);
    case "longlong":
      return readLongLong(bytes, at);
    case "shortstr":
      return shortStringAt(bytes, at);
    default:
      return at + 4 === end ? EMPTY : copyOf(bytes, at + 4, end);
  }
}

/** Encodes a whole method frame. */
export function encodeMethod(channel: number, method: Method): Buffer {
  const { id, fields } = byName.get(method.name)!;
  const values = method as Record<string, Value>;
  let mostBytes = ARGUMENTS_OFFSET + 1;
  for (const { key, kind } of fields) {
    const value = values[key]!;
    mostBytes +=
      FIXED_BYTES[kind] + (typeof value === "string" || typeof value === "object" ? value.length : 0);
  }
  const bytes = Buffer.allocUnsafe(mostBytes);
  let offset = ARGUMENTS_OFFSET;
  let bit = 0;
  for (const { key, kind } of fields) {
    if (kind === "bit") {
      if (bit === 0) bytes[offset++] = 0;
      if (values[key]) bytes[offset - 1]! |= 1 << bit;
      bit++;
    } else {
      offset += writeValue(kind, values[key]!, bytes, offset);
      bit = 0;
    }
  }
  bytes[0] = METHOD_FRAME;
  writeShort(bytes, 1, channel);
  writeLong(bytes, 3, offset - 7);
  writeLong(bytes, 7, id);
  bytes[offset++] = FRAME_END;
  return offset === mostBytes ? bytes : bytes.subarray(0, offset);
}

function writeValue(kind: Kind, value: Value, bytes: Buffer, at: number): number {
  if (typeof value === "string") {
    if (value.length > 255) throw new RangeError("a short string holds at most 255 bytes");
    bytes[at] = value.length;
    return 1 + bytes.write(value, at + 1, "latin1");
  }
  if (typeof value === "object") {
    writeLong(bytes, at, value.length);
    bytes.set(value, at + 4);
    return 4 + value.length;
  }
  if (kind === "octet") bytes[at] = Number(value);
  else if (kind === "short") writeShort(bytes, at, Number(value));
  else if (kind === "long") writeLong(bytes, at, Number(value));
  else writeLongLong(bytes, at, Number(value));
  return FIXED_BYTES[kind];
}
