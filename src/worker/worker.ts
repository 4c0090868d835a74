/** Joins a runner to the SDK, which does the retries, the dead letters and the duplicate suppression. */

import { setTimeout as sleep } from "node:timers/promises";
import type { Logger } from "pino";
import { DeadLetterError, HandlerError, RequeueError } from "../sdk/base/errors.ts";
import type { Client, ConsumeOptions, Consumer, Message, Outcome } from "../sdk/base/types.ts";
import { messageOf } from "../support/errors.ts";
import { WorkerCounts } from "./counts.ts";
import { type ExecOptions, ExecRunner } from "./exec.ts";
import { HandlerFailure } from "./failure.ts";
import { BoltPool } from "./multilang/pool.ts";
import { SpoutRunner } from "./multilang/spout.ts";
import { type MultilangOptions, Topology } from "./multilang/topology.ts";
import type { Context, MessageRunner } from "./runner.ts";
import type { Supervisor } from "./supervisor.ts";

/** Runners keep the deadlines, since only they know whether a message is at work or waiting its turn. */
const SDK_TIMEOUT = "24d";
const REQUEUE_DELAY_MS = 1000;

export type Protocol =
  ({ readonly type: "exec" } & ExecOptions) | ({ readonly type: "bolt" | "spout" } & MultilangOptions);

export interface WorkerOptions
  extends
    Pick<Context, "queue" | "concurrency" | "timeoutMs" | "maxOutputBytes">,
    Pick<ConsumeOptions, "retry" | "topics"> {
  readonly protocol: Protocol;
}

export class Worker {
  readonly counts = new WorkerCounts();
  readonly client: Client;
  readonly supervisor: Supervisor;
  readonly #options: WorkerOptions;
  readonly #log: Logger;
  readonly #runner: MessageRunner | SpoutRunner;
  #consumer: Consumer | undefined;
  #stopping = false;

  constructor(options: WorkerOptions, client: Client, supervisor: Supervisor, log: Logger) {
    const { protocol } = options;
    const context: Context = { ...options, client, supervisor, log, counts: this.counts };
    this.client = client;
    this.supervisor = supervisor;
    this.#options = options;
    this.#log = log;
    if (protocol.type === "exec") this.#runner = new ExecRunner(context, protocol);
    else if (protocol.type === "bolt") this.#runner = new BoltPool(new Topology(context, protocol));
    else this.#runner = new SpoutRunner(new Topology(context, protocol));
    client.on("outcome", (outcome) => this.#onOutcome(outcome));
  }

  get queue(): string {
    return this.#options.queue;
  }

  get ready(): boolean {
    const fed = this.#runner instanceof SpoutRunner || this.#consumer?.active === true;
    return fed && !this.#stopping && this.client.connected && this.#runner.ready;
  }

  get messagesInHand(): number {
    return this.#consumer?.running ?? 0;
  }

  async start(): Promise<void> {
    try {
      await this.#start();
    } catch (error) {
      // The processes that did start are about to be killed, which is no crash.
      this.#runner.drain();
      throw error;
    }
  }

  async #start(): Promise<void> {
    const runner = this.#runner;
    await runner.start();
    if (runner instanceof SpoutRunner || this.#stopping) return;
    const { queue, retry, topics } = this.#options;
    const handle = (message: Message): Promise<void> =>
      runner.handle(message).catch((error: unknown) => {
        throw this.#toSdkError(error);
      });
    this.#consumer = await this.client.consumeMessage(queue, handle, {
      concurrency: runner.capacity,
      timeout: SDK_TIMEOUT,
      decode: "bytes",
      retry,
      topics,
    });
  }

  /** Handlers that have not finished in time are killed, and their messages go back to the queue. */
  async stop(graceMs: number): Promise<void> {
    const runner = this.#runner;
    this.#stopping = true;
    const consumerClosed = this.#consumer?.close({ timeout: graceMs });
    runner.drain();
    await (runner instanceof SpoutRunner ? Promise.race([runner.finished, sleep(graceMs)]) : consumerClosed);
    await runner.close();
    await this.supervisor.close();
    await this.client.close({ timeout: graceMs });
  }

  #toSdkError(error: unknown): unknown {
    if (!(error instanceof HandlerFailure)) return error;
    this.counts.failures[error.cause]++;
    const details = { reason: error.cause, stderr: error.stderr || undefined };
    if (error.nextStep === "retry") return new HandlerError(error.message, details);
    if (error.nextStep === "dead") return new DeadLetterError(error.message, details);
    return new RequeueError(error.message, { cause: error, delay: this.#stopping ? 0 : REQUEUE_DELAY_MS });
  }

  #onOutcome({ type, messageId, attempt, error }: Outcome): void {
    this.counts.outcomes[type]++;
    if (error === undefined) return this.#log.debug({ messageId, attempt, outcome: type }, type);
    const failure = error instanceof RequeueError && error.cause instanceof HandlerFailure && error.cause;
    const cause = failure ? failure.cause : error instanceof HandlerError ? error.reason : undefined;
    // On a stop, the messages that only waited go back as a matter of course.
    const level = type === "dead-lettered" ? "error" : this.#stopping && failure ? "debug" : "warn";
    this.#log[level]({ messageId, attempt, outcome: type, cause }, messageOf(error));
  }
}
