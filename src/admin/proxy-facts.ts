/** What the dashboard and `warren status` both conclude about a proxy. It runs in the browser too. */

import type { ProxyRow } from "./proxies/proxies.ts";

export const REFUSED_CHANGE = "refused its last reload or upgrade";

/** Tells a process from the others of its proxy. Empty for a proxy that is one process and was never upgraded. */
export function processName(row: ProxyRow, all: readonly ProxyRow[]): string {
  const isAlone =
    row.generation === 1 && !row.retired && all.every((other) => other === row || other.name !== row.name);
  return isAlone ? "" : `generation ${row.generation}, worker ${row.worker}`;
}

export function proxyState({
  silent,
  retired,
  ready,
}: ProxyRow): "silent" | "retired" | "ready" | "not ready" {
  return silent ? "silent" : retired ? "retired" : ready ? "ready" : "not ready";
}

/** Completes "the proxy ...". Its view is compared with that of the proxy that was asked. */
export function proxyTrouble(row: ProxyRow, all: readonly ProxyRow[]): string | undefined {
  const self = all.find((other) => other.self) ?? row;
  if (row.silent) return "does not answer";
  if (!row.ready && row.reason) return `cannot serve: ${row.reason}`;
  if (row.refusedChange) return REFUSED_CHANGE;
  const unreached = row.down.filter((node) => !self.down.includes(node));
  if (unreached.length > 0) return `cannot reach node ${unreached.join(", ")}`;
  return row.home && self.home && row.home !== self.home ? `has node ${row.home} as its home` : undefined;
}
