/** Adds up runs, and says what share of them needed each excuse. */

import type { Timeline } from "./timeline.ts";

export const COMMANDED = "operator: adopt or promote";
/** Most faults must heal with no operator. A few seeds may be unlucky, so the bound has that much room besides. */
const MOST_COMMANDED = { share: 0.02, seeds: 2 };

export interface Run {
  readonly counts: Record<string, number>;
  readonly excuses: ReadonlySet<string>;
}

/** Throws with the seed and the end of its transcript if a check has broken. */
export function outcomeOf(
  timeline: Timeline,
  seed: number,
  transcriptLines: number,
  counts: Run["counts"],
): Run {
  if (!timeline.violation)
    return { counts: { ...counts, seconds: Math.round(timeline.nowMs / 1000) }, excuses: timeline.excuses };
  const transcript = transcriptLines > 0 ? timeline.transcript.slice(-transcriptLines).join("\n") : "";
  throw new Error(`${transcript}\nseed ${seed}: ${timeline.violation}`.trim());
}

export class Tally {
  runs = 0;
  readonly totals: Record<string, number> = {};
  /** How many runs needed each. */
  readonly excuses: Record<string, number> = {};

  add({ counts, excuses }: Run) {
    this.runs++;
    for (const [key, count] of Object.entries(counts)) this.totals[key] = (this.totals[key] ?? 0) + count;
    for (const cause of excuses) this.excuses[cause] = (this.excuses[cause] ?? 0) + 1;
  }

  get needsOperatorTooOften() {
    const commanded = Object.entries(this.excuses).filter(([cause]) => cause.startsWith(COMMANDED));
    const seeds = commanded.reduce((sum, [, count]) => sum + count, 0);
    return seeds > MOST_COMMANDED.share * this.runs + MOST_COMMANDED.seeds;
  }

  shares() {
    return Object.entries(this.excuses)
      .sort(([a], [b]) => a.localeCompare(b))
      .map(
        ([cause, count]) =>
          `${((100 * count) / this.runs).toFixed(2).padStart(6)}% ${String(count).padStart(6)}  ${cause}`,
      );
  }
}
