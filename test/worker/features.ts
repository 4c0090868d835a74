import { gzipSync } from "node:zlib";
import { beforeAll, describe, expect, test } from "vitest";
import { ADMIN, CLI, runCli, until } from "../support/index.ts";
import { BOLT, type Broker, Scene, sh, sharedBroker } from "./harness.ts";

const TRACE = {
  traceparent: "00-4bf92f3577b34da6a3ce929d0e0e4736-00f067aa0ba902b7-01",
  tracestate: "shop=7",
  baggage: "tenant=a",
};

let broker: Broker;
beforeAll(async () => {
  broker = await sharedBroker();
});

const warren = (...args: string[]) => runCli(args, { env: { WARREN_URL: broker.node.url } });

describe.concurrent("what a handler publishes", () => {
  test.for([
    ["its stdout", (out: string) => ["--publish", out], ["cat"]],
    ["an emit", (out: string) => ["--protocol", "multilang", "--emit", `default=${out}`], BOLT],
  ] as const)("%s keeps the trace, and has the same id after a rerun", async ([, argsFor, command]) => {
    const scene = await Scene.create(broker);
    const outputOf = async (bodies: string[], ...args: string[]) => {
      await scene.send(bodies, { messageId: "order-7", headers: TRACE });
      const worker = await scene.start([...argsFor(scene.out), ...args], [...command]);
      const outputs = await scene.take(scene.out, bodies.length);
      await worker.stop();
      for (const { properties } of outputs) expect(properties.headers).toMatchObject(TRACE);
      return outputs.map(({ properties }) => properties.messageId);
    };
    const [created, paid] = await outputOf(["created", "paid"], "--dedup-by", "content");
    expect(paid, "another message under the same id has other output").not.toBe(created);
    expect(await outputOf(["created"], "--dedup-by", "content")).toEqual([created]);
    expect(new Set([created, ...(await outputOf(["created", "created"], "--no-dedup"))]).size).toBe(3);
    if (command === BOLT) expect(JSON.parse(scene.lines("seen")[0]).trace).toEqual(TRACE);
  });

  test("has a new id if a bolt's rerun emits something else", async () => {
    const scene = await Scene.create(broker);
    await scene.send(["vary"]);
    const args = ["--protocol", "multilang", "--emit", `default=${scene.out}`, "--dedup-by", "id"];
    const worker = await scene.start([...args, "--attempts", "2", "--retry-delay", "10ms"], BOLT);
    const ids = (await scene.take(scene.out, 4)).map(({ properties }) => properties.messageId);
    expect([ids[2] === ids[0], ids[3] === ids[1]]).toEqual([false, true]);
    await worker.stop();
  });

  test("with warren send stays in the trace too, also on a retry", async () => {
    const scene = await Scene.create(broker);
    await scene.send(["x"], { headers: TRACE });
    const script = `[ $WARREN_ATTEMPT = 2 ] && "${process.execPath}" "${CLI}" send ${scene.out} "$TRACEPARENT"`;
    const worker = await scene.start(
      ["--retry-delay", "10ms", "--env", `WARREN_URL=${broker.node.url}`],
      sh(script),
    );
    const [{ content, properties }] = await scene.take(scene.out, 1);
    expect([content.toString(), properties.headers]).toMatchObject([TRACE.traceparent, TRACE]);
    await worker.stop();
  });
});

describe.concurrent("the worker", () => {
  test.for([
    ["content", ["created", "paid", "last"]],
    ["id", ["created", "last"]],
  ] as const)("skips repeats with --dedup-by %s, and says so", async ([by, expected]) => {
    const scene = await Scene.create(broker);
    await scene.send(["created", "created", "paid"], { messageId: "order-7" });
    await scene.send(["last"]);
    const worker = await scene.start(["--publish", scene.out, "--dedup-by", by], ["cat"]);
    expect(await scene.texts(scene.out, expected.length)).toEqual(expected);
    await worker.untilLogged({ level: "info", outcome: "duplicate", messageId: "order-7" });
    await worker.stop();
  });

  test("keeps a key's order through retries with --ordered, while other keys go on", async () => {
    const scene = await Scene.create(broker);
    await scene.send(["a1", "a2"], { headers: { "x-warren-key": "a" } });
    await scene.send(["b1"], { headers: { "x-warren-key": "b" } });
    const script = "body=$(cat); [ $body != a1 ] || [ -e go -a $WARREN_ATTEMPT -gt 2 ] && printf $body";
    const args = ["--ordered", "--retry-delay", "10ms", "--attempts", "100", "--publish", scene.out];
    const worker = await scene.start(args, sh(script));
    expect(await scene.texts(scene.out, 1)).toEqual(["b1"]);
    scene.write("go", "");
    expect(await scene.texts(scene.out, 2)).toEqual(["a1", "a2"]);
    await worker.stop();
  });

  test("starts no more handlers than --rate allows", async () => {
    const scene = await Scene.create(broker);
    await scene.send(["a", "b", "c"]);
    const worker = await scene.start(
      ["--rate", "2/h", "--concurrency", "3", "--publish", scene.out],
      ["cat"],
    );
    await scene.take(scene.out, 2);
    await worker.stop();
    expect([await scene.texts(scene.queue, 1), await scene.count(scene.out)]).toEqual([["c"], 0]);
  });

  test("takes packed messages from an exchange, into a queue with arguments", async () => {
    const scene = await Scene.create(broker);
    const queue = `${scene.queue}-bound`;
    const args = [
      "--bind",
      `amq.topic=${queue}.*`,
      "--queue-arg",
      "x-max-length=5",
      "--unpack",
      "--publish",
      scene.out,
    ];
    const script = 'echo "$WARREN_EXCHANGE $WARREN_ROUTING_KEY $WARREN_CONTENT_ENCODING$(cat)"';
    const worker = await scene.start(args, sh(script), { queue });
    await broker.channel.assertQueue(queue, { maxLength: 5 });
    await warren("send", `${queue}.paid`, "hello", "--exchange", "amq.topic", "--compress");
    expect(await scene.texts(scene.out, 1)).toEqual([`amq.topic ${queue}.paid hello\n`]);
    await worker.stop();

    const absent = `${scene.queue}-absent`;
    expect(await scene.launch(["--no-declare"], ["cat"], { queue: absent }).refusal()).toMatch(
      /^1 .*-absent/,
    );
    expect((await warren("send", absent, "x", "--no-declare")).code).toBe(1);
  });

  test("answers requests with --reply, and a failure too", async () => {
    const scene = await Scene.create(broker);
    const worker = await scene.start(["--reply"], ["grep", "ping"]);
    expect(await warren("send", scene.queue, "pong", "--request")).toMatchObject({
      code: 1,
      stderr: expect.stringContaining("the handler exited with code 1"),
    });
    expect(await warren("send", scene.queue, "ping", "--request")).toEqual({
      code: 0,
      stdout: "ping\n",
      stderr: "",
    });
    await worker.stop();
  });
});

describe.concurrent("the commands", () => {
  test("consume names what it skips, skips nothing with --no-dedup, and unpacks", async () => {
    const scene = await Scene.create(broker);
    const bodies = ["created", "created", "paid"].map((text) => gzipSync(text));
    const consume = async (...args: string[]) => {
      await scene.send(bodies, { messageId: "order-7", contentEncoding: "gzip" });
      return warren("consume", scene.queue, "--unpack", ...args);
    };
    expect(await consume("-n", "2", "--dedup-by", "content")).toMatchObject({
      stdout: "created\npaid\n",
      stderr: "skipped a repeat of order-7; --no-dedup prints repeats\n",
    });
    expect(await consume("-n", "3", "--no-dedup")).toMatchObject({
      stdout: "created\ncreated\npaid\n",
      stderr: "",
    });
    const both = await warren("consume", scene.queue, "--no-dedup", "--dedup-by", "id");
    expect(both.stderr).toMatch(/--dedup-by.*cannot be used with.*--no-dedup/);
  });

  test("dead lists dead letters without taking them, and replay chooses by id or reason", async () => {
    const scene = await Scene.create(broker);
    for (const [messageId, body] of Object.entries({
      a: "exit 1",
      b: "kill -9 $$",
      c: "echo why >&2\texit\nexit 2",
    })) {
      await scene.send([body], { messageId });
    }
    const worker = await scene.start(["--attempts", "1"], ["sh"]);
    await until(async () => (await scene.count(scene.dead)) === 3);
    await worker.stop();

    const rows = (await warren("dead", scene.queue)).stdout
      .trimEnd()
      .split("\n")
      .map((line) => line.split("\t"));
    expect(rows.map(([id, , reason, ...rest]) => [id, reason, rest.length])).toEqual([
      ["a", "exit", 3],
      ["b", "signal", 3],
      ["c", "exit", 3],
    ]);
    expect(JSON.parse((await warren("dead", scene.queue, "--json", "--id", "c")).stdout)).toMatchObject({
      messageId: "c",
      attempts: 1,
      stderr: "why exit\n",
      body: "echo why >&2\texit\nexit 2",
    });
    expect((await warren("replay", scene.queue, "--id", "z")).code).toBe(1);
    await warren("replay", scene.queue, "--reason", "signal");
    await warren("replay", scene.queue, "--id", "a");
    expect(await scene.texts(scene.queue, 2)).toEqual(["kill -9 $$", "exit 1"]);
    await until(async () => (await scene.count(scene.dead)) === 1);
  });

  test("take the password from a file or a command, and never show it", async () => {
    const scene = await Scene.create(broker);
    const url = broker.node.url.replace(`:${ADMIN.password}@`, "@");
    const send = (...args: string[]) => warren("send", scene.queue, "x", "--url", url, ...args);
    const file = scene.write("password", `\uFEFF${ADMIN.password}\r\n\r\n`);
    expect((await send("--password-file", file)).code).toBe(0);
    expect((await send("--password-command", `cat ${file}`)).code).toBe(0);
    for (const [args, error] of [
      [["--password-file", `${file}.absent`], /no such file/],
      [["--password-command", "echo hunter2; echo hunter2"], /must be one line, and has 2/],
      [["--password-command", "echo hunter2; echo locked >&2; exit 3"], /exited with code 3: locked/],
    ] as const) {
      const { code, stderr } = await send(...args);
      expect([code, stderr]).toEqual([1, expect.stringMatching(error)]);
      expect(stderr).not.toContain("hunter2");
    }
  });
});
