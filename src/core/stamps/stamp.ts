/**
 * A stamp names one publish. It lies in the `cluster_id` property, in front of the client's own value if there
 * is one, and is stored with the message, so every later version must still read it:
 *
 *     "~W", flags (1), origin (8), serial (8), seal (4)
 *
 * Each character after the first two holds six bits, as an offset from "0".
 */

import {
  BODY_SIZE_OFFSET,
  CLUSTER_ID,
  FLAGS_OFFSET,
  clusterIdOffset,
  findHeader,
} from "../../amqp/content.ts";
import { ARGUMENTS_OFFSET, frameEnd, readLong, writeLong } from "../../amqp/frames.ts";

const TILDE = 0x7e;
const W = 0x57;
const ZERO = 0x30;
const STAMP_BYTES = 23;
/** The publish was sent before, so it may be on a node twice. */
const REPLAY = 1;
/** The client's own `cluster_id` follows, even if it is empty. */
const WRAPS = 2;
/** The other four bits count the replays after the first, as far as they go. */
const REPLAYS_SHIFT = 2;
const MOST_REPLAYS = 16;
const WORD = 0x100_0000;

/** In words of 24 bits. The origin is drawn at random by each process, which numbers its publishes. */
export interface Stamp {
  readonly origin1: number;
  readonly origin2: number;
  readonly serial1: number;
  readonly serial2: number;
}

export function mix(hash: number, value: number): number {
  const product = Math.imul(hash ^ value, 0x9e3779b1);
  return product ^ (product >>> 15);
}

export function hashText(seed: number, text: string): number {
  let hash = mix(seed, text.length);
  for (let index = 0; index < text.length; index++) hash = mix(hash, text.charCodeAt(index));
  return hash;
}

export function hashBytes(seed: number, bytes: Buffer, start: number, end: number): number {
  let hash = seed;
  for (let index = start; index < end; index++) hash = mix(hash, bytes[index]!);
  return hash;
}

/**
 * Ties a stamp to the vhost, exchange, routing key and body size of its publish. Whatever copies properties
 * from one message to another without passing through Warren nearly always changes one of them.
 */
export function sealOf(vhostHash: number, sizeBytes: number, bytes: Buffer, exchange: number): number {
  const routingKey = exchange + 1 + bytes[exchange]!;
  const seed = mix(vhostHash, sizeBytes);
  return hashBytes(seed, bytes, exchange, routingKey + 1 + bytes[routingKey]!) & (WORD - 1);
}

function writeWord(bytes: Buffer, at: number, word: number): void {
  bytes[at] = ZERO + (word >> 18);
  bytes[at + 1] = ZERO + ((word >> 12) & 63);
  bytes[at + 2] = ZERO + ((word >> 6) & 63);
  bytes[at + 3] = ZERO + (word & 63);
}

/** The word of that number in the stamp at `stamp`: the four of a `Stamp`, then the seal. */
export function wordOf(bytes: Buffer, stamp: number, number: number): number {
  const at = stamp + 3 + 4 * number;
  return (
    ((bytes[at]! - ZERO) << 18) |
    ((bytes[at + 1]! - ZERO) << 12) |
    ((bytes[at + 2]! - ZERO) << 6) |
    (bytes[at + 3]! - ZERO)
  );
}

/** How often its publish had been sent before. */
export function sendingOf(bytes: Buffer, stamp: number): number {
  const flags = bytes[stamp + 2]! - ZERO;
  return (flags & REPLAY) + (flags >> REPLAYS_SHIFT);
}

function hasClusterId(bytes: Buffer, header: number): boolean {
  return (bytes[header + FLAGS_OFFSET + 1]! & CLUSTER_ID) !== 0;
}

/** Where the stamp of the message at `start` begins, or -1. */
export function findStamp(bytes: Buffer, start: number): number {
  const header = frameEnd(bytes, start);
  const at = hasClusterId(bytes, header) ? clusterIdOffset(bytes, header) : -1;
  if (at < 0 || bytes[at]! < STAMP_BYTES || bytes[at + 1] !== TILDE || bytes[at + 2] !== W) return -1;
  let bits = 0;
  for (let index = 3; index <= STAMP_BYTES; index++) bits |= bytes[at + index]! - ZERO;
  const wraps = ((bytes[at + 3]! - ZERO) & WRAPS) !== 0;
  return (bits & ~63) === 0 && (wraps || bytes[at] === STAMP_BYTES) ? at + 1 : -1;
}

/** The client's own `cluster_id`, from the text that the management API shows. */
export function withoutStamp(clusterId: string): string | undefined {
  if (!/^~W[0-o]{21}/.test(clusterId)) return clusterId;
  if (((clusterId.charCodeAt(2) - ZERO) & WRAPS) !== 0) return clusterId.slice(STAMP_BYTES);
  return clusterId.length === STAMP_BYTES ? undefined : clusterId;
}

/** Moves what precedes the stamp over it, and returns where the message now begins. */
export function removeStamp(bytes: Buffer, start: number, stamp: number): number {
  const header = frameEnd(bytes, start);
  const wraps = ((bytes[stamp + 2]! - ZERO) & WRAPS) !== 0;
  const removed = wraps ? STAMP_BYTES : STAMP_BYTES + 1;
  if (wraps) bytes[stamp - 1]! -= STAMP_BYTES;
  else bytes[header + FLAGS_OFFSET + 1]! &= ~CLUSTER_ID;
  writeLong(bytes, header + 3, readLong(bytes, header + 3) - removed);
  bytes.copyWithin(start + removed, start, stamp + STAMP_BYTES - removed);
  return start + removed;
}

/** The bytes that a stamp would add to the publish at `start`, or 0 if it gets none. */
export function roomForStamp(bytes: Buffer, start: number, frameMax: number): number {
  const header = frameEnd(bytes, start);
  const at = clusterIdOffset(bytes, header);
  if (at < 0 || frameEnd(bytes, header) - header + STAMP_BYTES + 1 > frameMax) return 0;
  // RabbitMQ 4 can build the same `x-death` again, and two arrivals would then look like one.
  if (findHeader(bytes, start, "x-death")) return 0;
  if (!hasClusterId(bytes, header)) return STAMP_BYTES + 1;
  return bytes[at]! + STAMP_BYTES > 255 ? 0 : STAMP_BYTES;
}

/** Stamps one process's publishes. */
export class Stamper {
  private readonly origin1: number;
  private readonly origin2: number;
  private serial = 0;

  constructor(randomName: string) {
    this.origin1 = hashText(1, randomName) & (WORD - 1);
    this.origin2 = hashText(2, randomName) & (WORD - 1);
  }

  made({ origin1, origin2 }: Stamp): boolean {
    return origin1 === this.origin1 && origin2 === this.origin2;
  }

  /** Stamps the publish at `start`, which then begins that many bytes earlier. */
  write(
    bytes: Buffer,
    start: number,
    roomBytes: number,
    vhostHash: number,
    publish: { serial: number; sendings: number },
  ): void {
    const replays = Math.min(publish.sendings++, MOST_REPLAYS);
    const serial = (publish.serial ||= ++this.serial);
    const header = frameEnd(bytes, start);
    const sizeBytes = readLong(bytes, header + BODY_SIZE_OFFSET + 4);
    const seal = sealOf(vhostHash, sizeBytes, bytes, start + ARGUMENTS_OFFSET + 2);
    const wraps = roomBytes === STAMP_BYTES;
    const split = wraps ? clusterIdOffset(bytes, header) + 1 : frameEnd(bytes, header) - 1;
    const length = STAMP_BYTES + (wraps ? bytes[split - 1]! : 0);
    bytes[header + FLAGS_OFFSET + 1]! |= CLUSTER_ID;
    writeLong(bytes, header + 3, readLong(bytes, header + 3) + roomBytes);
    bytes.copyWithin(start - roomBytes, start, split);
    const at = split - STAMP_BYTES;
    bytes[at - 1] = length;
    bytes[at] = TILDE;
    bytes[at + 1] = W;
    bytes[at + 2] =
      ZERO + (replays > 0 ? REPLAY + ((replays - 1) << REPLAYS_SHIFT) : 0) + (wraps ? WRAPS : 0);
    writeWord(bytes, at + 3, this.origin1);
    writeWord(bytes, at + 7, this.origin2);
    writeWord(bytes, at + 11, Math.floor(serial / WORD));
    writeWord(bytes, at + 15, serial & (WORD - 1));
    writeWord(bytes, at + 19, seal);
  }
}
