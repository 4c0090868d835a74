import { BODY_SIZE_OFFSET, findHeader } from "../../amqp/content.ts";
import { frameEnd, readLong, readLongLong } from "../../amqp/frames.ts";
import { findField } from "../../amqp/tables.ts";
import { type Stamp, hashBytes, hashText, mix, sealOf, sendingOf, wordOf } from "./stamp.ts";

const TABLE = 0x46;
const DEATH_FIELDS = ["count", "queue", "exchange", "routing-keys"];

/** The lane that a copy came by. */
export interface CopyLane {
  readonly node: { readonly seed: number };
  /** Its number in `Memory`, once it has carried a settlement. */
  serial: number;
  /** It has failed, and no client was told. */
  isLost: boolean;
}

export type CopyWords = ConstructorParameters<typeof Copy>;

/** A small hash. A queue's consecutive messages get nearby ones, which keeps lookups in the processor's cache. */
export function bucketOf(origin2: number, serial2: number, way1: number): number {
  return (mix(origin2, way1) + serial2) & 0x3fff_ffff;
}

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
  /** How often its publish had been sent before. Copies that differ only in this are twins by a replay. */
  readonly sending: number;
  /** The `hash1` of its queue. */
  readonly queue: number;
  /** Undefined for one that a peer asks about. */
  lane: CopyLane | undefined = undefined;
  /** When it was claimed or held, by the clock of `Copies`. */
  takenAt = 0;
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
    sending: number,
    queue: number,
  ) {
    this.origin1 = origin1;
    this.origin2 = origin2;
    this.serial1 = serial1;
    this.serial2 = serial2;
    this.way1 = way1;
    this.way2 = way2;
    this.sending = sending;
    this.queue = queue;
  }

  get words(): CopyWords {
    return [
      this.origin1,
      this.origin2,
      this.serial1,
      this.serial2,
      this.way1,
      this.way2,
      this.sending,
      this.queue,
    ];
  }

  get key(): number {
    return bucketOf(this.origin2, this.serial2, this.way1);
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

/**
 * The queues and routes in an `x-death`, if they tell one path from every other: it passed each queue once, and goes
 * back to the publish, whose route `isSealed` knows. RabbitMQ 4 starts it afresh for a message that was published again.
 * The times are left out, since the twins of a replayed publish are dead-lettered apart.
 */
function pathOf(deaths: Buffer, isSealed: (route: Buffer) => boolean): Buffer | undefined {
  const steps: Buffer[] = [];
  let reachesPublish = false;
  for (let at = 0; at < deaths.length;) {
    if (deaths[at] !== TABLE || at + 5 > deaths.length) return undefined;
    const death = deaths.subarray(at + 5, (at += 5 + readLong(deaths, at + 1)));
    const [count, queue, exchange, keys] = DEATH_FIELDS.map((name) => findField(death, name));
    if (count?.type !== "l" || readLongLong(count.value, 0) !== 1 || !queue || !exchange || !keys)
      return undefined;
    const key = keys.value.subarray(5, 5 + readLong(keys.value, 1));
    const route = Buffer.concat([exchange.value, key].flatMap((name) => [Buffer.of(name.length), name]));
    reachesPublish ||= isSealed(route);
    steps.push(Buffer.of(queue.value.length), queue.value, route);
  }
  return reachesPublish ? Buffer.concat(steps) : undefined;
}

/** The copy that a stamped delivery is, or undefined if it cannot be told from all others. `exchange` is an offset. */
export function readCopy(
  queue: QueueId,
  bytes: Buffer,
  start: number,
  exchange: number,
  stamp: number,
): Copy | undefined {
  const sizeBytes = readLong(bytes, frameEnd(bytes, start) + BODY_SIZE_OFFSET + 4);
  const seal = sealOf(queue.vhostHash, sizeBytes, bytes, exchange);
  const sealed = wordOf(bytes, stamp, 4);
  const deaths = findHeader(bytes, start, "x-death")?.value;
  let { hash1, hash2 } = queue;
  if (deaths) {
    const path = pathOf(deaths, (route) => sealOf(queue.vhostHash, sizeBytes, route, 0) === sealed);
    if (!path) return undefined;
    hash1 = hashBytes(mix(hash1, seal), path, 0, path.length);
    hash2 = hashBytes(mix(hash2, seal), path, 0, path.length);
  } else if (seal !== sealed) return undefined;
  return new Copy(
    wordOf(bytes, stamp, 0),
    wordOf(bytes, stamp, 1),
    wordOf(bytes, stamp, 2),
    wordOf(bytes, stamp, 3),
    hash1,
    hash2,
    sendingOf(bytes, stamp),
    queue.hash1,
  );
}
