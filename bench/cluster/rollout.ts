/** Rolling restarts with `warren drain --broker`, under applications with temporary queues behind two proxies and behind HAProxy. */

import { createInterface } from "node:readline";
import { fileURLToPath } from "node:url";
import { Child } from "../../src/dev/child.ts";
import { Applications } from "../../test/cluster/applications.ts";
import { untilAllUsed } from "../../test/cluster/support.ts";
import {
  freshVhost,
  nodeEntry,
  onCleanup,
  type Rabbit,
  runCli,
  startWarren,
  until,
  type Warren,
} from "../../test/support/index.ts";
import { untilWhole } from "../../test/support/quorum.ts";

const LONGEST_PAUSE_MS = 1000;

/** A worker with events and remote control, and a caller that also watches the events. */
async function startCelery(workerUrl: string, callerUrl: string) {
  const counts = { closes: 0, failedCalls: 0, missed: 0, reordered: 0, pauseMs: 0 };
  const [answered, events] = [[] as number[], new Set<number>()];
  let [answeredAt, newest] = [NaN, -1];
  const onLine = (line: string) => {
    const [word, number] = [line.split(" ")[0], Number(line.split(" ")[1])];
    if (word === "closed") counts.closes++;
    if (word === "failed") counts.failedCalls++;
    if (word === "event" && !events.has(number) && number < newest) counts.reordered++;
    if (word === "event") newest = Math.max(newest, (events.add(number), number));
    if (word !== "answered") return;
    counts.pauseMs = Math.max(counts.pauseMs, Math.round(performance.now() - answeredAt) || 0);
    answeredAt = performance.now();
    answered.push(number);
  };
  const start = (url: string, ...args: string[]) => {
    const options = {
      cwd: fileURLToPath(new URL(".", import.meta.url)),
      env: { ...process.env, AMQP_URL: url },
      onLine,
    };
    const child = new Child(["/usr/bin/python3", "-B", "-u", ...args], options);
    onCleanup(() => child.kill());
    return child;
  };
  const options = ["--pool", "solo", "--task-events", "--loglevel", "warning"];
  const worker = start(workerUrl, "-m", "celery", "--quiet", "--app", "celery_rollout", "worker", ...options);
  createInterface({ input: worker.process.stderr }).on("line", (line) => {
    if (line.includes("Connection to broker lost")) counts.closes++;
  });
  const caller = start(callerUrl, "celery_rollout.py");
  await until(() => answered.length > 10);
  counts.pauseMs = 0;
  return async () => {
    const expected = [...answered];
    await until(() => answered.length > expected.length + 5, { timeoutMs: 20_000 }).catch(
      () => counts.failedCalls++,
    );
    await Promise.all([worker.kill(), caller.kill()]);
    return { ...counts, missed: expected.filter((number) => !events.has(number)).length };
  };
}

/** Resolves to whether Warren's clients noticed nothing. */
export async function rollOut(brokers: Rabbit[], first: Warren, balancerUrl: string, rounds: number) {
  const proxies = [first, await startWarren({ nodes: [nodeEntry(brokers, "cluster")] })];
  const sides = [];
  for (const [name, bases] of Object.entries({
    Warren: proxies.map(({ url }) => url),
    HAProxy: [balancerUrl],
  })) {
    const vhost = await freshVhost(brokers[0]);
    const urls = bases.map((base) => `${base}/${vhost}`);
    sides.push({ name, urls, finishCelery: await startCelery(urls[0], urls.at(-1)!) });
  }
  const running = [];
  for (const { urls } of sides) running.push(await new Applications(urls).start(3));
  const pauses: Record<string, Record<string, number>> = {};
  const step = async (name: string, work: () => Promise<unknown>) => {
    await work();
    const row = (pauses[name] ??= {});
    for (const [index, { name: side }] of sides.entries())
      row[side] = Math.max(row[side] ?? 0, running[index].takeLongestPauseMs());
  };
  for (let round = 0; round < rounds; round++) {
    for (const [index, broker] of brokers.entries()) {
      await step("a broker rejoins", async () => {
        await untilWhole(brokers, ["calls", "celery"]);
        for (const proxy of proxies) await untilAllUsed(proxy);
      });
      await step("warren drain", async () => {
        const admin = String(proxies[(round + index) % 2].adminPort);
        const args = ["drain", "cluster", "--broker", `127.0.0.1:${broker.port}`, "--admin", admin];
        const { stdout, stderr } = await runCli(args);
        // The queues of HAProxy's clients are none of its business.
        process.stderr.write(stdout.replaceAll(/.*no client of Warren uses it\n/g, "") + stderr);
      });
      // What `rabbitmq-upgrade drain` does.
      await step("its leaders move", () => broker.ctl("eval", "rabbit_maintenance:drain()."));
      await step("it stops", () => broker.stop());
      await step("it starts", () => broker.start());
    }
  }
  console.log("The longest pause of RPC and fanout in ms, by the step in which it ended:");
  console.table(pauses);
  const table: Record<string, Record<string, number>> = {};
  for (const [index, { name, finishCelery }] of sides.entries()) {
    table[`${name}, Celery`] = await finishCelery();
    table[`${name}, RPC and fanout`] = {
      ...(await running[index].finish()),
      pauseMs: Math.max(...Object.values(running[index].pausesMs)),
    };
    console.log(`${name}: ${running[index].calls} calls; longest pauses in ms`, running[index].pausesMs);
  }
  console.table(table);
  return Object.entries(table).every(
    ([name, { pauseMs, ...counts }]) =>
      !name.startsWith("Warren") ||
      (pauseMs <= LONGEST_PAUSE_MS && Object.values(counts).every((count) => count === 0)),
  );
}
