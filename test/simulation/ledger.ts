/**
 * What became of each copy of each message. None may be lost or handed out twice, but for an excuse, and each
 * excuse is about one copy and what befell it.
 */

import { SUSPECT_DELIVERIES } from "../../src/core/limits.ts";
import type { World } from "./world.ts";

/** A copy that costs its consumer credit waits this long for the client that holds its twin. */
const TWIN_WAIT_MS = 5000;

export interface Proxy {
  isDead: boolean;
  startedAt: number;
  duplicateBytes: number;
}

export interface Holder {
  /** Its acks may have been void, or it was closed before it knew. */
  hasFailed: boolean;
  isTransactional: boolean;
  hasLeft: boolean;
}

/** One delivery by a node. Its number travels in a header, so the client that gets it knows which it is. */
export interface Trip {
  readonly copy: Copy;
  readonly at: number;
  readonly atMs: number;
  readonly deliveryCount: number;
  readonly lane: { readonly proxy: Proxy; readonly wasLost: boolean };
  holder?: Holder;
  outcome?: "ack" | "requeue" | "reject";
  settledAtMs?: number;
  /** It was settled after its lane was lost, so its proxy may take a while to get to that. */
  outlivedLane?: boolean;
  /** The publishes that its channel had no confirm for when it was settled. */
  behind?: number[];
  /** The node took it back over a consumer timeout. */
  timedOut?: boolean;
  /** So it did with another of the same consumer's, and a proxy cannot tell which. */
  mayHaveTimedOut?: boolean;
  /** Its proxy had settled it, unseen, by the time that it heard of the timeout. */
  crossedTimeout?: boolean;
}

/** A message in one queue, by one way. A replay of its publish is the same copy. */
export class Copy {
  readonly trips: Trip[] = [];
  /** The trips that reached a client, in that order. */
  readonly handed: Trip[] = [];
  /** A node has stored it, and no publisher's confirm says so. */
  isDue = false;
  /** It was purged, met a limit, or was dropped with an excuse. */
  isGone = false;
  /** Its `x-death` does not go back to its publish. */
  wasCarried = false;
  deadLetterings = 0;
  /** How often a proxy gave it back with no client having seen it. */
  unseenReturns = 0;
  wrongDrops = 0;

  constructor(
    readonly id: number,
    readonly queue: string,
    readonly name: string,
  ) {}

  was(outcome: Trip["outcome"]) {
    return this.trips.some((trip) => trip.outcome === outcome);
  }
}

export class Ledger {
  readonly trips: Trip[] = [];
  /** Stamps that a proxy asked about, and not all of its peers answered. */
  readonly unanswered = new Set<string>();
  private readonly copies = new Map<string, Copy>();
  private readonly purges: { queue: string; endedAt: number }[] = [];
  private readonly repeats: { trip: Trip; earlier: Trip; wasSettled: boolean; atMs: number }[] = [];

  constructor(private readonly world: World) {}

  copy(id: number, queue: string, isDeadLettered = false) {
    const name = `${id} in ${queue}${isDeadLettered ? ", dead-lettered" : ""}`;
    if (!this.copies.has(name)) this.copies.set(name, new Copy(id, queue, name));
    return this.copies.get(name)!;
  }

  /** Returns the trip's number. */
  depart(copy: Copy, lane: Trip["lane"], deliveryCount: number) {
    const trip = { copy, lane, deliveryCount, at: this.world.now(), atMs: this.world.nowMs };
    copy.trips.push(trip);
    return this.trips.push(trip) - 1;
  }

  handOut(trip: Trip, holder: Holder) {
    trip.holder = holder;
    // It may have been on its way since before the channel closed and gave it back.
    if (holder.hasLeft) return;
    const earlier = trip.copy.handed.at(-1);
    trip.copy.handed.push(trip);
    if (!earlier || earlier.outcome === "requeue" || (!earlier.outcome && earlier.holder!.hasLeft)) return;
    this.repeats.push({ trip, earlier, wasSettled: !!earlier.outcome, atMs: this.world.nowMs });
  }

  /** Returns what to call once the client has its answer, or an error. */
  purgeAsked(queue: string) {
    const purge = { queue, endedAt: Infinity };
    this.purges.push(purge);
    return () => (purge.endedAt = Math.min(purge.endedAt, this.world.now()));
  }

  private wasPurgeAwaited(queue: string, since: number) {
    return this.purges.some((purge) => purge.queue === queue && purge.endedAt > since);
  }

  /** `bornAt`: when it was published, or dead-lettered. */
  purged(copy: Copy, bornAt: number, lane: Trip["lane"]) {
    const { world } = this;
    copy.isGone = true;
    if (this.wasPurgeAwaited(copy.queue, world.now())) return world.reach("purged");
    world.check(
      lane.wasLost && this.wasPurgeAwaited(copy.queue, bornAt),
      `message ${copy.name} was purged while no client waited for that`,
    );
    world.excuse("loss: a purge lay unread on a lost link, and took what is older than its answer");
  }

  /** A node has had an ack, or a reject with no requeue. */
  removed(trip: Trip, outcome: "ack" | "reject") {
    const { world } = this;
    const { copy } = trip;
    if (copy.was(outcome)) return;
    copy.isGone = true;
    // It was parked in the proxy when its queue was purged.
    if (outcome === "ack" && !trip.holder && this.wasPurgeAwaited(copy.queue, trip.at)) return;
    copy.wrongDrops++;
    const alike = this.withStampOf(copy);
    const sum = (count: (each: Copy) => number) => alike.reduce((total, each) => total + count(each), 0);
    const lostAcks = sum(({ trips }) => trips.filter((each) => each !== trip && each.lane.wasLost).length);
    const replays = world.messages[copy.id].publish.sendings - 1;
    world.check(
      world.shovel === "hidden" &&
        alike.some((each) => each.was(outcome)) &&
        sum(({ wrongDrops }) => wrongDrops) <= lostAcks + replays,
      `message ${copy.name} was ${outcome}ed, and by no client`,
    );
    world.excuse("loss: a shovel that Warren cannot see repeated a stamp, and a failure excused one drop");
  }

  /** It and those that a shovel made of the same publish. */
  private withStampOf({ id, queue, name }: Copy) {
    const { publish } = this.world.messages[id];
    const isDeadLettered = name.endsWith("dead-lettered");
    return publish.ids.includes(id)
      ? publish.ids.map((each) => this.copy(each, queue, isDeadLettered))
      : [this.copy(id, queue, isDeadLettered)];
  }

  metDeliveryLimit(copy: Copy) {
    const { world } = this;
    copy.isGone = true;
    if (copy.unseenReturns === 0 || copy.was("ack") || copy.was("reject"))
      return world.reach("delivery limit");
    world.check(
      copy.unseenReturns <= SUSPECT_DELIVERIES,
      `message ${copy.name} met its delivery limit by ${copy.unseenReturns} returns that no client saw`,
    );
    world.excuse("loss: of the returns that met a delivery limit, up to three were the proxy's own");
  }

  /** The standing check. By now the queues have been read to their ends. */
  checkNothingLost() {
    const { world } = this;
    for (const id of [...world.confirmed, ...world.mustArrive]) {
      if (world.nackedByNode.has(id) && !world.confirmed.has(id)) continue;
      for (const queue of world.messages[id].queues) this.copy(id, queue).isDue = true;
    }
    for (const copy of this.copies.values()) {
      const isAccountedFor = !copy.isDue || copy.isGone || copy.was("ack") || copy.was("reject");
      world.check(isAccountedFor, `message ${copy.name} was lost`);
    }
  }

  checkNothingRepeated() {
    const { world } = this;
    if (!world.steady && this.repeats.length === 0) world.reach("no duplicate through a fault");
    for (const repeat of this.repeats) {
      const excuse = this.excuseFor(repeat);
      world.check(excuse, `message ${repeat.trip.copy.name} was handed out twice`);
      world.excuse(`duplicate: ${excuse}`);
    }
  }

  private excuseFor({ trip, earlier, wasSettled, atMs }: Ledger["repeats"][number]) {
    const { world } = this;
    const { copy } = trip;
    const { publish } = world.messages[copy.id];
    const before = copy.trips.filter((each) => each !== trip && each.at >= Math.min(earlier.at, trip.at));
    const proxies = [trip, ...before].map(({ lane }) => lane.proxy);
    const isReplayed = publish.sendings > 1;
    const excuses = {
      "it has no stamp": !publish.stamp,
      "it was carried with its old stamp": copy.wasCarried,
      "the vhost has a shovel": world.shovel === "known",
      "a consumer timed out while a node had it out": (isReplayed ? copy.trips : [trip, ...before]).some(
        (each) => each.timedOut ?? each.mayHaveTimedOut,
      ),
      "a proxy that it passed was killed": proxies.some(({ isDead }) => isDead),
      "a proxy that it passed has little or no memory": proxies.some((each) => each.duplicateBytes < 1 << 16),
      "it was settled behind a publish that no node ever took": earlier.behind?.some(
        (id) => !world.messages[id].enqueued,
      ),
      "the channel that had it failed, so its ack may be void": earlier.holder!.hasFailed,
      "it was on its way to a channel that had failed": trip.at < earlier.at && trip.holder!.hasFailed,
      "the channel that had it is transactional": earlier.holder!.isTransactional,
      "it was dead-lettered twice": copy.deadLetterings > 1,
      "a peer did not answer a question about it": this.unanswered.has(publish.stamp!),
      "its proxy started after its replay was delivered":
        isReplayed && trip.lane.proxy.startedAt > copy.trips[0].at,
      "a shovel's copy with its stamp was taken for it": this.withStampOf(copy).length > 1,
      "its twin was held for longer than it may wait": !wasSettled && atMs - trip.atMs >= TWIN_WAIT_MS,
      "a quorum queue sent it a fourth time, and its twin's ack was late":
        trip.deliveryCount >= SUSPECT_DELIVERIES &&
        (earlier.outlivedLane || (earlier.settledAtMs ?? Infinity) >= trip.atMs),
    };
    return Object.entries(excuses).find(([, applies]) => applies)?.[0];
  }
}
