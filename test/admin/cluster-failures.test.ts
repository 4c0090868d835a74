/** What the page, `warren status` and the metrics say while one cluster fails. */

import { connect } from "amqplib";
import type { Page } from "playwright-core";
import { beforeAll, expect, onTestFinished, test } from "vitest";
import { nodeEntry, type Rabbit, runCli, startCluster, startWarren, type Warren } from "../support/index.ts";
import { photograph, startBrowser } from "./browser.ts";
import { card, press, untilShown } from "./demo.ts";
import { fill } from "./management.ts";
import { findersOf, WIDE } from "./page.ts";

let page: Page;
let brokers: Rabbit[];
let warren: Warren;
const { panel, rowOf, cell, summary } = findersOf(() => page);
const metrics = async () => (await warren.get("/metrics")).text();
const names = () => panel("Queues").getByRole("rowheader").allInnerTexts();

async function open(url: string, name = "test") {
  const connection = await connect(url, { clientProperties: { connection_name: name } });
  return { connection, channel: await connection.on("error", () => {}).createConfirmChannel() };
}

beforeAll(async () => {
  const [browser, cluster] = await Promise.all([startBrowser(), startCluster(3)]);
  brokers = cluster;
  warren = await startWarren({ nodes: [nodeEntry(brokers, "main")] });
  const { connection, channel } = await open(brokers[0].url);
  await channel.assertQueue("orders");
  await connection.close();
  page = await browser.newPage({ viewport: WIDE });
  page.setDefaultTimeout(60_000);
  await page.goto(warren.adminUrl);
}, 900_000);

test("a queue is found among 278 whose names begin with its own, and the rest by pages and by sorting", async () => {
  const { connection, channel } = await open(warren.url);
  onTestFinished(() => connection.close());
  for (let number = 1; number <= 278; number++)
    await channel.assertQueue(`orders.svc-${number}`, { exclusive: true, durable: false });
  channel.sendToQueue("orders.svc-250", Buffer.of(1));
  await page.getByLabel("Filter queues").fill("orders");
  await expect
    .poll(async () => (await names()).slice(0, 2).map((name) => name.trim()))
    .toEqual(["orders", "orders.svc-250"]);
  await panel("Queues").getByRole("button", { name: "Name" }).click();
  await expect.poll(async () => (await names()).at(-1)!.trim()).toBe("orders.svc-99");
  for (const shown of ["101 to 200 of 279", "201 to 279 of 279"]) {
    await press(page, "Next page");
    await panel("Queues").getByText(shown).waitFor();
  }
  expect((await names()).at(-1)!.trim()).toBe("orders.svc-278");
  await page.getByLabel("Filter queues").fill("");
  await panel("Queues").getByText("1 to 100 of 279").waitFor();
  for (const query of ["sort=colour", "page=0"])
    expect((await warren.get(`/api/queues?${query}`)).status).toBe(400);
});

test("a flood over short connections comes first among the clients, with where it publishes", async () => {
  let isOver = false;
  const flood = (async () => {
    while (!isOver) {
      const { connection, channel } = await open(warren.url, "cron");
      for (let number = 0; number < 20; number++) channel.publish("amq.topic", "audit.login", Buffer.of(1));
      await channel.waitForConfirms();
      await connection.close();
    }
  })();
  onTestFinished(() => ((isOver = true), flood));
  const top = panel("Clients").locator("tbody tr").first();
  await expect
    .poll(() => top.innerText())
    .toMatch(/^cron[^]*\d+ short connections a second[^]*exchange amq.topic, key audit.login\s+[1-9]/);
  await photograph(page, "flood");
});

test("a listing that fails says so while the overview answers", async () => {
  await expect.poll(async () => (await names()).length).toBe(1);
  await page.route("**/api/queues?*", (route) =>
    route.fulfill({ status: 500, json: { error: "no reason" } }),
  );
  await panel("Queues")
    .getByRole("alert")
    .getByText(/cannot be listed: no reason.*from before/)
    .waitFor();
  expect(await summary()).toMatch(/^Healthy/);
  await page.unrouteAll();
  await panel("Queues").getByRole("alert").waitFor({ state: "detached" });
});

test("an alarm is not served", async () => {
  await brokers[0].ctl("set_vm_memory_high_watermark", "0");
  await untilShown(page, "main", "blocked");
  expect(await summary()).toMatch(/^Not serving Publishers are not served.*alarm.*Free memory/);
  expect((await warren.status()).code).toBe(1);
  await brokers[0].ctl("set_vm_memory_high_watermark", "0.6");
  await expect.poll(summary).toMatch(/^Healthy/);
});

test("a broker's drain shows on its cluster, with the command that ends it", async () => {
  const broker = new URL(brokers[1].url).host;
  const order = (verb: string) =>
    runCli([verb, "main", "--broker", broker, "--admin", String(warren.adminPort)]);
  expect((await order("drain")).code).toBe(0);
  await card(page, "main").getByText(`Broker ${broker} is drained, and can be stopped.`).waitFor();
  expect(await summary()).toMatch(/^In maintenance/);
  expect(await summary()).toContain(`warren undrain main --broker ${broker}`);
  await photograph(page, "broker-drain");
  expect((await order("undrain")).code).toBe(0);
  await expect.poll(summary).toMatch(/^Healthy/);
});

test("counts go on after one has hung on a frozen broker", async () => {
  const ready = () => cell(rowOf(panel("Queues"), "orders"), "Ready");
  brokers[2].freeze();
  await expect.poll(summary).toMatch(/^Degraded.*A broker of node main is down/);
  await card(page, "main")
    .getByText(/seen \d+ s ago/)
    .waitFor();
  brokers[2].thaw();
  await fill(brokers[0], "/", "orders", 7);
  await expect.poll(ready).toBe("7");
  expect(await metrics()).toContain('warren_queue_messages{vhost="/",queue="orders"} 7');
  await expect.poll(summary).toMatch(/^Healthy/);
});

test("two dead brokers of three are not served, and never up", async () => {
  await Promise.all([brokers[1].kill(), brokers[2].kill()]);
  await expect.poll(summary).toMatch(/^Not serving/);
  expect(await card(page, "main").locator(".badge").innerText()).toMatch(/^(no majority|down)$/);
  const { code, stdout } = await warren.status();
  expect([code, stdout]).toEqual([1, expect.stringMatching(/^main +(no majority|down)/m)]);
  expect(await metrics()).toContain('warren_service{state="not served"} 1');
  await photograph(page, "no-majority");
});
