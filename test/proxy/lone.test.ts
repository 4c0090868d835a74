/** One broker, in front of which Warren must do no worse than a byte proxy. */

import { renameSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import { afterEach, beforeAll, beforeEach, describe, expect, test } from "vitest";
import { tableOf } from "../../src/fleet/definitions/methods.ts";
import { Relay } from "../fleet/relay.ts";
import {
  freshVhost,
  type Rabbit,
  startNode,
  startWarren,
  tempDir,
  until,
  type Warren,
} from "../support/index.ts";
import type { RawChannel, RawOptions } from "../support/raw-client.ts";
import {
  declare,
  declareFanout,
  drain,
  fill,
  inspect,
  open,
  range,
  receives,
  roundTrip,
  setMemoryAlarm,
} from "./fleet.ts";

const HEALTH = { downAfter: "500ms" };

let broker: Rabbit;
let relay: Relay;
let warren: Warren;
let vhost: string;

beforeAll(async () => {
  broker = await startNode();
  relay = await Relay.to(broker);
});
beforeEach(async () => {
  vhost = await freshVhost(broker);
});
afterEach(async () => {
  broker.thaw();
  relay.heal();
  expect(warren.logs.filter(({ msg }) => msg === "broken invariant")).toEqual([]);
  await warren.kill();
});

async function start(entry: object = relay.entry, health: object = HEALTH) {
  warren = await startWarren({ nodes: [entry], health }, { waitFor: "ready" });
}

const client = (options?: RawOptions) => open({ vhost, ...options }, warren.port);
const direct = () => open({ vhost }, broker.port);
const untilDown = () => warren.untilState(broker.name, "down");
const told = ({ inbox, client: { control } }: RawChannel) =>
  [...inbox, ...control.inbox, control.closedBy].filter(Boolean);

describe("a broker that pauses is waited for", () => {
  test("by consumers of temporary queues, by a no_ack consumer that is behind, and with no management API", async () => {
    relay.api.cut();
    await start();
    const [shared, owner, behind, other] = [await client(), await client(), await client(), await direct()];
    const autoDelete = await declare(other, "shared", { autoDelete: true });
    const exclusive = await declare(owner, "own", { exclusive: true });
    const backlog = await declare(other, "backlog");
    await drain(shared, autoDelete);
    await drain(owner, exclusive);
    for (const index of range(3000)) other.publish(backlog, String(index).padEnd(4096), { persistent: true });
    await other.confirmed();
    await behind.call("basic.consume", { queue: backlog, noAck: true });
    behind.client.socket.pause();
    await until(async () => (await inspect(other, backlog)).messageCount < 2500);

    broker.freeze();
    await untilDown();
    shared.publish(autoDelete, "meanwhile");
    owner.publish(exclusive, "meanwhile");
    broker.thaw();
    behind.client.socket.resume();
    await Promise.all([
      receives(shared, ["meanwhile"]),
      receives(owner, ["meanwhile"]),
      behind.delivered(3000),
    ]);
    await roundTrip((await client()).client);
    expect([shared, owner, behind].flatMap(told)).toEqual([]);
  });

  test("by a new client, and past holdFor by one whose heartbeat allows that", async () => {
    await start(relay.entry, { ...HEALTH, holdFor: "2500ms" });
    const [patient, hasty] = [await client({ heartbeat: 60 }), await client()];
    broker.freeze();
    const late = client({ heartbeat: 60 });
    expect(await hasty.client.closed()).toMatchObject({
      replyCode: 320,
      replyText: expect.stringContaining("no node is up"),
    });
    broker.thaw();
    await roundTrip(patient.client);
    await roundTrip((await late).client);
  });
});

describe("after a broker has been away", () => {
  async function awayWhile(change: () => Promise<unknown> = async () => {}) {
    relay.refuse();
    await untilDown();
    await change();
    relay.heal();
  }

  test("a client that lost nothing goes on, with what it published meanwhile", async () => {
    await start();
    const channel = await client();
    const queue = await declare(channel, "lasting");
    await channel.call("queue.delete", { queue: await declare(channel, "deleted") });
    await drain(channel, queue);
    await awayWhile(async () => channel.publish(queue, "meanwhile"));
    await receives(channel, ["meanwhile"]);
    await channel.confirmed();
  });

  test("a client that may have lost something is closed at once", async () => {
    await start();
    const [noAck, queueMaker, exchangeMaker, sharer] = [
      await client(),
      await client(),
      await client(),
      await client(),
    ];
    await noAck.call("basic.consume", { queue: await declare(noAck, "lasting"), noAck: true });
    await declare(queueMaker, "transient", { durable: false });
    await exchangeMaker.call("exchange.declare", { exchange: "transient", type: "fanout" });
    await drain(sharer, await declare(await client(), "shared", { autoDelete: true }));
    relay.refuse();
    const closes = await Promise.all(
      [noAck, queueMaker, exchangeMaker, sharer].map((each) => each.client.closed()),
    );
    expect(closes).toMatchObject(
      [/no_ack/, /non-durable/, /non-durable/, /auto-delete/].map((text) => ({
        replyCode: 320,
        replyText: expect.stringMatching(text),
      })),
    );
  });

  test("a client is closed if it bound its queue to an exchange that does not last, or if that queue expires", async () => {
    await start();
    const [toTransient, expiring, lasting] = [await client(), await client(), await client()];
    await (await client()).call("exchange.declare", { exchange: "transient", type: "fanout" });
    await toTransient.call("queue.bind", {
      queue: await declare(toTransient, "lasting"),
      exchange: "transient",
    });
    const settings = { arguments: tableOf({ "x-expires": 60_000 }) };
    await declareFanout(expiring, "lasting", await declare(expiring, "expiring", settings));
    await declareFanout(lasting, "lasting", await declare(lasting, "lasting"));
    await awayWhile();
    for (const each of [toTransient, expiring])
      expect(await each.client.closed()).toMatchObject({
        replyCode: 320,
        replyText: expect.stringContaining("bind again"),
      });
    await roundTrip(lasting.client);
  });

  test("a client whose queue or exchange has gone is closed, and nothing that it published is confirmed", async () => {
    await start();
    const [consumer, toQueue, toExchange, other] = [
      await client(),
      await client(),
      await client(),
      await direct(),
    ];
    const [queue, exchange] = [await declare(toQueue, "lasting"), await declareFanout(toExchange, "lasting")];
    await drain(consumer, queue);
    await awayWhile(async () => {
      await until(async () => (await inspect(other, queue)).consumerCount === 0);
      await other.call("queue.delete", { queue });
      await other.call("exchange.delete", { exchange });
      toQueue.publish(queue, "meanwhile");
    });
    for (const each of [consumer, toQueue, toExchange])
      expect(await each.client.closed()).toMatchObject({
        replyCode: 320,
        replyText: expect.stringContaining("has gone"),
      });
    expect(toQueue.acked.size).toBe(0);
  });
});

test("a client that dies under an alarm lets go of its queues at once, and its last publish still arrives", async () => {
  warren = await startWarren({ nodes: [broker] });
  const [dying, other] = [await client(), await direct()];
  const [work, results] = [await declare(other, "work"), await declare(other, "results")];
  const delay = await declare(other, "delay", {
    arguments: tableOf({ "x-dead-letter-exchange": "", "x-dead-letter-routing-key": work }),
  });
  await fill(other, delay, 20);
  await dying.call("basic.consume", { queue: work, noAck: true });
  const feeder = await direct();
  await feeder.call("basic.consume", { queue: delay });
  await feeder.delivered(20);
  await setMemoryAlarm(broker, true);
  try {
    dying.publish(results, "last");
    await dying.client.control.next("connection.blocked");
    dying.client.socket.resetAndDestroy();
    // A broker that does not read a connection finds it broken only by writing to it.
    const waiting = [...feeder.deliveries];
    await until(
      async () => {
        const next = waiting.length > 10 && waiting.pop();
        if (next) feeder.send("basic.reject", { deliveryTag: next.deliveryTag, requeue: false });
        return (await inspect(await direct(), work)).consumerCount === 0;
      },
      { intervalMs: 200 },
    );
  } finally {
    await setMemoryAlarm(broker, false);
  }
  await expect.poll(async () => (await inspect(other, results)).messageCount).toBeGreaterThan(0);
});

test.each([
  ["outlasts", "3s"],
  ["ends within", "2m"],
])("a close gets no answer under an alarm that %s the proxy's shutdown", async (course, shutdownTimeout) => {
  warren = await startWarren({ nodes: [broker], shutdownTimeout });
  const other = await direct();
  const queue = await declare(other, "lasting");
  const channel = await (await client()).client.channel();
  await setMemoryAlarm(broker, true);
  try {
    channel.publish(queue, "first");
    await channel.client.control.next("connection.blocked");
    await warren.untilState(broker.name, "blocked");
    expect(await warren.status()).toMatchObject({
      code: 1,
      stdout: expect.stringMatching(/^Not serving: Publishers are not served.*alarm/),
    });
    for (const index of range(4)) channel.publish(queue, String(index));
    const closes = Promise.allSettled([channel.close(), channel.client.close()]);
    const stopped = warren.stop();
    if (course === "outlasts")
      expect((await closes).map(({ status }) => status)).toEqual(["rejected", "rejected"]);
    else {
      await setMemoryAlarm(broker, false);
      await expect.poll(async () => (await inspect(other, queue)).messageCount).toBe(5);
    }
    await stopped;
  } finally {
    await setMemoryAlarm(broker, false);
  }
});

test("clients are served while Warren's own login is refused, which it says until its password file is right", async () => {
  const setPassword = (password: string) =>
    broker.api("PUT", "/users/own", { password, tags: "administrator" });
  const passwordFile = join(tempDir(), "password");
  const mount = (text: string) => {
    writeFileSync(`${passwordFile}.new`, text);
    renameSync(`${passwordFile}.new`, passwordFile);
  };
  const reason = async () => (await warren.nodes())[0].reason;
  await setPassword("first");
  await broker.api("PUT", "/permissions/%2F/own", { configure: ".*", write: ".*", read: ".*" });
  mount("first");
  const entry = { ...relay.entry, url: relay.entry.url.replace(/\/\/.*@/, "//own@"), passwordFile };
  await start(entry);
  const steady = await client();

  await setPassword("second");
  warren.reload({ nodes: [entry], health: HEALTH });
  await expect.poll(reason).toMatch(/refused the login of user "own"/);
  await until(() => warren.logs.some(({ level, msg }) => level === "warn" && /refused the login/.test(msg)));
  relay.refuse();
  await untilDown();
  relay.heal();
  await roundTrip(steady.client);
  await warren.untilState(broker.name, "up");
  await roundTrip((await client()).client);
  expect((await warren.get("/readyz")).status).toBe(200);
  expect(await warren.status()).toMatchObject({
    code: 2,
    stdout: expect.stringMatching(/^Degraded: Clients are served.*refused the login/),
  });

  // The file is ahead of the broker.
  mount("\ufeffthird: @/#\r\n\r\n");
  await until(() => warren.logs.some(({ msg }) => /password file is not in use/.test(msg)));
  await setPassword("third: @/#");
  await expect.poll(reason).toBe("");
  expect(JSON.stringify(warren.logs)).not.toMatch(/third/);
});

test("a proxy that cannot hear others says so, and serves", async () => {
  await broker.api("PUT", "/users/mute", { password: "secret", tags: "" });
  await broker.api("PUT", "/permissions/%2F/mute", { configure: "", write: "", read: "" });
  await start({ ...relay.entry, url: relay.entry.url.replace(/\/\/.*@/, "//mute:secret@") });
  await expect
    .poll(() => warren.status())
    .toMatchObject({
      code: 0,
      stdout: expect.stringMatching(/Clients are served. Proxies cannot hear each other.*ACCESS_REFUSED/),
    });
});

test("Warren's own connections have the client properties that tools expect", async () => {
  await start();
  await fill(await client(), "nowhere", 1);
  const own = await until(async () =>
    (await broker.api<any[]>("GET", "/connections")).find((row) => row.user_provided_name === "warren probe"),
  );
  expect(own.client_properties).toMatchObject({
    product: "Warren",
    platform: "Node.js",
    version: expect.any(String),
  });
});
