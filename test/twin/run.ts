/** HAProxy and Warren stand before the same brokers, with the same clients, and meet the same faults. */

import { parseArgs } from "node:util";
import { startBalancer } from "../cluster/support.ts";
import { Relay } from "../fleet/relay.ts";
import { cleanup, startCluster, startNode, startWarren, until } from "../support/index.ts";
import { untilQuorumQueuesStored } from "../support/quorum.ts";
import { Random } from "../support/random.ts";
import { compare } from "./compare.ts";
import { APP, FAULTS, OWN, permit, putUser, putVhost, type Scene } from "./faults.ts";
import { describeKind, Flow, pickKinds } from "./flow.ts";

const USAGE = `usage: npm run twin -- [--cluster] [--faults 20] [--seed 0] [--longest-ms 40000] [--slack-ms 1000] [--fault NAME[:MS]]...
The faults are ${Object.keys(FAULTS).join(", ")}.`;
const MESSAGE_EVERY_MS = 100;
const RANDOM_FLOWS = 4;
const HEARTBEAT_S = 60;
/** A flow that has not caught up by then has lost the rest. */
const RECOVERY_MS = 30_000;

const { values } = parseArgs({
  options: {
    cluster: { type: "boolean", default: false },
    faults: { type: "string" },
    fault: { type: "string", multiple: true },
    seed: { type: "string", default: "0" },
    "longest-ms": { type: "string", default: "40000" },
    "slack-ms": { type: "string", default: "1000" },
  },
});
const chosen = values.fault?.map((text) => text.split(":"));
const numbers = [
  values.faults ?? chosen?.length ?? 20,
  values.seed,
  values["longest-ms"],
  values["slack-ms"],
].map(Number);
const [count, firstSeed, longestMs, slackMs] = numbers;
const isBad = ([name, ms = "0"]: string[]) => !Object.hasOwn(FAULTS, name) || !(Number(ms) >= 0);
if (!numbers.every((number) => number >= 0) || chosen?.some(isBad)) {
  console.error(USAGE);
  process.exit(2);
}

async function startStage() {
  const brokers = values.cluster ? await startCluster(3) : [await startNode()];
  for (const user of [APP, OWN]) await putUser(brokers[0], user);
  await permit(brokers[0], "/", OWN);
  const relays = await Promise.all(brokers.map((broker) => Relay.to(broker)));
  const ports = relays.map(({ entry }) => Number(new URL(entry.url).port));
  const node = {
    name: "main",
    url: ports.map((port) => `amqp://${OWN.username}:${OWN.password}@127.0.0.1:${port}`),
    management: relays.map(({ entry }) => entry.management),
  };
  const warren = await startWarren({ nodes: [node] });
  // One for each broker, which it prefers, so that a client can start on the same broker as its twin.
  const balancers: number[] = [];
  for (const preferred of ports) {
    const servers = ports.map((port) => ({
      name: `at${port}`,
      port,
      options: port === preferred ? "" : "backup",
    }));
    balancers.push(
      Number(new URL(await startBalancer(servers, "inter 1s downinter 250ms fall 2 rise 1")).port),
    );
  }
  return { brokers, relays, warren, balancers };
}

type Stage = Awaited<ReturnType<typeof startStage>>;

async function startFlows(
  { brokers, relays, warren, balancers }: Stage,
  vhost: string,
  victim: number,
  ours: Flow[],
  twins: Flow[],
) {
  const urlOf = (port: number) =>
    `amqp://${APP.username}:${APP.password}@127.0.0.1:${port}/${vhost}?heartbeat=${HEARTBEAT_S}`;
  const start = async (flow: Flow, firstPort: (role: string) => number, anyPort: number) => {
    for (const [role, client] of Object.entries(flow.clients)) {
      flow.start(role, urlOf(firstPort(role)), urlOf(anyPort));
      await until(() => client.isReady, { what: `${client.name} is set up` });
    }
  };
  const portOf = new Map<string, number>();
  const names = ours.flatMap(({ clients }) => Object.values(clients).map(({ name }) => name));
  for (const [index, { amqp }] of relays.entries()) {
    amqp.onSent = (chunk) => {
      const name = chunk.includes("connection_name") && names.find((each) => chunk.includes(each));
      if (name && !portOf.has(name)) portOf.set(name, balancers[index]);
    };
  }
  await Promise.all(ours.map((flow) => start(flow, () => warren.port, warren.port)));
  const portFor = ({ clients }: Flow, role: string) => portOf.get(clients[role].name)!;
  // Any later connection of a short-lived publisher may be given the broker that fails, so its twin's is.
  await Promise.all(
    twins.map((flow, index) => start(flow, (role) => portFor(ours[index], role), balancers[victim])),
  );
  await Promise.all(brokers.map(untilQuorumQueuesStored));
}

function firstCloses({ clients }: Flow) {
  return Object.values(clients).flatMap(({ name, closes }) =>
    closes.slice(0, 1).map(({ why }) => `    ${name} was closed: ${why}`),
  );
}

async function runFault(stage: Stage, seed: number) {
  const { brokers, relays, warren } = stage;
  const random = new Random(seed);
  const [name, givenMs] = chosen?.[(seed - firstSeed) % chosen.length] ?? [random.pick(Object.keys(FAULTS))];
  const forMs = Math.round(Number(givenMs ?? 100 * (longestMs / 100) ** random.next()));
  const victim = random.below(brokers.length);
  const vhost = `seed${seed}`;
  const kinds = pickKinds(random, RANDOM_FLOWS);
  const [ours, twins] = ["warren", "haproxy"].map((side) =>
    kinds.map((kind, index) => new Flow(`${vhost}.${side}.${index}`, kind)),
  );
  const flows = [...ours, ...twins];
  await until(async () => (await warren.nodes())[0].brokers.every(({ alive }: any) => alive));
  await putVhost(brokers[0], vhost);
  await startFlows(stage, vhost, victim, ours, twins);

  let offered = 0;
  const timer = setInterval(() => {
    for (const flow of flows) flow.offer(offered);
    offered++;
  }, MESSAGE_EVERY_MS);
  await until(() => flows.every(({ newest }) => newest >= 5), { what: "every flow has begun" });
  for (const { clients } of flows) for (const client of Object.values(clients)) client.startTiming();
  const scene: Scene = { brokers, relays, victim, vhost, forMs };
  await FAULTS[name](scene);
  const due = offered;
  // What is redelivered may come behind newer messages.
  const hasCaughtUp = (flow: Flow) => flow.newest >= due + 2 * (1000 / MESSAGE_EVERY_MS);
  await until(() => flows.every(hasCaughtUp), { timeoutMs: RECOVERY_MS }).catch(() => {});
  clearInterval(timer);
  // One that is still waiting has waited until now.
  for (const flow of flows) flow.clients.consumer.progressed();
  const findings = ours.flatMap((flow, index) => {
    const texts = compare(flow, twins[index], due, slackMs, scene.deletedAtMs);
    const closes = texts.length > 0 ? [flow, twins[index]].flatMap(firstCloses) : [];
    return [...texts.map((text) => `  ${describeKind(flow.kind)}: ${text}`), ...closes];
  });
  for (const flow of flows) flow.stop();
  await until(() => brokers[0].api("DELETE", `/vhosts/${vhost}`).then(() => true));

  const both = (measure: (flow: Flow) => number) =>
    [ours, twins].map((side) => side.reduce((sum, flow) => sum + measure(flow), 0)).join(" / ");
  const closes = both(
    ({ clients }) => Object.values(clients).filter((client) => client.closes.length > 0).length,
  );
  const lost = both(({ arrived }) => due - [...arrived].filter((id) => id < due).length);
  console.log(
    [`seed ${seed}: ${name} of ${forMs} ms; closed ${closes}, lost ${lost}`, ...findings].join("\n"),
  );
  return findings.length > 0;
}

try {
  const stage = await startStage();
  console.log(`Warren / HAProxy before ${values.cluster ? "a cluster of three" : "one broker"}`);
  let worse = 0;
  for (let seed = firstSeed; seed < firstSeed + count; seed++) worse += Number(await runFault(stage, seed));
  const broken = stage.warren.logs.filter(({ msg }) => msg === "broken invariant");
  for (const line of broken) console.log(line);
  console.log(`Warren did worse in ${worse} of ${count} faults.`);
  process.exitCode = worse + broken.length > 0 ? 1 : 0;
} catch (error) {
  console.error(error);
  process.exitCode = 1;
} finally {
  await cleanup();
  // Clients that wait for a broker that has gone would keep the process alive.
  process.exit();
}
