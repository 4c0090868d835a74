import { randomBytes } from "node:crypto";
import { join } from "node:path";
import { setTimeout as sleep } from "node:timers/promises";
import { type Config, parseConfig } from "../config/config.ts";
import { Demo } from "../dev/demo/demo.ts";
import { startDevNodes } from "../dev/dev-nodes.ts";
import { checkFree } from "../dev/ports.ts";
import { ADMIN, type Rabbit } from "../dev/rabbit.ts";
import { type Address, formatAddress } from "../support/address.ts";
import { messageOf, UserError } from "../support/errors.ts";
import { createLog } from "../support/log.ts";
import { isLoopback } from "../support/loopback.ts";
import type { DevTls } from "./certs-dev.ts";
import type { DevOptions } from "./dev.ts";
import { type Service, startService } from "./service.ts";
import { stopRequested } from "./signals.ts";

const CLUSTER = "cluster";
const READY_TIMEOUT_MS = 30_000;
const REVIVE_AFTER_MS = 5000;
const WATCH_INTERVAL_MS = 100;

const say = (text: string): void => void process.stdout.write(`${text}\n`);

/** The brokers are tied to this process, so any way out of it ends them too. */
export async function runDev(options: DevOptions): Promise<void> {
  const stopping = stopRequested(["SIGINT", "SIGTERM", "SIGHUP"]);
  const log = createLog({ level: "warn", format: readableLine });
  if (options.demo && !isLoopback(reachable(options.listen).host)) {
    throw new UserError("--demo connects over loopback: give --listen a loopback address, or 0.0.0.0");
  }
  // Before the nodes, which take seconds to start.
  for (const key of ["listen", "admin", "tls"] as const) {
    const address = options[key];
    if (!address) continue;
    await checkFree(address).catch((error: unknown) => {
      throw new UserError(`${messageOf(error)}; choose another with --${key}`);
    });
  }

  const cluster = options.cluster === true;
  // Brokers that were once independent cannot become a cluster with their data.
  const dir = cluster ? join(options.dir, CLUSTER) : options.dir;
  const starting = startDevNodes({ dir, count: options.nodes, cluster, progress: say });
  const nodes = await Promise.race([starting, stopping.then(() => undefined)]);
  if (!nodes) process.exit(0);
  const demo = options.demo ? new Demo(nodes, cluster) : undefined;
  const tls = options.tls && (await (await import("./certs-dev.ts")).prepareDevTls(options.dir, options.tls));
  const service = await startService(devConfig(options, nodes, tls), log, { demo: demo?.routes });
  const { proxy } = service;
  await Promise.race([untilUp(service), stopping]);
  const url = `amqp://${ADMIN.username}:${ADMIN.password}@${formatAddress(reachable(proxy.address))}`;
  await Promise.race([demo?.start(url, proxy.fleet), stopping]).catch((error: unknown) => {
    throw new UserError(`the demo's traffic cannot start: ${messageOf(error)}`);
  });
  say(welcome(service, nodes, options));
  if (tls) say(tls.welcome(proxy.tlsAddress!).join("\n"));
  log.level = "info";

  const reviving = new AbortController();
  // In the demo, that is a button.
  if (!demo) for (const node of nodes) void keepReviving(node, reviving.signal);
  await stopping;
  reviving.abort();

  say("\nStopping the nodes. Their data is kept.");
  await demo?.stop();
  await service.shutdown();
  await Promise.all(nodes.map((node) => node.stop().then(() => node.close())));
  await log.drain();
  process.exit(0);
}

function devConfig(
  { listen, admin, cluster }: DevOptions,
  nodes: readonly Rabbit[],
  tls: DevTls | undefined,
): Config {
  return parseConfig({
    listen: formatAddress(listen),
    admin: formatAddress(admin),
    ...(!isLoopback(admin.host) && { adminToken: randomBytes(16).toString("hex") }),
    nodes: cluster ? [entryOf(CLUSTER, nodes)] : nodes.map((node) => entryOf(node.name, [node])),
    balance: "auto",
    // Both passwords are public, and --listen may be any address.
    loopbackUsers: ["guest", ADMIN.username],
    ...(tls && { tls: tls.config }),
  });
}

function entryOf(name: string, brokers: readonly Rabbit[]): object {
  return {
    name,
    url: brokers.map(({ url }) => url),
    management: brokers.map(({ managementUrl }) => managementUrl),
  };
}

/** A listener on every address is reached from this machine over loopback. */
function reachable({ host, port }: Address): Address {
  return { host: host === "0.0.0.0" ? "127.0.0.1" : host === "::" ? "::1" : host, port };
}

/** Gives up quietly: by then the log has said what keeps a node out. */
async function untilUp({ proxy }: Service): Promise<void> {
  const deadlineMs = performance.now() + READY_TIMEOUT_MS;
  const joining = (): boolean =>
    proxy.fleet.nodes().some(({ state }) => state === "down" || state === "syncing");
  while ((!proxy.ready() || joining()) && performance.now() < deadlineMs) await sleep(WATCH_INTERVAL_MS);
}

/** Brings back a node that the user killed, so that both halves of a failover can be seen. */
async function keepReviving(node: Rabbit, stopped: AbortSignal): Promise<void> {
  while (!stopped.aborted) {
    await sleep(WATCH_INTERVAL_MS);
    if (node.running || stopped.aborted) continue;
    say(`Node ${node.name} has ended. It starts again in ${REVIVE_AFTER_MS / 1000} s.`);
    await sleep(REVIVE_AFTER_MS);
    if (stopped.aborted) return;
    await node.start().then(
      () => say(`Node ${node.name} is running again as process ${node.pid}.`),
      (error: unknown) => stopped.aborted || say(messageOf(error)),
    );
  }
}

function welcome(
  { proxy, adminAddress }: Service,
  nodes: readonly Rabbit[],
  { demo: isDemo, cluster }: DevOptions,
): string {
  const noun = cluster ? "broker" : "node";
  const { adminToken } = proxy.config();
  const dashboard = `http://${formatAddress(reachable(adminAddress))}/${adminToken ? `#token=${adminToken}` : ""}`;
  const home = proxy.fleet.nodes().find((node) => node.home)?.name;
  const running = nodes.filter((node) => node.running);
  const victim = running.find(({ name }) => cluster || name === home);
  return [
    "",
    `Warren is ${proxy.ready() ? "ready" : "not ready yet"} at amqp://guest:guest@${formatAddress(reachable(proxy.address))}`,
    "",
    ...running.map(
      ({ name, host, port, managementUrl, pid }) =>
        `  ${noun} ${name}   ${host}:${port}   ${managementUrl}   process ${pid}${name === home ? "   home" : ""}`,
    ),
    "",
    "Next:",
    `  Open the dashboard${isDemo ? `, and kill a ${noun}` : ""}:  ${dashboard}`,
    "  Connect any AMQP 0-9-1 client to the URL above.",
    ...(cluster
      ? ["  Declare queues with x-queue-type: quorum, so that every broker has their messages."]
      : []),
    ...(victim && nodes.length > 1 && !isDemo
      ? [`  Kill ${cluster ? "a broker" : "the home"}:  kill -9 ${victim.pid}   (your client carries on)`]
      : []),
    "  Stop with Ctrl-C.",
    "",
  ].join("\n");
}

/** Values stay JSON, so a client's text cannot forge a line or drive the terminal. */
function readableLine(line: string): string {
  const { time, level, msg, ...fields } = JSON.parse(line) as Record<string, unknown>;
  const details = Object.entries(fields).map(([key, value]) => ` ${key}=${JSON.stringify(value)}`);
  const clock = new Date(String(time)).toTimeString().slice(0, 8);
  return `${clock} ${String(level)} ${JSON.stringify(msg ?? "").slice(1, -1)}${details.join("")}\n`;
}
