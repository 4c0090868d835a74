import { passiveDeclare } from "../../amqp/passive.ts";
import type { Consumer } from "./consumer.ts";
import type { Delivery } from "./deliveries.ts";
import type { Lane } from "../upstream/lane.ts";
import { PARKED_CHECK_MS, PARKED_MS } from "../limits.ts";

/**
 * Gives back what a busy consumer has had parked for too long, where another consumer may be idle.
 * Only on classic and converted queues: on any other a requeue spends the delivery limit.
 */
export function returnStaleParked(consumer: Consumer): void {
  const { hub, client, deliveries } = consumer.channel;
  const isStale = (delivery: Delivery): boolean => hub.nowMs - delivery.parkedAtMs > PARKED_MS;
  if (hub.nowMs < consumer.nextParkedCheckMs || !isStale(consumer.parked.peek()!)) return;
  consumer.nextParkedCheckMs = hub.nowMs + PARKED_CHECK_MS;
  const queue = hub.catalog.queue(client.vhost, consumer.queue);
  // A quorum queue counts a seat that was left as a consumer, until it has applied that seat's last ack.
  const mayReturn = consumer.isConverted
    ? hub.nowMs - deliveries.settledAtMs > PARKED_MS
    : queue?.type === "classic" && !consumer.isCounted;
  if (!mayReturn || queue?.singleActive || consumer.method.exclusive) return;
  const lanes = new Set(
    consumer.parked.toArray().flatMap((delivery) => (isStale(delivery) ? [delivery.lane] : [])),
  );
  for (const lane of lanes) askNode(lane, consumer, isStale);
}

function askNode(lane: Lane, consumer: Consumer, isStale: (delivery: Delivery) => boolean): void {
  const side = lane.checkingParked ? undefined : lane.link.sideLane();
  if (!side) return;
  lane.checkingParked = true;
  const { seat, left } = consumer.place(lane.node);
  const own = consumer.isConverted ? Number(!!seat) + left.filter(({ lingers }) => lingers).length : 1;
  side.call(passiveDeclare(consumer.queue), ({ reply }) => {
    lane.checkingParked = false;
    // While messages are ready there, every other consumer is as full as this one.
    if (reply?.name !== "queue.declare-ok" || reply.consumerCount <= own || reply.messageCount > 0) return;
    const { hub, deliveries } = consumer.channel;
    const isThere = (each: Delivery): boolean => each.lane === lane && isStale(each);
    if (!consumer.parked.toArray().some(isThere)) return;
    const place = consumer.place(lane.node);
    // They came straight back, as they always will to a consumer with the highest `x-priority`.
    if (place.gaveBackAtMs > deliveries.settledAtMs && !consumer.isPinned) deliveries.sitOut(place);
    place.gaveBackAtMs = hub.nowMs;
    hub.stats.unparked += deliveries.unpark(consumer, "requeue", isThere);
  });
}
