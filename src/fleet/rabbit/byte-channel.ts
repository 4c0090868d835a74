import { HEARTBEAT, PROTOCOL_HEADER } from "../../amqp/frames.ts";
import { decodeMethod, EMPTY, encodeMethod, type Method, type MethodName } from "../../amqp/methods.ts";
import { CommandReader } from "../../amqp/reader.ts";
import { type CloseReason, NORMAL_CLOSE } from "../../amqp/refusal.ts";
import { encodeTable, stringField, TRUE } from "../../amqp/tables.ts";
import { fromText, toText } from "../../amqp/text.ts";
import type { Transport } from "../../core/host.ts";
import { messageOf, UserError } from "../../support/errors.ts";
import { Fifo } from "../../support/fifo.ts";
import { MiB } from "../../support/units.ts";
import { VERSION } from "../../support/version.ts";
import type { Endpoint } from "../host.ts";
import { grantAdvice } from "./connect.ts";

export const CHANNEL = 1;
const SILENCE_TIMEOUT_MS = 30_000;
const GOODBYE_MS = 1000;
/** The most that any RabbitMQ takes. */
const MAX_MESSAGE_BYTES = 512 * MiB;
const MAX_FRAME_BYTES = 131_072;
const CAPABILITIES = encodeTable(
  ["authentication_failure_close", "connection.blocked", "consumer_cancel_notify"].map((name) => [
    name,
    TRUE,
  ]),
);

export interface Command<Name extends MethodName = MethodName> {
  readonly method: Method<Name>;
  /** The method's frame, then the frames of its content if it has any. */
  readonly bytes: Buffer;
}

/** A failure of one of the fleet's own connections. */
export class AmqpError extends UserError {
  /** The broker's, if it gave one. */
  readonly replyCode: number | undefined;

  constructor(message: string, replyCode?: number) {
    super(message);
    this.replyCode = replyCode;
  }
}

/** The broker closed the channel, and the connection goes on. */
export class ChannelClosed extends AmqpError {}

/** The broker runs, and turned down the login or its vhost. The message says what to do. */
export class LoginRefused extends AmqpError {}

export interface ChannelOptions {
  /** Shown in RabbitMQ's list of connections. */
  readonly purpose: string;
  /** A wait in which nothing comes for this long ends the connection. */
  readonly timeoutMs?: number;
  /** Has the broker drop the connection, and its exclusive queues, once this proxy is silent for 2 or 3 of these. */
  readonly heartbeatS?: number;
  /** Ends the connection. */
  readonly signal?: AbortSignal;
  /** Sees each command first. One for which it returns true is not kept for `expect`. */
  readonly take?: (command: Command) => boolean;
  readonly ended?: (error: AmqpError) => void;
}

/**
 * One channel on a connection of its own, under the proxy's login. Its messages stay bytes: client libraries
 * decode properties, which changes the types of header fields and rounds large integers.
 */
export class ByteChannel {
  frameMax = MAX_FRAME_BYTES;
  serverProperties: Buffer = EMPTY;
  /** An alarm keeps the broker from reading it. */
  blocked = false;
  readonly #endpoint: Endpoint;
  readonly #options: ChannelOptions;
  readonly #transport: Transport;
  readonly #commands = new Fifo<Command>();
  readonly #reader: CommandReader;
  #error: AmqpError | undefined;
  #resume: (() => void) | undefined;
  #cancelHeartbeat: (() => void) | undefined;
  #timeoutMs: number;
  /** Since the last `batch`, if there has been one. */
  #unreadBytes = -Infinity;

  constructor(endpoint: Endpoint, options: ChannelOptions) {
    this.#endpoint = endpoint;
    this.#options = options;
    this.#timeoutMs = options.timeoutMs ?? SILENCE_TIMEOUT_MS;
    const command = (_channel: number, chunk: Buffer, start: number, end: number): void =>
      this.#arrived({ method: decodeMethod(chunk, start), bytes: chunk.subarray(start, end) });
    const oversized = (): void => this.destroy("a message is too large");
    this.#reader = new CommandReader({ command, oversized }, MAX_FRAME_BYTES, MAX_MESSAGE_BYTES);
    this.#transport = endpoint.host.connect(endpoint.node, endpoint.address, {
      receive: (chunk) => this.#receive(chunk),
      drained: () => {},
      closed: (cause) => this.destroy(cause),
    });
    options.signal?.addEventListener("abort", this.#abort);
    if (options.signal?.aborted) this.#abort();
  }

  get username(): string {
    return this.#endpoint.node.username;
  }

  get backlogBytes(): number {
    return this.#transport.backlogBytes();
  }

  async open(vhost: string = this.#endpoint.node.vhost): Promise<void> {
    const { node } = this.#endpoint;
    const { purpose, heartbeatS: heartbeat = 0 } = this.#options;
    const refused = (code: number, advice: string) => (error: AmqpError) => {
      throw error.replyCode === code ? new LoginRefused(advice, code) : error;
    };
    this.write(PROTOCOL_HEADER);
    this.serverProperties = (await this.expect("connection.start")).method.properties;
    const response = Buffer.from(`\0${node.username}\0${node.password}`);
    const properties = encodeTable([
      ["product", stringField("Warren")],
      ["version", stringField(VERSION)],
      ["platform", stringField("Node.js")],
      ["connection_name", stringField(`warren ${purpose}`)],
      ["capabilities", { type: "F", value: CAPABILITIES }],
    ]);
    this.send({ name: "connection.start-ok", properties, mechanism: "PLAIN", response, locale: "en_US" }, 0);
    const { method: tune } = await this.expect("connection.tune").catch(
      refused(
        403,
        `refused the login of user "${node.username}": check the user and password in the node's url${node.passwordFile ? " and passwordFile" : ""}`,
      ),
    );
    this.frameMax = Math.min(tune.frameMax || MAX_FRAME_BYTES, MAX_FRAME_BYTES);
    this.send({ name: "connection.tune-ok", channelMax: CHANNEL, frameMax: this.frameMax, heartbeat }, 0);
    if (heartbeat > 0) this.#beat(heartbeat * 500);
    this.send({ name: "connection.open", vhost: fromText(vhost), capabilities: "", insist: false }, 0);
    await this.expect("connection.open-ok").catch(
      refused(
        530,
        `refused user "${node.username}" on vhost "${vhost}": check that the vhost exists, and ${grantAdvice(node, vhost)}`,
      ),
    );
    await this.openChannel();
  }

  async openChannel(): Promise<void> {
    await this.call({ name: "channel.open", outOfBand: "" }, "channel.open-ok");
  }

  write(bytes: Buffer): void {
    if (!this.#error) this.#transport.write(bytes);
  }

  send(method: Method, channel: number = CHANNEL): void {
    this.write(encodeMethod(channel, method));
  }

  call<Name extends MethodName>(method: Method, ...answers: Name[]): Promise<Command<Name>> {
    this.send(method);
    return this.expect(...answers);
  }

  /** Resolves to the answer, or to the refusal once the channel is open again. */
  async attempt<Name extends MethodName>(
    method: Method,
    answer: Name,
  ): Promise<Method<Name> | ChannelClosed> {
    try {
      return (await this.call(method, answer)).method;
    } catch (error) {
      if (!(error instanceof ChannelClosed)) throw error;
      await this.openChannel();
      return error;
    }
  }

  /** The next command of one of these names. Others are passed over. One caller waits at a time. */
  async expect<Name extends MethodName>(...names: Name[]): Promise<Command<Name>> {
    for (;;) {
      const command = this.#commands.shift();
      if (!command) await this.#more();
      else if (command.method.name === "channel.close") {
        throw new ChannelClosed(toText(command.method.replyText), command.method.replyCode);
      } else if (names.includes(command.method.name as Name)) return command as Command<Name>;
    }
  }

  /** Every command that has come, however long the first takes. Between calls, the broker is read only a little. */
  async batch(): Promise<Command[]> {
    if (this.#unreadBytes > MiB && !this.#error) this.#transport.resume();
    this.#unreadBytes = 0;
    while (this.#commands.length === 0) await this.#more(Infinity);
    // A close is thrown, once the commands before it have been taken.
    if (this.#commands.peek()!.method.name === "channel.close") await this.expect();
    const commands: Command[] = [];
    while (this.#commands.length > 0 && this.#commands.peek()!.method.name !== "channel.close")
      commands.push(this.#commands.shift()!);
    return commands;
  }

  /** Waits for the broker's answer, so that the acks sent before it have been taken. */
  async close(timeoutMs: number = GOODBYE_MS): Promise<void> {
    this.#timeoutMs = timeoutMs;
    this.send({ name: "connection.close", ...NORMAL_CLOSE }, 0);
    if (!this.#resume) await this.expect("connection.close-ok").catch(() => {});
    this.destroy("the connection was closed");
  }

  destroy(reason: string, replyCode?: number): void {
    if (this.#error) return;
    this.#error = new AmqpError(reason, replyCode);
    this.#options.signal?.removeEventListener("abort", this.#abort);
    this.#cancelHeartbeat?.();
    this.#reader.stop();
    this.#transport.destroy();
    this.#resume?.();
    this.#options.ended?.(this.#error);
  }

  readonly #abort = (): void => this.destroy("the node went down");

  #more(timeoutMs = this.#timeoutMs): Promise<void> {
    if (this.#error) return Promise.reject(this.#error);
    if (this.#unreadBytes > MiB) this.#transport.resume();
    const expire = (): void => this.destroy(`no answer in ${timeoutMs / 1000} s`);
    const cancel = timeoutMs === Infinity ? undefined : this.#endpoint.host.clock.after(timeoutMs, expire);
    return new Promise((resolve) => {
      this.#resume = (): void => {
        this.#resume = undefined;
        cancel?.();
        resolve();
      };
    });
  }

  #receive(chunk: Buffer): void {
    try {
      this.#reader.push(chunk);
    } catch (error) {
      this.destroy(`it does not speak AMQP 0-9-1: ${messageOf(error)}`);
    }
    this.#unreadBytes += chunk.length;
    if (this.#unreadBytes > MiB && this.#commands.length > 0 && !this.#resume) this.#transport.pause();
    // A broker's heartbeats must not keep a wait alive, and a large message in pieces must.
    if (this.#commands.length > 0 || this.#reader.storedBytes > 0) this.#resume?.();
  }

  #arrived(command: Command): void {
    const { method } = command;
    if (method.name === "connection.close") return this.#closedBy(method);
    if (method.name === "connection.blocked" || method.name === "connection.unblocked") {
      this.blocked = method.name === "connection.blocked";
      return;
    }
    if (method.name === "channel.close") this.send({ name: "channel.close-ok" });
    if (!this.#options.take?.(command)) this.#commands.push(command);
  }

  #closedBy({ replyText, replyCode }: CloseReason): void {
    this.send({ name: "connection.close-ok" }, 0);
    this.destroy(toText(replyText), replyCode);
  }

  #beat(everyMs: number): void {
    if (this.#error) return;
    this.#cancelHeartbeat = this.#endpoint.host.clock.after(everyMs, () => {
      if (!this.blocked) this.write(HEARTBEAT);
      this.#beat(everyMs);
    });
  }
}

/** Runs `work` on a channel that ends with it. */
export async function withChannel<T>(
  endpoint: Endpoint,
  options: ChannelOptions & { readonly vhost?: string },
  work: (channel: ByteChannel) => Promise<T>,
): Promise<T> {
  const channel = new ByteChannel(endpoint, options);
  try {
    await channel.open(options.vhost);
    return await work(channel);
  } finally {
    await channel.close();
  }
}
