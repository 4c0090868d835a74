/**
 * A queue and an exchange that only one channel uses. So what one RabbitMQ would answer is known as each
 * command is sent, however many are under way.
 */

import { EMPTY, type Method } from "../../src/amqp/methods.ts";
import { passiveDeclare, passiveExchange } from "../../src/amqp/passive.ts";
import type { ClientChannel } from "./model-channel.ts";
import type { World } from "./world.ts";

export class Scratch {
  /** Messages that must come back before the next answer to a later method. */
  readonly returnsDue = new Set<number>();
  private hasQueue = false;
  private hasExchange = false;
  private isBound = false;
  private depth = 0;

  constructor(
    private readonly world: World,
    private readonly channel: ClientChannel,
    private readonly name: string,
  ) {}

  act() {
    const { hasQueue, hasExchange, isBound, name } = this;
    const queue = { ticket: 0, queue: name, nowait: false };
    const binding = { ...queue, exchange: name, routingKey: "", arguments: EMPTY };
    const conditions = { ifUnused: false, ifEmpty: false };
    this.world.random.weighted<() => void>([
      [
        hasQueue ? 1 : 20,
        () => {
          this.call({ ...passiveDeclare(name), passive: false, durable: true }, this.depth);
          this.hasQueue = true;
        },
      ],
      [
        hasExchange ? 0 : 20,
        () => {
          this.call({ ...passiveExchange(name), passive: false, durable: true, type: "fanout" });
          this.hasExchange = true;
        },
      ],
      [
        hasQueue && hasExchange ? (isBound ? 2 : 10) : 0,
        () => {
          this.call({ name: isBound ? "queue.unbind" : "queue.bind", ...binding });
          this.isBound = !isBound;
        },
      ],
      [hasExchange ? 10 : 0, () => this.publish()],
      [hasQueue ? 3 : 0, () => this.get()],
      [
        hasQueue ? 2 : 0,
        () => {
          this.call({ name: "queue.purge", ...queue }, this.depth);
          this.depth = 0;
        },
      ],
      [
        hasQueue ? 1 : 0,
        () => {
          this.call({ name: "queue.delete", ...queue, ...conditions }, this.depth);
          this.hasQueue = this.isBound = false;
          this.depth = 0;
        },
      ],
      [
        hasExchange ? 1 : 0,
        () => {
          this.call({ name: "exchange.delete", ticket: 0, exchange: name, nowait: false, ifUnused: false });
          this.hasExchange = this.isBound = false;
        },
      ],
    ])();
  }

  private publish() {
    const routingKey = this.world.random.pick(["spread", "home"]);
    const id = this.channel.publish(this.name, routingKey, { isRouted: this.isBound });
    if (this.isBound) this.depth++;
    else this.returnsDue.add(id);
  }

  private get() {
    const expected = this.depth > 0 ? "basic.get-ok" : "basic.get-empty";
    this.depth = Math.max(0, this.depth - 1);
    this.call({ name: "basic.get", ticket: 0, queue: this.name, noAck: true }, this.depth, expected);
  }

  private call(method: Method, messageCount = 0, name = `${method.name}-ok`) {
    const { world } = this;
    const due = [...this.returnsDue];
    this.channel.call(method, (answer) => {
      // A proxy that stops hands out no more messages.
      if (!world.steady || this.channel.client.proxy.stoppingSinceMs !== undefined) return;
      const got = `${answer.name} ${"messageCount" in answer ? answer.messageCount : 0}`;
      world.check(got === `${name} ${messageCount}`, `${this.name}: ${got}, not ${name} ${messageCount}`);
      world.check(!due.some((id) => this.returnsDue.has(id)), `${this.name}: ${name} overtook a return`);
      if (messageCount > 0) world.reach("exact count");
      if (due.length > 0) world.reach("return before answer");
    });
  }
}
