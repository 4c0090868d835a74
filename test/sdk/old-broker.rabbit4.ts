import { expect, test } from "vitest";
import { startNode } from "../support/index.ts";
import { freshName, inspector, open } from "./support.ts";

test("a reply address over which RabbitMQ 3 closes the connection is given up after one more try", async () => {
  const { url } = await startNode("a", { version: "3.13.7", management: false });
  const [{ mq, count }, broker, queue] = [await open({ url }), await inspector(url), freshName()];
  const statuses: string[] = [];
  mq.on("status", ({ type }) => statuses.push(type));
  await mq.consumeMessage(queue, () => "pong", { reply: true });
  await broker.publish(queue, "ping", { replyTo: "amq.rabbitmq.reply-to.g2dk.abc" });
  await expect.poll(() => count("handled")).toBe(1);
  await mq.sendMessage(freshName(), "next");
  expect(statuses.filter((type) => type === "disconnected")).toHaveLength(2);
  expect(statuses).toContain("reply-dropped");
});
