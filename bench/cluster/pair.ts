import { type AmqpConnectionManager, type Channel, connect } from "amqp-connection-manager";
import { until } from "../../test/support/index.ts";

export const MESSAGES_PER_SECOND = 20;
export const PREFETCH = 20;
const RECONNECT = { heartbeatIntervalInSeconds: 5, reconnectTimeInSeconds: 0.1 };

/**
 * One queue's publisher and consumer, each on a connection of its own. They reconnect at once, and the
 * publisher sends again what was not confirmed.
 */
export class Pair {
  readonly counts = { closes: 0, duplicates: 0, reordered: 0, lost: 0, confirmGapMs: 0, deliveryGapMs: 0 };
  readonly #managers: AmqpConnectionManager[] = [];
  readonly #received = new Set<number>();
  readonly #queue: string;
  #timer: NodeJS.Timeout | undefined;
  #sent = 0;
  #confirmed = 0;

  constructor(queue: string) {
    this.#queue = queue;
  }

  async consume(url: string) {
    const channel = await this.#open(url);
    let newest = -1;
    const arrived = this.#gapsOf("deliveryGapMs");
    await channel.consume(
      this.#queue,
      (message) => {
        const number = message.content.readUInt32BE();
        if (this.#received.has(number)) this.counts.duplicates++;
        else if (number < newest) this.counts.reordered++;
        newest = Math.max(newest, number);
        this.#received.add(number);
        arrived();
        channel.ack(message);
      },
      { prefetch: PREFETCH },
    );
  }

  async publish(url: string) {
    const channel = await this.#open(url);
    const confirmed = this.#gapsOf("confirmGapMs");
    const send = async (body: Buffer): Promise<void> => {
      try {
        await channel.sendToQueue(this.#queue, body, { persistent: true });
      } catch {
        return this.#managers.length > 0 ? send(body) : undefined;
      }
      this.#confirmed++;
      confirmed();
    };
    this.#timer = setInterval(() => {
      const body = Buffer.alloc(1024);
      body.writeUInt32BE(this.#sent++);
      void send(body);
    }, 1000 / MESSAGES_PER_SECOND);
  }

  /** Until all that has been sent so far is confirmed and has arrived, or it is given up. */
  async caughtUp() {
    const sent = this.#sent;
    const missing = () =>
      Array.from({ length: sent }).filter((_, number) => !this.#received.has(number)).length;
    const options = { timeoutMs: 150_000, intervalMs: 200 };
    await until(() => this.#confirmed >= sent && missing() === 0, options).catch(() => {});
    this.counts.lost = missing();
  }

  async close() {
    clearInterval(this.#timer);
    await Promise.all(this.#managers.splice(0).map((manager) => manager.close()));
  }

  #gapsOf(measure: "confirmGapMs" | "deliveryGapMs") {
    let lastAt: number | undefined;
    return () => {
      const now = performance.now();
      this.counts[measure] = Math.max(this.counts[measure], now - (lastAt ?? now));
      lastAt = now;
    };
  }

  async #open(url: string) {
    const manager = connect([url], { ...RECONNECT, connectionOptions: { noDelay: true, timeout: 2000 } });
    this.#managers.push(manager.on("disconnect", () => this.counts.closes++));
    const channel = manager.createChannel().on("error", () => {});
    await channel.waitForConnect();
    return channel;
  }
}

/** A consumer of a queue that goes with its connection or its broker, which it declares each time it connects. */
export async function subscribe(url: string, kind: "exclusive" | "autoDelete") {
  const manager = connect([url], { ...RECONNECT, connectionOptions: { noDelay: true, timeout: 2000 } });
  const subscriber = { closes: 0, close: () => manager.close() };
  manager.on("disconnect", () => subscriber.closes++);
  const setup = async (channel: Channel) => {
    const { queue } = await channel.assertQueue("", { durable: false, [kind]: true });
    await channel.consume(queue, () => {});
  };
  await manager
    .createChannel({ setup })
    .on("error", () => {})
    .waitForConnect();
  return subscriber;
}
