/** Checks the options of `connect`. */

import { durationMs, flag, integer, invalid, oneOf, optionalText, readOptions } from "./base/checks.ts";
import * as limits from "./base/limits.ts";
import type * as api from "./base/types.ts";
import { parseEndpoints } from "./connection/endpoint.ts";
import { Password } from "./connection/password.ts";
import type { SessionSettings } from "./connection/session.ts";
import { ClientTls } from "./connection/tls.ts";
import { type DedupSettings, dedupSettings } from "./dedup/settings.ts";

export interface ClientSettings extends SessionSettings {
  readonly waitForBrokerMs: number;
  readonly sendTimeoutMs: number;
  readonly sendBufferBytes: number;
  readonly declares: boolean;
  readonly dedup: DedupSettings | undefined;
}

export function clientSettings(options: api.ConnectOptions): ClientSettings {
  const { password, heartbeat, queueType, dedup = {}, sendBufferBytes = limits.SEND_BUFFER_BYTES } = options;
  const endpoints = parseEndpoints(options.url);
  if (options.tls !== undefined && !endpoints.every(({ secure }) => secure)) {
    throw invalid("TLS files are given, so every URL must start with amqps://");
  }
  const connectTimeoutMs = durationMs("connectTimeout", options.connectTimeout ?? limits.CONNECT_TIMEOUT_MS);
  return {
    endpoints,
    password: password === undefined ? undefined : new Password(password, connectTimeoutMs),
    declares: flag("declare", options.declare, true),
    heartbeatS:
      heartbeat === undefined
        ? undefined
        : Math.ceil(durationMs("heartbeat", heartbeat, 1000, 9_999_000) / 1000),
    name: optionalText("name", options.name),
    tls: new ClientTls("tls", options.tls),
    queueType: queueType === undefined ? undefined : oneOf("queueType", queueType, ["classic", "quorum"]),
    connectTimeoutMs,
    waitForBrokerMs: durationMs("waitForBroker", options.waitForBroker ?? 0, 0),
    sendTimeoutMs: durationMs("sendTimeout", options.sendTimeout ?? limits.SEND_TIMEOUT_MS),
    sendBufferBytes: integer("sendBufferBytes", sendBufferBytes, 1, Number.MAX_SAFE_INTEGER),
    dedup: dedup === false ? undefined : readOptions("dedup", dedup, dedupSettings),
  };
}
