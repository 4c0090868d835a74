import { holdsAt, shortStringAt } from "../../amqp/text.ts";
import type { Consumer } from "./consumer.ts";

/** The consumers on one lane, by tag, from `basic.consume` being sent until they are cancelled there. */
export class LaneConsumers extends Map<string, Consumer> {
  private last: Consumer | undefined;

  /** The consumer whose tag is the short string at `offset`. */
  at(bytes: Buffer, offset: number): Consumer | undefined {
    const { last } = this;
    if (last && bytes[offset] === last.tag.length && holdsAt(bytes, offset + 1, last.tag)) return last;
    return (this.last = this.get(shortStringAt(bytes, offset)));
  }

  forget(consumer: Consumer): void {
    if (this.get(consumer.tag) === consumer) this.delete(consumer.tag);
    this.last = undefined;
  }
}
