import { once } from "node:events";
import { writeFileSync } from "node:fs";
import { createServer } from "node:tls";
import { join } from "node:path";
import { connect } from "amqplib";
import { request } from "undici";
import { beforeAll, expect, onTestFinished, test } from "vitest";
import { Dialer } from "../../src/certs/dialer.ts";
import { toMaterial } from "../../src/certs/material.ts";
import { connectLink } from "../../src/proxy/sockets.ts";
import { listen } from "../../src/support/listen.ts";
import { ADMIN, type Rabbit, reservePort, startNode, startWarren, tempDir, until } from "../support/index.ts";
import { type Ca, certificatesOf, complaintsOf, makeCa, open, startTraffic } from "./pki.ts";

let ca: Ca;
let node: Rabbit;
let ports: { amqps: number; https: number };
beforeAll(async () => {
  ca = await makeCa();
  const { files } = await ca.issue("rabbit", { hosts: ["localhost"] });
  ports = { amqps: await reservePort(), https: await reservePort() };
  const mutual = (prefix: string) =>
    Object.entries({
      cacertfile: ca.file,
      certfile: files.cert,
      keyfile: files.key,
      verify: "verify_peer",
      fail_if_no_peer_cert: true,
    }).map(([key, value]) => `${prefix}.${key} = ${value}`);
  const extraConfig = [
    `listeners.ssl.1 = 127.0.0.1:${ports.amqps}`,
    ...mutual("ssl_options"),
    "management.ssl.ip = 127.0.0.1",
    `management.ssl.port = ${ports.https}`,
    ...mutual("management.ssl"),
  ].join("\n");
  node = await startNode("a", { extraConfig });
});

const login = `${ADMIN.username}:${ADMIN.password}`;
const entry = (host = "localhost") => ({
  name: "a",
  url: `amqps://${login}@${host}:${ports.amqps}`,
  management: `https://${host}:${ports.https}`,
});

async function start(config: object, options = {}) {
  const warren = await startWarren({ nodes: [entry()], ...config }, options);
  onTestFinished(() => warren.kill());
  return warren;
}

test("links, probes and the management API reach a RabbitMQ that requires mutual TLS, across renewals", async () => {
  await expect(connect(entry().url, { ca: ca.pem })).rejects.toThrow();
  const file = join(tempDir(), "link.pem");
  const renew = { caDir: ca.dir, name: "warren-link", lifetime: "9s" };
  const managementListen = await reservePort();
  const warren = await start({ managementListen, nodeTls: { ca: ca.file, cert: file, key: file, renew } });
  const [first] = await certificatesOf(warren);
  const stopTraffic = await startTraffic(warren.url, () => ({}));
  await until(() => Date.now() > Date.parse(first.certificate.expiresAt) + 1000);

  // Its own properties get it a new link, made after the first certificate expired.
  const { channel } = await open(warren.url, { clientProperties: { connection_name: "late" } });
  const { queue } = await channel.assertQueue("", { exclusive: true });
  const body = Buffer.alloc(5_000_000, "large");
  channel.sendToQueue(queue, body);
  await channel.waitForConfirms();
  expect((await channel.get(queue)).content.equals(body)).toBe(true);
  expect(await node.ctl("list_connections", "ssl", "peer_cert_subject")).toContain("true\tCN=warren-link");

  // The node's name is verified, not the one that the caller used for the proxy.
  const answer = await request(`http://127.0.0.1:${managementListen}/api/whoami`, {
    headers: { host: "warren.example", authorization: `Basic ${btoa(login)}` },
  });
  expect(await answer.body.json()).toMatchObject({ name: ADMIN.username });
  expect((await stopTraffic()).errors).toEqual([]);
  expect(complaintsOf(warren)).toEqual([]);
});

test("a node that cannot be verified, or that refuses the proxy, is down with the reason", async () => {
  const { files } = await ca.issue("warren-link");
  const cases = [
    [{ nodeTls: files }, /self-signed|unable to/],
    [{ nodeTls: { ...files, ca: ca.file }, nodes: [entry("127.0.0.1")] }, /does not match/],
    [{ nodeTls: { ca: ca.file } }, /certificate required/],
  ] as const;
  for (const [config, reason] of cases) {
    const warren = await start(config, {
      waitFor: "alive",
      env: { NODE_TLS_REJECT_UNAUTHORIZED: "0", NODE_NO_WARNINGS: "1" },
    });
    await expect
      .poll(async () => (await warren.nodes())[0])
      .toMatchObject({ state: "down", reason: expect.stringMatching(reason) });
    await warren.kill();
  }
});

test("removing a node's CA closes the connections to it, and putting it back resumes the client", async () => {
  const trust = join(tempDir(), "trust.pem");
  writeFileSync(trust, ca.pem);
  const warren = await start({ nodeTls: { ...(await ca.issue("distrusting")).files, ca: trust } });
  const { channel } = await open(warren.url, {});
  writeFileSync(trust, (await makeCa()).pem);
  await warren.untilState("a", "down");
  await until(async () => !(await node.ctl("list_connections", "peer_cert_subject")).includes("distrusting"));
  writeFileSync(trust, ca.pem);
  await channel.checkExchange("amq.direct");
});

test("a destroyed link resets its TCP connection, so that nothing unsent arrives later", async () => {
  const { cert, key } = await ca.issueServer();
  const server = createServer({ cert, key });
  onTestFinished(() => void server.close());
  const address = await listen(server, { host: "127.0.0.1", port: 0 });
  const material = toMaterial({ ca: "ca.pem" }, { ca: ca.pem }, "client");
  const heard: string[] = [];
  const peer = { receive: () => heard.push("data"), drained() {}, closed: () => heard.push("closed") };
  const link = connectLink({ ...address, tls: true }, peer, new Dialer(() => material));
  const [socket] = await once(server, "secureConnection");
  socket.resume().write("hello");
  await until(() => heard.includes("data"));
  link.destroy();
  expect(await once(socket, "error")).toMatchObject([{ code: "ECONNRESET" }]);
  await until(() => heard.includes("closed"));
});
