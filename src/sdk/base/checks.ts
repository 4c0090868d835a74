/** Checks of what callers pass in. Plain JavaScript has no compiler to catch a misspelt option. */

import { parseDurationMs } from "../../support/units.ts";
import { WarrenError } from "./errors.ts";
import { MAX_TIMEOUT_MS, NAME_BYTES, SHORT_STRING_BYTES } from "./limits.ts";
import { isDeadQueue } from "./routes.ts";
import type { Duration } from "./options.ts";

export function invalid(message: string): WarrenError {
  return new WarrenError("INVALID_OPTION", message);
}

/** Without `known`, any names will do. */
export function checkKeys<Options extends object>(
  what: string,
  options: Options,
  known?: Readonly<Record<keyof Options, true>>,
): void {
  if (typeof options !== "object" || options === null || Array.isArray(options))
    throw invalid(`${what} takes an object of options`);
  for (const name in options) {
    if (!known || Object.hasOwn(known, name)) continue;
    throw invalid(`${what} has no option "${name}"; it has ${Object.keys(known).join(", ")}`);
  }
}

/** Checks options by reading them. `read` must look at every one there is, since any other is refused. */
export function readOptions<Options extends object, Result>(
  what: string,
  options: Options,
  read: (options: Options) => Result,
): Result {
  checkKeys(what, options);
  const known = {} as Record<keyof Options, true>;
  const get = (_: object, name: string): unknown =>
    Reflect.set(known, name, true) && Reflect.get(options, name);
  const result = read(new Proxy<Options>({} as Options, { get }));
  checkKeys<Options>(what, options, known);
  return result;
}

export function durationMs(name: string, value: Duration, minMs = 1, maxMs: number = MAX_TIMEOUT_MS): number {
  const parsed = typeof value === "string" ? parseDurationMs(value) : value;
  if (typeof parsed === "number" && parsed >= minMs && parsed <= maxMs) return Math.ceil(parsed);
  const range = `from ${minMs} ms to ${maxMs / 86_400_000} days`;
  throw invalid(`${name} must be milliseconds or text such as "30s", ${range}`);
}

export function integer(name: string, value: number, min: number, max: number): number {
  if (Number.isInteger(value) && value >= min && value <= max) return value;
  throw invalid(`${name} must be a whole number from ${min} to ${max}`);
}

export function oneOf<Value>(name: string, value: Value, allowed: readonly Value[]): Value {
  if (allowed.includes(value)) return value;
  throw invalid(`${name} must be ${allowed.map((choice) => JSON.stringify(choice)).join(" or ")}`);
}

export function flag(name: string, value: boolean | undefined, byDefault: boolean): boolean {
  return value === undefined ? byDefault : oneOf(name, value, [true, false]);
}

export function list<Item>(name: string, value: readonly Item[]): readonly Item[] {
  if (!Array.isArray(value)) throw invalid(`${name} must be a list`);
  return value as readonly Item[];
}

export function optionalSignal(signal: AbortSignal | undefined): AbortSignal | undefined {
  if (signal === undefined || signal instanceof AbortSignal) return signal;
  throw invalid("signal must be an AbortSignal");
}

export function text(name: string, value: string, maxBytes: number = SHORT_STRING_BYTES): string {
  if (typeof value === "string" && value !== "" && Buffer.byteLength(value) <= maxBytes) {
    // It would come back from the broker as another string, and a returned message would not be recognised.
    if (/\p{Surrogate}/u.test(value)) throw invalid(`${name} holds half a surrogate pair`);
    return value;
  }
  throw invalid(`${name} must be a string of 1 to ${maxBytes} bytes`);
}

export function optionalText(name: string, value: string | undefined, maxBytes?: number): string | undefined {
  return value === undefined ? undefined : text(name, value, maxBytes);
}

/** RabbitMQ drops line breaks from a name that is declared, but not from one that is published to. */
export function brokerName(what: string, value: string, maxBytes: number = SHORT_STRING_BYTES): string {
  if (/[\r\n]/.test(text(what, value, maxBytes))) throw invalid(`${what} must not hold a line break`);
  return value;
}

export function routingKey(value: string): string {
  return value === "" ? value : brokerName("the routing key", value);
}

/** The dead letters of a queue with the longest name can be read too. */
export function queueName(value: string): string {
  const suffixBytes = typeof value === "string" && isDeadQueue(value) ? ".dead".length : 0;
  return brokerName("the queue's name", value, NAME_BYTES + suffixBytes);
}
