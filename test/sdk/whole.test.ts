/** No message is destroyed or altered, whoever sent it and whatever its handler does. */

import { brotliCompressSync, deflateSync, gzipSync } from "node:zlib";
import { beforeAll, describe, expect, test } from "vitest";
import { z } from "zod";
import { type Message, RequeueError } from "../../src/sdk/index.ts";
import { type Rabbit, startNode, until } from "../support/index.ts";
import { edges } from "./edges.ts";
import { freshName, inspector, open, pika, range, script } from "./support.ts";

let node: Rabbit;
let url: string;
let broker: Awaited<ReturnType<typeof inspector>>;
let blocker: { queue: string; child: ReturnType<typeof script> };

const fail = () => Promise.reject(new Error("no"));
const declare = (queue: string, args = {}) =>
  broker.use((channel) => channel.assertQueue(queue, { arguments: args }));
const exists = (queue: string) =>
  broker.depth(queue).then(
    () => true,
    () => false,
  );
const json = (to: string, body: unknown, properties = {}) => ({
  to,
  body: JSON.stringify(body),
  properties: { content_type: "application/json", ...properties },
});
const afterHang: string[] = [];

beforeAll(async () => {
  node = await startNode("a", { management: false });
  url = node.url;
  broker = await inspector(url);
  // It takes 18 s, so it runs beside the other tests. With no id, nothing would hide a second delivery.
  const queue = freshName();
  await declare(queue);
  await pika(url, [json(queue, 18_000), json(queue, 0)]);
  const child = script(`
    import { connect } from "warrenmq";
    const mq = await connect({ url: "${url}" });
    mq.on("status", ({ type }) => type === "consumer-interrupted" && console.log(type));
    await mq.consumeMessage("${queue}", async ({ body, redelivered }) => {
      Atomics.wait(new Int32Array(new SharedArrayBuffer(4)), 0, 0, body);
      await mq.sendMessage("${queue}-done", body);
      console.log(body, redelivered);
      if (body === 0) void mq.close();
    });
  `);
  blocker = { queue, child };

  // So does this, which takes 31 s.
  const { mq } = await open({ url });
  const keyed = freshName();
  const hangOnce = ({ body }: Message<string>) => afterHang.push(body) === 1 && new Promise(() => {});
  await mq.consumeMessage(keyed, hangOnce, { timeout: 100, retry: { attempts: 1 } });
  for (const body of ["a1", "a2", "a3", "b1"]) await mq.sendMessage(keyed, body, { key: body[0] });
});

edges(() => url);

describe.concurrent("with dedup by content, one id", () => {
  test("on messages that differ in body, type, header or route is no reason to skip any", async ({
    expect,
  }) => {
    const { mq, count } = await open({ url });
    const queue = freshName();
    const same = { message_id: "order-7" };
    const bindings = [{ exchange: "amq.topic", routingKey: `${queue}.*` }];
    await mq.consumeMessage(queue, () => {}, { bindings, dedup: "content" });
    // Two integers that are one number to JavaScript, and two ids that are one string.
    const wide = (last: string) => ({
      to: queue,
      body: "",
      written: `20800000000b016e6c112210f47de981${last}0137`,
    });
    const binary = (id: string) => ({ to: queue, body: "", written: `008001${id}` });
    const steps = [
      ...["created", "paid", "shipped"].map((body) => json(queue, body, same)),
      ...["a", "b"].flatMap((word) => [
        json(queue, 1, { ...same, type: word }),
        json(queue, 1, { ...same, headers: { event: word } }),
        json(queue, 1, { ...same, correlation_id: word }),
        { ...json(`${queue}.${word}`, 1, same), exchange: "amq.topic" },
        json(queue, "x".repeat(100_000) + word, same),
      ]),
      ...["15", "16"].map(wide),
      ...["fe", "ff"].map(binary),
    ];
    await pika(url, [...steps, ...steps]);
    await expect.poll(() => [count("handled"), count("duplicate")]).toEqual([steps.length, steps.length]);
  });

  test("on the same message is a duplicate, whatever its time, trace or detours", async ({ expect }) => {
    const { mq, count } = await open({ url });
    const queue = freshName();
    const fingerprints = new Set();
    const handle = ({ attempt, fingerprint }: Message) =>
      fingerprints.add(fingerprint) && attempt === 1 && fail();
    await mq.consumeMessage(queue, handle, {
      dedup: "content",
      retry: { delay: 10 },
      bindings: [{ exchange: "amq.direct", routingKey: queue }],
    });
    const send = (timestamp: number, headers: object) =>
      pika(url, [{ ...json(queue, 1, { message_id: "7", timestamp, headers }), exchange: "amq.direct" }]);
    await send(1, { z: 1, a: 2, traceparent: "one" });
    await until(() => count("handled") === 1);
    await send(2, { a: 2, z: 1, traceparent: "two" });
    await until(() => count("duplicate") === 1);
    expect(fingerprints.size).toBe(1);
  });

  test("that is bytes, and only reads the same, is no duplicate by id", async ({ expect }) => {
    const { mq } = await open({ url });
    const queue = freshName();
    const seen: unknown[] = [];
    await mq.consumeMessage(queue, ({ body }) => seen.push(body), { dedup: "id" });
    await pika(
      url,
      ["fe", "ff"].map((id) => ({ to: queue, written: `008001${id}` })),
    );
    await expect.poll(() => seen.length).toBe(2);
  });

  test("on several dead letters does not keep a replay from running each", async ({ expect }) => {
    const { mq, count } = await open({ url });
    const queue = freshName();
    const seen: unknown[] = [];
    const handle = ({ body }: Message) => (count("dead-lettered") < 3 ? fail() : seen.push(body));
    await mq.consumeMessage(queue, handle, { dedup: "content", retry: { attempts: 1 } });
    await pika(
      url,
      range(3).map((n) => json(queue, n, { message_id: "7" })),
    );
    await until(() => count("dead-lettered") === 3);
    await mq.replay(queue);
    await expect.poll(() => seen).toEqual([0, 1, 2]);
  });
});

describe.concurrent("a copy", () => {
  const short = (text: string) =>
    Buffer.from(String.fromCharCode(text.length) + text, "latin1").toString("hex");
  const sized = (hex: string) => (hex.length / 2).toString(16).padStart(8, "0") + hex;
  const header = (name: string, type: string, hex: string) =>
    short(name) + Buffer.from(type).toString("hex") + hex;

  test("keeps every byte through a retry, a dead letter and a replay", async ({ expect }) => {
    const { mq, count } = await open({ url });
    const queue = freshName();
    const headers = [
      header("wide", "l", "112210f47de98115"),
      header("small", "l", "0000000000000001"),
      header("double", "d", "4000000000000000"),
      header("float", "f", "3fc00000"),
      header("latin", "S", sized("636166e9")),
      header("caf\xe9", "t", "01"),
      header("nanoseconds", "T", "17979cfe3d85cd15"),
      header("unsigned", "u", "fffe"),
      header("nested", "F", sized(header("list", "A", sized("640000000000000000" + "56")))),
      header("long", "x", sized("ab".repeat(100_000))),
    ];
    const before = short("text/x-caf\xe9") + short("");
    // Transient, with a priority, a binary correlation id, a timestamp in nanoseconds, a type, an app, and no id.
    const after = "0103" + short("\xff\x00\xfe") + "17979cfe3d85cd15" + short("\xe9") + short("app");
    const written = `fc68${before}${sized(headers.join(""))}${after}`;
    const options = { decode: "bytes", retry: { attempts: 2, delay: 10 } } as const;
    await mq.consumeMessage(queue, fail, options);
    await pika(url, [{ to: queue, body: Buffer.from([0, 255]), written }]);
    await until(() => count("dead-lettered") === 1);
    await mq.replay(queue);
    await until(() => count("dead-lettered") === 2);
    const [letter] = await pika(url, [{ get: `${queue}.dead` }]);
    expect(letter.body).toBe("00ff");
    expect([letter.written.slice(0, 4 + before.length), letter.written.slice(-after.length)]).toEqual([
      `fc68${before}`,
      after,
    ]);
    expect(headers.filter((hex) => !letter.written.includes(hex))).toEqual([]);
  });

  test("with no room in its frame gives up the account of the failure before any header of its own", async ({
    expect,
  }) => {
    const { mq, count } = await open({ url });
    const queue = freshName();
    await mq.consumeMessage(queue, () => Promise.reject(new Error("e".repeat(5000))), {
      retry: { attempts: 1 },
    });
    await pika(url, [json(queue, 1, { message_id: "7", headers: { big: "x".repeat(130_000) } })]);
    await until(() => count("dead-lettered") === 1);
    const [{ headers, reason }] = await mq.deadLetters(queue);
    expect([String(headers.big).length, headers["x-warren-dropped-headers"], reason]).toEqual([
      130_000,
      "x-warren-error",
      "error",
    ]);
  });
});

describe.concurrent("on a quorum queue", () => {
  const QUORUM = { "x-queue-type": "quorum" };

  test(
    "messages that kill their consumer are dead-lettered, and their neighbours handled",
    { timeout: 180_000 },
    async ({ expect }) => {
      const queue = freshName();
      // Every version then drops a message, and sooner than RabbitMQ 4 does by default.
      await declare(queue, { ...QUORUM, "x-delivery-limit": 4 });
      const bodies = ["slow", "poison 1", "a", "poison 2", "b", "c"];
      await pika(
        url,
        bodies.map((body) => json(queue, body, { message_id: body })),
      );
      const handled = new Set<string>();
      const live = () =>
        script(`
        import { connect } from "warrenmq";
        const mq = await connect({ url: "${url}" });
        await mq.consumeMessage("${queue}", async ({ body }) => {
          await new Promise((resolve) => setTimeout(resolve, body === "slow" ? 100 : 10));
          if (body.startsWith("poison")) process.kill(process.pid, "SIGKILL");
          console.log(body);
        }, { concurrency: 4 });
      `);
      let child = live();
      let crashes = 0;
      await until(
        async () => {
          for (const line of child.output.split("\n").filter(Boolean)) handled.add(line);
          if (child.running) return handled.size === 4 && (await broker.depth(`${queue}.dead`)) === 2;
          crashes++;
          child = live();
        },
        { timeoutMs: 150_000 },
      );
      expect([...handled].sort()).toEqual(["a", "b", "c", "slow"]);
      expect(crashes).toBeLessThanOrEqual(9);
      const { mq } = await open({ url });
      const letters = await mq.deadLetters(queue);
      expect(
        letters.map(({ raw, reason, routingKey }) => [String(raw), reason, routingKey].join()).sort(),
      ).toEqual([`"poison 1",crash,${queue}`, `"poison 2",crash,${queue}`]);
    },
  );

  test("consumers that come and go without settling a message neither drop nor condemn it", async ({
    expect,
  }) => {
    const { mq, count } = await open({ url });
    const queue = freshName();
    await declare(queue, { ...QUORUM, "x-delivery-limit": 4 });
    await pika(url, [json(queue, "loose"), json(queue, "keyed", { headers: { "x-warren-key": "k" } })]);
    const hold = () => Promise.reject(new RequeueError("not yet", { until: new Promise(() => {}) }));
    for (const round of range(10)) {
      const consumer = await mq.consumeMessage(queue, hold);
      await until(() => count("requeued") === 2 * (round + 1));
      await consumer.close();
    }
    const seen: string[] = [];
    await mq.consumeMessage<string>(queue, ({ body, attempt }) => seen.push(`${body}:${attempt}`));
    await expect.poll(() => seen.toSorted()).toEqual(["keyed:1", "loose:1"]);
    expect(await broker.depth(`${queue}.dead`)).toBe(0);
  });

  test("dead letters can be listed any number of times, and keep their order", async ({ expect }) => {
    const { mq } = await open({ url });
    const queue = freshName();
    await declare(`${queue}.dead`, { ...QUORUM, "x-delivery-limit": 4 });
    await pika(
      url,
      range(4).map((n) => json(`${queue}.dead`, n)),
    );
    const bodies = async (limit: number) => {
      await expect.poll(() => broker.depth(`${queue}.dead`)).toBe(4);
      return (await mq.deadLetters(queue, { limit })).map(({ raw }) => Number(raw));
    };
    for (const _ of range(10)) expect(await bodies(2)).toEqual([0, 1]);
    expect(await bodies(10)).toEqual(range(4));
  });
});

describe("a reply to a requester that has gone", () => {
  test.each([
    ["named by the broker", ""],
    ["of its own naming", freshName()],
  ])("with a queue %s runs the handler once, and leaves nothing in its way", async (_, name) => {
    const { mq, outcomes, statuses } = await open({ url });
    const queue = freshName();
    await declare(queue);
    const [replyTo] = await pika(url, [{ exclusive: name }, { ...json(queue, 1), replyToLast: true }]);
    await until(async () => !(await exists(replyTo)));
    await mq.consumeMessage(queue, ({ properties }) => mq.sendMessage(properties.replyTo!, "pong"));
    await expect.poll(() => outcomes).toMatchObject([{ type: "handled", attempt: 1 }]);
    expect(statuses).toContainEqual(expect.objectContaining({ type: "reply-dropped", replyTo }));
    expect(await exists(replyTo)).toBe(false);
    await pika(url, [{ exclusive: name }]);
  });

  test.for([false, true])(
    "is told from one to a queue that sendMessage named, which is made (reply: %s)",
    async (reply) => {
      const { mq } = await open({ url });
      const [queue, results] = [freshName(), freshName()];
      const answer = ({ properties }: Message) =>
        reply ? "pong" : mq.sendMessage(properties.replyTo!, "pong");
      await mq.consumeMessage(queue, answer, { reply });
      await mq.sendMessage(queue, "ping", { replyTo: results });
      await until(() => exists(results));
      expect(String((await broker.take(results)).content)).toBe("pong");
    },
  );
});

test("a packed body is unpacked for its schema, within a limit, and otherwise dead-lettered for what it is", async () => {
  const { mq, count } = await open({ url });
  const queue = freshName();
  const seen: number[] = [];
  const options = { schema: z.object({ id: z.number() }), maxUnpackedBytes: 1000 };
  await mq.consumeMessage(queue, ({ body }) => seen.push(body.id), options);
  const packed = (body: Buffer, content_encoding: string) => ({
    to: queue,
    body,
    properties: { content_type: "application/json", content_encoding },
  });
  const bomb = gzipSync(Buffer.alloc(10_000_000));
  await pika(url, [
    packed(gzipSync('{"id":1}'), "gzip"),
    packed(deflateSync('{"id":2}'), "deflate"),
    packed(brotliCompressSync('{"id":3}'), "br"),
    packed(gzipSync('{"id":4}'), "gzip:UTF-8"),
    packed(bomb, "gzip"),
    packed(gzipSync("{}").subarray(0, 12), "gzip"),
    packed(Buffer.from("?"), "zstd"),
    packed(Buffer.concat([deflateSync("1"), deflateSync("2")]), "deflate"),
    packed(Buffer.concat([gzipSync('{"id"'), gzipSync(":4.5}")]), "gzip"),
  ]);
  await mq.sendMessage(queue, { id: 5 }, { compress: true });
  await until(() => count("dead-lettered") === 4 && count("handled") === 6);
  expect(seen).toEqual([1, 2, 3, 4, 4.5, 5]);
  const letters = await mq.deadLetters(queue);
  expect(letters.map(({ error }) => error)).toEqual([
    "the gzip body cannot be unpacked: it grows past the limit of 1000 bytes",
    "the gzip body cannot be unpacked: unexpected end of file",
    "the zstd body cannot be unpacked: only gzip, deflate and br are known",
    "the deflate body cannot be unpacked: more bytes follow its end",
  ]);
  expect(letters[0].raw.equals(bomb)).toBe(true);
});

test("a spread message has its signal", async () => {
  const { mq } = await open({ url });
  const queue = freshName();
  let same: boolean | undefined;
  await mq.consumeMessage(
    queue,
    (message) => (same = { ...message }.signal === message.signal && !message.signal.aborted),
  );
  await pika(url, [json(queue, 1)]);
  await expect.poll(() => same).toBe(true);
});

test("a handler that keeps the event loop for 18 s is settled once", async () => {
  const { queue, child } = blocker;
  expect([(await child.endWithin(60_000)).code, child.output]).toEqual([0, "18000 false\n0 false\n"]);
  expect(await broker.depth(queue)).toBe(0);
});

test("by default a handler that never ends stops neither its key nor the queue for good", async () => {
  await expect.poll(() => afterHang.toSorted()).toEqual(["a1", "a2", "a3", "b1"]);
  expect(afterHang.filter((body) => body !== "b1")).toEqual(["a1", "a2", "a3"]);
});
