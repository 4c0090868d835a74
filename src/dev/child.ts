/** Child processes that cannot outlive this one. */

import { type ChildProcessByStdio, spawn } from "node:child_process";
import type { Socket } from "node:net";
import { createInterface } from "node:readline";
import type { Readable } from "node:stream";

const TAIL_CHARACTERS = 16_384;

/**
 * Descriptor 3 is a pipe that only the parent writes to, so it ends when the parent does, even by SIGKILL.
 * A subshell waits for that and kills the process group, while the shell itself becomes the command.
 */
const TETHER = '(trap "" HUP INT TERM; read _ <&3; kill -KILL 0) >/dev/null 2>&1 & exec "$@" 3<&-';

export interface ChildOptions {
  readonly env?: NodeJS.ProcessEnv;
  readonly cwd?: string;
  /** Each line of standard output. */
  readonly onLine?: (line: string) => unknown;
}

export interface Exit {
  readonly code: number | null;
  readonly signal: NodeJS.Signals | null;
}

/** Runs in a session of its own, so Ctrl-C reaches only the parent, which chooses the order of stopping. */
export class Child {
  readonly process: ChildProcessByStdio<null, Readable, Readable>;
  /** Settles once the process has ended and its output has been read. It never rejects. */
  readonly exited: Promise<Exit>;
  #tail = "";

  constructor(command: readonly string[], { env, cwd, onLine }: ChildOptions = {}) {
    const child = spawn("/bin/sh", ["-c", TETHER, "sh", ...command], {
      env,
      cwd,
      detached: true,
      stdio: ["ignore", "pipe", "pipe", "pipe"],
    });
    this.process = child as ChildProcessByStdio<null, Readable, Readable>;
    const remember = (text: string): void => {
      this.#tail = (this.#tail + text).slice(-TAIL_CHARACTERS);
    };
    this.process.stdout.setEncoding("utf8").on("data", remember);
    this.process.stderr.setEncoding("utf8").on("data", remember);
    if (onLine) createInterface({ input: this.process.stdout }).on("line", onLine);
    child.on("error", (error) => remember(error.message));
    child.on("exit", () => child.stdio[3]?.destroy());
    this.exited = new Promise((resolve) => child.on("close", (code, signal) => resolve({ code, signal })));
  }

  get pid(): number {
    if (this.process.pid === undefined) throw new Error(`the process did not start: ${this.#tail}`);
    return this.process.pid;
  }

  get running(): boolean {
    return this.process.exitCode === null && this.process.signalCode === null;
  }

  /** The end of what it wrote to standard output and standard error. */
  get output(): string {
    return this.#tail;
  }

  signal(signal: NodeJS.Signals): void {
    this.process.kill(signal);
  }

  kill(): Promise<Exit> {
    this.signal("SIGKILL");
    return this.exited;
  }

  /** SIGTERM, and SIGKILL if that has not ended it in time. */
  async stop(timeoutMs: number): Promise<Exit> {
    this.signal("SIGTERM");
    this.signal("SIGCONT");
    return this.endWithin(timeoutMs);
  }

  async endWithin(timeoutMs: number): Promise<Exit> {
    const timer = setTimeout(() => this.signal("SIGKILL"), timeoutMs);
    return this.exited.finally(() => clearTimeout(timer));
  }

  /** Lets this process exit while the child runs, which then ends the child. */
  unref(): this {
    this.process.unref();
    for (const stream of this.process.stdio) (stream as Socket | null)?.unref();
    return this;
  }
}

/** Resolves to standard output, or rejects with the end of what the command said. */
export async function run(
  command: readonly string[],
  { timeoutMs = 120_000, ...options }: ChildOptions & { readonly timeoutMs?: number } = {},
): Promise<string> {
  const child = new Child(command, options);
  let stdout = "";
  child.process.stdout.on("data", (text: string) => (stdout += text));
  const { code, signal } = await child.endWithin(timeoutMs);
  if (code === 0) return stdout;
  const ending = signal ? `was killed by ${signal} (its deadline is ${timeoutMs} ms)` : `exited with ${code}`;
  throw new Error(`${command[0]} ${ending}: ${lastLines(child.output)}`);
}

export function lastLines(text: string, count = 5): string {
  const lines = text.split("\n").map((line) => line.trim());
  return lines.filter(Boolean).slice(-count).join(" | ");
}
