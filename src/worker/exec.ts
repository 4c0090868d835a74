/** `--protocol exec`: one process for each message. */

import { isUtf8 } from "node:buffer";
import { addAbortListener } from "node:events";
import { setImmediate } from "node:timers/promises";
import { KEY_BYTES } from "../sdk/base/limits.ts";
import type { Message } from "../sdk/base/types.ts";
import { messageOf } from "../support/errors.ts";
import { findCommand } from "./command.ts";
import { formatDuration, formatSize, HandlerFailure } from "./failure.ts";
import type { Ending, HandlerProcess } from "./handler-process.ts";
import { MAX_ENVIRONMENT_VALUE_BYTES, QUICK_RUN_MS } from "./limits.ts";
import { outputId, traceOf } from "./lineage.ts";
import type { Context, MessageRunner } from "./runner.ts";

/** EX_DATAERR of sysexits.h: "the input data was incorrect". */
export const DEAD_LETTER_CODE = 65;

/** A shell quotes the carriage return or the byte order mark that it stumbled over. */
const MISREAD = /\r|\\r|\uFEFF|\\357/;

export interface ExecOptions {
  /** The queue that standard output goes to. */
  readonly publish?: string | undefined;
  readonly publishType?: string | undefined;
  /** Standard output answers the message's `replyTo`. */
  readonly reply?: boolean | undefined;
}

export class ExecRunner implements MessageRunner {
  readonly capacity: number;
  readonly #context: Context;
  readonly #options: ExecOptions;
  readonly #handlers = new Set<HandlerProcess>();
  #startable = true;

  constructor(context: Context, options: ExecOptions) {
    this.capacity = context.concurrency;
    this.#context = context;
    this.#options = options;
  }

  get ready(): boolean {
    return this.#startable;
  }

  async start(): Promise<void> {}

  /** The stop's signal may have reached a descendant that was still writing, and nothing would tell of it. */
  drain(): void {
    for (const handler of this.#handlers) {
      if (handler.lingering) handler.kill("aborted", "was stopped with the worker");
    }
  }

  async close(): Promise<void> {}

  async handle(message: Message): Promise<string | Buffer | undefined> {
    // A spawn blocks, so the last ack goes first and the broker works meanwhile. amqplib takes a turn to send it.
    await setImmediate().then(() => setImmediate());
    const { supervisor, timeoutMs, maxOutputBytes } = this.#context;
    const { publish, reply } = this.#options;
    const output: Buffer[] = [];
    let outputBytes = 0;
    const collect = (chunk: Buffer): void => {
      outputBytes += chunk.length;
      if (outputBytes <= maxOutputBytes) output.push(Buffer.from(chunk));
      else handler.kill("output", `printed more than --max-output ${formatSize(maxOutputBytes)}`);
    };
    const handler: HandlerProcess = supervisor.spawn({
      files: { stdin: message.raw, fd3: metadata(message) },
      env: variables(message),
      onStdout: publish !== undefined || reply ? collect : undefined,
      logFields: { messageId: message.messageId },
    });

    const timer = setTimeout(() => {
      const what = handler.lingering ? "exited, but left a process that kept its stdout open" : "ran";
      if (!handler.running) return;
      handler.kill("timeout", `${what} longer than --timeout ${formatDuration(timeoutMs)}`);
    }, timeoutMs);
    const abort = (): void => handler.kill("aborted", `was stopped: ${messageOf(message.signal.reason)}`);
    // The signal is made on first use, at a tenth of the cost of a quick handler's whole run.
    const watch = setTimeout(() => addAbortListener(message.signal, abort), QUICK_RUN_MS);
    this.#handlers.add(handler);
    const ending = this.#excuse(await handler.ended, handler.stderr.tail);
    this.#handlers.delete(handler);
    clearTimeout(watch);
    clearTimeout(timer);

    this.#startable = ending.cause !== "start";
    if (ending.cause === "exit" && ending.code === 0) {
      const body = Buffer.concat(output);
      await this.#publish(message, body);
      if (!reply) return undefined;
      return isUtf8(body) ? body.toString() : body;
    }
    const blameless = ending.cause === "start" || ending.cause === "aborted";
    throw new HandlerFailure(ending.cause, `the handler ${ending.detail}`, {
      nextStep: blameless ? "wait" : ending.code === DEAD_LETTER_CODE ? "dead" : "retry",
      stderr: handler.stderr.tail,
    });
  }

  /** A program that a deploy removes or spoils under a running worker must neither fail nor ack the whole queue. */
  #excuse(ending: Ending, stderr: string): Ending {
    try {
      if (ending.code !== 0 || MISREAD.test(stderr)) findCommand(this.#context.supervisor.launch);
      return ending;
    } catch (error) {
      return { cause: "start", detail: `could not be started: ${messageOf(error)}` };
    }
  }

  async #publish(message: Message, body: Buffer): Promise<void> {
    const { key, properties } = message;
    const { publish, publishType } = this.#options;
    if (publish === undefined || body.length === 0) return;
    const { send, counts } = this.#context;
    const contentType = publishType ?? (isUtf8(body) ? "text/plain" : "application/octet-stream");
    // Other clients send values that the SDK would refuse, and the handler's work must not fail over them.
    const fittingKey = key && Buffer.byteLength(key) <= KEY_BYTES ? key : undefined;
    const correlationId = properties.correlationId || undefined;
    try {
      await send(publish, body, {
        contentType,
        key: fittingKey,
        correlationId,
        messageId: outputId(message),
        headers: traceOf(message),
      });
      counts.emits.confirmed++;
    } catch (error) {
      counts.emits.failed++;
      throw new HandlerFailure(
        "publish",
        `the handler's output did not reach ${publish}: ${messageOf(error)}`,
      );
    }
  }
}

/** A value that no environment can hold is left out. Descriptor 3 still has it. */
function variables(message: Message): Record<string, string> {
  const { properties } = message;
  const all = {
    WARREN_QUEUE: message.queue,
    WARREN_MESSAGE_ID: message.messageId,
    WARREN_ATTEMPT: String(message.attempt),
    WARREN_REDELIVERED: message.redelivered ? "1" : "0",
    WARREN_KEY: message.key,
    WARREN_TOPIC: message.topic,
    WARREN_EXCHANGE: message.exchange,
    WARREN_ROUTING_KEY: message.routingKey,
    WARREN_CONTENT_TYPE: properties.contentType,
    WARREN_CONTENT_ENCODING: properties.contentEncoding,
    WARREN_CORRELATION_ID: properties.correlationId,
    WARREN_REPLY_TO: properties.replyTo,
    WARREN_TYPE: properties.type,
    ...Object.fromEntries(
      Object.entries(traceOf(message)).map(([name, value]) => [name.toUpperCase(), value]),
    ),
  };
  const fits = (entry: [string, string | undefined]): entry is [string, string] =>
    entry[1] !== undefined &&
    !entry[1].includes("\0") &&
    Buffer.byteLength(entry[1]) <= MAX_ENVIRONMENT_VALUE_BYTES;
  return Object.fromEntries(Object.entries(all).filter(fits));
}

function metadata(message: Message): Buffer {
  const { queue, messageId, attempt, redelivered, exchange, routingKey, key, topic, headers } = message;
  const properties = { ...message.properties, headers: undefined };
  const all = {
    queue,
    messageId,
    attempt,
    redelivered,
    exchange,
    routingKey,
    key,
    topic,
    headers,
    properties,
  };
  return Buffer.from(`${JSON.stringify(all, plainValue)}\n`);
}

function plainValue(this: Record<string, unknown>, name: string, value: unknown): unknown {
  const original = this[name];
  if (Buffer.isBuffer(original)) return { base64: original.toString("base64") };
  return typeof value === "bigint" ? String(value) : value;
}
