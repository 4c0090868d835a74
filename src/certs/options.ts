/** How TLS files and their renewal are described, in the proxy's config, the SDK and on the command line. */

import { isIP } from "node:net";
import { parseDurationMs } from "../support/units.ts";
import type { TlsFiles } from "./material.ts";

/** Give exactly one issuer: `caDir`, `command` or `url`. */
export interface RenewOptions {
  /** The folder of the built-in CA, on this machine. */
  readonly caDir?: string | undefined;
  /** Reads a CSR on standard input and prints the chain. A string is a shell command. */
  readonly command?: string | readonly string[] | undefined;
  /** A proxy's self-service endpoint, as `https://HOST:PORT`. */
  readonly url?: string | undefined;
  /** For `url`, while there is no valid certificate. `warren certs token` prints one. */
  readonly token?: string | undefined;
  /** The identity. By default that of the current certificate, or of the token. */
  readonly name?: string | undefined;
  /** The DNS names and IP addresses of a server. By default those of the current certificate. */
  readonly hosts?: readonly string[] | undefined;
  /** For `caDir`, such as "30d". By default that of the current certificate, or 30 days. */
  readonly lifetime?: string | undefined;
  /** Where `command` runs. */
  readonly cwd?: string | undefined;
}

export interface TlsOptions extends TlsFiles {
  /** Gets a certificate when there is none, and a new one before it expires. */
  readonly renew?: RenewOptions | undefined;
}

export const DEFAULT_LIFETIME_MS = 30 * 86_400_000;
const MIN_LIFETIME_MS = 5000;
const MAX_LIFETIME_MS = 36_500 * 86_400_000;
const MAX_HOSTS = 100;

export const TAKES = {
  name: "up to 64 letters, digits, spaces and . _ - @ : /",
  hosts: `up to ${MAX_HOSTS} DNS names or IP addresses, with no port`,
  lifetime: "a duration from 5s to 36500d, such as 24h or 30d",
  url: "https://HOST:PORT",
} as const;

export function isName(text: string): boolean {
  return /^[\p{L}\p{N}_][\p{L}\p{N}_ .@:/-]{0,63}$/u.test(text) && !text.endsWith(" ");
}

export function isHost(text: string): boolean {
  return isIP(text) !== 0 || (text.length <= 253 && /^(\*\.)?\w[\w-]{0,62}(\.\w[\w-]{0,62})*$/.test(text));
}

export function parseLifetimeMs(text: string): number | undefined {
  const lifetimeMs = parseDurationMs(text) ?? 0;
  return lifetimeMs >= MIN_LIFETIME_MS && lifetimeMs <= MAX_LIFETIME_MS ? lifetimeMs : undefined;
}

export interface OptionsProblem {
  readonly path: string[];
  /** Completes "KEY takes ...". */
  readonly takes: string;
}

export function optionsProblem({ cert, key, renew }: TlsOptions): OptionsProblem | undefined {
  const problem = (path: string, takes: string): OptionsProblem => ({ path: path.split("."), takes });
  if (cert === undefined && (key !== undefined || renew))
    return problem("cert", "the certificate's path too");
  if (key === undefined && cert !== undefined) return problem("key", "the private key's path too");
  if (!renew) return undefined;

  const { caDir, command, url, token, name, hosts = [], lifetime } = renew;
  if ([caDir, command, url].filter((issuer) => issuer !== undefined).length !== 1) {
    return problem("renew", "exactly one of caDir, command and url");
  }
  if (command?.length === 0) return problem("renew.command", "a command");
  const parsed = url === undefined ? undefined : URL.parse(url);
  if (url !== undefined && (parsed?.protocol !== "https:" || parsed.username || parsed.password)) {
    return problem("renew.url", TAKES.url);
  }
  if (token !== undefined && url === undefined) return problem("renew.token", "effect only with url");
  if (name !== undefined && !isName(name)) return problem("renew.name", TAKES.name);
  if (hosts.length > MAX_HOSTS || !hosts.every(isHost)) return problem("renew.hosts", TAKES.hosts);
  if (lifetime === undefined) return undefined;
  if (caDir === undefined) return problem("renew.lifetime", "effect only with caDir");
  return parseLifetimeMs(lifetime) ? undefined : problem("renew.lifetime", TAKES.lifetime);
}
