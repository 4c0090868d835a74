/** The new node's end of a carry: it publishes the messages, and says which of them the node has taken. */

import { EMPTY, type Method } from "../../amqp/methods.ts";
import { passiveDeclare } from "../../amqp/passive.ts";
import { UserError } from "../../support/errors.ts";
import { Fifo } from "../../support/fifo.ts";
import { MiB } from "../../support/units.ts";
import { type ByteChannel, ChannelClosed, type Command } from "../rabbit/byte-channel.ts";
import { shellWord } from "../rabbit/connect.ts";
import type { CarriedQueue } from "./carry-from.ts";
import { republished } from "./republish.ts";

const UNCONFIRMED_BYTES = 4 * MiB;

/** The new node will not take one queue's messages. */
export class CarryRefused extends UserError {
  readonly queue: string;
  readonly remedy: string;

  constructor(queue: string, why: string, remedy: string) {
    super(why);
    this.queue = queue;
    this.remedy = remedy;
  }
}

export interface CarryOwner {
  /** The login on the new node. */
  readonly username: string;
  /** The id of the old node. */
  readonly from: string;
  /** The old node's delivery tags, in order. */
  confirmed(tags: readonly number[]): void;
  refused(queue: CarriedQueue, refusal: CarryRefused): void;
  changed(): void;
}

interface Sent {
  readonly queue: CarriedQueue;
  readonly deliveryTag: number;
  readonly sequence: number;
  readonly sizeBytes: number;
  outcome?: "confirmed" | "refused";
}

export class CarryTo {
  /** How many messages it has been given. */
  published = 0;
  readonly #channel: ByteChannel;
  readonly #queues: readonly CarriedQueue[];
  readonly #owner: CarryOwner;
  readonly #sent = new Fifo<Sent>();
  readonly #unconfirmed = new Map<number, Sent>();
  #output: Buffer[] = [];
  #sequence = 0;
  #sentBytes = 0;
  /** The channel is being opened again. */
  #mending = false;

  constructor(channel: ByteChannel, queues: readonly CarriedQueue[], owner: CarryOwner) {
    this.#channel = channel;
    this.#queues = queues;
    this.#owner = owner;
  }

  /** How many of them, from the first on, the node has confirmed or refused. */
  get settled(): number {
    return this.published - this.#sent.length;
  }

  get isStill(): boolean {
    return !this.#mending && this.#sent.length === 0;
  }

  get hasRoom(): boolean {
    return !this.#mending && this.#sentBytes < UNCONFIRMED_BYTES;
  }

  async prepare(): Promise<void> {
    const channel = this.#channel;
    for (const { name, wire } of this.#queues) {
      await channel.call(passiveDeclare(wire), "queue.declare-ok").catch((error: unknown) => {
        if (!(error instanceof ChannelClosed)) throw error;
        const why = `the new node has no such queue (${error.message})`;
        throw new CarryRefused(name, why, "declare it there, or purge it");
      });
    }
    for (const { wire, exchange } of this.#queues) {
      const common = { ticket: 0, exchange, nowait: false, arguments: EMPTY };
      const flags = { passive: false, durable: false, autoDelete: true, internal: false };
      await channel.call(
        { name: "exchange.declare", ...common, ...flags, type: "fanout" },
        "exchange.declare-ok",
      );
      await channel.call({ name: "queue.bind", ...common, queue: wire, routingKey: "" }, "queue.bind-ok");
    }
    await channel.call({ name: "confirm.select", nowait: false }, "confirm.select-ok");
  }

  removeExchanges(): void {
    for (const { exchange } of this.#queues)
      this.#channel.send({ name: "exchange.delete", ticket: 0, exchange, ifUnused: false, nowait: true });
  }

  /** It goes out with the next `flush`. */
  publish(queue: CarriedQueue, delivery: Command<"basic.deliver">): void {
    this.#output.push(republished(delivery, queue.exchange, this.#owner.from, this.#channel.frameMax));
    const { deliveryTag } = delivery.method;
    const sent = { queue, deliveryTag, sequence: ++this.#sequence, sizeBytes: delivery.bytes.length };
    this.#sent.push(sent);
    this.#unconfirmed.set(sent.sequence, sent);
    this.#sentBytes += sent.sizeBytes;
    this.published++;
  }

  flush(): void {
    const output = this.#output;
    this.#output = [];
    if (output.length > 0) this.#channel.write(output.length === 1 ? output[0]! : Buffer.concat(output));
  }

  /** Reads the node until the channel is closed. */
  async listen(): Promise<void> {
    for (; ; this.#owner.changed()) {
      try {
        for (const { method } of await this.#channel.batch()) {
          if (method.name === "channel.close-ok") return;
          if (method.name === "basic.return") this.#returned(method);
          else if (method.name === "basic.ack" || method.name === "basic.nack") this.#answered(method);
        }
        this.#settle();
      } catch (error) {
        // Only a publish that went alone is known to be the one that was refused.
        if (!(error instanceof ChannelClosed) || this.#unconfirmed.size !== 1) throw error;
        await this.#mend(error);
      }
    }
  }

  async #mend({ message }: ChannelClosed): Promise<void> {
    const { queue, sequence } = [...this.#unconfirmed.values()][0]!;
    const remedy = /user_id property/.test(message)
      ? `run rabbitmqctl set_user_tags ${shellWord(this.#owner.username)} administrator impersonator on the new node`
      : "let the new node take it, or consume it";
    this.#refuse(queue, message, remedy);
    this.#mending = true;
    this.#answered({ name: "basic.nack", deliveryTag: sequence, multiple: false, requeue: false });
    this.#settle();
    await this.#channel.openChannel();
    await this.#channel.call({ name: "confirm.select", nowait: false }, "confirm.select-ok");
    [this.#sequence, this.#mending] = [0, false];
  }

  /** A return does not say which publish it is for, so none of its queue's that are still open may be acked. */
  #returned(method: Method<"basic.return">): void {
    const queue = this.#queues.find(({ exchange }) => exchange === method.exchange)!;
    for (const sent of this.#unconfirmed.values()) if (sent.queue === queue) sent.outcome = "refused";
    this.#refuse(queue, "the queue was deleted on the new node", "declare it again, or purge it");
  }

  #answered({ name, deliveryTag, multiple }: Method<"basic.ack" | "basic.nack">): void {
    for (const sequence of multiple ? this.#unconfirmed.keys() : [deliveryTag]) {
      if (sequence > deliveryTag) break;
      const sent = this.#unconfirmed.get(sequence)!;
      this.#unconfirmed.delete(sequence);
      sent.outcome ??= name === "basic.ack" ? "confirmed" : "refused";
      if (name === "basic.nack")
        this.#refuse(sent.queue, "the new node's queue is full, or refuses publishes", "make room there");
    }
  }

  #settle(): void {
    const tags: number[] = [];
    for (
      let sent = this.#sent.peek();
      sent && !this.#unconfirmed.has(sent.sequence);
      sent = this.#sent.peek()
    ) {
      this.#sent.shift();
      this.#sentBytes -= sent.sizeBytes;
      if (sent.outcome === "confirmed") tags.push(sent.deliveryTag);
    }
    if (tags.length > 0) this.#owner.confirmed(tags);
  }

  #refuse(queue: CarriedQueue, why: string, remedy: string): void {
    this.#owner.refused(queue, new CarryRefused(queue.name, why, remedy));
  }
}
