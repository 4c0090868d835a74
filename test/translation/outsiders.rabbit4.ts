/** A move from 3.13.7 to 4.2.5 beside what does not go through Warren: other clients, feeds and delays. */

import { type ConfirmChannel, connect } from "amqplib";
import { beforeAll, describe, expect, test } from "vitest";
import {
  nodeEntry,
  onCleanup,
  type Rabbit,
  runCli,
  startNode,
  startWarren,
  until,
  type Warren,
} from "../support/index.ts";
import {
  otherProtocols,
  publishMqtt,
  subscribeAmqp10,
  subscribeMqtt,
  subscribeStomp,
} from "../support/other-protocols.ts";
import { Relay } from "../fleet/relay.ts";
import { addVhost } from "./brokers.ts";

const FEEDS = ["rabbitmq_shovel", "rabbitmq_federation"];
const VHOSTS = [
  "direct",
  "left",
  "mqtt",
  "moved",
  "shovel",
  "federation",
  "delays",
  "brief",
  "expiring",
  "single",
  "own",
  "upstream",
  "static",
  "walled",
];
/** As advanced.config would give it. */
const STATIC_SHOVEL = `application:stop(rabbitmq_shovel), application:set_env(rabbitmq_shovel, shovels, [{fixed, [
  {source, [{protocol, amqp091}, {uris, ["amqp:///static"]}, {queue, <<"outbox">>}]},
  {destination, [{protocol, amqp091}, {uris, ["amqp:///static"]}, {publish_fields, [{routing_key, <<"none">>}]}]}]}]),`;
const upTo = (count: number, from = 0) => Array.from({ length: count }, (_, index) => String(from + index));

let old: Rabbit, fresh: Rabbit, partner: Rabbit, warren: Warren;
let ports: Record<"old" | "fresh", { mqtt: number; stomp: number }>;
let cleanSession: Awaited<ReturnType<typeof subscribeMqtt>>;
let dryRun: string;

async function open({ url }: { url: string }, vhost: string, clientProperties = {}) {
  const connection = (await connect(`${url}/${vhost}`, { noDelay: true, clientProperties })).on(
    "error",
    () => {},
  );
  const close = () => connection.close().catch(() => {});
  onCleanup(close);
  return Object.assign(
    (await connection.createConfirmChannel()).on("error", () => {}),
    { end: close },
  );
}

async function send(
  channel: ConfirmChannel,
  exchange: string,
  key: string,
  bodies: string[],
  isKeyed = false,
) {
  for (const body of bodies) {
    const headers = isKeyed ? { "x-warren-key": body } : {};
    channel.publish(exchange, key, Buffer.from(body), { persistent: true, headers });
  }
  await channel.waitForConfirms();
}

async function consume(channel: ConfirmChannel, queue: string) {
  const bodies: string[] = [];
  await channel.consume(queue, (message) => {
    bodies.push(String(message!.content));
    channel.ack(message!);
  });
  return bodies;
}

const drain = (...args: string[]) =>
  runCli(["drain", "old", "--to", "new", "--move", ...args, "--admin", warren.adminUrl]);
const node = async (name: string) => (await warren.nodes()).find((each) => each.name === name)!;
const progress = async (vhost: string) =>
  (await node("old")).vhostDrains.find((each) => each.vhost === vhost);
const outsiders = async (name: string, vhost: string) =>
  (await node(name)).outsiders.filter((each) => each.vhost === vhost);
const parameters = async (broker: Rabbit, vhost: string) =>
  (await broker.api<any[]>("GET", "/parameters"))
    .filter((each) => each.vhost === vhost && each.component !== "operator_policy")
    .map(({ name }) => name);

beforeAll(async () => {
  const [first, second] = [await otherProtocols(), await otherProtocols()];
  ports = { old: first.ports, fresh: second.ports };
  [old, fresh, partner] = await Promise.all([
    startNode("old", {
      version: "3.13.7",
      plugins: [...first.plugins, ...FEEDS],
      extraConfig: first.extraConfig,
    }),
    startNode("new", {
      version: "4.2.5",
      plugins: [...second.plugins, ...FEEDS],
      extraConfig: `${second.extraConfig}\ndefault_queue_type = quorum`,
    }),
    startNode("partner", { version: "3.13.7", plugins: FEEDS }),
  ]);
  for (const vhost of VHOSTS) await addVhost(old, vhost);
  warren = await startWarren({ nodes: [old] });

  const source = await open(partner, "");
  await source.assertQueue("out");
  await source.assertExchange("news", "fanout");
  for (const [vhost, exchange] of [
    ["shovel", "in"],
    ["federation", "news"],
  ]) {
    const channel = await open(warren, vhost);
    await channel.assertExchange(exchange, "fanout");
    await channel.assertQueue("fed");
    await channel.bindQueue("fed", exchange, "");
  }
  const shovel = {
    "src-uri": partner.url,
    "src-queue": "out",
    "dest-uri": "amqp:///shovel",
    "dest-exchange": "in",
  };
  await old.api("PUT", "/parameters/shovel/shovel/inbound", { value: shovel });
  await old.api("PUT", "/parameters/federation-upstream/federation/site", {
    value: { uri: `${partner.url}/%2F` },
  });
  await old.api("PUT", "/policies/federation/federate", {
    pattern: "^news$",
    "apply-to": "exchanges",
    definition: { "federation-upstream": "site" },
  });
  await (await open(warren, "own")).assertExchange("news", "fanout");
  await (await open(warren, "static")).assertQueue("outbox");
  await old.ctl("eval", `${STATIC_SHOVEL} application:start(rabbitmq_shovel).`);
  await old.api("PUT", "/parameters/federation-upstream/own/itself", { value: { uri: "amqp:///upstream" } });
  cleanSession = await subscribeMqtt(ports.old.mqtt, "mqtt", "sensor", "t", true);
  for (const vhost of ["mqtt", "static"])
    await until(async () => (await outsiders("old", vhost))[0]?.queues.length);

  const both = { nodes: [nodeEntry(old), nodeEntry(fresh)] };
  warren.writeConfig(both);
  dryRun = (await runCli(["check", "--config", warren.configFile])).stdout;
  // The shovel is busy while the new node joins.
  warren.reload(both);
  for (let sent = 0; sent < 500; sent += 5) await send(source, "", "out", upTo(5, sent));
  await warren.untilState("new", "up");
});

test("check names the outsiders and the feeds", () => {
  expect(dryRun).toMatch(
    /vhost "mqtt": these bypass Warren.*\n.*over MQTT 3-1-1 \(consumes "mqtt-subscription-sensorqos1"/,
  );
  expect(dryRun).toMatch(/FAIL +with default_queue_type = quorum, RabbitMQ refuses an MQTT subscription/);
  expect(dryRun).toMatch(/vhost "shovel": these run on one node.*\n.*"inbound"/);
  expect(dryRun).toMatch(/WARN +vhost "federation": a drain starts these.*\n.*"site"/);
  expect(dryRun).toMatch(/vhost "static": these bypass Warren.*\n.*"Shovel fixed".*consumes "outbox"/);
  expect(dryRun).toMatch(/FAIL +vhost "own": an upstream that names no host.*\n.*"itself"/);
  expect(dryRun).toMatch(/WARN +MQTT's retained messages do not move/);
});

describe.concurrent("a vhost's drain", () => {
  test("waits for the consumers that bypass Warren, names them, and feeds them meanwhile", async ({
    expect,
  }) => {
    const through = await open(warren, "direct", { "warren-spread": true });
    for (const queue of ["jobs", "events", "free"]) await through.assertQueue(queue);
    const straight = await open(old, "direct");
    const jobs = await consume(straight, "jobs");
    const events = await subscribeAmqp10(old, "direct", "events");
    const topic = await subscribeStomp(ports.old.stomp, "direct", "/topic/t");
    await until(
      async () => (await outsiders("old", "direct")).filter(({ queues }) => queues.length > 0).length === 3,
    );
    expect((await warren.status()).stdout).toMatch(
      /bypass Warren on node old:[^]*"direct", over AMQP 0-9-1 \(consumes "jobs"\)/,
    );
    expect(await (await warren.get("/metrics")).text()).toContain(
      'warren_outsiders{node="old",vhost="direct",protocol="STOMP 1.2",user="warren",address="127.0.0.1"} 1',
    );

    const draining = drain("--vhost", "direct");
    await expect
      .poll(async () => (await progress("direct"))?.problem)
      .toMatch(/waits for clients that bypass Warren.*"jobs"/);
    const [plain, onNew] = [await open(warren, "direct"), await open(fresh, "direct")];
    await until(async () => {
      await send(plain, "", "free", ["0"]);
      return (await onNew.checkQueue("free")).messageCount > 0;
    });
    await onNew.end();
    for (const queue of ["jobs", "events"]) await send(through, "", queue, upTo(20));
    await send(through, "amq.topic", "t", upTo(20));
    await expect.poll(() => [jobs, events.bodies, topic.bodies]).toEqual([upTo(20), upTo(20), upTo(20)]);

    await straight.end();
    events.close();
    topic.close();
    expect(await draining).toMatchObject({ code: 0 });
  });

  test("leaves them behind when told to, and then says who gets nothing", async ({ expect }) => {
    await (await open(warren, "left")).assertQueue("jobs");
    const straight = await open(old, "left");
    await consume(straight, "jobs");
    await until(async () => (await outsiders("old", "left"))[0]?.queues.length);
    expect(await drain("--vhost", "left", "--leave-outsiders")).toMatchObject({ code: 0 });
    expect(await outsiders("old", "left")).toMatchObject([{ starved: ["jobs"] }]);
    expect(await warren.status()).toMatchObject({
      code: 2,
      stdout: expect.stringMatching(/get nothing from node old.*"left"/),
    });
    await straight.end();
  });

  test("keeps what outsiders make on the new node afterwards, and an MQTT subscription while its client is away", async ({
    expect,
  }) => {
    expect(await drain("--vhost", "moved")).toMatchObject({ code: 0 });
    (await subscribeMqtt(ports.fresh.mqtt, "moved", "meter", "t", false)).close();
    const straight = await open(fresh, "moved");
    await straight.assertExchange("own", "fanout");
    await straight.assertQueue("own");
    const own = await consume(straight, "own");
    await straight.assertExchange("inner", "fanout");
    await straight.bindQueue("own", "inner", "");
    await straight.bindExchange("inner", "own", "");
    await straight.assertQueue("unread");
    await straight.bindQueue("unread", "own", "");
    await expect
      .poll(async () => JSON.stringify((await (await warren.get("/api/fleet")).json()).drift))
      .toMatch(/binding from ..own.. to queue ..unread.*a client that bypasses Warren may need it/);

    await send(await open(warren, "moved"), "amq.topic", "t", upTo(20));
    await send(straight, "own", "", upTo(20));
    const back = await subscribeMqtt(ports.fresh.mqtt, "moved", "meter", "t", false);
    await expect.poll(() => [back.bodies, own]).toEqual([upTo(20), upTo(20)]);
    expect(await straight.checkQueue("unread")).toMatchObject({ messageCount: 20 });
    back.close();
    await straight.end();
  });

  test("takes a shovel along, which ran on the old node alone, and loses nothing", async ({ expect }) => {
    const fed = await consume(await open(warren, "shovel"), "fed");
    await expect.poll(() => fed).toEqual(upTo(500));
    expect(await parameters(fresh, "shovel")).toEqual([]);
    const source = await open(partner, "");
    let [sent, isDrained] = [500, false];
    const draining = drain("--vhost", "shovel").finally(() => (isDrained = true));
    await until(async () => {
      await send(source, "", "out", upTo(1, sent++));
      return isDrained;
    });
    expect(await draining).toMatchObject({ code: 0 });
    await send(source, "", "out", upTo(1, sent++));
    await expect.poll(() => new Set(fed).size).toBe(sent);
    expect([await parameters(old, "shovel"), await parameters(fresh, "shovel")]).toEqual([[], ["inbound"]]);
  });

  test("starts federation on the new node, and waits until it is stopped on the old", async ({ expect }) => {
    const fed = await consume(await open(warren, "federation"), "fed");
    const source = await open(partner, "");
    const links = async () => (await partner.api<any[]>("GET", "/exchanges/%2F/news/bindings/source")).length;
    await expect.poll(links).toBe(1);
    const draining = drain("--vhost", "federation");
    await expect
      .poll(async () => (await progress("federation"))?.problem)
      .toMatch(/messages come twice.*rabbitmqctl clear_parameter -p federation federation-upstream site/);
    await expect.poll(links).toBe(2);
    await old.api("DELETE", "/parameters/federation-upstream/federation/site");
    expect(await draining).toMatchObject({ code: 0 });
    await send(source, "news", "", upTo(20));
    await expect.poll(() => new Set(fed).size).toBe(20);
  });

  test("leaves delayed messages their times and says until when, unless told to carry them", async ({
    expect,
  }) => {
    const channel = await open(warren, "delays");
    await channel.assertQueue("work");
    await channel.assertQueue("hour", {
      messageTtl: 3_600_000,
      deadLetterExchange: "",
      deadLetterRoutingKey: "work",
    });
    await send(channel, "", "hour", upTo(10));
    const draining = drain("--vhost", "delays");
    const [, time] = await until(async () =>
      /keep their times, until about (.*)/.exec((await progress("delays")).queues[0].note),
    );
    expect(Math.round((Date.parse(time) - Date.now()) / 600_000)).toBe(6);
    expect(await progress("delays")).toMatchObject({ messages: 10, moved: 0 });
    expect(await drain("--vhost", "delays", "--carry-delays")).toMatchObject({
      code: 0,
      stdout: expect.stringContaining("10 messages were moved"),
    });
    expect(await draining).toMatchObject({ code: 0 });
  });

  test("does so too for messages that each have an expiration", async ({ expect }) => {
    const channel = await open(warren, "expiring");
    await channel.assertQueue("work");
    await channel.assertQueue("later", { deadLetterExchange: "", deadLetterRoutingKey: "work" });
    for (const body of upTo(10)) channel.sendToQueue("later", Buffer.from(body), { expiration: 3_600_000 });
    await channel.waitForConfirms();
    const draining = drain("--vhost", "expiring");
    await expect
      .poll(() => progress("expiring"))
      .toMatchObject({
        handedOver: true,
        moved: 0,
        queues: [{ note: expect.stringMatching(/own expiration/) }],
      });
    expect(await drain("--vhost", "expiring", "--carry-delays")).toMatchObject({
      code: 0,
      stdout: expect.stringContaining("10 messages were moved"),
    });
    expect(await draining).toMatchObject({ code: 0 });
  });

  test("leaves a shovel running on the old node for as long as it cannot reach its source from the new", async ({
    expect,
  }) => {
    const channel = await open(warren, "walled");
    await channel.assertQueue("fed");
    const fed = await consume(channel, "fed");
    const [source, wall] = [await open(partner, ""), await Relay.to(partner)];
    await source.assertQueue("walled");
    const value = {
      "src-uri": wall.entry.url,
      "src-queue": "walled",
      "dest-uri": "amqp:///walled",
      "dest-queue": "fed",
    };
    await old.api("PUT", "/parameters/shovel/walled/far", { value });
    await until(async () => (await source.checkQueue("walled")).consumerCount === 1);
    wall.amqp.holdNew();
    const draining = drain("--vhost", "walled");
    await expect
      .poll(async () => (await progress("walled"))?.problem)
      .toMatch(/does not run on node new yet/);
    await send(source, "", "walled", upTo(20));
    await expect.poll(() => fed).toEqual(upTo(20));
    void wall.amqp.releaseNew();
    expect(await draining).toMatchObject({ code: 0 });
    expect(await parameters(old, "walled")).toEqual([]);
  });

  test("never calls a queue empty that has become one which takes no basic.get", async ({ expect }) => {
    const channel = await open(warren, "single");
    await channel.assertQueue("jobs", { arguments: { "x-single-active-consumer": true } });
    expect(await drain("--vhost", "single")).toMatchObject({ code: 0 });
    await send(channel, "", "jobs", upTo(1));
    await expect(channel.get("jobs")).rejects.toThrow(/405/);
  });

  test("waits for a shovel from the broker's config file, which it cannot move", async ({ expect }) => {
    const draining = drain("--vhost", "static");
    await expect.poll(async () => (await progress("static"))?.problem).toMatch(/"Shovel fixed"/);
    expect(await progress("static")).toMatchObject({ handedOver: false });
    expect(await drain("--vhost", "static", "--leave-outsiders")).toMatchObject({ code: 0 });
    expect(await draining).toMatchObject({ code: 0 });
  });

  test("takes federation between two vhosts along once it goes through Warren, and loses nothing", async ({
    expect,
  }) => {
    const [upstream, channel] = [await open(warren, "upstream"), await open(warren, "own")];
    await upstream.assertExchange("news", "fanout");
    await channel.assertQueue("fed");
    await channel.bindQueue("fed", "news", "");
    const fed = await consume(channel, "fed");
    const definition = { "federation-upstream": "itself" };
    await old.api("PUT", "/policies/own/federate", {
      pattern: "^news$",
      "apply-to": "exchanges",
      definition,
    });
    await expect
      .poll(() => outsiders("old", "upstream"))
      .toMatchObject([{ address: expect.stringMatching(/^Federation link/) }]);
    const draining = Promise.all(["own", "upstream"].map((vhost) => drain("--vhost", vhost)));
    const problem = async () => (await progress("own"))?.problem ?? "";
    await expect.poll(problem).toMatch(/names no host.*Warren's address/);
    await send(upstream, "news", "", upTo(20));
    await expect.poll(() => fed).toEqual(upTo(20));

    await old.api("PUT", "/parameters/federation-upstream/own/itself", {
      value: { uri: `${warren.url}/upstream` },
    });
    await expect.poll(problem).toMatch(/clear_parameter/);
    const links = async () =>
      (await fresh.api<any[]>("GET", "/exchanges/upstream/news/bindings/source")).length;
    await expect.poll(links).toBe(2);
    await old.api("DELETE", "/parameters/federation-upstream/own/itself");
    expect(await draining).toMatchObject([{ code: 0 }, { code: 0 }]);
    await expect.poll(links).toBe(1);
    await send(upstream, "news", "", upTo(20, 20));
    await expect.poll(() => fed).toEqual(upTo(40));
  });
});

describe("the whole node's drain", () => {
  let draining: ReturnType<typeof drain>;
  const problem = async () => (await node("old")).drain?.problem;

  test("a clean MQTT session held up no join, and gets every publish, keyed ones too, also once the home has moved", async () => {
    const channel = await open(warren, "mqtt");
    await send(channel, "amq.topic", "t", upTo(20), true);
    for (const queue of ["jobs", "polled"]) await (await open(warren, "brief")).assertQueue(queue);
    draining = drain();
    const waits = until(async () => /over MQTT 3-1-1/.test(await problem()));
    expect(await Promise.race([waits, draining])).toBe(true);
    const events = async () => JSON.stringify(await (await warren.get("/api/events")).json());
    await expect.poll(events).toMatch(/handed \d+ groups? over[^}]*brief/);
    expect((await node("new")).home).toBe(true);
    await send(channel, "amq.topic", "t", upTo(20, 20), true);
    await expect.poll(() => cleanSession.bodies).toEqual(upTo(40));
  });

  test("does not end while short-lived connections publish to it or poll it", async () => {
    const jobs = await consume(await open(warren, "brief"), "jobs");
    let sent = 0;
    cleanSession.close();
    await until(
      async () => {
        const channel = await open(old, "brief");
        await send(channel, "", "jobs", upTo(1, sent++));
        await channel.get("polled");
        await channel.end();
        return /still publish to or poll queue "jobs" in vhost "brief", queue "polled"/.test(await problem());
      },
      { intervalMs: 500 },
    );
    expect(await draining).toMatchObject({ code: 0, stdout: expect.stringContaining("can be switched off") });
    expect(jobs).toHaveLength(sent);
  });

  test("counts again when it is given again, and waits for brief MQTT publishers too", async () => {
    const fed = await consume(await open(warren, "brief"), "polled");
    await (await open(warren, "brief")).bindQueue("polled", "amq.topic", "t");
    await until(
      async () => (await old.api<any[]>("GET", "/exchanges/brief/amq.topic/bindings/source")).length,
    );
    let [sent, isDrained] = [0, false];
    draining = drain().finally(() => (isDrained = true));
    await until(
      async () => {
        await publishMqtt(ports.old.mqtt, "brief", "t", String(sent++));
        return isDrained || /still publish to or poll queue "polled"/.test(await problem());
      },
      { intervalMs: 500 },
    );
    expect(isDrained).toBe(false);
    await expect.poll(() => fed).toEqual(upTo(sent));
    await runCli(["undrain", "old", "--admin", warren.adminUrl]);
    await draining;
  });
});
