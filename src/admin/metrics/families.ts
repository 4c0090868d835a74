/** Metrics as plain data, so that they can pass between processes before prom-client sums and writes them. */

import type * as Prometheus from "prom-client";
import { load } from "../../support/lazy.ts";

export const METRICS_TYPE = "text/plain; version=0.0.4; charset=utf-8";

type Labels = Readonly<Record<string, string>>;
export type Point = readonly [labels: Labels, value: number | boolean, suffix?: string];
type Points = number | boolean | readonly Point[];

/** One metric, in the shape of prom-client's `getMetricsAsJSON`. */
export interface Family {
  readonly name: string;
  readonly help: string;
  readonly type: "counter" | "gauge" | "histogram";
  readonly aggregator: "sum";
  readonly values: readonly { labels: Labels; value: number; metricName: string }[];
}

export function counter(name: string, help: string, points: Points): Family {
  return family("counter", `${name}_total`, help, points);
}

export function gauge(name: string, help: string, points: Points): Family {
  return family("gauge", name, help, points);
}

export function family(type: Family["type"], shortName: string, help: string, points: Points): Family {
  const name = `warren_${shortName}`;
  const list: readonly Point[] = typeof points === "object" ? points : [[{}, points]];
  const values = list.map(([labels, value, suffix = ""]) => ({
    labels,
    value: Number(value),
    metricName: name + suffix,
  }));
  return { name, help, type, aggregator: "sum", values };
}

/** A point for each node that has a value. */
export function byNode<Node extends { name: string }>(
  nodes: readonly Node[],
  value: (node: Node) => number | boolean | undefined,
): Point[] {
  return nodes.flatMap((node): Point[] => {
    const found = value(node);
    return found === undefined ? [] : [[{ node: node.name }, found]];
  });
}

function aggregate(lists: readonly (readonly Family[])[]): Prometheus.Registry {
  return (load("prom-client") as typeof Prometheus).AggregatorRegistry.aggregate([...lists]);
}

/** The page for Prometheus. A series that is in several lists is summed. */
export function renderMetrics(lists: readonly (readonly Family[])[]): Promise<string> {
  return aggregate(lists).metrics();
}

/** What outlasts the processes of these lists, summed. Without it a counter would fall whenever one ends. */
export async function totalsOf(lists: readonly (readonly Family[])[]): Promise<Family[]> {
  const lasting = lists.map((list) => list.filter(({ type }) => type !== "gauge"));
  return (await aggregate(lasting).getMetricsAsJSON()) as unknown as Family[];
}
