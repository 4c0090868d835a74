import { createRequire } from "node:module";
import { dirname, join } from "node:path";
import fc from "fast-check";
import { expect, test } from "vitest";
import { findHeader, reframe, replyToOffset, withReplyTo } from "../../src/amqp/content.ts";
import { frameEnd, HEARTBEAT } from "../../src/amqp/frames.ts";
import { METHOD_TABLE } from "../../src/amqp/method-table.ts";
import { decodeMethod, encodeMethod, idOf, type MethodName } from "../../src/amqp/methods.ts";
import { CommandReader } from "../../src/amqp/reader.ts";
import { Refusal } from "../../src/amqp/refusal.ts";
import { decodeTable, encodeTable, findField, stringOf } from "../../src/amqp/tables.ts";
import { shortStringAt } from "../../src/amqp/text.ts";
import { contentOf, encodeMessage, encodeProperties } from "../support/messages.ts";
import { bytes, entries, method, shortString } from "./arbitraries.ts";
import { fuzz } from "./fuzz.ts";

fc.configureGlobal({ seed: 20261231, numRuns: 300 });

const PUBLISH = {
  name: "basic.publish",
  ticket: 0,
  exchange: "",
  routingKey: "q",
  mandatory: false,
  immediate: false,
} as const;

test("every method survives a round trip", () => {
  fc.assert(
    fc.property(method, fc.nat(0xffff), (original, channel) => {
      const frame = encodeMethod(channel, original);
      expect(frame.readUInt16BE(1)).toBe(channel);
      expect(decodeMethod(frame, 0)).toEqual({ ...original });
    }),
    { numRuns: 1500 },
  );
});

test("the method table agrees with amqplib's, which is generated from RabbitMQ's specification", () => {
  const require = createRequire(import.meta.url);
  const definitions = require(join(dirname(require.resolve("amqplib")), "lib/defs.js"));
  const kinds = { timestamp: "longlong" };
  for (const [name, [, , fields]] of Object.entries(METHOD_TABLE)) {
    const theirs = definitions.info(idOf(name as MethodName));
    expect(theirs.name.toLowerCase()).toBe(name.replace(/[.-]/g, ""));
    expect(Object.values(fields), name).toEqual(theirs.args.map(({ type }) => kinds[type] ?? type));
  }
});

test("a method cut short or padded is refused", () => {
  fc.assert(
    fc.property(method, fc.constantFrom(-1, 1), (original, change) => {
      const frame = Buffer.concat([encodeMethod(1, original), Buffer.alloc(1)]);
      frame.writeUInt32BE(frame.readUInt32BE(3) + change, 3);
      expect(() => decodeMethod(frame, 0)).toThrow(Refusal);
    }),
  );
});

test("a table keeps every field's type and bytes", () => {
  fc.assert(
    fc.property(entries, (original) => {
      const encoded = encodeTable(original);
      expect([...decodeTable(encoded)]).toEqual(original);
      for (const [name, field] of original) expect(findField(encoded, name)).toEqual(field);
    }),
  );
});

test("a table nested as deep as a frame allows is read without recursion", () => {
  let table = encodeTable([]);
  for (let depth = 0; depth < 5000; depth++) table = encodeTable([["", { type: "F", value: table }]]);
  expect(encodeTable(decodeTable(table)).equals(table)).toBe(true);
});

test("an integer key reads the same at every width", () => {
  const fields = ["b", "s", "I", "l"].map((type, index) => {
    const value = Buffer.alloc(2 ** index);
    value[value.length - 1] = 42;
    return { type, value };
  });
  expect(fields.map(stringOf)).toEqual(["42", "42", "42", "42"]);
});

test("commands come out whole, however the stream is cut and interleaved", () => {
  const bodies = fc.array(bytes({ maxLength: 300, size: "max" }), { minLength: 1, maxLength: 5 });
  const choices = fc.infiniteStream(fc.nat(400));
  fc.assert(
    fc.property(bodies, choices, fc.boolean(), (list, stream, interleaves) => {
      const next = () => stream.next().value as number;
      const messages = list.map((body, index) =>
        encodeMessage(index + 1, PUBLISH, encodeProperties({}), body, 72),
      );
      const rest = [...messages];
      const frames: Buffer[] = [];
      while (rest.length > 0) {
        const index = interleaves ? next() % rest.length : 0;
        const end = frameEnd(rest[index], 0);
        frames.push(rest[index].subarray(0, end), ...(interleaves && next() < 40 ? [HEARTBEAT] : []));
        rest[index] = rest[index].subarray(end);
        if (rest[index].length === 0) rest.splice(index, 1);
      }
      const seen: Buffer[] = [];
      const command = (channel, buffer, start, end) =>
        (seen[channel - 1] = Buffer.from(buffer.subarray(start, end)));
      const reader = new CommandReader({ command, oversized: () => expect.unreachable() }, 72, 300);
      const all = Buffer.concat(frames);
      for (let offset = 0; offset < all.length;) reader.push(all.subarray(offset, (offset += 1 + next())));
      expect(seen).toEqual(messages);
      expect(reader.storedBytes).toBe(0);
    }),
  );
});

test("a message over the limit is skipped without being stored, and the next one is read", () => {
  const events: unknown[] = [];
  const sink = { command: () => events.push("command"), oversized: (_, size) => events.push(size) };
  const reader = new CommandReader(sink, 4096, 10_000);
  const [large, fits] = [10_001, 10_000].map((size) =>
    encodeMessage(1, PUBLISH, encodeProperties({}), Buffer.alloc(size), 4096),
  );
  reader.push(large.subarray(0, frameEnd(large, frameEnd(large, frameEnd(large, 0)))));
  expect(reader.storedBytes).toBe(0);
  reader.push(large.subarray(frameEnd(large, frameEnd(large, frameEnd(large, 0)))));
  reader.push(fits);
  expect(events).toEqual([10_001, "command"]);
});

test("reframing and replacing reply_to change nothing else", () => {
  const sizes = fc.integer({ min: 9, max: 100 });
  fc.assert(
    fc.property(
      bytes({ size: "large" }),
      entries,
      shortString,
      shortString,
      sizes,
      sizes,
      (body, table, before, after, from, to) => {
        const build = (replyTo, frameMax) => {
          const properties = encodeProperties({
            headers: encodeTable(table),
            persistent: true,
            priority: 3,
            replyTo,
            userId: "u",
          });
          return encodeMessage(1, PUBLISH, properties, body, frameMax);
        };
        const message = build(before, from);
        expect(shortStringAt(message, replyToOffset(message, 0))).toBe(before);
        for (const [name, field] of table) expect(findHeader(message, 0, name)).toEqual(field);
        const changed = reframe(withReplyTo(message, after), to);
        expect(changed.equals(build(after, to))).toBe(true);
        expect(contentOf(changed, 0, changed.length)!.body.equals(body)).toBe(true);
      },
    ),
  );
});

test("damaged streams are refused, and break no invariant of the codec or the core", () => {
  const { refused, accepted } = fuzz(0, 3000);
  expect(refused).toBeGreaterThan(300);
  expect(accepted).toBeGreaterThan(300);
});
