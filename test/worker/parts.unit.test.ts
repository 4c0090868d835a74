import fc from "fast-check";
import { pino } from "pino";
import { expect, test } from "vitest";
import { inheritEnvironment } from "../../src/worker/environment.ts";
import { FrameReader } from "../../src/worker/multilang/frames.ts";
import { portable, rawMember, tupleMembers } from "../../src/worker/multilang/tuples.ts";
import { OutputLog } from "../../src/worker/output.ts";

const SEEDED = { seed: 6, numRuns: 300 };
const json = fc.jsonValue({ stringUnit: "binary", maxDepth: 3 });
const objects = fc.dictionary(fc.oneof(fc.string(), fc.constant("tuple")), json);
const indents = fc.constantFrom(0, 2);

function inPieces(bytes: Buffer, sizes: number[], write: (piece: Buffer) => void) {
  for (let at = 0, turn = 0; at < bytes.length; turn++) {
    // The worker reuses the buffer that it reads into.
    const piece = Buffer.from(bytes.subarray(at, (at += sizes[turn % sizes.length])));
    write(piece);
    piece.fill(0);
  }
}

test("frames read the same however they are cut, indented or spaced", () => {
  const sizes = fc.array(fc.integer({ min: 1, max: 40 }), { minLength: 1 });
  const gaps = fc.constantFrom("", "\n", "\uFEFF");
  fc.assert(
    fc.property(
      fc.array(objects),
      sizes,
      indents,
      fc.constantFrom("\n", "\r\n"),
      gaps,
      (frames, cuts, indent, eol, gap) => {
        const text = frames.map((frame) => `${gap}${JSON.stringify(frame, null, indent)}\nend\n`).join("");
        const reader = new FrameReader(2 ** 20);
        const read: unknown[] = [];
        inPieces(Buffer.from(text.replaceAll("\n", eol)), cuts, (piece) => {
          reader.push(piece, ({ fields }) => read.push(fields));
        });
        expect(JSON.stringify(read)).toBe(JSON.stringify(frames));
        expect(reader.midFrame).toBe(false);
      },
    ),
    SEEDED,
  );
});

test("frames after a large one are read, and those before a fault are delivered", () => {
  const frames = [{ a: "x".repeat(500_000) }, { b: "y".repeat(200_000) }, { c: 1 }];
  const text = `${frames.map((frame) => `${JSON.stringify(frame)}\nend\n`).join("")}oops\n`;
  const reader = new FrameReader(2 ** 20);
  const read: unknown[] = [];
  const push = (piece: Buffer) => reader.push(piece, ({ fields }) => read.push(fields));
  expect(() => inPieces(Buffer.from(text), [65_536], push)).toThrow('printed "oops"');
  expect(read).toEqual(frames);
});

test("a member's text is its value, and stays so as one line of ASCII", () => {
  fc.assert(
    fc.property(objects, indents, (object, indent) => {
      const text = JSON.stringify(object, null, indent);
      for (const [name, value] of Object.entries(JSON.parse(text))) {
        const line = portable(rawMember(text, name)!);
        expect(line).toMatch(/^[ -\x7f]+$/);
        expect(JSON.parse(line)).toEqual(value);
      }
      expect(rawMember(text, "a name that no member has")).toBeUndefined();
    }),
    SEEDED,
  );
});

test("a message cannot pass for a heartbeat, add members, or be read in a later format", () => {
  const members = (body: string, headers: object) =>
    tupleMembers({ queue: "q", raw: Buffer.from(body), headers, properties: {} } as never, 1024);
  const tuple = { "x-multilang-tuple": 1 };
  expect(members("[]", { ...tuple, "x-multilang-stream": "__heartbeat", "x-multilang-task": -1 })).toBe(
    '"comp":"q","stream":"default","task":0,"tuple":[]',
  );
  expect(() => members('[],"id":"1"', tuple)).toThrow("marked as JSON and is not");
  expect(() => members("[]", { "x-multilang-tuple": 2 })).toThrow("this worker reads 1");
});

test("output becomes whole lines, cut in length and in number, and its end is kept", () => {
  const lines: Record<string, any>[] = [];
  const output = new OutputLog(pino({}, { write: (line) => lines.push(JSON.parse(line)) }), {});
  inPieces(Buffer.from(`café\r\n\n${"x".repeat(10_000)}\nnext\n`), [4, 1000], (piece) => output.write(piece));
  output.write(Buffer.from(`${"flood\n".repeat(50_000)}the end`));
  output.end();
  expect(lines.slice(0, 3).map(({ msg }) => msg)).toEqual(["café", "x".repeat(4096), "next"]);
  expect(lines.length).toBeLessThan(1010);
  expect(lines.at(-1)!.skippedBytes).toBeGreaterThan(290_000);
  expect(output.tail).toMatch(/^[flod\n]{4089}the end$/);
});

test("handlers inherit no variable that holds a password, however it is written", () => {
  const own = {
    WARREN_REDIS: "redis://cache",
    AMQP_URL: "amqp://guest:guest@rabbit",
    ENCODED: "redis://:p%40ssword1@cache",
    DECODED: '{"password":"p@ssword1"}',
    USER: "guest",
    GREETING: "be our guest",
  };
  expect(inheritEnvironment(own, { urls: [own.AMQP_URL, own.ENCODED], passwords: [] })).toEqual({
    env: { USER: "guest", GREETING: "be our guest" },
    withheld: ["AMQP_URL", "ENCODED", "DECODED"],
  });
});
