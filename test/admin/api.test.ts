import { readFileSync, writeFileSync } from "node:fs";
import { connect as connectTcp } from "node:net";
import { join } from "node:path";
import { connect } from "amqplib";
import { Hono } from "hono";
import { beforeAll, expect, onTestFinished, test } from "vitest";
import { denialOf } from "../../src/admin/access.ts";
import { quantileMs } from "../../src/admin/proxies/history.ts";
import { queueMetrics } from "../../src/admin/metrics/view.ts";
import type { QueueRow } from "../../src/admin/queues.ts";
import { encodeMethod } from "../../src/amqp/methods.ts";
import {
  type Rabbit,
  runCli,
  startNode,
  startWarren,
  tempDir,
  until,
  type Warren,
} from "../support/index.ts";
import { promtool, seriesOf } from "./promtool.ts";

const adminToken = "a-token-of-some-length";

let node: Rabbit;
let warren: Warren;
beforeAll(async () => {
  const dir = tempDir();
  [node] = await Promise.all([startNode(), runCli(["certs", "init", "--ca-dir", join(dir, "ca")])]);
  const renew = { caDir: join(dir, "ca"), name: "proxy", hosts: "localhost", lifetime: "1d" };
  const tls = { listen: 0, cert: join(dir, "proxy.pem"), key: join(dir, "proxy.key"), renew };
  warren = await startWarren({ nodes: [node], adminToken, tls });
});

const json = async (path: string) => (await warren.get(path)).json();

const metrics = async () => seriesOf(await fetch(`${warren.adminUrl}/metrics`));

test("metrics count the traffic, and without the token no client or queue adds a series", async () => {
  const before = await metrics();
  const connection = await connect(warren.url, { clientProperties: { connection_name: 'a"\nname' } });
  const channel = await connection.createConfirmChannel();
  await channel.assertQueue("counted");
  for (let number = 0; number < 5; number++) channel.sendToQueue("counted", Buffer.of(number));
  await channel.waitForConfirms();
  await channel.get("counted", { noAck: true });

  const after = await metrics();
  await connection.close();
  expect(Object.keys(after)).toEqual(Object.keys(before));
  expect(after).toMatchObject({
    warren_ready: 1,
    warren_clients: 1,
    warren_publishes_total: 5,
    warren_confirms_total: 5,
    warren_deliveries_total: 1,
    'warren_node_publishes_total{node="a"}': 5,
    'warren_node_state{node="a",state="up"}': 1,
    'warren_node_state{node="a",state="down"}': 0,
    'warren_confirm_seconds_bucket{le="+Inf"}': after.warren_confirm_seconds_count,
  });
  expect(after.warren_confirm_seconds_count).toBeGreaterThan(0);
  const leftS = after['warren_certificate_expiry_time_seconds{use="tls.cert"}'] - Date.now() / 1000;
  expect(leftS / 86_400).toBeCloseTo(1, 1);
});

test("a queue has series under its exact name, unless it is temporary", async () => {
  const connection = await connect(warren.url);
  onTestFinished(() => connection.close());
  const channel = await connection.createConfirmChannel();
  const name = 'a "deep"\\queue';
  await channel.assertQueue(name);
  await channel.assertQueue("mine", { exclusive: true, durable: false });
  for (let number = 0; number < 5; number++) channel.sendToQueue(name, Buffer.of(number));
  await channel.waitForConfirms();
  await channel.prefetch(2);
  await channel.consume(name, () => {});
  const labels = `{vhost="/",queue=${JSON.stringify(name)}}`;
  const scrape = async () => seriesOf(await warren.get("/metrics"));
  await expect.poll(scrape).toMatchObject({
    [`warren_queue_messages${labels}`]: 5,
    [`warren_queue_messages_ready${labels}`]: 3,
    [`warren_queue_messages_unacked${labels}`]: 2,
    [`warren_queue_consumers${labels}`]: 1,
  });
  expect(Object.keys(await scrape()).join()).not.toContain("mine");
});

test("only the thousand fullest queues have series", () => {
  const row = { vhost: "/", exclusive: false, ready: 1, unacked: 0, unavailable: 0, consumers: 0 };
  const rows = Array.from({ length: 1200 }, (_, index) => ({ ...row, name: `q${index}` }) as QueueRow);
  const families = queueMetrics(rows);
  expect(Math.max(...families.map(({ values }) => values.length))).toBe(1000);
  expect(families.find(({ name }) => name === "warren_queues_unlisted")!.values[0].value).toBe(200);
});

test("metrics pass promtool, and the manual, the alerts and the Grafana dashboard name the same ones", async () => {
  const outsider = await connect(node.url);
  await expect.poll(async () => (await warren.get("/metrics")).text()).toContain("warren_outsiders{");
  const text = await (await warren.get("/metrics")).text();
  await outsider.close();
  const file = join(tempDir(), "metrics");
  writeFileSync(file, text);
  await promtool("check", "metrics", file);

  const names = [...text.matchAll(/^# TYPE (\S+)/gm)].map(([, name]) => name).sort();
  const namedIn = (path: string) =>
    [
      ...new Set(
        readFileSync(path, "utf8")
          .replaceAll("_bucket", "")
          .match(/\bwarren_[a-z_]+/g),
      ),
    ].sort();
  expect(namedIn("docs/monitoring.md")).toEqual(names);
  for (const path of ["deploy/alerts.yaml", "deploy/grafana.json"])
    expect(names).toEqual(expect.arrayContaining(namedIn(path)));
});

test("the dashboard and the API need the token, and health checks and metrics do not", async () => {
  const statusOf = async (path: string, init?: RequestInit) =>
    (await fetch(warren.adminUrl + path, init)).status;
  const api = ["nodes", "fleet", "events", "overview", "clients", "queues", "certificates", "process"];
  for (const path of ["/", ...api.map((name) => `/api/${name}`)]) {
    expect(await statusOf(path), path).toBe(401);
    expect(await statusOf(path, { headers: { authorization: `Bearer ${adminToken}x` } }), path).toBe(401);
    const answer = await warren.get(path);
    expect(answer.status, path).toBe(200);
    expect(await answer.text()).not.toMatch(/warren-secret|a-token-of/);
  }
  for (const path of ["/healthz", "/readyz", "/metrics"]) expect(await statusOf(path), path).toBe(200);
  const headers = { authorization: `Bearer ${adminToken}` };
  expect(await statusOf("/api/demo/a/kill", { method: "POST", headers })).toBe(404);
});

test.each([
  ["127.0.0.1", "localhost:15680", 200],
  ["::1", "[::1]:15680", 200],
  ["127.0.0.1", "other.test:15680", 403],
  ["0.0.0.0", "127.0.0.1:15680", 403],
])(
  "with no token, an admin address on %s that is called as %s answers %i",
  async (host, calledAs, status) => {
    const app = new Hono().get("*", async (context) =>
      context.text("", (await denialOf(context, { admin: { host, port: 15680 } }))?.status ?? 200),
    );
    expect((await app.request(`http://${calledAs}/`)).status).toBe(status);
  },
);

test("long lists come a page at a time, the fullest queue first, and a filter finds the rest", async () => {
  const connection = await connect(warren.url, { clientProperties: { connection_name: "Billing" } });
  onTestFinished(() => connection.close());
  const channel = await connection.createConfirmChannel();
  for (let number = 0; number < 120; number++)
    await channel.assertQueue(`many.${number}`, { exclusive: true, durable: false });
  channel.sendToQueue("many.77", Buffer.from("x"));
  await channel.waitForConfirms();

  const page = await until(() =>
    json("/api/queues?filter=many").then((found) => found.rows[0]?.messages && found),
  );
  expect([page.total, page.rows.length]).toEqual([120, 100]);
  expect(page.rows[0]).toMatchObject({ name: "many.77", depths: [{ ready: 1, unacked: 0 }] });
  expect(await json("/api/queues?filter=MANY.99")).toMatchObject({ total: 1 });
  expect(await json("/api/clients?filter=bill")).toMatchObject({
    rows: [{ name: "Billing", user: "warren", channels: 1 }],
  });
  expect(await json("/api/clients?filter=nobody")).toEqual({ total: 0, rows: [] });
});

test("after a reload names a balancer, the address in its header decides loopbackUsers", async () => {
  const behind = await startWarren({ nodes: [node] });
  behind.reload({ nodes: [node], proxyProtocol: { from: "127.0.0.1" } });
  await until(() => behind.logs.some(({ msg }) => msg === "config reloaded"));
  const guestFrom = async (host: string) => {
    const socket = connectTcp(behind.port, "127.0.0.1");
    onTestFinished(() => void socket.destroy());
    let heard = "";
    socket.on("data", (bytes) => (heard += bytes.toString("latin1")));
    socket.write(`PROXY TCP4 ${host} 127.0.0.1 40000 5672\r\nAMQP\0\0\x09\x01`);
    const login = { mechanism: "PLAIN", response: Buffer.from("\0guest\0guest"), locale: "en_US" };
    socket.write(encodeMethod(0, { name: "connection.start-ok", properties: Buffer.alloc(0), ...login }));
    const tune = "\0\x0a\0\x1e";
    await until(() => heard.includes("ACCESS_REFUSED") || heard.includes(tune));
    return heard.includes("can only connect via localhost") ? "refused" : "let in";
  };
  expect([await guestFrom("192.0.2.7"), await guestFrom("127.0.0.1")]).toEqual(["refused", "let in"]);
  await until(() =>
    behind.logs.some(({ msg, address }) => msg === "client refused" && address === "192.0.2.7:40000"),
  );
});

test("a latency quantile is interpolated within its bucket", () => {
  expect(quantileMs([0, 0, 0], 0.5)).toBe(null);
  // Ninety between 0.5 and 1 ms, and ten between 5 and 10 ms.
  const counts = [0, 0, 90, 0, 0, 10];
  expect([quantileMs(counts, 0.45), quantileMs(counts, 0.99)]).toEqual([0.75, 9.5]);
});
