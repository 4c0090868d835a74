/** The queues and exchanges that the SDK keeps on a broker. Their names are a stored format. */

import { DELAY_DECLARE_MS, SUSPECT_TTL_MS } from "./limits.ts";
import type { Binding, Headers } from "./options.ts";

export const TOPICS = "warren.topics";
/** Delayed topic messages arrive here, so that one which no group wants by then is kept. */
export const DUE_TOPICS = "warren.topics.due";
/** A headers exchange ignores names that start with "x-". */
export const DELAY_HEADER = "warren-delay";

/**
 * A classic queue dead-letters without a confirm, so the next queue need not write the message to disk, and
 * a crash even seconds later loses it. These make the broker keep it until the next queue has confirmed.
 */
const DELAY_QUEUE_ARGUMENTS = {
  "x-queue-type": "quorum",
  "x-dead-letter-strategy": "at-least-once",
  "x-overflow": "reject-publish",
};

/** A direct reply-to address is no queue, and RabbitMQ returns a mandatory message that it has delivered there. */
export const REPLY_PREFIX = "amq.rabbitmq.reply-to.";

/** Something that must exist on the broker. Everything the SDK declares is durable. */
export type Need = {
  /** Unique to what is declared. */
  readonly id: string;
  readonly name: string;
  readonly args?: Headers | undefined;
  /** How long a declare is trusted. For the whole session if absent. */
  readonly maxAgeMs?: number;
  /** It is looked for, and never made. */
  readonly isForeign?: boolean;
} & (
  | {
      readonly kind: "queue";
      /** The caller chose `args`, so a queue with others will not do. */
      readonly isExact?: boolean;
      /** No later step would show that it is missing. */
      readonly needsProof?: boolean;
    }
  | { readonly kind: "exchange"; readonly type: string }
  | { readonly kind: "binding"; readonly exchange: string; readonly pattern: string }
);

export interface Route {
  /** For errors, such as `the queue "orders"`. */
  readonly label: string;
  readonly exchange: string;
  readonly routingKey: string;
  readonly needs: readonly Need[];
  /** Steer the message to its delay queue. */
  readonly headers?: Readonly<Record<string, string>>;
  /** It leads to a requester, who may have gone. */
  readonly isReply?: boolean;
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

function queueNeed(name: string, args?: Headers): Need & { kind: "queue" } {
  if (args) return { id: `q${name}\n${JSON.stringify(args)}`, kind: "queue", name, args, isExact: true };
  return { id: `q${name}`, kind: "queue", name };
}

function exchangeNeed(name: string, type: string): Need & { kind: "exchange" } {
  return { id: `e${name}`, kind: "exchange", name, type };
}

function bindingNeed(name: string, exchange: string, pattern: string): Need & { kind: "binding" } {
  return { id: `b${name}\n${exchange}\n${pattern}`, kind: "binding", name, exchange, pattern };
}

function foreign(need: Need): Need {
  return { ...need, id: `?${need.id}`, isForeign: true };
}

const UNCLAIMED = deadQueueOf(TOPICS);
const DUE_TOPIC_NEEDS: readonly Need[] = [
  queueNeed(UNCLAIMED),
  exchangeNeed(UNCLAIMED, "fanout"),
  bindingNeed(UNCLAIMED, UNCLAIMED, ""),
  { ...exchangeNeed(DUE_TOPICS, "topic"), args: { "alternate-exchange": UNCLAIMED } },
];

export interface Intake {
  readonly queue: string;
  readonly queueArguments: Headers | undefined;
  readonly topics: readonly string[];
  readonly bindings: readonly Binding[];
}

export function consumerNeeds({ queue, queueArguments, topics, bindings }: Intake): Need[] {
  return [
    queueNeed(queue, queueArguments),
    // Reading dead letters should not leave a "dead.dead" behind. It is still made if one fails.
    ...(isDeadQueue(queue) ? [] : [queueNeed(deadQueueOf(queue))]),
    ...(topics.length > 0 ? [exchangeNeed(TOPICS, "topic"), ...DUE_TOPIC_NEEDS] : []),
    ...topics.flatMap((topic) => [TOPICS, DUE_TOPICS].map((exchange) => bindingNeed(queue, exchange, topic))),
    ...bindings.flatMap(({ exchange, routingKey = "", arguments: args, type }) => {
      const need = bindingNeed(queue, exchange, routingKey);
      const binding = { ...need, id: `${need.id}\n${JSON.stringify(args)}`, args };
      return type === undefined ? [binding] : [exchangeNeed(exchange, type), binding];
    }),
  ];
}

export function queueRoute(queue: string, delayMs = 0, args?: Headers): Route {
  const route = {
    label: `the queue "${queue}"`,
    exchange: "",
    routingKey: queue,
    needs: [queueNeed(queue, args)],
  };
  if (delayMs === 0) return route;
  // The broker cannot return a delayed message, so its queue is looked for each time.
  return delayed(
    queue,
    { ...route, needs: [{ ...queueNeed(queue, args), maxAgeMs: 0, needsProof: true }] },
    delayMs,
  );
}

/** A requester's queue is its own to make. One made for it would stay behind, and refuse it when it returns. */
export function replyRoute(replyTo: string): Route {
  return { label: `the queue "${replyTo}"`, exchange: "", routingKey: replyTo, needs: [], isReply: true };
}

/** If no consumer comes back for the suspects, the broker returns them to their queue. */
export function suspectRoute(queue: string): Route {
  const name = suspectQueueOf(queue);
  const args = {
    ...DELAY_QUEUE_ARGUMENTS,
    "x-message-ttl": SUSPECT_TTL_MS,
    "x-dead-letter-exchange": "",
    "x-dead-letter-routing-key": queue,
  };
  return { ...queueRoute(name), needs: [{ ...queueNeed(name), args }] };
}

export function exchangeRoute(exchange: string, routingKey: string, delayMs = 0): Route {
  // A publish to a missing exchange would close the channel that other sends share.
  const need = foreign(exchangeNeed(exchange, ""));
  const route = {
    label: `"${routingKey}" on the exchange "${exchange}"`,
    exchange,
    routingKey,
    needs: [need],
  };
  if (delayMs === 0) return route;
  return delayed(
    `warren.exchange.${exchange}`,
    { ...route, needs: [{ ...need, maxAgeMs: DELAY_DECLARE_MS }] },
    delayMs,
  );
}

/** The same way, with nothing made. A missing queue shows when the message is returned, unless it is delayed. */
export function undeclared(route: Route): Route {
  const isChecked = (need: Need): boolean =>
    need.kind === "exchange" || (need.kind === "queue" && !!need.needsProof);
  return { ...route, needs: route.needs.filter(isChecked).map(foreign) };
}

export function topicRoute(topic: string, delayMs = 0): Route {
  const route = { label: `the topic "${topic}"`, routingKey: topic };
  if (delayMs === 0) return { ...route, exchange: TOPICS, needs: [exchangeNeed(TOPICS, "topic")] };
  const needs = DUE_TOPIC_NEEDS.map((need) => ({ ...need, maxAgeMs: DELAY_DECLARE_MS }));
  return delayed(TOPICS, { ...route, exchange: DUE_TOPICS, needs }, delayMs);
}

/** A day, an hour, a minute, a second, and 100 ms for all that is shorter. */
const LADDER_UNITS_MS = [86_400_000, 3_600_000, 60_000, 1000, 100];

/** Rounds a delay up by less than a tenth, or than 10 ms. A whole number of its largest unit is exact. */
export function rungOf(delayMs: number): number {
  const unitMs = LADDER_UNITS_MS.find((candidateMs) => candidateMs <= delayMs) ?? 100;
  const units = delayMs / unitMs;
  const stepMs = unitMs / (units <= 3 ? 10 : units <= 5 ? 4 : units <= 10 ? 2 : 1);
  return Math.ceil(delayMs / stepMs) * stepMs;
}

/**
 * The message waits in the one queue of its rung. All in a queue wait equally long, so none is held up by a
 * longer one, and the ladder bounds the number of queues. No delay queue has `x-expires`, which would delete
 * it with messages inside. The way in is a headers exchange, which leaves the routing key for the way out.
 */
function delayed(owner: string, destination: Route, delayMs: number): Route {
  const exchange = `${owner}.delay`;
  const rungMs = rungOf(delayMs);
  const queue = `${exchange}.${rungMs}`;
  const headers = { [DELAY_HEADER]: String(rungMs) };
  const args = {
    ...DELAY_QUEUE_ARGUMENTS,
    "x-message-ttl": rungMs,
    "x-dead-letter-exchange": destination.exchange,
  };
  const needs: Need[] = [
    exchangeNeed(exchange, "headers"),
    { ...queueNeed(queue), args },
    { ...bindingNeed(queue, exchange, ""), args: { "x-match": "all", ...headers } },
  ];
  return {
    ...destination,
    exchange,
    headers,
    needs: [...destination.needs, ...needs.map((need) => ({ ...need, maxAgeMs: DELAY_DECLARE_MS }))],
  };
}
