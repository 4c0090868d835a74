/** The real fleet and core of one to three proxies, against modelled nodes, through one seed's faults. */

import { Broker } from "./broker.ts";
import { Clients } from "./clients.ts";
import { pickFault } from "./faults.ts";
import { Ledger } from "./ledger.ts";
import { Proxy } from "./proxy.ts";
import { Reach } from "./reach.ts";
import { Timeline } from "./timeline.ts";

const HEALED_WITHIN_MS = 30_000;
/** A node is not expected to show a change in its version before this. */
const BACKUP_AGE_MS = 1500;

export class Simulation {
  readonly timeline: Timeline;
  readonly ledger: Ledger;
  readonly brokers: Broker[];
  readonly proxies: Proxy[];
  readonly reach: Reach;
  readonly clients: Clients;
  /** Operators' commands that the healing needed. */
  commands = 0;

  /** `settings` are more keys of the proxies' config file. */
  constructor(seed: number, recording: boolean, settings: object = {}) {
    const timeline = (this.timeline = new Timeline(seed, recording));
    const { random } = timeline;
    this.ledger = new Ledger(timeline);
    this.brokers = ["a", "b", "c", "d"]
      .slice(0, random.pick([2, 3, 3, 3, 4]))
      .map((name) => new Broker(timeline, name, this.ledger));
    this.proxies = ["P1", "P2", "P3"]
      .slice(0, random.pick([1, 2, 2, 2, 3]))
      .map((name) => new Proxy(timeline, name, this.brokers, settings));
    this.reach = new Reach(timeline, this.proxies);
    this.clients = new Clients(timeline, this.ledger);
    Object.assign(this.ledger, { reach: this.reach, brokers: this.brokers, proxies: this.proxies });
  }

  async story() {
    const { timeline, ledger, proxies, clients } = this;
    await this.begin();
    await clients.setUp(proxies[0]);
    const backups = new Map(this.brokers.map((broker) => [broker, broker.disk.copy()]));
    for (const proxy of proxies) clients.start(proxy);
    await timeline.sleep(BACKUP_AGE_MS);
    await this.suffer(backups);
    await timeline.sleep(timeline.random.below(1500));
    clients.active = false;
    await this.heal();
    timeline.check(await timeline.until(() => clients.running === 0, 100_000), "a client hangs");
    await this.heal();
    ledger.checkDefinitions();
    for (const queue of ledger.queues.values()) if (!queue.exclusive) await clients.empty(proxies[0], queue);
    ledger.checkMessages();
  }

  async begin() {
    this.reach.changed();
    for (const proxy of this.proxies) {
      proxy.start();
      await this.timeline.sleep(this.timeline.random.below(200));
    }
    this.timeline.check(
      await this.timeline.until(() => this.isWhole(), HEALED_WITHIN_MS),
      `the fleet does not start: ${this.status()}`,
    );
  }

  /** A few faults that overlap at random. Resolves once the last is over. */
  async suffer(backups: Map<Broker, Broker["disk"]>) {
    const { timeline, reach, ledger } = this;
    const { random } = timeline;
    const held = new Set<object>();
    const changed = (text: string) => {
      timeline.note(text.toUpperCase());
      reach.changed();
      ledger.watch();
    };
    for (let left = 1 + random.below(5); left > 0; left--) {
      const { what, holds, begin } = pickFault(timeline, reach, this.proxies, backups);
      if (holds.some((each) => held.has(each))) continue;
      for (const each of holds) held.add(each);
      const heal = begin();
      changed(what);
      timeline.after(random.pick([200, 2000, 2000, 4000]) + random.below(3000), () => {
        ledger.watch();
        heal();
        for (const each of holds) held.delete(each);
        changed(`end of: ${what}`);
      });
      await timeline.sleep(random.below(random.pick([50, 3000, 3000])));
    }
    await timeline.until(() => held.size === 0, 60_000);
  }

  /** Waits for every node to be up, and runs the command that the status names if they are not. */
  async heal() {
    const { timeline } = this;
    for (
      let round = 0;
      !(await timeline.until(() => this.isWhole(), HEALED_WITHIN_MS / (round > 0 ? 2 : 1)));
      round++
    ) {
      const status = this.status();
      const [, command, named] = /`warren (adopt|promote) (\w+)`/.exec(status) ?? [];
      timeline.check(command && round < this.brokers.length, `the fleet does not heal: ${status}`);
      const { fleet } = this.proxies.find((proxy) => this.status([proxy]).includes(`warren ${command}`))!;
      const node = named === "NODE" ? (fleet.nodes().find(({ home }) => home) ?? this.fullest()).name : named;
      timeline.note(`OPERATOR: warren ${command} ${node}, for: ${status}`);
      this.commands++;
      await (command === "adopt" ? fleet.adopt(node, true) : fleet.promote(node));
    }
  }

  private fullest() {
    return this.brokers.toSorted(
      (a, b) => Number(this.reach.hasLostDisk(a, 0)) - Number(this.reach.hasLostDisk(b, 0)),
    )[0];
  }

  private isWhole() {
    const homes = new Set<string | undefined>();
    for (const { fleet } of this.proxies) {
      const nodes = fleet.nodes();
      if (nodes.some(({ state }) => state !== "up")) return false;
      homes.add(nodes.find(({ home }) => home)?.name);
    }
    return homes.size === 1;
  }

  private status(proxies = this.proxies) {
    const line = ({ name, fleet }: Proxy) =>
      `\n  ${name}: ${fleet.reason()} ${fleet
        .nodes()
        .map((node) => `[${node.name} ${node.state} ${node.reason}]`)
        .join(" ")}`;
    return proxies.map(line).join("");
  }
}

/** Throws with the seed and the end of its transcript if a check breaks. */
export async function simulate(seed: number, transcriptLines = 0): Promise<Record<string, number>> {
  const simulation = new Simulation(seed, transcriptLines > 0);
  const { timeline, ledger } = simulation;
  await timeline.play(simulation.story());
  if (!timeline.violation)
    return { ...ledger.counts, commands: simulation.commands, seconds: Math.round(timeline.nowMs / 1000) };
  const transcript = transcriptLines > 0 ? timeline.transcript.slice(-transcriptLines).join("\n") : "";
  throw new Error(`${transcript}\nseed ${seed}: ${timeline.violation}`.trim());
}
