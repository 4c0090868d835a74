import type { CloseReason } from "../../amqp/refusal.ts";
import type { BrokerView, NodeView } from "../fleet-view.ts";
import { ELECTIONS_MS, LONGEST_ELECTIONS_MS, STALL_MS } from "../limits.ts";

/** One address of a node, with the fleet's word on the broker there. */
export class Broker {
  /** Undefined for a node that is a single broker. */
  readonly address: string | undefined;
  /** Changes when it may be another process than before. */
  run = -1;
  isUsable = false;
  isResponsive = false;
  isDrained = false;
  /** When `run` or `isUsable` last changed. */
  changedAtMs = 0;
  links = 0;

  constructor(address?: string) {
    this.address = address;
  }

  get rank(): number {
    return 4 * Number(this.isUsable) + 2 * Number(this.isResponsive) + Number(!this.isDrained);
  }

  /** True if it has failed since the last word. */
  update(
    { run, isUsable, isResponsive, isDrained = false }: Omit<BrokerView, "address">,
    nowMs: number,
  ): boolean {
    const hasChanged = run !== this.run || isUsable !== this.isUsable;
    const hasFailed = hasChanged && this.isUsable;
    if (hasChanged) this.changedAtMs = nowMs;
    Object.assign(this, { run, isUsable, isResponsive, isDrained });
    return hasFailed;
  }
}

/** The brokers of a node. */
export class Brokers {
  /** Set when one address may lead to any broker, so that only a link can tell that its own has failed. */
  silenceMs: number | undefined;
  /** When one last failed. */
  lostAtMs = -Infinity;
  private leftSilentAtMs = -Infinity;
  /** When a queue's leader was last found silent since then. */
  private leaderlessAtMs = -Infinity;
  private readonly single = new Broker();
  private listed: Broker[] = [];
  private turn = 0;

  get isCluster(): boolean {
    return this.listed.length > 0;
  }

  /** Brokers that fail together are found out one by one, and the last is no place to go. */
  get hasResponsive(): boolean {
    return (this.isCluster ? this.listed : [this.single]).some((each) => each.isUsable && each.isResponsive);
  }

  get hasDrained(): boolean {
    return this.listed.some(({ isDrained }) => isDrained);
  }

  get hasUndrained(): boolean {
    return this.listed.some((each) => each.isUsable && each.isResponsive && !each.isDrained);
  }

  /** When one may last have fallen silent. Behind a balancer, that is any failure. */
  get silentAtMs(): number {
    return this.silenceMs === undefined ? this.leftSilentAtMs : this.lostAtMs;
  }

  /** The queues that a failed broker led may still be without a leader. */
  areElecting(nowMs: number): boolean {
    return this.isSoonAfter(this.lostAtMs, nowMs);
  }

  /** A broker that has stalled before takes its peers longer to miss, so such a sign prolongs the wait for elections. */
  foundLeaderless(nowMs: number): void {
    if (nowMs - this.lostAtMs < LONGEST_ELECTIONS_MS) this.leaderlessAtMs = nowMs;
  }

  isSoonAfter(failedAtMs: number, nowMs: number): boolean {
    return nowMs - Math.max(failedAtMs, this.leaderlessAtMs) < ELECTIONS_MS;
  }

  /** If so, its classic queues are away too. */
  mayLackOne(nowMs: number): boolean {
    return this.areElecting(nowMs) || this.listed.some(({ isUsable }) => !isUsable);
  }

  mayHaveStuckLanes(nowMs: number): boolean {
    return this.areElecting(nowMs - STALL_MS);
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
    return this.silenceMs !== undefined || this.isSoonAfter(this.leftSilentAtMs, nowMs);
  }

  update({ mode, generation, cluster }: NodeView, nowMs: number): void {
    const isUsable = mode !== "down";
    this.single.update({ run: generation, isUsable, isResponsive: isUsable }, nowMs);
    this.silenceMs = cluster?.silenceMs;
    const before = new Map(this.listed.map((broker) => [broker.address, broker]));
    let hasFailed = false;
    this.listed = (cluster?.brokers ?? []).map((view) => {
      const broker = before.get(view.address) ?? new Broker(view.address);
      before.delete(view.address);
      hasFailed = broker.update(view, nowMs) || hasFailed;
      return broker;
    });
    for (const removed of before.values())
      removed.update({ run: -1, isUsable: false, isResponsive: false }, nowMs);
    if (hasFailed) this.lostAtMs = nowMs;
    if (hasFailed && cluster?.hasSilent) this.leftSilentAtMs = nowMs;
  }

  /** Of the fittest, the one with fewest links, ties in rotation, and `avoided` only if there is no other. */
  choose(avoided: Broker | undefined): Broker {
    const { listed } = this;
    const rankOf = (broker: Broker): number => 2 * broker.rank + Number(broker !== avoided);
    this.turn++;
    let best: Broker | undefined;
    for (let step = 0; step < listed.length; step++) {
      const broker = listed[(this.turn + step) % listed.length]!;
      if (!best || (rankOf(broker) - rankOf(best) || best.links - broker.links) > 0) best = broker;
    }
    return best ?? this.single;
  }
}
