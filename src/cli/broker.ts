/** What `send`, `consume` and `replay` share. */

import { Option } from "commander";
import type { Client } from "../sdk/index.ts";

export interface BrokerFlags {
  readonly url?: readonly string[];
}

/** Where `warren dev` listens. */
const DEFAULT_URL = "amqp://guest:guest@127.0.0.1:5672";

/** The SDK checks the URLs. Commander would quote a bad one, password and all. */
export function urlOption(): Option {
  return new Option("--url <url>", `the proxy or a broker; repeat it for a list (default: ${DEFAULT_URL})`)
    .env("WARREN_URL")
    .argParser((text: string, before: string[] | undefined) => [
      ...(before ?? []),
      ...text.trim().split(/[\s,]+(?=amqps?:\/\/)/),
    ]);
}

/** Trouble is told on standard error, since standard output may carry messages. */
export async function withClient(
  name: string,
  { url = [DEFAULT_URL] }: BrokerFlags,
  use: (client: Client) => Promise<void>,
): Promise<void> {
  const { connect } = await import("../sdk/index.ts");
  const client = await connect({ url, name: `warren ${name}` });
  client.on("status", (status) => {
    if (status.type === "disconnected") console.error(`${status.error.message}; reconnecting`);
    if (status.type === "blocked") console.error(`the broker blocks publishes: ${status.reason}`);
  });
  try {
    await use(client);
  } finally {
    await client.close({ timeout: "5s" });
  }
}
