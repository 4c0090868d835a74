/**
 * Divides a prefetch among the nodes, for consumers whose messages must not be parked.
 *
 * The invariant: the shares of all seats, and what the client still holds from seats that have gone, add up to
 * no more than the client allows. So whatever a node delivers, the client has credit for. There are two exceptions. A
 * converted queue's seat outlasts its ration until it is full, and what it delivers beyond that may be parked. What is
 * held back for the sake of order counts against no share, and so may have to wait for credit.
 */

import { BUSY_MS, LIVELY_MS, REFILL_MS, TICK_MS, TURN_MS } from "../limits.ts";
import type { Consumer, Place } from "./consumer.ts";
import type { Sighting } from "./lookout.ts";
import type { ConsumingChannel } from "./needs.ts";

/** The consumers that draw on one limit: one under its own prefetch, or a channel's under a global one. */
export class Rations {
  readonly consumers: Consumer[] = [];
  /** The consumers, the limit or the nodes have changed since the last division. */
  isStale = true;
  private readonly channel: ConsumingChannel;
  private readonly isGlobal: boolean;
  private dividedAtMs = -Infinity;

  constructor(channel: ConsumingChannel, isGlobal: boolean) {
    this.channel = channel;
    this.isGlobal = isGlobal;
  }

  private get limit(): number {
    return this.isGlobal ? this.channel.deliveries.globalPrefetch : this.consumers[0]!.prefetch;
  }

  /** Credit that no seat and no delivery has a claim on. */
  freeFor(consumer: Consumer): number {
    const own = (consumer.prefetch || Infinity) - consumer.unacked - promised(consumer);
    if (!this.isGlobal) return own;
    const left = this.limit - this.channel.deliveries.consumersUnacked;
    return Math.min(
      own,
      this.consumers.reduce((free, each) => free - promised(each), left),
    );
  }

  /** The share that a new seat should have now, or 0 to wait. */
  shareFor(place: Place): number {
    const { hub, deliveries } = this.channel;
    const free = this.freeFor(place.consumer);
    if (free >= place.ration) return place.ration;
    place.waitingSinceMs ??= hub.nowMs;
    // A seat cannot grow, so while acks are coming it is worth waiting for the whole ration.
    const isRefilling =
      hub.nowMs - deliveries.settledAtMs <= TICK_MS && hub.nowMs - place.waitingSinceMs < REFILL_MS;
    return isRefilling ? 0 : Math.max(0, free);
  }

  /** Whether a seat should make way for one of another size, or for none. */
  misfits(place: Place): boolean {
    const { consumer, ration } = place;
    const { share, takenAtMs, isFull } = place.seat!;
    const { nowMs } = this.channel.hub;
    if (share === 0) return true;
    if (consumer.isConverted && !isFull) return false;
    if (share > ration) return true;
    if (share === ration || nowMs - takenAtMs < TURN_MS) return false;
    // Every cancel risks a delivery, so a seat that keeps up is large enough.
    if (consumer.isCounted && !isFull && !this.sighting(place)?.hasReady(nowMs)) return false;
    return this.freeFor(consumer) > 0 && this.places().every((each) => each.seat || each.ration === 0);
  }

  /** Gives credit to the nodes that have messages. While no other has any, it stays where it is. */
  divide(): void {
    const { nowMs } = this.channel.hub;
    if (!this.isStale && nowMs - this.dividedAtMs < TURN_MS) return;
    const places = this.places();
    const waiting = new Set(places.filter((place) => this.hasWaiting(place)));
    // Under a global limit, a consumer that lost its share to a busy one gets it back once all is quiet.
    const isQuiet = this.isGlobal && places.every(({ deliveredAtMs }) => nowMs - deliveredAtMs > BUSY_MS);
    if (!this.isStale && waiting.size === 0 && !isQuiet) return;

    // Under a light load every node keeps its seat, so that nothing waits to be noticed.
    const keepMs = [...waiting].some(({ ration }) => ration > 0) ? BUSY_MS : LIVELY_MS;
    const isKept = (place: Place): boolean =>
      place.ration > 0 && (waiting.size === 0 || nowMs - place.deliveredAtMs < keepMs);
    const candidates = places.filter((place) => waiting.has(place) || isKept(place));
    if (waiting.size === 0) candidates.push(...this.firstPlaces(places, candidates));

    // A client may sit on so many messages that the rest of its credit does not go round.
    const isShort = [...waiting].some(({ waitingSinceMs = nowMs }) => nowMs - waitingSinceMs > BUSY_MS);
    const turns = isShort ? Math.max(1, places.filter(({ seat }) => seat).length) : this.limit;
    const need = (place: Place): number =>
      waiting.has(place) ? (place.seat ? 2 : 3) : Number(place.ration > 0);
    const chosen: Place[] = [];
    for (const place of candidates.toSorted((a, b) => need(b) - need(a) || a.rationedAtMs - b.rationedAtMs)) {
      const own = chosen.filter(({ consumer }) => consumer === place.consumer).length;
      if (chosen.length < turns && own < (place.consumer.prefetch || Infinity)) chosen.push(place);
    }
    // In a fixed order, so that the same places get the same shares again.
    this.apply(places.filter((place) => chosen.includes(place)));
  }

  private apply(chosen: readonly Place[]): void {
    const { hub, consumers } = this.channel;
    const rations = new Map(chosen.map((place, index) => [place, part(this.limit, index, chosen.length)]));
    for (const consumer of this.consumers) {
      const own = chosen.filter((place) => place.consumer === consumer);
      if (own.reduce((sum, place) => sum + rations.get(place)!, 0) > (consumer.prefetch || Infinity))
        own.forEach((place, index) => rations.set(place, part(consumer.prefetch, index, own.length)));
      for (const place of consumer.places.values()) {
        const ration = rations.get(place) ?? 0;
        if (ration === place.ration) continue;
        if (place.ration === 0) place.rationedAtMs = hub.nowMs;
        if (ration === 0) place.waitingSinceMs = undefined;
        place.ration = ration;
        consumers.incomplete = true;
        if (!this.isStale) this.dividedAtMs = hub.nowMs;
      }
    }
    this.isStale = false;
  }

  private places(): Place[] {
    const nodes = this.channel.hub.nodes.filter((node) => this.channel.lanes.has(node));
    return this.consumers.flatMap((consumer) =>
      nodes.filter((node) => consumer.mayUse(node)).map((node) => consumer.place(node)),
    );
  }

  /** For each consumer that has no ration: its place on the home, or else on any node. */
  private firstPlaces(places: readonly Place[], taken: readonly Place[]): Place[] {
    return this.consumers.flatMap((consumer) => {
      if (taken.some((place) => place.consumer === consumer)) return [];
      const own = places.filter((place) => place.consumer === consumer);
      return own.find(({ node }) => node === this.channel.hub.home) ?? own[0] ?? [];
    });
  }

  /** Whether messages wait on the node that this consumer should go for. */
  private hasWaiting(place: Place): boolean {
    const { consumer, ration } = place;
    const { hub } = this.channel;
    const sighting = this.sighting(place);
    if (!sighting?.hasReady(hub.nowMs)) return false;
    if (ration > 0) return true;
    // A few messages draw a few idle consumers. A busy one comes only for those that nobody else took.
    const isIdle = consumer.unacked < (consumer.prefetch || this.limit);
    return (isIdle || hub.nowMs - sighting.readySinceMs >= TURN_MS) && sighting.claim();
  }

  private sighting({ consumer, node }: Place): Sighting | undefined {
    const { hub, client } = this.channel;
    return hub.queues.lookout(client.vhost, consumer.queue)?.on(node);
  }
}

/**
 * What a consumer's seats may still deliver, and what they have delivered that the client has yet to get. What is held
 * back claims nothing, since it waits for older messages that need the credit first.
 */
function promised(consumer: Consumer): number {
  let count = consumer.parked.length + consumer.detained;
  for (const { seat, ration } of consumer.places.values()) {
    if (!seat) continue;
    const share = consumer.isConverted ? Math.min(seat.share, ration) : seat.share;
    count += seat.share === 0 ? Infinity : Math.max(0, share - seat.held);
  }
  return count;
}

function part(total: number, index: number, parts: number): number {
  return Math.floor(total / parts) + (index < total % parts ? 1 : 0);
}
