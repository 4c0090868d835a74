/** A node with the means to reach it. What is known of it is the machine's, and can only be read here. */

import { setMaxListeners } from "node:events";
import { Turns } from "../../support/turns.ts";
import type { Snapshot } from "../definitions/definitions.ts";
import { Reader } from "../definitions/reader.ts";
import type { Clock, Endpoint, FleetHost } from "../host.ts";
import { Mailboxes, type RunMailbox } from "../peers/mailboxes.ts";
import type { Peers } from "../peers/peers.ts";
import { Store } from "../peers/store.ts";
import { FollowedApi } from "../rabbit/followed-api.ts";
import type { Management } from "../rabbit/management.ts";
import { OutsiderList } from "../rabbit/outsiders.ts";
import type { Probe } from "../rabbit/probe.ts";
import { ContactState, MemberState } from "../state/node.ts";
import { Wakeup } from "../wakeup.ts";

const KnownMember: new (probe: Probe) => Readonly<MemberState> = MemberState;
const KnownContact: new (member: Member) => Readonly<ContactState> = ContactState;

export class Member extends KnownMember {
  declare readonly probe: Probe;
  declare readonly contact: Contact | undefined;
  readonly host: FleetHost;

  constructor(host: FleetHost, probe: Probe) {
    super(probe);
    this.host = host;
  }
}

export interface ContactOwner {
  readonly peers: Peers;
  readonly runMailbox: RunMailbox;
  readonly definitionsRead: (definitions: Snapshot, ageMs: number) => void;
  readonly outsidersRead: () => void;
  /** Merges the node's record and shared values into this proxy's, and writes the result back. */
  readonly exchange: () => Promise<boolean>;
  /** Writes the shared values that the node lacks. */
  readonly storeShared: () => Promise<void>;
}

export class Contact extends KnownContact {
  declare readonly member: Member;
  readonly host: FleetHost;
  readonly life: number;
  readonly api: FollowedApi;
  readonly reader: Reader;
  readonly outsiders: OutsiderList;
  readonly store: Store;
  readonly mailboxes: Mailboxes;
  readonly wakeups: Readonly<Record<"record" | "replay" | "sync" | "drain", Wakeup>>;
  readonly comparisons: Comparisons;
  /** For reads and writes of its record. */
  readonly recordTurns = new Turns();
  /** For writes of definitions, so that what was read of the home earlier is never written to the node later. */
  readonly copyTurns = new Turns();
  /** Resolves to whether it worked. If not, `trouble` says why. */
  readonly exchange: () => Promise<boolean>;
  /** Resolves once the node has the shared values as they are now. */
  readonly storeShared: () => Promise<void>;
  readonly #abort = new AbortController();

  constructor(member: Member, owner: ContactOwner) {
    super(member);
    const { host, probe } = member;
    const wakeup = (): Wakeup => new Wakeup(host.clock);
    this.host = host;
    this.life = probe.life;
    this.wakeups = { record: wakeup(), replay: wakeup(), sync: wakeup(), drain: wakeup() };
    this.comparisons = new Comparisons(host.clock, this.wakeups.sync);
    // Every connection and wait on the node listens, and a carry has two for each vhost.
    setMaxListeners(0, this.#abort.signal);
    this.api = new FollowedApi(host, probe);
    this.store = new Store(host, () => this.management);
    this.mailboxes = new Mailboxes(host, owner.peers, owner.runMailbox);
    this.reader = new Reader(host.clock, () => this.management, owner.definitionsRead);
    this.outsiders = new OutsiderList(host.clock, () => this.management, owner.outsidersRead);
    this.exchange = this.recordTurns.shared(owner.exchange);
    this.storeShared = new Turns().shared(owner.storeShared);
  }

  get management(): Management {
    return this.api.management;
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
    if (this.api.follow()) this.comparisons.want();
  }

  end(): void {
    this.#abort.abort();
    this.mailboxes.end();
    this.management.close();
    this.comparisons.begin().end(false);
  }
}

/** Who has asked for a node to be compared with the home. */
class Comparisons {
  readonly #clock: Clock;
  readonly #wakeup: Wakeup;
  #wantedAt: number | undefined;
  #waiters: ((synced: boolean) => void)[] = [];

  constructor(clock: Clock, wakeup: Wakeup) {
    this.#clock = clock;
    this.#wakeup = wakeup;
  }

  /** With the home as it is from this time on. `then` is told whether the next one to begin left the node like it. */
  want(atMs: number = this.#clock.nowMs(), then?: (synced: boolean) => void): void {
    this.#wantedAt = atMs;
    if (then) this.#waiters.push(then);
    this.#wakeup.wake();
  }

  /** One that ends with undefined was void, and those who waited for it wait for the next. */
  begin(): { notBefore: number; end: (synced: boolean | undefined) => void } {
    const [notBefore, waiters] = [this.#wantedAt ?? this.#clock.nowMs(), this.#waiters];
    [this.#wantedAt, this.#waiters] = [undefined, []];
    return {
      notBefore,
      end: (synced) => {
        if (synced === undefined) this.#waiters.push(...waiters);
        else for (const waiter of waiters) waiter(synced);
      },
    };
  }
}
