import { setMaxListeners } from "node:events";
import { createHash } from "node:crypto";
import type { NodeConfig } from "../../config/config.ts";
import type { Endpoint, FleetHost } from "../host.ts";
import { Mailboxes, type RunMailbox } from "../peers/mailboxes.ts";
import type { Peers } from "../peers/peers.ts";
import { Store } from "../peers/store.ts";
import { type Stage, stageAfter, type StageEvent } from "../stages.ts";
import { Wakeup } from "../wakeup.ts";
import type { Drift, Snapshot } from "../definitions/definitions.ts";
import type { Depths } from "../rabbit/depths.ts";
import type { DrainProgress } from "../drain-progress.ts";
import { Management } from "../rabbit/management.ts";
import { OutsiderList } from "../rabbit/outsiders.ts";
import { Probe } from "../rabbit/probe.ts";
import { Reader } from "../definitions/reader.ts";
import type { Found } from "./record.ts";

export function hashId(text: string): string {
  return createHash("sha256").update(text).digest("hex").slice(0, 12);
}

/** A node in the config. What is here outlasts the node's absences. */
export class Member {
  config: NodeConfig;
  readonly host: FleetHost;
  readonly probe: Probe;
  /** The id that keys hash on, unless the record has another. A fleet of one has only this. */
  readonly defaultTag: string;
  /** Undefined while the node is down. */
  contact: Contact | undefined;
  /** Its id in the record when it was last seen. */
  lastId: string | undefined;
  /** As last seen. */
  depths: Depths | undefined;
  /** As last counted, by vhost. */
  readonly vhostDrains = new Map<string, DrainProgress>();
  /** It was added while this proxy ran, or seen before it first joined, and has not been admitted here since. */
  isNew = false;
  /** Its definitions when they were last known to be the fleet's, and the home's epoch then. */
  base: { readonly definitions: Snapshot; readonly epoch: number } | undefined;
  /** It takes no publishes, because a reload is about to remove it. */
  leaving = false;

  constructor(host: FleetHost, config: NodeConfig, downAfterMs: () => number, changed: () => void) {
    this.host = host;
    this.config = config;
    this.defaultTag = hashId(config.name);
    this.probe = new Probe(host, config, downAfterMs, changed);
  }

  get name(): string {
    return this.config.name;
  }
}

/**
 * One unbroken contact with a node, from its answering the probe to its failing it. Everything learnt in that time is
 * here and dies with it, so a late result from an earlier contact can change nothing.
 */
export class Contact {
  readonly member: Member;
  readonly host: FleetHost;
  readonly life: number;
  readonly reader: Reader;
  readonly outsiders: OutsiderList;
  readonly store: Store;
  readonly mailboxes: Mailboxes;
  readonly watchWakeup: Wakeup;
  readonly syncWakeup: Wakeup;
  readonly drainWakeup: Wakeup;
  readonly replayWakeup: Wakeup;
  management: Management;

  /** Its id in this fleet's record. Undefined until it has shown that it belongs, or has been enrolled. */
  id: string | undefined;
  /** The Erlang names of its brokers. */
  brokers: readonly string[] | undefined;
  found: Found | undefined;
  /** Why its record cannot be read or written now. */
  trouble: string | undefined;
  /** Why its last comparison with the home failed. */
  syncTrouble: string | undefined;
  alarm: string | undefined;
  alarmsReadAt = -Infinity;
  /** Why it is not admitted. */
  reason = "reading its record";
  /** Its first attempt to join has ended, well or not. */
  tried = false;
  /** Its shared values have been read, so its fences are known. */
  informed = false;
  /** Its disk is older than it has been. */
  restored = false;
  /** `Roster.changeCount` when it was last given a version. */
  versionedAt = -1;
  /** The revision of its fences that this proxy has acted on. */
  revision = 0;
  /** What it had missed before this contact has been replayed, so that its messages may flow. */
  replayed = false;
  replayTrouble: string | undefined;
  /** It is or was the home, and has not been fenced since. So sync has changed none of its routes. */
  isUnfencedSinceHome = false;
  /** It answers far later than the home. */
  isSlow = false;
  /** A client's unbind or delete was sent to it, and may yet land. */
  owesRemoval = false;
  /** Rises with each disagreement that a client meets. A comparison that began earlier proves nothing. */
  repairs = 0;
  drift: readonly Drift[] = [];
  comparedAt: string | undefined;
  /** When a comparison was last asked for, if none has begun since. */
  wantedAt: number | undefined;
  /** Told whether the next comparison to begin left the node like the home. */
  waiters: ((synced: boolean) => void)[] = [];
  /** By vhost. Undefined stands for the whole node. */
  readonly drains = new Map<string | undefined, DrainProgress>();
  /** Reads and writes of its record, which take turns. */
  exchanges: Promise<unknown> = Promise.resolve();
  nextExchange: Promise<boolean> | undefined;
  /** The same for writes of the shared values. */
  stores: Promise<unknown> = Promise.resolve();
  nextStore: Promise<void> | undefined;

  #stage: Stage = "detached";
  readonly #abort = new AbortController();
  #connectedFor: { generation: number; config: NodeConfig };

  constructor(
    member: Member,
    peers: Peers,
    runMailbox: RunMailbox,
    onRead: (snapshot: Snapshot, ageMs: number) => void,
  ) {
    const { clock } = member.host;
    this.member = member;
    this.host = member.host;
    this.watchWakeup = new Wakeup(clock);
    this.syncWakeup = new Wakeup(clock);
    // Every connection and wait on the node listens, and a carry has two for each vhost.
    setMaxListeners(0, this.#abort.signal);
    this.drainWakeup = new Wakeup(clock);
    this.replayWakeup = new Wakeup(clock);
    this.life = member.probe.life;
    this.management = new Management(this.host, member.config, member.probe.index);
    this.#connectedFor = { generation: member.probe.generation, config: member.config };
    this.store = new Store(this.host, () => this.management);
    this.mailboxes = new Mailboxes(this.host, peers, runMailbox);
    this.reader = new Reader(clock, () => this.management, onRead);
    this.outsiders = new OutsiderList(clock, () => this.management);
  }

  get name(): string {
    return this.member.name;
  }

  get stage(): Stage {
    return this.#stage;
  }

  /** `reason` says why it is not admitted, if the event changes its stage. */
  advance(event: StageEvent, reason: string = this.reason): void {
    const stage = stageAfter(this.#stage, event);
    if (stage !== this.#stage) this.reason = reason;
    this.#stage = stage;
    if (stage === "admitted") this.member.isNew = false;
    else this.isUnfencedSinceHome = false;
  }

  get progress(): DrainProgress | undefined {
    return this.drains.get(undefined);
  }

  get signal(): AbortSignal {
    return this.#abort.signal;
  }

  get endpoint(): Endpoint {
    return { host: this.host, node: this.member.config, address: this.member.probe.address };
  }

  /** Follows a cluster to another of its brokers, or the config to a new login. */
  follow(): void {
    const { config, probe } = this.member;
    this.mailboxes.follow(config, probe);
    if (this.#connectedFor.generation === probe.generation && this.#connectedFor.config === config) return;
    this.#connectedFor = { generation: probe.generation, config };
    this.management.close();
    this.management = new Management(this.host, config, probe.index);
    this.brokers = undefined;
    this.wantSync();
  }

  wantSync(at: number = this.host.clock.nowMs()): void {
    this.wantedAt = at;
    this.syncWakeup.wake();
  }

  end(): void {
    this.#abort.abort();
    this.mailboxes.end();
    this.management.close();
    for (const waiter of this.waiters.splice(0)) waiter(false);
  }
}
