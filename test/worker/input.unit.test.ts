import fc from "fast-check";
import { expect, test } from "vitest";
import { entries } from "../../src/cli/input.ts";

async function read(input: string | Buffer, isLiteral = false) {
  const found: [number, string][] = [];
  const chunks = (async function* () {
    yield Buffer.from(input);
  })();
  for await (const { line, text } of entries(chunks, isLiteral)) found.push([line, text]);
  return found;
}

test("a stream of JSON values reads the same however it is indented or saved", async () => {
  const values = fc.array(fc.jsonValue({ maxDepth: 3 }));
  const indents = fc.constantFrom<string | number>(0, 2, "\t");
  await fc.assert(
    fc.asyncProperty(values, indents, fc.constantFrom("\n", "\r\n", "\r"), async (all, indent, eol) => {
      const texts = all.map((value) => JSON.stringify(value, null, indent));
      const found = await read(`\uFEFF${texts.join("\n\n").replaceAll("\n", eol)}`);
      expect(found.map(([, text]) => text)).toEqual(texts);
    }),
    { seed: 6, numRuns: 300 },
  );
});

test("text with brackets stays lines, and each entry knows where it starts", async () => {
  expect(await read('[info] a {\n[two\n{"a"\n: 1\n\n, "b": "]"}\n{braces} [\n')).toEqual([
    [1, "[info] a {"],
    [2, "[two"],
    [3, '{"a"\n: 1\n\n, "b": "]"}'],
    [7, "{braces} ["],
  ]);
  expect(await read("{\n\r}", true)).toHaveLength(2);
});

test.for([
  ["is cut short", '{\n  "a": 1,\n'],
  ["has a comma too many", "[\n  1,\n]\n"],
  ["has a comment", '{ // order\n  "a": 1\n}\n'],
  ["has text after its end", "{\n} and more\n"],
])("JSON that spans lines and %s is refused at its first line", async ([, text]) => {
  await expect(read(`ok\n${text}`)).rejects.toMatchObject({
    line: 2,
    message: expect.stringMatching(/not JSON.*--lines/s),
  });
});

test("a cut line of an endless stream is refused without waiting for the rest", async () => {
  const endless = (async function* () {
    yield Buffer.from('{"a": "cu\n{"a": 2}\n');
    await new Promise(() => {});
  })();
  await expect(entries(endless, false).next()).rejects.toMatchObject({ line: 1 });
});
