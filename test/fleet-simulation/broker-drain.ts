/**
 * The drain of a cluster's broker, under subscribers with temporary queues, while a proxy or a broker may fail midway.
 * A client that is not told of a loss must miss nothing, and with no fault none may be told of one.
 */

import { EMPTY } from "../../src/amqp/methods.ts";
import { passiveDeclare, passiveExchange } from "../../src/amqp/passive.ts";
import { encodeTable, stringField } from "../../src/amqp/tables.ts";
import { AmqpError, type ByteChannel, type Command } from "../../src/fleet/rabbit/byte-channel.ts";
import { UserError } from "../../src/support/errors.ts";
import { contentOf, encodeMessage, encodeProperties } from "../support/messages.ts";
import { ADMIN, type Broker } from "./broker.ts";
import { LAG_MS, newCluster } from "./cluster.ts";
import { Proxy } from "./proxy.ts";
import { runSession } from "./session.ts";
import { outcomeOf } from "./tally.ts";
import { Timeline } from "./timeline.ts";

const COMMON = { ticket: 0, nowait: false, arguments: EMPTY };
const NEWS = "news";
const KINDS = ["exclusive", "exclusive", "auto-delete", "auto-delete", "transient", "quorum"] as const;
const HABITS = ["no_ack", "quick", "slow", "holds", "requeues"] as const;

interface Subscription {
  readonly queue: string;
  readonly kind: (typeof KINDS)[number];
  readonly members: number;
  /** How often each message has come, other than after a client's own requeue. */
  readonly received: Map<string, number>;
  /** Confirmed, and meant for it. */
  readonly owed: Set<string>;
  readyAtMs: number;
  /** Members that were closed or cancelled. */
  told: number;
}

class Story {
  readonly counts = { messages: 0, closes: 0, faultsInMidRound: 0, drained: 0, redelivered: 0 };
  private readonly brokers: Broker[];
  private readonly proxies: Proxy[];
  private readonly subscriptions: Subscription[] = [];
  private isPublishing = true;
  private publishers = 0;
  private fault: string | undefined;

  constructor(private readonly timeline: Timeline) {
    this.brokers = newCluster(timeline, ["a", "b", "c"]);
    const url = this.brokers.map(({ name }) => `amqp://${ADMIN.username}:${ADMIN.password}@${name}`);
    const hasSidecars = this.random.chance(0.3);
    const nodes = [{ name: "main", url, ...(hasSidecars && { sidecars: url[0] }) }];
    this.proxies = ["P1", "P2", "P3"]
      .slice(0, this.random.pick([1, 2, 2, 3]))
      .map((name) => new Proxy(timeline, name, this.brokers, { nodes }));
    for (const proxy of this.proxies.slice(1)) proxy.isSidecar = hasSidecars;
  }

  private get random() {
    return this.timeline.random;
  }

  async play() {
    const { timeline, proxies, random } = this;
    for (const proxy of proxies) proxy.start();
    timeline.check(
      await timeline.until(() => proxies.every(({ fleet }) => fleet.ready()), 10_000),
      "no start",
    );
    const exchange = {
      ...passiveExchange(NEWS),
      passive: false,
      type: "fanout",
      autoDelete: random.chance(0.3),
    };
    await runSession(proxies[0].connect(ADMIN), (channel) => channel.call(exchange, "exchange.declare-ok"));
    for (let count = 2 + random.below(8); count > 0; count--) await this.subscribe(`q${count}`);
    for (const proxy of proxies) void this.publish(proxy);
    await timeline.sleep(random.below(1000));

    const leaving = random.pick(this.brokers);
    const draining = this.drain(proxies[0], leaving);
    if (random.chance(0.7)) await this.strike(leaving, draining);
    await draining;
    await timeline.sleep(random.below(1000));
    if (!this.fault) {
      const links = [...leaving.connections].filter(({ proxy, channels }) => proxy && channels.size > 0);
      const isHeld = this.isHolding || links.length === 0;
      timeline.check(isHeld, `${links.length} links are still in use on the drained broker`);
    }
    if (this.brokers.every(({ process }) => process)) leaving.kill();
    timeline.note("THE DRAINED BROKER IS STOPPED");
    await timeline.sleep(2000);
    this.isPublishing = this.isHolding = false;
    timeline.check(await timeline.until(() => this.publishers === 0, 60_000), "a publisher hangs");
    const missing = ({ owed, received, told, members }: Subscription) =>
      told < members && [...owed].find((text) => !received.has(text));
    await timeline.until(() => !this.subscriptions.some(missing), 120_000);
    for (const each of this.subscriptions)
      timeline.check(
        !missing(each),
        `${each.kind} queue ${each.queue} missed ${missing(each)}, and nobody was told`,
      );
    for (const proxy of proxies.filter(({ running }) => running)) {
      const { clients, budget } = proxy.driver.hub;
      timeline.check(
        ![...clients].some(({ pausedBy }) => pausedBy),
        `${proxy.name} has left a client paused`,
      );
      timeline.check(
        await timeline.until(() => budget.stored.bytes === 0, 60_000),
        `${proxy.name} leaks memory`,
      );
    }
  }

  /** Some consumer keeps a message unacked until the end. */
  private isHolding = false;

  private async drain(proxy: Proxy, broker: Broker) {
    const { process } = proxy;
    let hasEnded = false;
    this.timeline.note(`OPERATOR: drain ${broker.name}`);
    void proxy.fleet
      .drainBroker("main", `${broker.name}:5672`)
      .then(({ closed, lost }) => {
        this.counts.drained++;
        this.timeline.note(`DRAINED: ${JSON.stringify([closed, lost])}`);
        this.timeline.check(this.fault || lost.length === 0, `the drain left ${JSON.stringify(lost)}`);
      })
      .catch((error) => this.timeline.check(this.fault && error instanceof UserError, error.stack))
      .finally(() => (hasEnded = true));
    this.timeline.check(
      await this.timeline.until(() => hasEnded || process.dead, 300_000),
      "the drain hangs",
    );
  }

  private async strike(leaving: Broker, draining: Promise<unknown>) {
    const { timeline, random } = this;
    const inRound = () => this.proxies.some(({ driver }) => driver.hub.drains.roundIn("/"));
    let isOver = false;
    void draining.then(() => (isOver = true));
    if (random.chance(0.2)) await timeline.sleep(random.below(7000));
    else for (; !inRound() && !isOver;) await timeline.sleep(5);
    await timeline.sleep(random.next() * random.pick([10, 30, 80]));
    const [proxy, other] = [
      random.pick(this.proxies),
      random.pick(this.brokers.filter((each) => each !== leaving)),
    ];
    const stall = () => {
      proxy.process.stalled = true;
      timeline.after(random.pick([700, 3000, 8000]), () => proxy.process.resume());
    };
    const faults: Record<string, () => void> = {
      [`${proxy.name} dies`]: () => proxy.kill(),
      [`${proxy.name} stalls`]: stall,
      "the drained broker dies": () => leaving.kill(),
      [`broker ${other.name} dies`]: () => other.kill(),
    };
    this.fault = random.pick(Object.keys(faults));
    this.counts.faultsInMidRound += Number(inRound());
    timeline.note(this.fault.toUpperCase());
    faults[this.fault]();
  }

  private async subscribe(queue: string) {
    const kind = this.random.pick([...KINDS]);
    const members = kind === "auto-delete" && this.random.chance(0.4) ? 2 : 1;
    const subscription = {
      queue,
      kind,
      members,
      received: new Map(),
      owed: new Set<string>(),
      readyAtMs: Infinity,
      told: 0,
    };
    this.subscriptions.push(subscription);
    for (let member = 0; member < members; member++) await this.consume(subscription);
    subscription.readyAtMs = this.timeline.nowMs + LAG_MS;
  }

  private async consume(subscription: Subscription) {
    const { timeline, random } = this;
    const { queue, kind, members, received } = subscription;
    const habit = random.pick(
      HABITS.filter((each) => each !== "no_ack" || (members === 1 && kind !== "quorum")),
    );
    const proxy = random.pick(this.proxies);
    const [newest, requeued] = [new Map<string, number>(), new Set<string>()];
    let [isTold, isFirst] = [false, true];
    const tell = (why: string) => {
      if (isTold) return;
      isTold = true;
      subscription.told++;
      this.counts.closes++;
      timeline.note(`${queue} on ${proxy.name} is told: ${why}`);
      timeline.check(this.fault, `with no fault, the consumer of ${kind} queue ${queue} was told: ${why}`);
    };
    const settle = (deliveryTag: number, text: string) => {
      const requeues = habit === "requeues" && random.chance(0.1);
      if (requeues) requeued.add(text);
      channel.send({
        name: requeues ? "basic.nack" : "basic.ack",
        deliveryTag,
        multiple: false,
        requeue: true,
      } as any);
    };
    const take = ({ method, bytes }: Command) => {
      if (method.name === "basic.cancel" || method.name === "channel.close") tell(method.name);
      if (method.name !== "basic.deliver") return false;
      const text = contentOf(bytes, 0, bytes.length)!.body.toString();
      const [publisher, number] = text.split(" ");
      const isAgain = requeued.delete(text);
      if (!isAgain && received.has(text)) {
        this.counts.redelivered++;
        timeline.check(
          this.fault || members > 1 || (kind === "quorum" && this.isHolding),
          `${queue} got ${text} twice`,
        );
      } else if (!isAgain && members === 1 && !(this.fault && kind === "quorum")) {
        timeline.check(Number(number) > (newest.get(publisher) ?? -1), `${queue} got ${text} out of order`);
        newest.set(publisher, Number(number));
      }
      received.set(text, 1);
      const holds = habit === "holds" && isFirst;
      isFirst = false;
      this.isHolding ||= holds && this.isPublishing;
      const waited = holds
        ? timeline.until(() => !this.isHolding, Infinity)
        : timeline.sleep(random.below(habit === "quick" ? 3 : 150));
      if (habit !== "no_ack") void waited.then(() => settle(method.deliveryTag, text));
      return true;
    };
    const channel: ByteChannel = proxy.connect(ADMIN, { take, ended: ({ message }) => tell(message) });
    const flags = {
      durable: kind === "quorum",
      exclusive: kind === "exclusive",
      autoDelete: kind === "auto-delete",
    };
    const type = kind === "quorum" ? encodeTable([["x-queue-type", stringField("quorum")]]) : EMPTY;
    await channel.open();
    await channel.call(
      { ...passiveDeclare(queue), passive: false, ...flags, arguments: type },
      "queue.declare-ok",
    );
    await channel.call(
      { name: "queue.bind", ...COMMON, queue, exchange: NEWS, routingKey: "" },
      "queue.bind-ok",
    );
    await channel.call(
      { name: "basic.qos", prefetchSize: 0, prefetchCount: random.pick([2, 5, 50]), global: false },
      "basic.qos-ok",
    );
    const manner = { consumerTag: "c", noLocal: false, noAck: habit === "no_ack", exclusive: false };
    await channel.call({ name: "basic.consume", ...COMMON, queue, ...manner }, "basic.consume-ok");
  }

  /** To all subscribers, or to one by its name. */
  private async publish(proxy: Proxy) {
    const { timeline, random } = this;
    const restMs = random.pick([40, 200]);
    this.publishers++;
    const error = await runSession(proxy.connect(ADMIN), async (channel) => {
      await channel.call({ name: "confirm.select", nowait: false }, "confirm.select-ok");
      for (let number = 0; this.isPublishing; number++) {
        const named = random.chance(0.5) ? random.pick(this.subscriptions) : undefined;
        const route = { exchange: named ? "" : NEWS, routingKey: named?.queue ?? "key" };
        const publish = {
          name: "basic.publish",
          ticket: 0,
          ...route,
          mandatory: false,
          immediate: false,
        } as const;
        const [text, sentAtMs] = [`${proxy.name} ${number}`, timeline.nowMs];
        channel.write(encodeMessage(1, publish, encodeProperties({}), Buffer.from(text), 131_072));
        await channel.expect("basic.ack");
        timeline.check(this.fault || timeline.nowMs - sentAtMs < 1000, `${text} waited for over a second`);
        this.counts.messages++;
        for (const each of named ? [named] : this.subscriptions)
          if (sentAtMs > each.readyAtMs) each.owed.add(text);
        await timeline.sleep(random.below(restMs));
      }
    });
    timeline.check(
      this.fault || !(error instanceof AmqpError),
      `with no fault, a publisher got ${error?.message}`,
    );
    this.publishers--;
  }
}

export async function simulateBrokerDrain(seed: number, transcriptLines = 0) {
  const timeline = new Timeline(seed, transcriptLines > 0);
  const story = new Story(timeline);
  await timeline.play(story.play());
  return outcomeOf(timeline, seed, transcriptLines, story.counts);
}
