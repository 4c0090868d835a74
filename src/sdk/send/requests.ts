/** Request and reply, over RabbitMQ's direct reply-to: there is no queue to make, or to leave behind. */

import { randomUUID } from "node:crypto";
import type { ConfirmChannel, Message as Delivered } from "amqplib";
import { messageOf } from "../../support/errors.ts";
import { bodySettings, readBody } from "../base/body.ts";
import { checkKeys, durationMs } from "../base/checks.ts";
import { ReplyError, WarrenError } from "../base/errors.ts";
import { HEADER, textOf } from "../base/headers.ts";
import { endSpan } from "../base/tracing.ts";
import type { Properties, Reply, RequestOptions } from "../base/types.ts";
import { pauseUntil } from "../base/waits.ts";
import type { Connector } from "../connection/connector.ts";
import { Outbox } from "./outbox.ts";
import { MESSAGE_KEYS, newMessage, type Outgoing, type Sender } from "./outgoing.ts";

const DIRECT_REPLY_TO = "amq.rabbitmq.reply-to";
const REQUEST_KEYS = { ...MESSAGE_KEYS, decode: true, schema: true, maxUnpackedBytes: true } as const;
/** A queue that nobody has made has nobody to answer. */
const SENDER: Sender = { declares: false, requesters: new Map() };

interface Pending {
  /** From then on the reply can come only on the channel that is open now. */
  isConfirmed: boolean;
  readonly end: (outcome: Delivered | Error) => void;
}

export class Requests {
  /** Its own channel, so that the failure of a plain send takes no replies with it. */
  readonly #outbox: Outbox;
  readonly #timeoutMs: number;
  readonly #pending = new Map<string, Pending>();

  constructor(connector: Connector, maxBytes: number, timeoutMs: number) {
    this.#outbox = new Outbox(connector, maxBytes, (channel) => this.#listen(channel));
    this.#timeoutMs = timeoutMs;
  }

  async request<Body>(name: string, body: unknown, options: RequestOptions<Body>): Promise<Reply<Body>> {
    checkKeys("request", options, REQUEST_KEYS);
    const { decode, schema, maxUnpackedBytes, ...sending } = options;
    const reading = bodySettings({ decode, schema, maxUnpackedBytes });
    const timeoutMs = durationMs("timeout", options.timeout ?? this.#timeoutMs);
    const correlationId = randomUUID();
    const { ttl = timeoutMs, messageId = correlationId } = options;
    const addressing = { ttl, messageId, correlationId, replyTo: DIRECT_REPLY_TO };
    const message = newMessage(name, body, { ...sending, ...addressing }, SENDER);
    let problem: string | undefined;
    try {
      const reply = await this.#ask(message, timeoutMs, options.signal);
      const raw = reply.content;
      const properties: Properties = reply.properties;
      const { headers = {} } = properties;
      const reason = textOf(headers[HEADER.replyFailed]);
      if (reason !== undefined) throw new ReplyError(raw.toString(), reason);
      return { body: await readBody(raw, properties, reading), raw, headers, properties };
    } catch (error) {
      problem = messageOf(error);
      if (error instanceof WarrenError) throw error;
      throw new WarrenError("INVALID_REPLY", `the reply cannot be read: ${problem}`, { cause: error });
    } finally {
      if (message.trace) endSpan(message.trace, problem);
    }
  }

  close(): void {
    this.#outbox.close();
    this.#endConfirmed(new WarrenError("CLOSED", "the client closed before the reply came"));
  }

  /** Until the request is confirmed, the outbox keeps the time and says whether it may have been sent. */
  async #ask(message: Outgoing, timeoutMs: number, signal: AbortSignal | undefined): Promise<Delivered> {
    const id = message.properties.correlationId!;
    const deadlineMs = performance.now() + timeoutMs;
    const ended = new Promise<Delivered | Error>((end) => this.#pending.set(id, { isConfirmed: false, end }));
    try {
      await Promise.race([this.#outbox.send(message, timeoutMs, signal), ended]);
      this.#pending.get(id)!.isConfirmed = true;
      const outcome = (await pauseUntil(ended, signal, deadlineMs - performance.now())) && (await ended);
      if (outcome instanceof Error) throw outcome;
      if (outcome) return outcome;
      if (signal?.aborted)
        throw new WarrenError("ABORTED", "the request was aborted", { cause: signal.reason });
      throw new WarrenError("TIMEOUT", `no reply from ${message.route.label} in ${timeoutMs} ms`);
    } finally {
      this.#pending.delete(id);
    }
  }

  #listen(channel: ConfirmChannel): Promise<unknown> {
    channel.once("close", () => {
      const why = "the connection was lost before the reply came; the request may have been handled";
      this.#endConfirmed(new WarrenError("CONNECTION_LOST", why));
    });
    const onReply = (reply: Delivered | null): void => {
      if (reply) this.#pending.get(reply.properties.correlationId as string)?.end(reply);
    };
    return channel.consume(DIRECT_REPLY_TO, onReply, { noAck: true });
  }

  #endConfirmed(error: WarrenError): void {
    for (const { isConfirmed, end } of this.#pending.values()) if (isConfirmed) end(error);
  }
}
