import { type Command, Option } from "commander";
import type { MainProcess } from "../proxy/processes/main.ts";
import { UserError } from "../support/errors.ts";
import { addressOption, example } from "./options.ts";
import type { SidecarFlags } from "./sidecar.ts";
import { stopRequested } from "./signals.ts";

interface ProxyFlags extends SidecarFlags {
  readonly config?: string;
  readonly child?: boolean;
}

export function addProxy(program: Command): void {
  const sidecarOptions = [
    new Option("--listen <address>", "where clients connect (default: 127.0.0.1:5672)").argParser(
      addressOption,
    ),
    new Option(
      "--admin <address>",
      "the dashboard, metrics and health checks (default: 127.0.0.1:15680)",
    ).argParser(addressOption),
    new Option(
      "--password-file <file>",
      "the password, read again as it changes; or set WARREN_PASSWORD",
    ).env("WARREN_PASSWORD_FILE"),
    new Option("--tls-ca <file>", "the CAs that verify amqps:// brokers (default: the public ones)").env(
      "WARREN_TLS_CA",
    ),
    new Option("--tls-cert <file>", "the certificate shown to them, reloaded when it changes").env(
      "WARREN_TLS_CERT",
    ),
    new Option("--tls-key <file>", "its key (default: in the certificate's file)").env("WARREN_TLS_KEY"),
  ];
  const command = program
    .command("proxy")
    .summary("run the proxy")
    .description(
      "Run the proxy, from a config file or as a sidecar. SIGHUP reloads its files; SIGUSR2 upgrades in place; SIGTERM finishes work, then exits.",
    )
    .argument("[urls...]", "for a sidecar: each broker of one cluster, as amqp[s]://USER@HOST[:PORT][/VHOST]")
    .option("-c, --config <file>", "the YAML config")
    .addOption(new Option("--child").hideHelp())
    .addHelpText(
      "after",
      example(
        "warren proxy --config warren.yaml",
        "warren proxy --password-file password amqp://sidecar@rabbit-1/sidecars amqp://rabbit-2",
      ),
    )
    .action(async (urls: string[], flags: ProxyFlags) => {
      if (!flags.child && (flags.config === undefined) === (urls.length === 0))
        throw new UserError("give either --config or the brokers' URLs");
      const stray = sidecarOptions.find(
        (option) => command.getOptionValueSource(option.attributeName()) === "cli",
      );
      if (stray && urls.length === 0)
        throw new UserError(`${stray.long} goes with URLs; with --config, the file says it`);
      await (flags.child ? runChild() : runMain(urls, flags));
      // A stalled reader of the log would otherwise keep the process alive.
      process.exit(0);
    });
  for (const option of sidecarOptions) command.addOption(option.helpGroup("For a sidecar:"));
}

async function runMain(urls: readonly string[], flags: ProxyFlags): Promise<void> {
  const stopping = stopRequested();
  const starting = import("./proxy-run.ts").then(({ startMain }) => startMain(urls, flags));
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
