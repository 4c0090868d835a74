/** Queues are shown and taken as they were declared, and Warren's own objects are not shown. */

import { queueIn, type Row as Listed } from "../../fleet/definitions/definitions.ts";
import { isOwnExchange, isOwnParameter, isOwnQueue } from "../../fleet/own.ts";
import { type Management, unquoteLongIntegers } from "../../fleet/rabbit/management.ts";
import { type Dialect, withHeld } from "../../translation/dialect.ts";
import { asDeclared, heldAs, translateQueue } from "../../translation/queues.ts";
import { type Answer, type Caller, withBody } from "./caller.ts";
import { isRow, keepColumns, type Row } from "./rows.ts";
import { isAt, pathOf, type Target } from "./target.ts";

const EXPORTS = ["/api/definitions", "/api/definitions/*"];
const LISTS = ["queues", "exchanges", "bindings", "consumers"].flatMap((kind) => [
  `/api/${kind}`,
  `/api/${kind}/*`,
]);
/** What `IS_OWN` and `asDeclared` read. */
const NEEDED = ["name", "source", "destination", "queue", "arguments"];

const IS_OWN: Readonly<Record<string, (row: Row) => boolean>> = {
  queues: ({ name }) => isOwnQueue(String(name)),
  exchanges: ({ name }) => isOwnExchange(String(name)),
  bindings: ({ source, destination }) => isOwnExchange(String(source)) || isOwnQueue(String(destination)),
  consumers: ({ queue }) => isRow(queue) && isOwnQueue(String(queue["name"])),
  global_parameters: ({ name }) => isOwnParameter(String(name)),
};

export function isShown(target: Target): boolean {
  return isAt(target, ...EXPORTS, ...LISTS, "/api/global-parameters", "/api/queues/*/*");
}

export async function show(
  target: Target,
  home: Management,
  read: (target: Target) => Promise<Answer>,
): Promise<Answer> {
  const columns = target.query.get("columns")?.split(",");
  const query = new URLSearchParams(target.query);
  if (columns) query.set("columns", [...columns, ...NEEDED].join());
  const answer = await read({ ...target, query });
  if (answer.status !== 200 || (!columns && !answer.text.includes("warren"))) return answer;

  const trim = (value: unknown): unknown =>
    columns
      ? keepColumns(
          value,
          columns.map((column) => column.split(".")),
        )
      : value;
  const kind = target.segments[1]!.replace("-", "_");
  const body = home.parse<Row | Row[]>(answer.text);
  let shown: unknown;
  if (Array.isArray(body)) shown = trim(rowsShown(kind, body));
  else if (kind === "definitions") {
    const lists = Object.keys(IS_OWN).filter((each) => Array.isArray(body[each]));
    shown = trim({
      ...body,
      ...Object.fromEntries(lists.map((each) => [each, rowsShown(each, body[each] as Row[])])),
    });
  } else if (Array.isArray(body["items"])) {
    const items = rowsShown(kind, body["items"] as Row[]);
    // Those on other pages are still counted, so that every page stays in reach.
    const hidden = body["items"].length - items.length;
    const counts = ["item_count", "filtered_count", "total_count"].map((key) => [
      key,
      Number(body[key]) - hidden,
    ]);
    shown = { ...body, ...Object.fromEntries(counts), items: trim(items) };
  } else shown = trim(queueShown(body));
  return withBody(answer, shown, []);
}

function rowsShown(kind: string, rows: readonly Row[]): Row[] {
  const kept = rows.filter((row) => !IS_OWN[kind]!(row));
  return kind === "queues" ? kept.map(queueShown) : kept;
}

function queueShown(row: Row): Row {
  return isRow(row["arguments"]) ? asDeclared(row as Listed & { durable: boolean }) : row;
}

/** Whether it may declare a queue that the home needs in another form. */
export function isDeclare(method: string, target: Target, { broker, vhosts }: Dialect): boolean {
  if (
    !(method === "PUT" && isAt(target, "/api/queues/*/*")) &&
    !(method === "POST" && isAt(target, ...EXPORTS))
  )
    return false;
  const isPlain = ({
    defaultType,
    hasConverted = false,
  }: {
    defaultType: string;
    hasConverted?: boolean;
  }): boolean => defaultType === "classic" && !hasConverted;
  return broker.denied.length > 0 || ![broker, ...vhosts.values()].every(isPlain);
}

/** The body as the home must get it. Refusing a malformed one is left to the home. */
export async function take(
  body: Buffer,
  { segments }: Target,
  dialect: Dialect,
  caller: Caller,
  home: Management,
): Promise<Buffer> {
  const [, kind, vhost, name] = segments;
  let given: unknown;
  try {
    given = home.parse(body.toString());
  } catch {
    return body;
  }
  if (!isRow(given)) return body;
  let taken = given;
  if (kind === "queues") {
    const { status, text } = await caller.ask(home, {
      method: "GET",
      url: `${pathOf(segments)}?disable_stats=true`,
    });
    const row = status === 200 ? home.parse<Listed>(text) : undefined;
    const now = withHeld(dialect, vhost!, name!, row && heldAs(queueIn(row), row.type));
    taken = queueTaken({ durable: false, ...given }, vhost, name, now);
  } else if (Array.isArray(given["queues"])) {
    const queues = given["queues"].map((row: unknown) =>
      isRow(row) ? queueTaken(row, vhost ?? row["vhost"], row["name"], dialect) : row,
    );
    taken = { ...given, queues };
  }
  return Buffer.from(unquoteLongIntegers(JSON.stringify(taken)));
}

function queueTaken(row: Row, vhost: unknown, name: unknown, home: Dialect): Row {
  const { durable = true, auto_delete: autoDelete = false, arguments: given = {} } = row;
  if (!isRow(given)) return row;
  const flags = {
    durable: String(durable) === "true",
    autoDelete: String(autoDelete) === "true",
    exclusive: false,
  };
  const declared = asDeclared({ vhost: String(vhost), name: String(name), ...flags, arguments: given });
  const { queue } = translateQueue(declared, home, home);
  return queue.arguments === given ? row : { ...row, durable: queue.durable, arguments: queue.arguments };
}
