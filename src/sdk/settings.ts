/** Turns callers' options into checked settings. */

import { formatAddress, parseAddress } from "../support/address.ts";
import {
  brokerName,
  checkKeys,
  durationMs,
  integer,
  invalid,
  oneOf,
  optionalText,
  queueName,
  text,
} from "./base/checks.ts";
import type { DedupSettings } from "./dedup/dedup.ts";
import { type Endpoint, parseEndpoints, parseUrl } from "./connection/endpoint.ts";
import { WarrenError } from "./base/errors.ts";
import * as limits from "./base/limits.ts";
import { isDeadQueue } from "./base/routes.ts";
import type { SessionSettings } from "./connection/session.ts";
import { ClientTls } from "./connection/tls.ts";
import type * as api from "./base/types.ts";

const SENTINEL_PORT = 26_379;
const MAX = Number.MAX_SAFE_INTEGER;

export interface RedisTarget {
  /** For errors. */
  readonly label: string;
  readonly secure: boolean;
  readonly prefix: string;
  readonly timeoutMs: number;
  readonly options: Omit<api.SentinelOptions, "sentinels" | "name" | "tls"> & {
    readonly host?: string;
    readonly port?: number;
    readonly sentinels?: { host: string; port: number }[];
    readonly name?: string;
  };
}

export interface ClientSettings extends SessionSettings {
  readonly endpoints: readonly Endpoint[];
  readonly waitForBrokerMs: number;
  readonly sendTimeoutMs: number;
  readonly sendBufferBytes: number;
  readonly dedup:
    | (DedupSettings & { readonly redis: RedisTarget | undefined; readonly tls: ClientTls | undefined })
    | undefined;
}

export interface ConsumerSettings<Body> {
  readonly queue: string;
  readonly concurrency: number;
  readonly prefetch: number;
  readonly timeoutMs: number;
  readonly attempts: number;
  /** After this attempt has failed. */
  readonly retryDelayMs: (attempt: number) => number;
  readonly decoding: api.Decoding;
  readonly schema: api.StandardSchema<Body> | undefined;
  readonly topics: readonly string[];
  readonly dedup: boolean;
}

export function clientSettings(options: api.ConnectOptions): ClientSettings {
  checkKeys("connect", options, {
    url: true,
    name: true,
    tls: true,
    dedup: true,
    queueType: true,
    connectTimeout: true,
    waitForBroker: true,
    sendTimeout: true,
    sendBufferBytes: true,
  });
  const { queueType, dedup = {}, sendBufferBytes = limits.SEND_BUFFER_BYTES } = options;
  const endpoints = parseEndpoints(options.url);
  if (options.tls !== undefined && !endpoints.every(({ secure }) => secure)) {
    throw invalid("TLS files are given, so every URL must start with amqps://");
  }
  return {
    endpoints,
    name: optionalText("name", options.name),
    tls: new ClientTls("tls", options.tls),
    queueType: queueType === undefined ? undefined : oneOf("queueType", queueType, ["classic", "quorum"]),
    connectTimeoutMs: durationMs("connectTimeout", options.connectTimeout ?? limits.CONNECT_TIMEOUT_MS),
    waitForBrokerMs: durationMs("waitForBroker", options.waitForBroker ?? 0, 0),
    sendTimeoutMs: durationMs("sendTimeout", options.sendTimeout ?? limits.SEND_TIMEOUT_MS),
    sendBufferBytes: integer("sendBufferBytes", sendBufferBytes, 1, MAX),
    dedup: dedup === false ? undefined : dedupSettings(dedup),
  };
}

function dedupSettings(options: api.DedupOptions): ClientSettings["dedup"] {
  checkKeys("dedup", options, {
    redis: true,
    tls: true,
    retention: true,
    maxIds: true,
    lease: true,
    redisTimeout: true,
    prefix: true,
    whenUnavailable: true,
  });
  const { redis, retention = limits.RETENTION_MS, whenUnavailable = "wait" } = options;
  const prefix = text("dedup.prefix", options.prefix ?? "warren");
  const timeoutMs = durationMs(
    "dedup.redisTimeout",
    options.redisTimeout ?? limits.REDIS_TIMEOUT_MS,
    100,
    864e5,
  );
  const place =
    redis === undefined ? undefined : typeof redis === "string" ? singleRedis(redis) : sentinelRedis(redis);
  if (options.tls !== undefined && !place?.secure) {
    throw invalid("TLS files are given for Redis, so use a rediss:// URL, or turn on TLS for the Sentinels");
  }
  return {
    prefix,
    tls: options.tls === undefined ? undefined : new ClientTls("dedup.tls", options.tls),
    retentionMs: durationMs("dedup.retention", retention, 1, limits.MAX_RETENTION_MS),
    maxIds: integer("dedup.maxIds", options.maxIds ?? limits.REMEMBERED_IDS, 1, limits.MAX_REMEMBERED_IDS),
    leaseMs: durationMs("dedup.lease", options.lease ?? limits.LEASE_MS, limits.MIN_LEASE_MS),
    handlesWithoutStore: oneOf("dedup.whenUnavailable", whenUnavailable, ["wait", "handle"]) === "handle",
    redis: place && { ...place, prefix, timeoutMs },
  };
}

type RedisPlace = Pick<RedisTarget, "label" | "secure" | "options">;

function singleRedis(source: string): RedisPlace {
  const url = parseUrl("the Redis URL", source, "redis", [6379, 6379]);
  if (!/^\d{0,9}$/.test(url.path) || url.query.size > 0) {
    throw new WarrenError("INVALID_URL", "the Redis URL may end only in a database number");
  }
  const { host, port, username, password } = url;
  return {
    label: `Redis at ${formatAddress(url)}`,
    secure: url.secure,
    options: { host, port, username, password, db: Number(url.path) },
  };
}

function sentinelRedis(options: api.SentinelOptions): RedisPlace {
  checkKeys("dedup.redis", options, {
    sentinels: true,
    name: true,
    username: true,
    password: true,
    sentinelUsername: true,
    sentinelPassword: true,
    db: true,
    tls: true,
  });
  const { sentinels, name, tls = false, db = 0, ...logins } = options;
  if (!Array.isArray(sentinels) || sentinels.length === 0)
    throw invalid("dedup.redis.sentinels must be a list");
  const addresses = (sentinels as api.SentinelOptions["sentinels"]).map((entry, index) => {
    const what = `Sentinel ${index + 1}`;
    const address =
      typeof entry === "string" ? (parseAddress(entry) ?? parseAddress(`${entry}:${SENTINEL_PORT}`)) : entry;
    if (!address) throw invalid(`${what} must be "host:port" or { host, port }`);
    const port = integer(`the port of ${what}`, address.port ?? SENTINEL_PORT, 1, 65_535);
    return { host: text(`the host of ${what}`, address.host), port };
  });
  return {
    label: `the Redis master "${text("dedup.redis.name", name)}"`,
    secure: oneOf("dedup.redis.tls", tls, [true, false]),
    options: { ...logins, name, sentinels: addresses, db: integer("dedup.redis.db", db, 0, MAX) },
  };
}

export function consumerSettings<Body>(
  queue: string,
  options: api.ConsumeOptions<Body>,
): ConsumerSettings<Body> {
  checkKeys("consumeMessage", options, {
    concurrency: true,
    prefetch: true,
    timeout: true,
    retry: true,
    decode: true,
    schema: true,
    topics: true,
    dedup: true,
  });
  const { retry = {}, schema, topics = [] } = options;
  checkKeys("retry", retry, { attempts: true, delay: true, factor: true, maxDelay: true });
  const concurrency = integer("concurrency", options.concurrency ?? 1, 1, limits.MAX_PREFETCH);
  const prefetch = options.prefetch ?? Math.min(2 * concurrency, limits.MAX_PREFETCH);
  const delayMs = durationMs("retry.delay", retry.delay ?? limits.RETRY_DELAY_MS, 0, limits.MAX_DELAY_MS);
  const maxDelay = retry.maxDelay ?? Math.max(delayMs, limits.MAX_RETRY_DELAY_MS);
  const maxDelayMs = durationMs("retry.maxDelay", maxDelay, 0, limits.MAX_DELAY_MS);
  const { factor = 2 } = retry;
  if (!(Number.isFinite(factor) && factor >= 1)) throw invalid("retry.factor must be a number of at least 1");
  if (schema !== undefined && typeof schema?.["~standard"]?.validate !== "function") {
    throw invalid("schema must be a Standard Schema, such as one of Zod, Valibot or ArkType");
  }
  if (!Array.isArray(topics)) throw invalid("topics must be a list");
  return {
    queue: queueName(queue),
    concurrency,
    prefetch: integer("prefetch", prefetch, concurrency, limits.MAX_PREFETCH),
    timeoutMs: durationMs("timeout", options.timeout ?? limits.HANDLER_TIMEOUT_MS),
    attempts: integer("retry.attempts", retry.attempts ?? limits.ATTEMPTS, 1, MAX),
    retryDelayMs: (attempt) => delayMs && Math.round(Math.min(maxDelayMs, delayMs * factor ** (attempt - 1))),
    decoding: oneOf("decode", options.decode ?? "auto", ["auto", "json", "text", "bytes"]),
    schema,
    topics: topics.map((topic: string) => brokerName("a topic", topic)),
    // A message that is replayed and dies again is news to a reader of dead letters.
    dedup: oneOf("dedup", options.dedup ?? !isDeadQueue(queue), [true, false]),
  };
}

export function closeTimeoutMs(options: api.CloseOptions): number {
  checkKeys("close", options, { timeout: true });
  return durationMs("timeout", options.timeout ?? limits.CLOSE_TIMEOUT_MS, 0);
}
