/** What one client saw of a failover. Messages are numbered from 0, and times come from the system's monotonic clock. */

export function nowMs() {
  return Number(process.hrtime.bigint()) / 1e6;
}

/** A gap between confirms that begins this soon after the kill is put down to the failover. */
const FAILOVER_MS = 1000;

/** The signal was sent between these times. */
export interface Kill {
  fromMs: number;
  toMs: number;
}

export class Ledger {
  readonly sentAtMs: number[] = [];
  confirmed = 0;
  /** Of different messages. */
  arrived = 0;
  /** The client has made its last publish. */
  finished = false;
  /** Bodies that are not numbers. */
  readonly markers = new Set<string>();
  readonly errors: string[] = [];
  readonly #confirmedAtMs: number[] = [];
  /** For each message, the `redelivered` flag of each of its deliveries. */
  readonly #deliveries: boolean[][] = [];

  get unconfirmed() {
    return this.sentAtMs.length - this.confirmed;
  }

  confirm(id: number, atMs: number) {
    if (this.#confirmedAtMs[id] !== undefined) this.errors.push(`message ${id} was confirmed twice`);
    this.#confirmedAtMs[id] = atMs;
    this.confirmed++;
  }

  deliver(body: string, redelivered: boolean) {
    const id = Number(body);
    if (Number.isNaN(id)) this.markers.add(body);
    else if ((this.#deliveries[id] ??= []).push(redelivered) === 1) this.arrived++;
  }

  /**
   * A second delivery of a message that was unconfirmed at the kill is charged to Warren, though the broker
   * may be to blame. Any other repeat is a forgotten ack if the broker flagged it, once. The rest have no excuse.
   */
  summary(kill: Kill) {
    const result = { lost: 0, unconfirmedAtKill: 0, replayedPublishes: 0, forgottenAcks: 0, unexplained: 0 };
    let slowestConfirmMs = 0;
    this.sentAtMs.forEach((sentAtMs, id) => {
      const flags = this.#deliveries[id] ?? [];
      const wasUnconfirmed = sentAtMs <= kill.toMs && this.#confirmedAtMs[id] >= kill.fromMs;
      const replayed = Number(wasUnconfirmed && flags.length > 1);
      const repeats = Math.max(0, flags.length - 1 - replayed);
      const forgotten = Number(repeats > 0 && flags.slice(1).includes(true));
      result.lost += Number(flags.length === 0);
      result.unconfirmedAtKill += Number(wasUnconfirmed);
      result.replayedPublishes += replayed;
      result.forgottenAcks += forgotten;
      result.unexplained += repeats - forgotten;
      slowestConfirmMs = Math.max(slowestConfirmMs, this.#confirmedAtMs[id] - sentAtMs);
    });
    const times = this.#confirmedAtMs.toSorted((a, b) => a - b);
    const gapMs = { before: 0, failover: 0, after: 0 };
    times.slice(1).forEach((endMs, index) => {
      const startMs = times[index];
      const period =
        endMs < kill.fromMs ? "before" : startMs < kill.toMs + FAILOVER_MS ? "failover" : "after";
      gapMs[period] = Math.max(gapMs[period], endMs - startMs);
    });
    return {
      messages: this.sentAtMs.length,
      ...result,
      longestGapMs: Math.max(...Object.values(gapMs)),
      gapMs,
      slowestConfirmMs,
    };
  }
}
