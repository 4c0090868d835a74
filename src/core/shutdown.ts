import { reason } from "../amqp/refusal.ts";
import type { Client } from "./client.ts";

const STOPPING = reason("CONNECTION_FORCED", "Warren is shutting down");

/**
 * Brings one client a step nearer to a close that loses and repeats nothing. `progress` runs from 0 to 1
 * over the time allowed, and cuts each wait short in turn.
 */
export function windDownClient(client: Client, progress: number): void {
  if (client.handshake) return client.close(STOPPING);
  if (!client.isRunning) return;
  const channels = [...client.channels];
  for (const { consumers } of channels) {
    for (const consumer of consumers.byTag.values()) consumers.stop(consumer);
  }
  // A handler may need a confirm before it can ack, so publishes are taken until the last ack.
  const isConsuming = channels.some(
    ({ consumers, deliveries, transaction }) =>
      !consumers.isSettled || deliveries.unacked.size > 0 || transaction?.settlements.length,
  );
  if (isConsuming && progress < 0.7) return;
  client.refusesPublishes = true;
  if (channels.some((channel) => channel.owesClient) && progress < 0.8) return;
  // A publisher without confirms loses whatever it sends before it hears, unless that is still taken.
  client.sendClose(STOPPING);
}
