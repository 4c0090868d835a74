/** The real fleet and core of one to three proxies, against modelled nodes, through one seed's faults. */

import { Access } from "./access.ts";
import { Broker } from "./broker.ts";
import { Clients, DELAY } from "./clients.ts";
import { Custody } from "./custody.ts";
import { pickFault } from "./faults.ts";
import { Ledger } from "./ledger.ts";
import { Proxy } from "./proxy.ts";
import { Reach } from "./reach.ts";
import { COMMANDED, outcomeOf } from "./tally.ts";
import { Timeline } from "./timeline.ts";

const HEALED_WITHIN_MS = 30_000;
/** A node is not expected to show a change in its version before this. */
const BACKUP_AGE_MS = 1500;

export class Simulation {
  readonly timeline: Timeline;
  readonly custody: Custody;
  readonly ledger: Ledger;
  readonly access: Access;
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
    this.custody = new Custody(timeline);
    this.brokers = ["a", "b", "c", "d"]
      .slice(0, random.pick([2, 3, 3, 3, 4]))
      .map((name) => new Broker(timeline, name, this.custody));
    this.proxies = ["P1", "P2", "P3"]
      .slice(0, random.pick([1, 2, 2, 2, 3]))
      .map((name) => new Proxy(timeline, name, this.brokers, settings));
    this.reach = new Reach(timeline, this.proxies);
    Object.assign(this.custody, { reach: this.reach, brokers: this.brokers });
    this.ledger = new Ledger(timeline, this.custody, this.reach, this.brokers);
    this.access = new Access(timeline, this.ledger);
    this.clients = new Clients(timeline, this.ledger, this.access);
  }

  async story() {
    const { timeline, ledger, proxies, clients } = this;
    await this.begin();
    await clients.setUp(proxies[0]);
    const backups = new Map(this.brokers.map((broker) => [broker, broker.disk.copy()]));
    const landlord = timeline.random.chance(0.4) && timeline.random.pick(proxies);
    for (const proxy of proxies) clients.start(proxy, proxy === landlord);
    await timeline.sleep(BACKUP_AGE_MS);
    await this.suffer(backups);
    await timeline.sleep(timeline.random.below(1500));
    clients.active = false;
    await this.heal();
    timeline.check(await timeline.until(() => clients.running === 0, 100_000), "a client hangs");
    await this.heal();
    ledger.checkDefinitions();
    this.access.check();
    await timeline.until(() => !this.brokers.some(({ disk }) => disk.queues.get(DELAY)?.ready.length), 5000);
    for (const queue of ledger.queues.values()) if (!queue.exclusive) await clients.empty(proxies[0], queue);
    this.custody.check();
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
    const { timeline, reach } = this;
    const { random } = timeline;
    const held = new Set<object>();
    const changed = (text: string) => {
      timeline.note(text.toUpperCase());
      reach.changed();
    };
    for (let left = 1 + random.below(5); left > 0; left--) {
      const { what, holds, begin, leastMs = 0 } = pickFault(timeline, reach, this.proxies, backups);
      if (holds.some((each) => held.has(each))) continue;
      for (const each of holds) held.add(each);
      const heal = begin();
      changed(what);
      timeline.after(Math.max(leastMs, random.pick([200, 2000, 2000, 4000])) + random.below(3000), () => {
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
      const cause = this.whyCommanded();
      timeline.check(cause, `the fleet needs \`warren ${command}\` for no cause: ${status}`);
      timeline.excuse(`${COMMANDED}, ${cause}`);
      this.commands++;
      await (command === "adopt" ? fleet.adopt(node, true) : fleet.promote(node));
    }
  }

  /** What docs/operating.md allows to need an operator. */
  private whyCommanded() {
    const { reach, proxies } = this;
    if (reach.hasLostAnyDisk) return "after a disk was lost";
    const { nowMs } = this.timeline;
    if (
      proxies.some((one) =>
        proxies.some((other) => one !== other && !reach.wereTogether(one, other, 0, nowMs)),
      ) &&
      reach.wasNodeTroubled(0)
    )
      return "after proxies that were apart may have had two homes";
    if (proxies.every(({ diedAtMs }) => diedAtMs.length > 0) && reach.wasNodeTroubled(0))
      return "after a failover that no running proxy saw";
    return undefined;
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

export async function simulate(seed: number, transcriptLines = 0) {
  const simulation = new Simulation(seed, transcriptLines > 0);
  const { timeline, ledger, custody, access } = simulation;
  await timeline.play(simulation.story());
  const counts = { ...ledger.counts, ...custody.counts, ...access.counts, commands: simulation.commands };
  return outcomeOf(timeline, seed, transcriptLines, counts);
}
