import { readdirSync, readFileSync } from "node:fs";
import type { Rabbit } from "../../src/dev/rabbit.ts";
import { until } from "./until.ts";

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
export async function freeze(broker: Rabbit) {
  const { pid } = broker;
  const isStopped = (thread: string) => /^State:\s+T/m.test(readProc(pid, `task/${thread}/status`));
  broker.freeze();
  await until(() => readdirSync(`/proc/${pid}/task`).every(isStopped));
}

/** The names of running processes with this text in their environment. RabbitMQ 4's are run by a loader. */
export function processesMentioning(text: string): string[] {
  return readdirSync("/proc")
    .filter((name) => /^\d+$/.test(name) && readProc(name, "environ").includes(text))
    .map((pid) => /([\w.]+)\.real\0/.exec(readProc(pid, "cmdline"))?.[1] ?? readProc(pid, "comm").trim());
}
