/** The clients of the handover stories. They number their messages, and check what comes. */

import { EMPTY } from "../../src/amqp/methods.ts";
import { passiveDeclare, passiveExchange } from "../../src/amqp/passive.ts";
import { encodeTable, stringField } from "../../src/amqp/tables.ts";
import { type ByteChannel, type Command } from "../../src/fleet/rabbit/byte-channel.ts";
import { contentOf, encodeMessage, encodeProperties } from "../support/messages.ts";
import { ADMIN } from "./broker.ts";
import { type Custody, idOf, type Reader } from "./custody.ts";
import { delayArguments, limitArguments } from "./dead-letter.ts";
import { qualify } from "./names.ts";
import type { Proxy } from "./proxy.ts";
import { remove, runSession } from "./session.ts";
import type { Timeline } from "./timeline.ts";

const COMMON = { ticket: 0, nowait: false, arguments: EMPTY };
const LONGEST_PAUSE_MS = 1000;
const KEYS = 5;
const DELAY_MS = 1500;
const DELIVERY_LIMIT = 10;
/** What a picky node takes. The proxies' own messages to each other must fit. */
export const SMALL_BYTES = 16_384;

const numberIn = (body: string) => Number(body.split(" ")[1]);

/** One queue behind an exchange of the same name, with one publisher, and one consumer at a time. */
export class Line {
  sent = 0;
  vhost = "/";
  /** `delayed`: behind a delay queue. `limited`: a quorum queue with a delivery limit. */
  kind: "plain" | "delayed" | "limited" = "plain";
  /** The number of a message that is too large for a picky node. */
  large: number | undefined;
  /** The number of a message that its consumer always requeues. */
  poisoned: number | undefined;
  /** The queues that its exchange is known to route to. */
  readonly targets = new Set<Line>([this]);
  /** The bodies that have come from its queue. */
  readonly received = new Set<string>();
  isCancelling = false;
  /** What crossed a cancel of the client's own. On one broker too, a quorum queue puts that at the back. */
  readonly requeued = new Set<string>();
  /** The newest body to have come, by publisher and key. */
  readonly newest = new Map<string, string>();

  constructor(
    readonly name: string,
    readonly keyed: boolean,
    readonly consumer: "fast" | "slow" | "none" | "now and then",
    readonly autoDelete: boolean,
  ) {}

  /** As the brokers and the custody know it. */
  get queue() {
    return qualify(this.vhost, this.name);
  }

  /** Where its exchange routes to. */
  get entrance() {
    return this.kind === "delayed" ? `${this.name}.delay` : this.name;
  }
}

export class Traffic {
  readonly counts = { messages: 0 };
  /** A message came out of order while no node had any trouble. */
  owesOrderEvent: string | undefined;
  phase: "running" | "stopping" | "emptying" | "over" = "running";
  publishers = 0;

  constructor(
    private readonly timeline: Timeline,
    private readonly proxies: readonly Proxy[],
    private readonly custody: Custody,
  ) {}

  private get random() {
    return this.timeline.random;
  }

  /** Fails the run unless there has been a fault since then. */
  private blame(sinceMs: number, excuse: string, violation: string) {
    if (this.custody.reach.wasTroubled(sinceMs)) this.timeline.excuse(excuse);
    else this.timeline.check(false, violation);
  }

  /** Has the exchange of one line route to the queue of another too. */
  async join(source: Line, target: Line) {
    const bind = {
      name: "queue.bind",
      ...COMMON,
      queue: target.entrance,
      exchange: source.name,
      routingKey: "",
    } as const;
    while (!source.targets.has(target)) {
      await this.session(source, async (channel) => {
        const sentAtMs = this.timeline.nowMs;
        await channel.call(bind, "queue.bind-ok");
        if (this.timeline.nowMs - sentAtMs >= 250)
          this.blame(sentAtMs, "waited: a bind, at a fault", "a bind had to wait");
        source.targets.add(target);
      });
    }
  }

  async purge(line: Line, moment: () => Promise<void>) {
    await this.session(line, async (channel, proxy) => {
      await moment();
      this.timeline.note(`PURGE ${line.queue}`);
      const purge = { name: "queue.purge", ...COMMON, queue: line.name } as const;
      await remove(channel, purge, this.custody.removing(proxy, line.queue));
    });
  }

  private async session(
    { vhost }: Line,
    work: (channel: ByteChannel, proxy: Proxy) => Promise<unknown>,
    ended?: () => void,
  ) {
    const { timeline } = this;
    const proxy = this.random.pick(this.proxies);
    const error = await runSession(proxy.connect({ ...ADMIN, vhost }, { ended }), (channel) =>
      work(channel, proxy),
    );
    if (!error) return;
    const violation = `a client of ${proxy.name} failed: ${error.message}`;
    timeline.note(violation);
    const { reach } = this.custody;
    if (proxy.diedAtMs.length > 0 && error.replyCode === undefined && reach.wasStopped(proxy, timeline.nowMs))
      timeline.excuse("closed: its proxy was killed");
    else if (error.replyCode === 320 && reach.wasNodeTroubled(timeline.nowMs))
      timeline.excuse("closed: with 320, at a node's fault");
    else timeline.check(false, violation);
    await timeline.sleep(300);
  }

  async declare(lines: readonly Line[]) {
    for (const first of lines.filter((line) => line === lines.find(({ vhost }) => vhost === line.vhost))) {
      await this.session(first, async (channel) => {
        for (const line of lines) if (line.vhost === first.vhost) await this.declareOne(channel, line);
      });
    }
  }

  private async declareOne(channel: ByteChannel, { name, autoDelete, kind, entrance, queue, vhost }: Line) {
    this.custody.track(queue);
    await channel.call(
      { ...passiveExchange(name), passive: false, durable: true, type: "direct" },
      "exchange.declare-ok",
    );
    const durable = { passive: false, durable: true };
    const settings = kind === "limited" ? limitArguments(DELIVERY_LIMIT) : EMPTY;
    await channel.call(
      { ...passiveDeclare(name), ...durable, autoDelete, arguments: settings },
      "queue.declare-ok",
    );
    if (kind === "delayed") {
      this.custody.track(qualify(vhost, entrance), { deadLettersTo: queue });
      await channel.call(
        { ...passiveDeclare(entrance), ...durable, arguments: delayArguments(DELAY_MS, name) },
        "queue.declare-ok",
      );
    }
    await channel.call(
      { name: "queue.bind", ...COMMON, queue: entrance, exchange: name, routingKey: "" },
      "queue.bind-ok",
    );
  }

  async publish(line: Line) {
    const { timeline } = this;
    this.publishers++;
    while (this.phase === "running") {
      await this.session(line, async (channel, proxy) => {
        await channel.call({ name: "confirm.select", nowait: false }, "confirm.select-ok");
        for (let sequence = 0; this.phase === "running"; await timeline.sleep(this.random.below(400))) {
          const open = new Map<number, { id: string; confirmed: () => void }>();
          const [sentAtMs, targets] = [timeline.nowMs, [...line.targets]];
          for (let burst = 1 + this.random.below(5); burst > 0; burst--) {
            const id = `${line.name} ${line.sent}`;
            open.set(++sequence, { id, confirmed: this.custody.publishing(proxy, id) });
            if (line.sent === line.poisoned) this.custody.poison(id);
            channel.write(this.message(line, line.sent++, channel.frameMax));
          }
          while (open.size > 0) {
            const { deliveryTag, multiple } = (await channel.expect("basic.ack")).method;
            for (const [tag, { id, confirmed }] of open) {
              if (tag !== deliveryTag && !(multiple && tag < deliveryTag)) continue;
              open.delete(tag);
              confirmed();
              for (const { queue } of targets)
                timeline.check(
                  this.custody.entry(queue, id),
                  `message ${id} was confirmed, and missed ${queue}`,
                );
            }
          }
          if (timeline.nowMs - sentAtMs > LONGEST_PAUSE_MS)
            this.blame(sentAtMs, "waited: a confirm, at a fault", `confirms of ${line.name} paused`);
        }
      });
    }
    this.publishers--;
  }

  private message({ name, keyed, large }: Line, number: number, frameMax: number) {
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
      Buffer.from(`${name} ${number}`.padEnd(number === large ? 2 * SMALL_BYTES : 0)),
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
      let reader: Reader | undefined;
      const ended = () => reader && reader.endedMs === Infinity && this.custody.stopsReading(reader, true);
      await this.session(
        line,
        async (channel, proxy) => {
          reader = this.custody.reading(proxy, line.queue);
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
            if (method.name !== "basic.deliver") {
              this.custody.stopsReading(reader, false);
              return timeline.check(method.name === "basic.cancel-ok", `${line.name} was cancelled`);
            }
            const [id, { deliveryTag }] = [idOf(contentOf(bytes, 0, bytes.length)!), method];
            const answered = this.custody.delivered(reader, id);
            this.received(line, id);
            if (line.consumer !== "fast" && this.phase === "running") await timeline.sleep(random.below(200));
            const requeue = id === `${line.name} ${line.poisoned}`;
            if (reader.endedMs === Infinity) answered(requeue ? "requeue" : "ack");
            channel.send(
              requeue
                ? { name: "basic.reject", deliveryTag, requeue }
                : { name: "basic.ack", deliveryTag, multiple: false },
            );
          }
        },
        ended,
      );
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

  /** Whether a body may come again is for the custody to say. */
  private received(line: Line, body: string) {
    if (line.received.has(body)) return;
    line.received.add(body);
    this.counts.messages++;
    const key = `${body.split(" ")[0]} ${line.keyed ? numberIn(body) % KEYS : 0}`;
    const newest = line.newest.get(key);
    if (newest === undefined || numberIn(body) > numberIn(newest)) line.newest.set(key, body);
    else this.cameLate(line, body, newest);
  }

  private cameLate(line: Line, body: string, newer: string) {
    const { timeline, custody } = this;
    const violation = `${line.name} gave ${body} after ${newer}`;
    const [late, early] = [body, newer].map((id) => custody.entry(line.queue, id)!);
    const [from, other] = [late, early].map((entry) => entry.all("dead-lettered")[0]?.broker);
    const { beganMs } = late.publish;
    if (line.requeued.has(body))
      timeline.excuse("out of order: it crossed its consumer's cancel on a quorum queue");
    else if (from && (from !== other || late.all("carried").length > 0))
      timeline.excuse("out of order: one of the two was dead-lettered on a node that its queue had left");
    else if (custody.reach.wasNodeTroubled(beganMs))
      timeline.excuse("out of order: it was under way at a node's fault");
    else if (!custody.reach.wasTroubled(beganMs))
      timeline.check(false, violation + custody.story(late) + custody.story(early));
    else if (this.proxies.some(({ diedAtMs }) => diedAtMs.some((atMs) => atMs > beganMs - 5000)))
      timeline.excuse("out of order: it was under way when a proxy was killed");
    else this.owesOrderEvent ??= violation + custody.story(late) + custody.story(early);
  }
}
