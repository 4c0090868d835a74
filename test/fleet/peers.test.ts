import { afterEach, beforeAll, expect, test } from "vitest";
import { ADMIN, nodeEntry, type Rabbit, startNodes, until } from "../support/index.ts";
import { addUser, endTest, open, reset, startFleet } from "./harness.ts";
import { Relay } from "./relay.ts";

let a: Rabbit, b: Rabbit;

beforeAll(async () => {
  [a, b] = await startNodes(2);
});

afterEach(async () => {
  await endTest();
  await Promise.all([a, b].map(reset));
});

test("proxies that share one node meet, ask each other once, and notice a goodbye", async () => {
  const toA = await Relay.to(a);
  const first = await startFleet([toA.entry, b]);
  await first.allUp();
  const second = await startFleet([a, b]);
  await second.allUp();
  const large = "é".repeat(200_000);
  let asked = 0;
  second.peers.answer("echo", (body, from) => [++asked, from, body]);
  const echo = async () => (await first.peers.ask("echo", large, 30_000)).answers.get(second.peers.self);
  await until(() => first.peers.present().length === 1);
  expect(await echo()).toEqual([1, first.peers.self, large]);
  toA.refuse();
  await first.state("a", "down");
  expect(await echo()).toEqual([2, first.peers.self, large]);
  await second.stop();
  await until(() => first.peers.present().length === 0);
});

test("proxies of a one-node fleet meet under a plain login, and a client cannot pose as one", async () => {
  await addUser(a, "plain", "secret");
  await addUser(a, "app", "secret");
  const as = (user: string) => a.url.replace(`${ADMIN.username}:${ADMIN.password}`, `${user}:secret`);
  const entry = { ...nodeEntry(a), url: as("plain") };
  const [first, second] = [await startFleet([entry]), await startFleet([entry])];
  await until(() => second.peers.present().length === 1);
  const heard: unknown[] = [];
  first.peers.answer("news", (body) => heard.push(body));
  const { channel } = await open(as("app"));
  const forged = { version: 1, from: "x", id: 1, kind: "announce", topic: "news", body: "forged" };
  channel.sendToQueue(`warren.peer.${first.peers.self}`, Buffer.from(JSON.stringify(forged)), {
    userId: "app",
  });
  await channel.waitForConfirms();
  await second.peers.ask("news", "true", 30_000);
  expect(heard).toEqual(["true"]);
});
