/** Upper bounds of the buckets of confirm latency. One more bucket takes the rest. */
export const LATENCY_BUCKETS_MS: readonly number[] = [0.25, 0.5, 1, 2.5, 5, 10, 25, 50, 100, 250, 1000, 5000];

/** Totals since the proxy started. */
export class Stats {
  published = 0;
  confirmed = 0;
  nacked = 0;
  returned = 0;
  /** Publishes sent again after their link or lane was lost. */
  replayed = 0;
  /** Unconfirmed publishes given up: their client was refused by a node, or no node came back. */
  abandoned = 0;
  delivered = 0;
  /** Deliveries that clients acked, nacked or rejected. */
  settled = 0;
  /** Deliveries that were dropped, since a client had already settled that copy. */
  suppressed = 0;
  /** Parked messages given back for another consumer. */
  unparked = 0;
  clientsOpened = 0;
  /** Connections that spoke AMQP and did not reach `open-ok`. */
  clientsRefused = 0;
  /** Open connections that the proxy or a node closed. */
  clientsClosed = 0;
  linksOpened = 0;
  linksReused = 0;
  brokenInvariants = 0;
  /** From sending a publish to its confirm, sampled: one publish at a time on each lane. */
  readonly latencyCounts: number[] = [...LATENCY_BUCKETS_MS, Infinity].map(() => 0);
  latencySumMs = 0;

  observeLatency(elapsedMs: number): void {
    let bucket = 0;
    while (bucket < LATENCY_BUCKETS_MS.length && elapsedMs > LATENCY_BUCKETS_MS[bucket]!) bucket++;
    this.latencyCounts[bucket]!++;
    this.latencySumMs += elapsedMs;
  }
}
