export const KiB = 1024;
export const MiB = 1024 * KiB;
export const GiB = 1024 * MiB;

/** Node fires a longer timer at once. */
const MAX_TIMER_MS = 2 ** 31 - 1;

const MS_PER_UNIT: Readonly<Record<string, number>> = { ms: 1, s: 1e3, m: 6e4, h: 36e5, d: 864e5 };
const BYTES_PER_UNIT: Readonly<Record<string, number>> = { k: KiB, m: MiB, g: GiB };

/** "250ms", "2s", "5m", "1h" or "90d". A bare number could be seconds or milliseconds, so it is refused. */
export function parseDurationMs(text: string): number | undefined {
  const [, amount, unit = ""] = /^(\d+(?:\.\d+)?) ?(ms|s|m|h|d)$/.exec(text.trim()) ?? [];
  return whole(Number(amount) * (MS_PER_UNIT[unit] ?? NaN));
}

/** A duration that a timer can wait for: more than nothing, and at most 24 days. */
export function parseTimeoutMs(text: string): number | undefined {
  const durationMs = parseDurationMs(text);
  return durationMs !== undefined && durationMs > 0 && durationMs <= MAX_TIMER_MS ? durationMs : undefined;
}

/** "4096", "64K", "256M" or "1G". "MB", "Mi" and "MiB" all mean the same power of 1024. */
export function parseSizeBytes(text: string): number | undefined {
  const [, amount, unit = ""] = /^(\d+(?:\.\d+)?) ?(?:([kmg])i?)?b?$/.exec(text.trim().toLowerCase()) ?? [];
  return whole(Number(amount) * (BYTES_PER_UNIT[unit] ?? 1));
}

function whole(value: number): number | undefined {
  const rounded = Math.round(value);
  return Number.isSafeInteger(rounded) ? rounded : undefined;
}
