import type { Dialect } from "../translation/dialect.ts";
import type { Answers, Order, Step } from "../core/drain-orders.ts";
import type { FleetView, StreamsView, Topology } from "../core/fleet-view.ts";
import type { QueueName, Steering } from "../core/layout.ts";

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
  /** The queues that outsiders consume, on any node. */
  setConsumedOutside(queues: readonly QueueName[]): void;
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
  /** Publishes that `Host.mayPublish` held up may go on. */
  wakeClients(): void;
  /** Whether a message that went by this route may be in the queue, by the topology last given. Names are in wire form. */
  reaches(vhost: string, route: string, queue: string): boolean;
  /** Whether an unbind or a delete has been sent to the node, and was not waited for or answered. */
  owesRemoval(node: string): boolean;
  /** Every node has been purged of the queue, so what is parked from it goes too. Names are in wire form. */
  purged(vhost: string, queue: string): void;
  /** A step in the drain of the broker at this address. One that has come too late is not answered. */
  obeyDrain(broker: string, order: Order, done: (answer: Answers[Step]) => void): void;
  /** Publishes sent to the node that it has not confirmed yet. */
  unconfirmed(node: string): number;
}
