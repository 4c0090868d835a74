/** Builds and takes apart the frames of a message. */

import { BODY_FRAME, HEADER_FRAME, frame, frameEnd } from "../../src/amqp/frames.ts";
import { encodeMethod, type Method } from "../../src/amqp/methods.ts";

/** `properties` is the flags and the property list, as they lie in a header frame. */
export function encodeMessage(
  channel: number,
  method: Method,
  properties: Buffer,
  body: Buffer,
  frameMax: number,
) {
  const head = Buffer.alloc(12);
  head.writeUInt16BE(60);
  head.writeUInt32BE(body.length, 8);
  const frames = [
    encodeMethod(channel, method),
    frame(HEADER_FRAME, channel, Buffer.concat([head, properties])),
  ];
  for (let offset = 0; offset < body.length; offset += frameMax - 8) {
    frames.push(frame(BODY_FRAME, channel, body.subarray(offset, offset + frameMax - 8)));
  }
  return Buffer.concat(frames);
}

/** The content of the whole command between `start` and `end`, if it has any. */
export function contentOf(bytes: Buffer, start: number, end: number) {
  const header = frameEnd(bytes, start);
  if (header === end) return undefined;
  const pieces: Buffer[] = [];
  for (let offset = frameEnd(bytes, header); offset < end; offset = frameEnd(bytes, offset)) {
    pieces.push(bytes.subarray(offset + 7, frameEnd(bytes, offset) - 1));
  }
  return {
    properties: Buffer.from(bytes.subarray(header + 19, frameEnd(bytes, header) - 1)),
    body: Buffer.concat(pieces),
    frameSizes: pieces.map((piece) => piece.length + 8),
  };
}

interface Properties {
  /** An encoded table. */
  headers?: Buffer;
  persistent?: boolean;
  priority?: number;
  replyTo?: string;
  expiration?: string;
  userId?: string;
  clusterId?: string;
}

export function encodeProperties(properties: Properties) {
  const { headers, persistent, priority, replyTo, expiration, userId, clusterId } = properties;
  const parts: Buffer[] = [Buffer.alloc(2)];
  const add = (flag: number, ...bytes: Buffer[]) => {
    parts[0].writeUInt16BE(parts[0].readUInt16BE() | flag);
    parts.push(...bytes);
  };
  const short = (text: string) => Buffer.from(String.fromCharCode(text.length) + text, "latin1");
  if (headers) add(0x2000, Buffer.from([0, 0, headers.length >> 8, headers.length]), headers);
  if (persistent) add(0x1000, Buffer.from([2]));
  if (priority !== undefined) add(0x0800, Buffer.from([priority]));
  if (replyTo !== undefined) add(0x0200, short(replyTo));
  if (expiration !== undefined) add(0x0100, short(expiration));
  if (userId !== undefined) add(0x0010, short(userId));
  if (clusterId !== undefined) add(0x0004, short(clusterId));
  return Buffer.concat(parts);
}

/** Reads properties that have no others than these three. */
export function decodeProperties(bytes: Buffer): Pick<Properties, "headers" | "replyTo" | "clusterId"> {
  const flags = bytes.readUInt16BE();
  let at = 2;
  const take = (lengthBytes: number) => {
    const start = at + lengthBytes;
    return bytes.subarray(start, (at = start + bytes.readUIntBE(at, lengthBytes)));
  };
  const headers = flags & 0x2000 ? take(4) : undefined;
  const [replyTo, clusterId] = [0x0200, 0x0004].map((flag) =>
    flags & flag ? take(1).toString("latin1") : undefined,
  );
  if (at !== bytes.length) throw new Error("malformed properties");
  return { headers, replyTo, clusterId };
}
