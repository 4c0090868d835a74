/** The connection flags that `send`, `consume`, `dead`, `replay` and `worker` share. */

import { type Command, Option } from "commander";
import type { Client, ConnectOptions, DedupOptions } from "../sdk/index.ts";
import { UserError } from "../support/errors.ts";
import { redisTlsOf, type TlsFlags, tlsOf } from "./certs-flags.ts";
import { type PasswordFlags, passwordOf } from "./password.ts";

export interface BrokerFlags extends TlsFlags, PasswordFlags {
  readonly url?: readonly string[];
  readonly dedup?: boolean;
  readonly redis?: string;
  readonly sentinel?: readonly string[];
  readonly sentinelMaster?: string;
  readonly dedupRetention?: string;
}

/** Where `warren dev` listens. */
const DEFAULT_URL = "amqp://guest:guest@127.0.0.1:5672";

/** The SDK checks the URLs. Commander would quote a bad one, password and all. */
function urlOption(): Option {
  return new Option("--url <url>", `the proxy or a broker; repeat it for a list (default: ${DEFAULT_URL})`)
    .env("WARREN_URL")
    .argParser((text: string, before: string[] | undefined) => [
      ...(before ?? []),
      ...text.trim().split(/[\s,]+(?=amqps?:\/\/)/),
    ]);
}

export function addBrokerOptions(command: Command): Command {
  const option = (flag: string, description: string, variable: string): Option =>
    new Option(flag, description).env(variable);
  return command
    .addOption(urlOption())
    .addOption(
      option(
        "--password-file <file>",
        "the password or token, read again as it changes",
        "WARREN_PASSWORD_FILE",
      ),
    )
    .addOption(
      option("--password-command <command>", "or a shell command that prints it", "WARREN_PASSWORD_COMMAND"),
    );
}

/** For the commands that consume. */
export function addDedupOptions(command: Command): Command {
  const list = (text: string, before: string[] = []): string[] => [...before, ...text.trim().split(/[\s,]+/)];
  return command
    .addOption(new Option("--redis <url>", "remember handled ids there, not in memory").env("WARREN_REDIS"))
    .addOption(
      new Option("--sentinel <host:port>", "or in the Redis that these Sentinels know; repeatable")
        .env("WARREN_SENTINEL")
        .argParser(list),
    )
    .addOption(
      new Option("--sentinel-master <name>", "its name in their config").env("WARREN_SENTINEL_MASTER"),
    )
    .option("--dedup-retention <duration>", "how long a handled id is remembered (default: 1h)")
    .option("--no-dedup", "skip nothing, not even a repeat of the same message");
}

export function connectOptions(name: string, flags: BrokerFlags): ConnectOptions {
  const dedup = { redis: redisOf(flags), retention: flags.dedupRetention, tls: redisTlsOf(flags) };
  return {
    url: flags.url ?? DEFAULT_URL,
    password: passwordOf(flags),
    name: `warren ${name}`,
    tls: tlsOf(flags),
    dedup: flags.dedup !== false && dedup,
    // No handler runs in this process, so nothing keeps it from answering.
    heartbeat: "5s",
  };
}

/** What a child process must not learn. */
export function loginsOf(flags: BrokerFlags): { urls: string[]; passwords: string[] } {
  const redis = redisOf(flags);
  const passwords = typeof redis === "object" ? [redis.password, redis.sentinelPassword] : [];
  return {
    urls: [...(flags.url ?? [DEFAULT_URL]), ...(typeof redis === "string" ? [redis] : [])],
    passwords: passwords.filter((password) => password !== undefined),
  };
}

function redisOf({ redis, sentinel, sentinelMaster, sentinelTls }: BrokerFlags): DedupOptions["redis"] {
  if (!sentinel && !sentinelMaster) return redis || undefined;
  if (redis) throw new UserError("give either --redis or --sentinel");
  if (!sentinel || !sentinelMaster) throw new UserError("--sentinel and --sentinel-master go together");
  const variable = (name: string): string | undefined => process.env[name] || undefined;
  return {
    sentinels: sentinel,
    name: sentinelMaster,
    tls: sentinelTls,
    username: variable("WARREN_REDIS_USERNAME"),
    password: variable("WARREN_REDIS_PASSWORD"),
    sentinelUsername: variable("WARREN_SENTINEL_USERNAME"),
    sentinelPassword: variable("WARREN_SENTINEL_PASSWORD"),
  };
}

/** Trouble is told on standard error, since standard output may carry messages. */
export async function withClient(
  name: string,
  flags: BrokerFlags,
  use: (client: Client) => Promise<void>,
): Promise<void> {
  const { connect } = await import("../sdk/index.ts");
  const client = await connect(connectOptions(name, flags));
  client.on("status", (status) => {
    if (status.type === "disconnected") console.error(`${status.error.message}; reconnecting`);
    if (status.type === "certificate-failed" || status.type === "password-failed")
      console.error(status.error.message);
    if (status.type === "blocked") console.error(`the broker blocks publishes: ${status.reason}`);
  });
  try {
    await use(client);
  } finally {
    await client.close({ timeout: "5s" });
  }
}
