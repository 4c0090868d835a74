/** Who could reach which node, and when. The promises make exceptions for proxies that are apart, and for lost disks. */

import type { Broker } from "./broker.ts";
import type { Proxy } from "./proxy.ts";
import type { Process, Timeline } from "./timeline.ts";

/** A path that has just healed is not yet in use: the proxy must dial, and read the node. */
const NOTICE_MS = 3000;
/** A node that answers later than this is not heard in time. */
const HEARD_WITHIN_MS = 300;
const FORGOTTEN_MS = 15_000;

interface Moment {
  readonly atMs: number;
  readonly reached: ReadonlyMap<Proxy, readonly Broker[]>;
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
          ({ state, lateMs }) => state === "open" && lateMs < HEARD_WITHIN_MS,
        );
        return open && broker.process && !broker.process.stalled ? [broker] : [];
      });
    this.moments.push({
      atMs: this.timeline.nowMs,
      reached: new Map(this.proxies.map((proxy) => [proxy, reached(proxy)])),
    });
  }

  lostDisk(broker: Broker) {
    this.diskLosses.push({ broker, atMs: this.timeline.nowMs });
  }

  hasLostDisk(broker: Broker, sinceMs: number) {
    return this.diskLosses.some((loss) => loss.broker === broker && loss.atMs >= sinceMs);
  }

  isQuietSince(sinceMs: number) {
    return this.moments.at(-1)!.atMs < sinceMs - NOTICE_MS;
  }

  /** The nodes that the proxy has had the use of all the time from then until now. */
  since(proxy: Proxy, sinceMs: number) {
    const from = this.moments.findLastIndex(({ atMs }) => atMs <= sinceMs - NOTICE_MS);
    const moments = this.moments.slice(Math.max(0, from));
    return proxy.brokers.filter((broker) =>
      moments.every(({ reached }) => reached.get(proxy)!.includes(broker)),
    );
  }

  /** Notes who must know of a change that has just been answered. */
  answered(by: Proxy, beganMs: number): Knowledge {
    const written = this.since(by, beganMs);
    // One that died while apart cannot be told from one that still serves, until it has been forgotten.
    const mayLiveApart = (proxy: Proxy) =>
      proxy.diedAtMs.some(
        (atMs) =>
          beganMs - atMs < FORGOTTEN_MS &&
          !this.since(proxy, atMs).some((broker) => written.includes(broker)),
      );
    const sharing = this.proxies.filter(
      (other) => other === by || this.since(other, beganMs).some((broker) => written.includes(broker)),
    );
    return {
      atMs: this.timeline.nowMs,
      written,
      told: sharing.filter(({ running }) => running).map(({ process }) => process),
      byAll: sharing.length === this.proxies.length && !this.proxies.some(mayLiveApart),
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
  /** No proxy was apart. */
  readonly byAll: boolean;
}
