import { writeFileSync } from "node:fs";
import { join } from "node:path";
import { reservePort } from "../../src/dev/ports.ts";
import type { Rabbit } from "../../src/dev/rabbit.ts";
import { onCleanup, tempDir } from "./cleanup.ts";
import { Warren, type WarrenOptions } from "./warren.ts";

export const SIDECAR = { username: "sidecar", password: "s1de:c@r/${pw}", vhost: "sidecars" };

/** The untagged login that sidecars share, with its own empty vhost. */
export async function addSidecarLogin(broker: Rabbit) {
  const { username, password, vhost } = SIDECAR;
  await broker.api("PUT", `/vhosts/${vhost}`, {});
  await broker.api("PUT", `/users/${username}`, { password, tags: "" });
  await broker.api("PUT", `/permissions/${vhost}/${username}`, { configure: ".*", write: ".*", read: ".*" });
}

export function sidecarPasswordFile() {
  const file = join(tempDir(), "password");
  writeFileSync(file, `${SIDECAR.password}\n`);
  return file;
}

/** Runs `warren proxy URL…` before these brokers or URLs. The password is in its environment, unless `args` names a file. */
export async function startSidecar(
  brokers: (string | { port: number })[],
  { args = [], ...options }: WarrenOptions = {},
) {
  const [port, adminPort] = [await reservePort(), await reservePort()];
  const urls = brokers.map((broker) =>
    typeof broker === "string"
      ? broker
      : `amqp://${SIDECAR.username}@127.0.0.1:${broker.port}/${SIDECAR.vhost}`,
  );
  const env = { WARREN_PASSWORD: args.includes("--password-file") ? "" : SIDECAR.password, ...options.env };
  const all = ["--listen", String(port), "--admin", String(adminPort), ...args, ...urls];
  const sidecar = new Warren({ nodes: [] }, { ...options, env, args: all }, port, adminPort);
  onCleanup(() => sidecar.kill());
  await sidecar.start();
  return sidecar;
}
