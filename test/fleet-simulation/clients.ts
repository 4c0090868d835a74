/** What the simulated clients do. Each connects again when it is closed. */

import { EMPTY, type Method } from "../../src/amqp/methods.ts";
import { passiveDeclare, passiveExchange } from "../../src/amqp/passive.ts";
import { encodeTable, stringField } from "../../src/amqp/tables.ts";
import { type ByteChannel, type ChannelOptions, type Command } from "../../src/fleet/rabbit/byte-channel.ts";
import { contentOf, encodeMessage, encodeProperties } from "../support/messages.ts";
import type { Access } from "./access.ts";
import { ADMIN, bindingKey } from "./broker.ts";
import { idOf, type Outcome } from "./custody.ts";
import { delayArguments } from "./dead-letter.ts";
import { EXCHANGE, type Ledger, type QueueFacts } from "./ledger.ts";
import { qualify } from "./names.ts";
import type { Proxy } from "./proxy.ts";
import { remove, runSession } from "./session.ts";
import type { Timeline } from "./timeline.ts";

const KEYS = ["k0", "k1", "k2"];
const QUEUES = 3;
const COMMON = { ticket: 0, nowait: false, arguments: EMPTY };
/** Its messages expire into the first queue, which is purged like any other and never deleted. */
export const DELAY = "delay";
const WORK = "q0";

type Habit = "quick" | "slow" | "polls" | "holds" | "rejects" | "no_ack";

export class Clients {
  active = true;
  /** Programs that have not ended. */
  running = 0;
  private names = 0;
  private readonly delayMs: number | undefined;

  constructor(
    private readonly timeline: Timeline,
    private readonly ledger: Ledger,
    private readonly access: Access,
  ) {
    this.delayMs = this.random.pick([undefined, 500, 2500]);
  }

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
      if (!this.delayMs) return;
      this.ledger.custody.track(DELAY, { deadLettersTo: WORK });
      await channel.call(
        { ...durable(DELAY), arguments: delayArguments(this.delayMs, WORK) },
        "queue.declare-ok",
      );
    });
    await this.access.change(proxy);
  }

  start(proxy: Proxy, hasTenants: boolean) {
    const habits: Habit[] = [
      "quick",
      "quick",
      "quick",
      "slow",
      "slow",
      "polls",
      "holds",
      "rejects",
      "no_ack",
    ];
    this.repeat(400, () => this.session(proxy, {}, (channel) => this.publish(proxy, channel)));
    this.repeat(400, () => this.session(proxy, {}, (channel) => this.change(proxy, channel)));
    this.repeat(3000, () =>
      this.consume(proxy, this.pick(), this.random.below(3000), this.random.pick(habits)),
    );
    this.repeat(5000, () => this.subscribe(proxy));
    this.repeat(5000, () => this.access.change(proxy));
    this.repeat(2000, () => this.access.trespass(proxy));
    if (hasTenants) this.repeat(4000, () => this.rent(proxy));
  }

  /** Reads a queue to its end. */
  async empty(proxy: Proxy, queue: QueueFacts) {
    const holder = () => this.ledger.brokers.find(({ disk }) => disk.queues.get(queue.name)?.ready.length);
    if (!holder()) return;
    // One that the home no longer has may have been kept for its messages.
    await this.session(proxy, {}, (channel) => channel.call(durable(queue.name), "queue.declare-ok"));
    for (let round = 0; round < 20 && holder(); round++) await this.consume(proxy, queue, 300, "quick");
    this.timeline.check(!holder(), `no consumer gets what ${queue.name} holds on node ${holder()?.name}`);
  }

  private repeat(mostRestMs: number, work: () => Promise<unknown>) {
    this.running++;
    void (async () => {
      for (await this.rest(mostRestMs); this.active; await this.rest(mostRestMs)) await work();
    })()
      .catch((error) => this.timeline.check(false, error.stack))
      .finally(() => this.running--);
  }

  /** It ends early when the clients stop, since nothing is checked while they only rest. */
  private async rest(mostMs: number) {
    for (let leftMs = this.random.below(mostMs); this.active && leftMs > 0; leftMs -= 400)
      await this.timeline.sleep(Math.min(leftMs, 400));
  }

  private pick() {
    return this.random.pick([...this.ledger.queues.values()].filter(({ exclusive }) => !exclusive));
  }

  private async session(
    proxy: Proxy,
    options: Partial<ChannelOptions>,
    work: (channel: ByteChannel) => Promise<unknown>,
    vhost = "/",
  ) {
    const error = await runSession(proxy.connect({ ...ADMIN, vhost }, options), work);
    this.timeline.check(!error?.message.startsWith("no answer"), `a client of ${proxy.name} hangs`);
    if (error) this.timeline.note(`a client of ${proxy.name} fails: ${error.message}`);
  }

  private async publish(proxy: Proxy, channel: ByteChannel) {
    await channel.call({ name: "confirm.select", nowait: false }, "confirm.select-ok");
    for (; this.active; await this.rest(250)) {
      if (this.delayMs && this.random.chance(0.2)) await this.send(proxy, channel, "", DELAY);
      else await this.send(proxy, channel, EXCHANGE, this.random.pick(KEYS));
    }
  }

  private async send(proxy: Proxy, channel: ByteChannel, exchange: string, routingKey: string) {
    const { body, confirmed } = this.ledger.publishing(proxy, exchange ? routingKey : undefined);
    const key = stringField(String(this.random.below(20)));
    const properties = encodeProperties({
      persistent: true,
      ...(this.random.chance(0.7) && { headers: encodeTable([["x-warren-key", key]]) }),
    });
    const method = {
      name: "basic.publish",
      ticket: 0,
      exchange,
      routingKey,
      mandatory: false,
      immediate: false,
    } as const;
    channel.write(encodeMessage(1, method, properties, body, channel.frameMax));
    if ((await channel.expect("basic.ack", "basic.nack")).method.name === "basic.ack") confirmed();
  }

  private async change(proxy: Proxy, channel: ByteChannel) {
    for (; this.active; await this.rest(1200)) {
      const [queue, key] = [this.pick(), this.random.pick(KEYS)];
      if (queue.busy) continue;
      const step = this.random.weighted<() => Promise<unknown>>([
        [1, () => this.declare(proxy, channel, queue)],
        [queue.doubtfulKeys.has(key) ? 0 : 4, () => this.bind(proxy, channel, queue, key)],
        [2, () => this.unbind(proxy, channel, queue, key)],
        [2, () => this.remove(proxy, channel, queue, "queue.purge")],
        [
          this.delayMs && queue.name === WORK ? 0 : 1,
          () => this.remove(proxy, channel, queue, "queue.delete"),
        ],
      ]);
      queue.busy = true;
      await (queue.declared ? step() : this.declare(proxy, channel, queue)).finally(
        () => (queue.busy = false),
      );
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
    const beganMs = await this.call(proxy, channel, { ...durable(name), durable: !exclusive, exclusive });
    queue.declared = this.ledger.standing(proxy, beganMs, ({ disk }) => disk.queues.has(name));
  }

  private async bind(proxy: Proxy, channel: ByteChannel, queue: QueueFacts, routingKey: string) {
    const { bound } = queue;
    const beganMs = this.timeline.nowMs;
    if (this.random.chance(0.3) && proxy.running && !queue.exclusive) {
      const path = `/bindings/%2F/e/${EXCHANGE}/q/${queue.name}`;
      const { outcome, why = "" } = await proxy.write("POST", path, { routing_key: routingKey });
      this.timeline.note(`${proxy.name}'s operator: POST ${path} ${routingKey}: ${outcome} ${why}`);
      if (outcome !== "done") return;
    } else {
      const names = { queue: queue.name, exchange: EXCHANGE, routingKey };
      await this.call(proxy, channel, { name: "queue.bind", ...COMMON, ...names });
    }
    const key = bindingKey({ source: EXCHANGE, destination: queue.name, routingKey });
    bound.set(
      routingKey,
      this.ledger.standing(proxy, beganMs, ({ disk }) => disk.bindings.has(key)),
    );
  }

  private async unbind(proxy: Proxy, channel: ByteChannel, queue: QueueFacts, routingKey: string) {
    const wasSure = !queue.doubtfulKeys.has(routingKey);
    queue.bound.delete(routingKey);
    queue.doubtfulKeys.add(routingKey);
    await this.call(proxy, channel, {
      name: "queue.unbind",
      ...COMMON,
      queue: queue.name,
      exchange: EXCHANGE,
      routingKey,
    });
    if (wasSure) queue.doubtfulKeys.delete(routingKey);
  }

  private async remove(
    proxy: Proxy,
    channel: ByteChannel,
    queue: QueueFacts,
    name: "queue.purge" | "queue.delete",
  ) {
    const { timeline } = this;
    const [{ declared, bound }, beganMs] = [queue, timeline.nowMs];
    const isOverApi = this.random.chance(0.3) && proxy.running;
    const deletes = name === "queue.delete";
    timeline.note(`${proxy.name}'s client: ${name} ${queue.name}${isOverApi ? ", over the API" : ""}`);
    const answered = this.ledger.custody.removing(proxy, queue.name);
    if (deletes) queue.forget();
    const ended = (outcome: Outcome, why?: string) => {
      answered(outcome, why);
      if (!deletes || outcome === "done") return;
      // What stood before a refusal still stands.
      if (outcome === "refused")
        Object.assign(queue, {
          declared,
          bound: new Map([...bound].map(([key, each]) => [key, { ...each }])),
        });
      else queue.doubtfulDeletes.push({ beganMs, endedMs: timeline.nowMs });
    };
    if (!isOverApi)
      return remove(channel, { name, ...COMMON, queue: queue.name, ifEmpty: false, ifUnused: false }, ended);
    const { outcome, why } = await proxy.write(
      "DELETE",
      `/queues/%2F/${queue.name}${deletes ? "" : "/contents"}`,
    );
    ended(outcome, why);
  }

  private async consume(proxy: Proxy, queue: QueueFacts, forMs: number, habit: Habit) {
    const { timeline, random } = this;
    const { custody } = this.ledger;
    const noAck = habit === "no_ack";
    const reader = custody.reading(proxy, queue.name, noAck);
    let open: ByteChannel;
    const take = ({ method, bytes }: Command) => {
      if (method.name === "channel.close") custody.stopsReading(reader, true);
      if (method.name !== "basic.deliver" && method.name !== "basic.get-ok") return false;
      const { deliveryTag } = method;
      const answered = custody.delivered(reader, idOf(contentOf(bytes, 0, bytes.length)!));
      const answer = () => {
        if (reader.endedMs < Infinity) return;
        const how = habit === "rejects" ? random.pick(["reject", "requeue"] as const) : "ack";
        answered(how);
        if (how === "ack") open.send({ name: "basic.ack", deliveryTag, multiple: false });
        else open.send({ name: "basic.reject", deliveryTag, requeue: how === "requeue" });
      };
      if (!noAck && habit !== "holds") timeline.after(habit === "quick" ? 0 : 600, answer);
      return method.name === "basic.deliver";
    };
    const ended = ({ message }: Error) =>
      custody.stopsReading(reader, message !== "the connection was closed");
    await this.session(proxy, { take, ended }, async (channel) => {
      open = channel;
      if (habit === "polls")
        await channel.call(
          { name: "basic.get", ticket: 0, queue: queue.name, noAck },
          "basic.get-ok",
          "basic.get-empty",
        );
      else {
        const prefetchCount = habit === "quick" ? 50 : habit === "holds" ? 5 : 1;
        await channel.call(
          { name: "basic.qos", prefetchSize: 0, prefetchCount, global: false },
          "basic.qos-ok",
        );
        const flags = { noLocal: false, noAck, exclusive: false };
        await channel.call(
          { name: "basic.consume", ...COMMON, ...flags, queue: queue.name, consumerTag: "c" },
          "basic.consume-ok",
        );
      }
      await timeline.sleep(forMs);
      custody.stopsReading(reader, false);
    });
  }

  private async subscribe(proxy: Proxy) {
    const queue = this.ledger.add(`own${this.names++}`, true);
    await this.session(proxy, { ended: () => queue.forget() }, async (channel) => {
      await this.declare(proxy, channel, queue);
      await this.bind(proxy, channel, queue, this.random.pick(KEYS));
      await this.rest(3000);
      queue.forget();
    });
    this.ledger.queues.delete(queue.name);
  }

  /** Makes a vhost, fills a queue there that has a namesake in "/", and may delete the vhost. */
  private async rent(proxy: Proxy) {
    const { custody } = this.ledger;
    const vhost = `v${this.names++}`;
    if ((await proxy.write("PUT", `/vhosts/${vhost}`, {})).outcome !== "done") return;
    custody.track(qualify(vhost, WORK));
    const fill = async (channel: ByteChannel) => {
      await channel.call(durable(WORK), "queue.declare-ok");
      await channel.call({ name: "confirm.select", nowait: false }, "confirm.select-ok");
      for (let count = 0; count < 3; count++) await this.send(proxy, channel, "", WORK);
    };
    await this.session(proxy, {}, fill, vhost);
    await this.rest(4000);
    if (!proxy.running || this.random.chance(0.2)) return;
    this.timeline.note(`${proxy.name}'s operator deletes vhost ${vhost}`);
    const answered = custody.removing(proxy, qualify(vhost, WORK));
    const { outcome, why } = await proxy.write("DELETE", `/vhosts/${vhost}`);
    answered(outcome, why);
  }
}

function durable(queue: string) {
  return { ...passiveDeclare(queue), passive: false, durable: true };
}
