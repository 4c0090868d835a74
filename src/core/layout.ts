/** Where publishes go and which queues are shut, as the fleet tells the core. Nodes are ids, and names are text. */

/** Where some publishes go. */
export interface Place {
  /** The destination of those that are not spread. Absent means the home. */
  readonly node?: string | undefined;
  /**
   * A key hashes to the first id of a pair, and goes to the second. So one node can take over another's keys
   * while the rest stay. Absent means that each node takes its own.
   */
  readonly keys?: readonly (readonly [string, string])[] | undefined;
}

/** `first` holds a queue's older messages, so nothing is delivered from `shut`. */
export interface Gate {
  /** Absent means each queue that has no gate of its own and is in no listed group. */
  readonly queue?: string | undefined;
  readonly first: string;
  readonly shut: string;
  /** The queue is being carried from `shut` and is not auto-delete, so no consumer needs a seat there. */
  readonly isVacated?: boolean | undefined;
}

export interface VhostLayout {
  readonly name: string;
  /** For routes in no listed group. Absent means the layout's `rest`. */
  readonly place?: Place | undefined;
  readonly groups: readonly { readonly routes: readonly string[]; readonly place: Place }[];
  readonly gates: readonly Gate[];
}

export interface Layout {
  readonly rest: Place;
  readonly vhosts: readonly VhostLayout[];
  /** Nodes that take no `by: message` publishes, in one vhost or in all. */
  readonly drains: readonly { readonly node: string; readonly vhost?: string | undefined }[];
}

/** What a publish is placed by: its exchange, or its queue if it uses the default exchange. */
export function exchangeRoute(exchange: string): string {
  return `x${exchange}`;
}

export function queueRoute(queue: string): string {
  return `q${queue}`;
}

export interface QueueName {
  readonly vhost: string;
  readonly name: string;
}

/** The client property that tells a proxy's links from connections that bypass Warren. Its value is the proxy's id. */
export const LINK_PROPERTY = "warren-link";

/** Only a broker gives these names: for a client that bypasses Warren, a shovel, or an MQTT or STOMP subscription. */
export function isOutsidersQueue(name: string): boolean {
  return /^(amq\.gen-|(mqtt|stomp)-subscription-)/.test(name);
}

export interface RouteLoad {
  readonly vhost: string;
  readonly route: string;
  readonly publishes: number;
}

/** What a handover needs of one proxy's core. */
export interface Steering {
  /** Takes effect before it returns. For `hold.forMs`, the publishes that `hold.next` would place elsewhere wait. */
  setLayout(layout: Layout, hold?: { readonly next: Layout; readonly forMs: number }): void;
  /** Gives a test of whether these nodes have confirmed all that these vhosts have sent them so far. */
  watchPublishes(vhosts: readonly string[], nodes: readonly string[]): () => boolean;
  /** Gives the queues whose deliveries, as these nodes have sent them so far, are still on their way here. */
  watchDeliveries(vhosts: readonly string[], nodes: readonly string[]): () => QueueName[];
  /** No consumer can be given a message from a node where its queue is shut. */
  isShutTight(): boolean;
  /** Except these, which consume an auto-delete queue without acks: they can neither leave nor be made to wait. */
  hasLooseConsumers(): boolean;
  isConsumed(queue: QueueName): boolean;
  /** Whether a consumer keeps messages of the queue back from a node where it is shut, or may be given some to. */
  isHeldBack(queue: QueueName): boolean;
  /** The unspread publishes since the last call. Counting begins with the first. */
  takeLoad(): RouteLoad[];
}
