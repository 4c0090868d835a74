/** Checks the `dedup` option. */

import { formatAddress, parseAddress } from "../../support/address.ts";
import { durationMs, integer, invalid, list, oneOf, readOptions, text } from "../base/checks.ts";
import { WarrenError } from "../base/errors.ts";
import * as limits from "../base/limits.ts";
import type * as api from "../base/types.ts";
import { parseUrl } from "../connection/endpoint.ts";
import { ClientTls } from "../connection/tls.ts";

const SENTINEL_PORT = 26_379;
const MAX = Number.MAX_SAFE_INTEGER;

export interface RedisTarget {
  /** For errors. */
  readonly label: string;
  readonly secure: boolean;
  /** What the certificate of a server that Sentinel announces by its IP may name instead. */
  readonly tlsNames?: readonly string[];
  readonly options: Omit<api.SentinelOptions, "sentinels" | "name" | "tls" | "tlsNames"> & {
    readonly host?: string;
    readonly port?: number;
    readonly sentinels?: { host: string; port: number }[];
    readonly name?: string;
  };
}

export interface DedupSettings {
  readonly retentionMs: number;
  readonly maxIds: number;
  readonly leaseMs: number;
  readonly redisTimeoutMs: number;
  readonly prefix: string;
  /** The caller has said whose keys these are, so they need not name the fleet. */
  readonly hasOwnPrefix: boolean;
  readonly handlesWithoutStore: boolean;
  readonly redis: RedisTarget | undefined;
  readonly tls: ClientTls | undefined;
}

export function dedupSettings(options: api.DedupOptions): DedupSettings {
  const {
    redis,
    retention = limits.RETENTION_MS,
    redisTimeout = limits.REDIS_TIMEOUT_MS,
    whenUnavailable = "wait",
  } = options;
  let place: RedisTarget | undefined;
  if (typeof redis === "string") place = singleRedis(redis);
  else if (redis !== undefined) place = readOptions("dedup.redis", redis, sentinelRedis);
  if (options.tls !== undefined && !place?.secure) {
    throw invalid("TLS files are given for Redis, so use a rediss:// URL, or turn on TLS for the Sentinels");
  }
  return {
    prefix: text("dedup.prefix", options.prefix ?? "warren"),
    redisTimeoutMs: durationMs("dedup.redisTimeout", redisTimeout, 100, 864e5),
    hasOwnPrefix: options.prefix !== undefined,
    tls: options.tls === undefined ? undefined : new ClientTls("dedup.tls", options.tls),
    retentionMs: durationMs("dedup.retention", retention, 1, limits.MAX_RETENTION_MS),
    maxIds: integer("dedup.maxIds", options.maxIds ?? limits.REMEMBERED_IDS, 1, limits.MAX_REMEMBERED_IDS),
    leaseMs: durationMs("dedup.lease", options.lease ?? limits.LEASE_MS, limits.MIN_LEASE_MS),
    handlesWithoutStore: oneOf("dedup.whenUnavailable", whenUnavailable, ["wait", "handle"]) === "handle",
    redis: place,
  };
}

function singleRedis(source: string): RedisTarget {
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

function sentinelRedis(options: api.SentinelOptions): RedisTarget {
  const {
    sentinels,
    name,
    tls = false,
    tlsNames,
    db = 0,
    username,
    password,
    sentinelUsername,
    sentinelPassword,
  } = options;
  const logins = { username, password, sentinelUsername, sentinelPassword };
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
    tlsNames: list("dedup.redis.tlsNames", tlsNames ?? addresses.map(({ host }) => host)).map((host) =>
      text("a TLS name", host),
    ),
    options: { ...logins, name, sentinels: addresses, db: integer("dedup.redis.db", db, 0, MAX) },
  };
}
