/** Passes due messages on to an exchange of the user's own, since only a client learns that one has no route. */

import { FOR_EXCHANGE } from "../base/delays.ts";
import { DeadLetterError, type WarrenError } from "../base/errors.ts";
import { failureHeaders } from "../base/headers.ts";
import { RELAY_PREFETCH } from "../base/limits.ts";
import { deadQueueOf, exchangeRoute, queueRoute } from "../base/routes.ts";
import { pauseUntil, Tally } from "../base/waits.ts";
import type { Session } from "../connection/session.ts";
import { failureOf } from "../send/failure.ts";
import { Attachment } from "./attachment.ts";
import { Delivery, type Host } from "./delivery.ts";

/** Resolves once it has stopped, and the broker goes on alone. What it holds by then goes back. */
export async function relay(session: Session, exchange: string, host: Host): Promise<void> {
  const owner = FOR_EXCHANGE + exchange;
  const feed = new Attachment(session, await session.channel(), `${owner}.due`);
  const passing = new Tally();
  const pass = async (delivery: Delivery): Promise<void> => {
    const { routingKey, messageId, headers } = delivery;
    if (feed.stopped.aborted) return;
    const route = exchangeRoute(exchange, routingKey);
    await host.sendCopy(delivery.copy(route, {})).catch(async (error: WarrenError) => {
      if (error.code !== "UNROUTABLE" && error.code !== "REFUSED") throw error;
      const cause = new DeadLetterError(error.message, { reason: error.code.toLowerCase() });
      const changes = failureHeaders(headers, owner, failureOf(owner, 0, cause));
      await host.sendCopy(delivery.copy(queueRoute(deadQueueOf(owner)), changes));
      host.report({ type: "delayed-unroutable", queue: deadQueueOf(owner), messageId, error });
    });
    delivery.ack();
  };
  try {
    const take = (delivery: Delivery): unknown => passing.track(pass(delivery)).catch(() => feed.stop());
    await feed.consume(RELAY_PREFETCH, (delivered) => take(new Delivery(feed, delivered, owner)));
    await pauseUntil(feed.ended, host.closing);
    feed.stop();
    await passing.empty();
  } finally {
    await feed.close();
  }
}
