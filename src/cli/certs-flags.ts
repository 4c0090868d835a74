/** The TLS flags of every command that connects through the SDK. */

import { type Command, Option } from "commander";
import type { TlsOptions } from "../certs/options.ts";

export interface TlsFlags {
  readonly tlsCa?: string;
  readonly tlsCert?: string;
  readonly tlsKey?: string;
  readonly tlsRenewUrl?: string;
  readonly tlsRenewCommand?: string;
}

const FLAGS = [
  ["ca", "<file>", "the CAs that verify an amqps:// URL (default: the public ones)"],
  ["cert", "<file>", "the client certificate, reloaded when it changes"],
  ["key", "<file>", "its key (default: in the certificate's file)"],
  ["renew-url", "<url>", "renew it at this endpoint; a first one needs WARREN_CERT_TOKEN"],
  ["renew-command", "<command>", "renew it with this shell command: CSR in, chain out"],
] as const;

export function addTlsFlags(command: Command): Command {
  for (const [name, value, description] of FLAGS) {
    const variable = `WARREN_TLS_${name.toUpperCase().replace("-", "_")}`;
    command.addOption(new Option(`--tls-${name} ${value}`, description).env(variable).helpGroup("TLS:"));
  }
  return command;
}

/** The SDK's `tls` option, which the SDK checks. An empty variable counts as unset. */
export function tlsOf(flags: TlsFlags): TlsOptions | undefined {
  const { tlsCa, tlsCert, tlsKey, tlsRenewUrl, tlsRenewCommand } = flags;
  const [ca, cert, key, url, command] = [tlsCa, tlsCert, tlsKey || tlsCert, tlsRenewUrl, tlsRenewCommand].map(
    (value) => value || undefined,
  );
  const token = (url && process.env["WARREN_CERT_TOKEN"]) || undefined;
  const renew = url || command ? { url, command, token } : undefined;
  return ca || cert || key || renew ? { ca, cert, key, renew } : undefined;
}
