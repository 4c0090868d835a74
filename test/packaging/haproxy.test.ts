import { subscribe, unsubscribe } from "node:diagnostics_channel";
import { readFileSync, writeFileSync } from "node:fs";
import type { Socket } from "node:net";
import { join } from "node:path";
import { setTimeout as sleep } from "node:timers/promises";
import { expect, onTestFailed, onTestFinished, test } from "vitest";
import { Child } from "../../src/dev/child.ts";
import { obtainProgram } from "../../src/dev/debian-packages.ts";
import { connect } from "../../src/sdk/index.ts";
import {
  ADMIN,
  onCleanup,
  reservePort,
  startNodes,
  startWarren,
  tempDir,
  until,
  type Warren,
} from "../support/index.ts";

/** The example as it is shipped, with only its addresses changed. The second proxy gets version 1 headers. */
async function startHaproxy(port: number, proxies: Warren[]) {
  const { path, env } = await obtainProgram("haproxy", ["haproxy"]);
  const file = join(tempDir(), "haproxy.cfg");
  const config = readFileSync("deploy/haproxy.cfg", "utf8")
    .replace("bind :5672", `bind 127.0.0.1:${port}`)
    .replace(/192\.0\.2\.1([12]):5672 port 15680/g, (_, number) => {
      const proxy = proxies[number - 1];
      return `127.0.0.1:${proxy.port} port ${proxy.adminPort}${number === "2" ? " no-send-proxy-v2 send-proxy" : ""}`;
    });
  writeFileSync(file, config);
  const haproxy = new Child([path, "-db", "-f", file], { env: { ...process.env, ...env } });
  onCleanup(() => haproxy.kill());
  return haproxy;
}

/** The local addresses of this process's sockets to a port. */
function watchSockets(port: number) {
  const addresses = new Set<string>();
  const onSocket = ({ socket }: any) =>
    (socket as Socket).once("connect", () => {
      if (socket.remotePort === port) addresses.add(`${socket.localAddress}:${socket.localPort}`);
    });
  subscribe("net.client.socket", onSocket);
  onTestFinished(() => void unsubscribe("net.client.socket", onSocket));
  return addresses;
}

test("two proxies behind HAProxy restart in turn with no loss and no duplicate, and show real addresses", async () => {
  const nodes = await startNodes(2);
  const config = { nodes, proxyProtocol: { from: ["127.0.0.1"] } };
  const proxies = [await startWarren(config), await startWarren(config)];
  const port = await reservePort();
  const haproxy = await startHaproxy(port, proxies);
  const ownAddresses = watchSockets(port);

  // Without duplicate suppression, so that nothing hides a repeat.
  onTestFailed(() => console.log(haproxy.output, ...proxies.map(({ child }) => child.output)));
  const url = `amqp://${ADMIN.username}:${ADMIN.password}@127.0.0.1:${port}`;
  const clients = [];
  const received: number[] = [];
  const interrupted = new Set<string>();
  for (const name of ["one", "two"]) {
    const mq = await connect({ url, name, dedup: false, waitForBroker: "30s" });
    onTestFinished(() => mq.close({ timeout: "1s" }));
    mq.on("status", (status) => status.type === "disconnected" && interrupted.add(`${name} ${status.role}`));
    const handle = ({ body }: { body: number }) => sleep(20).then(() => received.push(body));
    await mq.consumeMessage("orders", handle, { concurrency: 16 });
    clients.push(mq);
  }
  let sent = 0;
  let isSending = true;
  onTestFinished(() => void (isSending = false));
  const senders = clients.flatMap((mq) =>
    Array.from({ length: 8 }, async () => {
      while (isSending) await Promise.all([mq.sendMessage("orders", sent++), sleep(20)]);
    }),
  );
  const flows = async () => {
    const target = received.length + 300;
    await until(() => received.length > target);
  };
  const shownAddresses = async (proxy: Warren): Promise<string[]> =>
    (await (await proxy.get("/api/clients")).json()).rows.map((row: any) => row.address);

  for (const [index, proxy] of proxies.entries()) {
    await flows();
    expect(await proxy.stop()).toEqual({ code: 0, signal: null });
    await flows();
    const other = proxies[1 - index];
    const shown = await until(async () => shownAddresses(other).then((list) => list.length === 4 && list));
    expect([...ownAddresses]).toEqual(expect.arrayContaining(shown));

    await until(() => haproxy.output.includes(`warren-${index + 1} is DOWN`));
    await proxy.start();
    await until(() => haproxy.output.includes(`warren-${index + 1} is UP`));
  }
  await flows();
  isSending = false;
  await Promise.all(senders);
  await until(() => new Set(received).size === sent);
  for (const mq of clients) await mq.close();

  expect(interrupted.size).toBe(4);
  expect(received.length).toBe(sent);
  const queues = await until(async () => {
    const { rows } = await (await proxies[0].get("/api/queues")).json();
    return rows.every((row: any) => row.messages === 0) && rows;
  });
  expect(queues[0]).toMatchObject({ name: "orders" });
  expect(proxies.flatMap(({ logs }) => logs.filter(({ level }) => level !== "info"))).toEqual([]);
});
