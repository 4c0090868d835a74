/** `warren proxy URL…`, before a real broker and under a login with no tag. */

import { renameSync, writeFileSync } from "node:fs";
import { connect } from "amqplib";
import { beforeAll, expect, onTestFinished, test } from "vitest";
import { sidecarSource } from "../../src/cli/sidecar.ts";
import { configOf } from "../../src/proxy/processes/worker.ts";
import { makeCa } from "../certs/pki.ts";
import { type Rabbit, reservePort, runCli, startNode, until, type Warren } from "../support/index.ts";
import { addSidecarLogin, SIDECAR, sidecarPasswordFile, startSidecar } from "../support/sidecar.ts";

let broker: Rabbit;
let tlsPort: number;
let caFile: string;

beforeAll(async () => {
  const ca = await makeCa();
  const { files } = await ca.issue("rabbit", { hosts: ["localhost"] });
  [caFile, tlsPort] = [ca.file, await reservePort()];
  const extraConfig = [
    `listeners.ssl.1 = 127.0.0.1:${tlsPort}`,
    `ssl_options.certfile = ${files.cert}`,
    `ssl_options.keyfile = ${files.key}`,
    "ssl_options.verify = verify_none",
    "ssl_options.fail_if_no_peer_cert = false",
  ].join("\n");
  broker = await startNode("a", { extraConfig });
  await addSidecarLogin(broker);
});

async function start(...args: Parameters<typeof startSidecar>) {
  const sidecar = await startSidecar(...args);
  onTestFinished(() => sidecar.kill());
  return sidecar;
}

/** Returns a way to pass one message through a durable queue. */
async function client(url: string, queue: string) {
  const connection = (await connect(url)).on("error", () => {});
  onTestFinished(() => connection.close().catch(() => {}));
  const channel = await connection.createConfirmChannel();
  await channel.assertQueue(queue);
  const received: string[] = [];
  await channel.consume(queue, (message) => {
    received.push(String(message!.content));
    channel.ack(message!);
  });
  return async (text: string) => {
    channel.sendToQueue(queue, Buffer.from(text), { persistent: true });
    await channel.waitForConfirms();
    await until(() => received.includes(text));
    return received;
  };
}

const logged = (sidecar: Warren, msg: string) => until(() => sidecar.logs.some((line) => line.msg === msg));
const complaints = ({ logs }: Warren) => logs.filter(({ level }) => level !== "info");

test("it serves, is healthy, complains of nothing, and outlasts both signals with its client", async () => {
  const sidecar = await start([broker]);
  const pass = await client(sidecar.url, "served");
  await pass("first");
  await until(async () => (await broker.api<unknown[]>("GET", `/queues/${SIDECAR.vhost}`)).length === 1);
  expect(await sidecar.status()).toMatchObject({
    code: 0,
    stdout: expect.stringMatching(/^Healthy: Clients are served\.\n.*^main +up \(home\) +\S+ +-$/ms),
  });
  for (const path of ["/", "/api/queues", "/api/clients", "/api/dependents", "/metrics"])
    expect((await sidecar.get(path)).status).toBe(200);

  sidecar.child.signal("SIGHUP");
  await logged(sidecar, "config reloaded");
  sidecar.child.signal("SIGUSR2");
  await logged(sidecar, "upgraded");
  expect(await pass("second")).toEqual(["first", "second"]);
  await (
    await client(sidecar.url, "upgraded")
  )("third");
  expect(complaints(sidecar)).toEqual([]);
  expect((await sidecar.stop()).code).toBe(0);
  expect(sidecar.child.output).not.toContain(SIDECAR.password);
});

test("it speaks TLS to its broker, takes up a new password, and hides a restart", async () => {
  const file = sidecarPasswordFile();
  const sidecar = await start([`amqps://${SIDECAR.username}@localhost:${tlsPort}/${SIDECAR.vhost}`], {
    args: ["--password-file", file, "--tls-ca", caFile],
  });
  const pass = await client(sidecar.url, "restarted");
  await broker.api("PUT", `/users/${SIDECAR.username}`, { password: "rotated", tags: "" });
  onTestFinished(() => addSidecarLogin(broker));
  writeFileSync(`${file}.new`, "rotated");
  renameSync(`${file}.new`, file);
  await logged(sidecar, "a new password is in use");

  await broker.kill();
  await until(async () => (await sidecar.get("/readyz")).status === 503);
  expect((await sidecar.status()).code).toBe(1);
  const passed = pass("meanwhile");
  await broker.start();
  expect(await passed).toEqual(["meanwhile"]);
  await until(async () => (await sidecar.status()).code === 0);
});

test("by default it listens on loopback alone, keeps guest for that, and knows no management URL", () => {
  expect(configOf(sidecarSource(["amqp://rabbit-1/sidecars", "amqps://[::1]"], {}))).toMatchObject({
    isSidecar: true,
    listen: { host: "127.0.0.1", port: 5672 },
    admin: { host: "127.0.0.1", port: 15680 },
    loopbackUsers: ["guest"],
    nodes: [
      {
        name: "main",
        vhost: "sidecars",
        addresses: [
          { host: "rabbit-1", port: 5672 },
          { host: "::1", port: 5671, tls: true },
        ],
        management: [],
      },
    ],
  });
});

const URL = "amqp://sidecar@127.0.0.1:1";
const SET = { WARREN_PASSWORD: "hunter2" };

test.each([
  [[], {}, "give either --config or the brokers' URLs"],
  [[URL, "--config", "warren.yaml"], SET, "give either --config or the brokers' URLs"],
  [["--config", "warren.yaml", "--listen", "5673"], {}, "--listen goes with URLs"],
  [[URL, "amqp://sidecar:hunter2@127.0.0.1:2"], {}, "URL 2 has a password"],
  [["amqp://sidecar:hunter2/x@127.0.0.1:1"], {}, "URL 1 is not amqp[s]://USER@HOST"],
  [[URL], {}, "the user needs a password: set WARREN_PASSWORD, or give --password-file"],
  [["amqp://127.0.0.1:1"], SET, "the password needs a user"],
  [[URL, "--password-file", "/no/password"], SET, "give either WARREN_PASSWORD or --password-file"],
  [[URL, "--password-file", "/no/password"], {}, "/no/password: there is no such file"],
  [[URL, "amqp://other@127.0.0.1:2"], SET, "must share one user and vhost"],
  [[URL, "--tls-ca", "ca.pem"], SET, "the --tls flags need amqps:// URLs"],
])("%j is refused, and no password is echoed", async (args, env, message) => {
  const { code, stdout, stderr } = await runCli(["proxy", ...args], { env });
  expect({ code, stdout, stderr }).toEqual({ code: 1, stdout: "", stderr: expect.stringContaining(message) });
  expect(stderr).not.toContain("hunter2");
});
