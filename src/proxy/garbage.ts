/** Steers V8's collector, which by itself would cost large messages too much, and take the process past its limit. */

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
const BULK_TICK_BYTES = 2 * MiB;
const ROOMY_MS = 10_000;

let isRoomy = false;
let roomyUntilMs = 0;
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

/** To be called on every tick, with what all sockets have read since the last. */
export function tendHeap(limitBytes: number, tickBytes: number): void {
  makeRoom(tickBytes);
  collectIfOver(limitBytes);
}

/**
 * V8 counts buffers against the heap's room to grow. With its usual room, large messages cause one full collection
 * after another, which doubles their cost. More room at other times would only let garbage lie.
 */
function makeRoom(tickBytes: number): void {
  const nowMs = performance.now();
  if (tickBytes >= BULK_TICK_BYTES) roomyUntilMs = nowMs + ROOMY_MS;
  if (isRoomy === nowMs < roomyUntilMs) return;
  isRoomy = !isRoomy;
  setFlagsFromString(`--heap-growing-percent=${isRoomy ? 300 : 0}`);
}

function collectIfOver(limitBytes: number): void {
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
