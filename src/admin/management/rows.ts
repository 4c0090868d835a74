/** Adding, sorting and trimming the JSON objects of RabbitMQ's management API. */

export type Row = Record<string, unknown>;

const MESSAGES = ["messages", "messages_ready", "messages_unacknowledged"];
export const DEPTH_FIELDS = [...MESSAGES, ...MESSAGES.map((name) => `${name}_details`)];

/** Nothing else is ever taken from another node than the home. */
const SUMMED = [
  ...DEPTH_FIELDS,
  ...["ram", "ready_ram", "unacknowledged_ram", "persistent", "paged_out", "dlx"].map(
    (end) => `messages_${end}`,
  ),
  ...["", "_ready", "_unacknowledged", "_ram", "_persistent", "_paged_out", "_dlx"].map(
    (end) => `message_bytes${end}`,
  ),
  "message_stats",
];
export const COUNT_FIELDS = [...SUMMED, "consumers", "head_message_timestamp"];

/** Whether a column or sort key, such as `message_stats.publish`, depends on more than the home. */
export function isCount(column: string): boolean {
  return [...COUNT_FIELDS, "messages_unavailable"].includes(column.split(".")[0]!);
}

export function addCounts(row: Row, other: Row): void {
  for (const field of SUMMED) if (field in other) row[field] = sum(row[field], other[field]);
  // One consumer runs on every node.
  pick(row, other, "consumers", Math.max);
  pick(row, other, "head_message_timestamp", Math.min);
}

function pick(row: Row, other: Row, field: string, choose: (...values: number[]) => number): void {
  const values = [row[field], other[field]].filter((value) => typeof value === "number");
  if (values.length > 0) row[field] = choose(...values);
}

function sum(a: unknown, b: unknown): unknown {
  if (typeof b === "number") return typeof a === "number" ? a + b : b;
  if (Array.isArray(b)) return Array.isArray(a) && a.length > 0 ? sumSamples(a, b) : b;
  if (!isRow(b)) return a;
  const total = isRow(a) ? { ...a } : {};
  for (const [key, value] of Object.entries(b)) total[key] = sum(total[key], value);
  return total;
}

interface Sample {
  readonly timestamp: number;
  readonly sample: number;
}

/** Newest first, at equal steps. They are paired by position, since two nodes' clocks may differ. */
function sumSamples(a: readonly Sample[], b: readonly Sample[]): Sample[] {
  return a.map((point, at) => ({ ...point, sample: point.sample + ((b[at] ?? b.at(-1))?.sample ?? 0) }));
}

/** As RabbitMQ sorts: a missing value is 0, and ties go by vhost and name. */
export function sortRows(rows: readonly Row[], key: string, reverse: boolean): Row[] {
  const valueOf = (row: Row): number =>
    Number(key.split(".").reduce<unknown>((value, part) => (isRow(value) ? value[part] : 0), row)) || 0;
  const sorted = rows
    .map((row) => ({ row, value: valueOf(row), key: keyOf(row) }))
    .sort((a, b) => a.value - b.value || (a.key < b.key ? -1 : 1))
    .map(({ row }) => row);
  return reverse ? sorted.reverse() : sorted;
}

/** A vhost's own row has only a name. */
export function keyOf({ vhost = "", name }: { vhost?: unknown; name?: unknown }): string {
  return `${String(vhost)}\0${String(name)}`;
}

/** Keeps only these columns, each of which is a path such as `["message_stats", "publish"]`. */
export function keepColumns(value: unknown, columns: readonly (readonly string[])[]): unknown {
  if (columns.some((column) => column.length === 0)) return value;
  if (Array.isArray(value)) return value.map((item) => keepColumns(item, columns));
  if (!isRow(value)) return value;
  return Object.fromEntries(
    Object.entries(value).flatMap(([key, inner]) => {
      const below = columns.filter(([first]) => first === key).map((column) => column.slice(1));
      return below.length > 0 ? [[key, keepColumns(inner, below)]] : [];
    }),
  );
}

export function isRow(value: unknown): value is Row {
  return typeof value === "object" && value !== null && !Array.isArray(value);
}

export function parseObject(body: Buffer): Row | undefined {
  try {
    return Object(JSON.parse(body.toString())) as Row;
  } catch {
    return undefined;
  }
}
