import { frameEnd } from "../../amqp/frames.ts";
import type { Context } from "../context.ts";
import { SCOUT_NACK_MS, SCOUT_PAUSE_MS, SCOUT_ROUTES, SCOUT_STALL_MS } from "../limits.ts";
import type { Brokers } from "./brokers.ts";
import type { Call } from "./call.ts";
import type { Publish } from "./publish.ts";

/**
 * Watches a lane that opens while its cluster elects new leaders.
 *
 * A broker's channel introduces itself to a quorum queue's leader when it first publishes or consumes there,
 * and does nothing else until the answer comes. If that leader has fallen silent, the channel waits for
 * `net_ticktime` and 5 s more, 65 s by default, long after another was elected. If it has just died, the
 * channel nacks. So the first publish on each route goes alone, and is tried again if it meets either.
 */
export class Scout {
  private readonly hub: Context;
  private readonly brokers: Brokers;
  private readonly routes = new Set<string>();
  /** The publish that is out alone. */
  private trial: { readonly route: string; readonly sinceMs: number } | undefined;
  private pausedUntilMs = 0;
  private consuming: { readonly call: Call; readonly sinceMs: number }[] = [];

  constructor(hub: Context, brokers: Brokers) {
    this.hub = hub;
    this.brokers = brokers;
  }

  /** Whether this publish may be sent now, behind that many unconfirmed ones. If so, it must be. */
  admits({ bytes, start }: Publish, unconfirmed: number): boolean {
    const { nowMs } = this.hub;
    if (this.trial || nowMs < this.pausedUntilMs) return false;
    if (this.routes.size >= SCOUT_ROUTES || !this.brokers.areElecting(nowMs)) return true;
    const route = bytes.toString("latin1", start, frameEnd(bytes, start));
    if (this.routes.has(route)) return true;
    if (unconfirmed === 0) this.trial = { route, sinceMs: nowMs };
    return unconfirmed === 0;
  }

  /** Hears each confirm. False for a nack that the client is spared, since its publish is to be sent again. */
  accepts(isAck: boolean): boolean {
    const { trial } = this;
    const { nowMs } = this.hub;
    this.trial = undefined;
    if (trial && !isAck && nowMs - this.brokers.lostAtMs < SCOUT_NACK_MS) {
      this.pausedUntilMs = nowMs + SCOUT_PAUSE_MS;
      return false;
    }
    if (trial) this.routes.add(trial.route);
    return true;
  }

  called(call: Call): void {
    if (call.method.name === "basic.consume" && this.brokers.areElecting(this.hub.nowMs))
      this.consuming.push({ call, sinceMs: this.hub.nowMs });
  }

  /** Whether the lane should make way for a new one. */
  isStuck(): boolean {
    if (this.consuming.length > 0) this.consuming = this.consuming.filter(({ call }) => !call.done);
    const sinceMs = Math.min(this.trial?.sinceMs ?? Infinity, this.consuming[0]?.sinceMs ?? Infinity);
    if (this.hub.nowMs - sinceMs < SCOUT_STALL_MS) return false;
    // An ordinary election answers in the end, and a second try would only be a duplicate.
    return this.brokers.mayAwaitSilent(sinceMs);
  }
}
