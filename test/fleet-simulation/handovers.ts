/**
 * Drains, undrains, new nodes and balancing under numbered traffic. Without faults every queue and key must be in
 * order, once. With faults in mid-move nothing confirmed may be lost. Either way drains end and no queue stays shut.
 */

import { EMPTY } from "../../src/amqp/methods.ts";
import { passiveDeclare, passiveExchange } from "../../src/amqp/passive.ts";
import { encodeTable, stringField } from "../../src/amqp/tables.ts";
import { parseConfig } from "../../src/config/config.ts";
import { AmqpError, type ByteChannel, type Command } from "../../src/fleet/rabbit/byte-channel.ts";
import { UserError } from "../../src/support/errors.ts";
import { contentOf, encodeMessage, encodeProperties } from "../support/messages.ts";
import { ADMIN, Broker } from "./broker.ts";
import { Proxy } from "./proxy.ts";
import { Timeline } from "./timeline.ts";

const COMMON = { ticket: 0, nowait: false, arguments: EMPTY };
const LONGEST_PAUSE_MS = 1000;
const KEYS = 5;

/** One queue behind an exchange of the same name, with one publisher, and one consumer at a time. */
class Line {
  sent = 0;
  readonly confirmed = new Set<number>();
  readonly received = new Set<number>();
  readonly newest = new Map<number, number>();

  constructor(
    readonly name: string,
    readonly keyed: boolean,
    readonly consumer: "fast" | "slow" | "none" | "now and then",
    readonly autoDelete: boolean,
  ) {}

  get isOwed() {
    return [...this.confirmed].some((number) => !this.received.has(number));
  }
}

class Story {
  readonly counts = {
    messages: 0,
    commands: 0,
    handovers: 0,
    carries: 0,
    balanced: 0,
    faults: 0,
    duplicated: 0,
  };
  private readonly brokers: Broker[];
  private readonly proxies: Proxy[];
  private readonly lines: Line[];
  private readonly faulty: boolean;
  private readonly balancing: boolean;
  private readonly growing: boolean;
  private phase: "running" | "stopping" | "emptying" | "over" = "running";
  private publishers = 0;

  constructor(
    private readonly timeline: Timeline,
    seed: number,
  ) {
    const { random } = timeline;
    this.faulty = seed % 2 === 1;
    this.balancing = seed % 8 >= 6;
    const witness = { enqueued() {}, handedOut() {} };
    this.brokers = ["a", "b", "c"]
      .slice(0, random.pick([2, 3, 3]))
      .map((name) => new Broker(timeline, name, witness));
    this.growing = !this.faulty && random.chance(0.4);
    const settings = {
      balance: this.balancing ? "auto" : "off",
      nodes: this.entries().slice(0, this.growing ? -1 : undefined),
    };
    this.proxies = ["P1", "P2", "P3"]
      .slice(0, random.pick([1, 2, 2, 3]))
      .map((name) => new Proxy(timeline, name, this.brokers, settings));
    this.lines = Array.from({ length: this.balancing ? 6 : 3 }, (_, index) => {
      const consumer = random.pick(["fast", "slow", "slow", "none", "now and then"] as const);
      const autoDelete = !this.faulty && consumer === "slow" && random.chance(0.3);
      return new Line(`q${index}`, !this.balancing && random.chance(0.4), consumer, autoDelete);
    });
    timeline.note(
      this.lines.map((line) => JSON.stringify(line, ["name", "keyed", "consumer", "autoDelete"])).join("\n"),
    );
  }

  private get random() {
    return this.timeline.random;
  }

  private entries() {
    return this.brokers.map(({ name }) => ({
      name,
      url: `amqp://${ADMIN.username}:${ADMIN.password}@${name}`,
    }));
  }

  async play() {
    const { timeline, proxies, lines } = this;
    for (const proxy of proxies) proxy.start();
    await this.expect(
      () =>
        this.isServing() && proxies.every(({ fleet }) => fleet.peers.present().length === proxies.length - 1),
      "the fleet starts",
    );
    await this.session(async (channel) => {
      for (const line of lines) await this.declare(channel, line);
    });
    for (const line of lines) for (const work of [this.publish(line), this.consume(line)]) this.watch(work);
    await timeline.sleep(1000 + this.random.below(1500));
    if (this.growing) await this.grow();
    if (this.balancing) await this.balance();
    for (let left = this.balancing ? 1 : 2 + this.random.below(3); left > 0; left--) {
      this.watch(this.command());
      await timeline.sleep(this.random.below(this.random.pick([10, 60, 400])));
      if (this.faulty && this.random.chance(0.7)) await this.suffer();
      await timeline.sleep(this.random.below(this.random.pick([100, 2500])));
    }

    // Whatever came before, a drain with --move can be given and ends.
    await this.expect(() => this.isServing(), "the fleet heals");
    const { fleet } = this.random.pick(proxies);
    for (const { name } of this.brokers) await this.insist(() => fleet.undrain(name));
    await this.expect(
      () => proxies.every((each) => each.fleet.nodes().every(({ state }) => state === "up")),
      "every node is up",
    );
    const { name } = fleet.nodes().find(({ home }) => home)!;
    await this.insist(() => fleet.drain(name, { move: true }));
    await timeline.sleep(1500);
    this.phase = "stopping";
    await this.expect(() => this.publishers === 0, "every publish is confirmed");
    const isStuck = () =>
      fleet
        .nodes()
        .some(({ drain }) => drain?.queues.some(({ remedy }) => remedy === "consume or purge them"));
    await this.expect(
      () => fleet.nodes().some(({ state }) => state === "drained") || isStuck(),
      "the last drain ends",
    );
    this.phase = "emptying";
    await this.expect(() => !lines.some((line) => line.isOwed), "every confirmed message arrives");
    const isShut = ({ driver: { hub } }: Proxy) =>
      hub.nodes.some((node) => lines.some((line) => hub.isShut("/", line.name, node)));
    await this.expect(() => !proxies.some(isShut), "every queue opens");
    this.phase = "over";

    const events = fleet.events().map(({ message }) => message);
    const count = (pattern: RegExp) => events.filter((message) => pattern.test(message)).length;
    timeline.check(
      this.faulty || count(/order (was|may be) lost/) === 0,
      "an event says that order was lost",
    );
    Object.assign(this.counts, {
      handovers: count(/handed/),
      carries: count(/carrying/),
      balanced: count(/moved from/),
    });
  }

  private isServing() {
    return this.proxies.every(
      ({ fleet }) => fleet.ready() && fleet.nodes().every(({ state }) => /up|drain/.test(state)),
    );
  }

  private async expect(condition: () => unknown, what: string) {
    if (await this.timeline.until(condition, 90_000)) return;
    const nodes = this.proxies.map(({ fleet }) =>
      fleet.nodes().map(({ name, state, reason, drain }) => ({ name, state, reason, drain })),
    );
    this.timeline.check(false, `not true that ${what}: ${JSON.stringify(nodes)}`);
  }

  private watch(work: Promise<unknown>) {
    work.catch((error) => this.timeline.check(false, error.stack));
  }

  private async insist(command: () => Promise<void>) {
    for (let tries = 0; ; await this.timeline.sleep(500)) {
      try {
        return await command();
      } catch (error) {
        if (!(error instanceof UserError) || ++tries > 40) throw error;
      }
    }
  }

  private async grow() {
    const { nodes, health } = parseConfig({ nodes: this.entries() });
    this.timeline.note("A NODE IS ADDED");
    for (const { fleet } of this.proxies) await fleet.reconfigure(nodes, health);
    await this.expect(() => this.isServing(), "the new node joins");
    await this.timeline.sleep(this.random.below(2000));
  }

  /** Waits for groups to move, and then joins two of them. */
  private async balance() {
    const moved = () =>
      this.proxies.some(({ fleet }) => fleet.events().some(({ message }) => /moved from/.test(message)));
    await this.timeline.sleep(11_000);
    if (this.faulty) await this.timeline.sleep(this.random.below(5000)).then(() => this.suffer());
    await this.expect(moved, "balancing moves a group");
    const [source, target] = [this.random.pick(this.lines), this.random.pick(this.lines)];
    const bind = {
      name: "queue.bind",
      ...COMMON,
      queue: target.name,
      exchange: source.name,
      routingKey: "unused",
    } as const;
    await this.session((channel) => channel.call(bind, "queue.bind-ok"));
    await this.timeline.sleep(this.random.below(8000));
  }

  private async command() {
    const { random, timeline } = this;
    const proxy = random.pick(this.proxies);
    const { fleet } = proxy;
    const drained = fleet
      .nodes()
      .find(({ draining, vhostDrains }) => draining || vhostDrains.some(({ returning }) => !returning));
    const name = random.chance(0.7)
      ? (fleet.nodes().find(({ home }) => home)?.name ?? "a")
      : random.pick(this.brokers).name;
    const options = {
      vhost: random.pick(["/", undefined]),
      move: random.chance(0.6),
      to: random.pick([undefined, random.pick(this.brokers).name]),
    };
    const undoes = drained && random.chance(0.6);
    timeline.note(
      `OPERATOR at ${proxy.name}: ${undoes ? `undrain ${drained.name}` : `drain ${name} ${JSON.stringify(options)}`}`,
    );
    try {
      await (undoes
        ? fleet.undrain(drained.name, drained.draining ? undefined : "/")
        : fleet.drain(name, options));
      this.counts.commands++;
    } catch (error) {
      if (!(error instanceof UserError)) throw error;
      timeline.note(`REFUSED: ${error.message}`);
    }
  }

  private async suffer() {
    const { random, timeline } = this;
    const victim = random.pick([random.pick(this.brokers), random.pick(this.proxies)]);
    const kills = random.chance(0.75);
    timeline.note(`${kills ? "KILL" : "FREEZE"} ${victim.name}`);
    this.counts.faults++;
    if (kills) victim.kill();
    else victim.process!.stalled = true;
    await timeline.sleep(random.pick([200, 3000, 7000]));
    timeline.note(`${victim.name} IS BACK`);
    if (kills) victim.start();
    else victim.process!.resume();
    await this.expect(() => this.isServing(), "the fleet heals");
  }

  private async session(work: (channel: ByteChannel) => Promise<unknown>) {
    const channel = this.random.pick(this.proxies).connect(ADMIN);
    try {
      await channel.open();
      await work(channel);
      await channel.close(10_000);
    } catch (error) {
      if (!(error instanceof AmqpError)) throw error;
      this.timeline.check(
        this.faulty && !error.message.startsWith("no answer"),
        `a client failed: ${error.message}`,
      );
      channel.destroy("done");
      await this.timeline.sleep(300);
    }
  }

  private async declare(channel: ByteChannel, { name, autoDelete }: Line) {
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

  private async publish(line: Line) {
    const { timeline } = this;
    this.publishers++;
    while (this.phase === "running") {
      await this.session(async (channel) => {
        await channel.call({ name: "confirm.select", nowait: false }, "confirm.select-ok");
        for (let sequence = 0; this.phase === "running"; await timeline.sleep(this.random.below(400))) {
          const open = new Map<number, number>();
          const sentAtMs = timeline.nowMs;
          for (let burst = 1 + this.random.below(5); burst > 0; burst--) {
            open.set(++sequence, line.sent);
            channel.write(this.message(line, line.sent++, channel.frameMax));
          }
          while (open.size > 0) {
            const { deliveryTag, multiple } = (await channel.expect("basic.ack")).method;
            for (const [tag, number] of open) {
              if (tag !== deliveryTag && !(multiple && tag < deliveryTag)) continue;
              open.delete(tag);
              line.confirmed.add(number);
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
      Buffer.from(String(number)),
      frameMax,
    );
  }

  private async consume(line: Line) {
    const { timeline, random } = this;
    const isWanted = () => line.consumer !== "none" || this.phase === "emptying";
    while (this.phase !== "over") {
      if (line.consumer === "now and then") await timeline.sleep(random.below(4000));
      await timeline.until(isWanted, Infinity);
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
          timeline.after(untilMs - timeline.nowMs, () =>
            channel.send({ name: "basic.cancel", consumerTag: "c", nowait: false }),
          );
        for (;;) {
          const { method, bytes } = await this.nextFor(channel);
          if (method.name !== "basic.deliver")
            return timeline.check(method.name === "basic.cancel-ok", `${line.name} was cancelled`);
          this.received(line, Number(String(contentOf(bytes, 0, bytes.length)!.body)));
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

  private received(line: Line, number: number) {
    const key = line.keyed ? number % KEYS : 0;
    const newest = line.newest.get(key) ?? -1;
    this.timeline.check(this.faulty || number > newest, `${line.name} gave ${number} after ${newest}`);
    line.newest.set(key, number);
    this.counts[line.received.has(number) ? "duplicated" : "messages"]++;
    line.received.add(number);
  }
}

/** Throws with the seed and the end of its transcript if a check breaks. */
export async function simulateHandovers(seed: number, transcriptLines = 0): Promise<Record<string, number>> {
  const timeline = new Timeline(seed, transcriptLines > 0);
  const story = new Story(timeline, seed);
  await timeline.play(story.play());
  if (!timeline.violation) return story.counts;
  const transcript = transcriptLines > 0 ? timeline.transcript.slice(-transcriptLines).join("\n") : "";
  throw new Error(`${transcript}\nseed ${seed}: ${timeline.violation}`.trim());
}
