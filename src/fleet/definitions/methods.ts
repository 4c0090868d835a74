/** Topology from the management API as AMQP methods. JSON has lost the types of its arguments. Pure. */

import { EMPTY, type Method } from "../../amqp/methods.ts";
import { passiveDeclare, passiveExchange } from "../../amqp/passive.ts";
import { encodeTable, type Field, stringField, VALUE_BYTES } from "../../amqp/tables.ts";
import { fromText } from "../../amqp/text.ts";
import { restoreQueue } from "../../translation/queues.ts";
import { unquoteLongIntegers } from "../rabbit/management.ts";
import { type Item, queueIn, type Row } from "./definitions.ts";

/** Chooses among the types that a value may have had, which come likeliest first. */
export type ChooseType = (types: readonly string[]) => string;

const RANGES: readonly [type: string, least: bigint, most: bigint][] = [
  ["l", -(2n ** 63n), 2n ** 63n - 1n],
  ["I", -(2n ** 31n), 2n ** 31n - 1n],
  ["b", -128n, 127n],
  ["s", -32_768n, 32_767n],
  ["B", 0n, 255n],
  ["u", 0n, 65_535n],
  ["i", 0n, 2n ** 32n - 1n],
  ["T", 0n, 2n ** 63n - 1n],
];

export function tableOf(
  values: Readonly<Record<string, unknown>>,
  choose: ChooseType = ([type]) => type!,
): Buffer {
  return encodeTable(Object.entries(values).map(([name, value]) => [fromText(name), fieldOf(value, choose)]));
}

function fieldOf(value: unknown, choose: ChooseType): Field {
  const digits = typeof value === "object" ? "" : unquoteLongIntegers(JSON.stringify(value));
  if (/^-?\d+$/.test(digits)) return integerField(BigInt(digits), choose);
  if (typeof value === "number")
    return floatField(value, choose(Math.fround(value) === value ? ["d", "f"] : ["d"]));
  if (typeof value === "boolean") return { type: "t", value: Buffer.from([Number(value)]) };
  // The API shows a void as this word.
  if (value === null || (value === "undefined" && choose(["V", "S"]) === "V"))
    return { type: "V", value: EMPTY };
  if (typeof value === "string") return { ...stringField(fromText(value)), type: choose(["S", "x"]) };
  if (!Array.isArray(value)) return { type: "F", value: tableOf(value as Record<string, unknown>, choose) };
  // An array is a table without the names.
  const items = value.map((item) => encodeTable([["", fieldOf(item, choose)]]).subarray(1));
  return { type: "A", value: Buffer.concat(items) };
}

function integerField(value: bigint, choose: ChooseType): Field {
  const fitting = RANGES.filter(([, least, most]) => value >= least && value <= most).map(([type]) => type);
  const type = choose([...fitting, "d", "f"]);
  if (type === "d" || type === "f") return floatField(Number(value), type);
  const bytes = Buffer.alloc(8);
  bytes.writeBigInt64BE(value);
  return { type, value: bytes.subarray(8 - VALUE_BYTES[type]!) };
}

function floatField(value: number, type: string): Field {
  const bytes = Buffer.alloc(VALUE_BYTES[type]!);
  if (type === "f") bytes.writeFloatBE(value);
  else bytes.writeDoubleBE(value);
  return { type, value: bytes };
}

type Binding = Method<"queue.bind" | "queue.unbind" | "exchange.bind" | "exchange.unbind">;

export function bindingOf(
  row: Row,
  verb: "bind" | "unbind",
  table: Buffer = tableOf(row.arguments),
): Binding {
  const [source, destination] = [fromText(row.source), fromText(row.destination)];
  const common = { ticket: 0, routingKey: fromText(row.routing_key), nowait: false, arguments: table };
  return row.destination_type === "queue"
    ? { name: `queue.${verb}`, ...common, queue: destination, exchange: source }
    : { name: `exchange.${verb}`, ...common, destination, source };
}

/** The method that makes a queue, an exchange or a binding, as a client would first have sent it. */
export function declareOf({ kind, row }: Item): Binding | Method<"queue.declare" | "exchange.declare"> {
  if (kind === "bindings") return bindingOf(row, "bind");
  const name = fromText(row.name);
  if (kind === "queues") {
    const { durable, autoDelete, arguments: values } = restoreQueue(queueIn(row), row.type);
    return { ...passiveDeclare(name), passive: false, durable, autoDelete, arguments: tableOf(values) };
  }
  const flags = {
    durable: row["durable"] === true,
    autoDelete: row["auto_delete"] === true,
    internal: row["internal"] === true,
  };
  return {
    ...passiveExchange(name),
    passive: false,
    type: row.type,
    ...flags,
    arguments: tableOf(row.arguments),
  };
}

export function queueDelete(name: string, ifEmpty = false, ifUnused = false): Method<"queue.delete"> {
  return { name: "queue.delete", ticket: 0, queue: fromText(name), ifEmpty, ifUnused, nowait: false };
}

export function exchangeDelete(name: string): Method<"exchange.delete"> {
  return { name: "exchange.delete", ticket: 0, exchange: fromText(name), ifUnused: false, nowait: false };
}
