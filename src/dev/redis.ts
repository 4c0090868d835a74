/** Real Redis servers and Sentinels on this machine, for tests and benchmarks. */

import { mkdir, writeFile } from "node:fs/promises";
import { dirname, join, resolve } from "node:path";
import { setTimeout as sleep } from "node:timers/promises";
import { UserError } from "../support/errors.ts";
import { Child, lastLines, run } from "./child.ts";
import { obtainProgram, type Program } from "./debian-packages.ts";
import { releasePort, reservePort } from "./ports.ts";

const START_TIMEOUT_MS = 60_000;
const CHECK_INTERVAL_MS = 25;
const HOST = "127.0.0.1";

export interface RedisOptions {
  /** Holds the config, which the server rewrites as its role changes, and the data. */
  readonly dir: string;
  readonly password?: string | undefined;
  readonly sentinel?: boolean;
  /** Lines of `redis.conf`. */
  readonly extraConfig?: string;
}

/** The machine's Redis, or else the distribution's, fetched on first use. */
export function obtainRedis(): Promise<Program> {
  return obtainProgram("redis-server", ["redis-server"]);
}

export async function startRedis(options: RedisOptions): Promise<RedisServer> {
  const server = new RedisServer(options, await obtainRedis(), await reservePort());
  const { password, sentinel, extraConfig = "" } = options;
  const config = [
    `bind ${HOST}`,
    `port ${server.port}`,
    `dir ${JSON.stringify(server.dir)}`,
    ...(password ? [`requirepass ${JSON.stringify(password)}`] : []),
    ...(password && !sentinel ? [`masterauth ${JSON.stringify(password)}`] : []),
    ...(sentinel ? [] : ['save ""', "appendonly yes", "repl-diskless-sync-delay 0"]),
    extraConfig,
  ];
  try {
    await mkdir(server.dir, { recursive: true });
    await writeFile(join(server.dir, "redis.conf"), `${config.join("\n")}\n`);
    await server.start();
  } catch (error) {
    await server.close();
    throw error;
  }
  return server;
}

export class RedisServer {
  readonly host: string = HOST;
  readonly port: number;
  readonly dir: string;
  readonly url: string;
  readonly #options: RedisOptions;
  readonly #program: Program;
  #child: Child | undefined;

  constructor(options: RedisOptions, program: Program, port: number) {
    const login = options.password ? `:${encodeURIComponent(options.password)}@` : "";
    this.port = port;
    this.dir = resolve(options.dir);
    this.url = `redis://${login}${HOST}:${port}`;
    this.#options = options;
    this.#program = program;
  }

  get running(): boolean {
    return this.#child?.running ?? false;
  }

  /** The end of its log. */
  get output(): string {
    return this.#child?.output ?? "";
  }

  /** Starts it on the same port, config and data. */
  async start(): Promise<void> {
    const { path, env } = this.#program;
    const command = [path, join(this.dir, "redis.conf"), ...(this.#options.sentinel ? ["--sentinel"] : [])];
    if (!this.#child?.running) this.#child = new Child(command, { env: { ...process.env, ...env } });
    const child = this.#child;
    const deadlineMs = performance.now() + START_TIMEOUT_MS;
    while (child.running && performance.now() < deadlineMs) {
      if ((await this.cli("ping").catch(() => "")) === "PONG") return;
      await sleep(CHECK_INTERVAL_MS);
    }
    await child.kill();
    throw new UserError(`Redis did not start: ${lastLines(child.output)}`);
  }

  /** Runs `redis-cli`, and resolves to its output. */
  async cli(...args: string[]): Promise<string> {
    const { path, env } = this.#program;
    const { password } = this.#options;
    const command = [join(dirname(path), "redis-cli"), "-h", HOST, "-p", String(this.port), ...args];
    const login = password ? { REDISCLI_AUTH: password } : {};
    return (await run(command, { env: { ...process.env, ...env, ...login }, timeoutMs: 10_000 })).trim();
  }

  /** SIGKILL. The signal is sent before this returns. */
  async kill(): Promise<void> {
    await this.#child?.kill();
  }

  freeze(): void {
    this.#child?.signal("SIGSTOP");
  }

  thaw(): void {
    this.#child?.signal("SIGCONT");
  }

  /** Kills it for good and gives up its port. Its folder stays. */
  async close(): Promise<void> {
    await this.kill();
    releasePort(this.port);
  }
}
