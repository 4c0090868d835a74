/** What an application needs beyond a queue of its own. */

import { beforeAll, describe, expect, test } from "vitest";
import { z } from "zod";
import { DeadLetterError, HandlerError, type Message, RequeueError } from "../../src/sdk/index.ts";
import { freshVhost, type Rabbit, startNode, until } from "../support/index.ts";
import first from "./fixtures/stored-by-0.1.0.json" with { type: "json" };
import second from "./fixtures/stored-by-0.2.0.json" with { type: "json" };
import {
  errorOf,
  freshName,
  gate,
  inspector,
  open,
  pika,
  range,
  redisServer,
  script,
  startRelay,
} from "./support.ts";

let node: Rabbit;
let url: string;
let broker: Awaited<ReturnType<typeof inspector>>;

beforeAll(async () => {
  node = await startNode("a");
  url = node.url;
  broker = await inspector(url);
});

const fail = () => Promise.reject(new Error("no"));

/** A vhost of its own, and the names of all that is in it. */
async function ownVhost() {
  const vhost = await freshVhost(node);
  const names = async () => {
    const { queues, exchanges, bindings } = await node.api<any>("GET", `/definitions/${vhost}`);
    return [...queues, ...exchanges, ...bindings].map(({ name = "a binding" }): string => name).sort();
  };
  return { vhost, url: `${url}/${vhost}`, names };
}

describe.concurrent("existing topology", () => {
  test("a message shows its exchange and routing key, also after a delay, a retry and a replay", async ({
    expect,
  }) => {
    const { mq, count } = await open({ url });
    const [queue, exchange] = [freshName(), freshName()];
    const seen: string[] = [];
    const handle = (message: Message) => seen.push(`${message.exchange} ${message.routingKey}`) && fail();
    const bindings = [{ exchange, routingKey: "order.*", type: "topic" }];
    await mq.consumeMessage(queue, handle, { bindings, retry: { attempts: 2, delay: 10 } });
    await mq.sendMessage("order.paid", 1, { exchange, delay: 10 });
    await until(() => count("dead-lettered") === 1);
    expect(await mq.deadLetters(queue)).toMatchObject([{ exchange, routingKey: "order.paid" }]);
    await until(async () => (await mq.replay(queue)).replayed === 1);
    await expect.poll(() => seen).toEqual(range(4).map(() => `${exchange} order.paid`));

    expect(await errorOf(mq.sendMessage("nobody", 1, { exchange }))).toMatchObject({ code: "UNROUTABLE" });
    expect(await errorOf(mq.sendMessage("", 1, { exchange: "absent" }))).toMatchObject({
      code: "REFUSED",
      maybeSent: false,
      message: expect.stringContaining("no exchange 'absent'"),
    });
  });

  test("arguments reach the queue and its bindings, and a queue that has others is an error", async ({
    expect,
  }) => {
    const { mq } = await open({ url });
    const queue = freshName();
    const queueArguments = { "x-max-priority": 5 };
    for (const priority of [1, 5]) await mq.sendMessage(queue, priority, { priority, queueArguments });
    const seen: unknown[] = [];
    const bindings = [{ exchange: "amq.headers", arguments: { colour: queue } }];
    await mq.consumeMessage(queue, ({ body }) => seen.push(body), { queueArguments, bindings });
    await mq.sendMessage("", "bound", { exchange: "amq.headers", headers: { colour: queue } });
    await expect.poll(() => seen).toEqual([5, 1, "bound"]);
    const other = mq.consumeMessage(queue, () => {}, { queueArguments: { "x-max-priority": 9 } });
    expect((await errorOf(other)).message).toMatch(/inequivalent arg 'x-max-priority'/);
  });

  test("with declare: false nothing is made, retries wait in the consumer, and no message is lost", async ({
    expect,
  }) => {
    const { url, names } = await ownVhost();
    const own = await inspector(url);
    await own.use((channel) => channel.assertQueue("jobs"));
    const { mq, count, untilStatus } = await open({ url, declare: false });
    const attempts: number[] = [];
    const options = { topics: ["a"], retry: { attempts: 3, delay: 10 } };
    await mq.consumeMessage("jobs", ({ attempt }) => attempts.push(attempt) && fail(), options);
    await mq.sendMessage("jobs", 1);
    await untilStatus("copy-failed");
    expect(attempts).toEqual([1, 2, 3]);
    const refused = [
      mq.sendMessage("absent", 1),
      mq.sendMessage("jobs", 1, { delay: 10 }),
      mq.sendMessage("a", 1, { topic: true }),
      mq.consumeMessage("absent", () => {}),
    ];
    const errors = await Promise.all(refused.map(errorOf));
    expect(errors.map(({ code }) => code)).toEqual(["UNROUTABLE", "REFUSED", "REFUSED", "REFUSED"]);
    expect(await names()).toEqual(["jobs"]);
    await own.use((channel) => channel.assertQueue("jobs.dead"));
    await until(() => count("dead-lettered") === 1);
  });
});

describe.concurrent("request and reply", () => {
  test("each request gets its own answer or its handler's error, and no queue is left", async ({
    expect,
  }) => {
    const { url, names } = await ownVhost();
    const [server, { mq }] = await Promise.all([open({ url }), open({ url })]);
    const double = ({ body }: Message<number>) => {
      if (body < 0) throw new HandlerError("it is negative", { reason: "range" });
      return body === 0 ? undefined : 2 * body;
    };
    await server.mq.consumeMessage("double", double, { reply: true, concurrency: 10 });
    const replies = await Promise.all(range(50).map((n) => mq.request("double", n)));
    expect(replies.map(({ body }) => body)).toEqual(range(50).map((n) => 2 * n || null));
    expect(await errorOf(mq.request("double", -1))).toMatchObject({
      name: "ReplyError",
      code: "HANDLER_FAILED",
      reason: "range",
      message: "it is negative",
    });
    expect((await errorOf(mq.request("double", 1, { schema: z.string() }))).code).toBe("INVALID_REPLY");
    expect((await errorOf(mq.request("absent", 1))).code).toBe("UNROUTABLE");
    expect(await names()).toEqual(["double", "double.dead"]);
  });

  test("one that nobody answers ends at its timeout, signal, lost connection or close", async ({
    expect,
  }) => {
    const relay = await startRelay(node);
    const { mq } = await open({ url: relay.url });
    const queue = freshName();
    await broker.use((channel) => channel.assertQueue(queue));
    expect((await errorOf(mq.request(queue, 1, { timeout: 300 }))).code).toBe("TIMEOUT");
    await expect.poll(() => broker.depth(queue)).toBe(0);
    const controller = new AbortController();
    const ends: [string, () => unknown][] = [
      ["ABORTED", () => controller.abort()],
      ["CONNECTION_LOST", () => relay.cut()],
      ["CLOSED", () => mq.close({ timeout: 0 })],
    ];
    for (const [code, end] of ends) {
      const failing = errorOf(
        mq.request(queue, 1, { signal: code === "ABORTED" ? controller.signal : undefined }),
      );
      // Confirms come in order, so the first request's has come once a second has been returned.
      await errorOf(mq.request("absent", 1));
      await broker.take(queue);
      await errorOf(mq.request("absent", 1));
      await end();
      expect((await failing).code).toBe(code);
    }
  });

  test("another client's request is answered under its own correlation id", async ({ expect }) => {
    const { mq } = await open({ url });
    const [queue, replies] = [freshName(), "replies"];
    await broker.use((channel) => channel.assertQueue(replies));
    await mq.consumeMessage(queue, () => "pong", { reply: true });
    const written = `060002fffe07${Buffer.from(replies).toString("hex")}`;
    const [reply] = await pika(url, [{ to: queue, body: "ping", written }, { get: replies }]);
    expect([Buffer.from(reply.body, "hex").toString(), reply.written]).toEqual([
      "pong",
      expect.stringContaining("02fffe"),
    ]);
  });
});

describe.concurrent("ordered retries", () => {
  test("hold a key back while others go on, and free it with the dead letter", async ({ expect }) => {
    const { mq, count } = await open({ url });
    const queue = freshName();
    for (const body of ["a1", "a2", "a3", "a4", "b1"]) await mq.sendMessage(queue, body, { key: body[0] });
    const seen: string[] = [];
    const handle = ({ body, attempt }: Message<string>) =>
      seen.push(`${body}:${attempt}`) && (body === "a2" || (body === "a1" && attempt < 3)) && fail();
    await mq.consumeMessage(queue, handle, { retry: { ordered: true, attempts: 3, delay: 100 } });
    await until(() => count("handled") === 4);
    expect(seen.filter((run) => run[0] === "a").join(" ")).toBe("a1:1 a1:2 a1:3 a2:1 a2:2 a2:3 a3:1 a4:1");
    expect(seen.indexOf("b1:1")).toBeLessThan(seen.indexOf("a3:1"));
    expect(await mq.deadLetters(queue)).toMatchObject([{ attempts: 3, key: "a" }]);
  });

  test("keep their count and their place over a lost connection", async ({ expect }) => {
    const relay = await startRelay(node);
    const { mq, count } = await open({ url: relay.url });
    const queue = freshName();
    for (const body of [1, 2]) await mq.sendMessage(queue, body, { key: "k" });
    const seen: string[] = [];
    const handle = ({ body, attempt }: Message<number>) => {
      if (seen.push(`${body}:${attempt}`) === 2) relay.cut();
      return body === 1 && fail();
    };
    await mq.consumeMessage(queue, handle, { retry: { ordered: true, attempts: 3, delay: 10, factor: 50 } });
    await until(() => count("handled") === 1);
    expect(seen).toEqual(["1:1", "1:2", "1:3", "2:1"]);
  });
});

test("dead letters are listed without being taken, and replayed by id or reason", async () => {
  const { mq, count } = await open({ url });
  const queue = freshName();
  const handle = ({ body }: Message<string>) => Promise.reject(new DeadLetterError("no", { reason: body }));
  const consumer = await mq.consumeMessage(queue, handle);
  const reasons = ["stock", "card", "stock", "card"];
  for (const [n, reason] of reasons.entries()) await mq.sendMessage(queue, reason, { messageId: `m${n}` });
  await pika(url, [{ to: queue, body: "no id", properties: { content_type: "text/plain" } }]);
  await until(() => count("dead-lettered") === 5);
  await consumer.close();
  const ids = async (options = {}) =>
    (await mq.deadLetters(queue, options)).map(({ messageId }) => messageId!);
  const all = await ids();
  expect(all).toEqual(["m0", "m1", "m2", "m3", expect.stringMatching(/^[\da-f-]{36}$/)]);
  expect(await ids({ reason: "card", limit: 1 })).toEqual(["m1"]);
  expect((await mq.replay(queue, { ids: [] })).replayed).toBe(0);
  expect((await mq.replay(queue, { reason: "stock" })).replayed).toBe(2);
  expect((await mq.replay(queue, { ids: ["m3", all[4], "absent"] })).replayed).toBe(2);
  expect([await ids(), await broker.depth(queue)]).toEqual([["m1"], 4]);
});

describe.concurrent("pace", () => {
  test("a pause finishes the running handler and gives the rest back, and a resume goes on in order", async ({
    expect,
  }) => {
    const { mq, count } = await open({ url });
    const queue = freshName();
    for (const n of range(6)) await mq.sendMessage(queue, n);
    const { passed, release } = gate();
    const seen: unknown[] = [];
    const consumer = await mq.consumeMessage(queue, ({ body }) => seen.push(body) && passed, { prefetch: 4 });
    await until(() => consumer.running === 1);
    consumer.pause();
    release();
    await expect.poll(() => broker.depth(queue)).toBe(5);
    expect([seen, consumer.paused, consumer.active]).toEqual([[0], true, false]);
    for (const _ of range(3)) {
      consumer.resume();
      consumer.pause();
    }
    consumer.resume();
    await until(() => count("handled") === 6);
    expect(seen).toEqual(range(6));
    consumer.pause();
    await consumer.close();
  });

  test("messages are held until a promise settles, and a wider prefetch brings more", async ({ expect }) => {
    const { mq, count } = await open({ url });
    const queue = freshName();
    for (const n of range(6)) await mq.sendMessage(queue, n);
    const { passed, release } = gate();
    const handle = () => count("requeued") < 5 && Promise.reject(new RequeueError("wait", { until: passed }));
    const consumer = await mq.consumeMessage(queue, handle);
    await until(() => count("requeued") === 2);
    await consumer.setPrefetch(3);
    await until(() => count("requeued") === 5);
    expect(await broker.depth(queue)).toBe(1);
    release();
    await until(() => count("handled") === 6);
  });

  test("a rate limit holds in every window, and a close does not wait for it", async ({ expect }) => {
    const { mq, count } = await open({ url });
    const queue = freshName();
    await Promise.all(range(12).map((n) => mq.sendMessage(queue, n)));
    const slow = await mq.consumeMessage(queue, () => {}, {
      concurrency: 5,
      rateLimit: { max: 2, per: "1h" },
    });
    await until(() => count("handled") === 2);
    await slow.close({ timeout: "1h" });
    const startedMs = performance.now();
    const times: number[] = [];
    const options = { concurrency: 10, rateLimit: { max: 3, per: 100 } };
    await mq.consumeMessage(queue, () => times.push(performance.now() - startedMs), options);
    await until(() => count("handled") === 12);
    expect(times.filter((atMs, index) => atMs < 100 * Math.floor(index / 3))).toEqual([]);
    expect(times).toHaveLength(10);
  });
});

test.concurrent.each(["alone", "instrumented"])(
  "20 requests at once each keep their trace, with amqplib %s",
  async (mode) => {
    const child = script(`
    import { createRequire } from "node:module";
    import { context, trace } from "@opentelemetry/api";
    import { AmqplibInstrumentation } from "@opentelemetry/instrumentation-amqplib";
    import { InMemorySpanExporter, NodeTracerProvider, SimpleSpanProcessor } from "@opentelemetry/sdk-trace-node";

    const exporter = new InMemorySpanExporter();
    new NodeTracerProvider({ spanProcessors: [new SimpleSpanProcessor(exporter)] }).register();
    if ("${mode}" === "instrumented") new AmqplibInstrumentation();
    const { connect } = createRequire(process.cwd() + "/")("warrenmq");
    const mq = await connect({ url: "${url}" });
    const now = () => trace.getSpan(context.active()).spanContext().traceId;
    const runs = [];
    let finish;
    const finished = new Promise((resolve) => (finish = resolve));
    const handle = ({ body, attempt }) => {
      if (runs.push(body.traceId === now()) === 100) finish();
      if (body.fails && attempt === 1) throw new Error("again");
    };
    await mq.consumeMessage("${mode}", handle, { prefetch: 50, reply: true, retry: { attempts: 2, delay: 10 } });
    const tracer = trace.getTracer("test");
    const serve = () => [
      mq.sendMessage("${mode}", { traceId: now(), fails: true }, { key: "k" }),
      mq.sendMessage("${mode}", { traceId: now() }, { delay: 10 }),
      mq.request("${mode}", { traceId: now() }),
      mq.sendMessage("${mode}", { traceId: now() }, { key: "k" }),
    ];
    await Promise.all(Array.from({ length: 20 }, () => tracer.startActiveSpan("http", serve)).flat());
    await finished;
    await mq.close();
    const spans = exporter.getFinishedSpans();
    const own = spans.filter(({ instrumentationScope }) => instrumentationScope.name === "warrenmq");
    const traces = new Set(spans.map((span) => span.spanContext().traceId));
    const failed = own.filter(({ status }) => status.message === "again");
    console.log(runs.filter(Boolean).length, own.length, failed.length, traces.size, spans.length > own.length);
  `);
    await child.endWithin(60_000);
    expect(child.output).toBe(`100 180 20 20 ${mode === "instrumented"}\n`);
  },
);

test.concurrent.for([
  ["0.1.0", first, "2s", ["retry-5 2 orders"]],
  ["0.2.0", second, "3s", ["retry-5 2 shop.paid", "delayed-8 1 shop.sent"]],
] as const)(
  "the queues, headers, delays in flight and Redis keys of %s go on working",
  async ([, stored, delay, more], { expect }) => {
    await node.api("PUT", "/cluster-name", { name: "fixture" });
    const [{ url, vhost }, redis] = await Promise.all([ownVhost(), redisServer()]);
    const { queues, exchanges, bindings, messages } = stored;
    await node.api("POST", `/definitions/${vhost}`, { queues, exchanges, bindings });
    for (const [key, value] of Object.entries(stored.redis))
      await redis.cli("set", key.replace("%2F", vhost), value);
    await pika(url, messages);
    const { mq, count } = await open({ url, dedup: { redis: redis.url } });
    const failure = { reason: "stock", error: "no stock", stderr: "trace", attempts: 1 };
    expect(await mq.deadLetters("orders")).toMatchObject([
      { ...failure, messageId: "dead-3", key: "k", routingKey: "orders", headers: { tenant: "a" } },
      { ...failure, messageId: "dead-4", topic: "order.paid", exchange: "warren.topics" },
    ]);
    const seen: string[] = [];
    const handle = ({ messageId, attempt, routingKey }: Message) =>
      seen.push(`${messageId} ${attempt} ${routingKey}`);
    await mq.consumeMessage("orders", handle, { topics: ["order.*"] });
    await mq.sendMessage("orders", { n: 1 }, { messageId: "done-1", key: "k", headers: { tenant: "a" } });
    await mq.sendMessage("order.paid", { n: 2 }, { messageId: "done-2", topic: true });
    await mq.sendMessage("orders", { n: 7 }, { messageId: "new-7", delay });
    await mq.replay("orders", { reason: "stock" });
    await expect
      .poll(() => [seen.toSorted(), count("duplicate")])
      .toEqual([
        [
          "dead-3 1 orders",
          "dead-4 1 order.paid",
          "delayed-6 1 order.sent",
          "new-7 1 orders",
          ...more,
        ].sort(),
        2,
      ]);
  },
);
