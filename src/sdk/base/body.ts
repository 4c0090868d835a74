import { constants } from "node:buffer";
import { promisify, types } from "node:util";
import { brotliDecompress, crc32, unzip } from "node:zlib";
import { codeOf, messageOf } from "../../support/errors.ts";
import { integer, invalid, oneOf } from "./checks.ts";
import { DeadLetterError, WarrenError } from "./errors.ts";
import { UNPACKED_BYTES } from "./limits.ts";
import type { BodyOptions, Decoding, Properties, StandardSchema } from "./types.ts";

export const JSON_TYPE: RegExp = /^\s*[\w.+-]+\/(?:[\w.+-]+\+)?json\s*(?:;|$)/i;
const TEXT_TYPE = /^\s*text\//i;
const COMPRESSED = /gzip|deflate|zlib|compress|zstd|^br$/i;
const ZLIB = /^\s*(?:(?:application\/)?(?:x-)?gzip|deflate|zlib)\s*(?:$|[:,;]\s*utf-?8\s*$)/i;
const UTF8 = new TextDecoder("utf-8", { fatal: true, ignoreBOM: true });

export interface Encoded {
  readonly content: Buffer;
  readonly contentType: string;
}

/** Bytes are copied, since a message may be sent again long after the caller has reused its buffer. */
export function encodeBody(body: unknown): Encoded {
  try {
    if (typeof body === "string") {
      if (/\p{Surrogate}/u.test(body)) throw new Error("it holds half a surrogate pair, which UTF-8 cannot");
      return { content: Buffer.from(body), contentType: "text/plain" };
    }
    const bytes = bytesOf(body);
    if (bytes) return { content: Buffer.from(bytes), contentType: "application/octet-stream" };
    const json = JSON.stringify(body) as string | undefined;
    if (json === undefined) throw new Error(`JSON has no ${typeof body}`);
    refuseLosses(body);
    return { content: Buffer.from(json), contentType: "application/json" };
  } catch (error) {
    const reason = messageOf(error).split("\n")[0];
    throw new WarrenError("INVALID_BODY", `the body cannot be serialised: ${reason}`, { cause: error });
  }
}

/** Shows that this SDK sent a message. It no longer fits if another program changes the id or the body. */
export function sealOf(messageId: string, content: Buffer): number {
  return crc32(content, crc32(messageId)) >>> 1;
}

function bytesOf(body: unknown): Uint8Array | undefined {
  if (ArrayBuffer.isView(body)) return new Uint8Array(body.buffer, body.byteOffset, body.byteLength);
  return types.isAnyArrayBuffer(body) ? new Uint8Array(body) : undefined;
}

/** Finds what `JSON.stringify` would turn into `null` or `{}` without a word. That has refused cycles by now. */
function refuseLosses(value: unknown): void {
  if (typeof value === "number" && !Number.isFinite(value)) throw new Error(`JSON has no ${value}`);
  if (typeof value !== "object" || value === null) return;
  const { toJSON } = value as { toJSON?: unknown };
  if (toJSON === undefined && Object.getPrototypeOf(value) === Object.prototype) {
    for (const name in value) refuseLosses((value as Record<string, unknown>)[name]);
    return;
  }
  if (!Array.isArray(value) && bytesOf(value))
    throw new Error("JSON has no bytes: send them as the whole body, or as base64 text");
  if (typeof toJSON === "function") {
    if (types.isDate(value) && Number.isNaN(value.getTime())) throw new Error("it holds an invalid Date");
    const written: unknown = types.isDate(value) ? undefined : toJSON.call(value);
    if (written !== value) return refuseLosses(written);
  }
  if (Array.isArray(value)) {
    for (const item of value as unknown[]) {
      if (item === undefined || typeof item === "function" || typeof item === "symbol")
        throw new Error(`JSON has no ${typeof item}`);
      refuseLosses(item);
    }
    return;
  }
  if (types.isBoxedPrimitive(value)) return refuseLosses(value.valueOf());
  // An Error, a Map and their like keep what they hold where JSON does not look.
  const kind = Object.prototype.toString.call(value).slice(8, -1);
  const items = Object.values(value);
  const isOpaque =
    types.isNativeError(value) || types.isMap(value) || types.isSet(value) || types.isPromise(value);
  if (isOpaque || (kind !== "Object" && items.length === 0)) throw new Error(`JSON has no ${kind}`);
  for (const item of items) refuseLosses(item);
}

export interface BodySettings<Body> {
  readonly decoding: Decoding;
  readonly schema: StandardSchema<Body> | undefined;
  readonly maxUnpackedBytes: number;
}

export function bodySettings<Body>(options: BodyOptions<Body>): BodySettings<Body> {
  const { decode = "auto", schema, maxUnpackedBytes = UNPACKED_BYTES } = options;
  if (schema !== undefined && typeof schema?.["~standard"]?.validate !== "function") {
    throw invalid("schema must be a Standard Schema, such as one of Zod, Valibot or ArkType");
  }
  return {
    decoding: oneOf("decode", decode, ["auto", "json", "text", "bytes"]),
    schema,
    maxUnpackedBytes: integer("maxUnpackedBytes", maxUnpackedBytes, 1, constants.MAX_LENGTH),
  };
}

/** Fails with a `DeadLetterError`. It makes a promise only for a body that is packed or has a schema. */
export function readBody<Body>(
  raw: Buffer,
  properties: Properties,
  settings: BodySettings<Body>,
): Body | Promise<Body> {
  const { decoding, schema, maxUnpackedBytes } = settings;
  const { contentType, contentEncoding } = properties;
  const read = (bytes: Buffer): Body | Promise<Body> => {
    const as = decoding === "auto" ? decodingOf(contentType, schema !== undefined) : decoding;
    const body = decodeBody(bytes, contentType, as);
    return schema ? validateBody(schema, body) : (body as Body);
  };
  if (decoding === "bytes" || !contentEncoding || !COMPRESSED.test(contentEncoding)) return read(raw);
  if (decoding === "auto" && !schema && !unpackerOf(contentEncoding)) return raw as Body;
  return unpack(raw, contentEncoding, maxUnpackedBytes).then(read);
}

type Unpacker = (packed: Buffer, options: { maxOutputLength: number; info: true }) => Promise<unknown>;

function unpackerOf(encoding: string): Unpacker | undefined {
  if (ZLIB.test(encoding)) return promisify(unzip);
  return encoding.toLowerCase() === "br" ? promisify(brotliDecompress) : undefined;
}

/** Fails with a `DeadLetterError`. An encoding that is no compression, such as "utf-8", leaves the bytes alone. */
export async function unpack(
  raw: Buffer,
  encoding: string | undefined,
  maxBytes: number = UNPACKED_BYTES,
): Promise<Buffer> {
  if (!encoding || !COMPRESSED.test(encoding)) return raw;
  try {
    const unpacker = unpackerOf(encoding);
    if (!unpacker) throw new Error("only gzip, deflate and br are known");
    const unpacked = await unpacker(raw, { maxOutputLength: maxBytes, info: true });
    const { buffer, engine } = unpacked as { buffer: Buffer; engine: { bytesWritten: number } };
    // Some writers pad with zeros.
    if (raw.subarray(engine.bytesWritten).some(Boolean)) throw new Error("more bytes follow its end");
    return buffer;
  } catch (cause) {
    const why =
      codeOf(cause) === "ERR_BUFFER_TOO_LARGE"
        ? `it grows past the limit of ${maxBytes} bytes`
        : messageOf(cause);
    throw new DeadLetterError(`the ${encoding} body cannot be unpacked: ${why}`, { reason: "undecodable" });
  }
}

/** Throws unless the bytes are text in the charset that the type names, or else in UTF-8. */
export function decodeText(bytes: Buffer, contentType = ""): string {
  const charset = /;\s*charset="?([\w-]+)/i.exec(contentType)?.[1];
  return (charset ? new TextDecoder(charset, { fatal: true }) : UTF8).decode(bytes);
}

function decodeBody(bytes: Buffer, contentType: string | undefined, as: Decoding): unknown {
  if (as === "bytes") return bytes;
  try {
    const text = decodeText(bytes, contentType);
    if (as === "text") return text;
    const body: unknown = JSON.parse(text.startsWith("\uFEFF") ? text.slice(1) : text);
    if (hasWideNumber(body)) refuseRounding(text);
    return body;
  } catch (cause) {
    const message = `the body ${cause instanceof RangeError ? "cannot be read as" : "is not"} ${as === "text" ? "text" : "JSON"}: ${messageOf(cause)}`;
    throw new DeadLetterError(message, { reason: "undecodable", cause });
  }
}

export function hasWideNumber(value: unknown): boolean {
  for (const open = [value]; open.length > 0;) {
    const item = open.pop();
    if (typeof item === "number" && Math.abs(item) > Number.MAX_SAFE_INTEGER) return true;
    if (typeof item !== "object" || item === null || ArrayBuffer.isView(item)) continue;
    for (const inner of Array.isArray(item) ? (item as unknown[]) : Object.values(item))
      if (typeof inner !== "string") open.push(inner);
  }
  return false;
}

/** An integer is safe if its number is the same one, or is written the same way. */
function refuseRounding(json: string): void {
  for (const [token] of json.replaceAll(/\\./g, "").matchAll(/"[^"]*"|-?\d[\d.e+-]*/gi)) {
    const number = Number(token);
    if (!(Math.abs(number) > Number.MAX_SAFE_INTEGER) || String(number) === token) continue;
    if (Number.isFinite(number) && (/[.e]/i.test(token) || BigInt(number) === BigInt(token))) continue;
    throw new RangeError(
      `JavaScript would change ${token.slice(0, 64)} to ${number}; parse it yourself with decode: "text"`,
    );
  }
}

/** A schema is for data, so with one a body of no stated type is read as JSON. */
function decodingOf(contentType: string | undefined, hasSchema: boolean): Decoding {
  if (!contentType) return hasSchema ? "json" : "bytes";
  if (JSON_TYPE.test(contentType)) return "json";
  return TEXT_TYPE.test(contentType) ? "text" : "bytes";
}

async function validateBody<Body>(schema: StandardSchema<Body>, body: unknown): Promise<Body> {
  const result = await schema["~standard"].validate(body);
  if (!result.issues) return result.value;
  const issues = result.issues.slice(0, 10).map(({ message, path = [] }) => {
    const keys = path.map((step) => String(typeof step === "object" ? step.key : step));
    return keys.length > 0 ? `${keys.join(".")}: ${message}` : message;
  });
  throw new DeadLetterError(`the body does not fit the schema: ${issues.join("; ")}`, { reason: "invalid" });
}
