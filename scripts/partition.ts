/**
 * Measures how long confirms stop when the home freezes, and when nftables cuts it off. It runs in user and
 * network namespaces of its own, so it needs no root and touches nothing of this machine's network.
 */

import { parseArgs } from "node:util";
import { Ledger } from "../test/fleet/ledger.ts";
import { cleanup, startNode, startWarren, until } from "../test/support/index.ts";
import { enterOwnNetwork, FAR_HOST } from "./own-network.ts";

const { values } = parseArgs({ options: { "limit-ms": { type: "string", default: "2500" } } });
const limitMs = Number(values["limit-ms"]);
const { addHost } = await enterOwnNetwork();

async function measure() {
  const far = await addHost();
  const [a, b] = await Promise.all([
    startNode("a", { host: FAR_HOST, commandPrefix: far.enter }),
    startNode("b"),
  ]);
  const warren = await startWarren({ nodes: [a, b] });
  const ledger = new Ledger();
  await (await ledger.channel(warren.url)).assertQueue("jobs");
  await ledger.consume(warren.url, "jobs");
  await ledger.subscribe(warren.url, "amq.fanout");
  await ledger.publish(warren.url, { routingKey: "jobs" }, 5);

  const faults = [
    { name: "cut off by nftables", home: a, begin: far.cut, end: far.mend },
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
