import { EventEmitter } from "node:events";
import { createServer } from "node:net";
import { inspect } from "node:util";
import fc from "fast-check";
import { expect, test } from "vitest";
import { parseEndpoints } from "../../src/sdk/connection/endpoint.ts";
import { head, tail } from "../../src/sdk/base/headers.ts";
import { encodeBody, readBody } from "../../src/sdk/base/body.ts";
import { Topology } from "../../src/sdk/connection/topology.ts";
import { connect, testMessage, WarrenError } from "../../src/sdk/index.ts";
import { DELAYED_EXCHANGE_BYTES, MAX_DELAY_MS, NAME_BYTES } from "../../src/sdk/base/limits.ts";
import { Recent } from "../../src/sdk/dedup/recent.ts";
import { delayed, rungOf } from "../../src/sdk/base/delays.ts";
import { exchangeRoute, queueRoute } from "../../src/sdk/base/routes.ts";
import { Acks } from "../../src/sdk/consume/acks.ts";
import { consumerSettings, heartbeatFor } from "../../src/sdk/consume/settings.ts";
import { listen } from "../../src/support/listen.ts";
import { until } from "../support/index.ts";
import { errorOf, range } from "./support.ts";

const seed = 5;

test("any delay takes a few queues once each, is never early, and is less than a tenth or 10 ms late", () => {
  const anyDelay = fc
    .integer({ min: 1, max: 10 })
    .chain((digits) => fc.integer({ min: 1, max: Math.min(10 ** digits, MAX_DELAY_MS) }));
  fc.assert(
    fc.property(anyDelay, (delayMs) => {
      const lateMs = rungOf(delayMs) - delayMs;
      const { needs } = delayed(queueRoute(`${"q".repeat(NAME_BYTES)}.dead`), delayMs);
      const waitsMs = needs.flatMap(({ isHolding, args }) =>
        isHolding ? [Number(args!["x-message-ttl"])] : [],
      );
      expect([waitsMs.reduce((sum, ms) => sum + ms), new Set(waitsMs).size]).toEqual([
        rungOf(delayMs),
        waitsMs.length,
      ]);
      const all = [
        ...needs,
        ...delayed(exchangeRoute("e".repeat(DELAYED_EXCHANGE_BYTES), ""), delayMs).needs,
      ];
      // The name of a queue's lock is one longer.
      return (
        lateMs >= 0 &&
        lateMs < Math.max(10, delayMs / 10) &&
        waitsMs.length <= 7 &&
        all.every(({ name }) => name.length < 255)
      );
    }),
    { seed, numRuns: 5000 },
  );
});

test("the ladder has 334 rungs, and whole seconds, minutes, hours and days are among them", () => {
  const rungs = [rungOf(1)];
  while (rungs.at(-1)! < MAX_DELAY_MS) rungs.push(rungOf(rungs.at(-1)! + 1));
  expect([rungs.length, rungs.at(-1)]).toEqual([334, MAX_DELAY_MS]);
  const queues = rungs.flatMap((ms) =>
    delayed(queueRoute("q"), ms).needs.filter(({ isHolding }) => isHolding),
  );
  expect(new Set(queues.map(({ name }) => name)).size).toBeLessThan(62);
  const whole = (count: number, unitMs: number) => range(count).map((n) => (n + 1) * unitMs);
  const round = [
    whole(10, 100),
    whole(60, 1000),
    whole(60, 60_000),
    whole(24, 3_600_000),
    whole(30, 86_400_000),
  ].flat();
  expect(round.map(rungOf)).toEqual(round);
});

test("the default retries wait 1, 2, 4 and 8 seconds, and a late one 10 minutes", () => {
  const { attempts, retryDelayMs } = consumerSettings("q", {});
  expect([attempts, ...[1, 2, 3, 4, 5000].map(retryDelayMs)]).toEqual([5, 1000, 2000, 4000, 8000, 600_000]);
});

test("text is cut between characters, within its limit", () => {
  fc.assert(
    fc.property(fc.string({ unit: "binary" }), fc.integer({ min: 1, max: 30 }), (text, maxBytes) => {
      const [start, end] = [head(text, maxBytes), tail(text, maxBytes)];
      const fits = [start, end].every((part) => Buffer.byteLength(part) <= maxBytes);
      return fits && text.startsWith(start) && text.endsWith(end);
    }),
    { seed, numRuns: 2000 },
  );
});

test("remembered ids are bounded in number and in age", async () => {
  const ids = new Recent<true>(100);
  for (const id of [...range(10_000), 9900, "new"]) ids.set(String(id), true, 3_600_000);
  expect(range(10_000).filter((n) => ids.get(String(n)))).toEqual([9900, ...range(98).map((n) => 9902 + n)]);
  ids.set("brief", true, 5);
  await until(() => !ids.get("brief"));
  const replies = new Recent<string>(5, ({ length }) => length);
  for (const reply of ["a", "bb", "too long", "ccc", "dd", "e"]) replies.set(reply, reply, 3_600_000);
  expect(["a", "bb", "too long", "ccc", "dd", "e"].filter((id) => replies.get(id))).toEqual(["dd", "e"]);
});

test("URLs are read as people write them", () => {
  expect(parseEndpoints([" amqps://u:p%C3%A4%2F@[::1]/a%2Fb\n", "AMQP://localhost:1/a%2fb"])).toMatchObject([
    { address: "[::1]:5671", vhost: "a/b", secure: true, amqp: { password: "pä/" } },
    { address: "localhost:1", amqp: { username: "guest", password: "guest" } },
  ]);
});

const redis = (target: unknown) => ({ url: "amqp://127.0.0.1", dedup: { redis: target } });

test.each([
  [{ url: undefined }, "INVALID_URL", /is missing/],
  [{ url: [] }, "INVALID_URL", /is missing/],
  [{ url: "app:hunter2@127.0.0.1" }, "INVALID_URL", /must start with amqp/],
  [{ url: "http://app:hunter2@127.0.0.1" }, "INVALID_URL", /must start with amqp/],
  [{ url: "amqp://app:hunter2@127.0.0.1:99999" }, "INVALID_URL", /not of the form/],
  [{ url: "amqp://app:hunter2#@127.0.0.1" }, "INVALID_URL", /percent-encoded/],
  [{ url: "amqp://localhost:12/hunter2@127.0.0.1" }, "INVALID_URL", /percent-encoded/],
  [{ url: "amqp://app:hunter2%@127.0.0.1" }, "INVALID_URL", /malformed %/],
  [{ url: ["amqp://127.0.0.1", "amqp://"] }, "INVALID_URL", /URL 2 has no host/],
  [{ url: ["amqp://127.0.0.1/a", "amqp://127.0.0.1/b"] }, "INVALID_URL", /different vhosts/],
  ["amqp://app:hunter2@127.0.0.1", "INVALID_OPTION", /takes an object/],
  [redis("redis://:hunter2@127.0.0.1/zero"), "INVALID_URL", /database number/],
  [redis({ sentinels: [], name: "m", password: "hunter2" }), "INVALID_OPTION", /sentinels must be a list/],
  [redis({ sentinels: ["redis://:hunter2@127.0.0.1"], name: "m" }), "INVALID_OPTION", /Sentinel 1 must be/],
  [redis({ sentinels: ["127.0.0.1"] }), "INVALID_OPTION", /name must be/],
])("connect(%j) names the mistake and no password", async (options, code, message) => {
  const error = await errorOf(connect(options as never));
  expect(error).toBeInstanceOf(WarrenError);
  expect([error.code, error.message]).toEqual([code, expect.stringMatching(message)]);
  expect(inspect(error, { depth: 9 })).not.toContain("hunter2");
});

test("a peer that accepts and never speaks meets connectTimeout", async () => {
  let isClosed = false;
  const server = createServer((socket) =>
    socket
      .resume()
      .on("error", () => {})
      .on("close", () => (isClosed = true)),
  );
  const { port } = await listen(server, { host: "127.0.0.1", port: 0 });
  const error = await errorOf(connect({ url: `amqp://127.0.0.1:${port}`, connectTimeout: 200 }));
  expect([error.code, error.message]).toEqual([
    "UNREACHABLE",
    expect.stringContaining("no answer in 200 ms"),
  ]);
  await until(() => isClosed);
  server.close();
});

test.each([
  [{ error: new Error("x") }, /JSON has no Error/],
  [new TypeError("x"), /JSON has no Error/],
  [{ toJSON: () => ({ seen: new Set([1]) }) }, /JSON has no Set/],
  [{ at: new Date(NaN) }, /invalid Date/],
  [[new URLSearchParams("a=1")], /JSON has no URLSearchParams/],
  [{ cache: new WeakMap() }, /JSON has no WeakMap/],
  [{ file: new Blob(["x"]) }, /JSON has no Blob/],
  [{ pattern: /x/ }, /JSON has no RegExp/],
  [{ keys: new Map().keys() }, /JSON has no Map Iterator/],
  [[() => 1], /JSON has no function/],
])("a body that JSON would silently empty is refused: %o", (body, message) => {
  expect(() => encodeBody(body)).toThrow(message);
});

test("a JSON number is read as it was written, or the body is refused", () => {
  const settings = { decoding: "json", schema: undefined, maxUnpackedBytes: 1 } as const;
  const read = (json: string) => readBody(Buffer.from(json), {}, settings);
  const strings = String.raw`"\\", "\"9007199254740993"`;
  for (const number of ["9007199254740993", "-1234567890123456789", "1".repeat(40), "1e999"])
    expect(() => read(`[${strings}, {"n": [${number}]}]`)).toThrow(`would change ${number}`);
  for (const number of ["9007199254740992", "1152921504606846976", String(2 ** 60), "6.02e23", "1e21"])
    expect(read(`[${strings}, ${number}]`)).toEqual(["\\", '"9007199254740993', Number(number)]);
  fc.assert(
    fc.property(fc.double({ noNaN: true, noDefaultInfinity: true }), (n) => read(JSON.stringify(n)) === n),
    { seed },
  );
});

test("dates, class instances and objects with no prototype are sent", () => {
  const body = [
    new Date(0),
    new (class Order {
      id = 7;
    })(),
    Object.create(null),
    { absent: undefined },
  ];
  expect(String(encodeBody(body).content)).toBe('["1970-01-01T00:00:00.000Z",{"id":7},{},{}]');
});

test("a message for a unit test is like one from a broker", () => {
  expect(
    testMessage({ id: 7 }, { topic: "order.paid", key: "k", attempt: 3, headers: { tenant: "a" } }),
  ).toMatchObject({
    body: { id: 7 },
    raw: Buffer.from('{"id":7}'),
    exchange: "warren.topics",
    routingKey: "order.paid",
    attempt: 3,
    properties: { contentType: "application/json", headers: { tenant: "a", "x-warren-key": "k" } },
    signal: { aborted: false },
  });
});

test("a consumer's heartbeat outlasts its timeout, or there is none", () => {
  expect([30_000, 90_000, 90_001].map(heartbeatFor)).toEqual([24, 60, 0]);
});

test("a broker that refuses a look at a queue is not taken to have it", async () => {
  // As RabbitMQ does from 4.2.7, for a login with no permission on the queue.
  const checkQueue = () => Promise.reject(Object.assign(new Error("ACCESS_REFUSED"), { code: 403 }));
  const channel = Object.assign(new EventEmitter(), { checkQueue });
  const session = {
    alive: true,
    ended: new Promise(() => {}),
    channel: async () => channel,
    call: (reply) => reply,
  };
  const ensure = (delayMs: number) =>
    new Topology(session as never, undefined).ensure(delayed(queueRoute("q"), delayMs).needs, 0, 0);
  // A prompt message is returned if the queue is missing. A delayed one would be confirmed, and never arrive.
  await ensure(0);
  await expect(ensure(1000)).rejects.toMatchObject({
    code: "REFUSED",
    message: expect.stringContaining('the queue "q"'),
  });
});

test("merged acks settle exactly what was acked, each tag once, in any order and batches", () => {
  const steps = fc
    .shuffledSubarray([1, 2, 3, 4, 5, 6])
    .chain((tags) => fc.tuple(...tags.map((tag) => fc.tuple(fc.constant(tag), fc.boolean()))));
  let merged = 0;
  fc.assert(
    fc.property(steps, (program) => {
      const [atBroker, inHand] = [new Set([1, 2, 3, 4, 5, 6]), new Set([1, 2, 3, 4, 5, 6])];
      const unknown: number[] = [];
      const acks = new Acks({
        ack({ fields: { deliveryTag } }, multiple) {
          merged += Number(multiple === true);
          if (!atBroker.delete(deliveryTag)) unknown.push(deliveryTag);
          for (const tag of atBroker) if (multiple && tag < deliveryTag) atBroker.delete(tag);
        },
      });
      for (const [index, [deliveryTag, flushes]] of program.entries()) {
        inHand.delete(deliveryTag);
        acks.add({ fields: { deliveryTag } } as any);
        if (!flushes && index < program.length - 1) continue;
        acks.flush();
        expect([atBroker, unknown]).toEqual([inHand, []]);
      }
    }),
    { seed, numRuns: 500 },
  );
  expect(merged).toBeGreaterThan(0);
});
