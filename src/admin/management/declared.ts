/** Queues are shown and taken as they were declared, and Warren's own objects are not shown. */

import type { IncomingHttpHeaders } from "node:http";
import { queueIn, type Row as Listed } from "../../fleet/definitions/definitions.ts";
import { isOwnExchange, isOwnParameter, isOwnQueue } from "../../fleet/own.ts";
import { type Management, unquoteLongIntegers } from "../../fleet/rabbit/management.ts";
import { type Dialect, withHeld } from "../../translation/dialect.ts";
import { asDeclared, heldAs, restoreQueue, translateQueue } from "../../translation/queues.ts";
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
      ...Object.fromEntries(lists.map((each) => [each, rowsShown(each, body[each] as Row[], queueExported)])),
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

function rowsShown(kind: string, rows: readonly Row[], asShown = queueShown): Row[] {
  const kept = rows.filter((row) => !IS_OWN[kind]!(row));
  return kind === "queues" ? kept.map(asShown) : kept;
}

function queueShown(row: Row): Row {
  return isRow(row["arguments"]) ? asDeclared(row as Listed & { durable: boolean }) : row;
}

/** An export names the type of a queue that a quorum default would refuse or change, so that any broker takes it. */
function queueExported(row: Row): Row {
  if (!isRow(row["arguments"])) return row;
  const listed = queueIn(row as Listed);
  const { type, isTranslated, leftOut } = heldAs(listed, String(listed.arguments["x-queue-type"]));
  if (!isTranslated || (type === "quorum" && leftOut.length === 0)) return queueShown(row);
  const { durable, arguments: named } = restoreQueue(listed, type);
  return { ...row, durable, arguments: named };
}

/** Whether it may declare a queue that the home needs in another form. */
export function isDeclare(method: string, target: Target, { broker, vhosts }: Dialect): boolean {
  const declares =
    method === "PUT" ? isAt(target, "/api/queues/*/*") : method === "POST" && isAt(target, ...EXPORTS);
  return (
    declares &&
    (broker.denied.length > 0 ||
      broker.defaultType !== "classic" ||
      [...vhosts.values()].some(({ defaultType, hasConverted }) => defaultType !== "classic" || hasConverted))
  );
}

interface Write {
  readonly body: Buffer;
  readonly headers: IncomingHttpHeaders;
  readonly target: Target;
  readonly caller: Caller;
  readonly home: Management;
}

/** The body as the home must get it. Refusing a malformed one is left to the home. */
export async function take(write: Write, dialect: Dialect): Promise<Buffer> {
  const { body, headers } = write;
  // The UI uploads definitions as a file in a form.
  const file = await new Response(body, { headers: { "content-type": headers["content-type"] ?? "" } })
    .formData()
    .then((form) => form.get("file"))
    .catch(() => null);
  const json = file instanceof Blob ? Buffer.from(await file.arrayBuffer()) : body;
  const start = body.indexOf(json);
  const taken = await takeJson({ ...write, body: json }, dialect);
  return Buffer.concat([body.subarray(0, start), taken, body.subarray(start + json.length)]);
}

async function takeJson({ body, target, caller, home }: Write, dialect: Dialect): Promise<Buffer> {
  const { segments } = target;
  const [, kind, vhost, name] = segments;
  let given: unknown;
  try {
    given = home.parse(body.toString().replace(/^\uFEFF/, ""));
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
