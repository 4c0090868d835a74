/** A request's path and query, read as RabbitMQ's web server reads them. */

import { unescape } from "node:querystring";

export interface Target {
  /** Decoded. `/api/queues/%2F/` is `["api", "queues", "/"]`. */
  readonly segments: readonly string[];
  readonly query: URLSearchParams;
}

/** Undefined for what is no plain path. RabbitMQ would resolve `..`, and reach another route than was judged here. */
export function targetOf(url: string): Target | undefined {
  const [, path, query] = /^(?:\/|(?=\?|$))([^?#]*?)\/?(?:\?([^#]*))?$/.exec(url) ?? [];
  const segments = path?.split("/").map((segment) => unescape(segment));
  if (!segments || segments.some((segment) => segment === "." || segment === "..")) return undefined;
  return { segments, query: new URLSearchParams(query) };
}

/** A broker may serve under `management.path_prefix`, which its URL then ends with. Callers may use it or not. */
export function withoutPrefix(url: string, managementUrls: readonly string[]): string {
  const prefix = managementUrls
    .map((each) => new URL(each).pathname)
    .find((each) => each !== "/" && url.startsWith(each) && /^($|[/?])/.test(url.slice(each.length)));
  return prefix ? url.slice(prefix.length) : url;
}

/** Whether the path has this shape, in which `*` is any one segment. */
export function isAt({ segments }: Target, ...shapes: readonly string[]): boolean {
  return shapes.some((shape) => {
    const parts = shape.split("/").slice(1);
    return (
      parts.length === segments.length && parts.every((part, at) => part === "*" || part === segments[at])
    );
  });
}

export function pathOf(segments: readonly string[], query?: URLSearchParams): string {
  return `/${segments.map(encodeURIComponent).join("/")}${query?.size ? `?${query.toString()}` : ""}`;
}
