import fc from "fast-check";
import { METHOD_TABLE } from "../../src/amqp/method-table.ts";
import type { Method } from "../../src/amqp/methods.ts";
import { encodeTable, type Field, VALUE_BYTES } from "../../src/amqp/tables.ts";

export const bytes = (constraints = {}) => fc.uint8Array(constraints).map((array) => Buffer.from(array));
export const shortString = bytes({ maxLength: 255 }).map((buffer) => buffer.toString("latin1"));

const flatField = fc.oneof(
  ...Object.entries(VALUE_BYTES).map(([type, size]) =>
    bytes(size < 0 ? {} : { minLength: size, maxLength: size }).map((value) => ({ type, value })),
  ),
);

export const { entries } = fc.letrec<{ entries: [string, Field][]; field: Field }>((tie) => ({
  entries: fc.uniqueArray(fc.tuple(shortString, tie("field")), { selector: ([name]) => name, maxLength: 5 }),
  field: fc.oneof(
    { maxDepth: 3 },
    flatField,
    tie("entries").map((nested) => ({ type: "F", value: encodeTable(nested) })),
  ),
}));

const VALUES = {
  bit: fc.boolean(),
  octet: fc.nat(255),
  short: fc.nat(0xffff),
  long: fc.integer({ min: 0, max: 0xffffffff }),
  longlong: fc.maxSafeNat(),
  shortstr: shortString,
  longstr: bytes(),
  table: entries.map(encodeTable),
};

export const method = fc.oneof(
  ...Object.entries(METHOD_TABLE).map(([name, [, , kinds]]) =>
    fc.record({
      name: fc.constant(name),
      ...Object.fromEntries(Object.entries(kinds).map(([key, kind]) => [key, VALUES[kind]])),
    }),
  ),
) as fc.Arbitrary<Method>;
