/** All that the dashboard shows at a glance, in one answer. */

import type { Fleet, FleetEvent, LoopFailure, NodeDrift } from "../fleet/fleet.ts";
import type { RunningProxy } from "../proxy/proxy.ts";
import { VERSION } from "../support/version.ts";
import { type CertificateRow, certificateRows } from "./certificates.ts";
import { type CountedNode, countedNodes } from "./node-facts.ts";
import type { Sample } from "./proxies/history.ts";
import type { Proxies, ProxyRow } from "./proxies/proxies.ts";
import { reasonOf, urlOf } from "./proxies/reporter.ts";

const MAX_EVENTS = 50;
const STEP_MS = 5000;

export interface Overview {
  readonly version: string;
  /** The proxy's clock, which the other times are to be compared with. */
  readonly timeMs: number;
  /** Where clients connect. */
  readonly url: string;
  readonly ready: boolean;
  /** Why it is not ready. */
  readonly reason: string;
  readonly nodes: readonly CountedNode[];
  readonly proxies: readonly ProxyRow[];
  /** Empty without balancing. */
  readonly groups: ReturnType<Fleet["groups"]>;
  readonly drift: readonly NodeDrift[];
  readonly failures: readonly LoopFailure[];
  /** Newest first. */
  readonly events: readonly FleetEvent[];
  readonly certificates: readonly CertificateRow[];
  /** Over all proxies. */
  readonly history: readonly Sample[];
  /** Whether `/api/demo` exists. */
  readonly demo: boolean;
}

export async function overviewOf(proxy: RunningProxy, proxies: Proxies, demo: boolean): Promise<Overview> {
  const { fleet } = proxy;
  const rows = await proxies.list();
  return {
    version: VERSION,
    timeMs: Date.now(),
    url: urlOf(proxy),
    ready: proxy.ready(),
    reason: reasonOf(proxy),
    nodes: countedNodes(fleet),
    proxies: rows,
    groups: fleet.groups(),
    drift: fleet.drift(),
    failures: fleet.failures().filter(({ failing }) => failing),
    events: withoutSteps(fleet.events()).slice(-MAX_EVENTS).reverse(),
    certificates: certificateRows(proxy.certificates()),
    history: proxies.history(),
    demo,
  };
}

/** A join passes through several steps in a moment. Only one that it is in, or stayed in, is news. */
function withoutSteps(events: readonly FleetEvent[]): FleetEvent[] {
  return events.filter(({ node, message, time }, index) => {
    if (!message.startsWith(`node ${node} is syncing`)) return true;
    const next = events.slice(index + 1).find((later) => later.message.startsWith(`node ${node} is `));
    return !next || Date.parse(next.time) - Date.parse(time) > STEP_MS;
  });
}
