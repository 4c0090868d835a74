/**
 * Tuples and messages. Values travel as the JSON text they were written in and are never parsed and written
 * again, which would round a 64-bit integer and turn 1.0 into 1.
 */

import { decodeText, JSON_TYPE } from "../../sdk/base/body.ts";
import type { Message, SendOptions } from "../../sdk/base/types.ts";
import { messageOf } from "../../support/errors.ts";
import { formatSize, HandlerFailure } from "../failure.ts";
import { traceOf } from "../lineage.ts";
import { excerpt } from "./frames.ts";

/** Marks a body as the JSON array of a tuple's values. Its value is the version of this format. */
const TUPLE_HEADER = "x-multilang-tuple";
const TUPLE_VERSION = 1;
const STREAM_HEADER = "x-multilang-stream";
const COMPONENT_HEADER = "x-multilang-component";
const TASK_HEADER = "x-multilang-task";

export const DEFAULT_STREAM = "default";

/** What an emit takes over from the message that it stems from. */
export type Lineage = Pick<SendOptions, "messageId" | "headers">;

export function tupleOptions(
  component: string,
  task: number,
  stream: string,
  { messageId, headers }: Lineage,
): SendOptions {
  return {
    messageId,
    contentType: "application/json",
    headers: {
      ...headers,
      [TUPLE_HEADER]: TUPLE_VERSION,
      [STREAM_HEADER]: stream,
      [COMPONENT_HEADER]: component,
      [TASK_HEADER]: task,
    },
  };
}

/** The members of a bolt's input, but for its id. Throws if no tuple can hold the message. */
export function tupleMembers(message: Message, maxBytes: number): string {
  // A small packed body can grow, and grow again as JSON, until the worker has no memory left for the others.
  const tuple = message.raw.length <= maxBytes ? values(message) : undefined;
  if (tuple === undefined || tuple.length > maxBytes) {
    throw undecodable(`as a tuple, the body is larger than --max-output ${formatSize(maxBytes)}`);
  }
  const { [STREAM_HEADER]: stream, [COMPONENT_HEADER]: component, [TASK_HEADER]: task } = message.headers;
  const trace = traceOf(message);
  return portable(
    `"comp":${JSON.stringify(typeof component === "string" ? component : message.queue)},` +
      `"stream":${JSON.stringify(isUserStream(stream) ? stream : DEFAULT_STREAM)},` +
      `"task":${typeof task === "number" && Number.isInteger(task) && task > 0 ? task : 0},` +
      (trace["traceparent"] ? `"trace":${JSON.stringify(trace)},` : "") +
      `"tuple":${tuple}`,
  );
}

/** A message must not pass for a heartbeat or a tick. */
function isUserStream(stream: unknown): stream is string {
  return typeof stream === "string" && !stream.startsWith("__");
}

function values({ raw, headers, properties }: Message): string {
  const version = headers[TUPLE_HEADER];
  if (version !== undefined && version !== TUPLE_VERSION) {
    throw undecodable(`${TUPLE_HEADER} is ${excerpt(version)}; this worker reads ${TUPLE_VERSION}`);
  }
  let text: string;
  try {
    text = decodeText(raw, properties.contentType).replace(/^\uFEFF/, "");
  } catch {
    throw undecodable(
      "the body is not UTF-8 text, or text in the charset that it names, and a tuple cannot hold bytes",
    );
  }
  if (version === undefined && !JSON_TYPE.test(properties.contentType ?? "")) return JSON.stringify([text]);
  let parsed: unknown;
  try {
    parsed = JSON.parse(text);
  } catch (error) {
    throw undecodable(`the body is marked as JSON and is not: ${messageOf(error)}`);
  }
  if (version === undefined) return `[${text}]`;
  if (!Array.isArray(parsed)) throw undecodable("the body is marked as a tuple and is not a JSON array");
  return text;
}

function undecodable(reason: string): HandlerFailure {
  return new HandlerFailure("undecodable", reason, { nextStep: "dead" });
}

/** The same JSON on one line of ASCII, which a process reads rightly whatever its locale. */
export function portable(json: string): string {
  return json.replace(/[\n\r\u0080-\uffff]/g, (character) => {
    const code = character.charCodeAt(0);
    return code < 0x80 ? " " : `\\u${code.toString(16).padStart(4, "0")}`;
  });
}

/** The text of one member of a valid JSON object. As in `JSON.parse`, the last of a name counts. */
export function rawMember(json: string, name: string): string | undefined {
  let found: string | undefined;
  let depth = 0;
  let memberStart = 0;
  let valueStart = -1;
  for (let at = 0; at < json.length; at++) {
    const character = json[at];
    if (character === '"') {
      for (at++; at < json.length && json[at] !== '"'; at++) if (json[at] === "\\") at++;
    } else if (character === "{" || character === "[") {
      if (depth++ === 0) memberStart = at + 1;
    } else if (depth > 1) {
      if (character === "}" || character === "]") depth--;
    } else if (character === ":") {
      valueStart = JSON.parse(json.slice(memberStart, at)) === name ? at + 1 : -1;
    } else if (character === "," || character === "}") {
      if (valueStart >= 0) found = json.slice(valueStart, at).trim();
      memberStart = at + 1;
    }
  }
  return found;
}
