/** `warren worker` from its flags to its exit. */

import { brokerName, optionalText, queueName } from "../sdk/base/checks.ts";
import { connect, type Status } from "../sdk/index.ts";
import { NAME_BYTES } from "../sdk/base/limits.ts";
import { formatAddress } from "../support/address.ts";
import { createLog, type Log } from "../support/log.ts";
import { inheritEnvironment } from "../worker/environment.ts";
import { resolveIdentity } from "../worker/identity.ts";
import { DEFAULT_STREAM } from "../worker/multilang/tuples.ts";
import { Supervisor } from "../worker/supervisor.ts";
import { type Protocol, Worker, type WorkerOptions } from "../worker/worker.ts";
import { connectOptions, loginsOf } from "./broker.ts";
import { queueOptions } from "./queue-flags.ts";
import type { WorkerFlags } from "./worker.ts";

/** Lets a handler that runs into `--timeout` during a stop be reported as that. */
const GRACE_MARGIN_MS = 5000;
const MAX_GRACE_MS = 24 * 86_400_000;

export async function runWorker(
  queue: string,
  command: readonly string[],
  flags: WorkerFlags,
  stopping: Promise<NodeJS.Signals>,
): Promise<void> {
  // This overwrites the command line, where any process could read a password in --url.
  process.title = `warren worker ${queue}`;
  const log = createLog({ level: flags.logLevel });
  const protocol = protocolOf(queue, flags);
  const supervisor = supervisorOf(command, flags, log);
  const { concurrency, timeout: timeoutMs } = flags;

  let worker: Worker | undefined;
  const start = async (): Promise<void> => {
    const client = await connect(connectOptions(`worker ${queue.slice(0, 50)}`, flags));
    client.on("status", (status) => logStatus(log, status));
    const created = new Worker({ ...optionsOf(flags), queue, protocol }, client, supervisor, log);
    const admin =
      flags.admin && (await (await import("../worker/monitor.ts")).serveMonitor(created, flags.admin, log));
    worker = created;
    await worker.start();
    const fields = { queue, protocol: flags.protocol, concurrency, timeoutMs };
    log.info({ ...fields, admin: admin && formatAddress(admin) }, "started");
  };

  try {
    await Promise.race([start(), stopping]);
    log.info({ signal: await stopping }, "stopping");
    await worker?.stop(Math.min(flags.grace ?? timeoutMs + GRACE_MARGIN_MS, MAX_GRACE_MS));
    log.info("stopped");
  } finally {
    await supervisor.close();
    await log.drain();
  }
}

function optionsOf(flags: WorkerFlags): Omit<WorkerOptions, "queue" | "protocol"> {
  const { concurrency, attempts, ordered, reply } = flags;
  return {
    concurrency,
    timeoutMs: flags.timeout,
    maxOutputBytes: flags.maxOutput,
    unpacks: flags.unpack !== false,
    consume: {
      ...queueOptions(flags),
      retry: { attempts, delay: flags.retryDelay, ordered },
      rateLimit: flags.rate,
      reply,
    },
  };
}

function supervisorOf(command: readonly string[], flags: WorkerFlags, log: Log): Supervisor {
  const identity = resolveIdentity(flags.user, flags.group);
  const { env: inherited, withheld } = inheritEnvironment(process.env, loginsOf(flags));
  if (withheld.length > 0) {
    log.info(
      { variables: withheld },
      "these hold a password of the worker's, so handlers do not inherit them",
    );
  }
  const env = { ...inherited, ...identity?.env, ...Object.fromEntries(flags.env ?? []) };
  const { cpu: cpuMs, memory: memoryBytes, openFiles } = flags;
  return new Supervisor({ command, env, identity, cpuMs, memoryBytes, openFiles }, log);
}

/** Names are checked now: later, a bad one would fail every message. */
function protocolOf(queue: string, flags: WorkerFlags): Protocol {
  const { publish, publishType, spout, autoAck, emit = [], conf = [] } = flags;
  queueName(queue);
  if (publish !== undefined) brokerName("--publish", publish, NAME_BYTES);
  optionalText("--publish-type", publishType);
  optionalText("--name", flags.name);
  for (const [, target] of emit) brokerName("the queue of --emit", target, NAME_BYTES);
  if (flags.protocol === "exec") return { type: "exec", publish, publishType, reply: flags.reply };
  return {
    type: spout ? "spout" : "bolt",
    name: flags.name ?? queue,
    emit: spout ? [[DEFAULT_STREAM, queue], ...emit] : emit,
    conf: conf.map(([key, value]) => [key, asJson(value)]),
    maxPending: autoAck ? 1 : flags.maxPending,
    heartbeatTimeoutMs: flags.heartbeatTimeout,
    tickMs: flags.tick,
    autoAck,
  };
}

function asJson(text: string): string {
  try {
    JSON.parse(text);
    return text;
  } catch {
    return JSON.stringify(text);
  }
}

function logStatus(log: Log, { type, ...details }: Status): void {
  const fields = "error" in details ? { ...details, error: details.error.message } : details;
  const isTrouble = "error" in details || type === "blocked" || type === "repeat-possible";
  log[isTrouble ? "warn" : "info"](fields, type);
}
