import { writeFileSync } from "node:fs";
import { join } from "node:path";
import fc from "fast-check";
import { describe, expect, test } from "vitest";
import { loadConfig, parseConfig } from "../../src/config/config.ts";
import { UserError } from "../../src/support/errors.ts";
import { tempDir } from "../support/cleanup.ts";

const MiB = 1024 * 1024;
const node = { name: "a", url: "amqp://warren:hunter2@rabbit-a" };
const withUrl = (url: unknown, env = {}) => parseConfig({ nodes: [{ name: "a", url }] }, env).nodes[0];

function load(content: string | Buffer, env = {}) {
  const file = join(tempDir(), "warren.yaml");
  writeFileSync(file, content);
  return loadConfig(file, env);
}

async function refusal(attempt: () => unknown): Promise<string> {
  const error = await Promise.resolve()
    .then(attempt)
    .catch((error) => error);
  expect(error).toBeInstanceOf(UserError);
  expect(error.message).not.toMatch(/hunter2|\n/);
  return error.message;
}

test("one node is a whole config", () => {
  expect(parseConfig({ nodes: [node] })).toEqual({
    listen: { host: "127.0.0.1", port: 5672 },
    admin: { host: "127.0.0.1", port: 15680 },
    nodes: [
      {
        name: "a",
        addresses: [{ host: "rabbit-a", port: 5672, tls: false }],
        username: "warren",
        password: "hunter2",
        vhost: "/",
        management: ["http://rabbit-a:15672"],
      },
    ],
    spread: [],
    health: { downAfterMs: 2000, slowAfterMs: 200, holdForMs: 30_000 },
    loopbackUsers: ["guest"],
    balance: "off",
    duplicates: "suppress",
    limits: {
      clientBytes: 8 * MiB,
      processBytes: 512 * MiB,
      messageBytes: 128 * MiB,
      duplicateBytes: 32 * MiB,
      connections: 10_000,
    },
    workers: 1,
    shutdownTimeoutMs: 10_000,
    logLevel: "info",
  });
});

test("addresses, durations and sizes are read in their usual spellings", () => {
  expect(
    parseConfig({
      nodes: [node],
      listen: "[::1]:0",
      admin: 9000,
      health: { downAfter: "1.5s", holdFor: "2m" },
      limits: { clientBytes: "64KiB", processBytes: "1gb", messageBytes: 4096 },
      proxyProtocol: { from: ["10.0.0.0/8", "::1"] },
    }),
  ).toMatchObject({
    listen: { host: "::1", port: 0 },
    admin: { host: "127.0.0.1", port: 9000 },
    health: { downAfterMs: 1500, slowAfterMs: 200, holdForMs: 120_000 },
    limits: { clientBytes: 65_536, processBytes: 1024 * MiB, messageBytes: 4096 },
    proxyProtocol: { from: ["10.0.0.0/8", "::1"] },
  });
});

test("a cluster's URLs share a login, and an amqps node's management API defaults to HTTPS", () => {
  expect(withUrl(["amqp://u:p%40@one:5673/a%2Fb", "amqps://[::1]"])).toEqual({
    name: "a",
    addresses: [
      { host: "one", port: 5673, tls: false },
      { host: "::1", port: 5671, tls: true },
    ],
    username: "u",
    password: "p@",
    vhost: "a/b",
    management: ["http://one:15672", "https://[::1]:15671"],
  });
});

describe("an error names the key and what it takes, and no secret", () => {
  test.each([
    [{ nodes: undefined }, "nodes is missing: it takes a list of one or more nodes"],
    [{ nodes: [] }, "nodes takes a list of one or more nodes"],
    [{ lisen: 1 }, "unknown key lisen: the config takes the keys listen, admin,"],
    [{ nodes: [{ ...node, password: "hunter2" }] }, "unknown key nodes[0].password: nodes[0] takes the keys"],
    [{ nodes: [node.url] }, "nodes[0] takes the keys name, url, passwordFile, management"],
    [{ nodes: [{ url: node.url }] }, "nodes[0].name is missing"],
    [{ nodes: [{ ...node, name: node.url }] }, "nodes[0].name takes up to 64 letters"],
    [{ nodes: [node, node] }, "nodes[1].name takes a name of its own"],
    [{ nodes: [node, { ...node, name: "b" }] }, "nodes[1].url takes an address of its own"],
    [{ nodes: [{ ...node, url: "http://u:hunter2@a" }] }, "nodes[0].url takes amqp[s]://"],
    [{ nodes: [{ ...node, url: [node.url, "hunter2"] }] }, "nodes[0].url[1] takes amqp[s]://"],
    [
      { nodes: [{ ...node, url: [node.url, "amqp://u:p@b"] }] },
      "nodes[0].url takes URLs that share one login",
    ],
    [{ nodes: [{ ...node, management: "http://u:hunter2@a" }] }, "nodes[0].management takes http[s]://"],
    [{ listen: "localhost" }, "listen takes HOST:PORT"],
    [{ listen: "a:65536" }, "listen takes HOST:PORT"],
    [{ adminToken: "hunter2" }, "adminToken takes text of at least 16 characters"],
    [{ health: { downAfter: 2 } }, "health.downAfter takes a duration with its unit"],
    [{ health: { holdFor: "0s" } }, "health.holdFor takes a duration"],
    [{ shutdownTimeout: "25d" }, "shutdownTimeout takes a duration"],
    [{ limits: { clientBytes: 8 } }, "limits.clientBytes takes a size of at least 1K"],
    [{ limits: { connections: 0 } }, "limits.connections takes a whole number above 0"],
    [{ spread: [{ by: "key" }] }, "spread[0].by takes one of message, routing-key, vhost"],
    [{ proxyProtocol: { from: ["10.0.0.0/33"] } }, "proxyProtocol.from[0] takes addresses or networks"],
    [{ listen: "${UNSET}" }, "listen uses the environment variable UNSET, which is not set"],
    [{ adminToken: "${A:-hunter2}" }, "adminToken has a ${ that is not ${NAME}"],
  ])("%j", async (change, message) => {
    expect(await refusal(() => parseConfig({ nodes: [node], ...change }, {}))).toContain(message);
  });

  test.each(["hunter2/x", "12/hunter2", "12#hunter2", "12?hunter2", "hunter2%zz", "a@b/hunter2"])(
    "the unescaped password %s is refused, with how to write it",
    async (password) => {
      expect(await refusal(() => withUrl(`amqp://u:${password}@h`))).toContain("percent-encode");
    },
  );

  test.each([
    ["nodes:\n\t- name: hunter2", "line 2 is not valid YAML: indent with spaces"],
    ["adminToken: a\nadminToken: hunter2", "line 2 is not valid YAML: a key is given twice"],
    ["adminToken: !hunter2 x", "line 1 is not valid YAML"],
    ["adminToken: *hunter2", "quote any value that starts with *"],
    ["nodes: [{ name: a, url: amqp://u:${P}@hunter2 }]", "quote any value"],
    ["nodes: &self [*self]", "nodes[0] takes the keys"],
    ["", "nodes is missing"],
  ])("the file %j", async (text, message) => {
    const said = await refusal(() => load(text));
    expect(said).toContain("warren.yaml: ");
    expect(said).toContain(message);
  });

  test("a missing file", async () => {
    expect(await refusal(() => loadConfig("/no/warren.yaml"))).toBe("/no/warren.yaml: there is no such file");
  });
});

describe("${VAR}", () => {
  test("carries any user name and password into a URL unchanged", () => {
    const awkward = fc.string({ unit: fc.constantFrom(...Array.from("@/#?%:${} \\'\"é😀a2")), minLength: 1 });
    fc.assert(
      fc.property(awkward, awkward, (U, P) => {
        expect(withUrl("amqp://${U}:${P}@${H}/v", { U, P, H: "h:1" })).toMatchObject({
          username: U,
          password: P,
          addresses: [{ host: "h", port: 1 }],
          vhost: "v",
        });
      }),
      { seed: 1 },
    );
  });

  test("can be a whole URL, a whole login or a number", () => {
    expect(withUrl("${URL}", { URL: "amqp://u:a%40b@h" }).password).toBe("a@b");
    expect(withUrl("amqp://${LOGIN}@h", { LOGIN: "u:a:/b" })).toMatchObject({
      username: "u",
      password: "a:/b",
    });
    expect(
      parseConfig({ nodes: [node], limits: { connections: "${N}" } }, { N: "7" }).limits.connections,
    ).toBe(7);
  });

  test("is never read as YAML, ignored in comments, and escaped by $${", async () => {
    const text = `# \${UNSET}\nnodes: [${JSON.stringify(node)}]\nloopbackUsers:\n  - \${A}\n  - $\${A}\n`;
    expect((await load(text, { A: "x\nlisten: 1" })).loopbackUsers).toEqual(["x\nlisten: 1", "${A}"]);
  });
});

describe("a file reads the same when saved", () => {
  const text = `listen: 5673\nnodes:\n  - name: a\n    url: ${node.url}\n`;
  test.each([
    ["with a BOM", `\uFEFF${text}`],
    ["with CRLF", text.replaceAll("\n", "\r\n")],
    ["with CR", text.replaceAll("\n", "\r")],
    ["with comments and blank lines", `---\n${text.replaceAll("\n", "  # note\n\n")}`],
    ["with no last newline", text.trimEnd()],
    ["with sections whose keys are commented out", `${text}health:\n  # holdFor: 1s\nspread:\n`],
    ["as UTF-16", Buffer.from(`\uFEFF${text}`, "utf16le")],
    ["as big-endian UTF-16", Buffer.from(`\uFEFF${text}`, "utf16le").swap16()],
  ])("%s", async (_, content) => {
    expect(await load(content)).toEqual(parseConfig({ listen: 5673, nodes: [node] }));
  });
});
