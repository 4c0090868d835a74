/** Bad messages, stops, late output and failing readers: on each kind of queue, directly and through the proxy. */

import { readFileSync } from "node:fs";
import { setTimeout as sleep } from "node:timers/promises";
import { brotliCompressSync, deflateSync, gzipSync } from "node:zlib";
import { beforeAll, describe, expect, test } from "vitest";
import { run } from "../../src/dev/child.ts";
import { CLI, runCli, startWarren, until } from "../support/index.ts";
import { BOLT, type Broker, numbered, Scene, sh, sharedBroker, untilAllDead } from "./harness.ts";

const MULTILANG = ["--protocol", "multilang"];
const WAYS = [
  ["classic", "directly"],
  ["quorum", "directly"],
  ["classic", "through the proxy"],
  ["quorum", "through the proxy"],
] as const;

let broker: Broker;
let proxyUrl: string;
beforeAll(async () => {
  broker = await sharedBroker();
  proxyUrl = (await startWarren({ nodes: [broker.node] })).url;
});

const warren = (scene: Scene, ...args: string[]) => runCli(args, { env: { WARREN_URL: scene.url } });

/** Runs a pipeline in the scene's folder, with `warren` as a command. */
const shell = (scene: Scene, script: string) =>
  run(sh(`cd "${scene.dir}"; warren() { "${process.execPath}" "${CLI}" "$@"; }; ${script}`), {
    env: { ...process.env, WARREN_URL: scene.url },
  });

async function expectUncharged(scene: Scene, bodies: string[]) {
  const messages = await scene.take(scene.queue, bodies.length);
  expect(messages.map(({ content }) => content.toString()).sort()).toEqual(bodies.toSorted());
  expect(messages.filter(({ properties }) => properties.headers?.["x-warren-attempts"])).toEqual([]);
  expect([await scene.count(scene.dead), await scene.count(scene.out)]).toEqual([0, 0]);
}

describe.concurrent.for(WAYS)("on a %s queue, %s", ([type, way]) => {
  const create = () => Scene.create(broker, { type, url: way === "directly" ? undefined : proxyUrl });

  test("102 bad messages are dead-lettered, and the 20 good ones behind them are handled", async () => {
    const scene = await create();
    await scene.send([...numbered("bad", 102), ...numbered("good", 20)], { messageId: undefined });
    const args = ["--attempts", "2", "--retry-delay", "10ms", "--publish", scene.out];
    const worker = await scene.start(args, ["grep", "good"]);
    expect(await scene.texts(scene.out, 20)).toEqual(numbered("good", 20).map((body) => `${body}\n`));
    const dead = await scene.take(scene.dead, 102);
    expect(dead.map(({ properties }) => properties.headers!["x-warren-attempts"])).toEqual(
      Array(102).fill(2),
    );
    expect(await worker.stop()).toBe(0);
  });

  test("two bad messages of one key are dead-lettered, and the key goes on", async () => {
    const scene = await create();
    await scene.send(["bad 1", "bad 2", "good"], { headers: { "x-warren-key": "k" } });
    const args = ["--ordered", "--attempts", "2", "--retry-delay", "10ms", "--publish", scene.out];
    const worker = await scene.start(args, ["grep", "good"]);
    expect(await scene.texts(scene.out, 1)).toEqual(["good\n"]);
    expect(await scene.texts(scene.dead, 2)).toEqual(["bad 1", "bad 2"]);
    expect(await worker.stop()).toBe(0);
  });

  test("a SIGTERM for the worker and its handler together costs the message nothing", async () => {
    const scene = await create();
    await scene.send(["healthy"]);
    const worker = await scene.start(["--reply"], sh("echo $$ >>pids; exec sleep 300"));
    const [pid] = await scene.pids(1);
    worker.child.signal("SIGTERM");
    process.kill(-pid, "SIGTERM");
    expect((await worker.child.exited).code).toBe(0);
    await expectUncharged(scene, ["healthy"]);
  });

  test("a reader of consume that fails loses only the message that it had", async () => {
    const scene = await create();
    const bodies = numbered("order", 500);
    await scene.send(bodies);
    const reader = "{ read a; read b; sleep 0.3; echo $a, $b; exit 1; }";
    const output = await shell(scene, `warren consume ${scene.queue} | ${reader}; true`);
    expect(output).toBe("order 0, order 1\n");
    const rest = await shell(scene, `warren consume ${scene.queue} --count 498 | cat`);
    expect(rest.trimEnd().split("\n").sort()).toEqual(bodies.slice(2).sort());
    await until(async () => (await scene.count()) === 0);
  });
});

describe.concurrent("the worker goes on", () => {
  const ONCE = ["--attempts", "1"];

  test.for([
    ["with a handler that hangs", "--timeout 50ms", ["sleep", "300"], "raise", "timeout"],
    ["with --keep-going, which changes nothing", "--keep-going", ["false"], "raise", "exit"],
    ["with a bolt that fails every tuple", "--protocol multilang", BOLT, "raise", "failed"],
    ["with a bolt that never acks", "--protocol multilang --timeout 500ms", BOLT, "loose", "timeout"],
  ] as const)("%s", async ([, args, command, word, reason]) => {
    const scene = await Scene.create(broker);
    await scene.send(numbered(word, 2));
    const worker = await scene.start([...ONCE, ...args.split(" ")], [...command]);
    const dead = [await scene.deadLetter(), await scene.deadLetter()];
    expect(dead).toMatchObject([{ reason }, { reason }]);
    if (word === "loose") expect(dead[0].error).toContain("never acks needs --auto-ack");
    expect(await worker.stop()).toBe(0);
  });

  test("and restarts a bolt no later for the bad messages that crashed it before", async () => {
    const scene = await Scene.create(broker);
    await scene.send([...numbered("segv", 4), "good"]);
    const worker = await scene.start([...ONCE, ...MULTILANG, "--emit", `default=${scene.out}`], BOLT);
    expect(await scene.texts(scene.out, 1)).toEqual(['["good"]']);
    expect(await scene.texts(scene.dead, 4)).toEqual(numbered("segv", 4));
    expect(new Set(worker.logs.flatMap((line) => line.restartInMs ?? []))).toEqual(new Set([100]));
    expect(await worker.stop()).toBe(0);
  });
});

describe.concurrent("a stop costs no attempt", () => {
  const WAIT = "echo $$ >>pids; sleep 300 & wait";
  test.for([
    ["if the handler has the signal first", "SIGTERM", true, WAIT],
    ["if the handler has it first, and exits with 130", "SIGINT", true, `trap 'exit 130' INT; ${WAIT}`],
    ["if the handler answers it with 1", "SIGTERM", false, `trap 'exit 1' TERM; ${WAIT}`],
    ["if the handler answers it with 65", "SIGTERM", false, `trap 'exit 65' TERM; ${WAIT}`],
    ["if a bolt has the signal first", "SIGTERM", true, `echo $$ >>pids; exec "${BOLT.join('" "')}"`],
  ] as const)("%s", async ([name, signal, isFirst, script]) => {
    const scene = await Scene.create(broker);
    const isBolt = name.includes("bolt");
    await scene.send(["gate"]);
    const worker = await scene.start(["--attempts", "1", ...(isBolt ? MULTILANG : [])], sh(script));
    const [pid] = await scene.pids(1);
    if (isBolt) await until(() => scene.lines("seen").length > 0);
    if (!isFirst) worker.child.signal(signal);
    process.kill(pid, signal);
    // Not a turn of this process's event loop, which the other tests can hold up for longer than the worker waits.
    if (isFirst) Atomics.wait(new Int32Array(new SharedArrayBuffer(4)), 0, 0, 50);
    if (isFirst) worker.child.signal(signal);
    expect((await worker.child.exited).code).toBe(0);
    await expectUncharged(scene, ["gate"]);
  });

  test("but a SIGTERM for the handler alone does", async () => {
    const scene = await Scene.create(broker);
    await scene.send(["x"]);
    const worker = await scene.start(["--attempts", "1"], sh("kill $$"));
    expect(await scene.deadLetter()).toMatchObject({ error: "the handler was killed by SIGTERM" });
    await worker.stop();
  });
});

describe.concurrent("what a handler's child writes after the handler has exited", () => {
  const LATE = sh("printf 'first '; (sleep 0.6; printf second) &");
  const ENDLESS = sh("printf 'first '; (echo $$ >>pids; exec sleep 300) &");

  test("is published with the rest, and is in the reply", async () => {
    const scene = await Scene.create(broker);
    const worker = await scene.start(["--publish", scene.out, "--reply"], LATE);
    expect((await warren(scene, "send", scene.queue, "x", "--request")).stdout).toBe("first second\n");
    expect(await scene.texts(scene.out, 1)).toEqual(["first second"]);
    await worker.stop();
  });

  test.for([
    ["--timeout 1s", ENDLESS, "timeout", "kept its stdout open longer than --timeout 1s"],
    ["--max-output 1K", sh("(sleep 0.4; cat /dev/zero) &"), "output", "more than --max-output 1K"],
  ] as const)("is not published at all past %s", async ([limit, command, reason, text]) => {
    const scene = await Scene.create(broker);
    await scene.send(["x"]);
    const args = ["--publish", scene.out, "--attempts", "1", ...limit.split(" ")];
    const worker = await scene.start(args, [...command]);
    expect(await scene.deadLetter()).toMatchObject({ reason, error: expect.stringContaining(text) });
    await worker.stop();
    expect(await scene.count(scene.out)).toBe(0);
  });

  test("is not published cut when a stop's signal ends the child", async () => {
    const scene = await Scene.create(broker);
    await scene.send(["x"]);
    const worker = await scene.start(["--publish", scene.out, "--attempts", "1"], ENDLESS);
    const [pid] = await scene.pids(1);
    const children = `/proc/${worker.child.pid}/task/${worker.child.pid}/children`;
    await until(() => !readFileSync(children, "utf8").split(" ").includes(String(pid)));
    // The worker waits for its own signal as long as the child outlived the handler.
    await sleep(500);
    process.kill(-pid, "SIGTERM");
    worker.child.signal("SIGTERM");
    expect((await worker.child.exited).code).toBe(0);
    await expectUncharged(scene, ["x"]);
  });

  test("holds nothing up if the output is only logged", async () => {
    const scene = await Scene.create(broker);
    await scene.send(["x"]);
    const worker = await scene.start(["--log-level", "debug"], sh("sleep 300 & echo $! >>pids"));
    await worker.untilLogged({ outcome: "handled" });
    await untilAllDead(await scene.pids(1));
    await worker.stop();
  });
});

describe.concurrent("an output whose queue is missing", () => {
  test("creates it, even if the input's replyTo names it", async () => {
    const scene = await Scene.create(broker);
    await broker.channel.deleteQueue(scene.out);
    await scene.send(["kept"], { replyTo: scene.out });
    const worker = await scene.start(["--publish", scene.out, "--log-level", "debug"], ["cat"]);
    await until(() => worker.logged({ outcome: "handled" }).length > 0);
    expect(await scene.texts(scene.out, 1)).toEqual(["kept"]);
    await worker.stop();
  });

  test("fails its input if only the broker can make such a queue", async () => {
    const scene = await Scene.create(broker);
    await scene.send(["kept"]);
    const worker = await scene.start(["--publish", "amq.gen-gone", "--attempts", "1"], ["cat"]);
    expect(await scene.deadLetter()).toMatchObject({ body: "kept", reason: "publish" });
    await worker.stop();
  });
});

describe.concurrent("a packed body", () => {
  const SHOW = sh('printf %s "$WARREN_CONTENT_ENCODING"; cat');

  test("reaches a handler unpacked, or is dead-lettered intact with the reason", async () => {
    const scene = await Scene.create(broker);
    await warren(scene, "send", scene.queue, "one", "--compress");
    await scene.send([deflateSync("two")], { contentEncoding: "deflate" });
    await scene.send([brotliCompressSync("three")], { contentEncoding: "br" });
    for (const contentEncoding of ["gzip", "zstd"]) await scene.send(["junk"], { contentEncoding });
    const worker = await scene.start(["--publish", scene.out], SHOW);
    expect(await scene.texts(scene.out, 3)).toEqual(["one", "two", "three"]);
    for (const encoding of ["gzip", "zstd"]) {
      const error = expect.stringContaining(`the ${encoding} body cannot be unpacked`);
      expect(await scene.deadLetter()).toMatchObject({ body: "junk", reason: "undecodable", error });
    }
    await worker.stop();
  });

  test("that grows too large for a tuple is dead-lettered, and the bolt goes on", async () => {
    const scene = await Scene.create(broker);
    // The second is within the limit until each byte is written as six.
    const bombs = [gzipSync(Buffer.alloc(20 << 20, "x")), gzipSync(Buffer.alloc(3 << 20))];
    await scene.send([...bombs, gzipSync("good")], { contentEncoding: "gzip" });
    const worker = await scene.start([...MULTILANG, "--emit", `default=${scene.out}`], BOLT);
    const error = "as a tuple, the body is larger than --max-output 16M";
    expect([await scene.deadLetter(), await scene.deadLetter()]).toMatchObject([{ error }, { error }]);
    expect(await scene.texts(scene.out, 1)).toEqual(['["good"]']);
    await worker.stop();
  });

  test("stays packed with --no-unpack", async () => {
    const scene = await Scene.create(broker);
    const packed = gzipSync("one");
    await scene.send([packed, packed], { contentEncoding: "gzip" });
    const { stdout } = await warren(scene, "consume", scene.queue, "-n", "1", "--json", "--no-unpack");
    expect(JSON.parse(stdout).bodyBase64).toBe(packed.toString("base64"));
    const worker = await scene.start(["--publish", scene.out, "--no-unpack"], SHOW);
    const [{ content }] = await scene.take(scene.out, 1);
    expect(content).toEqual(Buffer.concat([Buffer.from("gzip"), packed]));
    await worker.stop();
  });

  test("is printed unpacked by consume, and by send as a reply", async () => {
    const scene = await Scene.create(broker);
    await scene.send([gzipSync("one")], { contentEncoding: "gzip" });
    const printed = JSON.parse((await warren(scene, "consume", scene.queue, "-n", "1", "--json")).stdout);
    expect([printed.body, printed.properties.contentEncoding]).toEqual(["one", undefined]);
    const asking = warren(scene, "send", scene.queue, "x", "--request");
    const [{ properties }] = await scene.take(scene.queue, 1);
    const { replyTo, correlationId } = properties;
    broker.channel.sendToQueue(replyTo, gzipSync("two"), { correlationId, contentEncoding: "gzip" });
    expect((await asking).stdout).toBe("two\n");
  });
});

describe.concurrent("in a pipe", () => {
  test("consume acks nothing that was not read to its end, also in a named pipe", async () => {
    const scene = await Scene.create(broker);
    const bodies = ["long".padEnd(200_000, "x"), "next"];
    await scene.send(bodies);
    const consume = `warren consume ${scene.queue}`;
    const readAllButLast = "{ dd bs=1 count=1; head -c 199999; } >/dev/null 2>&1";
    await shell(scene, `${consume} | ${readAllButLast}`);
    await shell(scene, `mkfifo named; ${consume} >named & ${readAllButLast} <named; wait $!`);
    expect(await scene.texts(scene.queue, 2)).toEqual(bodies);
  });

  test("a JSON file that spans lines passes send, a handler, a bolt and consume with every digit", async () => {
    const [first, second] = [await Scene.create(broker), await Scene.create(broker)];
    const json = '{\n  "id": 1234567890123456789,\n  "price": 1.10\n}';
    first.write("order.json", `${json}\n`);
    const workers = await Promise.all([
      first.start(["--publish", second.queue, "--publish-type", "application/json"], ["cat"]),
      second.start([...MULTILANG, "--emit", `default=${second.out}`], BOLT),
    ]);
    const sends = `warren send ${first.out} <order.json; warren consume ${first.out} -n 1 | warren send ${first.queue} --compress`;
    expect(await shell(first, sends)).toBe("sent 1 message\nsent 1 message\n");
    const seen = await until(() => second.lines("seen")[0]);
    expect(seen).toContain(`"tuple":[${json.replaceAll("\n", " ")}]`);
    await Promise.all(workers.map((worker) => worker.stop()));
  });
});
