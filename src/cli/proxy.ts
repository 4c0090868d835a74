import { type Command, Option } from "commander";
import type { MainProcess } from "../proxy/processes/main.ts";
import { example } from "./options.ts";
import { stopRequested } from "./signals.ts";

export function addProxy(program: Command): void {
  program
    .command("proxy")
    .summary("run the proxy")
    .description(
      "Run the proxy. SIGHUP reloads the file; SIGUSR2 upgrades in place; SIGTERM finishes work, then exits.",
    )
    .requiredOption("-c, --config <file>", "the YAML config")
    .addOption(new Option("--child").hideHelp())
    .addHelpText("after", example("warren proxy --config warren.yaml"))
    .action(async ({ config, child }: { config: string; child?: boolean }) => {
      await (child ? runChild() : runMain(config));
      // A stalled reader of the log would otherwise keep the process alive.
      process.exit(0);
    });
}

async function runMain(file: string): Promise<void> {
  const stopping = stopRequested();
  const starting = import("./proxy-run.ts").then(({ startMain }) => startMain(file));
  // A signal that comes during start-up waits for it.
  const on = (signal: NodeJS.Signals, act: (main: MainProcess) => Promise<void>): unknown =>
    process.on(signal, () => void starting.then(({ main }) => act(main)).catch(() => {}));
  on("SIGHUP", (main) => main.reload());
  on("SIGUSR2", (main) => main.upgrade());

  const { main, log } = await starting;
  log.info({ signal: await stopping }, "stopping");
  await main.stop();
  log.info("stopped");
  await log.drain();
}

async function runChild(): Promise<void> {
  // A terminal sends its signals to every process. The main one acts on them for all.
  for (const signal of ["SIGINT", "SIGHUP", "SIGUSR2"]) process.on(signal, () => {});
  const stopping = stopRequested(["SIGTERM"]);
  const { serveAsChild } = await import("./proxy-run.ts");
  await serveAsChild(stopping);
}
