import { decodeMethod } from "../amqp/methods.ts";
import { fromText } from "../amqp/text.ts";
import type { Hub } from "../core/hub.ts";
import type { Declaration } from "../core/publish/catalog.ts";
import type { Traffic } from "../fleet/traffic.ts";

/** The core's side of what the fleet does for streams. */
export function streamTraffic(hub: Hub): Traffic["streams"] {
  return {
    set: (view) => hub.setStreams(view),
    defaultNode: (vhost) => hub.streams.defaultNode(fromText(vhost))?.id,
    declared: (vhost, method) =>
      hub.catalog.declared(fromText(vhost), decodeMethod(method, 0) as Declaration, hub.host.clockMs()),
  };
}
