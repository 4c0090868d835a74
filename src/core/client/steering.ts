import { fromText, toText } from "../../amqp/text.ts";
import type { Channel } from "../channel/channel.ts";
import type { Consumer, Place } from "../consume/consumer.ts";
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
    const awaited = this.lanes(vhosts, nodes).flatMap<{ channel: Channel; call?: Call }>(
      ({ channel, lane }) => {
        // A link under an alarm answers nothing, though it still delivers.
        if (channel.consumers.all.length === 0 || lane.link.blocked !== undefined) return [];
        // An earlier round trip proves nothing about later deliveries, and another would only queue up behind it.
        if (this.roundTrips.get(lane)?.done === false) return [{ channel }];
        const call = lane.call({ name: "channel.flow", active: true });
        this.roundTrips.set(lane, call);
        return [{ channel, call }];
      },
    );
    // What is parked goes back to its node if the consumer leaves, so it has not arrived yet.
    const isParked = ({ parked }: Consumer): boolean =>
      parked.toArray().some(({ lane }) => nodes.includes(lane.node.id));
    return () =>
      awaited.flatMap(({ channel: { client, consumers }, call }) =>
        consumers.all
          .filter((consumer) => !call?.done || isParked(consumer))
          .map(({ queue }) => ({ vhost: toText(client.vhost), name: toText(queue) })),
      );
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
