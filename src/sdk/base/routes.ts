/** The queues and exchanges that the SDK keeps on a broker. Their names are a stored format. */

import { DELAY_DECLARE_MS } from "./limits.ts";
import type { Need } from "../connection/topology.ts";

const TOPICS = "warren.topics";
/** Delayed topic messages arrive here, so that one which no group wants by then is kept. */
const DUE_TOPICS = "warren.topics.due";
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

export interface Route {
  /** For errors, such as `the queue "orders"`. */
  readonly label: string;
  readonly exchange: string;
  readonly routingKey: string;
  readonly needs: readonly Need[];
  /** Steer the message to its delay queue. */
  readonly headers?: Readonly<Record<string, string>>;
}

export function deadQueueOf(queue: string): string {
  return `${queue}.dead`;
}

export function isDeadQueue(queue: string): boolean {
  return queue.endsWith(".dead");
}

function queueNeed(name: string): Need & { kind: "queue" } {
  return { id: `q${name}`, kind: "queue", name };
}

function exchangeNeed(name: string, type: string): Need & { kind: "exchange" } {
  return { id: `e${name}`, kind: "exchange", name, type };
}

function bindingNeed(name: string, exchange: string, pattern: string): Need & { kind: "binding" } {
  return { id: `b${name}\n${exchange}\n${pattern}`, kind: "binding", name, exchange, pattern };
}

const UNCLAIMED = deadQueueOf(TOPICS);
const DUE_TOPIC_NEEDS: readonly Need[] = [
  queueNeed(UNCLAIMED),
  exchangeNeed(UNCLAIMED, "fanout"),
  bindingNeed(UNCLAIMED, UNCLAIMED, ""),
  { ...exchangeNeed(DUE_TOPICS, "topic"), args: { "alternate-exchange": UNCLAIMED } },
];

export function consumerNeeds(queue: string, topics: readonly string[]): Need[] {
  // Reading dead letters should not leave a "dead.dead" behind. It is still made if one fails.
  const queues = isDeadQueue(queue) ? [queue] : [queue, deadQueueOf(queue)];
  return [
    ...queues.map(queueNeed),
    ...(topics.length > 0 ? [exchangeNeed(TOPICS, "topic"), ...DUE_TOPIC_NEEDS] : []),
    ...topics.flatMap((topic) => [TOPICS, DUE_TOPICS].map((exchange) => bindingNeed(queue, exchange, topic))),
  ];
}

export function queueRoute(queue: string, delayMs = 0): Route {
  const label = `the queue "${queue}"`;
  if (queue.startsWith(REPLY_PREFIX)) return { label, exchange: "", routingKey: queue, needs: [] };
  if (delayMs === 0) return { label, exchange: "", routingKey: queue, needs: [queueNeed(queue)] };
  // The broker cannot return a delayed message, so its queue is looked for each time.
  const needs = [{ ...queueNeed(queue), maxAgeMs: 0 }];
  return delayed(queue, { label, exchange: "", routingKey: queue, needs }, delayMs);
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
