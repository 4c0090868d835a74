/**
 * Writes to standard output, and tells when its reader has read it. A write only shows that the bytes are in the
 * pipe, which holds 64 KiB and drops them when its reader ends.
 */

import { accessSync, closeSync, constants, fstatSync, openSync, readSync } from "node:fs";
import { Socket, type SocketConstructorOpts } from "node:net";
import { setImmediate, setTimeout as sleep } from "node:timers/promises";
import { codeOf } from "../support/errors.ts";
import { MiB } from "../support/units.ts";

/** By this name Linux opens the reading end too. */
const STDOUT = "/proc/self/fd/1";
const MAX_PIPE_BYTES = MiB;
/** Until then a look follows at once on the last, since a timer would take longer than a quick reader. */
const EAGER_MS = 1;
const MAX_PAUSE_MS = 20;
const READER_CHECK_MS = 250;

/** `untilRead` works on a `pipe`. A file or a terminal is `safe` without it, and anything else is `opaque`. */
export function outputKind(): "pipe" | "safe" | "opaque" {
  const stats = fstatSync(1);
  if (!stats.isFIFO()) return stats.isSocket() ? "opaque" : "safe";
  try {
    accessSync(STDOUT, constants.R_OK);
    return "pipe";
  } catch {
    return "opaque";
  }
}

export function write(bytes: string | Buffer): Promise<void> {
  return new Promise((resolve, reject) => {
    process.stdout.write(bytes, (error) => (error ? reject(error) : resolve()));
  });
}

/** Resolves once the pipe is empty. Rejects with EPIPE if its reader goes first. */
export async function untilRead(): Promise<void> {
  const startedMs = performance.now();
  let checkedMs = 0;
  while (await hasUnread()) {
    const waitedMs = performance.now() - startedMs;
    if (waitedMs - checkedMs > READER_CHECK_MS) {
      // Only a write shows that the reader has gone, and there is nothing else to write.
      await write(takeBack());
      checkedMs = waitedMs;
    }
    if (waitedMs > EAGER_MS) await sleep(Math.min(waitedMs / 8, MAX_PAUSE_MS));
  }
}

/** Node has no `poll`. But a socket with no room to read into takes nothing, and fails as soon as it would read. */
async function hasUnread(): Promise<boolean> {
  const onread = { buffer: Buffer.alloc(0), callback: (): void => {} };
  const options = { fd: openReadingEnd(), writable: false, onread };
  const socket = new Socket(options as SocketConstructorOpts).on("error", () => {}).resume();
  // The event loop polls between these two.
  await setImmediate();
  await setImmediate();
  const failed = socket.destroyed;
  socket.destroy();
  return failed;
}

function takeBack(): Buffer {
  const fd = openReadingEnd();
  const unread = Buffer.allocUnsafe(MAX_PIPE_BYTES);
  try {
    return unread.subarray(0, readSync(fd, unread));
  } catch (error) {
    if (codeOf(error) !== "EAGAIN") throw error;
    return Buffer.alloc(0);
  } finally {
    closeSync(fd);
  }
}

/** It must be closed before the next write, which would count it as a reader. */
function openReadingEnd(): number {
  return openSync(STDOUT, constants.O_RDONLY | constants.O_NONBLOCK);
}
