/** The handler's command, checked before any message is taken: later, every message would look poisonous. */

import { spawnSync } from "node:child_process";
import { accessSync, closeSync, constants, openSync, readSync, statSync } from "node:fs";
import { basename, delimiter, resolve } from "node:path";
import { messageOf, UserError } from "../support/errors.ts";
import { encodingOf } from "../support/text.ts";
import { KiB } from "../support/units.ts";
import type { Identity } from "./identity.ts";
import { DATA_HEADROOM_BYTES } from "./limits.ts";
import { innerCommand, isShell, type Script, scriptOf } from "./script.ts";

const CHECKED_BYTES = 64 * KiB;
const MEND = "convert it with dos2unix";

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

/** The path of the program. Throws if it, its interpreter or its script cannot be run. */
export function findCommand({ command, env }: Pick<Launch, "command" | "env">): string {
  const [name = ""] = command;
  const path = find(name, env, `"${name}"`);
  checkProgram(name, path, env);
  const inner = innerCommand(command);
  const [innerName = ""] = inner;
  // A bare word may be a shell's own command, or be found on a PATH that the wrapper sets.
  if (inner !== command && innerName.includes("/") && !/[= ]/.test(innerName)) {
    checkProgram(innerName, find(innerName, env, `"${innerName}"`), env);
  }
  const script = scriptOf(inner);
  if (script) checkScript(script, env);
  return path;
}

function checkProgram(name: string, path: string, env: Launch["env"]): void {
  const start = readStart(path);
  const line = /^(\uFEFF?)#![ \t]*([^\n]*)/.exec(start.toString());
  // The system gives a text with no such line to the shell.
  if (!line) return checkShellText(name, start);
  const [, bom, text = ""] = line;
  if (bom || text.endsWith("\r")) {
    const fault = bom ? "starts with a byte order mark" : "has Windows line endings";
    throw new UserError(`cannot run "${name}": it ${fault}, so the system cannot read its #! line; ${MEND}`);
  }
  const words = text.trim().split(/\s+/);
  const [interpreter = "", argument] = words;
  find(resolve(interpreter), env, `${interpreter}, the interpreter of "${name}"`);
  if (basename(interpreter) === "env" && argument && /^\w[^=]*$/.test(argument)) {
    find(argument, env, `${argument}, the interpreter of "${name}"`);
  }
  if (isShell(innerCommand(words)[0]!)) checkShellText(name, start);
}

function checkScript({ path, interpreter, isShell }: Script, env: Launch["env"]): void {
  // Bash also looks for a script on the PATH.
  const found = [path, ...(isShell ? candidates(path, env) : [])].find((each) => permits(each));
  if (!found) throw new UserError(`cannot run ${interpreter} ${path}: there is no file ${resolve(path)}`);
  if (isShell) checkShellText(path, readStart(found));
}

/** A shell skips the lines that it cannot read, `set -e` among them, and then reports a success. */
function checkShellText(name: string, start: Buffer): void {
  // After a NUL comes a program, or an archive that the script carries.
  const [text = ""] = start.toString().split("\0", 1);
  const fault =
    (encodingOf(start) !== "utf-8" && "is UTF-16") ||
    (text.startsWith("\uFEFF") && "starts with a byte order mark") ||
    (text.includes("\r\n") && "has Windows line endings");
  if (fault) throw new UserError(`cannot run "${name}": it ${fault}, which a shell misreads; ${MEND}`);
}

function candidates(name: string, env: Launch["env"]): string[] {
  const folders = name.includes("/") ? [""] : (env["PATH"] ?? "/usr/bin:/bin").split(delimiter);
  return folders.map((folder) => resolve(folder, name));
}

function find(name: string, env: Launch["env"], what: string): string {
  const existing = candidates(name, env).filter((path) => name && permits(path));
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

function readStart(path: string): Buffer {
  if (!permits(path, constants.R_OK) || !statSync(path).isFile()) return Buffer.alloc(0);
  const fd = openSync(path, "r");
  try {
    const start = Buffer.allocUnsafe(CHECKED_BYTES);
    return start.subarray(0, readSync(fd, start));
  } finally {
    closeSync(fd);
  }
}
