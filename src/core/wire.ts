import {
  ARGUMENTS_OFFSET,
  FRAME_END,
  HEARTBEAT,
  METHOD_FRAME,
  LARGE_BYTES,
  keep,
  frameEnd,
  readShort,
  writeLong,
  writeLongLong,
  writeShort,
} from "../amqp/frames.ts";
import { ACK, EMPTY, type Method, NACK, encodeMethod } from "../amqp/methods.ts";
import { Gauge, type Total } from "./budget.ts";
import type { Host, Transport } from "./host.ts";

/**
 * How a delivery or a publish ends. `requeue` and `discard` are nacks. RabbitMQ 4.3 counts a reject toward a
 * delivery limit, and not a nack, so a client's choice is kept.
 */
export type Disposition = "ack" | "requeue" | "discard" | "reject-requeue" | "reject-discard";

const BLOCK_BYTES = 128 * 1024;
const BLOCKS = 16;
const SETTLEMENT_BYTES = 21;

/** The wires that have output, and the blocks they gather it in. An idle wire holds no buffer. */
export class Outbox {
  private readonly host: Host;
  private dirty: Wire[] = [];
  private readonly free: Buffer[] = [];
  private lent = 0;

  constructor(host: Host) {
    this.host = host;
  }

  add(wire: Wire): void {
    if (this.dirty.push(wire) === 1) this.host.scheduleFlush();
  }

  flush(): void {
    const wires = this.dirty;
    this.dirty = [];
    for (const wire of wires) wire.flush();
  }

  lend(): Buffer | undefined {
    if (this.lent === BLOCKS) return undefined;
    this.lent++;
    return this.free.pop() ?? Buffer.allocUnsafeSlow(BLOCK_BYTES);
  }

  /** `block` is undefined when a transport has kept it. */
  giveBack(block: Buffer | undefined): void {
    this.lent--;
    if (block) this.free.push(block);
  }
}

/** The output side of one socket: gathers frames into one write, and keeps the heartbeats. */
export class Wire {
  /** Output so far. An offset from `frames` is good until the next call that adds output. */
  buffer = EMPTY;
  /** Written and not yet taken, as last seen. */
  readonly backlog: Gauge;
  heartbeatMs = 0;
  /** Set by the owner on input, and read by `tick`: cheaper than a clock. */
  heard = true;
  /** As of the last tick. */
  heardAtMs = 0;
  /** Its input is not read, for either of the reasons below. */
  paused = false;
  private isAhead = false;
  private isWaiting = false;
  private readonly transport: Transport;
  private readonly outbox: Outbox;
  private length = 0;
  private borrowed = false;
  private listed = false;
  private open = true;
  private wrote = false;
  private wroteAtMs = 0;
  /** The last frame of the output, when that is a settlement that a later one may absorb. */
  private settlement = { end: -1, channel: 0, tag: 0, disposition: "ack" as Disposition };

  constructor(transport: Transport, outbox: Outbox, backlog: Total) {
    this.backlog = new Gauge(backlog);
    this.transport = transport;
    this.outbox = outbox;
  }

  get backlogBytes(): number {
    return this.open ? this.length + this.transport.backlogBytes() : 0;
  }

  raw(bytes: Buffer): void {
    const at = this.reserve(bytes.length);
    this.buffer.set(bytes, at);
  }

  method(channel: number, method: Method): void {
    this.raw(encodeMethod(channel, method));
  }

  /** Copies whole frames onto `channel`, and returns where in `buffer` they begin. The caller fills the room before them. */
  frames(channel: number, bytes: Buffer, start: number, end: number, roomBytes = 0): number {
    const at = this.reserve(roomBytes + end - start) + roomBytes;
    const buffer = this.buffer;
    bytes.copy(buffer, at, start, end);
    if (readShort(bytes, start + 1) !== channel) {
      for (let frame = at; frame < this.length; frame = frameEnd(buffer, frame))
        writeShort(buffer, frame + 1, channel);
    }
    return at;
  }

  /** As `frames`, but a large message is not copied. It must not change afterwards. */
  message(channel: number, bytes: Buffer, start: number, end: number): void {
    if (end - start < LARGE_BYTES || readShort(bytes, start + 1) !== channel)
      return void this.frames(channel, bytes, start, end);
    this.write();
    if (this.open) this.send(bytes.subarray(start, end));
  }

  /**
   * Writes an ack or nack. `completesPrefix` says that no lower tag is unsettled: only then may it
   * absorb the one before it as `multiple`.
   */
  settle(channel: number, tag: number, disposition: Disposition, completesPrefix: boolean): void {
    if (disposition === "reject-requeue" || disposition === "reject-discard") {
      const requeue = disposition === "reject-requeue";
      return this.method(channel, { name: "basic.reject", deliveryTag: tag, requeue });
    }
    const last = this.settlement;
    const absorbs =
      completesPrefix &&
      last.end === this.length &&
      last.channel === channel &&
      last.disposition === disposition &&
      last.tag < tag;
    const at = absorbs ? this.length - SETTLEMENT_BYTES : this.reserve(SETTLEMENT_BYTES);
    const buffer = this.buffer;
    if (!absorbs) {
      buffer[at] = METHOD_FRAME;
      writeShort(buffer, at + 1, channel);
      writeLong(buffer, at + 3, 13);
      writeLong(buffer, at + 7, disposition === "ack" ? ACK : NACK);
      buffer[at + 20] = FRAME_END;
    }
    writeLongLong(buffer, at + ARGUMENTS_OFFSET, tag);
    buffer[at + 19] = (absorbs ? 1 : 0) | (disposition === "requeue" ? 2 : 0);
    last.end = this.length;
    last.channel = channel;
    last.tag = tag;
    last.disposition = disposition;
  }

  private reserve(sizeBytes: number): number {
    if (this.length + sizeBytes > this.buffer.length) {
      const grown = this.buffer.length * 2;
      this.write();
      const block = sizeBytes <= BLOCK_BYTES ? this.outbox.lend() : undefined;
      this.borrowed = block !== undefined;
      this.buffer = block ?? Buffer.allocUnsafe(Math.max(sizeBytes, 256, Math.min(grown * 4, BLOCK_BYTES)));
      if (!this.listed) this.outbox.add(this);
      this.listed = true;
    }
    this.length += sizeBytes;
    return this.length - sizeBytes;
  }

  flush(): void {
    this.listed = false;
    this.write();
  }

  private write(): void {
    const { buffer, length, transport } = this;
    let kept = false;
    if (length > 0 && this.open) {
      // Behind a backlog the bytes will wait, and a few of them must not keep a whole block alive.
      const copies = length < buffer.length * (7 / 8) && transport.backlogBytes() > 0;
      this.send(copies ? keep(buffer, 0, length) : buffer.subarray(0, length));
      kept = !copies && this.backlog.bytes > 0;
    }
    if (this.borrowed) this.outbox.giveBack(kept ? undefined : buffer);
    this.borrowed = false;
    this.buffer = EMPTY;
    this.length = 0;
    this.settlement.end = -1;
  }

  private send(bytes: Buffer): void {
    this.transport.write(bytes);
    this.backlog.set(this.transport.backlogBytes());
    this.wrote = true;
  }

  /** The backlog may have shrunk. */
  recount(): void {
    if (this.backlog.bytes > 0) this.backlog.set(this.transport.backlogBytes());
  }

  /** The peer is ahead of the other side. */
  setPaused(isAhead: boolean): void {
    this.isAhead = isAhead;
    this.applyPause();
  }

  /** The peer's next message is waiting for memory. */
  setWaiting(isWaiting: boolean): void {
    this.isWaiting = isWaiting;
    this.applyPause();
  }

  private applyPause(): void {
    const paused = this.isAhead || this.isWaiting;
    if (paused === this.paused || !this.open) return;
    this.paused = paused;
    if (paused) this.transport.pause();
    else this.transport.resume();
  }

  /** Sends a heartbeat when one is due. Returns false once the peer has missed its own. */
  tick(nowMs: number): boolean {
    this.recount();
    if (this.heard || this.paused) this.heardAtMs = nowMs;
    if (this.wrote) this.wroteAtMs = nowMs;
    this.heard = this.wrote = false;
    if (this.heartbeatMs === 0 || !this.open) return true;
    if (nowMs - this.wroteAtMs >= this.heartbeatMs * 0.4) this.raw(HEARTBEAT);
    return nowMs - this.heardAtMs <= this.heartbeatMs * 2.5;
  }

  /** Writes what is gathered, then closes. Later output is dropped. */
  end(): void {
    if (!this.open) return;
    this.write();
    this.isWaiting = false;
    this.setPaused(false);
    this.open = false;
    this.transport.end();
  }

  destroy(): void {
    this.open = false;
    this.backlog.set(0);
    this.transport.destroy();
  }
}
