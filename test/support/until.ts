import { setTimeout as sleep } from "node:timers/promises";

type Falsy = false | 0 | "" | null | undefined;

/**
 * Resolves to the condition's first truthy value. A condition that throws is tried again, and one that
 * hangs still meets the deadline.
 */
export async function until<T>(
  condition: () => T | Promise<T>,
  { timeoutMs = 60_000, intervalMs = 25, what = String(condition) } = {},
): Promise<Exclude<T, Falsy>> {
  // Made here so that its stack names the test.
  const failure = new Error(`not true within ${timeoutMs} ms: ${what}`);
  const deadline = new AbortController();
  const timer = setTimeout(() => deadline.abort(), timeoutMs);
  const expired = new Promise<undefined>((resolve) => {
    deadline.signal.addEventListener("abort", () => resolve(undefined));
  });
  try {
    while (!deadline.signal.aborted) {
      try {
        const value = await Promise.race([condition(), expired]);
        if (value) return value as Exclude<T, Falsy>;
      } catch (error) {
        failure.cause = error;
      }
      await sleep(intervalMs);
    }
    throw failure;
  } finally {
    clearTimeout(timer);
  }
}
