/** The headers that the SDK writes. They are a stored format. */

import { invalid } from "./checks.ts";
import { isOfTheBroker } from "./delays.ts";
import { HEADER_BYTES, HEADER_DEPTH, SHORT_STRING_BYTES } from "./limits.ts";
import type { Headers } from "./types.ts";

export const FORMAT_VERSION = 1;

export const HEADER = {
  /** On every message that has any of the others, except for `key` and `seal` alone. */
  format: "x-warren-format",
  /** On all that the SDK sends: see `sealOf`. */
  seal: "x-warren-seal",
  key: "x-warren-key",
  topic: "x-warren-topic",
  expiresAt: "x-warren-expires-at",
  userId: "x-warren-user-id",
  dropped: "x-warren-dropped-headers",
  /** On the copy of a message that has no id of its own. */
  id: "x-warren-id",
  /** Where the original of a copy was published, unless that was straight to its queue or to a topic. */
  exchange: "x-warren-exchange",
  routingKey: "x-warren-routing-key",
  /** `replyTo` names a queue like any other, which a reply creates if it is missing. */
  lastingReplyTo: "x-warren-reply-to-queue",
  /** On a reply whose body is the handler's error: the reason. */
  replyFailed: "x-warren-reply-failed",
} as const;

const FIELDS = ["queue", "attempts", "reason", "error", "stderr", "failed-at", "retry-refused"] as const;
type FailureField = (typeof FIELDS)[number];
/** What went wrong in one queue. `attempts` are those that have failed there. */
export type Failure = Readonly<Record<FailureField, string | number | undefined>> & {
  readonly queue: string;
};

/** The failure in the first queue where a message failed. */
const FIRST = "x-warren-";
/** The failure in a queue that it reached afterwards, such as that of its dead letters. */
const LATER = "x-warren-later-";

/** These tell of one message's journey. */
const OF_ONE_JOURNEY = new Set<string>([
  ...Object.values(HEADER).filter(
    (name) => name !== HEADER.key && name !== HEADER.userId && name !== HEADER.dropped,
  ),
  ...FIELDS.flatMap((field) => [FIRST + field, LATER + field]),
]);

/** The headers of a new message. A handler may be forwarding those of the one it got. */
export function ownHeaders(given: Headers): Record<string, unknown> {
  const entries = Object.entries(plainTable("headers", given));
  return boundedTable(
    "headers",
    Object.fromEntries(entries.filter(([name]) => !OF_ONE_JOURNEY.has(name) && !isOfTheBroker(name))),
  );
}

export function optionalArguments(what: string, given: Headers | undefined): Headers | undefined {
  return given === undefined ? undefined : boundedTable(what, { ...plainTable(what, given) });
}

function plainTable(what: string, given: Headers): Headers {
  if (Object.prototype.toString.call(given) === "[object Object]") return given;
  throw invalid(`${what} must be an object`);
}

function boundedTable<Table extends Headers>(what: string, table: Table): Table {
  const sizeBytes = tableBytes(table);
  if (sizeBytes <= HEADER_BYTES) return table;
  throw invalid(`the ${what} take ${sizeBytes} bytes, and the limit is ${HEADER_BYTES}`);
}

export function isFromLaterVersion(headers: Headers): boolean {
  const version = headers[HEADER.format];
  return typeof version === "number" && version > FORMAT_VERSION;
}

/** Headers to set on a copy. One with no value is taken off. */
export type Changes = Readonly<Record<string, string | number | undefined>>;

/** For a copy made for `queue`. Another queue's failure stays, and this queue's is replaced. */
export function failureHeaders(headers: Headers, queue: string, failure?: Failure): Changes {
  const isLater = (firstQueueOf(headers) ?? queue) !== queue;
  const changes: Record<string, Changes[string]> = {
    [HEADER.format]: FORMAT_VERSION,
    [HEADER.expiresAt]: undefined,
  };
  for (const field of FIELDS) {
    changes[LATER + field] = undefined;
    changes[(isLater ? LATER : FIRST) + field] = failure?.[field];
  }
  return changes;
}

export function firstQueueOf(headers: Headers): string | undefined {
  return textOf(headers["x-warren-queue"]);
}

/** One field of the failure in `queue`. What failed in another queue does not count in this one. */
export function failureIn(headers: Headers, queue: string, field: FailureField): unknown {
  if (headers["x-warren-queue"] === queue) return headers[FIRST + field];
  return headers["x-warren-later-queue"] === queue ? headers[LATER + field] : undefined;
}

export function attemptOf(headers: Headers, queue: string): number {
  const failed = failureIn(headers, queue, "attempts");
  return typeof failed === "number" && Number.isSafeInteger(failed) && failed > 0 ? failed + 1 : 1;
}

/** Other clients may give a key as a number or as bytes. */
export function textOf(value: unknown): string | undefined {
  if (typeof value === "string") return value;
  return typeof value === "number" || Buffer.isBuffer(value) ? value.toString() : undefined;
}

/** At least the size of a header on the wire. It throws for one that cannot be sent as it is. */
function headerBytes(name: string, value: unknown, depth = 0, header: string = name): number {
  const nameBytes = Buffer.byteLength(name);
  const refuse = (problem: string): never => {
    throw invalid(`the header "${header.slice(0, 64)}" ${problem}`);
  };
  if (nameBytes > SHORT_STRING_BYTES) refuse(`has a name of over ${SHORT_STRING_BYTES} bytes`);
  if (typeof value === "string" || Buffer.isBuffer(value)) return nameBytes + 6 + Buffer.byteLength(value);
  // RabbitMQ closes the whole connection over NaN or an infinity.
  if (typeof value === "number") return Number.isFinite(value) ? nameBytes + 10 : refuse(`holds ${value}`);
  if (typeof value === "boolean" || value === null || value === undefined) return nameBytes + 3;
  if (typeof value !== "object") return refuse(`holds a ${typeof value}, which AMQP cannot carry`);
  const kind = Object.prototype.toString.call(value).slice(8, -1);
  if (kind !== "Object" && kind !== "Array") refuse(`holds a ${kind}, which AMQP cannot carry`);
  if (depth >= HEADER_DEPTH) refuse(`is nested more than ${HEADER_DEPTH} deep`);
  let sizeBytes = nameBytes + 6;
  for (const [key, item] of Object.entries(value)) {
    sizeBytes += headerBytes(kind === "Array" ? "" : key, item, depth + 1, header);
  }
  return sizeBytes;
}

export function tableBytes(headers: Headers): number {
  let sizeBytes = 0;
  for (const name in headers) sizeBytes += headerBytes(name, headers[name]);
  return sizeBytes;
}

/** The start of a text, cut between characters. */
export function head(text: string, maxBytes: number): string {
  const bytes = Buffer.from(text.slice(0, maxBytes));
  let end = Math.min(bytes.length, maxBytes);
  while (isContinuation(bytes[end])) end--;
  return bytes.toString("utf8", 0, end);
}

export function tail(text: string, maxBytes: number): string {
  const bytes = Buffer.from(text.slice(-maxBytes));
  let start = Math.max(0, bytes.length - maxBytes);
  while (isContinuation(bytes[start])) start++;
  return bytes.toString("utf8", start);
}

function isContinuation(byte: number | undefined): boolean {
  return byte !== undefined && (byte & 0xc0) === 0x80;
}
