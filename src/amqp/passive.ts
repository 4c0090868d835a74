/** Declares that only ask. */

import { EMPTY, type Method } from "./methods.ts";

export function passiveDeclare(queue: string): Method<"queue.declare"> {
  const flags = { passive: true, durable: false, exclusive: false, autoDelete: false, nowait: false };
  return { name: "queue.declare", ticket: 0, queue, ...flags, arguments: EMPTY };
}

export function passiveExchange(exchange: string): Method<"exchange.declare"> {
  const flags = { passive: true, durable: false, autoDelete: false, internal: false, nowait: false };
  return { name: "exchange.declare", ticket: 0, exchange, type: "", ...flags, arguments: EMPTY };
}

/** A broker waits this long for a quorum queue's counts, and then says that it has no messages and no consumers. */
export const QUORUM_COUNT_MS = 250;
/** The broker's timer may run out a little early by the clock here. */
const TIMER_MARGIN_MS = 10;

/** False for an answer that a broker may have given without hearing from the queue. */
export function isSureCount(
  { messageCount, consumerCount }: Pick<Method<"queue.declare-ok">, "messageCount" | "consumerCount">,
  tookMs: number,
): boolean {
  return messageCount + consumerCount > 0 || tookMs < QUORUM_COUNT_MS - TIMER_MARGIN_MS;
}
