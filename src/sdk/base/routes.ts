/** The queues and exchanges that the SDK keeps on a broker. Their names are a stored format. */

import { SUSPECT_TTL_MS } from "./limits.ts";
import type { Binding, Headers } from "./options.ts";

export const TOPICS = "warren.topics";
/** Delayed topic messages arrive here, so that one which no group wants by then is kept. */
export const DUE_TOPICS = "warren.topics.due";

/** Something that must exist on the broker. Everything the SDK declares is durable. */
export interface Need {
  /** Unique to what is declared. */
  readonly id: string;
  readonly kind: "queue" | "exchange" | "binding";
  /** Of a binding, where it leads. */
  readonly name: string;
  readonly args?: Headers | undefined;
  /** An exchange's type, or a binding's exchange and pattern. */
  readonly type?: string;
  readonly from?: readonly [exchange: string, pattern: string];
  readonly isToExchange?: boolean;
  /** How long a declare is trusted. For the whole session if absent. */
  readonly maxAgeMs?: number;
  /** It is looked for, and never made. */
  readonly isForeign?: boolean;
  /** The caller chose `args`, so a queue with others will not do. */
  readonly isExact?: boolean;
  /** No later step would show that the queue is missing. */
  readonly needsProof?: boolean;
  /** A quorum queue that only the SDK uses, and so may mend. */
  readonly isHolding?: boolean;
}

export interface Route {
  /** For errors, such as `the queue "orders"`. */
  readonly label: string;
  readonly exchange: string;
  readonly routingKey: string;
  readonly needs: readonly Need[];
  /** Routes with the same one share a channel, and so hold each other up. */
  readonly lane?: string;
  /** Steer the message through its delay queues. */
  readonly headers?: Readonly<Record<string, string>>;
  /** The exchange to which a relay passes it on when it is due. */
  readonly relayed?: string | undefined;
  /** It leads to a requester, who may have gone. */
  readonly isReply?: boolean;
  /** A direct reply-to address is no queue, and RabbitMQ returns a mandatory message that it has delivered there. */
  readonly isDirect?: boolean;
}

export function deadQueueOf(queue: string): string {
  return `${queue}.dead`;
}

export function isDeadQueue(queue: string): boolean {
  return queue.endsWith(".dead");
}

export function suspectQueueOf(queue: string): string {
  return `${queue}.suspect`;
}

export function queueNeed(name: string, args?: Headers): Need {
  if (args) return { id: `q${name}\n${JSON.stringify(args)}`, kind: "queue", name, args, isExact: true };
  return { id: `q${name}`, kind: "queue", name };
}

/**
 * Holds each message for `ttlMs`. A classic queue dead-letters without a confirm, so a crash even seconds later
 * loses the message. This one keeps it until the next queue has confirmed.
 */
export function holdingQueueNeed(name: string, ttlMs: number, outlet: string, more?: Headers): Need {
  const args = {
    "x-queue-type": "quorum",
    "x-dead-letter-strategy": "at-least-once",
    "x-overflow": "reject-publish",
    "x-message-ttl": ttlMs,
    "x-dead-letter-exchange": outlet,
    ...more,
  };
  return { ...queueNeed(name), args, isHolding: true };
}

export function exchangeNeed(name: string, type: string): Need {
  return { id: `e${name}`, kind: "exchange", name, type };
}

export function bindingNeed(name: string, exchange: string, pattern: string, args?: Headers): Need {
  const id = `b${JSON.stringify([name, exchange, pattern, args])}`;
  return { id, kind: "binding", name, from: [exchange, pattern], args };
}

function foreign(need: Need): Need {
  return { ...need, id: `?${need.id}`, isForeign: true };
}

const UNCLAIMED = deadQueueOf(TOPICS);
export const DUE_TOPIC_NEEDS: readonly Need[] = [
  queueNeed(UNCLAIMED),
  exchangeNeed(UNCLAIMED, "fanout"),
  bindingNeed(UNCLAIMED, UNCLAIMED, ""),
  { ...exchangeNeed(DUE_TOPICS, "topic"), args: { "alternate-exchange": UNCLAIMED } },
];

export function consumerNeeds(
  queue: string,
  args: Headers | undefined,
  topics: string[],
  bindings: Binding[],
): Need[] {
  return [
    queueNeed(queue, args),
    // Reading dead letters should not leave a "dead.dead" behind. It is still made if one fails.
    ...(isDeadQueue(queue) ? [] : [queueNeed(deadQueueOf(queue))]),
    ...(topics.length > 0 ? [exchangeNeed(TOPICS, "topic"), ...DUE_TOPIC_NEEDS] : []),
    ...topics.flatMap((topic) => [TOPICS, DUE_TOPICS].map((exchange) => bindingNeed(queue, exchange, topic))),
    ...bindings.flatMap(({ exchange, type }) => (type === undefined ? [] : [exchangeNeed(exchange, type)])),
    ...bindings.map((binding) =>
      bindingNeed(queue, binding.exchange, binding.routingKey ?? "", binding.arguments),
    ),
  ];
}

export function queueRoute(queue: string, args?: Headers): Route {
  return { label: `the queue "${queue}"`, exchange: "", routingKey: queue, needs: [queueNeed(queue, args)] };
}

/** A requester's queue is its own to make. One made for it would stay behind, and refuse it when it returns. */
export function replyRoute(replyTo: string): Route {
  const isDirect = replyTo.startsWith("amq.rabbitmq.reply-to.");
  return { ...queueRoute(replyTo), needs: [], isReply: true, isDirect };
}

/** If no consumer comes back for the suspects, the broker returns them to their queue. */
export function suspectRoute(queue: string): Route {
  const name = suspectQueueOf(queue);
  const need = holdingQueueNeed(name, SUSPECT_TTL_MS, "", { "x-dead-letter-routing-key": queue });
  return { ...queueRoute(name), needs: [need], lane: name };
}

/** A publish to a missing exchange would close the channel that other sends share, so it is looked for. */
export function exchangeRoute(exchange: string, routingKey: string): Route {
  const label = `"${routingKey}" on the exchange "${exchange}"`;
  return { label, exchange, routingKey, needs: [foreign(exchangeNeed(exchange, ""))] };
}

export function topicRoute(topic: string): Route {
  return {
    label: `the topic "${topic}"`,
    exchange: TOPICS,
    routingKey: topic,
    needs: [exchangeNeed(TOPICS, "topic")],
  };
}

/** Unless it `declares`, the same way with nothing made. A missing queue then shows when the message is returned. */
export function allowed(declares: boolean, route: Route): Route {
  if (declares) return route;
  return {
    ...route,
    needs: route.needs.filter((need) => need.kind === "exchange" || need.needsProof).map(foreign),
  };
}
