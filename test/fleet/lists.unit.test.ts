import { expect, test } from "vitest";
import { passiveDeclare } from "../../src/amqp/passive.ts";
import { Catalog } from "../../src/core/publish/catalog.ts";
import { parseList } from "../../src/fleet/definitions/reader.ts";
import { SYSTEM } from "../../src/fleet/rabbit/system.ts";

async function parse(text: string) {
  let longest = 0;
  const parser = {
    parse: (slice: string) => ((longest = Math.max(longest, slice.length)), JSON.parse(slice)),
  };
  return { text: JSON.stringify(await parseList(SYSTEM.clock, parser, text)), longest };
}

const list = (row: (index: number) => object) =>
  JSON.stringify(Array.from({ length: 30_000 }, (_, index) => row(index)));

test("a long list is parsed a slice at a time", async () => {
  const text = list((index) => ({ name: `queue ${index}`.padEnd(80), arguments: {} }));
  const parsed = await parse(text);
  expect(parsed.text === text).toBe(true);
  expect(parsed.longest).toBeLessThan(text.length / 5);
});

test.each([
  ["a name", (index: number) => ({ name: `${index}},{"},{}]`.repeat(3) })],
  ["an argument", (index: number) => ({ index, arguments: { list: [{ a: [{}, {}] }, {}, {}] } })],
])("what looks like the end of a row in %s is not taken for one", async (_, row) => {
  const text = list(row);
  expect((await parse(text)).text === text).toBe(true);
});

test("a long list that is cut short is refused", async () => {
  await expect(parse(list((index) => ({ name: `queue ${index}` })).slice(0, -1))).rejects.toThrow(
    SyntaxError,
  );
});

test("a large topology is indexed over several ticks, and the last one answers until then", () => {
  const catalog = new Catalog({ nodes: [], home: undefined });
  const topology = (prefix: string) => {
    const queues = Array.from({ length: 9000 }, (_, index) => ({
      vhost: "/",
      name: prefix + index,
      arguments: {},
    }));
    return { queues, exchanges: [], bindings: [], policies: [], operatorPolicies: [] };
  };
  const known = () => ["old8999", "new0", "declared"].filter((name) => catalog.queue("/", name));
  catalog.replace(topology("old"), 0);
  catalog.replace(topology("new"), 1);
  catalog.declared("/", { ...passiveDeclare("declared"), passive: false }, 2);
  expect(known()).toEqual(["old8999", "declared"]);
  for (let ticks = 0; ticks < 4; ticks++) catalog.tick();
  expect(known()).toEqual(["new0", "declared"]);
});
