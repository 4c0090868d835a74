/**
 * The check that stands over every run. It hears from the brokers what became of each message, and from the clients
 * what they asked for and got. Nothing confirmed may go unless a client caused that, and nothing may come twice
 * unless docs/guarantees.md names the cause.
 */

import type { Arrival, Broker, Ending, Message, Witness } from "./broker.ts";
import type { Proxy } from "./proxy.ts";
import type { Reach } from "./reach.ts";
import type { Timeline } from "./timeline.ts";

/** How long a close takes to reach a client, or an ack its proxy. */
const IN_FLIGHT_MS = 100;

/** `refused` says that nothing was done, `failed` that some of it may have been, and `cut off` is no answer. */
export type Outcome = "done" | "refused" | "failed" | "cut off";

/** A client's purge or delete. */
interface Removal {
  readonly proxy: Proxy;
  readonly beganMs: number;
  endedMs: number;
  outcome?: Outcome;
}

/** One consumer's connection. */
export interface Reader {
  readonly proxy: Proxy;
  readonly queue: string;
  readonly noAck: boolean;
  /** When it began to close, or was closed. */
  endedMs: number;
  wasClosed: boolean;
}

interface Delivery {
  readonly reader: Reader;
  readonly atMs: number;
  answer?: { readonly how: "ack" | "reject" | "requeue"; readonly atMs: number };
}

interface Event {
  readonly what: Arrival | Ending | "fetched" | "fetched by a carry" | "returned";
  readonly broker: Broker;
  readonly queue: string;
  readonly atMs: number;
  /** When the purge or delete left its proxy. */
  readonly sentAtMs?: number;
}

interface Publish {
  readonly proxy: Proxy;
  readonly beganMs: number;
  confirmedMs: number;
}

/** One message's way to one queue, in all its copies. */
class Entry {
  readonly events: Event[] = [];
  readonly deliveries: Delivery[] = [];
  /** Copies that are unacked on their nodes, for a client. */
  readonly out = new Set<Message>();
  /** It lay ready throughout this, which was done. */
  doomedBy: Removal | undefined;

  constructor(
    readonly id: string,
    readonly publish: Publish,
  ) {}

  all(...kinds: Event["what"][]) {
    return this.events.filter(({ what }) => kinds.includes(what));
  }
}

/** A body is its id, and may be padded with spaces. */
export const idOf = ({ body }: { body: Buffer }) => body.toString("latin1").trimEnd();

export class Custody implements Witness {
  readonly counts = { accounted: 0, purged: 0, refused: 0, deadLettered: 0, limited: 0, duplicated: 0 };
  reach!: Reach;
  brokers: readonly Broker[] = [];
  private readonly publishes = new Map<string, Publish>();
  /** By queue and id. A delay queue shares those of the queue that it dead-letters to. */
  private readonly entries = new Map<string, Map<string, Entry>>();
  private readonly removals = new Map<string, Removal[]>();
  private readonly temporary = new Set<string>();
  private readonly readers: Reader[] = [];
  /** Messages that consumers always requeue. */
  private readonly poisoned = new Set<string>();

  constructor(private readonly timeline: Timeline) {}

  /** A temporary queue's messages go with it, so of those only the arrival is known. */
  track(queue: string, { deadLettersTo = "", isTemporary = false } = {}) {
    if (isTemporary) this.temporary.add(queue);
    this.entries.set(queue, deadLettersTo ? this.entries.get(deadLettersTo)! : new Map());
    this.removals.set(queue, []);
  }

  poison(id: string) {
    this.poisoned.add(id);
  }

  /** Returns what to call once it is confirmed. */
  publishing(proxy: Proxy, id: string) {
    const publish = { proxy, beganMs: this.timeline.nowMs, confirmedMs: Infinity };
    this.publishes.set(id, publish);
    return () => void (publish.confirmedMs = this.timeline.nowMs);
  }

  entry(queue: string, id: string) {
    return this.entries.get(queue)?.get(id);
  }

  private record(what: Event["what"], broker: Broker, queue: string, message: Message, sentAtMs?: number) {
    const entries = this.entries.get(queue);
    if (!entries) return undefined;
    const id = idOf(message);
    if (!entries.has(id)) entries.set(id, new Entry(id, this.publishes.get(id)!));
    const entry = entries.get(id)!;
    entry.events.push({ what, broker, queue, atMs: this.timeline.nowMs, sentAtMs });
    return entry;
  }

  enqueued(broker: Broker, queue: string, message: Message, how: Arrival) {
    this.record(how, broker, queue, message);
    this.counts.deadLettered += Number(how === "dead-lettered");
  }

  handedOut(broker: Broker, queue: string, message: Message, toCarry: boolean) {
    const entry = this.record(toCarry ? "fetched by a carry" : "fetched", broker, queue, message);
    if (!toCarry) entry?.out.add(message);
  }

  returned(broker: Broker, queue: string, message: Message) {
    if (this.entry(queue, idOf(message))?.out.delete(message))
      this.record("returned", broker, queue, message);
  }

  removed(broker: Broker, queue: string, message: Message, how: Ending, sentAtMs?: number) {
    this.record(how, broker, queue, message, sentAtMs)?.out.delete(message);
  }

  /** A client begins a purge or a delete. Returns what to call with its outcome. */
  removing(proxy: Proxy, queue: string) {
    const { timeline } = this;
    const removal: Removal = { proxy, beganMs: timeline.nowMs, endedMs: Infinity };
    this.removals.get(queue)!.push(removal);
    return (outcome: Outcome, why = "") => {
      Object.assign(removal, { outcome, endedMs: timeline.nowMs });
      timeline.note(`${proxy.name}'s removal of ${queue}: ${outcome} ${why}`);
      this.counts.refused += Number(outcome === "refused");
      if (outcome === "done") return this.doom(queue, removal);
      timeline.check(
        this.reach.mayRefuse(proxy, removal.beganMs),
        `a purge or delete of ${queue} was ${outcome}, though every proxy had every node: ${why}`,
      );
    };
  }

  private doom(queue: string, removal: Removal) {
    const { beganMs } = removal;
    for (const entry of this.entries.get(queue)!.values()) {
      if (entry.doomedBy || entry.out.size > 0 || entry.publish.confirmedMs >= beganMs) continue;
      const last = entry.all("published", "dead-lettered", "returned").at(-1)!;
      if (last.queue === queue && last.atMs < beganMs && !this.hasLeft(entry, queue))
        entry.doomedBy = removal;
    }
  }

  private hasLeft(entry: Entry, queue: string) {
    return entry.all("expired").some((event) => event.queue === queue);
  }

  reading(proxy: Proxy, queue: string, noAck = false) {
    const reader: Reader = { proxy, queue, noAck, endedMs: Infinity, wasClosed: false };
    this.readers.push(reader);
    return reader;
  }

  stopsReading(reader: Reader, wasClosed: boolean) {
    reader.endedMs = Math.min(reader.endedMs, this.timeline.nowMs);
    reader.wasClosed ||= wasClosed;
  }

  /** Returns what to call as the client answers it. */
  delivered(reader: Reader, id: string) {
    const delivery: Delivery = { reader, atMs: this.timeline.nowMs };
    this.entry(reader.queue, id)!.deliveries.push(delivery);
    return (how: "ack" | "reject" | "requeue") => void (delivery.answer = { how, atMs: this.timeline.nowMs });
  }

  /** Whether a copy lies in a queue on some node. */
  isThere(queue: string, id: string) {
    const entries = this.entries.get(queue);
    return this.brokers.some(({ disk }) =>
      [...disk.queues.values()].some(
        ({ name, ready, unacked }) =>
          this.entries.get(name) === entries && [...ready, ...unacked].some((each) => idOf(each) === id),
      ),
    );
  }

  check() {
    const seen = new Set<object>();
    /** The first message to have met each. */
    const faults = new Map<string, string>();
    for (const [queue, entries] of this.entries) {
      if (seen.has(entries) || this.temporary.has(queue)) continue;
      seen.add(entries);
      for (const entry of entries.values()) {
        const fault = this.loss(queue, entry) ?? this.comeback(entry) ?? this.duplicate(entry);
        if (fault && !faults.has(fault))
          faults.set(fault, `message ${entry.id} of ${queue} ${fault}${this.story(entry)}`);
      }
    }
    this.timeline.check(faults.size === 0, [...faults.values()].join(this.timeline.recording ? "\n" : "; "));
  }

  private removalsBehind({ queue, sentAtMs }: Event) {
    return this.removals
      .get(queue)!
      .filter(({ beganMs, endedMs }) => beganMs <= sentAtMs! && sentAtMs! <= endedMs);
  }

  private loss(queue: string, entry: Entry) {
    const { timeline, counts } = this;
    const { publish, deliveries, id } = entry;
    const isTaken = deliveries.some(
      ({ reader, answer }) => reader.noAck || (answer && answer.how !== "requeue"),
    );
    // A proxy purges what it has parked by acking it.
    const dropped = isTaken
      ? []
      : entry.all("acked").filter((event) => this.removalsBehind(event).length > 0);
    const destroyed = [...entry.all("purged", "deleted"), ...dropped].map((event) => ({
      event,
      by: this.removalsBehind(event),
    }));
    if (destroyed.some(({ by }) => by.length > 0 && by.every(({ outcome }) => outcome === "refused")))
      return "was destroyed by a purge or delete that was refused";
    if (publish.confirmedMs === Infinity) return undefined;
    counts.accounted++;
    if (isTaken) return undefined;
    const wasAwaited = destroyed.some(({ event, by }) =>
      by.some(({ endedMs }) => event.what === "acked" || event.atMs <= endedMs),
    );
    counts.purged += Number(wasAwaited);
    if (wasAwaited) return undefined;
    const wasSentTo = (isReading: (reader: Reader, atMs: number) => boolean) =>
      entry
        .all("sent with no_ack")
        .some(({ sentAtMs }) =>
          this.readers.some(
            (each) => each.noAck && each.queue === queue && isReading(each, sentAtMs! - IN_FLIGHT_MS),
          ),
        );
    if (wasSentTo(({ endedMs }, atMs) => endedMs > atMs)) return undefined;
    if (
      wasSentTo(({ proxy, endedMs }, atMs) =>
        this.reach.wasStoppedThroughout(proxy, endedMs + IN_FLIGHT_MS, atMs),
      )
    )
      return void timeline.excuse(
        "lost: sent with no_ack to a consumer whose close lay unread in a stalled proxy",
      );
    const metItsLimit = this.poisoned.has(id) && entry.all("over its delivery limit").length > 0;
    counts.limited += Number(metItsLimit);
    if (metItsLimit) return undefined;
    if (this.isThere(queue, id)) return undefined;
    if (entry.all("lost with the disk").length > 0)
      return void timeline.excuse("lost: it was on a disk that was lost");

    const late = destroyed.flatMap(({ by }) => by);
    if (late.some(({ outcome, endedMs }) => outcome !== "done" && publish.beganMs <= endedMs))
      return void timeline.excuse(
        "lost: a purge or delete that failed landed late, on a message from before the error",
      );
    if (late.some(({ outcome }) => outcome === "cut off"))
      return void timeline.excuse("lost: a purge or delete was on its way when its client was cut off");
    if (destroyed.length > 0) {
      const { event } = destroyed[0];
      const asked = this.removals.get(event.queue)!.findLast(({ beganMs }) => beganMs <= event.atMs);
      const arrival = entry.all("published", "dead-lettered").findLast(({ atMs }) => atMs <= event.atMs)!;
      const newer =
        arrival.atMs > (asked?.endedMs ?? Infinity)
          ? `, though it was ${arrival.what} after the last answer`
          : "";
      return `was destroyed ${late.length > 0 ? "by a purge or delete that landed late" : "while no client waited for that"}${newer}`;
    }
    return entry.all("over its delivery limit").length > 0 ? "had its deliveries used up" : "is lost";
  }

  private comeback(entry: Entry) {
    const { timeline, reach } = this;
    const { doomedBy: removal, publish, deliveries } = entry;
    const again = removal && entry.all("fetched").find(({ atMs }) => atMs > removal.endedMs);
    if (!again || !deliveries.some(({ atMs }) => atMs > again.atMs)) return undefined;
    const arrivals = entry.all("published", "dead-lettered");
    if (arrivals.some(({ atMs }) => atMs > removal.beganMs))
      return void timeline.excuse("not purged: the twin of a replayed publish arrived afterwards");
    if (this.wasCarriedAtFault(entry))
      return void timeline.excuse("not purged: it was being carried at a fault");
    if (!reach.wereTogether(publish.proxy, removal.proxy, publish.beganMs, removal.endedMs))
      return void timeline.excuse("not purged: it was published through a proxy that was apart");
    return "was purged or deleted, and delivered";
  }

  private duplicate(entry: Entry) {
    for (const [index, second] of entry.deliveries.entries()) {
      const first = entry.deliveries[index - 1];
      if (!first) continue;
      const { reader, answer } = first;
      const isFree = answer ? answer.how === "requeue" : !reader.noAck && reader.endedMs <= second.atMs;
      // It was on its way to a consumer that had gone by the first, so it is really the earlier of the two.
      const isLate = !second.answer && !second.reader.noAck && second.reader.endedMs <= first.atMs;
      if (isFree || isLate) continue;
      this.counts.duplicated++;
      const cause = this.whyTwice(entry, first, second);
      if (!cause) return "came twice";
      this.timeline.excuse(`twice: ${cause}`);
    }
    return undefined;
  }

  private whyTwice(entry: Entry, first: Delivery, second: Delivery) {
    const { reader, answer } = first;
    const { reach } = this;
    const replayed = entry.all("published").length > 1;
    if (reader.wasClosed && reader.endedMs <= Math.min(answer?.atMs ?? Infinity, second.atMs) + IN_FLIGHT_MS)
      return "its first consumer was cut off before its ack had arrived";
    if (reader.noAck || second.reader.noAck) {
      if (reach.wasTroubled(entry.publish.beganMs, second.atMs))
        return "one of its consumers had no_ack, at a fault";
    }
    if (!reach.wereTogether(reader.proxy, second.reader.proxy, first.atMs, second.atMs))
      return "the proxy that knew of the ack had stopped or stalled, or was apart";
    const unseen = entry.all("fetched").filter(({ atMs }) => atMs > first.atMs && atMs < second.atMs);
    if (unseen.slice(0, -1).some(({ atMs }) => reach.wasStopped(reader.proxy, atMs, atMs)))
      return "the proxy that knew of the ack was stalled when it was first asked";
    if (unseen.slice(-1).some(({ atMs }) => reach.sharedOnlyAlarms(reader.proxy, second.reader.proxy, atMs)))
      return "the proxy that knew of the ack could be asked only through a node with an alarm";
    if (reach.lackedApi(second.reader.proxy, second.atMs)) return "its proxy could not list a node's shovels";
    if (this.wasCarriedAtFault(entry)) return "it was being carried at a fault";
    const [carried] = entry.all("fetched by a carry").filter(({ atMs }) => atMs > first.atMs);
    if (answer && carried && reach.wasNodeTroubled(answer.atMs, answer.atMs + IN_FLIGHT_MS))
      return "its ack was lost at a fault, and the copy that came back was carried";
    if (!replayed) return undefined;
    if (entry.all("carried").length > 0) return "it was replayed, and then carried";
    const { proxy, beganMs } = entry.publish;
    if ([reader, second.reader].some((each) => !reach.wereTogether(proxy, each.proxy, beganMs, second.atMs)))
      return "a proxy could not have heard of its replay";
    return undefined;
  }

  /** A fault came between a carry's fetch of it and that carry's ack, if there was one. */
  private wasCarriedAtFault({ events }: Entry) {
    return events.some(({ what, broker, atMs }, index) => {
      if (what !== "fetched by a carry") return false;
      const next = events.slice(index + 1).find((each) => each.broker === broker);
      return this.reach.wasTroubled(atMs, next?.atMs);
    });
  }

  story({ publish, events, deliveries }: Entry) {
    if (!this.timeline.recording) return "";
    const steps: (readonly [number, string])[] = [
      [publish.beganMs, `sent to ${publish.proxy.name}`],
      [publish.confirmedMs, "confirmed"],
      ...events.map(({ what, broker, queue, atMs, sentAtMs }) => {
        const asked = sentAtMs === undefined ? "" : `, as asked at ${sentAtMs.toFixed(1)}`;
        return [atMs, `${what}: ${queue} on ${broker.name}${asked}`] as const;
      }),
      ...deliveries.flatMap(({ reader, atMs, answer }) => [
        [
          atMs,
          `delivered by ${reader.proxy.name}, to a consumer that ended at ${reader.endedMs.toFixed(1)}`,
        ] as const,
        ...(answer ? [[answer.atMs, `its consumer sends ${answer.how}`] as const] : []),
      ]),
    ];
    steps.sort(([a], [b]) => a - b);
    return steps.map(([atMs, text]) => `\n${atMs.toFixed(1).padStart(9)} ms  ${text}`).join("");
  }
}
