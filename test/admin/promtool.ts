import { run } from "../../src/dev/child.ts";
import { obtainProgram } from "../../src/dev/debian-packages.ts";

/** Rejects unless it exits with 0. */
export async function promtool(...args: string[]) {
  const { path, env } = await obtainProgram("promtool", ["prometheus"]);
  // `check metrics` reads only its standard input.
  const command = args[1] === "metrics" ? ["sh", "-c", '"$0" "$1" "$2" < "$3"', path] : [path];
  return run([...command, ...args], { env: { ...process.env, ...env } });
}

/** A scrape's values, by name and labels as they are written. */
export async function seriesOf(answer: Response): Promise<Record<string, number>> {
  const lines = (await answer.text()).matchAll(/^(warren_.*) (\S+)$/gm);
  return Object.fromEntries(Array.from(lines, ([, series, value]) => [series, Number(value)]));
}
