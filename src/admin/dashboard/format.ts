const UNITS = [
  ["years", 365 * 86_400_000],
  ["days", 86_400_000],
  ["h", 3_600_000],
  ["min", 60_000],
] as const;

const COMPACT = { notation: "compact", maximumSignificantDigits: 3 } as const;

export const count = (value: number): string => value.toLocaleString("en");

export const compact = (value: number): string => value.toLocaleString("en", COMPACT);

export const plural = (value: number, noun: string): string =>
  `${count(value)} ${noun}${value === 1 ? "" : "s"}`;

export const clock = (time: string | number): string => new Date(time).toTimeString().slice(0, 8);

export const sentence = (text: string): string => text.charAt(0).toUpperCase() + text.slice(1);

export function latency(valueMs: number): string {
  return valueMs >= 1000
    ? `${Number((valueMs / 1000).toFixed(1))} s`
    : `${Number(valueMs.toPrecision(valueMs < 10 ? 2 : 3))} ms`;
}

/** In the largest unit of which there are at least two. */
export function duration(valueMs: number): string {
  const [unit, unitMs] = UNITS.find(([, sizeMs]) => valueMs >= 2 * sizeMs) ?? ["s", 1000];
  return `${Math.max(0, Math.floor(valueMs / unitMs))} ${unit}`;
}

/** A node keeps one colour on its card and in the chart. */
export const nodeColour = (index: number): string => `--node-${index % 6}`;
