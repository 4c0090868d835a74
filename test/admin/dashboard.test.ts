import { connect } from "amqplib";
import type { Browser, Page } from "playwright-core";
import { beforeAll, expect, onTestFinished, test } from "vitest";
import { reservePort, startWarren, until } from "../support/index.ts";
import { startBrowser } from "./browser.ts";
import { card, press, startDemo, untilShown } from "./demo.ts";

const MARKUP = "<img src=x onerror=alert(1)>";

let browser: Browser;
let demo: Awaited<ReturnType<typeof startDemo>>;
let page: Page;
const requests: string[] = [];
const complaints: string[] = [];

beforeAll(async () => {
  [browser, demo] = await Promise.all([startBrowser(), startDemo()]);
  page = await browser.newPage();
  page.setDefaultTimeout(60_000);
  page.on("request", (request) => requests.push(request.url()));
  page.on("pageerror", (error) => complaints.push(error.message));
  page.on("dialog", (dialog) => complaints.push(dialog.message()));
  page.on("console", (line) => line.type() === "error" && complaints.push(line.text()));
  await page.goto(demo.dashboardUrl);
}, 900_000);

const panel = (name: string) => page.getByRole("region", { name, exact: true });
const summary = (on = page) => on.locator(".summary").innerText();
const shown = async (name: string) =>
  Number((await page.locator(`[data-count=${name}]`).innerText()).replaceAll(",", ""));
const ledger = async () => (await fetch(`${demo.dashboardUrl}api/demo`)).json();

async function trafficGoesOn() {
  const target = (await shown("Received")) + 200;
  await until(async () => (await shown("Received")) > target, { intervalMs: 200 });
}

test("a queue and a connection whose names are markup show as text", async () => {
  const connection = await connect(demo.url, { clientProperties: { connection_name: MARKUP } });
  onTestFinished(() => connection.close());
  await (await connection.createChannel()).assertQueue(MARKUP);
  for (const name of ["Queues", "Clients"])
    await panel(name).getByRole("rowheader", { name: MARKUP }).waitFor();
  expect(await page.locator("main img").count()).toBe(0);
});

test("killing the home shows, traffic goes on, another node drains, and every message is accounted for", async () => {
  await expect.poll(summary).toMatch(/^Healthy/);
  await trafficGoesOn();
  expect(await card(page, "a").innerText()).toContain("home");
  await press(page, "Kill node a");
  await untilShown(page, "a", "down");
  await card(page, "b").getByText("home", { exact: true }).waitFor();
  expect(await summary()).toMatch(/^Degraded.*Node a is down/);
  expect(await card(page, "a").innerText()).toMatch(/Last held[^]*127\.0\.0\.1/);
  await panel("Queues")
    .getByRole("columnheader", { name: /Node a seen \d+ s ago/ })
    .waitFor();
  await panel("Events").getByText("Node a is down").first().waitFor();
  await trafficGoesOn();

  // A queue that nobody consumes, with messages on both nodes that are left.
  const connection = await connect(demo.url, { clientProperties: { "warren-spread": true } });
  const channel = await connection.createConfirmChannel();
  await until(
    async () => {
      for (let number = 0; number < 10; number++) channel.sendToQueue(MARKUP, Buffer.of(number));
      await channel.waitForConfirms();
      const { rows } = await (await fetch(`${demo.dashboardUrl}api/queues?filter=img`)).json();
      return rows[0].depths[2].ready > 0;
    },
    { intervalMs: 250 },
  );
  await connection.close();

  // By keyboard, whose place survives the button's change.
  await page.getByRole("button", { name: "Drain node c", exact: true }).focus();
  await page.keyboard.press("Enter");
  await untilShown(page, "c", "draining");
  await panel("Drain of node c").getByRole("progressbar").waitFor();
  await panel("Drain of node c").getByText(MARKUP).waitFor();
  expect(await page.locator(":focus").innerText()).toBe("Undrain");
  await press(page, "Move messages node c");
  await press(page, "Revive node a");
  await untilShown(page, "c", "drained");
  await untilShown(page, "a", "up");
  await expect.poll(summary).toMatch(/^In maintenance/);
  await press(page, "Undrain node c");
  await untilShown(page, "c", "up");

  await press(page, "Freeze node b");
  await untilShown(page, "b", "down");
  await trafficGoesOn();
  await press(page, "Revive node b");
  await expect.poll(summary).toMatch(/^Healthy/);

  // The ledger calls nothing lost this soon, so the test asks for more: all that was sent has arrived.
  const { sent } = await ledger();
  await until(async () => (await ledger()).firstWaiting >= sent, { intervalMs: 200 });
  expect([await shown("Lost"), await shown("Duplicated")]).toEqual([0, 0]);
}, 400_000);

test("it fits a narrow screen, has a dark theme, and loads nothing from elsewhere", async () => {
  await page.setViewportSize({ width: 320, height: 640 });
  await expect.poll(() => page.evaluate("document.documentElement.scrollWidth")).toBe(320);
  const background = () => page.evaluate("getComputedStyle(document.body).backgroundColor");
  const light = await background();
  await page.emulateMedia({ colorScheme: "dark" });
  await expect.poll(background).not.toBe(light);
  await press(page, "Light theme");
  await expect.poll(background).toBe(light);

  expect(await page.locator("canvas").count()).toBe(3);
  expect(requests.filter((url) => !url.startsWith(demo.dashboardUrl))).toEqual([]);
  expect(complaints).toEqual([]);
});

test("another site's page may not press the demo's buttons", async () => {
  const headers = { origin: "https://other.test" };
  expect((await fetch(`${demo.dashboardUrl}api/demo/a/kill`, { method: "POST", headers })).status).toBe(403);
});

test("a proxy with a token asks for it, has no demo, and says when it cannot serve and when it is gone", async () => {
  await Promise.all([page.close(), demo.child.kill()]);
  const adminToken = "a-token-of-some-length";
  const nowhere = `127.0.0.1:${await reservePort()}`;
  const nodes = [{ name: "a", url: `amqp://${nowhere}`, management: `http://${nowhere}` }];
  const warren = await startWarren({ nodes, adminToken }, { waitFor: "alive" });
  const tab = await browser.newPage();
  await tab.goto(warren.adminUrl);
  await tab.getByLabel("adminToken").fill("wrong");
  await tab.keyboard.press("Enter");
  await tab.getByRole("alert").getByText("not this proxy's token").waitFor();
  await tab.getByLabel("adminToken").fill(` ${adminToken} `);
  await tab.keyboard.press("Enter");
  await untilShown(tab, "a", "down");

  await tab.reload();
  await tab.getByText("No clients yet").waitFor();
  expect(await summary(tab)).toMatch(/^Not serving/);
  expect(await tab.getByRole("button", { name: /Kill/ }).count()).toBe(0);
  await warren.kill();
  await expect.poll(() => summary(tab)).toMatch(/^No contact.*What you see is from/);
});
