/** Rounds, medians, and the table and chart that come of them. */

/** Each measure, round by round. */
export type Rounds = Record<string, number[]>;
export type Samples = Record<string, Rounds>;

/** Runs each contender once a round, each round starting one further on, after a round that warms them up. */
export async function interleave(
  rounds: number,
  contenders: Record<string, () => Promise<Record<string, number>>>,
) {
  const names = Object.keys(contenders);
  const samples: Samples = Object.fromEntries(names.map((name) => [name, {}]));
  for (let round = 0; round <= rounds; round++) {
    for (const name of names.map((_, index) => names[(index + round) % names.length])) {
      const result = await contenders[name]();
      if (round > 0)
        for (const [key, value] of Object.entries(result)) (samples[name][key] ??= []).push(value);
    }
  }
  return samples;
}

export function median(values: number[]) {
  const sorted = values.toSorted((a, b) => a - b);
  return (sorted[(sorted.length - 1) >> 1] + sorted[sorted.length >> 1]) / 2;
}

export function figure(value: number) {
  return Number(value.toPrecision(3)).toLocaleString("en-US");
}

/** The median, then the lowest and highest round. */
export function spread(values: number[]) {
  return `${figure(median(values))} (${figure(Math.min(...values))}–${figure(Math.max(...values))})`;
}

/** The median of the ratios within each round, which cancels the machine's drift. */
export function ratio(numerators: number[], denominators: number[]) {
  return spread(numerators.map((value, round) => value / denominators[round]));
}

export function printTable(title: string, rows: (string | number)[][]) {
  const lines = rows.map((row) => `| ${row.join(" | ")} |`);
  lines.splice(1, 0, `|${" --- |".repeat(rows[0].length)}`);
  console.log(`\n### ${title}\n\n${lines.join("\n")}`);
}

export interface Panel {
  title: string;
  bars: [name: string, value: number][];
}

export function drawChart(panels: Panel[]) {
  const parts = panels.flatMap(({ title, bars }, index) => {
    const [x, y] = [20 + (index % 2) * 400, 30 + Math.floor(index / 2) * 130];
    const longest = Math.max(...bars.map(([, value]) => value));
    return [
      `<text x="${x}" y="${y}" font-weight="600">${title}</text>`,
      ...bars.map(([name, value], row) => {
        const [top, width] = [y + 14 + row * 27, Math.round((230 * value) / longest)];
        const fill = name.startsWith("Warren") ? "#d9620f" : "#8b949e";
        return (
          `<text x="${x}" y="${top + 14}">${name}</text>` +
          `<rect x="${x + 80}" y="${top}" width="${width}" height="19" rx="2" fill="${fill}"/>` +
          `<text x="${x + 86 + width}" y="${top + 14}">${figure(value)}</text>`
        );
      }),
    ];
  });
  const height = 10 + Math.ceil(panels.length / 2) * 130;
  const open = `<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 820 ${height}" font-family="sans-serif" font-size="13" fill="#1f2328">`;
  return [open, `<rect width="820" height="${height}" rx="6" fill="#fff"/>`, ...parts, "</svg>\n"].join("\n");
}
