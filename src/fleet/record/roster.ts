/** The machine's state for everyone to read, and the one way to change it. */

import type { Config } from "../../config/config.ts";
import { UserError } from "../../support/errors.ts";
import type { Clock, FleetHost } from "../host.ts";
import type { Journal } from "../journal.ts";
import type { Loops } from "../loops.ts";
import type { Peers } from "../peers/peers.ts";
import type { Effect } from "../state/effects.ts";
import type { Holding } from "../state/fences.ts";
import { FleetState, type World } from "../state/state.ts";
import { type Event, step } from "../state/step.ts";
import type { Traffic } from "../traffic.ts";
import type { Member } from "./member.ts";

export interface RosterOwner {
  readonly host: FleetHost;
  readonly peers: Peers;
  readonly traffic: Traffic;
  readonly journal: Journal;
  readonly loops: Loops;
  carryOut(effect: Effect): void;
}

const KnownFleet: new (
  world: World,
  health: Config["health"],
  lone: boolean,
) => Readonly<FleetState<Member>> = FleetState;

export class Roster extends KnownFleet {
  declare readonly clock: Clock;
  declare readonly peers: Peers;
  declare readonly traffic: Traffic;
  readonly host: FleetHost;
  readonly journal: Journal;
  readonly #owner: RosterOwner;

  constructor(owner: RosterOwner, health: Config["health"], lone: boolean) {
    super({ clock: owner.host.clock, peers: owner.peers, traffic: owner.traffic }, health, lone);
    this.host = owner.host;
    this.journal = owner.journal;
    this.#owner = owner;
  }

  /** Its effects have been carried out or begun when this returns. */
  report(event: Event): void {
    this.#owner.loops.guard("election", () => {
      for (const effect of step(this, event)) this.#owner.carryOut(effect);
    });
  }

  /** Returns whether the nodes have it written down that this one may hold that. If not, the clients are woken once they have. */
  mayHold(id: string, vhost?: string, route?: string): boolean {
    const holding: Holding = vhost === undefined ? [] : route === undefined ? [vhost] : [vhost, route];
    const known = this.noteOf(id, holding);
    if (known && known.emptyAtMs === undefined) return known.isStored;
    this.report({ kind: "may hold", id, holding });
    return (this.noteOf(id, holding) ?? this.noteOf(id, []))?.isStored === true;
  }

  /** Throws unless this proxy may still write to a node that it has fenced. */
  checkLease(): void {
    if (!this.hasLease()) throw new UserError("this proxy was stalled");
  }
}
