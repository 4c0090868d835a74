/** The handler's command, checked before any message is taken: later, every message would look poisonous. */

import { spawnSync } from "node:child_process";
import { accessSync, closeSync, constants, openSync, readSync, statSync } from "node:fs";
import { basename, delimiter, resolve } from "node:path";
import { messageOf, UserError } from "../support/errors.ts";
import { KiB } from "../support/units.ts";
import type { Identity } from "./identity.ts";
import { DATA_HEADROOM_BYTES } from "./limits.ts";

export interface Resources {
  readonly cpuMs?: number | undefined;
  readonly memoryBytes?: number | undefined;
  readonly openFiles?: number | undefined;
}

export interface Launch extends Resources {
  readonly command: readonly string[];
  readonly env: Readonly<Record<string, string>>;
  readonly identity?: Identity | undefined;
}

/** The command, behind a shell that sets the kernel's limits and then becomes it. */
export function limitedCommand({ memoryBytes, openFiles }: Resources, command: readonly string[]): string[] {
  const limits = [
    memoryBytes && `ulimit -d ${Math.ceil((memoryBytes + DATA_HEADROOM_BYTES) / KiB)}`,
    openFiles && `ulimit -n ${openFiles}`,
  ].filter(Boolean);
  if (limits.length === 0) return [...command];
  return ["/bin/sh", "-c", `${limits.join(" && ")} && exec "$@"`, "warren", ...command];
}

export function checkLaunch(launch: Launch): void {
  if (process.platform === "win32") throw new UserError("warren worker needs a Unix system; use WSL");
  if (process.platform !== "linux" && (launch.cpuMs ?? launch.memoryBytes) !== undefined) {
    throw new UserError("--cpu and --memory need Linux");
  }
  const path = findCommand(launch);
  // Only a real process can tell whether the limits can be set, and what the handler's user may run.
  const [file = "", ...args] = limitedCommand(launch, ["/bin/sh", "-c", '[ -x "$0" ] || exit 77', path]);
  const { uid, gid } = launch.identity ?? {};
  const { status, stderr, error } = spawnSync(file, args, { uid, gid, encoding: "utf8", timeout: 30_000 });
  if (status === 77) throw new UserError(`cannot run ${path}: user ${uid} may not execute it`);
  if (status !== 0) {
    throw new UserError(
      `cannot start a handler with these limits: ${error ? messageOf(error) : stderr.trim()}`,
    );
  }
}

/** The path of the program. Throws if it, or the interpreter on its first line, cannot be run. */
export function findCommand({ command: [name = ""], env }: Launch): string {
  const path = find(name, env, `"${name}"`);
  const line = /^(\uFEFF?)#![ \t]*([^\n]*)/.exec(readStart(path));
  if (!line) return path;
  const [, bom, text = ""] = line;
  if (bom || text.endsWith("\r")) {
    const fault = bom ? "starts with a byte order mark" : "has Windows line endings";
    throw new UserError(`cannot run "${name}": it ${fault}, so the system cannot read its #! line`);
  }
  const [interpreter = "", argument] = text.trim().split(/\s+/);
  find(resolve(interpreter), env, `${interpreter}, the interpreter of "${name}"`);
  if (basename(interpreter) === "env" && argument && /^\w[^=]*$/.test(argument)) {
    find(argument, env, `${argument}, the interpreter of "${name}"`);
  }
  return path;
}

function find(name: string, env: Launch["env"], what: string): string {
  const folders = name.includes("/") ? [""] : (env["PATH"] ?? "/usr/bin:/bin").split(delimiter);
  const existing = folders.map((folder) => resolve(folder, name)).filter((path) => name && permits(path));
  const path = existing.find((each) => statSync(each).isFile() && permits(each, constants.X_OK));
  if (path) return path;
  if (existing[0]) {
    const fault = statSync(existing[0]).isFile() ? "is not executable (try chmod +x)" : "is not a file";
    throw new UserError(`cannot run ${what}: ${existing[0]} ${fault}`);
  }
  if (name.includes("/")) throw new UserError(`cannot run ${what}: there is no such file`);
  const hint = name && permits(name) ? ` (for the file in this folder, write ./${name})` : "";
  throw new UserError(`cannot run ${what}: it is not on the PATH${hint}`);
}

function permits(path: string, mode: number = constants.F_OK): boolean {
  try {
    accessSync(path, mode);
    return true;
  } catch {
    return false;
  }
}

function readStart(path: string): string {
  if (!permits(path, constants.R_OK)) return "";
  const fd = openSync(path, "r");
  try {
    const start = Buffer.alloc(256);
    return start.toString("utf8", 0, readSync(fd, start));
  } finally {
    closeSync(fd);
  }
}
