/** A frame is: type (1), channel (2), payload size (4), payload, end marker (1). */

export const PROTOCOL_HEADER: Buffer = Buffer.from([0x41, 0x4d, 0x51, 0x50, 0, 0, 9, 1]);

export const METHOD_FRAME = 1;
export const HEADER_FRAME = 2;
export const BODY_FRAME = 3;
export const HEARTBEAT_FRAME = 8;
export const FRAME_END = 0xce;

export const PAYLOAD_OFFSET = 7;
/** Where a method's arguments begin, after its class and method ids. */
export const ARGUMENTS_OFFSET = 11;
export const FRAME_OVERHEAD = 8;

export const HEARTBEAT: Buffer = Buffer.from([HEARTBEAT_FRAME, 0, 0, 0, 0, 0, 0, FRAME_END]);

// Buffer's own readers check their arguments on each call, which shows in a profile of the hot path.
// Callers of these have already checked the bounds.

export function readShort(bytes: Buffer, offset: number): number {
  return (bytes[offset]! << 8) | bytes[offset + 1]!;
}

export function readLong(bytes: Buffer, offset: number): number {
  return ((bytes[offset]! << 24) | (bytes[offset + 1]! << 16) | readShort(bytes, offset + 2)) >>> 0;
}

/** Exact below 2^53, which a sequence number does not reach. */
export function readLongLong(bytes: Buffer, offset: number): number {
  const high = readLong(bytes, offset);
  const low = readLong(bytes, offset + 4);
  return high === 0 ? low : high * 0x1_0000_0000 + low;
}

export function writeShort(bytes: Buffer, offset: number, value: number): void {
  bytes[offset] = value >>> 8;
  bytes[offset + 1] = value;
}

export function writeLong(bytes: Buffer, offset: number, value: number): void {
  writeShort(bytes, offset, value >>> 16);
  writeShort(bytes, offset + 2, value);
}

export function writeLongLong(bytes: Buffer, offset: number, value: number): void {
  writeLong(bytes, offset, value < 0x1_0000_0000 ? 0 : Math.floor(value / 0x1_0000_0000));
  writeLong(bytes, offset + 4, value);
}

/** The offset just past the frame that begins at `start`. */
export function frameEnd(bytes: Buffer, start: number): number {
  return start + FRAME_OVERHEAD + readLong(bytes, start + 3);
}

/** The class and method id, in one number, of the method frame at `start`. */
export function methodIdAt(bytes: Buffer, start: number): number {
  return readLong(bytes, start + PAYLOAD_OFFSET);
}

export function frame(type: number, channel: number, payload: Buffer): Buffer {
  const bytes = Buffer.allocUnsafe(payload.length + FRAME_OVERHEAD);
  bytes[0] = type;
  writeShort(bytes, 1, channel);
  writeLong(bytes, 3, payload.length);
  bytes.set(payload, PAYLOAD_OFFSET);
  bytes[bytes.length - 1] = FRAME_END;
  return bytes;
}

/** Above the size of any read, so a message this large lies in a buffer of its own, which may be kept. */
export const LARGE_BYTES: number = 257 * 1024;

/** Bytes to keep for long. A plain copy of a few may be cut from a pool, and keep all of that alive. */
export function keep(bytes: Buffer, start: number, end: number): Buffer {
  if (end - start >= LARGE_BYTES) return bytes.subarray(start, end);
  const copy = Buffer.allocUnsafeSlow(end - start);
  bytes.copy(copy, 0, start, end);
  return copy;
}

export function copyOf(bytes: Buffer, start: number, end: number): Buffer {
  return Buffer.from(bytes.subarray(start, end));
}
