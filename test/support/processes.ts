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

/** The names of running processes with this text in their environment. */
export function processesMentioning(text: string): string[] {
  return readdirSync("/proc")
    .filter((name) => /^\d+$/.test(name) && readProc(name, "environ").includes(text))
    .map((pid) => readProc(pid, "comm").trim());
}
