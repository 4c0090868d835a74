import { findHeader } from "../../amqp/content.ts";
import { frameEnd, readLongLong } from "../../amqp/frames.ts";
import { type Stamp, hashBytes, hashText, isReplay, mix, sealOf, wordOf } from "./stamp.ts";

const COUNT_FIELD = Buffer.from("\x05countl", "latin1");

/** A queue of a vhost, hashed once for all its deliveries. */
export class QueueId {
  readonly vhost: string;
  readonly vhostHash: number;
  readonly hash1: number;
  readonly hash2: number;

  constructor(vhost: string, queue: string) {
    this.vhost = vhost;
    this.vhostHash = hashText(0, vhost);
    this.hash1 = hashText(hashText(1, vhost), queue);
    this.hash2 = hashText(hashText(2, vhost), queue);
  }
}

/**
 * One arrival of a publish in one queue. A publish can reach many queues, and one of them several times, so a
 * copy is its stamp and a 64-bit hash of its queue and of the way it came.
 */
export class Copy implements Stamp {
  readonly origin1: number;
  readonly origin2: number;
  readonly serial1: number;
  readonly serial2: number;
  readonly way1: number;
  readonly way2: number;
  readonly isReplay: boolean;
  /** It is redelivered, a replay, or the twin of one. */
  isSuspect = false;
  /** `claimed`: it will be handed to a client unless a peer objects. */
  state: "free" | "claimed" | "held" = "free";
  /** Among those that are claimed or held, the next in its bucket. */
  next: Copy | undefined;

  constructor(
    origin1: number,
    origin2: number,
    serial1: number,
    serial2: number,
    way1: number,
    way2: number,
    replay: boolean,
  ) {
    this.origin1 = origin1;
    this.origin2 = origin2;
    this.serial1 = serial1;
    this.serial2 = serial2;
    this.way1 = way1;
    this.way2 = way2;
    this.isReplay = replay;
  }

  /** A small hash. A queue's consecutive messages get nearby ones, which keeps lookups in the processor's cache. */
  get key(): number {
    return (mix(this.origin2, this.way1) + this.serial2) & 0x3fff_ffff;
  }

  isSame(other: Copy): boolean {
    return (
      this.serial2 === other.serial2 &&
      this.way1 === other.way1 &&
      this.way2 === other.way2 &&
      this.serial1 === other.serial1 &&
      this.origin1 === other.origin1 &&
      this.origin2 === other.origin2
    );
  }
}

/** Whether each queue in an `x-death` was passed once. If not, it no longer tells one path from every other. */
function isWholePath(deaths: Buffer): boolean {
  let at = deaths.indexOf(COUNT_FIELD);
  if (at < 0) return false;
  for (; at >= 0; at = deaths.indexOf(COUNT_FIELD, at + 1)) {
    if (readLongLong(deaths, at + COUNT_FIELD.length) !== 1) return false;
  }
  return true;
}

/** The copy that a stamped delivery is, or undefined if it cannot be told from all others. `exchange` is an offset. */
export function readCopy(
  queue: QueueId,
  bytes: Buffer,
  start: number,
  exchange: number,
  stamp: number,
): Copy | undefined {
  const seal = sealOf(queue.vhostHash, bytes, exchange, frameEnd(bytes, start));
  const deaths = findHeader(bytes, start, "x-death")?.value;
  let { hash1, hash2 } = queue;
  if (deaths) {
    // Dead-lettering may change the route, so the seal tells only one such copy from another.
    if (!isWholePath(deaths)) return undefined;
    hash1 = hashBytes(mix(hash1, seal), deaths, 0, deaths.length);
    hash2 = hashBytes(mix(hash2, seal), deaths, 0, deaths.length);
  } else if (seal !== wordOf(bytes, stamp, 4)) return undefined;
  return new Copy(
    wordOf(bytes, stamp, 0),
    wordOf(bytes, stamp, 1),
    wordOf(bytes, stamp, 2),
    wordOf(bytes, stamp, 3),
    hash1,
    hash2,
    isReplay(bytes, stamp),
  );
}
