import { on } from "node:events";
import type { Socket } from "node:net";
import { PROTOCOL_HEADER } from "../../amqp/frames.ts";
import { decodeMethod, EMPTY, encodeMethod, type Method, type MethodName } from "../../amqp/methods.ts";
import { CommandReader } from "../../amqp/reader.ts";
import { fromText, toText } from "../../amqp/text.ts";
import { MiB } from "../../support/units.ts";
import { connectSocket, grantAdvice } from "./connect.ts";
import type { Endpoint } from "./depths.ts";

const CHANNEL = 1;
const SILENCE_TIMEOUT_MS = 30_000;
const GOODBYE_MS = 1000;
/** The most that any RabbitMQ takes. */
const MAX_MESSAGE_BYTES = 512 * MiB;
const MAX_FRAME_BYTES = 131_072;

export interface Command<Name extends MethodName = MethodName> {
  readonly method: Method<Name>;
  /** The method's frame, then the frames of its content if it has any. */
  readonly bytes: Buffer;
}

/** The broker closed the channel, and the connection goes on. */
export class ChannelClosed extends Error {}

/**
 * One channel on a connection of its own, whose messages stay bytes. Client libraries decode properties,
 * which changes the types of header fields and rounds large integers.
 */
export class ByteChannel {
  frameMax = MAX_FRAME_BYTES;
  readonly #endpoint: Endpoint;
  readonly #socket: Socket;
  readonly #chunks: AsyncIterator<Buffer[]>;
  readonly #commands: Command[] = [];
  readonly #reader: CommandReader;

  constructor(endpoint: Endpoint) {
    this.#endpoint = endpoint;
    this.#socket = connectSocket(endpoint.node, endpoint.address).on("error", () => {});
    this.#socket.setTimeout(SILENCE_TIMEOUT_MS, () =>
      this.destroy(`no answer in ${SILENCE_TIMEOUT_MS / 1000} s`),
    );
    this.#chunks = on(this.#socket, "data", { close: ["close"] });
    const command = (_channel: number, chunk: Buffer, start: number, end: number): void => {
      this.#commands.push({ method: decodeMethod(chunk, start), bytes: chunk.subarray(start, end) });
    };
    const oversized = (): void => this.destroy("a message is too large");
    this.#reader = new CommandReader({ command, oversized }, MAX_FRAME_BYTES, MAX_MESSAGE_BYTES);
  }

  async open(vhost: string): Promise<void> {
    const { node } = this.#endpoint;
    this.write(PROTOCOL_HEADER);
    await this.expect("connection.start");
    const response = Buffer.from(`\0${node.username}\0${node.password}`);
    this.send(
      { name: "connection.start-ok", properties: EMPTY, mechanism: "PLAIN", response, locale: "en_US" },
      0,
    );
    const { method: tune } = await this.expect("connection.tune");
    this.frameMax = Math.min(tune.frameMax || MAX_FRAME_BYTES, MAX_FRAME_BYTES);
    this.send({ name: "connection.tune-ok", channelMax: CHANNEL, frameMax: this.frameMax, heartbeat: 0 }, 0);
    this.send({ name: "connection.open", vhost: fromText(vhost), capabilities: "", insist: false }, 0);
    await this.expect("connection.open-ok").catch((error: Error) => {
      throw error.message.includes("NOT_ALLOWED")
        ? new Error(`${error.message}: ${grantAdvice(node, vhost)}`)
        : error;
    });
    await this.openChannel();
  }

  async openChannel(): Promise<void> {
    await this.call({ name: "channel.open", outOfBand: "" }, "channel.open-ok");
  }

  write(bytes: Buffer): void {
    this.#socket.write(bytes);
  }

  send(method: Method, channel = CHANNEL): void {
    this.write(encodeMethod(channel, method));
  }

  call<Name extends MethodName>(method: Method, ...answers: Name[]): Promise<Command<Name>> {
    this.send(method);
    return this.expect(...answers);
  }

  /** The next command of one of these names. Others are passed over. */
  async expect<Name extends MethodName>(...names: Name[]): Promise<Command<Name>> {
    for (;;) {
      const command = this.#commands.shift();
      if (!command) {
        const chunk = await this.#chunks.next();
        if (chunk.done) throw new Error("the connection closed");
        this.#reader.push(chunk.value[0]!);
      } else if (command.method.name === "connection.close") {
        throw new Error(toText(command.method.replyText));
      } else if (command.method.name === "channel.close") {
        this.send({ name: "channel.close-ok" });
        throw new ChannelClosed(toText(command.method.replyText));
      } else if (names.includes(command.method.name as Name)) return command as Command<Name>;
    }
  }

  /** Waits for the broker's answer, so that the acks sent before it have been taken. */
  async close(): Promise<void> {
    this.#socket.setTimeout(GOODBYE_MS);
    this.send({ name: "connection.close", replyCode: 200, replyText: "", classId: 0, methodId: 0 }, 0);
    await this.expect("connection.close-ok").catch(() => {});
    this.#socket.destroy();
  }

  destroy(reason: string): void {
    this.#socket.destroy(new Error(reason));
  }
}
