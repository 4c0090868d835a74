import { inspect } from "node:util";
import { beforeAll, describe, expect, test } from "vitest";
import { connect, type Message, SendError, WarrenError } from "../../src/sdk/index.ts";
import { NEW_QUORUM_QUEUE_MS } from "../../src/sdk/base/limits.ts";
import { freshVhost, type Rabbit, reservePort, startNode, until } from "../support/index.ts";
import { errorOf, freshName, inspector, open, range, script, startRelay } from "./support.ts";

let node: Rabbit;
let url: string;
let broker: Awaited<ReturnType<typeof inspector>>;

beforeAll(async () => {
  node = await startNode("a", { extraConfig: "max_message_size = 1048576" });
  url = node.url;
  broker = await inspector(url);
});

describe("sendMessage", () => {
  test("a message is persistent, has an id, and carries its options", async () => {
    const { mq } = await open({ url });
    const queue = freshName();
    const headers = { tenant: "é", nested: { list: [1, true, null] } };
    const options = {
      key: "k",
      headers,
      ttl: "1h",
      correlationId: "c",
      replyTo: "r",
      type: "t",
      priority: 3,
    };
    const { messageId } = await mq.sendMessage(queue, { id: 7 }, options);
    const { content, properties } = await broker.take(queue);
    expect(content.toString()).toBe('{"id":7}');
    expect(messageId).toMatch(/^[\da-f-]{36}$/);
    expect(properties).toMatchObject({ messageId, deliveryMode: 2, contentType: "application/json" });
    expect(properties).toMatchObject({
      expiration: "3600000",
      correlationId: "c",
      replyTo: "r",
      priority: 3,
    });
    expect(properties.headers).toEqual({
      ...headers,
      "x-warren-key": "k",
      "x-warren-reply-to-queue": true,
      "x-warren-seal": expect.any(Number),
    });
    await broker.use((channel) => channel.assertQueue(queue, { durable: true }));
  });

  test("JSON, text and bytes come back as they were sent", async () => {
    const { mq } = await open({ url });
    const queue = freshName();
    const bodies = [
      { a: [1] },
      null,
      0,
      false,
      "",
      '{"a":1}',
      "\uFEFFtext 🐇",
      Buffer.from([0, 255]),
      Buffer.alloc(0),
    ];
    const seen: unknown[] = [];
    await mq.consumeMessage(queue, ({ body }) => seen.push(body));
    const reused = new Uint8Array([1, 2, 3]);
    const sends = [...bodies, reused.subarray(1)].map((body) => mq.sendMessage(queue, body));
    reused.fill(9);
    await Promise.all(sends);
    await expect.poll(() => seen).toEqual([...bodies, Buffer.from([2, 3])]);
  });

  test("K2: 1,000 concurrent first sends share one connection and one declare", async () => {
    const relay = await startRelay(node);
    const { mq } = await open({ url: relay.url });
    const queue = freshName();
    await Promise.all(range(1000).map((n) => mq.sendMessage(queue, n)));
    // A queue.declare for this queue, up to its flags: 1 is passive and 2 is durable.
    const declare = `\x00\x32\x00\x0a\x00\x00${String.fromCharCode(queue.length)}${queue}`;
    const flags = Buffer.concat(relay.sent).toString("latin1").split(declare).slice(1);
    expect(flags.map((rest) => (rest.charCodeAt(0) & 1 ? "look" : "declare"))).toEqual(["look", "declare"]);
    expect(relay.accepted).toBe(1);
    expect(Buffer.concat(relay.sent).includes("warren-spreadt\x01")).toBe(true);

    await Promise.all(range(20).map(() => mq.consumeMessage(freshName(), () => {})));
    expect(relay.accepted).toBe(2);
    const seen: unknown[] = [];
    await mq.consumeMessage(queue, ({ body }) => seen.push(body), { prefetch: 100 });
    await expect.poll(() => seen).toEqual(range(1000));
  });

  test("an existing queue keeps its arguments, and a full one refuses", async () => {
    const { mq } = await open({ url });
    const queue = freshName();
    await broker.use((channel) =>
      channel.assertQueue(queue, { durable: false, maxLength: 1, overflow: "reject-publish" }),
    );
    await mq.sendMessage(queue, 1);
    expect(await errorOf(mq.sendMessage(queue, 2))).toMatchObject({
      code: "REFUSED",
      message: expect.stringContaining("full"),
    });
    expect(await broker.depth(queue)).toBe(1);
  });

  test.each([0, 50])("a deleted queue is made again, with a delay of %d ms", async (delay) => {
    const { mq } = await open({ url });
    const queue = freshName();
    await mq.sendMessage(queue, "first", { delay });
    await broker.take(queue);
    await broker.use((channel) => channel.deleteQueue(queue));
    await Promise.all(range(50).map((n) => mq.sendMessage(queue, n, { delay })));
    await expect.poll(() => broker.depth(queue)).toBe(50);
  });

  test("a handler can answer a direct reply-to request, once", async () => {
    const { mq, count } = await open({ url });
    const queue = freshName();
    await mq.consumeMessage(queue, ({ properties }) => mq.sendMessage(properties.replyTo!, "pong"));
    await broker.use(async (channel) => {
      const replies: string[] = [];
      await channel.consume("amq.rabbitmq.reply-to", (reply) => replies.push(String(reply?.content)), {
        noAck: true,
      });
      channel.sendToQueue(queue, Buffer.from("ping"), { replyTo: "amq.rabbitmq.reply-to" });
      await expect.poll(() => [replies, count("handled")]).toEqual([["pong"], 1]);
    });
  });

  test("a message that closes the channel fails alone", async () => {
    const { mq } = await open({ url });
    const queue = freshName();
    const bodies = range(200).map((n) => (n % 90 === 50 ? Buffer.alloc(1_100_000) : n));
    const results = await Promise.allSettled(bodies.map((body) => mq.sendMessage(queue, body)));
    expect(range(200).filter((n) => results[n].status === "rejected")).toEqual([50, 140]);
    expect(results[50]).toMatchObject({ reason: { code: "REFUSED" } });
    expect(String((results[50] as PromiseRejectedResult).reason)).toMatch(/larger than configured max size/);
    const seen: unknown[] = [];
    await mq.consumeMessage(queue, ({ body }) => seen.push(body));
    await expect.poll(() => seen).toEqual(bodies.filter((body) => typeof body === "number"));
  });

  test("a login that may not configure uses queues that exist, and is told about the rest", async () => {
    const password = "pä/ss#%@";
    await node.api("PUT", "/users/writer", { password, tags: "" });
    await node.api("PUT", "/permissions/%2f/writer", { configure: "", write: ".*", read: "" });
    const { mq } = await open({
      url: `amqp://writer:${encodeURIComponent(password)}@${node.host}:${node.port}`,
    });
    const queue = freshName();
    await broker.use((channel) => channel.assertQueue(queue));
    const [refused] = await Promise.all([errorOf(mq.sendMessage("absent", 1)), mq.sendMessage(queue, 1)]);
    expect(refused).toMatchObject({ code: "REFUSED", maybeSent: false });
    expect(refused.message).toMatch(/queue "absent": ACCESS_REFUSED/);
    expect((await errorOf(mq.consumeMessage(queue, () => {}))).message).toMatch(/ACCESS_REFUSED/);
  });
});

describe.concurrent("delays", () => {
  test("a short delay does not wait behind a long one, and none ends early", async ({ expect }) => {
    const { mq } = await open({ url });
    const queue = freshName();
    const waitedMs = new Map<unknown, number>();
    const startMs = Date.now();
    await mq.consumeMessage(queue, ({ body }) => waitedMs.set(body, Date.now() - startMs));
    const delays = [2_592_000_000, 3_600_010, 1230, 1000, 230, 1];
    await Promise.all(delays.map((delay) => mq.sendMessage(queue, delay, { delay })));
    await until(() => waitedMs.size === 4);
    for (const delay of delays.slice(2)) expect(waitedMs.get(delay)).toBeGreaterThanOrEqual(delay);
    expect(await broker.depth(`${queue}.wait.120000`)).toBe(1);
  });

  test("messages for a new delay queue wait for it in order, and hold up no other send", async ({
    expect,
  }) => {
    const { mq } = await open({ url });
    const [queue, other] = [freshName(), freshName()];
    const delayed = Promise.all(range(20).map((n) => mq.sendMessage(queue, n, { delay: 10 })));
    const prompt = mq.sendMessage(other, 1);
    expect(await Promise.race([delayed.then(() => "delayed"), prompt.then(() => "prompt")])).toBe("prompt");
    const seen: unknown[] = [];
    await mq.consumeMessage(queue, ({ body }) => seen.push(body));
    await expect.poll(() => seen).toEqual(range(20));
  });

  test("a time to live starts when the delay ends", async ({ expect }) => {
    const { mq, count } = await open({ url });
    const queue = freshName();
    await mq.sendMessage(queue, "kept", { delay: 300, ttl: "1m" });
    await mq.sendMessage(queue, "stale", { delay: 100, ttl: 1 });
    await expect.poll(() => broker.depth(queue)).toBe(2);
    const seen: unknown[] = [];
    await mq.consumeMessage(queue, ({ body }) => seen.push(body));
    await expect.poll(() => [seen, count("expired")]).toEqual([["kept"], 1]);
  });

  test("neither the rounding of a delay nor the wait for a new queue shortens a time to live", async ({
    expect,
  }) => {
    const { mq } = await open({ url });
    const queue = freshName();
    const startMs = Date.now();
    await mq.sendMessage(queue, 1, { delay: 1001, ttl: 5 });
    const expiresAt = (await broker.take(queue)).properties.headers!["x-warren-expires-at"];
    // A timer may fire a millisecond early by the wall clock.
    expect(expiresAt - startMs).toBeGreaterThanOrEqual(NEW_QUORUM_QUEUE_MS + 1100);
  });

  test("quorum queues are delayed, retried and dead-lettered too", async ({ expect }) => {
    const { mq } = await open({ url, queueType: "quorum" });
    const queue = freshName();
    await mq.consumeMessage(queue, () => Promise.reject(new Error("no")), {
      retry: { attempts: 2, delay: 100 },
    });
    await mq.sendMessage(queue, 1, { delay: 10 });
    expect((await broker.take(`${queue}.dead`)).properties.headers!["x-warren-attempts"]).toBe(2);
    const queues = await node.api<{ name: string; type: string }[]>("GET", "/queues");
    expect(queues.filter(({ name }) => name.startsWith(queue)).map(({ type }) => type)).toEqual(
      Array(4).fill("quorum"),
    );
  });
});

test("a dead-letter policy that also matches a queue's delay queues does not misroute a delay", async () => {
  const { mq } = await open({ url: node.url });
  const queue = freshName();
  const definition = { "dead-letter-exchange": "amq.direct", "dead-letter-routing-key": "elsewhere" };
  await node.api("PUT", `/policies/%2F/${queue}`, { pattern: `^${queue}`, definition });
  const seen: unknown[] = [];
  await mq.consumeMessage(queue, ({ body }) => seen.push(body));
  await mq.sendMessage(queue, "due", { delay: 300 });
  await expect.poll(() => seen).toEqual(["due"]);
  const copied = mq.sendMessage(queue, "due", { delay: 300, headers: { CC: ["other"] } });
  await expect(copied).rejects.toThrow("CC and BCC");
});

test("each group gets a topic's messages, a retry reaches only its own, and none is dropped", async () => {
  const vhostUrl = `${url}/${await freshVhost(node)}`;
  const { mq } = await open({ url: vhostUrl });
  const vhost = await inspector(vhostUrl);
  const topic = true;
  const unheard = await errorOf(mq.sendMessage("order.paid", 0, { topic }));
  expect(unheard).toMatchObject({ code: "UNROUTABLE", maybeSent: false });
  await mq.sendMessage("order.paid", "unclaimed", { topic, delay: 10 });
  expect((await vhost.take("warren.topics.dead")).content.toString()).toBe("unclaimed");

  const seen: string[] = [];
  const note = ({ queue, topic, attempt }: Message) => {
    seen.push(`${queue} ${topic} ${attempt}`);
    if (queue === "mail" && attempt === 1) throw new Error("again");
  };
  await mq.consumeMessage("audit", note, { topics: ["order.*"] });
  await mq.consumeMessage("mail", note, { topics: ["order.paid"], retry: { delay: 10 } });
  await mq.sendMessage("order.paid", 1, { topic });
  await mq.sendMessage("order.sent", 2, { topic, delay: 10 });
  await expect
    .poll(() => seen.toSorted())
    .toEqual(["audit order.paid 1", "audit order.sent 1", "mail order.paid 1", "mail order.paid 2"]);

  await vhost.use((channel) => channel.deleteExchange("warren.topics"));
  expect(await errorOf(mq.sendMessage("order.paid", 3, { topic }))).toMatchObject({ code: "UNROUTABLE" });
});

describe("without a connection", () => {
  test("sends wait within the byte limit, and go out in order", async () => {
    const relay = await startRelay(node);
    const { mq, untilStatus } = await open({ url: relay.url, sendBufferBytes: 100_000 });
    const queue = freshName();
    relay.refusing = true;
    relay.cut();
    await untilStatus("connect-failed");
    expect(mq.connected).toBe(false);

    const abort = new AbortController();
    const called = range(20).map(() => errorOf(mq.sendMessage(queue, "off", { signal: abort.signal })));
    abort.abort();
    for (const error of await Promise.all(called))
      expect(error).toMatchObject({ code: "ABORTED", maybeSent: false });
    const late = await errorOf(mq.sendMessage(queue, Buffer.alloc(90_000), { timeout: 50 }));
    expect(late).toMatchObject({ code: "TIMEOUT", maybeSent: false });
    expect(late.message).toMatch(/cannot connect to 127.*was not sent/);

    const sends = range(100).map((n) => mq.sendMessage(queue, n));
    const full = await errorOf(mq.sendMessage(queue, Buffer.alloc(60_000)));
    expect(full).toBeInstanceOf(SendError);
    expect(full).toMatchObject({ code: "BUFFER_FULL", maybeSent: false });
    relay.refusing = false;
    await Promise.all(sends);
    const seen: unknown[] = [];
    await mq.consumeMessage(queue, ({ body }) => seen.push(body));
    await expect.poll(() => seen).toEqual(range(100));
  });

  test("Q2: every call settles while the connection is dead, and none waits on it", async () => {
    const relay = await startRelay(node);
    const { mq } = await open({ url: `${relay.url}?heartbeat=0`, connectTimeout: "5s", sendTimeout: "5s" });
    const queue = freshName();
    const consumer = await mq.consumeMessage(freshName(), () => {});
    await mq.sendMessage(queue, "before");
    relay.mute();
    const published = errorOf(mq.sendMessage(queue, "published", { timeout: 100 }));
    const undeclared = errorOf(mq.sendMessage(freshName(), "undeclared", { timeout: 100 }));
    const consuming = errorOf(mq.consumeMessage(freshName(), () => {}));
    const pending = errorOf(mq.sendMessage(queue, "at close", { timeout: "1h" }));
    await consumer.close();
    expect(await published).toMatchObject({ code: "TIMEOUT", maybeSent: true });
    expect(await undeclared).toMatchObject({ code: "TIMEOUT", maybeSent: false });
    expect(await consuming).toMatchObject({ code: "TIMEOUT" });
    await mq.close({ timeout: 50 });
    expect(await pending).toMatchObject({ code: "CLOSED", maybeSent: false });
    expect(await errorOf(mq.sendMessage(queue, "after"))).toMatchObject({ code: "CLOSED" });
    expect(await errorOf(mq.consumeMessage(queue, () => {}))).toMatchObject({ code: "CLOSED" });
    expect(await broker.depth(queue)).toBe(2);
  });

  test("a silent peer is left for the next URL, and the resent messages are handled once", async () => {
    const relay = await startRelay(node);
    const dead = `amqp://127.0.0.1:${await reservePort()}`;
    const { mq, statuses, count } = await open({ url: [dead, `${relay.url}?heartbeat=1`, url] });
    const queue = freshName();
    await mq.sendMessage(queue, "first");
    relay.mute();
    relay.refusing = true;
    await Promise.all(range(10).map((n) => mq.sendMessage(queue, n)));
    expect(statuses).toMatchObject([
      { type: "disconnected", role: "send", error: { code: "CONNECTION_LOST" } },
      { type: "connected", role: "send", address: `${node.host}:${node.port}` },
    ]);
    await mq.consumeMessage(queue, () => {});
    await expect.poll(() => [count("handled"), count("duplicate")]).toEqual([11, 10]);
  });

  test("waitForBroker outlasts a broker that is still starting", async () => {
    const relay = await startRelay(node);
    relay.refusing = true;
    expect(await errorOf(connect({ url: relay.url }))).toMatchObject({ code: "UNREACHABLE" });
    setTimeout(() => (relay.refusing = false), 300);
    expect((await open({ url: relay.url, waitForBroker: "1m" })).mq.connected).toBe(true);
  });

  test("under a memory alarm consumers go on, and sends wait", async () => {
    const { mq, count, untilStatus } = await open({ url });
    const queue = freshName();
    await Promise.all(range(20).map((n) => mq.sendMessage(queue, n)));
    await node.ctl("set_vm_memory_high_watermark", "0");
    const held = mq.sendMessage(queue, "held", { timeout: "2m" });
    try {
      await untilStatus("blocked");
      const late = await errorOf(mq.sendMessage(queue, "late", { timeout: 50 }));
      expect(late).toMatchObject({ code: "TIMEOUT", maybeSent: false });
      expect(late.message).toMatch(/low on memory/);
      await mq.consumeMessage(queue, () => {});
      await until(() => count("handled") >= 20);
    } finally {
      await node.ctl("set_vm_memory_high_watermark", "0.4");
    }
    await held;
    await untilStatus("unblocked");
  });
});

describe("mistakes", () => {
  test("a wrong password or vhost fails at once, even with waitForBroker, and shows no password", async () => {
    const wrong = await errorOf(
      connect({ url: `amqp://warren:hunter2@${node.host}:${node.port}`, waitForBroker: "1h" }),
    );
    expect(wrong).toBeInstanceOf(WarrenError);
    expect(wrong.code).toBe("LOGIN_REFUSED");
    expect(wrong.message).toContain('refused the login of "warren"');
    expect(inspect(wrong, { depth: 9 })).not.toContain("hunter2");
    const vhost = await errorOf(connect({ url: `${url}/absent` }));
    expect(vhost.code).toBe("VHOST_REFUSED");
    expect(vhost.message).toContain('"absent"');
  });

  test("a bad body or option is refused before anything is sent", async () => {
    const { mq } = await open({ url });
    const queue = freshName();
    const loop: any = {};
    loop.self = loop;
    const cases: [unknown, object, string, RegExp][] = [
      [loop, {}, "INVALID_BODY", /circular/],
      [{ n: 1n }, {}, "INVALID_BODY", /BigInt/],
      [undefined, {}, "INVALID_BODY", /no undefined/],
      [() => {}, {}, "INVALID_BODY", /no function/],
      [{ items: [new Map([[1, 2]])] }, {}, "INVALID_BODY", /no Map/],
      [Promise.resolve(1), {}, "INVALID_BODY", /no Promise/],
      [{ file: { bytes: Buffer.from("a") } }, {}, "INVALID_BODY", /no bytes/],
      [[new Uint8Array(1)], {}, "INVALID_BODY", /no bytes/],
      [[1, undefined], {}, "INVALID_BODY", /no undefined/],
      [{ price: NaN }, {}, "INVALID_BODY", /no NaN/],
      ["\ud83d", {}, "INVALID_BODY", /surrogate/],
      [1, { dealy: 5 }, "INVALID_OPTION", /no option "dealy"/],
      [1, { delay: "5" }, "INVALID_OPTION", /delay must be/],
      [1, { delay: "31d" }, "INVALID_OPTION", /30 days/],
      [1, { messageId: "é".repeat(128) }, "INVALID_OPTION", /255 bytes/],
      [1, { headers: { at: new Date() } }, "INVALID_OPTION", /"at" holds a Date/],
      [1, { headers: { ratio: [Infinity] } }, "INVALID_OPTION", /"ratio" holds Infinity/],
      [1, { headers: { loop } }, "INVALID_OPTION", /nested/],
      [1, { headers: { big: "x".repeat(40_000) } }, "INVALID_OPTION", /limit is 32768/],
      [1, { headers: { odd: { "!": "nothing" } } }, "INVALID_OPTION", /Unknown type/],
    ];
    for (const [body, options, code, message] of cases) {
      const error = await errorOf(mq.sendMessage(queue, body, options));
      expect([error.code, error.message]).toEqual([code, expect.stringMatching(message)]);
    }
    await mq.sendMessage(queue, { at: new Date(0), absent: undefined });
    expect(await broker.depth(queue)).toBe(1);
  });
});

test("close flushes pending sends and lets Node exit; neither the proxy nor ioredis was loaded", async () => {
  const queue = freshName();
  const child = script(`
    import { register } from "node:module";
    register("data:text/javascript," + encodeURIComponent(\`
      export function load(url, context, next) {
        if (/ioredis|x509|zod|dist.(?!sdk|support|certs|amqp|index)/.test(url)) throw new Error("loaded " + url);
        return next(url, context);
      }\`));
    const { connect } = await import("warrenmq");
    const mq = await connect({ url: "${url}" });
    await mq.consumeMessage("${freshName()}", () => {});
    for (let n = 0; n < 500; n++) void mq.sendMessage("${queue}", n, { timeout: "1h" });
    await mq.close({ timeout: "1h" });
    console.log("timers:", process.getActiveResourcesInfo().filter((kind) => kind === "Timeout").length);
  `);
  expect([await child.endWithin(60_000), child.output]).toEqual([{ code: 0, signal: null }, "timers: 0\n"]);
  expect(await broker.depth(queue)).toBe(500);
});
