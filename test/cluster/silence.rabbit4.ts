import { setTimeout as sleep } from "node:timers/promises";
import { type ConfirmChannel, connect } from "amqplib";
import { afterEach, beforeAll, expect, test } from "vitest";
import { endTest, newLedger, startFleet, startProxy } from "../fleet/harness.ts";
import { nodeEntry, type Rabbit, runCli, startCluster, until } from "../support/index.ts";
import { freeze } from "../support/processes.ts";
import { declareQuorumQueues } from "../support/quorum.ts";
import { linksOf, namedClient, startBalancer, untilAllUsed, untilBalanced } from "./support.ts";

const FIRST = Buffer.from("first");

let brokers: Rabbit[];
beforeAll(async () => {
  // So long that a channel which waits for a frozen leader outlasts the test.
  const patient = "net_ticktime = 300";
  // Proxies must hear each other though the brokers add to what they say.
  const stamping = ["timestamp", "routing_node"].map(
    (what) => `message_interceptors.incoming.set_header_${what}.overwrite = true`,
  );
  brokers = await startCluster(3, { extraConfig: [patient, ...stamping].join("\n") });
});
afterEach(async () => {
  for (const broker of brokers) broker.thaw();
  await endTest();
});

/** It ends with its server, since a close would wait for a confirm that may never come. */
async function confirmChannel(url: string) {
  const connection = (await connect(url)).on("error", () => {});
  return (await connection.createConfirmChannel()).on("error", () => {});
}

async function takesPublish(queue: string) {
  const channel = await confirmChannel(brokers[1].url);
  channel.sendToQueue(queue, FIRST);
  return Promise.race([channel.waitForConfirms().then(() => true), sleep(5000, false)]);
}

test("proxies hear each other while any one broker is frozen, before either has noticed", async () => {
  const entry = nodeEntry(brokers, "cluster");
  const [first, second] = [await startFleet([entry]), await startFleet([entry])];
  second.peers.answer("echo", (body) => body);
  const isAnswered = async () => (await first.peers.ask("echo", 1, 500)).answers.size === 1;
  await until(
    async () =>
      (await brokers[0].api<any[]>("GET", "/exchanges/%2F/warren.peers/bindings/source")).length === 6,
  );
  for (const broker of brokers) {
    await freeze(broker);
    await until(isAnswered);
    expect(first.node("cluster").brokers.map(({ alive }) => alive)).toEqual([true, true, true]);
    broker.thaw();
  }
});

test.each(["own", "balanced"])(
  "with %s addresses, the clients of a frozen broker go on once its queues have new leaders",
  async (kind) => {
    const queues = await declareQuorumQueues(brokers, kind);
    const entry = nodeEntry(brokers, "cluster");
    // A balancer that is slow to notice, so that it goes on sending connections to the frozen broker.
    const url = kind === "own" ? entry.url : await startBalancer(brokers, "inter 5s fall 3");
    const warren = await startProxy({ nodes: [{ ...entry, url }], health: { downAfter: "4s" } });
    await (kind === "own" ? untilAllUsed(warren) : untilBalanced(warren));
    const subscribers: Awaited<ReturnType<typeof namedClient>>[] = [];
    while (subscribers.length < 6)
      subscribers.push(await namedClient(`${warren.url}?heartbeat=4`, `${kind}${subscribers.length}`));
    for (const { channel } of subscribers) await channel.assertQueue("", { exclusive: true });
    const links = await linksOf(brokers[0], kind, subscribers.length);
    const ledger = newLedger();
    // Three of each, so that one has its link on the broker that leads the queue.
    for (const _ of brokers) await ledger.consume(warren.url, queues[0]);
    for (const _ of brokers) await ledger.publish(warren.url, { routingKey: queues[0] });
    // Their lanes are open before the freeze, and have never used their queue.
    const idle: { queue: string; channel: ConfirmChannel; answer?: string }[] = [];
    for (const prefix of ["unused", "spare"]) {
      const [queue] = await declareQuorumQueues(brokers, `${kind}.${prefix}`);
      for (const _ of brokers) idle.push({ queue, channel: await confirmChannel(warren.url) });
    }
    for (const { channel, queue } of idle) await channel.checkQueue(queue);
    await ledger.flowing();

    // RabbitMQ may never confirm a channel's first publish if the leader sees it and then falls silent.
    await freeze(brokers[0]);
    for (const each of idle)
      each.channel.sendToQueue(each.queue, FIRST, {}, (error) => (each.answer = error?.message ?? "ack"));
    const { client } = links.find(({ node }) => node === brokers[0].erlangName)!;
    expect(await until(() => subscribers.find(({ name }) => name === client)!.closed)).toMatch(
      /320.*exclusive/,
    );
    await ledger.flowing();
    // Now and then RabbitMQ leaves a queue with no leader for minutes, which a plain client shows.
    await until(async () => {
      const waiting = idle.flatMap(({ queue, answer }) => (answer ? [] : queue));
      const haveLeaders = await Promise.all([...new Set(waiting)].map(takesPublish));
      if (haveLeaders.length < 2 && !haveLeaders.includes(true)) return true;
      throw new Error(`channels wait for ${waiting.join()}; a plain client is served: ${haveLeaders.join()}`);
    });
    expect(new Set(idle.flatMap(({ answer }) => answer ?? []))).toEqual(new Set(["ack"]));
    expect((await warren.nodes())[0].state).toBe("up");

    brokers[0].thaw();
    expect(await ledger.finish()).toMatchObject({ lost: 0, errors: [] });
    expect(warren.logs.filter(({ level }) => level === "error")).toEqual([]);
  },
);

test("check says so when the management API takes no passwords", async () => {
  const warren = await startProxy({ nodes: [brokers[0]] });
  const set = (value: boolean) =>
    brokers[0].ctl("eval", `application:set_env(rabbitmq_management, disable_basic_auth, ${value}).`);
  await set(true);
  const { stdout } = await runCli(["check", "--config", warren.configFile]);
  await set(false);
  expect(stdout).toContain("management.disable_basic_auth");
});

test("a cluster that has lost its majority is down, though a broker still answers", async () => {
  const warren = await startProxy({ nodes: [nodeEntry(brokers, "cluster")] });
  await untilAllUsed(warren);
  await Promise.all([brokers[1].kill(), brokers[2].kill()]);
  expect((await warren.untilState("cluster", "down")).reason).toMatch(/cut off from its cluster/);
  await brokers[1].start();
  await warren.untilState("cluster", "up");
});
