import { once } from "node:events";
import { connect as connectTcp } from "node:net";
import { connect, type ConsumeMessage } from "amqplib";
import { beforeAll, expect, onTestFinished, test } from "vitest";
import { type Rabbit, startNode, startWarren, until, type Warren } from "../support/index.ts";
import { freeze } from "../support/processes.ts";

let node: Rabbit;
beforeAll(async () => {
  node = await startNode();
});

async function depthOf(queue: string) {
  const direct = await connect(node.url);
  const { messageCount } = await (await direct.createChannel()).checkQueue(queue);
  await direct.close();
  return messageCount;
}

async function open(warren: Warren) {
  const connection = (await connect(warren.url)).on("error", () => {});
  const closed = new Promise<any>((resolve) => connection.on("close", resolve));
  return { connection, closed, channel: await connection.createConfirmChannel() };
}

async function terminate(warren: Warren) {
  warren.child.signal("SIGTERM");
  await until(async () => (await warren.get("/readyz")).status === 503);
}

test("/readyz fails, nothing new is accepted or delivered, acks finish, and then comes 320", async () => {
  const warren = await startWarren({ nodes: [node], shutdownTimeout: "60s" });
  const { channel, closed } = await open(warren);
  const idle = await open(warren);
  await channel.assertQueue("acks");
  for (let number = 0; number < 10; number++) channel.sendToQueue("acks", Buffer.of(number));
  await channel.waitForConfirms();
  const held: ConsumeMessage[] = [];
  await channel.prefetch(3);
  await channel.consume("acks", (message) => held.push(message!));
  await until(() => held.length === 3);

  await terminate(warren);
  expect(await idle.closed).toMatchObject({ code: 320 });
  expect((await warren.get("/healthz")).status).toBe(200);
  await expect(connect(warren.url)).rejects.toMatchObject({ code: "ECONNREFUSED" });
  // A handler may publish its result before it acks.
  channel.ack(held[0]);
  await channel.assertQueue("results");
  channel.sendToQueue("results", Buffer.from("done"));
  await channel.waitForConfirms();
  channel.ack(held[2], true);

  expect((await closed).message).toMatch(/320.*Warren is shutting down/);
  expect(await warren.child.exited).toEqual({ code: 0, signal: null });
  expect(held).toHaveLength(3);
  expect([await depthOf("acks"), await depthOf("results")]).toEqual([7, 1]);
});

test("confirms that are outstanding arrive before the close", async () => {
  const warren = await startWarren({ nodes: [node], shutdownTimeout: "60s", health: { downAfter: "60s" } });
  const { channel, closed } = await open(warren);
  await channel.assertQueue("confirms");
  onTestFinished(() => node.thaw());
  await freeze(node);
  for (let number = 0; number < 100; number++) channel.sendToQueue("confirms", Buffer.of(number));
  const confirmed = channel.waitForConfirms();
  await until(async () =>
    (await (await warren.get("/metrics")).text()).includes("warren_publishes_total 100"),
  );

  await terminate(warren);
  node.thaw();
  await confirmed;
  expect(await closed).toMatchObject({ code: 320 });
  expect(await warren.child.exited).toEqual({ code: 0, signal: null });
  expect(await depthOf("confirms")).toBe(100);
});

test("under load, the queue ends up with exactly what was confirmed", async () => {
  const warren = await startWarren({ nodes: [node] });
  const { channel, closed } = await open(warren);
  await channel.assertQueue("load");
  let confirmed = 0;
  const publish = () =>
    new Promise<void>((resolve, reject) => {
      channel.sendToQueue("load", Buffer.alloc(100), { persistent: true }, (error) =>
        error ? reject(error) : resolve(),
      );
    });
  const senders = Promise.allSettled(
    Array.from({ length: 200 }, async () => {
      for (;;) await publish().then(() => confirmed++);
    }),
  );
  await until(() => confirmed > 1000);
  expect(await warren.stop()).toEqual({ code: 0, signal: null });
  expect(await closed).toMatchObject({ code: 320 });
  await senders;
  expect(await depthOf("load")).toBe(confirmed);
});

test("it exits 0 within its deadline when neither its clients nor its node answer", async () => {
  const warren = await startWarren({ nodes: [node], shutdownTimeout: "3s", health: { downAfter: "60s" } });
  const { channel, connection } = await open(warren);
  await channel.assertQueue("stuck");
  channel.sendToQueue("stuck", Buffer.from("never acked"));
  await channel.waitForConfirms();
  await new Promise((resolve) => void channel.consume("stuck", resolve));
  const silent = connectTcp(warren.port, "127.0.0.1").on("error", () => {});
  await once(silent, "connect");
  const { stream } = connection.connection as any;
  stream.removeAllListeners("readable").pause();
  onTestFinished(() => [silent, stream].forEach((socket) => socket.destroy()));
  onTestFinished(() => node.thaw());
  await freeze(node);
  channel.sendToQueue("stuck", Buffer.from("never confirmed"));
  await until(async () => (await (await warren.get("/metrics")).text()).includes("warren_publishes_total 2"));

  expect(await warren.stop()).toEqual({ code: 0, signal: null });
  // By the proxy's own clock, with room for a loaded machine to stall it.
  const timeOf = (msg: string) => Date.parse(warren.logs.find((line) => line.msg === msg)!.time);
  expect(timeOf("stopped") - timeOf("stopping")).toBeLessThan(5000);
  expect(warren.logs).toContainEqual(expect.objectContaining({ level: "warn", unconfirmed: 1 }));
});
