/** The receiving end of a carry: it publishes the messages, and says which of them the node has taken. */

import { EMPTY, type Method } from "../../amqp/methods.ts";
import { passiveDeclare } from "../../amqp/passive.ts";
import { NORMAL_CLOSE } from "../../amqp/refusal.ts";
import { fromText } from "../../amqp/text.ts";
import { hashText, type Stamper } from "../../core/stamps/stamp.ts";
import { messageOf } from "../../support/errors.ts";
import { Fifo } from "../../support/fifo.ts";
import { MiB } from "../../support/units.ts";
import { type ByteChannel, ChannelClosed } from "../rabbit/byte-channel.ts";
import { shellWord } from "../rabbit/connect.ts";
import type { CarriedQueue, Fetched } from "./carry-from.ts";
import type { CarrySignal } from "./carry-signal.ts";
import { bodyBytes, hasUserId, republished } from "../../core/publish/republish.ts";

const UNCONFIRMED_BYTES = 4 * MiB;

export interface CarryOwner {
  /** The id of the node that the messages came from. */
  readonly from: string;
  readonly signal: CarrySignal;
  readonly stamper: Stamper;
  /** In the order of sending. */
  confirmed(messages: readonly Fetched[]): void;
  /** The node has not taken it, or not surely. */
  declined(message: Fetched): void;
  /** None of the queue's messages is sent from now on. Without a remedy, it is an error and no refusal. */
  stopped(queue: CarriedQueue, why: string, remedy?: string): void;
}

interface Sent {
  readonly message: Fetched;
  readonly sequence: number;
  readonly sizeBytes: number;
  readonly bodySize: number;
  isTaken?: boolean;
}

export class CarryTo {
  /** How many messages it has sent. */
  published = 0;
  hasEnded = false;
  readonly channel: ByteChannel;
  readonly #queues: readonly CarriedQueue[];
  readonly #owner: CarryOwner;
  readonly #sent = new Fifo<Sent>();
  readonly #unconfirmed = new Map<number, Sent>();
  readonly #stopped = new Set<CarriedQueue>();
  #output: Buffer[] = [];
  #vhostHash = 0;
  #sequence = 0;
  #sentBytes = 0;
  #largestTaken = -1;
  #isReopening = false;

  constructor(channel: ByteChannel, queues: readonly CarriedQueue[], owner: CarryOwner) {
    this.channel = channel;
    this.#queues = queues;
    this.#owner = owner;
  }

  /** How many of them, from the first on, the node has confirmed or declined. */
  get settled(): number {
    return this.published - this.#sent.length;
  }

  get isStill(): boolean {
    return !this.#isReopening && this.#sent.length === 0;
  }

  async open(vhost: string): Promise<void> {
    const { channel } = this;
    this.#vhostHash = hashText(0, fromText(vhost));
    await channel.open(vhost);
    for (const queue of this.#queues) {
      const { wire, exchange } = queue;
      const found = await channel.attempt(passiveDeclare(wire), "queue.declare-ok");
      if (found instanceof ChannelClosed) {
        this.#stop(
          queue,
          `the new node has no such queue (${found.message})`,
          queue.name.startsWith("amq.") ? "consume it, or purge it" : "declare it there, or purge it",
        );
        continue;
      }
      const common = { ticket: 0, exchange, nowait: false, arguments: EMPTY };
      const flags = { passive: false, durable: false, autoDelete: true, internal: false };
      await channel.call(
        { name: "exchange.declare", ...common, ...flags, type: "fanout" },
        "exchange.declare-ok",
      );
      await channel.call({ name: "queue.bind", ...common, queue: wire, routingKey: "" }, "queue.bind-ok");
    }
    await channel.call({ name: "confirm.select", nowait: false }, "confirm.select-ok");
    void this.#listen().catch((error: unknown) => this.#lost(messageOf(error)));
  }

  /** A connection that closes does not wait for its channel. */
  closeChannel(isInUse: (queue: string) => boolean): void {
    for (const { exchange } of this.#queues.filter(({ name }) => !isInUse(name)))
      this.channel.send({ name: "exchange.delete", ticket: 0, exchange, ifUnused: false, nowait: true });
    this.channel.send({ name: "channel.close", ...NORMAL_CLOSE });
  }

  /**
   * Goes out with the next `flush`. A publish that closes the channel takes the confirms of those before it along,
   * so one goes alone if it is of a kind that the node has not yet taken.
   */
  async send(message: Fetched, bytes: Buffer): Promise<void> {
    const { queue } = message;
    const bodySize = bodyBytes(bytes);
    const isAlone = bodySize > this.#largestTaken || hasUserId(bytes);
    const mayGo = (): boolean =>
      isAlone ? this.isStill : !this.#isReopening && this.#sentBytes < UNCONFIRMED_BYTES;
    if (!mayGo()) await this.#flushUntil(mayGo);
    if (this.#stopped.has(queue)) return this.#owner.declined(message);
    const { from, stamper } = this.#owner;
    const how = { from, stamper, frameMax: this.channel.frameMax, vhostHash: this.#vhostHash };
    this.#output.push(republished(bytes, { exchange: queue.exchange, mandatory: true }, how));
    const sent = { message, sequence: ++this.#sequence, sizeBytes: bytes.length, bodySize };
    this.#sent.push(sent);
    this.#unconfirmed.set(sent.sequence, sent);
    this.#sentBytes += bytes.length;
    this.published++;
    if (isAlone) await this.#flushUntil(mayGo);
  }

  flush(): void {
    const output = this.#output;
    this.#output = [];
    if (output.length > 0) this.channel.write(output.length === 1 ? output[0]! : Buffer.concat(output));
  }

  #flushUntil(test: () => boolean): Promise<boolean> {
    this.flush();
    return this.#owner.signal.until(test);
  }

  async #listen(): Promise<void> {
    for (; !this.hasEnded; this.#owner.signal.changed()) {
      try {
        for (const { method } of await this.channel.batch()) {
          if (method.name === "channel.close-ok") this.hasEnded = true;
          else if (method.name === "basic.return") this.#returned(method);
          else if (method.name === "basic.ack" || method.name === "basic.nack") this.#answered(method);
        }
        this.#settle();
      } catch (error) {
        // Only a publish that went alone is known to be the one that was refused.
        if (!(error instanceof ChannelClosed) || this.#unconfirmed.size !== 1) throw error;
        await this.#reopen(error);
      }
    }
  }

  async #reopen({ message }: ChannelClosed): Promise<void> {
    const remedy = /user_id property/.test(message)
      ? `run rabbitmqctl set_user_tags ${shellWord(this.channel.username)} administrator impersonator on the new node`
      : "let the new node take it, or consume it";
    for (const sent of this.#unconfirmed.values()) this.#stop(sent.message.queue, message, remedy);
    this.#isReopening = true;
    this.#unconfirmed.clear();
    this.#settle();
    await this.channel.openChannel();
    await this.channel.call({ name: "confirm.select", nowait: false }, "confirm.select-ok");
    [this.#sequence, this.#isReopening] = [0, false];
  }

  #lost(why: string): void {
    for (const queue of this.#queues) this.#stop(queue, why);
    this.channel.destroy(why);
    this.#unconfirmed.clear();
    this.#settle();
    [this.hasEnded, this.#isReopening] = [true, false];
    this.#owner.signal.changed();
  }

  /** A return does not say which publish it is for, so none of its queue's that are still open may be acked. */
  #returned(method: Method<"basic.return">): void {
    const queue = this.#queues.find(({ exchange }) => exchange === method.exchange)!;
    for (const sent of this.#unconfirmed.values()) if (sent.message.queue === queue) sent.isTaken = false;
    this.#stop(queue, "the queue was deleted on the new node", "declare it again, or purge it");
  }

  #answered({ name, deliveryTag, multiple }: Method<"basic.ack" | "basic.nack">): void {
    for (const sequence of multiple ? this.#unconfirmed.keys() : [deliveryTag]) {
      if (sequence > deliveryTag) break;
      const sent = this.#unconfirmed.get(sequence)!;
      this.#unconfirmed.delete(sequence);
      sent.isTaken ??= name === "basic.ack";
      if (name === "basic.nack")
        this.#stop(
          sent.message.queue,
          "the new node's queue is full, or refuses publishes",
          "make room there",
        );
    }
  }

  #settle(): void {
    const taken: Fetched[] = [];
    while (this.#sent.length > 0 && !this.#unconfirmed.has(this.#sent.peek()!.sequence)) {
      const { message, sizeBytes, bodySize, isTaken } = this.#sent.shift()!;
      this.#sentBytes -= sizeBytes;
      if (isTaken) {
        taken.push(message);
        this.#largestTaken = Math.max(this.#largestTaken, bodySize);
      } else this.#owner.declined(message);
    }
    if (taken.length > 0) this.#owner.confirmed(taken);
  }

  #stop(queue: CarriedQueue, why: string, remedy?: string): void {
    if (!this.#stopped.has(queue)) this.#owner.stopped(queue, why, remedy);
    this.#stopped.add(queue);
  }
}
