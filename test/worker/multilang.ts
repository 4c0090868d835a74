import { rmSync } from "node:fs";
import { connect, createServer, type Socket } from "node:net";
import { join } from "node:path";
import { setTimeout as sleep } from "node:timers/promises";
import { beforeAll, describe, expect, test } from "vitest";
import { run } from "../../src/dev/child.ts";
import { listen } from "../../src/support/listen.ts";
import { isRunning, until } from "../support/index.ts";
import {
  BOLT,
  type Broker,
  numbered,
  pathTo,
  pythonEnv,
  Scene,
  sharedBroker,
  untilAllDead,
} from "./harness.ts";

const SPOUT = [process.execPath, pathTo("handlers/spout.js")];
const MULTILANG = ["--protocol", "multilang"];
const MiB = 2 ** 20;

let broker: Broker;
beforeAll(async () => {
  broker = await sharedBroker();
});

const startBolt = (scene: Scene, ...args: string[]) =>
  scene.start([...MULTILANG, "--emit", `default=${scene.out}`, "--admin", "0", ...args], BOLT);
const firstValues = async (scene: Scene, count: number) =>
  (await scene.texts(scene.out, count)).map((text) => JSON.parse(text)[0]);

async function fullQueue(scene: Scene, maxLength: number) {
  await broker.channel.assertQueue(`${scene.queue}-full`, { maxLength, overflow: "reject-publish" });
  return `${scene.queue}-full`;
}

describe.concurrent("tuples", () => {
  test("a plain message is one value, and one that no tuple can hold is dead-lettered intact", async () => {
    const scene = await Scene.create(broker);
    await scene.send(["é🐇\nend\n", ""]);
    await scene.send(['\uFEFF{\r\n"n": 9007199254740993}'], { contentType: "application/json" });
    await scene.send([Buffer.from([0xff, 0])]);
    const worker = await startBolt(scene);
    expect((await firstValues(scene, 3)).slice(0, 2)).toEqual(["é🐇\nend\n", ""]);
    expect(JSON.parse(scene.lines("seen")[0])).toMatchObject({ comp: scene.queue, stream: "default" });
    expect(scene.lines("seen")[2]).toContain('"n": 9007199254740993}]');
    const content = Buffer.from([0xff, 0]);
    expect(await scene.deadLetter()).toMatchObject({ content, reason: "undecodable", attempts: 1 });
    await worker.stop();
  });

  test("an emit reaches the next bolt as the same tuple, digit for digit", async () => {
    const [first, second] = [await Scene.create(broker), await Scene.create(broker)];
    const tuple = '["a]\\"", -9223372036854775807, 1.0, {"tuple": [null]}]';
    await first.send([`raw ${tuple}`]);
    const workers = await Promise.all([
      first.start([...MULTILANG, "--name", "one", "--emit", `default=${second.queue}`], BOLT),
      startBolt(second),
    ]);
    await until(() => second.lines("seen")[0]);
    expect(second.lines("seen")[0]).toContain(`"comp":"one","stream":"default","task":1,"tuple":${tuple}}`);
    await Promise.all(workers.map((worker) => worker.stop()));
  });

  test("the handshake, logs, streams, direct emits and task ids are Storm's", async () => {
    const scene = await Scene.create(broker);
    await scene.send(["chatty"]);
    const worker = await startBolt(
      scene,
      "--emit",
      `side=${scene.out}`,
      "--conf",
      "size=5",
      "--conf",
      "db=a=b",
    );
    expect(await firstValues(scene, 4)).toEqual(["direct", "asked", 2, "chatty"]);
    expect(JSON.parse(scene.lines("handshake")[0])).toMatchObject({
      conf: { size: 5, db: "a=b" },
      context: { taskid: 1, "task->component": { 1: scene.queue, 2: scene.out } },
    });
    await worker.untilLogged({ level: "warn", msg: "a warning" });
    await worker.untilLogged({ level: "warn", stream: "nowhere" });
    expect(await worker.stop()).toBe(0);
    expect(worker.logged({ level: "error" })).toEqual([]);
  });

  test.for([
    ["anchored", "plain"],
    ["unanchored", "raw [1]"],
  ])("an input is not acked when its %s emit is refused", async ([, body]) => {
    const scene = await Scene.create(broker);
    await scene.send([body]);
    const worker = await startBolt(
      scene,
      "--emit",
      `default=${await fullQueue(scene, 0)}`,
      "--attempts",
      "1",
    );
    expect(await scene.deadLetter()).toMatchObject({ body, reason: "publish" });
    await worker.stop();
  });

  test.for([
    ["a batch on a tick", "batch", ["--tick", "200ms"]],
    ["for a bolt that never acks, with --auto-ack", "loose", ["--auto-ack"]],
  ] as const)("are acked %s", async ([, word, args]) => {
    const scene = await Scene.create(broker);
    await scene.send(numbered(word, 40));
    const worker = await startBolt(scene, ...args);
    await until(async () => (await worker.metric("messages_total", "handled")) === 40);
    expect(scene.lines("seen")).toHaveLength(40);
    await worker.stop();
  });

  test("emits wait in the bolt while the broker confirms none, and that time is not held against it", async () => {
    const scene = await Scene.create(broker);
    // A relay that can stall, since freezing the broker would stall the other tests.
    const sockets: Socket[] = [];
    const relay = createServer((client) => {
      const upstream = connect(broker.node.port, "127.0.0.1");
      for (const socket of [client, upstream]) socket.on("error", () => {});
      client.pipe(upstream).pipe(client);
      sockets.push(client);
    });
    const { port } = await listen(relay.unref(), { host: "127.0.0.1", port: 0 });
    // On a busy machine the stall would outlast the usual heartbeats, and the worker would connect again.
    const url = `${broker.node.url.replace(`:${broker.node.port}`, `:${port}`)}?heartbeat=600`;
    const worker = await startBolt(scene, "--url", url, "--timeout", "3s", "--attempts", "1");
    // A consumer asks the broker for suspects at its first delivery.
    await scene.send(["first"]);
    await until(async () => (await worker.metric("messages_total", "handled")) === 1);
    await scene.take(scene.out, 1);
    for (const socket of sockets) socket.pause();
    await scene.send(["burst"]);
    await until(() => scene.lines("emitted").length > 0);
    await sleep(3500);
    expect(scene.lines("emitted").length).toBeLessThan(50);
    for (const socket of sockets) socket.resume();
    await until(async () => (await worker.metric("messages_total", "handled")) === 2);
    expect(await scene.count(scene.out)).toBe(101);
    await worker.stop();
  });

  test("time spent behind other tuples is not held against one", async () => {
    const scene = await Scene.create(broker);
    await scene.send(numbered("slow", 9));
    const worker = await startBolt(scene, "--timeout", "3s");
    expect(await firstValues(scene, 9)).toEqual(numbered("slow", 9));
    expect(await worker.metric("restarts_total", "timeout")).toBe(0);
    await worker.stop();
  });
});

describe.concurrent("a bolt that misbehaves costs only the guilty message an attempt", () => {
  test.for([
    [
      "hangs, and stops reading stdin",
      "hang",
      "--timeout 2s",
      "timeout",
      "nor failed a tuple within --timeout 2s",
    ],
    ["spins", "spin", "--cpu 400ms", "cpu", "more CPU time than --cpu 400ms"],
    ["eats memory", "eat", "--memory 128M", "memory", "--memory 128M"],
    ["prints junk", "junk", "", "protocol", 'printed "debug: got here" on stdout'],
    ["emits NaN", "nan", "", "protocol", "JSON has no NaN"],
    ["writes an endless line", "endless", "", "protocol", "longer than --max-output 16M"],
    ["acks an unknown id", "stranger", "", "protocol", 'acked the id "12345", which is unknown'],
    ["exits 0 in mid-tuple", "quit", "", "exit", "exited with code 0 in the middle of a frame"],
    ["raises as pystorm does", "raise", "", "failed", 'failed the tuple: "ValueError: no good"'],
    ["W3: a grandchild writes acks", "forge", "", "protocol", "unknown or already settled"],
    ["W3: a grandchild writes into a frame", "splice", "", "protocol", "not JSON"],
  ])("%s", async ([, word, limit, cause, text]) => {
    const scene = await Scene.create(broker);
    // More than a pipe holds, so that a bolt that stops reading is noticed.
    const others = numbered("x".repeat(30_000), 7);
    await scene.send([others[0], word, ...others.slice(1)]);
    const worker = await startBolt(scene, "--attempts", "1", ...limit.split(" ").filter(Boolean));

    const dead = await scene.deadLetter();
    expect(dead).toMatchObject({ body: word, reason: cause, error: expect.stringContaining(text) });
    if (word === "hang") expect(dead.stderr).toBe("stuck in a lock\n");
    if (word === "raise") expect(dead.stderr).toContain("line 7");
    expect((await worker.untilLogged({ outcome: "dead-lettered", cause })).msg).toContain(text);
    // With one attempt each, a message that was charged for the crash would be dead.
    await until(async () => (await worker.metric("messages_total", "handled")) === others.length);
    expect(await firstValues(scene, others.length)).toEqual(others);
    await worker.stop();
    expect([await scene.count(), await scene.count(scene.dead)]).toEqual([0, 0]);
  });
});

test("W1: a grandchild writes 100 MB to stderr while 100 kB tuples fill stdin, and nobody reads the log", async () => {
  const scene = await Scene.create(broker);
  const worker = await startBolt(scene);
  worker.child.process.stdout.pause();
  const flood = async (count: number) => {
    await scene.send(Array(count).fill("flood ".padEnd(100_000, "x")));
    expect(await firstValues(scene, count)).toEqual(Array(count).fill(100_000));
    return worker.memoryBytes("VmHWM");
  };
  // Each tuple brings 1 MB of stderr. The first round brings the heap to its working size.
  const before = await flood(100);
  const after = await flood(100);
  expect(after - before).toBeLessThan(40 * MiB);

  await until(async () => (await worker.metric("messages_total", "handled")) === 200);
  expect(await worker.metric("restarts_total", "timeout")).toBe(0);
  worker.child.signal("SIGTERM");
  await until(() => !worker.child.running);
  expect([worker.child.process.exitCode, await scene.count()]).toEqual([0, 0]);
});

describe.concurrent("the pool", () => {
  test("does not start, or take a message, with a bolt that cannot", async () => {
    const scene = await Scene.create(broker);
    await scene.send(["untouched"]);
    scene.write("broken", "no database");
    expect(await scene.launch(MULTILANG, BOLT).refusal()).toMatch(
      /^1 .*did not start: it exited with code 1/,
    );
    expect(
      await scene.launch([...MULTILANG, "--heartbeat-timeout", "300ms"], ["sleep", "300"]).refusal(),
    ).toMatch(/^1 .*did not answer the handshake/);
    expect((await scene.take(scene.queue, 1))[0].fields.redelivered).toBe(false);
  });

  test("restarts with backoff, and charges no message while set-up fails", async () => {
    const scene = await Scene.create(broker);
    const worker = await startBolt(scene, "--attempts", "1");
    scene.write("broken", "no database");
    await scene.send(["segv", "innocent"]);
    await worker.untilLogged({ restartInMs: 400 });
    expect((await worker.get("/readyz")).status).toBe(503);
    rmSync(join(scene.dir, "broken"));
    expect(await firstValues(scene, 1)).toEqual(["innocent"]);
    expect(await scene.deadLetter()).toMatchObject({ body: "segv", reason: "signal" });
    expect(worker.logs.flatMap((line) => line.restartInMs ?? []).slice(0, 3)).toEqual([100, 200, 400]);
    await worker.stop();
  });

  test("replaces an idle bolt that stops answering heartbeats", async () => {
    const scene = await Scene.create(broker);
    const command = ["/bin/sh", "-c", 'echo $$ >>pids; exec "$@"', "sh", ...BOLT];
    const worker = await scene.start([...MULTILANG, "--heartbeat-timeout", "4s"], command);
    process.kill((await scene.pids(1))[0], "SIGSTOP");
    expect((await worker.untilLogged({ cause: "timeout" })).msg).toContain("did not answer a heartbeat");
    expect(isRunning((await scene.pids(2))[0])).toBe(false);
    await worker.stop();
  });

  test("leaves no descendant and loses no message when the worker is SIGKILLed", async () => {
    const scene = await Scene.create(broker);
    await scene.send(["family", "waiting"]);
    const worker = await startBolt(scene);
    const pids = await scene.pids(5);
    await worker.child.kill();
    await untilAllDead(pids);
    expect(await scene.texts(scene.queue, 2)).toEqual(["family", "waiting"]);
  });

  test("shares work among its processes, and finishes what they hold on SIGTERM", async () => {
    const scene = await Scene.create(broker);
    const worker = await startBolt(scene, "--concurrency", "2", "--max-pending", "2");
    await scene.send(numbered("gate", 10));
    await until(
      async () => scene.lines("seen").length === 2 && (await worker.metric("messages_in_hand")) === 4,
    );
    const stopped = worker.stop();
    await worker.untilLogged({ msg: "stopping" });
    scene.write("go", "");
    expect(await stopped).toBe(0);
    await until(async () => (await scene.count()) === 6 && (await scene.count(scene.out)) === 4);
  });
});

describe.concurrent("a spout", () => {
  test("hears ack or fail by the broker's confirm, with each id as it wrote it", async () => {
    const scene = await Scene.create(broker);
    const queue = await fullQueue(scene, 3);
    const ids = ["0", '"a"', "9007199254740993", '{"page":2}'];
    const worker = await scene.start([...MULTILANG, "--spout", "--max-pending", "1"], [...SPOUT, ...ids], {
      queue,
    });
    await until(() => scene.lines("told").length === 5);
    expect(await worker.stop()).toBe(0);
    expect(scene.lines("told")).toEqual([
      '{"command":"activate","id":""}',
      ...ids.map((id, index) => `{"command":"${index < 3 ? "ack" : "fail"}","id":${id}}`),
      '{"command":"deactivate","id":""}',
    ]);
    expect(await scene.texts(queue, 3)).toEqual(["[0]", '["a"]', "[9007199254740993]"]);
  });

  test("that hangs is reported and restarted", async () => {
    const scene = await Scene.create(broker);
    const worker = await scene.start([...MULTILANG, "--spout", "--timeout", "300ms"], [...SPOUT, "hang"]);
    expect((await worker.untilLogged({ cause: "timeout" })).msg).toContain('did not answer "next"');
    await until(() => scene.lines("told").length >= 2);
    await worker.stop();
  });
});

test("the word count is right with each bolt killed midway", async () => {
  const [sentences, words] = [await Scene.create(broker), await Scene.create(broker)];
  const env = await pythonEnv();
  const example = (file: string) => pathTo(`../../examples/worker/word-count/${file}`);
  // The first process is killed at a chosen line of its output, with work done that it has not acked.
  const once = '[ -e killed ] && exec "$@"; touch killed; "$@" | { sed -u "$0"; kill -KILL 0; }';
  const killedAt = (address: string, ...command: string[]) => [
    "/bin/sh",
    "-c",
    once,
    `${address}q`,
    ...command,
  ];
  const text = sentences.write("text", "The rabbit, the burrow\nand THE café.\n".repeat(200));
  const database = join(words.dir, "words.db");
  const args = [...MULTILANG, "--admin", "0"];

  const [spout, splitter, counter] = await Promise.all([
    sentences.start([...args, "--spout"], [example("lines.py"), text], { env }),
    sentences.start(
      [...args, "--emit", `default=${words.queue}`],
      killedAt('/:201:3"/', example("split.js")),
    ),
    words.start(args, killedAt("1001", example("count.py"), database), { env }),
  ]);

  await until(async () => (await splitter.metric("messages_total", "handled")) === 400);
  const emitted = await splitter.metric("emits_total", "confirmed");
  expect(emitted, "some words are emitted twice").toBeGreaterThan(1400);
  const counted = (outcome: string) => counter.metric("messages_total", outcome);
  await until(async () => (await counted("handled")) + (await counted("duplicate")) === emitted);
  const totals = await run([example("count.py"), database, "--totals"], { env: { ...process.env, ...env } });
  expect(totals).toBe("600 the\n200 and\n200 burrow\n200 café\n200 rabbit\n");
  for (const worker of [splitter, counter]) await worker.untilLogged({ cause: "signal" });
  await Promise.all([spout, splitter, counter].map((worker) => worker.stop()));
});
