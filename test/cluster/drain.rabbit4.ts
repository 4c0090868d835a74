import { once } from "node:events";
import { setTimeout as sleep } from "node:timers/promises";
import rhea from "rhea";
import { afterEach, beforeAll, expect, test } from "vitest";
import { afterTest, endTest, open, startProxy } from "../fleet/harness.ts";
import {
  ADMIN,
  freshVhost,
  nodeEntry,
  type Rabbit,
  runCli,
  startCluster,
  until,
  type Warren,
} from "../support/index.ts";
import { RawClient } from "../support/raw-client.ts";
import { addSidecarLogin, SIDECAR, startSidecar } from "../support/sidecar.ts";
import { Applications } from "./applications.ts";
import { namedClient, PATIENT, untilAllUsed } from "./support.ts";

let brokers: Rabbit[];
beforeAll(async () => void (brokers = await startCluster(3)));
afterEach(endTest);

const NOTHING = { closes: 0, nacks: 0, failedCalls: 0, missed: 0, duplicates: 0, reordered: 0 };
const addressOf = ({ port }: Rabbit) => `127.0.0.1:${port}`;
const command = (verb: string, warren: Warren, broker: Rabbit, ...more: string[]) =>
  runCli([verb, "main", "--broker", addressOf(broker), "--admin", String(warren.adminPort), ...more]);
const drainsOn = async (warren: Warren) => (await warren.nodes())[0].brokers.map(({ drain }) => drain);

async function startProxies(count: number, more: object = {}) {
  const config = { nodes: [{ ...nodeEntry(brokers, "main"), ...more }], health: PATIENT };
  const proxies = await Promise.all(Array.from({ length: count }, () => startProxy(config)));
  for (const warren of proxies) {
    await untilAllUsed(warren);
    await until(async () => (await (await warren.get("/api/proxies")).json()).length === count);
  }
  return proxies;
}

/** Runs `arrive` while every client goes to this broker. */
async function on<Result>(warren: Warren, broker: Rabbit, arrive: () => Promise<Result>) {
  const others = brokers.filter((other) => other !== broker);
  const post = (verb: string, other: Rabbit) =>
    fetch(`${warren.adminUrl}/api/nodes/main/${verb}?broker=${addressOf(other)}`, { method: "POST" });
  for (const other of others) expect((await post("drain", other)).status).toBe(200);
  const result = await arrive();
  for (const other of others) await post("undrain", other);
  return result;
}

async function rawClient(warren: Warren, vhost: string) {
  const client = await (await RawClient.dial(warren.port)).handshake({ vhost });
  afterTest(() => client.socket.destroy());
  return client.confirmChannel();
}

async function brokerOfQueue(vhost: string, queue: string) {
  const rows = await brokers[2].api<any[]>("GET", `/queues/${vhost}?disable_stats=true&columns=name,node`);
  return rows.find(({ name }) => name === queue)?.node;
}

test("applications with temporary queues notice nothing of a broker's restart, which ends its drain", async () => {
  const [proxies, vhost] = [await startProxies(2), await freshVhost(brokers[0])];
  const applications = await new Applications(proxies.map(({ url }) => `${url}/${vhost}`)).start(3);
  afterTest(() => applications.finish());
  await applications.flowing();
  expect(await command("drain", proxies[0], brokers[0])).toMatchObject({
    code: 0,
    stdout: `Broker ${addressOf(brokers[0])} can be stopped, and no client will be closed.\n`,
  });
  expect(await proxies[1].status()).toMatchObject({
    code: 0,
    stdout: expect.stringMatching(
      /^In maintenance: .* is drained\. Restart it, or run `warren undrain main --broker/,
    ),
  });
  const late = await startProxy({ nodes: [nodeEntry(brokers, "main")] });
  await expect.poll(() => drainsOn(late)).toEqual(["drained", undefined, undefined]);

  await brokers[0].stop();
  await applications.flowing();
  await brokers[0].start();
  for (const warren of [...proxies, late])
    await expect.poll(() => drainsOn(warren)).toEqual([undefined, undefined, undefined]);
  await applications.flowing();
  expect(await applications.finish()).toEqual(NOTHING);
  expect(proxies.flatMap(({ logs }) => logs.filter(({ level }) => level === "error"))).toEqual([]);
});

test("a drain reaches sidecars, under their login", async () => {
  await addSidecarLogin(brokers[0]);
  const { username, password, vhost: own } = SIDECAR;
  const login = `amqp://${username}:${encodeURIComponent(password)}@${addressOf(brokers[0])}/${own}`;
  const [[warren], vhost] = [await startProxies(1, { sidecars: login }), await freshVhost(brokers[0])];
  const sidecars = await Promise.all([startSidecar(brokers), startSidecar(brokers)]);
  for (const sidecar of sidecars) afterTest(() => sidecar.kill());
  for (const sidecar of sidecars) await untilAllUsed(sidecar);
  const applications = await new Applications(sidecars.map(({ url }) => `${url}/${vhost}`)).start(3);
  afterTest(() => applications.finish());
  await applications.flowing();
  expect(await command("drain", warren, brokers[1])).toMatchObject({
    code: 0,
    stdout: `Broker ${addressOf(brokers[1])} can be stopped, and no client will be closed.\n`,
  });
  await brokers[1].ctl("close_all_connections", "drained");
  await applications.flowing();
  expect(await applications.finish()).toEqual(NOTHING);
});

test("a queue keeps its messages, unacked ones too, and its bindings; what cannot be promised is closed and named", async () => {
  const [[warren, other], broker] = [await startProxies(2), brokers[1]];
  const [vhost, bypassed] = [await freshVhost(broker), await freshVhost(broker)];
  const [owner, worker, subscriber, foreign] = await on(
    warren,
    broker,
    async () =>
      [
        await rawClient(warren, vhost),
        await rawClient(other, vhost),
        await namedClient(`${warren.url}/${bypassed}`, "subscriber"),
        await rawClient(warren, vhost),
      ] as const,
  );
  const direct = await open(`${brokers[2].url}/${vhost}`);
  await direct.channel.assertQueue("far", { durable: false, autoDelete: true });
  await direct.connection.close();
  const elsewhere = await rawClient(other, vhost);
  await owner.call("exchange.declare", { exchange: "passing", type: "headers", autoDelete: true });
  await owner.call("queue.declare", { queue: "own", exclusive: true, arguments: { "x-max-length": 1000 } });
  const binding = { queue: "own", exchange: "passing", arguments: { n: 1 } };
  await owner.call("queue.bind", binding);
  await worker.call("queue.declare", { queue: "shared", autoDelete: true });
  await elsewhere.call("queue.bind", { queue: "shared", exchange: "amq.direct", routingKey: "by another" });
  await worker.call("queue.declare", {
    queue: "classic",
    durable: true,
    arguments: { "x-queue-type": "classic" },
  });
  for (const [channel, queue] of [
    [owner, "own"],
    [worker, "shared"],
    [worker, "far"],
  ] as const) {
    await channel.call("basic.qos", { prefetchCount: 3 });
    await channel.call("basic.consume", { queue, consumerTag: queue });
  }
  const texts = Array.from({ length: 600 }, (_, index) => String(index));
  for (const text of texts) {
    elsewhere.publish("key", text, { exchange: "passing", headers: { n: 1 } });
    for (const queue of ["shared", "far"]) elsewhere.publish(queue, text);
  }
  await elsewhere.confirmed();
  await Promise.all([owner.delivered(3), worker.delivered(6)]);

  await subscriber.channel.assertQueue("news", { exclusive: true });
  const outsider = await namedClient(`${brokers[2].url}/${bypassed}`, "outsider");
  outsider.channel.sendToQueue("news", Buffer.from("past Warren"));
  await foreign.call("queue.declare", { queue: "signed", exclusive: true });
  const { channel: guest } = await open(`amqp://guest:guest@127.0.0.1:${warren.port}/${vhost}`);
  guest.sendToQueue("signed", Buffer.from("x"), { userId: "guest" });
  await guest.waitForConfirms();

  const { code, stdout } = await command("drain", warren, broker);
  expect(stdout.trim().split("\n").sort()).toEqual([
    expect.stringMatching(
      /^ {2}client "subscriber" at .* was closed: .*an outsider may publish to its queues: user "warren"/,
    ),
    expect.stringMatching(/^ {2}client 127.* was closed: .*another user's user_id/),
    "  clients still hold 3 messages through it, which may be delivered again",
    `  queue "classic" in vhost "${vhost}" is a durable classic queue, and will be away with the broker`,
    `Broker ${addressOf(broker)} can be stopped, but:`,
  ]);
  expect([code, subscriber.closed, foreign.client.control.closedBy?.replyCode]).toEqual([
    0,
    expect.stringMatching(/320/),
    320,
  ]);
  for (const queue of ["own", "shared"]) expect(await brokerOfQueue(vhost, queue)).toMatch(/broker[13]/);

  owner.send("basic.nack", { deliveryTag: owner.deliveries[1].deliveryTag, requeue: true });
  for (const channel of [owner, worker]) {
    for (const message of channel.deliveries) if (message !== owner.deliveries[1]) channel.ack(message);
    channel.onDelivery = (message) => channel.ack(message);
  }
  elsewhere.publish("key", "bound", { exchange: "passing", headers: { n: 1 } });
  elsewhere.publish("by another", "bound", { exchange: "amq.direct" });
  await Promise.all([owner.delivered(602), worker.delivered(1201)]);
  const firsts = owner.deliveries.flatMap(({ redelivered, text }) => (redelivered ? [] : text));
  expect([firsts, owner.deliveries.find(({ redelivered }) => redelivered)?.text]).toEqual([
    [...texts, "bound"],
    "1",
  ]);
  expect(new Set(owner.deliveries.map(({ routingKey }) => routingKey))).toEqual(new Set(["key"]));
  const from = (tag: string) =>
    worker.deliveries.flatMap(({ consumerTag, text }) => (consumerTag === tag ? text : []));
  expect([from("shared"), from("far")]).toEqual([[...texts, "bound"], texts]);
  await owner.call("queue.unbind", binding);
  const left = await broker.api<any[]>("GET", `/exchanges/${vhost}?disable_stats=true&columns=name`);
  expect(left.filter(({ name }) => !/^(amq\.|$)/.test(name))).toEqual([]);

  expect((await command("undrain", other, broker)).code).toBe(0);
  expect(await drainsOn(warren)).toEqual([undefined, undefined, undefined]);
});

test("no subscriber is cancelled, and a single active consumer hands over only once it has finished", async () => {
  const [[warren, other], broker, vhost] = [await startProxies(2), brokers[0], await freshVhost(brokers[0])];
  const { channel: feeder } = await open(`${other.url}/${vhost}`);
  const single = { "x-single-active-consumer": true };
  await feeder.assertQueue("ordered", { arguments: { ...single, "x-queue-type": "quorum" } });
  const handled: number[] = [];
  const cancelled: string[] = [];
  const held: unknown[] = [];
  const clients = await on(warren, broker, async () => {
    const all: Awaited<ReturnType<typeof namedClient>>[] = [];
    const subscribe = async (
      queue: string,
      options: object | undefined,
      take = (_message, _channel) => {},
    ) => {
      const client = await namedClient(`${(all.length % 2 ? warren : other).url}/${vhost}`, queue);
      if (options) await client.channel.assertQueue(queue, options);
      await client.channel.prefetch(5);
      await client.channel.consume(queue, (message) =>
        message ? take(message, client.channel) : cancelled.push(queue),
      );
      all.push(client);
    };
    for (let count = 0; count < 80; count++) await subscribe(`news-${count}`, { exclusive: true });
    await subscribe(`q${"é".repeat(110)}`, { exclusive: true });
    await subscribe("expiring", { exclusive: true, messageTtl: 2000 }, (message) => held.push(message));
    for (let count = 0; count < 2; count++) {
      let work = Promise.resolve();
      await subscribe("ordered", undefined, (message, channel) => {
        work = work.then(async () => {
          await sleep(20);
          handled.push(Number(message.content));
          channel.ack(message);
        });
      });
      await subscribe("one-at-work", { autoDelete: true, durable: false, arguments: single });
    }
    return all;
  });
  const numbers = Array.from({ length: 600 }, (_, index) => index);
  for (const number of numbers) feeder.sendToQueue("ordered", Buffer.from(String(number)));
  for (const queue of ["expiring", "one-at-work", `q${"é".repeat(110)}`])
    for (let count = 0; count < 20; count++) feeder.sendToQueue(queue, Buffer.of(1));
  await until(() => held.length === 5);

  expect((await command("drain", warren, broker)).stdout).toMatch(/no client will be closed/);
  await until(() => handled.length >= numbers.length);
  expect([handled, cancelled, clients.flatMap(({ closed }) => closed ?? [])]).toEqual([numbers, [], []]);
});

test("a queue stays, and is named, if a carry could cost it a message or a binding", async () => {
  const [[warren], broker] = [await startProxies(1), brokers[1]];
  const [vhost, delayed] = [await freshVhost(broker), await freshVhost(broker)];
  const temporary = { autoDelete: true, durable: false };
  const binding = { price: { "!": "decimal", value: { places: 1, digits: 15 } } };
  const received: string[] = [];
  await broker.api("PUT", "/users/changed", { password: "old", tags: "" });
  await broker.api("PUT", `/permissions/${vhost}/changed`, { configure: "", write: "", read: "" });
  const own = await on(warren, broker, async () => {
    const consumerOf = async (queue: string, within = vhost) => {
      const { channel } = await namedClient(`${warren.url}/${within}`, queue);
      await channel.assertQueue(queue, temporary);
      await channel.consume(queue, (message) => received.push(`${queue} ${String(message?.content)}`), {
        noAck: true,
      });
      return channel;
    };
    await Promise.all([consumerOf("bound-by-another"), consumerOf("awaits-retries", delayed)]);
    await namedClient(`amqp://changed:old@127.0.0.1:${warren.port}/${vhost}`, "changed");
    const passing = rhea
      .create_container()
      .connect({ host: "127.0.0.1", port: warren.port, reconnect: false, ...ADMIN });
    afterTest(() => passing.close());
    await once(
      passing.on("disconnected", () => {}),
      "connection_open",
    );
    const channel = await consumerOf("bound-by-itself");
    await channel.assertQueue("unconsumed", { autoDelete: true, arguments: { "x-queue-type": "classic" } });
    return channel;
  });
  await broker.api("PUT", "/users/changed", { password: "new", tags: "" });
  const { channel: another } = await open(`${warren.url}/${vhost}`);
  await own.bindQueue("bound-by-itself", "amq.headers", "", binding);
  await another.bindQueue("bound-by-another", "amq.headers", "", binding);
  another.sendToQueue("unconsumed", Buffer.of(1), { persistent: true });
  const { channel: retries } = await open(`${warren.url}/${delayed}`);
  await retries.assertQueue("wait", { deadLetterExchange: "", arguments: { "x-queue-type": "quorum" } });
  await retries.bindQueue("wait", "amq.fanout", "");
  retries.publish("amq.fanout", "awaits-retries", Buffer.of(1), { expiration: 600_000 });
  await Promise.all([another.waitForConfirms(), retries.waitForConfirms()]);

  const { stdout } = await command("drain", warren, broker);
  for (const line of [
    /client "bound-by-another" .* was closed: .*another connection gave it a binding/,
    /client "awaits-retries" .* was closed: .*queue 'wait' holds messages that it may dead-letter/,
    /client "changed" .* has not moved.*no other broker took its connection/,
    /has not moved.*it speaks AMQP 1.0/,
    /queue "unconsumed" .* will be away with the broker/,
  ])
    expect(stdout).toMatch(line);
  expect(await brokerOfQueue(vhost, "bound-by-itself")).toMatch(/broker[13]/);
  expect(await brokerOfQueue(vhost, "unconsumed")).toMatch(/broker2/);
  another.publish("amq.headers", "", Buffer.from("matches"), { headers: binding });
  await expect.poll(() => received).toEqual(["bound-by-itself matches"]);
});

test("what a poller on another broker holds is carried, from each queue that it polls", async () => {
  const [[warren], broker, vhost] = [await startProxies(1), brokers[0], await freshVhost(brokers[0])];
  const queues = ["first", "second"];
  const direct = await open(`${broker.url}/${vhost}`);
  for (const queue of queues) await direct.channel.assertQueue(queue, { durable: false });
  const numbers = Array.from({ length: 50 }, (_, index) => String(index));
  for (const queue of queues)
    for (const text of numbers) direct.channel.sendToQueue(queue, Buffer.from(text));
  await direct.channel.waitForConfirms();
  await direct.connection.close();
  const { channel } = await on(warren, brokers[1], () => open(`${warren.url}/${vhost}`));
  const takeAll = async (queue: string) => {
    const texts: string[] = [];
    for (let message; (message = await channel.get(queue));) texts.push(String(message.content));
    return texts;
  };
  for (const queue of queues) expect(await takeAll(queue)).toEqual(numbers);

  expect((await command("drain", warren, broker)).stdout).toMatch(/no client will be closed/);
  await channel.recover();
  for (const queue of queues) {
    expect(await brokerOfQueue(vhost, queue)).toMatch(/broker2/);
    await expect.poll(async () => (await channel.checkQueue(queue)).messageCount).toBe(numbers.length);
    expect(await takeAll(queue)).toEqual(numbers);
  }
});

test("a client that has left its queue behind is closed if the broker dies before that is carried", async () => {
  const [[warren], broker, vhost] = [await startProxies(1), brokers[0], await freshVhost(brokers[0])];
  const client = await on(warren, broker, () => namedClient(`${warren.url}/${vhost}`, "left"));
  await client.channel.assertQueue("news", { durable: false });
  await client.channel.consume("news", () => {});
  // An outsider that publishes keeps the queue where it is, and a message that is unacked keeps the drain going.
  const outsider = await namedClient(`${brokers[2].url}/${vhost}`, "outsider");
  outsider.channel.sendToQueue("news", Buffer.of(1));
  await until(async () => (await client.channel.checkQueue("news")).messageCount === 0);
  const draining = command("drain", warren, broker);
  await until(async () => {
    const links = await brokers[2].api<any[]>(
      "GET",
      `/vhosts/${vhost}/connections?columns=node,user_provided_name`,
    );
    return links.some(({ node, user_provided_name: name }) => name === "left" && !node.includes("broker1"));
  });
  await broker.kill();
  afterTest(() => broker.start());
  await expect.poll(() => client.closed).toMatch(/320.*'news'/);
  await draining;
});

test("a drain that would leave clients nowhere to go, or that names no broker, is refused", async () => {
  const [warren] = await startProxies(1);
  const refusalOf = async (...args: string[]) =>
    (await runCli([...args, "--admin", String(warren.adminPort)])).stderr;
  expect(await refusalOf("drain", "main", "--broker", "rabbit")).toContain(
    `its brokers are ${addressOf(brokers[0])}, `,
  );
  expect(await refusalOf("drain", "main", "--broker", addressOf(brokers[0]), "--move")).toContain(
    "cannot be used with",
  );
  await on(warren, brokers[0], async () =>
    expect((await command("drain", warren, brokers[0])).stderr).toContain(
      "no other broker that is up and not drained",
    ),
  );
  const lone = await startProxy({ nodes: [nodeEntry(brokers[0], "main")] });
  expect((await command("drain", lone, brokers[0])).stderr).toContain("has one address");
});

test("under a leader locator, acks keep their messages on a third broker, and a queue that is put back is named", async () => {
  const [[warren], broker] = [await startProxies(1), brokers[0]];
  const [vhost, ballast] = [await freshVhost(broker), await freshVhost(broker)];
  /** The locator chooses the broker with the fewest durable queues. */
  const favour = async (emptiest: Rabbit, count: number) => {
    for (const other of brokers.filter((each) => each !== emptiest)) {
      const { connection, channel } = await open(`${other.url}/${ballast}`);
      for (let index = 0; index < count; index++)
        await channel.assertQueue(`${other.name}.${count}.${index}`);
      await connection.close();
    }
  };
  const subscribe = (names: string[]) =>
    on(warren, broker, () =>
      Promise.all(
        names.map(async (queue, index) => {
          const client = await namedClient(`${warren.url}/${vhost}`, queue);
          const options = { autoDelete: true, durable: false, messageTtl: 3_600_000 };
          await client.channel.assertQueue(queue, { ...options, maxPriority: index < 2 ? undefined : 5 });
          await client.channel.prefetch(10);
          const held: any[] = [];
          await client.channel.consume(queue, (message) => held.push(message));
          for (let number = 0; number < 11; number++)
            client.channel.sendToQueue(queue, Buffer.from(String(number)));
          await until(() => held.length === 10);
          return { client, held };
        }),
      ),
    );
  const policy = `/policies/${vhost}/balanced`;
  const balance = () =>
    broker.api("PUT", policy, { pattern: "", definition: { "queue-leader-locator": "balanced" } });
  afterTest(() => broker.api("DELETE", `/vhosts/${ballast}`));

  const subscribers = await subscribe(["one", "two", "three", "four"]);
  await Promise.all([balance(), favour(brokers[2], 20)]);
  expect(await command("drain", warren, broker)).toMatchObject({
    code: 0,
    stdout: expect.not.stringContaining(vhost),
  });
  expect(await brokerOfQueue(vhost, "one")).toMatch(/broker3/);
  for (const { client, held } of subscribers) {
    client.channel.nack(held[5]);
    for (const message of held.splice(0).toSpliced(5, 1)) client.channel.ack(message);
    await expect.poll(() => held.map(({ content }) => String(content)).sort()).toEqual(["10", "5"]);
  }
  await command("undrain", warren, broker);

  await broker.api("DELETE", policy);
  const [{ client }] = await subscribe(["boomerang"]);
  await Promise.all([balance(), favour(broker, 60)]);
  const { stdout } = await command("drain", warren, broker);
  expect(stdout).toMatch(
    /client "boomerang" .* may be closed when the broker stops: queue 'boomerang' is still there/,
  );
  expect(stdout).toMatch(/queue "boomerang" .*leader locator/);
  // Another broker's drain does not make the proxy forget that.
  await command("drain", warren, brokers[1]);
  await command("undrain", warren, brokers[1]);
  await broker.kill();
  afterTest(() => broker.start());
  await expect.poll(() => client.closed).toMatch(/320.*'boomerang' went with its broker/);
});

test("a sidecar that slept through a drain closes nobody, and one that knows a queue wrongly does not delete it", async () => {
  await addSidecarLogin(brokers[0]);
  const { username, password, vhost: own } = SIDECAR;
  const login = `amqp://${username}:${encodeURIComponent(password)}@${addressOf(brokers[0])}/${own}`;
  const [[warren], vhost] = [await startProxies(1, { sidecars: login }), await freshVhost(brokers[0])];
  const sidecar = await startSidecar(brokers);
  afterTest(() => sidecar.kill());
  await untilAllUsed(sidecar);
  const client = await on(warren, brokers[0], () => namedClient(`${sidecar.url}/${vhost}`, "sleeper"));
  await client.channel.assertQueue("remade");
  const direct = await open(`${brokers[0].url}/${vhost}`);
  await direct.channel.deleteQueue("remade");
  await direct.channel.assertQueue("remade", { autoDelete: true, durable: false });
  await direct.connection.close();
  await client.channel.consume("remade", () => {});

  sidecar.child.signal("SIGSTOP");
  expect((await command("drain", warren, brokers[0])).code).toBe(1);
  sidecar.child.signal("SIGCONT");
  await untilAllUsed(sidecar);
  expect(await command("drain", warren, brokers[0])).toMatchObject({
    code: 0,
    stdout: expect.not.stringContaining(vhost),
  });
  expect([client.closed, await brokerOfQueue(vhost, "remade")]).toEqual([
    undefined,
    expect.stringMatching(/broker[23]/),
  ]);
  await command("undrain", warren, brokers[0]);
});
