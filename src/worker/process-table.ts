/**
 * Finds a handler's descendants in /proc. Each handler leads a session and has a mark in its environment.
 * A process belongs to it by that session, by that mark or by its parent, so leaving the process group,
 * calling setsid or being orphaned is not enough to escape.
 */

import { readdirSync, readFileSync } from "node:fs";

export const MARK_VARIABLE = "WARREN_HANDLER";

/** Linux reports CPU time in hundredths of a second, whatever the kernel's own tick. */
const MS_PER_TICK = 10;
/** No pid comes round again this soon, so what was learned of it still holds. */
const MEMORY_OF_PIDS_MS = 1000;
const MAX_KILL_ROUNDS = 50;

export interface Member {
  readonly pid: number;
  /** The mark of its handler. */
  readonly mark: string;
  /** Its own and that of the children it has waited for. */
  readonly cpuMs: number;
}

interface Stat {
  readonly parent: number;
  readonly session: number;
  readonly cpuMs: number;
}

/** The mark of each handler, by its pid, which is also its session. */
export type Sessions = ReadonlyMap<number, string>;

export class ProcessTable {
  readonly #needle: string;
  readonly #prefix: string;
  /** A mark, or how many scans in a row found the pid to be a stranger. */
  #known = new Map<number, string | number>();
  #scannedAtMs = -Infinity;

  /** Every mark of this worker starts with the prefix. */
  constructor(prefix: string) {
    this.#prefix = prefix;
    this.#needle = `\0${MARK_VARIABLE}=${prefix}`;
  }

  scan(sessions: Sessions): Member[] {
    const before = performance.now() - this.#scannedAtMs < MEMORY_OF_PIDS_MS ? this.#known : new Map();
    const known = new Map<number, string | number>();
    const stats = new Map<number, Stat>();
    for (const pid of listPids()) {
      // One look is not enough: in the middle of exec, a process has no environment.
      if (before.get(pid) === 2) known.set(pid, 2);
      else {
        const stat = readStat(pid);
        if (stat) stats.set(pid, stat);
      }
    }

    const markOf = (pid: number): string | undefined => {
      const stat = stats.get(pid);
      if (stat && !known.has(pid)) {
        const earlier: unknown = before.get(pid);
        known.set(pid, earlier === 1 ? 2 : 1);
        const mark =
          typeof earlier === "string"
            ? earlier
            : (sessions.get(stat.session) ?? markOf(stat.parent) ?? this.#readMark(pid));
        if (mark !== undefined) known.set(pid, mark);
      }
      const found = known.get(pid);
      return typeof found === "string" ? found : undefined;
    };

    const members = [...stats].flatMap(([pid, { cpuMs }]) => {
      const mark = markOf(pid);
      return mark === undefined ? [] : [{ pid, mark, cpuMs }];
    });
    this.#known = known;
    this.#scannedAtMs = performance.now();
    return members;
  }

  /** Looks before it kills, while parents still vouch for children, and again for any forked meanwhile. */
  kill(sessions: Sessions, doomed: (mark: string) => boolean): void {
    const killed = new Set<number>();
    for (let round = 0; round < MAX_KILL_ROUNDS; round++) {
      const found = this.scan(sessions).filter(({ pid, mark }) => doomed(mark) && !killed.has(pid));
      if (found.length === 0) return;
      for (const { pid } of found) {
        sigkill(pid);
        killed.add(pid);
      }
    }
  }

  #readMark(pid: number): string | undefined {
    const rest = `\0${readProc(pid, "environ")}`.split(this.#needle, 2)[1];
    return rest === undefined ? undefined : this.#prefix + rest.split("\0", 1).join("");
  }
}

/** A negative pid is a process group. */
export function sigkill(pid: number): void {
  try {
    process.kill(pid, "SIGKILL");
  } catch {
    // It has ended already.
  }
}

export function exists(pid: number): boolean {
  try {
    return process.kill(pid, 0);
  } catch {
    return false;
  }
}

/** Without mapped files, which the kernel can drop. Pages shared after a fork count in each process. */
export function residentBytes(pid: number): number {
  return sumKiB(readProc(pid, "status"), /^Rss(?:Anon|Shmem):\s*(\d+)/gm);
}

/** The same, with shared pages divided among their users. It is slower to read. */
export function proportionalBytes(pid: number): number {
  return sumKiB(readProc(pid, "smaps_rollup"), /^Pss_(?:Anon|Shmem):\s*(\d+)/gm) || residentBytes(pid);
}

function sumKiB(text: string, pattern: RegExp): number {
  return 1024 * [...text.matchAll(pattern)].reduce((sum, match) => sum + Number(match[1]), 0);
}

function listPids(): number[] {
  return process.platform === "linux" ? readdirSync("/proc").map(Number).filter(Number.isInteger) : [];
}

function readStat(pid: number): Stat | undefined {
  const text = readProc(pid, "stat");
  if (text === "") return undefined;
  // The name before these fields may itself hold spaces and brackets.
  const fields = text.slice(text.lastIndexOf(")") + 2).split(" ", 15);
  const ticks = fields.slice(11).reduce((sum, field) => sum + Number(field), 0);
  return { parent: Number(fields[1]), session: Number(fields[3]), cpuMs: ticks * MS_PER_TICK };
}

function readProc(pid: number, file: string): string {
  try {
    return readFileSync(`/proc/${pid}/${file}`, "utf8");
  } catch {
    return "";
  }
}
