/** A worker, as the main process sees it. */

import { setTimeout as sleep } from "node:timers/promises";
import { UserError } from "../../support/errors.ts";
import { Disconnected } from "./calls.ts";
import type { Launched } from "./launch.ts";
import type { Listener, Ports, Taker } from "./ports.ts";
import type { Port, ProcessIdentity } from "./process.ts";
import {
  type ConfigSource,
  type MainCalls,
  type MainSettings,
  PROTOCOL_VERSION,
  type WorkerCalls,
} from "./protocol.ts";

/** Issuing a first certificate may take a minute. */
const ANSWER_TIMEOUT_MS = 90_000;
const METRICS_TIMEOUT_MS = 1000;
const READY_POLL_MS = 50;

export interface MemberHost {
  readonly ports: Ports;
  allMetrics(): Promise<unknown[][]>;
  allReports(question: unknown): Promise<unknown[]>;
  onPortClosed(): void;
  onWarm(identity: ProcessIdentity): void;
}

export class Member implements Taker {
  readonly identity: ProcessIdentity;
  readonly calls: WorkerCalls;
  readonly ended: Promise<string>;
  readonly ports = new Map<Port, Listener>();
  connections = 0;
  warm = false;
  /** Why it is not warm. */
  obstacle = "it did not answer";
  /** As it last gave them. */
  metrics: unknown[] = [];
  readonly #host: MemberHost;
  readonly #kill: () => void;
  #warming: Promise<void> | undefined;
  #gathering: Promise<void> | undefined;
  #shutdownTimeoutMs = 0;

  constructor(generation: number, worker: number, launch: (main: MainCalls) => Launched, host: MemberHost) {
    const launched = launch({
      open: ({ port, address }) => host.ports.open(this, port, address),
      close: async (port) => {
        this.ports.delete(port);
        host.onPortClosed();
      },
      disconnected: async () => {
        this.connections--;
      },
      allMetrics: () => host.allMetrics(),
      allReports: (question) => host.allReports(question),
      finish: async (metrics) => void (this.metrics = metrics),
    });
    this.identity = { mainPid: process.pid, pid: launched.pid, generation, worker };
    this.#host = host;
    this.calls = launched.calls;
    this.ended = launched.ended;
    this.#kill = () => launched.kill();
  }

  async start(source: ConfigSource, workers: number | undefined): Promise<MainSettings> {
    const { identity } = this;
    const settings = await this.#settingsFrom(
      this.calls.start({ version: PROTOCOL_VERSION, identity, source, workers }),
    );
    this.#warming = this.#warmUp();
    return settings;
  }

  reload(source: ConfigSource): Promise<MainSettings> {
    return this.#settingsFrom(this.calls.reload(source));
  }

  /** Rejects, with the reason, unless it is ready for clients in time. */
  async untilWarm(timeoutMs: number): Promise<void> {
    await Promise.race([this.#warming, sleep(timeoutMs)]);
    if (!this.warm) throw new UserError(`it cannot serve clients: ${this.obstacle}`);
  }

  /** One that is stalled keeps the figures that it gave last. */
  async refreshMetrics(): Promise<void> {
    this.#gathering ??= this.calls
      .metrics()
      .then((metrics) => void (this.metrics = metrics))
      .catch(() => {})
      .finally(() => (this.#gathering = undefined));
    await Promise.race([this.#gathering, sleep(METRICS_TIMEOUT_MS)]);
  }

  report(question: unknown): Promise<unknown> {
    return Promise.race([this.calls.report(question).catch(() => null), sleep(METRICS_TIMEOUT_MS, null)]);
  }

  async stop(): Promise<void> {
    this.calls.stop().catch(() => {});
    const timer = setTimeout(this.#kill, this.#shutdownTimeoutMs);
    await this.ended;
    clearTimeout(timer);
  }

  async #settingsFrom(answer: Promise<MainSettings>): Promise<MainSettings> {
    const timer = setTimeout(this.#kill, ANSWER_TIMEOUT_MS);
    try {
      const settings = await answer;
      this.#shutdownTimeoutMs = settings.shutdownTimeoutMs;
      return settings;
    } catch (error) {
      throw error instanceof Disconnected ? new UserError(`its process ${await this.ended}`) : error;
    } finally {
      clearTimeout(timer);
    }
  }

  async #warmUp(): Promise<void> {
    try {
      for (let obstacle; (obstacle = await this.calls.obstacle()) !== null && this.ports.size > 0;) {
        this.obstacle = obstacle;
        await sleep(READY_POLL_MS);
      }
      this.warm = this.ports.size > 0;
      if (this.warm) this.#host.onWarm(this.identity);
    } catch {
      this.obstacle = `its process ${await this.ended}`;
    }
  }
}
