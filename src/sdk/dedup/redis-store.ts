/** The only module that loads ioredis, which alone follows a failover. The client imports it on demand. */

import { Redis, type RedisOptions } from "ioredis";
import { messageOf } from "../../support/errors.ts";
import type { Store } from "./dedup.ts";
import { WarrenError } from "../base/errors.ts";
import type { RedisTarget } from "../settings.ts";
import type { ClientTls } from "../connection/tls.ts";
import type { Status } from "../base/types.ts";

/** Each takes the key, the lease's value, and a time in milliseconds. */
const SCRIPTS = {
  warrenClaim: `
    local held = redis.call('GET', KEYS[1])
    if held == 'done' then return 'done' end
    if held and held ~= ARGV[1] then return 'busy' end
    redis.call('SET', KEYS[1], ARGV[1], 'PX', ARGV[2])
    return 'claimed'`,
  // It writes even if the lease is gone, because the work was done.
  warrenComplete: `
    local held = redis.call('GET', KEYS[1])
    redis.call('SET', KEYS[1], 'done', 'PX', ARGV[2])
    if held == ARGV[1] then return 'ok' end
    return held == 'done' and 'already' or 'lease-lost'`,
  warrenRelease: `
    if redis.call('GET', KEYS[1]) == ARGV[1] then redis.call('DEL', KEYS[1]) end
    return 'ok'`,
};

type Scripts = Record<keyof typeof SCRIPTS, (key: string, lease: string, timeMs: number) => Promise<string>>;

/**
 * With ioredis's defaults, a frozen master hangs every command and then acknowledges writes that it goes on
 * to discard. Here a command fails fast, and its caller tries again with the same token.
 */
function failoverOptions(timeoutMs: number): RedisOptions {
  const retryMs = (failures: number): number => Math.min(failures * 100, 500);
  return {
    failoverDetector: true,
    sentinelCommandTimeout: timeoutMs / 4,
    connectTimeout: timeoutMs / 2,
    socketTimeout: timeoutMs,
    commandTimeout: timeoutMs * 1.25,
    disconnectTimeout: 100,
    reconnectOnError: ({ message }) => /READONLY|^UNBLOCKED/.test(message),
    autoResendUnfulfilledCommands: false,
    enableOfflineQueue: false,
    maxRetriesPerRequest: 0,
    retryStrategy: retryMs,
    sentinelRetryStrategy: retryMs,
    sentinelReconnectStrategy: () => 1000,
  };
}

export class RedisStore implements Store {
  readonly #redis: Redis;
  readonly #target: RedisTarget;
  readonly #tls: ClientTls;
  readonly #report: (status: Status) => void;
  #problem: WarrenError | undefined;
  #isClosed = false;

  constructor(target: RedisTarget, tls: ClientTls, report: (status: Status) => void) {
    this.#target = target;
    this.#tls = tls;
    this.#report = report;
    const redis = new Redis({
      ...target.options,
      ...failoverOptions(target.timeoutMs),
      ...(target.secure && { tls: {}, sentinelTLS: {}, enableTLSForSentinelMode: true }),
      lazyConnect: true,
    });
    this.#redis = redis;
    for (const [name, lua] of Object.entries(SCRIPTS)) redis.defineCommand(name, { numberOfKeys: 1, lua });
    redis.on("error", (error) => this.#onProblem(error));
    redis.on("close", () => this.#onProblem(new Error("the connection closed")));
    redis.on("ready", () => this.#onWorking());
    if (target.secure) {
      this.#refreshTls();
      tls.onChange(() => this.#refreshTls());
      redis.on("connect", () => tls.dialer.watch(redis.stream));
    }
  }

  get connected(): boolean {
    return this.#redis.status === "ready" && !this.#problem;
  }

  /** Rejects at the first sign of a mistake in the settings. Later failures are ridden out. */
  async open(timeoutMs: number): Promise<void> {
    const redis = this.#redis;
    const { label, options } = this.#target;
    const complaints: string[] = [];
    const onComplaint = (error: Error): number => complaints.push(error.message);
    let onError!: (error: Error) => void;
    let timer: NodeJS.Timeout | undefined;
    try {
      await new Promise<void>((resolve, reject) => {
        onError = reject;
        timer = setTimeout(reject, timeoutMs, new Error(`no master answered in ${timeoutMs} ms`));
        redis.on("sentinelError", onComplaint).on("error", onError).once("ready", resolve);
        redis.connect().catch(() => {});
      });
      // A login that may not run the scripts, or a replica, would otherwise hold every message for ever.
      const probe = [`${this.#target.prefix}:v1:probe`, "probe", 1] as const;
      await (redis as unknown as Scripts).warrenComplete(...probe);
    } catch (error) {
      this.close();
      if (complaints.some((text) => /No such master|invalid reply: null/.test(text))) {
        throw new WarrenError("UNKNOWN_MASTER", `no Sentinel knows a master named "${options.name}"`);
      }
      throw explain(label, complaints.length > 0 && isAllSentinels(error) ? complaints.join("; ") : error);
    } finally {
      clearTimeout(timer);
      redis.off("sentinelError", onComplaint).off("error", onError);
    }
  }

  claim(key: string, token: string, leaseMs: number): ReturnType<Store["claim"]> {
    return this.#run("warrenClaim", key, token, leaseMs);
  }

  complete(key: string, token: string, retentionMs: number): ReturnType<Store["complete"]> {
    return this.#run("warrenComplete", key, token, retentionMs);
  }

  release(key: string, token: string): Promise<unknown> {
    return this.#run("warrenRelease", key, token, 0);
  }

  close(): void {
    this.#isClosed = true;
    this.#redis.disconnect();
  }

  async #run<Answer>(script: keyof Scripts, key: string, token: string, timeMs: number): Promise<Answer> {
    try {
      const answer = await (this.#redis as unknown as Scripts)[script](key, `lease:${token}`, timeMs);
      // A full Redis still answers what needs no write.
      if (this.#problem && (answer === "claimed" || script === "warrenComplete")) this.#onWorking();
      return answer as Answer;
    } catch (error) {
      this.#onProblem(error);
      throw error;
    }
  }

  /** ioredis reads these objects anew for each connection, also those to Sentinels that it never tells of. */
  #refreshTls(): void {
    const { tls, sentinelTLS } = this.#redis.options;
    // Behind Sentinels the host varies, and Node verifies whichever one is dialled.
    const options = this.#tls.dialer.options(this.#target.options.host);
    Object.assign(tls!, options);
    Object.assign(sentinelTLS!, options);
  }

  #onWorking(): void {
    this.#problem = undefined;
    this.#report({ type: "redis-connected" });
  }

  #onProblem(error: unknown): void {
    if (this.#problem || this.#isClosed) return;
    this.#problem = explain(this.#target.label, error);
    this.#report({ type: "redis-unavailable", error: this.#problem });
  }
}

function isAllSentinels(error: unknown): boolean {
  return messageOf(error).startsWith("All sentinels are unreachable");
}

/** It has no `cause`, since ioredis's errors carry the failed command, and that may be the login. */
function explain(label: string, error: unknown): WarrenError {
  const message = messageOf(error);
  return /\b(WRONGPASS|NOAUTH|NOPERM|READONLY|OOM|NOREPLICAS|MISCONF|ERR)\b/.test(message)
    ? new WarrenError("REDIS_REFUSED", `${label} refused: ${message}`)
    : new WarrenError("REDIS_UNREACHABLE", `cannot reach ${label}: ${message}`);
}
