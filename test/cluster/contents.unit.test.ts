/** Answers as a broker's management API gives them, for states that a test broker will not hold on demand. */

import { expect, test } from "vitest";
import { parseConfig } from "../../src/config/config.ts";
import { mayHoldMessages, readContents, totalMessages } from "../../src/fleet/rabbit/depths.ts";
import { Management } from "../../src/fleet/rabbit/management.ts";
import { SYSTEM } from "../../src/fleet/rabbit/system.ts";

type Answers = { queues?: object[]; exchanges?: object[] };

function contentsOf(brokers: Record<string, Answers | undefined>) {
  const url = Object.keys(brokers).map((name) => `amqp://${name}`);
  const [node] = parseConfig({ nodes: [{ name: "a", url }] }).nodes;
  const request = async ({ origin, path }: any): Promise<any> => {
    const answers = brokers[new URL(origin).hostname];
    if (!answers) throw new Error("it is down");
    const body = answers[/^\/api\/(\w+)/.exec(path)![1]] ?? [];
    return { statusCode: 200, body: { text: async () => JSON.stringify(body) } };
  };
  const host = { ...SYSTEM, http: () => ({ destroyed: false, request, destroy: async () => {} }) };
  return readContents(new Management(host, node), { host, node, address: node.addresses[0] }, false);
}

const EMPTY = {
  vhost: "/",
  name: "q",
  type: "quorum",
  messages: 0,
  messages_ready: 0,
  messages_unacknowledged: 0,
};
const LED = { state: "running", leader: "x", members: ["x", "y", "z"], online: ["x", "y"] };
const delayed = (count?: number) => ({
  exchanges: [{ vhost: "/", name: "later", type: "x-delayed-message", messages_delayed: count }],
});

test.each([
  ["is empty with a leader and a majority", {}, false],
  ["may hold anything in a minority", { state: "minority", online: ["x"] }, true],
  ["may hold anything in a minority that 3.10 calls running", { online: ["x"] }, true],
  ["may hold anything while its leader is away", { online: ["y", "z"] }, true],
  ["holds a retry that only its total shows", { messages: 1 }, true],
])("a quorum queue that reads 0 %s", async (_, row, holds) => {
  const queues = await contentsOf({ one: { queues: [{ ...EMPTY, ...LED, ...row }] } });
  expect(queues.map(mayHoldMessages)).toEqual([holds]);
});

test("delayed messages are counted on every broker of a cluster", async () => {
  expect(totalMessages(await contentsOf({ one: delayed(0), two: delayed(2), three: delayed(3) }))).toBe(5);
  expect(await contentsOf({ one: delayed(0), two: delayed(0) })).toEqual([]);
  expect(await contentsOf({ one: delayed(0), two: undefined })).toMatchObject([{ counted: false }]);
});
