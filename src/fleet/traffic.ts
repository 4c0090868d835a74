import type { Dialect } from "../translation/dialect.ts";
import type { FleetView, StreamsView, Topology, Withheld } from "../core/fleet-view.ts";
import type { Steering } from "../core/layout.ts";

/** What the fleet needs from the side of the proxy that carries clients. */
export interface Traffic {
  readonly steering: Steering;
  /** Takes effect before it returns. Never call it from inside `suspect` or `repair`: use a microtask. */
  setFleet(view: FleetView): void;
  /** The home's topology, from a read that began `ageMs` ago. */
  setTopology(topology: Topology, ageMs: number): void;
  /**
   * Resolves once every client has its link, exclusive queues and consumers on the node, or has been
   * closed for failing to within the core's own deadline. Also resolves when the node goes down.
   */
  attached(node: string): Promise<void>;
  setDialect(node: string, dialect: Dialect): void;
  /** Why a node that has never joined cannot serve one of this proxy's clients. */
  refusalBy(node: string): string | undefined;
  readonly streams: {
    set(view: StreamsView): void;
    /** The id of the node that a vhost's first stream would go to now. */
    defaultNode(vhost: string): string | undefined;
    /** Another proxy's client has made this declare, given as a frame. */
    declared(vhost: string, method: Buffer): void;
  };
  /** Until when, by the clock, clients' commands may be carried out. */
  setLease(untilMs: number): void;
  /** No client gets the messages of these queues from the node, which is yet to be purged of them. */
  withhold(node: string, queues: readonly Withheld[]): void;
  /** Whether a consumer may all the same still be handed one. */
  handsOutWithheld(node: string): boolean;
  /** Whether a purge or a removal has been sent to the node, and was not waited for or answered. */
  owesRemoval(node: string): boolean;
  /** Every node has been purged of the queue, so what is parked from it goes too. Names are in wire form. */
  purged(vhost: string, queue: string): void;
  /** Publishes sent to the node that it has not confirmed yet. */
  unconfirmed(node: string): number;
}
