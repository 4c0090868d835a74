/** What the commands that talk to a running proxy share. */

import { type Command, Option } from "commander";
import { readText } from "../certs/files.ts";
import { type Address, formatAddress } from "../support/address.ts";
import { messageOf, UserError } from "../support/errors.ts";
import { printable } from "../support/text.ts";
import { addressOption } from "./options.ts";

const READ_TIMEOUT_MS = 10_000;
/** A change may wait for a sync of the whole fleet. */
const CHANGE_TIMEOUT_MS = 120_000;

export interface AdminOptions {
  readonly admin: Address & { readonly secure?: boolean };
  readonly adminCa?: string;
  readonly json?: boolean;
}

export function adminCommand(program: Command, name: string): Command {
  const admin = new Option(
    "--admin <host:port>",
    "a proxy's admin address, after https:// if it has TLS; its token is read from WARREN_ADMIN_TOKEN",
  )
    .env("WARREN_ADMIN")
    .argParser((text) => ({
      ...addressOption(text.replace(/^https?:\/\/|\/$/gi, "")),
      secure: /^https:\/\//i.test(text),
    }))
    .default({ host: "127.0.0.1", port: 15680 }, "127.0.0.1:15680");
  const ca = new Option("--admin-ca <file>", "the CA of the proxy's certificate, if not a public one").env(
    "WARREN_ADMIN_CA",
  );
  return program.command(name).addOption(admin).addOption(ca).option("--json", "print JSON");
}

export function nodePath(name: string, verb: string): string {
  return `/api/nodes/${encodeURIComponent(name)}/${verb}`;
}

export async function callAdmin<T>(
  { admin, adminCa }: AdminOptions,
  method: "GET" | "POST",
  path: string,
  timeoutMs: number = method === "GET" ? READ_TIMEOUT_MS : CHANGE_TIMEOUT_MS,
): Promise<T> {
  const { Agent, request } = await import("undici");
  // Naming a CA asks for TLS, so that the token is not sent in the clear by mistake.
  const scheme = admin.secure || adminCa ? "https" : "http";
  const dispatcher = new Agent({ connect: adminCa ? { ca: await readText(adminCa) } : {} });
  const address = formatAddress(admin);
  const token = process.env["WARREN_ADMIN_TOKEN"]?.trim();
  let status: number;
  let text: string;
  try {
    const response = await request(`${scheme}://${address}${path}`, {
      dispatcher,
      method,
      headers: token ? { authorization: `Bearer ${token}` } : {},
      reset: true,
      signal: AbortSignal.timeout(timeoutMs),
      headersTimeout: 0,
    });
    status = response.statusCode;
    text = await response.body.text();
  } catch (error) {
    const hint =
      scheme === "https"
        ? "its CA with --admin-ca, and its admin address"
        : "its admin address, after https:// if it has TLS,";
    throw new UserError(`no proxy answers at ${address} (${messageOf(error)}): give ${hint} with --admin`);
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
