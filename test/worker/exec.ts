import { createHash, randomBytes } from "node:crypto";
import { chmodSync, existsSync, mkdirSync, readdirSync, renameSync, rmSync } from "node:fs";
import { join } from "node:path";
import { beforeAll, describe, expect, test } from "vitest";
import { startRedis } from "../../src/dev/redis.ts";
import { ADMIN, isRunning, onCleanup, runCli, until } from "../support/index.ts";
import { type Broker, pathTo, pythonEnv, Scene, sh, sharedBroker, untilAllDead } from "./harness.ts";

const FAMILY = pathTo("handlers/family.sh");
const MiB = 2 ** 20;

let broker: Broker;
beforeAll(async () => {
  broker = await sharedBroker();
});

describe.concurrent("a message", () => {
  test("reaches the handler as bytes and metadata, never as shell text", async () => {
    const scene = await Scene.create(broker);
    const body = Buffer.concat([Buffer.from("$(touch ran)\0"), randomBytes(3 * MiB)]);
    const headers = { "x-warren-key": "k", count: 3, blob: Buffer.from([255]) };
    await scene.send([body], { messageId: "`touch ran`; é", correlationId: "a\0b", headers });
    const script = `cat <&3 >meta; env | grep ^WARREN_ >vars; echo note >/dev/stderr; cat /dev/stdin >/dev/stdout`;
    const worker = await scene.start(["--publish", scene.out], sh(script));

    const [output] = await scene.take(scene.out, 1);
    expect(output.content.equals(body)).toBe(true);
    expect(output.properties).toMatchObject({
      contentType: "application/octet-stream",
      correlationId: "a\0b",
      headers: { "x-warren-key": "k" },
    });
    expect(JSON.parse(scene.lines("meta")[0])).toMatchObject({
      queue: scene.queue,
      attempt: 1,
      key: "k",
      headers: { count: 3, blob: { base64: "/w==" } },
      properties: { correlationId: "a\0b" },
    });
    expect(scene.lines("vars")).toEqual(
      expect.arrayContaining(["WARREN_MESSAGE_ID=`touch ran`; é", "WARREN_ATTEMPT=1", "WARREN_KEY=k"]),
    );
    expect(existsSync(join(scene.dir, "ran"))).toBe(false);
    await worker.untilLogged({ msg: "note", stream: "stderr", messageId: "`touch ran`; é" });
    expect(await worker.stop()).toBe(0);
    expect(await scene.count()).toBe(0);
  });

  test("is acked by 0, dead-lettered by 65 and retried by anything else, and a duplicate is skipped", async () => {
    const scene = await Scene.create(broker);
    const script = `read code; echo "$code $WARREN_ATTEMPT" >>runs; echo "why $code" >&2; exit $code`;
    const worker = await scene.start(
      ["--attempts", "3", "--retry-delay", "10ms", "--admin", "0", "--dedup-by", "id"],
      sh(script),
    );
    await scene.send(["0", "0"], { messageId: "twice" });
    await scene.send(["65"]);
    expect(await scene.deadLetter()).toMatchObject({ body: "65", attempts: 1, stderr: "why 65\n" });
    await scene.send(["1"]);
    expect(await scene.deadLetter()).toMatchObject({
      attempts: 3,
      reason: "exit",
      error: "the handler exited with code 1",
    });
    expect(scene.lines("runs")).toEqual(["0 1", "65 1", "1 1", "1 2", "1 3"]);
    await until(async () => (await worker.metric("messages_total", "dead-lettered")) === 2);
    await until(async () => (await worker.metric("messages_total", "duplicate")) === 1);
    expect(await worker.metric("failures_total", '"exit"')).toBe(4);
    expect([(await worker.get("/healthz")).status, (await worker.get("/readyz")).status]).toEqual([200, 200]);
    await worker.stop();
  });

  test("publishes its output whatever key and correlation id another client gave the input", async () => {
    const scene = await Scene.create(broker);
    await scene.send(["x"], { correlationId: "", headers: { "x-warren-key": "k".repeat(2000) } });
    const worker = await scene.start(["--publish", scene.out, "--attempts", "1"], ["cat"]);
    expect(await scene.texts(scene.out, 1)).toEqual(["x"]);
    await worker.stop();
  });

  test("is not acked when its output is refused", async () => {
    const scene = await Scene.create(broker);
    const full = `${scene.queue}-full`;
    await broker.channel.assertQueue(full, { maxLength: 0, overflow: "reject-publish" });
    await scene.send(["x"]);
    const worker = await scene.start(["--publish", full, "--attempts", "1"], ["cat"]);
    expect(await scene.deadLetter()).toMatchObject({ body: "x", reason: "publish" });
    await worker.stop();
  });
});

describe.concurrent("a handler that misbehaves is reported, and the others go on", () => {
  const eat = (megabytes: number) =>
    `'${process.execPath}' -e 'globalThis.kept = Buffer.alloc(${megabytes} << 20, 1); setTimeout(() => {}, 6e4)'`;
  test.for([
    ["hangs and never reads stdin", "sleep 300", "--timeout 2s", "timeout", "ran longer than --timeout 2s"],
    ["spins in a child", "sh -c 'while :; do :; done'; :", "--cpu 300ms", "cpu", "than --cpu 300ms"],
    ["asks for too much memory", eat(900), "--memory 128M", "memory", "ran out of memory (--memory 128M)"],
    ["eats memory in children", `${eat(80)} & ${eat(80)}`, "--memory 128M", "memory", "than --memory 128M"],
    ["prints without end", "cat /dev/zero", "--max-output 1M", "output", "more than --max-output 1M"],
    ["logs an endless line", "cat /dev/zero >&2", "--timeout 2s", "timeout", "--timeout 2s"],
    ["crashes", "ulimit -c 0; kill -SEGV $$", "--timeout 30s", "signal", "was killed by SIGSEGV"],
    ["opens too many files", `paste${" /dev/null".repeat(40)}`, "--open-files 32", "exit", "with code 1"],
  ])("%s", async ([, script, limit, cause, text]) => {
    const scene = await Scene.create(broker);
    await scene.send(["x".repeat(MiB)], { messageId: "bad" });
    await scene.send(["a", "b"]);
    const handler = `case $WARREN_MESSAGE_ID in bad) ${script};; *) cat;; esac`;
    const worker = await scene.start(
      [...limit.split(" "), "--attempts", "1", "--publish", scene.out],
      sh(handler),
    );

    expect(await scene.deadLetter()).toMatchObject({ reason: cause, error: expect.stringContaining(text) });
    expect((await worker.untilLogged({ messageId: "bad", outcome: "dead-lettered", cause })).msg).toContain(
      text,
    );
    expect(await scene.texts(scene.out, 2)).toEqual(["a", "b"]);
    expect(Math.max(...worker.logs.map(({ msg }) => msg.length))).toBeLessThanOrEqual(4096);
    expect(worker.memoryBytes("VmHWM")).toBeLessThan(200 * MiB);
    await worker.stop();
  });
});

describe.concurrent("descendants", () => {
  test("W2: a stuck handler is killed with all of them, reported, and its message retried", async () => {
    const scene = await Scene.create(broker);
    await scene.send(["kept"]);
    const script = `[ $WARREN_ATTEMPT = 2 ] && exec cat; echo $$ >>pids; "${FAMILY}"; sleep 300`;
    const worker = await scene.start(
      ["--timeout", "3s", "--retry-delay", "10ms", "--publish", scene.out],
      sh(script),
    );
    const pids = await scene.pids(6);
    await worker.untilLogged({ cause: "timeout", outcome: "retried" });
    await untilAllDead(pids);
    expect(await scene.texts(scene.out, 1)).toEqual(["kept"]);
    await worker.stop();
  });

  test("W2: the default timeout is 30 s", async () => {
    const worker = await (await Scene.create(broker)).start([], ["true"]);
    expect(worker.logged({ msg: "started" })[0].timeoutMs).toBe(30_000);
    await worker.stop();
  });

  test("die when the worker is SIGKILLed, and the message is handled by the next worker", async () => {
    const scene = await Scene.create(broker);
    const TMPDIR = join(scene.dir, "tmp");
    mkdirSync(TMPDIR);
    await scene.send(["kept"]);
    const worker = await scene.start([], sh(`echo $$ >>pids; "${FAMILY}"; sleep 300`), { env: { TMPDIR } });
    const pids = await scene.pids(6);
    expect(pids.every(isRunning)).toBe(true);
    await worker.child.kill();
    await untilAllDead(pids);
    await until(() => readdirSync(TMPDIR).length === 0);
    const next = await scene.start(["--publish", scene.out], sh("cat; echo $WARREN_ATTEMPT"));
    expect(await scene.texts(scene.out, 1)).toEqual(["kept1\n"]);
    await next.stop();
  });

  test("die after a success too, also one that let go of the pipes, while another handler's live", async () => {
    const scene = await Scene.create(broker);
    const wait = (count: number) => `until [ $(cat pids | wc -l) = ${count} ]; do sleep 0.05; done`;
    const script = `"${FAMILY}" >/dev/null 2>&1; [ $(cat) = stay ] && sleep 300; ${wait(10)}`;
    const worker = await scene.start(["--concurrency", "2", "--grace", "1ms"], sh(script));
    await scene.send(["stay"]);
    const staying = await scene.pids(5);
    await scene.send(["go"]);
    await untilAllDead((await scene.pids(10)).slice(5));
    expect(staying.every(isRunning)).toBe(true);
    await worker.stop();
    await untilAllDead(staying);
  });

  test("W3: one that writes after its handler has ended reaches no other message's output", async () => {
    const scene = await Scene.create(broker);
    const bodies = Array.from({ length: 20 }, (_, index) => `message ${index}`);
    await scene.send(["stray", ...bodies]);
    // With no session, mark or parent to give it away, this one escapes. It holds the first message's pipes.
    const stray = `trap "" PIPE; echo $$ >>pids; until [ -e go ]; do sleep 0.02; done; for i in $(seq 100); do echo junk; sleep 0.01; done`;
    const script = `body=$(cat)
      if [ "$body" = stray ]; then (setsid env -i sh -c '${stray}' &); until [ -e pids ]; do sleep 0.02; done; exit 65
      else touch go; sleep 0.02; printf %s "$body"; fi`;
    const worker = await scene.start(["--publish", scene.out], sh(script));
    expect(await scene.texts(scene.out, bodies.length)).toEqual(bodies);
    await untilAllDead(await scene.pids(1));
    await worker.stop();
  });
});

describe.concurrent("the worker", () => {
  test("refuses a command that cannot run, before it takes a message", async () => {
    const scene = await Scene.create(broker);
    await scene.send(["untouched"]);
    scene.write("plain", "#!/bin/sh\n", 0o644);
    scene.write("windows", "#!/bin/sh\r\ntrue\r\n");
    scene.write("orphan", "#!/usr/bin/env no-such-interpreter\n");
    const env = await pythonEnv();
    for (const [args, command, expected] of [
      [[], "no-such-command", /^1 error: cannot run "no-such-command": it is not on the PATH$/],
      [["--memory", "64M"], "./missing", /^1 .*no such file/],
      [["--protocol", "multilang"], "./plain", /^1 .*plain is not executable/],
      [[], scene.dir, /^1 .*is not a file/],
      [[], "windows", /^1 .*write \.\/windows/],
      [[], "./windows", /^1 .*Windows line endings/],
      [[], "./orphan", /^1 .*no-such-interpreter, the interpreter of/],
      [[], "python3 typo.py", /^1 error: cannot run python3 typo.py: there is no file \/.*typo.py$/],
      [[], "bash windows", /^1 .*Windows line endings, which a shell misreads; convert it with dos2unix$/],
      [["--user", "no-such-user"], "true", /^1 .*there is no user/],
      [["--emit", "default=x"], "true", /^1 .*--emit needs --protocol multilang/],
      [["--timeout", "30"], "true", /^1 .*such as/],
    ] as const) {
      expect(await scene.launch([...args], command.split(" "), { env }).refusal()).toMatch(expected);
    }
    expect((await scene.take(scene.queue, 1))[0].fields.redelivered).toBe(false);
  });

  test("spends no attempt while the command is missing, and outlives its temporary folder", async () => {
    const scene = await Scene.create(broker);
    const TMPDIR = join(scene.dir, "tmp");
    mkdirSync(TMPDIR);
    const path = scene.write("handler", "#!/bin/sh\ncat\n");
    const args = ["--attempts", "1", "--open-files", "64", "--publish", scene.out];
    const worker = await scene.start(args, [path], { env: { TMPDIR } });
    renameSync(path, `${path}.away`);
    await scene.send(["kept"]);
    await worker.untilLogged({ cause: "start", outcome: "requeued" });
    rmSync(join(TMPDIR, readdirSync(TMPDIR)[0]), { recursive: true });
    renameSync(`${path}.away`, path);
    expect(await scene.texts(scene.out, 1)).toEqual(["kept"]);
    await worker.stop();
  });

  test("neither acks nor charges a message while a deploy has spoiled or removed the script", async () => {
    const scene = await Scene.create(broker);
    const script = "set -e\ngrep good\ntrue";
    const path = scene.write("h.sh", script);
    const worker = await scene.start(["--attempts", "1", "--publish", scene.out], ["bash", "h.sh"]);
    const excused = (text: string) =>
      until(() => worker.logged({ cause: "start" }).some(({ msg }) => msg.includes(text)));
    scene.write("h.sh", script.replaceAll("\n", "\r\n"));
    await scene.send(["good"]);
    await excused("Windows line endings");
    rmSync(path);
    await excused("there is no file");
    renameSync(scene.write("new", script), path);
    expect(await scene.texts(scene.out, 1)).toEqual(["good\n"]);
    await worker.stop();
  });

  test("finishes running handlers on SIGTERM, and leaves the rest in the queue", async () => {
    const scene = await Scene.create(broker);
    await scene.send(["first", "second", "third"]);
    const script = "echo $$ >>pids; until [ -e go ]; do sleep 0.02; done; cat";
    const worker = await scene.start(["--publish", scene.out, "--admin", "0"], sh(script));
    await scene.pids(1);
    const stopped = worker.stop();
    await until(async () => (await worker.get("/readyz")).status === 503);
    scene.write("go", "");
    expect(await stopped).toBe(0);
    expect(await scene.texts(scene.out, 1)).toEqual(["first"]);
    expect(await scene.texts(scene.queue, 2)).toEqual(["second", "third"]);
  });

  test("keeps its passwords from handlers", async () => {
    const scene = await Scene.create(broker);
    await scene.send(["x"]);
    const { url } = broker.node;
    const env = { WARREN_URL: url, AMQP_URL: url, RABBIT_PASSWORD: ADMIN.password, PLAIN: "kept" };
    const args = ["--url", url, "--publish", scene.out, "--env", "GIVEN=a=b"];
    const worker = await scene.start(args, sh("env; cat /proc/$PPID/cmdline"), { env });
    const [seen] = await scene.texts(scene.out, 1);
    expect(seen).toMatch(/^PLAIN=kept$/m);
    expect(seen).toMatch(/^GIVEN=a=b$/m);
    expect(seen).not.toMatch(/amqp:|RABBIT_PASSWORD/);
    await worker.stop();
    expect(JSON.stringify(worker.logs)).not.toContain(url);
  });

  test.for(["--redis", "--sentinel"])(
    "knows a duplicate from another worker's run, with %s",
    async (flag) => {
      const scene = await Scene.create(broker);
      const password = "p@ss word";
      const redis = await startRedis({ dir: join(scene.dir, "redis"), password });
      onCleanup(() => redis.close());
      let args = ["--redis", redis.url];
      if (flag === "--sentinel") {
        const extraConfig = `sentinel monitor main 127.0.0.1 ${redis.port} 1\nsentinel auth-pass main "${password}"`;
        const sentinel = await startRedis({ dir: join(scene.dir, "sentinel"), sentinel: true, extraConfig });
        onCleanup(() => sentinel.close());
        args = ["--sentinel", `127.0.0.1:${sentinel.port}`, "--sentinel-master", "main"];
      }
      const env = { WARREN_REDIS_PASSWORD: password, CACHE_URL: redis.url, CACHE_PASSWORD: password };
      for (const outcome of ["handled", "duplicate"]) {
        await runCli(["send", scene.queue, "x", "--id", "once", "--url", scene.url]);
        const worker = await scene.start([...args, "--log-level", "debug"], sh("env >>seen"), { env });
        await worker.untilLogged({ outcome });
        await worker.stop();
      }
      expect(scene.lines("seen").filter((line) => line === "WARREN_ATTEMPT=1")).toHaveLength(1);
      expect(scene.lines("seen").join()).not.toMatch(/REDIS_PASSWORD|CACHE_URL|CACHE_PASSWORD/);
    },
  );

  test("runs handlers as another user if it is root, and says so if it is not", async () => {
    const scene = await Scene.create(broker);
    const args = ["--user", "nobody", "--group", "12345", "--publish", scene.out];
    if (process.getuid!() !== 0) {
      return expect(await scene.launch(args, ["true"]).refusal()).toMatch(/only a worker that runs as root/);
    }
    const secret = scene.write("private", "#!/bin/sh\n", 0o700);
    chmodSync(scene.dir, 0o755);
    expect(await scene.launch(args, [secret]).refusal()).toMatch(/may not execute it/);
    await scene.send(["body"]);
    const script = "echo $(id -un) $(id -G) $USER $(cat /dev/stdin) >/dev/stdout && echo >/dev/stderr";
    const worker = await scene.start(args, sh(script));
    expect(await scene.texts(scene.out, 1)).toEqual(["nobody 12345 nobody body\n"]);
    await worker.stop();
  });

  test("leaks no descriptor over many messages", async () => {
    const scene = await Scene.create(broker);
    const worker = await scene.start(["--concurrency", "4", "--publish", scene.out], ["cat"]);
    const before = worker.openFiles();
    const bodies = Array.from({ length: 200 }, (_, index) => String(index));
    await scene.send(bodies);
    expect((await scene.texts(scene.out, 200)).sort()).toEqual(bodies.toSorted());
    expect(worker.openFiles()).toBeLessThan(before + 5);
    await worker.stop();
  });
});

describe.concurrent("the example", () => {
  const order = '{"items":[{"cents":250,"quantity":3}]}';
  test.for([
    ["shout.sh", "psst", "PSST"],
    ["invoice.py", order, '{"order": "m1", "cents": 750}'],
    ["checksum.js", "abc", createHash("sha256").update("abc").digest("hex")],
  ])("%s", async ([file, body, expected]) => {
    const scene = await Scene.create(broker);
    await scene.send([body], { messageId: "m1" });
    const env = file.endsWith(".py") ? await pythonEnv() : {};
    const worker = await scene.start(["--publish", scene.out], [pathTo(`../../examples/worker/${file}`)], {
      env,
    });
    expect(await scene.texts(scene.out, 1)).toEqual([expected]);
    await worker.stop();
  });
});
