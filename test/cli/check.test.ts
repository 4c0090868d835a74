import { writeFileSync } from "node:fs";
import { join } from "node:path";
import { beforeAll, expect, test } from "vitest";
import { stringify } from "yaml";
import { checkConfig } from "../../src/check/check.ts";
import { DAY_MS, makeCa } from "../certs/pki.ts";
import {
  nodeEntry,
  type Rabbit,
  reservePort,
  runCli,
  startNodes,
  startWarren,
  tempDir,
} from "../support/index.ts";

let a: Rabbit;
let b: Rabbit;
beforeAll(async () => {
  [a, b] = await startNodes(2);
});

function fileOf(config: object | string) {
  const file = join(tempDir(), "warren.yaml");
  writeFileSync(file, typeof config === "string" ? config : stringify(config));
  return file;
}

/** What is wrong with that entry, beside a sound one. */
async function problemsOf(entry: object) {
  const findings = await checkConfig(fileOf({ nodes: [nodeEntry(a), entry] }), false);
  const problems = findings.filter(({ level }) => level === "problem");
  expect(new Set(problems.map(({ subject }) => subject))).toEqual(new Set(["node b"]));
  expect(JSON.stringify(findings)).not.toMatch(/warren-secret|hunter2/);
  return problems.map(({ message }) => message).join("\n");
}

async function check(config: object | string, { args = [] as string[], env = {} } = {}) {
  const file = fileOf(config);
  const { code, stdout, stderr } = await runCli(["check", "--config", file, ...args], { env });
  expect(stdout + stderr).not.toMatch(/warren-secret|hunter2|\n +at /);
  /** What it printed under one heading. */
  const about = (subject: string) => new RegExp(`^${subject}\\n(?: .*\\n)+`, "m").exec(stdout)?.[0];
  return { code, stdout, stderr, about };
}

test("a sound fleet passes, and is left as it was", async () => {
  const { code, stdout, about } = await check({ nodes: [a, b].map((node) => nodeEntry(node)) });
  expect(about("node a")).toMatch(/is RabbitMQ \d[^]*administrator[^]*full permissions[^]*the home/);
  expect(stdout).toContain("no problems");
  expect(code).toBe(0);
  await expect(a.api("GET", "/global-parameters/warren")).rejects.toThrow("404");
});

test("each mistake in a node's entry is named, with its mend", async () => {
  await b.api("PUT", "/users/plain", { password: "hunter2", tags: "monitoring" });
  const as = (login: string) => `amqp://${login}@127.0.0.1:${b.port}`;
  const nowhere = `127.0.0.1:${await reservePort()}`;
  const mistakes = [
    [{ url: `amqp://${nowhere}` }, /refuses connections: start RabbitMQ/],
    [{ url: b.managementUrl.replace("http", "amqp") }, /does not complete an AMQP handshake/],
    [{ url: b.url.replace("amqp", "amqps") }, /does not speak TLS/],
    [{ url: as("warren:hunter2") }, /refused the login of user "warren": check the user and password/],
    [{ url: `${b.url}/absent` }, /on vhost "absent": check that the vhost exists/],
    [{ url: as("plain:hunter2") }, /set_permissions -p \/ plain[^]*set_user_tags plain administrator/],
    [{ management: `http://${nowhere}` }, /does not answer.*rabbitmq-plugins enable/],
    [{ management: `${b.managementUrl}/wrong` }, /is not RabbitMQ's management API/],
    [{ management: a.managementUrl }, /make both name the same broker/],
  ] as const;
  for (const [change, advice] of mistakes) {
    expect(await problemsOf({ ...nodeEntry(b), ...change })).toMatch(advice);
  }
  await b.api("DELETE", "/users/plain");

  const twin = { ...nodeEntry(a, "b"), url: a.url.replace("127.0.0.1", "localhost") };
  expect(await problemsOf(twin)).toContain("same broker or cluster as node a");
});

test("a file with a BOM, CRLF and comments logs in with a password that has @ / and #", async () => {
  const PASSWORD = "hunter2@/#?%";
  await a.api("PUT", "/users/awkward", { password: PASSWORD, tags: "administrator" });
  await a.api("PUT", "/permissions/%2F/awkward", { configure: "", write: ".*", read: ".*" });
  const file = (url: string) =>
    `\uFEFF# ours\r\nnodes:\r\n\r\n  - name: a # first\r\n    url: ${url}\r\n    management: ${a.managementUrl}\r\n`;
  const alone = await check(file(`amqp://awkward:\${PASSWORD}@127.0.0.1:${a.port}`), { env: { PASSWORD } });
  expect(alone.about("node a")).toMatch(
    /lets "awkward" in[^]*WARN.*lacks permissions.*\n.*set_permissions -p \/ awkward/,
  );
  expect(alone.about("node a")).toMatch(
    /may not declare queues, so proxies cannot meet on it[^]*without peers/,
  );
  expect(alone.code).toBe(0);

  const whole = await check(file("${URL}"), {
    env: { URL: `amqp://awkward:${PASSWORD}@127.0.0.1:${a.port}` },
  });
  expect(whole.stderr).toMatch(/^error: .*percent-encode any @ \/ # \? % in the password.*\n$/);
  expect(whole.code).toBe(1);
  await a.api("DELETE", "/users/awkward");
});

test("--offline tries no node, and finds what is wrong with the config's own files", async () => {
  const config = {
    nodes: [{ name: "a", url: `amqp://127.0.0.1:${await reservePort()}` }],
    admin: "0.0.0.0:1",
  };
  const { code, stdout } = await check(
    { ...config, tls: { cert: "no.pem", key: "no.key" } },
    { args: ["--offline", "--json"] },
  );
  expect(JSON.parse(stdout)).toMatchObject([
    { subject: "config", level: "ok" },
    { level: "warning", message: expect.stringContaining("set adminToken") },
    { level: "problem", message: expect.stringMatching(/no\.(pem|key): there is no such file/) },
  ]);
  expect(code).toBe(1);
});

test("an expired certificate fails only if the proxy would not renew it", async () => {
  const ca = await makeCa();
  const { files } = await ca.issueServer({ ageMs: 2 * DAY_MS });
  const verdict = async (more: object) =>
    (await checkConfig(fileOf({ nodes: [nodeEntry(a)], tls: { listen: 5671, ...files, ...more } }), true)).at(
      -1,
    );
  const message = expect.stringContaining("expired at");
  expect(await verdict({})).toMatchObject({ level: "problem", message });
  expect(await verdict({ renew: { caDir: ca.dir } })).toMatchObject({ level: "warning", message });
});

test("it foresees a start that needs an operator, and shows drift in a fleet that has started", async () => {
  const config = { nodes: [a, b].map((node) => nodeEntry(node)) };
  await a.api("PUT", "/queues/%2F/ours", { durable: true });
  await b.api("PUT", "/queues/%2F/theirs", { durable: true });
  const apart = await check(config);
  expect(apart.about("node b")).toMatch(/FAIL.*warren promote NODE.*\n.*theirs/);
  expect(apart.code).toBe(1);

  await b.api("DELETE", "/queues/%2F/theirs");
  const warren = await startWarren(config);
  // The record on the nodes says a moment later than the proxy that b has joined.
  await expect.poll(async () => (await check(config)).about("node b")).not.toContain("joining");
  await warren.stop();
  expect((await check(config)).stdout).toContain("Found no problems and no warnings.");

  await b.api("DELETE", "/queues/%2F/ours");
  await b.api("PUT", `/queues/%2F/${encodeURIComponent("stray\x1b[2J")}`, { durable: true });
  const drifted = await check(config);
  expect(drifted.about("node a")).toContain("it is the home");
  expect(drifted.about("node b")).toMatch(
    /WARN.*differs from the home.*\n.*ours.*is missing\n.*stray.*is not on the home/,
  );
  expect(drifted.stdout).not.toContain("\x1b");
});
