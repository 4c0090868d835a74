/** What consuming needs of the proxy, the client and the channel. */

import type { Method } from "../../amqp/methods.ts";
import type { CloseReason } from "../../amqp/refusal.ts";
import type { Account } from "../budget.ts";
import type { Context } from "../context.ts";
import type { Catalog } from "../publish/catalog.ts";
import type { Destinations } from "../publish/destinations.ts";
import type { Streams } from "../publish/streams.ts";
import type { Copies } from "../stamps/copies.ts";
import type { Lane } from "../upstream/lane.ts";
import type { Node, Nodes } from "../upstream/node.ts";
import type { Disposition, Wire } from "../wire.ts";
import type { Consumers } from "./consumers.ts";
import type { Deliveries, Settlement } from "./deliveries.ts";
import type { Elections } from "./elections.ts";
import type { QueueIndex } from "./queue-index.ts";
import type { Progress } from "./receipts.ts";

export interface ConsumeHub extends Context, Nodes {
  readonly catalog: Catalog;
  readonly streams: Streams;
  readonly copies: Copies;
  readonly destinations: Destinations;
  readonly queues: QueueIndex;
  readonly elections: Elections;
  /** No consumer may be handed a message of this queue from this node. */
  isShut(vhost: string, queue: string, node: Node): boolean;
}

export interface ConsumingClient {
  readonly vhost: string;
  readonly frameMax: number;
  readonly wire: Wire;
  readonly links: { isComing(node: Node): boolean; wake(): void };
  readonly account: Account;
  delivered: number;
  readonly hasMoved: boolean;
  guard(work: () => void): void;
  can(capability: string): boolean;
  consumerEnded(queue: string): void;
  dismiss(closeReason: CloseReason): void;
}

export interface ConsumingChannel {
  readonly hub: ConsumeHub;
  readonly client: ConsumingClient;
  readonly number: number;
  readonly writable: boolean;
  readonly lanes: ReadonlyMap<Node, Lane>;
  readonly publisher: Progress;
  readonly consumers: Consumers;
  readonly deliveries: Deliveries;
  readonly transaction: { readonly settlements: Settlement[] } | undefined;
  readonly order: { settle(lane: Lane, tag: number, disposition: Disposition): void };
  laneOn(node: Node, urgent: boolean): Lane | undefined;
  reply(method: Method): void;
  fail(closeReason: CloseReason, refusesCommand?: boolean): void;
  wake(): void;
}
