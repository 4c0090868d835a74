/** The load generator's AMQP connection. It builds each frame once and decodes almost nothing. */

import { connect, type Socket } from "node:net";
import { connect as connectTls } from "node:tls";
import { HEARTBEAT, methodIdAt, PROTOCOL_HEADER } from "../../src/amqp/frames.ts";
import { ACK, decodeMethod, DELIVER, EMPTY, encodeMethod, type Method } from "../../src/amqp/methods.ts";
import { CommandReader } from "../../src/amqp/reader.ts";
import { NORMAL_CLOSE } from "../../src/amqp/refusal.ts";
import { passiveDeclare } from "../../src/amqp/passive.ts";
import { ADMIN } from "../../src/dev/rabbit.ts";
import { encodeMessage, encodeProperties } from "../../test/support/messages.ts";

export interface Target {
  port: number;
  vhost?: string;
  /** Present for TLS. */
  ca?: string;
}

const FRAME_MAX = 131072;
const ACK_FRAME = encodeMethod(0, { name: "basic.ack", deliveryTag: 0, multiple: false });
const LOGIN = Buffer.from(`\0${ADMIN.username}\0${ADMIN.password}`);

export function publishFrames(channel: number, queue: string, sizeBytes: number, persistent = true) {
  const method = {
    name: "basic.publish",
    ticket: 0,
    exchange: "",
    routingKey: queue,
    mandatory: false,
    immediate: false,
  } as const;
  return encodeMessage(
    channel,
    method,
    encodeProperties({ persistent }),
    Buffer.alloc(sizeBytes, 120),
    FRAME_MAX,
  );
}

export class Connection {
  onConfirm = (_channel: number, _tag: number, _multiple: boolean) => {};
  onDelivery = () => {};
  /** After each chunk. */
  onRead = () => {};
  readonly socket: Socket;
  private readonly waiting: { resolve(method: Method): void; reject(error: Error): void }[] = [];
  private closing = false;
  private heartbeat: NodeJS.Timeout | undefined;

  constructor({ port, ca }: Target) {
    const reader = new CommandReader(this, 1 << 20, Infinity);
    const address = { host: "127.0.0.1", port };
    this.socket = (ca ? connectTls({ ...address, ca }) : connect(address)).setNoDelay();
    this.socket.on("data", (chunk: Buffer) => {
      reader.push(chunk);
      this.onRead();
    });
    this.socket.on("error", (error) => this.fail(error));
    this.socket.on("close", () => this.fail(new Error("the connection closed")));
  }

  /** A benchmark that lost a connection has measured nothing, so this ends the run. */
  private fail(error: Error) {
    if (this.waiting.length === 0 && !this.closing) throw error;
    for (const waiter of this.waiting.splice(0)) waiter.reject(error);
  }

  oversized() {}

  command(channel: number, bytes: Buffer, start: number) {
    const id = methodIdAt(bytes, start);
    if (id === ACK) return this.onConfirm(channel, bytes.readUInt32BE(start + 15), bytes[start + 19] === 1);
    if (id === DELIVER) {
      if (!this.closing) this.ack(channel, bytes.readUInt32BE(start + 16 + bytes[start + 11]));
      return this.onDelivery();
    }
    const method = decodeMethod(bytes, start);
    if ("replyText" in method || method.name === "basic.nack") this.fail(new Error(JSON.stringify(method)));
    else if (!method.name.endsWith("blocked")) this.waiting.shift()!.resolve(method);
  }

  /** One write for each message, as client libraries do. */
  private ack(channel: number, tag: number) {
    const frame = Buffer.from(ACK_FRAME);
    frame.writeUInt16BE(channel, 1);
    frame.writeUInt32BE(tag, 15);
    this.socket.write(frame);
  }

  write(bytes: Buffer) {
    this.socket.write(bytes);
  }

  send(channel: number, method: Method) {
    this.write(encodeMethod(channel, method));
  }

  private exchange(bytes: Buffer) {
    this.write(bytes);
    return new Promise<Method>((resolve, reject) => this.waiting.push({ resolve, reject }));
  }

  call(channel: number, method: Method) {
    return this.exchange(encodeMethod(channel, method));
  }

  static async open(target: Target) {
    const connection = new Connection(target);
    await connection.exchange(PROTOCOL_HEADER);
    await connection.call(0, {
      name: "connection.start-ok",
      properties: EMPTY,
      mechanism: "PLAIN",
      response: LOGIN,
      locale: "en_US",
    });
    connection.write(
      encodeMethod(0, { name: "connection.tune-ok", channelMax: 2047, frameMax: FRAME_MAX, heartbeat: 60 }),
    );
    const { vhost = "/" } = target;
    await connection.call(0, { name: "connection.open", vhost, capabilities: "", insist: false });
    connection.heartbeat = setInterval(() => connection.write(HEARTBEAT), 30_000).unref();
    return connection;
  }

  async openChannel(channel: number, confirms = false) {
    await this.call(channel, { name: "channel.open", outOfBand: "" });
    if (confirms) await this.call(channel, { name: "confirm.select", nowait: false });
  }

  declare(channel: number, queue: string, table = EMPTY) {
    return this.call(channel, { ...passiveDeclare(queue), passive: false, durable: true, arguments: table });
  }

  async consume(channel: number, queues: string[], prefetchCount: number) {
    await this.call(channel, { name: "basic.qos", prefetchSize: 0, prefetchCount, global: false });
    const flags = { noLocal: false, noAck: false, exclusive: false, nowait: false };
    for (const queue of queues) {
      await this.call(channel, {
        name: "basic.consume",
        ticket: 0,
        queue,
        consumerTag: queue,
        ...flags,
        arguments: EMPTY,
      });
    }
  }

  /** Leaves without a word, whatever is unsent or unread. */
  abandon() {
    this.closing = true;
    clearInterval(this.heartbeat);
    this.socket.destroy();
  }

  /** From now on the proxy may close it. */
  expectClose() {
    this.closing = true;
  }

  async close() {
    this.closing = true;
    clearInterval(this.heartbeat);
    await this.call(0, { name: "connection.close", ...NORMAL_CLOSE });
    this.socket.destroy();
  }
}
