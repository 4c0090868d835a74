/** Warren and HAProxy in front of one cluster at the same time, so that both meet the very same faults. */

import { setTimeout as sleep } from "node:timers/promises";
import { parseArgs } from "node:util";
import { RABBIT_4 } from "../../src/dev/rabbit4-install.ts";
import { startBalancer } from "../../test/cluster/support.ts";
import {
  cleanup,
  freshVhost,
  nodeEntry,
  type Rabbit,
  startCluster,
  startWarren,
  until,
} from "../../test/support/index.ts";
import { declareQuorumQueues, untilWhole } from "../../test/support/quorum.ts";
import { rollOut } from "./rollout.ts";
import { MESSAGES_PER_SECOND, Pair, PREFETCH, subscribe } from "./pair.ts";

const FREEZE_MS = 25_000;
const SETTLE_MS = 3000;
/** HAProxy gives a broker the same 2 s, and then cuts its clients so that they reconnect. */
const AS_FAST_AS_WARREN = "inter 1s fall 2 rise 1 on-marked-down shutdown-sessions";

type Fault = (brokers: Rabbit[], victim: Rabbit, queues: string[]) => Promise<void>;

const FAULTS: Record<string, Fault> = {
  async restart(brokers, _victim, queues) {
    for (const broker of brokers) {
      await broker.stop();
      await broker.start();
      await untilWhole(brokers, queues);
    }
  },
  async kill(_brokers, victim) {
    await victim.kill();
    await sleep(SETTLE_MS);
    await victim.start();
  },
  async freeze(_brokers, victim) {
    victim.freeze();
    await sleep(FREEZE_MS);
    victim.thaw();
  },
};

/** `drain` has applications of its own. */
const NAMES = ["drain", ...Object.keys(FAULTS)];

const { values } = parseArgs({
  options: {
    rounds: { type: "string", default: "3" },
    fault: { type: "string", multiple: true, default: NAMES },
  },
});
const rounds = Number(values.rounds);
if (!(rounds >= 1 && rounds <= 100) || !values.fault.every((name) => NAMES.includes(name))) {
  console.error("usage: npm run bench:cluster -- [--rounds 3] [--fault drain|restart|kill|freeze]");
  process.exit(2);
}

/** Nine queues, three led by each broker, whose clients arrive so that each broker gets one of each three. */
async function startPairs(brokers: Rabbit[], url: string, vhost: string, prefix: string) {
  const queues: string[] = [];
  for (const copy of [1, 2, 3])
    queues.push(...(await declareQuorumQueues(brokers, `${prefix}.${copy}`, vhost)));
  const byLeader = brokers.flatMap(({ name }) => queues.filter((queue) => queue.endsWith(name)));
  const pairs = byLeader.map((queue) => new Pair(queue));
  for (const pair of pairs) await pair.consume(url);
  const subscribers = [];
  for (const kind of ["exclusive", "autoDelete"] as const)
    for (const _ of brokers) subscribers.push(await subscribe(url, kind));
  return { queues, pairs, subscribers, url };
}

function worseCells(fault: string, table: Record<string, Record<string, number>>) {
  const [ours, theirs] = [table[`${fault}, Warren`], table[`${fault}, HAProxy`]];
  return Object.keys(ours)
    .filter((measure) => ours[measure] > theirs[measure])
    .map((measure) => `${fault}, ${measure} (${ours[measure]} against ${theirs[measure]})`);
}

process.env.WARREN_RABBITMQ ||= RABBIT_4;
console.log(
  `One cluster of three brokers. Behind each proxy, nine quorum queues with a publisher (${MESSAGES_PER_SECOND} ` +
    `persistent 1 KiB messages a second) and a consumer (prefetch ${PREFETCH}), and three consumers each of ` +
    `exclusive and of auto-delete queues. Sums of ${rounds} rounds; gaps are the longest.`,
);
try {
  const brokers = await startCluster(3);
  // To Warren, HAProxy's clients are outsiders, and it drops no duplicate in a vhost where one publishes.
  const vhosts: Record<string, string> = {
    HAProxy: await freshVhost(brokers[0]),
    Warren: await freshVhost(brokers[0]),
  };
  const warren = await startWarren({ nodes: [nodeEntry(brokers, "cluster")] });
  const urls = { HAProxy: await startBalancer(brokers, AS_FAST_AS_WARREN), Warren: warren.url };
  const table: Record<string, Record<string, number>> = {};
  const faults = values.fault.filter((name) => name !== "drain");
  for (const fault of faults) {
    for (let round = 0; round < rounds; round++) {
      await until(async () => (await warren.nodes())[0].brokers.every(({ alive }: any) => alive));
      // The last round's links would tilt the spread of this one's. The API may list a killed broker's for minutes.
      await until(async () => /^warren_clients 0$/m.test(await (await warren.get("/metrics")).text()));
      const sides = [];
      for (const [name, url] of Object.entries(urls)) {
        sides.push({
          name,
          ...(await startPairs(brokers, `${url}/${vhosts[name]}`, vhosts[name], `${name}.${fault}.${round}`)),
        });
      }
      for (const { pairs, url } of sides) for (const pair of pairs) await pair.publish(url);
      const queues = sides.flatMap((side) => side.queues);
      const everyPair = sides.flatMap(({ pairs }) => pairs);
      await sleep(SETTLE_MS);
      await FAULTS[fault](brokers, brokers[round % 3], queues);
      await untilWhole(brokers, queues);
      await sleep(SETTLE_MS);
      await Promise.all(everyPair.map((pair) => pair.caughtUp()));
      for (const { name, pairs, subscribers } of sides) {
        const row = (table[`${fault}, ${name}`] ??= {});
        for (const { closes } of subscribers) row.temporaryCloses = (row.temporaryCloses ?? 0) + closes;
        await Promise.all(subscribers.map(({ close }) => close()));
        for (const [measure, value] of pairs.flatMap(({ counts }) => Object.entries(counts))) {
          const before = row[measure] ?? 0;
          row[measure] = measure.endsWith("Ms") ? Math.max(before, Math.round(value)) : before + value;
        }
      }
      await Promise.all(everyPair.map((pair) => pair.close()));
      for (const { name, queues: own } of sides)
        for (const queue of own) await brokers[0].api("DELETE", `/queues/${vhosts[name]}/${queue}`);
      console.error(`${fault}: round ${round + 1} is done`);
    }
  }
  if (faults.length > 0) console.table(table);
  const worse = faults.flatMap((fault) => worseCells(fault, table));
  if (faults.length > 0)
    console.log(worse.length > 0 ? `Warren is worse in: ${worse.join("; ")}` : "Warren is worse in no cell.");
  // A gap is mostly an election, which each queue holds for itself and whose length is random. So it only informs.
  if (worse.some((cell) => !cell.includes("GapMs")) || Object.values(table).some(({ lost }) => lost > 0))
    process.exitCode = 1;
  if (values.fault.includes("drain") && !(await rollOut(brokers, warren, urls.HAProxy, rounds)))
    process.exitCode = 1;
} finally {
  await cleanup();
}
