import { PassThrough } from "node:stream";
import { expect, test } from "vitest";
import { createLog } from "../../src/support/log.ts";
import { until } from "../support/until.ts";

test("Q1: a stalled reader costs a bounded backlog, and every dropped line is counted and reported", async () => {
  const stream = new PassThrough();
  const log = createLog({ stream });
  const child = log.child({ client: 1 });
  for (let line = 0; line < 5000; line++) child.info("é".repeat(1000));
  expect(stream.writableLength).toBeLessThan(1.01 * 1024 * 1024);
  expect(log.droppedLines()).toBeGreaterThan(4000);

  let text = "";
  stream.setEncoding("utf8").on("data", (chunk) => (text += chunk));
  await until(() => text.includes("dropped"));
  const lines = text
    .trimEnd()
    .split("\n")
    .map((line) => JSON.parse(line));
  expect(lines.pop()).toMatchObject({ level: "warn", lines: log.droppedLines() });
  expect(lines.length + log.droppedLines()).toBe(5000);
});

test("Q1: lines for a reader that is gone are counted", async () => {
  const stream = new PassThrough().destroy(new Error("EPIPE"));
  const log = createLog({ stream });
  log.info("one");
  log.info("two");
  await log.drain(60_000);
  expect(log.droppedLines()).toBe(2);
});
