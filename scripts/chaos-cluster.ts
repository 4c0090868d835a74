/** Kills, freezes, cuts off and wipes the brokers of one cluster in turn, and accounts for every message. */

import { parseArgs } from "node:util";
import { reserveRabbitPorts } from "../src/dev/rabbit.ts";
import { RABBIT_4 } from "../src/dev/rabbit4-install.ts";
import { Ledger } from "../test/fleet/ledger.ts";
import { cleanup, nodeEntry, type Rabbit, startNode, startWarren, until } from "../test/support/index.ts";
import { declareQuorumQueues, untilWhole } from "../test/support/quorum.ts";
import { explainDuplicates, explainStall, note } from "./chaos-evidence.ts";
import { enterOwnNetwork } from "./own-network.ts";

const KINDS = ["kill", "freeze", "cut", "wipe"] as const;
/** RabbitMQ keeps what a silent broker's consumers hold for about this long. Its default is 60. */
const NET_TICKTIME_S = 10;

const { values } = parseArgs({
  options: {
    cluster: { type: "boolean" },
    faults: { type: "string", default: "100" },
    "max-duplicates": { type: "string", default: "0" },
    kind: { type: "string", multiple: true, default: [...KINDS] },
  },
});
const faults = Number(values.faults);
const kinds = KINDS.filter((kind) => values.kind.includes(kind));
if (!Number.isInteger(faults) || faults < 1 || faults > 1000 || kinds.length < new Set(values.kind).size) {
  console.error(`--faults takes a whole number from 1 to 1000, and --kind one of ${KINDS.join(", ")}`);
  process.exit(2);
}
process.env.WARREN_RABBITMQ ||= RABBIT_4;
const { nft } = await enterOwnNetwork();

/** Each broker dials the others from an address of its own, so that rules can cut it from them alone. */
async function startBrokers() {
  const brokers: Rabbit[] = [];
  const cuts: string[] = [];
  for (const number of [1, 2, 3]) {
    const ports = await reserveRabbitPorts();
    const broker = await startNode(`broker${number}`, {
      ports,
      clusterWith: brokers[0],
      extraConfig: `net_ticktime = ${NET_TICKTIME_S}`,
      erlangFlags: `-kernel inet_dist_connect_options [{ip,{127,0,1,${number}}}]`,
    });
    brokers.push(broker);
    const matches = [
      ...["saddr", "daddr"].map((end) => `ip ${end} 127.0.1.${number}`),
      ...["sport", "dport"].map((end) => `tcp ${end} ${ports.distribution}`),
    ];
    const rules = matches.map((match) => `${match} drop;`).join(" ");
    cuts.push(`table inet cut { chain in { type filter hook input priority 0; ${rules} }; }`);
  }
  return { brokers, cuts };
}

async function run() {
  const { brokers, cuts } = await startBrokers();
  const config = { nodes: [nodeEntry(brokers, "cluster")] };
  const proxies = await Promise.all([startWarren(config), startWarren(config)]);
  const untilUsed = (index: number, used: boolean) =>
    until(
      async () =>
        (await Promise.all(proxies.map((proxy) => proxy.nodes()))).every(
          ([node]) => node.brokers[index].alive === used,
        ),
      {
        what: `${brokers[index].name} is ${used ? "used" : "left"}`,
      },
    );
  const queues = await declareQuorumQueues(brokers);
  const ledger = new Ledger();
  explainDuplicates(ledger, proxies);
  for (const { url } of proxies) for (const queue of queues) await ledger.consume(url, queue);
  for (const [index, queue] of queues.entries())
    await ledger.publish(proxies[index % 2].url, { routingKey: queue });
  const worst = Object.fromEntries(kinds.map((kind) => [kind, { gapMs: 0, waitMs: 0 }]));
  let done = 0;
  let frozen: Rabbit | undefined;

  try {
    for (; done < faults; done++) {
      // The kinds shift by one each round, so that every broker meets every kind.
      const index = done % 3;
      const kind = kinds[(index + Math.floor(done / 3)) % kinds.length];
      const [broker, peer] = [brokers[index], brokers[(index + 1) % 3]];
      await ledger.flowing();
      ledger.longestGapMs = 0;
      const beganAt = performance.now();
      frozen = kind === "freeze" ? broker : undefined;
      if (kind === "freeze") broker.freeze();
      else if (kind === "cut") await nft(cuts[index]);
      else await broker[kind]();
      await untilUsed(index, false);
      const leftMs = performance.now() - beganAt;
      await ledger.flowing();
      await ledger.caughtUp();
      const waitMs = performance.now() - beganAt;

      frozen = undefined;
      if (kind === "freeze") broker.thaw();
      else if (kind === "cut") await nft("delete table inet cut");
      else if (kind === "kill") await broker.start();
      else await broker.rejoin(peer);
      const startedMs = performance.now() - beganAt;
      await untilUsed(index, true);
      const usedMs = performance.now() - beganAt;
      await untilWhole(brokers, queues);
      await ledger.flowing();

      worst[kind].gapMs = Math.max(worst[kind].gapMs, ledger.longestGapMs);
      worst[kind].waitMs = Math.max(worst[kind].waitMs, waitMs);
      const times = {
        left: leftMs,
        "all delivered": waitMs,
        back: startedMs,
        used: usedMs,
        whole: performance.now() - beganAt,
      };
      const figures = Object.entries(times).map(([what, ms]) => `${what} ${(ms / 1000).toFixed(1)} s`);
      note(
        `${done + 1}: ${kind} ${broker.name}; gap ${ledger.longestGapMs.toFixed(0)} ms; ${figures.join(", ")}`,
      );
    }
  } catch (error) {
    console.error(error);
    await explainStall(
      ledger,
      proxies,
      brokers.filter((broker) => broker.running && broker !== frozen),
    );
  }
  const { lost, duplicated, errors } = await ledger.finish();
  const each = (key: "gapMs" | "waitMs") =>
    kinds.map((kind) => `${kind} ${worst[kind][key].toFixed(0)} ms`).join(", ");
  console.log(`faults         ${done}`);
  console.log(`confirmed      ${ledger.confirmed}`);
  console.log(`lost           ${lost}`);
  console.log(`duplicated     ${duplicated}`);
  console.log(`client errors  ${errors.length}`);
  console.log(`longest gap    ${each("gapMs")}`);
  console.log(`all delivered  ${each("waitMs")} (from the fault, with the broker still away)`);
  for (const error of errors.slice(0, 10)) console.error(error);
  return (
    done === faults && lost === 0 && duplicated <= Number(values["max-duplicates"]) && errors.length === 0
  );
}

const passed = await run().finally(cleanup);
process.exit(passed ? 0 : 1);
