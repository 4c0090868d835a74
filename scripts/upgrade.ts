/** Two proxies of an earlier release, built from git, are upgraded one at a time under traffic and a failing node. */

import { mkdirSync, symlinkSync } from "node:fs";
import { join } from "node:path";
import { fileURLToPath } from "node:url";
import { run } from "../src/dev/child.ts";
import { endTest } from "../test/fleet/harness.ts";
import { Ledger } from "../test/fleet/ledger.ts";
import { Relay } from "../test/fleet/relay.ts";
import { allUp } from "../test/fleet/relayed.ts";
import { CLI, cleanup, startNodes, startWarren, tempDir, type Warren } from "../test/support/index.ts";

const ROOT = fileURLToPath(new URL("..", import.meta.url));
const [release = "c089ece"] = process.argv.slice(2);

async function build() {
  const dir = join(tempDir(), "release");
  mkdirSync(dir);
  await run(["git", "archive", "--output", `${dir}.tar`, release], { cwd: ROOT });
  await run(["tar", "-xf", `${dir}.tar`, "-C", dir]);
  symlinkSync(join(ROOT, "node_modules"), join(dir, "node_modules"));
  await run(["npm", "run", "--silent", "build"], { cwd: dir });
  return join(dir, "dist/cli/main.js");
}

async function main() {
  const [cli, nodes] = await Promise.all([build(), startNodes(3)]);
  const relays = await Promise.all(nodes.map((node) => Relay.to(node)));
  const config = { nodes: relays.map(({ entry }) => entry) };
  const proxies = [await startWarren(config, { cli }), await startWarren(config, { cli })];
  let passed = true;

  /** Publishes through one proxy and consumes through another, while the work is done. */
  async function serving(what: string, [from, to = from]: Warren[], work: () => Promise<unknown>) {
    const ledger = new Ledger();
    await (await ledger.channel(from.url)).assertQueue("jobs");
    await ledger.consume(to.url, "jobs");
    await ledger.publish(from.url, { routingKey: "jobs", headers: (id) => ({ "x-warren-key": id % 50 }) });
    await ledger.flowing();
    await work();
    await ledger.flowing();
    const { lost, errors } = await ledger.finish();
    console.log(
      `${what}: ${ledger.confirmed} confirmed, ${lost} lost, ${errors.length} client errors`,
      ...errors.slice(0, 3),
    );
    passed &&= lost + errors.length === 0;
  }
  const loseHome = async () => {
    const home = (await proxies[0].nodes()).findIndex((node) => node.home);
    relays[home].refuse();
    await Promise.all(proxies.map((proxy) => proxy.untilState(nodes[home].name, "down")));
    relays[home].heal();
    await allUp(...proxies);
  };

  await serving("both old, through the home's failure", proxies, loseHome);
  for (const [index, proxy] of proxies.entries()) {
    await serving(`the other proxy, while proxy ${index + 1} is upgraded`, [proxies[1 - index]], async () => {
      await proxy.stop();
      proxies[index] = await startWarren(config, { cli: CLI });
    });
    await serving("  both, through the home's failure", proxies, loseHome);
    await serving("  the other way round", proxies.toReversed(), loseHome);
  }
  return passed;
}

process.exit((await main().finally(() => endTest().then(cleanup))) ? 0 : 1);
