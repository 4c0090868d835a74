import type { Outcome } from "../sdk/base/types.ts";
import { type Cause, CAUSES } from "./failure.ts";

function zeroFor<Key extends string>(keys: readonly Key[]): Record<Key, number> {
  return Object.fromEntries(keys.map((key) => [key, 0])) as Record<Key, number>;
}

/** Totals since the start. They are plain numbers, so a worker that nobody scrapes pays nothing for them. */
export class WorkerCounts {
  readonly outcomes = zeroFor<Outcome["type"]>([
    "handled",
    "duplicate",
    "retried",
    "dead-lettered",
    "requeued",
    "expired",
  ]);
  readonly failures = zeroFor<Cause>(CAUSES);
  readonly restarts = zeroFor<Cause>(CAUSES);
  readonly emits = zeroFor(["confirmed", "failed", "unrouted"]);
}
