/** The last minutes of traffic, a sample a second, so that the charts are full when the dashboard opens. */

import type { Hub } from "../../core/hub.ts";
import { LATENCY_BUCKETS_MS } from "../../core/stats.ts";
import type { Tick } from "./report.ts";

const SAMPLE_MS = 1000;
const MAX_SAMPLES = 300;
export const HISTORY_MS = MAX_SAMPLES * SAMPLE_MS;
/** How far from a moment another process's tick may be, and still stand for it. */
const NEAR_MS = 2500;

/** One second of all processes' traffic. */
export interface Sample extends Omit<Tick, "latencyCounts"> {
  /** Estimated from the histogram. Null if nothing was confirmed. */
  readonly medianMs: number | null;
  readonly p99Ms: number | null;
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
export function recordHistory(hub: Hub, signal: AbortSignal): readonly Tick[] {
  const samples: Tick[] = [];
  let before = totalsOf(hub);
  const timer = setInterval(() => {
    const now = totalsOf(hub);
    samples.push(tickBetween(before, now));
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

function tickBetween(before: Totals, now: Totals): Tick {
  // A node that was removed and added again counts from zero.
  const rate = (from: number | undefined, to: number): number =>
    Math.round((Math.max(0, to - (from ?? 0)) * 1000) / (now.atMs - before.atMs));
  const counts = now.latencyCounts.map((count, bucket) => count - before.latencyCounts[bucket]!);
  return {
    timeMs: Date.now(),
    published: rate(before.published, now.published),
    confirmed: rate(before.confirmed, now.confirmed),
    delivered: rate(before.delivered, now.delivered),
    latencyCounts: counts,
    nodes: Array.from(now.nodes, ([name, { published, delivered }]) => ({
      name,
      published: rate(before.nodes.get(name)?.published, published),
      delivered: rate(before.nodes.get(name)?.delivered, delivered),
    })),
  };
}

/** A sample for each tick of `own`. Processes tick at moments of their own, so each gives its nearest. */
export function sumHistories(own: readonly Tick[], others: readonly (readonly Tick[])[]): Sample[] {
  const cursors = others.map((ticks) => ({ ticks, at: 0 }));
  return own.map((tick) => {
    const distance = (other: Tick | undefined): number => Math.abs((other?.timeMs ?? Infinity) - tick.timeMs);
    const all = [tick];
    for (const cursor of cursors) {
      const { ticks } = cursor;
      while (distance(ticks[cursor.at + 1]) < distance(ticks[cursor.at])) cursor.at++;
      if (distance(ticks[cursor.at]) < NEAR_MS) all.push(ticks[cursor.at]!);
    }
    const sum = (value: (each: Tick) => number | undefined): number =>
      all.reduce((total, each) => total + (value(each) ?? 0), 0);
    const counts = tick.latencyCounts.map((_, bucket) => sum((each) => each.latencyCounts[bucket]));
    return {
      timeMs: tick.timeMs,
      published: sum((each) => each.published),
      confirmed: sum((each) => each.confirmed),
      delivered: sum((each) => each.delivered),
      medianMs: quantileMs(counts, 0.5),
      p99Ms: quantileMs(counts, 0.99),
      nodes: tick.nodes.map(({ name }) => ({
        name,
        published: sum((each) => each.nodes.find((node) => node.name === name)?.published),
        delivered: sum((each) => each.nodes.find((node) => node.name === name)?.delivered),
      })),
    };
  });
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
