import { beforeAll, describe, expect, test } from "vitest";
import { until } from "../support/index.ts";
import { type Broker, pathTo, pythonEnv, Scene, startBroker } from "./harness.ts";

const BOLT = [process.execPath, pathTo("handlers/bolt.js")];
const sh = (script: string) => ["/bin/sh", "-c", script];
const numbered = (prefix: string, count: number) => Array.from({ length: count }, (_, i) => `${prefix} ${i}`);

let broker: Broker;
beforeAll(async () => {
  broker = await startBroker();
});

async function expectAsItWas(scene: Scene, bodies: string[]) {
  const messages = await scene.take(scene.queue, bodies.length);
  expect(messages.map(({ content }) => content.toString())).toEqual(bodies);
  expect(messages.filter(({ properties }) => properties.headers?.["x-warren-attempts"])).toEqual([]);
  expect([await scene.count(), await scene.count(scene.dead)]).toEqual([0, 0]);
}

describe.concurrent("a handler that has never succeeded stops the worker, and the queue is as it was", () => {
  test("a script with a mistake in it", async () => {
    const scene = await Scene.create(broker);
    const bodies = numbered("order", 3);
    await scene.send(bodies, { messageId: undefined });
    scene.write("typo.py", "import jsno\n");
    const worker = scene.launch([], ["python3", "typo.py"], { env: await pythonEnv() });
    expect(await worker.refusal()).toMatch(
      /^1 error: the handler has never succeeded, and 3 messages .*exited with code 1.*No module named 'jsno'/,
    );
    await expectAsItWas(scene, bodies);
  });

  test.for([
    ["more messages than it tries", 300, "--attempts 1 --concurrency 4", sh("exit 3"), "code 3"],
    ["one that hangs", 2, "--attempts 1 --timeout 50ms", ["sleep", "300"], "--timeout 50ms"],
    ["a bolt that fails every tuple", 3, "--attempts 1 --protocol multilang", BOLT, "no good"],
  ] as const)("%s", async ([, count, args, command, reason]) => {
    const scene = await Scene.create(broker);
    const bodies = numbered("raise", count);
    await scene.send(bodies);
    expect(await scene.launch(args.split(" "), [...command]).refusal()).toMatch(new RegExp(`^1 .*${reason}`));
    await expectAsItWas(scene, bodies);
  });

  test("a bolt that never acks, as Storm's splitsentence.rb, runs once and is told of --auto-ack", async () => {
    const scene = await Scene.create(broker);
    await scene.send(["loose"]);
    const args = ["--protocol", "multilang", "--emit", `default=${scene.out}`, "--timeout", "3s"];
    expect(await scene.launch(args, BOLT).refusal()).toMatch(/^1 .*never acks needs --auto-ack/);
    expect(await scene.count(scene.out)).toBe(1);
    await expectAsItWas(scene, ["loose"]);
  });

  test("messages that come one by one cost only the first", async () => {
    const scene = await Scene.create(broker);
    const worker = await scene.start(["--attempts", "1"], ["false"]);
    await scene.send(["first"]);
    expect(await scene.deadLetter()).toMatchObject({ body: "first" });
    await scene.send(["second"]);
    expect(await worker.refusal()).toMatch(/^1 .*2 messages have failed alike/);
    await expectAsItWas(scene, ["second"]);
  });
});

describe.concurrent("a good handler is not stopped by", () => {
  const QUICK = ["--attempts", "2", "--retry-delay", "10ms"];

  test.for([
    ["one bad message, with no id", 1, 0],
    ["many bad messages ahead of a good one", 40, 1],
  ] as const)("%s", async ([, bad, good]) => {
    const scene = await Scene.create(broker);
    await scene.send([...numbered("bad", bad), ...numbered("good", good)], { messageId: undefined });
    const worker = await scene.start(
      [...QUICK, "--publish", scene.out],
      sh("tee -a runs | grep good; s=$?; echo >>runs; exit $s"),
    );
    const dead = await scene.take(scene.dead, bad);
    expect(dead.map(({ properties }) => properties.headers!["x-warren-attempts"])).toEqual(
      Array(bad).fill(2),
    );
    expect(await scene.texts(scene.out, good)).toHaveLength(good);
    expect(scene.lines("runs")).toHaveLength(2 * bad + good);
    expect(await worker.stop()).toBe(0);
  });

  test("a fault that passes by the next attempt", async () => {
    const scene = await Scene.create(broker);
    await scene.send(["a", "b", "c"]);
    const worker = await scene.start(
      [...QUICK, "--publish", scene.out],
      sh("[ $WARREN_ATTEMPT = 2 ] && cat"),
    );
    expect((await scene.texts(scene.out, 3)).sort()).toEqual(["a", "b", "c"]);
    expect(await worker.stop()).toBe(0);
  });

  test.for([
    ["failures after its first success", [], ["0", "1", "1"]],
    ["failures that differ", [], ["1", "2"]],
    ["any failures, with --keep-going", ["--keep-going"], ["1", "1"]],
  ] as const)("%s", async ([, args, codes]) => {
    const scene = await Scene.create(broker);
    await scene.send([...codes]);
    const worker = await scene.start([...QUICK, ...args], sh("exit $(cat)"));
    await until(async () => (await scene.count(scene.dead)) === 2);
    expect(await worker.stop()).toBe(0);
  });
});
