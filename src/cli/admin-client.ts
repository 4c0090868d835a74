/** What the commands that talk to a running proxy share. */

import { type Command, Option } from "commander";
import { type Address, formatAddress } from "../support/address.ts";
import { messageOf, UserError } from "../support/errors.ts";
import { printable } from "../support/text.ts";
import { addressOption } from "./options.ts";

const READ_TIMEOUT_MS = 10_000;
/** A change may wait for a sync of the whole fleet. */
const CHANGE_TIMEOUT_MS = 120_000;

export interface AdminOptions {
  readonly admin: Address;
  readonly json?: boolean;
}

export function adminCommand(program: Command, name: string): Command {
  const admin = new Option(
    "--admin <host:port>",
    "a proxy's admin address; its token is read from WARREN_ADMIN_TOKEN",
  )
    .env("WARREN_ADMIN")
    .argParser(addressOption)
    .default({ host: "127.0.0.1", port: 15680 }, "127.0.0.1:15680");
  return program.command(name).addOption(admin).option("--json", "print JSON");
}

export function nodePath(name: string, verb: string): string {
  return `/api/nodes/${encodeURIComponent(name)}/${verb}`;
}

export async function callAdmin<T>(
  { admin }: AdminOptions,
  method: "GET" | "POST",
  path: string,
): Promise<T> {
  const { request } = await import("undici");
  const address = formatAddress(admin);
  const token = process.env["WARREN_ADMIN_TOKEN"]?.trim();
  let status: number;
  let text: string;
  try {
    const response = await request(`http://${address}${path}`, {
      method,
      headers: token ? { authorization: `Bearer ${token}` } : {},
      reset: true,
      signal: AbortSignal.timeout(method === "GET" ? READ_TIMEOUT_MS : CHANGE_TIMEOUT_MS),
    });
    status = response.statusCode;
    text = await response.body.text();
  } catch (error) {
    throw new UserError(
      `no proxy answers at ${address} (${messageOf(error)}): give its admin address with --admin`,
    );
  }
  const body = parseJson(text);
  if (status === 200 && body) return body as T;
  // RabbitMQ's own errors have a reason as well.
  if (typeof body?.["error"] !== "string" || "reason" in body) {
    throw new UserError(`${address} answered ${status}, and seems not to be a proxy's admin address`);
  }
  throw new UserError(body["error"] + (status === 401 ? ": put it in WARREN_ADMIN_TOKEN" : ""));
}

/** Prints the value with --json, and otherwise the lines. */
export function show({ json }: AdminOptions, value: unknown, ...lines: string[]): void {
  console.log(json ? JSON.stringify(value, null, 2) : lines.map(printable).join("\n"));
}

function parseJson(text: string): Record<string, unknown> | undefined {
  try {
    return Object(JSON.parse(text)) as Record<string, unknown>;
  } catch {
    return undefined;
  }
}
