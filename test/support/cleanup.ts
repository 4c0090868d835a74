import { mkdtempSync } from "node:fs";
import { rm } from "node:fs/promises";
import { tmpdir } from "node:os";
import { join } from "node:path";

const tasks: (() => unknown)[] = [];

export function onCleanup(task: () => unknown) {
  tasks.push(task);
}

/** Ends everything these helpers started, newest first. It runs after each test file; scripts call it. */
export async function cleanup() {
  for (let task = tasks.pop(); task; task = tasks.pop()) await task();
}

export function tempDir(): string {
  const dir = mkdtempSync(join(tmpdir(), "warren-test-"));
  onCleanup(() => rm(dir, { recursive: true, force: true, maxRetries: 5 }));
  return dir;
}
