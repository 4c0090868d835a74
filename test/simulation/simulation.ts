/** Drives the real core with modelled clients, nodes, fleet and network. One seed is one run. */

import type { NodeMode } from "../../src/core/fleet-view.ts";
import type { Host, Peer } from "../../src/core/host.ts";
import { Hub } from "../../src/core/hub.ts";
import { ModelClient } from "./model-client.ts";
import { ModelNode } from "./model-node.ts";
import { type Endpoint, socketPair } from "./network.ts";
import { Seating } from "./seats.ts";
import { QUEUES, World } from "./world.ts";

const STEPS = 400;
const HEARTBEAT = Buffer.from([8, 0, 0, 0, 0, 0, 0, 0xce]);

interface Member {
  node: ModelNode;
  mode: NodeMode;
  generation: number;
  /** Its probe has broken, whatever the node has done since. */
  failed: boolean;
}

class Simulation implements Host {
  readonly world: World;
  private readonly hub: Hub;
  private readonly seating: Seating;
  private readonly members: Member[];
  private home: Member | undefined;
  private endpoints: Endpoint[] = [];
  private readonly clients: ModelClient[] = [];
  private names = 0;
  private viewIsStale = false;

  constructor(seed: number, recording: boolean) {
    this.world = new World(seed, recording);
    const { random } = this.world;
    this.hub = new Hub(this, {
      spread: [{ routingKey: "spread", by: "message" }],
      loopbackUsers: [],
      holdForMs: 600_000,
      clientBytes: random.pick([600, 1 << 23]),
      processBytes: 1 << 29,
      messageBytes: 1 << 20,
    });
    // The home of the moment sets the client's frame size, so another node's may be smaller.
    this.members = ["a", "b", "c"].slice(0, random.pick([1, 2, 3, 3, 3])).map((name) => {
      const node = new ModelNode(this.world, name, name === "c" ? 4096 : 8192);
      for (const queue of QUEUES) node.declare(queue);
      return { node, mode: "up", generation: 0, failed: false };
    });
    this.home = this.members[0];
    this.publishView();
    this.seating = new Seating(this.world, this.hub);
    const { queues } = this.seating;
    this.hub.setTopology({ queues, exchanges: [], bindings: [], policies: [], operatorPolicies: [] }, 0);
  }

  connect(name: string, peer: Peer) {
    const [near, far] = socketPair();
    near.peer = peer;
    near.lendsChunks = true;
    this.member(name).node.accept(far);
    this.endpoints.push(near, far);
    return near;
  }

  clockMs() {
    return this.world.nowMs;
  }

  randomName() {
    return String(this.names++);
  }

  scheduleFlush() {}

  suspect() {}

  repair(name: string, why: string) {
    this.world.note(`repair ${name}: ${why}`);
    const member = this.member(name);
    if (member.mode === "up") member.mode = "joining";
    this.world.steady = false;
    this.viewIsStale = true;
  }

  log(level: string, fields: { err?: Error }, message: string) {
    this.world.note(`log: ${message} ${JSON.stringify(fields)}`);
    if (level === "error") this.world.violation ??= `${message}: ${fields.err?.stack}`;
  }

  private member(name: string) {
    return this.members.find(({ node }) => node.name === name)!;
  }

  private publishView() {
    if (this.home?.mode !== "up") this.home = this.members.find(({ mode }) => mode === "up");
    // After an outage there is no one to match, so the first node back serves at once.
    this.home ??= this.members.find(({ mode }) => mode === "joining");
    if (this.home) this.home.mode = "up";
    else for (const client of this.clients) client.lostLinks = true;
    const nodes = this.members.map(({ node: { name }, mode, generation }) => ({
      name,
      id: name,
      mode,
      generation,
    }));
    this.world.note(
      `fleet: home ${this.home?.node.name}, ${nodes.map(({ name, mode }) => `${name} ${mode}`).join(", ")}`,
    );
    this.viewIsStale = false;
    this.hub.setFleet({ home: this.home?.node.name, reason: "simulated", nodes });
  }

  /** One round of what the real fleet does. True if the view changed. */
  private watchNodes() {
    let changed = this.viewIsStale;
    for (const member of this.members) {
      const { node, mode } = member;
      const alive = node.running && !node.frozen;
      if (mode !== "down" && (!alive || member.failed)) member.mode = "down";
      else if (mode === "down" && alive)
        Object.assign(member, { mode: "joining", generation: member.generation + 1, failed: false });
      else if (mode === "joining" && !this.viewIsStale && this.hub.isAttached(node.name)) member.mode = "up";
      changed ||= mode !== member.mode;
    }
    if (changed) this.publishView();
    return changed;
  }

  private fault() {
    const { world } = this;
    const { random } = world;
    const member = random.pick(this.members);
    const { node } = member;
    if (!node.running) return;
    const [name, apply] = random.weighted<[string, () => void]>([
      [3, ["killed", () => (node.stop(false), (member.failed = true))]],
      [1, ["stopped", () => (node.stop(true), (member.failed = true))]],
      [3, ["frozen", () => (node.frozen = true)]],
      [1, ["under an alarm", () => (node.alarm = true)]],
      [2, ["cut off from one link", () => this.cutLink(node)]],
      [1, ["timing a consumer out", () => this.timeOut(node)]],
    ]);
    world.note(`FAULT: node ${node.name} is ${name}`);
    world.steady = false;
    apply();
  }

  private cutLink(node: ModelNode) {
    const { random } = this.world;
    const endpoint = random.pick([...node.connections])?.endpoint;
    if (!endpoint) return;
    for (const client of this.clients) client.lostLinks = true;
    endpoint.truncate(random);
    endpoint.other.truncate(random);
  }

  private timeOut(node: ModelNode) {
    const channel = node.channels.find(({ unacked, closing }) => unacked.size > 0 && !closing);
    if (!channel || node.frozen) return;
    this.world.timeouts++;
    channel.refuse("PRECONDITION_FAILED", "delivery acknowledgement timed out", 0);
  }

  private heal({ node, failed, mode }: Member) {
    // A broker takes seconds to start, and its probe breaks at once.
    if (failed && mode !== "down") this.watchNodes();
    if (!node.running || node.frozen || node.alarm) this.world.note(`node ${node.name} heals`);
    node.running = true;
    node.frozen = false;
    node.clearAlarm();
  }

  private addClient() {
    const [near, far] = socketPair();
    far.peer = this.hub.accept(far, { address: "simulated", loopback: true });
    const client = new ModelClient(this.world, `client ${this.clients.length}`, near);
    this.endpoints.push(near, far);
    this.clients.push(client);
    return client;
  }

  private tick(elapsedMs: number) {
    this.world.nowMs += elapsedMs;
    for (const { node } of this.members) {
      if (!node.frozen && this.world.nowMs % 5000 < elapsedMs)
        for (const { endpoint } of node.connections) endpoint.write(HEARTBEAT);
    }
    this.hub.tick(elapsedMs);
  }

  private deliverSome(share: number) {
    const { random } = this.world;
    let delivered = false;
    this.hub.outbox.flush();
    this.endpoints = this.endpoints.filter(({ dead }) => !dead);
    for (const endpoint of this.endpoints.slice()) {
      if (!endpoint.hasWork) continue;
      delivered = true;
      if (random.chance(share)) endpoint.deliver(random);
    }
    this.seating.check();
    this.world.check(!this.world.violation, "");
    return delivered;
  }

  private storm() {
    const { random } = this.world;
    const faults = random.pick([0, 1, 2, 5]);
    const actions: [number, () => unknown][] = [
      [35, () => this.deliverSome(random.pick([0.3, 0.8]))],
      [30, () => random.pick(this.clients.filter(({ state }) => state === "open"))?.act()],
      [12, () => random.pick(this.members).node.work()],
      [6, () => this.tick(random.pick([10, 100, 200]))],
      [4, () => this.watchNodes()],
      [2, () => this.clients.filter(({ state }) => state !== "closed").length < 3 && this.addClient()],
      [0.7, () => random.pick(this.clients).readSlowly(random.chance(0.5))],
      [0.5, () => this.seating.change(random.chance(0.6))],
      [faults * 0.4, () => this.fault()],
      [2, () => this.heal(random.pick(this.members))],
    ];
    this.addClient();
    this.addClient();
    for (let step = 0; step < STEPS; step++) random.weighted(actions)();
  }

  /** Runs with no faults until `isDone`, which must not take longer than Warren's own retries explain. */
  private settle(what: string, isDone: () => unknown, each = () => {}) {
    const deadlineMs = this.world.nowMs + 4000;
    for (let rounds = 0; ; rounds++) {
      each();
      let busy = this.deliverSome(1);
      for (const { node } of this.members) busy = node.work() || busy;
      busy = this.watchNodes() || busy;
      this.world.check(rounds < 20_000, `${what}: it never comes to rest`);
      if (busy || this.deliverSome(1)) continue;
      if (isDone()) return;
      this.world.check(this.world.nowMs < deadlineMs, `${what}: it is stuck`);
      this.tick(200);
    }
  }

  private openChannels() {
    return this.clients
      .filter(({ state }) => state === "open")
      .flatMap(({ channels }) => [...channels.values()]);
  }

  private queuesOnNodes() {
    return this.members.flatMap(({ node }) => [...node.queues.values()]);
  }

  run() {
    const { world, hub } = this;
    this.storm();
    world.note("ALL FAULTS HEAL");
    this.seating.change(false);
    for (const member of this.members) this.heal(member);
    for (const client of this.clients) client.readSlowly(false);
    const ackAll = () => {
      for (const channel of this.openChannels()) {
        if (channel.closing) continue;
        if (channel.isTransactional) channel.close();
        else if (channel.unacked.size > 0) channel.settle(Math.max(...channel.unacked.keys()), true, false);
      }
    };
    const isDrained = () => {
      const consumed = this.openChannels().flatMap(({ consumers }) =>
        [...consumers.values()].map(({ queue }) => queue),
      );
      return (
        this.members.every(
          ({ mode, node }) => mode === "up" && node.channels.every(({ unacked }) => unacked.size === 0),
        ) &&
        this.members.every(({ node }) =>
          consumed.every((queue) => node.queues.get(queue)?.ready.length === 0),
        ) &&
        this.clients.every(({ state }) => state === "open" || state === "closed") &&
        hub.heldBytes === 0 &&
        hub.clients.size === this.clients.filter(({ state }) => state === "open").length &&
        this.openChannels().every(
          ({ calls, unconfirmed, closing }) => !closing && calls.length + unconfirmed.size === 0,
        )
      );
    };
    this.settle("answering every call and publish, and feeding the connected consumers", isDrained, ackAll);

    const sweeper = this.addClient();
    this.settle("opening a client", () => sweeper.state === "open");
    for (const queue of QUEUES) (sweeper.channels.get(1) ?? sweeper.open(1)).consume(queue);
    this.settle("draining the queues", isDrained, ackAll);
    // A client that is being closed is expected to send again what it has no confirm for.
    for (const { channels } of this.clients.filter(
      (client) => client.lostLinks && client.askedForExclusive,
    )) {
      for (const { unconfirmed } of channels.values())
        for (const id of unconfirmed.values()) world.mustArrive.delete(id);
    }
    for (const id of [...world.confirmed, ...world.mustArrive]) {
      // A timeout closes a channel under a client that may have left before it could hear.
      const excused = (world.nackedByNode.has(id) || world.timeouts > 0) && !world.confirmed.has(id);
      world.check(excused || world.settledByClient.has(id), `message ${id} was lost`);
    }
    world.check(world.duplicates <= hub.stats.replayed, "there are more duplicates than replays");
    world.check(!world.steady || hub.stats.replayed === 0, "a publish was replayed with no fault");

    for (const channel of this.openChannels()) channel.close();
    this.settle("closing the channels", () => this.openChannels().length === 0);
    world.check(
      this.members.every(({ node }) => node.channels.length === 0),
      "a lane outlived its channel",
    );
    const isBare = [...hub.clients].every(
      (client) => client.channels.size + client.heldBytes + client.storedBytes === 0,
    );
    world.check(isBare && hub.queues.size + hub.heldBytes === 0, "state outlived its channel");
    for (const client of this.clients) if (client.state === "open") client.close();
    this.settle("closing the clients", () => hub.clients.size + hub.pool.size === 0);
    world.check(
      hub.nodes.every((node) => node.unconfirmed === 0 && node.links === 0 && node.logins === 0),
      "a node's counts are off",
    );
    world.check(
      this.queuesOnNodes().every(({ owner }) => !owner),
      "an exclusive queue outlived its client",
    );
    return hub.stats;
  }
}

/** Returns the core's counters. A failure throws, with the seed and the transcript of a second, recorded run. */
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
