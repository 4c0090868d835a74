/** All that the dashboard shows at a glance, in one answer. */

import type { Fleet, FleetEvent } from "../fleet/fleet.ts";
import type { RunningProxy } from "../proxy/proxy.ts";
import { VERSION } from "../support/version.ts";
import { certificateRows } from "./certificates.ts";
import { type Facts, type Health, healthOf } from "./health.ts";
import { countedNodes } from "./node-facts.ts";
import type { Sample } from "./proxies/history.ts";
import type { Proxies, ProxyRow } from "./proxies/proxies.ts";
import { reasonOf, urlOf } from "./proxies/reporter.ts";

const MAX_EVENTS = 50;
const STEP_MS = 5000;

export interface Overview extends Facts {
  readonly version: string;
  /** Where clients connect. */
  readonly url: string;
  readonly health: Health;
  /** Empty without balancing. */
  readonly groups: ReturnType<Fleet["groups"]>;
  /** Newest first. */
  readonly events: readonly FleetEvent[];
  /** Over all proxies. */
  readonly history: readonly Sample[];
  /** Whether `/api/demo` exists. */
  readonly demo: boolean;
}

export function factsOf(proxy: RunningProxy, proxies: readonly ProxyRow[]): Facts {
  const { fleet, hub } = proxy;
  // Links hear of an alarm first, and without the management API.
  const blocked = new Set<string>();
  for (const { links } of hub.clients)
    for (const link of links.all()) if (link.blocked !== undefined) blocked.add(link.node.name);
  return {
    timeMs: Date.now(),
    ready: proxy.ready(),
    reason: reasonOf(proxy),
    refusedChange: proxy.process.refusedChange,
    nodes: countedNodes(fleet).map((node) =>
      node.state === "up" && blocked.has(node.name) ? { ...node, state: "blocked" } : node,
    ),
    proxies,
    drift: fleet.drift(),
    failures: fleet.failures().filter(({ failing }) => failing),
    certificates: certificateRows(proxy.certificates()),
  };
}

export async function overviewOf(proxy: RunningProxy, proxies: Proxies, demo: boolean): Promise<Overview> {
  const { fleet } = proxy;
  const facts = factsOf(proxy, await proxies.list());
  return {
    ...facts,
    health: healthOf(facts),
    version: VERSION,
    url: urlOf(proxy),
    groups: fleet.groups(),
    events: withoutSteps(fleet.events()).slice(-MAX_EVENTS).reverse(),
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
