import type { ConsumingChannel } from "../consume/needs.ts";
import { LEFT_LANE_MS } from "../limits.ts";
import type { Lane } from "../upstream/lane.ts";

/** A channel's lanes that take no more commands. Each stays for the acks and the direct replies that are due on it. */
export class LeftLanes {
  private readonly channel: ConsumingChannel;
  private readonly lastUse = new Map<Lane, { readonly heard: number; readonly atMs: number }>();

  constructor(channel: ConsumingChannel) {
    this.channel = channel;
  }

  get all(): Lane[] {
    return [...this.lastUse.keys()];
  }

  add(lane: Lane): void {
    this.lastUse.set(lane, { heard: lane.heard, atMs: this.channel.hub.nowMs });
  }

  delete(lane: Lane): void {
    this.lastUse.delete(lane);
  }

  tick(): void {
    const { hub, consumers } = this.channel;
    for (const [lane, { heard, atMs }] of this.lastUse) {
      lane.sendLateAck();
      const delivers = [...consumers.on(lane).values()].some(
        (seat) => seat === seat.place.seat || !seat.place.consumer.takesReplies,
      );
      if (delivers || lane.deliveries.size > 0 || lane.heard !== heard || lane.awaitsReply(hub.nowMs))
        this.add(lane);
      else if (hub.nowMs - atMs >= LEFT_LANE_MS) {
        this.delete(lane);
        hub.copies.laneLost(lane);
        lane.close();
      }
    }
  }
}
