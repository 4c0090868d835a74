/** Drops three nodes in rotation under two proxies while topology and users change, and accounts for every message. */

import { setTimeout as sleep } from "node:timers/promises";
import { parseArgs } from "node:util";
import { MiB } from "../src/support/units.ts";
import { Ledger } from "../test/fleet/ledger.ts";
import { allUp, startBehindRelays } from "../test/fleet/relayed.ts";
import { cleanup, startNodes, until, type Warren } from "../test/support/index.ts";
import { Changes } from "./chaos-changes.ts";

const KINDS = ["kill", "freeze", "cut", "cut of one proxy"] as const;
/** A shorter run is over before the heap has reached its working size. */
const FAULTS_TO_JUDGE_MEMORY = 60;
const MEMORY_GROWTH_LIMIT = 1.2;

const { values } = parseArgs({
  options: { faults: { type: "string", default: "100" }, "max-duplicates": { type: "string", default: "0" } },
});
const faults = Number(values.faults);
if (!Number.isInteger(faults) || faults < 1 || faults > 1000) {
  console.error("--faults takes a whole number from 1 to 1000");
  process.exit(2);
}

const median = (list: number[]) => list.toSorted((a, b) => a - b)[list.length >> 1];
const homes = (proxies: Warren[]) =>
  Promise.all(proxies.map(async (proxy) => (await proxy.nodes()).find(({ home }) => home)?.name));

async function agreedHome(proxies: Warren[]) {
  return until(async () => {
    const [first, second] = await homes(proxies);
    return first === second && first;
  });
}

async function startTraffic(ledger: Ledger, proxies: Warren[]) {
  const setup = await ledger.channel(proxies[0].url);
  await setup.assertExchange("orders", "topic");
  await setup.assertExchange("news", "fanout");
  for (const queue of ["home", "spread", "keyed"]) {
    await setup.assertQueue(queue);
    await setup.bindQueue(queue, "orders", `${queue}.#`);
  }
  for (const { url } of proxies) {
    for (const queue of ["home", "spread", "keyed"]) await ledger.consume(url, queue);
    await ledger.subscribe(url, "news");
    await ledger.publish(url, { exchange: "orders", routingKey: "home" });
    await ledger.publish(url, { exchange: "orders", routingKey: "spread" });
    await ledger.publish(url, {
      exchange: "orders",
      routingKey: "keyed",
      headers: (id) => ({ "x-warren-key": `k${id % 50}` }),
    });
  }
}

/** Short-lived queues, which sync must neither restore nor wait for. */
async function churn(ledger: Ledger, url: string, signal: AbortSignal) {
  const channel = await ledger.channel(url);
  for (let round = 0; !signal.aborted; round++) {
    const { queue } = await channel.assertQueue(`short.${round}`, {
      durable: false,
      exclusive: round % 2 === 0,
    });
    await channel.bindQueue(queue, "news", "");
    await sleep(100);
    await channel.deleteQueue(queue);
  }
}

async function run() {
  const nodes = await startNodes(3);
  const config = { health: {}, spread: [{ routingKey: "spread*", by: "message" }] };
  const proxies = [await startBehindRelays(nodes, config), await startBehindRelays(nodes, config)];
  const ledger = new Ledger();
  await startTraffic(ledger, proxies);
  const sides = await Promise.all(
    proxies.map(async (proxy) => ({ proxy, channel: await ledger.channel(proxy.url) })),
  );
  const changes = new Changes(nodes);
  const churning = new AbortController();
  const churned = churn(ledger, proxies[1].url, churning.signal).catch((error) =>
    ledger.errors.push(error.message),
  );
  const gapsMs = Object.fromEntries(KINDS.map((kind) => [kind, 0]));
  const memory: number[][] = [[], []];
  let [done, ofHome] = [0, 0];

  try {
    for (; done < faults; done++) {
      // Three nodes and four kinds, so that every node meets every kind.
      const [node, kind] = [nodes[done % nodes.length], KINDS[done % KINDS.length]];
      const [changer, other] = Math.floor(done / KINDS.length) % 2 === 0 ? sides : sides.toReversed();
      const cutOff = kind === "cut" ? sides : kind === "cut of one proxy" ? [changer] : [];
      const wasHome = (await agreedHome(proxies)) === node.name;
      const round = await changes.prepare(done, changer, other);
      await ledger.flowing();
      ledger.longestGapMs = 0;
      if (kind === "kill") await node.kill();
      else if (kind === "freeze") node.freeze();
      for (const { proxy } of cutOff) proxy.to[node.name].cut();
      // The changes begin before any proxy has noticed.
      await round.make();
      await changer.proxy.untilState(node.name, "down");
      const home = await agreedHome(proxies);
      await ledger.flowing();

      if (kind === "kill") await node.start();
      else if (kind === "freeze") node.thaw();
      for (const { proxy } of cutOff) proxy.to[node.name].heal();
      await allUp(...proxies);
      await round.check();
      await ledger.flowing();

      ofHome += Number(wasHome);
      gapsMs[kind] = Math.max(gapsMs[kind], ledger.longestGapMs);
      proxies.forEach((proxy, index) => memory[index].push(proxy.rssBytes() / MiB));
      const rss = memory.map((samples) => samples.at(-1)!.toFixed(0)).join(" and ");
      const gap = ledger.longestGapMs.toFixed(0);
      console.error(
        `${done + 1}: ${kind} ${node.name}${wasHome ? ", the home" : ""}; home ${home}; gap ${gap} ms; ${rss} MiB`,
      );
    }
  } catch (error) {
    console.error(error);
    for (const proxy of proxies) console.error(proxy.child.output);
  }
  churning.abort();
  await churned;
  const { lost, duplicated, errors } = await ledger.finish();

  const quarter = (samples: number[], index: number) =>
    median(
      samples.slice(Math.floor((samples.length * index) / 4), Math.ceil((samples.length * (index + 1)) / 4)),
    );
  const quarters = memory.map((samples) => [0, 1, 2, 3].map((index) => quarter(samples, index) ?? 0));
  const grew =
    faults >= FAULTS_TO_JUDGE_MEMORY && quarters.some((rss) => rss[3] > MEMORY_GROWTH_LIMIT * rss[1]);
  console.log(`faults         ${done} (${ofHome} of the home)`);
  console.log(`confirmed      ${ledger.confirmed}`);
  console.log(`lost           ${lost}`);
  console.log(`misrouted      ${changes.misrouted}`);
  console.log(
    `brought back   ${changes.broughtBack} (messages and users; ${changes.unpromised} removals got 503)`,
  );
  console.log(`duplicated     ${duplicated}`);
  console.log(`client errors  ${errors.length}`);
  console.log(`longest gap    ${KINDS.map((kind) => `${kind} ${gapsMs[kind].toFixed(0)} ms`).join(", ")}`);
  for (const [index, rss] of quarters.entries()) {
    console.log(
      `proxy ${index + 1} RSS    ${rss.map((value) => value.toFixed(0)).join(", ")} MiB (median of each quarter)`,
    );
  }
  for (const error of errors.slice(0, 10)) console.error(error);
  return (
    done === faults &&
    lost + changes.misrouted + changes.broughtBack === 0 &&
    duplicated <= Number(values["max-duplicates"]) &&
    errors.length === 0 &&
    !grew
  );
}

const passed = await run().finally(cleanup);
process.exit(passed ? 0 : 1);
