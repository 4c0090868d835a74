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

/** Most of what is read is soon copied or done with. V8 would let 32 MiB of that lie, though it is cheap to collect. */
const YOUNG_GARBAGE_BYTES = 2 * MiB;

let gc: ((options?: { type: "minor" }) => void) | undefined;
let isOver = false;
let readBytes = 0;
let keptBytes = 0;
let restUntilMs = 0;

function collect(options?: { type: "minor" }): void {
  if (!gc) setFlagsFromString("--expose-gc");
  gc ??= runInNewContext("gc") as NonNullable<typeof gc>;
  if (options) gc(options);
  else gc();
}

/** A socket has read this much into a buffer of its own. */
export function noteRead(sizeBytes: number): void {
  if (!isOver || (readBytes += sizeBytes) < YOUNG_GARBAGE_BYTES) return;
  readBytes = 0;
  collect({ type: "minor" });
}

export function collectIfOver(limitBytes: number): void {
  const beganMs = performance.now();
  isOver = process.memoryUsage.rss() >= limitBytes + EASY_BYTES;
  if (!isOver || beganMs < restUntilMs) return;
  const { arrayBuffers } = process.memoryUsage();
  keptBytes = Math.min(keptBytes, arrayBuffers);
  if (arrayBuffers < keptBytes + GARBAGE_BYTES) return;
  const cpuBefore = process.cpuUsage();
  collect();
  const { user, system } = process.cpuUsage(cpuBefore);
  keptBytes = process.memoryUsage().arrayBuffers;
  restUntilMs = beganMs + (COST_SHARE * (user + system)) / 1000;
}
