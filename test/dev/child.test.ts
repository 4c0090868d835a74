import { expect, test } from "vitest";
import { Child, run } from "../../src/dev/child.ts";
import { isRunning, until } from "../support/index.ts";

const CHILD = new URL("../../dist/dev/child.js", import.meta.url).href;

test("a frozen child and its own children end when the parent is killed", async () => {
  const pids: number[] = [];
  const script = `
    const { Child } = await import(${JSON.stringify(CHILD)});
    new Child(["sh", "-c", "sleep 600 & echo $!; echo $$; wait"], { onLine: console.log });`;
  const parent = new Child([process.execPath, "--input-type=module", "-e", script], {
    onLine: (line) => pids.push(Number(line)),
  });
  await until(() => pids.length === 2);
  process.kill(pids[1], "SIGSTOP");
  expect(pids.map(isRunning)).toEqual([true, true]);

  await parent.kill();
  await until(() => !pids.some(isRunning));
});

test("a command that fails or overruns says so", async () => {
  await expect(run(["sh", "-c", "echo why >&2; exit 3"])).rejects.toThrow("sh exited with 3: why");
  await expect(run(["sleep", "600"], { timeoutMs: 50 })).rejects.toThrow("sleep was killed by SIGKILL");
});
