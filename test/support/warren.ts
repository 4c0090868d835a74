import { execFileSync } from "node:child_process";
import { readFileSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import { fileURLToPath } from "node:url";
import { stringify } from "yaml";
import { Child } from "../../src/dev/child.ts";
import { reservePort } from "../../src/dev/ports.ts";
import { ADMIN, Rabbit } from "../../src/dev/rabbit.ts";
import { onCleanup, tempDir } from "./cleanup.ts";
import { nodeEntry } from "./nodes.ts";
import { until } from "./until.ts";

/** WARREN_CLI names another build's `dist/cli/main.js`, to measure that one instead. */
export const CLI =
  process.env.WARREN_CLI ?? fileURLToPath(new URL("../../dist/cli/main.js", import.meta.url));

/** The config file's own shape. A started broker may stand for its entry in `nodes`. */
export type TestConfig = { nodes: (Rabbit | object)[] } & Record<string, unknown>;

export interface WarrenOptions {
  /** What `start` waits for: every node up (the default), `/readyz`, `/healthz`, or nothing. */
  waitFor?: "nodes" | "ready" | "alive" | "nothing";
  env?: Record<string, string>;
  /** Options for Node itself, such as `--cpu-prof`. */
  nodeArgs?: string[];
  commandPrefix?: string[];
  /** Another installation's `main.js`. */
  cli?: string;
  /** In place of `--config FILE`. */
  args?: string[];
}

/** Runs the built `warren proxy` on reserved loopback ports. */
export async function startWarren(config: TestConfig, options: WarrenOptions = {}): Promise<Warren> {
  const warren = new Warren(config, options, await reservePort(), await reservePort());
  onCleanup(() => warren.kill());
  await warren.start();
  return warren;
}

/** Runs a command of the built CLI to its end. */
export async function runCli(args: string[], { env = {}, timeoutMs = 120_000 } = {}) {
  const child = new Child([process.execPath, CLI, ...args], { env: { ...process.env, ...env } });
  let stdout = "";
  let stderr = "";
  child.process.stdout.on("data", (text) => (stdout += text));
  child.process.stderr.on("data", (text) => (stderr += text));
  const { code } = await child.endWithin(timeoutMs);
  return { code, stdout, stderr };
}

export class Warren {
  readonly configFile = join(tempDir(), "warren.yaml");
  /** With the login `ADMIN`. Append `/${vhost}` for another vhost. */
  readonly url: string;
  readonly adminUrl: string;
  /** The log's lines, over all restarts. Set WARREN_TEST_LOG=1 to see them as they come. */
  readonly logs: Record<string, any>[] = [];
  child!: Child;
  private token: string | undefined;

  constructor(
    config: TestConfig,
    private readonly options: WarrenOptions,
    readonly port: number,
    readonly adminPort: number,
  ) {
    this.url = `amqp://${ADMIN.username}:${ADMIN.password}@127.0.0.1:${port}`;
    this.adminUrl = `http://127.0.0.1:${adminPort}`;
    this.writeConfig(config);
  }

  get pid() {
    return this.child.pid;
  }

  writeConfig(config: TestConfig) {
    this.token = config.adminToken as string | undefined;
    const nodes = config.nodes.map((node) => (node instanceof Rabbit ? nodeEntry(node) : node));
    writeFileSync(this.configFile, stringify({ listen: this.port, admin: this.adminPort, ...config, nodes }));
  }

  /** Rewrites the file and sends SIGHUP. It does not wait for the result. */
  reload(config: TestConfig) {
    this.writeConfig(config);
    this.child.signal("SIGHUP");
  }

  async start(waitFor = this.options.waitFor ?? "nodes") {
    const { env, nodeArgs = [], commandPrefix = [], cli = CLI } = this.options;
    const command = [
      ...commandPrefix,
      process.execPath,
      ...nodeArgs,
      cli,
      "proxy",
      ...(this.options.args ?? ["--config", this.configFile]),
    ];
    const child = new Child(command, {
      env: { ...process.env, ...env },
      onLine: (line) => this.logs.push(parseLine(line)),
    });
    this.child = child;
    child.process.stderr.on("data", (text) => process.stderr.write(text));
    if (process.env.WARREN_TEST_LOG) child.process.stdout.on("data", (text) => process.stderr.write(text));
    if (waitFor === "nothing") return;

    const started = async () =>
      (await this.get(waitFor === "alive" ? "/healthz" : "/readyz")).ok &&
      (waitFor !== "nodes" || (await this.nodes()).every(({ state }) => state === "up"));
    await until(async () => !child.running || (await started())).catch((cause) => {
      throw new Error(`the proxy did not reach "${waitFor}":\n${child.output}`, { cause });
    });
    if (!child.running)
      throw new Error(`the proxy exited with ${(await child.exited).code}:\n${child.output}`);
  }

  get(path: string) {
    return fetch(this.adminUrl + path, {
      headers: { connection: "close", ...(this.token && { authorization: `Bearer ${this.token}` }) },
      signal: AbortSignal.timeout(30_000),
    });
  }

  async nodes(): Promise<({ name: string; state: string } & Record<string, any>)[]> {
    return (await this.get("/api/nodes")).json();
  }

  status() {
    return runCli(["status", "--admin", String(this.adminPort)]);
  }

  untilState(name: string, state: string) {
    return until(
      async () => (await this.nodes()).find((node) => node.name === name && node.state === state),
      {
        what: `node ${name} is ${state}`,
      },
    );
  }

  rssBytes() {
    if (process.platform === "linux") {
      return 1024 * Number(/^VmRSS:\s*(\d+)/m.exec(readFileSync(`/proc/${this.pid}/status`, "utf8"))![1]);
    }
    return 1024 * Number(execFileSync("ps", ["-o", "rss=", "-p", String(this.pid)], { encoding: "utf8" }));
  }

  /** SIGTERM. Resolves to how it exited. */
  stop() {
    return this.child.stop(60_000);
  }

  async kill() {
    await this.child?.kill();
  }

  /** SIGKILL, then a start on the same ports. */
  async restart(waitFor?: WarrenOptions["waitFor"]) {
    await this.kill();
    await this.start(waitFor);
  }
}

function parseLine(line: string) {
  try {
    return JSON.parse(line);
  } catch {
    return { msg: line };
  }
}
