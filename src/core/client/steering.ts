import { fromText, toText } from "../../amqp/text.ts";
import type { Channel } from "../channel/channel.ts";
import type { Place } from "../consume/consumer.ts";
import type { Layout, QueueName, RouteLoad, Steering } from "../layout.ts";
import type { Call } from "../upstream/call.ts";
import type { Lane } from "../upstream/lane.ts";
import type { ClientHub } from "./needs.ts";

/** Applies a layout to every client, and tells a handover when what went before it has settled. */
export class ClientSteering implements Steering {
  private readonly hub: ClientHub;
  private readonly roundTrips = new WeakMap<Lane, Call>();

  constructor(hub: ClientHub) {
    this.hub = hub;
  }

  setLayout(layout: Layout, hold?: { readonly next: Layout; readonly forMs: number }): void {
    const { hub } = this;
    hub.destinations.set(layout, hold);
    for (const client of hub.clients) {
      hub.guard(client, () => {
        for (const { consumers } of client.channels) consumers.fleetChanged([]);
        client.wake();
      });
    }
  }

  watchPublishes(vhosts: readonly string[], nodes: readonly string[]): () => boolean {
    const sent = this.lanes(vhosts, nodes).map(({ lane }) => ({ lane, end: lane.nextSequence }));
    return () => sent.every(({ lane, end }) => lane.publishes.lowest() >= end);
  }

  /** A node answers a lane behind the deliveries that it has sent on it, however many lie unread. */
  watchDeliveries(vhosts: readonly string[], nodes: readonly string[]): () => QueueName[] {
    const sinceMs = this.hub.nowMs;
    const awaited = this.lanes(vhosts, nodes).flatMap(({ channel: { client, consumers }, lane }) => {
      // A link under an alarm answers nothing, though it still delivers.
      if (consumers.all.length === 0 || lane.link.blocked !== undefined) return [];
      // An earlier round trip proves nothing about later deliveries, and another would only queue up behind it.
      const isBehind = this.roundTrips.get(lane)?.done === false;
      const call = isBehind ? undefined : lane.call({ name: "channel.flow", active: true });
      if (call) this.roundTrips.set(lane, call);
      return consumers.all.map((consumer) => ({ vhost: client.vhost, consumer, node: lane.node, call }));
    });
    // What is parked may go back to its node, as when its consumer leaves. Only a later count would see it there.
    const hasArrived = ({ consumer, node, call }: (typeof awaited)[number]): boolean =>
      call?.done === true &&
      consumer.isWanted &&
      (consumer.places.get(node)?.gaveBackAtMs ?? -Infinity) < sinceMs &&
      !consumer.parked.toArray().some(({ lane }) => lane.node === node);
    return () =>
      awaited
        .filter((each) => !hasArrived(each))
        .map(({ vhost, consumer }) => ({ vhost: toText(vhost), name: toText(consumer.queue) }));
  }

  isShutTight(): boolean {
    return this.leaking().every(({ consumer }) => consumer.noAck && consumer.isPinned);
  }

  hasLooseConsumers(): boolean {
    return this.leaking().some(({ consumer }) => !consumer.takesReplies);
  }

  /** The places where a consumer can be given a message though its queue is shut there. */
  private leaking(): Place[] {
    const { clients, destinations } = this.hub;
    return [...clients].flatMap((client) =>
      [...client.channels]
        .flatMap(({ consumers }) => consumers.all)
        .flatMap(({ places }) => [...places.values()])
        .filter(
          ({ consumer, node, seat, holdsBack }) =>
            seat && !holdsBack && destinations.isShut(client.vhost, consumer.queue, node),
        ),
    );
  }

  isConsumed({ vhost, name }: QueueName): boolean {
    return this.hub.queues.consumersOf(fromText(vhost), fromText(name)).length > 0;
  }

  isHeldBack({ vhost, name }: QueueName): boolean {
    return this.hub.queues
      .consumersOf(fromText(vhost), fromText(name))
      .some(
        ({ heldBack, places }) =>
          heldBack.length > 0 || [...places.values()].some(({ seat, holdsBack }) => seat && holdsBack),
      );
  }

  takeLoad(): RouteLoad[] {
    return this.hub.destinations.takeLoad();
  }

  private lanes(vhosts: readonly string[], nodes: readonly string[]): { channel: Channel; lane: Lane }[] {
    const wanted = new Set(vhosts.map(fromText));
    return [...this.hub.clients]
      .filter((client) => client.channels.size > 0 && wanted.has(client.vhost))
      .flatMap((client) => [...client.channels])
      .flatMap((channel) => Array.from(channel.lanes.values(), (lane) => ({ channel, lane })))
      .filter(({ lane }) => lane.state === "open" && nodes.includes(lane.node.id));
  }
}
