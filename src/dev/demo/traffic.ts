/** The demo's application: an ordinary SDK sender and consumer, which know nothing of the nodes. */

import { randomUUID } from "node:crypto";
import { setTimeout as sleep } from "node:timers/promises";
import { type Client, connect } from "../../sdk/index.ts";
import { Ledger } from "./ledger.ts";

const QUEUE = "demo.orders";
export const MESSAGES_PER_SECOND = 200;
const TICK_MS = 10;
const MAX_UNCONFIRMED = 2000;
const RESEND_AFTER_MS = 1000;
/** Long enough that every node holds some messages when it is killed. */
const HANDLER_MS = 150;
const CONCURRENCY = 100;
/** All that is sent in the hour for which the SDK remembers an id. */
const REMEMBERED_IDS = MESSAGES_PER_SECOND * 3600;
const CLOSE_TIMEOUT_MS = 1000;

interface Order {
  readonly run?: string;
  readonly number: number;
  readonly sentAtMs: number;
}

export class DemoTraffic {
  readonly ledger = new Ledger();
  /** Second deliveries that the SDK kept from the handler. */
  suppressed = 0;
  /** Hears how long each send took. */
  onConfirm: (elapsedMs: number) => void = () => {};
  /** The queue may still hold orders of an earlier run. */
  private readonly run = randomUUID();
  private client: Client | undefined;
  private timer: NodeJS.Timeout | undefined;
  private unconfirmed = 0;

  async start(url: string, queueType: "classic" | "quorum"): Promise<void> {
    const client = await connect({
      url,
      name: "demo",
      queueType,
      waitForBroker: "30s",
      dedup: { maxIds: REMEMBERED_IDS },
    });
    this.client = client;
    client.on("outcome", ({ type }) => (this.suppressed += Number(type === "duplicate")));
    await client.consumeMessage<Order | null>(
      QUEUE,
      async ({ body }) => {
        await sleep(HANDLER_MS);
        if (body?.run === this.run) this.ledger.receive(body.number, body.sentAtMs);
      },
      { concurrency: CONCURRENCY },
    );

    let due = 0;
    let lastMs = performance.now();
    this.timer = setInterval(() => {
      const nowMs = performance.now();
      // After a stall it catches up by one second at most.
      due = Math.min(due + ((nowMs - lastMs) * MESSAGES_PER_SECOND) / 1000, MESSAGES_PER_SECOND);
      lastMs = nowMs;
      for (; due >= 1; due--) if (this.unconfirmed < MAX_UNCONFIRMED) void this.send(client);
    }, TICK_MS);
  }

  async stop(): Promise<void> {
    const { client } = this;
    this.client = undefined;
    clearInterval(this.timer);
    await client?.close({ timeout: CLOSE_TIMEOUT_MS });
  }

  private async send(client: Client): Promise<void> {
    const order: Order = { run: this.run, number: this.ledger.send(), sentAtMs: performance.now() };
    this.unconfirmed++;
    while (this.client) {
      try {
        await client.sendMessage(QUEUE, order, { messageId: `${this.run.slice(0, 8)}-${order.number}` });
        this.ledger.confirm(order.number, performance.now());
        this.onConfirm(performance.now() - order.sentAtMs);
        break;
      } catch {
        // No node was up for the whole timeout. Its id makes it safe to send again.
        await sleep(RESEND_AFTER_MS);
      }
    }
    this.unconfirmed--;
  }
}
