import { type ChannelModel, connect, type ConsumeMessage, type Options } from "amqplib";
import { until } from "../support/index.ts";

const TICK_MS = 10;
const MAX_UNCONFIRMED = 200;
const MAX_MESSAGES = 20_000_000;

export interface Route {
  exchange?: string;
  routingKey: string;
  headers?: (id: number) => object;
}

/** Numbers every message and accounts for it. Its clients never reconnect, and whatever they see is an error. */
export class Ledger {
  readonly errors: string[] = [];
  confirmed = 0;
  /** The longest that one publisher has waited for its next confirm. */
  longestGapMs = 0;
  /** Told of each delivery, and of the address that it came through. */
  onDelivery: ((id: number, message: ConsumeMessage, url: string) => void) | undefined;
  /** Told of each confirm, and of when its message was sent. */
  onConfirm: ((id: number, routingKey: string, sentAtMs: number) => void) | undefined;
  /** Messages that may be lost or repeated. They are counted apart, by their cause. */
  readonly excused = new Map<number, string>();
  #sent = 0;
  #publishing = true;
  #closing = false;
  readonly #isConfirmed = new Uint8Array(MAX_MESSAGES);
  readonly #deliveries = new Uint8Array(MAX_MESSAGES);
  readonly #connections: ChannelModel[] = [];
  readonly #timers: NodeJS.Timeout[] = [];
  readonly #publishers: { routingKey: string; confirmed: number; unconfirmed: number }[] = [];

  async channel(url: string) {
    const connection = await connect(url, { noDelay: true });
    this.#connections.push(connection);
    connection
      .on("error", () => {})
      .on("close", (error) => this.#error(`connection closed: ${error?.message}`));
    const channel = await connection.createConfirmChannel();
    channel.on("error", (error) => this.#error(error.message));
    return channel.on("return", ({ content }) =>
      this.#error(`message ${content.readUInt32BE()} was unroutable`),
    );
  }

  /** Sends `perTick` persistent messages every 10 ms until `finish`. */
  async publish(url: string, { exchange = "", routingKey, headers }: Route, perTick = 1) {
    const channel = await this.channel(url);
    const publisher = { routingKey, confirmed: 0, unconfirmed: 0 };
    let waitingSince = 0;
    this.#publishers.push(publisher);
    const send = () => {
      const id = this.#sent++;
      const sentAtMs = performance.now();
      const body = Buffer.alloc(64);
      body.writeUInt32BE(id);
      if (publisher.unconfirmed++ === 0) waitingSince = performance.now();
      const options: Options.Publish = { persistent: true, mandatory: true, headers: headers?.(id) };
      channel.publish(exchange, routingKey, body, options, (error) => {
        publisher.unconfirmed--;
        if (error) return this.#error(`message ${id} was not confirmed: ${error.message}`);
        this.longestGapMs = Math.max(this.longestGapMs, performance.now() - waitingSince);
        waitingSince = performance.now();
        this.#isConfirmed[id] = 1;
        this.confirmed++;
        publisher.confirmed++;
        this.onConfirm?.(id, routingKey, sentAtMs);
      });
    };
    const timer = setInterval(() => {
      const room = Math.min(perTick, MAX_UNCONFIRMED - publisher.unconfirmed, MAX_MESSAGES - this.#sent);
      for (let count = 0; count < room && this.#publishing; count++) send();
    }, TICK_MS);
    channel.on("close", () => clearInterval(timer));
    this.#timers.push(timer);
  }

  /** Keeps each message unacked for `holdMs`. */
  async consume(url: string, queue: string, holdMs = 0) {
    const channel = await this.channel(url);
    await channel.prefetch(200 + holdMs / TICK_MS);
    await this.#receive(channel, queue, url, holdMs);
  }

  /** Consumes from an exclusive queue bound to the exchange. */
  async subscribe(url: string, exchange: string) {
    const channel = await this.channel(url);
    const { queue } = await channel.assertQueue("", { exclusive: true });
    await channel.bindQueue(queue, exchange, "");
    await this.#receive(channel, queue, url);
    return queue;
  }

  /** Resolves once each publisher has had a confirm for something that it sent after this call. */
  async flowing() {
    const targets = this.#publishers.map(({ confirmed, unconfirmed }) => confirmed + unconfirmed + 20);
    await this.#until(
      () => this.#publishers.every(({ confirmed }, index) => confirmed >= targets[index]),
      "confirms flow",
    );
  }

  /** Resolves once all that has been confirmed so far has arrived. */
  async caughtUp() {
    const owed: number[] = [];
    for (let id = 0; id < this.#sent; id++) if (this.#isConfirmed[id] && !this.#deliveries[id]) owed.push(id);
    await this.#until(() => owed.every((id) => this.#deliveries[id] > 0), "what was confirmed has arrived");
  }

  /** What its clients are waiting for. */
  get backlog() {
    return { publishers: this.#publishers, undelivered: this.#count().lost };
  }

  exceptions(cause: string) {
    return this.#count(cause);
  }

  /** Stops publishing, waits for what is owed, and closes the clients. */
  async finish() {
    this.#publishing = false;
    const settled = () => this.#publishers.every(({ unconfirmed }) => unconfirmed === 0);
    await this.#until(settled, "every publish is settled").catch((error) => this.#error(error.message));
    // What does not arrive is counted below.
    await this.#until(() => this.#count().lost === 0, "every message has arrived").catch(() => {});
    await this.close();
    return { ...this.#count(), errors: this.errors };
  }

  async close() {
    this.#closing = true;
    this.#timers.forEach(clearInterval);
    await Promise.allSettled(this.#connections.splice(0).map((connection) => connection.close()));
  }

  async #receive(channel: Awaited<ReturnType<Ledger["channel"]>>, queue: string, url: string, holdMs = 0) {
    let isOpen = true;
    channel.on("close", () => (isOpen = false));
    await channel.consume(queue, (message) => {
      if (!message) return this.#error(`the consumer of ${queue} was cancelled`);
      const id = message.content.readUInt32BE();
      this.#deliveries[id] = Math.min(255, this.#deliveries[id] + 1);
      this.onDelivery?.(id, message, url);
      const ack = () => this.#closing || !isOpen || channel.ack(message);
      if (holdMs > 0) setTimeout(ack, holdMs);
      else ack();
    });
  }

  async #until(condition: () => boolean, what: string) {
    await until(() => condition() || this.errors.length > 0, { what, intervalMs: 50 });
    if (!condition()) throw new Error(`not true that ${what}: ${this.errors.slice(0, 3).join("; ")}`);
  }

  #count(cause?: string) {
    let [lost, duplicated] = [0, 0];
    for (let id = 0; id < this.#sent; id++) {
      if (this.#deliveries[id] === 1 || this.excused.get(id) !== cause) continue;
      if (this.#isConfirmed[id] && this.#deliveries[id] === 0) lost++;
      duplicated += Math.max(0, this.#deliveries[id] - 1);
    }
    return { lost, duplicated };
  }

  #error(text: string) {
    if (!this.#closing && this.errors.length < 1000) this.errors.push(text);
  }
}
