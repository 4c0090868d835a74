/** docs/migrating.md, from end to end, under clients that know nothing of it. */

import type { ConfirmChannel } from "amqplib";
import { expect, test } from "vitest";
import {
  nodeEntry,
  onCleanup,
  type Rabbit,
  runCli,
  startNode,
  startWarren,
  type Warren,
} from "../support/index.ts";
import { otherProtocols } from "../support/other-protocols.ts";
import { addMirroredVhost, addVhost, startNewNode, typesOn } from "./brokers.ts";
import { Bypassers, FEED_PLUGINS, VHOST } from "./bypassers.ts";
import { Flows } from "./flows.ts";

const PLUGINS = ["rabbitmq_consistent_hash_exchange", ...FEED_PLUGINS];
const VHOSTS = ["shop", "billing", "tasks", "mail", VHOST];
const LIMIT = 10;
const KEYS = ["a", "b", "c", "d", "e", "f"];
const QUEUES = {
  orders: {},
  archive: {},
  work: { deadLetterExchange: "", deadLetterRoutingKey: "wait" },
  wait: { deadLetterExchange: "", deadLetterRoutingKey: "work", messageTtl: 200 },
  latest: { maxLength: LIMIT },
  single: { arguments: { "x-single-active-consumer": true } },
  shard1: {},
  shard2: {},
};

const upTo = (count: number) => Array.from({ length: count }, (_, index) => index);

async function startOldCluster() {
  const start = async (name: string, clusterWith?: Rabbit) => {
    const { plugins, extraConfig, ports } = await otherProtocols();
    const options = {
      version: "3.13.7",
      plugins: [...PLUGINS, ...plugins],
      extraConfig,
      clusterWith,
    } as const;
    return { broker: await startNode(name, options), mqttPort: ports.mqtt };
  };
  const first = await start("broker1");
  for (const vhost of VHOSTS) await addMirroredVhost(first.broker, vhost);
  return [first, await start("broker2", first.broker)];
}

async function startNewSite() {
  const { plugins, extraConfig, ports } = await otherProtocols();
  const broker = await startNewNode(
    [...PLUGINS, ...plugins],
    `${extraConfig}\ndeprecated_features.permit.amqp_address_v1 = true`,
  );
  for (const vhost of VHOSTS) await addVhost(broker, vhost, { default_queue_type: "quorum" });
  return { broker, mqttPort: ports.mqtt };
}

async function declareShop(channel: ConfirmChannel) {
  for (const [queue, options] of Object.entries(QUEUES)) await channel.assertQueue(queue, options);
  await channel.assertExchange("shards", "x-consistent-hash");
  for (const queue of ["shard1", "shard2"]) await channel.bindQueue(queue, "shards", "1");
}

/** What the clients that `warren leave` does not name do, straight against a broker. */
async function expectShopWorks(broker: Rabbit) {
  const flows = new Flows();
  const channel = await flows.channel(`${broker.url}/shop`);
  await declareShop(channel);
  await channel.prefetch(10);
  let returns = 0;
  await flows.consume(channel, "orders", (message) => channel.reject(message, ++returns < 30));
  for (const queue of ["shard1", "shard2", "single"]) await flows.consume(channel, queue);
  for (const queue of ["orders", "single"]) await flows.send(channel, queue, "", queue);
  await flows.send(channel, "key", "shards", "a");
  await flows.until(() => returns === 30 && flows.received.single && flows.received.key, "the shop works");
}

/** The amqplib clients. They publish through one proxy, and consume through the other or through both. */
async function openShop(flows: Flows, [first, second]: string[]) {
  const out = await flows.channel(first, "shop");
  const ranked = await flows.channel(first, "ranked");
  const declare = () => Promise.all([declareShop(out), ranked.assertQueue("urgent", { maxPriority: 5 })]);
  await declare();

  const toQueue = (queue: string) => flows.send(out, queue, "", queue);
  await Promise.all(upTo(500).map(() => toQueue("archive")));
  flows.keepSending(
    () =>
      Promise.all([
        ...["orders", "archive", "work", "latest", "single"].map(toQueue),
        ...[1, 5].map((priority) => flows.send(out, `priority-${priority}`, "", "urgent", { priority })),
        ...KEYS.map((key) => flows.send(out, `key-${key}`, "shards", key)),
      ]),
    100,
  );

  const slow = await flows.channel(second);
  await slow.prefetch(5);
  // The last acks may fall due after the test has closed its connections.
  let isOver = false;
  onCleanup(() => (isOver = true));
  await flows.consume(slow, "orders", (message, flow, number) => {
    flows.receive(flow, number);
    setTimeout(() => isOver || slow.ack(message), 100);
  });
  const rest = await flows.channel(second);
  await rest.prefetch(10);
  await flows.consume(rest, "work", (message, flow, number) => {
    const isRetry = message.properties.headers?.["x-death"] !== undefined;
    flows.receive(isRetry ? "retried" : flow, number);
    if (isRetry) rest.ack(message);
    else rest.reject(message, false);
  });
  const shardsOf: Record<string, Set<string>> = {};
  for (const queue of ["shard1", "shard2"]) {
    await flows.consume(rest, queue, (message, flow, number) => {
      (shardsOf[flow] ??= new Set()).add(queue);
      flows.receive(flow, number);
      rest.ack(message);
    });
  }
  for (const queue of ["urgent", "single"]) await flows.consume(rest, queue);
  await flows.consume(await flows.channel(first), "single");
  /** Five seconds' work for the slow consumer. */
  const addBacklog = () => Promise.all(upTo(200).map(() => toQueue("orders")));
  return { declare, addBacklog, shardsOf, reader: rest };
}

test(
  "a mirrored 3.x cluster moves to quorum queues on 4.x, and no client notices",
  { timeout: 600_000 },
  async ({ annotate, onTestFailed }) => {
    const [oldSites, newSite, partner] = await Promise.all([
      startOldCluster(),
      startNewSite(),
      startNode("partner", {
        version: "3.13.7",
        plugins: [...FEED_PLUGINS, "rabbitmq_federation_management"],
      }),
    ]);
    const [cluster, fresh] = [oldSites.map(({ broker }) => broker), newSite.broker];
    const [oldEntry, newEntry] = [nodeEntry(cluster, "old"), nodeEntry(fresh)];
    const proxies = [await startWarren({ nodes: [oldEntry] }), await startWarren({ nodes: [oldEntry] })];
    onTestFailed(() => console.error(proxies.map(({ child }) => child.output).join("\n")));
    const urls = (vhost: string) => proxies.map(({ url }) => `${url}/${vhost}`);

    const flows = new Flows();
    const shop = await openShop(flows, urls("shop"));
    const pika = await flows.python(["old_pika.py", urls("billing")[1]], "");
    await flows.celeryWorker(urls("tasks")[0]);
    const caller = await flows.python(["old_celery.py", "steady"], urls("tasks")[1]);
    const symfony = await flows.symfony(urls("mail")[0]);
    const bypassers = new Bypassers(partner, proxies[0]);
    await bypassers.start(oldSites[0]);

    const arrived = (flow: string) => flows.received[flow]?.length ?? 0;
    const everyFlowMoves = (when: string) => {
      const before = Object.keys(flows.received).map((flow) => [flow, arrived(flow)] as const);
      return flows.until(
        () => before.every(([flow, count]) => arrived(flow) > count + 2),
        `every flow moves ${when}`,
      );
    };
    const warren = async (...args: string[]) => {
      const { code, stdout, stderr } = await runCli([...args, "--admin", proxies[0].adminUrl], {
        timeoutMs: 240_000,
      });
      expect({ args, code, errors: flows.errors }, stdout + stderr).toEqual({ args, code: 0, errors: [] });
      await everyFlowMoves(`after ${args.join(" ")}`);
    };
    const everyProxyShows = (states: string) => {
      const shows = async (proxy: Warren) =>
        (await proxy.nodes()).map(({ name, state }) => `${name} ${state}`).join(", ") === states;
      return flows.until(async () => (await Promise.all(proxies.map(shows))).every(Boolean), states);
    };
    await flows.until(
      () =>
        arrived("celery-eta") > 0 &&
        arrived("pika-transient") > 0 &&
        arrived("retried") > 0 &&
        arrived("symfony") > 0,
      "the clients run",
    );

    const mirrors = async () => (await cluster[0].api<any>("GET", "/queues/shop/orders")).slave_nodes?.length;
    await flows.until(mirrors, "the queues are mirrored");

    const both = { nodes: [oldEntry, newEntry] };
    proxies[0].writeConfig(both);
    const dryRun = await runCli(["check", "--config", proxies[0].configFile]);
    expect(dryRun.stdout).toMatch(/vhost "shop": classic queues become quorum queues.*\n.*"archive"/);
    expect(dryRun.code).toBe(0);
    for (const proxy of proxies) proxy.reload(both);
    await everyProxyShows("old up, new up");
    await everyFlowMoves("once the new node is up");

    await shop.addBacklog();
    await warren("drain", "old", "--vhost", "shop", "--to", "new", "--move");
    await shop.addBacklog();
    await warren("undrain", "old", "--vhost", "shop");
    await shop.addBacklog();
    await Promise.all([
      warren("drain", "old", "--to", "new", "--move"),
      bypassers.followAdvice(oldSites[0], newSite),
    ]);
    await everyProxyShows("old drained, new up");

    for (const proxy of proxies) proxy.reload({ nodes: [newEntry] });
    await everyProxyShows("new up");
    for (const broker of cluster.toReversed()) await broker.close();
    await shop.declare();
    await everyFlowMoves("without the old cluster");
    await bypassers.expectAllArrives("without the old cluster");

    for (const program of [pika, symfony]) program.signal("SIGTERM");
    await Promise.all([flows.stopSending(), caller.stop(60_000)]);
    await (
      await flows.python(["old_celery.py", "far-off"], urls("tasks")[0])
    ).exited;
    for (const queue of ["archive", "latest"]) await flows.consume(shop.reader, queue);
    const sent = (): Record<string, number> => ({ ...flows.sent, retried: flows.sent.work });
    const isComplete = ([flow, count]: [string, number]) =>
      arrived(flow) >= (flow === "latest" ? LIMIT : count);
    await flows
      .until(() => Object.entries(sent()).every(isComplete), "everything has arrived")
      .catch(() => {});

    await annotate(`the longest wait for a confirm was ${Math.round(flows.longestConfirmMs)} ms`);

    // A timer, not a queue, orders the tasks that have an ETA and the retries.
    for (const flow of ["celery-eta", "retried", "symfony"]) flows.received[flow].sort((a, b) => a - b);
    expect(flows.errors).toEqual([]);
    for (const [flow, count] of Object.entries(sent()))
      expect.soft(flows.received[flow], flow).toEqual(upTo(count).slice(flow === "latest" ? -LIMIT : 0));
    expect(Object.values(shop.shardsOf).map(({ size }) => size)).toEqual(KEYS.map(() => 1));
    expect(
      proxies.flatMap(({ logs }) => logs.filter(({ msg }) => /^client (closed|refused)|invariant/.test(msg))),
    ).toEqual([]);

    const quorum = Object.fromEntries(Object.keys(QUEUES).map((queue) => [queue, "quorum"]));
    expect(await typesOn(fresh, "shop")).toEqual({ ...quorum, urgent: "classic" });
    expect(await typesOn(fresh, "billing")).toEqual({ "pika-lazy": "quorum", "pika-transient": "classic" });
    expect(await typesOn(fresh, "tasks")).toMatchObject({ celery: "quorum" });

    const leave = (...args: string[]) => runCli(["leave", "--config", proxies[0].configFile, ...args]);
    const { stdout } = await leave();
    const named = [...stdout.matchAll(/user "warren", (.*), depends on Warren/g)].map(([, who]) => who);
    expect(named.sort(), stdout).toEqual([
      'connection "ranked" (amqplib), in vhost "shop"',
      'connection "symfony" (rabbitmq-c), in vhost "mail"',
      'unnamed (Pika Python Client Library), in vhost "billing"',
      'unnamed (py-amqp), in vhost "tasks"',
    ]);
    expect(stdout).toMatch(
      /"billing", depends on Warren\n.*global qos\n.*"pika-lazy".*x-queue-mode\n.*"pika-transient".*durable/,
    );
    await bypassers.leaveFor(fresh);
    await proxies[0].stop();
    expect(await leave("--yes")).toMatchObject({
      code: 1,
      stderr: expect.stringContaining("stop every proxy"),
    });
    await proxies[1].stop();
    expect(await leave("--yes")).toMatchObject({ code: 0 });
    await expectShopWorks(fresh);
    await bypassers.expectAllArrives("without Warren");

    const definitions = await fresh.api<any>("GET", "/definitions");
    expect(JSON.stringify(definitions)).not.toMatch(
      /"warren\.(shared|peer|move|lock)|"name":"warren","value"/,
    );
    // RabbitMQ exports these without their internal exchange or exclusive queue. Their clients make both again.
    definitions.bindings = definitions.bindings.filter(
      ({ destination }) => !/^(federation: |mqtt-subscription-lamp)/.test(destination),
    );
    await bypassers.outlast(newSite, async () => {
      await fresh.wipe();
      await fresh.start();
      await fresh.api("POST", "/definitions", definitions);
    });
    await expectShopWorks(fresh);
    await bypassers.expectAllArrives("on a broker that has imported the definitions");
    await bypassers.stop();
  },
);
