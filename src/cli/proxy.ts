import type { Command } from "commander";
import type { Config } from "../config/config.ts";
import { messageOf, UserError } from "../support/errors.ts";
import { example } from "./options.ts";
import { stopRequested } from "./signals.ts";

const FIXED_KEYS = ["listen", "admin", "managementListen"] as const;

export function addProxy(program: Command): void {
  program
    .command("proxy")
    .summary("run the proxy")
    .description("Run the proxy. SIGHUP reloads the file; SIGTERM finishes work, then exits.")
    .requiredOption("-c, --config <file>", "the YAML config")
    .addHelpText("after", example("warren proxy --config warren.yaml"))
    .action(({ config }: { config: string }) => runProxy(config));
}

async function runProxy(file: string): Promise<void> {
  const stopping = stopRequested();
  const starting = start(file);
  // Signals are handled one at a time, and one that comes during start-up waits for it.
  let work: Promise<unknown> = starting;
  const onHangup = (): void => {
    work = work.then(async () => (await starting).reload()).catch(() => {});
  };
  process.on("SIGHUP", onHangup);

  const running = await starting;
  await running.stop(await stopping);
  // A stalled reader of the log would otherwise keep the process alive.
  process.exit(0);
}

interface Running {
  reload(): Promise<void>;
  stop(signal: NodeJS.Signals): Promise<void>;
}

async function start(file: string): Promise<Running> {
  const { loadConfig } = await import("../config/config.ts");
  const config = await loadConfig(file);
  const { createLog } = await import("../support/log.ts");
  const { startService } = await import("./service.ts");
  const log = createLog({ level: config.logLevel });
  const service = await startService(config, log);
  let stopped = false;

  return {
    async reload() {
      if (stopped) return;
      try {
        const next = await loadConfig(file);
        refuseFixedChanges(config, next);
        await service.proxy.reload(next);
        log.level = next.logLevel;
        log.info({ file }, "config reloaded");
      } catch (error) {
        log.error({ reason: messageOf(error) }, "config not reloaded; the one before stays in force");
      }
    },
    async stop(signal) {
      stopped = true;
      log.info({ signal }, "stopping");
      await service.shutdown();
      log.info("stopped");
      await log.drain();
    },
  };
}

function refuseFixedChanges(current: Config, next: Config): void {
  const changed = FIXED_KEYS.filter((key) => JSON.stringify(current[key]) !== JSON.stringify(next[key]));
  if (changed.length > 0) throw new UserError(`changing ${changed.join(" or ")} needs a restart`);
}
