import type { CloseReason } from "../../amqp/refusal.ts";
import type { ClusterView } from "../fleet-view.ts";
import { ELECTIONS_MS } from "../limits.ts";

/** One run of one broker of a cluster, for as long as the fleet lets links use it. */
export class Broker {
  readonly address: string;
  readonly run: number;
  readonly links = new Set<{ closed(cause: string): void }>();

  constructor(address: string, run: number) {
    this.address = address;
    this.run = run;
  }

  endLinks(): void {
    for (const link of this.links) link.closed(`its broker at ${this.address} failed`);
  }
}

/** The brokers of a node that is a cluster. A node that is a single broker has none here. */
export class Brokers {
  /** Set when one address may lead to any broker, so that only a link can tell that its own has failed. */
  silenceMs: number | undefined;
  /** When one last failed. */
  lostAtMs = -Infinity;
  private leftSilentAtMs = -Infinity;
  private usable: Broker[] = [];
  private turn = 0;

  get isCluster(): boolean {
    return this.usable.length > 0;
  }

  /** When one may last have fallen silent. Behind a balancer, that is any failure. */
  get silentAtMs(): number {
    return this.silenceMs === undefined ? this.leftSilentAtMs : this.lostAtMs;
  }

  /** The queues that a failed broker led may still be without a leader. */
  areElecting(nowMs: number): boolean {
    return nowMs - this.lostAtMs < ELECTIONS_MS;
  }

  /** A broker closes a whole connection with 541 when one of its channels cannot reach a queue's leader. */
  blamesElection({ replyCode, replyText }: CloseReason, nowMs: number): boolean {
    if (replyCode !== 541 || !this.isCluster) return false;
    if (
      /(quorum queue|stream).*\b(nodedown|noproc|timeout|no_more_servers_to_try|shutdown)\b/s.test(replyText)
    )
      return true;
    // A channel that crashes gives no cause.
    return replyText === "INTERNAL_ERROR" && this.areElecting(nowMs);
  }

  /** Brokers may still be sending to a leader that will never answer. Behind a balancer, nobody can tell. */
  mayAwaitSilent(nowMs: number): boolean {
    return this.silenceMs !== undefined || nowMs - this.leftSilentAtMs < ELECTIONS_MS;
  }

  /** Takes the fleet's word, and returns the brokers that are no longer in it. */
  update(view: ClusterView | undefined, nowMs: number): Broker[] {
    const before = this.usable;
    this.silenceMs = view?.silenceMs;
    this.usable = (view?.brokers ?? []).map(
      ({ address, run }) =>
        before.find((known) => known.address === address && known.run === run) ?? new Broker(address, run),
    );
    const failed = before.filter((broker) => !this.usable.includes(broker));
    if (failed.length > 0) this.lostAtMs = nowMs;
    if (failed.length > 0 && view?.hasSilent) this.leftSilentAtMs = nowMs;
    return failed;
  }

  /** The one with fewest links, ties in rotation, and `avoided` only if there is no other. */
  choose(avoided: Broker | undefined): Broker | undefined {
    const { usable } = this;
    this.turn++;
    let best: Broker | undefined;
    for (let step = 0; step < usable.length; step++) {
      const broker = usable[(this.turn + step) % usable.length]!;
      if (!best || best === avoided || (broker !== avoided && broker.links.size < best.links.size))
        best = broker;
    }
    return best;
  }
}
