/** Drops three nodes in rotation under two proxies, and accounts for every message. */

import { setTimeout as sleep } from "node:timers/promises";
import { parseArgs } from "node:util";
import { MiB } from "../src/support/units.ts";
import { Ledger } from "../test/fleet/ledger.ts";
import { Relay } from "../test/fleet/relay.ts";
import { cleanup, startNodes, startWarren, until, type Warren } from "../test/support/index.ts";

const KINDS = ["kill", "freeze", "cut"] as const;
/** A shorter run is over before the heap has reached its working size. */
const FAULTS_TO_JUDGE_MEMORY = 60;
const MEMORY_GROWTH_LIMIT = 1.2;

const { values } = parseArgs({ options: { faults: { type: "string", default: "100" } } });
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
  return setup;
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
  const relays = await Promise.all(nodes.map((node) => Relay.to(node)));
  const config = {
    nodes: relays.map(({ entry }) => entry),
    spread: [{ routingKey: "spread*", by: "message" }],
  };
  const proxies = await Promise.all([startWarren(config), startWarren(config)]);
  const everywhere = (name: string, state: string) =>
    Promise.all(proxies.map((proxy) => proxy.untilState(name, state)));
  const ledger = new Ledger();
  const setup = await startTraffic(ledger, proxies);
  const churning = new AbortController();
  const churned = churn(ledger, proxies[1].url, churning.signal).catch((error) =>
    ledger.errors.push(error.message),
  );
  const gapsMs = { kill: 0, freeze: 0, cut: 0 };
  const memory: number[][] = [[], []];
  let [done, ofHome] = [0, 0];

  try {
    for (; done < faults; done++) {
      // The kinds shift by one each round, so that every node meets every kind.
      const [node, relay, kind] = [
        nodes[done % 3],
        relays[done % 3],
        KINDS[(done + Math.floor(done / 3)) % 3],
      ];
      const wasHome = (await agreedHome(proxies)) === node.name;
      await ledger.flowing();
      ledger.longestGapMs = 0;
      if (kind === "kill") await node.kill();
      else if (kind === "freeze") node.freeze();
      else relay.cut();
      await everywhere(node.name, "down");
      const home = await agreedHome(proxies);
      // The node must learn of this binding before it takes publishes, or they come back unroutable.
      await setup.bindQueue("spread", "orders", `round.${done}`);
      await setup.unbindQueue("spread", "orders", `round.${done - 1}`);
      await ledger.flowing();

      if (kind === "kill") await node.start();
      else if (kind === "freeze") node.thaw();
      else relay.heal();
      await everywhere(node.name, "up");
      const keys = (await node.api<any[]>("GET", "/queues/%2F/spread/bindings")).map(
        (binding) => binding.routing_key,
      );
      if (keys.filter((key) => key.startsWith("round.")).join() !== `round.${done}`) {
        throw new Error(`node ${node.name} is up with the bindings ${keys.join(", ")}`);
      }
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
  console.log(`duplicated     ${duplicated}`);
  console.log(`client errors  ${errors.length}`);
  console.log(`longest gap    ${KINDS.map((kind) => `${kind} ${gapsMs[kind].toFixed(0)} ms`).join(", ")}`);
  for (const [index, rss] of quarters.entries()) {
    console.log(
      `proxy ${index + 1} RSS    ${rss.map((value) => value.toFixed(0)).join(", ")} MiB (median of each quarter)`,
    );
  }
  for (const error of errors.slice(0, 10)) console.error(error);
  return done === faults && lost === 0 && errors.length === 0 && !grew;
}

const passed = await run().finally(cleanup);
process.exit(passed ? 0 : 1);
