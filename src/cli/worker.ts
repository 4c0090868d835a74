import { setFlagsFromString } from "node:v8";
import { type Command, InvalidArgumentError, Option } from "commander";
import type { Address } from "../support/address.ts";
import { GiB, KiB, MiB, parseSizeBytes, parseTimeoutMs } from "../support/units.ts";
import { formatSize } from "../worker/failure.ts";
import { addBrokerOptions, addDedupOptions, type BrokerFlags } from "./broker.ts";
import { addressOption, example, integerOption, type Pair, pairsOption } from "./options.ts";
import { addQueueOptions, type QueueFlags } from "./queue-flags.ts";
import { stopRequested } from "./signals.ts";

export interface WorkerFlags extends BrokerFlags, QueueFlags {
  readonly protocol: "exec" | "multilang";
  readonly concurrency: number;
  readonly attempts?: number;
  readonly retryDelay: number;
  readonly ordered?: boolean;
  readonly rate?: { readonly max: number; readonly per: number };
  readonly timeout: number;
  readonly cpu?: number;
  readonly memory?: number;
  readonly openFiles?: number;
  readonly maxOutput: number;
  readonly grace?: number;
  readonly user?: string;
  readonly group?: string;
  readonly env?: readonly Pair[];
  readonly publish?: string;
  readonly publishType?: string;
  readonly reply?: boolean;
  readonly emit?: readonly Pair[];
  readonly spout?: boolean;
  readonly maxPending: number;
  readonly heartbeatTimeout: number;
  readonly tick?: number;
  readonly autoAck?: boolean;
  readonly name?: string;
  readonly conf?: readonly Pair[];
  readonly admin?: Address;
  readonly logLevel: "trace" | "debug" | "info" | "warn" | "error" | "silent";
}

const EXEC_ONLY = ["publish", "publishType", "reply"];
const BOLT_ONLY = ["tick", "autoAck"];
const MULTILANG_ONLY = [...BOLT_ONLY, "emit", "spout", "maxPending", "heartbeatTimeout", "name", "conf"];
const CONSUMER_ONLY = [
  "attempts",
  "retryDelay",
  "ordered",
  "rate",
  "topic",
  "bind",
  "unpack",
  "queueArg",
  "declare",
  "dedup",
  "dedupBy",
];

export function addWorker(program: Command): void {
  const command = program
    .command("worker")
    .summary("handle a queue's messages with any program")
    .description("Handle a queue's messages with any program. SIGTERM finishes running handlers, then exits.")
    .usage("<queue> [options] -- <command...>")
    .argument("<queue>")
    .argument("<command...>", "the handler and its arguments")
    .addOption(
      new Option("--protocol <name>", "a process for each message, or Storm's long-lived ones")
        .choices(["exec", "multilang"])
        .default("exec"),
    )
    .option("--concurrency <n>", "processes at once", integerOption(1, 1024), 1)
    .option(
      "--attempts <n>",
      "in all, before QUEUE.dead (default: 5, or 1 with --reply)",
      integerOption(1, 1_000_000),
    )
    .addOption(duration("--retry-delay", "before the second attempt; it then doubles").default(1000, "1s"))
    .option("--ordered", "hold a key's later messages back while one waits for its retry")
    .option(
      "--rate <n/time>",
      "start at most so many handlers in that time, such as 10/s or 100/5m",
      rateOption,
    )
    .addOption(new Option("--keep-going").hideHelp());
  addQueueOptions(command);
  addDedupOptions(addBrokerOptions(command.optionsGroup("Connection:")))
    .optionsGroup("Supervision:")
    .addOption(duration("--timeout", "for one message").default(30_000, "30s"))
    .addOption(duration("--cpu", "CPU time for one message, descendants included"))
    .addOption(size("--memory", "of one handler, descendants included", MiB, 4096 * GiB))
    .option("--open-files <n>", "of each process", integerOption(8, 2 ** 30))
    .addOption(
      size("--max-output", "of a published stdout, a tuple or a frame", KiB, 128 * MiB).default(
        16 * MiB,
        "16M",
      ),
    )
    .addOption(duration("--grace", "for running handlers after SIGTERM (default: --timeout and 5s)"))
    .option("--user <user>", "run handlers as this user")
    .option("--group <group>", "run handlers in this group (default: the user's)")
    .option("--env <name=value>", "set a variable for handlers; repeatable", pairsOption)
    .optionsGroup("With --protocol exec:")
    .option("--publish <queue>", "publish each handler's stdout there")
    .option("--publish-type <type>", "its content type (default: text or bytes)")
    .option("--reply", "answer each request with the handler's stdout, or with its failure")
    .optionsGroup("With --protocol multilang:")
    .option("--emit <stream=queue>", "publish a stream's emits; repeatable", pairsOption)
    .option("--spout", "the command is a spout, whose default stream goes to the queue")
    .option("--max-pending <n>", "tuples in one process at once", integerOption(1, 10_000), 32)
    .addOption(duration("--heartbeat-timeout", "for start-up, and for an idle bolt").default(30_000, "30s"))
    .addOption(duration("--tick", "send tick tuples this often"))
    .option("--auto-ack", "ack each tuple for a bolt that never does")
    .option("--name <name>", "the component's name (default: the queue's)")
    .option("--conf <key=value>", "a setting for the handshake, as JSON or text; repeatable", pairsOption)
    .optionsGroup("Monitoring:")
    .option("--admin <host:port>", "serve /healthz, /readyz and /metrics", addressOption)
    .addOption(
      new Option("--log-level <level>")
        .choices(["trace", "debug", "info", "warn", "error", "silent"])
        .default("info"),
    )
    .addHelpText(
      "after",
      example(
        "warren worker orders --timeout 10s -- ./ship.sh",
        "warren worker sentences --protocol multilang --emit default=words -- python3 split.py",
      ),
    )
    .action(async (queue: string, handler: string[], flags: WorkerFlags) => {
      refuseMisplaced(command, flags);
      // A fork costs in proportion to this process's memory, which these two keep small.
      if (flags.protocol === "exec") setFlagsFromString("--semi-space-growth-factor=1 --no-opt");
      const stopping = stopRequested();
      const { runWorker } = await import("./worker-run.ts");
      await runWorker(queue, handler, flags, stopping);
      // A stalled reader of the log would otherwise keep the process alive.
      process.exit(0);
    });
}

/** An option that would be ignored is a mistake, such as emits that the user expects to be published. */
function refuseMisplaced(command: Command, flags: WorkerFlags): void {
  const { protocol, spout, autoAck, publish, unpack } = flags;
  const refuse = (names: readonly string[], reason: string): void => {
    const given = command.options.find(
      (option) =>
        names.includes(option.attributeName()) &&
        command.getOptionValueSource(option.attributeName()) === "cli",
    );
    if (given) command.error(`error: ${given.long} ${reason}`);
  };
  if (protocol === "exec") refuse(MULTILANG_ONLY, "needs --protocol multilang");
  else refuse(EXEC_ONLY, "needs --protocol exec; multilang has --emit");
  if (protocol !== "exec" && unpack === false) command.error("error: --no-unpack needs --protocol exec");
  if (publish === undefined) refuse(["publishType"], "needs --publish");
  if (spout) refuse([...BOLT_ONLY, ...CONSUMER_ONLY], "does not apply to a spout");
  if (autoAck) refuse(["maxPending"], "does not go with --auto-ack, which gives one tuple at a time");
}

function rateOption(text: string): WorkerFlags["rate"] {
  const [, max, time = ""] = /^([1-9]\d*)\/(.+)$/.exec(text) ?? [];
  const per = parseTimeoutMs(/^\d/.test(time) ? time : `1${time}`);
  if (max && per) return { max: Number(max), per };
  throw new InvalidArgumentError('It takes a number, "/" and a time, such as 10/s or 100/5m.');
}

function duration(flag: string, description: string): Option {
  return new Option(`${flag} <duration>`, description).argParser((text) => {
    const durationMs = parseTimeoutMs(text);
    if (durationMs !== undefined) return durationMs;
    throw new InvalidArgumentError("It takes a duration of at most 24d, such as 500ms, 30s or 5m.");
  });
}

function size(flag: string, description: string, minBytes: number, maxBytes: number): Option {
  return new Option(`${flag} <size>`, description).argParser((text) => {
    const sizeBytes = parseSizeBytes(text) ?? 0;
    if (sizeBytes >= minBytes && sizeBytes <= maxBytes) return sizeBytes;
    const range = `${formatSize(minBytes)} to ${formatSize(maxBytes)}`;
    throw new InvalidArgumentError(`It takes a size from ${range}, such as 64M.`);
  });
}
