/** All that the SDK needs of amqplib's insides, which is why package.json names one exact version of it. */

import type { Writable } from "node:stream";
import type { ChannelModel, Message as Delivered } from "amqplib";
import { HEADER_FRAME, frame as frameOf, PAYLOAD_OFFSET } from "../../amqp/frames.ts";
import { hasWideNumber } from "../base/body.ts";
import { restoreIntegers, splitProperties } from "../base/written.ts";

interface Insides {
  readonly stream: Writable;
  readonly frameMax: number;
  readonly heartbeat: number;
  readonly serverProperties: Readonly<Record<string, unknown>>;
  readonly unparsed: { readonly bytes: Buffer };
  readonly channels: readonly { readonly buffer: Writable }[];
  recvFrame(): false | { readonly size?: number; readonly fields: object };
  sendMethod(channel: number, method: number, fields: object): unknown;
  sendContent(channel: number, body: Buffer): boolean;
  sendMessage(channel: number, id: number, fields: object, kind: number, _: object, body: Buffer): boolean;
}

/** A header frame's class, weight and body size, which come before its properties. */
const PREAMBLE_BYTES = 12;
/** What a header frame holds besides its properties. */
export const HEADER_FRAME_BYTES: number = PAYLOAD_OFFSET + PREAMBLE_BYTES + 1;
const WRITTEN = Symbol("written");
let next: object | string = {};

function insidesOf({ connection }: ChannelModel): Insides {
  return connection as unknown as Insides;
}

/** What the handshake settled. */
export function termsOf(model: ChannelModel): { frameMaxBytes: number; heartbeatS: number; origin: string } {
  const { frameMax, heartbeat, serverProperties } = insidesOf(model);
  const origin = serverProperties["warren-fleet"] ?? serverProperties["cluster_name"];
  return { frameMaxBytes: frameMax, heartbeatS: heartbeat, origin: typeof origin === "string" ? origin : "" };
}

export function adapt(model: ChannelModel): void {
  const insides = insidesOf(model);
  keepWrittenProperties(insides);
  sendOwnProperties(insides);
  batchWrites(insides.stream);
}

/** The properties of a delivery as they came, one byte a character. */
export function writtenOf({ properties }: Delivered): string {
  return (properties as unknown as { [WRITTEN]: string })[WRITTEN];
}

/** The message that `publish` sends gets these headers, which amqplib would copy at length, or these written properties. */
export function publishWith(own: object | string, publish: () => unknown): void {
  next = own;
  publish();
}

function sendOwnProperties(insides: Insides): void {
  const usual = insides.sendMessage.bind(insides);
  insides.sendMessage = (number, method, fields, kind, properties, body) => {
    const written = next;
    if (typeof written !== "string")
      return usual(number, method, fields, kind, Object.assign(properties, { headers: written }), body);
    const payload = Buffer.alloc(PREAMBLE_BYTES + written.length);
    payload.writeUInt16BE(kind);
    payload.writeBigUInt64BE(BigInt(body.length), 4);
    payload.write(written, PREAMBLE_BYTES, "latin1");
    // On a closing connection this throws, before anything is written.
    insides.sendMethod(number, method, fields);
    insides.channels[number]!.buffer.write(frameOf(HEADER_FRAME, number, payload));
    return insides.sendContent(number, body);
  };
}

function keepWrittenProperties(insides: Insides): void {
  const receive = insides.recvFrame.bind(insides);
  insides.recvFrame = () => {
    const { bytes } = insides.unparsed;
    const frame = receive();
    // It calls itself after each read, so the innermost call is the one that had the whole frame in `bytes`.
    if (frame && frame.size !== undefined && !(WRITTEN in frame.fields)) {
      const end = PAYLOAD_OFFSET + bytes.readUInt32BE(3);
      const value = bytes.toString("latin1", PAYLOAD_OFFSET + PREAMBLE_BYTES, end);
      const { headers } = frame.fields as { headers?: object };
      if (headers && hasWideNumber(headers)) restoreIntegers(headers, splitProperties(value).headers!);
      Object.defineProperty(frame.fields, WRITTEN, { value });
    }
    return frame;
  };
}

/** amqplib makes a system call for each publish and each ack. This makes one for all those of a tick. */
function batchWrites(socket: Writable): void {
  const write = socket.write.bind(socket);
  const flush = (): void => socket.uncork();
  socket.write = (bytes: Buffer) => {
    if (socket.writableCorked === 0) {
      socket.cork();
      process.nextTick(flush);
    }
    return write(bytes);
  };
}
