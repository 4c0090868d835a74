/** Puts a handler's error into words, for a retry, a dead letter or a reply. */

import { inspect } from "node:util";
import { messageOf } from "../../support/errors.ts";
import { HandlerAbortedError, HandlerError } from "../base/errors.ts";
import { type Failure, head, tail } from "../base/headers.ts";
import * as limits from "../base/limits.ts";

/** `refusal` is why a retry that was due could not be stored. */
export function failureOf(queue: string, attempts: number, error: unknown, refusal?: unknown): Failure {
  const own = error instanceof HandlerError ? error : undefined;
  const reason = own?.reason ?? (error instanceof HandlerAbortedError ? "timeout" : "error");
  return {
    queue,
    attempts,
    reason: head(String(reason), limits.SHORT_STRING_BYTES),
    error: head(describe(error), limits.ERROR_BYTES),
    stderr: own?.stderr ? tail(String(own.stderr), limits.STDERR_BYTES) : undefined,
    "failed-at": new Date().toISOString(),
    "retry-refused": refusal ? head(messageOf(refusal), limits.ERROR_BYTES) : undefined,
  };
}

/** A handler can throw anything, even an object that throws when it is read. */
export function describe(error: unknown): string {
  try {
    const parts: string[] = [];
    for (let link = error; parts.length < 4; link = (link as Error).cause) {
      const part = link instanceof Error || typeof link === "string" ? messageOf(link) : inspect(link);
      if (!parts.at(-1)?.includes(part)) parts.push(part);
      else parts.push("");
      if (!(link instanceof Error) || link.cause === undefined) break;
    }
    return parts.filter(Boolean).join(": ");
  } catch {
    return "an error that cannot be described";
  }
}
