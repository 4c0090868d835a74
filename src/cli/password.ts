/** Passwords that change, such as OAuth 2 tokens. The SDK asks again before one expires. */

import { execFile } from "node:child_process";
import { readFile } from "node:fs/promises";
import { messageOf, UserError } from "../support/errors.ts";
import { encodingOf } from "../support/text.ts";
import { KiB } from "../support/units.ts";

const COMMAND_TIMEOUT_MS = 8000;
const MAX_OUTPUT_BYTES = 64 * KiB;
const STDERR_CHARACTERS = 300;

export interface PasswordFlags {
  readonly passwordFile?: string;
  readonly passwordCommand?: string;
}

/** An empty variable counts as unset. */
export function passwordOf({
  passwordFile,
  passwordCommand,
}: PasswordFlags): (() => Promise<string>) | undefined {
  if (passwordFile && passwordCommand)
    throw new UserError("give either --password-file or --password-command");
  if (passwordFile) return async () => lineOf(await readFile(passwordFile), passwordFile);
  if (passwordCommand)
    return async () => lineOf(await outputOf(passwordCommand), "the output of --password-command");
  return undefined;
}

function lineOf(bytes: Buffer, source: string): string {
  const lines = new TextDecoder(encodingOf(bytes))
    .decode(bytes)
    .split(/[\r\n]+/)
    .filter((line) => line.trim());
  if (lines.length !== 1) throw new UserError(`${source} must be one line, and has ${lines.length}`);
  return lines[0]!;
}

/** Node's own error would quote the command, which may hold a client secret. */
function outputOf(command: string): Promise<Buffer> {
  const options = {
    encoding: "buffer",
    timeout: COMMAND_TIMEOUT_MS,
    killSignal: "SIGKILL",
    maxBuffer: MAX_OUTPUT_BYTES,
  } as const;
  return new Promise((resolve, reject) => {
    execFile("/bin/sh", ["-c", command], options, (error, stdout, stderr) => {
      if (!error) return resolve(stdout);
      const how =
        typeof error.code === "number"
          ? `exited with code ${error.code}`
          : error.signal
            ? `was killed by ${error.signal} (it has ${COMMAND_TIMEOUT_MS / 1000} s)`
            : `failed: ${messageOf(error)}`;
      const said = stderr.toString().trim().slice(-STDERR_CHARACTERS);
      reject(new UserError(`--password-command ${how}${said && `: ${said}`}`));
    }).stdin?.end();
  });
}
