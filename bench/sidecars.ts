/**
 * What idle proxies cost, each with one idle consumer, before one broker. Linux only.
 * Arguments choose the rows, such as `sidecar:20 file:20`. WINDOW_S is the length of each measurement,
 * and BROKERS=3 puts a cluster in place of the broker, with its CPU summed.
 */

import { readdirSync, readFileSync } from "node:fs";
import { setTimeout as sleep } from "node:timers/promises";
import { connect } from "amqplib";
import { cleanup, nodeEntry, startCluster, startWarren, type Warren } from "../test/support/index.ts";
import { addSidecarLogin, sidecarPasswordFile, startSidecar } from "../test/support/sidecar.ts";

const ROWS =
  process.argv.length > 2 ? process.argv.slice(2) : ["sidecar:10", "sidecar:20", "sidecar:100", "file:20"];
/** It holds every regular chore but a sidecar's fresh login, which comes once in ten minutes. */
const WINDOW_MS = 1000 * Number(process.env.WINDOW_S ?? 60);
const SETTLE_MS = Math.min(WINDOW_MS, 30_000);

const median = (values: number[]) => values.toSorted((a, b) => a - b)[values.length >> 1];
const mean = (values: number[]) => values.reduce((sum, value) => sum + value) / values.length;

/** Over all threads, by the scheduler's own count: /proc/PID/stat counts only whole ticks. */
function cpuMs(pids: number[]) {
  const threads = pids.flatMap((pid) =>
    readdirSync(`/proc/${pid}/task`).map((id) => `/proc/${pid}/task/${id}`),
  );
  const times = threads.map((thread) => parseInt(readFileSync(`${thread}/schedstat`, "utf8")));
  return times.reduce((sum, ns) => sum + ns) / 1e6;
}

/** Each group of processes' share of one core, in percent. */
async function measure(groups: number[][]) {
  await sleep(SETTLE_MS);
  const [before, beganMs] = [groups.map(cpuMs), performance.now()];
  await sleep(WINDOW_MS);
  return groups.map((pids, index) => (100 * (cpuMs(pids) - before[index])) / (performance.now() - beganMs));
}

async function withConsumers<Result>(urls: string[], work: () => Promise<Result>) {
  const connections = [];
  let closed = 0;
  for (const [index, url] of urls.entries()) {
    const connection = await connect(`${url}?heartbeat=60`);
    connections.push(connection.on("close", () => closed++));
    const channel = await connection.createChannel();
    await channel.consume((await channel.assertQueue(`idle.${index}`)).queue, () => {});
  }
  const result = await work();
  if (closed > 0) throw new Error(`${closed} clients were closed`);
  for (const [index, connection] of connections.entries()) {
    await (await connection.createChannel()).deleteQueue(`idle.${index}`);
    await connection.close();
  }
  return result;
}

/** From the spawn to the first 200 from /readyz, asked every 10 ms. */
async function timeStart(proxy: Warren) {
  const beganMs = performance.now();
  await proxy.start("nothing");
  while (!(await proxy.get("/readyz").catch(() => undefined))?.ok) {
    if (!proxy.child.running || performance.now() - beganMs > 60_000) throw new Error(proxy.child.output);
    await sleep(10);
  }
  return (performance.now() - beganMs) / 1000;
}

async function run() {
  const brokers = await startCluster(Number(process.env.BROKERS ?? 1));
  const [broker] = brokers;
  const brokersPids = brokers.map(({ pid }) => pid);
  await addSidecarLogin(broker);
  if (!readFileSync(`/proc/${broker.pid}/maps`, "utf8").includes("beam.smp"))
    throw new Error("the broker's pid is not Erlang's");
  const starts: Record<string, () => Promise<Warren>> = {
    sidecar: () =>
      startSidecar(brokers, { args: ["--password-file", sidecarPasswordFile()], waitFor: "nothing" }),
    file: () => startWarren({ nodes: [nodeEntry(brokers)] }, { waitFor: "nothing" }),
  };
  console.log(`The broker alone: ${(await measure([brokersPids]))[0].toFixed(3)}% of a core`);
  const direct = new Map<number, number>();
  const table: Record<string, object> = {};
  for (const row of ROWS) {
    const [kind, count] = [row.split(":")[0], Number(row.split(":")[1])];
    if (!starts[kind] || !(count >= 1 && count <= 200))
      throw new Error("a row is sidecar:N or file:N, with N up to 200");
    if (!direct.has(count))
      direct.set(
        count,
        (await withConsumers(Array(count).fill(broker.url), () => measure([brokersPids])))[0],
      );
    const proxies: Warren[] = [];
    const startsS: number[] = [];
    const firstBytes: number[] = [];
    while (proxies.length < count) {
      // The first start only reserves its ports and writes its files.
      const proxy = await starts[kind]();
      await proxy.kill();
      startsS.push(await timeStart(proxy));
      firstBytes.push(proxy.rssBytes());
      proxies.push(proxy);
    }
    const [brokerCpu, ...cpus] = await withConsumers(
      proxies.map(({ url }) => url),
      () => measure([brokersPids, ...proxies.map(({ pid }) => [pid])]),
    );
    table[row] = {
      "resident MiB": +mean(proxies.map((proxy) => proxy.rssBytes() / 2 ** 20)).toFixed(1),
      "when just ready": +(mean(firstBytes) / 2 ** 20).toFixed(1),
      "its CPU %": +mean(cpus).toFixed(3),
      "broker CPU % for each": +((brokerCpu - direct.get(count)!) / count).toFixed(4),
      "start to ready s": +median(startsS).toFixed(2),
      "broker CPU %": +brokerCpu.toFixed(3),
      "with the clients direct": +direct.get(count)!.toFixed(3),
    };
    await Promise.all(proxies.map((proxy) => proxy.stop()));
  }
  console.table(table);
}

await run().finally(cleanup);
process.exit(0);
