/** Cleans up after the worker however it ends, SIGKILL included. */

import { type ChildProcessByStdio, spawn } from "node:child_process";
import type { Writable } from "node:stream";
import { fileURLToPath } from "node:url";
import { FIRST_RESTART_DELAY_MS } from "./limits.ts";

export interface Remains {
  readonly prefix: string;
  readonly sessions: readonly number[];
  readonly folder: string;
}

/**
 * Only the worker holds the other end of standard input, so `tail` ends when the worker does. Until then
 * the reaper is a shell, which costs no memory and is spared by whoever kills every `node`.
 */
const WAIT = 'trap "" HUP INT TERM; exec "$@" "$(command -p tail -n 1)"';
const SCRIPT = fileURLToPath(new URL("./reap.js", import.meta.url));

export class Reaper {
  readonly #remains: () => Remains;
  #child: ChildProcessByStdio<Writable, null, null> | undefined;

  constructor(remains: () => Remains) {
    this.#remains = remains;
    this.#start();
  }

  update(): void {
    const stdin = this.#child?.stdin;
    if (stdin && !stdin.writableNeedDrain) stdin.write(`${JSON.stringify(this.#remains())}\n`);
  }

  #start(): void {
    const child = spawn("/bin/sh", ["-c", WAIT, "warren-reaper", process.execPath, SCRIPT], {
      detached: true,
      cwd: "/",
      env: {},
      stdio: ["pipe", "ignore", "ignore"],
    });
    this.#child = child;
    child.on("error", () => {});
    child.on("close", () => setTimeout(() => this.#start(), FIRST_RESTART_DELAY_MS).unref());
    // There is no stream when the worker is out of descriptors.
    child.stdin?.on("error", () => {}).on("drain", () => this.update());
    this.update();
  }
}
