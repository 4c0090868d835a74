import type { VNode } from "preact";
import { useLayoutEffect, useRef, useState } from "preact/hooks";
import uPlot from "uplot";
import type { Sample } from "../proxies/history.ts";
import type { Overview } from "../overview.ts";
import { clock, compact, count, latency, nodeColour } from "./format.ts";
import { Panel, Swatch } from "./parts.tsx";

const HEIGHT_PX = 132;
const SHORTEST_SPAN_S = 60;
/** Past this, the time labels are whole minutes, and so shorter. */
const MINUTES_FROM_S = 150;

interface Series {
  readonly name: string;
  /** A CSS variable. */
  readonly colour: string;
  readonly value: (sample: Sample) => number | null;
}

/** In a healthy fleet these three coincide, so each is drawn thinner than the one below it. */
const RATES: readonly Series[] = [
  { name: "Published", colour: "--series-soft", value: (sample) => sample.published },
  { name: "Confirmed", colour: "--series-main", value: (sample) => sample.confirmed },
  { name: "Delivered", colour: "--series-other", value: (sample) => sample.delivered },
];

const LATENCIES: readonly Series[] = [
  { name: "99th percentile", colour: "--series-other", value: (sample) => sample.p99Ms },
  { name: "Median", colour: "--series-main", value: (sample) => sample.medianMs },
];

export function Charts({
  overview: { history, nodes },
  theme,
}: {
  overview: Overview;
  theme: string;
}): VNode {
  const byNode = nodes.map(({ name }, index) => ({
    name,
    colour: nodeColour(index),
    value: (sample: Sample) => sample.nodes.find((node) => node.name === name)?.published ?? 0,
  }));
  const shared = { history, theme };
  return (
    <div class="charts">
      <Chart title="Publishes a second, by node" kind="stack" series={byNode} {...shared} />
      <Chart title="Messages a second" kind="rates" series={RATES} {...shared} />
      <Chart title="Confirm latency" kind="latency" series={LATENCIES} {...shared} />
    </div>
  );
}

interface Props {
  readonly title: string;
  readonly kind: "stack" | "rates" | "latency";
  readonly series: readonly Series[];
  readonly history: readonly Sample[];
  readonly theme: string;
}

function Chart(props: Props): VNode {
  const { title, kind, series, history, theme } = props;
  const box = useRef<HTMLDivElement>(null);
  const plot = useRef<uPlot | null>(null);
  const [pointed, setPointed] = useState<number | null>(null);

  useLayoutEffect(() => {
    const element = box.current!;
    const chart = new uPlot(optionsOf(props, element.clientWidth, setPointed), dataOf(props), element);
    const resizes = new ResizeObserver(() =>
      chart.setSize({ width: element.clientWidth, height: HEIGHT_PX }),
    );
    resizes.observe(element);
    plot.current = chart;
    return () => {
      resizes.disconnect();
      chart.destroy();
    };
  }, [theme, series.map(({ name }) => name).join()]);
  useLayoutEffect(() => plot.current!.setData(dataOf(props)), [history]);

  const sample = history[pointed ?? history.length - 1];
  const isIdle = history.every((each) => series.every(({ value }) => !value(each)));
  const show = (value: number | null | undefined): string =>
    typeof value !== "number" ? "–" : kind === "latency" ? latency(value) : count(value);
  return (
    <Panel
      title={title}
      aside={pointed !== null && sample && <time class="muted">{clock(sample.timeMs)}</time>}
    >
      <div class="plot" ref={box} data-note={isIdle ? "No traffic lately" : undefined} aria-hidden="true" />
      <ul class="legend">
        {series.map(({ name, colour, value }) => (
          <li key={name}>
            <Swatch colour={colour} /> {name} <b>{show(sample && value(sample))}</b>
          </li>
        ))}
      </ul>
    </Panel>
  );
}

/** A stack is drawn from its top down, each area over the one before. */
function dataOf({ kind, series, history }: Props): uPlot.AlignedData {
  const times = history.map(({ timeMs }) => timeMs / 1000);
  if (kind !== "stack") return [times, ...series.map(({ value }) => history.map(value))];
  let tops = history.map(() => 0);
  const layers = series.map(
    ({ value }) => (tops = history.map((each, index) => tops[index]! + value(each)!)),
  );
  return [times, ...layers.reverse()];
}

function optionsOf(
  { kind, series }: Props,
  width: number,
  onPoint: (index: number | null) => void,
): uPlot.Options {
  const style = getComputedStyle(document.body);
  const css = (name: string): string => style.getPropertyValue(name);
  const axis = { stroke: css("--muted"), font: `11px ${style.fontFamily}`, ticks: { show: false }, gap: 4 };
  const line = ({ colour }: Series, index: number): uPlot.Series => ({
    stroke: css(colour),
    ...(kind === "stack" && { fill: css(colour) }),
    width: kind === "stack" ? 0 : kind === "rates" ? [5, 2, 1.25][index]! : 1.5,
    // A lone sample has no neighbour to draw a line to.
    points: { show: false, size: 4, fill: css(colour), filter: lonePoints },
  });
  return {
    width,
    height: HEIGHT_PX,
    padding: [8, 4, 0, 0],
    legend: { show: false },
    cursor: { y: false, points: { show: false }, drag: { x: false, y: false } },
    hooks: { setCursor: [({ cursor }) => onPoint(cursor.idx ?? null)] },
    scales: {
      x: {
        range: (_, first, last) => {
          const end = last ?? Date.now() / 1000;
          return [Math.min(first ?? end, end - SHORTEST_SPAN_S), end];
        },
      },
      y: { range: (_, _least, most) => [0, Math.max((most ?? 0) * 1.1, kind === "latency" ? 1 : 4)] },
    },
    axes: [
      {
        ...axis,
        size: 24,
        gap: 7,
        space: (_plot, _axis, from, to) => (to - from > MINUTES_FROM_S ? 38 : 60),
        incrs: (_plot, _axis, from, to) =>
          to - from > MINUTES_FROM_S ? [60, 120, 300, 3600] : [10, 15, 30, 60],
        grid: { show: false },
        // A label too near the end would be cut off.
        values: (plot, ticks, _axis, _space, stepS) =>
          ticks.map((tick) =>
            plot.valToPos(plot.scales["x"]!.max!, "x") - plot.valToPos(tick, "x") < 24
              ? ""
              : clock(tick * 1000).slice(0, stepS < 60 ? 8 : 5),
          ),
      },
      {
        ...axis,
        size: 50,
        space: 28,
        grid: { stroke: css("--line"), width: 1 },
        values: (_, ticks) => ticks.map(kind === "latency" ? latency : compact),
      },
    ],
    series: [{}, ...(kind === "stack" ? series.toReversed() : series).map(line)],
  };
}

function lonePoints({ data }: uPlot, seriesIndex: number): number[] {
  const values = Array.from<number | null | undefined>(data[seriesIndex]!);
  const has = (index: number): boolean => typeof values[index] === "number";
  return [...values.keys()].filter((index) => has(index) && !has(index - 1) && !has(index + 1));
}
