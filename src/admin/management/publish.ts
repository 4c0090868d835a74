/** A publish through the API goes where a client's would, in the caller's name. */

import { setTimeout as sleep } from "node:timers/promises";
import { fromText } from "../../amqp/text.ts";
import { exchangeRoute, queueRoute } from "../../core/layout.ts";
import type { Management } from "../../fleet/rabbit/management.ts";
import type { RunningProxy } from "../../proxy/proxy.ts";
import { parseObject } from "./rows.ts";
import type { Target } from "./target.ts";

/** Publishes pause for a moment in a handover. */
const WAIT_MS = 5000;
const RETRY_MS = 50;

export async function destinationOf(
  { hub, fleet }: RunningProxy,
  { segments }: Target,
  body: Buffer,
): Promise<Management> {
  const vhost = fromText(segments[2]!);
  const exchange = segments[3] === "amq.default" ? "" : fromText(segments[3]!);
  const key = fromText(String(parseObject(body)?.["routing_key"]));
  const route = exchange === "" ? queueRoute(key) : exchangeRoute(exchange);
  for (let waitedMs = 0; waitedMs < WAIT_MS; waitedMs += RETRY_MS) {
    const node = hub.catalog.reachesAny("stream", vhost, exchange, key)
      ? hub.streams.takerOf(vhost)
      : hub.destinations.nodeFor(vhost, route, "destination");
    const api = fleet.apis().find((each) => each.node === node?.name);
    if (api?.management && (api.home || fleet.mayPublish(api.node, vhost, route))) return api.management;
    await sleep(RETRY_MS);
  }
  throw new Error("no node can take this publish now");
}
