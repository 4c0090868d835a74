/** Who could reach which node, and when. The promises make exceptions for proxies that are apart, and for lost disks. */

import type { Broker } from "./broker.ts";
import type { Proxy } from "./proxy.ts";
import type { Process, Timeline } from "./timeline.ts";

/** A path that has just healed is not yet in use: the proxy must dial, and read the node. */
const NOTICE_MS = 3000;
/** A node that answers later than this is not heard in time. */
const HEARD_WITHIN_MS = 300;
/** A node that is back must be noticed, compared and let in again. */
const RECOVERY_MS = 5000;

interface Moment {
  readonly atMs: number;
  readonly reached: ReadonlyMap<Proxy, readonly Broker[]>;
  readonly running: readonly Proxy[];
  readonly withoutApi: readonly Proxy[];
  readonly alarmed: readonly Broker[];
}

export class Reach {
  private readonly moments: Moment[] = [];
  private readonly diskLosses: { broker: Broker; atMs: number }[] = [];

  constructor(
    private readonly timeline: Timeline,
    private readonly proxies: readonly Proxy[],
  ) {}

  /** Called after every fault and every healing. */
  changed() {
    const reached = (proxy: Proxy) =>
      [...proxy.paths].flatMap(([broker, paths]) => {
        const open = Object.values(paths).every(
          ({ state, lateMs, detour }) => state === "open" && !detour && lateMs < HEARD_WITHIN_MS,
        );
        return open && broker.process && !broker.process.stalled ? [broker] : [];
      });
    this.moments.push({
      atMs: this.timeline.nowMs,
      reached: new Map(this.proxies.map((proxy) => [proxy, reached(proxy)])),
      running: this.proxies.filter(({ process }) => !process?.dead && !process?.stalled),
      withoutApi: this.proxies.filter(({ paths }) =>
        [...paths.values()].some(({ amqp, api }) => amqp.state === "open" && api.state !== "open"),
      ),
      alarmed: this.proxies[0].brokers.filter(({ alarm }) => alarm),
    });
  }

  lostDisk(broker: Broker) {
    this.diskLosses.push({ broker, atMs: this.timeline.nowMs });
  }

  hasLostDisk(broker: Broker, sinceMs: number) {
    return this.diskLosses.some((loss) => loss.broker === broker && loss.atMs >= sinceMs);
  }

  get hasLostAnyDisk() {
    return this.diskLosses.length > 0;
  }

  private during(fromMs: number, toMs = Infinity) {
    const from = this.moments.findLastIndex(({ atMs }) => atMs <= fromMs);
    return this.moments.slice(Math.max(0, from)).filter(({ atMs }) => atMs <= toMs);
  }

  /** Whether some node was away, slow, blocked or unreachable for some proxy in that time, or had just been. */
  wasNodeTroubled(fromMs: number, toMs?: number) {
    return this.during(fromMs - RECOVERY_MS, toMs).some(
      ({ reached, alarmed }) =>
        alarmed.length > 0 || [...reached].some(([{ brokers }, some]) => some.length < brokers.length),
    );
  }

  /** The same, where a proxy that does not run reaches no node. */
  wasTroubled(fromMs: number, toMs?: number) {
    return (
      this.wasNodeTroubled(fromMs, toMs) || this.proxies.some((proxy) => this.wasStopped(proxy, fromMs, toMs))
    );
  }

  /** Whether a request that began then may get an error. A node that has lost its disk is away until it is let in. */
  mayRefuse({ fleet }: Proxy, beganMs: number) {
    const isOut = () => fleet.nodes().some(({ state }) => state === "syncing");
    return this.wasTroubled(beganMs) || (this.hasLostAnyDisk && isOut());
  }

  /** Whether it was dead or stalled in that time, or had just been. */
  wasStopped(proxy: Proxy, fromMs: number, toMs?: number) {
    return this.during(fromMs - RECOVERY_MS, toMs).some(({ running }) => !running.includes(proxy));
  }

  wasStoppedThroughout(proxy: Proxy, fromMs: number, toMs: number) {
    return this.during(fromMs, toMs).every(({ running }) => !running.includes(proxy));
  }

  /** Whether one could always tell the other what it knew: both ran, and had a node in common. */
  wereTogether(one: Proxy, other: Proxy, fromMs: number, toMs: number) {
    if (one === other) return !one.diedAtMs.some((atMs) => fromMs <= atMs && atMs <= toMs);
    const moments = this.during(fromMs - NOTICE_MS, toMs);
    // A node that has just come back is no way between them yet.
    return moments.every(({ running, atMs }, index) => {
      const lately = moments
        .slice(0, index + 1)
        .filter((_, at) => (moments[at + 1]?.atMs ?? Infinity) > atMs - NOTICE_MS);
      const isShared = (broker: Broker) =>
        lately.every(
          ({ reached }) => reached.get(one)!.includes(broker) && reached.get(other)!.includes(broker),
        );
      return running.includes(one) && running.includes(other) && one.brokers.some(isShared);
    });
  }

  /** Whether every node that both then reached had an alarm, under which it takes no message from either. */
  sharedOnlyAlarms(one: Proxy, other: Proxy, atMs: number) {
    const [{ reached, alarmed }] = this.during(atMs, atMs);
    const shared = reached.get(one)!.filter((broker) => reached.get(other)!.includes(broker));
    return one !== other && shared.every((broker) => alarmed.includes(broker));
  }

  /** Whether it was then, or had just been, cut from a node's management API and not from its AMQP port. */
  lackedApi(proxy: Proxy, atMs: number) {
    return this.during(atMs - NOTICE_MS, atMs).some(({ withoutApi }) => withoutApi.includes(proxy));
  }

  /** The nodes that the proxy has had the use of all the time from then until now. */
  since(proxy: Proxy, sinceMs: number) {
    const moments = this.during(sinceMs - NOTICE_MS);
    return proxy.brokers.filter((broker) =>
      moments.every(({ reached }) => reached.get(proxy)!.includes(broker)),
    );
  }

  /** Notes who must know of a change that has just been answered. */
  answered(by: Proxy, beganMs: number): Knowledge {
    const written = this.since(by, beganMs);
    const sharing = this.proxies.filter(
      (other) => other === by || this.since(other, beganMs).some((broker) => written.includes(broker)),
    );
    return {
      atMs: this.timeline.nowMs,
      written,
      told: sharing.filter(({ running }) => running).map(({ process }) => process),
    };
  }

  /** Whether the proxy must know of the change, for something that it began at that time. */
  knows(proxy: Proxy, { atMs, written, told }: Knowledge, beganMs: number) {
    const kept = written.filter((broker) => !this.hasLostDisk(broker, atMs));
    if (kept.length === 0) return false;
    return told.includes(proxy.process) || this.since(proxy, beganMs).some((broker) => kept.includes(broker));
  }
}

export interface Knowledge {
  readonly atMs: number;
  /** The nodes that the change was written down on. */
  readonly written: readonly Broker[];
  /** The proxies that were running and not apart. */
  readonly told: readonly Process[];
}
