import { expect, test } from "vitest";
import { withTypes } from "../../src/core/drain/bindings.ts";
import { tableOf } from "../../src/fleet/definitions/methods.ts";
import { Stage } from "./stage.ts";

const bind = (values: Record<string, unknown>) =>
  ({
    name: "queue.bind",
    ticket: 0,
    nowait: false,
    queue: "q",
    exchange: "x",
    routingKey: "",
    arguments: tableOf(values),
  }) as const;

test("a client's own typed binding stands for a listed one only if their values agree", () => {
  expect(withTypes([bind({ n: 1 })], [bind({ n: 1 })])).toEqual([bind({ n: 1 })]);
  expect(() => withTypes([bind({ n: 2 })], [bind({ n: 1 })])).toThrow(/another connection/);
});

test("an unbind with its arguments in another order is remembered as the end of that binding", () => {
  const stage = new Stage({ a: "up" });
  const client = stage.connect();
  client.send(1, { name: "queue.declare", queue: "q", exclusive: true });
  client.send(1, bind({ a: "1", z: "2" }));
  const [{ owned }] = stage.hub.clients;
  expect(owned.declared("q")!.bindings).toHaveLength(1);
  client.send(1, { ...bind({ z: "2", a: "1" }), name: "queue.unbind" });
  expect(owned.declared("q")!.bindings).toEqual([]);
});
