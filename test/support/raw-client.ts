/** An AMQP client that sends exactly what a test says, and keeps all that it is sent. */

import { once } from "node:events";
import { connect, type Socket } from "node:net";
import {
  BODY_FRAME,
  FRAME_OVERHEAD,
  HEADER_FRAME,
  HEARTBEAT_FRAME,
  METHOD_FRAME,
  PROTOCOL_HEADER,
  frame,
} from "../../src/amqp/frames.ts";
import { METHOD_TABLE } from "../../src/amqp/method-table.ts";
import { EMPTY, type MethodName, decodeMethod, encodeMethod } from "../../src/amqp/methods.ts";
import { ADMIN } from "../../src/dev/rabbit.ts";
import { type Properties, contentHeader, replyToIn, table } from "./raw-content.ts";

const DEADLINE_MS = 60_000;
const ZERO = { bit: false, octet: 0, short: 0, long: 0, longlong: 0, shortstr: "", longstr: EMPTY };

type Arguments = Record<string, any>;
export type Received = Arguments & { name: MethodName };
export type Message = Received & {
  /** The header frame's payload. */
  header: Buffer;
  pieces: Buffer[];
  body: Buffer;
  text: string;
  replyTo: string | undefined;
};
export type PublishOptions = Properties & { exchange?: string; mandatory?: boolean };

export interface RawOptions {
  username?: string;
  password?: string;
  vhost?: string;
  /** By default, what the server offers. */
  frameMax?: number;
  /** Only negotiated: this client never sends one. */
  heartbeat?: number;
  properties?: Arguments;
  byteByByte?: boolean;
}

/** Arguments that are left out are zero, and tables may be plain objects. */
export function methodFrame(channel: number, name: MethodName, given: Arguments = {}) {
  const values = Object.entries(METHOD_TABLE[name][2]).map(([key, kind]) => [
    key,
    kind === "table" ? table(given[key] ?? {}) : (given[key] ?? ZERO[kind]),
  ]);
  return encodeMethod(channel, { name, ...Object.fromEntries(values) });
}

function closeError({ name, replyCode, replyText }: Received) {
  return Object.assign(new Error(`${name} ${replyCode} ${replyText}`), { replyCode, replyText });
}

export class RawChannel {
  /** Methods that nothing has taken yet, apart from confirms, deliveries and returns. */
  readonly inbox: Received[] = [];
  readonly deliveries: Message[] = [];
  readonly returns: Message[] = [];
  readonly acked = new Set<number>();
  readonly nacked = new Set<number>();
  /** Publishes since `confirm.select`. */
  published = 0;
  closedBy: Received | undefined;
  onDelivery: ((message: Message) => void) | undefined;
  #lowestUnsettled = 1;
  #message: Message | undefined;
  #missingBytes = 0;

  constructor(
    readonly client: RawClient,
    readonly number: number,
  ) {}

  get texts() {
    return this.deliveries.map(({ text }) => text);
  }

  send(name: MethodName, given?: Arguments) {
    if (name === "confirm.select") this.published = 0;
    this.client.write(methodFrame(this.number, name, given));
  }

  /** Resolves to the answer, or rejects with the close that came in its place. */
  call(name: MethodName, given?: Arguments): Promise<any> {
    this.send(name, given);
    return name === "basic.get" ? this.next("basic.get-ok", "basic.get-empty") : this.next(`${name}-ok`);
  }

  next(...names: string[]): Promise<Received> {
    return this.until(() => {
      const index = this.inbox.findIndex(({ name }) => names.includes(name));
      return index >= 0 && this.inbox.splice(index, 1)[0];
    }, names.join(" or "));
  }

  /** Waits on what arrives, and fails as soon as the channel or the connection is closed. */
  until<T>(condition: () => T | false | undefined, what = String(condition)): Promise<T> {
    return this.client.until(() => {
      const value = condition();
      const close = this.closedBy ?? this.client.control.closedBy;
      if (!value && close) throw closeError(close);
      return value;
    }, what);
  }

  frames(routingKey: string, content: string | Buffer, options: PublishOptions = {}) {
    const body = Buffer.from(content);
    const frames = [
      methodFrame(this.number, "basic.publish", { ...options, routingKey }),
      frame(HEADER_FRAME, this.number, contentHeader(body.length, options)),
    ];
    const step = this.client.frameMax - FRAME_OVERHEAD;
    for (let at = 0; at < body.length; at += step) {
      frames.push(frame(BODY_FRAME, this.number, body.subarray(at, at + step)));
    }
    return Buffer.concat(frames);
  }

  publish(routingKey: string, content: string | Buffer, options?: PublishOptions) {
    this.published++;
    this.client.write(this.frames(routingKey, content, options));
  }

  async confirmed() {
    const count = this.published;
    await this.until(() => this.#lowestUnsettled > count, `${count} confirms`);
    if (this.nacked.size > 0) throw new Error(`${this.nacked.size} publishes were nacked`);
  }

  async delivered(count: number) {
    await this.until(() => this.deliveries.length >= count, `${count} deliveries`);
    return this.deliveries;
  }

  ack({ deliveryTag }: Received, multiple = false) {
    this.send("basic.ack", { deliveryTag, multiple });
  }

  async close() {
    await this.call("channel.close", { replyCode: 200 });
  }

  take(type: number, bytes: Buffer) {
    const payload = bytes.subarray(7, -1);
    if (type === METHOD_FRAME) return this.#takeMethod(decodeMethod(bytes, 0));
    const message = this.#message!;
    if (type === HEADER_FRAME) {
      Object.assign(message, { header: payload, pieces: [], replyTo: replyToIn(payload) });
      this.#missingBytes = Number(payload.readBigUInt64BE(4));
    } else {
      message.pieces.push(payload);
      this.#missingBytes -= payload.length;
    }
    if (this.#missingBytes > 0) return;
    this.#message = undefined;
    message.body = Buffer.concat(message.pieces);
    message.text = message.body.toString("latin1", 0, 200);
    if (message.name === "basic.get-ok") this.inbox.push(message);
    else if (message.name === "basic.return") this.returns.push(message);
    else {
      this.deliveries.push(message);
      this.onDelivery?.(message);
    }
  }

  #takeMethod(method: Received) {
    if (this.#message) throw new Error(`${method.name} came in the middle of a message`);
    if (["basic.deliver", "basic.get-ok", "basic.return"].includes(method.name)) {
      this.#message = method as Message;
    } else if (method.name === "basic.ack" || method.name === "basic.nack") {
      this.#settle(method);
    } else if (method.name === "channel.close" || method.name === "connection.close") {
      this.closedBy = method;
      this.send(`${method.name}-ok`);
    } else {
      this.inbox.push(method);
    }
  }

  /** Every test checks this much: a publish is settled once, and only after it was made. */
  #settle({ name, deliveryTag, multiple }: Received) {
    const isSettled = (tag: number) => this.acked.has(tag) || this.nacked.has(tag);
    if (isSettled(deliveryTag) || deliveryTag > this.published) {
      throw new Error(`${name} for ${deliveryTag}, which is not outstanding`);
    }
    for (let tag = multiple ? this.#lowestUnsettled : deliveryTag; tag <= deliveryTag; tag++) {
      if (!isSettled(tag)) (name === "basic.ack" ? this.acked : this.nacked).add(tag);
    }
    while (isSettled(this.#lowestUnsettled)) this.#lowestUnsettled++;
  }
}

export class RawClient {
  /** Channel 0. */
  readonly control: RawChannel = new RawChannel(this, 0);
  frameMax = 0;
  heartbeats = 0;
  ended = false;
  readonly #channels = new Map([[0, this.control]]);
  readonly #waiters = new Set<() => void>();
  #unread: Buffer = EMPTY;
  #fault: unknown;
  #slowWrites: Promise<unknown> | undefined;

  constructor(readonly socket: Socket) {
    socket.on("data", (chunk: Buffer) => this.#read(chunk));
    socket.on("error", () => {});
    socket.on("close", () => {
      this.ended = true;
      for (const check of this.#waiters) check();
    });
  }

  /** A socket on which nothing has been said. */
  static async dial(port: number) {
    const socket = connect({ host: "127.0.0.1", port, noDelay: true });
    await once(socket, "connect");
    return new RawClient(socket);
  }

  async handshake(options: RawOptions = {}) {
    const { username = ADMIN.username, password = ADMIN.password, vhost = "/", heartbeat = 0 } = options;
    const { control } = this;
    if (options.byteByByte) this.#slowWrites = Promise.resolve();
    this.write(PROTOCOL_HEADER);
    await control.next("connection.start");
    const capabilities = {
      authentication_failure_close: true,
      consumer_cancel_notify: true,
      "connection.blocked": true,
    };
    control.send("connection.start-ok", {
      properties: { capabilities, ...options.properties },
      mechanism: "PLAIN",
      response: Buffer.from(`\0${username}\0${password}`),
      locale: "en_US",
    });
    const { channelMax, frameMax } = await control.next("connection.tune");
    this.frameMax = options.frameMax ?? frameMax;
    control.send("connection.tune-ok", { channelMax, frameMax: this.frameMax, heartbeat });
    await control.call("connection.open", { vhost });
    return this;
  }

  async channel(number = Math.max(...this.#channels.keys()) + 1) {
    const channel = new RawChannel(this, number);
    this.#channels.set(number, channel);
    await channel.call("channel.open");
    return channel;
  }

  async confirmChannel(number?: number) {
    const channel = await this.channel(number);
    await channel.call("confirm.select");
    return channel;
  }

  write(bytes: Buffer) {
    if (!this.#slowWrites) return void this.socket.write(bytes);
    for (const byte of bytes) {
      // The pause keeps the bytes from meeting again in the peer's receive buffer.
      this.#slowWrites = this.#slowWrites.then(
        () => new Promise((resolve) => this.socket.write(Buffer.of(byte), () => setTimeout(resolve, 1))),
      );
    }
  }

  /** Checks the condition whenever something arrives. */
  until<T>(condition: () => T | false | undefined, what = String(condition)): Promise<T> {
    const { promise, resolve, reject } = withResolvers<T>();
    const timer = setTimeout(reject, DEADLINE_MS, new Error(`not within ${DEADLINE_MS} ms: ${what}`));
    const check = () => {
      try {
        if (this.#fault) throw this.#fault;
        const value = condition();
        if (!value && !this.ended) return;
        if (value) resolve(value);
        else reject(new Error(`the socket closed before: ${what}`));
      } catch (error) {
        reject(error);
      }
      this.#waiters.delete(check);
    };
    this.#waiters.add(check);
    check();
    return promise.finally(() => {
      clearTimeout(timer);
      this.#waiters.delete(check);
    });
  }

  /** Resolves once the socket has closed, to the server's `connection.close` if it sent one. */
  async closed() {
    await this.until(() => this.ended);
    return this.control.closedBy;
  }

  async close() {
    await this.control.call("connection.close", { replyCode: 200 });
    this.socket.destroy();
  }

  #read(chunk: Buffer) {
    let bytes = this.#unread.length > 0 ? Buffer.concat([this.#unread, chunk]) : chunk;
    try {
      while (bytes.length >= 7 && bytes.length >= bytes.readUInt32BE(3) + FRAME_OVERHEAD) {
        const size = bytes.readUInt32BE(3) + FRAME_OVERHEAD;
        if (bytes[size - 1] !== 0xce) throw new Error("a frame lacks its end marker");
        if (bytes[0] === HEARTBEAT_FRAME) this.heartbeats++;
        else this.#channels.get(bytes.readUInt16BE(1))!.take(bytes[0], bytes.subarray(0, size));
        bytes = bytes.subarray(size);
      }
    } catch (error) {
      this.#fault = error;
      this.socket.destroy();
    }
    this.#unread = bytes;
    for (const check of this.#waiters) check();
  }
}

function withResolvers<T>() {
  let resolve!: (value: T) => void;
  let reject!: (error: unknown) => void;
  const promise = new Promise<T>((...settlers) => ([resolve, reject] = settlers));
  return { promise, resolve, reject };
}
