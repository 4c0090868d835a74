/** What must hold on a plain broker and through the proxy alike. Two test files run it, each on its own. */

import { setTimeout as sleep } from "node:timers/promises";
import { describe, test } from "vitest";
import { DeadLetterError, type Message } from "../../src/sdk/index.ts";
import { until } from "../support/index.ts";
import { errorOf, freshName, gate, inspector, open, range } from "./support.ts";

export function edges(urlOf: () => string) {
  const start = async (queueType?: "classic" | "quorum") => {
    const [client, broker] = await Promise.all([open({ url: urlOf(), queueType }), inspector(urlOf())]);
    const exists = (name: string) =>
      broker.depth(name).then(
        () => true,
        () => false,
      );
    return { ...client, broker, exists, queue: freshName() };
  };

  describe.concurrent("a duplicate", () => {
    test.for([
      [undefined, "on off on"],
      ["content", "on off"],
      ["id", "on"],
      [({ body }: Message<string>) => (body.length > 2 ? undefined : "short"), "on off"],
    ] as const)(
      "of another producer is skipped only as dedup: %s says",
      async ([dedup, runs], { expect }) => {
        const { mq, broker, queue, outcomes } = await start();
        const seen: string[] = [];
        await mq.consumeMessage<string>(queue, ({ body }) => seen.push(body), { dedup });
        for (const [n, body] of ["on", "off", "on"].entries()) {
          await broker.publish(queue, body, { messageId: "lamp-1", contentType: "text/plain" });
          await until(() => outcomes.length > n);
        }
        expect(seen.join(" ")).toBe(runs);
      },
    );

    test("is whatever sendMessage sent under one id, but not what another program made of it", async ({
      expect,
    }) => {
      const { mq, broker, queue, count } = await start();
      const seen: Message[] = [];
      await mq.consumeMessage(queue, (message) => seen.push(message));
      for (const at of range(2))
        await mq.sendMessage(queue, { at }, { messageId: "7", key: "k", headers: { at } });
      await until(() => count("duplicate") === 1);
      for (const body of ["1", "1"]) await broker.publish(queue, body, seen[0].properties);
      await expect.poll(() => seen.map(({ body }) => body)).toEqual([{ at: 0 }, 1, 1]);
      expect(seen.map(({ identity }) => typeof identity)).toEqual(["string", "undefined", "undefined"]);
    });

    test("request gets the first one's reply, also while that is still running", async ({ expect }) => {
      const { mq, queue } = await start();
      let runs = 0;
      await mq.consumeMessage(queue, () => sleep(50, { run: ++runs }), { reply: true, concurrency: 3 });
      const ask = async (at: number) => (await mq.request(queue, { at }, { messageId: "7" })).body;
      expect([...(await Promise.all([ask(1), ask(2)])), await ask(3)]).toEqual(Array(3).fill({ run: 1 }));
    });

    test("request is not left unanswered by a handler that replies by hand", async ({ expect }) => {
      const { mq, queue } = await start();
      await mq.consumeMessage(queue, ({ properties: { replyTo, correlationId } }) =>
        mq.sendMessage(replyTo!, "pong", { correlationId }),
      );
      for (const _ of range(2)) expect((await mq.request(queue, 1, { messageId: "7" })).body).toBe("pong");
    });

    test("function that throws spends an attempt", async ({ expect }) => {
      const { mq, queue, outcomes } = await start();
      const options = { dedup: ({ body }: Message<any>) => body.event.id, retry: { attempts: 1 } };
      await mq.consumeMessage(queue, () => {}, options);
      for (const body of [{}, { event: { id: 1 } }, { event: { id: 1 } }])
        await mq.sendMessage(queue, body, { key: "k" });
      await expect
        .poll(() => outcomes.map(({ type }) => type))
        .toEqual(["dead-lettered", "handled", "duplicate"]);
    });
  });

  describe.concurrent("a message", () => {
    test("that replies to a queue not yet declared is reported in the result and as an event", async ({
      expect,
    }) => {
      const { mq, broker, queue, count, statuses } = await start();
      const results: unknown[] = [];
      const replyTo = freshName();
      await mq.consumeMessage(queue, async () => results.push(await mq.sendMessage(replyTo, "pong")));
      await broker.publish(queue, "ping", { replyTo });
      await until(() => count("handled") === 1);
      expect(results).toEqual([{ messageId: expect.any(String), dropped: true }]);
      expect(statuses).toContainEqual(expect.objectContaining({ type: "reply-dropped", replyTo }));
    });

    test("never reaches a handler with a rounded integer", async ({ expect }) => {
      const { mq, broker, queue, count } = await start();
      const seen: Message[] = [];
      await mq.consumeMessage(queue, (message) => seen.push(message));
      const wide = { "!": "long", value: 1234567890123456789n };
      const properties = {
        contentType: "application/json",
        headers: { wide, é: [1, { wide }], double: 1e300 },
      };
      for (const body of ['{"id":1234567890123456789}', '"1234567890123456789"'])
        await broker.publish(queue, body, properties);
      await until(() => count("handled") === 1 && count("dead-lettered") === 1);
      const digits = "1234567890123456789";
      expect(seen).toMatchObject([
        { body: digits, headers: { wide: digits, é: [1, { wide: digits }], double: 1e300 } },
      ]);
      expect(await mq.deadLetters(queue)).toMatchObject([
        {
          raw: Buffer.from(`{"id":${digits}}`),
          reason: "undecodable",
          error: expect.stringContaining(`would change ${digits}`),
        },
      ]);
    });

    test("delayed to an exchange with no route holds up no other, is named, and can be replayed", async ({
      expect,
    }) => {
      const { mq, broker, queue, statuses } = await start();
      const exchange = freshName();
      const seen: string[] = [];
      const note = (message: Message) => seen.push(`${message.exchange} ${message.routingKey}`);
      await mq.consumeMessage(queue, note, { bindings: [{ exchange, routingKey: "bound", type: "direct" }] });
      const options = { exchange, delay: 400, key: "k" };
      const sent = await Promise.all(range(40).map((n) => mq.sendMessage("unbound", n, options)));
      await mq.sendMessage("bound", 1, options);
      const named = () =>
        statuses.flatMap((status) => (status.type === "delayed-unroutable" ? [status.messageId] : []));
      await expect
        .poll(() => [seen, named()])
        .toEqual([[`${exchange} bound`], sent.map(({ messageId }) => messageId)]);
      const owner = `warren.exchange.${exchange}`;
      expect(await mq.deadLetters(owner, { limit: 1 })).toMatchObject([
        { reason: "unroutable", exchange, routingKey: "unbound" },
      ]);

      // With its sender gone the broker passes it on, and keeps a copy.
      const { mq: brief } = await open({ url: urlOf() });
      await Promise.all(
        range(41).map((n) => brief.sendMessage(n < 40 ? "unbound" : "bound", n, { ...options, delay: "2s" })),
      );
      await Promise.all([brief.close(), mq.close()]);
      const { mq: later } = await open({ url: urlOf() });
      await later.consumeMessage(queue, note);
      await expect
        .poll(async () => [seen, await later.depth(`${owner}.sent`)])
        .toEqual([Array(2).fill(`${exchange} bound`), 41]);

      await broker.use((channel) => channel.bindQueue(queue, exchange, "unbound"));
      expect((await later.replay(owner)).replayed).toBe(40);
      await expect.poll(() => seen.slice(2)).toEqual(Array(40).fill(`${exchange} unbound`));
    });

    test("with one of 100 random delays shares a few queues, and is not early", async ({ expect }) => {
      const { mq, queue, exists } = await start();
      const lateMs: number[] = [];
      await mq.consumeMessage<number>(queue, ({ body }) => lateMs.push(Date.now() - body));
      const delays = range(100).map((n) => 1 + ((n * 7919 + 1300) % 60_000));
      await Promise.all(delays.map((delay) => mq.sendMessage(queue, Date.now() + delay, { delay })));
      const sizesMs = [
        ...range(60).map((n) => 1000 * (n + 1)),
        5,
        ...[1, 2, 4, 5].flatMap((n) => [10 * n, 100 * n]),
      ];
      let queues = 0;
      for (const ms of sizesMs)
        for (const kind of ["delay", "wait"]) queues += Number(await exists(`${queue}.${kind}.${ms}`));
      expect(queues).toBeGreaterThan(5);
      expect(queues).toBeLessThanOrEqual(20);
      await until(() => lateMs.length >= delays.filter((delay) => delay < 3000).length);
      expect(lateMs.filter((ms) => ms < 0)).toEqual([]);
    });
  });

  describe.concurrent.for(["classic", "quorum"] as const)("on a %s queue", (queueType) => {
    test("dead letters are listed and at once replayed, deleted by id, and counted", async ({ expect }) => {
      const { mq, queue, count } = await start(queueType);
      const consumer = await mq.consumeMessage(queue, () => Promise.reject(new DeadLetterError("no")));
      await Promise.all(range(31).map((n) => mq.sendMessage(queue, n, { messageId: `m${n}`, key: `k${n}` })));
      await until(() => count("dead-lettered") === 31);
      await consumer.close();
      for (const n of range(15)) {
        const letters = await mq.deadLetters(queue);
        const ids = letters.map(({ messageId }) => messageId!);
        const replayed = await mq.replay(queue, { ids: ids.slice(0, 1) });
        const discarded = await mq.discard(queue, { ids: ids.slice(-1) });
        expect({ listed: ids.length, ...replayed, ...discarded }).toEqual({
          listed: 31 - 2 * n,
          replayed: 1,
          skipped: 0,
          discarded: 1,
        });
      }
      expect([await mq.depth(queue), await mq.depth(`${queue}.dead`)]).toEqual([15, 1]);
      expect((await errorOf(mq.discard(queue, {}))).code).toBe("INVALID_OPTION");
      expect((await errorOf(mq.depth(freshName()))).message).toMatch(/NOT_FOUND/);
    });

    test("looking at many dead letters again and again leaves each once", async ({ expect }) => {
      const { mq, queue, count } = await start(queueType);
      const consumer = await mq.consumeMessage(queue, () => Promise.reject(new DeadLetterError("no")));
      await Promise.all(range(300).map((n) => mq.sendMessage(queue, n)));
      await until(() => count("dead-lettered") === 300);
      await consumer.close();
      for (const _ of range(5)) {
        const letters = await mq.deadLetters(queue, { limit: 1000 });
        expect(letters.map(({ raw }) => Number(raw)).toSorted((a, b) => a - b)).toEqual(range(300));
      }
      expect((await mq.replay(queue)).replayed).toBe(300);
      expect([await mq.depth(queue), (await mq.deadLetters(queue)).length]).toEqual([300, 0]);
    });

    test("keys keep their order through short and long pauses", async ({ expect }) => {
      const { mq, queue, count, exists } = await start(queueType);
      const seen: number[][] = [[], [], []];
      const options = { concurrency: 2, prefetch: 20 };
      const consumer = await mq.consumeMessage<number>(
        queue,
        ({ body }) => sleep(1, seen[body % 3].push(body)),
        options,
      );
      consumer.pause();
      await Promise.all(range(150).map((n) => mq.sendMessage(queue, n, { key: `k${n % 3}` })));
      await sleep(2200);
      expect(count("handled")).toBe(0);
      while (count("handled") < 150) {
        const before = count("handled");
        consumer.resume();
        await until(() => count("handled") > before, { intervalMs: 1 });
        consumer.pause();
        await until(() => consumer.running === 0, { intervalMs: 1 });
      }
      expect(seen).toEqual(range(3).map((key) => range(50).map((n) => 3 * n + key)));
      expect(await exists(`${queue}.suspect`)).toBe(false);
    });

    test("a key keeps its order when a single active consumer changes its prefetch", async ({ expect }) => {
      const { mq, queue } = await start(queueType);
      const seen: number[] = [];
      const handle = ({ body }: Message<number>) => sleep(20).then(() => seen.push(body));
      const options = { queueArguments: { "x-single-active-consumer": true }, prefetch: 10 };
      const active = await mq.consumeMessage(queue, handle, options);
      await mq.consumeMessage(queue, handle, options);
      await Promise.all(range(40).map((n) => mq.sendMessage(queue, n, { key: "k" })));
      await until(() => seen.length > 0, { intervalMs: 1 });
      await active.setPrefetch(11);
      await until(() => seen.length >= 40);
      expect(seen).toEqual(range(40));
    });

    test("a key keeps its order through graceful deploys of single active consumers", async ({ expect }) => {
      const { mq, queue } = await start(queueType);
      const seen: number[] = [];
      let [running, most] = [0, 0];
      const handle = async ({ body }: Message<number>) => {
        most = Math.max(most, ++running);
        seen.push(body);
        await sleep(50);
        running--;
      };
      const options = { queueArguments: { "x-single-active-consumer": true }, prefetch: 20 };
      let active = await mq.consumeMessage(queue, handle, options);
      await Promise.all(range(60).map((n) => mq.sendMessage(queue, n, { key: "k" })));
      for (const _ of range(5)) {
        const [standby, before] = [await mq.consumeMessage(queue, handle, options), seen.length];
        await until(() => seen.length > before || before === 60, { intervalMs: 1 });
        await active.close();
        active = standby;
      }
      await mq.sendMessage(queue, 60, { key: "k" });
      await until(() => seen.length >= 61);
      expect([seen, most]).toEqual([range(61), 1]);
    });

    test("a key that waits for its retry keeps its order through restarts", async ({ expect }) => {
      const { mq, queue, count } = await start(queueType);
      await (await mq.consumeMessage(queue, () => {})).close();
      for (const n of range(3)) await mq.sendMessage(queue, n, { key: "k" });
      const retry = { ordered: true, delay: "1h" };
      for (const round of range(7)) {
        const consumer = await mq.consumeMessage(queue, () => Promise.reject(new Error("no")), { retry });
        await until(() => count("retried") > round);
        await consumer.close();
      }
      const seen: number[] = [];
      await mq.consumeMessage<number>(queue, ({ body }) => seen.push(body));
      await expect.poll(() => seen).toEqual(range(3));
    });

    test("a send does not pass one that waits for its new queue", async ({ expect }) => {
      const { mq, queue } = await start();
      const queueArguments = { "x-queue-type": queueType };
      await Promise.all([
        mq.sendMessage(queue, 0, { key: "k", queueArguments }),
        mq.sendMessage(queue, 1, { key: "k" }),
      ]);
      const seen: number[] = [];
      await mq.consumeMessage<number>(queue, ({ body }) => seen.push(body));
      await expect.poll(() => seen).toEqual([0, 1]);
    });

    test("a key waits for a handler that outlasts its timeout, and other keys go on", async ({ expect }) => {
      const { mq, queue, count } = await start(queueType);
      const { passed, release } = gate();
      const seen: string[] = [];
      const handle = async ({ body, attempt }: Message<string>) => {
        if (seen.push(`${body}:${attempt}`) === 1) await passed.then(() => seen.push("ended"));
      };
      await mq.consumeMessage(queue, handle, { timeout: 200, retry: { ordered: true, delay: 0 } });
      for (const body of ["a1", "a2"]) await mq.sendMessage(queue, body, { key: "a" });
      await until(() => count("retried") === 1);
      await mq.sendMessage(queue, "b1", { key: "b" });
      await until(() => seen.includes("b1:1"));
      release();
      await expect.poll(() => seen).toEqual(["a1:1", "b1:1", "ended", "a1:2", "a2:1"]);
    });
  });
}
