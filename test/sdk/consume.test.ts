import { readFileSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import { setTimeout as sleep } from "node:timers/promises";
import { beforeAll, describe, expect, test } from "vitest";
import { z } from "zod";
import { DeadLetterError, HandlerError, type Message, RequeueError } from "../../src/sdk/index.ts";
import { type Rabbit, startNode, startWarren, until } from "../support/index.ts";
import { aborted, errorOf, freshName, gate, inspector, open, range, startRelay } from "./support.ts";

let node: Rabbit;
let url: string;
let broker: Awaited<ReturnType<typeof inspector>>;

beforeAll(async () => {
  // After a restart, a delay queue that is up before its destination tries again in 3 min by default.
  const commandPrefix = ["env", "ERL_AFLAGS=-rabbit dead_letter_worker_publisher_confirm_timeout 2000"];
  node = await startNode("a", { management: false, commandPrefix });
  url = node.url;
  broker = await inspector(url);
});

const fail = () => Promise.reject(new Error("no"));
const deadLetter = async (queue: string) => {
  const { content, properties } = await broker.take(`${queue}.dead`);
  return { content, properties, headers: properties.headers! };
};

describe.concurrent("handling", () => {
  test("keys run one at a time and in order, within the concurrency", async ({ expect }) => {
    const { mq, count } = await open({ url });
    const queue = freshName();
    await Promise.all(range(300).map((n) => mq.sendMessage(queue, n, { key: `k${n % 6}` })));
    const busy = new Set<string>();
    const seen: Record<string, number[]> = {};
    let most = 0;
    let overlaps = 0;
    const handle = async ({ key = "", body }: Message<number>) => {
      if (busy.has(key)) overlaps++;
      most = Math.max(most, busy.add(key).size);
      await sleep((body * 7) % 5);
      (seen[key] ??= []).push(body);
      busy.delete(key);
    };
    await mq.consumeMessage(queue, handle, { concurrency: 4, prefetch: 50 });
    await until(() => count("handled") === 300);
    expect({ most, overlaps }).toEqual({ most: 4, overlaps: 0 });
    for (const key of range(6)) expect(seen[`k${key}`]).toEqual(range(50).map((n) => n * 6 + key));
  });

  test("a message that is put back spends no attempt, and keeps its place among its key", async ({
    expect,
  }) => {
    const { mq } = await open({ url });
    const queue = freshName();
    const seen: string[] = [];
    const handle = ({ body, attempt }: Message<string>) => {
      seen.push(`${body}:${attempt}`);
      const runs = seen.filter((entry) => entry.startsWith(body)).length;
      if (body !== "second" && runs < 3) throw new RequeueError("busy", { delay: 1 });
    };
    await mq.sendMessage(queue, "first", { key: "k" });
    await mq.sendMessage(queue, "second", { key: "k" });
    await mq.consumeMessage(queue, handle, { concurrency: 2, retry: { attempts: 1 } });
    await expect.poll(() => seen).toEqual(["first:1", "first:1", "first:1", "second:1"]);
    await mq.sendMessage(queue, "loose");
    await expect.poll(() => seen.slice(4)).toEqual(["loose:1", "loose:1", "loose:1"]);
  });

  test("a message that is put back does not spend a quorum queue's delivery limit", async ({ expect }) => {
    const { mq, count } = await open({ url });
    const queue = freshName();
    const limited = { "x-queue-type": "quorum", "x-delivery-limit": 2 };
    await broker.use((channel) => channel.assertQueue(queue, { arguments: limited }));
    await mq.consumeMessage(queue, () => {
      if (count("requeued") < 25) throw new RequeueError("busy", { delay: 1 });
    });
    await mq.sendMessage(queue, 1);
    await expect.poll(() => [count("requeued"), count("handled")]).toEqual([25, 1]);
  });

  test("a timeout aborts the signal and spends an attempt, whatever the handler then does", async ({
    expect,
  }) => {
    const { mq } = await open({ url });
    const queue = freshName();
    const reasons: unknown[] = [];
    const handle = async ({ body, signal }: Message) => {
      if (body === "hangs") await new Promise(() => {});
      reasons.push(await aborted(signal));
      if (body === "explains") throw new HandlerError("killed", { reason: "cpu", stderr: "last words" });
    };
    await mq.consumeMessage(queue, handle, { timeout: 30, retry: { attempts: 1 } });
    const timedOut = { "x-warren-reason": "timeout", "x-warren-error": "the handler timed out after 30 ms" };
    const explained = { "x-warren-reason": "cpu", "x-warren-stderr": "last words" };
    for (const [body, headers] of [
      ["hangs", timedOut],
      ["returns", timedOut],
      ["explains", explained],
    ] as const) {
      await mq.sendMessage(queue, body);
      expect((await deadLetter(queue)).headers).toMatchObject(headers);
    }
    expect(reasons).toMatchObject([{ code: "TIMEOUT" }, { code: "TIMEOUT" }]);
  });

  test("a schema types and transforms the body, and what it refuses is dead-lettered at once", async ({
    expect,
  }) => {
    const { mq } = await open({ url });
    const queue = freshName();
    const seen: number[] = [];
    const schema = z.object({ id: z.coerce.number().positive() });
    await mq.consumeMessage(queue, ({ body }) => seen.push(body.id), { schema });
    await mq.sendMessage(queue, { id: "7" });
    await broker.publish(queue, '\uFEFF{"id":8}');
    await mq.sendMessage(queue, { id: -1 });
    const { headers } = await deadLetter(queue);
    expect(headers).toMatchObject({ "x-warren-reason": "invalid", "x-warren-attempts": 1 });
    expect(headers["x-warren-error"]).toMatch(/schema: id: /);
    expect(seen).toEqual([7, 8]);
  });

  test.each([
    ["application/json", Buffer.from('{"cut')],
    ["application/json", Buffer.from([0x22, 0xff, 0x22])],
    ["text/plain", Buffer.from([0xc3, 0x28])],
    ["text/plain; charset=nothing", Buffer.from("a")],
  ])("an undecodable %s body is dead-lettered at once, bytes intact", async (contentType, bytes) => {
    const { mq } = await open({ url });
    const queue = freshName();
    await mq.consumeMessage(queue, () => {}, { retry: { delay: "1h" } });
    await broker.publish(queue, bytes, { contentType });
    expect(await deadLetter(queue)).toMatchObject({
      content: bytes,
      properties: { contentType },
      headers: { "x-warren-reason": "undecodable", "x-warren-attempts": 1 },
    });
  });
});

describe.concurrent("retries", () => {
  test("a throw backs off, ends in the dead queue, and can be replayed", async ({ expect }) => {
    const { mq, count } = await open({ url });
    const queue = freshName();
    const runs: { attempt: number; atMs: number }[] = [];
    let isMended = false;
    const handle = ({ attempt }: Message) => {
      runs.push({ attempt, atMs: Date.now() });
      if (!isMended) throw new Error("cannot ship", { cause: new Error("ECONNREFUSED") });
    };
    await mq.consumeMessage(queue, handle, { retry: { attempts: 5, delay: 60, maxDelay: 240 } });
    await mq.sendMessage(queue, { id: 7 }, { messageId: "order-7", headers: { tenant: "a" }, key: "k" });
    await until(() => count("dead-lettered") === 1);
    expect(runs.map(({ attempt }) => attempt)).toEqual([1, 2, 3, 4, 5]);
    for (const [index, delayMs] of [60, 120, 240, 240].entries()) {
      expect(runs[index + 1].atMs - runs[index].atMs).toBeGreaterThanOrEqual(delayMs);
    }
    const letter = await broker.use((channel) => channel.get(`${queue}.dead`));
    expect(letter && letter.properties.headers).toEqual({
      tenant: "a",
      "x-warren-key": "k",
      "x-warren-seal": expect.any(Number),
      "x-warren-format": 1,
      "x-warren-queue": queue,
      "x-warren-attempts": 5,
      "x-warren-reason": "error",
      "x-warren-error": "cannot ship: ECONNREFUSED",
      "x-warren-failed-at": expect.stringMatching(/^20.*Z$/),
    });

    isMended = true;
    await expect.poll(() => broker.depth(`${queue}.dead`)).toBe(1);
    expect(await mq.replay(queue)).toEqual({ replayed: 1, skipped: 0 });
    await until(() => count("handled") === 1);
    expect(runs[5].attempt).toBe(1);
    await mq.close();
    expect([await broker.depth(queue), await broker.depth(`${queue}.dead`)]).toEqual([0, 0]);
  });

  test("a replay ends even if every message fails again", async ({ expect }) => {
    const { mq, count } = await open({ url });
    const queue = freshName();
    await mq.consumeMessage(queue, fail, { concurrency: 50, retry: { attempts: 1 } });
    await Promise.all(range(300).map((n) => mq.sendMessage(queue, n)));
    await until(() => count("dead-lettered") === 300);
    expect((await mq.replay(queue)).replayed).toBe(300);
    await until(() => count("dead-lettered") === 600);
    expect((await errorOf(mq.replay("absent"))).message).toMatch(/NOT_FOUND.*absent\.dead/);
  });

  test("the original stays until its copy is confirmed", async ({ expect }) => {
    const { mq, count, untilStatus } = await open({ url });
    const queue = freshName();
    const full = { maxLength: 0, overflow: "reject-publish" };
    await broker.use((channel) => channel.assertQueue(`${queue}.dead`, full));
    await mq.sendMessage(queue, "precious");
    const consumer = await mq.consumeMessage(queue, fail, { retry: { attempts: 1 } });
    await untilStatus("copy-failed");
    await consumer.close();
    await expect.poll(() => broker.depth(queue)).toBe(1);

    await broker.use((channel) => channel.deleteQueue(`${queue}.dead`));
    await mq.consumeMessage(queue, fail, { retry: { attempts: 1 } });
    expect((await deadLetter(queue)).content.toString()).toBe("precious");
    await until(() => count("dead-lettered") === 1);
  });

  test("any message and any error make a dead letter that can be stored", async ({ expect }) => {
    const { mq } = await open({ url });
    const [queue, other] = [freshName(), freshName()];
    await broker.use((channel) => channel.assertQueue(other));
    const errors: Record<string, unknown> = {
      huge: new DeadLetterError("é".repeat(1e6), { stderr: `${"🐇".repeat(1e6)}end` }),
      object: { status: 503 },
      bare: Object.create(null),
      nothing: undefined,
    };
    await mq.consumeMessage(queue, ({ raw }) => Promise.reject(errors[raw.toString()]), {
      retry: { attempts: 1 },
    });

    const guest = await inspector(`amqp://${node.host}:${node.port}`);
    const headers = { big: "x".repeat(60_000), small: 1, CC: [other] };
    await guest.publish(queue, "huge", { headers, userId: "guest", expiration: 60_000 });
    const letter = await deadLetter(queue);
    expect(letter.headers).toMatchObject({
      small: 1,
      big: headers.big,
      "x-warren-user-id": "guest",
    });
    expect(letter.headers["x-warren-error"]).toBe("é".repeat(1024));
    expect(letter.headers["x-warren-stderr"]).toBe(`${"🐇".repeat(2047)}end`);
    expect(letter.properties.expiration).toBeUndefined();
    expect(await broker.depth(other)).toBe(1);

    for (const [body, text] of [
      ["object", "status: 503"],
      ["bare", "{}"],
      ["nothing", "undefined"],
    ]) {
      await broker.publish(queue, body);
      expect((await deadLetter(queue)).headers["x-warren-error"]).toContain(text);
    }
  });

  test("a retry that the login may not store becomes a dead letter, and the consumer goes on", async ({
    expect,
  }) => {
    const queue = freshName();
    const allowed = `^(amq\\.default|${queue}(\\.dead)?)$`;
    await node.ctl("add_user", "narrow", "secret");
    await node.ctl("set_permissions", "narrow", allowed, allowed, allowed);
    const { mq, count } = await open({ url: `amqp://narrow:secret@${node.host}:${node.port}` });
    await mq.consumeMessage(queue, ({ body }) => body === "bad" && fail(), { prefetch: 1 });
    await mq.sendMessage(queue, "bad");
    await mq.sendMessage(queue, "good");
    expect((await deadLetter(queue)).headers).toMatchObject({
      "x-warren-attempts": 1,
      "x-warren-error": "no",
      "x-warren-retry-refused": expect.stringMatching(/ACCESS_REFUSED.*\.delay/),
    });
    await expect.poll(() => [count("dead-lettered"), count("handled")]).toEqual([1, 1]);
  });

  test("another client's headers pass through a retry", async ({ expect }) => {
    const { mq } = await open({ url });
    const queue = freshName();
    // amqplib gives "!" a meaning of its own. This is how it writes, and reads, a table that has such a key.
    const bang = { "!": "table", value: { "!": "x" } };
    const kept = {
      "!": "x",
      bang,
      nested: [{ bang }],
      at: { "!": "timestamp", value: 1_700_000_000 },
      price: { "!": "decimal", value: { places: 2, digits: 999 } },
      safe: Number.MAX_SAFE_INTEGER,
    };
    const deep = range(40).reduce<unknown>((inner) => [inner], 1);
    const wide = { "!": "long", value: 2n ** 53n + 1n };
    await mq.consumeMessage(queue, fail, { retry: { attempts: 2, delay: 10 } });
    await broker.publish(queue, "1", { headers: { ...kept, deep, wide } });
    expect((await deadLetter(queue)).headers).toMatchObject({
      ...kept,
      wide: 2 ** 53,
      "x-warren-attempts": 2,
      deep,
    });
  });

  test("a reader of dead letters has attempts of its own, and the first error stays", async ({ expect }) => {
    const { mq, count } = await open({ url });
    const queue = freshName();
    const dead = `${queue}.dead`;
    const retry = { attempts: 2, delay: 10 };
    const seen: unknown[] = [];
    const read = ({ attempt, headers }: Message) => {
      if (seen.push([attempt, headers["x-warren-error"]]) <= 2) throw new Error("cannot file");
    };
    await mq.consumeMessage(queue, fail, { retry });
    await mq.consumeMessage(dead, read, { retry });
    await mq.sendMessage(queue, 1);
    await until(() => count("dead-lettered") === 2);
    const letter = await broker.use((channel) => channel.get(`${dead}.dead`));
    expect(letter && letter.properties.headers).toMatchObject({
      "x-warren-queue": queue,
      "x-warren-attempts": 2,
      "x-warren-error": "no",
      "x-warren-later-queue": dead,
      "x-warren-later-attempts": 2,
      "x-warren-later-error": "cannot file",
    });
    await until(async () => (await mq.replay(dead)).replayed === 1);
    await expect
      .poll(() => seen)
      .toEqual([
        [1, "no"],
        [2, "no"],
        [1, "no"],
      ]);
  });

  test("a handler that forwards its headers does not pass on its attempts", async ({ expect }) => {
    const { mq } = await open({ url });
    const [queue, next] = [freshName(), freshName()];
    const forward = ({ attempt, headers }: Message) =>
      attempt < 2 ? fail() : mq.sendMessage(next, 1, { headers });
    await mq.consumeMessage(queue, forward, { retry: { delay: 10 } });
    await mq.sendMessage(queue, 1, { headers: { trace: "t" } });
    expect((await broker.take(next)).properties.headers).toEqual({
      trace: "t",
      "x-warren-seal": expect.any(Number),
    });
  });

  test("K4: a later version's message is set aside unchanged, and not replayed", async ({ expect }) => {
    const { mq, count } = await open({ url });
    const queue = freshName();
    const headers = { "x-warren-format": 2, "x-warren-attempts": "three" };
    await mq.consumeMessage(queue, () => {});
    await broker.publish(queue, "new", { headers });
    await until(() => count("dead-lettered") === 1);
    expect(await mq.replay(queue)).toEqual({ replayed: 0, skipped: 1 });
    expect((await deadLetter(queue)).headers).toEqual(headers);
  });
});

describe.concurrent("duplicates in memory", () => {
  test("an id is handled once in each queue, and one with no id every time", async ({ expect }) => {
    const { mq, count } = await open({ url });
    const [a, b, off] = [freshName(), freshName(), freshName()];
    const seen: string[] = [];
    const note = async ({ queue }: Message) => seen.push(await sleep(20, queue));
    for (const queue of [a, b, off]) {
      await Promise.all(range(3).map(() => mq.sendMessage(queue, 1, { messageId: "same" })));
      await mq.consumeMessage(queue, note, { concurrency: 3, dedup: queue !== off });
    }
    for (const messageId of [undefined, undefined, "", ""]) await broker.publish(b, "1", { messageId });
    await expect.poll(() => [count("handled"), count("duplicate")]).toEqual([9, 4]);
    expect([a, b, off].map((queue) => seen.filter((name) => name === queue).length)).toEqual([1, 5, 3]);
  });

  test("an id is handled once for each topic of a queue", async ({ expect }) => {
    const { mq, count } = await open({ url });
    const queue = freshName();
    const topics = [`${queue}.paid`, `${queue}.sent`];
    const seen: unknown[] = [];
    await mq.consumeMessage(queue, ({ topic }) => seen.push(topic), { topics });
    for (const name of [...topics, ...topics]) await mq.sendMessage(name, 1, { topic: true, messageId: "7" });
    await mq.sendMessage(queue, 1, { messageId: "7" });
    await expect.poll(() => [seen, count("duplicate")]).toEqual([[...topics, undefined], 2]);
  });

  test("a reader of dead letters sees an id each time it dies", async ({ expect }) => {
    const { mq, count } = await open({ url });
    const queue = freshName();
    await mq.consumeMessage(queue, fail, { retry: { attempts: 1 } });
    await mq.consumeMessage(`${queue}.dead`, () => {});
    await Promise.all(range(2).map(() => mq.sendMessage(queue, 1, { messageId: "same" })));
    await expect.poll(() => count("handled")).toBe(2);
  });

  test("a duplicate takes over when the first delivery fails", async ({ expect }) => {
    const { mq, count } = await open({ url });
    const queue = freshName();
    await Promise.all(range(2).map(() => mq.sendMessage(queue, 1, { messageId: "same" })));
    let runs = 0;
    const handle = () => runs++ === 0 && sleep(50).then(fail);
    await mq.consumeMessage(queue, handle, { concurrency: 2, retry: { attempts: 1 } });
    await expect.poll(() => [count("dead-lettered"), count("handled")]).toEqual([1, 1]);
  });
});

describe("recovery and close", () => {
  test("a handler outlives its connection, and neither it nor its key runs twice", async () => {
    const relay = await startRelay(node);
    const { mq, count, statuses } = await open({ url: relay.url });
    const queue = freshName();
    const { passed, release } = gate();
    const seen: unknown[] = [];
    await Promise.all(range(3).map((n) => mq.sendMessage(queue, n, { key: "k" })));
    await mq.consumeMessage(queue, ({ body }) => seen.push(body) && passed, { concurrency: 4 });
    await until(() => seen.length === 1);
    relay.cut();
    await until(() => statuses.filter(({ type }) => type === "consuming").length === 2);
    await expect.poll(() => broker.depth(queue)).toBe(0);
    expect(seen).toEqual([0]);
    release();
    await expect.poll(() => [seen, count("duplicate")]).toEqual([[0, 1, 2], 1]);
  });

  test("a consumer whose queue is deleted makes it again", async () => {
    const { mq, count, untilStatus } = await open({ url });
    const queue = freshName();
    const consumer = await mq.consumeMessage(queue, () => {});
    await broker.use((channel) => channel.deleteQueue(queue));
    await untilStatus("consumer-interrupted");
    await until(() => consumer.active);
    await broker.publish(queue, "1");
    await until(() => count("handled") === 1);
  });

  test("close finishes running handlers and their sends, and returns the rest", async () => {
    const { mq } = await open({ url });
    const [queue, next] = [freshName(), freshName()];
    const { passed, release } = gate();
    await Promise.all(range(10).map((n) => mq.sendMessage(queue, n)));
    const handle = ({ body }: Message) => passed.then(() => mq.sendMessage(next, body));
    const consumer = await mq.consumeMessage(queue, handle, { concurrency: 3 });
    await until(() => consumer.running === 3);
    const closing = Promise.all([mq.close(), mq.close()]);
    release();
    await closing;
    await expect.poll(() => Promise.all([broker.depth(queue), broker.depth(next)])).toEqual([7, 3]);
  });

  test("at close's deadline a handler is aborted, and its message keeps its attempt", async () => {
    const { mq } = await open({ url });
    const queue = freshName();
    let reason: unknown;
    await mq.sendMessage(queue, "stops");
    await mq.sendMessage(queue, "hangs");
    const handle = async ({ body, signal }: Message) =>
      body === "hangs" ? new Promise(() => {}) : (reason = await aborted(signal));
    const consumer = await mq.consumeMessage(queue, handle, { concurrency: 2, timeout: "1h" });
    await until(() => consumer.running === 2);
    await mq.close({ timeout: 20 });
    expect(reason).toMatchObject({ code: "CLOSED" });
    for (const _ of range(2))
      expect((await broker.take(queue)).properties.headers).toEqual({ "x-warren-seal": expect.any(Number) });
  });

  test("a close during start-up leaves no consumer behind", async () => {
    const queue = freshName();
    await broker.use((channel) => channel.assertQueue(queue));
    for (const delayMs of [0, 2, 5, 10, 15, 25, 40]) {
      const { mq } = await open({ url });
      const starting = mq
        .consumeMessage(queue, () => {})
        .then(
          () => "started",
          ({ code }) => code,
        );
      await sleep(delayMs);
      await mq.close();
      expect(["started", "CLOSED"]).toContain(await starting);
    }
    await expect
      .poll(() => broker.use((channel) => channel.checkQueue(queue)))
      .toMatchObject({ consumerCount: 0 });
  });
});

const WAYS = ["directly", "through the proxy"];

test.for(WAYS)(
  "a crash loses no delayed message, a delay queue that it broke is mended, and one past mending blocks nothing, %s",
  async (way) => {
    const { url } = way === "directly" ? node : await startWarren({ nodes: [node] }, { waitFor: "ready" });
    const { mq, count } = await open({ url, sendTimeout: "2m" });
    const queue = freshName();
    let sent = 0;
    let isSending = true;
    const senders = range(10).map(async () => {
      while (isSending) await mq.sendMessage(queue, sent++, { delay: 220 });
    });
    await until(async () => (await broker.depth(queue)) > 100);

    // RabbitMQ writes a new quorum queue's name here up to a second late. The older file makes the crash always catch it.
    const names = join(node.dir, "data", node.erlangName, "quorum", node.erlangName, "names.dets");
    const before = readFileSync(names);
    const [retried, ruined] = [freshName(), freshName()];
    await broker.use((channel) =>
      channel.assertQueue(`${ruined}.delay.100`, { arguments: { "x-queue-type": "quorum" } }),
    );
    await mq.consumeMessage(retried, ({ attempt }) => attempt === 1 && fail());
    await mq.sendMessage(retried, 1);
    await until(() => broker.depth(`${retried}.delay.1000`).then(() => true));
    await node.kill();
    writeFileSync(names, before);
    isSending = false;
    await node.start();
    broker = await inspector(node.url);
    await Promise.all(senders);
    await until(() => count("handled") === 1);

    const { mq: hasty, untilStatus, outcomes } = await open({ url, sendTimeout: "3s" });
    await hasty.consumeMessage(ruined, ({ attempt }) => attempt === 1 && fail(), { retry: { delay: 100 } });
    await hasty.sendMessage(ruined, "retried");
    const stuck = range(1000).map((n) => errorOf(hasty.sendMessage(ruined, n, { delay: 100 })));
    expect(await untilStatus("copy-failed")).toMatchObject({
      error: { message: expect.stringContaining(`${ruined}.delay.100`) },
    });
    expect(new Set((await Promise.all(stuck)).map(({ code }) => code))).toEqual(new Set(["TIMEOUT"]));
    await Promise.all([0, 200].map((delay) => hasty.sendMessage(ruined, delay, { delay, timeout: "30s" })));
    await expect.poll(() => outcomes.filter(({ type }) => type === "handled")).toHaveLength(3);

    const seen = new Set();
    await mq.consumeMessage(queue, ({ body }) => seen.add(body), { concurrency: 50 });
    await expect.poll(() => seen.size).toBe(sent);
  },
);
