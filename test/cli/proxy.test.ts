import { once } from "node:events";
import { writeFileSync } from "node:fs";
import { createServer } from "node:net";
import { join } from "node:path";
import { connect } from "amqplib";
import { beforeAll, describe, expect, onTestFinished, test } from "vitest";
import { stringify } from "yaml";
import { listen } from "../../src/support/listen.ts";
import {
  ADMIN,
  nodeEntry,
  type Rabbit,
  reservePort,
  runCli,
  startNode,
  startWarren,
  tempDir,
  until,
} from "../support/index.ts";

let node: Rabbit;
beforeAll(async () => {
  node = await startNode();
});

function configFile(config: object) {
  const file = join(tempDir(), "warren.yaml");
  writeFileSync(file, stringify({ listen: 0, admin: 0, nodes: [nodeEntry(node)], ...config }));
  return file;
}

async function roundTrip(url: string) {
  const connection = await connect(url);
  const channel = await connection.createConfirmChannel();
  const { queue } = await channel.assertQueue("", { exclusive: true });
  channel.sendToQueue(queue, Buffer.from("hello"));
  await channel.waitForConfirms();
  const message = await channel.get(queue, { noAck: true });
  await connection.close();
  return message && message.content.toString();
}

test("it serves clients and its health, reloads on SIGHUP, and exits 0 on SIGTERM", async () => {
  const warren = await startWarren({ nodes: [node] });
  const logged = (msg: string) =>
    until(() => warren.logs.find((line) => line.msg?.startsWith(msg)), { what: msg });
  expect(await roundTrip(warren.url)).toBe("hello");
  expect((await warren.get("/healthz")).status).toBe(200);
  expect(await warren.nodes()).toMatchObject([{ name: "a", state: "up" }]);

  for (const [change, reason] of [
    [{ lisen: 1 }, "unknown key lisen"],
    [{ listen: 1 }, "changing listen needs a restart"],
  ] as const) {
    warren.logs.length = 0;
    warren.reload({ nodes: [node], ...change });
    expect((await logged("config not reloaded")).reason).toContain(reason);
  }
  await expect
    .poll(() => warren.status())
    .toMatchObject({
      code: 2,
      stdout: expect.stringMatching(/^Degraded: .* refused its last reload or upgrade\. Read its log/),
    });
  warren.reload({ nodes: [node], health: { holdFor: "1m" } });
  await logged("config reloaded");
  await expect.poll(() => warren.status()).toMatchObject({ code: 0 });
  expect(await roundTrip(warren.url)).toBe("hello");

  expect(await warren.stop()).toEqual({ code: 0, signal: null });
  await logged("stopped");
});

describe("Q1: accepting, traffic and SIGTERM go on when the log's reader is", () => {
  test.each(["stalled", "gone"])("%s", async (fault) => {
    const warren = await startWarren({ nodes: [node] });
    const { stdout } = warren.child.process;
    if (fault === "stalled") stdout.pause();
    else stdout.destroy();

    // Each refused reload logs its key, and a few of these are more than the pipe and the backlog hold.
    warren.writeConfig({ nodes: [node], ["k".repeat(512 * 1024)]: "${UNSET}" });
    for (let round = 0; round < 8; round++) {
      warren.child.signal("SIGHUP");
      expect(await roundTrip(warren.url)).toBe("hello");
    }
    await until(
      async () => {
        warren.child.signal("SIGHUP");
        return (await (await warren.get("/api/process")).json()).droppedLogLines > 0;
      },
      { intervalMs: 250 },
    );
    expect(await roundTrip(warren.url)).toBe("hello");

    warren.child.signal("SIGTERM");
    expect(await once(warren.child.process, "exit")).toEqual([0, null]);
    stdout.resume();
  });
});

test.each(["listen", "admin"])("a port in use for %s is one line, and exit status 1", async (key) => {
  const server = createServer();
  onTestFinished(() => void server.close());
  const { port } = await listen(server, { host: "127.0.0.1", port: 0 });
  expect(await runCli(["proxy", "--config", configFile({ [key]: port })])).toMatchObject({
    code: 1,
    stderr: `error: cannot listen on 127.0.0.1:${port}: the port is already in use\n`,
  });
});

test("an unreachable node is one line with the reason, and the proxy is alive but not ready", async () => {
  const port = await reservePort();
  const url = `amqp://${ADMIN.username}:${ADMIN.password}@127.0.0.1:${port}`;
  const management = `http://127.0.0.1:${await reservePort()}`;
  const warren = await startWarren({ nodes: [{ name: "far", url, management }] }, { waitFor: "alive" });
  const { reason } = await until(() => warren.logs.find((line) => line.node === "far"));
  expect(reason).toMatch(/refused/i);
  expect(reason).toContain(`127.0.0.1:${port}`);
  expect(await warren.nodes()).toMatchObject([{ name: "far", state: "down", reason }]);
  expect((await warren.get("/readyz")).status).toBe(503);

  expect(await warren.stop()).toEqual({ code: 0, signal: null });
  expect(warren.logs.filter((line) => line.node === "far")).toHaveLength(1);
  expect(JSON.stringify(warren.logs)).not.toContain(ADMIN.password);
});

test("a mistake in the config or the command is one line, and exit status 1", async () => {
  for (const [args, message] of [
    [["proxy", "--config", configFile({ health: { downAfter: 2 } })], "health.downAfter takes a duration"],
    [["proxy", "--config", "/no/warren.yaml"], "/no/warren.yaml: there is no such file"],
    [["proxy"], "--config"],
    [["dev", "--nodes", "0"], "It takes a whole number from 1 to 16"],
  ] as const) {
    const { code, stderr } = await runCli([...args]);
    expect(stderr).toMatch(/^error: .*\n$/);
    expect(stderr).toContain(message);
    expect(code).toBe(1);
  }
});
