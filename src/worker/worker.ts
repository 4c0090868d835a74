/** Joins a runner to the SDK, which does the retries, the dead letters and the duplicate suppression. */

import { setTimeout as sleep } from "node:timers/promises";
import type { Logger } from "pino";
import { unpack } from "../sdk/base/body.ts";
import { DeadLetterError, HandlerError, RequeueError } from "../sdk/base/errors.ts";
import type { Client, ConsumeOptions, Consumer, Message, Outcome, SendOptions } from "../sdk/base/types.ts";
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
const SKIPS = {
  duplicate: "skipped: the same message has been handled already (--no-dedup handles every one)",
  expired: "skipped: its time to live has passed",
};

export type Protocol =
  ({ readonly type: "exec" } & ExecOptions) | ({ readonly type: "bolt" | "spout" } & MultilangOptions);

export interface WorkerOptions extends Pick<
  Context,
  "queue" | "concurrency" | "timeoutMs" | "maxOutputBytes"
> {
  readonly protocol: Protocol;
  /** Handlers get compressed bodies unpacked. */
  readonly unpacks: boolean;
  /** What the SDK does without the worker's help. */
  readonly consume: Omit<ConsumeOptions, "concurrency" | "timeout" | "decode">;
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
    const context: Context = {
      ...options,
      send: this.#send.bind(this),
      supervisor,
      log,
      counts: this.counts,
    };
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
    const { queue, consume } = this.#options;
    this.#consumer = await this.client.consumeMessage(queue, (message) => this.#handle(runner, message), {
      ...consume,
      concurrency: runner.capacity,
      timeout: SDK_TIMEOUT,
      decode: "bytes",
    });
  }

  async #handle(runner: MessageRunner, message: Message): Promise<unknown> {
    try {
      const unpacks = this.#options.unpacks && message.properties.contentEncoding;
      return await runner.handle(unpacks ? await unpacked(message) : message);
    } catch (error) {
      if (!(error instanceof HandlerFailure)) throw error;
      this.counts.failures[error.cause]++;
      throw this.#toSdkError(error);
    }
  }

  /** An output is never taken for a reply, which may be dropped, even if a message's `replyTo` names its queue. */
  async #send(queue: string, body: Buffer, options: SendOptions): Promise<void> {
    const { dropped } = await this.client.sendMessage(queue, body, { ...options, declare: true });
    if (dropped) throw new Error("the queue does not exist");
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

  #toSdkError(failure: HandlerFailure): Error {
    const { message, cause, nextStep, stderr } = failure;
    // The signal that stops the worker may have reached the handler too, which can then fail in any way.
    if (this.#stopping || nextStep === "wait") {
      return new RequeueError(message, { cause: failure, delay: REQUEUE_DELAY_MS });
    }
    const details = { reason: cause, stderr: stderr || undefined };
    return nextStep === "dead" ? new DeadLetterError(message, details) : new HandlerError(message, details);
  }

  #onOutcome({ type, messageId, attempt, error }: Outcome): void {
    this.counts.outcomes[type]++;
    if (type === "duplicate" || type === "expired") {
      return this.#log.info({ messageId, attempt, outcome: type }, SKIPS[type]);
    }
    if (error === undefined) return this.#log.debug({ messageId, attempt, outcome: type }, type);
    const failure = error instanceof RequeueError && error.cause instanceof HandlerFailure && error.cause;
    const cause = failure ? failure.cause : error instanceof HandlerError ? error.reason : undefined;
    // On a stop, the messages that only waited go back as a matter of course.
    const level =
      type === "dead-lettered" ? "error" : this.#stopping && cause === "aborted" ? "debug" : "warn";
    this.#log[level]({ messageId, attempt, outcome: type, cause }, messageOf(error));
  }
}

async function unpacked(message: Message): Promise<Message> {
  const { raw, properties } = message;
  const body = await unpack(raw, properties.contentEncoding).catch((error: unknown) => {
    throw new HandlerFailure("undecodable", messageOf(error), { nextStep: "dead" });
  });
  if (body === raw) return message;
  return { ...message, raw: body, properties: { ...properties, contentEncoding: undefined } };
}
