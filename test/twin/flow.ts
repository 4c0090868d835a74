/** A stream of numbered messages from one client to another. The same flow runs behind each proxy. */

import type { Channel, ChannelModel, ConfirmChannel, Options } from "amqplib";
import type { Random } from "../support/random.ts";
import { until } from "../support/until.ts";
import { Client, type Setup } from "./client.ts";

const QUEUES = {
  classic: { durable: true, arguments: { "x-queue-type": "classic" } },
  quorum: { durable: true, arguments: { "x-queue-type": "quorum" } },
  stream: { durable: true, arguments: { "x-queue-type": "stream" } },
  transient: { durable: false },
  "auto-delete": { durable: false, autoDelete: true },
  exclusive: { durable: false, exclusive: true },
} satisfies Record<string, Options.AssertQueue>;
const DIRECT_REPLIES = "amq.rabbitmq.reply-to";
/** A short-lived publisher runs once for this many messages. */
const BATCH = 5;
/** A declarer that takes longer is waiting for its queue's broker. */
const DECLARER_MS = 1000;

export interface Kind {
  queue: keyof typeof QUEUES;
  declarer: "consumer" | "publisher" | "third";
  noAck: boolean;
  /** A request counts once its reply has come. */
  publisher: "confirms" | "plain" | "transactions" | "short-lived" | "direct-rpc" | "queue-rpc";
}

const ALWAYS: Kind[] = [
  { queue: "quorum", declarer: "consumer", noAck: false, publisher: "confirms" },
  { queue: "exclusive", declarer: "consumer", noAck: false, publisher: "confirms" },
  { queue: "auto-delete", declarer: "third", noAck: false, publisher: "confirms" },
  { queue: "transient", declarer: "publisher", noAck: false, publisher: "confirms" },
  { queue: "classic", declarer: "third", noAck: true, publisher: "plain" },
  { queue: "classic", declarer: "consumer", noAck: false, publisher: "direct-rpc" },
  { queue: "quorum", declarer: "consumer", noAck: false, publisher: "queue-rpc" },
  { queue: "classic", declarer: "publisher", noAck: false, publisher: "short-lived" },
];

export function pickKinds(random: Random, extra: number): Kind[] {
  const picked = Array.from({ length: extra }, (): Kind => {
    const queue = random.pick(Object.keys(QUEUES) as Kind["queue"][]);
    return {
      queue,
      declarer: queue === "exclusive" ? "consumer" : random.pick(["consumer", "publisher", "third"] as const),
      noAck: queue !== "stream" && random.chance(0.3),
      publisher: random.pick(["confirms", "plain", "transactions", "transactions", "short-lived"] as const),
    };
  });
  return [...ALWAYS, ...picked];
}

export function describeKind({ queue, declarer, noAck, publisher }: Kind) {
  return `${queue} queue of its ${declarer}, ${noAck ? "no_ack" : "acks"}, ${publisher}`;
}

export class Flow {
  readonly clients: Record<string, Client>;
  readonly arrived = new Set<number>();
  /** When each was last handed over. */
  readonly sentAtMs: number[] = [];
  newest = -1;
  /** What the application has yet to hand over. */
  #unsent: number[] = [];
  #send: (() => void) | undefined;

  constructor(
    readonly name: string,
    readonly kind: Kind,
  ) {
    const roles = [...new Set([kind.declarer, "consumer", "publisher"])];
    this.clients = Object.fromEntries(roles.map((role) => [role, new Client(`${name}.${role}`)]));
  }

  /** The declarer comes first in `clients`. A short-lived publisher goes to `laterUrl` after its first run. */
  start(role: string, url: string, laterUrl: string) {
    const client = this.clients[role];
    if (role === "publisher" && this.kind.publisher === "short-lived")
      return this.#publishBriefly(client, url, laterUrl);
    const setup: Setup = async (connection, fail) => {
      const confirms = role === "publisher" && this.kind.publisher === "confirms";
      const channel = await (confirms ? connection.createConfirmChannel() : connection.createChannel());
      channel.on("error", fail);
      // Nobody else can know that an auto-delete queue went with its consumer.
      const mustDeclare =
        role === "consumer" && this.kind.queue === "auto-delete" && /404/.test(client.lastError);
      if (role === this.kind.declarer || mustDeclare) await this.#declare(channel);
      if (role === "consumer") await this.#consume(channel, fail);
      if (role === "publisher") await this.#untilDeclared().then(() => this.#publish(channel, fail));
    };
    void client.run(url, setup);
  }

  offer(id: number) {
    this.#unsent.push(id);
    this.#send?.();
  }

  stop() {
    this.#send = undefined;
    for (const client of Object.values(this.clients)) client.stop();
  }

  #declare(channel: Channel) {
    return channel.assertQueue(this.name, QUEUES[this.kind.queue]);
  }

  /** Which of two clients that were closed is back first is chance, and would decide what a flow loses. */
  async #untilDeclared() {
    const { declarer } = this.kind;
    const isBack = () => declarer === "publisher" || this.clients[declarer].isReady;
    await until(isBack, { intervalMs: 10, timeoutMs: DECLARER_MS }).catch(() => {});
  }

  #put(channel: Channel, id: number, options: Options.Publish = {}, confirmed?: (error: unknown) => void) {
    const body = Buffer.from(String(id));
    this.sentAtMs[id] = performance.now();
    (channel as ConfirmChannel).sendToQueue(this.name, body, { persistent: true, ...options }, confirmed);
  }

  #arrive(content: Buffer) {
    const id = Number(content);
    this.arrived.add(id);
    this.newest = Math.max(this.newest, id);
  }

  async #consume(channel: Channel, fail: (why: unknown) => void) {
    const { noAck, queue } = this.kind;
    await channel.prefetch(50);
    const options = { noAck, arguments: queue === "stream" ? { "x-stream-offset": "first" } : {} };
    await channel.consume(
      this.name,
      (message) => {
        if (!message) return fail("cancelled");
        const { content, properties } = message;
        this.clients.consumer.progressed();
        if (!properties.replyTo) this.#arrive(content);
        try {
          if (properties.replyTo) channel.sendToQueue(properties.replyTo, content);
          if (!noAck) channel.ack(message);
        } catch (error) {
          fail(error);
        }
      },
      options,
    );
  }

  async #publish(channel: Channel, fail: (why: unknown) => void) {
    const style = this.kind.publisher;
    const client = this.clients.publisher;
    let replyTo: string | undefined;
    if (style.endsWith("rpc")) {
      replyTo =
        style === "direct-rpc" ? DIRECT_REPLIES : (await channel.assertQueue("", QUEUES.exclusive)).queue;
      const onReply = (message: { content: Buffer } | null) => {
        if (!message) return fail("cancelled");
        this.#arrive(message.content);
        client.progressed();
      };
      await channel.consume(replyTo, onReply, { noAck: true });
    }
    if (style === "transactions") await transact(channel, SELECT);
    const settled = (ids: number[]) => (error: unknown) => {
      if (error) this.#unsent.unshift(...ids);
      else client.progressed();
    };
    let isCommitting = false;
    const send = () => {
      if (isCommitting) return;
      const ids = this.#unsent.splice(0);
      for (const id of ids) this.#put(channel, id, { replyTo }, settled([id]));
      if (style !== "transactions") return;
      isCommitting = true;
      void transact(channel, COMMIT)
        .then(() => settled(ids)(undefined), settled(ids))
        .then(() => (isCommitting = false));
    };
    this.#send = () => {
      const ids = [...this.#unsent];
      try {
        send();
      } catch (error) {
        this.#unsent = ids;
        fail(error);
      }
    };
  }

  /** It takes a close-ok to mean that its messages are with the broker. */
  #publishBriefly(client: Client, firstUrl: string, laterUrl: string) {
    let isRunning = false;
    const run = async (ids: number[]) => {
      const connection: ChannelModel = await client.connect(client.isReady ? laterUrl : firstUrl);
      const broken = new Promise((_, reject) => connection.on("close", (error) => error && reject(error)));
      const work = async () => {
        const channel = (await connection.createChannel()).on("error", () => {});
        if (this.kind.declarer === "publisher") await this.#declare(channel);
        else await this.#untilDeclared();
        for (const id of ids) this.#put(channel, id);
        await channel.close();
      };
      const close = () => connection.close();
      await Promise.race([broken, work().finally(close)]);
      client.progressed();
    };
    void run([]).then(() => (client.isReady = true));
    this.#send = () => {
      if (isRunning || this.#unsent.length < BATCH) return;
      isRunning = true;
      const ids = this.#unsent.splice(0);
      void run(ids)
        .catch(() => this.#unsent.unshift(...ids))
        .then(() => (isRunning = false));
    };
  }
}

const SELECT = (90 << 16) | 10;
const COMMIT = (90 << 16) | 20;

/** amqplib has the methods, and no call for them. */
function transact(channel: Channel, method: number): Promise<unknown> {
  return (channel as any).rpc(method, {}, method + 1);
}
