/** Sockets that deliver when, and in what pieces, the simulator chooses. */

import type { Peer, Transport } from "../../src/core/host.ts";
import type { Random } from "../support/random.ts";

/** Past this much in flight a writer has a backlog, as with a kernel's buffer. */
const WINDOW_BYTES = 2048;

export class Endpoint implements Transport {
  peer!: Peer;
  other!: Endpoint;
  /** On its way to this end. */
  inbox: Buffer[] = [];
  inboxBytes = 0;
  paused = false;
  /** The model behind this end is frozen, or is a slow reader. */
  stalled = () => false;
  /** Nothing more will be added to the inbox. */
  finished = false;
  dead = false;
  /** A link's chunks share one buffer, so whatever the core keeps of one must be a copy. */
  lendsChunks = false;

  write(bytes: Buffer) {
    const { other } = this;
    if (this.dead || other.dead || other.finished) return;
    // Only what the contract lets a transport keep is kept, so a reused block shows up as garbage.
    other.inboxBytes += bytes.length;
    other.inbox.push(this.backlogBytes() > 0 ? bytes : Buffer.from(bytes));
  }

  backlogBytes() {
    return Math.max(0, this.other.inboxBytes - WINDOW_BYTES);
  }

  pause() {
    this.paused = true;
  }

  resume() {
    this.paused = false;
  }

  /** Delivery is late at random anyway. */

  end() {
    this.other.finished = true;
  }

  destroy() {
    this.dead = true;
    this.inbox = [];
    this.inboxBytes = 0;
    this.end();
  }

  /** Loses the tail of what is in flight, in mid-frame as likely as not, and ends the stream. */
  truncate(random: Random) {
    const all = Buffer.concat(this.inbox);
    this.inboxBytes = random.below(all.length + 1);
    this.inbox = this.inboxBytes > 0 ? [all.subarray(0, this.inboxBytes)] : [];
    this.finished = true;
  }

  get hasWork() {
    return !this.dead && !this.paused && (this.inboxBytes > 0 || this.finished) && !this.stalled();
  }

  deliver(random: Random) {
    if (this.inboxBytes === 0) {
      this.destroy();
      return this.peer.closed("closed");
    }
    const hadBacklog = this.other.backlogBytes() > 0;
    const all = Buffer.concat(this.inbox);
    const size = random.chance(0.25) ? 1 + random.below(all.length) : all.length;
    this.inbox = size < all.length ? [all.subarray(size)] : [];
    this.inboxBytes -= size;
    const chunk = Buffer.from(all.subarray(0, size));
    this.peer.receive(chunk);
    if (this.lendsChunks) chunk.fill(0xee);
    if (hadBacklog && this.other.backlogBytes() === 0 && !this.other.dead) this.other.peer.drained();
  }
}

export function socketPair(): [Endpoint, Endpoint] {
  const [a, b] = [new Endpoint(), new Endpoint()];
  a.other = b;
  b.other = a;
  return [a, b];
}
