import { replyToOffset, withMethod, withReplyTo } from "../../amqp/content.ts";
import { type Method, decodeMethod } from "../../amqp/methods.ts";
import { holdsAt, shortStringAt } from "../../amqp/text.ts";
import { type CloseReason, reason } from "../../amqp/refusal.ts";
import { Fifo } from "../../support/fifo.ts";
import type { Context } from "../context.ts";
import type { Lane } from "../upstream/lane.ts";
import type { Link } from "../upstream/link.ts";
import type { Links } from "../upstream/links.ts";
import type { Node, Nodes } from "../upstream/node.ts";
import type { Publish } from "../upstream/publish.ts";
import type { Wire } from "../wire.ts";
import type { Catalog } from "./catalog.ts";
import type { Destinations } from "./destinations.ts";
import { EXCHANGE_OFFSET, type Placement, Placer, type Rule } from "./placement.ts";
import { NOBODY, REPLY_QUEUE, TAGGED_PREFIX, untagReplyAddress } from "./reply-address.ts";
import type { Streams } from "./streams.ts";
import type { Copies } from "../stamps/copies.ts";
import { findStamp, hashText } from "../stamps/stamp.ts";
import { SequenceMap } from "../sequence-map.ts";

export interface PublishHub extends Context, Nodes {
  readonly catalog: Catalog;
  readonly copies: Copies;
  readonly streams: Streams;
  readonly destinations: Destinations;
  readonly rules: readonly Rule[];
}

export interface Target {
  readonly exchange: string;
  readonly routingKey: string;
}

export interface PublishingClient {
  readonly vhost: string;
  readonly frameMax: number;
  readonly spreads: boolean;
  readonly wire: Wire;
  published: number;
  target: Target | undefined;
  readonly links: Links;
  readonly owned: {
    readonly checkedRoutes: object | undefined;
    checkRoute(link: Link, target: Target): void;
  };
  release(sizeBytes: number): void;
  dismiss(closeReason: CloseReason): void;
}

interface PublishingChannel {
  readonly number: number;
  readonly writable: boolean;
  readonly consumers: { readonly replies: object | undefined; takesRepliesOn(lane: Lane): boolean };
  laneOn(node: Node): Lane | undefined;
}

/** One channel's publishes: places them, maps their confirms back, and replays those of a lost lane. */
export class Publisher {
  confirming = false;
  accepted = 0;
  /** Accepted and not yet settled, whether waiting or on a lane. */
  pending = 0;
  /** A node has nacked one since this was last cleared. */
  sawNack = false;
  /** One has been given up, which happens only as the channel or its client is closed. */
  hasAbandoned = false;
  private readonly hub: PublishHub;
  private readonly client: PublishingClient;
  private readonly channel: PublishingChannel;
  private placer: Placer | undefined;
  /** In order, those that have no lane yet. Nothing overtakes them. */
  private readonly waiting = new Fifo<Publish>();
  /** Those the client awaits a confirm for. One that is abandoned stays, so no `multiple` covers it. */
  private readonly unsettled = new SequenceMap<true>();
  /** By ordinal. Here too, one that is abandoned stays. */
  private readonly unconfirmed = new SequenceMap<true>();
  private readonly vhostHash: number;
  private sequence = 0;

  constructor(hub: PublishHub, client: PublishingClient, channel: PublishingChannel) {
    this.hub = hub;
    this.client = client;
    this.channel = channel;
    this.vhostHash = hashText(0, client.vhost);
  }

  get settledBelow(): number {
    return this.unconfirmed.size === 0 ? this.accepted : this.unconfirmed.lowest();
  }

  get isWaiting(): boolean {
    return this.waiting.length > 0;
  }

  /** Takes over the publish's share of the client's held bytes. */
  accept(publish: Publish): void {
    this.unconfirmed.add((publish.ordinal = this.accepted++), true);
    this.pending++;
    this.hub.stats.published++;
    this.client.published++;
    if (this.confirming) this.unsettled.add((publish.sequence = ++this.sequence), true);
    const route = publish.start + EXCHANGE_OFFSET;
    this.client.target ??= targetOf(publish);
    if (publish.bytes[route] === 0 && holdsAt(publish.bytes, route + 2, TAGGED_PREFIX)) untag(publish);
    // No consumer is begun for a client that has left.
    if (this.channel.consumers.replies || !this.channel.writable) publish.isRequest = asksForReply(publish);
    if (this.waiting.length > 0 || !this.send(publish)) this.waiting.push(publish);
  }

  sendWaiting(): void {
    for (let next = this.waiting.peek(); next && this.send(next); next = this.waiting.peek())
      this.waiting.shift();
  }

  private readonly takesSpread = (node: Node): boolean =>
    this.hub.destinations.takesSpread(this.client.vhost, node);

  /** False if it has to wait. */
  private send(publish: Publish): boolean {
    const { hub, client, channel } = this;
    let node: Node | undefined;
    let placement: Placement | undefined;
    if (publish.replyNodeId !== undefined) {
      node = hub.nodes.find(({ id, mode }) => id === publish.replyNodeId && mode !== "down");
      // Its requester's address died with the node, and RabbitMQ confirms a reply to one that has gone.
      if (!node) return this.settle(publish, true);
    } else if (hub.nodes.length === 1) {
      node = hub.home;
    } else if (hub.streams.claims(client.vhost, publish.bytes, publish.start)) {
      node = hub.streams.takerOf(client.vhost);
      const refusal = node ? undefined : hub.streams.refusal(client.vhost);
      if (refusal) {
        client.dismiss(refusal);
        return this.abandon(publish);
      }
    } else {
      this.placer ??= new Placer(hub.catalog, client.vhost, client.spreads);
      const { destinations } = hub;
      placement = this.placer.place(
        hub.rules,
        publish.bytes,
        publish.start,
        destinations.minds(client.vhost),
      );
      if (placement === "any")
        node = publish.awaited = client.links.leastBusy(publish.awaited, this.takesSpread);
      node ??= destinations.nodeFor(
        client.vhost,
        this.placer.route,
        placement === "any" ? "destination" : placement,
      );
    }
    if (!node || !hub.home) return false;
    if (hub.nowMs < client.links.headStartUntilMs && this.reachesTemporary(publish)) return false;
    let lane = channel.laneOn(node);
    if (!lane && hub.isLone && hub.isOut) this.tellIfFutile(publish);
    const lockout = lane ? undefined : client.links.lockoutOn(node);
    if (!lane && (client.links.gaveUpOn(node) || lockout?.hasLasted)) {
      // A direct reply or a stream's message is of no use on another node.
      const other = placement !== undefined ? client.links.anyForPublishes() : undefined;
      if (!other && client.links.gaveUpOn(node)) return this.abandon(publish);
      if (!other) lockout!.isAwaited = true;
      lane = other && channel.laneOn(other);
    }
    if (lane && lane.node !== hub.home && publish.replyNodeId === undefined) {
      const route = placement === undefined ? undefined : this.placer!.reach(hub.rules, publish);
      if (hub.host.mayPublish?.(lane.node.name, client.vhost, route) === false) return false;
    }
    if (!lane || lane.watch?.admits(publish, this.hasLeaders) === false) return false;
    if (client.owned.checkedRoutes) client.owned.checkRoute(lane.link, targetOf(publish));
    if (publish.isRequest && !channel.consumers.takesRepliesOn(lane)) forgoReply(publish);
    // A client's own `cluster_id` that reads as a stamp needs a real one in front, or it would be removed.
    const stamps = hub.copies.isOn || findStamp(publish.bytes, publish.start) >= 0;
    const sequence = lane.publish(
      publish,
      client.frameMax,
      stamps ? hub.copies.stamper : undefined,
      this.vhostHash,
    );
    if (publish.isRequest) lane.requested(publish, hub.nowMs);
    publish.awaited = undefined;
    lane.node.unconfirmed++;
    lane.node.published++;
    if (placement !== "any") lane.link.isNeeded = true;
    if (placement === "destination") hub.destinations.count(client.vhost, this.placer!.route);
    if (lane.timedSequence === 0) {
      lane.timedSequence = sequence;
      lane.timedAtMs = hub.host.clockMs();
    }
    return true;
  }

  /** Held through an outage, it would be confirmed on the node's return, before anyone had declared its queue again. */
  private tellIfFutile(publish: Publish): void {
    if (this.channel.writable && this.reachesTemporary(publish))
      this.client.dismiss(
        reason(
          "CONNECTION_FORCED",
          "no node is up, and a temporary queue that it publishes to may have gone",
        ),
      );
  }

  private readonly hasLeaders = (publish: Publish): boolean => {
    const { exchange, routingKey } = targetOf(publish);
    return this.hub.catalog.mayReachReplicated(this.client.vhost, exchange, routingKey);
  };

  private reachesTemporary(publish: Publish): boolean {
    const { exchange, routingKey } = targetOf(publish);
    return this.hub.catalog.reachesAny("temporary", this.client.vhost, exchange, routingKey);
  }

  confirmed(lane: Lane, sequence: number, multiple: boolean, accepted: boolean): void {
    if (lane.watch?.accepts(accepted) === false) {
      lane.timedSequence = 0;
      return this.reclaim(lane, 0);
    }
    const { publishes } = lane;
    const last = multiple && sequence === 0 ? Number.MAX_SAFE_INTEGER : sequence;
    for (
      let next = multiple ? publishes.lowest() : last;
      next <= last;
      next = multiple ? publishes.lowest() : Infinity
    ) {
      const publish = publishes.take(next);
      if (!publish) throw new Error(`node ${lane.node.name} confirmed ${next}, which is not outstanding`);
      lane.node.unconfirmed--;
      this.settle(publish, accepted);
      if (next === lane.timedSequence) {
        const { stats, pacer, host } = this.hub;
        const tookMs = host.clockMs() - lane.timedAtMs;
        stats.observeLatency(tookMs);
        pacer.confirmed(lane.pace, tookMs);
        lane.timedSequence = 0;
      }
    }
  }

  private settle(publish: Publish, accepted: boolean): true {
    const { channel } = this;
    const { sequence } = publish;
    this.unconfirmed.take(publish.ordinal);
    this.pending--;
    this.client.release(publish.costBytes);
    publish.unpin();
    if (accepted) this.hub.stats.confirmed++;
    else {
      this.hub.stats.nacked++;
      this.sawNack = true;
      // With no confirms, only a close can tell it what its broker's failure has cost.
      if (sequence === 0 && this.client.owned.checkedRoutes)
        this.client.dismiss(reason("CONNECTION_FORCED", "a queue that it publishes to is away, or is full"));
    }
    if (sequence === 0) return true;
    this.unsettled.take(sequence);
    if (channel.writable) {
      this.client.wire.settle(
        channel.number,
        sequence,
        accepted ? "ack" : "discard",
        this.unsettled.lowest() > sequence,
      );
    }
    return true;
  }

  private abandon(publish: Publish): true {
    this.pending--;
    this.client.release(publish.costBytes);
    publish.unpin();
    this.hasAbandoned = true;
    this.hub.stats.abandoned++;
    return true;
  }

  /** Takes back a lane's publishes: those from `replayFrom` on go out again, in their first order. */
  reclaim(lane: Lane, replayFrom: number): void {
    const replays: Publish[] = [];
    for (const [sequence, publish] of lane.publishes.takeAll()) {
      lane.node.unconfirmed--;
      if (sequence >= replayFrom) replays.push(publish);
      else this.abandon(publish);
    }
    if (replays.length === 0) return;
    this.hub.stats.replayed += replays.length;
    const all = [...replays, ...this.waiting.extract()].sort((a, b) => a.ordinal - b.ordinal);
    for (const publish of all) this.waiting.push(publish);
  }

  /** The node refused one of a lane's publishes. Those that came after all of them and are not yet sent are void. */
  refused(lane: Lane): void {
    let last = -1;
    for (const [, publish] of lane.publishes.takeAll()) {
      lane.node.unconfirmed--;
      last = Math.max(last, publish.ordinal);
      this.abandon(publish);
    }
    if (last >= 0)
      for (const publish of this.waiting.extract(({ ordinal }) => ordinal > last)) this.abandon(publish);
  }

  abandonWaiting(): void {
    for (const publish of this.waiting.extract()) this.abandon(publish);
  }
}

function asksForReply({ bytes, start }: Publish): boolean {
  const at = replyToOffset(bytes, start);
  return at >= 0 && shortStringAt(bytes, at) === REPLY_QUEUE;
}

/** Its requester has left since. A node would refuse it for that, and with it the publishes behind it. */
function forgoReply(publish: Publish): void {
  publish.isRequest = false;
  rewrite(publish, withReplyTo(publish.bytes.subarray(publish.start, publish.end), NOBODY));
}

function rewrite(publish: Publish, bytes: Buffer): void {
  publish.bytes = bytes;
  publish.start = 0;
  publish.end = bytes.length;
}

function untag(publish: Publish): void {
  const method = decodeMethod(publish.bytes, publish.start) as Method<"basic.publish">;
  const reply = untagReplyAddress(method.routingKey);
  if (!reply) return;
  const message = publish.bytes.subarray(publish.start, publish.end);
  rewrite(publish, withMethod(message, { ...method, routingKey: reply.address }));
  publish.replyNodeId = reply.nodeId;
}

export function targetOf({ bytes, start }: Publish): Target {
  const at = start + EXCHANGE_OFFSET;
  return { exchange: shortStringAt(bytes, at), routingKey: shortStringAt(bytes, at + 1 + bytes[at]!) };
}
