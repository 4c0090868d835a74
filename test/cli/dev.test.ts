import { readFileSync, writeFileSync } from "node:fs";
import { createServer } from "node:net";
import { join } from "node:path";
import { connect } from "amqplib";
import { expect, onTestFinished, test } from "vitest";
import { Child } from "../../src/dev/child.ts";
import { listen } from "../../src/support/listen.ts";
import { CLI, onCleanup, processesMentioning, runCli, tempDir, until } from "../support/index.ts";

const devArgs = (dir: string) => ["dev", "--nodes", "2", "--listen", "0", "--admin", "0", "--dir", dir];

async function startDev(dir: string) {
  const child = new Child([process.execPath, CLI, ...devArgs(dir)]);
  onCleanup(() => child.kill());
  await until(() => !child.running || child.output.includes("Stop with Ctrl-C"), { timeoutMs: 150_000 });
  expect(child.output).toContain("Warren is ready at amqp://");
  return {
    child,
    url: /amqp:\/\/\S+/.exec(child.output)![0],
    nodesUrl: `${/dashboard: +(\S+)/.exec(child.output)![1]}api/nodes`,
    homePid: Number(/kill -9 (\d+)/.exec(child.output)![1]),
    nodeAddresses: child.output.match(/^ {2}node \w +\S+ +\S+/gm),
  };
}

test("warren dev keeps its data and ports between runs, and leaves no process behind", async () => {
  const dir = tempDir();
  const first = await startDev(dir);
  const nodes = await (await fetch(first.nodesUrl)).json();
  expect(nodes).toMatchObject([
    { name: "a", state: "up" },
    { name: "b", state: "up" },
  ]);
  const publisher = await connect(first.url);
  const channel = await publisher.createConfirmChannel();
  await channel.assertQueue("kept");
  channel.sendToQueue("kept", Buffer.from("hello"), { persistent: true });
  await channel.waitForConfirms();
  await publisher.close();

  const rival = await runCli(devArgs(dir));
  expect(rival.stderr).toContain(`warren dev is already running on ${dir}`);
  expect(rival.code).toBe(1);

  expect(processesMentioning(dir)).toEqual(expect.arrayContaining(["beam.smp", "epmd"]));
  first.child.signal("SIGINT");
  expect(await first.child.exited).toEqual({ code: 0, signal: null });
  expect(readFileSync(join(dir, "a", "rabbit.log"), "utf8")).toContain("SIGTERM received");
  await until(() => processesMentioning(dir).length === 0);

  const second = await startDev(dir);
  // Another test may have been given one of the ports in between.
  if (!second.child.output.includes("has taken a port"))
    expect(second.nodeAddresses).toEqual(first.nodeAddresses);
  const consumer = await connect(second.url);
  const message = await (await consumer.createChannel()).get("kept", { noAck: true });
  expect(message && message.content.toString()).toBe("hello");
  await consumer.close();

  process.kill(second.homePid, "SIGKILL");
  await until(() => second.child.output.includes("is running again"));

  await second.child.kill();
  await until(() => processesMentioning(dir).length === 0);
}, 400_000);

test("a port in use is refused before any node starts", async () => {
  const server = createServer();
  onTestFinished(() => void server.close());
  const { port } = await listen(server, { host: "127.0.0.1", port: 0 });
  expect(await runCli([...devArgs(tempDir()), "--listen", String(port)])).toEqual({
    code: 1,
    stdout: "",
    stderr: `error: cannot listen on 127.0.0.1:${port}: the port is already in use; choose another with --listen\n`,
  });
});

test("K4: a folder written by a newer Warren is left alone", async () => {
  const dir = tempDir();
  writeFileSync(join(dir, "dev.json"), '{"version":2}');
  const { code, stderr } = await runCli(devArgs(dir));
  expect(stderr).toContain("was written by a newer Warren");
  expect(code).toBe(1);
  expect(readFileSync(join(dir, "dev.json"), "utf8")).toBe('{"version":2}');
});
