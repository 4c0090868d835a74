import { writeFileSync } from "node:fs";
import { join } from "node:path";
import { expect, test } from "vitest";
import { Child, run } from "../../src/dev/child.ts";
import { startRedis } from "../../src/dev/redis.ts";
import { connect, type Status } from "../../src/sdk/index.ts";
import { CLI, onCleanup, reservePort, runCli, tempDir, until } from "../support/index.ts";
import { type Ca, makeCa, read } from "./pki.ts";

/** Its plain port is only for the test's own look inside. */
async function startTlsRedis(ca: Ca, more: string[] = [], sentinel = false) {
  const port = await reservePort();
  const { cert, key } = (await ca.issueServer()).files;
  const trust = join(tempDir(), "trust.pem");
  writeFileSync(trust, ca.pem);
  const tls = [
    `tls-port ${port}`,
    `tls-cert-file ${cert}`,
    `tls-key-file ${key}`,
    `tls-ca-cert-file ${trust}`,
  ];
  const extraConfig = [...tls, "tls-auth-clients yes", "tls-replication yes", ...more].join("\n");
  const server = await startRedis({ dir: tempDir(), extraConfig, sentinel });
  onCleanup(() => server.close());
  return { server, port, trust };
}

function startCli(...args: string[]) {
  const child = new Child([process.execPath, CLI, ...args]);
  onCleanup(() => child.kill());
  return child;
}

test("warren dev --tls serves the commands, a worker and the SDK, with Redis on mutual TLS too", async () => {
  const dir = tempDir();
  const dev = startCli("dev", "--nodes", "1", "--listen", "0", "--admin", "0", "--tls", "0", "--dir", dir);
  const ca = await makeCa();
  const [master, client] = [await startTlsRedis(ca), await ca.issue("worker")];
  const sentinel = await startTlsRedis(ca, [`sentinel monitor main 127.0.0.1 ${master.port} 1`], true);
  await until(() => !dev.running || dev.output.includes("--tls-key"), { timeoutMs: 150_000 });

  const printed = /warren (send[^]*--tls-key \S+)/.exec(dev.output)![1];
  await run(["sh", "-c", `"$0" "$1" ${printed}`, process.execPath, CLI]);
  const url = /amqps:\/\/[\d.:]+/.exec(printed)![0];
  const tls = {
    ca: join(dir, "tls/ca/ca.pem"),
    cert: join(dir, "tls/client.pem"),
    key: join(dir, "tls/client.key"),
  };
  const flags = (prefix: string, files: object) =>
    Object.entries(files).flatMap(([name, file]) => [`${prefix}-${name}`, file]);
  expect((await runCli(["send", "hello", "x", "--url", url, "--tls-ca", tls.ca])).stderr).toMatch(
    /client certificate/,
  );

  const redisFiles = { ca: ca.file, ...client.files };
  const output = join(dir, "handled");
  const worker = startCli(
    ...["worker", "hello", "--url", url].concat(flags("--tls", tls), flags("--redis-tls", redisFiles)),
    ...`--sentinel 127.0.0.1:${sentinel.port} --sentinel-master main --sentinel-tls`.split(" "),
    "--",
    "tee",
    output,
  );
  await until(() => !worker.running || read(output) === "world");
  expect(worker.running, worker.output).toBe(true);
  await until(async () => /hello/.test(await master.server.cli("keys", "*")));
  await worker.stop(30_000);

  // Redis comes back trusting only another CA, so only a reloaded certificate gets in.
  const mq = await connect({
    url,
    tls,
    dedup: { redis: `rediss://localhost:${master.port}`, tls: redisFiles },
  });
  onCleanup(() => mq.close());
  const seen: Status["type"][] = [];
  mq.on("status", ({ type }) => seen.push(type));
  const next = await makeCa();
  await master.server.kill();
  writeFileSync(master.trust, next.pem);
  await master.server.start();
  const { cert, key } = await next.issue("worker");
  writeFileSync(client.files.cert, cert);
  writeFileSync(client.files.key, key);
  await until(() => seen.includes("redis-unavailable") && mq.connected);

  const unverified = { redis: `rediss://localhost:${master.port}`, tls: { ...redisFiles, ca: next.file } };
  await expect(connect({ url, tls, dedup: unverified })).rejects.toThrow(/cannot reach Redis.*certificate/);
});
