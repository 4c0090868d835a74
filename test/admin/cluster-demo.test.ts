import { connect } from "amqplib";
import { expect, test } from "vitest";
import { until } from "../support/index.ts";
import { startBrowser } from "./browser.ts";
import { press, startDemo } from "./demo.ts";

test("the cluster demo loses nothing to a killed broker, and nothing waits for its return", async () => {
  const [browser, demo] = await Promise.all([startBrowser(), startDemo("--cluster")]);
  const api = async (path: string) => (await fetch(`${demo.dashboardUrl}api/${path}`)).json();
  const alive = async () => (await api("nodes"))[0].brokers.map((broker: any) => broker.alive);
  const page = await browser.newPage();
  page.setDefaultTimeout(60_000);
  await page.goto(demo.dashboardUrl);
  await expect.poll(alive).toEqual([true, true, true]);

  const connection = await connect(demo.url);
  const channel = await connection.createChannel();
  const declaring = channel
    .on("error", () => {})
    .assertQueue("demo.orders", { arguments: { "x-queue-type": "classic" } });
  await expect(declaring).rejects.toThrow(/current is.*quorum/);
  await connection.close();

  await press(page, "Kill broker a");
  await page.getByText("Broker a is killed").waitFor();
  await expect.poll(alive).toEqual([false, true, true]);
  const { sent } = await api("demo");
  await until(async () => (await api("demo")).firstWaiting > sent);

  await press(page, "Revive broker a");
  await expect.poll(alive).toEqual([true, true, true]);
  expect(await api("demo")).toMatchObject({ lost: 0, duplicated: 0 });
}, 900_000);
