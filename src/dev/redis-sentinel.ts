/** A Redis master, two replicas and three Sentinels on this machine. */

import { join } from "node:path";
import { setTimeout as sleep } from "node:timers/promises";
import { messageOf, UserError } from "../support/errors.ts";
import { type RedisOptions, type RedisServer, startRedis } from "./redis.ts";

const SIZE = 3;
const SETTLE_TIMEOUT_MS = 90_000;
const CHECK_INTERVAL_MS = 200;

export interface SentinelGroupOptions {
  readonly dir: string;
  /** Of the servers. The Sentinels have none. */
  readonly password?: string;
  /** Lines of each server's `redis.conf`. */
  readonly extraConfig?: string;
}

/** Resolves once a failover could succeed. */
export async function startSentinelGroup(options: SentinelGroupOptions): Promise<SentinelGroup> {
  const group = new SentinelGroup();
  const { password, extraConfig = "" } = options;
  const start = (name: string, more: Omit<RedisOptions, "dir">): Promise<RedisServer> =>
    startRedis({ dir: join(options.dir, name), ...more });
  try {
    const master = await start("redis-1", { password, extraConfig });
    group.servers.push(master);
    const replica = { password, extraConfig: `${extraConfig}\nreplicaof ${master.host} ${master.port}` };
    for (let number = 2; number <= SIZE; number++)
      group.servers.push(await start(`redis-${number}`, replica));
    // A Sentinel asks the master for its replicas at once, and then only every ten seconds.
    await settle(async () =>
      (await master.cli("info", "replication")).includes(`connected_slaves:${SIZE - 1}`),
    );
    const config = [
      `sentinel monitor ${group.name} ${master.host} ${master.port} 2`,
      `sentinel down-after-milliseconds ${group.name} 1000`,
      `sentinel failover-timeout ${group.name} 4000`,
      ...(password ? [`sentinel auth-pass ${group.name} ${JSON.stringify(password)}`] : []),
    ].join("\n");
    for (let number = 1; number <= SIZE; number++) {
      group.sentinels.push(await start(`sentinel-${number}`, { sentinel: true, extraConfig: config }));
    }
    await group.settled();
  } catch (error) {
    await group.close();
    throw error;
  }
  return group;
}

export class SentinelGroup {
  readonly name: string = "warren";
  readonly servers: RedisServer[] = [];
  readonly sentinels: RedisServer[] = [];

  get addresses(): { host: string; port: number }[] {
    return this.sentinels.map(({ host, port }) => ({ host, port }));
  }

  /** Waits until the Sentinels agree on a master that the other servers follow, and resolves to it. */
  settled(): Promise<RedisServer> {
    return settle(async () => {
      const views = await Promise.all(this.sentinels.map((sentinel) => this.#healthyMasterPort(sentinel)));
      const master = this.servers.find(({ port }) => views.every((view) => view === port));
      const replication = await master?.cli("info", "replication");
      return replication?.match(/state=online/g)?.length === SIZE - 1 && master;
    });
  }

  async close(): Promise<void> {
    await Promise.all([...this.sentinels, ...this.servers].map((server) => server.close()));
  }

  async #healthyMasterPort(sentinel: RedisServer): Promise<number | undefined> {
    const master = await sentinel.cli("sentinel", "master", this.name);
    const replicas = await sentinel.cli("sentinel", "replicas", this.name);
    const count = (text: string, field: string, value: string | number): number =>
      text.split(`\n${field}\n${value}\n`).length - 1;
    const isHealthy =
      count(master, "flags", "master") === 1 &&
      count(master, "num-other-sentinels", SIZE - 1) === 1 &&
      count(replicas, "flags", "slave") === SIZE - 1;
    return isHealthy ? Number(/\nport\n(\d+)/.exec(master)?.[1]) : undefined;
  }
}

async function settle<Value>(check: () => Promise<Value | false | undefined>): Promise<Value> {
  const deadlineMs = performance.now() + SETTLE_TIMEOUT_MS;
  let problem = "the servers disagree";
  while (performance.now() < deadlineMs) {
    const value = await check().catch((error: unknown) => void (problem = messageOf(error)));
    if (value) return value;
    await sleep(CHECK_INTERVAL_MS);
  }
  throw new UserError(`Redis and its Sentinels did not settle in ${SETTLE_TIMEOUT_MS / 1000} s: ${problem}`);
}
