import { toText } from "../amqp/text.ts";
import type { Fleet } from "../fleet/fleet.ts";
import type { Clock } from "../fleet/host.ts";

const RECOUNT_MS = 1000;
const FRESH_MS = 30_000;

/** Knows which queues have messages ready on which node. It has the fleet count only while it is being asked. */
export class Backlogs {
  private readonly fleet: Pick<Fleet, "countQueues" | "depths">;
  private readonly clock: Clock;
  private ready = new Set<string>();
  private askedAtMs = 0;
  private nextCountMs = 0;

  constructor(fleet: Pick<Fleet, "countQueues" | "depths">, clock: Clock) {
    this.clock = clock;
    this.fleet = fleet;
  }

  /** Names are in wire form. The answer is no until a count has come in. */
  hasReady(node: string, vhost: string, queue: string): boolean {
    const nowMs = this.clock.nowMs();
    if (nowMs - this.askedAtMs > RECOUNT_MS) this.ready.clear();
    this.askedAtMs = nowMs;
    if (nowMs >= this.nextCountMs) void this.count();
    return this.ready.has(JSON.stringify([node, toText(vhost), toText(queue)]));
  }

  private async count(): Promise<void> {
    this.nextCountMs = Infinity;
    await this.fleet.countQueues();
    this.nextCountMs = this.clock.nowMs() + RECOUNT_MS;
    this.ready = new Set();
    for (const { node, depths } of this.fleet.depths()) {
      if (!depths || this.clock.wallMs() - Date.parse(depths.time) > FRESH_MS) continue;
      for (const { vhost, name, ready } of depths.queues)
        if (ready > 0) this.ready.add(JSON.stringify([node, vhost, name]));
    }
  }
}
