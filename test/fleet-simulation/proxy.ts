/** One proxy's machine: its paths to the nodes, and the real core and fleet in a process that can stall or die. */

import { parseConfig } from "../../src/config/config.ts";
import type { Peer, Transport } from "../../src/core/host.ts";
import { ByteChannel, type ChannelOptions } from "../../src/fleet/rabbit/byte-channel.ts";
import { Driver } from "../../src/proxy/driver.ts";
import type { Machine } from "../../src/proxy/machine.ts";
import { UserError } from "../../src/support/errors.ts";
import { httpAgent } from "./broker-api.ts";
import { ADMIN, type Broker } from "./broker.ts";
import type { Outcome } from "./custody.ts";
import { connect, Path } from "./network.ts";
import { Process, type Timeline } from "./timeline.ts";

const configs = new Map<string, ReturnType<typeof parseConfig>>();

function configOf(brokers: readonly Broker[], more: object) {
  const nodes = brokers.map(({ name }) => ({
    name,
    url: `amqp://${ADMIN.username}:${ADMIN.password}@${name}`,
  }));
  const file = { nodes, limits: { duplicateBytes: "1M" }, ...more };
  const key = JSON.stringify(file);
  if (!configs.has(key)) configs.set(key, parseConfig(file));
  return configs.get(key)!;
}

export class Proxy {
  readonly paths = new Map<Broker, { amqp: Path; api: Path }>();
  readonly diedAtMs: number[] = [];
  /** What it has logged as a warning, in all its lives. */
  readonly warnings: string[] = [];
  isSidecar = false;
  process!: Process;
  driver!: Driver;
  private readonly fromClients: Path;
  private readonly clients: Process;
  private readonly sockets = new Set<Transport>();

  constructor(
    readonly timeline: Timeline,
    readonly name: string,
    readonly brokers: readonly Broker[],
    private readonly settings: object = {},
  ) {
    for (const broker of brokers)
      this.paths.set(broker, { amqp: new Path(timeline), api: new Path(timeline) });
    this.fromClients = new Path(timeline);
    this.clients = new Process(timeline);
  }

  get fleet() {
    return this.driver.fleet;
  }

  get running() {
    return !this.process.dead && !this.process.stalled;
  }

  start() {
    const { timeline } = this;
    const process = (this.process = new Process(timeline, timeline.random.below(4000) - 2000));
    const named = (name: string) => this.brokers.find((broker) => broker.name === name)!;
    const dial = (name: string, peer: Peer, resets: boolean) =>
      this.keep(connect(this.paths.get(named(name))!.amqp, process, peer, named(name), resets));
    const randomId = () =>
      timeline.random
        .below(2 ** 32)
        .toString(16)
        .padStart(12, "0");
    const machine: Machine = {
      clock: process.clock,
      randomId,
      connect: (_node, address, peer) => dial(address.host, peer, false),
      http: () =>
        httpAgent(process, (origin) => {
          const broker = named(origin.slice("http://".length, origin.lastIndexOf(":")));
          return [this.paths.get(broker)!.api, broker];
        }),
      connectLink: (address, peer) => dial(address.host, peer, true),
      soon: queueMicrotask,
    };
    const write = (level: string) => (fields: any, message: string) => {
      timeline.check(!fields?.err, `${this.name} failed: ${fields?.err?.stack}`);
      if (level === "warn") this.warnings.push(message);
      if (timeline.recording && level !== "debug")
        timeline.note(`  ${this.name} ${fields?.node ?? ""}: ${message} ${fields?.reason ?? ""}`);
    };
    const log = Object.fromEntries(["debug", "info", "warn", "error"].map((level) => [level, write(level)]));
    const config = configOf(this.brokers, this.settings);
    this.driver = new Driver(this.isSidecar ? { ...config, isSidecar: true } : config, log as any, machine);
    void this.driver.start();
  }

  kill() {
    this.diedAtMs.push(this.timeline.nowMs);
    this.process.dead = true;
    for (const socket of this.sockets) socket.destroy();
    this.sockets.clear();
  }

  /** A client's connection, not yet opened. */
  connect(
    login: { username: string; password: string; vhost?: string },
    options: Partial<ChannelOptions> = {},
  ) {
    const accept = (transport: Transport) =>
      this.driver.hub.accept(this.keep(transport), { address: "127.0.0.1:1", loopback: true });
    const server = { process: this.process.dead ? undefined : this.process, accept };
    const host = {
      clock: this.clients.clock,
      connect: (_node, _address, peer) => connect(this.fromClients, this.clients, peer, server, false),
    };
    return new ByteChannel({ host, node: { vhost: "/", ...login } } as any, {
      purpose: "client",
      timeoutMs: 90_000,
      ...options,
    });
  }

  /** A write as `managementListen` makes it. */
  write(method: string, path: string, body?: object) {
    const { process, timeline } = this;
    return new Promise<{ outcome: Outcome; why?: string }>((resolve) => {
      if (!this.running) return resolve({ outcome: "cut off" });
      let hasEnded = false;
      void this.edit(method, path, body).then((answer) => {
        hasEnded = true;
        resolve(answer);
      });
      void timeline
        .until(() => hasEnded || process.dead, 90_000)
        .then((isInTime) => {
          timeline.check(isInTime, `${method} ${path} hangs at ${this.name}`);
          resolve({ outcome: "cut off" });
        });
    });
  }

  private async edit(
    method: string,
    path: string,
    body?: object,
  ): Promise<{ outcome: Outcome; why?: string }> {
    let outcome: Outcome = "refused";
    try {
      const edit = await this.fleet.edit({
        method,
        segments: path.split("/").slice(1).map(decodeURIComponent),
      });
      if (edit.refusal) return { outcome, why: edit.refusal };
      outcome = "failed";
      const text = await edit.management.call(method as "PUT", path, { body });
      await edit.finish(text !== undefined);
      return text === undefined ? { outcome, why: "404" } : { outcome: "done" };
    } catch (error) {
      this.timeline.check(error instanceof UserError, (error as Error).stack!);
      return { outcome, why: (error as Error).message };
    }
  }

  private keep(socket: Transport) {
    this.sockets.add(socket);
    return socket;
  }
}
