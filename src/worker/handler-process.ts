/** One running handler: its pipes, and why it ended. Both of its outputs are read for as long as it runs. */

import { type ChildProcess, spawn } from "node:child_process";
import { closeSync } from "node:fs";
import type { Socket } from "node:net";
import { setImmediate, setTimeout as sleep } from "node:timers/promises";
import type { Logger } from "pino";
import { messageOf } from "../support/errors.ts";
import { type Launch, limitedCommand } from "./command.ts";
import { type Cause, formatSize } from "./failure.ts";
import { KILL_TIMEOUT_MS, LINGER_MS, QUICK_RUN_MS, STOP_SIGNAL_WAIT_MS } from "./limits.ts";
import { OutputLog } from "./output.ts";
import type { OutputPipe } from "./output-pipe.ts";
import type { Scratch } from "./scratch.ts";

/** A refused allocation is no event to the kernel, so only the handler's last words can tell of it. */
const OUT_OF_MEMORY =
  /MemoryError|out of memory|(cannot|could not|failed to) allocate|allocation.* failed|bad_alloc|out of space|memory exhausted/i;

/** SIGHUP, SIGINT and SIGTERM, by name and as the exit codes that shells and runtimes make of them. */
const STOP_SIGNALS = new Set(["SIGHUP", "SIGINT", "SIGTERM", 129, 130, 143]);

export interface Ending {
  readonly cause: Cause;
  /** Continues "the handler ...". */
  readonly detail: string;
  /** Present if it exited by itself. */
  readonly code?: number;
  readonly signal?: string | null;
}

export interface ProcessOptions {
  /** The contents of standard input and of descriptor 3. Without them, standard input is a pipe. */
  readonly files?: { readonly stdin: Buffer; readonly fd3: Buffer };
  readonly env?: Readonly<Record<string, string>>;
  /** A chunk is valid only during the call. Without this, standard output is logged. */
  readonly onStdout?: ((chunk: Buffer) => void) | undefined;
  readonly logFields?: Readonly<Record<string, unknown>>;
}

export interface ProcessHost {
  readonly launch: Launch;
  readonly scratch: Scratch;
  readonly log: Logger;
  /** Kills the handler and its descendants. After a clean end, the search for strays may come later. */
  sweep(handler: HandlerProcess, when: "now" | "soon"): void;
}

export class HandlerProcess {
  /** Absent if it could not be started. */
  readonly pid: number | undefined;
  readonly stdin: Socket | undefined;
  readonly stderr: OutputLog;
  /** It has exited with 0, and a descendant may still add to the output that is its result. */
  lingering = false;
  /** Settles once it has ended and its output has been read. It never rejects. */
  readonly ended: Promise<Ending>;
  readonly #host: ProcessHost;
  readonly #outputs: OutputPipe[] = [];
  readonly #stdoutLog: OutputLog;
  #exited = false;
  #killedFor: Ending | undefined;
  #watchLater: NodeJS.Timeout | undefined;
  #giveUp: NodeJS.Timeout | undefined;
  #onExit!: (ending: Ending) => void;

  constructor(host: ProcessHost, { files, env, onStdout, logFields }: ProcessOptions) {
    const { launch, scratch, log } = host;
    const stdoutFields = { ...logFields, stream: "stdout" };
    const stderrFields = { ...logFields, stream: "stderr" };
    this.#host = host;
    this.#stdoutLog = new OutputLog(log, stdoutFields);
    this.stderr = new OutputLog(log, stderrFields);
    this.ended = new Promise<Ending>((resolve) => (this.#onExit = resolve)).then((exit) =>
      this.#finish(exit, files !== undefined && onStdout !== undefined),
    );

    const stdio: number[] = [];
    const addOutput = (onChunk: (chunk: Buffer) => void): void => {
      const { fd, end } = scratch.output(onChunk);
      stdio.push(fd);
      this.#outputs.push(end);
    };
    try {
      const input = files ? { fd: scratch.file(files.stdin), end: undefined } : scratch.input();
      stdio.push(input.fd);
      this.stdin = input.end;
      addOutput(onStdout ?? ((chunk) => this.#stdoutLog.write(chunk)));
      addOutput((chunk) => this.stderr.write(chunk));
      if (files) stdio.push(scratch.file(files.fd3));

      const [file = "", ...args] = limitedCommand(launch, launch.command);
      const { uid, gid } = launch.identity ?? {};
      const child = spawn(file, args, { env: { ...launch.env, ...env }, detached: true, stdio, uid, gid });
      this.pid = child.pid;
      for (const fields of [stdoutFields, stderrFields]) Object.assign(fields, { pid: child.pid });
      this.#watch(child);
      const watchOutputs = (): void => this.#outputs.forEach((output) => output.watch());
      if (files) this.#watchLater = setTimeout(watchOutputs, QUICK_RUN_MS);
      else watchOutputs();
    } catch (error) {
      this.#onExit(notStarted(error));
    } finally {
      for (const fd of stdio) closeSync(fd);
    }
    if (files) scratch.prepareFiles();
  }

  /** Whether it is still at work, as far as the worker knows. */
  get running(): boolean {
    return !this.#exited && !this.#killedFor;
  }

  get killed(): boolean {
    return this.#killedFor !== undefined;
  }

  /** The first cause given is the one that `ended` reports. */
  kill(cause: Cause, detail: string): void {
    if (this.#killedFor) return;
    this.#killedFor = { cause, detail };
    if (this.#exited) return;
    this.#host.sweep(this, "now");
    this.#giveUp = setTimeout(this.#onExit, KILL_TIMEOUT_MS, this.#killedFor);
  }

  /** Back-pressure. It ends with the process, whose last words must still be read. */
  holdStdout(hold: boolean): void {
    this.#outputs[0]?.hold(hold && this.running);
  }

  #watch(child: ChildProcess): void {
    child.on("error", (error) => this.#onExit(notStarted(error)));
    // Not "close", which would wait for every descendant that holds a pipe.
    child.on("exit", (code, signal) =>
      this.#onExit(
        code === null
          ? { cause: "signal", detail: `was killed by ${signal}`, signal }
          : { cause: "exit", detail: `exited with code ${code}`, code },
      ),
    );
  }

  async #finish(exit: Ending, stdoutIsResult: boolean): Promise<Ending> {
    const [stdout] = this.#outputs;
    clearTimeout(this.#watchLater);
    for (const output of this.#outputs) output.finish();
    if (stdoutIsResult && exit.code === 0 && this.running && stdout?.closed === false)
      await this.#linger(stdout);
    this.#exited = true;
    clearTimeout(this.#giveUp);
    this.stdin?.destroy();
    const drained = await this.#drained();
    this.#host.sweep(this, drained && exit.code === 0 && !this.stdin ? "soon" : "now");
    if (!drained) await this.#drained();
    for (const output of this.#outputs) output.destroy();
    this.#stdoutLog.end();
    this.stderr.end();
    if (STOP_SIGNALS.has(exit.signal ?? exit.code ?? 0)) await sleep(STOP_SIGNAL_WAIT_MS);
    return this.#killedFor ?? this.#explain(exit);
  }

  /** Only its end shows that the output is whole. Until then the handler counts as running, within its limits. */
  async #linger(stdout: OutputPipe): Promise<void> {
    const exitedMs = performance.now();
    this.lingering = true;
    await new Promise<void>((resolve) => (this.#onExit = stdout.onClose = () => resolve()));
    this.#exited = true;
    // A stop's signal may be what ended the writer. A quick filter is not made to wait long for that news.
    const waitMs = Math.floor(Math.min(performance.now() - exitedMs, STOP_SIGNAL_WAIT_MS));
    if (waitMs > 0) await sleep(waitMs).then(() => setImmediate());
    this.lingering = false;
  }

  #explain(exit: Ending): Ending {
    const { memoryBytes } = this.#host.launch;
    // Storm's libraries exit with 0 after a fatal error, so only a handler of one message can succeed by it.
    const succeeded = exit.code === 0 && !this.stdin;
    if (succeeded || memoryBytes === undefined || !OUT_OF_MEMORY.test(this.stderr.tail)) return exit;
    const detail = `ran out of memory (--memory ${formatSize(memoryBytes)}) and ${exit.detail}`;
    return { ...exit, cause: "memory", detail };
  }

  /** Whether both outputs reached their end in the time that descendants are given. */
  #drained(): boolean | Promise<boolean> {
    const done = (): boolean => this.#outputs.every((output) => output.closed);
    if (done()) return true;
    return new Promise((resolve) => {
      // If the worker itself was stalled, the timer comes first. The immediate lets the pipes be read.
      const timer = setTimeout(() => void setImmediate().then(() => resolve(done())), LINGER_MS);
      for (const output of this.#outputs) {
        output.onClose = () => {
          if (!done()) return;
          clearTimeout(timer);
          resolve(true);
        };
      }
    });
  }
}

function notStarted(error: unknown): Ending {
  return { cause: "start", detail: `could not be started: ${messageOf(error)}` };
}
