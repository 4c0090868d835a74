/** Lets a script cut connections with nftables, without root and without touching this machine's network. */

import { spawnSync } from "node:child_process";
import { readlinkSync } from "node:fs";
import { Child, run } from "../src/dev/child.ts";
import { obtainProgram } from "../src/dev/debian-packages.ts";
import { obtainRabbit } from "../src/dev/rabbit-install.ts";
import { onCleanup, until } from "../test/support/index.ts";

/** The two ends of the wire that `addHost` lays. */
export const [NEAR_HOST, FAR_HOST] = ["192.0.2.1", "192.0.2.2"];
const DROP_ALL = `table inet cut {
  chain in { type filter hook input priority 0; iifname "to-near" drop; };
  chain out { type filter hook output priority 0; oifname "to-near" drop; };
}`;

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

  /** Makes a second namespace, joined to this one by a veth pair. `enter` is the prefix that runs a command there. */
  async function addHost() {
    const holder = new Child(["unshare", "--net", "sleep", "3600"]);
    onCleanup(() => holder.kill());
    await until(() => readlinkSync(`/proc/${holder.pid}/ns/net`) !== network);
    const enter = ["nsenter", `--target=${holder.pid}`, "--net"];
    await tools.ip(`link add to-far type veth peer name to-near netns ${holder.pid}`);
    for (const line of [`address add ${NEAR_HOST}/30 dev to-far`, "link set to-far up"]) await tools.ip(line);
    for (const line of ["link set lo up", `address add ${FAR_HOST}/30 dev to-near`, "link set to-near up"])
      await tools.ip(line, enter);
    return {
      enter,
      cut: () => tools.nft(DROP_ALL, enter),
      mend: () => tools.nft("delete table inet cut", enter),
    };
  }
  return { ...tools, addHost };
}
