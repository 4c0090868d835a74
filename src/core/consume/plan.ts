import { TURN_MS } from "../limits.ts";
import type { Lane } from "../upstream/lane.ts";
import type { Node } from "../upstream/node.ts";
import type { Consumer, Place } from "./consumer.ts";
import type { ConsumingChannel } from "./needs.ts";
import { Rations } from "./rations.ts";
import type { Seat } from "./seat.ts";

const NO_RATIONS: ReadonlyMap<Consumer, Rations> = new Map();

/**
 * Says on which nodes each of a channel's consumers should have a seat, and with what share of its prefetch.
 *
 * | The consumer                                        | Its seats                                     |
 * | --------------------------------------------------- | --------------------------------------------- |
 * | Of an auto-delete queue, or one not yet known       | On every node, unless it is being carried     |
 * | Standing by, or where its queue is shut             | None                                          |
 * | Of a stream                                         | On the node that has it                       |
 * | Of a quorum queue, or under a global limit of ours  | Where `Rations` says                          |
 * | Any other                                           | On every node, each with the whole prefetch   |
 */
export class Plan {
  isStale = false;
  /** The global prefetch that the nodes apply themselves. It is 0 where some queue or node cannot. */
  globalOnNodes = 0;
  private readonly channel: ConsumingChannel;
  private readonly consumers = new Set<Consumer>();
  private rations = NO_RATIONS;
  private catalogVersion = -1;
  private classifiedAtMs = -Infinity;

  constructor(channel: ConsumingChannel) {
    this.channel = channel;
  }

  /** Whether a global prefetch has to be applied here, since some node or queue cannot. */
  get ownsGlobal(): boolean {
    const { hub, client } = this.channel;
    return (
      hub.nodes.some((node) => node.lacksGlobalQos) ||
      hub.catalog.isUnread(client.vhost) ||
      [...this.consumers].some(({ isCounted }) => isCounted)
    );
  }

  add(consumer: Consumer): void {
    const { isStale } = this;
    this.consumers.add(consumer);
    this.classify(consumer);
    // Any other takes nothing from the channel's consumers, of which there may be thousands.
    this.isStale = isStale || consumer.isCounted || this.channel.deliveries.globalPrefetch > 0;
  }

  remove(consumer: Consumer): void {
    this.consumers.delete(consumer);
    this.channel.hub.elections.leave(consumer);
    this.isStale = true;
  }

  update(): void {
    if (this.isStale) this.regroup();
    this.divide();
  }

  tick(): void {
    const { catalog, nowMs } = this.channel.hub;
    if (this.catalogVersion !== catalog.version && nowMs - this.classifiedAtMs >= TURN_MS) {
      this.catalogVersion = catalog.version;
      this.classifiedAtMs = nowMs;
      for (const consumer of this.consumers) this.classify(consumer);
    }
    if (this.isStale || this.rations.size === 0) return;
    this.divide();
    for (const [{ places }, rations] of this.rations) {
      for (const place of places.values())
        if (place.seat && rations.misfits(place)) this.channel.consumers.incomplete = true;
    }
  }

  private divide(): void {
    if (this.rations.size > 0) for (const rations of new Set(this.rations.values())) rations.divide();
  }

  private classify(consumer: Consumer): void {
    const { hub, client } = this.channel;
    const { catalog, elections } = hub;
    const facts = catalog.queue(client.vhost, consumer.queue);
    const isContested = facts ? facts.singleActive : elections.isContested(client.vhost, consumer.queue);
    const isPinned = !consumer.cursor && (facts ? facts.autoDelete : !isContested);
    const isCounted =
      !consumer.takesReplies &&
      !consumer.cursor &&
      !facts?.autoDelete &&
      catalog.mayBeQuorum(client.vhost, consumer.queue);
    this.isStale ||= isPinned !== consumer.isPinned || isCounted !== consumer.isCounted;
    consumer.isPinned = isPinned;
    consumer.isCounted = isCounted;
    consumer.isConverted = isCounted && catalog.isConverted(client.vhost, consumer.queue);
    // A lone node chooses for itself, and refuses an exclusive consumer of such a queue in its own words.
    if (isContested && !consumer.isPinned && hub.nodes.length > 1 && !consumer.method.exclusive)
      elections.enter(consumer);
    else elections.leave(consumer);
  }

  /** A node counts unacked gets against a global prefetch when that is set, so it must be set no later than on one broker. */
  passGlobal(lane: Lane): void {
    if (this.globalOnNodes > 0) lane.setQos(this.channel.deliveries.prefetch, this.globalOnNodes);
    else lane.setGlobalQos(0);
  }

  private regroup(): void {
    const { deliveries, lanes } = this.channel;
    const { globalPrefetch } = deliveries;
    for (const consumer of this.consumers) this.classify(consumer);
    const acking = [...this.consumers].filter(({ noAck }) => !noAck);
    const ownsGlobal = globalPrefetch > 0 && this.ownsGlobal;
    this.globalOnNodes = ownsGlobal ? 0 : globalPrefetch;
    for (const lane of lanes.values()) this.passGlobal(lane);

    const shared = ownsGlobal ? new Rations(this.channel, true) : undefined;
    const rationed = new Map<Consumer, Rations>();
    for (const consumer of acking) {
      consumer.isRationed =
        !consumer.isPinned && (ownsGlobal || (consumer.isCounted && consumer.prefetch > 0));
      if (!consumer.isRationed) continue;
      const rations = shared ?? new Rations(this.channel, false);
      rations.consumers.push(consumer);
      rationed.set(consumer, rations);
    }
    this.rations = rationed.size > 0 ? rationed : NO_RATIONS;
    this.isStale = false;
  }

  /** Whether the node may take publishes only once the consumer is seated there. */
  needsSeat(consumer: Consumer, node: Node): boolean {
    return consumer.state === "active" && !consumer.isRationed && this.wantsSeat(consumer.place(node));
  }

  wantsSeat(place: Place): boolean {
    const { consumer, node, ration, sitsOut } = place;
    if (consumer.isPinned) return !this.isVacated(place);
    if (consumer.role !== "serving" || !consumer.mayUse(node) || sitsOut) return false;
    if (consumer.isRationed) return ration > 0;
    // One refusal is enough for a consumer that no node has accepted yet.
    const { home } = this.channel.hub;
    return consumer.isProven || node === home || !home || !consumer.mayUse(home);
  }

  private isVacated({ consumer, node }: Place): boolean {
    const { hub, client } = this.channel;
    return hub.destinations.isVacated(client.vhost, consumer.queue, node);
  }

  /** Where a new consumer should ask to be accepted. Undefined if it is to have no seat for now. */
  firstPlace(consumer: Consumer, home: Node): Place | undefined {
    return [home, ...this.channel.lanes.keys()]
      .map((node) => consumer.place(node))
      .find((place) => this.wantsSeat(place) && this.shareFor(place) !== undefined);
  }

  mustLeave(place: Place): boolean {
    const { consumer, node, seat } = place;
    if (consumer.isPinned) return false;
    if (!consumer.mayUse(node)) return true;
    if (consumer.role === "undecided") return false;
    return this.rations.get(consumer)?.misfits(place) ?? seat!.share !== consumer.prefetch;
  }

  /** Whether a pinned consumer's seat is full while the global limit that gave it its share has been raised. */
  hasOutgrown({ place, state, share, held }: Seat): boolean {
    const { isPinned, method, parked } = place.consumer;
    if (!isPinned || method.exclusive || state !== "live" || share === 0 || held < share) return false;
    return parked.length === 0 && (this.shareFor(place) || Infinity) > share;
  }

  /** The prefetch of a seat taken now, or undefined if there is no credit for one. */
  shareFor(place: Place): number | undefined {
    const { consumer } = place;
    const rations = this.rations.get(consumer);
    if (rations) return rations.shareFor(place) || undefined;
    // With no limit on the node, there would be none to what is parked.
    const global = this.globalOnNodes === 0 && !consumer.noAck ? this.channel.deliveries.globalPrefetch : 0;
    return consumer.prefetch || global;
  }

  /**
   * Only a consumer keeps a quorum queue from expiring, so a place takes a seat for a moment now and then. If
   * messages are ready there, one may be parked, which is put off for as long as is safe.
   */
  needsRenewal(place: Place): boolean {
    const { consumer, node } = place;
    if (!consumer.isCounted || place.seat || consumer.role !== "serving" || !consumer.isProven) return false;
    const { hub, client } = this.channel;
    const dueMs = (hub.catalog.queue(client.vhost, consumer.queue)?.expiresMs ?? Infinity) / 3;
    if (dueMs === Infinity || hub.nowMs - place.vacatedAtMs < dueMs) return false;
    if (place.left.some((seat) => seat.lingers) || this.isVacated(place)) return false;
    const isEmpty = hub.queues.lookout(client.vhost, consumer.queue)?.on(node)?.isEmpty;
    return isEmpty || hub.host.clockMs() - consumer.startedAtMs >= dueMs;
  }

  /** Whether the seat has less than all the credit there is. */
  isDivided({ share, place: { consumer, ration } }: Seat): boolean {
    return Math.min(share, ration) < (consumer.prefetch || this.channel.deliveries.globalPrefetch);
  }
}
