/** Varies the kind of each queue and where it is shut, and checks which consumers are seated there. */

import type { Hub } from "../../src/core/hub.ts";
import { QUEUES, type World } from "./world.ts";

export class Seating {
  readonly queues;
  private readonly shut = new Set<string>();
  /** Channels that have had a global prefetch, which can fall below what the nodes were already given. */
  private readonly excused = new WeakSet<object>();
  private readonly active = new Map<string, { state: string; role: string }>();

  constructor(
    private readonly world: World,
    private readonly hub: Hub,
    like?: Seating,
  ) {
    const { random } = world;
    this.queues =
      like?.queues ??
      QUEUES.map((name) => ({
        vhost: "/",
        name,
        type: world.quorumQueues.includes(name) ? "quorum" : "classic",
        arguments: { "x-single-active-consumer": random.chance(0.2) },
      }));
    hub.isShut = (_vhost, queue, node) => this.shut.has(`${queue} ${node.name}`);
    // The modelled clients declare every queue plainly.
    const declared = hub.catalog.declared.bind(hub.catalog);
    hub.catalog.declared = (vhost, method, atMs) => {
      if (method.name !== "queue.declare" || !QUEUES.includes(method.queue)) declared(vhost, method, atMs);
    };
  }

  /** Opens everything, or shuts one queue on one node. */
  change(shuts: boolean) {
    const { random } = this.world;
    this.shut.clear();
    if (shuts) this.shut.add(`${random.pick(QUEUES)} ${random.pick([...this.hub.nodes]).name}`);
    this.world.note(`shut: ${[...this.shut].join()}`);
    for (const client of this.hub.clients) {
      for (const { consumers } of client.channels) consumers.fleetChanged([]);
      client.wake();
    }
  }

  check() {
    const { world, hub } = this;
    for (const { name, type, arguments: given } of this.queues) {
      const consumers = hub.queues.consumersOf("/", name);
      for (const { channel, parked, state, seats } of consumers) {
        if (channel.deliveries.globalPrefetch > 0) this.excused.add(channel);
        // A twin that waits for another client is expected to be dropped, so no credit is kept for it.
        if (
          channel.deliveries.suspects["aside"].size > 0 ||
          parked.toArray().some(({ hasWaited }) => hasWaited)
        )
          this.excused.add(channel);
        if (state !== "active" || !channel.writable || channel.consumers.retired) continue;
        world.check(
          type !== "quorum" || parked.length === 0 || this.excused.has(channel),
          `a message of the quorum queue ${name} is parked`,
        );
        for (const seat of seats) {
          const isShut = this.shut.has(`${name} ${seat.lane.node.name}`);
          world.check(!isShut || seat.state !== "live", `a consumer stays where ${name} is shut`);
        }
      }
      if (!given["x-single-active-consumer"] || hub.nodes.length === 1) continue;
      const seated = consumers.filter(({ seats }) => seats.length > 0);
      world.check(seated.length <= 1, `${name} has ${seated.length} active consumers`);
      const before = this.active.get(name);
      world.check(before?.state !== "active" || before.role === "serving", `${name} lost a healthy consumer`);
      if (seated[0]) this.active.set(name, seated[0]);
    }
  }
}
