import { join } from "node:path";
import { setTimeout as sleep } from "node:timers/promises";
import { inspect } from "node:util";
import { beforeAll, describe, expect, test } from "vitest";
import { run } from "../../src/dev/child.ts";
import { obtainProgram } from "../../src/dev/debian-packages.ts";
import type { RedisServer } from "../../src/dev/redis.ts";
import type { SentinelGroup } from "../../src/dev/redis-sentinel.ts";
import { connect, type Message } from "../../src/sdk/index.ts";
import { freshVhost, type Rabbit, reservePort, startNode, tempDir, until } from "../support/index.ts";
import { rotate } from "./rotation.ts";
import {
  aborted,
  errorOf,
  freshName,
  gate,
  open,
  pika,
  range,
  redisServer,
  script,
  sentinelGroup,
} from "./support.ts";

const password = "hunter2";
const [cert, key] = ["cert.pem", "key.pem"].map((name) => join(tempDir(), name));
let node: Rabbit;
let url: string;
let server: RedisServer;
let group: SentinelGroup;
let tlsPorts: { amqp: number; redis: number };

async function selfSign(names: string, cert: string, key: string) {
  const openssl = await obtainProgram("openssl", ["openssl"]);
  const request = `req -x509 -newkey rsa:2048 -nodes -subj /CN=test -addext subjectAltName=${names}`;
  await run([openssl.path, ...request.split(" "), "-keyout", key, "-out", cert], {
    env: { ...process.env, ...openssl.env },
  });
}

beforeAll(async () => {
  await selfSign("IP:127.0.0.1", cert, key);
  tlsPorts = { amqp: await reservePort(), redis: await reservePort() };
  [node, server, group] = await Promise.all([
    startNode("a", {
      extraConfig: `listeners.ssl.1 = 127.0.0.1:${tlsPorts.amqp}\nssl_options.certfile = ${cert}\nssl_options.keyfile = ${key}`,
    }),
    redisServer({
      password,
      extraConfig: `tls-port ${tlsPorts.redis}\ntls-cert-file ${cert}\ntls-key-file ${key}\ntls-auth-clients no`,
    }),
    sentinelGroup(password),
  ]);
  url = node.url;
});

const keyOf = (queue: string, id: string, redis = server) =>
  redis.cli("keys", `warren:v2:*:%2F:${queue}:${id}:*`);

describe("one Redis", () => {
  test("competing consumers handle each id once, and a retry is no duplicate", async () => {
    const queue = freshName();
    const done: unknown[] = [];
    const handle = async ({ body, attempt }: Message<number>) => {
      await sleep(2);
      if (body % 10 === 0 && attempt === 1) throw new Error("again");
      done.push(body);
    };
    const clients = await Promise.all(range(3).map(() => open({ url, dedup: { redis: server.url } })));
    for (const { mq } of clients)
      await mq.consumeMessage(queue, handle, { concurrency: 4, retry: { delay: 10 } });
    const send = (n: number) => clients[0].mq.sendMessage(queue, n, { messageId: `m${n}` });
    await Promise.all(range(300).map((n) => send(Math.floor(n / 3))));
    await until(
      () => clients.reduce((sum, { count }) => sum + count("handled") + count("duplicate"), 0) === 300,
    );
    expect(done.toSorted((a: any, b: any) => a - b)).toEqual(range(100));
    expect(await server.cli("get", await keyOf(queue, "m7"))).toBe("done");
    expect(Number(await server.cli("ttl", await keyOf(queue, "m7")))).toBeGreaterThan(3000);
  });

  test("the same id in another vhost or queue is another message", async () => {
    const places = [
      [url, "a:b", "c"],
      [url, "a", "b:c"],
      [`${url}/${await freshVhost(node)}`, "a:b", "c"],
    ];
    for (const [url, queue, messageId] of places) {
      const { mq, outcomes } = await open({ url, dedup: { redis: server.url } });
      await mq.consumeMessage(queue, () => {});
      await mq.sendMessage(queue, 1, { messageId });
      expect((await until(() => outcomes[0])).type).toBe("handled");
    }
  });

  test("another producer's messages under one id all run, once between two consumers that go by content", async () => {
    const queue = freshName();
    const seen: string[] = [];
    const clients = await Promise.all(range(2).map(() => open({ url, dedup: { redis: server.url } })));
    for (const { mq } of clients)
      await mq.consumeMessage(queue, ({ raw }) => seen.push(String(raw)), { dedup: "content" });
    const steps = ["created", "paid", "shipped"].map((body) => ({
      to: queue,
      body,
      properties: { message_id: "7" },
    }));
    await pika(url, [...steps, ...steps]);
    await until(() => clients[0].count("duplicate") + clients[1].count("duplicate") === 3);
    expect(seen.sort()).toEqual(["created", "paid", "shipped"]);
  });

  test("a request that comes again gets its reply from another consumer, and runs again if that is gone", async () => {
    const queue = freshName();
    const replies: unknown[] = [];
    for (const n of range(3)) {
      const { mq } = await open({ url, dedup: { redis: server.url } });
      await mq.consumeMessage(queue, () => Buffer.from([n, 10, 255]), { reply: true });
      if (n === 2) await server.cli("del", await server.cli("keys", `warren:v2:*:${queue}:7:*:reply`));
      replies.push((await mq.request(queue, n, { messageId: "7" })).body);
      await mq.close();
    }
    expect(replies).toEqual([0, 0, 2].map((n) => Buffer.from([n, 10, 255])));
  });

  test("two brokers that share it do not skip each other's messages, unless given one prefix", async () => {
    const queue = freshName();
    const types: string[] = [];
    for (const cluster of ["staging", "production"]) {
      await node.api("PUT", "/cluster-name", { name: cluster });
      for (const prefix of [undefined, "shared"]) {
        const { mq, outcomes } = await open({ url, dedup: { redis: server.url, prefix } });
        await mq.consumeMessage(queue, () => {});
        await mq.sendMessage(queue, 1, { messageId: "7" });
        types.push((await until(() => outcomes[0])).type);
        await mq.close();
      }
    }
    expect(types).toEqual(["handled", "handled", "handled", "duplicate"]);
  });

  test("a handler that keeps the event loop past its lease is settled once", async () => {
    const queue = freshName();
    const child = script(`
      import { connect } from "warrenmq";
      const mq = await connect(${JSON.stringify({ url, dedup: { redis: server.url, lease: "2s" } })});
      mq.on("outcome", ({ type }) => (console.log(type), mq.close()));
      await mq.sendMessage("${queue}", 1);
      await mq.consumeMessage("${queue}", async () => {
        Atomics.wait(new Int32Array(new SharedArrayBuffer(4)), 0, 0, 2200);
        await new Promise((resolve) => setTimeout(resolve, 50));
      });
    `);
    await child.endWithin(60_000);
    expect(child.output).toBe("handled\n");
  });

  test("a live consumer keeps its lease; once it is killed, another takes over when the lease ends", async () => {
    const queue = freshName();
    const dedup = { redis: server.url, lease: "3s" };
    const holder = script(`
      import { connect } from "warrenmq";
      const mq = await connect(${JSON.stringify({ url, dedup })});
      await mq.consumeMessage("${queue}", () => new Promise(() => console.log("holding")), { timeout: "1h", prefetch: 1 });
    `);
    const { mq, count } = await open({ url, dedup });
    await mq.sendMessage(queue, "held", { messageId: "held" });
    await until(() => holder.output.includes("holding"));
    const lease = await server.cli("get", await keyOf(queue, "held"));
    const expiryMs = async () => Number(await server.cli("pexpiretime", await keyOf(queue, "held")));
    const firstExpiryMs = await expiryMs();

    const seen: { body: unknown; attempt: number; atMs: number }[] = [];
    await mq.consumeMessage(queue, ({ body, attempt }) => seen.push({ body, attempt, atMs: Date.now() }), {
      prefetch: 5,
    });
    await mq.sendMessage(queue, "held", { messageId: "held" });
    await mq.sendMessage(queue, "other");
    await until(() => seen.length > 0 && Date.now() > firstExpiryMs + 200);
    expect([await server.cli("get", await keyOf(queue, "held")), seen.map(({ body }) => body)]).toEqual([
      lease,
      ["other"],
    ]);

    await holder.kill();
    const lastExpiryMs = await expiryMs();
    await until(() => count("handled") === 2 && count("duplicate") === 1);
    expect(seen[1]).toMatchObject({ body: "held", attempt: 1 });
    expect(seen[1].atMs).toBeGreaterThanOrEqual(lastExpiryMs);
  });

  test("with Redis frozen a handler is aborted at its lease's end, and the message runs again later", async () => {
    const { mq, outcomes, untilStatus } = await open({ url, dedup: { redis: server.url, lease: "1s" } });
    const queue = freshName();
    let reason: unknown;
    await mq.consumeMessage(queue, async ({ signal }) => {
      if (reason) return;
      server.freeze();
      reason = await aborted(signal);
    });
    try {
      await mq.sendMessage(queue, 1);
      await untilStatus("redis-unavailable");
      expect([reason, mq.connected]).toMatchObject([{ code: "LEASE_LOST" }, false]);
    } finally {
      server.thaw();
    }
    await until(() => outcomes.length === 2);
    expect(outcomes).toMatchObject([{ type: "requeued" }, { type: "handled", attempt: 1 }]);
    expect(mq.connected).toBe(true);
  });

  test("with Redis away, consumers wait by default or go on if told to; finished work is acked", async () => {
    const [waits, goesOn, midway] = await Promise.all(
      [{}, { whenUnavailable: "handle" as const }, { lease: "2s" }].map(async (more) => ({
        ...(await open({ url, dedup: { redis: server.url, ...more } })),
        queue: freshName(),
      })),
    );
    const seen: unknown[] = [];
    await waits.mq.consumeMessage(waits.queue, ({ body }) => seen.push(body), { prefetch: 5 });
    await goesOn.mq.consumeMessage(goesOn.queue, () => {});
    await midway.mq.consumeMessage(midway.queue, () => server.kill());
    let late: Awaited<ReturnType<typeof open>>;
    try {
      await midway.mq.sendMessage(midway.queue, 1);
      await waits.untilStatus("redis-unavailable");
      for (const n of range(5)) await waits.mq.sendMessage(waits.queue, n);
      await goesOn.mq.sendMessage(goesOn.queue, 1);
      await midway.untilStatus("repeat-possible");
      await until(() => goesOn.count("handled") === 1 && midway.count("handled") === 1);
      expect(seen).toEqual([]);
      late = await open({ url, dedup: { redis: server.url, whenUnavailable: "handle" } });
      await goesOn.mq.close();
      await late.mq.consumeMessage(goesOn.queue, () => {});
      await late.mq.sendMessage(goesOn.queue, 2);
      await until(() => late.count("handled") === 1);
      expect(late.mq.connected).toBe(false);
    } finally {
      await server.start();
    }
    await until(() => late.mq.connected);
    await expect.poll(() => seen).toEqual(range(5));
  });

  test("amqps:// and rediss:// verify the certificate, whatever the environment says", async () => {
    const secure = {
      amqp: url.replace("amqp:", "amqps:").replace(/\d+$/, String(tlsPorts.amqp)),
      redis: server.url.replace("redis:", "rediss:").replace(/\d+$/, String(tlsPorts.redis)),
    };
    const untrusting = script(
      `import { connect } from "warrenmq";
      await connect({ url: "${secure.amqp}" }).catch((error) => console.log(error.code, error.message));
      await connect({ url: "${url}", dedup: { redis: "${secure.redis}" } }).catch((error) => console.log(error.code, error.message));`,
      { NODE_TLS_REJECT_UNAUTHORIZED: "0", NODE_NO_WARNINGS: "1" },
    );
    expect((await untrusting.endWithin(60_000)).code).toBe(0);
    expect(untrusting.output).toMatch(/^UNREACHABLE .*self-signed.*\nREDIS_UNREACHABLE .*self-signed/);

    const queue = freshName();
    const trusting = script(
      `import { connect } from "warrenmq";
      const mq = await connect({ url: "${secure.amqp}", dedup: { redis: "${secure.redis}" } });
      await mq.consumeMessage("${queue}", () => void mq.close());
      console.log("ready");`,
      { NODE_EXTRA_CA_CERTS: cert },
    );
    await until(() => trusting.output.includes("ready"));
    await server.cli("client", "kill", "type", "normal");
    await (await open({ url })).mq.sendMessage(queue, 1, { messageId: "secure" });
    expect((await trusting.endWithin(60_000)).code).toBe(0);
    expect(await server.cli("get", await keyOf(queue, "secure"))).toBe("done");
  });
});

test("a wrong password, master name, address or permission fails at once and shows no password", async () => {
  const { addresses: sentinels, name } = group;
  const nobody = `127.0.0.1:${await reservePort()}`;
  await server.cli("acl", "setuser", "reader", "on", `>${password}`, "~*", "+@read", "+@connection", "+info");
  const cases: [object | string, string, RegExp][] = [
    [server.url.replace(password, `not-${password}`), "REDIS_REFUSED", /WRONGPASS/],
    [`redis://${server.host}:${server.port}`, "REDIS_REFUSED", /NOAUTH/],
    [server.url.replace("//:", "//reader:"), "REDIS_REFUSED", /NOPERM/],
    [`${server.url}/99`, "REDIS_REFUSED", /DB index/],
    [`redis://:${password}@${nobody}`, "REDIS_UNREACHABLE", /ECONNREFUSED/],
    [{ sentinels, name: "typo", password }, "UNKNOWN_MASTER", /master named "typo"/],
    [{ sentinels, name, password: `not-${password}` }, "REDIS_REFUSED", /WRONGPASS/],
    [{ sentinels: [nobody], name, password }, "REDIS_UNREACHABLE", new RegExp(nobody)],
  ];
  for (const [redis, code, message] of cases) {
    const error = await errorOf(connect({ url, connectTimeout: "1h", dedup: { redis: redis as never } }));
    expect([error.code, error.message]).toEqual([code, expect.stringMatching(message)]);
    expect(inspect(error, { depth: 9 })).not.toContain(password);
  }
});

describe("behind Sentinel", () => {
  test("close and a failed connect both let Node exit", async () => {
    const redis = {
      sentinels: [`127.0.0.1:${await reservePort()}`, ...group.addresses],
      name: group.name,
      password,
    };
    const child = script(`
      import { connect } from "warrenmq";
      const redis = ${JSON.stringify(redis)};
      await connect({ url: "${url}", dedup: { redis: { ...redis, name: "typo" } } }).catch(({ code }) => console.log(code));
      await (await connect({ url: "${url}", dedup: { redis } })).close();
    `);
    expect([(await child.endWithin(60_000)).code, child.output]).toEqual([0, "UNKNOWN_MASTER\n"]);
  });

  test("a master announced by its IP may have a certificate that names a host, and a wrong one is explained", async () => {
    const [ca, key] = ["cert.pem", "key.pem"].map((name) => join(tempDir(), name));
    await selfSign("DNS:localhost,DNS:redis.test", ca, key);
    const [masterPort, sentinelPort] = [await reservePort(), await reservePort()];
    const secure = (port: number) =>
      `tls-port ${port}\ntls-cert-file ${ca}\ntls-key-file ${key}\ntls-ca-cert-file ${ca}\ntls-auth-clients no\ntls-replication yes`;
    await redisServer({ extraConfig: secure(masterPort) });
    const monitor = `sentinel monitor main 127.0.0.1 ${masterPort} 1`;
    await redisServer({ sentinel: true, extraConfig: `${secure(sentinelPort)}\n${monitor}` });
    const attempt = (host: string, trusted: string, tlsNames?: string[]) => {
      const redis = { sentinels: [`${host}:${sentinelPort}`], name: "main", tls: true, tlsNames };
      return open({ url, dedup: { redis, tls: { ca: trusted }, redisTimeout: "20s" } });
    };
    expect((await attempt("localhost", ca)).mq.connected).toBe(true);
    expect((await attempt("127.0.0.1", ca, ["redis.test"])).mq.connected).toBe(true);
    expect((await errorOf(attempt("localhost", ca, ["other.test"]))).message).toMatch(
      /the certificate of 127.0.0.1 names DNS:localhost, DNS:redis.test: list its name in tlsNames/,
    );
    expect((await errorOf(attempt("localhost", cert))).message).toMatch(
      /localhost:\d+: self-signed certificate/,
    );
  });

  test("R2: the master is killed, frozen and failed over by hand; nothing is skipped and nobody is stuck", async () => {
    const result = await rotate({ url, group, password, rounds: 3, quick: true });
    expect(result).toMatchObject({ skipped: 0, left: 0 });
    expect(result.suppressed).toBeGreaterThan(result.ids / 2);
  });

  test("R1: a consumer that never hears of the switch does not stay on a read-only replica", async () => {
    for (const sentinel of group.sentinels)
      await sentinel.cli("acl", "setuser", "deaf", "on", ">deaf", "+@all", "resetchannels");
    const redis = {
      sentinels: group.addresses,
      name: group.name,
      password,
      sentinelUsername: "deaf",
      sentinelPassword: "deaf",
    };
    const { mq, count, statuses } = await open({ url, dedup: { redis } });
    const queue = freshName();
    const { passed, release } = gate();
    const consumer = await mq.consumeMessage(queue, () => passed, { timeout: "1h" });
    await mq.sendMessage(queue, 1, { messageId: "before" });
    await until(() => consumer.running === 1);

    const old = await group.settled();
    await until(async () => (await group.sentinels[0].cli("sentinel", "failover", group.name)) === "OK");
    const master = await until(async () => {
      const address = await group.sentinels[1].cli("sentinel", "get-master-addr-by-name", group.name);
      return group.servers.find((server) => server !== old && address.endsWith(`\n${server.port}`));
    });
    // Unlike Sentinel's own demotion, this one leaves the clients connected.
    await old.cli("replicaof", master.host, String(master.port));
    release();
    await mq.sendMessage(queue, 2, { messageId: "after" });
    await until(() => count("handled") === 2);
    expect(statuses.map(({ type }) => type)).toContain("redis-unavailable");
    expect(
      await master.cli("mget", await keyOf(queue, "before", master), await keyOf(queue, "after", master)),
    ).toBe("done\ndone");
    await mq.close();
  });
});
