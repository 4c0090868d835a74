/**
 * What the proxy that drains a broker tells every proxy's core, and what they answer. It is all JSON: names are in wire
 * form, and methods are frames in base64.
 */

import type { QueueName } from "./layout.ts";

/** A temporary queue that is not exclusive, so that clients of any proxy may use it. */
export interface SharedQueue {
  readonly declare: string;
  readonly bindings: readonly string[];
}

export interface Orders {
  /**
   * `queues` are the shared ones on the broker. A durable one outlasts that unless it has a consumer. `declares`
   * describe those that a proxy did not know. `autoDelete` are those on any broker that no survey has yet named so.
   */
  survey: {
    readonly queues: readonly (QueueName & { readonly isDurable: boolean })[];
    readonly declares: readonly { readonly vhost: string; readonly declare: string }[];
    readonly autoDelete: readonly QueueName[];
  };
  /** Begins a round: the vhost's clients have no command carried out until it ends, or for this long. */
  hold: { readonly vhost: string; readonly forMs: number; readonly queues: readonly string[] };
  /** Each queue has one client to carry it, of the proxy named. All others let go of it. */
  prepare: { readonly keepers: readonly (readonly [queue: string, proxy: string])[] };
  /** `quotas` say how many more of its clients each proxy moves. */
  carry: {
    readonly queues: readonly SharedQueue[];
    readonly quotas: readonly (readonly [proxy: string, clients: number])[];
    /** The queues that dead-letter by the default exchange. With no `key`, each message goes by its own. */
    readonly deadLetters: readonly { readonly source: string; readonly key?: string }[];
  };
  /** What the `sound` proxies carried stands. The `broken` queues may have gone, or missed a message. */
  end: { readonly sound: readonly string[]; readonly broken: readonly string[] };
  /**
   * `obstacles` say why nothing was carried in a vhost. The `lost` queues will go with the broker. A proxy that is not
   * among the `surveyed` hears this late, and its clients have had no chance to move.
   */
  finish: {
    readonly surveyed: readonly string[];
    readonly obstacles: readonly (readonly [vhost: string, why: string])[];
    readonly lost: readonly QueueName[];
  };
}

export interface Answers {
  survey: {
    /** The vhost of each client that has yet to leave the broker. */
    readonly staying: readonly string[];
    /** The same for those that wait only for a round. */
    readonly waiting: readonly string[];
    /** Links that clients have left, and that still have messages unacked or calls unanswered. */
    readonly busyLinks: number;
    readonly used: readonly QueueName[];
    /** These may be auto-delete, for all that it knows. */
    readonly unknown: readonly QueueName[];
  };
  /** How fit its fittest client is to carry each queue; 0 if none uses it. Null if its clients did not come to rest. */
  hold: readonly number[] | null;
  prepare: boolean;
  /** The shared queues that it could not carry. */
  carry: readonly { readonly queue: string; readonly why: string; readonly isBroken: boolean }[];
  end: true;
  finish: {
    readonly closed: readonly NamedClient[];
    readonly stayed: readonly NamedClient[];
    readonly unacked: number;
  };
}

export interface NamedClient {
  readonly address: string;
  readonly user?: string;
  readonly vhost?: string;
  readonly name?: string;
  readonly why: string;
}

export type Step = keyof Orders;

export type Order = { [Name in Step]: Orders[Name] & { readonly step: Name; readonly round: string } }[Step];
