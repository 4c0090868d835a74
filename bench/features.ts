/** What each feature costs at two sizes, through Warren on two nodes and directly on one broker. */

import { setTimeout as sleep } from "node:timers/promises";
import { parseArgs } from "node:util";
import { callApi } from "../test/admin/management.ts";
import {
  type Rabbit,
  cleanup,
  reservePort,
  runCli,
  startNodes,
  startWarren,
  until,
} from "../test/support/index.ts";
import { Connection, publishFrames } from "./proxy/connection.ts";
import { inParallel, publishAndWait, startConsumer, visitTemporaryQueue } from "./proxy/loads.ts";
import { figure, median, printTable } from "./proxy/report.ts";

const TRIES = 15;
/** A step is not tried again once it has taken this long in all. */
const STEP_MS = 1500;
const [SETTLE_MS, SETTLE_MS_EACH] = [2000, 1];
const CHURN_EVERY_MS = 100;
const LONG = { timeoutMs: 900_000 };

const { values } = parseArgs({
  options: {
    vhosts: { type: "string", default: "50,500" },
    queues: { type: "string", default: "20" },
    clients: { type: "string", default: "10" },
  },
});
const sizes = values.vhosts.split(",").map(Number);
const [queuesEach, clientsEach] = [Number(values.queues), Number(values.clients)];
if (!sizes.every((size) => size >= 1 && size <= 5000) || !(queuesEach >= 1 && clientsEach >= 0)) {
  console.error("usage: npm run bench:features -- [--vhosts 50,500] [--queues 20] [--clients 10]");
  console.error("The queues and the clients are for each vhost.");
  process.exit(2);
}

/** Milliseconds by step. */
class Times extends Map<string, number> {
  readonly fencing: string[] = [];

  /** `fences` counts the times that a node has been taken out. */
  constructor(private readonly fences = () => 0) {
    super();
  }

  /** Resolves to how many tries it made. */
  async take(step: string, work: (round: number) => Promise<unknown>, tries = TRIES) {
    const [all, firstMs, before] = [[] as number[], performance.now(), this.fences()];
    while (all.length < tries && performance.now() < firstMs + STEP_MS) {
      const beganMs = performance.now();
      await work(all.length);
      all.push(performance.now() - beganMs);
    }
    this.set(step, median(all));
    if (this.fences() > before) this.fencing.push(step);
    console.error(`${step}: ${figure(median(all))} ms`);
    return all.length;
  }
}

/** The steps that a broker has too. `meanwhile` runs while the clients are still there. */
async function useBroker(
  times: Times,
  { port, apiPort, prefix }: { port: number; apiPort: number; prefix: string },
  vhosts: string[],
  meanwhile = async () => {},
) {
  let clients: Connection[] = [];
  const consume = (index: number) => {
    const queue = `q${Math.floor(index / vhosts.length) % queuesEach}`;
    return startConsumer({ port, vhost: vhosts[index % vhosts.length] }, [queue], 10);
  };
  const connect = async () => (clients = await inParallel(vhosts.length * clientsEach, consume));
  await times.take("AMQP: all clients connect and consume", connect, 1);
  // Warren gives a client its other links in the background.
  await sleep(SETTLE_MS + clients.length * SETTLE_MS_EACH);
  const churning = new AbortController();
  const churn = (async () => {
    for (; !churning.signal.aborted; await sleep(CHURN_EVERY_MS)) await visitTemporaryQueue({ port });
  })();

  const client = await Connection.open({ port });
  await client.openChannel(1, true);
  await times.take("AMQP: declare a queue", (round) => client.declare(1, `${prefix}${round}`));
  const message = publishFrames(1, `${prefix}0`, 1024, false);
  await times.take("AMQP: publish with a confirm", () => publishAndWait(client, message), 500);
  await client.call(1, { name: "queue.purge", ticket: 0, queue: `${prefix}0`, nowait: false });
  await client.close();
  await times.take("AMQP: connect, consume a temporary queue, close", () => visitTemporaryQueue({ port }));

  const api = (step: string, method: string, path: string, body?: (name: string) => object, tries?: number) =>
    times.take(
      `Management: ${step}`,
      async (round) => {
        const name = `${prefix}${round}`;
        const { status, text } = await callApi(apiPort, method, path.replace("*", name), body?.(name));
        if (status >= 300) throw new Error(`${step} got ${status} ${text}`);
      },
      tries,
    );
  const users = await api("make a user", "PUT", "/users/*", (password) => ({ password, tags: "" }));
  const policy = (name: string) => ({ pattern: `^${name}$`, definition: { "max-length": 9 } });
  await api("make a policy", "PUT", "/policies/v0/*", policy);
  const queues = await api("make a queue", "PUT", "/queues/v0/*", () => ({ durable: true }));
  await api("make a binding", "POST", "/bindings/v0/e/amq.direct/q/q0", (key) => ({ routing_key: key }));
  await api("read a queue", "GET", "/queues/v0/q0");
  await api("read a page of queues", "GET", "/queues?page=1&page_size=100");
  await api("read the overview", "GET", "/overview");
  await api("export the definitions", "GET", "/definitions");
  await meanwhile();
  await api("change a password", "PUT", "/users/*", () => ({ password: "new", tags: "" }), users);
  await api("delete a user", "DELETE", "/users/*", undefined, users);
  await api("delete a queue", "DELETE", "/queues/v0/*", undefined, queues);

  churning.abort();
  await churn;
  await inParallel(clients.length, (index) => clients[index].close());
}

async function fill(node: Rabbit, vhosts: string[]) {
  const queues = Array.from({ length: queuesEach }, (_, index) => `q${index}`);
  await inParallel(vhosts.length, (index) => node.api("PUT", `/vhosts/${vhosts[index]}`, {}), 1);
  await inParallel(vhosts.length, async (index) => {
    const client = await Connection.open({ port: node.port, vhost: vhosts[index] });
    await client.openChannel(1);
    for (const queue of queues) await client.declare(1, queue);
    await client.close();
  });
}

async function measure(size: number) {
  const nodes = await startNodes(2);
  const [old] = nodes;
  const vhosts = Array.from({ length: size }, (_, index) => `v${index}`);
  await new Times().take("Filling the nodes", () => Promise.all(nodes.map((node) => fill(node, vhosts))), 1);

  const managementListen = await reservePort();
  const warren = await startWarren({ nodes, managementListen }, { waitFor: "nothing" });
  const isOut = ({ msg }: Record<string, unknown>) => msg === "node is syncing" || msg === "node is down";
  const ours = new Times(() => warren.logs.filter(isOut).length);
  const allUp = () =>
    until(async () => (await warren.nodes()).filter(({ state }) => state === "up").length === 2, LONG);
  await ours.take("`warren proxy`, until both nodes are up", allUp, 1);
  ours.fencing.length = 0;
  const command = async (...args: string[]) => {
    const { code, stdout, stderr } = await runCli(args, LONG);
    if (code !== 0) throw new Error(stdout + stderr);
    return stdout;
  };
  await useBroker(
    ours,
    { port: warren.port, apiPort: managementListen, prefix: "ours" },
    vhosts,
    async () => {
      for (const path of ["/api/overview", "/api/queues", "/api/clients", "/metrics"]) {
        await ours.take(`Admin: \`${path}\``, async () => {
          const answer = await warren.get(path);
          if (!(await answer.text()) || !answer.ok) throw new Error(`${path} got ${answer.status}`);
        });
      }
      await ours.take("`warren status`", () => command("status", "--admin", warren.adminUrl), 3);
      await ours.take("`warren check`", () => command("check", "--config", warren.configFile), 1);
    },
  );

  await allUp();
  await inParallel(size, async (index) => {
    const publisher = await Connection.open({ port: warren.port, vhost: vhosts[index] });
    await publisher.openChannel(1, true);
    await publishAndWait(publisher, publishFrames(1, "q0", 1024));
    await publisher.close();
  });
  const drain = async () => {
    const said = await command("drain", old.name, "--move", "--admin", warren.adminUrl);
    if (!said.includes(`${size} messages were moved`)) throw new Error(said);
  };
  await ours.take("`warren drain --move`, of one message in each vhost", drain, 1);

  await Promise.all([warren.kill(), nodes[1].kill()]);
  const direct = new Times();
  const apiPort = Number(new URL(old.managementUrl).port);
  await useBroker(direct, { port: old.port, apiPort, prefix: "direct" }, vhosts);
  return { size, direct, ours };
}

const results: Awaited<ReturnType<typeof measure>>[] = [];
for (const size of sizes) results.push(await measure(size).finally(cleanup));
const cells = (ours: number, direct: number | undefined) =>
  direct === undefined ? [figure(ours), "", ""] : [ours, direct, ours / direct].map(figure);
printTable(`Milliseconds, with ${queuesEach} queues and ${clientsEach} clients in each vhost`, [
  ["Step", ...sizes.flatMap((size) => [`${size} vhosts`, "Direct", "÷"])],
  ...[...results[0].ours.keys()].map((step) => [
    step,
    ...results.flatMap(({ ours, direct }) => cells(ours.get(step)!, direct.get(step))),
  ]),
]);
for (const { size, ours } of results)
  console.log(`\nAt ${size} vhosts a node was taken out in: ${ours.fencing.join("; ") || "no step"}`);
