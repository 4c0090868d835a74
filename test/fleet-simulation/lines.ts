/** The clients of the handover stories. They number their messages, and check what comes. */

import { EMPTY } from "../../src/amqp/methods.ts";
import { passiveDeclare, passiveExchange } from "../../src/amqp/passive.ts";
import { encodeTable, stringField } from "../../src/amqp/tables.ts";
import { type ByteChannel, type Command } from "../../src/fleet/rabbit/byte-channel.ts";
import { contentOf, encodeMessage, encodeProperties } from "../support/messages.ts";
import { ADMIN } from "./broker.ts";
import type { Proxy } from "./proxy.ts";
import { runSession } from "./session.ts";
import type { Timeline } from "./timeline.ts";

const COMMON = { ticket: 0, nowait: false, arguments: EMPTY };
const LONGEST_PAUSE_MS = 1000;
const KEYS = 5;

const numberIn = (body: string) => Number(body.split(" ")[1]);

/** One queue behind an exchange of the same name, with one publisher, and one consumer at a time. */
export class Line {
  sent = 0;
  /** The queues that its exchange is known to route to. */
  readonly targets = new Set<Line>([this]);
  /** The bodies that were confirmed for its queue, and those that came from it. */
  readonly confirmed = new Set<string>();
  readonly received = new Set<string>();
  isCancelling = false;
  /** What crossed a cancel of the client's own. On one broker too, a quorum queue puts that at the back. */
  readonly requeued = new Set<string>();
  /** By publisher and key. */
  readonly newest = new Map<string, number>();

  constructor(
    readonly name: string,
    readonly keyed: boolean,
    readonly consumer: "fast" | "slow" | "none" | "now and then",
    readonly autoDelete: boolean,
  ) {}

  /** What was confirmed before a purge began must not come. Whatever was sent before its answer need not. */
  readonly purged = new Set<string>();
  mayLackBelow = 0;

  get isOwed() {
    return [...this.confirmed].some(
      (body) => !this.received.has(body) && numberIn(body) >= this.mayLackBelow,
    );
  }
}

export class Traffic {
  readonly counts = { messages: 0, duplicated: 0 };
  phase: "running" | "stopping" | "emptying" | "over" = "running";
  publishers = 0;

  constructor(
    private readonly timeline: Timeline,
    private readonly proxies: readonly Proxy[],
    private readonly faulty: boolean,
  ) {}

  private get random() {
    return this.timeline.random;
  }

  /** Has the exchange of one line route to the queue of another too. */
  async join(source: Line, target: Line) {
    const bind = {
      name: "queue.bind",
      ...COMMON,
      queue: target.name,
      exchange: source.name,
      routingKey: "",
    } as const;
    while (!source.targets.has(target)) {
      await this.session(async (channel) => {
        const sentAtMs = this.timeline.nowMs;
        await channel.call(bind, "queue.bind-ok");
        this.timeline.check(this.faulty || this.timeline.nowMs - sentAtMs < 250, "a bind had to wait");
        source.targets.add(target);
      });
    }
  }

  /** Only for a line that nobody consumes yet, and that no other line's exchange routes to. */
  async purge(line: Line, moment: () => Promise<void>) {
    await this.session(async (channel) => {
      await moment();
      const before = [...line.confirmed];
      this.timeline.note(`PURGE ${line.name}`);
      await channel.call({ name: "queue.purge", ...COMMON, queue: line.name }, "queue.purge-ok");
      for (const body of before) line.purged.add(body);
      line.mayLackBelow = line.sent;
    });
  }

  async session(work: (channel: ByteChannel) => Promise<unknown>) {
    const error = await runSession(this.random.pick(this.proxies).connect(ADMIN), work);
    if (!error) return;
    this.timeline.check(
      this.faulty && !error.message.startsWith("no answer"),
      `a client failed: ${error.message}`,
    );
    await this.timeline.sleep(300);
  }

  async declare(channel: ByteChannel, { name, autoDelete }: Line) {
    await channel.call(
      { ...passiveExchange(name), passive: false, durable: true, type: "direct" },
      "exchange.declare-ok",
    );
    await channel.call(
      { ...passiveDeclare(name), passive: false, durable: true, autoDelete },
      "queue.declare-ok",
    );
    await channel.call(
      { name: "queue.bind", ...COMMON, queue: name, exchange: name, routingKey: "" },
      "queue.bind-ok",
    );
  }

  async publish(line: Line) {
    const { timeline } = this;
    this.publishers++;
    while (this.phase === "running") {
      await this.session(async (channel) => {
        await channel.call({ name: "confirm.select", nowait: false }, "confirm.select-ok");
        for (let sequence = 0; this.phase === "running"; await timeline.sleep(this.random.below(400))) {
          const open = new Map<number, number>();
          const [sentAtMs, targets] = [timeline.nowMs, [...line.targets]];
          for (let burst = 1 + this.random.below(5); burst > 0; burst--) {
            open.set(++sequence, line.sent);
            channel.write(this.message(line, line.sent++, channel.frameMax));
          }
          while (open.size > 0) {
            const { deliveryTag, multiple } = (await channel.expect("basic.ack")).method;
            for (const [tag, number] of open) {
              if (tag !== deliveryTag && !(multiple && tag < deliveryTag)) continue;
              open.delete(tag);
              for (const { confirmed } of targets) confirmed.add(`${line.name} ${number}`);
            }
          }
          timeline.check(
            this.faulty || timeline.nowMs - sentAtMs <= LONGEST_PAUSE_MS,
            `confirms of ${line.name} paused`,
          );
        }
      });
    }
    this.publishers--;
  }

  private message({ name, keyed }: Line, number: number, frameMax: number) {
    const headers = keyed
      ? encodeTable([["x-warren-key", stringField(`${name} ${number % KEYS}`)]])
      : undefined;
    const method = {
      name: "basic.publish",
      ticket: 0,
      exchange: name,
      routingKey: "",
      mandatory: false,
      immediate: false,
    } as const;
    return encodeMessage(
      1,
      method,
      encodeProperties({ persistent: true, headers }),
      Buffer.from(`${name} ${number}`),
      frameMax,
    );
  }

  async consume(line: Line) {
    const { timeline, random } = this;
    const isWanted = () => line.consumer !== "none" || this.phase === "emptying";
    while (this.phase !== "over") {
      if (line.consumer === "now and then") await timeline.sleep(random.below(4000));
      await timeline.until(isWanted, Infinity);
      line.isCancelling = false;
      const untilMs = line.consumer === "now and then" ? timeline.nowMs + random.below(3000) : Infinity;
      await this.session(async (channel) => {
        await channel.call(
          { name: "basic.qos", prefetchSize: 0, prefetchCount: 3, global: false },
          "basic.qos-ok",
        );
        const flags = { noLocal: false, noAck: false, exclusive: false };
        await channel.call(
          { name: "basic.consume", ...COMMON, ...flags, queue: line.name, consumerTag: "c" },
          "basic.consume-ok",
        );
        if (untilMs < Infinity)
          timeline.after(untilMs - timeline.nowMs, () => {
            timeline.note(`the consumer of ${line.name} cancels`);
            line.isCancelling = true;
            channel.send({ name: "basic.cancel", consumerTag: "c", nowait: false });
          });
        for (;;) {
          const { method, bytes } = await this.nextFor(channel);
          if (method.name !== "basic.deliver")
            return timeline.check(method.name === "basic.cancel-ok", `${line.name} was cancelled`);
          this.received(line, String(contentOf(bytes, 0, bytes.length)!.body));
          if (line.consumer !== "fast" && this.phase === "running") await timeline.sleep(random.below(200));
          channel.send({ name: "basic.ack", deliveryTag: method.deliveryTag, multiple: false });
        }
      });
    }
  }

  /** A consumer may wait longer than any call. */
  private async nextFor(channel: ByteChannel): Promise<Command> {
    const beat = () =>
      (cancel = this.timeline.after(
        30_000,
        () => (channel.send({ name: "channel.flow", active: true }), beat()),
      ));
    let cancel = () => {};
    beat();
    return channel.expect("basic.deliver", "basic.cancel-ok", "basic.cancel").finally(() => cancel());
  }

  private received(line: Line, body: string) {
    const [publisher, number] = [body.split(" ")[0], numberIn(body)];
    const key = `${publisher} ${line.keyed ? number % KEYS : 0}`;
    const newest = line.newest.get(key) ?? -1;
    const isInOrder = number > newest || line.requeued.delete(body);
    this.timeline.check(this.faulty || isInOrder, `${line.name} gave ${body} after ${newest}`);
    this.timeline.check(!line.purged.has(body), `${line.name} gave ${body}, which was purged`);
    line.newest.set(key, Math.max(number, newest));
    this.counts[line.received.has(body) ? "duplicated" : "messages"]++;
    line.received.add(body);
  }
}
