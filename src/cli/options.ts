/** Parsers and help text that commands share. */

import { InvalidArgumentError } from "commander";
import { type Address, parseAddress } from "../support/address.ts";

export function example(...commands: string[]): string {
  return `\nExample${commands.length > 1 ? "s" : ""}:\n${commands.map((line) => `  ${line}`).join("\n")}`;
}

export function addressOption(text: string): Address {
  const address = parseAddress(text);
  if (!address) throw new InvalidArgumentError("It takes HOST:PORT, or a port alone.");
  return address;
}

export function integerOption(min: number, max: number): (text: string) => number {
  return (text) => {
    const value = /^\d+$/.test(text) ? Number(text) : NaN;
    if (value >= min && value <= max) return value;
    throw new InvalidArgumentError(`It takes a whole number from ${min} to ${max}.`);
  };
}

export function listOption(text: string, before: readonly string[] = []): string[] {
  return [...before, text];
}

export type Pair = readonly [name: string, value: string];

export function pairsOption(text: string, before: readonly Pair[] = []): Pair[] {
  const at = text.indexOf("=");
  if (at < 1) throw new InvalidArgumentError('It takes a name, "=" and a value.');
  return [...before, [text.slice(0, at), text.slice(at + 1)]];
}
