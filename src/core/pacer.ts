import { LONGEST_NAP_MS, NAP_BYTES, NAP_MESSAGES, NAP_SHARE } from "./limits.ts";
import type { Stats } from "./stats.ts";

/** About this many confirms make a publisher's usual wait. */
const SMOOTHING = 8;

/** How fast one lane or seat goes. Only the pacer writes it. */
export class Pace {
  /** For a confirm, or 0 before the first. */
  usualWaitMs = 0;
  /** The times that its whole window was used, since the tick at `tickMs`. */
  turns = 0;
  tickMs = 0;
}

interface PacerHub {
  readonly nowMs: number;
  readonly stats: Pick<Stats, "published" | "delivered" | "clientsOpened">;
}

/**
 * Decides for how long the proxy sleeps between two rounds of reading. Waking up costs far more than a message does,
 * and clients and nodes write every message or two. A nap is a small part of the quickest round trip that any client
 * waits for, and is taken only if it gathers several messages.
 */
export class Pacer {
  /** The least time from one round to the next, or 0. */
  napMs = 0;
  /** Since the last tick. */
  readBytes = 0;
  private readonly hub: PacerHub;
  private quickestConfirmMs = Infinity;
  /** The last that was seen. A lane times one publish after another, so slow confirms do not show in every tick. */
  private confirm = { waitMs: Infinity, untilMs: 0 };
  private mostTurns = 0;
  private messages = 0;
  private opened = 0;

  constructor(hub: PacerHub) {
    this.hub = hub;
  }

  confirmed(pace: Pace, afterMs: number): void {
    pace.usualWaitMs += (afterMs - pace.usualWaitMs) / (pace.usualWaitMs === 0 ? 1 : SMOOTHING);
    this.quickestConfirmMs = Math.min(this.quickestConfirmMs, pace.usualWaitMs);
  }

  /** A delivery or an answer has come, of which the client gets only `window` until it has reacted. */
  arrived(pace: Pace, window: number): void {
    const { nowMs } = this.hub;
    pace.turns = (pace.tickMs === nowMs ? pace.turns : 0) + 1 / window;
    pace.tickMs = nowMs;
    if (pace.turns > this.mostTurns) this.mostTurns = pace.turns;
  }

  tick(elapsedMs: number): void {
    const { published, delivered, clientsOpened } = this.hub.stats;
    const { nowMs } = this.hub;
    if (this.quickestConfirmMs < Infinity)
      this.confirm = { waitMs: this.quickestConfirmMs, untilMs: nowMs + 2 * this.quickestConfirmMs };
    const confirmMs = nowMs <= this.confirm.untilMs ? this.confirm.waitMs : Infinity;
    // Clients that connect for each message do little but wait in step.
    const turns = Math.max(this.mostTurns, clientsOpened - this.opened);
    const roundTripMs = Math.min(confirmMs, elapsedMs / turns);
    const napMs = Math.min(roundTripMs / NAP_SHARE, (NAP_BYTES * elapsedMs) / this.readBytes, LONGEST_NAP_MS);
    const gathered = ((published + delivered - this.messages) * napMs) / elapsedMs;
    // Only a confirm's wait shows that the nodes are slow enough for a nap to go unnoticed.
    this.napMs = confirmMs < Infinity && gathered >= NAP_MESSAGES ? napMs : 0;
    [this.quickestConfirmMs, this.mostTurns, this.messages] = [Infinity, 0, published + delivered];
    [this.readBytes, this.opened] = [0, clientsOpened];
  }
}
