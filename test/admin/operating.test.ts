/** The dashboard and `warren status`, with two proxies in front of a cluster and a single broker. */

import { connect } from "amqplib";
import type { Browser, Page } from "playwright-core";
import { beforeAll, expect, onTestFinished, test } from "vitest";
import { Relay } from "../fleet/relay.ts";
import {
  ADMIN,
  nodeEntry,
  type Rabbit,
  runCli,
  startNode,
  startWarren,
  type Warren,
} from "../support/index.ts";
import { photograph, startBrowser } from "./browser.ts";
import { card, press, untilShown } from "./demo.ts";
import { fill } from "./management.ts";
import { findersOf, WIDE } from "./page.ts";

const adminToken = "a-token-of-some-length";
const LONG = "long".repeat(50);

let browser: Browser;
let page: Page;
let b: Rabbit;
let toSecondBroker: Relay, toApiOfB: Relay;
let warren: Warren, other: Warren;

const { panel, rowOf, cell, summary } = findersOf(() => page);
const status = async (...args: string[]) =>
  (
    await runCli(["status", "--admin", String(warren.adminPort), ...args], {
      env: { WARREN_ADMIN_TOKEN: adminToken },
    })
  ).stdout;

async function open(url: string, name: string) {
  const connection = await connect(url, { clientProperties: { connection_name: name } });
  onTestFinished(() => connection.close().catch(() => {}));
  return connection.on("error", () => {}).createChannel();
}

beforeAll(async () => {
  let first: Rabbit;
  [browser, first, b] = await Promise.all([startBrowser(), startNode("broker1"), startNode("b")]);
  const everything = { vhost: LONG, configure: ".*", write: ".*", read: ".*" };
  const queue = (name: string, vhost = "/") => ({
    vhost,
    name,
    durable: true,
    auto_delete: false,
    arguments: {},
  });
  await first.api("PUT", `/vhosts/${LONG}`, {});
  await first.api("POST", "/definitions", {
    users: [{ name: LONG, password: "secret", tags: "" }],
    permissions: [LONG, ADMIN.username].map((user) => ({ user, ...everything })),
    queues: [...["backlog", "held", "third", "fourth"].map((name) => queue(name)), queue("far", LONG)],
  });
  // Only now, since a new vhost does not always start on a broker that has just joined.
  const second = await startNode("broker2", { clusterWith: first });
  [toSecondBroker, toApiOfB] = await Promise.all([Relay.to(second), Relay.to(b)]);
  const { url, management } = toSecondBroker.entry;
  const nodes = [
    { name: "a", url: [first.url, url], management: [first.managementUrl, management] },
    { ...nodeEntry(b), management: toApiOfB.entry.management },
  ];
  const config = { nodes, adminToken, health: { downAfter: "10s", slowAfter: "10s" } };
  warren = await startWarren(config);
  other = await startWarren({ ...config, workers: 2 });
  await Promise.all([
    fill(b, "/", "held", 5),
    fill(b, "/", "third", 3),
    fill(b, "/", "fourth", 2),
    fill(b, LONG, "far", 73),
  ]);
  page = await browser.newPage({ viewport: WIDE });
  page.setDefaultTimeout(60_000);
}, 900_000);

test("a link with a token signs in a tab that is open, and leaves the address", async () => {
  await page.goto(warren.adminUrl);
  await page.getByLabel("adminToken").waitFor();
  await page.goto(`${warren.adminUrl}/#token=${adminToken}`);
  await untilShown(page, "a", "up");
  expect(page.url()).toBe(`${warren.adminUrl}/`);
});

test("one proxy shows every proxy and worker, and a flood through another comes first", async () => {
  const quiet = await open(warren.url, "quiet");
  await quiet.assertQueue("flooded", { autoDelete: true });
  await quiet.consume("flooded", () => {}, { noAck: true });
  const flood = await open(other.url, "flood");
  const sending = setInterval(() => flood.sendToQueue("flooded", Buffer.of(1)), 10);
  onTestFinished(() => clearInterval(sending));

  await expect.poll(() => panel("Proxies").getByRole("rowheader").count()).toBe(3);
  const top = panel("Clients").locator("tbody tr").first();
  await expect.poll(() => top.innerText()).toMatch(new RegExp(`^flood[^]*through \\S+:${other.port}`));
  expect(Number(await cell(top, "Publishes/s"))).toBeGreaterThan(0);
  await press(page, "Deliveries/s");
  await expect.poll(() => top.innerText()).toMatch(/^quiet/);
  // This proxy's own clients publish nothing.
  await expect.poll(() => card(page, "a").innerText()).toMatch(/Publishes\/s\s+[1-9]/);
  await expect.poll(() => cell(rowOf(panel("Queues"), "flooded"), "Consumers")).toBe("1");
  await photograph(page, "proxies");

  await expect
    .poll(status)
    .toMatch(new RegExp(`:${other.port} +ready +\\S+ +1 +[1-9]\\d* +0 +generation 1, worker [12]$`, "m"));
  await expect.poll(() => status("--clients")).toMatch(/NAME\n[1-9].* flood\n.* quiet\n/);
  expect((await warren.get("/api/clients?sort=colour")).status).toBe(400);
});

test("names of 200 characters wrap, and every figure is whole on a wide screen and a narrow one", async () => {
  await open(`amqp://${LONG}:secret@127.0.0.1:${warren.port}/${LONG}`, LONG);
  await rowOf(panel("Clients"), LONG).waitFor();
  const far = rowOf(panel("Queues"), "far");
  await expect.poll(async () => [await cell(far, "Ready"), await cell(far, "Unacked")]).toEqual(["73", "0"]);
  const overflowing = `[document.documentElement, ...document.querySelectorAll(".panel, .scroll, td")]
    .filter((box) => box.scrollWidth > box.clientWidth).map((box) => box.innerText.slice(0, 40))`;
  for (const width of [390, 1100, WIDE.width]) {
    await page.setViewportSize({ ...WIDE, width });
    await expect
      .poll(() => page.evaluate(overflowing), { message: `${width} px`, timeout: 10_000 })
      .toEqual([]);
  }
  // A title shows only under a mouse.
  expect(await page.locator("main [title]").count()).toBe(0);
  await photograph(page, "long-names");
});

test("five minutes of charts have several time labels", async () => {
  const tab = await browser.newPage({ viewport: { ...WIDE, width: 390 } });
  onTestFinished(() => tab.close());
  await tab.addInitScript(`window.drawn = new Set();
    const { fillText } = CanvasRenderingContext2D.prototype;
    CanvasRenderingContext2D.prototype.fillText = function (text, ...rest) {
      drawn.add(text);
      fillText.call(this, text, ...rest);
    };`);
  const overview = await (await warren.get("/api/overview")).json();
  const history = Array.from({ length: 300 }, (_, at) => ({
    ...overview.history[0],
    timeMs: overview.timeMs - 1000 * (300 - at),
  }));
  await tab.route("**/api/overview", (route) => route.fulfill({ json: { ...overview, history } }));
  await tab.goto(`${warren.adminUrl}/#token=${adminToken}`);
  await expect
    .poll(() => tab.evaluate(`[...drawn].filter((text) => /^\\d\\d:\\d\\d/.test(text)).length`))
    .toBeGreaterThanOrEqual(4);
});

test("a broker that is down shows on its cluster, and a count shows its age while a management API fails", async () => {
  expect(await card(page, "a").innerText()).toContain("2 of 2 brokers");
  expect(await card(page, "b").innerText()).not.toContain("seen");
  toSecondBroker.refuse();
  toApiOfB.refuse();
  await card(page, "a").getByText("1 of 2 brokers").waitFor();
  await card(page, "b")
    .getByText(/seen \d+ s ago/)
    .waitFor();
  await panel("Queues")
    .getByRole("columnheader", { name: /Node b seen \d+ s ago/ })
    .waitFor();
  expect(await summary()).toMatch(/^Degraded.*a broker of node a is down/i);
  expect(await status()).toMatch(/^b .* 83 \(\d+ s ago\) .*management API/m);
  await photograph(page, "api-fails");
  toSecondBroker.heal();
  toApiOfB.heal();
  await expect.poll(summary).toMatch(/^Healthy/);
  await expect.poll(() => card(page, "b").innerText()).not.toContain("seen");
});

test("an action that fails while the proxy is away stops saying so on its return", async () => {
  await page.route("**/api/**", (route) => route.abort());
  await expect.poll(summary).toMatch(/^No contact/);
  await press(page, "Drain node b");
  await card(page, "b").getByRole("alert").getByText("does not answer").waitFor();
  await page.unrouteAll();
  await card(page, "b").getByRole("alert").waitFor({ state: "detached" });
});

test("a vhost's migration says what it waits for", async () => {
  const post = (verb: string) =>
    fetch(`${warren.adminUrl}/api/nodes/b/${verb}?vhost=${LONG}`, {
      method: "POST",
      headers: { authorization: `Bearer ${adminToken}` },
    });
  expect((await post("drain")).status).toBe(200);
  const migration = page.getByRole("region", { name: `Migration of vhost "${LONG}" from node b` });
  await expect.poll(() => cell(rowOf(migration, "far"), "Why it waits")).toBe("No one consumes it");
  expect(await migration.getByRole("rowheader").count()).toBe(1);
  expect(await summary()).toMatch(/^In maintenance.*migration of vhost/);
  await photograph(page, "migration");
  expect((await post("undrain")).status).toBe(200);
  await expect.poll(summary).toMatch(/^Healthy/);
});

test("a double click drains once, and the page says for each queue why it waits and what to do", async () => {
  await fill(b, "/", "backlog", 15_500);
  const holder = await open(warren.url, "holder");
  await holder.consume("held", () => {});
  await expect.poll(() => cell(rowOf(panel("Queues"), "held"), "Unacked")).toBe("5");

  const posts: string[] = [];
  page.on("request", (request) => request.method() === "POST" && posts.push(request.url()));
  await press(page, "Drain node b");
  // The second click, at its worst moment: as soon as the button has changed.
  await page.evaluate(`new Promise((resolve) => new MutationObserver((_, observer) => {
    const button = document.querySelector('[aria-label="Undrain node b"]');
    if (button) resolve(observer.disconnect(), button.click());
  }).observe(document.body, { subtree: true, attributes: true, childList: true, characterData: true }))`);
  const drain = panel("Drain of node b");
  await rowOf(drain, "backlog").waitFor();
  expect(posts).toEqual([`${warren.adminUrl}/api/nodes/b/drain`]);

  expect(await drain.getByRole("rowheader").count()).toBe(5);
  expect(await rowOf(drain, "far").innerText()).toContain(LONG);
  expect(await cell(rowOf(drain, "held"), "Unacked")).toBe("5");
  const advice = async (queue: string) =>
    `${await cell(rowOf(drain, queue), "Why it waits")}: ${await cell(rowOf(drain, queue), "What to do")}`;
  await expect.poll(() => advice("backlog")).toMatch(/^No one consumes it: .*--move/);
  await expect.poll(() => advice("held")).toMatch(/not acked.*: Wait, or stop all of its consumers/);
  expect(await status()).toMatch(
    /^ {2}"backlog" in "\/", 15500 ready and 0 unacked: no one consumes it: .*--move/m,
  );
  expect(await summary()).toMatch(/^In maintenance/);
  await photograph(page, "drain");
});

test("a node that dies in mid-drain is not called drained", async () => {
  await b.kill();
  await untilShown(page, "b", "down");
  expect(await summary()).toMatch(
    /^Degraded.*the drain of node b did not finish, with 15,583 messages left/i,
  );
  expect(await card(page, "b").innerText()).not.toContain("drained");
  expect(await status()).toMatch(/^b +down \(drain unfinished\) .* 15583 \(\d+ s ago\)/m);
  await expect.poll(() => cell(rowOf(panel("Queues"), "backlog"), "Unavailable")).toBe("15,500");
  await photograph(page, "dead-node");
});

test("once the node is back, moving its messages makes the count fall, and is an event", async () => {
  await b.start();
  const holder = await open(b.url, "holder");
  await holder.consume("held", () => {});
  await untilShown(page, "b", "draining");
  await press(page, "Move messages node b");
  await panel("Drain of node b").getByText("5 messages left · 15,578 moved").waitFor();
  await panel("Events").getByText("An operator moves the messages of node b").first().waitFor();
  holder.ackAll();
  await holder.checkQueue("held");
  await panel("Drain of node b")
    .getByText(/waits for clients that bypass Warren.*"held"/)
    .waitFor();
  await photograph(page, "outsider");
  holder.connection.close(() => {});
  await untilShown(page, "b", "drained");
});
