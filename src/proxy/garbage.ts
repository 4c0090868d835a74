/** Collects buffers that are no longer used, where waiting for V8 would take the process past its limit. */

import { setFlagsFromString } from "node:v8";
import { runInNewContext } from "node:vm";
import { MiB } from "../support/units.ts";

/** Resident memory may pass `limits.processBytes` by 200 MiB. Node itself takes half, and V8 lets 64 MiB of buffers lie. */
const EASY_BYTES = 100 * MiB;
/** Less than this is not worth a collection. */
const GARBAGE_BYTES = 12 * MiB;
/** Collecting may take up one part in this many of the time. */
const COST_SHARE = 5;

let collect: (() => void) | undefined;
let keptBytes = 0;
let restUntilMs = 0;

export function collectIfOver(limitBytes: number): void {
  const beganMs = performance.now();
  if (beganMs < restUntilMs || process.memoryUsage.rss() < limitBytes + EASY_BYTES) return;
  const { arrayBuffers } = process.memoryUsage();
  keptBytes = Math.min(keptBytes, arrayBuffers);
  if (arrayBuffers < keptBytes + GARBAGE_BYTES) return;
  if (!collect) {
    setFlagsFromString("--expose-gc");
    collect = runInNewContext("gc") as () => void;
  }
  const cpuBefore = process.cpuUsage();
  collect();
  const { user, system } = process.cpuUsage(cpuBefore);
  keptBytes = process.memoryUsage().arrayBuffers;
  restUntilMs = beganMs + (COST_SHARE * (user + system)) / 1000;
}
