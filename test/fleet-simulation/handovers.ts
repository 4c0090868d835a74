/**
 * Drains, undrains, new nodes and balancing under numbered traffic, on classic, translated, delay and quorum queues.
 * Every queue and key must be in order, but for what was under way at a fault. Drains end or give a true reason, and
 * no queue stays shut.
 */

import { parseConfig } from "../../src/config/config.ts";
import { exchangeRoute } from "../../src/core/layout.ts";
import { MOVE_EXCHANGE_PREFIX } from "../../src/fleet/own.ts";
import { UserError } from "../../src/support/errors.ts";
import { Random } from "../support/random.ts";
import { ADMIN, Broker, typeOf } from "./broker.ts";
import { Custody } from "./custody.ts";
import { pickFault } from "./faults.ts";
import { Line, SMALL_BYTES, Traffic } from "./lines.ts";
import { qualify } from "./names.ts";
import { Proxy } from "./proxy.ts";
import { Reach } from "./reach.ts";
import { outcomeOf } from "./tally.ts";
import { type Process, Timeline } from "./timeline.ts";

const SHOP = "shop";
/** A reason that stands for this long is why a drain does not end. */
const STUCK_MS = 5000;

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
    refusedCarries: 0,
  };
  private readonly brokers: Broker[];
  private readonly proxies: Proxy[];
  private readonly lines: Line[];
  private readonly faulty: boolean;
  private readonly balancing: boolean;
  private readonly growing: boolean;
  private readonly traffic: Traffic;
  readonly custody: Custody;
  private readonly reach: Reach;
  private readonly commanding = new Set<{ process: Process }>();

  constructor(
    private readonly timeline: Timeline,
    seed: number,
  ) {
    const { random } = timeline;
    this.faulty = seed % 2 === 1;
    this.balancing = seed % 6 >= 4;
    this.custody = new Custody(timeline);
    const witness = Object.assign(this.custody, {
      crossedCancel: (name, { body }) => {
        const line = this.lines.find(({ queue }) => queue === name)!;
        if (line.isCancelling) line.requeued.add(String(body));
      },
    });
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
    this.reach = new Reach(timeline, this.proxies);
    Object.assign(this.custody, { reach: this.reach, brokers: this.brokers });
    this.traffic = new Traffic(timeline, this.proxies, this.custody);
    this.lines = Array.from({ length: this.balancing ? 6 : 3 }, (_, index) => {
      const consumer = random.pick(["fast", "slow", "slow", "none", "now and then"] as const);
      const autoDelete = !this.faulty && consumer === "slow" && random.chance(0.3);
      return new Line(`q${index}`, !this.balancing && random.chance(0.4), consumer, autoDelete);
    });
    this.vary(new Random(seed + 6e6));
    const shown = ["name", "vhost", "kind", "keyed", "consumer", "autoDelete", "large", "poisoned"];
    timeline.note(this.lines.map((line) => JSON.stringify(line, shown)).join("\n"));
  }

  /** It has dice of its own, so that a new variation leaves the seeds without it as they were. */
  private vary(random: Random) {
    if (random.chance(0.25) && !this.balancing) {
      this.lines[0] = Object.assign(new Line("q0", false, "none", false), { large: 2 + random.below(4) });
      for (const broker of this.brokers.slice(1)) broker.maxBodyBytes = SMALL_BYTES;
    }
    const [first, second, third] = this.lines;
    if (random.chance(0.3) && !second.autoDelete) second.kind = "delayed";
    if (this.balancing) return;
    if (random.chance(0.3)) for (const line of random.pick([[third], [second, third]])) line.vhost = SHOP;
    if (random.chance(0.4) && !first.autoDelete) {
      first.kind = "limited";
      if (first.consumer !== "none") first.poisoned = random.below(30);
    }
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
    this.reach.changed();
    await this.expect(
      () =>
        this.isServing() && proxies.every(({ fleet }) => fleet.peers.present().length === proxies.length - 1),
      "the fleet starts",
    );
    if (lines.some(({ vhost }) => vhost === SHOP)) await proxies[0].write("PUT", `/vhosts/${SHOP}`, {});
    await this.traffic.declare(lines);
    for (const line of lines)
      for (const work of [this.traffic.publish(line), this.traffic.consume(line)]) this.watch(work);
    await timeline.sleep(1000 + this.random.below(1500));
    // A picky node would refuse the large message to its publisher too.
    await this.expect(() => lines.every(({ sent, large = -6 }) => sent > large + 5), "publishes flow");
    if (this.growing) await this.grow();
    if (this.balancing) await this.balance();
    for (let left = this.balancing ? 1 : 2 + this.random.below(3); left > 0; left--) {
      this.watch(this.command());
      if (this.faulty && !this.balancing && this.random.chance(0.3)) this.watch(this.purgeInMidCarry(true));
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
    const isDrained = () => fleet.nodes().some(({ state }) => state === "drained");
    let [stuck, stuckSinceMs] = ["", 0];
    const isStuck = () => {
      const reason = this.trueObstacle(fleet, name) ?? "";
      if (reason !== stuck) [stuck, stuckSinceMs] = [reason, timeline.nowMs];
      return stuck && timeline.nowMs - stuckSinceMs > STUCK_MS;
    };
    await this.expect(() => isDrained() || isStuck(), "the last drain ends, or gives a true reason");
    if (!isDrained()) timeline.excuse(`drain waits: ${stuck}`);
    else timeline.check(!this.holds([this.broker(name)]), `node ${name} is called empty, and holds messages`);
    this.traffic.phase = "emptying";
    await this.expect(() => !this.holds(this.brokers), "every message is handed out");
    if (!isDrained()) await this.insist(() => fleet.drain(name, { move: true }));
    await this.expect(isDrained, "the drain ends once its obstacle has gone");
    const isShut = ({ driver: { hub } }: Proxy) =>
      hub.nodes.some((node) => lines.some((line) => hub.isShut(line.vhost, line.name, node)));
    await this.expect(() => !proxies.some(isShut), "every queue opens");
    this.traffic.phase = "over";
    this.custody.check();

    const events = fleet.events().map(({ message }) => message);
    const count = (pattern: RegExp) => events.filter((message) => pattern.test(message)).length;
    const isOrderLost = proxies.some(({ warnings }) =>
      warnings.some((text) => /order (was|may be) lost/.test(text)),
    );
    timeline.check(!isOrderLost || this.counts.faults > 0, "an event says that order was lost");
    const { owesOrderEvent } = this.traffic;
    timeline.check(
      !owesOrderEvent || isOrderLost,
      `no event says that order was lost, and ${owesOrderEvent}`,
    );
    if (owesOrderEvent) timeline.excuse("out of order: a proxy stalled, and an event says so");
    const queues = this.brokers.flatMap(({ disk }) => [...disk.queues.values()]);
    Object.assign(this.counts, this.traffic.counts, {
      converted: queues.filter(
        (queue) => typeOf(queue) === "quorum" && "x-warren-declared" in queue.arguments,
      ).length,
      handovers: count(/handed/),
      carries: count(/carrying/),
      refusedCarries: count(/not moved/),
      balanced: count(/moved from/),
    });
  }

  private broker(name: string) {
    return this.brokers.find((broker) => broker.name === name)!;
  }

  private holds(brokers: readonly Broker[]) {
    return brokers.some(({ disk }) =>
      [...disk.queues.values()].some(
        ({ name, ready, unacked }) => !name.includes("warren.") && ready.length + unacked.size > 0,
      ),
    );
  }

  /** What a drain gives as its obstacle, if the brokers bear that out. */
  private trueObstacle(fleet: Proxy["fleet"], node: string) {
    const readyOn = (broker: string, queue: string) =>
      this.broker(broker).disk.queues.get(queue)?.ready ?? [];
    for (const { vhost, name, note = "" } of fleet.nodes().find((each) => each.name === node)?.drain
      ?.queues ?? []) {
      const isLarge = ({ body }: { body: Buffer }) => body.length > SMALL_BYTES;
      // The queue's newer part may have to come back first.
      const parts = this.brokers.flatMap((broker) => readyOn(broker.name, qualify(vhost, name)));
      const isRefused = /not moved.*larger than/i.test(note);
      if (isRefused && parts.some(isLarge)) return "the new node refuses a message";
      const large = this.custody.entry(qualify(vhost, name), `${name} ${this.lines[0].large}`);
      if (isRefused && large?.all("fetched by a carry").length && large.all("purged").length > 0)
        return "the new node refused a message that has since been purged, and the command must be given again";
      const [, queue, holder] = /queue "(.*?)".* has older messages on node (\w+)/.exec(note) ?? [];
      const line = this.lines.find((each) => each.vhost === vhost && each.name === queue);
      if (line?.consumer === "none" && readyOn(holder, line.queue).length > 0)
        return "a queue that nobody consumes has older messages on a third node";
    }
    return undefined;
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
      [...disk.exchanges.keys()].some((name) => name.includes(MOVE_EXCHANGE_PREFIX)),
    );
  }

  /** Purges a queue as its messages are fetched, which nothing but a carry does. */
  private async purgeInMidCarry(lingers = false) {
    const { timeline, brokers } = this;
    const line = this.lines.find(({ consumer }) => consumer === "none");
    if (!line) return;
    const isFetched = () => brokers.some(({ disk }) => disk.queues.get(line.queue)?.subscriptions.length);
    await this.traffic.purge(line, async () => {
      for (const endMs = timeline.nowMs + 500; !isFetched() && timeline.nowMs < endMs;)
        await timeline.sleep(0.5);
      if (lingers) await timeline.sleep(this.random.below(this.random.pick([10, 500])));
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
      vhost: random.pick([...new Set(this.lines.map(({ vhost }) => vhost)), undefined]),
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
        ? fleet.undrain(
            drained.name,
            drained.draining ? undefined : drained.vhostDrains.find(({ returning }) => !returning)!.vhost,
          )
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
    const { what, begin, leastMs = 0 } = pickFault(timeline, this.reach, this.proxies);
    timeline.note(what.toUpperCase());
    this.counts.faults++;
    const heal = begin();
    this.reach.changed();
    await timeline.sleep(Math.max(leastMs, random.pick([200, 200, 3000, 3000, 7000, 12_000])));
    timeline.note(`END OF: ${what.toUpperCase()}`);
    heal();
    this.reach.changed();
    await this.expect(() => this.isServing(), "the fleet heals");
  }
}

export async function simulateHandovers(seed: number, transcriptLines = 0) {
  const timeline = new Timeline(seed, transcriptLines > 0);
  const story = new Story(timeline, seed);
  await timeline.play(story.play());
  return outcomeOf(timeline, seed, transcriptLines, { ...story.counts, ...story.custody.counts });
}
