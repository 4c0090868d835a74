import { LARGE_BYTES } from "../../amqp/frames.ts";
import { reason } from "../../amqp/refusal.ts";
import { STALLED_MS } from "../limits.ts";
import type { Client } from "./client.ts";
import type { ClientHub } from "./needs.ts";

/** Closes clients when slowing them is not enough. Their parked and unread messages go back to the nodes. */
export class Shedder {
  private readonly hub: ClientHub;
  /** For those with a large message under way: how much that was, and when it last fell. */
  private transits = new Map<Client, { readonly bytes: number; readonly sinceMs: number }>();

  constructor(hub: ClientHub) {
    this.hub = hub;
  }

  tick(): void {
    const { budget } = this.hub;
    if (budget.excessBytes > 0) this.shedHeaviest(budget.excessBytes);
    if (budget.inbound.waiting.size + budget.outbound.waiting.size > 0) this.shedStalled();
    else this.transits.clear();
  }

  private shedHeaviest(excessBytes: number): void {
    const weights = [...this.hub.clients].map((client) => ({ client, bytes: client.retainedBytes }));
    for (const { client, bytes } of weights.sort((a, b) => b.bytes - a.bytes)) {
      if (excessBytes <= 0 || bytes === 0) return;
      excessBytes -= bytes;
      this.close(
        client,
        `${bytes} bytes of unread, prefetched or uncommitted messages exceed limits.processBytes`,
      );
    }
  }

  private shedStalled(): void {
    const { clients, nowMs, budget } = this.hub;
    const before = this.transits;
    this.transits = new Map();
    for (const client of clients) {
      const bytes = client.retainedBytes - client.storedBytes;
      if (bytes < 2 * LARGE_BYTES) continue;
      const last = before.get(client);
      const sinceMs = last && bytes >= last.bytes ? last.sinceMs : nowMs;
      this.transits.set(client, { bytes, sinceMs });
      if (nowMs - sinceMs < STALLED_MS || !budget.isJammed) continue;
      const text = `${bytes} bytes lay half sent or unread for ${STALLED_MS / 1000} s, while others waited for limits.processBytes`;
      this.close(client, text);
    }
  }

  private close(client: Client, text: string): void {
    this.hub.guard(client, () => {
      client.close(reason("RESOURCE_ERROR", text));
      client.hangUp();
    });
  }
}
