/**
 * Measures how long confirms stop when the home freezes, and when nftables cuts it off. It runs in user and
 * network namespaces of its own, so it needs no root and touches nothing of this machine's network.
 */

import { readlinkSync } from "node:fs";
import { parseArgs } from "node:util";
import { Child } from "../src/dev/child.ts";
import { Ledger } from "../test/fleet/ledger.ts";
import { cleanup, onCleanup, startNode, startWarren, until } from "../test/support/index.ts";
import { enterOwnNetwork } from "./own-network.ts";

const [PROXY_HOST, NODE_HOST] = ["192.0.2.1", "192.0.2.2"];
const DROP_ALL = `table inet cut {
  chain in { type filter hook input priority 0; iifname "to-proxy" drop; };
  chain out { type filter hook output priority 0; oifname "to-proxy" drop; };
}`;

const { values } = parseArgs({ options: { "limit-ms": { type: "string", default: "2500" } } });
const limitMs = Number(values["limit-ms"]);
const { ip, nft } = await enterOwnNetwork();

/** Makes a second namespace, joined to this one by a veth pair. Resolves to the prefix that enters it. */
async function nodeNamespace() {
  const holder = new Child(["unshare", "--net", "sleep", "3600"]);
  onCleanup(() => holder.kill());
  await until(() => readlinkSync(`/proc/${holder.pid}/ns/net`) !== readlinkSync("/proc/self/ns/net"));
  const enter = ["nsenter", `--target=${holder.pid}`, "--net"];
  const configure = async (prefix: string[], ...lines: string[]) => {
    for (const line of lines) await ip(line, prefix);
  };
  await configure(
    [],
    `link add to-node type veth peer name to-proxy netns ${holder.pid}`,
    `address add ${PROXY_HOST}/30 dev to-node`,
    "link set to-node up",
  );
  await configure(
    enter,
    "link set lo up",
    `address add ${NODE_HOST}/30 dev to-proxy`,
    "link set to-proxy up",
  );
  return enter;
}

async function measure() {
  const enter = await nodeNamespace();
  const rules = (text: string) => nft(text, enter);
  const [a, b] = await Promise.all([
    startNode("a", { host: NODE_HOST, commandPrefix: enter }),
    startNode("b"),
  ]);
  const warren = await startWarren({ nodes: [a, b] });
  const ledger = new Ledger();
  await (await ledger.channel(warren.url)).assertQueue("jobs");
  await ledger.consume(warren.url, "jobs");
  await ledger.subscribe(warren.url, "amq.fanout");
  await ledger.publish(warren.url, { routingKey: "jobs" }, 5);

  const faults = [
    {
      name: "cut off by nftables",
      home: a,
      begin: () => rules(DROP_ALL),
      end: () => rules("delete table inet cut"),
    },
    { name: "frozen by SIGSTOP", home: b, begin: async () => b.freeze(), end: async () => b.thaw() },
  ];
  let passed = true;
  for (const { name, home, begin, end } of faults) {
    await until(async () => (await warren.nodes()).find((node) => node.home)?.name === home.name);
    await ledger.flowing();
    ledger.longestGapMs = 0;
    await begin();
    await warren.untilState(home.name, "down");
    await ledger.flowing();
    const gapMs = ledger.longestGapMs;
    await end();
    const endedAt = performance.now();
    await warren.untilState(home.name, "up");
    const backMs = performance.now() - endedAt;
    console.log(
      `home ${name}: confirms resumed in ${gapMs.toFixed(0)} ms; up again ${backMs.toFixed(0)} ms after it ended`,
    );
    passed &&= gapMs <= limitMs;
  }
  const { lost, duplicated, errors } = await ledger.finish();
  console.log(
    `confirmed ${ledger.confirmed}, lost ${lost}, duplicated ${duplicated}, client errors ${errors.length}`,
  );
  for (const error of errors.slice(0, 10)) console.error(error);
  if (!passed) console.error(`confirms must resume within ${limitMs} ms`);
  return passed && lost === 0 && errors.length === 0;
}

const passed = await measure().finally(cleanup);
process.exit(passed ? 0 : 1);
