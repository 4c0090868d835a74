import { readdirSync, readFileSync } from "node:fs";

function readProc(pid: number | string, file: string) {
  try {
    return readFileSync(`/proc/${pid}/${file}`, "utf8");
  } catch {
    return "";
  }
}

/** A zombie has ended, though a container's first process may never collect it. */
export function isRunning(pid: number): boolean {
  return /^State:\s+[^ZX\s]/m.test(readProc(pid, "status"));
}

/** A busy process runs on for a moment after SIGSTOP, and each of its threads stops in its own time. */
export function isStopped(pid: number): boolean {
  const threads = readdirSync(`/proc/${pid}/task`);
  return threads.every((thread) => /^State:\s+T/m.test(readProc(pid, `task/${thread}/status`)));
}

/** The names of running processes with this text in their environment. RabbitMQ 4's are run by a loader. */
export function processesMentioning(text: string): string[] {
  return readdirSync("/proc")
    .filter((name) => /^\d+$/.test(name) && readProc(name, "environ").includes(text))
    .map((pid) => /([\w.]+)\.real\0/.exec(readProc(pid, "cmdline"))?.[1] ?? readProc(pid, "comm").trim());
}
