/** Where the SDK connects. */

import type { Options } from "amqplib";
import { formatAddress } from "../../support/address.ts";
import { WarrenError } from "../base/errors.ts";

export interface ParsedUrl {
  readonly host: string;
  readonly port: number;
  readonly secure: boolean;
  readonly username: string;
  readonly password: string;
  /** Without its first slash. */
  readonly path: string;
  readonly query: URLSearchParams;
}

export interface Endpoint {
  /** "host:port": all of a URL that may be shown. */
  readonly address: string;
  readonly secure: boolean;
  readonly vhost: string;
  /** Without one, a client certificate is the login, or else guest is. */
  readonly hasLogin: boolean;
  readonly amqp: Options.Connect;
}

/** No error quotes the URL: when it is malformed, any part of it may be the password. */
export function parseUrl(
  what: string,
  source: unknown,
  scheme: string,
  ports: readonly [plain: number, secure: number],
): ParsedUrl {
  const refuse = (problem: string): never => {
    throw new WarrenError("INVALID_URL", `${what} ${problem}`);
  };
  const shape = `${scheme}://user:password@host:port`;
  const escaping = "characters such as / ? # and % in a password must be percent-encoded";
  if (typeof source !== "string" || source.trim() === "") return refuse(`is missing; it looks like ${shape}`);
  const trimmed = source.trim();
  if (!new RegExp(`^${scheme}s?://`, "i").test(trimmed))
    refuse(`must start with ${scheme}:// or ${scheme}s://`);
  if (!URL.canParse(trimmed)) refuse(`is not of the form ${shape}; ${escaping}`);
  const url = new URL(trimmed);
  if (url.hash || (url.pathname + url.search).includes("@")) refuse(`has a stray @ or #; ${escaping}`);
  if (url.hostname === "") refuse("has no host");
  const decode = (part: string): string => {
    try {
      return decodeURIComponent(part);
    } catch {
      return refuse(`has a malformed % escape; ${escaping}`);
    }
  };
  const secure = url.protocol === `${scheme}s:`;
  return {
    host: url.hostname.replace(/^\[|\]$/g, ""),
    port: url.port === "" ? ports[secure ? 1 : 0] : Number(url.port),
    secure,
    username: decode(url.username),
    password: decode(url.password),
    path: decode(url.pathname.slice(1)),
    query: url.searchParams,
  };
}

export function parseEndpoints(urls: string | readonly string[]): Endpoint[] {
  const list: readonly unknown[] = Array.isArray(urls) && urls.length > 0 ? urls : [urls];
  const endpoints = list.map((url, index) =>
    parseEndpoint(list.length > 1 ? `URL ${index + 1}` : "the URL", url),
  );
  if (new Set(endpoints.map(({ vhost }) => vhost)).size > 1) {
    throw new WarrenError("INVALID_URL", "the URLs name different vhosts");
  }
  return endpoints;
}

function parseEndpoint(what: string, source: unknown): Endpoint {
  const url = parseUrl(what, source, "amqp", [5672, 5671]);
  const heartbeat = url.query.get("heartbeat");
  if (heartbeat !== null && !/^\d{1,4}$/.test(heartbeat)) {
    throw new WarrenError("INVALID_URL", `${what} has a heartbeat that is not 0 to 9999 seconds`);
  }
  const vhost = url.path || "/";
  const isGuest = url.username === "" && url.password === "";
  return {
    address: formatAddress(url),
    secure: url.secure,
    vhost,
    hasLogin: !isGuest,
    amqp: {
      protocol: url.secure ? "amqps" : "amqp",
      hostname: url.host,
      port: url.port,
      username: isGuest ? "guest" : url.username,
      password: isGuest ? "guest" : url.password,
      vhost: encodeURIComponent(vhost),
      heartbeat: heartbeat === null ? undefined : Number(heartbeat),
    },
  };
}
