/** Real RabbitMQ brokers on this machine, for `warren dev`, tests and benchmarks. */

import { randomBytes } from "node:crypto";
import { existsSync } from "node:fs";
import { mkdir, rm, writeFile } from "node:fs/promises";
import { join, resolve } from "node:path";
import { setTimeout as sleep } from "node:timers/promises";
import { connect } from "amqplib";
import { messageOf, UserError } from "../support/errors.ts";
import { announceFrom } from "../support/proxy-header.ts";
import { Child, lastLines, run } from "./child.ts";
import { releasePort, reservePort } from "./ports.ts";
import {
  ADMIN,
  rabbitEnvironment,
  type RabbitPorts,
  type RabbitSettings,
  writeRabbitFiles,
} from "./rabbit-files.ts";
import { obtainRabbit, type RabbitInstall, type RabbitVersion } from "./rabbit-install.ts";

export { ADMIN, type RabbitPorts };

const START_TIMEOUT_MS = 180_000;
const STOP_TIMEOUT_MS = 60_000;
const CHECK_TIMEOUT_MS = 10_000;
const CHECK_INTERVAL_MS = 100;

export interface RabbitOptions {
  /** Letters, digits, `_` and `-`. The data belongs to this name. */
  readonly name: string;
  /** Holds the broker's config, log and data. Data already there is used. */
  readonly dir: string;
  /** By default that of `WARREN_RABBITMQ`, or else `system`. */
  readonly version?: RabbitVersion;
  /** On by default. */
  readonly management?: boolean;
  readonly plugins?: readonly string[];
  /** Lines of `rabbitmq.conf`. */
  readonly extraConfig?: string;
  /** Every AMQP connection must start with a PROXY header. */
  readonly proxyProtocol?: boolean;
  /** For the broker's emulator. */
  readonly erlangFlags?: string;
  /** The IPv4 address of the AMQP and management listeners. Loopback by default. */
  readonly host?: string;
  /** Put before every command, such as `["ip", "netns", "exec", "a"]`. That namespace's `lo` must be up. */
  readonly commandPrefix?: readonly string[];
  /** Ports that the caller has reserved. By default the broker reserves its own. */
  readonly ports?: RabbitPorts;
  /** A broker of another name, whose cluster this one joins at its first start. Close that one last. */
  readonly clusterWith?: Rabbit | undefined;
}

export async function reserveRabbitPorts(): Promise<RabbitPorts> {
  return {
    amqp: await reservePort(),
    management: await reservePort(),
    distribution: await reservePort(),
    epmd: await reservePort(),
  };
}

/** A broker that has not been started. */
export async function createRabbit(options: RabbitOptions): Promise<Rabbit> {
  const install = await obtainRabbit(undefined, options.version);
  return new Rabbit(options, install, options.ports ?? (await reserveRabbitPorts()));
}

/** Resolves once a login works, over AMQP and on the management API. */
export async function startRabbit(options: RabbitOptions): Promise<Rabbit> {
  const rabbit = await createRabbit(options);
  try {
    await rabbit.start();
  } catch (error) {
    await rabbit.close();
    throw error;
  }
  return rabbit;
}

export class Rabbit {
  readonly name: string;
  readonly dir: string;
  readonly host: string;
  readonly port: number;
  /** With the login `ADMIN`. */
  readonly url: string;
  readonly managementUrl: string;
  readonly erlangName: string;

  readonly #install: RabbitInstall;
  readonly #ports: RabbitPorts;
  #settings: RabbitSettings;
  readonly #prefix: readonly string[];
  readonly #env: NodeJS.ProcessEnv;
  /** Erlang's name server. Each cluster has its own, so names never clash and no daemon is left behind. */
  readonly #epmd: Child | undefined;
  #broker: Child | undefined;
  #closed = false;

  constructor(options: RabbitOptions, install: RabbitInstall, ports: RabbitPorts) {
    const { name, host = "127.0.0.1", management = true, plugins = [], commandPrefix = [] } = options;
    const peer = options.clusterWith && options.clusterWith.#settings;
    this.name = name;
    this.dir = resolve(options.dir);
    this.host = host;
    this.port = ports.amqp;
    this.url = `amqp://${ADMIN.username}:${ADMIN.password}@${host}:${ports.amqp}`;
    this.managementUrl = `http://${host}:${ports.management}`;
    this.erlangName = `${name}@localhost`;
    this.#install = install;
    this.#ports = ports;
    this.#prefix = commandPrefix;
    this.#settings = {
      erlangName: this.erlangName,
      erlangFlags: options.erlangFlags ?? "",
      dir: this.dir,
      host,
      ports: { ...ports, epmd: (peer?.ports ?? ports).epmd },
      cookie: peer?.cookie ?? randomBytes(24).toString("hex"),
      plugins: management ? ["rabbitmq_management", ...plugins] : plugins,
      proxyProtocol: options.proxyProtocol ?? false,
      extraConfig: options.extraConfig,
      clusterSeed: peer?.erlangName,
    };
    this.#env = { ...install.env, ...rabbitEnvironment(this.#settings) };
    this.#epmd = peer ? undefined : new Child([...commandPrefix, "epmd"], { env: this.#env }).unref();
  }

  /** The broker's own process. It changes with each start. */
  get pid(): number {
    if (!this.#broker?.running) throw new Error(`RabbitMQ node ${this.name} is not running`);
    return this.#broker.pid;
  }

  get running(): boolean {
    return this.#broker?.running ?? false;
  }

  /** It has got through a first start, and has not been wiped since. */
  get hasData(): boolean {
    return existsSync(join(this.dir, "data")) && !existsSync(join(this.dir, "data", "first-start"));
  }

  /** Starts it on the same ports and data. If it is running, this only waits until it answers. */
  async start(): Promise<void> {
    const data = join(this.dir, "data");
    // A first start that was cut short leaves half a database, with nothing of the user's in it.
    const unfinished = join(data, "first-start");
    if (!this.running) {
      if (existsSync(unfinished)) await this.wipe();
      const isNew = !existsSync(data);
      await writeRabbitFiles(this.#settings, isNew);
      await mkdir(data, { recursive: true });
      if (isNew) await writeFile(unfinished, "");
    }
    if (this.#closed) throw new Error(`RabbitMQ node ${this.name} is closed`);
    if (!this.#broker?.running) {
      this.#broker = new Child(this.#command("rabbitmq-server"), { env: this.#env, cwd: this.dir });
    }
    await this.#untilAnswering(this.#broker);
    await rm(unfinished, { force: true });
  }

  /** SIGKILL. The signal is sent before this returns. */
  async kill(): Promise<void> {
    await this.#broker?.kill();
  }

  /** A graceful shutdown. Connections close with 320 at once; the management plugin then idles for 5 s. */
  async stop(): Promise<void> {
    await this.#broker?.stop(STOP_TIMEOUT_MS);
  }

  freeze(): void {
    this.#broker?.signal("SIGSTOP");
  }

  thaw(): void {
    this.#broker?.signal("SIGCONT");
  }

  /** Kills it and deletes its data, as a lost disk would. It stays down until `start`. */
  async wipe(): Promise<void> {
    await this.kill();
    await rm(join(this.dir, "data"), { recursive: true, force: true });
  }

  /** Brings a wiped broker back into the cluster of `peer`, as a new member with a copy of each quorum queue. */
  async rejoin(peer: Rabbit): Promise<void> {
    await peer.ctl("forget_cluster_node", this.erlangName);
    this.#settings = { ...this.#settings, clusterSeed: peer.erlangName };
    await this.start();
    await peer.ctl("eval", `rabbit_quorum_queue:grow('${this.erlangName}', <<".*">>, <<".*">>, all).`);
  }

  /** Runs `rabbitmqctl` and resolves to its output. It costs about a second; `api` is far cheaper. */
  ctl(...args: string[]): Promise<string> {
    return run([...this.#command("rabbitmqctl"), "--quiet", ...args], { env: this.#env, cwd: this.dir });
  }

  /** Calls the management API, as in `api("PUT", "/vhosts/a")`, and resolves to its JSON, if any. */
  async api<T = unknown>(method: string, path: string, body?: unknown): Promise<T> {
    const response = await fetch(`${this.managementUrl}/api${path}`, {
      method,
      headers: {
        authorization: `Basic ${btoa(`${ADMIN.username}:${ADMIN.password}`)}`,
        "content-type": "application/json",
        // A pooled connection would outlive a killed broker and fail the next call.
        connection: "close",
      },
      ...(body !== undefined && { body: JSON.stringify(body) }),
      signal: AbortSignal.timeout(STOP_TIMEOUT_MS),
    });
    const text = await response.text();
    if (!response.ok) throw new Error(`${method} ${path} on node ${this.name}: ${response.status} ${text}`);
    return (text === "" ? undefined : JSON.parse(text)) as T;
  }

  /** Kills it for good and gives up its ports. Its folder stays. */
  async close(): Promise<void> {
    if (this.#closed) return;
    this.#closed = true;
    await this.kill();
    this.#epmd?.process.ref();
    await this.#epmd?.kill();
    Object.values(this.#ports).forEach(releasePort);
  }

  #command(script: string): string[] {
    return [...this.#prefix, join(this.#install.scripts, script)];
  }

  async #untilAnswering(broker: Child): Promise<void> {
    const deadlineMs = performance.now() + START_TIMEOUT_MS;
    let problem = "";
    while (broker.running && performance.now() < deadlineMs) {
      try {
        const dial = (): ReturnType<typeof connect> => connect(this.url, { timeout: CHECK_TIMEOUT_MS });
        const connection = await (this.#settings.proxyProtocol ? announceFrom(dial) : dial());
        await connection.on("error", () => {}).close();
        if (this.#settings.plugins.includes("rabbitmq_management")) await this.api("GET", "/whoami");
        return;
      } catch (error) {
        problem = messageOf(error);
        await sleep(CHECK_INTERVAL_MS);
      }
    }
    const reason = broker.running
      ? `no answer in ${START_TIMEOUT_MS / 1000} s (${problem})`
      : firstErrors(broker.output);
    await broker.kill();
    throw new UserError(
      `RabbitMQ node ${this.name} did not start: ${reason}. See ${join(this.dir, "rabbit.log")}`,
    );
  }
}

/** A failed boot gives its cause first, and then pages of crash reports. */
function firstErrors(output: string): string {
  const errors = [...output.matchAll(/\[error\] <[\d.]+> +(\S.*)/g)].map(([, text]) => text);
  return errors.slice(0, 4).join(" ") || lastLines(output);
}
