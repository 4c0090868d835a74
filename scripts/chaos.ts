/** Drops three nodes in rotation under two proxies while topology and users change and nodes are drained, and accounts for every message. */

import { setTimeout as sleep } from "node:timers/promises";
import { parseArgs } from "node:util";
import { median, spread } from "../bench/proxy/report.ts";
import { MiB } from "../src/support/units.ts";
import { Ledger } from "../test/fleet/ledger.ts";
import { allUp, startBehindRelays } from "../test/fleet/relayed.ts";
import { cleanup, startNodes, until, type Warren } from "../test/support/index.ts";
import { Changes } from "./chaos-changes.ts";
import { Drains } from "./chaos-drains.ts";
import { explainDuplicates } from "./chaos-evidence.ts";

const KINDS = ["kill", "freeze", "cut", "cut of one proxy"] as const;
/** The memory is judged only in a run that goes on well past the time in which the heap reaches its working size. */
const [WARM_UP_MINUTES, SAMPLE_MINUTES] = [10, 5];
const MEMORY_GROWTH_LIMIT = 1.1;
const [DELAY_MS, HOLD_MS] = [2000, 3000];
/** A classic queue dead-letters with no confirm, and writes down lazily that it has. */
const DEAD_LETTERING_MS = 1000;
/** Five has no factor in common with the numbers of nodes and kinds, so drains meet each. */
const DRAIN_EVERY = 5;

const { values } = parseArgs({
  options: {
    faults: { type: "string", default: "100" },
    minutes: { type: "string", default: "0" },
    "max-duplicates": { type: "string", default: "0" },
  },
});
const [faults, minutes] = [Number(values.faults), Number(values.minutes)];
if (!Number.isInteger(faults) || faults < 1 || faults > 1000 || !(minutes >= 0 && minutes <= 120)) {
  console.error("--faults takes a whole number from 1 to 1000, and --minutes up to 120. The run does both");
  process.exit(2);
}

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
  await setup.assertQueue("held");
  await setup.assertQueue("delayed");
  await setup.assertQueue("delay", {
    messageTtl: DELAY_MS,
    deadLetterExchange: "",
    deadLetterRoutingKey: "delayed",
  });
  await ledger.publish(proxies[0].url, { routingKey: "delay" });
  await ledger.publish(proxies[1].url, { routingKey: "held" });
  for (const { url } of proxies) {
    await ledger.consume(url, "delayed");
    await ledger.consume(url, "held", HOLD_MS);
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

/** Returns what to call as a fault strikes, which excuses the delayed messages that a kill can have met. */
function watchDelays(ledger: Ledger) {
  const sent: { id: number; sentAtMs: number; confirmedAtMs: number }[] = [];
  ledger.onConfirm = (id, routingKey, sentAtMs) => {
    if (routingKey === "delay") sent.push({ id, sentAtMs, confirmedAtMs: performance.now() });
  };
  return (isKill: boolean, isDrained: boolean) => {
    const atMs = performance.now();
    // Only publishes make it write at once, so a node that gets no more may have written nothing of its last delays.
    const sinceMs = atMs - DEAD_LETTERING_MS - (isDrained ? DELAY_MS : 0);
    for (const { id, sentAtMs, confirmedAtMs } of sent.splice(0)) {
      const isDue = sentAtMs + DELAY_MS <= atMs && confirmedAtMs + DELAY_MS >= sinceMs;
      if (isKill && isDue) ledger.excused.set(id, "dead-lettering");
    }
  };
}

async function run() {
  const nodes = await startNodes(3);
  const config = { health: {}, spread: [{ routingKey: "spread*", by: "message" }] };
  const proxies = [await startBehindRelays(nodes, config), await startBehindRelays(nodes, config)];
  const ledger = new Ledger();
  const strikes = watchDelays(ledger);
  explainDuplicates(ledger, proxies);
  await startTraffic(ledger, proxies);
  const sides = await Promise.all(
    proxies.map(async (proxy) => ({ proxy, channel: await ledger.channel(proxy.url) })),
  );
  const changes = new Changes(nodes);
  const drains = new Drains();
  const churning = new AbortController();
  const churned = churn(ledger, proxies[1].url, churning.signal).catch((error) =>
    ledger.errors.push(error.message),
  );
  const gapsMs = Object.fromEntries(KINDS.map((kind) => [kind, [] as number[]]));
  const memory: { minute: number; rss: number[] }[] = [];
  const startMs = performance.now();
  const minute = () => (performance.now() - startMs) / 60_000;
  let [done, ofHome] = [0, 0];

  try {
    for (; done < faults || minute() < minutes; done++) {
      // Three nodes and four kinds, so that every node meets every kind.
      const [node, kind] = [nodes[done % nodes.length], KINDS[done % KINDS.length]];
      const [changer, other] = Math.floor(done / KINDS.length) % 2 === 0 ? sides : sides.toReversed();
      const cutOff = kind === "cut" ? sides : kind === "cut of one proxy" ? [changer] : [];
      const formerHome = await agreedHome(proxies);
      const wasHome = formerHome === node.name;
      const round = await changes.prepare(done, changer, other);
      await ledger.flowing();
      const endDrain =
        done % DRAIN_EVERY === 2 && (await drains.begin(changer.proxy, changer.channel, formerHome));
      ledger.longestGapMs = 0;
      if (kind === "kill") await node.kill();
      else if (kind === "freeze") node.freeze();
      for (const { proxy } of cutOff) proxy.to[node.name].cut();
      strikes(kind === "kill", Boolean(endDrain) && wasHome);
      // Mostly the changes begin before any proxy has noticed.
      if (done % 7 >= 4) await changer.proxy.untilState(node.name, "down");
      await round.make();
      await changer.proxy.untilState(node.name, "down");
      const home = await agreedHome(proxies);
      await ledger.flowing();

      if (kind === "kill") await node.start();
      else if (kind === "freeze") node.thaw();
      for (const { proxy } of cutOff) proxy.to[node.name].heal();
      await round.release();
      if (endDrain) await endDrain();
      await allUp(...proxies);
      await round.check();
      await ledger.flowing();

      ofHome += Number(wasHome);
      gapsMs[kind].push(ledger.longestGapMs);
      memory.push({ minute: minute(), rss: proxies.map((proxy) => proxy.rssBytes() / MiB) });
      const rss = memory.at(-1)!.rss.map(Math.round).join(" and ");
      const gap = ledger.longestGapMs.toFixed(0);
      console.error(
        `${done + 1}: ${kind} ${node.name}${wasHome ? ", the home" : ""}${endDrain ? `, while ${formerHome} is drained` : ""}; home ${home}; gap ${gap} ms; ${rss} MiB`,
      );
    }
  } catch (error) {
    ledger.errors.push(`fault ${done + 1}: ${(error as Error).stack}`);
    for (const proxy of proxies) console.error(proxy.child.output);
  }
  churning.abort();
  await churned;
  const { duplicated, errors, ...counted } = await ledger.finish();
  const due = ledger.exceptions("dead-lettering");
  const lost = counted.lost + changes.lost + drains.lost;
  const { removals } = changes;

  const end = memory.at(-1)?.minute ?? 0;
  const levelFrom = (from: number, index: number) =>
    median(
      memory
        .filter(({ minute }) => minute >= from && minute <= from + SAMPLE_MINUTES)
        .map(({ rss }) => rss[index]),
    );
  const levels =
    end < WARM_UP_MINUTES + 2 * SAMPLE_MINUTES
      ? []
      : proxies.map((_, index) => [
          levelFrom(WARM_UP_MINUTES, index),
          levelFrom(end - SAMPLE_MINUTES, index),
        ]);
  const grew = levels.some(([warm, last]) => last > MEMORY_GROWTH_LIMIT * warm);
  console.log(`faults         ${done} (${ofHome} of the home) in ${end.toFixed(0)} minutes`);
  console.log(`confirmed      ${ledger.confirmed}`);
  console.log(`lost           ${lost}`);
  console.log(`misrouted      ${changes.misrouted}`);
  console.log(
    `brought back   ${changes.broughtBack} (messages and users; ${changes.unpromised} removals got 503)`,
  );
  console.log(`duplicated     ${duplicated}`);
  console.log(
    `purges         ${removals.done} done, ${removals.refused} refused, ${removals.failed} failed midway (deletes too)`,
  );
  console.log(
    `exception      ${drains.repeated} repeated that were being carried at a fault (${drains.count} drains)`,
  );
  console.log(
    `exception      ${due.duplicated} repeated and ${due.lost} gone that a killed broker was dead-lettering`,
  );
  console.log(`client errors  ${errors.length}`);
  for (const [kind, gaps] of Object.entries(gapsMs))
    if (gaps.length > 0) console.log(`gap            ${kind}: ${spread(gaps)} ms`);
  for (const [index, rss] of levels.entries())
    console.log(`proxy ${index + 1} RSS    ${rss.map(Math.round).join(" MiB once warm, ")} MiB at the end`);
  for (const error of errors.slice(0, 10)) console.error(error);
  return (
    lost + changes.misrouted + changes.broughtBack === 0 &&
    duplicated <= Number(values["max-duplicates"]) &&
    errors.length === 0 &&
    !grew
  );
}

const passed = await run().finally(cleanup);
process.exit(passed ? 0 : 1);
