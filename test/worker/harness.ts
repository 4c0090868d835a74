import { randomBytes } from "node:crypto";
import { existsSync, readdirSync, readFileSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import { fileURLToPath } from "node:url";
import amqp, { type ConfirmChannel, type GetMessage, type Options } from "amqplib";
import { Child } from "../../src/dev/child.ts";
import { obtainProgram } from "../../src/dev/debian-packages.ts";
import { CLI, isRunning, onCleanup, type Rabbit, startNode, tempDir, until } from "../support/index.ts";

export const pathTo = (relative: string) => fileURLToPath(new URL(relative, import.meta.url));

export const BOLT = [process.execPath, pathTo("handlers/bolt.js")];
export const sh = (script: string) => ["/bin/sh", "-c", script];
export const numbered = (prefix: string, count: number) =>
  Array.from({ length: count }, (_, i) => `${prefix} ${i}`);

export interface Broker {
  node: Rabbit;
  channel: ConfirmChannel;
}

let started: Promise<Broker> | undefined;
export const sharedBroker = () => (started ??= startBroker());

async function startBroker(): Promise<Broker> {
  const node = await startNode();
  const connection = await amqp.connect(node.url);
  onCleanup(() => connection.close());
  return { node, channel: await connection.createConfirmChannel() };
}

/** The environment in which `#!/usr/bin/env python3` works. */
export async function pythonEnv() {
  return (await obtainProgram("python3", ["python3"])).env;
}

/** A queue, a folder and workers that belong to one test. */
export class Scene {
  readonly queue = `q-${randomBytes(4).toString("hex")}`;
  readonly out = `${this.queue}-out`;
  readonly dead = `${this.queue}.dead`;
  readonly dir = tempDir();

  /** Workers connect to `url`. */
  constructor(
    readonly broker: Broker,
    readonly url: string,
  ) {}

  static async create(broker: Broker, { type = "classic", url = broker.node.url } = {}) {
    const scene = new Scene(broker, url);
    await broker.channel.assertQueue(scene.queue, { arguments: { "x-queue-type": type } });
    for (const queue of [scene.out, scene.dead]) await broker.channel.assertQueue(queue);
    return scene;
  }

  async send(bodies: (string | Buffer)[], options: Options.Publish = {}) {
    for (const body of bodies) {
      const messageId = randomBytes(8).toString("hex");
      this.broker.channel.sendToQueue(this.queue, Buffer.from(body), { messageId, ...options });
    }
    await this.broker.channel.waitForConfirms();
  }

  async count(queue = this.queue) {
    return (await this.broker.channel.checkQueue(queue)).messageCount;
  }

  async take(queue: string, count: number) {
    const messages: GetMessage[] = [];
    await until(
      async () => {
        while (messages.length < count) {
          const message = await this.broker.channel.get(queue, { noAck: true });
          if (!message) return false;
          messages.push(message);
        }
        return true;
      },
      { what: `${count} messages in ${queue}` },
    );
    return messages;
  }

  async texts(queue: string, count: number) {
    return (await this.take(queue, count)).map(({ content }) => content.toString());
  }

  async deadLetter() {
    const [{ content, properties }] = await this.take(this.dead, 1);
    const header = (name: string) => properties.headers?.[`x-warren-${name}`];
    const [reason, error, stderr, attempts] = ["reason", "error", "stderr", "attempts"].map(header);
    return { content, body: content.toString(), reason, error, stderr, attempts };
  }

  write(name: string, content: string, mode = 0o755) {
    writeFileSync(join(this.dir, name), content, { mode });
    return join(this.dir, name);
  }

  lines(name: string) {
    const path = join(this.dir, name);
    return existsSync(path) ? readFileSync(path, "utf8").split("\n").slice(0, -1) : [];
  }

  /** The pids that a handler has written to the file `pids`. */
  async pids(count: number) {
    await until(() => this.lines("pids").length >= count);
    return this.lines("pids").map(Number);
  }

  /** Its working folder is the scene's. */
  launch(args: string[], command: string[], { env = {}, queue = this.queue } = {}) {
    const url = args.includes("--url") || "WARREN_URL" in env ? [] : ["--url", this.url];
    return new TestWorker([queue, ...url, ...args, "--", ...command], this.dir, env);
  }

  async start(...parameters: Parameters<Scene["launch"]>) {
    const worker = this.launch(...parameters);
    await until(() => worker.logged({ msg: "started" }).length > 0 || !worker.child.running);
    if (!worker.child.running) throw new Error(`the worker exited:\n${worker.child.output}`);
    return worker;
  }
}

export class TestWorker {
  readonly logs: Record<string, any>[] = [];
  readonly child: Child;

  constructor(args: string[], cwd: string, env: object) {
    this.child = new Child([process.execPath, CLI, "worker", ...args], {
      cwd,
      env: { ...process.env, ...env },
      onLine: (line) => this.logs.push(JSON.parse(line)),
    });
    if (process.env.WARREN_TEST_LOG)
      this.child.process.stdout.on("data", (text) => process.stderr.write(text));
    onCleanup(() => {
      this.child.process.stdout.resume();
      return this.child.kill();
    });
  }

  logged(fields: Record<string, unknown>) {
    return this.logs.filter((line) => Object.entries(fields).every(([name, value]) => line[name] === value));
  }

  untilLogged(fields: Record<string, unknown>) {
    return until(() => this.logged(fields)[0], { what: `the log has ${JSON.stringify(fields)}` });
  }

  /** Needs `--admin 0`. */
  get(path: string) {
    return fetch(`http://${this.logged({ msg: "started" })[0].admin}${path}`);
  }

  async metric(name: string, label = "") {
    const lines = (await (await this.get("/metrics")).text()).split("\n");
    const line = lines.find((each) => each.startsWith(`warren_worker_${name}{`) && each.includes(label));
    return Number(line?.split(" ").at(-1));
  }

  memoryBytes(field: "VmRSS" | "VmHWM") {
    const status = readFileSync(`/proc/${this.child.pid}/status`, "utf8");
    return 1024 * Number(new RegExp(`${field}:\\s*(\\d+)`).exec(status)![1]);
  }

  openFiles() {
    return readdirSync(`/proc/${this.child.pid}/fd`).length;
  }

  async stop() {
    return (await this.child.stop(60_000)).code;
  }

  /** What a worker that must not start says. */
  async refusal() {
    const { code } = await this.child.endWithin(60_000);
    return `${code} ${this.child.output.trim().split("\n").at(-1)}`;
  }
}

export function untilAllDead(pids: number[]) {
  return until(() => !pids.some(isRunning), { timeoutMs: 20_000, what: `${pids.join(", ")} have ended` });
}
