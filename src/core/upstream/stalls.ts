import { STALL_MS, STALL_PING_MS, STALL_PUBLISHES } from "../limits.ts";
import type { Lane } from "./lane.ts";

/**
 * Finds the lanes of one link that wait for a quorum queue's silent leader long after another was elected: those
 * that first used the queue, or sent it a get or a cancel, at the wrong moment. A channel that merely waits for
 * confirms still answers `channel.flow`, and one that flow control holds up is released by the election.
 */
export class Stalls {
  /** Since when each has owed an answer and said nothing. */
  private readonly quiet = new WeakMap<Lane, { sinceMs: number; heard: number; isPinged: boolean }>();

  /** To be called on every tick while a leader may be silent. */
  find(lanes: Iterable<Lane>, silentAtMs: number, nowMs: number): Lane[] {
    const stalled: Lane[] = [];
    for (const lane of lanes) {
      const quiet = this.quiet.get(lane);
      if (!lane.owesAnswer) this.quiet.delete(lane);
      else if (quiet?.heard !== lane.heard)
        this.quiet.set(lane, { sinceMs: nowMs, heard: lane.heard, isPinged: false });
      else if (quiet.isPinged) {
        if (nowMs - Math.max(quiet.sinceMs, silentAtMs) >= STALL_MS) stalled.push(lane);
      } else if (nowMs - quiet.sinceMs >= STALL_PING_MS) {
        quiet.isPinged = true;
        lane.call({ name: "channel.flow", active: true });
      }
    }
    return stalled;
  }
}

/** A broker stops reading a whole connection once one channel has fallen a few hundred publishes behind. */
export function mayBlockLink(lane: Lane): boolean {
  return lane.publishes.size > STALL_PUBLISHES;
}
