import {
  BODY_FRAME,
  FRAME_END,
  FRAME_OVERHEAD,
  HEADER_FRAME,
  HEARTBEAT_FRAME,
  METHOD_FRAME,
  PAYLOAD_OFFSET,
  copyOf,
  frameEnd,
  methodIdAt,
  readLong,
  readLongLong,
  readShort,
} from "./frames.ts";
import { DELIVER, EMPTY, GET_OK, PUBLISH, RETURN } from "./methods.ts";
import { refuse } from "./refusal.ts";

export interface CommandSink {
  /**
   * A method frame and, if it has content, its header and body frames, in a row in `bytes`.
   * `bytes` is either the chunk that was pushed or a buffer that the reader will not touch again.
   */
  command(channel: number, bytes: Buffer, start: number, end: number): void;
  /** A message over the limit. Its body is skipped without being stored. */
  oversized(channel: number, sizeBytes: number): void;
}

/** A message whose frames were split over chunks or interleaved with other frames. */
interface Assembly {
  /** Undefined while an oversized body is skipped. */
  bytes: Buffer | undefined;
  length: number;
  /** Body bytes still to come, or -1 before the header. */
  remaining: number;
  /** It has room for the whole body. */
  isReserved?: boolean;
}

const BASIC_CLASS = 60;
const SMALLEST_HEADER_PAYLOAD = 14;
/** A larger message grows with what arrives until `reserve` is called, so a header alone reserves little. */
const FIRST_RESERVE_BYTES = 128 * 1024;
/** The body frames of the smallest `frame_max`. */
const SMALLEST_BODY_FRAME = 4088;

function hasContent(id: number): boolean {
  return id === PUBLISH || id === DELIVER || id === RETURN || id === GET_OK;
}

/** Cuts a byte stream into whole commands. It throws a `Refusal` on a framing error, and is then spent. */
export class CommandReader {
  /** The largest payload taken. RabbitMQ lets a payload reach `frame_max`, 8 bytes over the rule. */
  frameMax: number;
  private readonly sink: CommandSink;
  private readonly messageMaxBytes: number;
  private assemblies: Map<number, Assembly> | undefined;
  private assemblyBytes = 0;
  private partial = EMPTY;
  private partialLength = 0;
  private stopped = false;

  constructor(sink: CommandSink, frameMax: number, messageMaxBytes: number) {
    this.sink = sink;
    this.frameMax = frameMax;
    this.messageMaxBytes = messageMaxBytes;
  }

  /** Memory held for frames and messages that are not yet whole. */
  get storedBytes(): number {
    return this.assemblyBytes + this.partial.length;
  }

  /** The size of a message that would have to grow again and again, unless one with room is still coming in. */
  get wantedBytes(): number {
    const assembly = this.assemblies && this.outgrown();
    return assembly ? assembly.length + assembly.remaining : 0;
  }

  /** Makes room for all of that message at once, which spares its copies. */
  reserve(): void {
    const assembly = this.outgrown();
    if (!assembly) return;
    const { length, remaining } = assembly;
    this.resize(assembly, length + remaining + Math.ceil(remaining / SMALLEST_BODY_FRAME) * FRAME_OVERHEAD);
    assembly.isReserved = true;
  }

  private outgrown(): Assembly | undefined {
    let first: Assembly | undefined;
    for (const assembly of this.assemblies?.values() ?? []) {
      const { bytes, length, remaining, isReserved } = assembly;
      if (isReserved) return undefined;
      if (bytes && length + remaining > Math.max(bytes.length, FIRST_RESERVE_BYTES)) first ??= assembly;
    }
    return first;
  }

  private resize(assembly: Assembly, sizeBytes: number): void {
    const current = assembly.bytes!;
    assembly.bytes = Buffer.allocUnsafe(sizeBytes);
    current.copy(assembly.bytes, 0, 0, assembly.length);
    this.assemblyBytes += sizeBytes - current.length;
  }

  /** Drops what is incomplete and ignores what follows, also the rest of a chunk being read. */
  stop(): void {
    this.stopped = true;
    this.assemblies = undefined;
    this.partial = EMPTY;
    this.partialLength = this.assemblyBytes = 0;
  }

  push(chunk: Buffer, start = 0, end: number = chunk.length): void {
    let offset = start;
    while (offset < end && !this.stopped) {
      if (this.partialLength > 0 || offset + PAYLOAD_OFFSET > end || frameEnd(chunk, offset) > end) {
        offset = this.gather(chunk, offset, end);
      } else {
        offset = this.readFrame(chunk, offset, end);
      }
    }
  }

  /** Collects a frame that straddles chunks: first its head, which gives its size, then the rest. */
  private gather(chunk: Buffer, offset: number, end: number): number {
    if (this.partialLength === 0) this.partial = Buffer.allocUnsafe(PAYLOAD_OFFSET);
    const taken = Math.min(end - offset, this.partial.length - this.partialLength);
    this.partialLength += chunk.copy(this.partial, this.partialLength, offset, offset + taken);
    const partial = this.partial;
    if (this.partialLength === PAYLOAD_OFFSET && partial.length === PAYLOAD_OFFSET) {
      this.checkHead(partial, 0);
      this.partial = this.placeFor(partial);
      this.partial.set(partial);
    } else if (this.partialLength === partial.length) {
      this.partial = EMPTY;
      this.partialLength = 0;
      this.readFrame(partial, 0, partial.length);
    }
    return offset + taken;
  }

  /** A body frame is gathered where it will stay, which spares a large message a copy. */
  private placeFor(head: Buffer): Buffer {
    const frameBytes = frameEnd(head, 0);
    const assembly = head[0] === BODY_FRAME ? this.assemblies?.get(readShort(head, 1)) : undefined;
    const bodyBytesAfter = (assembly?.remaining ?? 0) - (frameBytes - FRAME_OVERHEAD);
    return assembly?.bytes && bodyBytesAfter >= 0
      ? this.roomFor(assembly, frameBytes, bodyBytesAfter)
      : Buffer.allocUnsafe(frameBytes);
  }

  private checkHead(bytes: Buffer, start: number): void {
    const type = bytes[start]!;
    const size = readLong(bytes, start + 3);
    if (size > this.frameMax) {
      const most = this.frameMax - FRAME_OVERHEAD;
      refuse("FRAME_ERROR", `type ${type}, all octets = <<>>: {frame_too_large,${size},${most}}`);
    }
    if ((type < METHOD_FRAME || type > BODY_FRAME) && type !== HEARTBEAT_FRAME) {
      refuse("FRAME_ERROR", `type ${type}: unknown_frame`);
    }
  }

  /** Reads the frame at `start`, or the whole message that it begins, and returns the offset past it. */
  private readFrame(bytes: Buffer, start: number, limit: number): number {
    this.checkHead(bytes, start);
    const type = bytes[start]!;
    const channel = readShort(bytes, start + 1);
    const end = frameEnd(bytes, start);
    if (bytes[end - 1] !== FRAME_END) {
      refuse("FRAME_ERROR", `type ${type}: {invalid_frame_end_marker,${bytes[end - 1]}}`);
    }
    if (type === HEARTBEAT_FRAME) {
      if (channel !== 0) refuse("UNEXPECTED_FRAME", `heartbeat on channel ${channel}`);
      return end;
    }
    const assembly = this.assemblies?.get(channel);
    if (assembly) {
      this.extend(channel, assembly, bytes, start, end);
      return end;
    }
    if (type !== METHOD_FRAME)
      refuse("UNEXPECTED_FRAME", "expected method frame, got non method frame instead");
    if (end - start < FRAME_OVERHEAD + 4) refuse("FRAME_ERROR", "type 1: unknown_frame");
    const commandEnd = hasContent(methodIdAt(bytes, start))
      ? this.wholeContent(channel, bytes, end, limit)
      : end;
    if (commandEnd > 0) {
      this.sink.command(channel, bytes, start, commandEnd);
      return commandEnd;
    }
    this.assemblies ??= new Map();
    this.assemblies.set(channel, { bytes: copyOf(bytes, start, end), length: end - start, remaining: -1 });
    this.assemblyBytes += end - start;
    return end;
  }

  /** The end of the content at `header` if it is all there, in a row and well formed; otherwise -1. */
  private wholeContent(channel: number, bytes: Buffer, header: number, limit: number): number {
    let offset = this.wholeFrame(HEADER_FRAME, channel, bytes, header, limit);
    if (offset - header < FRAME_OVERHEAD + SMALLEST_HEADER_PAYLOAD) return -1;
    let remaining = readLongLong(bytes, header + PAYLOAD_OFFSET + 4);
    if (remaining > this.messageMaxBytes || readShort(bytes, header + PAYLOAD_OFFSET) !== BASIC_CLASS)
      return -1;
    while (remaining > 0) {
      const end = this.wholeFrame(BODY_FRAME, channel, bytes, offset, limit);
      if (end < 0) return -1;
      remaining -= end - offset - FRAME_OVERHEAD;
      offset = end;
    }
    return remaining === 0 ? offset : -1;
  }

  private wholeFrame(type: number, channel: number, bytes: Buffer, start: number, limit: number): number {
    if (start + PAYLOAD_OFFSET > limit || bytes[start] !== type || readShort(bytes, start + 1) !== channel)
      return -1;
    const end = frameEnd(bytes, start);
    return end <= limit && end - start - FRAME_OVERHEAD <= this.frameMax && bytes[end - 1] === FRAME_END
      ? end
      : -1;
  }

  private extend(channel: number, assembly: Assembly, bytes: Buffer, start: number, end: number): void {
    const size = end - start - FRAME_OVERHEAD;
    if (assembly.remaining >= 0) {
      if (bytes[start] !== BODY_FRAME) {
        refuse("UNEXPECTED_FRAME", "expected content body, got non content body frame instead", PUBLISH);
      }
      if (size > assembly.remaining) refuse("FRAME_ERROR", "body is longer than its header says", PUBLISH);
      assembly.remaining -= size;
    } else {
      const isHeader = bytes[start] === HEADER_FRAME && size >= SMALLEST_HEADER_PAYLOAD;
      const classId = readShort(bytes, start + PAYLOAD_OFFSET);
      if (!isHeader || classId !== BASIC_CLASS) {
        const got = isHeader ? `one for class ${classId}` : "non content header frame";
        refuse("UNEXPECTED_FRAME", `expected content header for class 60, got ${got} instead`, PUBLISH);
      }
      assembly.remaining = readLongLong(bytes, start + PAYLOAD_OFFSET + 4);
      if (assembly.remaining > this.messageMaxBytes) {
        this.assemblyBytes -= assembly.bytes!.length;
        assembly.bytes = undefined;
        this.sink.oversized(channel, assembly.remaining);
        return;
      }
    }
    if (assembly.bytes && size > 0) {
      const room = this.roomFor(assembly, end - start, assembly.remaining);
      const isInPlace = room.buffer === bytes.buffer && room.byteOffset === bytes.byteOffset + start;
      if (!isInPlace) bytes.copy(room, 0, start, end);
      assembly.length += end - start;
    }
    if (assembly.remaining > 0) return;
    this.assemblies!.delete(channel);
    if (this.assemblies!.size === 0) this.assemblies = undefined;
    if (!assembly.bytes) return;
    this.assemblyBytes -= assembly.bytes.length;
    this.sink.command(channel, assembly.bytes, 0, assembly.length);
  }

  /** Where the assembly's next frame goes. It grows to take one of that size, and what should follow it. */
  private roomFor(assembly: Assembly, frameBytes: number, bodyBytesAfter: number): Buffer {
    const needed = assembly.length + frameBytes;
    if (needed > assembly.bytes!.length) {
      const expected =
        bodyBytesAfter + Math.ceil(bodyBytesAfter / (this.frameMax - FRAME_OVERHEAD)) * FRAME_OVERHEAD;
      // Small body frames overrun the estimate; a margin keeps that from costing a copy for each.
      const margin = bodyBytesAfter > 0 ? needed >>> 3 : 0;
      const mostBytes = needed + expected > FIRST_RESERVE_BYTES ? assembly.length : Infinity;
      this.resize(assembly, needed + Math.min(expected + margin, mostBytes));
    }
    return assembly.bytes!.subarray(assembly.length, needed);
  }
}
