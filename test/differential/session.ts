/** A bare AMQP connection that sends whatever it is given and keeps whatever it gets. */

import { once } from "node:events";
import { connect, type Socket } from "node:net";
import { PROTOCOL_HEADER } from "../../src/amqp/frames.ts";
import { decodeMethod, encodeMethod, type Method } from "../../src/amqp/methods.ts";
import { CommandReader } from "../../src/amqp/reader.ts";
import { encodeTable, TRUE } from "../../src/amqp/tables.ts";
import { contentOf } from "../support/messages.ts";

export interface Received {
  channel: number;
  method: Method;
  content: ReturnType<typeof contentOf>;
}

const CAPABILITIES = ["consumer_cancel_notify", "authentication_failure_close"];
const PROPERTIES = encodeTable([
  ["capabilities", { type: "F", value: encodeTable(CAPABILITIES.map((name) => [name, TRUE])) }],
]);
const WAIT_MS = 60_000;

export class Session {
  inbox: Received[] = [];
  /** Open channels. One that the broker closes is answered and leaves this set at once. */
  channels = new Set<number>();
  open = true;
  private socket: Socket;
  private onChange = () => {};

  constructor(
    port: number,
    readonly frameMax: number,
  ) {
    const reader = new CommandReader(
      { command: (...args) => this.take(...args), oversized() {} },
      1 << 20,
      Infinity,
    );
    this.socket = connect({ host: "127.0.0.1", port, noDelay: true });
    this.socket.on("data", (chunk: Buffer) => reader.push(chunk));
    this.socket.on("error", () => {});
    this.socket.on("close", () => ((this.open = false), this.onChange()));
  }

  private take(channel: number, bytes: Buffer, start: number, end: number) {
    const method = decodeMethod(bytes, start);
    this.inbox.push({ channel, method, content: contentOf(bytes, start, end) });
    if (method.name === "channel.open-ok") this.channels.add(channel);
    if (method.name === "channel.close") this.send(channel, { name: "channel.close-ok" });
    if (method.name.startsWith("channel.close")) this.channels.delete(channel);
    if (method.name === "connection.close") this.send(0, { name: "connection.close-ok" });
    if (method.name.startsWith("connection.close")) this.channels.clear();
    this.onChange();
  }

  write(bytes: Buffer) {
    this.socket.write(bytes);
  }

  send(channel: number, method: Method) {
    this.write(encodeMethod(channel, method));
  }

  /** Resolves once the condition holds, or the connection has ended. */
  waitFor(condition: () => unknown) {
    return new Promise<void>((resolve, reject) => {
      const timer = setTimeout(() => reject(new Error(`no answer: ${String(condition)}`)), WAIT_MS);
      this.onChange = () => {
        if (this.open && !condition()) return;
        clearTimeout(timer);
        resolve();
      };
      this.onChange();
    });
  }

  /** Sends a method and waits for its answer, or for the close of its channel. Both stay in the inbox. */
  async call(channel: number, method: Method) {
    const from = this.inbox.length;
    const endings = [`${method.name}-ok`, "channel.close"];
    const answer = () =>
      this.inbox.slice(from).find((each) => each.channel === channel && endings.includes(each.method.name));
    this.send(channel, method);
    await this.waitFor(answer);
    return answer();
  }

  /** A call whose answer is no part of the transcript. */
  async callQuietly(channel: number, method: Method) {
    const answer = await this.call(channel, method);
    if (answer?.method.name !== `${method.name}-ok`) return undefined;
    this.inbox.splice(this.inbox.indexOf(answer), 1);
    return answer.method;
  }

  async logIn(username: string, password: string, vhost: string) {
    const got = (name: string) => this.waitFor(() => this.inbox.some(({ method }) => method.name === name));
    this.write(PROTOCOL_HEADER);
    await got("connection.start");
    const response = Buffer.from(`\0${username}\0${password}`);
    this.send(0, {
      name: "connection.start-ok",
      properties: PROPERTIES,
      mechanism: "PLAIN",
      response,
      locale: "en_US",
    });
    await got("connection.tune");
    this.send(0, { name: "connection.tune-ok", channelMax: 4, frameMax: this.frameMax, heartbeat: 0 });
    await this.call(0, { name: "connection.open", vhost, capabilities: "", insist: false });
    // Its server properties name the broker.
    this.inbox.shift();
  }

  async end() {
    if (!this.open) return;
    const closed = once(this.socket, "close");
    this.socket.destroy();
    await closed;
  }
}
