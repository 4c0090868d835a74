import { once } from "node:events";
import { cpSync, mkdirSync, readFileSync, rmSync, symlinkSync, writeFileSync } from "node:fs";
import { connect as connectTcp } from "node:net";
import { availableParallelism } from "node:os";
import { join, resolve } from "node:path";
import { connect } from "amqplib";
import { beforeAll, describe, expect, onTestFinished, test } from "vitest";
import { makeCa, open, repeat } from "../certs/pki.ts";
import {
  ADMIN,
  isRunning,
  nodeEntry,
  type Rabbit,
  reservePort,
  runCli,
  startNodes,
  startWarren,
  tempDir,
  until,
  type Warren,
} from "../support/index.ts";
import { failOver } from "./failover.ts";

let nodes: Rabbit[];
beforeAll(async () => {
  nodes = await startNodes(2);
});

async function start(config: object, options = {}) {
  const warren = await startWarren({ nodes, ...config }, options);
  onTestFinished(() => warren.kill());
  return warren;
}

/** Resolves to the first line of the log after the signal that begins so. */
function signal(warren: Warren, name: NodeJS.Signals, outcome: RegExp) {
  const seen = warren.logs.length;
  warren.child.signal(name);
  return until(() => warren.logs.slice(seen).find(({ msg }) => outcome.test(msg)));
}
const upgrade = (warren: Warren) => signal(warren, "SIGUSR2", /^(not )?upgraded/);
const reload = (warren: Warren) => signal(warren, "SIGHUP", /^config (not )?reloaded/);

const childPids = (warren: Warren): number[] =>
  warren.logs.flatMap(({ msg, pid }) => (msg === "started" && pid ? [pid] : []));

async function metric(warren: Warren, name: string) {
  const text = await (await warren.get("/metrics")).text();
  return Number(new RegExp(`^warren_${name} (.*)$`, "m").exec(text)?.[1]);
}

function untilAllServe(warren: Warren, pids: number[]) {
  return until(() =>
    pids.every((pid) => warren.logs.some((line) => line.pid === pid && line.msg === "worker ready")),
  );
}

async function openClients(warren: Warren, count: number) {
  const clients = [];
  while (clients.length < count) clients.push(await open(warren.url, {}));
  return clients;
}

type Client = Awaited<ReturnType<typeof open>>;

async function works({ channel }: Client) {
  try {
    const { queue } = await channel.assertQueue("", { exclusive: true });
    channel.sendToQueue(queue, Buffer.from("x"));
    await channel.waitForConfirms();
    return (await channel.get(queue, { noAck: true })) !== false;
  } catch {
    return false;
  }
}

/** Each release is a folder, and `current` points to one, as in many deployments. */
function installations() {
  const dir = tempDir();
  const install = (version: string, change?: (root: string) => void) => {
    const root = join(dir, version);
    mkdirSync(root);
    cpSync("dist", join(root, "dist"), { recursive: true });
    symlinkSync(resolve("node_modules"), join(root, "node_modules"));
    writeFileSync(join(root, "package.json"), JSON.stringify({ type: "module", version }));
    change?.(root);
    rmSync(join(dir, "current"), { force: true });
    symlinkSync(root, join(dir, "current"));
  };
  return { install, cli: join(dir, "current/dist/cli/main.js") };
}

describe("workers", () => {
  test("share the clients, the limits and the metrics, and one that dies is replaced", async () => {
    const warren = await start({ workers: 2, limits: { connections: 6, processBytes: "1G" } });
    const pids = await until(() => childPids(warren).length === 2 && childPids(warren));
    await untilAllServe(warren, pids);
    const clients = await openClients(warren, 6);
    await expect(connect(warren.url)).rejects.toThrow();
    expect(await Promise.all(clients.map(works))).toEqual(Array(6).fill(true));
    const read = (...names: string[]) => Promise.all(names.map((name) => metric(warren, name)));
    expect(await read("clients", "publishes_total", "processes", "held_limit_bytes", "ready")).toEqual([
      6,
      6,
      2,
      2 ** 30,
      1,
    ]);

    // The first also answers the admin address.
    process.kill(pids[0], "SIGKILL");
    await until(() => childPids(warren).length === 3);
    expect((await Promise.all(clients.map(works))).filter(Boolean)).toHaveLength(3);
    expect(await read("clients", "publishes_total", "processes", "confirm_seconds_count")).toEqual([
      3,
      9,
      2,
      expect.any(Number),
    ]);
    expect(await Promise.all((await openClients(warren, 3)).map(works))).toEqual([true, true, true]);

    const survivor = (await Promise.all(clients.map(works))).indexOf(true);
    expect(await warren.stop()).toEqual({ code: 0, signal: null });
    expect(await clients[survivor].closed).toContain("320");
    expect(childPids(warren).filter(isRunning)).toEqual([]);
  });

  test("pass over one that is frozen, and end when the main process is killed", async () => {
    // The test's own tether kills the whole process group, so the proxy gets another.
    const warren = await start({ workers: 2 }, { commandPrefix: ["setsid", "--fork", "--wait"] });
    const pids = await until(() => childPids(warren).length === 2 && childPids(warren));
    const mainPid = Number(/^PPid:\s*(\d+)/m.exec(readFileSync(`/proc/${pids[0]}/status`, "utf8"))![1]);
    onTestFinished(() => [mainPid, ...pids].filter(isRunning).forEach((pid) => process.kill(pid, "SIGKILL")));
    await untilAllServe(warren, pids);

    process.kill(pids[0], "SIGSTOP");
    const stuck = warren.get("/healthz");
    await until(
      async () => (await fetch(`${warren.adminUrl}/healthz`, { signal: AbortSignal.timeout(500) })).ok,
    );
    process.kill(pids[0], "SIGKILL");
    expect((await stuck).status, "what was on offer to it goes to another").toBe(200);

    const client = await open(warren.url, {});
    await until(() => childPids(warren).length === 3);
    process.kill(mainPid, "SIGKILL");
    expect(await client.closed).toContain("320");
    await until(() => !childPids(warren).some(isRunning));
  });

  test("that cannot start are one line, and exit status 1", async () => {
    const warren = await start({});
    warren.writeConfig({ nodes, workers: 2 });
    expect(await runCli(["proxy", "--config", warren.configFile])).toMatchObject({
      code: 1,
      stderr: `error: cannot listen on 127.0.0.1:${warren.port}: the port is already in use\n`,
    });
  });
});

describe("an upgrade in place", () => {
  test("runs the installed code with the present config, and changes nothing if that cannot start", async () => {
    const { install, cli } = installations();
    install("1.0.0");
    const warren = await start({}, { cli });
    expect(childPids(warren), "one worker is one process").toEqual([]);
    const old = await open(warren.url, {});
    const newcomers = repeat(async () => (await connect(warren.url)).close());
    const version = async () => (await (await warren.get("/api/overview")).json()).version;

    install("2.0.0", (root) => rmSync(join(root, "dist/proxy/processes/worker.js")));
    expect((await upgrade(warren)).reason).toMatch(/exited with code 1.*Cannot find module/s);
    install("2.0.1");
    for (const [mistake, reason] of [
      [{ lisen: 1 }, "unknown key lisen"],
      [{ managementListen: nodes[0].port }, "already in use"],
    ] as const) {
      warren.writeConfig({ nodes, ...mistake });
      expect((await upgrade(warren)).reason).toContain(reason);
    }
    expect([await version(), await metric(warren, "processes")]).toEqual(["1.0.0", 1]);

    warren.writeConfig({ nodes, workers: "auto" });
    expect((await reload(warren)).reason).toContain("changing workers needs a restart, or an upgrade");
    expect(await upgrade(warren)).toMatchObject({
      msg: "upgraded",
      generation: 2,
      workers: availableParallelism(),
    });
    expect([await version(), await works(old)]).toEqual(["2.0.1", true]);
    expect(await metric(warren, "processes")).toBe(availableParallelism() + 1);

    await old.connection.close();
    await until(async () => (await metric(warren, "processes")) === availableParallelism());
    expect(await metric(warren, "publishes_total")).toBe(1);
    const { done, errors } = await newcomers.stop();
    expect([done > 0, errors]).toEqual([true, []]);
    expect(await warren.stop()).toEqual({ code: 0, signal: null });
    expect(childPids(warren).filter(isRunning)).toEqual([]);
  });

  test("lets SIGHUP reach every generation, and closes with 320 only where it cannot apply", async () => {
    const warren = await start({});
    const first = await open(warren.url, {});
    const listen = await reservePort();
    const url = warren.url.replace(`:${warren.port}`, `:${listen}`);
    warren.writeConfig({ nodes, listen });
    await upgrade(warren);
    await expect(once(connectTcp(warren.port, "127.0.0.1"), "connect")).rejects.toThrow("ECONNREFUSED");
    const second = await open(url, {});
    await upgrade(warren);
    const third = await open(url, {});
    const working = () => Promise.all([first, second, third].map(works));
    const status = async () => (await runCli(["status", "--admin", `127.0.0.1:${warren.adminPort}`])).stdout;
    const withOneClient = (text: string) =>
      [...text.matchAll(/ 1 +\d+ +\d+ +generation (\d)/g)].map(([, number]) => number);
    await expect.poll(async () => withOneClient(await status()).sort()).toEqual(["1", "2", "3"]);

    warren.writeConfig({ nodes, lisen: listen });
    expect((await reload(warren)).reason).toContain("unknown key");
    expect(await working()).toEqual([true, true, true]);

    warren.writeConfig({ nodes, listen });
    expect((await reload(warren)).msg).toBe("config reloaded");
    expect(await first.closed).toContain("320");
    expect(await working()).toEqual([false, true, true]);

    warren.writeConfig({ nodes, listen, upgradeTimeout: "100ms" });
    await reload(warren);
    expect(await second.closed).toContain("320");
    expect(await working()).toEqual([false, false, true]);
  });

  test("gives way to SIGTERM while the new generation waits for its nodes", async () => {
    const warren = await start({});
    const away = { ...nodeEntry(nodes[0]), url: `amqp://127.0.0.1:${await reservePort()}` };
    warren.writeConfig({ nodes: [away] });
    await signal(warren, "SIGUSR2", /^started$/);
    expect(await works(await open(warren.url, {}))).toBe(true);
    expect(await warren.stop()).toEqual({ code: 0, signal: null });
    expect(childPids(warren).filter(isRunning)).toEqual([]);
  });

  test("three times, and then a node's death, costs clients that never reconnect no error and no message", async () => {
    const ca = await makeCa();
    const port = await reservePort();
    const tls = { listen: port, ...(await ca.issueServer()).files };
    const warren = await start({ tls, health: { downAfter: "20s", slowAfter: "20s" } });
    const secure = { url: `amqps://${ADMIN.username}:${ADMIN.password}@localhost:${port}`, ca: ca.file };
    const loads = (["amqplib", "pika"] as const).flatMap((client) => [
      { client, queue: `${client}-plain`, window: 20 },
      { client, queue: `${client}-tls`, window: 20, ...secure },
    ]);
    // Each generation gets clients of its own, and they too stay through all that follows.
    const later: Client[] = [];
    const newcomers = repeat(async () => (await connect(secure.url, { ca: ca.pem })).close());
    const beforeKill = async () => {
      for (const generation of [2, 3, 4]) {
        expect(await upgrade(warren)).toMatchObject({ msg: "upgraded", generation });
        later.push(await open(warren.url, {}), await open(secure.url, { ca: ca.pem }));
      }
      expect((await newcomers.stop()).errors).toEqual([]);
      expect(await metric(warren, "processes")).toBe(4);
    };
    const summaries = await failOver({ warren, nodes, loads, count: 1000, beforeKill });
    expect(summaries).toMatchObject(loads.map(() => ({ lost: 0, unexplained: 0 })));
    expect(await Promise.all(later.map(works))).toEqual(Array(6).fill(true));
  });
});
