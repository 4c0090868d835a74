/**
 * Drains, undrains, new nodes and balancing under numbered traffic, on classic and translated queues. Without faults every queue and key must be in
 * order, once. With faults in mid-move nothing confirmed may be lost. Either way drains end and no queue stays shut.
 */

import { parseConfig } from "../../src/config/config.ts";
import { exchangeRoute } from "../../src/core/layout.ts";
import { MOVE_EXCHANGE_PREFIX } from "../../src/fleet/own.ts";
import { UserError } from "../../src/support/errors.ts";
import { ADMIN, Broker, typeOf } from "./broker.ts";
import { Line, Traffic } from "./lines.ts";
import { Proxy } from "./proxy.ts";
import { type Process, Timeline } from "./timeline.ts";

class Story {
  readonly counts = {
    commands: 0,
    handovers: 0,
    carries: 0,
    balanced: 0,
    faults: 0,
    faultsInMidMove: 0,
    merged: 0,
    converted: 0,
    purgesInMidCarry: 0,
  };
  private readonly brokers: Broker[];
  private readonly proxies: Proxy[];
  private readonly lines: Line[];
  private readonly faulty: boolean;
  private readonly balancing: boolean;
  private readonly growing: boolean;
  private readonly traffic: Traffic;
  private readonly commanding = new Set<{ process: Process }>();

  constructor(
    private readonly timeline: Timeline,
    seed: number,
  ) {
    const { random } = timeline;
    this.faulty = seed % 2 === 1;
    this.balancing = seed % 6 >= 4;
    const witness = {
      enqueued() {},
      handedOut() {},
      crossedCancel: (queue, { body }) => {
        const line = this.lines.find(({ name }) => name === queue)!;
        if (line.isCancelling) line.requeued.add(String(body));
      },
    };
    this.brokers = ["a", "b", "c"]
      .slice(0, random.pick([2, 3, 3]))
      .map((name) => new Broker(timeline, name, witness));
    // Balancing uses no node that needs translation.
    if (seed % 6 === 2 || seed % 6 === 3) {
      for (const broker of this.brokers.slice(1)) {
        broker.defaultsToQuorum = true;
        broker.isSlowToCount = (queue) => typeOf(queue) === "quorum" && random.chance(0.05);
      }
    }
    this.growing = !this.faulty && random.chance(0.4);
    const settings = {
      balance: this.balancing ? "auto" : "off",
      nodes: this.entries().slice(0, this.growing ? -1 : undefined),
    };
    this.proxies = ["P1", "P2", "P3"]
      .slice(0, random.pick([1, 2, 2, 3]))
      .map((name) => new Proxy(timeline, name, this.brokers, settings));
    this.traffic = new Traffic(timeline, this.proxies, this.faulty);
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
    await this.traffic.session(async (channel) => {
      for (const line of lines) await this.traffic.declare(channel, line);
    });
    for (const line of lines)
      for (const work of [this.traffic.publish(line), this.traffic.consume(line)]) this.watch(work);
    await timeline.sleep(1000 + this.random.below(1500));
    if (this.growing) await this.grow();
    if (this.balancing) await this.balance();
    for (let left = this.balancing ? 1 : 2 + this.random.below(3); left > 0; left--) {
      this.watch(this.command());
      if (this.faulty && this.random.chance(0.7)) await this.sufferInMidMove(500);
      else if (!this.faulty && !this.balancing && this.random.chance(0.5)) await this.purgeInMidCarry();
      else await timeline.sleep(this.random.below(this.random.pick([10, 60, 400])));
      await timeline.sleep(this.random.below(this.random.pick([100, 2500])));
    }

    await this.expect(() => [...this.commanding].every(({ process }) => process.dead), "every command ends");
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
    this.traffic.phase = "stopping";
    await this.expect(() => this.traffic.publishers === 0, "every publish is confirmed");
    const isStuck = () =>
      fleet
        .nodes()
        .some(({ drain }) => drain?.queues.some(({ remedy }) => remedy === "consume or purge them"));
    await this.expect(
      () => fleet.nodes().some(({ state }) => state === "drained") || isStuck(),
      "the last drain ends",
    );
    this.traffic.phase = "emptying";
    await this.expect(() => !lines.some((line) => line.isOwed), "every confirmed message arrives");
    const isShut = ({ driver: { hub } }: Proxy) =>
      hub.nodes.some((node) => lines.some((line) => hub.isShut("/", line.name, node)));
    await this.expect(() => !proxies.some(isShut), "every queue opens");
    this.traffic.phase = "over";

    const events = fleet.events().map(({ message }) => message);
    const count = (pattern: RegExp) => events.filter((message) => pattern.test(message)).length;
    timeline.check(
      this.faulty || count(/order (was|may be) lost/) === 0,
      "an event says that order was lost",
    );
    const queues = this.brokers.flatMap(({ disk }) => [...disk.queues.values()]);
    Object.assign(this.counts, this.traffic.counts, {
      converted: queues.filter(
        (queue) => typeOf(queue) === "quorum" && "x-warren-declared" in queue.arguments,
      ).length,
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

  /** Waits for groups to move, and then joins two that are on different nodes. */
  private async balance() {
    const { timeline, random, proxies, lines } = this;
    // A proxy that was killed has lost its events.
    const hasMoved = () =>
      new Set(lines.map((line) => this.nodeOf(line))).size > 1 ||
      proxies.some(({ fleet }) => fleet.events().some(({ message }) => /moved from/.test(message)));
    if (this.faulty) await this.sufferInMidMove(30_000);
    await this.expect(hasMoved, "balancing moves a group");
    await timeline.sleep(random.below(3000));
    const source = random.pick(lines);
    const apart = lines.filter((line) => this.nodeOf(line) !== this.nodeOf(source));
    if (apart.length === 0) return;
    const target = random.pick(apart);
    timeline.note(`BIND ${target.name} TO ${source.name}`);
    await this.traffic.join(source, target);
    if (this.faulty) await this.sufferInMidMove(15_000);
    const isTogether = () =>
      proxies.every((proxy) => this.nodeOf(source, proxy) === this.nodeOf(target, proxy));
    const isExplained = () => /must first hand out/.test(JSON.stringify(proxies[0].fleet.groups()));
    await this.expect(
      () => isTogether() || isExplained(),
      "joined groups come together, or the status says why",
    );
    this.counts.merged += Number(isTogether());
  }

  private nodeOf({ name }: Line, proxy = this.proxies[0]) {
    return proxy.driver.hub.destinations.nodeFor("/", exchangeRoute(name), "destination")?.name;
  }

  private isCarrying() {
    return this.brokers.some(({ disk }) =>
      [...disk.exchanges.keys()].some((name) => name.startsWith(MOVE_EXCHANGE_PREFIX)),
    );
  }

  /** Purges a queue as its messages are fetched, which nothing but a carry does. */
  private async purgeInMidCarry() {
    const { timeline, brokers } = this;
    const line = this.lines.find(({ consumer }) => consumer === "none");
    if (!line) return;
    const isFetched = () => brokers.some(({ disk }) => disk.queues.get(line.name)?.subscriptions.length);
    await this.traffic.purge(line, async () => {
      for (const endMs = timeline.nowMs + 500; !isFetched() && timeline.nowMs < endMs;)
        await timeline.sleep(0.5);
      this.counts.purgesInMidCarry += Number(isFetched());
    });
  }

  /** Strikes as soon as a queue is shut anew, publishes pause or messages are carried, or a moment after. */
  private async sufferInMidMove(withinMs: number) {
    const { timeline, random, proxies } = this;
    const gates = () =>
      proxies.flatMap(({ driver }) =>
        driver.hub.destinations["table"].layout.vhosts.flatMap((each) => each.gates),
      ).length;
    const isPausing = () => proxies.some(({ driver }) => driver.hub.destinations["hold"]);
    const [before, endMs] = [gates(), timeline.nowMs + withinMs];
    const isMoving = () => gates() > before || this.isCarrying() || isPausing();
    while (!isMoving() && timeline.nowMs < endMs) await timeline.sleep(4);
    await timeline.sleep(random.below(random.pick([1, 10, 60, 400])));
    this.counts.faultsInMidMove += Number(isMoving());
    await this.suffer();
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
    const command = { process: proxy.process };
    this.commanding.add(command);
    try {
      await (undoes
        ? fleet.undrain(drained.name, drained.draining ? undefined : "/")
        : fleet.drain(name, options));
      this.counts.commands++;
    } catch (error) {
      if (!(error instanceof UserError)) throw error;
      timeline.note(`REFUSED: ${error.message}`);
    } finally {
      this.commanding.delete(command);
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
