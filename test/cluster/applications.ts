/** Applications with temporary queues. They reconnect at once and declare again, and count all that they notice. */

import { setTimeout as sleep } from "node:timers/promises";
import { type AmqpConnectionManager, type Channel, connect } from "amqp-connection-manager";
import { until } from "../support/index.ts";

const RECONNECT = { heartbeatIntervalInSeconds: 5, reconnectTimeInSeconds: 0.1 };
const EVERY_MS = 50;
const CALL_TIMEOUT_MS = 5000;
const DIRECT = "amq.rabbitmq.reply-to";

export class Applications {
  readonly counts = { closes: 0, nacks: 0, failedCalls: 0, missed: 0, duplicates: 0, reordered: 0 };
  /** The longest gap between two messages or replies, by the kind of client. */
  readonly pausesMs: Record<string, number> = {};
  calls = 0;
  readonly #managers: AmqpConnectionManager[] = [];
  readonly #received: Set<number>[] = [];
  readonly #loops: Promise<void>[] = [];
  #published = 0;
  #isRunning = true;
  #turn = 0;
  #recentPauseMs = 0;

  /** Clients take the URLs in turn. */
  constructor(private readonly urls: string[]) {}

  /** `copies` of each kind of client, so that every broker gets one. */
  async start(copies: number) {
    const each = async (begin: () => Promise<unknown>) => {
      for (let copy = 0; copy < copies; copy++) await begin();
    };
    for (const kind of ["exclusive", "autoDelete"] as const)
      for (const noAck of [true, false]) await each(() => this.#subscribe(kind, noAck));
    await each(() => this.#serve());
    for (const isDirect of [true, false]) await each(() => this.#call(isDirect));
    await this.#publish();
    return this;
  }

  /** Until every subscriber and the callers have had something new. */
  async flowing() {
    const [newest, calls] = [this.#published, this.calls];
    await until(() => this.calls > calls + 20 && this.#received.every((seen) => seen.has(newest)));
  }

  /** Since the last call. */
  takeLongestPauseMs() {
    const longest = this.#recentPauseMs;
    this.#recentPauseMs = 0;
    return longest;
  }

  async finish() {
    this.#isRunning = false;
    await Promise.all(this.#loops);
    const hasLast = () => this.#received.every((seen) => seen.has(this.#published - 1));
    await until(hasLast, { timeoutMs: 10_000 }).catch(() => {});
    for (const seen of this.#received) this.counts.missed += this.#published - seen.size;
    await Promise.all(this.#managers.splice(0).map((manager) => manager.close()));
    return this.counts;
  }

  async #open(setup: (channel: Channel) => Promise<unknown>) {
    const url = this.urls[this.#turn++ % this.urls.length];
    const manager = connect([url], { ...RECONNECT, connectionOptions: { noDelay: true, timeout: 2000 } });
    this.#managers.push(manager.on("disconnect", () => this.counts.closes++));
    const channel = manager.createChannel({ setup }).on("error", () => {});
    await channel.waitForConnect();
    return channel;
  }

  #pulse(kind: string) {
    let lastAt: number | undefined;
    return () => {
      const now = performance.now();
      const pauseMs = Math.round(now - (lastAt ?? now));
      this.pausesMs[kind] = Math.max(this.pausesMs[kind] ?? 0, pauseMs);
      this.#recentPauseMs = Math.max(this.#recentPauseMs, pauseMs);
      lastAt = now;
    };
  }

  #repeat(work: () => Promise<unknown>) {
    const loop = async () => {
      while (this.#isRunning) await Promise.all([work(), sleep(EVERY_MS)]);
    };
    this.#loops.push(loop());
  }

  async #subscribe(kind: "exclusive" | "autoDelete", noAck: boolean) {
    const [seen, arrived] = [new Set<number>(), this.#pulse("subscribers")];
    let newest = -1;
    this.#received.push(seen);
    await this.#open(async (channel) => {
      const { queue } = await channel.assertQueue("", { durable: false, [kind]: true });
      await channel.bindQueue(queue, "amq.fanout", "");
      await channel.prefetch(10);
      const take = (message: any) => {
        if (!message) return;
        const number = Number(message.content);
        if (seen.has(number)) this.counts.duplicates++;
        else if (number < newest) this.counts.reordered++;
        newest = Math.max(newest, number);
        seen.add(number);
        arrived();
        // It always has some messages unacked, as a busy handler does.
        if (!noAck) setTimeout(() => ignoringClose(() => channel.ack(message)), 2 * EVERY_MS);
      };
      await channel.consume(queue, take, { noAck });
    });
  }

  async #publish() {
    const channel = await this.#open(async () => {});
    this.#repeat(() =>
      channel
        .publish("amq.fanout", "", Buffer.from(String(this.#published++)))
        .catch(() => this.counts.nacks++),
    );
  }

  #serve() {
    return this.#open(async (channel) => {
      await channel.assertQueue("calls", { arguments: { "x-queue-type": "quorum" } });
      await channel.prefetch(10);
      const answer = (message: any) => {
        const { replyTo, correlationId } = message.properties;
        channel.sendToQueue(replyTo, message.content, { correlationId });
        channel.ack(message);
      };
      await channel.consume("calls", (message) => setTimeout(() => ignoringClose(() => answer(message)), 20));
    });
  }

  async #call(isDirect: boolean) {
    const answered = this.#pulse(isDirect ? "direct reply-to" : "reply queues");
    const awaited = new Map<string, () => void>();
    let [replyTo, serial] = [DIRECT, 0];
    const channel = await this.#open(async (opened) => {
      if (!isDirect) replyTo = (await opened.assertQueue("", { exclusive: true })).queue;
      await opened.consume(replyTo, (reply) => awaited.get(reply?.properties.correlationId)?.(), {
        noAck: true,
      });
    });
    this.#repeat(async () => {
      const correlationId = String(serial++);
      const isAnswered = await new Promise((resolve) => {
        const timer = setTimeout(resolve, CALL_TIMEOUT_MS, false);
        awaited.set(correlationId, () => {
          clearTimeout(timer);
          resolve(true);
        });
        channel
          .sendToQueue("calls", Buffer.from("x"), { replyTo, correlationId })
          .catch(() => this.counts.nacks++);
      });
      awaited.delete(correlationId);
      this.calls++;
      if (isAnswered) answered();
      else this.counts.failedCalls++;
    });
  }
}

function ignoringClose(work: () => void) {
  try {
    work();
  } catch {
    // The close is counted where it is heard of.
  }
}
