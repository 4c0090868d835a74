/** What Warren's own work costs with many vhosts: a join, writes through `managementListen`, reads, and a drain. */

import { parseArgs } from "node:util";
import { callApi } from "../test/admin/management.ts";
import { ADMIN, cleanup, reservePort, runCli, startNodes, startWarren } from "../test/support/index.ts";

const WRITES = 9;
const FULL = { configure: ".*", write: ".*", read: ".*" };

const { values } = parseArgs({ options: { vhosts: { type: "string", default: "200" } } });
const count = Number(values.vhosts);
if (!(count >= 1 && count <= 5000)) {
  console.error("usage: npm run bench:vhosts -- [--vhosts 200]");
  process.exit(2);
}

async function msOf(work: () => Promise<unknown>) {
  const beganMs = performance.now();
  await work();
  return Math.round(performance.now() - beganMs);
}

async function medianMs(work: (round: number) => Promise<unknown>) {
  const all: number[] = [];
  for (let round = 0; round < WRITES; round++) all.push(await msOf(() => work(round)));
  return all.sort((a, b) => a - b)[WRITES >> 1];
}

try {
  const [old, fresh] = await startNodes(2);
  const vhosts = Array.from({ length: count }, (_, index) => `v${index}`);
  for (const vhost of vhosts) {
    await old.api("POST", "/definitions", {
      vhosts: [{ name: vhost }],
      permissions: [{ vhost, user: ADMIN.username, ...FULL }],
      queues: [{ vhost, name: "jobs", durable: true, arguments: {} }],
    });
    const message = { routing_key: "jobs", properties: {}, payload: "x", payload_encoding: "string" };
    await old.api("POST", `/exchanges/${vhost}/amq.default/publish`, message);
  }
  const managementListen = await reservePort();
  const warren = await startWarren({ nodes: [old], managementListen });
  const table: Record<string, { ms: number; directMs?: number }> = {};
  const join = async () => {
    warren.reload({ nodes: [old, fresh], managementListen });
    while ((await warren.untilState(fresh.name, "up").catch(() => undefined)) === undefined);
  };
  table["a node joins"] = { ms: await msOf(join) };

  const writes: Record<string, (name: string) => [string, object]> = {
    user: (name) => [`/users/${name}`, { password: name, tags: "" }],
    policy: (name) => [`/policies/v0/${name}`, { pattern: `^${name}$`, definition: { "max-length": 9 } }],
    queue: (name) => [`/queues/v0/${name}`, { durable: true }],
  };
  const fences = () => warren.logs.filter(({ msg }) => msg === "node is syncing").length;
  const fencesBefore = fences();
  for (const [kind, write] of Object.entries(writes)) {
    const put = async (name: string) => {
      const { status } = await callApi(managementListen, "PUT", ...write(name));
      if (status !== 201) throw new Error(`the write of a ${kind} got ${status}`);
    };
    table[`write a ${kind}`] = { ms: await medianMs((round) => put(`through${round}`)) };
  }
  const fenced = fences() - fencesBefore;
  for (const [kind, write] of Object.entries(writes))
    table[`write a ${kind}`].directMs = await medianMs((round) => old.api("PUT", ...write(`direct${round}`)));
  table["list the queues"] = {
    ms: await medianMs(() => callApi(managementListen, "GET", "/queues")),
    directMs: await medianMs(() => old.api("GET", "/queues")),
  };
  table["/metrics"] = { ms: await medianMs(async () => (await warren.get("/metrics")).text()) };
  table["warren status"] = { ms: await msOf(() => warren.status()) };

  const drain = async () => {
    const args = ["drain", old.name, "--move", "--admin", warren.adminUrl];
    const { code, stdout, stderr } = await runCli(args, { timeoutMs: 3_600_000 });
    if (code !== 0 || !stdout.includes(`${count} messages were moved`)) throw new Error(stdout + stderr);
  };
  table["drain --move"] = { ms: await msOf(drain) };
  console.log(`${count} vhosts with one message each. The writes took a node out ${fenced} times.`);
  console.table(table);
} finally {
  await cleanup();
}
