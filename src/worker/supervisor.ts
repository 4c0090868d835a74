/** Starts handlers, holds them to their CPU and memory, and sees that no descendant outlives one. */

import { randomBytes } from "node:crypto";
import { tmpdir } from "node:os";
import type { Logger } from "pino";
import { messageOf, UserError } from "../support/errors.ts";
import { checkLaunch, type Launch } from "./command.ts";
import { formatDuration, formatSize } from "./failure.ts";
import { HandlerProcess, type ProcessHost, type ProcessOptions } from "./handler-process.ts";
import { SWEEP_DELAY_MS, USAGE_INTERVAL_MS } from "./limits.ts";
import {
  exists,
  MARK_VARIABLE,
  type Member,
  ProcessTable,
  proportionalBytes,
  residentBytes,
  sigkill,
} from "./process-table.ts";
import { Reaper } from "./reaper.ts";
import { Scratch } from "./scratch.ts";

export interface SpawnOptions extends ProcessOptions {
  /** Whether the CPU time used since the last call is forgiven. A long-lived process is charged per message. */
  readonly progressed?: () => boolean;
}

interface Watched {
  readonly mark: string;
  readonly progressed: (() => boolean) | undefined;
  forgivenCpuMs: number;
  wasOverMemory: boolean;
}

export class Supervisor implements ProcessHost {
  readonly launch: Launch;
  readonly log: Logger;
  readonly scratch: Scratch;
  readonly #prefix = `${randomBytes(8).toString("hex")}-`;
  readonly #table = new ProcessTable(this.#prefix);
  readonly #reaper: Reaper;
  readonly #watched = new Map<HandlerProcess, Watched>();
  /** Of the watched handlers, and of those that have ended since the last sweep. */
  readonly #sessions = new Map<number, string>();
  readonly #usageTimer: NodeJS.Timeout | undefined;
  #sweepTimer: NodeJS.Timeout | undefined;
  #spawned = 0;

  constructor(launch: Launch, log: Logger) {
    checkLaunch(launch);
    this.launch = launch;
    this.log = log;
    try {
      this.scratch = new Scratch(launch.identity);
    } catch (error) {
      throw new UserError(`cannot write to ${tmpdir()}; set TMPDIR to another folder (${messageOf(error)})`);
    }
    this.#reaper = new Reaper(() => ({
      prefix: this.#prefix,
      sessions: [...this.#sessions.keys()],
      folder: this.scratch.folder,
    }));
    if ((launch.cpuMs ?? launch.memoryBytes) !== undefined) {
      this.#usageTimer = setInterval(() => this.#checkUsage(), USAGE_INTERVAL_MS);
    }
  }

  get running(): number {
    return this.#watched.size;
  }

  spawn(options: SpawnOptions): HandlerProcess {
    const mark = this.#prefix + ++this.#spawned;
    const handler = new HandlerProcess(this, { ...options, env: { ...options.env, [MARK_VARIABLE]: mark } });
    if (handler.pid === undefined) return handler;
    this.#watched.set(handler, {
      mark,
      progressed: options.progressed,
      forgivenCpuMs: 0,
      wasOverMemory: false,
    });
    this.#sessions.set(handler.pid, mark);
    this.#reaper.update();
    return handler;
  }

  sweep(handler: HandlerProcess, when: "now" | "soon"): void {
    if (handler.pid === undefined || !this.#watched.delete(handler)) return;
    if (when === "soon" && !exists(-handler.pid)) {
      this.#sweepTimer ??= setTimeout(() => this.#killStrays(), SWEEP_DELAY_MS);
      return;
    }
    // The search goes first, since a member of the group may be all that gives its children away.
    this.#killStrays();
    sigkill(-handler.pid);
  }

  /** Kills whatever still runs. */
  async close(): Promise<void> {
    clearInterval(this.#usageTimer);
    const handlers = [...this.#watched.keys()];
    for (const handler of handlers) handler.kill("aborted", "was stopped with the worker");
    this.#killStrays();
    await Promise.all(handlers.map(({ ended }) => ended));
    this.scratch.remove(this.scratch.folder);
  }

  /** Kills every process of every handler that is no longer watched. */
  #killStrays(): void {
    clearTimeout(this.#sweepTimer);
    this.#sweepTimer = undefined;
    const live = new Set([...this.#watched.values()].map(({ mark }) => mark));
    try {
      this.#table.kill(this.#sessions, (mark) => !live.has(mark));
    } catch (error) {
      // Such as being out of descriptors. The sessions are kept for the next sweep.
      return this.log.error({ reason: messageOf(error) }, "cannot search for the descendants of handlers");
    }
    // Once a session is empty its number may go to a stranger.
    for (const [session, mark] of this.#sessions) if (!live.has(mark)) this.#sessions.delete(session);
    this.#reaper.update();
  }

  #checkUsage(): void {
    if (this.#watched.size === 0) return;
    let members: Member[];
    try {
      members = this.#table.scan(this.#sessions);
    } catch (error) {
      return this.log.error({ reason: messageOf(error) }, "cannot measure the CPU and memory of handlers");
    }
    for (const [handler, watched] of this.#watched) {
      const own = members.filter(({ mark }) => mark === watched.mark);
      if (handler.running) this.#enforce(handler, watched, own);
    }
  }

  #enforce(handler: HandlerProcess, watched: Watched, members: readonly Member[]): void {
    const { cpuMs, memoryBytes } = this.launch;
    const total = (measure: (member: Member) => number): number =>
      members.reduce((sum, member) => sum + measure(member), 0);

    const usedMs = total((member) => member.cpuMs);
    if (watched.progressed?.()) watched.forgivenCpuMs = usedMs;
    if (cpuMs !== undefined && usedMs - watched.forgivenCpuMs > cpuMs) {
      return handler.kill("cpu", `used more CPU time than --cpu ${formatDuration(cpuMs)}`);
    }

    if (memoryBytes === undefined) return;
    const over =
      total(({ pid }) => residentBytes(pid)) > memoryBytes &&
      total(({ pid }) => proportionalBytes(pid)) > memoryBytes;
    // Between vfork and exec, a child shows all of its parent's memory as its own.
    if (over && (watched.wasOverMemory || members.length === 1)) {
      handler.kill("memory", `used more memory than --memory ${formatSize(memoryBytes)}`);
    }
    watched.wasOverMemory = over;
  }
}
