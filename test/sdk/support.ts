import { execFile } from "node:child_process";
import { randomBytes } from "node:crypto";
import { connect as dial, createServer, type Socket } from "node:net";
import { join } from "node:path";
import { fileURLToPath } from "node:url";
import { promisify } from "node:util";
import amqp, { type ConfirmChannel } from "amqplib";
import { Child } from "../../src/dev/child.ts";
import { type RedisOptions, startRedis } from "../../src/dev/redis.ts";
import { startSentinelGroup } from "../../src/dev/redis-sentinel.ts";
import { connect, type ConnectOptions, type Outcome, type Status } from "../../src/sdk/index.ts";
import { listen } from "../../src/support/listen.ts";
import { onCleanup, type Rabbit, tempDir, until } from "../support/index.ts";
import { obtainPika } from "../support/pika.ts";

export const ROOT = fileURLToPath(new URL("../..", import.meta.url));

export const range = (count: number) => Array.from({ length: count }, (_, index) => index);
export const freshName = () => `q-${randomBytes(4).toString("hex")}`;

/** A client, with all that it has reported. */
export async function open(options: ConnectOptions) {
  const statuses: Status[] = [];
  const outcomes: Outcome[] = [];
  const mq = await connect(options);
  mq.on("status", (status) => statuses.push(status)).on("outcome", (outcome) => outcomes.push(outcome));
  onCleanup(() => mq.close({ timeout: 0 }));
  const count = (type: Outcome["type"]) => outcomes.filter((outcome) => outcome.type === type).length;
  const untilStatus = (type: Status["type"]) =>
    until(() => statuses.find((status) => status.type === type), { what: `the status "${type}"` });
  return { mq, statuses, outcomes, count, untilStatus };
}

export function gate() {
  let release!: () => void;
  const passed = new Promise<void>((resolve) => (release = resolve));
  return { passed, release };
}

export const aborted = (signal: AbortSignal) =>
  new Promise((resolve) => signal.addEventListener("abort", () => resolve(signal.reason)));

export const errorOf = (work: Promise<unknown>): Promise<any> =>
  work.then(
    () => Promise.reject(new Error("it did not fail")),
    (error) => error,
  );

/** The broker as plain amqplib sees it. */
export async function inspector(url: string) {
  const connection = await amqp.connect(url, { noDelay: true });
  connection.on("error", () => {});
  onCleanup(() => connection.close().catch(() => {}));
  async function use<T>(work: (channel: ConfirmChannel) => Promise<T>) {
    const channel = (await connection.createConfirmChannel()).on("error", () => {});
    try {
      return await work(channel);
    } finally {
      await channel.close().catch(() => {});
    }
  }
  return {
    use,
    depth: (queue: string) => use(async (channel) => (await channel.checkQueue(queue)).messageCount),
    take: (queue: string) => until(() => use((channel) => channel.get(queue, { noAck: true }))),
    publish: (queue: string, body: string | Buffer, properties: object = {}) =>
      use((channel) => {
        channel.sendToQueue(queue, Buffer.from(body), properties);
        return channel.waitForConfirms();
      }),
  };
}

/** Stands between a client and a node, to break the path in ways that the node will not. */
export async function startRelay(node: Rabbit) {
  const pairs = new Set<[Socket, Socket]>();
  const relay = {
    url: "",
    accepted: 0,
    refusing: false,
    /** Every byte that clients have sent. */
    sent: [] as Buffer[],
    cut: () => pairs.forEach((pair) => pair.forEach((socket) => socket.destroy())),
    /** The open connections go on carrying the client's bytes, and none of the node's. */
    mute: () => pairs.forEach(([client, upstream]) => upstream.unpipe(client).resume()),
  };
  const server = createServer({ noDelay: true }, (client) => {
    if (relay.refusing) return void client.destroy();
    relay.accepted++;
    const upstream = dial({ host: node.host, port: node.port, noDelay: true });
    const pair: [Socket, Socket] = [client, upstream];
    pairs.add(pair);
    client.on("data", (bytes) => relay.sent.push(bytes));
    client.pipe(upstream).pipe(client);
    for (const socket of pair) {
      socket.on("error", () => {});
      socket.on("close", () => pairs.delete(pair) && pair.forEach((end) => end.destroySoon()));
    }
  });
  const { port } = await listen(server, { host: "127.0.0.1", port: 0 });
  relay.url = node.url.replace(/\d+$/, String(port));
  onCleanup(() => {
    relay.cut();
    server.close();
  });
  return relay;
}

export async function redisServer(options: Partial<RedisOptions> = {}) {
  const server = await startRedis({ dir: tempDir(), ...options });
  onCleanup(() => server.close());
  return server;
}

export async function sentinelGroup(password?: string) {
  const group = await startSentinelGroup({ dir: tempDir(), password });
  onCleanup(() => group.close());
  return group;
}

/** Runs a module that can import the built "warrenmq". */
export function script(source: string, env: Record<string, string> = {}) {
  const child = new Child([process.execPath, "--input-type=module", "-e", source], {
    cwd: ROOT,
    env: { ...process.env, ...env },
  });
  onCleanup(() => child.kill());
  return child;
}

/** Runs the steps of producer.py on one connection. A step's `body` is text or bytes. */
export async function pika(url: string, steps: Record<string, any>[]): Promise<any[]> {
  const { python, env } = await obtainPika();
  const running = promisify(execFile)(python, [join(ROOT, "test/sdk/producer.py"), url], {
    env,
    timeout: 60_000,
  });
  const hex = (step: Record<string, any>) => ({
    ...step,
    body: Buffer.from(step.body ?? "").toString("hex"),
  });
  running.child.stdin!.end(JSON.stringify(steps.map(hex)));
  return JSON.parse((await running).stdout);
}
