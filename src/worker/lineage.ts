/** What a handler, and each message that it makes, takes over from the message that it was given. */

import { createHash } from "node:crypto";
import { textOf } from "../sdk/base/headers.ts";
import type { Message } from "../sdk/base/types.ts";
import { TRACE_FIELDS } from "../support/trace.ts";
import { MAX_TRACE_FIELD_BYTES } from "./limits.ts";

/** Another client's oversized field must not fail the send of a handler's output. */
export function traceOf({ headers }: Pick<Message, "headers">): Record<string, string> {
  const trace: Record<string, string> = {};
  for (const name of TRACE_FIELDS) {
    const value = textOf(headers[name]);
    if (value && Buffer.byteLength(value) <= MAX_TRACE_FIELD_BYTES) trace[name] = value;
  }
  return trace;
}

/**
 * The same on every run, so that the next consumer skips what a rerun makes again. An input that would not be
 * skipped itself gives none: the next one like it may be another message.
 */
export function outputId({ queue, identity }: Message, ...which: (string | number)[]): string | undefined {
  if (identity === undefined) return undefined;
  return createHash("sha256")
    .update(JSON.stringify([queue, identity, ...which]))
    .digest("hex")
    .slice(0, 32);
}
