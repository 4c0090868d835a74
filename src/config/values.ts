/** The kinds of value in a config. Each says what it takes, and none repeats what it was given. */

import { isIP } from "node:net";
import { z } from "zod";
import { parseAddress } from "../support/address.ts";
import { KiB, parseSizeBytes, parseTimeoutMs } from "../support/units.ts";

export interface NodeAddress {
  readonly host: string;
  readonly port: number;
  readonly tls: boolean;
}

export interface NodeUrl {
  readonly address: NodeAddress;
  readonly login: { readonly username: string; readonly password: string } | undefined;
  readonly vhost: string | undefined;
}

export function section<Shape extends z.ZodRawShape>(shape: Shape): z.ZodObject<Shape, z.core.$strict> {
  return z.strictObject(shape, `the keys ${Object.keys(shape).join(", ")}`);
}

/** YAML makes numbers of some scalars and `${VAR}` makes text of all, so either is read as text. */
export function scalar<T>(takes: string, parse: (text: string) => T | undefined): z.ZodType<T> {
  return z.union([z.string(), z.number()], takes).transform((input, context) => {
    const value = parse(String(input));
    if (value === undefined) context.addIssue({ code: "custom", message: takes });
    return value ?? z.NEVER;
  });
}

export function oneOrMore<T>(takes: string, parse: (text: string) => T | undefined): z.ZodType<T[]> {
  return z.union([z.string(), z.array(z.string()).min(1, takes)], takes).transform((input, context) =>
    [input].flat().map((text, index) => {
      const value = parse(text);
      const path = Array.isArray(input) ? [index] : [];
      if (value === undefined) context.addIssue({ code: "custom", message: takes, path });
      return value ?? z.NEVER;
    }),
  );
}

export const address = scalar("HOST:PORT, such as 127.0.0.1:5672 or [::1]:5672", parseAddress);

export const duration = scalar("a duration with its unit, such as 500ms, 2s or 5m", parseTimeoutMs);

export const size = scalar("a size of at least 1K, such as 512K, 8M or 1G", (text) => {
  const sizeBytes = parseSizeBytes(text);
  return sizeBytes !== undefined && sizeBytes >= KiB ? sizeBytes : undefined;
});

export const count = scalar("a whole number above 0", (text) =>
  /^[1-9]\d{0,14}$/.test(text) ? Number(text) : undefined,
);

export const networks = oneOrMore("addresses or networks, such as 10.0.0.7 or 10.0.0.0/8", (text) => {
  const [, ip = "", prefix = "0"] = /^([^/]+)(?:\/(\d{1,3}))?$/.exec(text) ?? [];
  const family = isIP(ip);
  return family !== 0 && Number(prefix) <= (family === 4 ? 32 : 128) ? text : undefined;
});

export const nodeUrls = oneOrMore(
  "amqp[s]://USER:PASSWORD@HOST[:PORT][/VHOST], or a list of them " +
    "(percent-encode any @ / # ? % in the password, or give the password alone as ${VAR})",
  parseNodeUrl,
);

export const managementUrls = oneOrMore(
  "http[s]://HOST:PORT with no login (the one in url is used), or a list of them",
  (text) => {
    const url = URL.parse(text.trim());
    if (!url || !/^https?:$/.test(url.protocol)) return undefined;
    if (url.username || url.password || url.search || url.hash) return undefined;
    return url.href.replace(/\/+$/, "");
  },
);

function parseNodeUrl(text: string): NodeUrl | undefined {
  const url = URL.parse(text.trim());
  if (!url || !/^amqps?:$/.test(url.protocol) || url.hostname === "" || url.port === "0") return undefined;
  // An unescaped / # or ? in a password moves the rest of it out of the login, where it would be logged.
  if (url.search || url.hash || !/^(\/\/?|\/[^/@]+)?$/.test(url.pathname)) return undefined;
  const tls = url.protocol === "amqps:";
  try {
    return {
      address: {
        host: url.hostname.replace(/^\[|\]$/g, ""),
        port: Number(url.port || (tls ? 5671 : 5672)),
        tls,
      },
      login:
        url.username || url.password
          ? { username: decodeURIComponent(url.username), password: decodeURIComponent(url.password) }
          : undefined,
      vhost: decodeURIComponent(url.pathname.slice(1)) || undefined,
    };
  } catch {
    return undefined;
  }
}
