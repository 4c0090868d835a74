/** One worker: a whole proxy, but for the listening sockets, which the main process holds. */

import type { ServerResponse } from "node:http";
import type { Server, Socket } from "node:net";
import { availableParallelism } from "node:os";
import { type Config, parseConfig, parseConfigFile } from "../../config/config.ts";
import { MAX_WORKERS } from "../../config/schema.ts";
import type { Address } from "../../support/address.ts";
import { UserError } from "../../support/errors.ts";
import type { Log } from "../../support/log.ts";
import type { RunningProxy } from "../proxy.ts";
import type { Port, ProcessIdentity, ProxyProcess } from "./process.ts";
import {
  type ConfigSource,
  isForAmqp,
  type MainCalls,
  type MainSettings,
  PROTOCOL_VERSION,
  type Start,
  type WorkerCalls,
} from "./protocol.ts";

const FIXED_KEYS = ["listen", "admin", "managementListen", "workers"] as const;
const RETIRED_POLL_MS = 100;

interface Service {
  readonly proxy: RunningProxy;
  metrics(): unknown[];
  report(question: unknown): unknown;
  shutdown(): Promise<void>;
}

export type StartService = (config: Config, log: Log, process: ProxyProcess) => Promise<Service>;

export class ProxyWorker implements WorkerCalls, ProxyProcess {
  identity!: ProcessIdentity;
  retired = false;
  refusedChange = false;
  connectionsElsewhere = 0;
  /** Resolves once it has stopped, whoever asked for that. */
  readonly ended: Promise<void>;
  readonly #main: MainCalls;
  readonly #startService: StartService;
  readonly #createLog: (identity: ProcessIdentity) => Log;
  readonly #servers = new Map<Port, { readonly server: Server; open: number }>();
  #log!: Log;
  #service: Service | undefined;
  #starting: Promise<unknown> | undefined;
  #settings!: MainSettings;
  #retirement: NodeJS.Timeout | undefined;
  #stopping = false;
  #onEnded!: () => void;

  constructor(main: MainCalls, startService: StartService, createLog: (identity: ProcessIdentity) => Log) {
    this.#main = main;
    this.#startService = startService;
    this.#createLog = createLog;
    this.ended = new Promise((resolve) => (this.#onEnded = resolve));
  }

  async start({ version, identity, source, workers }: Start): Promise<MainSettings> {
    if (version !== PROTOCOL_VERSION) throw new UserError("the installed version needs a restart");
    const config = configOf(source);
    this.identity = identity;
    this.#settings = mainSettingsOf(config, workers);
    this.#log = this.#createLog(identity);
    this.#log.level = config.logLevel;
    const starting = this.#startService(shareOf(config, this.#settings.workers), this.#log, this);
    this.#starting = starting.catch(() => {});
    this.#service = await starting;
    return this.#settings;
  }

  async obstacle(): Promise<string | null> {
    const { proxy } = this.#service!;
    return proxy.ready() ? null : proxy.fleet.reason() || "it is not ready";
  }

  async listen(port: Port, server: Server, address: Address): Promise<Address> {
    this.#servers.set(port, { server, open: 0 });
    server.once("close", () => {
      this.#servers.delete(port);
      this.#main.close(port).catch(() => {});
    });
    // An HTTP server starts to keep its deadlines at this.
    server.emit("listening");
    return this.#main.open({ port, address });
  }

  async take(
    { port, connectionsElsewhere }: Parameters<WorkerCalls["take"]>[0],
    socket: Socket,
  ): Promise<boolean> {
    const served = this.#servers.get(port);
    if (!served) {
      socket.destroy();
      return false;
    }
    const { server } = served;
    served.open++;
    socket.once("close", () => {
      served.open--;
      if (isForAmqp(port)) this.#main.disconnected().catch(() => {});
    });
    this.connectionsElsewhere = connectionsElsewhere;
    // What the server would have done, had it accepted the connection itself.
    socket.allowHalfOpen = (server as { allowHalfOpen?: boolean }).allowHalfOpen === true;
    if (served.open > server.maxConnections) socket.destroy();
    else server.emit("connection", socket.resume());
    return true;
  }

  async reload(source: ConfigSource): Promise<MainSettings> {
    const { proxy } = this.#service!;
    const before = proxy.config();
    const read = configOf(source);
    // How many workers a later generation has is nothing to this one.
    const config = this.retired ? { ...read, workers: before.workers } : read;
    const changed = FIXED_KEYS.filter((key) => JSON.stringify(before[key]) !== JSON.stringify(config[key]));
    if (changed.length > 0) {
      throw new UserError(`changing ${changed.join(" or ")} needs a restart, or an upgrade with SIGUSR2`);
    }
    if (!this.#stopping) await proxy.reload(shareOf(config, this.#settings.workers));
    this.#log.level = config.logLevel;
    return (this.#settings = mainSettingsOf(config, this.#settings.workers));
  }

  async markRefused(isRefused: boolean): Promise<void> {
    this.refusedChange = isRefused;
  }

  async retire({ upgradeTimeoutMs }: MainSettings): Promise<void> {
    if (this.#stopping || !this.#service) return this.stop();
    const { gate } = this.#service.proxy;
    const sinceMs = performance.now();
    this.retired = true;
    // A browser or Prometheus would keep its connection, and go on hearing from the old code.
    for (const { server } of this.#servers.values()) {
      server.prependListener("request", (_, response: ServerResponse) => (response.shouldKeepAlive = false));
    }
    this.#settings = { ...this.#settings, upgradeTimeoutMs };
    this.#retirement = setInterval(() => {
      const isLate = performance.now() - sinceMs > (this.#settings.upgradeTimeoutMs ?? Infinity);
      if (gate.open > 0 && !isLate) return;
      if (gate.open > 0) this.#log.warn({ connections: gate.open }, "upgradeTimeout has passed");
      void this.stop();
    }, RETIRED_POLL_MS);
  }

  async stop(): Promise<void> {
    if (this.#stopping) return;
    this.#stopping = true;
    clearInterval(this.#retirement);
    await this.#starting;
    await this.#service?.shutdown();
    await this.#main.finish(await this.metrics()).catch(() => {});
    this.#onEnded();
  }

  async metrics(): Promise<unknown[]> {
    return this.#service?.metrics() ?? [];
  }

  async report(question: unknown): Promise<unknown> {
    return this.#service?.report(question) ?? null;
  }

  allReports(question: unknown): Promise<unknown[]> {
    return this.#main.allReports(question);
  }

  allMetrics(): Promise<unknown[][]> {
    return this.#main.allMetrics();
  }
}

export function configOf({ file, text, isSidecar }: ConfigSource): Config {
  if (!isSidecar) return parseConfigFile(file, text);
  const config = parseConfig(JSON.parse(text));
  return { ...config, isSidecar, nodes: config.nodes.map((node) => ({ ...node, management: [] })) };
}

export function mainSettingsOf(config: Config, counted?: number): MainSettings {
  const { logLevel, shutdownTimeoutMs, upgradeTimeoutMs } = config;
  const wanted = config.workers === "auto" ? Math.min(availableParallelism(), MAX_WORKERS) : config.workers;
  return { workers: counted ?? wanted, logLevel, shutdownTimeoutMs, upgradeTimeoutMs };
}

/** Connections are dealt in turn, so each worker takes an equal part of the limits that it keeps alone. */
function shareOf(config: Config, workers: number): Config {
  const { processBytes, messageBytes, clientBytes, connectionsPerSecond } = config.limits;
  const roomForOneMessage = Math.min(processBytes, messageBytes + clientBytes);
  const limits = {
    ...config.limits,
    processBytes: Math.max(Math.ceil(processBytes / workers), roomForOneMessage),
    connectionsPerSecond: connectionsPerSecond && connectionsPerSecond / workers,
  };
  return { ...config, limits };
}
