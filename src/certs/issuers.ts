/** The issuers that live outside this process. Each takes a CSR and resolves to a chain, both as PEM. */

import { spawn } from "node:child_process";
import { once } from "node:events";
import type { IncomingMessage } from "node:http";
import { request } from "node:https";
import type { Readable } from "node:stream";
import type { SecureContextOptions } from "node:tls";
import { codeOf, messageOf, UserError } from "../support/errors.ts";
import { MAX_PEM_BYTES } from "./files.ts";

export const ENDPOINT_PATH = "/v1/certificate";
const MAX_COMPLAINT_CHARACTERS = 300;

/** Rejects as soon as there is more than `maxBytes`. */
export async function readAll(stream: Readable, maxBytes: number): Promise<string> {
  const chunks: Buffer[] = [];
  let sizeBytes = 0;
  for await (const chunk of stream.iterator({ destroyOnReturn: false }) as AsyncIterable<Buffer>) {
    sizeBytes += chunk.length;
    if (sizeBytes > maxBytes) throw new UserError(`it sent more than ${maxBytes} bytes`);
    chunks.push(chunk);
  }
  return Buffer.concat(chunks).toString();
}

function complaint(text: string): string {
  return text
    .replace(/[\s\p{Cc}]+/gu, " ")
    .trim()
    .slice(-MAX_COMPLAINT_CHARACTERS);
}

interface CommandCall {
  readonly command: string | readonly string[];
  readonly cwd: string | undefined;
  readonly name: string;
  readonly signal: AbortSignal;
}

/** Errors never quote the command, which may hold a password. */
export async function askCommand(csr: string, { command, cwd, name, signal }: CommandCall): Promise<string> {
  signal.throwIfAborted();
  const [program = "", ...args] = typeof command === "string" ? ["/bin/sh", "-c", command] : command;
  // In a group of its own, so that a deadline ends its descendants too.
  const child = spawn(program, args, {
    cwd,
    detached: true,
    env: { ...process.env, WARREN_CERT_NAME: name },
  });
  let stderr = "";
  try {
    // A child that could not be started may have no pipes.
    await once(child, "spawn");
    child.stderr.setEncoding("utf8").on("data", (text: string) => (stderr = complaint(stderr + text)));
    // A command that fails early does not read its input.
    child.stdin.on("error", () => {}).end(csr);
    const [chain] = await Promise.all([
      readAll(child.stdout, MAX_PEM_BYTES),
      once(child, "close", { signal }),
    ]);
    if (child.exitCode === 0) return chain;
  } catch (error) {
    killGroup(child.pid);
    child.stdout?.destroy();
    child.stderr?.destroy();
    const reason = codeOf(error) === "ENOENT" ? "there is no such program" : messageOf(error);
    throw new UserError(
      `the issuer command failed: ${signal.aborted ? "it did not finish in time" : reason}`,
    );
  }
  throw new UserError(`the issuer command ended with ${child.exitCode ?? child.signalCode}: ${stderr}`);
}

function killGroup(pid: number | undefined): void {
  try {
    if (pid !== undefined) process.kill(-pid, "SIGKILL");
  } catch {
    // It has ended already.
  }
}

interface EndpointCall {
  readonly url: string;
  readonly tls: SecureContextOptions;
  readonly token: string | undefined;
  readonly signal: AbortSignal;
}

export async function askEndpoint(csr: string, { url, tls, token, signal }: EndpointCall): Promise<string> {
  const target = new URL(ENDPOINT_PATH, url);
  let response: IncomingMessage;
  let body: string;
  try {
    const headers = token === undefined ? {} : { authorization: `Bearer ${token.trim()}` };
    const call = request(target, {
      ...tls,
      rejectUnauthorized: true,
      agent: false,
      method: "POST",
      headers,
      signal,
    });
    call.on("error", () => {}).end(csr);
    [response] = (await once(call, "response")) as [IncomingMessage];
    body = await readAll(response, MAX_PEM_BYTES).finally(() => call.destroy());
  } catch (error) {
    const reason = signal.aborted ? "no answer in time" : complaint(messageOf(error));
    throw new UserError(`cannot reach the issuer at ${target.host}: ${reason}`);
  }
  if (response.statusCode === 200) return body;
  throw new UserError(`the issuer at ${target.host} answered ${response.statusCode}: ${complaint(body)}`);
}
