/** What it could cost to leave a silent broker, which may yet carry out all that it was sent. */

import type { Catalog } from "../publish/catalog.ts";
import { targetOf } from "../publish/publisher.ts";
import type { Link } from "../upstream/link.ts";

export function riskOfLeaving(
  catalog: Catalog,
  vhost: string,
  consumedQueues: readonly string[],
  { allLanes: lanes }: Link,
): string | undefined {
  if (!lanes.every((lane) => lane.mayBeLeft)) return "may have left a command or a consumer behind";
  const read = [...consumedQueues, ...lanes.flatMap((lane) => lane.polledQueues)];
  if (read.some((queue) => catalog.queue(vhost, queue)?.losesRequeued))
    return "may have left messages behind that expire, or that have no delivery left";
  const targets = lanes.flatMap(({ publishes }) =>
    publishes.entries().map(([, publish]) => targetOf(publish)),
  );
  return targets.some(({ exchange, routingKey }) =>
    catalog.reachesAny("limited", vhost, exchange, routingKey),
  )
    ? "may have left publishes behind whose copies would fill a length limit"
    : undefined;
}
