/** Lets a script cut connections with nftables, without root and without touching this machine's network. */

import { spawnSync } from "node:child_process";
import { readlinkSync } from "node:fs";
import { run } from "../src/dev/child.ts";
import { obtainProgram } from "../src/dev/debian-packages.ts";
import { obtainRabbit } from "../src/dev/rabbit-install.ts";

/**
 * Runs the script again in user and network namespaces of its own, and returns only there. Nothing can be
 * fetched from inside, so that is done first. `prefix` enters a further namespace.
 */
export async function enterOwnNetwork() {
  const [ip, nft] = [await obtainProgram("ip", ["iproute2"]), await obtainProgram("nft", ["nftables"])];
  await obtainRabbit();
  const network = readlinkSync("/proc/self/ns/net");
  if ((process.env.WARREN_OUTER_NETWORK ?? network) === network) {
    const self = [process.execPath, ...process.execArgv, ...process.argv.slice(1)];
    const { status, error } = spawnSync("unshare", ["--map-root-user", "--net", ...self], {
      stdio: "inherit",
      env: { ...process.env, WARREN_OUTER_NETWORK: network },
    });
    if (error) console.error(`this needs Linux and its unshare command: ${error.message}`);
    process.exit(status ?? 1);
  }
  const tools = {
    ip: (line: string, prefix: string[] = []) =>
      run([...prefix, ip.path, ...line.split(" ")], { env: { ...process.env, ...ip.env } }),
    nft: (rules: string, prefix: string[] = []) =>
      run([...prefix, nft.path, rules], { env: { ...process.env, ...nft.env } }),
  };
  await tools.ip("link set lo up");
  return tools;
}
