/** The TLS flags of every command that connects through the SDK. */

import { type Command, Option } from "commander";
import type { TlsOptions } from "../certs/options.ts";

export interface TlsFlags {
  readonly tlsCa?: string;
  readonly tlsCert?: string;
  readonly tlsKey?: string;
  readonly tlsRenewUrl?: string;
  readonly tlsRenewCommand?: string;
  readonly sentinelTls?: boolean;
  readonly redisTlsCa?: string;
  readonly redisTlsCert?: string;
  readonly redisTlsKey?: string;
}

/** Each goes with the flag that it secures. */
const FLAGS = {
  "--url": {
    "--tls-ca <file>": "the CAs that verify an amqps:// URL (default: the public ones)",
    "--tls-cert <file>": "the client certificate, reloaded when it changes",
    "--tls-key <file>": "its key (default: in the certificate's file)",
    "--tls-renew-url <url>": "renew it at this endpoint; a first one needs WARREN_CERT_TOKEN",
    "--tls-renew-command <command>": "renew it with this shell command: CSR in, chain out",
  },
  "--redis": {
    "--sentinel-tls": "use TLS to the Sentinels and their master",
    "--redis-tls-ca <file>": "for Redis, if its files are not the broker's",
    "--redis-tls-cert <file>": "likewise",
    "--redis-tls-key <file>": "likewise",
  },
};

export function addTlsFlags(command: Command): void {
  for (const [secured, flags] of Object.entries(FLAGS)) {
    if (!command.options.some(({ long }) => long === secured)) continue;
    for (const [flag, description] of Object.entries(flags)) {
      const option = new Option(flag, description).helpGroup("TLS:");
      command.addOption(option.env(`WARREN_${option.name().toUpperCase().replaceAll("-", "_")}`));
    }
  }
}

/** The SDK's `tls` option, which the SDK checks. An empty variable counts as unset. */
export function tlsOf({
  tlsCa,
  tlsCert,
  tlsKey,
  tlsRenewUrl,
  tlsRenewCommand,
}: TlsFlags): TlsOptions | undefined {
  const files = filesOf(tlsCa, tlsCert, tlsKey);
  const [url, command] = [tlsRenewUrl || undefined, tlsRenewCommand || undefined];
  const token = (url && process.env["WARREN_CERT_TOKEN"]) || undefined;
  return url || command ? { ...files, renew: { url, command, token } } : files;
}

/** The SDK's `dedup.tls`. */
export function redisTlsOf({ redisTlsCa, redisTlsCert, redisTlsKey }: TlsFlags): TlsOptions | undefined {
  return filesOf(redisTlsCa, redisTlsCert, redisTlsKey);
}

function filesOf(ca?: string, cert?: string, key?: string): TlsOptions | undefined {
  if (!ca && !cert && !key) return undefined;
  return { ca: ca || undefined, cert: cert || undefined, key: key || cert || undefined };
}
