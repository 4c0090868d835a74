import { reason } from "../../amqp/refusal.ts";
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
  // A handler may need a confirm or a reply before it can ack, so both go on until the last ack.
  let isConsuming = false;
  for (const { consumers, deliveries, transaction } of channels) {
    let unacked = deliveries.unacked.size + (transaction?.settlements.length ?? 0);
    for (const consumer of consumers.byTag.values()) {
      if (consumer.takesReplies || client.owned.isExclusive(consumer.queue)) {
        unacked -= consumer.unacked;
      } else {
        consumers.stop(consumer);
        isConsuming ||= consumers.mayStillDeliver(consumer);
      }
    }
    isConsuming ||= unacked > 0;
  }
  if (isConsuming && progress < 0.7) return;
  client.refusesPublishes = true;
  if (channels.some((channel) => channel.owesClient) && progress < 0.8) return;
  client.dismiss(STOPPING);
}
