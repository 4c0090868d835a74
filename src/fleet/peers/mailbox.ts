/** This proxy's presence on one broker: an exclusive queue, and a way to write to the other proxies' queues. */

import { USER_ID, userIdOf } from "../../amqp/content.ts";
import {
  BODY_FRAME,
  frame,
  FRAME_OVERHEAD,
  frameEnd,
  HEADER_FRAME,
  PAYLOAD_OFFSET,
} from "../../amqp/frames.ts";
import { EMPTY, encodeMethod, type Method } from "../../amqp/methods.ts";
import { passiveDeclare, passiveExchange } from "../../amqp/passive.ts";
import { CLASSIC } from "../../amqp/tables.ts";
import { fromText } from "../../amqp/text.ts";
import type { NodeAddress } from "../../config/config.ts";
import { MiB } from "../../support/units.ts";
import { PEER_EXCHANGE, PEER_QUEUE_PREFIX } from "../own.ts";
import type { Endpoint } from "../host.ts";
import { AmqpError, ByteChannel, CHANNEL, type Command } from "../rabbit/byte-channel.ts";
import { Wakeup } from "../wakeup.ts";

const OPEN_TIMEOUT_MS = 10_000;
const RETRY_MS = 500;
/** A refusal costs the broker a line in its log. */
const RETRY_REFUSED_MS = 60_000;
/** A peer greets every second, so a queue that it has not used for this long gives way to another of its queues. */
const QUEUE_FRESH_MS = 2500;
const QUEUE_FORGOTTEN_MS = 60_000;
/** A cluster deletes the queues of a broker that it has lost for a moment, and tells their consumers nothing. */
const ECHO_MS = 5000;
const UNECHOED = "what this proxy sends to all does not come back to it";
const FOREVER_MS = 2 ** 30;
const GOODBYE_MS = 250;
/** Past this, messages are dropped: a peer that misses one counts as silent. */
const MAX_BACKLOG_BYTES = 8 * MiB;
/** The class, weight and body size, which come before a header frame's properties. */
const HEADER_START_BYTES = 12;

export interface Post {
  /** A proxy that has died keeps its queue for two or three of these. */
  readonly heartbeatS: number;
  /** The queue is in place, so others may be told. */
  opened(mailbox: Mailbox): void;
  received(text: string): void;
}

export class Mailbox {
  #problem: string | undefined;
  readonly #self: string;
  readonly #endpoint: Endpoint;
  /** Tells one node's mailboxes apart. Each writes to a peer's of the same slot, so no broker lies on every path. */
  readonly #slot: number;
  readonly #post: Post;
  readonly #ended: Wakeup;
  /** Each peer's queue, and when it was last heard of. */
  readonly #queues = new Map<string, { readonly name: string; readonly atMs: number }>();
  #queue: string;
  /** When it sent to all, if that has not come back to its own queue yet. */
  #unechoedAtMs: number | undefined;
  /** The reader never publishes, so an alarm cannot block it. */
  #open: { reader: ByteChannel; writer: ByteChannel; properties: Buffer } | undefined;

  constructor(self: string, endpoint: Endpoint, slot: number, post: Post) {
    this.#self = self;
    this.#endpoint = endpoint;
    this.#slot = slot;
    this.#queue = slot === 0 ? PEER_QUEUE_PREFIX + self : this.#freshName();
    this.#post = post;
    this.#ended = new Wakeup(endpoint.host.clock);
  }

  get queue(): string {
    return this.#queue;
  }

  get address(): NodeAddress {
    return this.#endpoint.address;
  }

  get isOpen(): boolean {
    return this.#open !== undefined;
  }

  /** Why it does not work. That stands until it has heard itself. */
  get problem(): string | undefined {
    return this.#isUnechoed ? UNECHOED : this.#problem;
  }

  get #isUnechoed(): boolean {
    const waitedMs = this.#endpoint.host.clock.nowMs() - (this.#unechoedAtMs ?? Infinity);
    return waitedMs > ECHO_MS && this.#open?.writer.blocked === false;
  }

  /** One life of its connections. Resolves to how long to rest before the next. */
  async turn(signal: AbortSignal): Promise<number> {
    const endpoint = this.#endpoint;
    const properties = propertiesOf(endpoint.node.username);
    const options = {
      purpose: "peers",
      timeoutMs: OPEN_TIMEOUT_MS,
      heartbeatS: this.#post.heartbeatS,
      signal,
    };
    let ended = false;
    const end = (): void => {
      ended = true;
      this.#ended.wake();
    };
    const take = ({ method, bytes }: Command): boolean => {
      if (method.name === "basic.deliver") this.#delivered(method, bytes);
      else if (method.name === "basic.cancel" || method.name === "channel.close") end();
      return method.name === "basic.deliver";
    };
    const reader = new ByteChannel(endpoint, { ...options, take, ended: end });
    const writer = new ByteChannel(endpoint, { ...options, take, ended: end });
    try {
      await Promise.all([reader.open(), writer.open()]);
      await this.#subscribe(reader);
      this.#open = { reader, writer, properties };
      this.#unechoedAtMs = undefined;
      this.#post.opened(this);
      while (!ended) await this.#ended.wait(FOREVER_MS);
    } catch (error) {
      if (!(error instanceof AmqpError)) throw error;
      this.#problem = error.message;
      // A silent broker, or one that has not noticed a cut, keeps the last connection's queue for up to a minute.
      if (error.replyCode === 405) this.#queue = this.#freshName();
      if (error.replyCode === 403) return RETRY_REFUSED_MS;
    } finally {
      this.#open = undefined;
      await Promise.all([reader.close(GOODBYE_MS), writer.close(GOODBYE_MS)]);
    }
    return RETRY_MS;
  }

  #freshName(): string {
    return `${PEER_QUEUE_PREFIX}${this.#self}.${this.#endpoint.host.randomId()}.${this.#slot}`;
  }

  /** Whether the peer was lately heard through this broker. */
  knows(peer: string): boolean {
    return this.#queues.has(peer);
  }

  /** Ends this life politely. */
  async close(): Promise<void> {
    const open = this.#open;
    this.#open = undefined;
    await Promise.all([open?.reader.close(GOODBYE_MS), open?.writer.close(GOODBYE_MS)]);
  }

  /** To one proxy's queue, or to all by the exchange, which any user of the vhost could bind a queue to. */
  send(to: string | undefined, body: Buffer): void {
    if (!this.#open) return;
    const { writer, properties } = this.#open;
    if (writer.blocked || writer.backlogBytes > MAX_BACKLOG_BYTES) return;
    if (to === undefined) {
      this.#unechoedAtMs ??= this.#endpoint.host.clock.nowMs();
      if (this.#isUnechoed) {
        this.#problem = UNECHOED;
        return void this.close();
      }
    }
    const route =
      to === undefined
        ? { exchange: PEER_EXCHANGE, routingKey: this.#queue }
        : { exchange: "", routingKey: this.#queues.get(to)?.name ?? PEER_QUEUE_PREFIX + to };
    const start = Buffer.alloc(HEADER_START_BYTES);
    start.writeUInt16BE(60);
    start.writeUInt32BE(body.length, 8);
    const frames = [
      encodeMethod(CHANNEL, {
        name: "basic.publish",
        ticket: 0,
        ...route,
        mandatory: false,
        immediate: false,
      }),
      frame(HEADER_FRAME, CHANNEL, Buffer.concat([start, properties])),
    ];
    const step = writer.frameMax - FRAME_OVERHEAD;
    for (let at = 0; at < body.length; at += step)
      frames.push(frame(BODY_FRAME, CHANNEL, body.subarray(at, at + step)));
    writer.write(Buffer.concat(frames));
  }

  async #subscribe(reader: ByteChannel): Promise<void> {
    const queue = this.#queue;
    const common = { ticket: 0, queue, nowait: false, arguments: EMPTY };
    await reader.call(
      { ...passiveDeclare(queue), passive: false, exclusive: true, arguments: CLASSIC },
      "queue.declare-ok",
    );
    const flags = { passive: false, durable: true, autoDelete: true };
    await reader.call({ ...passiveExchange(PEER_EXCHANGE), ...flags, type: "fanout" }, "exchange.declare-ok");
    await reader.call(
      { name: "queue.bind", ...common, exchange: PEER_EXCHANGE, routingKey: "" },
      "queue.bind-ok",
    );
    const consume = { consumerTag: "", noLocal: false, noAck: true, exclusive: false };
    await reader.call({ name: "basic.consume", ...common, ...consume }, "basic.consume-ok");
  }

  /** What a proxy sends to all has its own queue's name as the routing key. */
  #learn(name: string): void {
    if (name === this.#queue) this.#problem = this.#unechoedAtMs = undefined;
    const [peer = "", , slot = 0] = name.slice(PEER_QUEUE_PREFIX.length).split(".");
    const atMs = this.#endpoint.host.clock.nowMs();
    const known = this.#queues.get(peer);
    if (!known || known.name === name || Number(slot) === this.#slot || atMs - known.atMs > QUEUE_FRESH_MS)
      this.#queues.set(peer, { name, atMs });
    if (known) return;
    for (const [other, queue] of this.#queues)
      if (atMs - queue.atMs > QUEUE_FORGOTTEN_MS) this.#queues.delete(other);
  }

  /** RabbitMQ checks `user_id` against the sender's login, so a client of the vhost cannot pose as a proxy. */
  #delivered({ exchange, routingKey }: Method<"basic.deliver">, bytes: Buffer): void {
    if (userIdOf(bytes, 0) !== fromText(this.#endpoint.node.username)) return;
    let at = frameEnd(bytes, frameEnd(bytes, 0));
    if (exchange === PEER_EXCHANGE) this.#learn(routingKey);
    const pieces: Buffer[] = [];
    for (; at < bytes.length; at = frameEnd(bytes, at))
      pieces.push(bytes.subarray(at + PAYLOAD_OFFSET, frameEnd(bytes, at) - 1));
    this.#post.received(Buffer.concat(pieces).toString());
  }
}

function propertiesOf(username: string): Buffer {
  const name = Buffer.from(username);
  return Buffer.concat([Buffer.from([0, USER_ID, name.length]), name]);
}
