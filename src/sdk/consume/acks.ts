import type { Channel, Message as Delivered } from "amqplib";

/** Sends one channel's acks at the end of the tick: as a single `multiple` frame, if that covers nothing else. */
export class Acks {
  readonly #channel: Pick<Channel, "ack">;
  #due: Delivered[] = [];
  #count = 0;
  #highestTag = 0;

  constructor(channel: Pick<Channel, "ack">) {
    this.#channel = channel;
  }

  /** No delivery may be added twice. */
  add(delivered: Delivered): void {
    if (this.#due.push(delivered) === 1) process.nextTick(() => this.flush());
    this.#count++;
    this.#highestTag = Math.max(this.#highestTag, delivered.fields.deliveryTag);
  }

  flush(): void {
    const due = this.#due.sort((a, b) => a.fields.deliveryTag - b.fields.deliveryTag);
    this.#due = [];
    // Tags count up from 1, so with as many acks as the highest tag, none below it is still in hand.
    const isWhole = due.length > 1 && this.#count === this.#highestTag;
    try {
      if (isWhole) this.#channel.ack(due.at(-1)!, true);
      else for (const delivered of due) this.#channel.ack(delivered);
    } catch {
      // The channel is closing, and the messages will come again.
    }
  }
}
