/** The last minutes of traffic, a sample a second, so that the charts are full when the dashboard opens. */

import type { Hub } from "../core/hub.ts";
import { LATENCY_BUCKETS_MS } from "../core/stats.ts";

const SAMPLE_MS = 1000;
const MAX_SAMPLES = 300;

/** Rates are in messages a second. */
export interface Sample {
  readonly timeMs: number;
  readonly published: number;
  readonly confirmed: number;
  readonly delivered: number;
  /** Estimated from the histogram. Null if nothing was confirmed. */
  readonly medianMs: number | null;
  readonly p99Ms: number | null;
  readonly nodes: readonly {
    readonly name: string;
    readonly published: number;
    readonly delivered: number;
  }[];
}

interface Totals {
  readonly atMs: number;
  readonly published: number;
  readonly confirmed: number;
  readonly delivered: number;
  readonly latencyCounts: readonly number[];
  readonly nodes: ReadonlyMap<string, { readonly published: number; readonly delivered: number }>;
}

/** Returns the samples, oldest first, and keeps that list current until the signal. */
export function recordHistory(hub: Hub, signal: AbortSignal): readonly Sample[] {
  const samples: Sample[] = [];
  let before = totalsOf(hub);
  const timer = setInterval(() => {
    const now = totalsOf(hub);
    samples.push(sampleBetween(before, now));
    if (samples.length > MAX_SAMPLES) samples.shift();
    before = now;
  }, SAMPLE_MS);
  signal.addEventListener("abort", () => clearInterval(timer));
  return samples;
}

function totalsOf({ stats, nodes }: Hub): Totals {
  return {
    atMs: performance.now(),
    published: stats.published,
    confirmed: stats.confirmed,
    delivered: stats.delivered,
    latencyCounts: [...stats.latencyCounts],
    nodes: new Map(nodes.map(({ name, published, delivered }) => [name, { published, delivered }])),
  };
}

function sampleBetween(before: Totals, now: Totals): Sample {
  // A node that was removed and added again counts from zero.
  const rate = (from: number | undefined, to: number): number =>
    Math.round((Math.max(0, to - (from ?? 0)) * 1000) / (now.atMs - before.atMs));
  const counts = now.latencyCounts.map((count, bucket) => count - before.latencyCounts[bucket]!);
  return {
    timeMs: Date.now(),
    published: rate(before.published, now.published),
    confirmed: rate(before.confirmed, now.confirmed),
    delivered: rate(before.delivered, now.delivered),
    medianMs: quantileMs(counts, 0.5),
    p99Ms: quantileMs(counts, 0.99),
    nodes: Array.from(now.nodes, ([name, { published, delivered }]) => ({
      name,
      published: rate(before.nodes.get(name)?.published, published),
      delivered: rate(before.nodes.get(name)?.delivered, delivered),
    })),
  };
}

/** Interpolates within a bucket, as Prometheus does. */
export function quantileMs(counts: readonly number[], quantile: number): number | null {
  let rank = quantile * counts.reduce((sum, count) => sum + count, 0);
  for (const [bucket, count] of counts.entries()) {
    if (count > 0 && rank <= count) {
      const lowMs = LATENCY_BUCKETS_MS[bucket - 1] ?? 0;
      const highMs = LATENCY_BUCKETS_MS[bucket] ?? lowMs;
      return Number((lowMs + ((highMs - lowMs) * rank) / count).toFixed(2));
    }
    rank -= count;
  }
  return null;
}
