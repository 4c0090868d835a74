/** The real core, and the host that the simulator gives it. */

import type { Host, Peer } from "../../src/core/host.ts";
import { Hub } from "../../src/core/hub.ts";
import { ModelClient, SHUTDOWN_MS } from "./model-client.ts";
import type { ModelFleet } from "./model-fleet.ts";
import { type Endpoint, socketPair } from "./network.ts";
import { Seating } from "./seats.ts";
import type { World } from "./world.ts";

export class ModelProxy implements Host {
  readonly hub: Hub;
  readonly seating: Seating;
  readonly clients: ModelClient[] = [];
  /** Both ends of each of its sockets, its own end first. */
  sockets: [Endpoint, Endpoint][] = [];
  stoppingSinceMs: number | undefined;
  isDead = false;
  readonly startedAt: number;
  readonly duplicateBytes: number;
  private names = 0;

  constructor(
    private readonly world: World,
    private readonly fleet: ModelFleet,
    readonly name: string,
    first: ModelProxy | undefined,
  ) {
    const duplicateBytes = world.random.weighted([
      [10, 1 << 16],
      [1, 500],
      [1, 0],
    ]);
    this.duplicateBytes = duplicateBytes;
    this.startedAt = world.now();
    this.hub = new Hub(this, {
      spread: [{ routingKey: "spread", by: "message" }],
      loopbackUsers: [],
      holdForMs: 600_000,
      clientBytes: world.random.pick([600, 1 << 23]),
      processBytes: 1 << 29,
      messageBytes: 1 << 20,
      duplicateBytes,
    });
    if (world.shovel === "known") this.hub.copies.scopeIn = () => "nothing";
    this.hub.setFleet(fleet.view);
    this.seating = new Seating(world, this.hub, first?.seating);
    const { queues } = this.seating;
    this.hub.setTopology({ queues, exchanges: [], bindings: [], policies: [], operatorPolicies: [] }, 0);
  }

  get isServing() {
    return !this.isDead && this.stoppingSinceMs === undefined;
  }

  connect(name: string, peer: Peer) {
    const [near, far] = socketPair();
    near.peer = peer;
    near.lendsChunks = true;
    this.fleet.member(name).node.accept(far, this);
    this.sockets.push([near, far]);
    return near;
  }

  clockMs() {
    return this.world.nowMs;
  }

  randomName() {
    return `${this.name}${this.names++}`;
  }

  scheduleFlush() {}

  suspect() {}

  repair(name: string, why: string) {
    this.fleet.repair(name, why);
  }

  changed({ takers }: { takers: readonly string[] }) {
    for (const node of this.hub.nodes)
      if (!takers.includes(node.name)) this.hub.disagree(node, "it missed a change");
    return true;
  }

  log(level: string, fields: { err?: Error }, message: string) {
    this.world.note(`log: ${message} ${JSON.stringify(fields)}`);
    if (level === "error") this.world.violation ??= `${message}: ${fields.err?.stack}`;
  }

  addClient() {
    const [near, far] = socketPair();
    near.peer = this.hub.accept(near, { address: "simulated", loopback: true });
    const client = new ModelClient(this.world, `client ${this.name}${this.clients.length}`, far, this);
    this.sockets.push([near, far]);
    this.clients.push(client);
    return client;
  }

  shutDown() {
    this.world.note(`proxy ${this.name} shuts down`);
    this.stoppingSinceMs = this.world.nowMs;
    this.hub.shutDown(SHUTDOWN_MS);
  }

  kill() {
    const { world } = this;
    world.note(`FAULT: proxy ${this.name} is killed`);
    world.reach("proxy killed");
    world.steady = false;
    this.isDead = true;
    for (const client of this.clients) client.orphan();
    for (const [near, far] of this.sockets) {
      near.destroy();
      far.truncate(world.random);
    }
  }
}
