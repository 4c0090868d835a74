/** A moment with no home, and the clients whose non-durable topology the next home may lack. */

import { expect, test } from "vitest";
import type { NodeMode } from "../../src/core/fleet-view.ts";
import { Stage } from "./stage.ts";

const DECLARE = { name: "queue.declare", queue: "q", durable: false } as const;

/** Node `a` is the home until it fails, when `b` is fenced. `b` then takes over. Returns the client's closes. */
function closesAfter(meanwhile: (stage: Stage, client: ReturnType<Stage["connect"]>) => void) {
  const stage = new Stage({ a: "up", b: "up" });
  const client = stage.connect();
  client.send(1, DECLARE);
  stage.setModes({ a: "up", b: "joining" });
  meanwhile(stage, client);
  const modes: Record<string, NodeMode> = { a: "down", b: "joining" };
  const nodes = Object.entries(modes).map(([name, mode]) => ({ name, id: name, mode, generation: 0 }));
  stage.later(() => stage.hub.setFleet({ home: undefined, reason: "b is stale", nodes }));
  stage.setModes({ b: "up", a: "down" });
  return client.got.filter(({ name }) => name === "connection.close");
}

test("a client stays if the next home was only fenced, and took all that it declared", () => {
  expect(closesAfter((_, client) => client.send(1, { ...DECLARE, queue: "later" }))).toEqual([]);
});

test.each<[string, Parameters<typeof closesAfter>[0]]>([
  [
    "was away",
    (stage) => {
      stage.setModes({ a: "up", b: "down" });
      stage.setModes({ a: "up", b: "joining" });
    },
  ],
  [
    "did not take one of its declares",
    (stage, client) => {
      stage.link("b").block();
      client.send(1, { ...DECLARE, queue: "later" });
    },
  ],
  ["has been found to lack something", ({ hub }) => hub.disagree(hub.nodes[1], "it lacks a queue")],
])("a client is closed, to declare again, if the next home %s", (_, meanwhile) => {
  expect(closesAfter(meanwhile)).toMatchObject([
    { replyCode: 320, replyText: expect.stringContaining("declare non-durable topology again") },
  ]);
});
