/** What the page and `warren status` say while moves fail. Each test begins where the last one ended. */

import { connect } from "amqplib";
import type { Page } from "playwright-core";
import { beforeAll, expect, onTestFinished, test } from "vitest";
import { freshVhost, type Rabbit, startNodes, startWarren, type Warren } from "../support/index.ts";
import { photograph, startBrowser } from "./browser.ts";
import { card, press, untilShown } from "./demo.ts";
import { fill } from "./management.ts";
import { findersOf, WIDE } from "./page.ts";

let page: Page;
let a: Rabbit, b: Rabbit;
let warren: Warren;
let finished: string, stuck: string;
const { panel, rowOf, cell, summary } = findersOf(() => page);
const migration = (vhost: string) => panel(new RegExp(`^Migration of vhost "${vhost}"`));
const command = async (path: string) =>
  expect((await fetch(`${warren.adminUrl}/api/nodes/${path}`, { method: "POST" })).status).toBe(200);

async function open(url: string) {
  const connection = await connect(url);
  onTestFinished(() => connection.close().catch(() => {}));
  return connection.on("error", () => {}).createChannel();
}

beforeAll(async () => {
  const [browser, nodes] = await Promise.all([startBrowser(), startNodes(2)]);
  [a, b] = nodes;
  [finished, stuck] = [await freshVhost(a), await freshVhost(a)];
  for (const vhost of [finished, stuck]) {
    await a.api("PUT", `/queues/${vhost}/jobs`, { durable: true });
    await fill(a, vhost, "jobs", 40);
  }
  warren = await startWarren({ nodes, balance: "auto", health: { downAfter: "10s", slowAfter: "10s" } });
  page = await browser.newPage({ viewport: WIDE });
  page.setDefaultTimeout(60_000);
  await page.goto(warren.adminUrl);
}, 900_000);

test("balancing says why it cannot act, and tells many moves as one event", async () => {
  const channel = await open(warren.url);
  const queues = Array.from({ length: 40 }, (_, number) => `busy-${number}`);
  for (const queue of queues) {
    await channel.assertQueue(queue);
    await channel.consume(queue, () => {}, { noAck: true });
  }
  await b.ctl("set_disk_free_limit", "1000000GB");
  await untilShown(page, "b", "blocked");
  const sending = setInterval(() => queues.forEach((queue) => channel.sendToQueue(queue, Buffer.of(1))), 200);
  onTestFinished(() => clearInterval(sending));
  await panel("Busy groups").getByText("No other node can take it").first().waitFor();
  await b.ctl("set_disk_free_limit", "50MB");
  await panel("Events")
    .getByText(/^\d\d groups moved from node a to node b/)
    .waitFor();
  expect(await panel("Events").locator("ol > li").count()).toBeLessThan(queues.length / 2);
  clearInterval(sending);
  for (const queue of queues) await channel.deleteQueue(queue);
});

test("outsiders are listed with what they consume", async () => {
  await (await open(`${b.url}/${stuck}`)).consume("jobs", () => {});
  const row = rowOf(panel("Clients that bypass Warren"), "warren");
  await expect.poll(() => cell(row, "Consumes")).toMatch(/^jobs\s+It gets nothing from jobs/);
  expect([await cell(row, "Node"), await cell(row, "Protocol")]).toEqual(["b", "AMQP 0-9-1"]);
  await photograph(page, "outsiders");
});

test("a move whose target has an alarm or is dead says so, and a refusal goes once that has healed", async () => {
  await command(`a/drain?vhost=${finished}&move=true`);
  await card(page, "a").getByText(`Vhost ${finished} has moved to node b`).waitFor();
  await command(`a/drain?vhost=${stuck}`);
  const jobs = rowOf(migration(stuck), "jobs");
  await expect
    .poll(() => cell(jobs, "What to do"))
    .toBe(`Run warren drain a --vhost ${stuck} --move, or purge it`);

  await b.ctl("set_disk_free_limit", "1000000GB");
  await untilShown(page, "b", "blocked");
  await command(`a/drain?vhost=${stuck}&move=true`);
  await expect
    .poll(() => cell(jobs, "Why it waits"))
    .toMatch(/^No node can take over, since node b is blocked/);
  await b.kill();
  await expect.poll(() => cell(jobs, "Why it waits")).toMatch(/^No node can take over, since node b is down/);
  expect(await cell(jobs, "What to do")).toMatch(/^Mend node b/);
  expect(await summary()).toMatch(/^Degraded.*Node b is down.*is held up/);
  await photograph(page, "failed-move");

  await press(page, "Drain node a");
  await card(page, "a").getByRole("alert").waitFor();
  // So that it is still there to be lost with its node.
  await (await open(`${a.url}/${stuck}`)).consume("jobs", () => {});
  await b.start();
  await untilShown(page, "b", "up");
  await card(page, "a").getByRole("alert").waitFor({ state: "detached" });
  await migration(finished).waitFor({ state: "detached" });
  await expect.poll(() => cell(jobs, "Unacked")).toBe("40");
  await a.kill();
  await untilShown(page, "a", "down");
});

test("when the old node dies, a finished move stays finished and another is not called empty", async () => {
  await migration(stuck).getByText("Stopped · 40 messages left when last counted").waitFor();
  expect(await migration(stuck).getByRole("progressbar").getAttribute("value")).toBe("0");
  expect(await migration(finished).count()).toBe(0);
  expect((await warren.status()).stdout).toMatch(
    /^The migration of .*: stopped · 40 messages left.*node a is down/m,
  );
  await photograph(page, "stopped-move");
});

test("a proxy that starts after a draining node has died does not take it for empty", async () => {
  await a.start();
  await untilShown(page, "a", "up");
  await command("a/undrain");
  await (await open(`${warren.url}/${stuck}`)).assertQueue("held");
  await fill(a, stuck, "held", 5);
  await command("a/drain");
  await rowOf(panel("Drain of node a"), "held").waitFor();
  await a.kill();
  await warren.restart("ready");
  await expect
    .poll(summary)
    .toMatch(/^Degraded.*drain of node a did not finish, and this proxy has not counted/);
  await expect.poll(() => cell(rowOf(panel("Queues"), "held"), "Unavailable")).toBe("unknown");
  expect((await warren.status()).code).toBe(2);

  await command("a/drain");
  await expect.poll(summary).toMatch(/^In maintenance/);
});
