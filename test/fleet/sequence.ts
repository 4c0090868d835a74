import type { ConfirmChannel, Message } from "amqplib";
import { until } from "../support/index.ts";
import { afterTest, open } from "./harness.ts";

interface Route {
  exchange?: string;
  routingKey: string;
  /** How many values of `x-warren-key` it goes round. */
  keys?: number;
}

/** Numbered messages from one publisher to one consumer, and the order in which they came. */
export class Sequence {
  sent = 0;
  confirmed = 0;
  longestPauseMs = 0;
  readonly received: number[] = [];
  readonly errors: string[] = [];
  /** How long the consumer takes over each message. */
  workMs = 0;
  #timer: NodeJS.Timeout | undefined;

  constructor(
    private readonly channel: ConfirmChannel,
    private readonly route: Route,
  ) {}

  static async open(url: string, route: Route) {
    const { channel } = await open(url);
    const sequence = new Sequence(channel, route);
    sequence.#watch(channel);
    afterTest(() => sequence.stop());
    return sequence;
  }

  #watch(channel: ConfirmChannel) {
    channel
      .on("error", (error) => this.errors.push(error.message))
      .on("close", () => this.errors.push("closed"));
  }

  #send() {
    const { exchange = "", routingKey, keys } = this.route;
    const number = this.sent++;
    const headers = keys ? { "x-warren-key": `key-${number % keys}` } : {};
    const sentAt = performance.now();
    this.channel.publish(
      exchange,
      routingKey,
      Buffer.from(String(number)),
      { persistent: true, headers },
      (error) => {
        if (error) this.errors.push(`message ${number}: ${error.message}`);
        this.confirmed++;
        this.longestPauseMs = Math.max(this.longestPauseMs, performance.now() - sentAt);
      },
    );
  }

  async send(count: number) {
    for (let index = 0; index < count; index++) this.#send();
    await this.channel.waitForConfirms();
    return this;
  }

  /** Sends one every `everyMs` until `stop`. */
  flow(everyMs = 10) {
    this.#timer = setInterval(() => this.errors.length === 0 && this.#send(), everyMs);
    return this;
  }

  /** Resolves once `count` more have been confirmed. */
  async more(count = 20) {
    const target = this.sent + count;
    await until(() => this.confirmed >= target || this.errors.length > 0);
  }

  stop() {
    clearInterval(this.#timer);
  }

  /** One at a time, each for `workMs`. Resolves to a way to end the consumer. */
  async consume(
    url: string,
    queue: string,
    { prefetch = 10, noAck = false, on = undefined as ConfirmChannel | undefined } = {},
  ) {
    const channel = on ?? (await open(url)).channel;
    this.#watch(channel);
    await channel.prefetch(prefetch);
    let work: Promise<unknown> = Promise.resolve();
    const take = (message: Message) => {
      this.received.push(Number(String(message.content)));
      work = work
        .then(() => this.workMs > 0 && new Promise((resolve) => setTimeout(resolve, this.workMs)))
        .then(() => noAck || channel.ack(message))
        .catch(() => {});
    };
    const { consumerTag } = await channel.consume(
      queue,
      (message) => (message ? take(message) : this.errors.push("cancelled")),
      { noAck },
    );
    return async () => {
      await channel.cancel(consumerTag);
      await work;
    };
  }

  /** Stops publishing, lets the consumer hurry, and says what went wrong. `late` came after a newer one of its key. */
  async finish() {
    this.stop();
    this.workMs = 0;
    const distinct = () => new Set(this.received).size;
    await until(
      () => (this.confirmed === this.sent && distinct() === this.sent) || this.errors.length > 0,
    ).catch(() => {});
    const newest = new Map<number, number>();
    const late = this.received.filter((number) => {
      const key = number % (this.route.keys ?? 1);
      const isLate = number < (newest.get(key) ?? -1);
      if (!isLate) newest.set(key, number);
      return isLate;
    });
    return {
      lost: this.sent - distinct(),
      duplicated: this.received.length - distinct(),
      late: late.length,
      errors: [...this.errors],
    };
  }
}

export const IN_ORDER = { lost: 0, duplicated: 0, late: 0, errors: [] };
