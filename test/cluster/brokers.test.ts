import type { Channel } from "amqplib";
import { afterEach, beforeAll, expect, test } from "vitest";
import { endTest, newLedger, startProxy } from "../fleet/harness.ts";
import { nodeEntry, type Rabbit, runCli, startCluster, until } from "../support/index.ts";
import { declareQuorumQueues, untilWhole } from "../support/quorum.ts";
import {
  linksOf,
  namedClient,
  PATIENT,
  startBalancer,
  untilAllUsed,
  untilBalanced,
  usedBrokers,
} from "./support.ts";

let brokers: Rabbit[];
let queues: string[];
beforeAll(async () => {
  brokers = await startCluster(3);
  queues = await declareQuorumQueues(brokers);
});
afterEach(endTest);

async function startWithTraffic(entry: object = nodeEntry(brokers, "cluster")) {
  await untilWhole(brokers, queues);
  const warren = await startProxy({ nodes: [entry], health: PATIENT });
  await untilAllUsed(warren);
  const ledger = newLedger();
  for (const queue of queues) await ledger.consume(warren.url, queue);
  for (const queue of queues) await ledger.publish(warren.url, { routingKey: queue });
  await ledger.flowing();
  return { warren, ledger };
}

function subscribeEverywhere(url: string, prefix: string) {
  return onEachBroker(url, prefix, async (channel) => {
    const { queue } = await channel.assertQueue("", { exclusive: true });
    await channel.consume(queue, () => {});
  });
}

/** One client on each broker, in the brokers' order. */
async function onEachBroker(
  url: string,
  prefix: string,
  setUp: (channel: Channel, name: string) => Promise<unknown>,
) {
  const clients: Awaited<ReturnType<typeof namedClient>>[] = [];
  for (let count = 0; count < 6; count++) {
    const client = await namedClient(url, `${prefix}${count}`);
    await setUp(client.channel, client.name);
    clients.push(client);
  }
  const links = await linksOf(brokers[0], prefix, clients.length);
  return brokers.map(({ erlangName }) =>
    clients.find(({ name }) => links.some(({ client, node }) => client === name && node === erlangName))!,
  );
}

const LOST_ITS_QUEUE = /320.*deleted this connection's exclusive/;

test("clients are spread over the brokers, ride out a rolling restart, and later ones even it out", async () => {
  const { warren, ledger } = await startWithTraffic();
  const clients: Awaited<ReturnType<typeof namedClient>>[] = [];
  const arrive = async (count: number) => {
    while (count-- > 0) clients.push(await namedClient(warren.url, `spread${clients.length}`));
    return linksOf(brokers[2], "spread", clients.length);
  };
  const shares = (links: { node: string }[]) =>
    brokers.map(({ erlangName }) => links.filter(({ node }) => node === erlangName).length);
  const first = await arrive(30);
  expect(shares(first)).toEqual([10, 10, 10]);

  for (const broker of brokers) {
    await broker.stop();
    await ledger.flowing();
    if (broker === brokers[0]) {
      const unmoved = first.filter(({ node }) => node !== broker.erlangName);
      expect(await arrive(0)).toEqual(expect.arrayContaining(unmoved));
    }
    await broker.start();
    await untilAllUsed(warren);
    await untilWhole(brokers, queues);
  }
  expect(await ledger.finish()).toMatchObject({ lost: 0, errors: [] });
  await until(async () => (await brokers[0].api<any[]>("GET", "/channels")).every((row) => !row.confirm));
  for (const share of shares(await arrive(30))) expect(share).toBe(20);
  expect(clients.filter(({ closed }) => closed)).toEqual([]);
  expect(warren.logs.filter(({ level, msg }) => level !== "info" && !/has left a broker/.test(msg))).toEqual(
    [],
  );
}, 400_000);

test("a killed broker closes only the clients whose queues it held, and shows in status, as a second does", async () => {
  const { warren, ledger } = await startWithTraffic();
  const [other, , victim] = await subscribeEverywhere(warren.url, "killed");
  const declareTransient = (channel: Channel, name: string) => channel.assertQueue(name, { durable: false });
  const [, , publisher] = await onEachBroker(warren.url, "transient", declareTransient);
  const declareClassic = (channel: Channel, name: string) =>
    channel.assertQueue(name, { arguments: { "x-queue-type": "classic" } });
  const [stays, , goes] = await onEachBroker(warren.url, "classic", declareClassic);
  const [, , toStaying] = await onEachBroker(warren.url, "staying", async () => {});
  const [, , toGone] = await onEachBroker(warren.url, "gone", async () => {});
  await brokers[2].kill();
  await until(() => {
    for (const queue of [stays.name, "never-declared"])
      toStaying.channel.sendToQueue(queue, Buffer.from("x"));
    if (!toGone.closed) toGone.channel.sendToQueue(goes.name, Buffer.from("x"));
    return toGone.closed;
  });
  expect(toGone.closed).toMatch(/320.*a queue that it publishes to is away/);
  expect(await until(() => victim.closed)).toMatch(LOST_ITS_QUEUE);
  await ledger.flowing();
  expect(await ledger.finish()).toMatchObject({ lost: 0, errors: [] });
  expect([other.closed, toStaying.closed]).toEqual([undefined, undefined]);
  expect(publisher.closed).toMatch(/320.*declare non-durable topology again/);
  const metrics = async () => (await warren.get("/metrics")).text();
  expect(await warren.status()).toMatchObject({
    code: 2,
    stdout: expect.stringMatching(
      new RegExp(`^Degraded: Clients are served. A broker .*:${brokers[2].port} `),
    ),
  });
  expect(await metrics()).toContain(
    `warren_broker_up{node="cluster",broker="127.0.0.1:${brokers[2].port}"} 0`,
  );

  await brokers[1].kill();
  await expect
    .poll(() => warren.status())
    .toMatchObject({ code: 1, stdout: expect.stringMatching(/^Not serving/) });
  expect(await metrics()).toContain('warren_node_majority{node="cluster"} 0');
  expect(await metrics()).toContain('warren_service{state="not served"} 1');
  await Promise.all([brokers[1].start(), brokers[2].start()]);
  await expect
    .poll(() => warren.status())
    .toMatchObject({ code: 0, stdout: expect.stringMatching(/^Healthy/) });
});

test("behind one balanced address, each broker's maintenance is not the node's failure", async () => {
  const url = await startBalancer(brokers, "inter 10s");
  const { warren, ledger } = await startWithTraffic({ ...nodeEntry(brokers, "cluster"), url });
  await untilBalanced(warren);
  const subscribers = await subscribeEverywhere(warren.url, "balanced");
  for (const [index, broker] of brokers.entries()) {
    await broker.ctl("eval", "rabbit_maintenance:drain().");
    expect(await until(() => subscribers[index].closed)).toMatch(LOST_ITS_QUEUE);
    await ledger.flowing();
    await broker.ctl("eval", "rabbit_maintenance:revive().");
    await untilWhole(brokers, queues);
  }
  expect(await ledger.finish()).toMatchObject({ lost: 0, errors: [] });
  expect(warren.logs.filter(({ level, msg }) => level !== "info" && msg !== "client closed")).toEqual([]);
});

test("check takes a cluster that has no cluster_name for one cluster", async () => {
  const warren = await startProxy({ nodes: [nodeEntry(brokers, "cluster")] });
  const { code, stdout } = await runCli(["check", "--config", warren.configFile]);
  expect(stdout).not.toMatch(/belongs to/);
  expect(code).toBe(0);
});

test("a broker that is cut off from its cluster is left, though it still answers", async () => {
  const { warren, ledger } = await startWithTraffic();
  const others = `['${brokers[0].erlangName}', '${brokers[1].erlangName}']`;
  await brokers[2].ctl(
    "eval",
    `[{erlang:set_cookie(N, wrong), erlang:disconnect_node(N)} || N <- ${others}].`,
  );
  await expect.poll(() => usedBrokers(warren)).toEqual([true, true, false]);
  await (await namedClient(brokers[2].url, "direct")).channel.prefetch(1);
  await ledger.flowing();
  expect(await ledger.finish()).toMatchObject({ lost: 0, errors: [] });
  expect(warren.logs).toContainEqual(expect.objectContaining({ msg: expect.stringMatching(/cut off/) }));
});
