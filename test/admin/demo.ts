import type { Page } from "playwright-core";
import { Child } from "../../src/dev/child.ts";
import { CLI, onCleanup, tempDir, until } from "../support/index.ts";

/** Runs the built `warren dev --demo` with three nodes. */
export async function startDemo(...flags: string[]) {
  const args = ["dev", "--demo", "--listen", "0", "--admin", "0", "--dir", tempDir(), ...flags];
  const child = new Child([process.execPath, CLI, ...args]);
  onCleanup(() => child.kill());
  await until(() => !child.running || child.output.includes("Stop with Ctrl-C"), { timeoutMs: 200_000 });
  if (!child.running) throw new Error(child.output);
  return {
    child,
    url: /amqp:\/\/\S+/.exec(child.output)![0],
    dashboardUrl: /kill a \w+: +(\S+)/.exec(child.output)![1],
  };
}

export const card = (page: Page, name: string) => page.getByRole("article", { name: `Node ${name}` });

export const untilShown = (page: Page, name: string, state: string) =>
  card(page, name).locator(".badge").getByText(state, { exact: true }).waitFor({ timeout: 90_000 });

export const press = (page: Page, name: string) => page.getByRole("button", { name, exact: true }).click();
