import { types } from "node:util";
import { messageOf } from "../../support/errors.ts";
import { DeadLetterError, WarrenError } from "./errors.ts";
import type { Decoding, Properties, StandardSchema } from "./types.ts";

export const JSON_TYPE: RegExp = /^\s*[\w.+-]+\/(?:[\w.+-]+\+)?json\s*(?:;|$)/i;
const TEXT_TYPE = /^\s*text\//i;
const COMPRESSED = /gzip|deflate|zlib|compress|zstd|^br$/i;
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

function bytesOf(body: unknown): Uint8Array | undefined {
  if (ArrayBuffer.isView(body)) return new Uint8Array(body.buffer, body.byteOffset, body.byteLength);
  return body instanceof ArrayBuffer ? new Uint8Array(body) : undefined;
}

/** Finds what `JSON.stringify` would turn into `null` or `{}` without a word. That has refused cycles by now. */
function refuseLosses(value: unknown): void {
  if (typeof value === "number" && !Number.isFinite(value)) throw new Error(`JSON has no ${value}`);
  if (typeof value !== "object" || value === null) return;
  if (typeof (value as { toJSON?: unknown }).toJSON === "function") return;
  if (Array.isArray(value)) return value.forEach(refuseLosses);
  if (value.constructor !== Object) {
    const isOpaque = [types.isMap, types.isSet, types.isPromise, types.isRegExp, types.isAnyArrayBuffer];
    if (isOpaque.some((is) => is(value))) throw new Error(`JSON has no ${value.constructor.name}`);
  }
  for (const item of Object.values(value)) refuseLosses(item);
}

/** Throws a `DeadLetterError`. A schema is for data, so with one a body of no stated type is read as JSON. */
export function decodeBody(
  raw: Buffer,
  properties: Properties,
  decoding: Decoding,
  hasSchema: boolean,
): unknown {
  const as = decoding === "auto" ? decodingOf(properties, hasSchema) : decoding;
  if (as === "bytes") return raw;
  try {
    const charset = /;\s*charset="?([\w-]+)/i.exec(properties.contentType ?? "")?.[1];
    const text = (charset ? new TextDecoder(charset, { fatal: true }) : UTF8).decode(raw);
    return as === "text" ? text : JSON.parse(text.startsWith("\uFEFF") ? text.slice(1) : text);
  } catch (cause) {
    const message = `the body is not ${as === "text" ? "text" : "JSON"}: ${messageOf(cause)}`;
    throw new DeadLetterError(message, { reason: "undecodable", cause });
  }
}

function decodingOf({ contentType, contentEncoding }: Properties, hasSchema: boolean): Decoding {
  if (contentEncoding && COMPRESSED.test(contentEncoding)) return "bytes";
  if (!contentType) return hasSchema ? "json" : "bytes";
  if (JSON_TYPE.test(contentType)) return "json";
  return TEXT_TYPE.test(contentType) ? "text" : "bytes";
}

export async function validateBody<Body>(schema: StandardSchema<Body>, body: unknown): Promise<Body> {
  const result = await schema["~standard"].validate(body);
  if (!result.issues) return result.value;
  const issues = result.issues.slice(0, 10).map(({ message, path = [] }) => {
    const keys = path.map((step) => String(typeof step === "object" ? step.key : step));
    return keys.length > 0 ? `${keys.join(".")}: ${message}` : message;
  });
  throw new DeadLetterError(`the body does not fit the schema: ${issues.join("; ")}`, { reason: "invalid" });
}
