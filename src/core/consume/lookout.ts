import { passiveDeclare } from "../../amqp/passive.ts";
import { BUSY_MS, LIVELY_MS, LOOK_MS, TICK_MS, TURN_MS } from "../limits.ts";
import type { Lane } from "../upstream/lane.ts";
import type { Node } from "../upstream/node.ts";

/** What a node last said of a queue. */
export class Sighting {
  /** Ready messages that no consumer has set out for. */
  ready = 0;
  readySinceMs = Infinity;
  answeredAtMs = -Infinity;
  askedAtMs = -Infinity;

  get isEmpty(): boolean {
    return this.answeredAtMs > -Infinity && this.readySinceMs === Infinity;
  }

  hasReady(nowMs: number): boolean {
    return this.ready > 0 && nowMs - this.answeredAtMs <= TURN_MS;
  }

  claim(): boolean {
    return this.ready-- > 0;
  }
}

/**
 * Watches one queue on the nodes where its consumers have no seat, for all of them at once. It finds waiting
 * messages, notices a delete, and keeps a classic queue's copy from expiring.
 */
export class Lookout {
  private readonly clock: { readonly nowMs: number };
  private readonly queue: string;
  private readonly sightings = new Map<Node, Sighting>();
  /** Until then messages are likely to turn up, so it looks on every tick. */
  private livelyUntilMs = 0;

  constructor(clock: { readonly nowMs: number }, queue: string) {
    this.clock = clock;
    this.queue = queue;
  }

  on(node: Node): Sighting | undefined {
    return this.sightings.get(node);
  }

  /** Publishes may be about to go to another node. */
  expectChange(): void {
    this.livelyUntilMs = Math.max(this.livelyUntilMs, this.clock.nowMs + 2 * BUSY_MS);
  }

  /** Asks the lane's node, if that is due. `wanted`: a consumer would move there for a message. */
  look(lane: Lane, wanted: boolean, expiresMs: number, onMissing: () => void, onReady: () => void): void {
    const { link, node } = lane;
    if (link.blocked !== undefined || link.wire.paused) return;
    let sighting = this.sightings.get(node);
    if (!sighting) this.sightings.set(node, (sighting = new Sighting()));
    const { nowMs } = this.clock;
    const isLively = wanted && nowMs < this.livelyUntilMs && sighting.answeredAtMs >= sighting.askedAtMs;
    if (nowMs - sighting.askedAtMs < (isLively ? TICK_MS / 2 : Math.min(LOOK_MS, expiresMs / 3))) return;
    sighting.askedAtMs = nowMs;
    // With no channel to spare, a delete costs the consumer's own lane, which is then built again.
    (link.sideLane() ?? lane).call(passiveDeclare(this.queue), ({ reply, refusal }) => {
      if (refusal?.replyCode === 404) onMissing();
      if (reply?.name !== "queue.declare-ok") return;
      const atMs = (sighting.answeredAtMs = this.clock.nowMs);
      sighting.ready = reply.messageCount;
      sighting.readySinceMs = reply.messageCount > 0 ? Math.min(sighting.readySinceMs, atMs) : Infinity;
      if (reply.messageCount === 0 || !wanted) return;
      this.livelyUntilMs = atMs + LIVELY_MS;
      onReady();
    });
  }
}
