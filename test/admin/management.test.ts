import { once } from "node:events";
import { connect } from "amqplib";
import { beforeAll, expect, onTestFinished, test } from "vitest";
import {
  ADMIN,
  nodeEntry,
  type Rabbit,
  reservePort,
  startNodes,
  startWarren,
  until,
  type Warren,
} from "../support/index.ts";
import { Relay } from "../fleet/relay.ts";
import { startBrowser } from "./browser.ts";
import { callApi, fill, rabbitmqadmin } from "./management.ts";
import { seriesOf } from "./promtool.ts";

const EVERYTHING = { configure: ".*", write: ".*", read: ".*" };
const TAKE = { ackmode: "ack_requeue_false", encoding: "auto" };
const LONGEST = "9223372036854775807";

let a: Rabbit, b: Rabbit, c: Rabbit;
let toApiOfB: Relay;
let warren: Warren;
let port: number;

const api = (method: string, path: string, body?: unknown, login?: string) =>
  callApi(port, method, path, body, login);
const read = async (path: string, login?: string) => (await api("GET", path, undefined, login)).json;
const namesOf = (rows: { name: string }[]) => rows.map(({ name }) => name);

/** What each queue holds on a, b and c. */
const QUEUES = {
  "shop/jobs": [172, 2710, 40],
  "shop/mail": [200, 0, 0],
  "shop/report": [1, 5, 300],
  "bank/secret": [1, 7, 0],
  "work/taken": [2, 3, 4],
};

beforeAll(async () => {
  [a, b, c] = await startNodes(3);
  const queues = Object.keys(QUEUES).map((key) => key.split("/"));
  const vhosts = ["shop", "bank", "work"];
  const users = { clerk: "management", viewer: "management", app: "" };
  for (const name of vhosts) await a.api("PUT", `/vhosts/${name}`, {});
  await a.api("POST", "/definitions", {
    users: Object.entries(users).map(([name, tags]) => ({ name, tags, password: "secret" })),
    permissions: [
      ...vhosts.map((vhost) => ({ user: ADMIN.username, vhost, ...EVERYTHING })),
      { user: "clerk", vhost: "shop", ...EVERYTHING },
      { user: "app", vhost: "work", ...EVERYTHING },
      { user: "viewer", vhost: "work", configure: "", write: "", read: "" },
    ],
    queues: queues.map(([vhost, name]) => ({
      vhost,
      name,
      durable: true,
      auto_delete: false,
      arguments: {},
    })),
  });
  toApiOfB = await Relay.to(b);
  port = await reservePort();
  const nodes = [a, { ...nodeEntry(b), management: toApiOfB.entry.management }, c];
  warren = await startWarren({
    nodes,
    managementListen: port,
    health: { downAfter: "10s", slowAfter: "10s" },
  });
  for (const [key, counts] of Object.entries(QUEUES)) {
    const [vhost, queue] = key.split("/");
    await Promise.all([a, b, c].map((node, at) => fill(node, vhost, queue, counts[at])));
  }
  // RabbitMQ's statistics are some seconds behind.
  await until(async () => (await read("/overview")).queue_totals.messages === 3445, { intervalMs: 500 });
});

test("a queue, a list, a vhost and an exchange show the counts of all nodes", async () => {
  expect(await read("/queues/shop/jobs")).toMatchObject({
    messages: 2922,
    messages_ready: 2922,
    messages_unacknowledged: 0,
    messages_unavailable: 0,
    durable: true,
  });
  expect(await read("/queues/shop?columns=messages")).toEqual([
    { messages: 2922 },
    { messages: 200 },
    { messages: 306 },
  ]);
  expect((await read("/queues/shop?disable_stats=true&enable_queue_totals=true"))[0].messages).toBe(2922);
  expect(await read("/vhosts/shop")).toMatchObject({ messages: 3428 });
  expect(await read("/vhosts?columns=name,messages")).toContainEqual({ name: "bank", messages: 8 });
  const { messages_details: details } = await read("/queues/shop/jobs?lengths_age=60&lengths_incr=5");
  expect(details.samples).toHaveLength(13);
  await expect
    .poll(
      async () =>
        (await read("/queues/shop/jobs?lengths_age=60&lengths_incr=5")).messages_details.samples[0].sample,
    )
    .toBe(2922);
  expect((await api("GET", "/queues/shop/absent")).status).toBe(404);
});

test("pages are filtered and sorted by the fleet's counts, not the home's", async () => {
  const page = (query: string) => read(`/queues?page_size=2&${query}`);
  const fullest = await page("page=1&sort=messages&sort_reverse=true");
  expect(namesOf(fullest.items)).toEqual(["jobs", "report"]);
  expect(fullest).toMatchObject({ page: 1, page_size: 2, item_count: 2 });
  expect((await page("page=2&sort=messages&sort_reverse=true&columns=name")).items).toEqual([
    { name: "mail" },
    { name: "taken" },
  ]);
  // As KEDA's scaler asks.
  const matching = await read(
    "/queues/shop?page=1&use_regex=true&pagination=false&name=%5E(jobs%7Creport)%24&page_size=100",
  );
  expect(matching).toMatchObject({ filtered_count: 2, items: [{ messages: 2922 }, { messages: 306 }] });
  expect((await api("GET", "/queues?page=99")).status).toBe(400);
});

test("rates are summed, a consumer counts once, and a 64-bit argument keeps its digits", async () => {
  const connection = await connect(`${warren.url}/work`);
  onTestFinished(() => connection.close());
  const channel = await connection.createChannel();
  const longest = { "!": "long", value: BigInt(LONGEST) };
  await channel.assertQueue("rated", { autoDelete: true, arguments: { "x-max-length": longest } });
  await channel.consume("rated", () => {}, { noAck: true });
  // A channel's counts are reported only while it is open.
  for (const node of [b, c]) {
    const direct = await connect(`${node.url}/work`);
    onTestFinished(() => direct.close());
    const sender = await direct.createChannel();
    for (let number = 0; number < 10; number++) sender.sendToQueue("rated", Buffer.of(number));
  }
  await expect
    .poll(() => read("/queues/work/rated"), { interval: 500 })
    .toMatchObject({
      consumers: 1,
      message_stats: { publish: 20, publish_details: { rate: expect.any(Number) } },
    });
  await expect
    .poll(() => read("/exchanges/work/amq.default"))
    .toMatchObject({ message_stats: { publish_in: expect.toSatisfy((count) => count >= 20) } });
  expect((await api("GET", "/queues/work/rated")).text).toContain(`"x-max-length":${LONGEST}`);
});

test("a user sees the sums of their own vhosts, and nothing else", async () => {
  const clerk = "clerk:secret";
  expect(namesOf(await read("/queues", clerk))).toEqual(["jobs", "mail", "report"]);
  expect((await read("/queues?page=1&page_size=1", clerk)).items).toMatchObject([
    { name: "jobs", messages: 2922 },
  ]);
  expect(await read("/vhosts?columns=name,messages", clerk)).toEqual([{ name: "shop", messages: 3428 }]);
  expect((await read("/overview", clerk)).queue_totals).toMatchObject({ messages: 3428 });
  // What is added to that row is of a kind that RabbitMQ shows this user too.
  expect(
    (await callApi(Number(new URL(a.managementUrl).port), "GET", "/vhosts", undefined, clerk)).json,
  ).toMatchObject([{ messages: 373 }]);
  for (const [path, login] of [
    ["/queues/bank/secret", clerk],
    ["/queues/bank", clerk],
    ["/vhosts/bank", clerk],
    ["/queues", "clerk:wrong"],
    ["/overview", "app:secret"],
  ]) {
    const { status, text } = await api("GET", path, undefined, login);
    expect([401, 403, 404], path).toContain(status);
    expect(text).not.toContain("messages");
  }
});

test("get takes from every node, up to its count, and only for a user who may read", async () => {
  const get = (count: number, options = TAKE, login?: string) =>
    api("POST", "/queues/work/taken/get", { count, ...options }, login);
  for (const login of ["viewer:secret", "clerk:secret"])
    expect((await get(9, TAKE, login)).status).toBeGreaterThanOrEqual(400);
  const summary = ({ json }: { json: any[] }) =>
    json.map(({ payload, message_count: left }) => `${payload} ${left}`);
  expect(summary(await get(1, { ...TAKE, ackmode: "ack_requeue_true" }))).toEqual(["a0 8"]);
  expect(summary(await get(4))).toEqual(["a0 8", "a1 7", "b0 6", "b1 5"]);
  expect(summary(await get(100))).toEqual(["b2 4", "c0 3", "c1 2", "c2 1", "c3 0"]);
  expect((await get(1)).json).toEqual([]);
  const client = await connect(`${warren.url}/work`);
  const channel = await client.createConfirmChannel();
  channel.sendToQueue("taken", Buffer.from("stamped"), { messageId: "m" });
  await channel.waitForConfirms();
  await client.close();
  expect((await get(1)).json[0].properties).toSatisfy(
    (got: any) => got.message_id === "m" && !("cluster_id" in got),
  );
  expect((await api("POST", "/queues/work/taken/get", { count: 1, pad: "x".repeat(70_000) })).status).toBe(
    413,
  );
});

test("closing a connection closes the client, on whichever node the name is, and only for a user who may", async () => {
  const linksOn = async (node: Rabbit) =>
    (await node.api<any[]>("GET", "/connections")).filter(({ user }) => user === "app");
  for (const node of [a, c]) {
    const client = await connect(`amqp://app:secret@127.0.0.1:${warren.port}/work`);
    const closed = once(
      client.on("error", () => {}),
      "close",
    ).catch((error) => [error]);
    const [{ name }] = await until(async () => (await linksOn(node)).length === 1 && linksOn(node), {
      intervalMs: 250,
    });
    const close = (login?: string) =>
      api("DELETE", `/connections/${encodeURIComponent(name)}`, undefined, login);
    // RabbitMQ 3.10 refuses with 500.
    expect((await close("clerk:secret")).status).toBeGreaterThan(400);
    expect((await close()).status).toBe(204);
    expect(String(await closed)).toMatch(/320.*Closed via management/);
    await expect.poll(async () => (await Promise.all([a, b, c].map(linksOn))).flat()).toEqual([]);
  }
  expect((await api("DELETE", "/connections/nobody")).status).toBe(404);
});

test("a node whose management API hangs or fails is counted apart, and named", async () => {
  await until(
    async () => (await (await warren.get("/api/queues?filter=jobs")).json()).rows[0].messages === 2922,
  );
  for (const fault of ["cut", "refuse"] as const) {
    toApiOfB[fault]();
    const { json, headers } = await api("GET", "/queues/shop/jobs");
    expect(json).toMatchObject({ messages: 212, messages_unavailable: 2710 });
    expect(headers.get("warren-missing-nodes")).toBe("b");
  }
  toApiOfB.heal();
  await expect
    .poll(() => read("/queues/shop/jobs"))
    .toMatchObject({ messages: 2922, messages_unavailable: 0 });
});

test("with a node down, rabbitmqadmin, RabbitMQ's UI and the metrics show the total of the other two", async () => {
  await c.kill();
  await warren.untilState("c", "down");
  const listed = await rabbitmqadmin(
    port,
    "-V",
    "shop",
    "-f",
    "tsv",
    "list",
    "queues",
    "name",
    "messages",
    "messages_unavailable",
  );
  expect(listed).toMatch(/^jobs\t2882\t40$/m);
  expect((await read("/overview", "clerk:secret")).queue_totals).toMatchObject({
    messages: 3088,
    messages_unavailable: 340,
  });
  expect(await seriesOf(await warren.get("/metrics"))).toMatchObject({
    'warren_queue_messages{vhost="shop",queue="jobs"}': 2882,
    'warren_queue_messages_unavailable{vhost="shop",queue="jobs"}': 40,
  });

  const page = await (await startBrowser()).newPage();
  page.setDefaultTimeout(60_000);
  await page.goto(`http://127.0.0.1:${port}/`);
  await page.locator("[name=username]").fill("clerk");
  await page.locator("[name=password]").fill("secret");
  await page.keyboard.press("Enter");
  await page.getByText("3,088").first().waitFor();
  await page.locator("a[href='#/queues']").first().click();
  await page.getByRole("row").filter({ hasText: "jobs" }).getByText("2,882").first().waitFor();
}, 900_000);

test("a purge is refused while a node with its messages is dead, then leaves nothing, and needs the caller's own permission", async () => {
  const readyOn = async (node: Rabbit, vhost: string, queue: string) => {
    const connection = await connect(`${node.url}/${vhost}`);
    const { messageCount } = await (await connection.createChannel()).checkQueue(queue);
    await connection.close();
    return messageCount;
  };
  for (const path of ["/queues/bank/secret/contents", "/queues/bank/secret", "/vhosts/bank"])
    expect((await api("DELETE", path, undefined, "clerk:secret")).status, path).toBeOneOf([401, 404]);
  const refused = await api("DELETE", "/queues/shop/jobs/contents");
  expect([refused.status, refused.json.reason]).toEqual([503, expect.stringContaining("node c is away")]);

  await c.start();
  await warren.untilState("c", "up");
  await rabbitmqadmin(port, "-V", "shop", "purge", "queue", "name=jobs");
  expect(await Promise.all([a, b, c].map((node) => readyOn(node, "shop", "jobs")))).toEqual([0, 0, 0]);
  expect([await readyOn(c, "shop", "report"), await readyOn(b, "bank", "secret")]).toEqual([300, 7]);
});
