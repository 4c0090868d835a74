/** Drives real cores with modelled clients, nodes, fleet and network. One seed is one run. */

import { PEER_ANSWER_MS } from "../../src/core/limits.ts";
import { expireTwice, shovel } from "./model-detours.ts";
import { ModelFleet } from "./model-fleet.ts";
import { ModelPeers } from "./model-peers.ts";
import { ModelProxy } from "./model-proxy.ts";
import { QUEUES, World } from "./world.ts";

const STEPS = 400;
const HEARTBEAT = Buffer.from([8, 0, 0, 0, 0, 0, 0, 0xce]);
const COUNTERS = [
  "published",
  "confirmed",
  "nacked",
  "replayed",
  "delivered",
  "unparked",
  "suppressed",
  "linksReused",
] as const;

class Simulation {
  readonly world: World;
  private readonly fleet: ModelFleet;
  private readonly peers: ModelPeers;
  /** The dead ones too, whose last bytes may still be on their way. */
  private readonly proxies: ModelProxy[] = [];

  constructor(seed: number, recording: boolean) {
    this.world = new World(seed, recording);
    this.peers = new ModelPeers(this.world);
    this.fleet = new ModelFleet(this.world, {
      show: (view) => this.hubs.forEach((hub) => hub.setFleet(view)),
      isAttached: (node) => this.hubs.every((hub) => hub.isAttached(node)),
      isChanging: () =>
        this.hubs.some(({ clients }) =>
          [...clients].some(({ channels }) => [...channels].some((channel) => channel["task"])),
        ),
      linksLost: () => this.clients.forEach((client) => (client.lostLinks = true)),
    });
    for (let count = this.world.random.pick([1, 2]); count > 0; count--) this.addProxy();
  }

  private get hubs() {
    return this.proxies.flatMap(({ hub, isDead }) => (isDead ? [] : [hub]));
  }

  private get clients() {
    return this.proxies.flatMap(({ clients }) => clients);
  }

  private get openClients() {
    return this.clients.filter(({ state }) => state === "open");
  }

  private get openChannels() {
    return this.openClients.flatMap(({ channels }) => [...channels.values()]);
  }

  private get nodes() {
    return this.fleet.members.map(({ node }) => node);
  }

  private addProxy() {
    const { world, fleet, proxies } = this;
    proxies.push(new ModelProxy(world, fleet, String.fromCharCode(80 + proxies.length), proxies[0]));
    this.peers.join(proxies.at(-1)!);
  }

  private pickProxy() {
    return this.world.random.pick(this.proxies.filter(({ isServing }) => isServing));
  }

  private replaceProxy(how: "kill" | "shutDown") {
    this.pickProxy()[how]();
    this.addProxy();
  }

  private tick(elapsedMs: number) {
    this.world.nowMs += elapsedMs;
    for (const node of this.nodes) {
      if (!node.frozen && this.world.nowMs % 5000 < elapsedMs)
        for (const { endpoint } of node.connections) endpoint.write(HEARTBEAT);
    }
    for (const hub of this.hubs) hub.tick(elapsedMs);
    this.peers.tick();
  }

  private deliverSome(share: number) {
    const { random } = this.world;
    let delivered = this.peers.deliverSome(share);
    for (const proxy of this.proxies) {
      if (!proxy.isDead) proxy.hub.outbox.flush();
      proxy.sockets = proxy.sockets.filter(([near, far]) => !near.dead || !far.dead);
      for (const socket of proxy.sockets.slice()) {
        for (const endpoint of socket) {
          if (!endpoint.hasWork) continue;
          delivered = true;
          if (random.chance(share)) endpoint.deliver(random);
        }
      }
      if (!proxy.isDead) proxy.seating.check();
    }
    this.world.check(!this.world.violation, "");
    return delivered;
  }

  private storm() {
    const { fleet } = this;
    const { random } = this.world;
    const faults = random.pick([0, 1, 2, 5]);
    const sometimes = (weight: number) => (random.chance(0.25) ? weight : 0);
    const actions: [number, () => unknown][] = [
      [35, () => this.deliverSome(random.pick([0.3, 0.8]))],
      [30, () => random.pick(this.openClients)?.act()],
      [12, () => random.pick(this.nodes).work()],
      [6, () => this.tick(random.pick([10, 100, 200]))],
      [4, () => fleet.watch()],
      [
        2,
        () =>
          this.clients.filter(({ state }) => state !== "closed").length < 3 && this.pickProxy().addClient(),
      ],
      [0.7, () => random.pick(this.clients).readSlowly(random.chance(0.5))],
      [0.5, () => this.pickProxy().seating.change(random.chance(0.6))],
      [this.world.shovel === "none" ? 0 : 5, () => shovel(random.pick(this.nodes))],
      [sometimes(3), () => expireTwice(random.pick(this.nodes))],
      [faults * 0.4, () => fleet.fault()],
      [2, () => fleet.heal(random.pick(fleet.members))],
      [sometimes(1), () => fleet.drain()],
      [sometimes(0.25), () => this.replaceProxy("shutDown")],
      [sometimes(faults * 0.1), () => this.replaceProxy("kill")],
    ];
    this.proxies[0].addClient();
    this.proxies.at(-1)!.addClient();
    for (let step = 0; step < STEPS; step++) random.weighted(actions)();
  }

  /** Runs with no faults until `isDone`, which must not take longer than Warren's own retries explain. */
  private settle(what: string, isDone: () => unknown, each = () => {}) {
    const deadlineMs = this.world.nowMs + 4000 + (this.peers.isAsking ? PEER_ANSWER_MS : 0);
    for (let rounds = 0; ; rounds++) {
      each();
      let busy = this.deliverSome(1);
      for (const node of this.nodes) busy = node.work() || busy;
      busy = this.fleet.watch() || busy;
      this.world.check(rounds < 20_000, `${what}: it never comes to rest`);
      if (busy || this.deliverSome(1)) continue;
      if (isDone()) return;
      this.world.check(this.world.nowMs < deadlineMs, `${what}: it is stuck`);
      this.tick(200);
    }
  }

  private readonly ackAll = () => {
    for (const channel of this.openChannels) {
      if (channel.closing) continue;
      const held = [...channel.unacked];
      // A consumer that has been cancelled over a timeout hangs for good.
      const isHung = ([, { trip, consumer }]: (typeof held)[number]) =>
        trip.timedOut && !trip.lane.wasLost && ![...channel.consumers.values()].includes(consumer!);
      const hangs =
        held.some(isHung) &&
        channel.globalPrefetch === 0 &&
        channel.client.proxy.stoppingSinceMs === undefined;
      if (channel.isTransactional) channel.close();
      else if (hangs)
        for (const [tag] of held.filter((each) => !isHung(each))) channel.settle(tag, false, "ack");
      else if (held.length > 0) channel.settle(held.at(-1)![0], true, "ack");
    }
  };

  private readonly isDrained = () => {
    const { openChannels, nodes } = this;
    const consumed = openChannels.flatMap(({ consumers }) =>
      [...consumers.values()].map(({ queue }) => queue),
    );
    return (
      this.fleet.members.every(({ mode }) => mode === "up" || mode === "draining") &&
      nodes.every((node) => node.channels.every(({ unacked }) => unacked.size === 0)) &&
      nodes.every((node) => consumed.every((queue) => node.queues.get(queue)?.ready.length === 0)) &&
      this.clients.every(
        ({ state, proxy }) => state === "closed" || (state === "open" && proxy.stoppingSinceMs === undefined),
      ) &&
      this.hubs.every((hub) => hub.heldBytes === 0) &&
      this.hubs.reduce((sum, hub) => sum + hub.clients.size, 0) === this.openClients.length &&
      openChannels.every(
        ({ calls, unconfirmed, closing }) => !closing && calls.length + unconfirmed.size === 0,
      )
    );
  };

  run() {
    const { world, fleet, isDrained, ackAll } = this;
    this.storm();
    world.note("ALL FAULTS HEAL");
    this.peers.lossRate = 0;
    for (const { seating, isDead } of this.proxies) if (!isDead) seating.change(false);
    for (const member of fleet.members) fleet.heal(member);
    for (const client of this.clients) client.readSlowly(false);
    this.settle("answering every call and publish, and feeding the connected consumers", isDrained, ackAll);

    const sweeper = this.pickProxy().addClient();
    this.settle("opening a client", () => sweeper.state === "open");
    for (const queue of QUEUES) (sweeper.channels.get(1) ?? sweeper.open(1)).consume(queue);
    this.settle("draining the queues", isDrained, ackAll);
    const totals = Object.fromEntries(
      COUNTERS.map((key) => [key, this.proxies.reduce((sum, { hub }) => sum + hub.stats[key], 0)]),
    );
    this.checkLedger(totals.replayed);
    this.checkNothingIsLeft();
    return { ...totals, ...world.reached };
  }

  private checkLedger(replayed: number) {
    const { world } = this;
    for (const { everyChannel, lostLinks, askedForExclusive, proxy } of this.clients) {
      // A client that is being closed is expected to send again what it has no confirm for.
      if (!(lostLinks && askedForExclusive) && proxy.stoppingSinceMs === undefined) continue;
      for (const { unconfirmed } of everyChannel)
        for (const id of unconfirmed.values()) world.mustArrive.delete(id);
    }
    for (const channel of this.clients.flatMap(({ everyChannel }) => everyChannel))
      if (channel.misfortune && channel.hasLeft) channel.forgive();
    for (const check of world.lastChecks) check();
    world.ledger.checkNothingLost();
    world.ledger.checkNothingRepeated();
    world.check(world.duplicates <= replayed, "there are more duplicates than replays");
    world.check(!world.steady || replayed === 0, "a publish was replayed with no fault");
    for (const id of world.steady ? world.repliesDue : []) {
      const isAwaited = this.openChannels.some((channel) => channel === world.messages[id].requester);
      world.check(!isAwaited || !world.confirmedByNode.has(id), `reply ${id} did not reach its requester`);
    }
  }

  private checkNothingIsLeft() {
    const { world, hubs, nodes } = this;
    for (const channel of this.openChannels) channel.close();
    this.settle("closing the channels", () => this.openChannels.length === 0);
    world.check(
      nodes.every((node) => node.channels.length === 0),
      "a lane outlived its channel",
    );
    for (const hub of hubs) {
      const isBare = [...hub.clients].every(
        (client) => client.channels.size + client.heldBytes + client.storedBytes === 0,
      );
      world.check(
        isBare && hub.queues.size + hub.copies.size + hub.heldBytes === 0,
        "state outlived its channel",
      );
    }
    for (const client of this.openClients) client.close();
    this.settle("closing the clients", () => hubs.every((hub) => hub.clients.size + hub.pool.size === 0));
    world.check(
      hubs.every((hub) => hub.budget.totalBytes === 0),
      "memory is still counted",
    );
    world.check(
      hubs.every((hub) =>
        hub.nodes.every((node) => node.unconfirmed === 0 && node.links === 0 && node.logins === 0),
      ),
      "a node's counts are off",
    );
    world.check(
      nodes.every((node) => [...node.queues.values()].every(({ owner }) => !owner)),
      "an exclusive queue outlived its client",
    );
  }
}

/** Returns the cores' counters, and how often each rare check was made. A failure throws, with the seed and the transcript of a second, recorded run. */
export function simulate(seed: number, transcriptLines = 120) {
  try {
    return new Simulation(seed, false).run();
  } catch (cause) {
    const again = new Simulation(seed, true);
    try {
      again.run();
    } catch {
      // The same failure, now with its transcript.
    }
    const { violation, transcript } = again.world;
    const tail = transcript.slice(-transcriptLines).join("\n");
    throw new Error(
      `seed ${seed}: ${violation ?? (cause as Error).stack}\n${tail}\nIn full: npm run simulate -- --seed ${seed}`,
    );
  }
}
