/** The only module that loads ioredis, which alone follows a failover. The client imports it on demand. */

import { once } from "node:events";
import { isIP } from "node:net";
import { checkServerIdentity, connect, type ConnectionOptions, type PeerCertificate } from "node:tls";
import { Redis, type RedisOptions } from "ioredis";
import { formatAddress } from "../../support/address.ts";
import { messageOf } from "../../support/errors.ts";
import { WarrenError } from "../base/errors.ts";
import { type ScriptName, Scripts } from "./redis-scripts.ts";
import type { DedupSettings, RedisTarget } from "./settings.ts";
import type { ClientTls } from "../connection/tls.ts";
import type { Status } from "../base/types.ts";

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

export class RedisStore {
  readonly redis: Redis;
  readonly settings: DedupSettings;
  readonly #closing = new AbortController();
  readonly closed: AbortSignal = this.#closing.signal;
  readonly #target: RedisTarget;
  readonly #scripts: Scripts;
  readonly #tls: ClientTls;
  readonly #report: (status: Status) => void;
  #problem: WarrenError | undefined;

  constructor(settings: DedupSettings, tls: ClientTls, report: (status: Status) => void) {
    const target = (this.#target = settings.redis!);
    this.settings = settings;
    this.#tls = tls;
    this.#report = report;
    const redis = (this.redis = new Redis({
      ...target.options,
      ...failoverOptions(settings.redisTimeoutMs),
      ...(target.secure && { tls: {}, sentinelTLS: {}, enableTLSForSentinelMode: true }),
      lazyConnect: true,
    }));
    this.#scripts = new Scripts(redis, settings, (error) => this.#onProblem(error));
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
    return this.redis.status === "ready" && !this.#problem;
  }

  /** Rejects at the first sign of a mistake in the settings. Later failures are ridden out. */
  async open(timeoutMs: number): Promise<void> {
    const redis = this.redis;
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
      await this.#scripts.run("complete", [`${this.settings.prefix}:v2:probe`], "probe");
    } catch (error) {
      const why = complaints.length > 0 && isAllSentinels(error) ? complaints.join("; ") : messageOf(error);
      const tlsProblem = await this.#sentinelTlsProblem(why);
      const problem = complaints.some((text) => /No such master|invalid reply: null/.test(text))
        ? new WarrenError("UNKNOWN_MASTER", `no Sentinel knows a master named "${options.name}"`)
        : explain(label, tlsProblem ?? why);
      const isAway = problem.code === "REDIS_UNREACHABLE" && !/certificate/i.test(problem.message);
      if (isAway && this.settings.handlesWithoutStore) return this.#onProblem(error);
      this.close();
      throw problem;
    } finally {
      clearTimeout(timer);
      redis.off("sentinelError", onComplaint).off("error", onError);
    }
  }

  /** Resolves to the script's answer, or to "unknown" if none came. */
  run(script: ScriptName, keys: readonly string[], token: string): Promise<string> {
    const onAnswer = (answer: string): string => {
      // A full Redis still answers what needs no write.
      if (this.#problem && (answer === "claimed" || script === "complete")) this.#onWorking();
      return answer;
    };
    return this.#scripts.run(script, keys, token).then(onAnswer, () => "unknown");
  }

  close(): void {
    this.#closing.abort();
    this.redis.disconnect();
  }

  /** ioredis reads these objects anew for each connection, also those to Sentinels that it never tells of. */
  #refreshTls(): void {
    const { tls, sentinelTLS } = this.redis.options;
    Object.assign(tls!, this.#tlsOptions());
    Object.assign(sentinelTLS!, this.#tlsOptions());
  }

  /** Behind Sentinels the host varies, and Node verifies whichever one is dialled. */
  #tlsOptions(): ConnectionOptions {
    const { options, tlsNames = [] } = this.#target;
    return {
      ...this.#tls.dialer.options(options.host),
      checkServerIdentity: (host, certificate) => checkIdentity(host, certificate, tlsNames),
    };
  }

  /** ioredis keeps to itself why a Sentinel's handshake failed, so one is made to find out. */
  async #sentinelTlsProblem(complaint: string): Promise<string | undefined> {
    const { secure, options } = this.#target;
    if (!secure || !/Connection is closed/.test(complaint)) return undefined;
    const problems = (options.sentinels ?? []).map(async (address) => {
      const socket = connect({ ...address, ...this.#tlsOptions() });
      try {
        await once(socket, "secureConnect", { signal: AbortSignal.timeout(this.settings.redisTimeoutMs) });
        return `${formatAddress(address)}: it hung up, and may need a client certificate`;
      } catch (error) {
        return `${formatAddress(address)}: ${messageOf(error)}`;
      } finally {
        socket.on("error", () => {}).destroy();
      }
    });
    return (await Promise.all(problems)).join("; ") || undefined;
  }

  #onWorking(): void {
    this.#problem = undefined;
    this.#report({ type: "redis-connected" });
  }

  #onProblem(error: unknown): void {
    if (this.#problem || this.closed.aborted) return;
    this.#problem = explain(this.#target.label, error);
    this.#report({ type: "redis-unavailable", error: this.#problem });
  }
}

/** Sentinel announces IPs unless it is told otherwise, and certificates mostly name hosts. */
function checkIdentity(
  host: string,
  certificate: PeerCertificate,
  names: readonly string[],
): Error | undefined {
  const error = checkServerIdentity(host, certificate);
  if (!error || isIP(host) === 0 || names.length === 0) return error;
  if (names.some((name) => !checkServerIdentity(name, certificate))) return undefined;
  const named = certificate.subjectaltname ?? "no host";
  return new Error(
    `the certificate of ${host} names ${named}: list its name in tlsNames, or have Sentinel announce host names`,
  );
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
