import { frameEnd } from "../../amqp/frames.ts";
import { isSureCount, passiveDeclare } from "../../amqp/passive.ts";
import type { Context } from "../context.ts";
import { STALL_MS, STALL_PING_MS, TRIAL_MS, TRIAL_NACK_MS, TRIAL_PAUSE_MS, TRIAL_ROUTES } from "../limits.ts";
import type { Lane } from "./lane.ts";
import type { Publish } from "./publish.ts";

/**
 * Keeps one lane from waiting for a quorum queue's lost leader, after a broker of its cluster has failed.
 *
 * A broker's channel introduces itself to the leader when it first publishes or consumes there, and does nothing else
 * until the answer comes. If that leader has fallen silent, the channel waits for `net_ticktime` and 5 s more, long
 * after another was elected. If it has just died, the channel nacks. So a lane tries a queue with as little as it
 * can, and one that is stuck all the same is replaced.
 */
export class LeaderWatch {
  private readonly hub: Context;
  private readonly lane: Lane;
  /** Those on which a publish has been confirmed. Undefined on a lane from before the failure, which may have used any. */
  private readonly routes: Set<string> | undefined;
  /** The publish that is out alone. */
  private trial: { readonly route: string; readonly sinceMs: number } | undefined;
  private pausedUntilMs = 0;
  /** When each queue's leader was last found to answer; -Infinity while it is being asked. */
  private readonly leaders = new Map<string, number>();
  /** Since when the lane has owed an answer and said nothing. */
  private quiet: { sinceMs: number; heard: number; isPinged: boolean } | undefined;

  constructor(hub: Context, lane: Lane, isNewLane: boolean) {
    this.hub = hub;
    this.lane = lane;
    this.routes = isNewLane ? new Set() : undefined;
  }

  get triesRoutes(): boolean {
    return this.routes !== undefined;
  }

  /** Whether this publish may be sent now. If so, it must be. The first on each route that `hasLeaders` goes alone. */
  admits(publish: Publish, hasLeaders: (publish: Publish) => boolean): boolean {
    const { bytes, start } = publish;
    const { lane, routes } = this;
    const { nowMs } = this.hub;
    if (this.trial || nowMs < this.pausedUntilMs) return false;
    if (!routes || routes.size >= TRIAL_ROUTES || !lane.node.brokers.areElecting(nowMs)) return true;
    const route = bytes.toString("latin1", start, frameEnd(bytes, start));
    if (routes.has(route) || !hasLeaders(publish)) return true;
    if (lane.publishes.size === 0) this.trial = { route, sinceMs: nowMs };
    return lane.publishes.size === 0;
  }

  /** Hears each confirm. False for a nack that the client is spared, since its publish is to be sent again. */
  accepts(isAck: boolean): boolean {
    const { trial } = this;
    const { nowMs } = this.hub;
    this.trial = undefined;
    if (trial && !isAck && nowMs - this.lane.node.brokers.lostAtMs < TRIAL_NACK_MS) {
      this.pausedUntilMs = nowMs + TRIAL_PAUSE_MS;
      return false;
    }
    if (trial) this.routes!.add(trial.route);
    return true;
  }

  /**
   * If not, the link's owner is woken when it is worth asking again. A consume that was sent to a silent leader succeeds
   * a minute later, is handed messages, and spends a delivery of each as its lane closes. A passive declare gives that
   * leader only 250 ms. Each has its own lane: a classic queue on the silent broker holds it up, and a missing one closes it.
   */
  mayConsume(queue: string): boolean {
    const { hub, leaders } = this;
    const { link, node } = this.lane;
    const answeredAtMs = leaders.get(queue) ?? NaN;
    if (answeredAtMs >= node.brokers.silentAtMs) return true;
    if (answeredAtMs === -Infinity) return false;
    const waker = { wake: () => link.owner.wake() };
    const lane = link.openLane(0xffff, waker);
    if (!lane) return true;
    const [askedAtMs, { nowMs }] = [hub.host.clockMs(), hub];
    leaders.set(queue, -Infinity);
    lane.call(passiveDeclare(queue), ({ reply, refusal }) => {
      const tookMs = hub.host.clockMs() - askedAtMs;
      if (refusal || (reply?.name === "queue.declare-ok" && isSureCount(reply, tookMs)))
        leaders.set(queue, nowMs);
      else {
        leaders.delete(queue);
        node.brokers.foundLeaderless(hub.nowMs);
      }
      lane.close(waker);
    });
    return false;
  }

  /** To be called on every tick. `isExcused` if something else explains the lane's silence. */
  isStuck(isExcused: boolean): boolean {
    const { lane, trial, quiet } = this;
    const { nowMs } = this.hub;
    const { brokers } = lane.node;
    if (isExcused || !lane.owesAnswer) {
      this.quiet = undefined;
      return false;
    }
    // An ordinary election answers in the end, and a second try would only be a duplicate.
    if (trial && nowMs - trial.sinceMs >= TRIAL_MS && brokers.mayAwaitSilent(trial.sinceMs)) return true;
    if (!brokers.mayAwaitSilent(nowMs - STALL_MS)) return false;
    if (quiet?.heard !== lane.heard) this.quiet = { sinceMs: nowMs, heard: lane.heard, isPinged: false };
    else if (quiet.isPinged) return nowMs - Math.max(quiet.sinceMs, brokers.silentAtMs) >= STALL_MS;
    else if (nowMs - quiet.sinceMs >= STALL_PING_MS) {
      // A channel that merely waits for confirms answers this, and one that flow control holds up is freed by the election.
      quiet.isPinged = true;
      lane.call({ name: "channel.flow", active: true });
    }
    return false;
  }
}
