import { afterEach, beforeAll, expect, test } from "vitest";
import { type Rabbit, startNodes, startWarren, until, type Warren } from "../support/index.ts";
import { endTest, open } from "./harness.ts";
import { startPikaSequences } from "./pika-sequences.ts";
import { IN_ORDER, Sequence } from "./sequence.ts";

let nodes: Rabbit[];
let proxies: Warren[];

beforeAll(async () => {
  nodes = await startNodes(3);
  const config = { nodes, balance: "auto", health: { downAfter: "20s", slowAfter: "20s" } };
  proxies = [await startWarren(config), await startWarren(config)];
});

afterEach(endTest);

const busyGroups = async (proxy: Warren): Promise<{ name: string; node: string }[]> =>
  (await (await proxy.get("/api/fleet")).json()).groups;
const logged = (pattern: RegExp) => proxies[0].logs.filter(({ msg }) => pattern.test(msg));

test("unrelated queues are shared among the nodes in order, and groups that a binding joins come together", async () => {
  const [first, second] = proxies;
  const stop = await startPikaSequences(`${second.url}/%2F`, 12, 300);
  const nodesOf = async (proxy: Warren) =>
    (await busyGroups(proxy))
      .map(({ node }) => node)
      .sort()
      .join("");
  for (const proxy of proxies) await until(async () => (await nodesOf(proxy)) === "aaaabbbbcccc");
  expect(
    logged(/the group of queue "queue-\d+" in vhost "\/" moved from node a to node [bc], to balance/),
  ).toHaveLength(8);

  const groups = await busyGroups(first);
  const [onB, onC] = ["b", "c"].map((name) =>
    JSON.parse(groups.find(({ node }) => node === name)!.name.slice("queue ".length)),
  );
  const { channel } = await open(first.url);
  await channel.assertExchange("joining", "direct");
  await channel.assertQueue("joined");
  for (const queue of [onB, onC, "joined"]) await channel.bindQueue(queue, "joining", queue);
  const joined = await Sequence.open(first.url, { exchange: "joining", routingKey: "joined" });
  await joined.flow(50).consume(second.url, "joined");
  await until(async () => {
    const group = (await busyGroups(first)).find(({ name }) => name === 'exchange "joining"');
    return group && !("note" in group) && logged(/since a binding joined it/).length >= 2;
  });
  await joined.more();

  expect(await joined.finish()).toEqual(IN_ORDER);
  expect(await stop()).toMatchObject({ wrong: [] });
  expect(logged(/order (was|may be) lost|broken invariant|loop.* failed/)).toEqual([]);
});
