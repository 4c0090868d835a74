/** What the simulated clients do. Each connects again when it is closed. */

import { EMPTY, type Method } from "../../src/amqp/methods.ts";
import { passiveDeclare, passiveExchange } from "../../src/amqp/passive.ts";
import { encodeTable, stringField } from "../../src/amqp/tables.ts";
import { type ByteChannel, type ChannelOptions, type Command } from "../../src/fleet/rabbit/byte-channel.ts";
import { contentOf, encodeMessage, encodeProperties } from "../support/messages.ts";
import { ADMIN, bindingKey } from "./broker.ts";
import { EXCHANGE, type Ledger, type QueueFacts } from "./ledger.ts";
import type { Proxy } from "./proxy.ts";
import { runSession } from "./session.ts";
import type { Timeline } from "./timeline.ts";

const KEYS = ["k0", "k1", "k2"];
const QUEUES = 3;
const COMMON = { ticket: 0, nowait: false, arguments: EMPTY };

export class Clients {
  active = true;
  /** Programs that have not ended. */
  running = 0;
  private readonly users: string[] = [];
  private names = 0;

  constructor(
    private readonly timeline: Timeline,
    private readonly ledger: Ledger,
  ) {}

  private get random() {
    return this.timeline.random;
  }

  async setUp(proxy: Proxy) {
    await this.session(proxy, {}, async (channel) => {
      await channel.call(
        { ...passiveExchange(EXCHANGE), passive: false, durable: true, type: "direct" },
        "exchange.declare-ok",
      );
      for (let count = 0; count < QUEUES; count++) {
        const queue = this.ledger.add(`q${this.names++}`);
        await this.declare(proxy, channel, queue);
        await this.bind(proxy, channel, queue, this.random.pick(KEYS));
      }
    });
    await this.addUser(proxy);
  }

  start(proxy: Proxy) {
    this.repeat(400, () => this.session(proxy, {}, (channel) => this.publish(proxy, channel)));
    this.repeat(400, () => this.session(proxy, {}, (channel) => this.change(proxy, channel)));
    this.repeat(3000, () => this.consume(proxy, this.pick(), this.random.below(3000)));
    this.repeat(5000, () => this.subscribe(proxy));
    this.repeat(5000, () => (this.users.length > 0 ? this.deleteUser(proxy) : this.addUser(proxy)));
    this.repeat(2000, () => this.logIn(proxy));
  }

  /** Reads a queue to its end. */
  async empty(proxy: Proxy, queue: QueueFacts) {
    const holds = () => this.ledger.brokers.some(({ disk }) => disk.queues.get(queue.name)?.ready.length);
    if (!holds()) return;
    // One that the home no longer has may have been kept for its messages.
    await this.session(proxy, {}, (channel) =>
      channel.call({ ...passiveDeclare(queue.name), passive: false, durable: true }, "queue.declare-ok"),
    );
    for (let round = 0; round < 20 && holds(); round++) await this.consume(proxy, queue, 300, 0);
  }

  private repeat(mostRestMs: number, work: () => Promise<unknown>) {
    this.running++;
    void (async () => {
      for (await this.rest(mostRestMs); this.active; await this.rest(mostRestMs)) await work();
    })()
      .catch((error) => this.timeline.check(false, error.stack))
      .finally(() => this.running--);
  }

  private rest(mostMs: number) {
    return this.active ? this.timeline.sleep(this.random.below(mostMs)) : undefined;
  }

  private pick() {
    return this.random.pick(
      [...this.ledger.queues.values()].filter(({ unknown, exclusive }) => !unknown && !exclusive),
    );
  }

  private async session(
    proxy: Proxy,
    options: Partial<ChannelOptions>,
    work: (channel: ByteChannel) => Promise<unknown>,
    login = ADMIN,
  ) {
    const error = await runSession(proxy.connect(login, options), work);
    this.timeline.check(!error?.message.startsWith("no answer"), `a client of ${proxy.name} hangs`);
  }

  private async publish(proxy: Proxy, channel: ByteChannel) {
    await channel.call({ name: "confirm.select", nowait: false }, "confirm.select-ok");
    for (; this.active; await this.rest(250)) {
      const routingKey = this.random.pick(KEYS);
      const { body, confirmed } = this.ledger.publishing(proxy, routingKey);
      const key = stringField(String(this.random.below(20)));
      const properties = encodeProperties({
        persistent: true,
        ...(this.random.chance(0.7) && { headers: encodeTable([["x-warren-key", key]]) }),
      });
      const method = {
        name: "basic.publish",
        ticket: 0,
        exchange: EXCHANGE,
        routingKey,
        mandatory: false,
        immediate: false,
      } as const;
      channel.write(encodeMessage(1, method, properties, body, channel.frameMax));
      if ((await channel.expect("basic.ack", "basic.nack")).method.name === "basic.ack") confirmed();
    }
  }

  private async change(proxy: Proxy, channel: ByteChannel) {
    for (; this.active; await this.rest(1200)) {
      const [queue, key] = [this.pick(), this.random.pick(KEYS)];
      if (queue.busy) continue;
      queue.busy = true;
      try {
        await (queue.declared
          ? this.random.weighted<() => Promise<unknown>>([
              [1, () => this.declare(proxy, channel, queue)],
              [4, () => this.bind(proxy, channel, queue, key)],
              [2, () => this.unbind(proxy, channel, queue, key)],
              [
                2,
                () =>
                  this.remove(proxy, channel, queue, { name: "queue.purge", ...COMMON, queue: queue.name }),
              ],
              [
                1,
                () =>
                  this.remove(proxy, channel, queue, {
                    name: "queue.delete",
                    ...COMMON,
                    queue: queue.name,
                    ifEmpty: false,
                    ifUnused: false,
                  }),
              ],
            ])()
          : this.declare(proxy, channel, queue));
        queue.busy = false;
      } catch (error) {
        this.timeline.note(
          `${proxy.name}'s client gets no answer about ${queue.name}: ${(error as Error).message}`,
        );
        queue.unknown = true;
        this.ledger.add(`q${this.names++}`);
        throw error;
      }
    }
  }

  private async call(proxy: Proxy, channel: ByteChannel, method: Method & { queue: string }) {
    const what = `${proxy.name}'s client: ${method.name} ${method.queue} ${method["routingKey"] ?? ""}`;
    const beganMs = this.timeline.nowMs;
    this.timeline.note(what);
    await channel.call(method, `${method.name}-ok` as "queue.bind-ok");
    this.timeline.note(`${what} is answered`);
    return beganMs;
  }

  private async declare(proxy: Proxy, channel: ByteChannel, queue: QueueFacts) {
    const { name, exclusive } = queue;
    const beganMs = await this.call(proxy, channel, {
      ...passiveDeclare(name),
      passive: false,
      durable: !exclusive,
      exclusive,
    });
    queue.declared = this.ledger.standing(proxy, beganMs, ({ disk }) => disk.queues.has(name));
  }

  private async bind(proxy: Proxy, channel: ByteChannel, queue: QueueFacts, routingKey: string) {
    const beganMs = await this.call(proxy, channel, {
      name: "queue.bind",
      ...COMMON,
      queue: queue.name,
      exchange: EXCHANGE,
      routingKey,
    });
    const key = bindingKey({ source: EXCHANGE, destination: queue.name, routingKey });
    queue.bound.set(
      routingKey,
      this.ledger.standing(proxy, beganMs, ({ disk }) => disk.bindings.has(key)),
    );
  }

  private async unbind(proxy: Proxy, channel: ByteChannel, queue: QueueFacts, routingKey: string) {
    queue.bound.delete(routingKey);
    await this.call(proxy, channel, {
      name: "queue.unbind",
      ...COMMON,
      queue: queue.name,
      exchange: EXCHANGE,
      routingKey,
    });
  }

  private async remove(
    proxy: Proxy,
    channel: ByteChannel,
    queue: QueueFacts,
    method: Method<"queue.purge" | "queue.delete">,
  ) {
    const answered = this.ledger.removing(proxy, queue);
    if (method.name === "queue.delete") {
      queue.declared = undefined;
      queue.bound.clear();
    }
    await this.call(proxy, channel, method);
    answered();
  }

  private async consume(proxy: Proxy, queue: QueueFacts, forMs: number, workMs = this.random.pick([0, 600])) {
    let open: ByteChannel;
    const take = ({ method, bytes }: Command) => {
      if (method.name !== "basic.deliver" && method.name !== "basic.get-ok") return false;
      this.ledger.delivered(proxy, queue.name, contentOf(bytes, 0, bytes.length)!.body);
      this.timeline.after(workMs, () =>
        open.send({ name: "basic.ack", deliveryTag: method.deliveryTag, multiple: false }),
      );
      return method.name === "basic.deliver";
    };
    const polls = workMs > 0 && this.random.chance(0.3);
    await this.session(proxy, { take }, async (channel) => {
      open = channel;
      if (polls)
        await channel.call(
          { name: "basic.get", ticket: 0, queue: queue.name, noAck: false },
          "basic.get-ok",
          "basic.get-empty",
        );
      else {
        await channel.call(
          { name: "basic.qos", prefetchSize: 0, prefetchCount: workMs > 0 ? 1 : 50, global: false },
          "basic.qos-ok",
        );
        const flags = { noLocal: false, noAck: false, exclusive: false };
        await channel.call(
          { name: "basic.consume", ...COMMON, ...flags, queue: queue.name, consumerTag: "c" },
          "basic.consume-ok",
        );
      }
      await this.timeline.sleep(forMs);
    });
  }

  private async subscribe(proxy: Proxy) {
    const queue = this.ledger.add(`own${this.names++}`, true);
    await this.session(proxy, { ended: () => queue.bound.clear() }, async (channel) => {
      await this.declare(proxy, channel, queue);
      await this.bind(proxy, channel, queue, this.random.pick(KEYS));
      await this.rest(3000);
      queue.bound.clear();
    });
    this.ledger.queues.delete(queue.name);
  }

  private async addUser(proxy: Proxy) {
    const user = `u${this.names++}`;
    const made = (await proxy.write("PUT", `/users/${user}`, { password: user })) === 204;
    if (made && (await proxy.write("PUT", `/permissions/%2F/${user}`, {})) === 204) this.users.push(user);
  }

  private async deleteUser(proxy: Proxy) {
    const [user, beganMs] = [this.users.pop()!, this.timeline.nowMs];
    this.timeline.note(`${proxy.name}'s operator deletes user ${user}`);
    const status = await proxy.write("DELETE", `/users/${user}`);
    this.timeline.note(`${proxy.name}'s operator gets ${status} for user ${user}`);
    if (status !== 204) return;
    this.ledger.counts.revoked++;
    this.ledger.revoked.set(
      user,
      this.ledger.standing(proxy, beganMs, ({ disk }) => !disk.users.has(user)),
    );
  }

  private async logIn(proxy: Proxy) {
    const user = [...this.ledger.revoked.keys()].at(-1);
    const beganMs = this.timeline.nowMs;
    if (user)
      await this.session(proxy, {}, async () => this.ledger.loggedIn(proxy, user, beganMs), {
        username: user,
        password: user,
      } as any);
  }
}
