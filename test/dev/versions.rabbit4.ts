import { expect, test } from "vitest";
import { startNode } from "../support/index.ts";

test("a broker runs the version that the run has chosen, unless it is given its own", async () => {
  const nodes = await Promise.all([startNode("a"), startNode("b", { version: "system" })]);
  const [chosen, own] = await Promise.all(nodes.map((node) => node.api<any>("GET", "/overview")));
  expect(chosen.rabbitmq_version).toBe("4.2.5");
  expect(own.rabbitmq_version).not.toBe("4.2.5");
});
