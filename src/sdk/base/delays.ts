/** The way of a delayed message through the broker. Its queues, exchanges and headers are a stored format. */

import { DELAY_DECLARE_MS, FORWARDED_BYTES, FORWARDED_TTL_MS, RELAY_WAIT_MS } from "./limits.ts";
import { bindingNeed, exchangeNeed, holdingQueueNeed, type Need, queueNeed, type Route } from "./routes.ts";
import { DUE_TOPIC_NEEDS, DUE_TOPICS, TOPICS } from "./routes.ts";

/** Starts the names of what is kept for delayed sends to an exchange. */
export const FOR_EXCHANGE = "warren.exchange.";

/** A day, an hour, a minute, a second, and 100 ms for all that is shorter. */
const UNITS_MS = [86_400_000, 3_600_000, 60_000, 1000, 100];
const STEPS_MS = [
  ...[16, 8, 4, 2, 1].flatMap((count) => [count * 86_400_000, count * 3_600_000]),
  ...[32, 16, 8, 4, 2, 1].flatMap((count) => [count * 60_000, count * 1000]),
  ...[5, 4, 2, 1].flatMap((count) => [count * 100, count * 10]),
  5,
].sort((a, b) => b - a);

/** What steers a delay, and what a broker writes. With `x-death` it would take a second delay for a loop. */
export function isOfTheBroker(header: string): boolean {
  const written = /^x-(?:death|(?:delivery|acquired)-count|(?:first|last)-death-(?:exchange|queue|reason))$/;
  return written.test(header) || /^warren-(?:delay|after-\d+)$/.test(header);
}

type End = { owner: string; outlet: string; needs: Need[]; relayed?: string };

/** Rounds a delay up by less than a tenth, or than 10 ms. A whole number of its largest unit is exact. */
export function rungOf(delayMs: number): number {
  const unitMs = UNITS_MS.find((candidateMs) => candidateMs <= delayMs) ?? 100;
  const units = delayMs / unitMs;
  const stepMs = unitMs / (units <= 3 ? 10 : units <= 5 ? 4 : units <= 10 ? 2 : 1);
  return Math.ceil(delayMs / stepMs) * stepMs;
}

/** The waits that add up to a rung, shortest first. */
function stepsOf(leftMs: number): number[] {
  return STEPS_MS.filter((stepMs) => stepMs <= leftMs && (leftMs -= stepMs) >= 0).reverse();
}

/**
 * The message passes through one queue for each step. All in a queue wait equally long, so none is held up by a
 * longer one, and a few queues serve every delay. None has `x-expires`, which would delete it with messages inside.
 * Headers exchanges, which ignore "x-" names, lead from one to the next and leave the routing key for the way out.
 * Where the SDK may make nothing, the user has made one queue for each rung.
 */
export function delayed(route: Route, delayMs: number, declares = true): Route {
  if (delayMs === 0) return route;
  const { owner, outlet, needs, relayed } = endOf(route, declares);
  const stepsMs = declares ? stepsOf(rungOf(delayMs)) : [rungOf(delayMs)];
  const headers: Record<string, string> = {};
  const queues: string[] = [];
  // A policy that is meant for the queue may match these too, and an argument overrules it.
  const way = outlet === "" ? { "x-dead-letter-routing-key": owner } : {};
  let [from, header] = [`${owner}.delay`, "warren-delay"];
  for (const stepMs of stepsMs) {
    const isLast = stepMs === stepsMs.at(-1);
    const queue = `${owner}.${isLast ? "delay" : "wait"}.${stepMs}`;
    const next = isLast ? outlet : `${owner}.after.${stepMs}`;
    headers[header] = isLast ? String(stepMs) : `wait.${stepMs}`;
    const args = { "x-match": "all", [header]: headers[header] };
    needs.push(
      exchangeNeed(from, "headers"),
      holdingQueueNeed(queue, stepMs, next, way),
      bindingNeed(queue, from, "", args),
    );
    queues.push(queue);
    [from, header] = [next, `warren-after-${stepMs}`];
  }
  return {
    label: `${route.label}, by way of "${queues.join('", "')}"`,
    exchange: `${owner}.delay`,
    routingKey: route.routingKey,
    needs: needs.map((need) => ({ maxAgeMs: DELAY_DECLARE_MS, ...need })),
    lane: queues.join(),
    headers,
    relayed,
  };
}

/**
 * A delay queue stops for good once 32 of its messages have no route, and the broker cannot return them. So
 * `outlet` always has one, and a message's own queue is looked for at each send.
 */
function endOf({ exchange, routingKey, needs }: Route, declares: boolean): End {
  if (exchange === TOPICS) return { owner: TOPICS, outlet: DUE_TOPICS, needs: [...DUE_TOPIC_NEEDS] };
  const proven = (need: Need): Need => ({ ...need, maxAgeMs: 0, needsProof: true });
  if (exchange === "") return { owner: routingKey, outlet: "", needs: needs.map(proven) };
  const owner = FOR_EXCHANGE + exchange;
  if (!declares) return { owner, outlet: exchange, needs: [...needs] };
  // What no relay takes from `due` goes on by itself. Nobody then sees if it has a route, so `sent` keeps a copy.
  const [due, sent] = [`${owner}.due`, `${owner}.sent`];
  const bounds = { "x-message-ttl": FORWARDED_TTL_MS, "x-max-length-bytes": FORWARDED_BYTES };
  const own: Need[] = [
    holdingQueueNeed(due, RELAY_WAIT_MS, `${sent}.in`, { "x-single-active-consumer": true }),
    { ...queueNeed(sent), args: bounds },
    ...[due, sent].flatMap((name) => [
      exchangeNeed(`${name}.in`, "fanout"),
      bindingNeed(name, `${name}.in`, ""),
    ]),
    { ...bindingNeed(exchange, `${sent}.in`, ""), isToExchange: true },
  ];
  return { owner: due, outlet: `${due}.in`, needs: [...needs, ...own], relayed: exchange };
}

/** The exchange that a delivery from `exchange` was sent to. */
export function beforeDelay(exchange: string): string {
  if (exchange === DUE_TOPICS) return TOPICS;
  return exchange.replace(/^warren\.exchange\.(.+)\.(?:due|sent)\.in$/s, "$1");
}
