/** Keeps from consumers the messages that a node is yet to be purged of. */

import type { Consumer } from "../consume/consumer.ts";
import type { Fences } from "../fences.ts";
import type { Node } from "../upstream/node.ts";
import type { Client } from "./client.ts";

/**
 * Whether a consumer still has a seat at such a queue, or a message from it. What is parked goes back to the node,
 * where the purge finds it. A consumer that cannot leave its seat would only be sent it again.
 */
export function handsOutWithheld(clients: Iterable<Client>, fences: Fences, node: Node): boolean {
  if (node.mode === "down" || !fences.hasWithheld(node.name)) return false;
  let found = false;
  for (const client of clients) {
    const isWithheld = ({ queue }: Consumer): boolean => fences.withholds(node.name, client.vhost, queue);
    for (const { consumers, deliveries } of client.channels) {
      for (const consumer of consumers.all.filter(isWithheld)) {
        if ([...consumer.seats].some(({ lane }) => lane.node === node)) found = true;
        else found = deliveries.unpark(consumer, "requeue", ({ lane }) => lane.node === node) > 0 || found;
      }
    }
  }
  return found;
}
