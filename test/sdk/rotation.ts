/** Two consumers under steady traffic, while the Redis master is killed, frozen and failed over by hand. */

import { setTimeout as sleep } from "node:timers/promises";
import { Redis } from "ioredis";
import type { RedisServer } from "../../src/dev/redis.ts";
import type { SentinelGroup } from "../../src/dev/redis-sentinel.ts";
import { until } from "../support/index.ts";
import { freshName, inspector, open } from "./support.ts";

const FAULTS = ["kill", "freeze", "manual"] as const;
const SEND_INTERVAL_MS = 20;
/** Two ids in three are sent again this many messages later, so that there is something to suppress. */
const DUPLICATE_LAG = 10;

export interface Round {
  fault: (typeof FAULTS)[number];
  /** From the fault to the first Sentinel's `+switch-master`. */
  switchMs: number;
  /** From then until both consumers have begun a message that the new master records as done. */
  resumeMs: number;
  repeats: number;
}

export interface RotationOptions {
  url: string;
  group: SentinelGroup;
  password?: string;
  rounds: number;
  /** Demotes the old master once handling has resumed. Sentinel leaves it a master for ten seconds. */
  quick?: boolean;
  onRound?: (round: Round) => void;
}

function client({ host, port }: RedisServer, password?: string) {
  return new Redis({ host, port, password, disconnectTimeout: 0 }).on("error", () => {});
}

export async function rotate({ url, group, password, rounds, quick, onRound }: RotationOptions) {
  const queue = freshName();
  const redis = { sentinels: group.addresses, name: group.name, password };
  // Remembering one id in memory leaves all the suppressing to Redis.
  const consumers = [0, 1].map(() => ({ started: [] as { id: string; atMs: number }[] }));
  const runs = new Map<string, number>();
  const clients = [];
  for (const { started } of consumers) {
    const opened = await open({ url, dedup: { redis, lease: "5s", maxIds: 1 } });
    clients.push(opened);
    const handle = async ({ messageId: id = "" }: { messageId?: string }) => {
      started.push({ id, atMs: performance.now() });
      await sleep(5);
      runs.set(id, (runs.get(id) ?? 0) + 1);
    };
    await opened.mq.consumeMessage(queue, handle, { concurrency: 4 });
  }
  const repeats = () => [...runs.values()].reduce((sum, count) => sum + count - 1, 0);

  const switches: { port: number; atMs: number }[] = [];
  const watchers = group.sentinels.map((sentinel) => client(sentinel));
  const { mq } = await open({ url });
  const sends: Promise<unknown>[] = [];
  let sent = 0;
  const traffic = setInterval(() => {
    sends.push(mq.sendMessage(queue, "", { messageId: `m${sent}` }));
    // In strict alternation, the broker would deal one consumer nothing but duplicates.
    if (sent >= DUPLICATE_LAG && sent % 3 !== 0)
      sends.push(mq.sendMessage(queue, "", { messageId: `m${sent - DUPLICATE_LAG}` }));
    sent++;
  }, SEND_INTERVAL_MS);

  async function resumedAtMs(master: RedisServer, sinceMs: number) {
    const reader = client(master, password);
    const firstRecorded = async ({ started }: (typeof consumers)[number]) => {
      for (const { id, atMs } of started.filter((run) => run.atMs >= sinceMs)) {
        const [key] = await reader.keys(`warren:v2:*:%2F:${queue}:${id}:*`);
        const isDone = key !== undefined && (await reader.get(key)) === "done";
        // If it ran twice, the record may be the other consumer's.
        if (isDone && runs.get(id) === 1) return atMs;
      }
      return undefined;
    };
    const times = consumers.map((consumer) =>
      until(() => firstRecorded(consumer), { intervalMs: 100, what: "a consumer writes to the new master" }),
    );
    return Math.max(...(await Promise.all(times).finally(() => reader.disconnect())));
  }

  const report: Round[] = [];
  try {
    for (const watcher of watchers) {
      watcher.on("message", (_, text) =>
        switches.push({ port: Number(text.split(" ")[4]), atMs: performance.now() }),
      );
      await watcher.subscribe("+switch-master");
    }
    for (let index = 0; index < rounds; index++) {
      const old = await group.settled();
      const fault = FAULTS[index % FAULTS.length];
      const repeatsBefore = repeats();
      switches.length = 0;
      if (fault === "kill") await old.kill();
      if (fault === "freeze") old.freeze();
      if (fault === "manual") {
        await until(
          async () => (await group.sentinels[index % 2].cli("sentinel", "failover", group.name)) === "OK",
        );
      }
      const faultMs = performance.now();
      const switched = await until(() => switches.find(({ port }) => port !== old.port));
      const master = group.servers.find(({ port }) => port === switched.port)!;
      // It comes back as a master, which takes writes and later discards them.
      old.thaw();
      await old.start();
      const resumeMs = (await resumedAtMs(master, switched.atMs)) - switched.atMs;
      if (quick) await old.cli("replicaof", master.host, String(master.port));
      await group.settled();
      const round = {
        fault,
        switchMs: switched.atMs - faultMs,
        resumeMs,
        repeats: repeats() - repeatsBefore,
      };
      report.push(round);
      onRound?.(round);
    }
  } catch (cause) {
    // Whether a consumer or Sentinel itself is stuck shows only in their own accounts.
    const accounts = [
      ...clients.map(({ mq, statuses }, index) => {
        const idleMs = Math.round(performance.now() - (consumers[index].started.at(-1)?.atMs ?? 0));
        const events = statuses
          .slice(-6)
          .map((status) => ("error" in status ? status.error.message : status.type));
        return `consumer ${index}: connected ${mq.connected}, idle for ${idleMs} ms; ${events.join("; ")}`;
      }),
      ...group.sentinels.map(({ output }) => output.split("\n").slice(-15).join("\n")),
    ];
    throw new Error(accounts.join("\n\n"), { cause });
  } finally {
    clearInterval(traffic);
    for (const watcher of watchers) watcher.disconnect();
  }

  await Promise.all(sends);
  const total = (type: "handled" | "duplicate") => clients.reduce((sum, { count }) => sum + count(type), 0);
  await until(() => total("handled") + total("duplicate") >= sends.length, {
    what: "every delivery is acked",
  });
  await Promise.all(clients.map((opened) => opened.mq.close()));
  const broker = await inspector(url);
  return {
    rounds: report,
    ids: sent,
    skipped: sent - runs.size,
    left: (await broker.depth(queue)) + (await broker.depth(`${queue}.dead`)),
    suppressed: total("duplicate"),
    repeats: repeats(),
  };
}
