/** The old node's end of a carry: it fetches, counts and acks the queues' messages. */

import { EMPTY, encodeMethod, type Method } from "../../amqp/methods.ts";
import { passiveDeclare } from "../../amqp/passive.ts";
import { Fifo } from "../../support/fifo.ts";
import { type ByteChannel, CHANNEL } from "../rabbit/byte-channel.ts";

/** Shared among the queues. It bounds what a failure in mid-move can duplicate. */
export const PREFETCH = 2000;
const LEAST_PREFETCH = 100;

export interface CarriedQueue {
  readonly name: string;
  readonly wire: string;
  /** A fanout exchange with one binding keeps the routing key, and routes no second copy for a CC header. */
  readonly exchange: string;
  /** It is read with basic.get, because the end of a consumer would delete it with what is left in it. */
  readonly polled: boolean;
  readonly deliveryLimit: number;
  mayExpire: boolean;
  /** How many were ready at the start. */
  found: number;
  fetched: number;
  confirmed: number;
  /** Why no more of it is carried. A refusal has a remedy, and an error has none. */
  stop?: { readonly why: string; readonly remedy?: string | undefined };
}

export interface Fetched {
  readonly queue: CarriedQueue;
  readonly deliveryTag: number;
  /** Its bytes, if one more return to its queue would drop it. The others' are not kept. */
  readonly spentBytes?: Buffer | undefined;
}

export type Counts = Method<"queue.declare-ok">;

export class CarryFrom {
  readonly #channel: ByteChannel;
  readonly #queues: readonly CarriedQueue[];
  /** Who waits for each answer, in the order of asking. */
  readonly #asked = new Fifo<{ queue: CarriedQueue; answered?: (counts: Counts) => void }>();
  readonly #consumers = new Map<CarriedQueue, "starting" | "live" | "cancelling">();

  constructor(channel: ByteChannel, queues: readonly CarriedQueue[]) {
    this.#channel = channel;
    this.#queues = queues;
  }

  get isStarting(): boolean {
    return [...this.#consumers.values()].includes("starting");
  }

  /** Nothing more will come. */
  get isStill(): boolean {
    return this.#consumers.size + this.#asked.length === 0;
  }

  consumes(queue: CarriedQueue): boolean {
    return this.#consumers.get(queue) === "live";
  }

  async start(): Promise<void> {
    const prefetchCount = Math.max(LEAST_PREFETCH, Math.floor(PREFETCH / this.#queues.length));
    await this.#channel.call(
      { name: "basic.qos", prefetchSize: 0, prefetchCount, global: false },
      "basic.qos-ok",
    );
    this.#queues.forEach((queue, index) => {
      this.count(queue, ({ messageCount }) => (queue.found = messageCount));
      if (queue.polled || queue.stop) return;
      const flags = { noLocal: false, noAck: false, exclusive: false, nowait: false };
      this.#channel.send({
        name: "basic.consume",
        ticket: 0,
        queue: queue.wire,
        consumerTag: String(index),
        ...flags,
        arguments: EMPTY,
      });
      this.#consumers.set(queue, "starting");
    });
  }

  count(queue: CarriedQueue, answered: (counts: Counts) => void): void {
    this.#asked.push({ queue, answered });
    this.#channel.send(passiveDeclare(queue.wire));
  }

  get(queue: CarriedQueue, count: number): void {
    for (let index = 0; index < count; index++) {
      this.#asked.push({ queue });
      this.#channel.send({ name: "basic.get", ticket: 0, queue: queue.wire, noAck: false });
    }
  }

  cancel(queue: CarriedQueue): void {
    // RabbitMQ crashes the connection over a cancel that arrives before it has sent consume-ok.
    if (this.#consumers.get(queue) !== "live") return;
    this.#consumers.set(queue, "cancelling");
    const consumerTag = String(this.#queues.indexOf(queue));
    this.#channel.send({ name: "basic.cancel", consumerTag, nowait: false });
  }

  ack(messages: readonly Fetched[], multiple: boolean): void {
    const acks = (multiple ? messages.slice(-1) : messages).map(({ deliveryTag }) =>
      encodeMethod(CHANNEL, { name: "basic.ack", deliveryTag, multiple }),
    );
    this.#channel.write(Buffer.concat(acks));
  }

  /** The queue that a message came from. */
  queueOf(method: Method<"basic.deliver" | "basic.get-ok">): CarriedQueue {
    return "consumerTag" in method ? this.#queues[Number(method.consumerTag)]! : this.#asked.peek()!.queue;
  }

  /** Takes each of the node's commands, and a message only once it has been passed on. */
  heard(method: Method): void {
    if (method.name === "queue.declare-ok") this.#asked.shift()!.answered!(method);
    else if (method.name === "basic.get-ok" || method.name === "basic.get-empty") this.#asked.shift();
    else if (method.name === "basic.consume-ok")
      this.#consumers.set(this.#queues[Number(method.consumerTag)]!, "live");
    // A node that cancels it has deleted the queue.
    else if (method.name === "basic.cancel-ok" || method.name === "basic.cancel")
      this.#consumers.delete(this.#queues[Number(method.consumerTag)]!);
  }
}
